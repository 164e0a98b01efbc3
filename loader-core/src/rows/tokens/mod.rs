//! Rows that are made from the documents of a dataset: windows, and packed rows.
//!
//! Rows come in groups, and each group is laid out from its own documents alone:
//!
//! | Step | Module |
//! | --- | --- |
//! | A row's number gives its group, and the group gives a stretch of all tokens. | `windows`, `packing` |
//! | The stretch gives samples, and their documents. | `corpus`, `documents` |
//! | The documents give the segments of each row of the group. | `layout` |

pub(super) mod corpus;
mod counting;
mod document_rows;
mod documents;
mod layout;
pub(super) mod packing;
pub(super) mod remembered;
mod windows;

use std::ops::Range;
use std::sync::Arc;

use loader_base::{Kind, Result, ensure, error};
use loader_format::index::columns::BYTES;
use loader_format::{Digest, Digester};
use serde::Deserialize;

use self::corpus::Corpus;
use self::document_rows::ChosenDocuments;
pub use self::document_rows::DocumentRows;
use self::documents::Documents;
use self::layout::Group;
pub(crate) use self::packing::TooLong;
use self::packing::{NOMINAL_ROW_BYTES, Packing};
use self::windows::Windows;
use super::{NOMINAL_TOKEN_BYTES, RowCache, RowShape, Rows, Samples, Segment};
use crate::dataset::{Dataset, auto_index, part_of, starts_of};
use crate::sized_lru::SizedLru;

/// The member that divides a sample into documents.
pub const LENGTHS: &str = "lengths.npy";
/// The usual name of the array that says which tokens are learnt.
pub const MASK: &str = "mask.npy";

const MAX_LENGTH: u64 = 1 << 28;
const MAX_TOKENS: u64 = 1 << 48;
/// The documents of this many groups are loaded together.
const GROUPS_AT_ONCE: usize = 64;
/// The share of the memory for reading that groups may take. Local shards are mapped, and leave them more of it.
const LOCAL_GROUPS_FRACTION: f64 = 0.45;
const REMOTE_GROUPS_FRACTION: f64 = 0.1;

/// The caller's choices.
#[derive(Clone, Deserialize)]
pub struct RowOptions {
    pub extension: Option<String>,
    pub length: u64,
    pub method: Method,
    /// A seed that moves the cuts, unless it is 0.
    pub regroup: u64,
    /// Whether the caller chose what becomes of long documents. It does not affect the rows.
    #[serde(default)]
    pub is_too_long_chosen: bool,
    /// Each packed document takes a multiple of this many places.
    pub multiple_of: Option<u64>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Windows { overlap: u64 },
    Packed { too_long: TooLong },
}

pub struct TokenRows {
    corpus: Corpus,
    options: RowOptions,
    shape: RowShape,
    digest: Digest,
    count: u64,
    /// The number of tokens in all rows together.
    tokens: u64,
    cut: Cut,
}

enum Cut {
    Windows(Windows),
    Packed {
        packing: Packing,
        /// The first row of each group.
        first_rows: Vec<u64>,
        /// Whether documents are split over several rows although the caller did not ask for that.
        splits_by_default: bool,
    },
}

impl RowOptions {
    pub(super) fn check(&self) -> Result<()> {
        let length = self.length;
        ensure!(
            (1..=MAX_LENGTH).contains(&length),
            Usage,
            "length must be between 1 and 2**28, not {length}"
        );
        if let Method::Windows { overlap } = self.method {
            ensure!(overlap < length, Usage, "overlap must be less than the length, {length}, not {overlap}");
        }
        let unit = self.multiple_of();
        ensure!(
            length.is_multiple_of(unit),
            Usage,
            "length must be a multiple of multiple_of, {unit}, not {length}"
        );
        Ok(())
    }

    pub(super) fn multiple_of(&self) -> u64 {
        self.multiple_of.unwrap_or(1)
    }

    /// Returns the digest of the rows, given that of their documents.
    fn digest(&self, documents: Digest, extension: &str) -> Digest {
        let mut digester = Digester::default();
        match self.method {
            Method::Windows { overlap } => digester.bytes("windows").number(overlap),
            Method::Packed { too_long } => digester.bytes("packed").number(too_long as u64),
        };
        if self.multiple_of() > 1 {
            digester.bytes("multiple of").number(self.multiple_of());
        }
        digester.digest(documents).bytes(extension);
        digester.number(self.length).number(self.regroup).finish()
    }
}

/// Returns the name under which the counts of packed rows are remembered.
fn counts_name(rows: Digest) -> Digest {
    Digester::default().digest(rows).bytes("tokens, long documents, rows").finish()
}

