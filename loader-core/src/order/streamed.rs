//! Places in a stream. A position counts the rows that a rank has taken: in this epoch or, under
//! `steps`, since the stream began. `run` holds the size of the shuffle buffer, so that a resumed
//! stream replays the same order under any memory budget.

use loader_base::{Result, ensure};

use super::{Batching, Cursor, Order, State};

const LARGEST_BUFFER: u64 = 256 << 20;

#[derive(Clone, Copy)]
pub struct StreamSchedule {
    pub batching: Batching,
    buffer: u64,
}

impl StreamSchedule {
    pub fn new(batching: Batching, memory: u64) -> Result<Self> {
        batching.check()?;
        ensure!(
            batching.world_size == 1 || batching.steps.is_some(),
            Usage,
            "a streamed dataset has no length, so ranks would end at different steps; pass steps=, or give it an \
             index with `shardtool index`"
        );
        ensure!(
            batching.shuffle.keeps_lanes(),
            Usage,
            "a streamed dataset cannot have shuffle=\"full\"; use True, or run `shardtool index`"
        );
        Ok(Self { batching, buffer: (memory / 2).clamp(1, LARGEST_BUFFER) })
    }

    /// Returns the place after a step. `is_last` says that the data ended with it.
    pub fn advance(&self, at: Cursor, is_last: bool) -> Cursor {
        let next = Cursor { position: at.position + self.batching.batch_size, step: at.step + 1, ..at };
        if is_last || self.is_spent(next) { self.seek_iteration(next, at.iteration + 1) } else { next }
    }
}

impl Order for StreamSchedule {
    fn batching(&self) -> &Batching {
        &self.batching
    }

    fn steps(&self) -> Option<u64> {
        self.batching.steps
    }

    fn start(&self, iteration: u64) -> Cursor {
        let origin = Cursor {
            epoch: 0,
            position: 0,
            lanes: 1,
            run: self.buffer,
            iteration: 0,
            step: 0,
            end: u64::MAX,
            ..Cursor::default()
        };
        self.seek_iteration(origin, iteration)
    }

    fn seek_iteration(&self, from: Cursor, iteration: u64) -> Cursor {
        let Some(steps) = self.batching.steps else {
            return Cursor { epoch: iteration, iteration, position: 0, step: 0, run: self.buffer, ..from };
        };
        let ahead = iteration
            .checked_sub(from.iteration)
            .and_then(|loops| loops.saturating_mul(steps).checked_sub(from.step.min(steps)));
        let (origin, steps) =
            ahead.map_or((0, iteration.saturating_mul(steps)), |steps| (from.position, steps));
        Cursor {
            position: origin.saturating_add(steps.saturating_mul(self.batching.batch_size)),
            iteration,
            step: 0,
            ..from
        }
    }

    fn seek_step(&self, from: Cursor, step: u64) -> Cursor {
        let rows = |steps: u64| steps.saturating_mul(self.batching.batch_size);
        let position = from.position.saturating_add(rows(step)).saturating_sub(rows(from.step));
        Cursor { position, step, ..from }
    }

    fn is_spent(&self, at: Cursor) -> bool {
        self.batching.steps.is_some_and(|steps| at.step >= steps)
    }

    fn samples_before(&self, at: Cursor) -> Option<u128> {
        self.batching.steps.map(|_| u128::from(at.position) * u128::from(self.batching.world_size))
    }

    fn tied_world_size(&self) -> u64 {
        self.batching.world_size
    }

    fn resume(&self, state: &State) -> Result<Cursor> {
        let State { epoch, position, run, iteration, step, world_size, .. } = *state;
        let ranks = self.batching.world_size;
        ensure!(
            world_size == ranks,
            Usage,
            "the state of a streamed dataset was saved with world_size={world_size}, and cannot resume with \
             {ranks}; run `shardtool index` to make later states resume at any world size"
        );
        let iteration = if self.batching.steps.is_some() { iteration } else { epoch };
        Ok(Cursor { epoch, position, lanes: 1, run, iteration, step, end: u64::MAX, ..Cursor::default() })
    }
}
