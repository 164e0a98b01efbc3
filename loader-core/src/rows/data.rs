//! Anything that a loader can read.

use std::sync::Arc;

use loader_base::Result;
use loader_format::Digest;

use super::blend::Blend;
use super::vision::Vision;
use super::{RowCache, RowShape, Rows, Samples, checked_segments};
use crate::dataset::stream::Stream;
use crate::dataset::{Dataset, Opened};

/// A subset of rows has the whole dataset behind it, which would make each row seem to hold very many chats.
const MOST_CHATS_ASSUMED: u64 = 64;

#[derive(Clone)]
pub enum Data {
    Rows(Arc<dyn Rows>),
    Streamed(Arc<Stream>),
    Blended(Arc<Blend>),
}

impl From<Opened> for Data {
    fn from(opened: Opened) -> Self {
        match opened {
            Opened::Indexed(dataset) => Self::Rows(Arc::new(Samples(dataset))),
            Opened::Streamed(stream) => Self::Streamed(stream),
        }
    }
}

impl Data {
    /// Returns the rows of each source of a blend, or else its own. A stream has none.
    pub fn sources(&self) -> Vec<Arc<dyn Rows>> {
        match self {
            Self::Rows(rows) => vec![rows.clone()],
            Self::Streamed(_) => Vec::new(),
            Self::Blended(blend) => blend.sources().iter().map(|source| source.rows.clone()).collect(),
        }
    }

    fn source(&self, number: u16) -> Option<&Arc<dyn Rows>> {
        match self {
            Self::Rows(rows) => Some(rows),
            Self::Streamed(_) => None,
            Self::Blended(blend) => blend.sources().get(usize::from(number)).map(|source| &source.rows),
        }
    }

    pub fn shape(&self) -> &RowShape {
        self.source(0).map_or(&RowShape::Sample, |rows| rows.shape())
    }

    /// Returns how images become tokens, if the rows of any source have images.
    pub fn vision(&self) -> Option<Arc<Vision>> {
        self.sources().iter().find_map(|rows| rows.vision().cloned())
    }

    /// Returns about how many chats with images a row has in each source that has any, and the bytes of one.
    fn chats(&self) -> impl Iterator<Item = (u64, u64)> {
        self.sources().into_iter().filter(|rows| rows.vision().is_some()).map(|rows| {
            let dataset = rows.dataset();
            (dataset.samples().div_ceil(rows.count()).min(MOST_CHATS_ASSUMED), dataset.stored_size())
        })
    }

    /// Returns about how many bytes of images a row of chats has, in the source that has most.
    pub(crate) fn image_bytes(&self) -> u64 {
        self.chats().map(|(count, bytes)| count * bytes).max().unwrap_or(0)
    }

    /// Returns about how many parts of a row can be skipped one by one. Only chats with images can.
    pub(crate) fn skippable_parts(&self) -> u64 {
        self.chats().map(|(count, _)| count).max().unwrap_or(1)
    }

    /// Returns all the samples that its rows are made from, unless it is streamed.
    pub fn dataset(&self) -> Option<&Arc<Dataset>> {
        match self {
            Self::Rows(rows) => Some(rows.dataset()),
            Self::Streamed(_) => None,
            Self::Blended(blend) => Some(blend.dataset()),
        }
    }

    /// Returns the dataset and the number of a row's first sample, unless the data is streamed.
    pub fn first_sample(&self, source: u16, row: u64) -> Result<Option<(&Arc<Dataset>, u64)>> {
        let Some(rows) = self.source(source).filter(|rows| row < rows.count()) else { return Ok(None) };
        if let Some(sample) = rows.sample_of(row) {
            return Ok(Some((rows.dataset(), sample)));
        }
        let mut segments = Vec::new();
        checked_segments(&**rows, row, &mut RowCache::for_one_caller(Arc::default()), &mut segments)?;
        Ok(Some((rows.dataset(), segments[0].sample)))
    }

    pub fn classes(&self) -> Option<&[String]> {
        match self {
            Self::Streamed(stream) => stream.classes.names(),
            _ => self.dataset().filter(|_| self.shape().is_of_one_sample())?.classes(),
        }
    }

    /// Describes a label that means different classes in different sources, if there is one.
    pub fn class_conflict(&self) -> Option<&str> {
        match self {
            Self::Streamed(stream) => stream.classes.conflict(),
            _ => self.dataset().filter(|_| self.shape().is_of_one_sample())?.class_conflict(),
        }
    }

    /// Returns the number of rows, unless it is streamed.
    pub fn count(&self) -> Option<u64> {
        match self {
            Self::Rows(rows) => Some(rows.count()),
            Self::Streamed(_) => None,
            Self::Blended(blend) => Some(blend.size()),
        }
    }

    /// Returns about how many stored bytes a row has, unless it is streamed.
    pub(crate) fn row_size(&self) -> Option<u64> {
        match self.shape() {
            RowShape::Sample => self.dataset().map(|dataset| dataset.stored_size()),
            RowShape::Clip | RowShape::Step => {
                let (dataset, rows) =
                    (self.dataset()?, self.sources().iter().map(|rows| rows.count()).sum::<u64>());
                Some(dataset.stored_size().saturating_mul(dataset.samples()).div_ceil(rows))
            }
            RowShape::Tokens { length, .. } => Some(length * size_of::<u32>() as u64),
        }
    }

    pub fn digest(&self) -> Digest {
        match self {
            Self::Rows(rows) => rows.digest(),
            Self::Streamed(stream) => stream.digest(),
            Self::Blended(blend) => blend.digest(),
        }
    }

    pub fn blend(&self) -> Option<&Arc<Blend>> {
        let Self::Blended(blend) = self else { return None };
        Some(blend)
    }
}
