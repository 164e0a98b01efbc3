//! How a cursor moves through the windows of buckets.

use loader_base::{Result, ensure, interrupt};

use super::{BucketOrder, MAX_DRAWS, SavedWindow, Window};
use crate::dataset::strands::run_length;
use crate::order::{Batching, Cursor, MAX_COUNT, Order, State};

impl BucketOrder {
    pub(super) fn epoch_start(&self, epoch: u64) -> Cursor {
        let lanes = self.batching.global() / self.batching.batch_size;
        let version = self.epochs.version(epoch);
        Cursor {
            epoch,
            lanes,
            run: run_length(version.rows, version.nominal_size, lanes),
            iteration: epoch,
            end: version.rows,
            window: Window { cut: self.cut, ..Window::default() },
            ..Cursor::default()
        }
    }

    /// Returns the start of the epoch that a cursor is in, with that epoch's lanes.
    fn rewound(&self, at: Cursor, epoch: u64) -> Cursor {
        let start = self.epoch_start(epoch);
        if epoch == at.epoch { Cursor { lanes: at.lanes, run: at.run, ..start } } else { start }
    }

    pub(super) fn later(&self, mut at: Cursor, batches: u64) -> Cursor {
        at.window.taken = at.window.taken.saturating_add(batches);
        at
    }

    fn steps_later(&self, at: Cursor, steps: u64) -> Cursor {
        self.later(at, steps.saturating_mul(self.batching.world_size))
    }

    /// Returns the start of the next window, unless the iteration ends with this one.
    fn next_window(&self, at: Cursor, batches: u64) -> Option<Cursor> {
        let position = at.position.saturating_add(at.window.cut.draws * at.lanes);
        let window = Window { cut: self.cut, turns: 0, taken: 0, before: at.window.before + batches };
        let next = Cursor { position, window, ..at };
        if self.draws(next) > 0 {
            return Some(next);
        }
        self.batching.steps.map(|_| Cursor {
            iteration: at.iteration,
            step: at.step,
            ..self.epoch_start(at.epoch + 1)
        })
    }

    /// Returns the same cursor relative to the window that it is in, or `None` if the iteration ends before it.
    pub(super) fn settled(&self, mut at: Cursor) -> Result<Option<Cursor>> {
        while at.window.taken > 0 {
            interrupt::check()?;
            at.window.turns = self.turns(at)?;
            let batches = at.window.turns * at.lanes;
            let Some(left) = at.window.taken.checked_sub(batches) else { break };
            let Some(next) = self.next_window(at, batches) else { return Ok(None) };
            at = self.later(next, left);
        }
        Ok(Some(at))
    }

    /// Returns the place after the step at `at`. After an iteration's last step, it is the next one's start.
    pub fn advance(&self, at: Cursor) -> Result<Cursor> {
        Ok(match self.settled(Cursor { step: at.step + 1, ..self.steps_later(at, 1) })? {
            Some(next) if !self.is_spent(next) => next,
            next => self.seek_iteration(next.unwrap_or(at), at.iteration + 1),
        })
    }

    fn saved_window(&self, state: &State) -> Result<Window> {
        let saved = state.buckets.as_deref().map(SavedWindow::from_json).transpose()?;
        let Some(SavedWindow { column, window }) = saved else {
            ensure!(
                state.position == 0,
                Usage,
                "the state is from the middle of an epoch without buckets; finish that without them, or begin the \
                 next with set_epoch({})",
                state.iteration + 1
            );
            return Ok(self.epoch_start(0).window);
        };
        let Window { cut, turns, taken, before } = window;
        let is_possible = cut.is_possible()
            && cut.draws.max(turns) <= MAX_DRAWS
            && before < MAX_COUNT
            && state.position < self.samples(state.epoch)
            && state.position.is_multiple_of(state.lanes);
        ensure!(is_possible, Usage, "the state holds numbers that no loader saves; use another checkpoint");
        if taken == 0 {
            return Ok(Window { cut: self.cut, turns: 0, ..window });
        }
        ensure!(
            column == self.options.column,
            Usage,
            "the state was saved with buckets by {column:?}, and not by {:?}; keep that column",
            self.options.column
        );
        Ok(window)
    }
}

impl Order for BucketOrder {
    fn batching(&self) -> &Batching {
        &self.batching
    }

    fn steps(&self) -> Option<u64> {
        self.batching.steps
    }

    fn count_steps(&self, from: Cursor) -> Result<Option<u64>> {
        if self.batching.steps.is_some() {
            return Ok(self.batching.steps);
        }
        let mut batches = 0;
        let mut window = Some(from);
        while let Some(at) = window {
            let own = self.turns(at)? * at.lanes;
            batches += own;
            window = self.next_window(at, own);
        }
        Ok(Some(from.step + batches.saturating_sub(from.window.taken).div_ceil(self.batching.world_size)))
    }

