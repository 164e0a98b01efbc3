//! Converts labels to class numbers.
//!
//! A [`LabelSurvey`] sees every label of a column first, so that all samples get the same kind of
//! member: `cls` with one number or, if any sample has several labels, `cls.npy` with a list of them.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use icu_normalizer::ComposingNormalizerBorrowed;
use loader_base::{Result, ensure, error, text};
use loader_core::dataset::source::manifest_in;
use loader_format::{json, npy};
use loader_store::Locator;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::write::pack::table::columns::plain;

/// The characters that people put between the labels of one cell.
const LIST_SEPARATORS: [char; 4] = [',', ';', '|', ' '];
/// Classes that are numbered by their names are listed from 0, so a huge number would be a huge list.
const MAX_CLASS_NUMBER: i64 = 10_000_000;
/// With fewer labels than this, it is not suspicious if every label differs.
pub(crate) const LABELS_FOR_A_PATTERN: u64 = 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ClassOptions {
    /// The class names from `--classes-from`, in the order of their numbers.
    pub known: Option<Vec<String>>,
    /// Whether names such as `07` are the classes' numbers.
    pub numbered: bool,
    /// The text that separates the labels of one cell.
    pub separator: Option<String>,
    /// Whether each label is the name of one class just as it is written, however unlikely that looks.
    pub literal: bool,
}

impl ClassOptions {
    /// Reads the class names of a packed dataset.
    pub(crate) fn classes_in(shards: &str, locator: &mut Locator) -> Result<Vec<String>> {
        let folder = locator.parse(shards)?;
        let manifest = manifest_in(&folder)?.ok_or_else(|| {
            error!(NotFound, "there is no packed dataset at {folder}; check --classes-from")
        })?;
        manifest.classes.ok_or_else(|| {
            error!(
                Data,
                "{folder} names no classes; give --classes-from shards that were packed with --labels"
            )
        })
    }

    pub(crate) fn renumbers(&self) -> bool {
        self.known.is_some() || self.numbered
    }

    /// Returns the labels in a cell, without the blank ones.
    pub(crate) fn labels_in(&self, cell: &Value) -> Vec<Value> {
        let as_label = |part: &str| match part.trim().parse::<i64>() {
            Ok(number) if number.to_string() == part.trim() => Value::from(number),
            _ => Value::from(part),
        };
        let mut labels = match (cell, &self.separator) {
            (Value::Array(items), _) => items.clone(),
            (Value::String(list), Some(separator)) => list.split(separator.as_str()).map(as_label).collect(),
            _ => vec![cell.clone()],
        };
        labels.retain(|label| !json::is_missing(label) && !class_name(label).is_empty());
        labels
    }
}

/// Normalises text to NFC, because macOS writes an accent apart from its letter and most programs do not.
pub(crate) fn composed(text: &str) -> std::borrow::Cow<'_, str> {
    ComposingNormalizerBorrowed::new_nfc().normalize(text)
}

fn class_name(label: &Value) -> String {
    composed(json::as_text(label).trim()).into_owned()
}

