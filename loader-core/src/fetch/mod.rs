//! Gets the bytes of the samples that are coming.
//!
//! The order is known, so steps are planned a window at a time (`window`). Samples of a file that is
//! in the page cache are read by the thread that decodes them, and so never leave the CPU's cache
//! (`files`); small ones are read several at a time (`bundles`). All others are joined into spans
//! (`joining`), and fetched ahead (`spans`) within a budget (`held`).

mod bundles;
mod files;
mod held;
mod joining;
mod spans;
mod window;

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::bundles::Bundles;
use self::held::Piece;
pub use self::window::Planner;
use crate::dataset::Shard;
use crate::format::crc32c;
use crate::format::index::Entry;
use crate::order::{Cursor, Row};
use crate::pool::Buffer;
use crate::stats::Meter;
use crate::store::local;
use crate::telemetry::span;
use crate::{Error, Result, ring};

/// Plans one step after another.
pub trait Feeder: Send {
    /// The step that will be planned next.
    fn at(&self) -> Cursor;

    /// The next few steps, at least one and at most `most`, or an error that ends the run.
    fn plan(&mut self, most: usize) -> Result<Vec<Plan>>;
}

/// One step's rows, and where their bytes are.
pub struct Plan {
    pub at: Cursor,
    pub after: Cursor,
    pub rows: Vec<Row>,
    /// For each row, its dataset in the outermost mix.
    pub sources: Vec<u32>,
    pub supply: Supply,
}

pub enum Supply {
    Indexed {
        wants: Vec<Want>,
        shards: Arc<[Opened]>,
        bundles: Arc<Bundles>,
    },
    /// Each row's bytes, already checked.
    Held(Vec<Buffer>),
}

/// A shard that a window reads, and its file if that is being kept open.
pub struct Opened {
    shard: Arc<Shard>,
    file: Option<Arc<File>>,
}

pub struct Want {
    /// Its place among the window's shards.
    shard: u32,
    entry: Entry,
    way: Way,
}

enum Way {
    Direct,
    Bundled { bundle: u32, offset: u32 },
    Fetched(Arc<Piece>),
    Failed(Arc<Error>),
}

/// One thread's reading, which it reports once for many samples.
#[derive(Default)]
pub struct Reading {
    buffer: Vec<u8>,
    /// The time spent on storage, or waiting for it.
    took: Duration,
    latest: Option<Duration>,
    reads: u64,
    bytes: u64,
}

impl Reading {
    /// Reading the clock would cost a small sample a few percent, so only some are timed.
    const TIMED_ONE_IN: u64 = 16;

    /// Counts what has been read, and says how long it took.
    pub fn settle(&mut self, meter: &Meter) -> Duration {
        if let Some(latest) = self.latest.take() {
            meter.file.add(std::mem::take(&mut self.reads), std::mem::take(&mut self.bytes));
            meter.file.timed(latest);
        }
        std::mem::take(&mut self.took)
    }

    fn read_bundle(&mut self, bundles: &Bundles, bundle: u32, shards: &[Opened]) {
        let (start, _span) = (Instant::now(), span!("read", bundle));
        let ((reads, bytes), took) = (bundles.read(bundle, shards), start.elapsed());
        (self.reads, self.bytes, self.took) = (self.reads + reads, self.bytes + bytes, self.took + took);
        self.latest = took.checked_div(reads as u32).or(self.latest);
    }

    fn read(&mut self, opened: &Opened, entry: &Entry) -> Result<&[u8]> {
        let weight = if entry.length > 32 << 10 { 1 } else { Self::TIMED_ONE_IN };
        let start = self.reads.is_multiple_of(weight).then(Instant::now);
        let _span = start.and_then(|_| span!("read", shard = %opened.shard.location(), bytes = entry.length));
        let own = if opened.file.is_none() { opened.shard.data.object.open()? } else { None };
        let (Some(file), Some(path)) =
            (opened.file.as_deref().or(own.as_ref()), opened.shard.location().path())
        else {
            unreachable!("only local files are read directly")
        };
        let buffer = ring::scratch(&mut self.buffer, entry.length as usize)?;
        local::read_at(file, path, buffer, entry.offset)?;
        if let Some(start) = start {
            // A task's first read is always timed, and stands only for itself.
            self.took +=
                *self.latest.insert(start.elapsed()) * if self.reads == 0 { 1 } else { weight as u32 };
        }
        (self.reads, self.bytes) = (self.reads + 1, self.bytes + entry.length);
        Ok(buffer)
    }
}

impl Plan {
    /// Hands `take` a row's bytes, once they have come and their checksum is right.
    pub fn with_sample<T>(
        &self,
        row: usize,
        reading: &mut Reading,
        meter: &Arc<Meter>,
        take: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let (wants, shards, bundles) = match &self.supply {
            Supply::Held(samples) => return Ok(take(&samples[row])),
            Supply::Indexed { wants, shards, bundles } => (wants, shards, bundles),
        };
        let (Want { entry, way, .. }, opened) = (&wants[row], &shards[wants[row].shard as usize]);
        let bundled = |want: &Want| match want.way {
            Way::Bundled { bundle, offset } => {
                Some(&bundles.bytes(bundle)??[offset as usize..][..want.entry.length as usize])
            }
            _ => None,
        };
        let bytes = match way {
            Way::Direct => reading.read(opened, entry)?,
            Way::Bundled { bundle, .. } => {
                if bundles.bytes(*bundle).is_none() {
                    reading.read_bundle(bundles, *bundle, shards);
                }
                if let Some(later) = wants.get(row + 2).and_then(bundled) {
                    bundles::prefetch(later);
                }
                match bundled(&wants[row]) {
                    Some(checked) => return Ok(take(checked)),
                    None => reading.read(opened, entry)?,
                }
            }
            Way::Fetched(piece) => piece.wait(entry.range(), &mut reading.took)?,
            Way::Failed(error) => return Err(Error::clone(error)),
        };
        Ok(if crc32c(bytes) == entry.crc {
            take(bytes)
        } else {
            take(&opened.shard.sample_again(entry, meter)?)
        })
    }

    /// The bytes of its samples.
    pub fn bytes(&self) -> u64 {
        match &self.supply {
            Supply::Indexed { wants, .. } => wants.iter().map(|want| want.entry.length).sum(),
            Supply::Held(samples) => samples.iter().map(|sample| sample.len() as u64).sum(),
        }
    }

    /// The first shard whose bytes have not come.
    pub fn awaited(&self) -> Option<&Shard> {
        let Supply::Indexed { wants, shards, .. } = &self.supply else { return None };
        let late = wants.iter().find(|want| matches!(&want.way, Way::Fetched(piece) if !piece.has_come()))?;
        Some(&shards[late.shard as usize].shard)
    }
}
