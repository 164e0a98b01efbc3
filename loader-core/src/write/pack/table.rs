//! Reads a table as spreadsheets and people save it: CSV, TSV or JSON Lines, in any usual encoding.

use icu_normalizer::ComposingNormalizerBorrowed;
use serde_json::{Map, Value};

use crate::{Result, ensure, error};

/// How far down a header may stand, under titles and notes.
const TITLE_ROWS: usize = 20;

/// The names of a column of file names, the likeliest first.
pub const FILE_COLUMNS: [&str; 16] = [
    "filename",
    "file",
    "filepath",
    "path",
    "imagepath",
    "imagefile",
    "imagename",
    "image",
    "img",
    "audio",
    "fname",
    "imageid",
    "id",
    "key",
    "name",
    "sample",
];

pub struct Table {
    pub columns: Vec<String>,
    /// Each row's line in the file, and a value for each column. In a CSV they are all text.
    pub rows: Vec<(u64, Vec<Value>)>,
    /// `None` for JSON, whose values have types of their own.
    pub delimiter: Option<u8>,
}

/// A name with only its letters and digits, in lower case.
pub fn plain(name: &str) -> String {
    ComposingNormalizerBorrowed::new_nfkc()
        .normalize(name)
        .to_lowercase()
        .replace(|it: char| !it.is_alphanumeric(), "")
}

/// `is_file` says whether a cell names one of the files.
pub fn read(bytes: &[u8], is_file: impl Fn(&str) -> bool) -> Result<Table> {
    ensure!(
        !bytes.starts_with(b"PK\x03\x04") && !bytes.starts_with(b"\xd0\xcf"),
        Data,
        "it is a workbook; save the sheet as CSV"
    );
    // Excel writes the Windows code page unless it is told otherwise. A byte-order mark overrides both.
    let encoding =
        if std::str::from_utf8(bytes).is_ok() { encoding_rs::UTF_8 } else { encoding_rs::WINDOWS_1252 };
    let text = encoding.decode(bytes).0;
    // JSON Lines under a comment or a code fence must be refused as JSON, and not searched for columns.
    let is_object = |line| serde_json::from_str::<Map<String, Value>>(line).is_ok_and(|it| !it.is_empty());
    let is_json = text.trim_start().starts_with(['{', '[']) || text.lines().take(4).any(is_object);
    let table = if is_json { json(&text)? } else { delimited(&text, is_file)? };
    ensure!(
        !table.rows.is_empty(),
        Data,
        "it has no rows; it needs a column of file names, and one or more of labels"
    );
    Ok(table)
}

fn json(text: &str) -> Result<Table> {
    let (mut columns, mut rows) = (Vec::<String>::new(), Vec::new());
    let mut add = |line: u64, object: Map<String, Value>| {
        let mut row = vec![Value::Null; columns.len()];
        for (name, value) in object {
            let at = columns.iter().position(|column| *column == name).unwrap_or_else(|| {
                columns.push(name);
                row.push(Value::Null);
                columns.len() - 1
            });
            row[at] = value;
        }
        rows.push((line, row));
    };
    if text.trim_start().starts_with('[') {
        let objects: Vec<_> = serde_json::from_str(text)
            .map_err(|cause| error!(Data, "it is not a JSON list of objects ({cause})"))?;
        (1..).zip(objects).for_each(|(number, object)| add(number, object));
    } else {
        for (line, text) in (1..)
            .zip(text.replace("\r\n", "\n").split(['\n', '\r']))
            .filter(|(_, text)| !text.trim().is_empty())
        {
            add(
                line,
                serde_json::from_str(text)
                    .map_err(|cause| error!(Data, "line {line} is not one JSON object ({cause})"))?,
            );
        }
    }
    rows.iter_mut().for_each(|(_, row)| row.resize(columns.len(), Value::Null));
    Ok(Table { columns, rows, delimiter: None })
}

/// The rows that are not blank, with their lines.
fn records(text: &str, delimiter: u8) -> impl Iterator<Item = (u64, Vec<String>)> {
    // Tab-separated captions often hold quotes that nobody meant as quoting.
    let quotes = delimiter != b'\t'
        || text.lines().flat_map(|line| line.split('\t')).all(|cell| {
            cell.starts_with('"') == (cell.len() > 1 && cell.ends_with('"')) || !cell.starts_with('"')
        })
        || text.contains("\"\"");
    let reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .quoting(quotes)
        .from_reader(text.as_bytes());
    reader.into_records().flatten().filter_map(|record| {
        let cells: Vec<String> = record.iter().map(|cell| cell.trim().to_owned()).collect();
        cells
            .iter()
            .any(|cell| !cell.is_empty())
            .then(|| (record.position().map_or(0, csv::Position::line), cells))
    })
}

