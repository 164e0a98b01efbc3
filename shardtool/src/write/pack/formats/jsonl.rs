//! JSON Lines, plain or compressed: one object on each line.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};

use loader_base::{Result, ensure, error, interrupt, text};
use loader_format::compression::{self, Compression};
use loader_format::encoding::{self, Encoding};
use loader_format::json;
use loader_format::scan::read_error;
use loader_store::{Location, Reader};
use serde_json::Value;
use serde_json::value::RawValue;

use super::first_bytes;
use super::pieces::{Content, FileKind, Piece, Row, RowReader, SourceFile, Sources};
use super::ranged::RangedFile;
use super::record::Cell;

const MAX_LINE: u64 = 128 << 20;
/// Parsed, a value takes 32 bytes and as many to spare, and an object takes as much as `OBJECT_COST` values.
const MAX_VALUES: usize = 1 << 22;
const OBJECT_COST: usize = 16;
const BOM: &[u8] = "\u{feff}".as_bytes();

/// Where a line is.
#[derive(Clone, Copy)]
pub enum Place {
    /// The line's number, from 1.
    Number(u64),
    /// The line's byte offset. Its number is unknown in a piece that begins in the middle of the file.
    Offset(u64),
    /// The number of an item in a file that is one JSON list, from 1.
    Item(u64),
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(number) => write!(f, "line {number}"),
            Self::Item(number) => write!(f, "item {number}"),
            Self::Offset(offset) => write!(f, "the line at byte {offset}"),
        }
    }
}

/// Counts the lines of the file before `offset`.
pub(super) fn lines_before(file: &SourceFile, offset: u64) -> Result<u64> {
    let mut input = Reader::open(&file.location)?.take(offset);
    let mut lines = 0;
    while let bytes @ [_, ..] = input.fill_buf().map_err(|cause| read_error(0, cause))? {
        interrupt::check()?;
        lines += memchr::memchr_iter(b'\n', bytes).count() as u64;
        let count = bytes.len();
        input.consume(count);
    }
    Ok(lines)
}

fn is_utf16(start: &[u8]) -> bool {
    Encoding::for_bom(start).is_some_and(|(encoding, _)| encoding != encoding_rs::UTF_8)
}

/// Returns where the first record begins, if a file that starts with these bytes is one JSON list of records.
fn start_of_list(start: &[u8]) -> Option<usize> {
    let rest =
        start.strip_prefix(BOM).unwrap_or(start).trim_ascii_start().strip_prefix(b"[")?.trim_ascii_start();
    rest.starts_with(b"{").then_some(start.len() - rest.len())
}

/// Cuts a file into pieces. Only lines of plain UTF-8 can be read from the middle.
pub fn cut(
    location: &Location,
    stem: &str,
    piece_size: u64,
    encoding: Option<&'static Encoding>,
) -> Result<Sources> {
    let encoding = encoding.filter(|&it| it != encoding_rs::UTF_8).map(|it| it.name().to_owned());
    let start = first_bytes(location)?;
    let is_compressed = Compression::of(&start).is_some();
    let is_divisible = !is_compressed
        && encoding.is_none()
        && !is_utf16(&start)
        && start_of_list(&start).is_none()
        && location.has_ranges()?;
    let file = SourceFile::new(location, stem, FileKind::JsonLines { encoding })?;
    let pieces = match is_divisible && file.size < u64::MAX {
        true => Piece::every(piece_size, file.size, 1).collect(),
        false => vec![Piece::whole(file.estimated_size(is_compressed))],
    };
    Ok(Sources::of_file(file, pieces))
}

/// The lines that begin in a piece.
pub struct Lines {
    input: Box<dyn BufRead>,
    offset: u64,
    end: u64,
    /// The lines read so far, unless the piece begins in the middle of its file.
    lines: Option<u64>,
    rows: u64,
    /// Whether the file is one JSON list, whose items count as its lines.
    is_list: bool,
}

/// Returns the whole file, as UTF-8.
fn decoded(location: &Location, encoding: Option<&str>) -> Result<Box<dyn BufRead>> {
    let mut input = compression::plain(Reader::open(location)?)?;
    let has_mark = is_utf16(input.fill_buf().map_err(|cause| read_error(0, cause))?);
    if !has_mark && encoding.is_none() {
        return Ok(input);
    }
    let mut builder = encoding_rs_io::DecodeReaderBytesBuilder::new();
    builder.encoding(encoding.map(encoding::by_name).transpose()?).bom_override(true);
    Ok(Box::new(BufReader::new(builder.build(input))))
}

impl Lines {
    pub fn open(file: &SourceFile, piece: &Piece, encoding: Option<&str>) -> Result<Self> {
        let Some(range) = piece.range.clone() else {
            let mut input = decoded(&file.location, encoding)?;
            let start = start_of_list(input.fill_buf().map_err(|cause| read_error(0, cause))?);
            input.consume(start.unwrap_or(0));
            return Ok(Self {
                input,
                offset: 0,
                end: u64::MAX,
                lines: Some(0),
                rows: 0,
                is_list: start.is_some(),
            });
        };
        // The byte before the piece tells whether a line begins with it.
        let mut offset = range.start.saturating_sub(1);
        let mut input = RangedFile::new(&file.location, file.size).reader(offset..range.end);
        if range.start > 0 {
            let skipped = input.by_ref().take(range.end - offset).skip_until(b'\n');
            offset += skipped.map_err(|cause| read_error(offset, cause))? as u64;
        }
        let lines = (range.start == 0).then_some(0);
        Ok(Self { input: Box::new(input), offset, end: range.end, lines, rows: 0, is_list: false })
    }

