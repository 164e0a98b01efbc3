//! Arguments that several subcommands share.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
pub use loader_base::text::parse_size as size;
use loader_base::{Result, error};
use loader_core::dataset::stream::Stream;
use loader_core::dataset::{OpenOptions, Opened};
use loader_store::cache::Settings;
use loader_store::{Locator, StorageOptions};

/// Parses `I/N`, where `I` counts from 0.
pub fn part(text: &str) -> Result<(usize, usize), &'static str> {
    let parsed =
        text.split_once('/').and_then(|(part, parts)| Some((part.parse().ok()?, parts.parse().ok()?)));
    parsed.filter(|(part, parts)| part < parts && *parts < 1 << 32).ok_or("write I/N, with I from 0 to N-1")
}

#[derive(Args)]
pub struct Storage {
    /// A setting for the object store, such as anonymous=true; may be repeated
    #[arg(long = "storage-option", value_name = "KEY=VALUE")]
    options: Vec<String>,
}

impl Storage {
    pub fn pairs(&self) -> Result<Vec<(String, String)>> {
        // Checked here, because clap's own message would quote the value, which may be a secret.
        let pair =
            |text: &String| text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned()));
        let pairs: Option<Vec<_>> = self.options.iter().map(pair).collect();
        pairs.ok_or_else(|| error!(Usage, "write each --storage-option as KEY=VALUE"))
    }

    pub fn options(&self) -> Result<StorageOptions> {
        StorageOptions::new(self.pairs()?)
    }

    pub fn locator(&self) -> Result<Locator> {
        self.options().map(Locator::new)
    }
}

#[derive(Args)]
pub struct Columns {
    /// Keep this value of each sample's json as a column, such as quality.score; may be repeated
    #[arg(long = "column", alias = "columns", value_name = "PATH")]
    pub paths: Vec<String>,
}

#[derive(Args)]
pub struct SourceArguments {
    /// A folder, manifest, tar, Parquet or token file, glob or brace pattern: local, s3://, gs://, az:// or http(s)://
    #[arg(required = true, value_name = "SOURCE")]
    pub names: Vec<String>,
    #[command(flatten)]
    pub storage: Storage,
}

impl SourceArguments {
    /// Opens the shards to be read whole. They are not indexed first, so a bad shard does not stop the others.
    pub fn shards(&self) -> Result<Arc<Stream>> {
        crate::open::streamed(&self.names, self.storage.options()?)
    }

    pub fn open(&self, cache: Option<Settings>) -> Result<Opened> {
        crate::open::open(
            &self.names,
            &OpenOptions { cache, storage: self.storage.options()?, stream: None, split: None },
        )
    }
}

#[derive(Args)]
pub struct Cache {
    /// The cache's folder [default: $SHARDLINE_CACHE]
    #[arg(long = "cache", value_name = "DIR")]
    directory: Option<PathBuf>,
    /// The most that it may hold [default: $SHARDLINE_CACHE_SIZE, or 80% of the free space]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    cache_size: Option<u64>,
}

impl Cache {
    pub fn settings(&self) -> Result<Option<Settings>> {
        Settings::resolve(self.directory.as_deref(), self.cache_size)
    }
}
