//! The columns of a finished batch.

use loader_base::ring::Slot;
use loader_format::Dtype;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArrayType {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl ArrayType {
    pub fn bytes(&self) -> usize {
        self.dtype.size() * self.shape.iter().product::<usize>()
    }

    /// Returns the type of a stack of `rows` such arrays.
    pub fn stacked(&self, rows: usize) -> Self {
        Self { dtype: self.dtype, shape: [&[rows], &self.shape[..]].concat() }
    }
}

pub enum Column {
    /// One array, with the rows along its first axis. Images are `[B, H, W, C]`.
    Dense {
        slot: Slot,
        array: ArrayType,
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
    /// Each row's type, if the rows are arrays. Missing rows at the end may be left out.
    pub arrays: Vec<Option<ArrayType>>,
    /// The rows that are objects of the caller's language, each after its number.
    pub objects: Vec<(usize, Object)>,
}

pub type Object = Box<dyn std::any::Any + Send + Sync>;

impl Ragged {
    /// Returns an empty column that writes to this slot, and has room for so many rows.
    pub(super) fn in_slot(mut slot: Slot, rows: usize) -> Self {
        slot.resize(0);
        let mut offsets = Vec::with_capacity(rows + 1);
        offsets.push(0);
        Self { slot, offsets, missing: Vec::new(), arrays: Vec::new(), objects: Vec::new() }
    }

    pub fn rows(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Returns where the last row ends.
    pub(super) fn end(&self) -> usize {
        self.offsets[self.rows()]
    }

    pub fn row(&self, row: usize) -> &[u8] {
        &self.slot.bytes()[self.offsets[row]..self.offsets[row + 1]]
    }
}

impl Column {
    pub fn slot(&self) -> &Slot {
        match self {
            Self::Dense { slot, .. } | Self::Ragged(Ragged { slot, .. }) => slot,
        }
    }
}

/// Short byte strings, end to end.
#[derive(Default, Serialize, Deserialize)]
pub struct ByteStrings {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl ByteStrings {
    pub(super) fn with_room_for_keys(count: usize) -> Self {
        Self {
            bytes: Vec::with_capacity(count * crate::plan::USUAL_KEY_LENGTH),
            ends: Vec::with_capacity(count),
        }
    }

    pub fn push(&mut self, item: &[u8]) {
        self.bytes.extend_from_slice(item);
        self.ends.push(self.bytes.len());
    }

    pub fn append(&mut self, other: Self) {
        if self.is_empty() {
            *self = other;
        } else {
            other.iter().for_each(|item| self.push(item));
        }
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    #[inline]
    pub fn get(&self, position: usize) -> &[u8] {
        let start = position.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start..self.ends[position]]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|position| self.get(position))
    }
}
