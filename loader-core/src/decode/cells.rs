//! Where decoded values go while a task runs, and the columns that they become.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::Dtype;
use super::field::{Field, Form};
use crate::Result;
use crate::ring::{Part, Ring, Slot};

/// A column under this size takes ordinary memory, and not pages of the ring.
const SMALL: usize = 16 << 10;

/// Short byte strings, end to end.
#[derive(Default)]
pub struct Packed {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Packed {
    pub fn push(&mut self, item: &[u8]) {
        self.bytes.extend_from_slice(item);
        self.ends.push(self.bytes.len());
    }

    pub fn append(&mut self, other: Self) {
        if self.is_empty() { *self = other } else { other.iter().for_each(|item| self.push(item)) }
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn get(&self, at: usize) -> &[u8] {
        &self.bytes[at.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[at]]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|at| self.get(at))
    }
}

pub enum Column {
    /// One array, with the rows along its first axis. Images are `[B, H, W, C]`.
    Dense {
        slot: Slot,
        dtype: Dtype,
        shape: Vec<usize>,
    },
    Ragged(Ragged),
}

/// Rows of any size, end to end.
pub struct Ragged {
    pub slot: Slot,
    /// Row `i` is the bytes `offsets[i]..offsets[i + 1]`.
    pub offsets: Vec<usize>,
    /// The rows that had no member.
    pub missing: Vec<usize>,
    /// Each row's type and shape, if the rows are arrays.
    pub shapes: Vec<Option<(Dtype, Vec<usize>)>>,
}

impl Column {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Dense { slot, .. } | Self::Ragged(Ragged { slot, .. }) => slot.bytes().len(),
        }
    }
}

/// Where a growing column gets its memory, and how much it is likely to need.
pub struct Room<'a> {
    pub ring: &'a Arc<Ring>,
    pub usual: &'a HashMap<String, usize>,
    pub rows: usize,
}

pub fn allocate(ring: &Arc<Ring>, length: usize) -> Result<Slot> {
    if length < SMALL { Ok(Slot::ordinary(length)) } else { ring.take(length) }
}

pub struct Growing {
    name: String,
    ragged: Ragged,
}

impl Growing {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            ragged: Ragged {
                slot: Slot::ordinary(0),
                offsets: vec![0],
                missing: Vec::new(),
                shapes: Vec::new(),
            },
        }
    }

    pub fn rows(&self) -> usize {
        self.ragged.offsets.len() - 1
    }

    pub fn len(&self) -> usize {
        self.ragged.offsets[self.rows()]
    }

    /// Adds a row of `length` bytes, for the caller to fill.
    fn reserve(&mut self, length: usize, room: &Room<'_>) -> Result<&mut [u8]> {
        let (start, end) = (self.len(), self.len() + length);
        if !self.ragged.slot.resize(end) {
            let (done, left) = (self.rows() + 1, room.rows.saturating_sub(self.rows() + 1));
            let usual = room.usual.get(&self.name).copied().filter(|_| start == 0).unwrap_or(end / done);
            // One large row says little of the others, so the guess is capped.
            let rest = (usual * left + usual * left / 4).min((4 * end).max(256 << 20));
            let mut larger = allocate(room.ring, end + rest)?;
            larger.bytes_mut()[..start].copy_from_slice(&self.ragged.slot.bytes()[..start]);
            larger.resize(end);
            self.ragged.slot = larger;
            self.ragged.offsets.reserve(left + 1);
        }
        self.ragged.offsets.push(end);
        Ok(&mut self.ragged.slot.bytes_mut()[start..])
    }

    pub fn push(&mut self, bytes: &[u8], room: &Room<'_>) -> Result<()> {
        self.reserve(bytes.len(), room).map(|row| row.copy_from_slice(bytes))
    }

    pub fn push_missing(&mut self) {
        self.ragged.missing.push(self.rows());
        self.ragged.offsets.push(self.len());
    }
}

/// One task's share of a column.
pub enum Cells {
    Fixed { part: Part, stride: usize },
    Growing(Growing),
}