    fn next_sign(&mut self) -> Result<Option<u8>> {
        let sign = self.input.by_ref().bytes().find(|byte| !byte.as_ref().is_ok_and(u8::is_ascii_whitespace));
        sign.transpose().map_err(|cause| read_error(self.offset, cause))
    }

    /// Reads the next item of a list, and the comma or the bracket after it.
    fn read_item(&mut self) -> Result<Row> {
        let place = Place::Item(self.rows + 1);
        let mut parser = serde_json::Deserializer::from_reader(self.input.by_ref().take(MAX_LINE));
        let item: Box<RawValue> = serde::Deserialize::deserialize(&mut parser)
            .map_err(|cause| error!(Data, "{place} is not valid JSON ({cause} of the item); fix it"))?;
        match self.next_sign()? {
            Some(b',') => {}
            Some(b']') if self.next_sign()?.is_none() => self.end = 0,
            _ => {
                return Err(error!(
                    Data,
                    "the file is not one JSON list after {place}; make each record an object"
                ));
            }
        }
        self.rows += 1;
        Ok(Row { number: self.rows - 1, line: Some(place), content: Content::Line(item.get().into()) })
    }

    fn read_line(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        let read = self.input.by_ref().take(MAX_LINE + 1).read_until(b'\n', &mut line);
        self.offset += read.map_err(|cause| read_error(self.offset, cause))? as u64;
        ensure!(
            line.len() as u64 <= MAX_LINE,
            Data,
            "it is over the limit of {}; put each record on a line of its own",
            text::size(MAX_LINE)
        );
        Ok(line)
    }
}

impl RowReader for Lines {
    fn next_row(&mut self) -> Result<Option<Row>> {
        if self.is_list {
            return (self.offset < self.end).then(|| self.read_item()).transpose();
        }
        while self.offset < self.end {
            self.lines = self.lines.map(|lines| lines + 1);
            let place = self.lines.map_or(Place::Offset(self.offset), Place::Number);
            let mut line = self.read_line().map_err(|error| error.at(place))?;
            if line.is_empty() {
                break;
            }
            // Files that were joined with `cat` have their byte order marks in the middle.
            if line.starts_with(BOM) {
                line.drain(..BOM.len());
            }
            line.truncate(line.trim_ascii_end().len());
            if !line.is_empty() {
                let number = self.rows;
                self.rows += 1;
                return Ok(Some(Row { number, line: Some(place), content: Content::Line(line) }));
            }
        }
        Ok(None)
    }
}

/// Returns whether a value may hold an integer that was too long to be parsed as one.
fn has_huge_number(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_huge_number),
        Value::Object(entries) => entries.values().any(has_huge_number),
        _ => value.is_f64() && value.as_f64().is_some_and(|real| real.abs() >= i64::MAX as f64),
    }
}

/// Counts a line's values by their commas and brackets, without building them.
fn count_values(line: &str) -> usize {
    let (mut count, mut is_in_string, mut bytes) = (0, false, line.bytes());
    while let Some(byte) = bytes.next() {
        match (byte, is_in_string) {
            (b'"', _) => is_in_string = !is_in_string,
            (b'\\', true) => drop(bytes.next()),
            (b',' | b'[', false) => count += 1,
            (b'{', false) => count += OBJECT_COST,
            _ => {}
        }
    }
    count
}

fn parse(line: &str) -> Result<Value> {
    ensure!(
        line.len() < MAX_VALUES / OBJECT_COST || count_values(line) <= MAX_VALUES,
        Data,
        "it is over the limit of {MAX_VALUES} values; divide it into several rows, or store its numbers as .npy"
    );
    serde_json::from_str(line).or_else(|cause| {
        // Python writes NaN and Infinity, which JSON lacks.
        json::parse(line).ok_or_else(|| {
            let reason = cause.to_string().replace("at line 1 column", "at byte");
            let advice = match line.trim_start().as_bytes() {
                [b'[', ..] => "to turn a JSON array into lines, use `jq -c '.[]'`",
                _ => "each line must be one whole object, as `jq -c .` writes them",
            };
            error!(Data, "it is not valid JSON ({reason}); {advice}")
        })
    })
}

pub(crate) fn cells(line: &[u8]) -> Result<Vec<(String, Cell)>> {
    let line = str::from_utf8(line).map_err(|cause| {
        let byte = cause.valid_up_to() + 1;
        error!(Data, "its byte {byte} is not valid UTF-8; save the file as UTF-8, or give its --encoding")
    })?;
    let Value::Object(mut entries) = parse(line)? else {
        return Err(error!(
            Data,
            "{} is not a JSON object; write each record as {{\"text\": ...}} on a line of its own",
            text::excerpt(line)
        ));
    };
    if entries.values().any(has_huge_number) {
        let marked = json::mark_non_finite(line)?;
        let texts: BTreeMap<String, &RawValue> = serde_json::from_str(&marked).unwrap_or_default();
        for (name, value) in entries.iter_mut().filter(|(_, value)| has_huge_number(value)) {
            if let Some(text) = texts.get(name) {
                *value = json::verbatim(json::unmark_non_finite(text.get()));
            }
        }
    }
    Ok(entries.into_iter().map(|(name, value)| (name, Cell::Value(value))).collect())
}
