//! Which member each column becomes.
//!
//! The first column of media is stored under its plain extension, such as `jpg`, any other bytes as
//! `COLUMN.EXTENSION`, and a chosen array as `COLUMN.npy`. All other values go in one `json`; a label is
//! also `cls`, and a caption `txt`.

use std::borrow::Cow;

use loader_base::{Error, Result, ensure};
use loader_format::json;
use loader_store::Location;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::survey::{Column, LONG_LIST, LabelValues, Survey};
use super::{Cell, Staged, StagedCells, is_medium};
use crate::write::pack::formats::spool::Spool;
use crate::write::pack::input::{File, Origin};
use crate::write::pack::labels::LabelReport;
use crate::write::pack::labels::classes::{self, ClassOptions, Classes};
use crate::write::pack::labels::report::{ColumnReport, Example};
use crate::write::pack::table::columns;
use crate::write::pack::{Labels, Options};

const EXAMPLES: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct Schema {
    pub survey: Survey,
    options: ClassOptions,
    first_medium: Option<usize>,
    pub(super) arrays: Vec<usize>,
    pub(super) label: Option<Label>,
    pub(super) text: Option<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Label {
    pub column: usize,
    classes: Classes,
    pub is_list: bool,
}

impl Label {
    pub fn extension(&self) -> &'static str {
        if self.is_list { "cls.npy" } else { "cls" }
    }
}

enum MemberData {
    Spooled(Origin, u64),
    Bytes(Vec<u8>),
}

#[derive(Default)]
pub struct RecordSample {
    /// Each member's extension and data.
    members: Vec<(String, MemberData)>,
    classes: Option<Vec<i64>>,
    text: Option<String>,
}

impl Column {
    /// Returns the cell's value, in a column that holds no bytes.
    pub(super) fn value(&self, cell: Staged) -> Value {
        match cell {
            Staged::Value(value) => value,
            Staged::MaybeText(text) => text.into(),
            Staged::Feature(mut items) if self.is_single() => self.value(items.remove(0)),
            Staged::Feature(items) => items.into_iter().map(|item| self.value(item)).collect(),
            Staged::Blob { .. } => Value::Null,
        }
    }
}

impl Schema {
    /// Decides what each column becomes. `labels_of` gives the values of a column, and is told whether a flag chose it.
    pub fn settle(
        survey: Survey,
        options: &Options,
        labels_of: impl FnOnce(usize, bool) -> Result<LabelValues>,
    ) -> Result<Self> {
        let in_order = || survey.order.iter().copied();
        let with_values: Vec<usize> = in_order().filter(|&it| survey.columns[it].blobs == 0).collect();
        let names: Vec<String> = with_values.iter().map(|&it| survey.columns[it].name.clone()).collect();
        let all_names: Vec<String> = in_order().map(|it| survey.columns[it].name.clone()).collect();
        let chosen = |flag, choice: Option<&str>| -> Result<Option<usize>> {
            let Some(position) = columns::chosen(&all_names, flag, choice)? else { return Ok(None) };
            let found = with_values.iter().position(|&it| it == survey.order[position]);
            ensure!(found.is_some(), Usage, "{flag}: column {} holds bytes", all_names[position]);
            Ok(found)
        };

        // With `--labels`, the column flags refer to that table and not to these rows.
        let is_own = matches!(options.labels, Labels::None);
        let chosen_label =
            chosen("--label-column", options.table.label_column.as_deref().filter(|_| is_own))?;
        let text = chosen("--text-column", options.table.text_column.as_deref().filter(|_| is_own))?;
        let mut taken: Vec<Option<usize>> =
            options.arrays.iter().map(|name| chosen("--array", Some(name))).collect::<Result<_>>()?;
        let arrays = taken.iter().flatten().map(|&position| with_values[position]).collect();
        taken.extend([chosen_label, text]);
        let label = chosen_label.or_else(|| columns::named_for_labels(&names, &taken));
        let text = text.or_else(|| columns::named_for_text(&names, &taken));

        let first_medium = in_order().find(|&it| survey.columns[it].holds_media());
        let mut schema = Self {
            survey,
            options: options.classes.clone(),
            first_medium,
            arrays,
            label: None,
            text: text.map(|position| with_values[position]),
        };
        // A column that was not chosen is taken only if it looks like classes.
        let is_chosen = chosen_label.is_some();
        let may_be_labels =
            |&number: &usize| is_chosen || schema.survey.columns[number].longest_list() <= LONG_LIST;
        if let Some(number) = label.map(|position| with_values[position]).filter(may_be_labels) {
            schema.label = schema.number_labels(number, labels_of(number, is_chosen)?, is_chosen, is_own)?;
        }
        schema.warn_of_long_lists();
        Ok(schema)
    }

