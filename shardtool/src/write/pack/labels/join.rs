//! Joins the rows of a table to samples.
//!
//! A sample's row becomes its `json`, the row's label its `cls`, and the row's text its `txt`. If any
//! sample has several rows, every `json` is a list of rows, and `txt` has a line for each.

use itertools::Itertools;
use loader_base::{Error, Result, ensure, error, text};
use loader_format::json;
use loader_store::Location;
use serde_json::Value;

use super::classes::{self, ClassOptions, Classes, LABELS_FOR_A_PATTERN, LabelSurvey};
use super::names::{Match, Names, as_path};
use super::report::{ColumnReport, Example, LabelReport};
use super::roles::Roles;
use super::{Added, Labelling};
use crate::write::pack::input::{File, Input};
use crate::write::pack::plan::PlannedSample;
use crate::write::pack::table::numbers::{self, Reading};
use crate::write::pack::table::{Table, TableRow, columns};
use crate::write::pack::{Options, Packed};

/// The rows that name one sample, in their order.
struct Group<'a> {
    /// The sample's first file.
    file: &'a File,
    rows: Vec<&'a TableRow>,
}

/// Makes the members of each sample from its rows.
struct Joiner<'a> {
    table: &'a Table,
    roles: &'a Roles,
    options: &'a ClassOptions,
    classes: Option<Classes>,
    has_several_rows: bool,
    has_several_labels: bool,
    json_extension: &'static str,
    label_extension: &'static str,
    text_extension: &'static str,
}

pub(crate) fn by_table(
    files: &[Location],
    input: &Input,
    samples: &mut [PlannedSample],
    options: &Options,
    packed: &mut Packed,
) -> Result<Labelling> {
    let names = Names::new(input, samples);
    let mut table = Table::read(files, &options.table, &|cell| names.is_file(cell))?;
    let roles = Roles::find(&table, &names, &options.table)?;
    let matches = names.match_rows(&table, &table.rows, roles.file);
    if options.table.file_column.is_none() {
        names.refuse_other_split(&table, roles.file, &matches)?;
    }
    ensure!(
        matches.iter().any(|found| *found != Match::None),
        Data,
        "column {} of {table} names no file such as {}; check --file-column",
        table.columns[roles.file],
        names.example()
    );
    drop(names);
    convert_numbers(&mut table, &roles, options);
    refuse_segments(&table, &roles, input)?;

    let (groups, faults) = group_rows(&table, roles.file, &matches, input, samples);
    packed.skip(faults, options)?;
    let joiner = Joiner::new(&table, &roles, &groups, input, &options.classes)?;
    let labels = groups.iter().map(|group| joiner.members(group)).collect::<Result<_>>()?;

    packed.rows_without_file = warn_of_rows_without_file(&table, roles.file, &matches);
    packed.samples_without_row = warn_of_samples_without_row(&joiner, input, samples);
    packed.labels = Some(joiner.report(&groups, packed.rows_without_file)?);
    Ok(Labelling { classes: joiner.classes.and_then(|classes| classes.names), labels })
}

/// Converts numeric columns to numbers. File names and text stay as they were typed.
fn convert_numbers(table: &mut Table, roles: &Roles, options: &Options) {
    for column in (0..table.columns.len()).filter(|&it| it != roles.file && Some(it) != roles.text) {
        let name = &table.columns[column];
        let is_called_label = columns::is_for_values(name) && columns::plain(name) != "target";
        let is_said_to_be_label = options.table.label_column.is_some() || options.classes.separator.is_some();
        let reading = if Some(column) != roles.label {
            Reading::Measurement
        } else if is_called_label || is_said_to_be_label || !table.has_header() {
            Reading::Label
        } else {
            Reading::LabelOrMeasurement
        };
        numbers::convert(table, column, reading);
    }
}

/// Groups the rows by sample, and sets each sample's `label` to the index of its group.
///
/// Also returns an error for each row that could label the wrong sample.
fn group_rows<'a>(
    table: &'a Table,
    file_column: usize,
    matches: &[Match],
    input: &'a Input,
    samples: &mut [PlannedSample],
) -> (Vec<Group<'a>>, Vec<Error>) {
    let mut groups: Vec<Group<'a>> = Vec::new();
    let mut faults = Vec::new();
    let name_in = |row: &TableRow| as_path(row.cell(file_column));
    for (row, found) in table.rows.iter().zip(matches) {
        let sample = match *found {
            Match::None => continue,
            Match::One(sample) => &mut samples[sample as usize],
            Match::Several => {
                let (place, name) = (table.place(row), name_in(row));
                faults.push(error!(
                    Data,
                    "{table}, {place}: several files are called {name}; write its folder too"
                ));
                continue;
            }
        };
        let Some(group) = sample.label.map(|group| &mut groups[group as usize]) else {
            sample.label = Some(groups.len() as u32);
            groups.push(Group { file: &input.files_of(sample)[0], rows: vec![row] });
            continue;
        };
        let first = group.rows[0];
        if name_in(first) == name_in(row) {
            group.rows.push(row);
            continue;
        }
        faults.push(error!(
            Data,
            "{table}: {} ({}) and {} ({}) both mean the sample {}; keep one, spell them alike, or give --keys \
             whole if they are separate samples",
            name_in(first),
            table.place(first),
            name_in(row),
            table.place(row),
            text::name(group.file.key())
        ));
    }

    // Concatenated exports repeat whole rows. If all repeats are exact copies, each sample keeps one row.
    if groups.iter().all(|group| group.rows.iter().all(|row| row.cells == group.rows[0].cells)) {
        groups.iter_mut().for_each(|group| group.rows.truncate(1));
    }
    (groups, faults)
}

