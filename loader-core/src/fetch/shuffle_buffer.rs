//! One rank's share of one epoch of a stream: several shards are read at once, in turn, through a shuffle
//! buffer. Threads read ahead, but which sample comes next never depends on them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossbeam::channel::{Receiver, Sender, bounded};
use loader_base::error::guarded;
use loader_base::memory::share;
use loader_base::pool::{Buffer, Pool};
use loader_base::random::{Generator, Key, Purpose};
use loader_base::stats::Meter;
use loader_base::{Error, Result, ensure, interrupt, process};

use crate::dataset::stream::{Stamp, Stream};
use crate::order::{Batching, Row};

/// The number of shards that are read in turn. Saved states depend on it, and on every constant down to `READS_PER_DRAW`.
const OPEN_SHARDS: usize = 8;
/// Each file that is opened costs a request to the Hub, which allows few. So many ranks each read fewer files of another
/// format at once, and about this many in all.
const OPEN_CONVERTED_FILES: u64 = 256;
const MAX_SAMPLES: u64 = 20_000;
/// Samples begin to leave once the buffer holds its limit divided by this, so that the first batch comes soon.
const HEAD_START_DIVISOR: u64 = 16;
/// From then on, this many samples are read for each one that leaves, until the buffer is full.
const READS_PER_DRAW: usize = 2;
/// Without shuffling, a second shard is opened only in order to hide the wait for it.
const OPEN_SHARDS_IN_ORDER: usize = 2;
const MAX_CHUNK_BYTES: u64 = 1 << 20;
/// A chunk has at most this fraction of the samples so far, so that a slow source is not waited for.
const MAX_CHUNK_FRACTION: f64 = 0.125;

pub struct StreamedSample {
    pub row: Row,
    pub bytes: Buffer,
}

type Chunk = Result<Vec<StreamedSample>>;

/// What all epochs of a stream share.
#[derive(Clone)]
pub struct StreamContext {
    pub stream: Arc<Stream>,
    pub batching: Batching,
    pub pool: Pool,
    pub meter: Arc<Meter>,
}

impl StreamContext {
    /// Returns whether there are fewer shards than ranks. Every rank then reads them all and keeps its share of the
    /// samples.
    fn shares_shards(&self) -> bool {
        (self.stream.shards.len() as u64) < self.batching.world_size
    }

    /// Sends this rank's samples of a shard, with about `ahead` bytes fetched before they are needed.
    fn send_samples(&self, shard: usize, epoch: u64, ahead: u64, sender: &Sender<Chunk>) {
        let Batching { rank, world_size, .. } = self.batching;
        let mut chunk = Vec::new();
        let mut chunk_bytes = 0;
        let mut number = 0;
        let scan = || {
            super::stream::samples(&self.stream.shards[shard], ahead, &self.pool, &self.meter, |bytes| {
                if !self.shares_shards() || (shard as u64 + number) % world_size == rank {
                    let row = Row::new(0, Stream::number(shard, number), epoch);
                    chunk_bytes += bytes.len() as u64;
                    chunk.push(StreamedSample { row, bytes });
                }
                number += 1;
                if chunk_bytes >= (ahead / 4).min(MAX_CHUNK_BYTES)
                    || chunk.len() as u64 > share(MAX_CHUNK_FRACTION, number)
                {
                    chunk_bytes = 0;
                    sender.send(Ok(std::mem::take(&mut chunk))).map_err(|_| Error::interrupted())?;
                }
                interrupt::check()
            })
        };
        let ended = guarded(scan);
        let _ = sender.send(Ok(chunk)).and_then(|()| sender.send(ended.map(|()| Vec::new())));
    }
}

/// One shard's samples, from the thread that reads it.
struct ShardReader {
    chunks: Receiver<Chunk>,
    ready: std::vec::IntoIter<StreamedSample>,
    stop: Arc<AtomicBool>,
}

impl ShardReader {
    fn start(context: StreamContext, shard: usize, epoch: u64, ahead: u64) -> Result<Self> {
        let (sender, chunks) = bounded(1);
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        process::spawn("stream", move || {
            interrupt::scope(
                move || stopped.load(Relaxed),
                || context.send_samples(shard, epoch, ahead, &sender),
            );
        })?;
        Ok(Self { chunks, ready: Vec::new().into_iter(), stop })
    }

    fn next(&mut self) -> Result<Option<StreamedSample>> {
        while self.ready.len() == 0 {
            let Some(chunk) = interrupt::receive(&self.chunks)? else { return Ok(None) };
            self.ready = chunk?.into_iter();
        }
        Ok(self.ready.next())
    }
}