/// Refuses tokens that are not divided into documents. `kind` names the rows that need them to be.
fn check_divided(dataset: &Dataset, kind: &str) -> Result<()> {
    let Some(advice) = dataset.catalogs().iter().find_map(|catalog| catalog.undivided.as_ref()) else {
        return Ok(());
    };
    Err(error!(
        Usage,
        "flat files of tokens do not say where their documents end, which {kind} must know; use Windows, or {advice}"
    ))
}

impl TokenRows {
    pub fn new(dataset: Arc<Dataset>, options: &RowOptions) -> Result<Self> {
        Self::of_chosen(dataset, options, None)
    }

    /// Makes rows of samples, or of documents.
    pub fn of(parent: &Arc<dyn Rows>, options: &RowOptions) -> Result<Self> {
        if let Some(dataset) = Samples::behind(parent) {
            return Self::new(dataset.clone(), options);
        }
        let (dataset, extension, chosen) = DocumentRows::behind(parent)?.ok_or_else(|| {
            error!(
                Usage,
                "these rows are not whole samples or Documents; use the dataset that they are made from"
            )
        })?;
        ensure!(
            options.extension.as_ref().is_none_or(|given| *given == extension),
            Usage,
            "these documents are those of {extension}; give ext= to Documents"
        );
        Self::of_chosen(dataset, &RowOptions { extension: Some(extension), ..options.clone() }, chosen)
    }

    fn of_chosen(
        dataset: Arc<Dataset>,
        options: &RowOptions,
        chosen: Option<ChosenDocuments>,
    ) -> Result<Self> {
        options.check()?;
        if let Method::Packed { .. } = options.method {
            check_divided(&dataset, "Packed")?;
        }
        ensure!(
            !(super::vision::has_images(&dataset) && dataset.members_with(BYTES).contains(MASK)),
            Usage,
            "these chats have images, which the rows would lack; use \
             sl.Packed(data, length, vision=sl.VisionConfig.from_pretrained(MODEL))"
        );
        let documents = chosen.as_ref().map_or(dataset.digest(), |chosen| chosen.digest);
        let corpus = Corpus::open(dataset, options.extension.as_deref(), chosen)?;
        let (all_tokens, length, digest) =
            (corpus.tokens(), options.length, options.digest(documents, &corpus.extension));
        ensure!(all_tokens < MAX_TOKENS, Data, "there may be at most 2**48 tokens, not {all_tokens}");
        let (count, tokens, cut) = match options.method {
            Method::Windows { overlap } => {
                let windows = Windows::new(all_tokens, length, overlap, options.regroup);
                (windows.rows(), all_tokens, Cut::Windows(windows))
            }
            Method::Packed { too_long } => {
                let packing = Packing::new(all_tokens, options, too_long);
                let counts = remembered::numbers(counts_name(digest), || counting::count(&corpus, &packing))?;
                let (&[tokens, long_documents], rows) =
                    counts.split_first_chunk().expect("the totals come first");
                ensure!(
                    tokens > 0,
                    Data,
                    "every document is longer than {length} tokens, and would be dropped"
                );
                let first_rows = starts_of(rows.iter().copied());
                let splits_by_default = long_documents > 0 && !options.is_too_long_chosen;
                (rows.iter().sum(), tokens, Cut::Packed { packing, first_rows, splits_by_default })
            }
        };
        if tokens < all_tokens {
            let lost = all_tokens - tokens;
            log::warn!(
                "too_long leaves out {lost} of {all_tokens} tokens, from documents that are longer than {length}"
            );
        }
        let shape = RowShape::Tokens {
            length,
            extension: corpus.extension.clone(),
            multiple_of: options.multiple_of(),
        };
        let options = RowOptions { extension: Some(corpus.extension.clone()), ..options.clone() };
        Ok(Self { corpus, options, shape, digest, count, tokens, cut })
    }

    /// Returns the number of tokens that are in any row.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// Returns a row's group, and its place there.
    #[inline]
    fn locate(&self, row: u64) -> (u64, usize) {
        match &self.cut {
            Cut::Windows(windows) => windows.locate(row),
            Cut::Packed { first_rows, .. } => {
                let (group, place) = part_of(first_rows, row);
                (group as u64, place as usize)
            }
        }
    }

    /// Returns the stretch of the corpus whose documents make a group.
    fn tokens_of(&self, group: u64) -> Range<u64> {
        match &self.cut {
            Cut::Windows(windows) => windows.tokens_of(group),
            Cut::Packed { packing, .. } => packing.tokens_of(group),
        }
    }

