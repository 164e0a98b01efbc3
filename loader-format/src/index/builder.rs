//! Makes a shard's index, and its file of chosen columns, from one described sample after another.

use std::io::BufRead;

use loader_base::{Result, ensure, text};
use serde::{Deserialize, Serialize};

use super::columns::ColumnWriters;
use super::members::MemberBlocks;
use super::tables::TableWriter;
use super::{BLOCK_ENTRIES, ENTRY, HEADER, MAGIC, MAX_SAMPLES, Summary, VERSION};
use crate::describe::DescribedSample;
use crate::manifest::ColumnList;
use crate::scan::Scanner;
use crate::values::{Value, Values};
use crate::{Digester, chosen, crc32c};

#[derive(Default)]
pub struct Builder {
    entries: Vec<u8>,
    members: MemberBlocks,
    tables: TableWriter,
    built_in: ColumnWriters,
    chosen: Vec<(String, Values)>,
    /// The samples' keys. They are collected only if there are chosen columns.
    keys: Values,
    /// The keys of the samples whose JSON could not be read.
    unreadable: Vec<String>,
}

/// What a manifest needs to know of a shard.
#[derive(Clone, Serialize, Deserialize)]
pub struct IndexedShard {
    pub summary: Summary,
    pub columns: ColumnList,
}

/// A whole index.
pub struct Index {
    pub shard: IndexedShard,
    pub bytes: Vec<u8>,
    /// The Parquet file, if there are chosen columns.
    pub chosen: Option<Vec<u8>>,
}

impl Builder {
    /// Starts an index. `columns` are the JSON paths of the chosen columns.
    pub fn new(columns: &[String]) -> Self {
        Self {
            chosen: columns.iter().map(|name| (name.clone(), Values::default())).collect(),
            ..Self::default()
        }
    }

    fn samples(&self) -> u64 {
        (self.entries.len() / ENTRY) as u64
    }

    /// Adds a sample whose offset counts from `origin`.
    pub fn push(&mut self, sample: &DescribedSample, origin: u64) -> Result<()> {
        let row = self.samples();
        ensure!(
            row < MAX_SAMPLES,
            Data,
            "a shard may have at most {MAX_SAMPLES} samples; make smaller shards"
        );
        let start = origin + sample.entry.offset;
        self.entries.extend(start.to_le_bytes());
        self.entries.extend(sample.entry.length.to_le_bytes());
        self.entries.extend(sample.entry.crc.to_le_bytes());
        self.members.push(sample, start);
        self.tables.push(sample, start);
        sample.members.iter().for_each(|member| self.built_in.push(row, member));
        if self.chosen.is_empty() { Ok(()) } else { self.push_chosen(sample) }
    }

    fn push_chosen(&mut self, sample: &DescribedSample) -> Result<()> {
        let key = text::name(&sample.key);
        self.keys.push(&Value::Text(sample.key[..].into()))?;
        if sample.chosen.is_none() {
            self.unreadable.push(format!("{key:?}"));
        }
        for (position, (name, values)) in self.chosen.iter_mut().enumerate() {
            let value = sample.chosen.as_ref().map_or(&Value::Missing, |values| &values[position]);
            values.push(value).map_err(|error| error.at(format_args!("sample {key:?}: column {name:?}")))?;
        }
        Ok(())
    }

    /// Returns the index of a shard of `size` bytes.
    pub fn finish(self, size: u64) -> Result<Index> {
        let digest = Digester::default().number(size).bytes(&self.entries).finish();
        let mut summary = Summary { size, samples: self.samples(), digest, index_size: None };
        let mut bytes = vec![0; HEADER];
        for (number, body) in (0..).zip(self.entries.chunks(BLOCK_ENTRIES as usize * ENTRY)) {
            bytes.extend_from_slice(body);
            bytes.extend(summary.checksum(number, body));
        }
        let block_checksums_end = self.members.write(&summary, &mut bytes);
        let tables = self.tables.write(&summary, &mut bytes);
        let contents = self.built_in.write(&summary, block_checksums_end, tables, &mut bytes);
        summary.index_size = Some(bytes.len() as u64);
        bytes[..HEADER].copy_from_slice(&header(&summary));

        if !self.unreadable.is_empty() {
            log::warn!(
                "the JSON of {} cannot be read, so their columns are missing: {}",
                text::count(self.unreadable.len() as u64, "sample"),
                text::first_few(&self.unreadable)
            );
        }
        let types = self.chosen.iter().map(|(name, values)| (name.clone(), values.value_type()));
        let columns = ColumnList { built_in: contents.totals(), chosen: types.collect() };
        let chosen = (!self.chosen.is_empty()).then(|| chosen::encode(digest, &self.keys, &self.chosen));
        Ok(Index { shard: IndexedShard { summary, columns }, bytes, chosen: chosen.transpose()? })
    }
}

fn header(summary: &Summary) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    bytes.extend(u64::from(VERSION).to_le_bytes());
    bytes.extend(summary.size.to_le_bytes());
    bytes.extend(summary.samples.to_le_bytes());
    bytes.extend(summary.digest.0.to_le_bytes());
    bytes.extend(summary.index_length().to_le_bytes());
    bytes.resize(HEADER - size_of::<u32>(), 0);
    bytes.extend(crc32c(&bytes).to_le_bytes());
    bytes
}

/// Indexes a plain tar, and counts its stray members.
pub fn build(tar: impl BufRead, columns: &[String]) -> Result<(Index, u64)> {
    let mut scanner = Scanner::describing(tar, columns);
    let mut builder = Builder::new(columns);
    while let Some(sample) = scanner.sample()? {
        builder.push(&sample.described.expect("this scanner describes samples"), 0)?;
    }
    Ok((builder.finish(scanner.offset())?, scanner.strays))
}
