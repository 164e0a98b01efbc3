//! Writes samples as they come, in that order.

use std::sync::Arc;

use super::destination::{Destination, WriteMode};
use super::shard::{Block, ShardFile};
use crate::format::index::Summary;
use crate::format::{Digest, name, tar};
use crate::store::Location;
use crate::store::net::{self, Net};
use crate::{Error, Result, ensure, error, text};

/// Small samples are gathered up to this size, to save system calls.
const BLOCK: usize = 1 << 20;

/// Nothing opens as a dataset until [`finish`](Self::finish).
pub struct Writer {
    destination: Destination,
    shard_size: u64,
    shards: Vec<Summary>,
    open: Option<ShardFile>,
    block: Block,
    last_key: Vec<u8>,
    /// Set while a write is under way, so it stays set after one that failed.
    broken: bool,
    _net: Arc<Net>,
}

impl Writer {
    pub fn new(folder: &Location, shard_size: u64, overwrite: bool) -> Result<Self> {
        ensure!(shard_size > 0, Usage, "shard_size must be more than 0");
        super::warn_of_shard_size(shard_size);
        let _net = net::lease();
        // What will be written is unknown, so no earlier run's shards can be kept.
        let destination = Destination::begin(
            folder,
            Digest(fastrand::u128(..)),
            WriteMode { overwrite, sync: true, shared: false, finishing: false },
        )
        .map_err(|error| {
            Error::new(error.kind(), error.to_string().replace("--overwrite", "overwrite=True"))
        })?;
        let (shards, block, last_key) = Default::default();
        Ok(Self { destination, shard_size, shards, open: None, block, last_key, broken: false, _net })
    }

    /// Adds a sample. If its names are refused, nothing has changed and writing may go on.
    pub fn write(&mut self, key: &[u8], members: &[(&str, &[u8])]) -> Result<()> {
        self.check_whole()?;
        let (shown, key) = (text::name(key), name::escape(key));
        let inside = key.split(|&byte| byte == b'/').all(|part| !matches!(part, b"" | b".."));
        ensure!(
            inside,
            Usage,
            "{shown:?} cannot be a key; use a relative path with no `..` and no empty part"
        );
        ensure!(
            key != self.last_key,
            Usage,
            "two samples in a row have the key {shown:?}, so readers would join them"
        );
        ensure!(
            !members.is_empty(),
            Usage,
            "sample {shown:?} has no members; add one, such as \"jpg\" or \"txt\""
        );
        let names: Vec<_> =
            members.iter().map(|(extension, _)| [&key, &b"."[..], extension.as_bytes()].concat()).collect();
        for (at, ((extension, _), name)) in members.iter().zip(&names).enumerate() {
            let readable =
                !extension.is_empty() && !name.contains(&0) && name::split(name) == Some(key.len());
            ensure!(
                readable,
                Usage,
                "readers would not take {:?} as a member of {shown:?}; rename it",
                text::name(name)
            );
            let twice =
                members[..at].iter().any(|(other, _)| other.to_lowercase() == extension.to_lowercase());
            ensure!(
                !twice,
                Usage,
                "sample {shown:?} has {extension:?} twice, since readers ignore letter case"
            );
        }

        self.broken = true;
        let length: u64 = members
            .iter()
            .zip(&names)
            .map(|((_, data), name)| tar::member_length(name.len(), data.len() as u64))
            .sum();
        let held = self.open.as_ref().map_or(0, ShardFile::size) + self.block.bytes.len() as u64;
        if held > 0 && held + length + tar::END_MARKER.len() as u64 > self.shard_size {
            self.end_shard()?;
        }
        for ((_, data), name) in members.iter().zip(&names) {
            self.block.add_member(name, data);
        }
        self.block.end_sample();
        if self.block.bytes.len() >= BLOCK {
            self.open = Some(self.flushed()?);
        }
        (self.last_key, self.broken) = (key, false);
        Ok(())
    }

    fn check_whole(&self) -> Result<()> {
        ensure!(
            !self.broken,
            Storage,
            "an earlier write failed, so samples are missing; write the dataset again"
        );
        Ok(())
    }

    fn flushed(&mut self) -> Result<ShardFile> {
        let mut shard = self.open.take().map_or_else(|| self.destination.create(self.shards.len()), Ok)?;
        shard.append(&std::mem::take(&mut self.block)).map(|()| shard)
    }

    fn end_shard(&mut self) -> Result<()> {
        let summary = self.flushed()?.finish()?;
        self.shards.push(summary);
        Ok(())
    }

    pub fn finish(mut self, classes: Option<Vec<String>>) -> Result<()> {
        let empty = || error!(Usage, "no sample was written, and a dataset cannot be empty");
        let ended = self
            .check_whole()
            .and_then(|()| if self.last_key.is_empty() { Err(empty()) } else { self.end_shard() });
        match ended {
            Ok(()) => self.destination.publish(&self.shards, classes).map(drop),
            Err(error) => self.abandon().and(Err(error)),
        }
    }

    /// Removes what was written.
    pub fn abandon(self) -> Result<()> {
        drop(self.open);
        self.destination.abandon(self.shards.len() + 1)
    }
}