/// Returns the extension `usual`, or `other` if some files already have `usual`.
fn free_extension(input: &Input, usual: &'static str, other: &'static str, is_used: bool) -> &'static str {
    if !is_used || !input.files.iter().any(|file| file.extension().eq_ignore_ascii_case(usual.as_bytes())) {
        return usual;
    }
    log::warn!("some files already have the extension {usual}, so the table's values are stored as {other}");
    other
}

/// Returns the classes of a column, and whether its cells are lists.
fn survey_labels(table: &Table, column: usize, options: &ClassOptions) -> Result<(Option<Classes>, bool)> {
    let name = &table.columns[column];
    let mut survey = LabelSurvey::default();
    for value in table.values(column) {
        survey.add(value, options);
    }
    let may_be_other = !options.literal && !columns::is_for_values(name);
    ensure!(
        !(may_be_other && survey.is_free_text()),
        Usage,
        "{table}: nearly every row of column {name} would be a class of its own; give --text-column if it is \
         text, or --literal-labels if they are classes"
    );
    ensure!(
        !(may_be_other && table.rows.len() as u64 >= LABELS_FOR_A_PATTERN && table.counts_rows(column)),
        Usage,
        "{table}: column {name} only counts the rows; choose the labels with --label-column, or give \
         --literal-labels if each row is a class of its own"
    );
    if columns::is_for_values(name) {
        survey.warn_of_invalid_label(name);
    }
    Ok((survey.classes(name, &table.classes, options)?, survey.has_lists))
}

