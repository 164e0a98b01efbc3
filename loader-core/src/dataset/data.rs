//! Anything that a loader can read.

use std::sync::Arc;

use loader_format::Digest;

use super::Dataset;
use super::blend::{Blend, split_number};
use super::stream::Stream;
use super::tokens::TokenView;

/// Opening a source gives one of the first two.
#[derive(Clone)]
pub enum Data {
    Indexed(Arc<Dataset>),
    Streamed(Arc<Stream>),
    Tokens(Arc<TokenView>),
    Blended(Arc<Blend>),
}

impl Data {
    pub fn classes(&self) -> Option<&[String]> {
        match self {
            Self::Indexed(dataset) => dataset.classes(),
            Self::Streamed(stream) => stream.classes.names(),
            Self::Tokens(_) => None,
            Self::Blended(blend) => blend.dataset()?.classes(),
        }
    }

    /// Describes a label that means different classes in different sources, if there is one.
    pub fn class_conflict(&self) -> Option<&str> {
        match self {
            Self::Streamed(stream) => stream.classes.conflict(),
            _ => self.dataset()?.classes.conflict(),
        }
    }

    /// The samples or rows, unless it is streamed.
    pub fn samples(&self) -> Option<u64> {
        match self {
            Self::Indexed(dataset) => Some(dataset.samples()),
            Self::Streamed(_) => None,
            Self::Tokens(view) => Some(view.rows()),
            Self::Blended(blend) => Some(blend.size()),
        }
    }

    /// Shard bytes for each sample, unless it is streamed.
    pub fn mean_size(&self) -> Option<u64> {
        let of_tokens = || self.token_view().map(|view| view.length() * size_of::<u32>() as u64);
        self.dataset().map(|dataset| dataset.stored_size()).or_else(of_tokens)
    }

    pub fn digest(&self) -> Digest {
        match self {
            Self::Indexed(dataset) => dataset.digest(),
            Self::Streamed(stream) => stream.digest(),
            Self::Tokens(view) => view.digest(),
            Self::Blended(blend) => blend.digest(),
        }
    }

    /// All its numbered samples, if its rows are such.
    pub fn dataset(&self) -> Option<&Arc<Dataset>> {
        match self {
            Self::Indexed(dataset) => Some(dataset),
            Self::Blended(blend) => blend.dataset(),
            Self::Streamed(_) | Self::Tokens(_) => None,
        }
    }

    /// If its rows are tokens, a view whose length and extension they all have.
    pub fn token_view(&self) -> Option<&Arc<TokenView>> {
        match self {
            Self::Tokens(view) => Some(view),
            Self::Blended(blend) => blend.sources()[0].data.token_view(),
            Self::Indexed(_) | Self::Streamed(_) => None,
        }
    }

    /// The dataset that a row's sample is from, and its number there.
    pub fn dataset_of(&self, number: u64) -> Option<(&Arc<Dataset>, u64)> {
        let Self::Blended(blend) = self else { return Some((self.dataset()?, number)) };
        let (source, index) = split_number(number);
        Some((blend.sources().get(source)?.data.dataset()?, index))
    }

    pub fn blend(&self) -> Option<&Arc<Blend>> {
        match self {
            Self::Blended(blend) => Some(blend),
            _ => None,
        }
    }
}
