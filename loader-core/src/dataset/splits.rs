//! Tells the split that a file belongs to from its path, with the keywords that the Hugging Face Hub uses.

/// Each split, and the words that stand for it.
const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "val", "dev"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];

/// Returns the split that a word such as `val` stands for.
pub fn of_word(word: &str) -> Option<&'static str> {
    let has_word = |words: &[&str]| words.iter().any(|it| it.eq_ignore_ascii_case(word));
    KEYWORDS.iter().find(|(_, words)| has_word(words)).map(|(split, _)| *split)
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|letter: char| "-._ ".contains(letter) || letter.is_ascii_digit()).filter(|it| !it.is_empty())
}

/// Returns the split of a file that holds many samples, such as `data/train-00000-of-00004.parquet`.
///
/// The innermost part of the path that has a keyword decides.
pub fn of_file(path: &str) -> Option<&'static str> {
    path.rsplit('/').find_map(|part| words(part).find_map(of_word))
}

/// Returns the split of a folder of samples, such as `train`, `val2017`, `dev-clean` or `seg_test`.
///
/// The keyword must be the whole name, unless it is set off by `-` or `_`. A class may well be called `test tube`.
pub fn of_folder(name: &str) -> Option<&'static str> {
    of_file(name).filter(|_| !name.contains(' '))
}

/// Lists each split that occurs among these once, in a fixed order.
pub fn listed(of_files: impl Iterator<Item = Option<&'static str>>) -> Vec<&'static str> {
    let found: foldhash::HashSet<_> = of_files.flatten().collect();
    KEYWORDS.iter().map(|(split, _)| *split).filter(|split| found.contains(split)).collect()
}