impl<'a> Joiner<'a> {
    fn new(
        table: &'a Table,
        roles: &'a Roles,
        groups: &[Group<'_>],
        input: &Input,
        options: &'a ClassOptions,
    ) -> Result<Self> {
        let (classes, has_lists) = match roles.label {
            Some(column) => survey_labels(table, column, options)?,
            None => (None, false),
        };
        let class_column = roles.label.filter(|_| classes.is_some());
        let has_several_labels =
            has_lists || class_column.is_some_and(|it| has_conflicting_labels(table, it, groups));
        let (cls, row_cls) = if has_several_labels { ("cls.npy", "row.cls.npy") } else { ("cls", "row.cls") };
        Ok(Self {
            table,
            roles,
            options,
            has_several_rows: groups.iter().any(|group| group.rows.len() > 1),
            has_several_labels,
            json_extension: free_extension(input, "json", "row.json", true),
            label_extension: free_extension(input, cls, row_cls, classes.is_some()),
            text_extension: free_extension(input, "txt", "row.txt", roles.text.is_some()),
            classes,
        })
    }

    fn json(&self, group: &Group<'_>) -> String {
        let object = |row: &&TableRow| {
            let columns = self.table.columns.iter().enumerate();
            Value::Object(columns.map(|(column, name)| (name.clone(), row.cell(column).clone())).collect())
        };
        match self.has_several_rows {
            true => json::to_string(&group.rows.iter().map(object).collect()),
            false => json::to_string(&object(&group.rows[0])),
        }
    }

    /// Returns `None` if the sample gets neither `cls` nor `cls.npy`.
    fn class_numbers(&self, group: &Group<'_>) -> Result<Option<Vec<i64>>> {
        let Some((column, classes)) = self.roles.label.zip(self.classes.as_ref()) else { return Ok(None) };
        let mut numbers = Vec::new();
        for row in &group.rows {
            numbers.extend(classes.numbers(row.cell(column), self.options)?);
        }
        Ok(if self.has_several_labels { Some(numbers) } else { numbers.first().map(|&only| vec![only]) })
    }

    fn text(&self, group: &Group<'_>) -> Option<String> {
        let column = self.roles.text?;
        let cells = group.rows.iter().map(|row| row.cell(column));
        let items = cells.flat_map(|cell| cell.as_array().map_or(std::slice::from_ref(cell), Vec::as_slice));
        let mut lines: Vec<_> = items.filter(|item| !json::is_missing(item)).map(json::as_text).collect();
        if self.has_several_rows || group.rows[0].cell(column).is_array() {
            lines.iter_mut().for_each(|line| *line = on_one_line(line).into());
        }
        (!lines.is_empty()).then(|| lines.join("\n"))
    }

    fn members(&self, group: &Group<'_>) -> Result<Added> {
        let mut members: Added = vec![(self.json_extension.into(), self.json(group).into_bytes())];
        let label = self.class_numbers(group)?.and_then(|it| classes::encode(&it, self.has_several_labels));
        members.extend(label.map(|bytes| (self.label_extension.into(), bytes)));
        members.extend(self.text(group).map(|text| (self.text_extension.into(), text.into_bytes())));
        Ok(members)
    }

    fn report(&self, groups: &[Group<'_>], unmatched: u64) -> Result<LabelReport> {
        let Self { table, roles, .. } = *self;
        let column = |(column, name): (usize, &String)| {
            let (role, member) = match Some(column) {
                it if it == roles.label && self.classes.is_some() => ("label", Some(self.label_extension)),
                it if it == roles.text => ("text", Some(self.text_extension)),
                _ if column == roles.file => ("file", None),
                _ => ("other", None),
            };
            ColumnReport { name: name.clone(), role, member }
        };
        let positions = [0, groups.len() / 2, groups.len().saturating_sub(1)];
        let mut examples = Vec::new();
        for group in positions.into_iter().dedup().filter_map(|position| groups.get(position)) {
            examples.push(Example {
                file: text::name(&group.file.name).into_owned(),
                row: table.place(group.rows[0]),
                rows: group.rows.len(),
                classes: self.class_numbers(group)?,
                text: self.text(group),
            });
        }
        Ok(LabelReport {
            source: table.to_string(),
            format: table.syntax.to_string(),
            encoding: table.encoding.map(|encoding| encoding.name()),
            columns: table.columns.iter().enumerate().map(column).collect(),
            rows: table.rows.len() as u64,
            matched_rows: Some(table.rows.len() as u64 - unmatched),
            has_several_rows: self.has_several_rows,
            class_names: self.classes.as_ref().and_then(|classes| classes.names.clone()),
            examples,
        })
    }
}

/// Replaces line ends with spaces, because they would count as further texts where `txt` has a line for each.
fn on_one_line(text: &str) -> String {
    text.split(['\r', '\n']).map(str::trim).filter(|part| !part.is_empty()).join(" ")
}

/// Returns whether some sample's rows give it different labels, which is meant for boxes and tags, or is a mistake.
fn has_conflicting_labels(table: &Table, column: usize, groups: &[Group<'_>]) -> bool {
    let conflict = groups.iter().find_map(|group| {
        let mut labelled = group.rows.iter().filter(|row| !json::is_missing(row.cell(column)));
        let first = labelled.next()?;
        Some((first, labelled.find(|row| row.cell(column) != first.cell(column))?))
    });
    if let Some((one, other)) = conflict {
        log::warn!(
            "{} and {} give one file different labels, so every sample gets a list of them in cls.npy, and no \
             cls; if a file has one label, correct the table",
            table.place(one),
            table.place(other)
        );
    }
    conflict.is_some()
}

/// Refuses rows that describe only a part of their recording, as those in NeMo's and Lhotse's manifests may.
///
/// Times under other names than `offset` may be annotations, which do no harm as long as they stay in the `json`.
fn refuse_segments(table: &Table, roles: &Roles, input: &Input) -> Result<()> {
    const STARTS: [&str; 5] = ["offset", "start", "starttime", "begin", "begintime"];
    let starts = if roles.text.or(roles.label).is_some() { &STARTS[..] } else { &STARTS[..1] };
    let is_later = |value: &Value| value.as_f64().is_some_and(|seconds| seconds > 0.0);
    let is_start = |&column: &usize| {
        starts.contains(&columns::plain(&table.columns[column]).as_str())
            && table.values(column).any(is_later)
    };
    match (0..table.columns.len()).find(is_start).filter(|_| input.files.iter().any(File::is_recording)) {
        None => Ok(()),
        Some(column) => Err(error!(
            Usage,
            "{table}: column {} places a row inside its recording, but each sample is a whole file, which would \
             get the text of all its rows; give --segments in place of --labels, or if the recordings are cut already, \
             remove the column",
            table.columns[column]
        )),
    }
}

fn warn_of_rows_without_file(table: &Table, file_column: usize, matches: &[Match]) -> u64 {
    let rows = || table.rows.iter().zip(matches).filter(|(_, found)| **found == Match::None);
    let count = rows().count() as u64;
    if count > 0 {
        let shown =
            |row: &TableRow| format!("{} on {}", json::as_text(row.cell(file_column)), table.place(row));
        let examples = text::first_few(rows().map(|(row, _)| shown(row)));
        log::warn!("no file was found for {} of {table}: {examples}", text::count(count, "row"));
    }
    count
}

fn warn_of_samples_without_row(joiner: &Joiner<'_>, input: &Input, samples: &[PlannedSample]) -> u64 {
    let bare = || samples.iter().filter(|sample| sample.label.is_none());
    let count = bare().count() as u64;
    if count > 0 {
        log::warn!(
            "{} has no row for {}: {}; --require {} --skip-bad leaves them out",
            joiner.table,
            text::count(count, "sample"),
            text::first_few(bare().map(|sample| text::name(&input.files_of(sample)[0].name))),
            joiner.json_extension
        );
    }
    count
}
