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
        if word == "all" { Self::All } else { Self::One(of_word(word).unwrap_or(word).into()) }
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
    path.rsplit('/').find_map(|part| words(part).find_map(of_word))
}

/// Returns the split of a folder of samples, such as `train`, `val2017`, `dev-clean` or `seg_test`.
///
/// The keyword must be the whole name, unless it is set off by `-` or `_`. A class may well be called `test tube`.
pub fn of_folder(name: &str) -> Option<&'static str> {
    of_file(name).filter(|_| !name.contains(' '))
}

/// Returns `NAME` if the file is called `NAME-00000-of-00004.EXTENSION`, which is how the Hub names any split.
fn sharded_name(path: &str) -> Option<&str> {
    let (name, rest) = path.rsplit('/').next()?.split_once('-')?;
    let (number, count) = rest.split_once("-of-")?;
    let is_number = |text: Option<&str>| text.is_some_and(|it| it.bytes().all(|byte| byte.is_ascii_digit()));
    (number.len() == 5 && is_number(Some(number)) && is_number(count.get(..5))).then_some(name)
}

/// Does what [`of_file`] does, and also tells apart splits such as `train_sft`, `train_gen` and `unsupervised`.
pub fn name_of(path: &str) -> Option<&str> {
    match sharded_name(path) {
        Some(name) if of_word(name).is_none() && (of_file(name).is_some() || of_file(path).is_none()) => {
            Some(name)
        }
        _ => of_file(path),
    }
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
    // Names such as `part-00000-of-00009` are splits only beside others that have a keyword.
    let has_splits = found.iter().any(|name| of_file(name).is_some());
    let wanted = match choice {
        Some(Split::One(name)) if has_splits || found.contains(&&**name) => name,
        None if has_splits && found.len() > 1 => {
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
    let is_meant = |name: &&str| if is_exact { name == wanted } else { of_file(name) == Some(wanted) };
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
    match choice {
        Some(Split::One(split))
            if !is_chosen && folder.rsplit('/').next().and_then(of_folder) != Some(split) =>
        {
            Err(error!(
                Usage,
                "no file or folder in {folder} is named for the split {split}; leave out split="
            ))
        }
        _ => Ok(()),
    }
}
