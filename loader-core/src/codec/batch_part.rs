//! The rows that one task has decoded, and the joining of those of all tasks.

use std::sync::Arc;

use loader_base::ring::Ring;
use loader_format::name;

use super::column_part::{Cell, ColumnPart, SlotSource, TaskProgress};
use super::{ByteStrings, Column};

pub struct BatchPart {
    pub(super) keys: ByteStrings,
    pub(super) columns: Vec<(String, ColumnPart)>,
    pub(super) progress: TaskProgress,
}

/// The columns of a whole batch.
pub struct Decoded {
    pub keys: ByteStrings,
    pub columns: Vec<(String, Column)>,
}

impl BatchPart {
    /// Returns an empty part for so many rows, which take `stored_bytes` in their shards.
    pub(super) fn new(rows: usize, stored_bytes: u64) -> Self {
        Self {
            keys: ByteStrings::with_room_for_keys(rows),
            columns: Vec::new(),
            progress: TaskProgress { done: 0, planned: stored_bytes },
        }
    }

    pub(super) fn rows(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn begin_row(&mut self, stored_bytes: u64) {
        self.progress.done += stored_bytes;
    }

    /// Returns the present row's cell in a column.
    pub(super) fn cell<'a>(&'a mut self, column: usize, ring: &'a Arc<Ring>) -> Cell<'a> {
        Cell {
            bucket: 0,
            row: self.rows(),
            progress: self.progress,
            column: &mut self.columns[column].1,
            ring,
        }
    }

    /// Ends the row. A column that it did not write to gets a missing value.
    pub(super) fn end_row(&mut self, key: &[u8]) {
        self.keys.push(key);
        let rows = self.rows();
        self.columns.iter_mut().for_each(|(_, column)| column.fill_with_missing(rows));
    }

    /// Discards the output of a row that failed. `stored_bytes` is that row's size in its shard.
    pub(super) fn abandon_row(&mut self, stored_bytes: u64) {
        self.progress.done -= stored_bytes;
        let rows = self.rows();
        self.columns.iter_mut().for_each(|(_, column)| column.truncate(rows));
    }

    /// Returns the column of bytes for an extension. If the column is new, it is missing from all rows so far.
    #[inline]
    pub(super) fn member_column(&mut self, extension: &[u8]) -> usize {
        let found = self.columns.iter().position(|(name, _)| name::has_extension(extension, name));
        found.unwrap_or_else(|| self.add_column(name::extension(extension)))
    }

    pub(super) fn add_column(&mut self, name: String) -> usize {
        let mut column = ColumnPart::growing(SlotSource::Ring);
        column.fill_with_missing(self.rows());
        self.columns.push((name, column));
        self.columns.len() - 1
    }

    /// Returns the keys of all parts, and the parts of each column. Every column gets one part from each task.
    pub(super) fn by_column(mut parts: Vec<Self>) -> (ByteStrings, Vec<(String, Vec<ColumnPart>)>) {
        let mut columns: Vec<(String, Vec<ColumnPart>)> = Vec::new();
        for (name, _) in parts.iter().flat_map(|part| &part.columns) {
            if columns.iter().all(|(known, _)| known != name) {
                columns.push((name.clone(), Vec::with_capacity(parts.len())));
            }
        }
        for part in &mut parts {
            for (name, column_parts) in &mut columns {
                let found = part.columns.iter().position(|(own, _)| own == name);
                let position = found.unwrap_or_else(|| part.add_column(name.clone()));
                column_parts.push(part.columns.swap_remove(position).1);
            }
        }
        let mut keys = ByteStrings::default();
        parts.into_iter().for_each(|part| keys.append(part.keys));
        (keys, columns)
    }
}
