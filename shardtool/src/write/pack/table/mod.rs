//! Reads tables into columns and rows: delimited text, JSON, COCO annotations and Parquet.
//!
//! Cells are kept as they were typed. What a column means is decided later, in `labels`.

pub(crate) mod coco;
pub mod columns;
mod delimited;
mod json;
pub(crate) mod numbers;
pub(crate) mod pieces;
mod quoting;
mod spaced;

use std::borrow::Cow;
use std::fmt;
use std::io::Read;

use bytes::Bytes;
use loader_base::{Error, Result, ensure, error, text};
use loader_format::compression;
use loader_format::encoding::{self, Encoding};
use loader_format::json::{as_text, is_missing};
use loader_store::{Location, Reader};
use serde_json::{Map, Value};

use super::formats::parquet::{self, ListedClasses};

pub(crate) const MAX_SIZE: u64 = 16 << 30;

/// Flags that describe a table. Whatever they leave out is inferred.
#[derive(Clone, Default)]
pub struct TableOptions {
    /// Each of the three columns is given by its name, or by its number from 1.
    pub file_column: Option<String>,
    pub label_column: Option<String>,
    pub text_column: Option<String>,
    pub delimiter: Option<u8>,
    pub no_header: bool,
    pub encoding: Option<&'static Encoding>,
}

impl TableOptions {
    /// Parses a separator, which may be written as the word `tab` or `space`.
    pub(crate) fn parse_separator(text: &str) -> Result<String> {
        match text {
            "" => Err(error!(Usage, "it must not be empty")),
            "tab" | "\\t" => Ok("\t".into()),
            "space" => Ok(" ".into()),
            other => Ok(other.into()),
        }
    }

