//! Tells the split that a file belongs to from its path, with the keywords that the Hugging Face Hub uses.

use std::collections::BTreeSet;

use loader_base::{Result, ensure, error};

pub const TRAIN: &str = "train";

/// The split that a caller asks for.
#[derive(Clone, PartialEq, Eq)]
pub enum Split {
    One(String),
    /// Every file, whatever its name says.
    All,
}

impl Split {
    pub fn named(word: &str) -> Self {
        if word == "all" { Self::All } else { Self::One(word.into()) }
    }

    /// Returns whether this is one split, and not the training split.
    pub fn is_held_out(&self) -> bool {
        matches!(self, Self::One(name) if of_file(name) != Some(TRAIN))
    }
}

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
    path.rsplit('/').find_map(|part| words(part.strip_prefix("split=").unwrap_or(part)).find_map(of_word))
}

/// Returns the split of a folder of samples, such as `train`, `val2017`, `dev-clean` or `seg_test`.
///
/// The keyword must be the whole name, unless it is set off by `-` or `_`. A class may well be called `test tube`.
pub fn of_folder(name: &str) -> Option<&'static str> {
    of_file(name).filter(|_| !name.contains(' '))
}

/// Returns `NAME` and the count if the file is called `NAME-00000-of-00004.parquet`, which is how the Hub names any split.
pub fn sharded_name(path: &str) -> Option<(&str, usize)> {
    let (name, rest) = path.rsplit('/').next()?.strip_suffix(".parquet")?.split_once('-')?;
    let (number, count) = rest.split_once("-of-")?;
    (number.len() == 5 && number.parse::<usize>().is_ok()).then_some((name, count.get(..5)?.parse().ok()?))
}

/// Does what [`of_file`] does, and also tells apart the Hub's splits, such as `dev`, `validation` and `unsupervised`.
pub fn name_of(path: &str) -> Option<&str> {
    let name = sharded_name(path).map(|(name, _)| name);
    name.filter(|name| of_file(name).is_some() || of_file(path).is_none()).or(of_file(path))
}

/// Keeps the items of the chosen split, and returns whether their names allowed that.
///
/// With no choice, items of several splits are refused. `option` words the choice of a split for the caller.
pub fn choose<T>(
    items: &mut Vec<T>,
    split_of: impl Fn(&T) -> Option<&str>,
    choice: Option<&Split>,
    option: &dyn Fn(&str) -> String,
) -> Result<bool> {
    let mut found = Vec::from_iter(items.iter().filter_map(&split_of).collect::<BTreeSet<_>>());
    found.sort_by_key(|name| {
        KEYWORDS.iter().position(|it| Some(it.0) == of_file(name)).unwrap_or(KEYWORDS.len())
    });
    // A name such as `part-00000-of-00009` is a split only beside another.
    let has_splits = found.len() > 1 || found.iter().any(|name| of_file(name).is_some());
    let wanted = match choice {
        Some(Split::One(name)) if has_splits || found.contains(&&**name) => name,
        None if found.len() > 1 => {
            return Err(error!(
                Usage,
                "the source holds the splits {}; choose one with {}, or take them as one dataset with {}",
                found.join(", "),
                option(found[0]),
                option("all")
            ));
        }
        _ => return Ok(false),
    };
    let is_exact = found.contains(&&**wanted);
    let is_alike = |name: &str| of_word(wanted).is_some_and(|split| of_file(name) == Some(split));
    let is_meant = |name: &&str| if is_exact { name == wanted } else { is_alike(name) };
    let meant: Vec<String> = found.iter().copied().filter(is_meant).map(String::from).collect();
    ensure!(meant.len() == 1, Usage, "the source has no split {wanted}, only {}", found.join(", "));
    items.retain(|item| split_of(item) == Some(&meant[0]));
    Ok(true)
}

/// Returns the name and the split of a file that is held out, and the name of a file beside it that tells no split.
pub fn held_out<'a>(
    mut names: impl Iterator<Item = &'a str> + Clone,
) -> Option<(&'a str, &'static str, &'a str)> {
    let (name, split) =
        names.clone().find_map(|it| Some((it, of_file(it).filter(|&split| split != TRAIN)?)))?;
    Some((name, split, names.find(|it| of_file(it).is_none())?))
}

/// Does what [`choose`] does for the files of a source that is being opened. A split that nothing is named for is an
/// error, unless it is the name of the source's own folder.
pub fn choose_to_open<T>(
    files: &mut Vec<T>,
    name: impl Fn(&T) -> &str,
    choice: Option<&Split>,
    folder: &str,
) -> Result<()> {
    let option = |split: &str| match split {
        "all" => "split=\"all\"".into(),
        _ => format!("Dataset(..., split={split:?}) or a pattern such as {folder}/*{split}*"),
    };
    let is_chosen = choose(files, |file| name_of(name(file)), choice, &option).map_err(|it| it.at(folder))?;
    let own = folder.rsplit('/').next().and_then(of_folder);
    match choice {
        Some(Split::One(split)) if !is_chosen && (own.is_none() || own != of_word(split)) => Err(error!(
            Usage,
            "no file of the source in {folder} is named for the split {split}; open that split's files without split=, \
             or if a column tells the split, take a subset by that"
        )),
        _ => Ok(()),
    }
}
