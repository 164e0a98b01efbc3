//! Guesses a column's role from its heading.

use icu_normalizer::ComposingNormalizerBorrowed;
use loader_base::{Result, error};

/// A column of files is called one of these, alone or followed by one of [`FILE_SUFFIXES`].
const FILE_NOUNS: [&str; 8] = ["file", "image", "img", "photo", "audio", "wav", "video", "clip"];
const FILE_SUFFIXES: [&str; 7] = ["", "name", "filename", "path", "filepath", "file", "id"];
const OTHER_FILE_NAMES: [&str; 2] = ["path", "fname"];
/// These headings are used for file names as often as for row numbers.
const IDENTIFIERS: [&str; 4] = ["id", "key", "name", "sample"];
/// `LABEL_NAMES` and `TEXT_NAMES` are in order of priority.
const LABEL_NAMES: [&str; 11] = [
    "label",
    "class",
    "cls",
    "target",
    "category",
    "labels",
    "classname",
    "classid",
    "labelid",
    "imageclasslabel",
    "finelabel",
];
const TEXT_NAMES: [&str; 7] =
    ["text", "caption", "txt", "transcription", "sentence", "transcript", "captions"];

/// Returns only the letters and digits of a name, in lower case.
pub fn plain(name: &str) -> String {
    let normal = ComposingNormalizerBorrowed::new_nfkc().normalize(name);
    normal.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "")
}

/// Returns whether a heading clearly means file names, as `file_name` and `img_id` do.
pub(crate) fn is_for_files(name: &str) -> bool {
    let name = plain(name);
    let has_noun = |noun: &&str| name.strip_prefix(*noun).is_some_and(|rest| FILE_SUFFIXES.contains(&rest));
    FILE_NOUNS.iter().any(has_noun) || OTHER_FILE_NAMES.contains(&name.as_str())
}

/// Returns whether a heading may mean file names. This includes vague headings such as `id`.
pub(crate) fn may_be_for_files(name: &str) -> bool {
    is_for_files(name) || IDENTIFIERS.contains(&plain(name).as_str())
}

/// Returns whether a heading means labels or text, as `label` and `caption` do.
pub(crate) fn is_for_values(name: &str) -> bool {
    is_for_labels(name) || TEXT_NAMES.contains(&plain(name).as_str())
}

pub(crate) fn is_for_labels(name: &str) -> bool {
    LABEL_NAMES.contains(&plain(name).as_str())
}

fn first_named(columns: &[String], wanted: &[&str], taken: &[Option<usize>]) -> Option<usize> {
    let names: Vec<String> = columns.iter().map(|column| plain(column)).collect();
    let is_free = |column: &usize| !taken.contains(&Some(*column));
    wanted.iter().find_map(|wanted| (0..names.len()).filter(is_free).find(|&column| names[column] == *wanted))
}

/// Returns the column whose heading most likely means labels, among those that are not `taken`.
pub(crate) fn named_for_labels(columns: &[String], taken: &[Option<usize>]) -> Option<usize> {
    first_named(columns, &LABEL_NAMES, taken)
}

pub(crate) fn named_for_text(columns: &[String], taken: &[Option<usize>]) -> Option<usize> {
    first_named(columns, &TEXT_NAMES, taken)
}

/// Returns the column that a flag chooses by its name or by its number from 1.
pub fn chosen(columns: &[String], flag: &str, choice: Option<&str>) -> Result<Option<usize>> {
    let Some(choice) = choice else { return Ok(None) };
    let by_name = columns.iter().position(|column| column == choice);
    let by_number = || choice.parse::<usize>().ok()?.checked_sub(1).filter(|&column| column < columns.len());
    let by_likeness = || columns.iter().position(|column| plain(column) == plain(choice));
    let found = by_name.or_else(by_number).or_else(by_likeness);
    found.map(Some).ok_or_else(|| {
        error!(
            Usage,
            "{flag} {choice} is no column; give one of {}, or a number from 1 to {}",
            columns.join(", "),
            columns.len()
        )
    })
}
