//! Lists whose columns are split by spaces, although their names and sentences hold spaces too.
//!
//! A line is a file's name and then its values. The values are columns if every line has equally many
//! and they are numbers or have headings. Otherwise they are one cell, such as a transcript.

use super::delimited::find_header;
use super::quoting::{self, Record};
use super::{IsFile, TableOptions, columns};

/// The largest number of words that a file's name may have.
const MAX_NAME_WORDS: usize = 16;
/// Fewer lines than this may have equally many words by chance.
const ROWS_FOR_A_PATTERN: usize = 5;

/// Splits a line into its first cell, which is usually a file's name, and the rest.
fn split_name<'a>(line: &'a str, is_file: IsFile<'_>) -> (&'a str, &'a str) {
    let cuts = || line.match_indices(' ').map(|(at, _)| at).take(MAX_NAME_WORDS);
    let longest_file = cuts().filter(|&at| is_file(&line[..at])).last();
    // The file of `a b.jpg 0` may be missing, but its name still ends with the extension.
    let path_end =
        || cuts().find(|&at| has_extension(&line[..at])).filter(|&at| !line[at + 1..].contains(' '));
    let is_numbered = line.split(' ').nth(1).is_some_and(|word| has_extension(word) && is_file(word))
        && line.split(' ').next().is_some_and(|word| word.parse::<u64>().is_ok());
    let cut = longest_file.or_else(|| path_end().filter(|_| !is_numbered)).or_else(|| cuts().next());
    let (first, rest) = line.split_at(cut.unwrap_or(line.len()));
    (first.trim(), rest.trim())
}

fn has_extension(name: &str) -> bool {
    let is_extension =
        |it: &str| it.starts_with(char::is_alphabetic) && it.chars().all(char::is_alphanumeric);
    name.rsplit_once('.').is_some_and(|(_, extension)| is_extension(extension))
}

/// Splits each line that is not blank into its first cell and the cells that `split_rest` makes of the rest.
fn lines(text: &str, is_file: IsFile<'_>, split_rest: fn(&str) -> Vec<&str>) -> Vec<Record> {
    let to_record = |(line, text)| {
        let (first, rest) = split_name(text, is_file);
        Record { line, cells: [first].into_iter().chain(split_rest(rest)).map(str::to_owned).collect() }
    };
    let numbered = (1..).zip(text.lines().flat_map(|line| line.split('\r')).map(str::trim));
    numbered.filter(|(_, line)| !line.is_empty()).map(to_record).collect()
}

/// Splits each line into its first cell and then its words. A list that wraps its names in quotes, as R writes
/// one, is plain CSV.
pub fn words(text: &str, is_file: IsFile<'_>) -> Vec<Record> {
    let wrapped = text.trim_start().starts_with('"').then(|| quoting::split(text, b' ', is_file).ok());
    wrapped.flatten().unwrap_or_else(|| lines(text, is_file, |rest| rest.split_whitespace().collect()))
}

/// Returns the header, if there is one, and the rows.
pub fn split(text: &str, options: &TableOptions, is_file: IsFile<'_>) -> (Option<Vec<String>>, Vec<Record>) {
    let mut records = words(text, is_file);
    let comments = count_comments(&records, is_file);
    records.drain(..comments);
    if let Some(position) = find_short_header(&records, is_file).filter(|_| !options.no_header) {
        let header = [&[String::new()], &records[position].cells[..]].concat();
        return (Some(header), records.split_off(position + 1));
    }
    let is_heading =
        |&at: &usize| columns::may_be_for_files(&records[at].cells[0]) || is_even(&records[at..]);
    let position = find_header(&records, options, is_file).filter(is_heading);
    let header = position.map(|position| records[position].cells.clone());
    let is_title = |record: &&Record| record.cells.len() < 2;
    let start = position.map_or_else(|| records.iter().take_while(is_title).count(), |position| position + 1);
    records.drain(..start);

    let is_name_and_text = options.text_column.as_deref() == Some("2")
        && options.label_column.is_none()
        && options.file_column.as_deref().is_none_or(|column| column == "1");
    let are_columns = match &header {
        Some(header) => header.len() > 2,
        // With `--text-column 2`, all that follows the name is the text, even if it is `1 2 3`.
        None if is_name_and_text => false,
        None => is_even(&records) && (options.delimiter.is_some() || are_mostly_numbers(&records)),
    };
    if are_columns || text.trim_start().starts_with('"') {
        return (header, records);
    }
    let look_like_columns =
        records.len() >= ROWS_FOR_A_PATTERN && is_even(&records) && records[0].cells.len() > 2;
    if look_like_columns && header.is_none() && !is_name_and_text {
        log::warn!(
            "the {} words after each file's name are taken as one cell; if they are columns, give --delimiter space",
            records[0].cells.len() - 1
        );
    }
    (header, lines(text, is_file, |rest| vec![rest]).split_off(comments + start))
}

fn is_even(records: &[Record]) -> bool {
    records.windows(2).all(|pair| pair[0].cells.len() == pair[1].cells.len())
}

/// Counts the lines at the top that start with `#`. The last of them is not counted if it may be the header.
fn count_comments(records: &[Record], is_file: IsFile<'_>) -> usize {
    let is_comment = |record: &&Record| record.cells[0].starts_with('#') && !is_file(&record.cells[0]);
    let count = records.iter().take_while(is_comment).count();
    let is_header =
        |last: &usize| columns::may_be_for_files(&records[*last].cells[0]) && is_even(&records[*last..]);
    count.checked_sub(1).filter(is_header).unwrap_or(count)
}

/// Finds a header that is one cell short. CelebA and R give the first column no heading.
fn find_short_header(records: &[Record], is_file: IsFile<'_>) -> Option<usize> {
    let position = records.iter().position(|record| record.cells.len() > 1)?;
    let (header, rows) = (&records[position].cells, &records[position + 1..]);
    let is_number = |cell: &String| cell.parse::<f64>().is_ok();
    let is_short = rows.len() > 1 && rows[0].cells.len() == header.len() + 1 && is_even(rows);
    if !is_short || header.iter().any(|cell| is_number(cell) || is_file(cell)) {
        return None;
    }
    let fits = match header.iter().position(|cell| columns::may_be_for_files(cell)) {
        Some(column) => rows.iter().any(|row| is_file(&row.cells[column + 1]) && is_number(&row.cells[0])),
        None => rows.iter().all(|row| row.cells[1..].iter().all(is_number)),
    };
    fits.then_some(position)
}

/// Returns whether more than half of the cells beside the names are numbers.
fn are_mostly_numbers(records: &[Record]) -> bool {
    let cells = records.iter().flat_map(|record| &record.cells);
    let numbers = cells.clone().filter(|cell| cell.parse::<f64>().is_ok()).count();
    2 * numbers > cells.count() - records.len()
}
