//! Keeps the training, validation and test splits of a source apart.

use super::input::Input;
use crate::dataset::splits;
use crate::{Result, ensure, error, text};

/// What `--split` asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Split {
    One(&'static str),
    /// Every file, whatever its name says.
    All,
}

impl Split {
    pub fn parse(word: &str) -> Result<Self> {
        let split = if word == "all" { Some(Self::All) } else { splits::of_word(word).map(Self::One) };
        split.ok_or_else(|| {
            error!(Usage, "give train, validation, test or all; --include chooses by other names")
        })
    }
}

/// Keeps the items of the chosen split, and says whether that was needed and possible.
///
/// With no choice, items of several splits are refused.
pub fn choose<T>(
    items: &mut Vec<T>,
    split_of: impl Fn(&T) -> Option<&'static str>,
    choice: Option<Split>,
) -> Result<bool> {
    let found = splits::listed(items.iter().map(&split_of));
    match choice {
        None => ensure!(
            found.len() < 2,
            Usage,
            "the source holds the splits {}; choose one with --split {}, or pack them as one dataset with --split all",
            found.join(", "),
            found[0]
        ),
        Some(Split::One(split)) if !found.is_empty() => {
            ensure!(
                found.contains(&split),
                Usage,
                "the source has no split {split}, only {}",
                found.join(", ")
            );
            items.retain(|item| split_of(item) == Some(split));
            return Ok(true);
        }
        Some(_) => {}
    }
    Ok(false)
}

/// Returns the split of the outermost folder of this path that names one, and the length of the path up to there.
fn split_folder(path: &[u8]) -> Option<(&'static str, usize)> {
    let mut start = 0;
    memchr::memchr_iter(b'/', path).find_map(|slash| {
        let folder = text::name(&path[std::mem::replace(&mut start, slash + 1)..slash]);
        Some((splits::of_folder(&folder)?, start))
    })
}

/// Does what [`choose`] does for files that are parts of samples, going by their folders.
///
/// With `drops_folder`, the split's folder is no longer part of the names, so that its subfolders can be classes.
pub fn choose_files(input: &mut Input, choice: Option<Split>, drops_folder: bool) -> Result<bool> {
    // Among a thousand class folders, one may be `bullet_train` and another `test_tube`.
    let in_splits = input.files.iter().filter(|file| split_folder(&file.name).is_some()).count();
    if choice.is_none() && 2 * in_splits <= input.files.len() {
        return Ok(false);
    }
    if !choose(&mut input.files, |file| Some(split_folder(&file.name)?.0), choice)? {
        return Ok(false);
    }
    let first = &input.files[0].name;
    let folder = first[..split_folder(first).map_or(0, |(_, length)| length)].to_vec();
    if drops_folder && input.files.iter().all(|file| file.key.is_empty() && file.name.starts_with(&folder)) {
        input.enter(&folder)?;
    }
    Ok(true)
}
