//! Splits delimited text into cells, and tells quotes that wrap a cell from quotes that are its text.
//!
//! Programs that write CSV wrap cells and double the quotes inside. Lists of captions and transcripts,
//! which are mostly split by tabs or bars, are written by plain printing, and their quotes are text.

use loader_base::{Result, ensure};

use super::IsFile;

pub struct Record {
    pub line: u64,
    /// The cells are trimmed, and at least one of them is not empty.
    pub cells: Vec<String>,
}

/// A record as the csv crate reads it, beside the text that it was read from.
struct Parsed<'a> {
    line: u64,
    raw: &'a str,
    fields: csv::StringRecord,
}

pub(super) fn csv_reader(bytes: &[u8], delimiter: u8, quoting: bool) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter).quoting(quoting).from_reader(bytes)
}

fn parse(text: &str, delimiter: u8, quoting: bool) -> impl Iterator<Item = Parsed<'_>> {
    let mut reader = csv_reader(text.as_bytes(), delimiter, quoting);
    std::iter::from_fn(move || {
        let start = reader.position().clone();
        let mut fields = csv::StringRecord::new();
        // The reader cannot fail, because the text is in memory and rows may have any width.
        reader.read_record(&mut fields).ok().filter(|&found| found)?;
        let span = &text[start.byte() as usize..reader.position().byte() as usize];
        let raw = span.trim_start_matches(['\r', '\n']);
        let blank_lines = span[..span.len() - raw.len()].matches('\n').count() as u64;
        Some(Parsed { line: start.line() + blank_lines, raw: raw.trim_end_matches(['\r', '\n']), fields })
    })
}

fn record<'a>(line: u64, fields: impl IntoIterator<Item = &'a str>) -> Option<Record> {
    let cells: Vec<String> = fields.into_iter().map(|field| field.trim().to_owned()).collect();
    cells.iter().any(|cell| !cell.is_empty()).then_some(Record { line, cells })
}

impl Parsed<'_> {
    /// Returns whether each field was wrapped in quotes, or `None` if writing the fields again would not give the same
    /// text: a quote was never closed, or text follows it.
    fn wrapped_fields(&self, delimiter: u8) -> Option<Vec<bool>> {
        let mut rest = self.raw;
        let mut wrapped = Vec::new();
        for field in &self.fields {
            let is_wrapped = rest.starts_with('"');
            rest = if is_wrapped {
                let after = |inner: &str| rest.strip_prefix(&format!("\"{}\"", inner.replace('"', "\"\"")));
                after(field).or_else(|| after(field.trim_end_matches(' ')))?.trim_start_matches(' ')
            } else {
                rest.strip_prefix(field)?
            };
            rest = rest.strip_prefix(char::from(delimiter)).unwrap_or(rest);
            wrapped.push(is_wrapped);
        }
        rest.is_empty().then_some(wrapped)
    }

    /// Returns whether two stray quotes have made one cell of the rows between them.
    fn swallows_rows(&self, delimiter: u8, is_file: IsFile<'_>) -> bool {
        let is_row = |line: &str| {
            let mut cells = line.split(char::from(delimiter)).map(str::trim);
            let is_name = |cell: &str| is_file(cell) && (cell.contains('.') || line.starts_with(cell));
            line.contains(char::from(delimiter)) && cells.any(is_name)
        };
        self.fields.iter().any(|field| field.lines().skip(1).any(is_row))
    }
}

/// Returns whether the quotes are such as a CSV writer leaves: all well formed, and either needed somewhere or around the
/// first cell of every row.
fn is_from_csv_writer(text: &str, delimiter: u8, is_file: IsFile<'_>) -> bool {
    // Excel wraps a cell with a comma even between tabs.
    let needs_quotes = |field: &str| {
        field.contains(['"', '\n', '\r', char::from(delimiter)])
            || (delimiter == b'\t' && field.contains(','))
    };
    let mut is_needed = false;
    let mut is_always_wrapped = true;
    for parsed in parse(text, delimiter, true) {
        let Some(wrapped) = parsed.wrapped_fields(delimiter) else { return false };
        let fields = || parsed.fields.iter().zip(&wrapped);
        let has_bare_quote = fields().any(|(field, &is_wrapped)| !is_wrapped && field.contains('"'));
        if has_bare_quote || parsed.swallows_rows(delimiter, is_file) {
            return false;
        }
        is_needed |= fields().any(|(field, &is_wrapped)| is_wrapped && needs_quotes(field));
        is_always_wrapped &= parsed.fields.len() < 2 || wrapped.contains(&true);
    }
    is_needed || is_always_wrapped
}

pub fn split(text: &str, delimiter: u8, is_file: IsFile<'_>) -> Result<Vec<Record>> {
    if !text.contains('"') || !(b",;".contains(&delimiter) || is_from_csv_writer(text, delimiter, is_file)) {
        return Ok(parse(text, delimiter, false).filter_map(|it| record(it.line, &it.fields)).collect());
    }
    let mut records = Vec::new();
    for parsed in parse(text, delimiter, true) {
        let is_well_formed = parsed.wrapped_fields(delimiter).is_some();
        let is_closed = is_well_formed || !parsed.raw.contains(['\n', '\r']);
        ensure!(
            is_closed && !parsed.swallows_rows(delimiter, is_file),
            Data,
            "a quote on line {} is not closed; close it, or double it",
            parsed.line
        );
        records.extend(match is_well_formed {
            true => record(parsed.line, &parsed.fields),
            false => record(parsed.line, parsed.raw.split(char::from(delimiter))),
        });
    }
    Ok(records)
}

/// Splits each line by itself, so that one stray quote hides no other line. It serves to try a delimiter.
pub(crate) fn split_leniently(text: &str, delimiter: u8) -> Vec<Record> {
    let unwrapped =
        |parsed: Parsed<'_>| record(parsed.line, parsed.fields.iter().map(|it| it.trim_matches('"')));
    parse(text, delimiter, false).filter_map(unwrapped).collect()
}