    pub(crate) fn parse_delimiter(text: &str) -> Result<u8> {
        match Self::parse_separator(text)?.as_bytes() {
            [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
            _ => Err(error!(Usage, "write one ASCII character other than a quote, or the word tab or space")),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Syntax {
    Delimited {
        delimiter: u8,
        has_header: bool,
    },
    #[default]
    JsonLines,
    JsonList,
    Coco,
    Parquet,
}

pub struct TableRow {
    /// The index in [`Table::files`] of the file that holds this row.
    pub file: usize,
    /// The row's line number, or its position if the syntax has no lines. Both count from 1.
    pub number: u64,
    /// An empty cell is null. All other cells of delimited text are strings.
    pub cells: Vec<Value>,
}

#[derive(Default)]
pub struct Table {
    pub files: Vec<Location>,
    pub syntax: Syntax,
    pub encoding: Option<&'static Encoding>,
    pub columns: Vec<String>,
    pub rows: Vec<TableRow>,
    pub classes: ListedClasses,
}

/// Says whether a cell names one of the files that are being packed.
pub type IsFile<'a> = &'a dyn Fn(&str) -> bool;

fn decode_text<'a>(
    bytes: &'a [u8],
    given: Option<&'static Encoding>,
    file: &dyn fmt::Display,
) -> Result<(Cow<'a, str>, &'static Encoding)> {
    let is_workbook = bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf");
    ensure!(!is_workbook, Data, "{file}: it is a workbook; save the sheet as CSV");
    let (text, encoding) = encoding::decode(bytes, given, file)?;
    ensure!(
        !text.contains('\0'),
        Data,
        "{file}: it is not text; decompress it or, if it is UTF-16, give --encoding utf-16le"
    );
    Ok((text, encoding))
}

/// Returns the delimiter of a table, or `None` if it is JSON.
fn delimiter_of(text: &str, options: &TableOptions, is_file: IsFile<'_>) -> Option<u8> {
    options
        .delimiter
        .or_else(|| (!json::is_json(text)).then(|| delimited::likeliest_delimiter(text, is_file)))
}

impl TableRow {
    pub fn cell(&self, column: usize) -> &Value {
        self.cells.get(column).unwrap_or(&Value::Null)
    }
}

impl Table {
    fn new(syntax: Syntax) -> Self {
        Self { syntax, ..Self::default() }
    }

    /// Reads these files as one table, with their rows in the order of the files.
    pub fn read(files: &[Location], options: &TableOptions, is_file: IsFile<'_>) -> Result<Self> {
        let mut table = Self::read_file(&files[0], options, is_file)?;
        for file in &files[1..] {
            table.append(Self::read_file(file, options, is_file)?)?;
        }
        ensure!(
            !table.rows.is_empty(),
            Data,
            "{table}: it has no rows; it needs a column of file names, and one or more of labels"
        );
        Ok(table)
    }

    fn read_file(file: &Location, options: &TableOptions, is_file: IsFile<'_>) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = compression::plain(Reader::open(file)?)?.take(MAX_SIZE + 1).read_to_end(&mut bytes);
        read.map_err(|cause| Error::io("read", file, cause))?;
        ensure!(bytes.len() as u64 <= MAX_SIZE, Data, "{file} is over the limit of {}", text::size(MAX_SIZE));
        let bytes = Bytes::from(bytes);
        if bytes.starts_with(b"PAR1") && bytes.contains(&0) {
            let mut table = Self { files: vec![file.clone()], ..Self::new(Syntax::Parquet) };
            table.classes =
                parquet::read_values(bytes, &mut |number, object| table.push_object(number, object))
                    .map_err(|error| error.at(file))?;
            return Ok(table);
        }

        let (text, encoding) = decode_text(&bytes, options.encoding, file)?;
        let table = match delimiter_of(&text, options, is_file) {
            Some(delimiter) => delimited::read(&text, delimiter, options, is_file),
            None => json::read(&text),
        };
        Ok(Self {
            files: vec![file.clone()],
            encoding: Some(encoding),
            ..table.map_err(|error| error.at(file))?
        })
    }

    /// Adds a row whose cells are keyed by column name, and any columns that the table lacks.
    fn push_object(&mut self, number: u64, object: Map<String, Value>) {
        let mut cells = vec![Value::Null; self.columns.len()];
        for (name, value) in object {
            match self.columns.iter().position(|column| *column == name) {
                Some(column) => cells[column] = value,
                None => {
                    self.columns.push(name);
                    cells.push(value);
                }
            }
        }
        self.rows.push(TableRow { file: self.files.len().saturating_sub(1), number, cells });
    }

    fn append(&mut self, mut other: Self) -> Result<()> {
        if self.rows.is_empty() {
            other.files.splice(..0, self.files.drain(..));
            let file = other.files.len() - 1;
            other.rows.iter_mut().for_each(|row| row.file = file);
            *self = other;
            return Ok(());
        }
        let shares_columns =
            |one: &Self, another: &Self| one.columns.iter().all(|it| another.columns.contains(it));
        let is_alike =
            (shares_columns(self, &other) || shares_columns(&other, self)) && self.classes == other.classes;
        ensure!(
            is_alike || other.rows.is_empty(),
            Data,
            "{other} ({}) differs from {} ({}) in its columns or classes; narrow the pattern of --labels",
            other.columns.join(", "),
            self.files[0],
            self.columns.join(", ")
        );
        self.files.append(&mut other.files);
        for row in other.rows {
            self.push_object(row.number, other.columns.iter().cloned().zip(row.cells).collect());
        }
        Ok(())
    }

    pub fn has_header(&self) -> bool {
        !matches!(self.syntax, Syntax::Delimited { has_header: false, .. })
    }

    /// Returns the cells of a column that are not empty.
    pub fn values(&self, column: usize) -> impl Iterator<Item = &Value> {
        self.rows.iter().map(move |row| row.cell(column)).filter(|value| !is_missing(value))
    }

    /// Returns whether a column holds consecutive row numbers that start at 0 or 1.
    pub(crate) fn counts_rows(&self, column: usize) -> bool {
        let cells = || self.rows.iter().map(|row| as_text(row.cell(column)));
        [0u64, 1].into_iter().any(|first| (first..).zip(cells()).all(|(n, cell)| cell == n.to_string()))
    }

    /// Describes where a row is, such as `line 7`. It also names the file if there are several.
    pub fn place(&self, row: &TableRow) -> String {
        let unit = match self.syntax {
            Syntax::Delimited { .. } | Syntax::JsonLines => "line",
            Syntax::JsonList | Syntax::Parquet => "row",
            Syntax::Coco => "image",
        };
        match self.files.len() {
            1 => format!("{unit} {}", row.number),
            _ => format!("{unit} {} of {}", row.number, self.files[row.file]),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.files.len() as u64 - 1 {
            0 => write!(f, "{}", self.files[0]),
            others => write!(f, "{} and {}", self.files[0], text::count(others, "other table")),
        }
    }
}

impl fmt::Display for Syntax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Delimited { delimiter, has_header } => {
                match delimiter {
                    b',' => f.write_str("comma-separated")?,
                    b';' => f.write_str("semicolon-separated")?,
                    b'\t' => f.write_str("tab-separated")?,
                    b' ' => f.write_str("space-separated")?,
                    other => write!(f, "separated by {}", char::from(other))?,
                }
                f.write_str(if has_header { ", with a header" } else { ", with no header" })
            }
            Self::JsonLines => f.write_str("JSON Lines"),
            Self::JsonList => f.write_str("a JSON list"),
            Self::Coco => f.write_str("COCO annotations"),
            Self::Parquet => f.write_str("Parquet"),
        }
    }
}
