//! CSV and its kin, as spreadsheets and people save them: finds the delimiter and the header.

use serde_json::Value;

use super::quoting::{self, Record};
use super::{IsFile, Row, Syntax, Table, TableOptions, columns, spaced};
use crate::{Result, error};

/// The least likely first, since the last wins a tie.
const DELIMITERS: [u8; 5] = [b' ', b'|', b';', b',', b'\t'];
/// The lines that each delimiter is tried on.
const TRIAL_LINES: usize = 500;
/// How far down a header may stand, under titles and notes.
const TITLE_ROWS: usize = 20;

pub fn read(text: &str, options: &TableOptions, is_file: IsFile<'_>) -> Result<Table> {
    let delimiter = options.delimiter.unwrap_or_else(|| likeliest_delimiter(text, is_file));
    let (header, records) = if delimiter == b' ' {
        spaced::split(text, options, is_file)
    } else {
        take_header(quoting::split(text, delimiter, is_file)?, options, is_file)
    };
    let mut table = Table::new(Syntax::Delimited { delimiter, has_header: header.is_some() });
    table.columns = column_names(header.as_deref(), &records)?;

    let to_value = |cell: String| if cell.is_empty() { Value::Null } else { cell.into() };
    for Record { line, cells } in records {
        // Exports that were joined repeat their header.
        if header.as_ref() != Some(&cells) {
            table.rows.push(Row { file: 0, number: line, cells: cells.into_iter().map(to_value).collect() });
        }
    }
    Ok(table)
}

/// The one that reveals a header; failing that, the most files; failing that, the most columns.
fn likeliest_delimiter(text: &str, is_file: IsFile<'_>) -> u8 {
    let end = text.match_indices(['\n', '\r']).nth(2 * TRIAL_LINES).map_or(text.len(), |(at, _)| at);
    let evidence = |&delimiter: &u8| {
        let mut records = match delimiter {
            b' ' => spaced::words(&text[..end], is_file),
            _ => quoting::split_leniently(&text[..end], delimiter),
        };
        records.retain(|record| record.cells.len() > 1);
        let with_files =
            records.iter().filter(|record| record.cells.iter().any(|cell| is_file(cell))).count();
        // Any sentence has spaces, and may have the word "name".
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
    let position = find_header(&records, options, is_file);
    let header = position.map(|position| records[position].cells.clone());
    let is_title = |record: &&Record| filled(&record.cells) < 2 && !is_file(&record.cells[0]);
    let start = position.map_or_else(|| records.iter().take_while(is_title).count(), |position| position + 1);
    records.drain(..start);
    (header, records)
}

/// The header is above the first row that names a file, and is made of names.
pub fn find_header(records: &[Record], options: &TableOptions, is_file: IsFile<'_>) -> Option<usize> {
    if options.no_header {
        return None;
    }
    let is_chosen = |cell: &String| {
        let choices = [&options.file_column, &options.label_column, &options.text_column];
        cell.parse::<usize>().is_err() && choices.iter().any(|choice| choice.as_ref() == Some(cell))
    };
    // `image,label` is a header even beside a file called image.jpg.
    let is_certain = |record: &Record| {
        let has_value_heading = record.cells.iter().any(|cell| columns::is_for_values(cell));
        record.cells.iter().any(is_chosen) || (has_file_heading(&record.cells) && has_value_heading)
    };
    let top = &records[..records.len().min(TITLE_ROWS)];
    if let Some(position) = top.iter().position(is_certain) {
        return Some(position);
    }

    let file_cell = |record: &Record| record.cells.iter().position(|cell| is_file(cell));
    let first_data = records.iter().position(|record| record.cells.len() > 1 && file_cell(record).is_some());
    let file_column = first_data.and_then(|row| file_cell(&records[row]));
    let above = &top[..first_data.unwrap_or(top.len()).min(top.len())];
    let has_known_heading = |record: &Record| {
        let is_known = |cell: &String| columns::may_be_for_files(cell) || columns::is_for_values(cell);
        record.cells.len() > 1
            && filled(&record.cells) + 1 >= record.cells.len().min(3)
            && record.cells.iter().any(is_known)
    };
    // A row whose file happens to be missing is data, and its name has a dot or a digit.
    let is_words = |record: &Record| {
        let is_word = |cell: &String| !cell.contains('.') && cell.parse::<f64>().is_err();
        let name = file_column.and_then(|column| record.cells.get(column));
        let is_numbered = name.is_some_and(|name| name.contains(|letter: char| letter.is_ascii_digit()));
        filled(&record.cells) > 1 && record.cells.iter().all(is_word) && !is_numbered
    };
    let with_file_heading = above.iter().rposition(|it| filled(&it.cells) > 1 && has_file_heading(&it.cells));
    with_file_heading
        .or_else(|| above.iter().rposition(has_known_heading))
        .or_else(|| above.iter().rposition(is_words))
}

/// A name of its own for each column that is in use.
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