impl Drop for ShardReader {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        // The thread ends its command before it closes the channel. If the process exited sooner, that command would keep
        // running.
        while self.chunks.recv_timeout(3 * interrupt::SLICE).is_ok() {}
    }
}

pub struct ShuffleBuffer {
    context: StreamContext,
    epoch: u64,
    /// The shards that have not been opened yet, each with its stamp at the start of the epoch.
    unopened: VecDeque<(usize, Option<Stamp>)>,
    readers: VecDeque<ShardReader>,
    random: Generator,
    samples: Vec<StreamedSample>,
    bytes: u64,
    max_bytes: u64,
    has_given_any: bool,
}

impl ShuffleBuffer {
    pub fn new(context: StreamContext, epoch: u64, max_bytes: u64) -> Self {
        let Batching { seed, shuffle, rank, world_size, .. } = context.batching;
        let key = Key::new(seed, epoch, Purpose::Stream);
        let mut shards: Vec<usize> = (0..context.stream.shards.len()).collect();
        if shuffle.is_random() {
            key.generator().shuffle(&mut shards);
        }
        let own = match context.shares_shards() {
            true => shards,
            false => shards.into_iter().skip(rank as usize).step_by(world_size as usize).collect(),
        };
        let unopened = own.into_iter().map(|shard| (shard, context.stream.shards[shard].stamp())).collect();
        Self {
            context,
            epoch,
            unopened,
            readers: VecDeque::new(),
            random: key.with(rank).generator(),
            samples: Vec::new(),
            bytes: 0,
            max_bytes,
            has_given_any: false,
        }
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn has_given_any(&self) -> bool {
        self.has_given_any
    }

    fn is_shuffled(&self) -> bool {
        self.context.batching.shuffle.is_random()
    }

    fn open_shards(&mut self) -> Result<()> {
        let mut wanted = if self.is_shuffled() { OPEN_SHARDS } else { OPEN_SHARDS_IN_ORDER };
        if self.context.stream.is_converted() {
            wanted = wanted.min(OPEN_CONVERTED_FILES.div_ceil(self.context.batching.world_size) as usize);
        }
        // All readers together hold no more bytes than the shuffle buffer may.
        let ahead = self.max_bytes / OPEN_SHARDS as u64 / 2;
        while self.readers.len() < wanted {
            let Some((shard, stamp)) = self.unopened.pop_front() else { break };
            let file = &self.context.stream.shards[shard];
            ensure!(
                stamp.is_none() || file.stamp() == stamp,
                Data,
                "{} was replaced or removed during the epoch; open the dataset again once it has stopped changing",
                file.origin
            );
            self.readers.push_back(ShardReader::start(self.context.clone(), shard, self.epoch, ahead)?);
        }
        Ok(())
    }

    /// Returns the next sample of the shard whose turn it is.
    fn read(&mut self) -> Result<Option<StreamedSample>> {
        loop {
            self.open_shards()?;
            let Some(reader) = self.readers.front_mut() else { return Ok(None) };
            if let Some(sample) = reader.next()? {
                self.readers.rotate_left(self.is_shuffled().into());
                return Ok(Some(sample));
            }
            self.readers.pop_front();
        }
    }

    /// Returns whether the buffer has reached either of its limits, divided by `divisor`.
    fn is_filled_to(&self, divisor: u64) -> bool {
        let count = self.samples.len() as u64;
        count > 0 && (count * divisor >= MAX_SAMPLES || self.bytes * divisor >= self.max_bytes)
    }

    fn fill(&mut self) -> Result<()> {
        for reads in 0.. {
            if self.is_filled_to(if reads < READS_PER_DRAW { 1 } else { HEAD_START_DIVISOR }) {
                break;
            }
            let Some(sample) = self.read()? else { break };
            self.bytes += sample.bytes.len() as u64;
            self.samples.push(sample);
        }
        Ok(())
    }

    fn draw_at_random(&mut self) -> Result<Option<StreamedSample>> {
        self.fill()?;
        if self.samples.is_empty() {
            return Ok(None);
        }
        let place = self.random.below(self.samples.len() as u64);
        let sample = self.samples.swap_remove(place as usize);
        self.bytes -= sample.bytes.len() as u64;
        Ok(Some(sample))
    }

    /// Returns the epoch's next sample, or `None` at its end.
    pub fn draw(&mut self) -> Result<Option<StreamedSample>> {
        let sample = if self.is_shuffled() { self.draw_at_random()? } else { self.read()? };
        self.has_given_any |= sample.is_some();
        Ok(sample)
    }
}

impl Drop for ShuffleBuffer {
    /// Stops all readers at once, and then waits for them one by one.
    fn drop(&mut self) {
        self.readers.iter().for_each(|reader| reader.stop.store(true, Relaxed));
    }
}
