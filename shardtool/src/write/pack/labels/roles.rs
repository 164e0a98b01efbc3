//! Decides which column of a table names the files, which holds labels and which holds text.

use foldhash::HashSet;
use loader_base::{Error, Result, ensure, error, text};
use serde_json::Value;

use super::names::{Match, Names, as_path};
use super::near::{self, NearMiss, near_misses};
use crate::write::pack::table::{Syntax, Table, TableOptions, TableRow, coco, columns};

/// Columns are compared on this many rows, or on all rows if these name no file.
const TRIAL_ROWS: usize = 50_000;
/// A cell of this many words is a sentence.
const SENTENCE_WORDS: usize = 3;
/// If there are this many rows and nearly all differ, cells of two words count as sentences too.
const MANY_ROWS: usize = 20;

pub struct Roles {
    pub file: usize,
    pub label: Option<usize>,
    pub text: Option<usize>,
}

impl Roles {
    pub fn find(table: &Table, names: &Names<'_>, options: &TableOptions) -> Result<Self> {
        let chosen = |flag, choice: &Option<String>| columns::chosen(&table.columns, flag, choice.as_deref());
        let file = chosen("--file-column", &options.file_column)?;
        let label = chosen("--label-column", &options.label_column)?;
        let text = chosen("--text-column", &options.text_column)?;

        let file = file.map_or_else(|| find_file_column(table, names, &[label, text]), Ok)?;
        ensure!(table.columns.len() > 1, Data, "{table} has only file names; add a column of labels");
        // COCO's images may have fields of their own, such as `category`. Its annotations come before those.
        let of_coco =
            |name: &str| table.columns.iter().position(|it| table.syntax == Syntax::Coco && it == name);
        let (label, text) = (label.or(of_coco(coco::LABELS)), text.or(of_coco(coco::CAPTIONS)));
        let text = text.or_else(|| columns::named_for_text(&table.columns, &[Some(file), label]));
        let label = label.or_else(|| columns::named_for_labels(&table.columns, &[Some(file), text]));

        let mut roles = Self { file, label, text };
        if label.is_none() && text.is_none() {
            roles.infer_from_values(table)?;
        }
        roles.check_text_is_whole(table)?;
        Ok(roles)
    }

    /// Infers the roles when no heading gives one. A column of sentences is the text, or else the only other column is the
    /// label.
    fn infer_from_values(&mut self, table: &Table) -> Result<()> {
        let is_other = |&column: &usize| column != self.file && !is_row_numbers(table, column);
        let others: Vec<usize> = (0..table.columns.len()).filter(is_other).collect();
        if others.len() > 1 && table.has_header() {
            return Ok(());
        }
        let mut with_sentences = others.iter().copied().filter(|&column| holds_sentences(table, column));
        self.text = with_sentences.next();
        if let (Some(first), Some(second)) = (self.text, with_sentences.next()) {
            self.check_text_is_whole(table)?;
            let (first, second) = (first + 1, second + 1);
            return Err(error!(
                Usage,
                "{table}: columns {first} and {second} both hold text; choose with --text-column"
            ));
        }
        if let ([only], None) = (&others[..], self.text) {
            self.label = Some(*only);
        }
        Ok(())
    }

    /// Checks that no text was cut short. With no header to count by, a delimiter inside the last cell would do that.
    fn check_text_is_whole(&self, table: &Table) -> Result<()> {
        let Some(text) = self.text.filter(|_| !table.has_header()) else { return Ok(()) };
        let ends_with_text = table.rows.iter().find(|row| row.cells.len() == text + 1);
        let goes_on =
            table.rows.iter().find(|row| row.cells.iter().skip(text + 1).any(|cell| !cell.is_null()));
        let Some((short, long)) = ends_with_text.zip(goes_on) else { return Ok(()) };
        Err(error!(
            Data,
            "{table}: {} has more cells than {}; put quotes around text that holds the delimiter",
            table.place(long),
            table.place(short)
        ))
    }
}

pub(super) fn trial_rows(table: &Table) -> &[TableRow] {
    &table.rows[..table.rows.len().min(TRIAL_ROWS)]
}

