//! One task's share of a column, and the [`Cell`] through which a codec writes to it.

use std::sync::Arc;

use loader_base::ring::{Ring, Slot};
use loader_base::{Result, parallel};

use super::{ArrayType, Column, Joining, Object, Output, Ragged};

/// A slot that grows gets this fraction more than the rows so far suggest.
const SLACK_FRACTION: f64 = 0.25;
/// A slot of known size is rounded up to one of this many sizes between two powers of two, so that later batches fit it.
const SIZE_CLASSES: usize = 8;
/// One large row says little of the others, so a slot gets at most this many times what it holds, or
/// `GENEROUS_ROOM` if that is more.
const MAX_GROWTH: usize = 4;
const GENEROUS_ROOM: usize = 256 << 20;
/// If the parts have at least this many bytes in all, several threads join them.
const PARALLEL_COPY: usize = 32 << 20;

pub enum ColumnPart {
    /// All rows have one size, and the task writes its own part of the batch's slot.
    Fixed {
        part: Slot,
        row: ArrayType,
        row_bytes: usize,
    },
    Growing {
        rows: Ragged,
        memory: SlotSource,
    },
}

/// Where a slot comes from.
#[derive(Clone, Copy)]
pub enum SlotSource {
    Ring,
    /// The slot is a pinned buffer if there is one, because the caller gets this very slot as an array.
    Pinnable,
}

impl SlotSource {
    /// Returns the source of a column's slot before the column is stacked.
    pub fn of(output: &Output) -> Self {
        match output {
            Output::Bytes | Output::Nothing | Output::Padded { .. } => Self::Ring,
            Output::Fixed(_)
            | Output::Arrays
            | Output::Values
            | Output::Stacked { .. }
            | Output::Concatenated
            | Output::Joined(Joining::Flat | Joining::FirstAxis) => Self::Pinnable,
            Output::Joined(_) => Self::Ring,
        }
    }

    fn slot(self, ring: &Arc<Ring>, length: usize) -> Result<Slot> {
        match self {
            Self::Ring => ring.allocate(length),
            Self::Pinnable => ring.allocate_pinnable(length),
        }
    }
}

/// How far a task has come, in the stored bytes of its rows. The present row counts as done.
#[derive(Clone, Copy, Default)]
pub struct TaskProgress {
    pub done: u64,
    pub planned: u64,
}

impl TaskProgress {
    /// Returns the size for a slot that now needs `needed` bytes, so that it need not grow again.
    fn room_for(self, needed: usize) -> usize {
        let with_slack = |bytes: usize| bytes + (bytes as f64 * SLACK_FRACTION) as usize;
        // Substitutes can carry a task past its planned bytes, and must not make it grow at every row.
        let Some(left) = self.planned.checked_sub(self.done) else { return with_slack(needed) };
        let mut rest = with_slack((needed as f64 * left as f64 / self.done.max(1) as f64) as usize);
        if needed as u64 <= self.done {
            // The column is not larger than its members, so what is left of those bounds it.
            rest = rest.min(left as usize);
        } else {
            rest = rest.min((MAX_GROWTH * needed).max(GENEROUS_ROOM));
        }
        needed + rest
    }
}

impl ColumnPart {
    pub(crate) fn growing(memory: SlotSource) -> Self {
        Self::Growing { rows: Ragged::in_slot(Slot::ordinary(0), 0), memory }
    }

    /// Returns a part for each task. `task_rows` has their numbers of rows, and `task_bytes` their sizes if the plan tells.
    pub(crate) fn for_tasks(
        output: &Output,
        task_rows: &[usize],
        task_bytes: Option<Vec<usize>>,
        ring: &Arc<Ring>,
    ) -> Result<Vec<Self>> {
        if let Output::Fixed(row) = output {
            let row_bytes = row.bytes();
            let sizes: Vec<usize> = task_rows.iter().map(|rows| rows * row_bytes).collect();
            let parts = ring.allocate_pinnable(sizes.iter().sum())?.split(&sizes);
            return Ok(parts
                .into_iter()
                .map(|part| Self::Fixed { part, row: row.clone(), row_bytes })
                .collect());
        }
        let memory = if task_rows.len() == 1 { SlotSource::of(output) } else { SlotSource::Ring };
        let Some(sizes) = task_bytes else {
            return Ok(task_rows.iter().map(|_| Self::growing(memory)).collect());
        };
        let total: usize = sizes.iter().sum();
        let whole = memory
            .slot(ring, total.next_multiple_of(total.next_power_of_two().div_ceil(2 * SIZE_CLASSES)))?;
        let part = |(slot, &rows)| Self::Growing { rows: Ragged::in_slot(slot, rows), memory };
        Ok(whole.split(&sizes).into_iter().zip(task_rows).map(part).collect())
    }

    /// Forgets all but the first `count` rows.
    pub fn truncate(&mut self, count: usize) {
        if let Self::Growing { rows, .. } = self {
            rows.offsets.truncate(count + 1);
            rows.arrays.truncate(count);
            rows.missing.retain(|&row| row < count);
            rows.objects.retain(|&(row, _)| row < count);
            rows.slot.resize(rows.end());
        }
    }

