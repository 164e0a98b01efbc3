//! Makes samples of the rows of Parquet, TFRecord and MDS.
//!
//! A member's name and type must not depend on which row comes first, so there are two steps. Rows are
//! staged as they are read, with their bytes in the spool and all else in a second temporary file, while
//! each [`Column`] notes what it has held. Then a [`Schema`] is settled, and every row is named by it.

pub mod array;
mod schema;

use std::fs;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::array::ArraySurvey;
use self::schema::{Member, Schema};
use super::spool::Spool;
use crate::codec::Dtype;
use crate::write::pack::Options;
use crate::write::pack::input::{File, Input, Origin};
use crate::write::pack::labels::LabelReport;
use crate::{Error, Result, error, interrupt};

/// What one row holds in one column.
pub enum Cell {
    Value(Value),
    /// A list of numbers, perhaps nested, whose type the format tells.
    Numbers(Value, Dtype),
    /// Bytes, and their extension if the format tells it.
    Blob(Vec<u8>, Option<String>),
    /// TFRecord's bytes, which are text if those of all rows are.
    MaybeText(String),
    /// TFRecord's list, which is a single value if those of all rows are.
    Feature(Vec<Cell>),
}

/// A [`Cell`] whose bytes are in the spool.
#[derive(Serialize, Deserialize)]
enum Staged {
    Value(Value),
    Blob { origin: Origin, size: u64, extension: Option<String> },
    MaybeText(String),
    Feature(Vec<Staged>),
}

#[derive(Serialize, Deserialize)]
struct StagedRow {
    key: String,
    /// By the number of their columns.
    cells: Vec<(usize, Staged)>,
}

/// What the rows have held in one column.
#[derive(Default)]
struct Column {
    name: String,
    blobs: u64,
    /// The blobs that are images, sound or video.
    media: u64,
    /// The fewest and the most items of a TFRecord feature.
    feature_lengths: Option<(usize, usize)>,
    lists: ArraySurvey,
}

pub struct Records {
    columns: Vec<Column>,
    numbers: HashMap<String, usize>,
    /// The columns' numbers, in the order that rows have them.
    order: Vec<usize>,
    staged: BufWriter<fs::File>,
    rows: u64,
    /// For each column whose classes the source lists, their names in order.
    pub classes: Option<Vec<(String, Vec<String>)>>,
}

/// The extension of well-known content.
pub fn sniff(bytes: &[u8]) -> Option<&'static str> {
    let inner = bytes.get(4..).unwrap_or_default();
    let riff = inner.get(4..).filter(|_| bytes.starts_with(b"RIFF")).unwrap_or_default();
    let signs: [(&[u8], &[u8], _); 15] = [
        (bytes, b"\xff\xd8\xff", "jpg"),
        (bytes, b"\x89PNG\r\n", "png"),
        (bytes, b"GIF87a", "gif"),
        (bytes, b"GIF89a", "gif"),
        (bytes, b"II*\0", "tiff"),
        (bytes, b"MM\0*", "tiff"),
        (bytes, b"II+\0\x08\0", "tiff"),
        (bytes, b"MM\0+\0\x08", "tiff"),
        (bytes, b"fLaC", "flac"),
        (bytes, b"OggS\0", "ogg"),
        (bytes, b"ID3\x03", "mp3"),
        (bytes, b"ID3\x04", "mp3"),
        (riff, b"WEBP", "webp"),
        (riff, b"WAVE", "wav"),
        (inner, b"ftyp", "mp4"),
    ];
    signs.into_iter().find(|(bytes, sign, _)| bytes.starts_with(sign)).map(|(.., extension)| extension)
}

fn is_medium(extension: &str) -> bool {
    !["bin", "npy", "pkl", "json"].contains(&extension)
}

