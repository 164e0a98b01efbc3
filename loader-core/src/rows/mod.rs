//! Says which segments of which samples make each row of a batch.
//!
//! Every kind of row implements [`Rows`]. Subsets, concatenation, blends, buckets, the cache, skipping, workers and Ray
//! are written against that trait, so a new kind gets them all. `docs/architecture.md` has a worked example.

pub mod blend;
mod cache;
mod columns;
mod data;
pub mod growth;
pub mod recordings;
mod samples;
pub(crate) mod sort_column;
pub mod timeline;
pub mod tokens;
pub mod views;
pub mod vision;

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use loader_base::{Result, ensure, error};
use loader_format::Digest;
use loader_format::index::Entry;
use loader_format::seek::segments::Span;
use loader_format::values::Values;
use serde::{Deserialize, Serialize};

pub(crate) use self::cache::MEMORY_FOR_ONE_CALLER;
pub use self::cache::RowCache;
pub use self::data::Data;
pub use self::samples::Samples;
use self::vision::Vision;
use crate::dataset::selection::Bitmap;
use crate::dataset::{Catalog, Dataset};

/// The order takes a token to have this many bytes, so that it does not depend on the type that is stored.
const NOMINAL_TOKEN_BYTES: u64 = 2;

/// Numbered rows that are made from the samples of a dataset. Only the first five methods must be written.
///
/// Each answer must depend only on the data and the options, because saved states and other ranks rely on it.
pub trait Rows: Any + Send + Sync {
    /// Returns the dataset whose samples the segments refer to.
    fn dataset(&self) -> &Arc<Dataset>;

    /// Returns the number of rows, which must be at least 1 and under 2<sup>48</sup>.
    fn count(&self) -> u64;

    /// Returns a digest of the dataset and of every option that changes a row. A state resumes only on the same digest.
    fn digest(&self) -> Digest;

    /// Returns a digest that leaves out the options which do not change what a row's number means.
    fn numbering(&self) -> Digest {
        self.digest()
    }

    fn shape(&self) -> &RowShape;

    /// Adds a row's segments to `out`, which is empty. An error of the kind `Sample` makes this one row bad.
    fn segments(&self, row: u64, cache: &mut RowCache, out: &mut Vec<Segment>) -> Result<()>;

    /// Loads into the cache what [`segments`](Self::segments) will need for these rows, with its requests side by side.
    fn prepare(&self, _rows: &[u64], _cache: &mut RowCache) -> Result<()> {
        Ok(())
    }

    /// Returns the sample that a row is a part of, if there is only one and that is known without reading anything.
    fn sample_of(&self, _row: u64) -> Option<u64> {
        None
    }

    /// Returns the size that the shuffle takes a row to have. It decides the order, so it must never change.
    fn nominal_size(&self) -> u64 {
        match self.shape() {
            RowShape::Sample | RowShape::Clip | RowShape::Step => self.dataset().mean_size(),
            RowShape::Tokens { length, .. } => length * NOMINAL_TOKEN_BYTES,
        }
    }

    /// Returns these rows as they were when they had another digest, if samples have only been appended since.
    fn before_append(&self, _digest: Digest) -> Result<Option<Arc<dyn Rows>>> {
        Ok(None)
    }

    /// Returns the number that is the key of a row of tokens. A row that is a whole sample has that sample's key.
    fn key(&self, row: u64) -> u64 {
        row
    }

    /// Returns how images become tokens, if the segments are chats whose images are read with them.
    fn vision(&self) -> Option<&Arc<Vision>> {
        None
    }

    fn column_names(&self) -> Vec<String> {
        columns::names(self)
    }

    /// Returns the values that these rows have in a column.
    fn column(&self, name: &str, rows: &Bitmap) -> Result<Values> {
        columns::values(self, name, rows)
    }

    /// Refuses a mask whose chats these rows would cut apart. `is_named` says that the caller asked for the mask.
    ///
    /// By default, the rows are taken to cut chats, so the caller must name the mask.
    fn check_keeps_chats(&self, mask: &str, is_named: bool) -> Result<()> {
        ensure!(
            is_named,
            Usage,
            "the samples have a {mask}, and these rows may cut answers off from their questions; give the labels \
             mask={mask:?} to use it anyway, or mask=False to learn every token"
        );
        Ok(())
    }
}

/// What all rows of one kind consist of. It decides which fields they can have.
#[derive(Clone, PartialEq, Eq)]
pub enum RowShape {
    /// A row is one whole sample.
    Sample,
    /// A row is a stretch of time in one sample's recordings.
    Clip,
    /// A row is one step of an episode.
    Step,
    /// A row is parts of the arrays with this extension, with at most `length` elements in all. Fields pad each
    /// part to a multiple of `multiple_of`, and the row has room for that.
    Tokens { length: u64, extension: String, multiple_of: u64 },
}

impl RowShape {
    /// Returns whether a row is one sample or a part of one, and so has that sample's key and members.
    pub fn is_of_one_sample(&self) -> bool {
        !matches!(self, Self::Tokens { .. })
    }
}

/// A sample, or a part of one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment {
    /// The sample's number in the dataset of the rows.
    pub sample: u64,
    pub extent: Extent,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Extent {
    Whole,
    Span {
        span: Span,
        /// If the sample lists the span, this is the part of the sample that has the list, and the line in that part's shard.
        #[serde(skip)]
        line: Option<(usize, Entry)>,
    },
    /// One step of an episode that has `of` steps.
    Step {
        step: u64,
        of: u64,
    },
    /// A range of the elements of the sample's arrays, which each have `of` elements.
    Elements {
        range: Range<u64>,
        of: u64,
    },
}

