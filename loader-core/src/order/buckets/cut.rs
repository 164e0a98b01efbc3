//! Cuts one lane's window into batches. Saved states depend on every step here.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::rows::sort_column::rounded_up;

/// The smallest budget that gives no more batches is found to this many binary digits.
const SEARCH_STEPS: u32 = 24;

/// The settings that decide a window's batches. A window that has begun keeps them, even if the loader resumes with others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    /// The samples that each lane draws for a whole window.
    pub draws: u64,
    pub batch_size: u64,
    pub budget: Option<f64>,
    pub power: f64,
    pub drop_last: bool,
}

/// Equality is total, because the floats are checked to be finite.
impl Eq for Cut {}

impl Cut {
    pub fn is_possible(&self) -> bool {
        let is_positive = |number: f64| number > 0.0 && number.is_finite();
        self.draws > 0
            && self.batch_size > 0
            && self.budget.is_none_or(is_positive)
            && is_positive(self.power)
    }

    /// Returns what a row costs in a batch whose longest row has this value.
    fn cost(&self, value: f32) -> f64 {
        if self.power == 1.0 { value.into() } else { libm::pow(value.into(), self.power) }
    }

    /// Returns whether a sample with this value can be in any batch.
    pub fn admits(&self, value: f32) -> bool {
        let largest =
            |budget| rounded_up(if self.power == 1.0 { budget } else { libm::pow(budget, 1.0 / self.power) });
        value.is_finite() && self.budget.is_none_or(|budget| (0.0..=largest(budget)).contains(&value))
    }

    /// Returns the most rows that fit a budget, given the value of the longest.
    fn rows(&self, budget: f64, longest: f32) -> usize {
        let cost = self.cost(longest);
        let rows = (budget / cost).floor().min(self.batch_size as f64);
        let rows = if rows * cost > budget { rows - 1.0 } else { rows };
        (rows as usize).max(1)
    }

    pub fn fits(&self, rows: usize, longest: f32) -> bool {
        self.budget.is_none_or(|budget| rows <= self.rows(budget, longest))
    }

    /// Cuts `values`, which are in descending order, into batches that are each as large as the budget allows.
    fn greedily(&self, budget: f64, values: &[f32]) -> impl Iterator<Item = Range<usize>> {
        let mut start = 0;
        std::iter::from_fn(move || {
            let end = values.len().min(start + self.rows(budget, *values.get(start)?));
            Some(std::mem::replace(&mut start, end)..end)
        })
    }

    pub(crate) fn fewest_batches(&self, values: &[f32]) -> usize {
        let by_rows = values.len().div_ceil(self.batch_size as usize);
        self.budget.map_or(by_rows, |budget| self.greedily(budget, values).count())
    }

    /// Returns exactly `count` batches of about equal cost. `count` must be between the fewest possible and one for
    /// each value.
    pub fn batches(&self, values: &[f32], count: usize) -> Vec<Range<usize>> {
        let Some(budget) = self.budget else {
            let size = self.batch_size as usize;
            return (0..count).map(|batch| batch * size..values.len().min((batch + 1) * size)).collect();
        };
        let (mut too_small, mut enough) = (0.0, budget);
        for _ in 0..SEARCH_STEPS {
            let middle = (too_small + enough) / 2.0;
            *if self.greedily(middle, values).count() <= count { &mut enough } else { &mut too_small } =
                middle;
        }
        let mut batches: Vec<_> = self.greedily(enough, values).collect();
        while batches.len() < count {
            let largest =
                (0..batches.len()).max_by_key(|&batch| batches[batch].len()).expect("there is a batch");
            let Range { start, end } = batches[largest];
            let middle = start.midpoint(end);
            batches.splice(largest..=largest, [start..middle, middle..end]);
        }
        batches
    }
}
