//! Reads several shards at once, in turn, through a shuffle buffer. Threads read ahead, but which
//! sample comes next never depends on them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossbeam::channel::{Receiver, bounded};

use super::{Stream, StreamSchedule};
use crate::error::guarded;
use crate::fetch::{Feeder, Plan, Supply};
use crate::order::random::{Generator, Key, Purpose};
use crate::order::{Batching, Cursor, Row, Shuffle};
use crate::pool::{Buffer, Pool};
use crate::stats::Meter;
use crate::store::net::{self, Net};
use crate::{Error, Result, ensure, interrupt, process};

const OPEN_SHARDS: usize = 8;
const MOST_BUFFERED: usize = 20_000;
/// Samples leave once the buffer holds this share of its limits. It then fills as they do.
const HEAD_START: u64 = 16;

type Sample = (Row, Buffer);

/// One shard's samples, from the thread that reads it.
struct Tap {
    chunks: Receiver<Result<Vec<Sample>>>,
    ready: std::vec::IntoIter<Sample>,
    stop: Arc<AtomicBool>,
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        // The thread ends its command before it hangs up. Exiting sooner would leave that running.
        while self.chunks.recv_timeout(3 * interrupt::SLICE).is_ok() {}
    }
}

impl Tap {
    fn next(&mut self) -> Result<Option<Sample>> {
        while self.ready.len() == 0 {
            let Some(chunk) = interrupt::receive(&self.chunks)? else { return Ok(None) };
            self.ready = chunk?.into_iter();
        }
        Ok(self.ready.next())
    }
}

/// One rank's share of one epoch.
struct Pass {
    stream: Arc<Stream>,
    pool: Pool,
    meter: Arc<Meter>,
    batching: Batching,
    epoch: u64,
    unopened: VecDeque<usize>,
    taps: VecDeque<Tap>,
    random: Generator,
    buffer: Vec<Sample>,
    buffered: u64,
    limit: u64,
    given: u64,
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.taps.iter().for_each(|tap| tap.stop.store(true, Relaxed));
    }
}

impl Pass {
    fn new(
        stream: Arc<Stream>,
        batching: Batching,
        epoch: u64,
        limit: u64,
        pool: Pool,
        meter: Arc<Meter>,
    ) -> Self {
        let (key, ranks) = (Key::new(batching.seed, epoch, Purpose::Stream), batching.world_size as usize);
        let mut order: Vec<usize> = (0..stream.shards.len()).collect();
        if batching.shuffle != Shuffle::Off {
            key.generator().shuffle(&mut order);
        }
        // With fewer shards than ranks, every rank reads them all and keeps its share of the samples.
        let unopened = if order.len() < ranks {
            order.into()
        } else {
            order.into_iter().skip(batching.rank as usize).step_by(ranks).collect()
        };
        let (taps, buffer, random) = (VecDeque::new(), Vec::new(), key.with(batching.rank).generator());
        Self {
            stream,
            pool,
            meter,
            batching,
            epoch,
            unopened,
            taps,
            random,
            buffer,
            buffered: 0,
            limit,
            given: 0,
        }
    }

    fn open(&self, shard: usize) -> Result<Tap> {
        let (stream, pool, meter, epoch, Batching { rank, world_size, .. }) =
            (self.stream.clone(), self.pool.clone(), self.meter.clone(), self.epoch, self.batching);
        let ((sender, chunks), stop) = (bounded(1), Arc::new(AtomicBool::new(false)));
        // Between them, the taps hold no more than the buffer may.
        let (ahead, stopped) = (self.limit / OPEN_SHARDS as u64 / 2, stop.clone());
        let is_ours = move |row: u64, shards: usize| {
            shards as u64 >= world_size || (shard as u64 + row) % world_size == rank
        };
        process::spawn("stream", move || {
            let (mut chunk, mut bytes, mut row) = (Vec::new(), 0, 0);
            let read = || {
                stream.shards[shard].scan(ahead, &pool, &meter, |sample| {
                    if is_ours(row, stream.shards.len()) {
                        bytes += sample.entry.length;
                        chunk.push((
                            Row { sample: Stream::number(shard, row), epoch, pad: false },
                            sample.bytes,
                        ));
                    }
                    row += 1;
                    // Chunks start small, so that a slow source is not waited for.
                    if bytes >= (ahead / 4).min(1 << 20) || chunk.len() as u64 > row / 8 {
                        bytes = 0;
                        sender.send(Ok(std::mem::take(&mut chunk))).map_err(|_| Error::interrupted())?;
                    }
                    interrupt::check()
                })
            };
            let end = interrupt::scope(move || stopped.load(Relaxed), || guarded(read));
            let _ = sender.send(Ok(chunk)).and_then(|()| sender.send(end.map(|()| Vec::new())));
        })?;
        Ok(Tap { chunks, ready: Vec::new().into_iter(), stop })
    }

