//! Reads a table of text a piece at a time, so that it need not fit in memory.
//!
//! There is no list of files here to tell a header from data, so the header is the first row.

use std::io::Read;

use loader_base::{Error, Result};
use loader_format::compression;
use loader_format::encoding::Encoding;
use loader_store::{Location, Reader};

use super::{IsFile, MAX_SIZE, Table, TableOptions, decode_text, delimited, json, quoting};

const PIECE: u64 = 8 << 20;
const NO_FILES: IsFile<'static> = &|_| false;

/// The properties that are found in the first piece and reused for the later pieces.
struct Dialect {
    /// The delimiter, or `None` for JSON.
    delimiter: Option<u8>,
    encoding: &'static Encoding,
    header: Option<Vec<String>>,
}

/// Calls `take` with each piece as a table. Rows keep the numbers that they have in the whole file.
pub fn for_each(
    file: &Location,
    options: &TableOptions,
    mut take: impl FnMut(Table) -> Result<()>,
) -> Result<()> {
    let mut input = compression::plain(Reader::open(file)?).map_err(|error| error.at(file))?;
    let mut fill = |bytes: &mut Vec<u8>, most: u64| {
        let count =
            input.by_ref().take(most).read_to_end(bytes).map_err(|cause| Error::io("read", file, cause))?;
        Ok::<_, Error>((count as u64) < most)
    };
    let mut bytes = Vec::new();
    let mut is_last = fill(&mut bytes, PIECE)?;
    if !can_be_cut(&bytes) {
        is_last = fill(&mut bytes, MAX_SIZE)?;
    }
    let mut dialect = None;
    let mut lines_before = 0;
    loop {
        let end = if is_last { bytes.len() } else { last_row_start(&bytes, dialect.as_ref(), options) };
        let place = match lines_before {
            0 => file.to_string(),
            _ => format!("{file}, counting from its line {}", lines_before + 1),
        };
        if end > 0 || is_last {
            let mut table = read_piece(&bytes[..end], &mut dialect, options, &place)?;
            table.files = vec![file.clone()];
            table.rows.iter_mut().for_each(|row| row.number += lines_before);
            take(table)?;
        }
        if is_last {
            return Ok(());
        }
        lines_before += bytes.drain(..end).filter(|&byte| byte == b'\n').count() as u64;
        is_last = fill(&mut bytes, PIECE)?;
    }
}

/// Returns whether a table can be cut at line ends. A JSON list cannot, because it is one value, and nor can UTF-16, where
/// one byte does not mark a line end.
fn can_be_cut(start: &[u8]) -> bool {
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start);
    !text.trim_ascii_start().starts_with(b"[") && !start.contains(&0)
}

/// Returns the offset of the last row, which may be incomplete. A quoted cell may hold line ends.
fn last_row_start(bytes: &[u8], dialect: Option<&Dialect>, options: &TableOptions) -> usize {
    let last_line = memchr::memrchr(b'\n', bytes).map_or(0, |end| end + 1);
    let delimiter =
        dialect.map_or_else(|| delimiter_of(&String::from_utf8_lossy(bytes), options), |it| it.delimiter);
    let Some(delimiter) = delimiter else { return last_line };
    let records = quoting::csv_reader(bytes, delimiter, true).into_byte_records().flatten();
    let starts = records.filter_map(|record| Some(record.position()?.byte() as usize));
    // No row is as long as a piece, so a quote that seems to open such a row is ordinary text.
    starts.last().filter(|&start| start > 1).unwrap_or(last_line)
}

fn delimiter_of(text: &str, options: &TableOptions) -> Option<u8> {
    super::delimiter_of(text.trim_start_matches('\u{feff}'), options, NO_FILES)
}

fn read_piece(
    bytes: &[u8],
    dialect: &mut Option<Dialect>,
    options: &TableOptions,
    place: &str,
) -> Result<Table> {
    let (text, encoding) =
        decode_text(bytes, dialect.as_ref().map(|it| it.encoding).or(options.encoding), &place)?;
    let delimiter = dialect.as_ref().map_or_else(|| delimiter_of(&text, options), |it| it.delimiter);
    let is_first = dialect.is_none();
    let header = dialect.take().and_then(|it| it.header);
    let header = &mut dialect.insert(Dialect { delimiter, encoding, header }).header;
    let Some(delimiter) = delimiter else { return json::read(&text).map_err(|error| error.at(place)) };
    let mut records = quoting::split(&text, delimiter, NO_FILES).map_err(|error| error.at(place))?;
    // Excel takes the delimiter from a first line such as `sep=;`.
    if is_first && records.first().is_some_and(|first| first.cells[0] == "sep=") {
        records.remove(0);
    }
    if header.is_none() && !options.no_header && !records.is_empty() {
        *header = Some(records.remove(0).cells);
    }
    delimited::table_of(header.clone(), records, delimiter).map_err(|error| error.at(place))
}
