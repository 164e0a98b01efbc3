//! Where the next batch is, and where the next iteration begins.

use loader_base::{Result, ensure};

use super::Pipeline;
use crate::order::{Cursor, MAX_COUNT, Order, State};

#[derive(Clone, Copy)]
pub struct Position {
    /// The place after the last batch that was handed over.
    cursor: Cursor,
    next_start: NextStart,
    has_begun: bool,
}

#[derive(Clone, Copy)]
enum NextStart {
    /// The next iteration is the next epoch, or the current epoch if none of its batches has been taken.
    Following,
    /// The caller has set the epoch.
    Epoch(Cursor),
    /// The caller has loaded a state or sought a step. Trainers then set that same epoch, which must not undo it.
    Loaded(Cursor),
}

/// A position in plain values.
pub struct Snapshot {
    pub state: State,
    /// Whether the next iteration begins at the state, and whether that came from a load or a seek.
    pub is_chosen: bool,
    pub is_loaded: bool,
    pub has_begun: bool,
}

/// Returns `at`, or the start of the next iteration if no step is left there.
pub(crate) fn skip_if_spent(order: &dyn Order, at: Cursor) -> Cursor {
    if order.is_spent(at) { order.seek_iteration(at, at.iteration + 1) } else { at }
}

impl Position {
    pub fn new(cursor: Cursor) -> Self {
        Self { cursor, next_start: NextStart::Following, has_begun: false }
    }

    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub fn advance(&mut self, after: Cursor) {
        self.cursor = after;
    }

    pub fn load(&mut self, at: Cursor) {
        self.cursor = at;
        self.next_start = NextStart::Loaded(at);
    }

    pub fn set_epoch(&mut self, order: &dyn Order, epoch: u64) -> Result<()> {
        ensure!(epoch < MAX_COUNT, Usage, "an epoch must be less than 2**48, not {epoch}");
        match self.next_start {
            NextStart::Loaded(at) if at.iteration == epoch => {}
            NextStart::Loaded(_) => self.load(order.seek_iteration(self.cursor, epoch)),
            NextStart::Following | NextStart::Epoch(_) => {
                self.cursor = order.seek_iteration(self.cursor, epoch);
                self.next_start = NextStart::Epoch(self.cursor);
            }
        }
        Ok(())
    }

    pub(crate) fn next_start(&self, order: &dyn Order) -> Cursor {
        match self.next_start {
            NextStart::Epoch(at) | NextStart::Loaded(at) => at,
            NextStart::Following if self.cursor.step == 0 => self.cursor,
            NextStart::Following => order.seek_iteration(self.cursor, self.cursor.iteration + 1),
        }
    }

    /// Moves to the start of a new iteration, and returns that position. It returns `None` if the iteration has no steps
    /// left.
    pub fn begin(&mut self, order: &dyn Order) -> Option<Cursor> {
        let start = self.next_start(order);
        *self =
            Self { cursor: skip_if_spent(order, start), next_start: NextStart::Following, has_begun: true };
        (!order.is_spent(start)).then_some(start)
    }

    /// Moves to the same place in the order of another rank and world size.
    pub(crate) fn carry_over(&mut self, old: &Pipeline, new: &Pipeline) -> Result<()> {
        let is_loaded = matches!(self.next_start, NextStart::Loaded(_));
        let is_untouched = !is_loaded && self.cursor == old.order().start(self.cursor.iteration);
        let carry = |at: Cursor| match is_untouched {
            true => Ok(new.order().start(at.iteration)),
            false => new.resume(&old.state(at)),
        };
        let next_start = match self.next_start {
            NextStart::Following => NextStart::Following,
            NextStart::Epoch(at) => NextStart::Epoch(carry(at)?),
            NextStart::Loaded(at) => NextStart::Loaded(carry(at)?),
        };
        *self = Self { cursor: carry(self.cursor)?, next_start, ..*self };
        Ok(())
    }

    pub fn snapshot(&self, pipeline: &Pipeline) -> Snapshot {
        Snapshot {
            state: pipeline.state(self.cursor),
            is_chosen: !matches!(self.next_start, NextStart::Following),
            is_loaded: matches!(self.next_start, NextStart::Loaded(_)),
            has_begun: self.has_begun,
        }
    }

    pub fn restore(snapshot: &Snapshot, pipeline: &Pipeline) -> Result<Self> {
        let Snapshot { is_chosen, is_loaded, has_begun, .. } = *snapshot;
        // A loader that was never used may be copied to a job of any size, even if it is streamed.
        if !is_chosen && !has_begun {
            return Ok(Self::new(pipeline.order().start(0)));
        }
        let cursor = pipeline.resume(&snapshot.state)?;
        let next_start = match (is_chosen, is_loaded) {
            (false, _) => NextStart::Following,
            (true, false) => NextStart::Epoch(cursor),
            (true, true) => NextStart::Loaded(cursor),
        };
        Ok(Self { cursor, next_start, has_begun })
    }
}
