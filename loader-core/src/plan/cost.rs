//! What decoding a row takes, in memory and in time.

use std::ops::Range;

use super::BatchPlan;

/// The time that it takes to read a byte, check it and copy it once.
const COPY_NS_PER_BYTE: f64 = 0.25;
/// Work is handed to threads in pieces of about this length, which makes taking the queue's lock negligible.
const TASK_NS: f64 = 4e6;
/// The parts of a variable-size column must be copied to join them. A batch is split only if its work costs at least this
/// many such copies.
const WORTH_A_COPY: f64 = 8.0;

/// How large the outputs are whose size is not known before a row is decoded.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum VariableSize {
    /// The size of every output is known.
    #[default]
    None,
    /// They are members as they are stored, whose sizes the plan has.
    Planned,
    /// The outputs are at most about as large as the stored bytes.
    AsStored,
    /// The outputs may be any multiple of the stored bytes, as a whole decoded image is.
    Expanded,
}

/// The cost of all fields of a row together. The times need only be right to a factor of two or so.
#[derive(Clone, Copy, Default)]
pub struct RowCost {
    /// The bytes of the outputs whose size is known.
    pub fixed_bytes: u64,
    pub variable: VariableSize,
    pub fixed_ns: f64,
    pub ns_per_stored_byte: f64,
}

impl std::ops::Add for RowCost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            fixed_bytes: self.fixed_bytes + other.fixed_bytes,
            variable: self.variable.max(other.variable),
            fixed_ns: self.fixed_ns + other.fixed_ns,
            ns_per_stored_byte: self.ns_per_stored_byte + other.ns_per_stored_byte,
        }
    }
}

impl RowCost {
    /// Returns the size of the rows' outputs, where each stored byte gives `expansion` bytes of variable-size output.
    pub(crate) fn output_bytes(&self, rows: u64, stored_bytes: u64, expansion: f64) -> u64 {
        let variable =
            if self.variable == VariableSize::None { 0 } else { (stored_bytes as f64 * expansion) as u64 };
        rows.saturating_mul(self.fixed_bytes).saturating_add(variable)
    }

    fn time_ns(&self, plan: &BatchPlan, rows: Range<usize>) -> f64 {
        let per_byte = COPY_NS_PER_BYTE + self.ns_per_stored_byte;
        rows.len() as f64 * self.fixed_ns + plan.stored_bytes(rows) as f64 * per_byte
    }

    /// Returns whether splitting the plan over threads adds little to its cost, given the bytes of its output.
    pub(crate) fn splits_cheaply(&self, plan: &BatchPlan, output_bytes: u64) -> bool {
        let copied = output_bytes.saturating_sub(plan.rows.len() as u64 * self.fixed_bytes);
        self.variable <= VariableSize::Planned
            || self.time_ns(plan, plan.all_rows()) >= WORTH_A_COPY * copied as f64 * COPY_NS_PER_BYTE
    }

    /// Cuts the plan's rows into at most `most` tasks of about equal cost. A cheap plan stays whole.
    pub fn split(&self, plan: &BatchPlan, most: usize) -> Vec<Range<usize>> {
        let total_ns = self.time_ns(plan, plan.all_rows());
        let count = ((total_ns / TASK_NS).ceil() as usize).min(most);
        if count <= 1 {
            return vec![plan.all_rows()];
        }
        let mut tasks = Vec::with_capacity(count);
        let mut start = 0;
        let mut spent_ns = 0.0;
        for row in 0..plan.rows.len() - 1 {
            spent_ns += self.time_ns(plan, row..row + 1);
            let is_share_reached = spent_ns * count as f64 >= total_ns * (tasks.len() + 1) as f64;
            if is_share_reached && tasks.len() + 1 < count && !plan.follows(row + 1) {
                tasks.push(start..row + 1);
                start = row + 1;
            }
        }
        tasks.push(start..plan.rows.len());
        tasks
    }
}