impl Segment {
    pub fn whole(sample: u64) -> Self {
        Self { sample, extent: Extent::Whole }
    }

    pub fn elements(sample: u64, range: Range<u64>, of: u64) -> Self {
        Self { sample, extent: Extent::Elements { range, of } }
    }

    /// Returns the number of its elements, or 0 if it is not a range of elements.
    pub fn length(&self) -> u64 {
        if let Extent::Elements { range, .. } = &self.extent { range.end - range.start } else { 0 }
    }
}

/// Returns the step at each offset from one of an episode's steps, and whether it had to be moved to stay inside.
pub fn clamped_steps(step: u64, of: u64, offsets: &[i64]) -> impl Iterator<Item = (u64, bool)> {
    offsets.iter().map(move |&offset| {
        let clamped = step.saturating_add_signed(offset).min(of - 1);
        (clamped, step.checked_add_signed(offset) != Some(clamped))
    })
}

impl fmt::Display for RowShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sample => f.write_str("whole samples"),
            Self::Clip => f.write_str("clips"),
            Self::Step => f.write_str("steps of episodes"),
            Self::Tokens { length, extension, multiple_of: 1 } => {
                write!(f, "rows of {length} tokens from {extension}")
            }
            Self::Tokens { length, extension, multiple_of } => {
                write!(f, "rows of {length} tokens from {extension} with multiple_of={multiple_of}")
            }
        }
    }
}

/// Replaces the contents of `out` with a row's segments, and checks that they fit the shape of the rows.
#[inline]
pub(crate) fn checked_segments(
    rows: &(impl Rows + ?Sized),
    row: u64,
    cache: &mut RowCache,
    out: &mut Vec<Segment>,
) -> Result<()> {
    out.clear();
    rows.segments(row, cache, out)?;
    let fits = match rows.shape() {
        RowShape::Sample => matches!(out[..], [Segment { extent: Extent::Whole, .. }]),
        RowShape::Clip => matches!(out[..], [Segment { extent: Extent::Span { .. }, .. }]),
        RowShape::Step => matches!(out[..], [Segment { extent: Extent::Step { step, of }, .. }] if step < of),
        RowShape::Tokens { length, multiple_of, .. } => {
            let is_inside = |it: &Segment| matches!(&it.extent, Extent::Elements { range, of } if !range.is_empty() && range.end <= *of);
            let padded = out.iter().map(|it| it.length().next_multiple_of(*multiple_of));
            out.iter().all(is_inside) && (1..=*length).contains(&padded.sum())
        }
    };
    let samples = rows.dataset().samples();
    ensure!(
        fits && out.iter().all(|segment| segment.sample < samples),
        Internal,
        "row {row} has the segments {out:?}, but each must be a part of one of {samples} samples that is not empty, and \
         together they must fit {}; please report it",
        rows.shape()
    );
    Ok(())
}

/// Refuses rows that cannot share a batch. Each comes with its name for the message, and `what` names them all.
fn check_alike<'a>(named: impl Iterator<Item = (String, &'a Arc<dyn Rows>)>, what: &str) -> Result<()> {
    let named: Vec<_> = named.collect();
    let (first_name, first) = &named[0];
    if let Some((name, odd)) = named.iter().find(|(_, rows)| rows.shape() != first.shape()) {
        let shapes = [first.shape(), odd.shape()];
        let has_clips_and_samples = shapes.contains(&&RowShape::Clip) && shapes.contains(&&RowShape::Sample);
        let advice = if has_clips_and_samples {
            ", so make each whole recording a clip with Clips(data, count=1)"
        } else {
            ""
        };
        return Err(error!(
            Usage,
            "{first_name} has {}, and {name} has {}; {what} must be alike{advice}",
            first.shape(),
            odd.shape()
        ));
    }
    let mut with_vision = named.iter().filter_map(|(name, rows)| Some((name, rows.vision()?)));
    if let Some((first_name, first)) = with_vision.next()
        && let Some((name, _)) = with_vision.find(|(_, other)| *other != first)
    {
        return Err(error!(Usage, "{first_name} and {name} differ in their vision=; give both the same one"));
    }
    let catalogs = named
        .iter()
        .flat_map(|(name, rows)| rows.dataset().catalogs().into_iter().map(|it| (name.clone(), it)));
    check_one_tokenizer(catalogs)
}

/// Refuses data that comes from different tokenizers. Each catalog comes with its name for the message.
fn check_one_tokenizer<'a>(catalogs: impl Iterator<Item = (String, &'a Arc<Catalog>)>) -> Result<()> {
    let mut named = catalogs.filter_map(|(name, catalog)| Some((name, catalog.tokenizer.as_ref()?)));
    let Some((first_name, first)) = named.next() else { return Ok(()) };
    named.find(|(_, other)| other.digest != first.digest).map_or(Ok(()), |(name, other)| {
        Err(error!(
            Usage,
            "{first_name} and {name} come from different tokenizers, {} (digest {}) and {} (digest {}), so one \
             number would stand for two tokens; pack both with the same --tokenizer",
            first.name,
            first.digest,
            other.name,
            other.digest
        ))
    })
}