    /// Lays out a group, and puts it in the cache.
    fn lay_out(&self, number: u64, documents: &Documents<'_>, cache: &mut RowCache) -> Result<()> {
        let documents = documents.find(&self.tokens_of(number))?;
        let layout = match &self.cut {
            Cut::Windows(windows) => windows.layout(number, &documents),
            Cut::Packed { packing, first_rows, .. } => {
                let layout = packing.layout(number, &documents);
                let end = first_rows.get(number as usize + 1).unwrap_or(&self.count);
                ensure!(
                    layout.rows() as u64 == end - first_rows[number as usize],
                    Data,
                    "the rows that were counted do not match the documents; remove {}.counts from {}",
                    counts_name(self.digest),
                    auto_index::folder()?.display()
                );
                layout
            }
        };
        let group = Group::new(layout, &documents);
        let fraction = if self.corpus.is_local { LOCAL_GROUPS_FRACTION } else { REMOTE_GROUPS_FRACTION };
        let (bytes, limit) = (group.memory(), (cache.memory as f64 * fraction) as u64);
        groups(cache).insert((self.corpus.id, number), group, bytes, limit);
        Ok(())
    }
}

fn groups(cache: &mut RowCache) -> &mut SizedLru<Group> {
    cache.state.get()
}

impl Rows for TokenRows {
    fn dataset(&self) -> &Arc<Dataset> {
        &self.corpus.dataset
    }

    fn count(&self) -> u64 {
        self.count
    }

    fn digest(&self) -> Digest {
        self.digest
    }

    fn shape(&self) -> &RowShape {
        &self.shape
    }

    fn segments(&self, row: u64, cache: &mut RowCache, out: &mut Vec<Segment>) -> Result<()> {
        let (number, place) = self.locate(row);
        let key = (self.corpus.id, number);
        loop {
            if let Some(group) = groups(cache).get(key) {
                // An epoch uses each row once, so a group whose rows have all been used need not be kept.
                if group.take_row(place, out) {
                    groups(cache).remove(key);
                }
                return Ok(());
            }
            self.lay_out(number, &Documents::load(&self.corpus, &[self.tokens_of(number)], cache)?, cache)?;
        }
    }

    fn prepare(&self, rows: &[u64], cache: &mut RowCache) -> Result<()> {
        let mut lacking: Vec<u64> = rows.iter().map(|&row| self.locate(row).0).collect();
        lacking.sort_unstable();
        lacking.dedup();
        lacking.retain(|&group| groups(cache).get((self.corpus.id, group)).is_none());
        for chunk in lacking.chunks(GROUPS_AT_ONCE) {
            let stretches: Vec<_> = chunk.iter().map(|&group| self.tokens_of(group)).collect();
            let documents = Documents::load(&self.corpus, &stretches, cache)?;
            for &group in chunk {
                match self.lay_out(group, &documents, cache) {
                    // Bad data is found again by the rows that need it. A dead store would be tried for each of them.
                    Err(error) if matches!(error.kind(), Kind::Storage | Kind::Interrupted) => {
                        return Err(error);
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn nominal_size(&self) -> u64 {
        match &self.cut {
            Cut::Windows(windows) => windows.length * NOMINAL_TOKEN_BYTES,
            Cut::Packed { .. } => NOMINAL_ROW_BYTES,
        }
    }

    fn before_append(&self, digest: Digest) -> Result<Option<Arc<dyn Rows>>> {
        let Corpus { dataset, extension, chosen, .. } = &self.corpus;
        let earlier =
            dataset.before_append(|it, _| chosen.is_none() && self.options.digest(it, extension) == digest);
        earlier.map(|it| Ok(Arc::new(Self::new(it, &self.options)?) as _)).transpose()
    }

    fn check_keeps_chats(&self, mask: &str, is_named: bool) -> Result<()> {
        match &self.cut {
            Cut::Windows(_) => ensure!(
                is_named,
                Usage,
                "the samples have a {mask}, and Windows would cut answers off from their questions; use sl.Packed, or \
                 give the labels mask={mask:?} to cut them anyway, or mask=False to learn every token"
            ),
            Cut::Packed { packing, splits_by_default, .. } => ensure!(
                !splits_by_default,
                Usage,
                "the samples have a {mask}, and a row of {} tokens is too short for some of them, so answers would be \
                 split from their questions; give Packed a greater length, or too_long=\"truncate\", \"drop\" or \"split\"",
                packing.length
            ),
        }
        Ok(())
    }
}