impl Cells {
    pub fn for_tasks(field: &Field, tasks: &[Range<usize>], ring: &Arc<Ring>) -> Result<Vec<Self>> {
        let Some(stride) = field.stride() else {
            return Ok(tasks.iter().map(|_| Self::Growing(Growing::new(&field.name))).collect());
        };
        let length = stride * tasks.iter().map(Range::len).sum::<usize>();
        let slot =
            if matches!(field.form, Form::Image(_)) { ring.borrow(length)? } else { Slot::ordinary(length) };
        Ok(slot
            .split(tasks.iter().map(|task| task.len() * stride))
            .into_iter()
            .map(|part| Self::Fixed { part, stride })
            .collect())
    }

    pub fn growing(&self) -> Option<&Growing> {
        if let Self::Growing(growing) = self { Some(growing) } else { None }
    }

    /// Forgets all but the first `rows`.
    pub fn truncate(&mut self, rows: usize) {
        if let Self::Growing(Growing { ragged, .. }) = self {
            ragged.offsets.truncate(rows + 1);
            ragged.shapes.truncate(rows);
            ragged.missing.retain(|&row| row < rows);
            ragged.slot.resize(ragged.offsets[ragged.offsets.len() - 1]);
        }
    }

    pub fn join(parts: Vec<Self>, field: Option<&Field>, rows: usize, ring: &Arc<Ring>) -> Result<Column> {
        let (mut fixed, mut ragged) = (Vec::new(), Vec::new());
        for cells in parts {
            match cells {
                Self::Fixed { part, .. } => fixed.push(part),
                Self::Growing(growing) => ragged.push(growing.ragged),
            }
        }
        if let (Some(slot), Some((dtype, row))) =
            (Part::join(fixed.into_iter()), field.and_then(Field::row_shape))
        {
            return Ok(Column::Dense { slot, dtype, shape: [&[rows], &row[..]].concat() });
        }
        if ragged.len() == 1 {
            return Ok(Column::Ragged(ragged.swap_remove(0)));
        }
        let slot = allocate(ring, ragged.iter().map(|part| part.slot.bytes().len()).sum())?;
        let mut whole = Ragged { slot, offsets: vec![0], missing: Vec::new(), shapes: Vec::new() };
        for part in ragged {
            let (row, start) = (whole.offsets.len() - 1, whole.offsets[whole.offsets.len() - 1]);
            whole.slot.bytes_mut()[start..][..part.slot.bytes().len()].copy_from_slice(part.slot.bytes());
            whole.offsets.extend(part.offsets[1..].iter().map(|offset| start + offset));
            whole.missing.extend(part.missing.iter().map(|missing| row + missing));
            if !part.shapes.is_empty() {
                whole.shapes.resize(row, None);
                whole.shapes.extend(part.shapes);
            }
        }
        Ok(Column::Ragged(whole))
    }
}

/// The place of one field of one row.
pub struct Cell<'a> {
    pub cells: &'a mut Cells,
    pub row: usize,
    pub room: &'a Room<'a>,
}

impl Cell<'_> {
    /// The cell's bytes, all of which the caller must write.
    pub fn reserve(&mut self, length: usize) -> Result<&mut [u8]> {
        match self.cells {
            Cells::Fixed { part, stride } => {
                assert_eq!(length, *stride, "a cell has the size of its column's rows");
                Ok(&mut part.bytes_mut()[self.row * length..][..length])
            }
            Cells::Growing(growing) => growing.reserve(length, self.room),
        }
    }

    pub fn reserve_array(&mut self, dtype: Dtype, shape: Vec<usize>) -> Result<&mut [u8]> {
        let length = dtype.size() * shape.iter().product::<usize>();
        if let Cells::Growing(growing) = self.cells {
            growing.ragged.shapes.resize(self.row, None);
            growing.ragged.shapes.push(Some((dtype, shape)));
        }
        self.reserve(length)
    }

    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        self.reserve(bytes.len()).map(|cell| cell.copy_from_slice(bytes))
    }

    pub fn mark_missing(&mut self) {
        let Cells::Growing(growing) = self.cells else {
            unreachable!("a field of fixed size has a default to write")
        };
        growing.push_missing();
    }
}