    /// Marks rows as missing until there are `count`.
    #[inline]
    pub(crate) fn fill_with_missing(&mut self, count: usize) {
        let Self::Growing { rows, .. } = self else { return };
        while rows.rows() < count {
            rows.missing.push(rows.rows());
            rows.offsets.push(rows.end());
        }
    }

    /// Makes a column of `rows` rows from all its parts, in their order.
    pub fn join(
        parts: Vec<Self>,
        rows: usize,
        memory: SlotSource,
        ring: &Arc<Ring>,
        threads: usize,
    ) -> Result<Column> {
        let mut array = None;
        let mut fixed = Vec::new();
        let mut growing = Vec::new();
        for part in parts {
            match part {
                Self::Fixed { part, row, .. } => {
                    array.get_or_insert_with(|| row.stacked(rows));
                    fixed.push(part);
                }
                Self::Growing { rows, .. } => growing.push(rows),
            }
        }
        if let Some((slot, array)) = Slot::join(fixed).ok().zip(array) {
            return Ok(Column::Dense { slot, array });
        }
        match <[Ragged; 1]>::try_from(growing) {
            Ok([only]) => Ok(Column::Ragged(only)),
            Err(several) => concatenate(several, rows, memory, ring, threads).map(Column::Ragged),
        }
    }
}

fn concatenate(
    mut parts: Vec<Ragged>,
    rows: usize,
    memory: SlotSource,
    ring: &Arc<Ring>,
    threads: usize,
) -> Result<Ragged> {
    let mut whole = Ragged::in_slot(Slot::ordinary(0), rows);
    for part in &mut parts {
        let (first_row, start) = (whole.rows(), whole.end());
        whole.offsets.extend(part.offsets[1..].iter().map(|offset| start + offset));
        whole.missing.extend(part.missing.iter().map(|row| first_row + row));
        whole.objects.extend(part.objects.drain(..).map(|(row, object)| (first_row + row, object)));
        if !part.arrays.is_empty() {
            whole.arrays.resize(first_row, None);
            whole.arrays.append(&mut part.arrays);
        }
    }

    let slots = match Slot::join(parts.into_iter().map(|part| part.slot).collect()) {
        Ok(slot) => return Ok(Ragged { slot, ..whole }),
        Err(slots) => slots,
    };

    whole.slot = memory.slot(ring, whole.end())?;
    let is_large = whole.end() >= PARALLEL_COPY;
    let mut rest = whole.slot.bytes_mut();
    let with_place =
        |part: Slot| (rest.split_off_mut(..part.bytes().len()).expect("the slot holds all parts"), part);
    let mut copies = slots.into_iter().map(with_place);
    let copy = |(out, part): (&mut [u8], Slot)| {
        out.copy_from_slice(part.bytes());
        Ok(())
    };
    if is_large && threads > 1 {
        parallel::map(copies, threads, copy)?;
    } else {
        copies.try_for_each(copy)?;
    }
    Ok(whole)
}

/// The place of one field of one row. A codec writes it with exactly one of these methods.
pub struct Cell<'a> {
    /// Which of the buckets' sizes the batch takes.
    pub bucket: usize,
    pub(super) column: &'a mut ColumnPart,
    /// The row's number, counted from the start of the part.
    pub(super) row: usize,
    pub(super) progress: TaskProgress,
    pub(super) ring: &'a Arc<Ring>,
}

impl Cell<'_> {
    /// Returns the cell's bytes, all of which the caller must write.
    #[inline]
    pub fn reserve(&mut self, length: usize) -> Result<&mut [u8]> {
        let (rows, memory) = match self.column {
            ColumnPart::Growing { rows, memory } => (rows, memory),
            ColumnPart::Fixed { part, row_bytes, .. } => {
                assert_eq!(length, *row_bytes, "a cell has the size of its column's rows");
                return Ok(&mut part.bytes_mut()[self.row * length..][..length]);
            }
        };
        let start = rows.end();
        let end = start + length;
        if !rows.slot.resize(end) {
            let mut larger = memory.slot(self.ring, self.progress.room_for(end))?;
            larger.bytes_mut()[..start].copy_from_slice(&rows.slot.bytes()[..start]);
            larger.resize(end);
            rows.slot = larger;
        }
        rows.offsets.push(end);
        Ok(&mut rows.slot.bytes_mut()[start..])
    }

    /// Returns the bytes of an array, all of which the caller must write.
    pub fn reserve_array(&mut self, array: ArrayType) -> Result<&mut [u8]> {
        let length = array.bytes();
        if let ColumnPart::Growing { rows, .. } = self.column {
            rows.arrays.resize(self.row, None);
            rows.arrays.push(Some(array));
        }
        self.reserve(length)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.reserve(bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    /// Makes the row an object. The output must be [`Output::Values`].
    pub fn write_object(&mut self, object: Object) -> Result<()> {
        if let ColumnPart::Growing { rows, .. } = self.column {
            rows.objects.push((self.row, object));
        }
        self.write(&[])
    }

    pub(super) fn mark_missing(&mut self) {
        self.column.fill_with_missing(self.row + 1);
    }
}