impl Column {
    fn stage(&mut self, cell: Cell, spool: &mut Spool) -> Result<Staged> {
        Ok(match cell {
            Cell::Value(value) => {
                self.lists.add(&value, None);
                Staged::Value(value)
            }
            Cell::Numbers(value, dtype) => {
                self.lists.add(&value, Some(dtype));
                Staged::Value(value)
            }
            Cell::Blob(bytes, extension) => {
                let extension = extension.or_else(|| sniff(&bytes).map(Into::into));
                self.blobs += u64::from(!bytes.is_empty());
                self.media += u64::from(extension.as_deref().is_some_and(is_medium));
                Staged::Blob { origin: spool.write(&bytes)?, size: bytes.len() as u64, extension }
            }
            Cell::MaybeText(text) => Staged::MaybeText(text),
            Cell::Feature(items) => {
                let (fewest, most) = self.feature_lengths.unwrap_or((usize::MAX, 0));
                self.feature_lengths = Some((fewest.min(items.len()), most.max(items.len())));
                Staged::Feature(items.into_iter().map(|item| self.stage(item, spool)).collect::<Result<_>>()?)
            }
        })
    }
}

impl Records {
    pub fn new(spool: &Spool) -> Result<Self> {
        Ok(Self {
            columns: Vec::new(),
            numbers: HashMap::default(),
            order: Vec::new(),
            staged: BufWriter::new(spool.another_file()?),
            rows: 0,
            classes: None,
        })
    }

    /// A column that earlier rows lacked takes its place behind the one that it follows in this row.
    fn column_number(&mut self, name: String, previous: Option<usize>) -> usize {
        *self.numbers.entry(name).or_insert_with_key(|name| {
            let before = self.order.iter().position(|&other| Some(other) == previous);
            self.order.insert(before.map_or(0, |position| position + 1), self.columns.len());
            self.columns.push(Column { name: name.clone(), ..Column::default() });
            self.columns.len() - 1
        })
    }

    /// Stages the `row`th sample of the container named `stem`.
    pub fn add(&mut self, stem: &str, row: u64, cells: Vec<(String, Cell)>, spool: &mut Spool) -> Result<()> {
        interrupt::check()?;
        let slash = if stem.is_empty() || stem.ends_with('/') { "" } else { "/" };
        let mut row = StagedRow { key: format!("{stem}{slash}{row:09}"), cells: Vec::new() };
        for (name, cell) in cells {
            let number = self.column_number(name, row.cells.last().map(|(previous, _)| *previous));
            row.cells.push((number, self.columns[number].stage(cell, spool)?));
        }
        serde_json::to_writer(&mut self.staged, &row).map_err(|cause| spool.error(cause.into()))?;
        self.staged.write_all(b"\n").map_err(|cause| spool.error(cause))?;
        self.rows += 1;
        Ok(())
    }

    fn for_each_row(&self, mut take: impl FnMut(StagedRow) -> Result<()>) -> Result<()> {
        let failed = |cause| Error::io("read", "a temporary file", cause);
        let mut file = self.staged.get_ref();
        file.rewind().map_err(failed)?;
        for line in BufReader::new(file).lines() {
            interrupt::check()?;
            let row = serde_json::from_str(&line.map_err(failed)?);
            take(row.map_err(|cause| error!(Data, "a row cannot be packed ({cause})"))?)?;
        }
        Ok(())
    }

    /// Adds the members of every row to the input.
    pub fn finish(
        mut self,
        input: &mut Input,
        spool: &mut Spool,
        options: &Options,
        faults: &mut Vec<Error>,
    ) -> Result<LabelReport> {
        self.staged.flush().map_err(|cause| spool.error(cause))?;
        let schema = Schema::settle(&self, options)?;
        let mut report = schema.report(&input.root);
        self.for_each_row(|row| {
            let key = row.key.clone();
            let sample = match schema.sample(row) {
                Ok(sample) => sample,
                Err(fault) => {
                    faults.push(fault.at(format_args!("row {key} of {}", input.root)));
                    return Ok(());
                }
            };
            sample.add_to_examples(&key, &mut report);
            for (extension, member) in sample.members {
                let (origin, size) = match member {
                    Member::Spooled(origin, size) => (origin, size),
                    Member::Bytes(bytes) => (spool.write(&bytes)?, bytes.len() as u64),
                };
                let name = format!("{key}.{extension}").into_bytes().into();
                input.files.push(File { name, key: 0..key.len() as u32, size, origin, is_member: false });
            }
            Ok(())
        })?;
        input.classes = report.class_names.clone();
        input.has_records = true;
        Ok(report)
    }
}