    fn iteration_rows(&self) -> Option<u64> {
        let Batching { steps, batch_size, world_size, .. } = self.batching;
        match steps {
            None => Some(self.epochs.present().rows.div_ceil(world_size)),
            Some(steps) => self.cut.budget.is_none().then(|| steps.saturating_mul(batch_size)),
        }
    }

    fn start(&self, iteration: u64) -> Cursor {
        let Some(steps) = self.batching.steps else { return self.epoch_start(iteration) };
        Cursor { iteration, ..self.steps_later(self.epoch_start(0), iteration.saturating_mul(steps)) }
    }

    fn seek_iteration(&self, from: Cursor, iteration: u64) -> Cursor {
        let Some(steps) = self.batching.steps.filter(|_| iteration > 0) else { return self.start(iteration) };
        let loops = iteration.checked_sub(from.iteration);
        let ahead = loops.and_then(|loops| loops.saturating_mul(steps).checked_sub(from.step.min(steps)));
        let at = match ahead {
            Some(ahead) => self.steps_later(from, ahead),
            None => self.steps_later(self.rewound(from, 0), iteration.saturating_mul(steps)),
        };
        Cursor { iteration, step: 0, ..at }
    }

    fn seek_step(&self, from: Cursor, step: u64) -> Cursor {
        let back = from.step.saturating_sub(step).saturating_mul(self.batching.world_size);
        let at = match (from.window.taken.checked_sub(back), self.batching.steps) {
            (Some(taken), _) => {
                let window =
                    Window { taken, turns: if taken > 0 { from.window.turns } else { 0 }, ..from.window };
                self.steps_later(Cursor { window, ..from }, step.saturating_sub(from.step))
            }
            (None, None) => self.steps_later(self.rewound(from, from.epoch), step),
            (None, Some(steps)) => self.steps_later(
                self.rewound(from, 0),
                from.iteration.saturating_mul(steps).saturating_add(step),
            ),
        };
        Cursor { iteration: from.iteration, step, ..at }
    }

    fn settle(&self, at: Cursor) -> Result<Cursor> {
        Ok(self.settled(at)?.unwrap_or(at))
    }

    fn is_spent(&self, at: Cursor) -> bool {
        self.batching.steps.is_some_and(|steps| at.step >= steps)
    }

    /// Returns the number of samples before `at`. Within a window, it assumes that all batches have the same size.
    fn samples_before(&self, at: Cursor) -> Option<u128> {
        let Window { turns, taken, .. } = at.window;
        let batches = turns * at.lanes;
        (taken == 0 || taken < batches).then_some(())?;
        let samples = (self.draws(at) * at.lanes).min(self.samples(at.epoch) - at.position);
        let in_window = u128::from(samples) * u128::from(taken) / u128::from(batches.max(1));
        Some(self.epochs.rows_before(at.epoch) + u128::from(at.position) + in_window)
    }

    fn tied_world_size(&self) -> u64 {
        0
    }

    fn saved_buckets(&self, at: Cursor) -> Option<String> {
        Some(SavedWindow { column: self.options.column.clone(), window: at.window }.to_json())
    }

    fn used_and_room(&self, at: Cursor) -> Result<(f64, f64)> {
        let is_length = self.options.sizes.is_empty() && !self.has_text;
        let (window, turn, is_own) = self.own_batch(at)?;
        Ok(if is_length && is_own { window.used_and_room(turn) } else { (0.0, 0.0) })
    }

    fn resume(&self, state: &State) -> Result<Cursor> {
        let State { epoch, position, lanes, run, .. } = *state;
        let window = self.saved_window(state)?;
        let Batching { world_size, steps, .. } = self.batching;
        let (iteration, step) = match steps {
            Some(_) => (state.iteration, state.step),
            None => (epoch, window.before.saturating_add(window.taken).div_ceil(world_size)),
        };
        let fresh = Cursor { iteration, step, ..self.epoch_start(epoch) };
        if position == 0 && window.taken == 0 {
            return Ok(fresh);
        }
        if !lanes.is_multiple_of(world_size) {
            log::warn!(
                "the buckets have {lanes} lanes, which {world_size} ranks cannot divide; until the epoch or the blend \
                 ends, ranks share lanes and read more than their own share"
            );
        }
        let at = Cursor { position, lanes, run, window, ..fresh };
        // A new batch size may leave `drop_last` nothing of the epoch.
        match (self.draws(at), self.next_window(at, 0)) {
            (0, next) => Ok(next.unwrap_or(self.epoch_start(epoch + 1))),
            _ => Ok(at),
        }
    }
}
