//! Makes samples of the rows of Parquet, JSON Lines, TFRecord and MDS.
//!
//! A member's name and type must not depend on which row comes first, so there are two steps. A [`Survey`] notes
//! what each column holds. Then a [`Schema`] is settled, and every row is named by it. In between, [`Records`] keeps
//! the rows of a small source, with their bytes in the spool and all else in a second temporary file. A large source
//! is read twice.

pub(crate) mod array;
mod described;
mod schema;
pub(crate) mod survey;

use std::fs;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};

use loader_base::{Error, Result, error, interrupt};
use loader_format::Dtype;
use loader_format::in_place::Placement;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::schema::{Schema, safe};
use self::survey::{LabelValues, Survey};
use super::spool::Spool;
use crate::write::pack::Options;
use crate::write::pack::input::{Input, Origin};
use crate::write::pack::labels::LabelReport;

/// What one row holds in one column.
#[derive(Clone)]
pub enum Cell {
    Value(Value),
    /// A list of numbers, perhaps nested, whose type the format tells.
    Numbers(Value, Dtype),
    /// Bytes, their extension if the format tells it, and their place in the file if they stay there.
    Blob(Vec<u8>, Option<String>, Vec<Placement>),
    /// TFRecord's bytes, which are text if those of all rows are.
    MaybeText(String),
    /// TFRecord's list, which is a single value if those of all rows are.
    Feature(Vec<Cell>),
}

/// A [`Cell`] whose bytes are in the spool.
#[derive(Serialize, Deserialize)]
pub enum Staged {
    Value(Value),
    Blob { origin: Origin, size: u64, extension: Option<String> },
    MaybeText(String),
    Feature(Vec<Staged>),
}

/// A row's cells, each with the number of its column.
type StagedCells = Vec<(usize, Staged)>;

#[derive(Serialize, Deserialize)]
struct StagedRow {
    key: String,
    cells: StagedCells,
}

pub struct Records {
    pub survey: Survey,
    staged: BufWriter<fs::File>,
}

/// Returns the extension of well-known content.
pub(crate) fn sniff(bytes: &[u8]) -> Option<&'static str> {
    let inner = bytes.get(4..).unwrap_or_default();
    let riff = inner.get(4..).filter(|_| bytes.starts_with(b"RIFF")).unwrap_or_default();
    let signs: [(&[u8], &[u8], _); 18] = [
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
        (inner, b"ftypavif", "avif"),
        (inner, b"ftypheic", "heic"),
        (inner, b"ftypM4A ", "m4a"),
        (inner, b"ftyp", "mp4"),
    ];
    signs.into_iter().find(|(bytes, sign, _)| bytes.starts_with(sign)).map(|(.., extension)| extension)
}

fn is_medium(extension: &str) -> bool {
    !["bin", "npy", "pkl", "json"].contains(&extension)
}

/// Keeps a cell's bytes somewhere, and says where.
type Store<'a> = &'a mut dyn FnMut(Vec<u8>, &[Placement]) -> Result<Origin>;

impl Cell {
    pub fn blob(bytes: Vec<u8>, extension: Option<String>) -> Self {
        Self::Blob(bytes, extension, Vec::new())
    }

    pub(crate) fn holds_bytes(&self) -> bool {
        match self {
            Self::Blob(..) => true,
            Self::Feature(items) => items.iter().any(Self::holds_bytes),
            _ => false,
        }
    }

    /// Converts the cell to JSON. Bytes become null.
    pub(crate) fn into_value(self) -> Value {
        match self {
            Self::Value(value) | Self::Numbers(value, _) => value,
            Self::MaybeText(text) => text.into(),
            Self::Feature(items) => items.into_iter().map(Self::into_value).collect(),
            Self::Blob(..) => Value::Null,
        }
    }

    fn stage(self, store: Store<'_>) -> Result<Staged> {
        Ok(match self {
            Self::Value(value) | Self::Numbers(value, _) => Staged::Value(value),
            Self::Blob(bytes, extension, placements) => {
                let extension = extension.or_else(|| sniff(&bytes).map(Into::into));
                Staged::Blob { size: bytes.len() as u64, origin: store(bytes, &placements)?, extension }
            }
            Self::MaybeText(text) => Staged::MaybeText(text),
            Self::Feature(items) => {
                Staged::Feature(items.into_iter().map(|item| item.stage(store)).collect::<Result<_>>()?)
            }
        })
    }
}

impl Survey {
    /// Moves the bytes of a surveyed row to the spool.
    pub fn stage(&self, cells: Vec<(String, Cell)>, spool: &mut Spool) -> Result<StagedCells> {
        self.stage_with(cells, &mut |bytes, placements| spool.write_placed(&bytes, placements))
    }

    fn stage_with(&self, cells: Vec<(String, Cell)>, store: Store<'_>) -> Result<StagedCells> {
        let stage = |(name, cell): (String, Cell)| {
            let number = self.number_of(&name).ok_or_else(|| {
                error!(
                    Data,
                    "it has gained the column {name:?} while it was being packed; run the command again"
                )
            })?;
            Ok((number, cell.stage(store)?))
        };
        cells.into_iter().map(stage).collect()
    }
}

impl Records {
    pub fn new(spool: &Spool) -> Result<Self> {
        Ok(Self { survey: Survey::default(), staged: BufWriter::new(spool.another_file()?) })
    }

    pub fn add(&mut self, key: String, cells: Vec<(String, Cell)>, spool: &mut Spool) -> Result<()> {
        interrupt::check()?;
        self.survey.note(&cells);
        let row = StagedRow { key, cells: self.survey.stage(cells, spool)? };
        serde_json::to_writer(&mut self.staged, &row).map_err(|cause| spool.error(cause.into()))?;
        self.staged.write_all(b"\n").map_err(|cause| spool.error(cause))
    }

    fn labels_of(&self, number: usize, is_chosen: bool, options: &Options) -> Result<LabelValues> {
        let mut values = LabelValues::default();
        self.for_each_row(|row| {
            for (_, cell) in row.cells.into_iter().filter(|(it, _)| *it == number) {
                values.add(&self.survey.columns[number].value(cell), is_chosen, &options.classes);
            }
            Ok(())
        })?;
        Ok(values)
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
        let schema = Schema::settle(self.survey.clone(), options, |column, is_chosen| {
            self.labels_of(column, is_chosen, options)
        })?;
        let mut report = schema.report(&input.root);
        self.for_each_row(|StagedRow { key, cells }| {
            match schema.sample(cells) {
                Ok(sample) => {
                    sample.add_to_examples(&key, &mut report);
                    input.files.extend(sample.into_files(&key, spool)?);
                }
                Err(fault) => faults.push(fault.at(format_args!("row {key} of {}", input.root))),
            }
            Ok(())
        })?;
        input.classes = report.class_names.clone();
        input.source_columns = schema.source_columns();
        input.has_records = true;
        Ok(report)
    }
}
