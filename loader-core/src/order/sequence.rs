//! The order of numbered rows: the epochs of one dataset, or a blend of several.

use std::sync::Arc;

use super::blend::{BlendOrder, source_shape};
use super::{Batching, Cursor, Row, Schedule, Steps};
use crate::Result;
use crate::dataset::blend::{self, Blend};

#[derive(Clone)]
pub struct Sequence {
    pub schedule: Schedule,
    blend: Option<Arc<Blend>>,
}

/// Lists the rows of steps, which is cheapest one after another.
pub struct StepRows {
    sequence: Sequence,
    epochs: Steps,
    blended: Option<BlendOrder>,
}

impl Sequence {
    pub fn of_epochs(batching: Batching, rows: u64, mean_size: u64) -> Result<Self> {
        Ok(Self { schedule: Schedule::new(batching, rows, mean_size)?, blend: None })
    }

    pub fn of_blend(batching: Batching, blend: Arc<Blend>) -> Result<Self> {
        let global = batching.global();
        let usual_steps = blend.size().div_ceil(global) * (global / batching.stride());
        let batching = Batching { steps: batching.steps.or(Some(usual_steps)), ..batching };
        Ok(Self { schedule: Schedule::endless(batching)?, blend: Some(blend) })
    }

    /// The strands that this rank reads at once.
    pub fn open_strands(&self) -> u64 {
        self.schedule.open_strands() * self.blend.as_ref().map_or(1, |blend| blend.sources().len() as u64)
    }

    pub fn step_rows(&self) -> StepRows {
        StepRows { sequence: self.clone(), epochs: Steps::new(self.schedule), blended: None }
    }

    /// What to try in place of a bad row of the step at `at`. In a blend it comes from the same source.
    pub fn substitute(&self, at: Cursor, bad: Row, attempt: u64) -> Option<Row> {
        let (source, index) = blend::split_number(bad.sample);
        let shape = match &self.blend {
            Some(blend) => {
                source_shape(&blend.sources()[source], &self.schedule.batching, at.lanes, bad.epoch)
            }
            None => self.schedule.shape(at, bad.epoch),
        };
        Some(Row { sample: blend::number(source, shape.substitute(index, attempt)?), pad: true, ..bad })
    }
}

impl StepRows {
    /// This rank's rows in the step at `at`.
    pub fn rows(&mut self, at: Cursor) -> Result<Vec<Row>> {
        let Sequence { schedule, blend } = &self.sequence;
        let Some(blend) = blend else { return Ok(self.epochs.rows(at)) };
        self.blended.take_if(|order| order.lanes() != at.lanes);
        blend.check_has_sources_from(at.position)?;
        let order =
            self.blended.get_or_insert_with(|| BlendOrder::new(blend.clone(), schedule.batching, at.lanes));
        Ok(schedule.rows(at, |_, position| order.row(position)))
    }
}
