//! Built-in columns, each in one piece, and the list of them that ends the index.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use loader_base::Result;
use serde::{Deserialize, Serialize};

use super::wire::{self, Input};
use super::{MAX_PIECE, Summary, damaged};
use crate::describe::DescribedMember;
use crate::manifest::Total;
use crate::values::{Value, ValueType, Values};

/// What may follow an extension in a column's name.
pub const MEASURES: [&str; 5] = [BYTES, "width", "height", SECONDS, LENGTH];
pub const LENGTH: &str = "length";
pub const BYTES: &str = "bytes";
pub const LABEL: &str = "cls";
pub const SECONDS: &str = "seconds";
const TRAILER: usize = size_of::<u32>();

pub fn value_type(name: &str) -> ValueType {
    if name.rsplit('.').next() == Some(SECONDS) { ValueType::Float64 } else { ValueType::Int64 }
}

#[derive(Serialize, Deserialize)]
pub struct Contents {
    pub(super) block_checksums_end: u64,
    pub columns: Vec<StoredColumn>,
    /// Where the directory of the seek tables is, if any member has a table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tables: Option<Range<u64>>,
}

#[derive(Serialize, Deserialize)]
pub struct StoredColumn {
    pub name: String,
    pub bytes: Range<u64>,
    pub total: Total,
}

impl Contents {
    /// Returns how many bytes the list takes at the end of an index, given the last bytes of the index.
    pub fn length(shard: &Summary, tail: &[u8]) -> Result<u64> {
        let trailer = tail.last_chunk::<TRAILER>().ok_or_else(damaged)?;
        let length = u64::from(u32::from_le_bytes(*trailer)) + TRAILER as u64;
        (length <= shard.index_length().min(MAX_PIECE)).then_some(length).ok_or_else(damaged)
    }

    pub fn decode(shard: &Summary, tail: &[u8]) -> Result<Self> {
        let start = tail.len().checked_sub(Self::length(shard, tail)? as usize).ok_or_else(damaged)?;
        let json = shard.checked(0, &tail[start..tail.len() - TRAILER])?;
        let contents: Self = serde_json::from_slice(json).map_err(|_| damaged())?;
        let mut ranges = contents.columns.iter().map(|column| &column.bytes).chain(&contents.tables);
        ranges.try_for_each(|range| shard.check_piece_range(range)).map(|()| contents)
    }

    pub fn totals(&self) -> BTreeMap<String, Total> {
        self.columns.iter().map(|column| (column.name.clone(), column.total)).collect()
    }
}

impl StoredColumn {
    /// Reads the piece at `bytes`.
    pub fn decode(&self, shard: &Summary, piece: &[u8]) -> Result<Values> {
        let mut input = Input(shard.checked(self.bytes.start, piece)?);
        let is_float = value_type(&self.name) == ValueType::Float64;
        let mut values = Values::default();
        while !input.0.is_empty() {
            let skipped = input.number()?;
            if skipped >= shard.samples - values.len() as u64 {
                return Err(damaged());
            }
            (0..skipped).try_for_each(|_| values.push(&Value::Missing))?;
            values.push(&match is_float {
                true => Value::Float(f64::from_le_bytes(input.array()?)),
                false => Value::Int(input.number()? as i64),
            })?;
        }
        values.append(&Values::missing(shard.samples as usize - values.len()))?;
        Ok(values)
    }
}

#[derive(Default)]
struct ColumnWriter {
    bytes: Vec<u8>,
    next_row: u64,
    total: Total,
}

impl ColumnWriter {
    fn begin(&mut self, row: u64, amount: u64) {
        wire::put_number(&mut self.bytes, row - self.next_row);
        self.next_row = row + 1;
        self.total.add(Total { samples: 1, sum: amount });
    }

    fn push_int(&mut self, row: u64, value: Option<i64>) {
        if let Some(value) = value {
            self.begin(row, value.max(0) as u64);
            wire::put_number(&mut self.bytes, value as u64);
        }
    }

    fn push_float(&mut self, row: u64, value: Option<f64>) {
        if let Some(value) = value {
            self.begin(row, value.round() as u64);
            self.bytes.extend(value.to_le_bytes());
        }
    }
}

/// Collects the built-in columns.
#[derive(Default)]
pub(super) struct ColumnWriters {
    /// For each extension, there is one writer for each of [`MEASURES`].
    by_extension: HashMap<String, [ColumnWriter; MEASURES.len()]>,
    label: ColumnWriter,
}

impl ColumnWriters {
    pub fn push(&mut self, row: u64, member: &DescribedMember) {
        let [bytes, width, height, seconds, length] = match self.by_extension.get_mut(&member.extension) {
            Some(writers) => writers,
            None => self.by_extension.entry(member.extension.clone()).or_default(),
        };
        bytes.push_int(row, Some(member.entry.length as i64));
        width.push_int(row, member.measures.width);
        height.push_int(row, member.measures.height);
        seconds.push_float(row, member.measures.seconds);
        length.push_int(row, member.measures.length);
        self.label.push_int(row, member.measures.label);
    }

    /// Adds the columns and their list, which end the index.
    pub fn write(
        self,
        shard: &Summary,
        block_checksums_end: u64,
        tables: Option<Range<u64>>,
        index: &mut Vec<u8>,
    ) -> Contents {
        let mut by_name = BTreeMap::from([(LABEL.to_owned(), self.label)]);
        for (extension, writers) in self.by_extension {
            by_name.extend(MEASURES.iter().map(|measure| format!("{extension}.{measure}")).zip(writers));
        }
        let mut columns = Vec::new();
        for (name, writer) in by_name.into_iter().filter(|(_, writer)| writer.total.samples > 0) {
            let start = index.len() as u64;
            index.extend_from_slice(&writer.bytes);
            index.extend(shard.checksum(start, &writer.bytes));
            columns.push(StoredColumn { name, bytes: start..index.len() as u64, total: writer.total });
        }

        let contents = Contents { block_checksums_end, columns, tables };
        let json = serde_json::to_vec(&contents).expect("the list holds only text and integers");
        let start = index.len();
        index.extend_from_slice(&json);
        index.extend(shard.checksum(0, &json));
        index.extend(((index.len() - start) as u32).to_le_bytes());
        contents
    }
}
