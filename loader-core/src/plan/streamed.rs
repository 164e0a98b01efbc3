//! Plans batches of a stream, by reading it: each step takes the next samples of the shuffle buffer.

use std::collections::VecDeque;
use std::sync::Arc;

use loader_base::pool::Pool;
use loader_base::stats::Meter;
use loader_base::{Result, ensure, error, interrupt};
use loader_store::cache::{Records, Share};
use loader_store::net::{self, Net};

use super::{AccessPattern, BatchPlan, Contents, Planner, Read, Source, StepOutline, WindowSize};
use crate::dataset::stream::Stream;
use crate::fetch::shuffle_buffer::{ShuffleBuffer, StreamContext, StreamedSample};
use crate::order::{Batching, Cursor, Order, Row, StreamSchedule};

/// A resume that must read this many samples again is logged, because it takes long.
const LONG_REPLAY: u64 = 100_000;
const PAST_THE_END: &str = "the position is past the end of the streamed dataset";

pub struct StreamedSource {
    stream: Arc<Stream>,
    schedule: StreamSchedule,
}

impl StreamedSource {
    pub fn new(stream: Arc<Stream>, batching: Batching, memory: u64) -> Result<Self> {
        Ok(Self { schedule: StreamSchedule::new(batching, memory)?, stream })
    }
}

impl Source for StreamedSource {
    fn order(&self) -> &dyn Order {
        &self.schedule
    }

    fn access_pattern(&self) -> AccessPattern {
        AccessPattern {
            mean_size: 0,
            plan_bytes_per_row: super::sample_reads::PLAN_BYTES_PER_READ,
            open_strands: 1,
            run_bytes: 0,
            reads_runs: true,
            node_bytes: 0,
            share: Share::NONE,
            may_read_ahead: false,
            may_fill_page_cache: true,
            has_in_place: false,
        }
    }

    fn planner(&self, at: Cursor, memory: u64, meter: Arc<Meter>) -> Box<dyn Planner> {
        let context = StreamContext {
            stream: self.stream.clone(),
            batching: self.schedule.batching,
            pool: Pool::new(memory),
            meter,
        };
        Box::new(StreamPlanner {
            context,
            schedule: self.schedule,
            at,
            buffer: None,
            ahead: VecDeque::new(),
            _net: net::lease(),
        })
    }

    fn planning_waits_for(&self) -> &'static str {
        "the streamed shards"
    }

    fn outline(&self, _: Cursor, _: u64) -> Result<StepOutline> {
        Err(error!(
            Usage,
            "a streamed dataset's samples are known only by reading them; run `shardtool index` on it"
        ))
    }

    fn shard_of(&self, row: Row) -> String {
        self.stream.origin_of(row.id.index).to_string()
    }

    /// Plans a substitute from the same batch, because a stream has no other samples at hand.
    fn substitute(
        &self,
        plan: &BatchPlan,
        row: usize,
        attempt: u64,
        _: &Arc<Meter>,
    ) -> Result<Option<BatchPlan>> {
        let Some(other) = (row + 1..plan.rows.len()).chain(0..row).nth(attempt as usize) else {
            return Ok(None);
        };
        let [Read::Ready(bytes)] = &plan.reads[plan.reads_of(other..other + 1)] else { return Ok(None) };
        let mut alone = BatchPlan::new(plan.at, plan.after);
        if matches!(plan.contents, Contents::Encoded) {
            alone.contents = Contents::Encoded;
        }
        alone.push(Row { pad: true, ..plan.rows[other].row }, [Read::Ready(bytes.to_vec().into())]);
        Ok(Some(alone))
    }

    fn records(&self, _: u64) -> Option<Records> {
        None
    }
}

struct StreamPlanner {
    context: StreamContext,
    schedule: StreamSchedule,
    at: Cursor,
    /// The shuffle buffer, which is `None` before an epoch's first step.
    buffer: Option<ShuffleBuffer>,
    /// Samples that were drawn to tell whether a batch is the last.
    ahead: VecDeque<StreamedSample>,
    _net: Arc<Net>,
}

impl StreamPlanner {
    fn begin_epoch(&self, epoch: u64) -> ShuffleBuffer {
        ShuffleBuffer::new(self.context.clone(), epoch, self.at.run)
    }

    /// Returns the next sample. Under `steps`, one epoch runs into the next.
    fn draw(&self, buffer: &mut ShuffleBuffer) -> Result<Option<StreamedSample>> {
        loop {
            let sample = buffer.draw()?;
            ensure!(
                buffer.has_given_any(),
                Data,
                "this rank's shards hold no samples; check the source, and that there are enough for every rank"
            );
            if sample.is_some() || self.schedule.batching.steps.is_none() {
                return Ok(sample);
            }
            *buffer = self.begin_epoch(buffer.epoch() + 1);
        }
    }

    /// Reads the stream again up to the saved position.
    fn replay(&self) -> Result<ShuffleBuffer> {
        let mut buffer = self.begin_epoch(self.at.epoch);
        if self.at.position > LONG_REPLAY {
            log::warn!(
                "resuming a streamed dataset reads its first {} samples again; with `shardtool index` it would not",
                self.at.position
            );
        }
        for _ in 0..self.at.position {
            interrupt::check()?;
            ensure!(self.draw(&mut buffer)?.is_some(), Usage, "{PAST_THE_END}");
        }
        Ok(buffer)
    }

    /// Returns how many samples must follow a batch for there to be another batch.
    fn samples_for_another_step(&self) -> usize {
        match self.schedule.batching {
            Batching { steps: Some(_), .. } => 0,
            Batching { drop_last: true, batch_size, .. } => batch_size as usize,
            _ => 1,
        }
    }
}

impl Planner for StreamPlanner {
    fn at(&self) -> Cursor {
        self.at
    }

    fn plan(&mut self, _: WindowSize) -> Result<Vec<BatchPlan>> {
        let batch_size = self.schedule.batching.batch_size as usize;
        let wanted = batch_size + self.samples_for_another_step();
        let mut buffer = self.buffer.take().map_or_else(|| self.replay(), Ok)?;
        while self.ahead.len() < wanted {
            let Some(sample) = self.draw(&mut buffer)? else { break };
            self.ahead.push_back(sample);
        }

        let left = self.ahead.len();
        ensure!(left > 0, Usage, "{PAST_THE_END}");
        ensure!(
            left >= batch_size || !self.schedule.batching.drop_last,
            Usage,
            "drop_last would drop all {left} samples; use a smaller batch, or drop_last=False"
        );
        let is_last = left < wanted;
        let mut plan = BatchPlan::new(self.at, self.schedule.advance(self.at, is_last));
        if self.context.stream.is_converted() {
            plan.contents = Contents::Encoded;
        }
        for StreamedSample { row, bytes } in self.ahead.drain(..left.min(batch_size)) {
            plan.push(row, [Read::Ready(bytes)]);
        }
        if is_last {
            self.ahead.clear();
        } else {
            self.buffer = Some(buffer);
        }
        self.at = plan.after;
        Ok(vec![plan])
    }
}
