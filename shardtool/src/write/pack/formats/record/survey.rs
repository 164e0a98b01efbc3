//! What the rows have held in each column. The surveys of parts of a source add up to that of the whole.

use std::collections::BTreeSet;

use foldhash::HashMap;
use loader_base::{Result, error};
use loader_format::json;
use loader_format::manifest::ColumnKind;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::array::ArraySurvey;
use super::{Cell, is_medium, sniff};
use crate::write::pack::formats::parquet::ListedClasses;
use crate::write::pack::labels::classes::{ClassOptions, LabelSurvey};
use crate::write::pack::table::columns;

/// A list of more numbers than this is taken for tokens or a vector. It holds no labels, and is slow to read from JSON.
pub(crate) const LONG_LIST: usize = 256;
/// A name of more bytes than this is text, whatever its column is called.
const LONG_NAME: usize = 256;
/// Paths may end in anything, so only this many extensions of a column are noted.
const MAX_EXTENSIONS: usize = 256;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    /// The number of rows that have this column.
    rows: u64,
    /// The number of those in which it is not null, and what they have held if that is not bytes.
    pub values: u64,
    pub kind: Option<ColumnKind>,
    pub blobs: u64,
    pub extensions: BTreeSet<String>,
    /// The blobs that are images, sound or video.
    media: u64,
    /// The fewest and the most items of a TFRecord feature.
    pub feature_lengths: Option<(usize, usize)>,
    pub lists: ArraySurvey,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Survey {
    pub columns: Vec<Column>,
    numbers: HashMap<String, usize>,
    /// The columns' numbers, in the order that rows have them.
    pub order: Vec<usize>,
    pub rows: u64,
    pub classes: Option<ListedClasses>,
}

/// The values of a column that may hold labels.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LabelValues {
    pub survey: LabelSurvey,
    pub has_names: bool,
    pub has_text: bool,
}

fn kind_of(cell: &Cell) -> Option<ColumnKind> {
    Some(match cell {
        Cell::Value(Value::Null) => return None,
        Cell::Value(value) | Cell::Numbers(value, _) => match value {
            _ if value.is_f64() || json::as_verbatim(value).is_some() => ColumnKind::Float,
            _ if value.is_i64() => ColumnKind::Int,
            Value::String(_) => ColumnKind::Text,
            _ => ColumnKind::Json,
        },
        Cell::Blob(..) => ColumnKind::Bytes,
        Cell::MaybeText(_) => ColumnKind::Text,
        Cell::Feature(items) if items.len() == 1 => return kind_of(&items[0]),
        Cell::Feature(_) => ColumnKind::Json,
    })
}

impl Column {
    fn note_kind(&mut self, kind: Option<ColumnKind>) {
        use ColumnKind::{Float, Int, Json};
        self.kind = match (self.kind, kind) {
            (Some(Int), Some(Float)) | (Some(Float), Some(Int)) => Some(Float),
            (Some(one), Some(other)) if one != other => Some(Json),
            (one, other) => one.or(other),
        };
    }

    fn note_extension(&mut self, extension: &str) {
        if !self.extensions.contains(extension) {
            self.extensions.insert(extension.into());
        }
        if self.extensions.len() > MAX_EXTENSIONS {
            self.extensions.pop_last();
        }
    }

    fn note(&mut self, cell: &Cell) {
        match cell {
            Cell::Value(value) => self.lists.add(value, None),
            Cell::Numbers(value, dtype) => self.lists.add(value, Some(*dtype)),
            Cell::Blob(bytes, extension, _) => {
                self.blobs += u64::from(!bytes.is_empty());
                let extension = extension.as_deref().or_else(|| sniff(bytes));
                self.media += u64::from(extension.is_some_and(is_medium));
                self.note_extension(extension.unwrap_or("bin"));
            }
            Cell::MaybeText(_) => {}
            Cell::Feature(items) => {
                self.note_feature_lengths(items.len(), items.len());
                items.iter().for_each(|item| self.note(item));
            }
        }
    }

    fn note_feature_lengths(&mut self, fewest: usize, most: usize) {
        let (fewest_so_far, most_so_far) = self.feature_lengths.unwrap_or((usize::MAX, 0));
        self.feature_lengths = Some((fewest_so_far.min(fewest), most_so_far.max(most)));
    }

    fn merge(&mut self, other: &Self) {
        self.rows += other.rows;
        self.values += other.values;
        self.note_kind(other.kind);
        other.extensions.iter().for_each(|extension| self.note_extension(extension));
        self.blobs += other.blobs;
        self.media += other.media;
        if let Some((fewest, most)) = other.feature_lengths {
            self.note_feature_lengths(fewest, most);
        }
        self.lists.merge(&other.lists);
    }