/// Returns whether a column holds the row numbers that pandas and R write first, under an empty heading or one of their
/// own.
fn is_row_numbers(table: &Table, column: usize) -> bool {
    let name = table.columns[column].as_str();
    let is_unnamed =
        ["column1", "index", "__index_level_0__"].contains(&name) || name.starts_with("Unnamed: 0");
    table.has_header() && is_unnamed
}

fn word_count(cell: &str) -> usize {
    // Thai, Chinese and Japanese have no spaces, and about two letters to a word.
    let is_unspaced = |letter: &char| matches!(letter, '\u{e00}'..='\u{e7f}' | '\u{3000}'..='\u{9fff}');
    cell.split_whitespace().count().max(cell.chars().filter(is_unspaced).count() / 2)
}

/// Returns whether a column's cells are long and varied like sentences, and not short and repeated like classes.
fn holds_sentences(table: &Table, column: usize) -> bool {
    let cells: Vec<&str> = table.values(column).take(TRIAL_ROWS).filter_map(Value::as_str).collect();
    let distinct = cells.iter().collect::<HashSet<_>>().len();
    let is_varied = cells.len() >= MANY_ROWS && 10 * distinct > 9 * cells.len();
    let least_words = if is_varied { 2 } else { SENTENCE_WORDS };
    let is_sentence = |cell: &&&str| word_count(cell) >= least_words || cell.ends_with(['.', '?', '!', '。']);
    2 * distinct > cells.len() && 2 * cells.iter().filter(is_sentence).count() >= cells.len()
}

/// A column in which some cells name files.
#[derive(Clone)]
struct Candidate<'a> {
    column: usize,
    name: &'a str,
    matches: Vec<Match>,
    /// The number of different cells that name a file. Labels such as 0 and 1 may name files too, but only a few.
    distinct: usize,
    has_repeats: bool,
    /// Whether all matching cells are numbers. Any column of small numbers matches files that are named by numbers.
    is_numeric: bool,
}

impl<'a> Candidate<'a> {
    fn of(table: &'a Table, rows: &[TableRow], column: usize, names: &Names<'_>) -> Option<Self> {
        let matches = names.match_rows(table, rows, column);
        let matched = rows.iter().zip(&matches).filter(|(_, found)| **found != Match::None);
        let cells: Vec<String> = matched.map(|(row, _)| as_path(row.cell(column))).collect();
        let distinct = cells.iter().collect::<HashSet<_>>().len();
        (distinct > 0).then(|| Self {
            column,
            name: &table.columns[column],
            matches,
            distinct,
            has_repeats: distinct < cells.len(),
            is_numeric: cells.iter().all(|cell| cell.parse::<u64>().is_ok()),
        })
    }

    /// Returns whether this could be the column of files, although `widest` names more of them.
    fn competes_with(&self, widest: &Self, width: usize) -> bool {
        let is_close = 2 * self.distinct > widest.distinct;
        // Beside a column of ids, or as the only other one, a column with repeats holds values.
        let holds_values = self.has_repeats && (columns::may_be_for_files(widest.name) || width == 2);
        let is_as_wide = self.distinct == widest.distinct && (widest.has_repeats || !holds_values);
        is_as_wide || columns::may_be_for_files(self.name) || (is_close && !holds_values)
    }

    fn agrees_with(&self, other: &Self) -> bool {
        let differ =
            |pair: (&Match, &Match)| matches!(pair, (Match::One(one), Match::One(another)) if one != another);
        !self.matches.iter().zip(&other.matches).any(differ)
    }
}

/// Keeps the candidates that pass a test, if any does.
fn prefer<'a>(candidates: &mut Vec<Candidate<'a>>, test: impl Fn(&Candidate<'a>) -> bool) {
    if candidates.iter().any(&test) {
        candidates.retain(test);
    }
}

