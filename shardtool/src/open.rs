//! Opens a dataset for a command that needs it either streamed or indexed.

use std::sync::Arc;

use loader_base::Result;
use loader_core::dataset::stream::Stream;
use loader_core::dataset::{Dataset, OpenOptions, Opened};
use loader_store::{StorageOptions, cache};

pub fn streamed(names: &[String], storage: StorageOptions) -> Result<Arc<Stream>> {
    match Opened::open(names, &OpenOptions { cache: None, storage, stream: Some(true) })? {
        Opened::Streamed(stream) => Ok(stream),
        Opened::Indexed(_) => unreachable!("streaming was asked for"),
    }
}

pub fn indexed(
    names: &[String],
    storage: StorageOptions,
    cache: Option<cache::Settings>,
) -> Result<Arc<Dataset>> {
    match Opened::open(names, &OpenOptions { cache, storage, stream: Some(false) })? {
        Opened::Indexed(dataset) => Ok(dataset),
        Opened::Streamed(_) => unreachable!("streaming was ruled out"),
    }
}
