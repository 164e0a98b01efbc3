//! One lane's window: its samples, sorted and cut into batches. Saved states depend on every step here.

use std::ops::Range;

use loader_base::random::Key;

use super::cut::Cut;
use crate::order::Row;

pub struct LaneWindow {
    cut: Cut,
    /// The rows from the longest to the shortest, with equal ones in the order of their draws. Bad rows come last.
    rows: Vec<Row>,
    values: Vec<f32>,
    good: usize,
    /// The ranges of `rows` that form batches, in the order in which they are taken.
    batches: Vec<Range<usize>>,
}

/// Sorts from the longest down, and says how many are good. A sample that no batch admits is to be replaced by
/// another, so it goes last, and counts as the shortest that is good.
pub fn sort<T>(cut: &Cut, items: &mut [T], value_of: impl Fn(&T) -> f32) -> (Vec<f32>, usize) {
    items.sort_by(|one, other| value_of(other).total_cmp(&value_of(one)));
    let mut values: Vec<f32> = items.iter().map(value_of).collect();
    let good = values.partition_point(|&value| cut.admits(value));
    let shortest = values[..good].last().copied().unwrap_or(0.0);
    values[good..].fill(shortest);
    (values, good)
}

/// Returns the size whose proportions are nearest to a ratio of width to height.
fn nearest(sizes: &[[u32; 2]], aspect: f32) -> u16 {
    let distance = |&[height, width]: &[u32; 2]| {
        let ratio = f64::from(width) / f64::from(height) / f64::from(aspect);
        ratio.max(1.0 / ratio)
    };
    let best = (0..).zip(sizes).min_by(|(_, one), (_, other)| distance(one).total_cmp(&distance(other)));
    best.map_or(0, |(bucket, _)| bucket)
}

impl LaneWindow {
    /// Cuts the drawn samples into `count` batches, or returns `None` if that is impossible. A bad sample's value is minus
    /// infinity.
    pub fn new(
        cut: Cut,
        mut drawn: Vec<(Row, f32)>,
        count: usize,
        sizes: &[[u32; 2]],
        key: Key,
    ) -> Option<Self> {
        let (values, good) = sort(&cut, &mut drawn, |&(_, value)| value);
        let fewest = cut.fewest_batches(&values);
        let most = if cut.budget.is_some() { values.len() } else { fewest };
        (fewest..=most).contains(&count).then_some(())?;

        let mut rows: Vec<Row> = drawn.into_iter().map(|(row, _)| row).collect();
        let mut batches = cut.batches(&values, count);
        for batch in &batches {
            let bucket = nearest(sizes, values[batch.start.midpoint(batch.end - 1)]);
            rows[batch.clone()].iter_mut().for_each(|row| row.bucket = bucket);
        }
        key.generator().shuffle(&mut batches);
        Some(Self { cut, rows, values, good, batches })
    }

    /// Takes the batches from the longest to the shortest, as an unshuffled order does.
    pub(crate) fn unshuffled(mut self) -> Self {
        self.batches.sort_unstable_by_key(|batch| batch.start);
        self
    }

    pub fn rows(&self, turn: usize) -> &[Row] {
        &self.rows[self.batches[turn].clone()]
    }

    /// Returns the sum of a batch's values, and the sum that it would have if every row were as long as the longest.
    pub(crate) fn used_and_room(&self, turn: usize) -> (f64, f64) {
        let values = &self.values[self.batches[turn].clone()];
        (values.iter().copied().map(f64::from).sum(), f64::from(values[0]) * values.len() as f64)
    }

    /// Returns whether a sample with this value fits a batch by itself.
    pub fn admits(&self, value: f32) -> bool {
        self.cut.admits(value)
    }

    /// Returns the samples that may replace a bad row: the window's good samples that fit its batch, the nearest first.
    pub fn substitutes(&self, turn: usize, bad: Row) -> impl Iterator<Item = Row> {
        let batch = self.batches[turn].clone();
        let is_bad = |row: &Row| (row.id.source, row.id.index) == (bad.id.source, bad.id.index);
        let place = batch.start + self.rows(turn).iter().position(is_bad).unwrap_or(0);
        let shorter = place + 1..self.good;
        let longer = (0..place.min(self.good))
            .rev()
            .take_while(move |&it| self.cut.fits(batch.len(), self.values[it]));
        shorter.chain(longer).map(move |place| Row { pad: true, bucket: bad.bucket, ..self.rows[place] })
    }
}