    fn number_labels(
        &self,
        number: usize,
        values: LabelValues,
        is_chosen: bool,
        may_number_names: bool,
    ) -> Result<Option<Label>> {
        let column = &self.survey.columns[number];
        let LabelValues { survey, has_names, has_text } = values;
        if has_names && !may_number_names {
            return Ok(None);
        }
        let listed = self.survey.classes.as_deref().unwrap_or_default();
        let is_listed = listed.iter().any(|(name, _)| *name == column.name);
        if has_text || (!is_chosen && !is_listed && survey.is_free_text()) {
            log::warn!(
                "column {} looks like text, so there is no cls; --label-column takes it anyway",
                column.name
            );
            return Ok(None);
        }
        survey.warn_of_invalid_label(&column.name);
        let classes = survey.classes(&column.name, listed, &self.options)?;
        // A feature that is empty or single is a label that some rows lack.
        let is_optional = column.feature_lengths == Some((0, 1)) && self.options.separator.is_none();
        let is_list = survey.has_lists && !is_optional;
        Ok(classes.map(|classes| Label { column: number, classes, is_list }))
    }

    /// Returns whether a field that names the column of labels should get their numbers. The text `"10"` is the number
    /// 10 to such a field, unless the user has said how to number the classes.
    pub(super) fn has_own_numbers(&self, label: &Label) -> bool {
        self.options.renumbers() || !label.classes.are_digits()
    }

    fn warn_of_long_lists(&self) {
        let is_long = |(number, column): &(usize, &Column)| {
            column.lists.has_numbers() && column.longest_list() > LONG_LIST && !self.arrays.contains(number)
        };
        for (_, Column { name, .. }) in self.survey.columns.iter().enumerate().filter(is_long) {
            log::warn!(
                "the lists of column {name} are stored as JSON; --array {name} is smaller, and faster to read"
            );
        }
    }

