//! Makes the members of a layer from the rows of tables.
//!
//! One column holds the keys. Text becomes `txt`, bytes and arrays become members named after their columns,
//! and all else goes into `json`.

use foldhash::HashSet;
use loader_base::{Result, ensure, error, interrupt, text};
use loader_format::{Dtype, json, name, npy};
use loader_store::Location;
use serde_json::{Map, Value};

use super::sources::{PARQUET, SourceMember, SourceSample, Take};
use crate::write::pack::TableOptions;
use crate::write::pack::formats::parquet;
use crate::write::pack::formats::record::array::ArraySurvey;
use crate::write::pack::formats::record::{Cell, sniff};
use crate::write::pack::formats::spool::Spool;
use crate::write::pack::table::{Table, columns, numbers, pieces};

/// Names of columns of row numbers: those of pandas in CSV, in CSV that was saved twice and in Parquet, and our own.
const ROW_NUMBERS: [&str; 4] = ["column1", "Unnamed: 0", "__index_level_0__", "__index__"];

#[derive(Default)]
pub struct RowOptions {
    /// How to read the table. `file_column` names the column of keys.
    pub table: TableOptions,
    /// The columns that are stored as arrays.
    pub arrays: Vec<String>,
}

impl RowOptions {
    pub(super) fn has_any(&self) -> bool {
        let TableOptions { file_column, text_column, delimiter, no_header, .. } = &self.table;
        file_column.is_some()
            || text_column.is_some()
            || delimiter.is_some()
            || *no_header
            || !self.arrays.is_empty()
    }
}

/// The columns with a special role. The first table decides them.
struct Roles {
    key: String,
    text: Option<String>,
    /// The index columns that pandas adds. They are left out, since they would replace each sample's `json`.
    row_numbers: Vec<String>,
}

pub struct RowReader<'a> {
    options: &'a RowOptions,
    roles: Option<Roles>,
    /// Each column that has been met, and what it became.
    pub outcomes: Vec<(String, String)>,
    /// The columns that a warning has named.
    warned: HashSet<String>,
}

/// Returns the one column that is likeliest to hold keys.
fn find_key_column(names: &[String]) -> Result<usize> {
    let tests: [fn(&str) -> bool; 3] =
        [|name| columns::plain(name) == "key", columns::is_for_files, columns::may_be_for_files];
    let passing =
        tests.map(|test| (0..names.len()).filter(|&column| test(&names[column])).collect::<Vec<_>>());
    match passing.iter().find(|columns| !columns.is_empty()).map(Vec::as_slice) {
        Some(&[column]) => Ok(column),
        _ => Err(error!(
            Data,
            "it is not clear which of its columns ({}) holds the keys; give --key-column, and --no-header if its first row is data",
            text::first_so_many(names.iter().map(|name| text::excerpt(name)), 20)
        )),
    }
}

impl Roles {
    /// Finds the role of each column. `is_text` says whether a column holds text, and not numbers.
    fn find(names: &[String], is_text: impl Fn(usize) -> bool, options: &RowOptions) -> Result<Self> {
        let TableOptions { file_column, text_column, no_header, .. } = &options.table;
        let key = columns::chosen(names, "--key-column", file_column.as_deref())?;
        let key = key.map_or_else(|| find_key_column(names), Ok)?;
        if let Some(array) = options.arrays.iter().find(|array| !names.contains(array)) {
            return Err(error!(Usage, "--array {array} is no column; give one of {}", names.join(", ")));
        }
        let mut others: Vec<usize> = (0..names.len()).filter(|&column| column != key).collect();
        let is_index = |column: &mut usize| {
            !no_header && ROW_NUMBERS.contains(&names[*column].as_str()) && !is_text(*column)
        };
        let row_numbers = others.extract_if(.., is_index).map(|column| names[column].clone()).collect();
        let only_other = (others.len() == 1).then(|| others[0]);
        let likely = columns::named_for_text(names, &[Some(key)])
            .or(only_other)
            .filter(|&column| is_text(column) && !options.arrays.contains(&names[column]));
        let text = columns::chosen(names, "--text-column", text_column.as_deref())?.or(likely);
        Ok(Self { key: names[key].clone(), text: text.map(|column| names[column].clone()), row_numbers })
    }

    /// Returns the key in a cell. A column of file names gives each key with an extension, which is removed.
    fn key_of(&self, value: &Value) -> Vec<u8> {
        let cell = json::as_text(value);
        if !columns::is_for_files(&self.key) {
            return cell.as_bytes().into();
        }
        let path = cell.replace('\\', "/");
        let stem =
            path.rsplit_once('.').filter(|(_, extension)| !extension.contains('/')).map_or(&*path, |it| it.0);
        name::escape(stem.trim_start_matches("./").as_bytes())
    }
}

impl<'a> RowReader<'a> {
    pub fn new(options: &'a RowOptions) -> Self {
        Self { options, roles: None, outcomes: Vec::new(), warned: HashSet::default() }
    }

    pub fn read(&mut self, file: &Location, scratch: &Spool, take: Take<'_>) -> Result<()> {
        if !file.split().1.to_ascii_lowercase().ends_with(PARQUET) {
            let options = self.options;
            return pieces::for_each(file, &options.table, |table| {
                self.read_piece(table, take).map_err(|error| error.at(file))
            });
        }
        let read = parquet::read_cells(scratch.seekable(file)?, |number, cells| {
            if self.roles.is_none() {
                let names: Vec<String> = cells.iter().map(|(name, _)| name.clone()).collect();
                let is_text = |column: usize| match &cells[column].1 {
                    Cell::Value(Value::Null) => columns::is_for_values(&names[column]),
                    cell => matches!(cell, Cell::Value(Value::String(_))),
                };
                self.roles = Some(Roles::find(&names, is_text, self.options)?);
            }
            take(self.sample(cells).map_err(|error| error.at(format_args!("row {number}")))?)
        });
        read.map_err(|error| error.at(file))
    }