fn whole_number(label: &Value) -> Option<i64> {
    let real = || label.as_f64().or_else(|| json::as_verbatim(label)?.parse().ok());
    let is_whole = |real: &f64| real.fract() == 0.0 && real.abs() < i64::MAX as f64;
    label.as_i64().or_else(|| real().filter(is_whole).map(|real| real as i64))
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LabelSurvey {
    /// The number of times that each label occurs.
    counts: BTreeMap<String, u64>,
    has_names: bool,
    /// The first label that cannot be a class, such as a fraction.
    #[serde(rename = "misfit")]
    invalid_label: Option<String>,
    pub has_lists: bool,
}

impl LabelSurvey {
    pub fn add(&mut self, cell: &Value, options: &ClassOptions) {
        self.has_lists |= cell.is_array() || options.separator.is_some();
        for label in options.labels_in(cell) {
            let is_name = label.is_string() || label.is_boolean();
            self.has_names |= is_name;
            if is_name || whole_number(&label).is_some() {
                *self.counts.entry(class_name(&label)).or_default() += 1;
            } else {
                self.invalid_label.get_or_insert_with(|| class_name(&label));
            }
        }
    }

    /// Adds the survey of later rows.
    pub fn merge(&mut self, other: Self) {
        for (label, count) in other.counts {
            *self.counts.entry(label).or_default() += count;
        }
        self.has_names |= other.has_names;
        self.has_lists |= other.has_lists;
        self.invalid_label = self.invalid_label.take().or(other.invalid_label);
    }

    pub(crate) fn labels(&self) -> impl Iterator<Item = &String> {
        self.counts.keys()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.counts.is_empty() && self.invalid_label.is_none()
    }

    fn total(&self) -> u64 {
        self.counts.values().sum()
    }

    /// Returns whether nearly every label is a name that no other row has.
    pub(crate) fn is_free_text(&self) -> bool {
        self.has_names
            && self.total() >= LABELS_FOR_A_PATTERN
            && 10 * self.counts.len() as u64 > 9 * self.total()
    }

    pub(crate) fn warn_of_invalid_label(&self, column: &str) {
        if let Some(label) = self.invalid_label.as_deref().map(text::excerpt) {
            log::warn!(
                "column {column} holds {label}, which is no class, so there is no cls; read it from json"
            );
        }
    }

    /// Numbers the labels of `column`, or returns `None` if they are not classes.
    ///
    /// `listed` has the class names that the source itself gives for some of its columns.
    pub fn classes(
        &self,
        column: &str,
        listed: &[(String, Vec<String>)],
        options: &ClassOptions,
    ) -> Result<Option<Classes>> {
        let listed = listed.iter().find(|(name, _)| name == column).map(|(_, names)| names);
        if self.invalid_label.is_some() || (self.counts.is_empty() && listed.is_none()) {
            return Ok(None);
        }
        if let Some(listed) = listed {
            let names = listed.iter().map(|name| class_name(&name.as_str().into())).collect();
            let classes = Classes::in_order(options.known.clone().unwrap_or(names));
            return Ok(Some(Classes { by_index: (!self.has_names).then(|| listed.clone()), ..classes }));
        }
        if !self.has_names {
            return Ok(Some(Classes::default()));
        }
        if !options.literal && options.known.is_none() {
            let as_list = || self.find_list().filter(|_| options.separator.is_none());
            if let Some(problem) = self.find_stray_word().or_else(|| self.find_lookalikes()).or_else(as_list)
            {
                return Err(error!(
                    Usage,
                    "{problem}; or take each label as the name of a class with --literal-labels"
                ));
            }
        }
        Classes::named(self.counts.keys().cloned().collect(), options).map(Some)
    }

    /// Describes two names that look alike. `Cat` and `cat` may be a typo, or may be meant, as `A` and `a` are among
    /// letters.
    fn find_lookalikes(&self) -> Option<String> {
        let mut seen = HashMap::default();
        let mut pairs = self.counts.keys().filter_map(|name| Some((seen.insert(plain(name), name)?, name)));
        let (one, other) = pairs.next()?;
        Some(format!("the labels {one:?} and {other:?} would be different classes; spell them alike"))
    }

    /// Describes a rare word among numbers. It would turn them all into names, which are numbered in alphabetical order.
    fn find_stray_word(&self) -> Option<String> {
        let words = || self.counts.iter().filter(|(name, _)| name.parse::<i64>().is_err());
        let is_rare = 2 * words().map(|(_, count)| count).sum::<u64>() < self.total();
        let (word, _) = words().next().filter(|_| is_rare)?;
        Some(format!(
            "most labels are numbers, but {word:?} is not; to keep the numbers, leave such cells blank"
        ))
    }

    /// Describes a name that looks like a list, because all its parts are numbers or all occur in other names. Unless the
    /// parts are words, as in `hot dog`, it is enough that one of them is a class.
    fn find_list(&self) -> Option<String> {
        LIST_SEPARATORS.into_iter().find_map(|separator| {
            let parts = |name| -> BTreeSet<&str> { str::split(name, separator).map(str::trim).collect() };
            let mut seen = HashSet::default();
            let all_parts = self.counts.keys().flat_map(|name| parts(name));
            let recurring: HashSet<&str> = all_parts.filter(|part| !seen.insert(*part)).collect();
            let is_list = |parts: &BTreeSet<&str>| {
                (separator != ' ' && parts.iter().any(|part| self.counts.contains_key(*part)))
                    || parts.iter().all(|part| part.parse::<i64>().is_ok())
                    || parts.iter().all(|part| recurring.contains(part))
            };
            let name = self.counts.keys().find(|name| name.contains(separator) && is_list(&parts(name)))?;
            Some(format!(
                "the label {name:?} may be several labels; if so, give --label-separator '{separator}'"
            ))
        })
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Classes {
    /// The class names in the order of their numbers, or `None` if the labels are numbers already.
    pub names: Option<Vec<String>>,
    numbers: HashMap<String, i64>,
    /// The source's own list of names, if its labels are indexes into that list.
    by_index: Option<Vec<String>>,
}

impl Classes {
    fn in_order(names: Vec<String>) -> Self {
        let numbers =
            names.iter().zip(0..).map(|(name, number)| (composed(name).into_owned(), number)).collect();
        Self { names: Some(names), numbers, by_index: None }
    }

    /// Numbers these sorted names from 0, unless the options say otherwise.
    pub fn named(names: Vec<String>, options: &ClassOptions) -> Result<Self> {
        if let Some(known) = &options.known {
            return Ok(Self::in_order(known.clone()));
        }
        if options.numbered {
            return Self::numbered(&names);
        }
        let numbers: Option<Vec<usize>> = names.iter().map(|name| name.parse().ok()).collect();
        let moved =
            numbers.and_then(|numbers| (0..names.len()).rfind(|&position| numbers[position] != position));
        if let Some(position) = moved {
            log::warn!(
                "classes are numbered in the alphabetical order of their names, as in torchvision, so {:?} is \
                 class {position}; to keep the numbers, give --numbered-classes",
                names[position]
            );
        }
        Ok(Self::in_order(names))
    }

    fn numbered(names: &[String]) -> Result<Self> {
        let mut numbers = HashMap::default();
        for name in names {
            let number = name.parse().ok().filter(|number| (0..=MAX_CLASS_NUMBER).contains(number));
            let number = number.ok_or_else(|| {
                error!(
                    Data,
                    "--numbered-classes needs numbers from 0 to {MAX_CLASS_NUMBER}, and {name:?} is not one"
                )
            })?;
            numbers.insert(name.clone(), number);
        }
        let last = numbers.values().copied().max().unwrap_or(0);
        let names = (0..=last).map(|number| number.to_string()).collect();
        Ok(Self { names: Some(names), numbers, by_index: None })
    }

    /// Returns whether the labels are numbers that were written as text, and have got other numbers.
    pub(crate) fn are_digits(&self) -> bool {
        self.by_index.is_none()
            && self.names.as_ref().is_some_and(|it| it.iter().all(|name| name.parse::<i64>().is_ok()))
    }

    pub(crate) fn number_of_name(&self, name: &str) -> Result<i64> {
        self.numbers.get(composed(name).as_ref()).copied().ok_or_else(|| {
            error!(Data, "the dataset of --classes-from has no class {name:?}; correct the label, or leave a folder out with --exclude")
        })
    }

    fn number(&self, label: &Value, options: &ClassOptions) -> Result<i64> {
        let Some(number) = whole_number(label).filter(|_| self.names.is_none() || self.by_index.is_some())
        else {
            return self.number_of_name(&class_name(label));
        };
        // Hugging Face gives a row without a label -1, which has no name.
        let listed = self.by_index.as_ref().and_then(|names| names.get(usize::try_from(number).ok()?));
        match listed {
            Some(name) if options.known.is_some() => self.number_of_name(name),
            _ => Ok(number),
        }
    }

    pub fn numbers(&self, cell: &Value, options: &ClassOptions) -> Result<Vec<i64>> {
        options.labels_in(cell).iter().map(|label| self.number(label, options)).collect()
    }
}

/// Refuses `--classes-from` where there were no names to number.
pub(crate) fn check_renumbered(classes: Option<&[String]>, options: &ClassOptions) -> Result<()> {
    let Some(known) = &options.known else { return Ok(()) };
    ensure!(
        classes == Some(known),
        Usage,
        "--classes-from needs --labels that are names, not numbers; give --label-column if the table has names, and otherwise leave it out, since numbers are kept as they are"
    );
    Ok(())
}

/// Returns the bytes of `cls.npy` if `is_list`. Otherwise returns those of `cls`, if there is a number.
pub fn encode(numbers: &[i64], is_list: bool) -> Option<Vec<u8>> {
    if !is_list {
        return numbers.first().map(|number| number.to_string().into_bytes());
    }
    let elements: Vec<u8> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
    Some(npy::encode("i8", &[numbers.len()], &elements))
}
