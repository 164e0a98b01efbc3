//! Joins a table of labels to samples, by file name.
//!
//! A row becomes the sample's `json`. Its label also becomes `cls`, and its caption `txt`.

use foldhash::HashMap;
use icu_normalizer::ComposingNormalizerBorrowed;
use serde_json::Value;

use super::Packed;
use super::input::Input;
use super::labels::{Added, Labelling};
use super::plan::Sample;
use super::table::{self, FILE_COLUMNS, LABEL_COLUMNS, TEXT_COLUMNS, Table, plain};
use crate::store::Location;
use crate::{Error, Result, ensure, error, text};

const MAX_SIZE: u64 = 16 << 30;

/// The samples that a name could mean, by the hash of each way to write one of their files.
struct Names(HashMap<u64, Option<u32>>);

/// An exact name is tried before one in another letter case, and a whole path before its tail.
fn spellings(name: &str, is_whole: bool) -> [u64; 2] {
    let hash =
        |name: &str, seed| xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), seed + u64::from(is_whole));
    [hash(name, 0), hash(&composed(name).to_lowercase(), 2)]
}

/// macOS writes an accent apart from its letter, and most programs write the two as one.
fn composed(text: &str) -> std::borrow::Cow<'_, str> {
    ComposingNormalizerBorrowed::new_nfc().normalize(text)
}

/// A label as the name of a class, unless it is blank.
fn class_name(value: &Value) -> Option<String> {
    Some(composed(as_text(value).trim()).into_owned()).filter(|name| !value.is_null() && !name.is_empty())
}

/// `Cat` and `cat` may be a slip, or may be meant, as `A` and `a` are among letters.
fn warn_of_twins(classes: &[String]) {
    let mut seen = HashMap::default();
    let mut twins = classes.iter().filter_map(|class| Some((seen.insert(plain(class), class)?, class)));
    if let Some((one, other)) = twins.next() {
        log::warn!(
            "the labels {one:?} and {other:?} are different classes; if they mean the same, correct the table"
        );
    }
}

fn tails(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(slash, _)| &path[slash + 1..])
}

impl Names {
    fn new(input: &Input, samples: &[Sample]) -> Self {
        let mut names = HashMap::default();
        for (number, sample) in (0..).zip(samples) {
            let files = &input.files[sample.files.start as usize..sample.files.end as usize];
            for name in files.iter().map(|file| &file.name[..]).chain([files[0].key()]).map(text::name) {
                for hash in tails(&name).flat_map(|tail| spellings(tail, false)).chain(spellings(&name, true))
                {
                    names
                        .entry(hash)
                        .and_modify(|other: &mut Option<u32>| *other = other.filter(|&it| it == number))
                        .or_insert(Some(number));
                }
            }
        }
        Self(names)
    }

    /// `Some(None)` if the name could mean several samples.
    fn find(&self, cell: &str) -> Option<Option<u32>> {
        let path = cell.trim().replace('\\', "/");
        let path = path.trim_start_matches("./");
        // A longer path must end in a file's whole path: `val/1.jpg` is not `train/1.jpg`.
        let ways = [(path, true), (path, false)].into_iter().chain(tails(path).map(|tail| (tail, true)));
        ways.flat_map(|(name, is_whole)| spellings(name, is_whole))
            .find_map(|hash| self.0.get(&hash).copied())
    }
}

fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Makes numbers of the columns that hold nothing else. A leading zero marks a code, which stays text.
fn find_numbers(table: &mut Table, file_column: usize) {
    let has_decimal_commas = table.delimiter != Some(b',');
    let number = |value: &Value| match value.as_str() {
        Some(text) if text.len() > 15 && !text.contains(['.', ',']) => None,
        // Spreadsheets in much of the world write a decimal comma, which three digits would make ambiguous.
        Some(text)
            if text.split_once(',').is_some_and(|(_, rest)| rest.len() == 3 || !has_decimal_commas) =>
        {
            None
        }
        Some(text) => serde_json::from_str(&text.replacen(',', ".", 1)).ok().map(Value::Number),
        None => Some(Value::Null),
    };
    for column in (0..table.columns.len()).filter(|&column| column != file_column) {
        if let Some(numbers) =
            table.rows.iter().map(|(_, row)| number(&row[column])).collect::<Option<Vec<_>>>()
        {
            table.rows.iter_mut().zip(numbers).for_each(|((_, row), number)| row[column] = number);
        }
    }
}

fn whole_number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_f64().filter(|real| real.fract() == 0.0).map(|real| real as i64))
}