    /// Returns a schema that has room for a row which the survey has not seen. Such a row may have more columns, or bytes
    /// in a column that was always null.
    pub fn extended_for(&self, cells: &[(String, Cell)]) -> Cow<'_, Self> {
        let mut schema = Cow::Borrowed(self);
        for cell @ (name, content) in cells {
            let known = self.survey.number_of(name).map(|number| &self.survey.columns[number]);
            if known.is_none_or(|column| column.blobs == 0 && content.holds_bytes()) {
                schema.to_mut().survey.note(std::slice::from_ref(cell));
            }
        }
        schema
    }

    /// Returns the extension and the bytes of each member of a row, in the order that a shard would have them.
    pub fn members(&self, cells: Vec<(String, Cell)>) -> Result<Vec<(String, Vec<u8>)>> {
        let mut blobs = Vec::new();
        let staged = self.survey.stage_with(cells, &mut |bytes, _| {
            blobs.push(bytes);
            Ok(Origin::Spooled { offset: blobs.len() as u64 - 1 })
        })?;
        let bytes_of = |(extension, data)| match data {
            MemberData::Spooled(Origin::Spooled { offset }, _) => {
                (extension, std::mem::take(&mut blobs[offset as usize]))
            }
            MemberData::Spooled(..) => unreachable!("all bytes were staged here"),
            MemberData::Bytes(bytes) => (extension, bytes),
        };
        let mut members: Vec<(String, _)> = self.sample(staged)?.members.into_iter().map(bytes_of).collect();
        members.sort_by(|(one, _), (other, _)| one.cmp(other));
        Ok(members)
    }

    pub fn sample(&self, cells: StagedCells) -> Result<RecordSample> {
        let mut sample = RecordSample::default();
        let mut values = Map::new();
        for (number, cell) in cells {
            let column = &self.survey.columns[number];
            if column.blobs > 0 {
                self.add_bytes(number, &column.name, cell, &mut sample.members, &mut values);
                continue;
            }
            let value = column.value(cell);
            if let Some(label) = self.label.as_ref().filter(|label| label.column == number) {
                sample.classes = Some(label.classes.numbers(&value, &self.options)?);
            }
            if self.text == Some(number) {
                sample.text = lines_of(&value);
            }
            if !self.arrays.contains(&number) {
                values.insert(column.name.clone(), value);
            } else if !value.is_null() {
                let located = |error: Error| error.at(format_args!("column {}", column.name));
                let bytes = column.lists.encode(&value).map_err(located)?;
                sample.members.push((format!("{}.npy", safe(&column.name)), MemberData::Bytes(bytes)));
            }
        }
        self.add_values(&mut sample, values);
        Ok(sample)
    }

    fn add_bytes(
        &self,
        number: usize,
        name: &str,
        cell: Staged,
        members: &mut Vec<(String, MemberData)>,
        values: &mut Map<String, Value>,
    ) {
        let column = &self.survey.columns[number];
        let (member, extension) = match cell {
            Staged::Blob { origin, size, extension } => (MemberData::Spooled(origin, size), extension),
            Staged::MaybeText(text) => (MemberData::Bytes(text.into_bytes()), None),
            Staged::Feature(items) => {
                for (position, item) in items.into_iter().enumerate() {
                    let name =
                        if column.longest_list() > 1 { format!("{name}_{position}") } else { name.into() };
                    self.add_bytes(number, &name, item, members, values);
                }
                return;
            }
            Staged::Value(Value::Null) => return,
            Staged::Value(value) => return drop(values.insert(name.into(), value)),
        };
        members.push((self.member_of_bytes(number, name, extension), member));
    }

    /// Returns the member that bytes become, given the number of their column and their own name and extension.
    pub(super) fn member_of_bytes(&self, number: usize, name: &str, extension: Option<String>) -> String {
        let column = &self.survey.columns[number];
        let extension =
            extension.filter(|it| column.holds_media() || !is_medium(it)).unwrap_or_else(|| "bin".into());
        // The first item of a list keeps its number, so that one pattern matches the whole list.
        let is_alone = name == column.name && !name.ends_with("_0");
        let is_first = self.first_medium == Some(number) && is_alone && is_medium(&extension);
        let is_plain = is_first || name == extension;
        if is_plain { extension } else { format!("{}.{extension}", safe(name)) }
    }

    fn add_values(&self, sample: &mut RecordSample, values: Map<String, Value>) {
        let members = &mut sample.members;
        if let (Some(numbers), Some(label)) = (&sample.classes, &self.label) {
            let bytes = classes::encode(numbers, label.is_list);
            members.extend(bytes.map(|bytes| (label.extension().into(), MemberData::Bytes(bytes))));
        }
        members.extend(sample.text.clone().map(|text| ("txt".into(), MemberData::Bytes(text.into()))));
        if values.is_empty() && !members.is_empty() {
            return;
        }
        for (extension, _) in members.iter_mut().filter(|(extension, _)| extension == "json") {
            extension.insert_str(0, "json.");
        }
        members.push(("json".into(), MemberData::Bytes(json::to_string(&values.into()).into())));
    }

    pub fn report(&self, source: &Location) -> LabelReport {
        let describe = |&number: &usize| {
            let column = &self.survey.columns[number];
            let (role, member) = match &self.label {
                Some(label) if label.column == number => ("label", Some(label.extension())),
                _ if self.text == Some(number) => ("text", Some("txt")),
                _ if self.arrays.contains(&number) => ("array", None),
                _ if column.blobs > 0 => ("bytes", None),
                _ => ("other", None),
            };
            ColumnReport { name: column.name.clone(), role, member }
        };
        LabelReport {
            source: source.to_string(),
            format: "rows".into(),
            columns: self.survey.order.iter().map(describe).collect(),
            rows: self.survey.rows,
            class_names: self.label.as_ref().and_then(|label| label.classes.names.clone()),
            ..LabelReport::default()
        }
    }
}

impl RecordSample {
    /// Writes the sample's members to the spool, and returns them as files.
    pub(crate) fn into_files(self, key: &str, spool: &mut Spool) -> Result<Vec<File>> {
        let file = |(extension, member)| {
            let (origin, size) = match member {
                MemberData::Spooled(origin, size) => (origin, size),
                MemberData::Bytes(bytes) => (spool.write(&bytes)?, bytes.len() as u64),
            };
            let name = format!("{key}.{extension}").into_bytes().into();
            Ok(File { name, key: 0..key.len() as u32, size, origin, is_member: false })
        };
        self.members.into_iter().map(file).collect()
    }

    pub(crate) fn add_to_examples(&self, key: &str, report: &mut LabelReport) {
        if report.examples.len() < EXAMPLES {
            let extensions: Vec<&str> =
                self.members.iter().map(|(extension, _)| extension.as_str()).collect();
            report.examples.push(Example {
                file: format!("{key}.{{{}}}", extensions.join(",")),
                row: format!("row {}", report.examples.len() + 1),
                rows: 1,
                classes: self.classes.clone(),
                text: self.text.clone(),
            });
        }
    }
}

/// Returns a string, or a list of strings with one on each line.
fn lines_of(value: &Value) -> Option<String> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let lines: Vec<&str> = items.iter().filter_map(Value::as_str).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}

/// Returns a column's name as part of an extension.
pub(crate) fn safe(name: &str) -> String {
    name.replace(['/', '\0'], "_")
}