fn delimited(text: &str, is_file: impl Fn(&str) -> bool) -> Result<Table> {
    let filled = |cells: &[String]| cells.iter().filter(|cell| !cell.is_empty()).count();
    let names_files = |cells: &[String]| cells.iter().any(|cell| FILE_COLUMNS.contains(&&*plain(cell)));
    let score = |&delimiter: &u8| {
        let start: Vec<_> = records(text, delimiter)
            .take(200)
            .map(|(_, cells)| cells)
            .filter(|cells| cells.len() > 1)
            .collect();
        (
            start.iter().take(TITLE_ROWS).any(|cells| names_files(cells)),
            start.iter().filter(|cells| cells.iter().any(|cell| is_file(cell))).count(),
            start.len(),
        )
    };
    let delimiter = [b' ', b'|', b';', b',', b'\t'].into_iter().max_by_key(|delimiter| {
        let (named, matched, rows) = score(delimiter);
        // Spaces separate columns only if nothing else does.
        (*delimiter != b' ' && rows > 0 && (named || matched > 0), named, matched, rows)
    });
    let mut rows: Vec<_> = records(text, delimiter.unwrap_or(b',')).collect();
    let first_data = rows
        .iter()
        .position(|(_, cells)| cells.len() > 1 && cells.iter().any(|cell| is_file(cell)))
        .unwrap_or(rows.len());
    let above = &rows[..first_data.min(TITLE_ROWS)];
    let header = above.iter().rposition(|(_, cells)| filled(cells) > 1 && names_files(cells));
    // A row of file names that happen to match nothing is data, and no header.
    let is_words = |cells: &[String]| {
        filled(cells) > 1 && cells.iter().all(|cell| !cell.contains('.') && cell.parse::<f64>().is_err())
    };
    let header = header.or_else(|| above.iter().rposition(|(_, cells)| is_words(cells)));
    let titles = header
        .map_or_else(|| rows.iter().take_while(|(_, cells)| filled(cells) < 2).count(), |header| header + 1);
    let mut columns = header.map(|header| rows[header].1.clone()).unwrap_or_default();
    rows.drain(..titles);
    // Joined exports repeat their header.
    rows.retain(|(_, cells)| *cells != columns);

    let width = |cells: &[String]| cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
    let widest = rows.iter().map(|(_, cells)| width(cells)).max().unwrap_or(0);
    if let Some((line, _)) = rows.iter().find(|(_, cells)| header.is_some() && width(cells) > columns.len()) {
        return Err(error!(
            Data,
            "line {line} has more cells than the header; put quotes around text that holds the separator"
        ));
    }
    // A quote that is never closed swallows the rows after it.
    let swallows = |cell: &String| {
        cell.lines().skip(1).any(|line| {
            line.split(char::from(delimiter.unwrap_or(b',')))
                .any(|part| part.contains('.') && is_file(part.trim()))
        })
    };
    if let Some((line, _)) = rows.iter().find(|(_, cells)| cells.iter().any(swallows)) {
        return Err(error!(Data, "a quote on line {line} is not closed; close it, or double it"));
    }
    columns.resize(widest.max(width(&columns)), String::new());
    for at in 0..columns.len() {
        if columns[at].is_empty() || columns[..at].contains(&columns[at]) {
            columns[at] =
                format!("{}{}", if columns[at].is_empty() { "column" } else { &columns[at] }, at + 1);
        }
    }
    let row = |(line, mut cells): (u64, Vec<String>)| {
        cells.resize(columns.len(), String::new());
        (
            line,
            cells.into_iter().map(|cell| if cell.is_empty() { Value::Null } else { cell.into() }).collect(),
        )
    };
    Ok(Table { rows: rows.into_iter().map(row).collect(), columns, delimiter: delimiter.or(Some(b',')) })
}

/// The columns that become `cls` and `txt`, by priority, as [`plain`] writes them.
pub const LABEL_COLUMNS: [&str; 11] = [
    "label",
    "class",
    "cls",
    "target",
    "category",
    "labels",
    "classname",
    "classid",
    "labelid",
    "imageclasslabel",
    "finelabel",
];
pub const TEXT_COLUMNS: [&str; 5] = ["text", "caption", "txt", "transcription", "sentence"];