    fn read_piece(&mut self, mut table: Table, take: Take<'_>) -> Result<()> {
        if table.rows.is_empty() {
            return Ok(());
        }
        if self.roles.is_none() {
            let is_words = |value: &Value| value.as_str().is_some_and(numbers::is_words);
            self.roles =
                Some(Roles::find(&table.columns, |column| table.values(column).any(is_words), self.options)?);
        }
        self.convert_numbers(&mut table);
        for row in &table.rows {
            let cells =
                table.columns.iter().cloned().zip(row.cells.iter().cloned().map(Cell::Value)).collect();
            take(self.sample(cells).map_err(|error| error.at(table.place(row)))?)?;
        }
        Ok(())
    }

    fn convert_numbers(&mut self, table: &mut Table) {
        let Roles { key, text, .. } = self.roles.as_ref().expect("roles are found before the first row");
        for column in 0..table.columns.len() {
            if ![Some(key), text.as_ref()].contains(&Some(&table.columns[column]))
                && let Some(row) = numbers::convert_measurements(table, column)
                && self.warned.insert(table.columns[column].clone())
            {
                let row = &table.rows[row];
                log::warn!(
                    "column {} is taken as text, since {} of {} has {}; if it holds numbers, write them like 1234.5, \
                     or leave the cell empty",
                    table.columns[column],
                    table.place(row),
                    table.files[0],
                    text::excerpt(&json::as_text(row.cell(column)))
                );
            }
        }
    }

    fn sample(&mut self, cells: Vec<(String, Cell)>) -> Result<SourceSample> {
        interrupt::check()?;
        let roles = self.roles.as_ref().expect("roles are found before the first row");
        let mut sample = SourceSample::default();
        let mut others = Map::new();
        for (column, cell) in cells {
            let mut add = |extension: String, data: Vec<u8>| {
                sample.members.push(SourceMember { extension: extension.clone(), data });
                extension
            };
            let (value, dtype) = match cell {
                Cell::Value(value) => (value, None),
                Cell::Numbers(value, dtype) => (value, Some(dtype)),
                // Some writers do not mark their strings as text.
                Cell::Blob(bytes, ..) if column == roles.key || Some(&column) == roles.text.as_ref() => {
                    let string =
                        String::from_utf8(bytes).map_err(|_| error!(Data, "its {column} is not text"))?;
                    (string.into(), None)
                }
                Cell::Blob(bytes, extension, _) => {
                    let known = sniff(&bytes).or(bytes.starts_with(npy::MAGIC).then_some("npy"));
                    let extension = extension.as_deref().or(known).unwrap_or("bin");
                    let outcome = add(format!("{}.{extension}", member_name(&column)), bytes);
                    note(&mut self.outcomes, &column, &outcome);
                    continue;
                }
                Cell::MaybeText(_) | Cell::Feature(_) => unreachable!("only TFRecord has such cells"),
            };
            let outcome = match value {
                _ if json::is_missing(&value) => continue,
                Value::Object(_) if column == roles.key => {
                    return Err(error!(
                        Data,
                        "its {column} holds many values; write a row for each sample, as pandas does with orient=\"records\""
                    ));
                }
                _ if column == roles.key => {
                    sample.key = roles.key_of(&value);
                    "the key".into()
                }
                _ if Some(&column) == roles.text.as_ref() => {
                    add("txt".into(), json::as_text(&value).as_bytes().into())
                }
                _ if self.options.arrays.contains(&column) => {
                    let array = encode_array(&value, dtype)
                        .map_err(|error| error.at(format_args!("column {column}")))?;
                    add(format!("{}.npy", member_name(&column)), array)
                }
                _ if roles.row_numbers.contains(&column) => "left out, as row numbers".into(),
                _ => {
                    others.insert(column.clone(), value);
                    "json".into()
                }
            };
            note(&mut self.outcomes, &column, &outcome);
        }
        ensure!(
            !sample.key.is_empty(),
            Data,
            "it has no {}, the column of keys; fill that in, remove the row, or give another --key-column",
            roles.key
        );
        if !others.is_empty() {
            sample.members.push(SourceMember {
                extension: "json".into(),
                data: json::to_string(&others.into()).into(),
            });
        }
        Ok(sample)
    }
}

fn note(outcomes: &mut Vec<(String, String)>, column: &str, outcome: &str) {
    if outcomes.iter().all(|(known, _)| known != column) {
        outcomes.push((column.into(), outcome.into()));
    }
}

fn member_name(column: &str) -> String {
    column.to_lowercase().replace(|letter: char| !letter.is_alphanumeric() && letter != '-', "_")
}

fn encode_array(value: &Value, dtype: Option<Dtype>) -> Result<Vec<u8>> {
    // A cell of delimited text holds its list as JSON.
    let parsed = value.as_str().and_then(json::parse);
    let value = parsed.as_ref().unwrap_or(value);
    let mut survey = ArraySurvey::default();
    survey.add(value, dtype);
    survey.encode(value)
}
