//! Reads CSV and other delimited text, and finds its delimiter and its header.

use loader_base::{Result, error};
use serde_json::Value;

use super::quoting::{self, Record};
use super::{IsFile, Syntax, Table, TableOptions, TableRow, columns, spaced};

/// Ordered from least to most likely, because the last delimiter wins a tie.
const DELIMITERS: [u8; 5] = [b' ', b'|', b';', b',', b'\t'];
/// The number of lines on which each delimiter is tried.
const TRIAL_LINES: usize = 500;
/// The header is looked for in this many rows, because titles and notes may stand above it.
const TITLE_ROWS: usize = 20;

pub fn read(text: &str, delimiter: u8, options: &TableOptions, is_file: IsFile<'_>) -> Result<Table> {
    let (header, records) = if delimiter == b' ' {
        spaced::split(text, options, is_file)
    } else {
        take_header(quoting::split(text, delimiter, is_file)?, options, is_file)
    };
    table_of(header, records, delimiter)
}

pub(super) fn table_of(header: Option<Vec<String>>, records: Vec<Record>, delimiter: u8) -> Result<Table> {
    let columns = column_names(header.as_deref(), &records)?;
    let to_value = |cell: String| if cell.is_empty() { Value::Null } else { cell.into() };
    let to_row = |Record { line, cells }| TableRow {
        file: 0,
        number: line,
        cells: cells.into_iter().map(to_value).collect(),
    };
    // Exports that were concatenated repeat their header.
    let rows =
        records.into_iter().filter(|record| header.as_ref() != Some(&record.cells)).map(to_row).collect();
    Ok(Table { columns, rows, ..Table::new(Syntax::Delimited { delimiter, has_header: header.is_some() }) })
}

/// Picks the delimiter that reveals a header, or else the most file names, or else the most rows with several cells.
pub(super) fn likeliest_delimiter(text: &str, is_file: IsFile<'_>) -> u8 {
    let end = text.match_indices(['\n', '\r']).nth(2 * TRIAL_LINES).map_or(text.len(), |(at, _)| at);
    let evidence = |&delimiter: &u8| {
        let mut records = match delimiter {
            b' ' => spaced::words(&text[..end], is_file),
            _ => quoting::split_leniently(&text[..end], delimiter),
        };
        records.retain(|record| record.cells.len() > 1);
        let with_files =
            records.iter().filter(|record| record.cells.iter().any(|cell| is_file(cell))).count();
        // Spaces never count as revealing a header, because any sentence may have the word "name".
        if delimiter == b' ' {
            return (false, with_files, 0);
        }
        let has_header = records.iter().take(TITLE_ROWS).any(|record| has_file_heading(&record.cells));
        (has_header, with_files, records.len())
    };
    DELIMITERS.into_iter().max_by_key(evidence).unwrap_or(b',')
}

fn has_file_heading(cells: &[String]) -> bool {
    cells.iter().any(|cell| columns::may_be_for_files(cell))
}

fn filled(cells: &[String]) -> usize {
    cells.iter().filter(|cell| !cell.is_empty()).count()
}

/// Takes the header, if there is one, and any titles off the top of the records.
fn take_header(
    mut records: Vec<Record>,
    options: &TableOptions,
    is_file: IsFile<'_>,
) -> (Option<Vec<String>>, Vec<Record>) {
    if !options.no_header && has_column_numbers(&records, is_file) {
        records.remove(0);
    }
    if let Some(position) = find_header(&records, options, is_file) {
        return (Some(records[position].cells.clone()), records.split_off(position + 1));
    }
    let first_row = records.iter().position(|record| filled(&record.cells) > 1 || is_file(&record.cells[0]));
    (None, records.split_off(first_row.unwrap_or(0)))
}

/// Returns whether the first record is pandas' default header `0,1,2`. It is data only if files are named by bare numbers.
fn has_column_numbers(records: &[Record], is_file: IsFile<'_>) -> bool {
    let [first, rows @ ..] = records else { return false };
    let is_name = |cell: &String| is_file(cell) && cell.contains('.');
    let counts = first.cells.iter().enumerate().all(|(number, cell)| *cell == number.to_string());
    counts && rows.iter().any(|row| row.cells.iter().any(is_name))
}

/// Returns whether a flag names this cell as a column, or it is a usual heading.
fn is_heading(cell: &str, options: &TableOptions) -> bool {
    let choices = [&options.file_column, &options.label_column, &options.text_column];
    let is_chosen = cell.parse::<usize>().is_err() && choices.iter().any(|it| it.as_deref() == Some(cell));
    let is_from_pandas = cell.starts_with("Unnamed: ");
    is_chosen || is_from_pandas || columns::may_be_for_files(cell) || columns::is_for_values(cell)
}

/// Returns the position of the header, which consists of names and stands above the first row that names a file.
pub(crate) fn find_header(records: &[Record], options: &TableOptions, is_file: IsFile<'_>) -> Option<usize> {
    if options.no_header {
        return None;
    }
    let file_cell = |record: &Record| {
        // `image,label` is a header even beside a file called image.jpg.
        let has_headings = record.cells.iter().filter(|cell| is_heading(cell, options)).count() > 1;
        let is_name = |cell: &String| is_file(cell) && !(has_headings && is_heading(cell, options));
        record.cells.iter().position(is_name).filter(|_| record.cells.len() > 1)
    };
    let first_data = records.iter().enumerate().find_map(|(row, record)| Some((row, file_cell(record)?)));
    let above = &records[..first_data.map_or(records.len(), |(row, _)| row).min(TITLE_ROWS)];

    let in_file_column = |cells: &[String], test: &dyn Fn(&str) -> bool| {
        first_data.and_then(|(_, column)| cells.get(column)).is_some_and(|name| test(name))
    };
    // A row whose file happens to be missing is data, and its name has a digit.
    let is_numbered =
        |name: &str| name.contains(|it: char| it.is_ascii_digit()) && !is_heading(name, options);
    let may_be_header = |cells: &[String]| cells.len() > 1 && !in_file_column(cells, &is_numbered);
    let last = |test: &dyn Fn(&[String]) -> bool| {
        above.iter().rposition(|it| may_be_header(&it.cells) && test(&it.cells))
    };
    let has_heading = |cells: &[String]| cells.iter().any(|cell| is_heading(cell, options));
    let is_word = |cell: &String| !cell.contains('.') && cell.parse::<f64>().is_err();
    last(&|cells| filled(cells) > 1 && has_file_heading(cells))
        .or_else(|| last(&|cells| has_heading(cells) && !in_file_column(cells, &|name| name.contains('.'))))
        .or_else(|| last(&|cells| filled(cells) > 1 && cells.iter().all(is_word)))
}

/// Returns a unique name for each column that is in use.
fn column_names(header: Option<&[String]>, records: &[Record]) -> Result<Vec<String>> {
    let width = |cells: &[String]| cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
    let is_too_wide = |record: &&Record| header.is_some_and(|header| width(&record.cells) > header.len());
    if let Some(Record { line, .. }) = records.iter().find(is_too_wide) {
        return Err(error!(
            Data,
            "line {line} has more cells than the header; put quotes around text that holds the delimiter"
        ));
    }
    let header = header.unwrap_or_default();
    let count = records.iter().map(|record| width(&record.cells)).fold(width(header), usize::max);
    let mut names: Vec<String> = Vec::new();
    for number in 1..=count {
        names.push(match header.get(number - 1).filter(|name| !name.is_empty()) {
            None => format!("column{number}"),
            Some(name) if names.contains(name) => format!("{name}{number}"),
            Some(name) => name.clone(),
        });
    }
    Ok(names)
}