    /// Returns whether the column holds media. Arbitrary bytes begin like a JPEG now and then, so a few matches do not
    /// count.
    pub(crate) fn holds_media(&self) -> bool {
        2 * self.media >= self.blobs.max(1)
    }

    /// Returns whether the column is a TFRecord feature with exactly one item in every row.
    pub(crate) fn is_single(&self) -> bool {
        self.feature_lengths == Some((1, 1))
    }

    pub(crate) fn longest_list(&self) -> usize {
        self.feature_lengths.map_or(self.lists.longest, |(_, most)| most)
    }
}

impl Survey {
    pub fn number_of(&self, column: &str) -> Option<usize> {
        self.numbers.get(column).copied()
    }

    /// Returns a column's number, and adds the column if it is new. A new one is placed behind the column that it follows
    /// in this row.
    fn add_column(&mut self, name: &str, previous: Option<usize>) -> usize {
        if let Some(number) = self.number_of(name) {
            return number;
        }
        let number = self.columns.len();
        let before = self.order.iter().position(|&other| Some(other) == previous);
        self.order.insert(before.map_or(0, |position| position + 1), number);
        self.columns.push(Column { name: name.into(), ..Column::default() });
        self.numbers.insert(name.into(), number);
        number
    }

    pub fn note(&mut self, cells: &[(String, Cell)]) {
        let mut previous = None;
        for (name, cell) in cells {
            let number = self.add_column(name, previous);
            let (column, kind) = (&mut self.columns[number], kind_of(cell));
            column.rows += 1;
            column.values += u64::from(kind.is_some());
            column.note_kind(kind);
            column.note(cell);
            previous = Some(number);
        }
        self.rows += 1;
    }

    fn merge(&mut self, other: &Self) {
        let mut previous = None;
        for column in other.order.iter().map(|&number| &other.columns[number]) {
            let number = self.add_column(&column.name, previous);
            self.columns[number].merge(column);
            previous = Some(number);
        }
        self.rows += other.rows;
    }
}

impl LabelValues {
    pub fn add(&mut self, value: &Value, is_chosen: bool, options: &ClassOptions) {
        self.has_names |= options.labels_in(value).iter().any(|label| !label.is_number());
        self.has_text |= !is_chosen && value.as_str().is_some_and(|name| name.len() > LONG_NAME);
        if !self.has_text {
            self.survey.add(value, options);
        }
    }

    fn merge(&mut self, other: Self) {
        self.has_names |= other.has_names;
        self.has_text |= other.has_text;
        self.survey.merge(other.survey);
    }
}

/// A survey of rows that are not kept. Which column has the labels is known only at the end, so it notes the values
/// of each that might.
#[derive(Default, Serialize, Deserialize)]
pub struct PassingSurvey {
    pub survey: Survey,
    candidates: HashMap<String, Candidate>,
}

#[derive(Default, Serialize, Deserialize)]
struct Candidate {
    rows: u64,
    values: LabelValues,
    /// The values to use if the column turns out to be a feature with one item in every row.
    single_values: LabelValues,
}

impl PassingSurvey {
    /// Adds a row to the survey. `choice` is the name or number that `--label-column` gives.
    pub fn note(&mut self, cells: &[(String, Cell)], choice: Option<&str>, options: &ClassOptions) {
        self.survey.note(cells);
        let names: Vec<String> = cells.iter().map(|(name, _)| name.clone()).collect();
        let chosen = columns::chosen(&names, "", choice).ok().flatten();
        for (position, (name, cell)) in cells.iter().enumerate() {
            let column = &self.survey.columns[self.survey.numbers[name]];
            let is_candidate = match choice {
                Some(_) => chosen == Some(position),
                None => column.longest_list() <= LONG_LIST && columns::is_for_labels(name),
            };
            if is_candidate {
                let candidate = self.candidates.entry(name.clone()).or_default();
                candidate.rows += 1;
                candidate.values.add(&cell.clone().into_value(), choice.is_some(), options);
                if let Cell::Feature(items) = cell
                    && let [only] = &items[..]
                {
                    candidate.single_values.add(&only.clone().into_value(), choice.is_some(), options);
                }
            }
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.survey.merge(&other.survey);
        for (name, theirs) in other.candidates {
            let ours = self.candidates.entry(name).or_default();
            ours.rows += theirs.rows;
            ours.values.merge(theirs.values);
            ours.single_values.merge(theirs.single_values);
        }
    }

    pub(crate) fn labels_of(&self, number: usize) -> Result<LabelValues> {
        let column = &self.survey.columns[number];
        let candidate = self.candidates.get(&column.name).filter(|candidate| candidate.rows == column.rows);
        let candidate = candidate.ok_or_else(|| {
            error!(
                Usage,
                "the rows differ in their columns, so give --label-column its exact name, {}", column.name
            )
        })?;
        Ok(if column.is_single() { &candidate.single_values } else { &candidate.values }.clone())
    }
}