pub fn by_table(
    location: &Location,
    input: &Input,
    samples: &mut [Sample],
    packed: &mut Packed,
) -> Result<(Labelling, Vec<Error>)> {
    let names = Names::new(input, samples);
    let mut table = table::read(&location.read(MAX_SIZE)?, |cell| names.find(cell).is_some())
        .map_err(|error| error.at(location))?;
    let columns = table.columns.clone();
    let named = |wanted: &[&str]| {
        wanted.iter().find_map(|wanted| columns.iter().position(|column| plain(column) == *wanted))
    };
    // Labels such as 0 and 1 may also be the names of files, so distinct samples are what counts.
    let reach = |column: usize| {
        let found = table
            .rows
            .iter()
            .take(50_000)
            .filter_map(|(_, row)| Some((names.find(&as_text(&row[column]))?, &row[column])));
        found.map(|(_, value)| as_text(value)).collect::<foldhash::HashSet<_>>().len()
    };
    let rank = |column: usize| FILE_COLUMNS.iter().rev().position(|name| *name == plain(&columns[column]));
    let best = (0..columns.len())
        .rev()
        .filter(|&column| reach(column) > 0)
        .max_by_key(|&column| (rank(column).filter(|&it| it > 3), reach(column), rank(column)));
    let example = text::name(&input.files[0].name);
    let file_column = best.ok_or_else(|| {
        error!(
            Data,
            "no column of {location} ({}) names a file such as {example}; add one called file_name",
            columns.join(", ")
        )
    })?;
    ensure!(columns.len() > 1, Data, "{location} has only file names; add a column of labels");
    if table.delimiter.is_some() {
        find_numbers(&mut table, file_column);
    }

    let text_column = named(&TEXT_COLUMNS).filter(|&column| column != file_column);
    let only_other = (columns.len() == 2 && text_column.is_none()).then(|| 1 - file_column);
    let label_column = named(&LABEL_COLUMNS).filter(|&column| column != file_column).or(only_other);
    let values = || {
        table.rows.iter().filter_map(|(_, row)| Some(&row[label_column?])).filter(|value| !value.is_null())
    };
    let classes = (values().next().is_some()
        && values().all(|value| value.is_string() || value.is_boolean()))
    .then(|| {
        values()
            .filter_map(class_name)
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .collect::<Vec<_>>()
    });
    classes.as_deref().inspect(|classes| warn_of_twins(classes));
    let is_word = |value: &&Value| as_text(value).trim().parse::<i64>().is_err();
    if let Some(word) = values()
        .find(is_word)
        .filter(|_| classes.is_some() && 2 * values().filter(is_word).count() < values().count())
    {
        log::warn!(
            "most labels in {location} are numbers, but {word} is not, so all are taken as names and numbered in alphabetical order; to keep the numbers, leave such cells blank"
        );
    }
    let is_numbered = values().all(|value| whole_number(value).is_some());
    let is_taken = |extension: &str| {
        input.files.iter().any(|file| file.extension().eq_ignore_ascii_case(extension.as_bytes()))
    };
    let [json, cls, txt] = [("json", "row.json"), ("cls", "row.cls"), ("txt", "row.txt")]
        .map(|(usual, other)| if is_taken(usual) { other } else { usual });
    if let Some((.., other)) = [(true, json), (label_column.is_some(), cls), (text_column.is_some(), txt)]
        .into_iter()
        .find(|(used, name)| *used && name.contains('.'))
    {
        log::warn!(
            "some files already have the extension that the table's values would get, so those are stored as {other}"
        );
    }

    let (mut labels, mut lines, mut faults, mut unmatched) =
        (Vec::<Added>::new(), Vec::new(), Vec::new(), Vec::new());
    for (line, row) in &table.rows {
        let name = as_text(&row[file_column]);
        let sample = match names.find(&name) {
            Some(Some(number)) => &mut samples[number as usize],
            Some(None) => {
                faults.push(error!(
                    Data,
                    "{location}, line {line}: several files are called {name}; write its folder too"
                ));
                continue;
            }
            None => {
                unmatched.push(format!("{name} on line {line}"));
                continue;
            }
        };
        let object: serde_json::Map<_, _> = columns.iter().cloned().zip(row.iter().cloned()).collect();
        let mut added: Added = vec![(json.into(), Value::Object(object).to_string().into_bytes())];
        let label = label_column.map(|column| &row[column]).and_then(|value| match &classes {
            Some(classes) => classes.binary_search(&class_name(value)?).ok().map(|class| class as i64),
            None => whole_number(value).filter(|_| is_numbered),
        });
        added.extend(label.map(|label| (cls.into(), label.to_string().into_bytes())));
        added.extend(
            text_column
                .map(|column| &row[column])
                .filter(|value| !value.is_null())
                .map(|value| (txt.into(), as_text(value).into_bytes())),
        );
        match sample.label.map(|earlier| earlier as usize) {
            Some(earlier) if labels[earlier] == added => {}
            Some(earlier) => faults.push(error!(
                Data,
                "{location}: lines {} and {line} say different things of {name}; keep one", lines[earlier]
            )),
            None => {
                sample.label = Some(labels.len() as u32);
                labels.push(added);
                lines.push(*line);
            }
        }
    }

    let bare: Vec<_> = samples.iter().filter(|sample| sample.label.is_none()).collect();
    (packed.rows_without_file, packed.samples_without_row) = (unmatched.len() as u64, bare.len() as u64);
    if !unmatched.is_empty() {
        log::warn!(
            "no file was found for {} of {location}: {}",
            text::count(unmatched.len() as u64, "row"),
            some(unmatched.iter().cloned())
        );
    }
    if !bare.is_empty() {
        let shown = some(
            bare.iter().map(|sample| text::name(&input.files[sample.files.start as usize].name).into_owned()),
        );
        log::warn!(
            "{location} has no row for {}: {shown}; --require {json} --skip-bad leaves them out",
            text::count(bare.len() as u64, "sample")
        );
    }
    Ok((Labelling { classes, labels }, faults))
}

fn some(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = if items.len() > 5 { ", ..." } else { "" };
    items.take(5).collect::<Vec<_>>().join(", ") + more
}