pub(super) fn find_file_column(table: &Table, names: &Names<'_>, taken: &[Option<usize>]) -> Result<usize> {
    let candidates_in = |rows: &[TableRow]| -> Vec<Candidate<'_>> {
        let free = (0..table.columns.len()).filter(|column| !taken.contains(&Some(*column)));
        // COCO's ids and sizes are its own numbers, and never labels.
        let free =
            free.filter(|&column| table.syntax != Syntax::Coco || table.values(column).any(Value::is_string));
        free.filter_map(|column| Candidate::of(table, rows, column, names)).collect()
    };
    let mut candidates = candidates_in(trial_rows(table));
    if candidates.is_empty() {
        candidates = candidates_in(&table.rows);
    }
    prefer(&mut candidates, |it| !columns::is_for_values(it.name));
    candidates.sort_by_key(|it| (std::cmp::Reverse(it.distinct), it.has_repeats));
    let widest = candidates.first().cloned().ok_or_else(|| no_file_column(table, names))?;
    candidates.retain(|it| it.competes_with(&widest, table.columns.len()));
    let is_close = |it: &Candidate<'_>| 2 * it.distinct > widest.distinct;
    if !candidates.iter().all(|it| it.agrees_with(&candidates[0])) {
        prefer(&mut candidates, |it| !it.is_numeric && (columns::may_be_for_files(it.name) || is_close(it)));
        prefer(&mut candidates, |it| columns::is_for_files(it.name) && (!it.is_numeric || is_close(it)));
        if candidates.iter().any(|it| columns::may_be_for_files(it.name) && is_close(it)) {
            candidates.retain(|it| !is_row_numbers(table, it.column));
        }
    }

    let best = &candidates[0];
    if let Some(other) = candidates.iter().find(|it| !it.agrees_with(best)) {
        return Err(error!(
            Data,
            "{table}: the columns {} and {} both name files, and not the same ones; choose with --file-column {} \
             or --file-column {}",
            text::excerpt(best.name),
            text::excerpt(other.name),
            best.column + 1,
            other.column + 1
        ));
    }
    check_no_column_is_misspelt(table, best, names)?;
    check_not_by_chance(table, best, names)?;
    Ok(best.column)
}

fn no_file_column(table: &Table, names: &Names<'_>) -> Error {
    let example = names.example();
    let nearest = near_misses(table, names.input).into_iter().max_by_key(|miss| miss.distinct);
    let advice =
        nearest.map_or("add a column called file_name, or give --delimiter".into(), |miss| miss.cause);
    error!(
        Data,
        "no column of {table} ({}), read as {}, names a file such as {example}: {advice}",
        table.columns.join(", "),
        table.syntax
    )
}

/// Refuses row numbers that match numbered files because the column that was meant has lost its zeros or its extension.
fn check_no_column_is_misspelt(table: &Table, best: &Candidate<'_>, names: &Names<'_>) -> Result<()> {
    if !best.is_numeric || columns::is_for_files(best.name) {
        return Ok(());
    }
    let is_doubtful = table.counts_rows(best.column) || is_row_numbers(table, best.column);
    let is_meant = |miss: &NearMiss| {
        let name = &table.columns[miss.column];
        let same_file = |row: &TableRow| {
            near::stem(&as_path(row.cell(miss.column))) == near::stem(&as_path(row.cell(best.column)))
        };
        let looks_meant = columns::is_for_files(name) || (is_doubtful && !miss.has_repeats);
        let is_index = is_row_numbers(table, miss.column);
        looks_meant && !is_index && 2 * miss.distinct > best.distinct && !table.rows.iter().all(same_file)
    };
    let Some(miss) = near_misses(table, names.input).into_iter().find(is_meant) else { return Ok(()) };
    Err(error!(
        Data,
        "{table}: {}. The numbers in column {} match other files; only if those are meant, give --file-column {}",
        miss.cause,
        text::excerpt(best.name),
        best.column + 1
    ))
}

/// Refuses row numbers, labels or sizes that match numbered files by chance, where the column that was meant matches none.
fn check_not_by_chance(table: &Table, best: &Candidate<'_>, names: &Names<'_>) -> Result<()> {
    let example = names.example();
    let is_meant =
        |column: &usize| *column != best.column && columns::may_be_for_files(&table.columns[*column]);
    let is_doubtful = best.is_numeric && !columns::may_be_for_files(best.name);
    let Some(meant) = (0..table.columns.len()).find(is_meant).filter(|_| is_doubtful) else { return Ok(()) };
    let is_alike = |row: &TableRow| as_path(row.cell(meant)).contains(&as_path(row.cell(best.column)));
    ensure!(
        table.rows.iter().all(is_alike),
        Data,
        "{table}: column {} names no file such as {example}, but the numbers in column {} do; only if those are \
         meant, and do not just count the rows, give --file-column {}",
        text::excerpt(&table.columns[meant]),
        text::excerpt(best.name),
        best.column + 1
    );
    Ok(())
}