    fn read(&mut self) -> Result<Option<Sample>> {
        let shuffled = self.batching.shuffle != Shuffle::Off;
        loop {
            while self.taps.len() < if shuffled { OPEN_SHARDS } else { 2 } {
                let Some(shard) = self.unopened.pop_front() else { break };
                let tap = self.open(shard)?;
                self.taps.push_back(tap);
            }
            let Some(tap) = self.taps.front_mut() else { return Ok(None) };
            match tap.next()? {
                Some(sample) => {
                    self.taps.rotate_left(shuffled.into());
                    return Ok(Some(sample));
                }
                None => drop(self.taps.pop_front()),
            }
        }
    }

    fn next(&mut self) -> Result<Option<Sample>> {
        if self.batching.shuffle == Shuffle::Off {
            return self.read().inspect(|sample| self.given += u64::from(sample.is_some()));
        }
        for taken in 0.. {
            let share = if taken < 2 { 1 } else { HEAD_START };
            if !self.buffer.is_empty()
                && (self.buffer.len() as u64 * share >= MOST_BUFFERED as u64
                    || self.buffered * share >= self.limit)
            {
                break;
            }
            let Some(sample) = self.read()? else { break };
            self.buffered += sample.1.len() as u64;
            self.buffer.push(sample);
        }
        if self.buffer.is_empty() {
            return Ok(None);
        }
        let sample = self.buffer.swap_remove(self.random.below(self.buffer.len() as u64) as usize);
        (self.buffered, self.given) = (self.buffered - sample.1.len() as u64, self.given + 1);
        Ok(Some(sample))
    }
}

pub struct StreamFeeder {
    stream: Arc<Stream>,
    schedule: StreamSchedule,
    pool: Pool,
    meter: Arc<Meter>,
    at: Cursor,
    pass: Option<Pass>,
    /// Read ahead, to tell whether a batch is the last.
    ahead: VecDeque<Sample>,
    _net: Arc<Net>,
}

impl StreamFeeder {
    pub fn new(
        stream: Arc<Stream>,
        schedule: StreamSchedule,
        at: Cursor,
        budget: u64,
        meter: Arc<Meter>,
    ) -> Self {
        Self {
            stream,
            schedule,
            pool: Pool::new(budget),
            meter,
            at,
            pass: None,
            ahead: VecDeque::new(),
            _net: net::lease(),
        }
    }

    fn begin(&self, epoch: u64) -> Pass {
        Pass::new(
            self.stream.clone(),
            self.schedule.batching,
            epoch,
            self.at.run,
            self.pool.clone(),
            self.meter.clone(),
        )
    }

    /// Under `steps`, one epoch runs into the next.
    fn draw(&self, pass: &mut Pass) -> Result<Option<Sample>> {
        loop {
            let sample = pass.next()?;
            ensure!(
                pass.given > 0,
                Data,
                "this rank's shards hold no samples; check the source, and that there are enough for every rank"
            );
            if sample.is_some() || self.schedule.batching.steps.is_none() {
                return Ok(sample);
            }
            *pass = self.begin(pass.epoch + 1);
        }
    }

    fn replay(&self) -> Result<Pass> {
        let mut pass = self.begin(self.at.epoch);
        if self.at.position > 100_000 {
            log::warn!(
                "resuming a streamed dataset reads its first {} samples again; with `shardtool index` it would not",
                self.at.position
            );
        }
        for _ in 0..self.at.position {
            interrupt::check()?;
            ensure!(
                self.draw(&mut pass)?.is_some(),
                Usage,
                "the state's position is past the end of the streamed dataset"
            );
        }
        Ok(pass)
    }
}

impl Feeder for StreamFeeder {
    fn at(&self) -> Cursor {
        self.at
    }

    fn plan(&mut self, _most: usize) -> Result<Vec<Plan>> {
        let Batching { batch_size, drop_last, steps, .. } = self.schedule.batching;
        let mut pass = self.pass.take().map_or_else(|| self.replay(), Ok)?;
        let (size, for_another) = (
            batch_size as usize,
            if steps.is_some() {
                0
            } else if drop_last {
                batch_size as usize
            } else {
                1
            },
        );
        while self.ahead.len() < size + for_another {
            let Some(sample) = self.draw(&mut pass)? else { break };
            self.ahead.push_back(sample);
        }
        let left = self.ahead.len();
        ensure!(left > 0, Usage, "the state's position is past the end of the streamed dataset");
        ensure!(
            left >= size || !drop_last,
            Usage,
            "drop_last would drop all {left} samples; use a smaller batch, or drop_last=False"
        );
        let is_last = left < size + for_another;
        let (rows, bytes): (Vec<_>, _) = self.ahead.drain(..left.min(size)).unzip();
        if is_last {
            self.ahead.clear()
        } else {
            self.pass = Some(pass)
        }
        let at = self.at;
        self.at = self.schedule.advance(at, is_last);
        Ok(vec![Plan { at, after: self.at, sources: vec![0; rows.len()], rows, supply: Supply::Held(bytes) }])
    }
}
