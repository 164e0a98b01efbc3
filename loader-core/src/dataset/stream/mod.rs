//! Shards that can only be read whole and in sequence: compressed, piped, or with no index at hand.

mod pipe;

use std::fmt;
use std::io::BufRead;
use std::sync::Arc;
use std::time::SystemTime;

use loader_base::pool::Pool;
use loader_base::stats::Meter;
use loader_base::{Result, ensure};
use loader_format::index::{Entry, Summary};
use loader_format::scan::{Keep, Scanned, Scanner};
use loader_format::{Digest, Digester, compression};
use loader_store::{Location, Reader};

/// The largest sample that is held in memory.
const MAX_SAMPLE: u64 = 4 << 30;

#[derive(Clone)]
pub enum Origin {
    File(Location),
    Command(String),
}

/// Never shows a whole command, which may hold a token.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(location) => location.fmt(f),
            Self::Command(command) => f.write_str(&pipe::shown(command)),
        }
    }
}

impl Origin {
    /// The tar's bytes, decompressed. About `ahead` of them are fetched before they are needed.
    pub fn open(&self, ahead: u64, meter: &Arc<Meter>) -> Result<Box<dyn BufRead + Send>> {
        let plain = match self {
            Self::File(location) => compression::plain(Reader::with(location, ahead, meter)?),
            Self::Command(command) => compression::plain(pipe::run(command)?),
        };
        plain.map_err(|error| error.at(self))
    }
}

#[derive(Clone)]
pub struct StreamedShard {
    pub origin: Origin,
    /// What a manifest says of it, and where its index is.
    pub listed: Option<(Summary, Location)>,
    pub has_chosen_columns: bool,
}

/// A file's size, and when it was written.
pub type Stamp = (u64, SystemTime);

impl StreamedShard {
    /// Only for a local file with no index, since nothing else would show that it has been replaced.
    pub fn stamp(&self) -> Option<Stamp> {
        let (Origin::File(file), None) = (&self.origin, &self.listed) else { return None };
        let metadata = file.path()?.metadata().ok().filter(std::fs::Metadata::is_file)?;
        Some((metadata.len(), metadata.modified().ok()?))
    }

    /// Its whole index, if it has one.
    pub fn entries(&self) -> Result<Option<Vec<Entry>>> {
        let Some((summary, index)) = &self.listed else { return Ok(None) };
        summary.decode_entries(&index.read(u64::MAX)?).map(Some).map_err(|error| error.at(index))
    }

    /// Hands `take` each sample, checked against the index if there is one.
    pub fn scan(
        &self,
        ahead: u64,
        pool: &Pool,
        meter: &Arc<Meter>,
        mut take: impl FnMut(Scanned) -> Result<()>,
    ) -> Result<()> {
        let mut listed = self.entries()?.map(Vec::into_iter);
        let keep = Keep { pool: pool.clone(), largest: MAX_SAMPLE, checksums: listed.is_some() };
        let mut scanner = Scanner::new(self.origin.open(ahead, meter)?, Some(keep));
        loop {
            let (start, sample) =
                (scanner.offset(), scanner.sample().map_err(|error| error.at(&self.origin))?);
            ensure!(
                listed
                    .as_mut()
                    .is_none_or(|listed| listed.next() == sample.as_ref().map(|sample| sample.entry)),
                Data,
                "{} differs from its index near byte {start}, so it was damaged or altered; restore it, or run \
                 `shardtool index --overwrite` if the change was meant",
                self.origin
            );
            let Some(sample) = sample else { return Ok(()) };
            take(sample)?;
        }
    }
}

pub struct Stream {
    pub shards: Vec<StreamedShard>,
    pub classes: super::Classes,
}

impl Stream {
    /// A streamed sample's number is made of its shard's and its place in that shard.
    pub fn number(shard: usize, row: u64) -> u64 {
        (shard as u64) << 32 | row
    }

    /// The size of these shards, if manifests list them all.
    pub fn listed_bytes(shards: &[StreamedShard]) -> Option<u64> {
        shards.iter().map(|shard| Some(shard.listed.as_ref()?.0.size)).sum()
    }

    pub fn origin_of(&self, number: u64) -> &Origin {
        &self.shards[(number >> 32) as usize].origin
    }

    /// All that is known of the contents without reading them.
    pub fn digest(&self) -> Digest {
        let mut digester = Digester::default();
        digester.bytes("stream");
        for shard in &self.shards {
            match (&shard.listed, &shard.origin) {
                (Some((listed, _)), _) => digester.digest(listed.digest),
                (None, Origin::File(file)) => digester.bytes(file.split().1),
                (None, Origin::Command(command)) => {
                    digester.bytes(pipe::shown(command).rsplit(['/', ' ']).next().unwrap_or_default())
                }
            };
        }
        digester.finish()
    }
}
