//! Keeps the training, validation and test splits of a source apart.

use std::collections::BTreeSet;

use loader_base::{Result, error, text};
use loader_core::dataset::splits::{self, Split, TRAIN};

use super::Options;
use super::formats::NamedFile;
use super::input::{File, Input};
use super::labels::Labels;

/// Keeps the items of the split that `--split` names, and returns whether their names allowed that.
pub fn choose<T>(
    items: &mut Vec<T>,
    split_of: impl Fn(&T) -> Option<&str>,
    options: &Options,
) -> Result<bool> {
    splits::choose(items, split_of, options.split.as_ref(), &|split| format!("--split {split}"))
}

/// Returns the files of rows that are named for the training split, if another split is chosen.
pub(crate) fn training_files(files: &[NamedFile], choice: Option<&Split>) -> Vec<NamedFile> {
    let is_training =
        |(_, format, name): &&NamedFile| format.has_rows() && splits::of_file(name) == Some(TRAIN);
    files.iter().filter(|_| choice.is_some_and(Split::is_held_out)).filter(is_training).cloned().collect()
}

/// Refuses a file of the validation or test split beside files whose names tell no split.
pub(crate) fn refuse_held_out<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Result<()> {
    let Some((name, split, other)) = splits::held_out(names) else { return Ok(()) };
    Err(error!(
        Usage,
        "{name} is named for the {split} split, and {other} is not; leave it out with --exclude, or pack them as \
         one dataset with --split all"
    ))
}

/// Returns the split of the outermost folder of this path that names one, and the length of the path up to there.
fn split_folder(path: &[u8]) -> Option<(&'static str, usize)> {
    let mut start = 0;
    memchr::memchr_iter(b'/', path).find_map(|slash| {
        let folder = text::name(&path[std::mem::replace(&mut start, slash + 1)..slash]);
        Some((splits::of_folder(&folder)?, start))
    })
}

/// Returns the folder that follows a split's folder in this path.
pub(crate) fn folder_in_split(path: &[u8]) -> Option<&[u8]> {
    let rest = &path[split_folder(path)?.1..];
    Some(&rest[..memchr::memchr(b'/', rest)?])
}

/// Lists the class folders of one split, the empty ones too.
fn classes_of(input: &Input, split: &str) -> Result<BTreeSet<Vec<u8>>> {
    let is_in_split = |name: &&[u8]| split_folder(name).is_some_and(|it| it.0 == split);
    let mut names = input.files.iter().map(|file| &*file.name).filter(is_in_split).peekable();
    let folder = names.peek().and_then(|name| Some(&name[..split_folder(name)?.1]));
    let on_disk = folder.map(|folder| input.folders_in(folder)).transpose()?.unwrap_or_default();
    let with_files: BTreeSet<&[u8]> = names.filter_map(folder_in_split).collect();
    Ok(with_files.into_iter().map(Into::into).chain(on_disk).collect())
}

/// Does what [`choose`] does for files that are parts of samples, going by their folders.
///
/// If folders are classes or are joined, the split's folder is no longer part of the names. Every split then
/// gets the classes of the training split, so that a number means the same in all of them.
pub(crate) fn choose_files(input: &mut Input, options: &Options) -> Result<bool> {
    let has_classes = matches!(options.labels, Labels::Folder);
    // Among a thousand class folders, one may be `bullet_train` and another `test_tube`.
    let in_splits = input.files.iter().filter(|file| split_folder(&file.name).is_some()).count();
    if options.split.is_none() && 2 * in_splits <= input.files.len() {
        return Ok(false);
    }
    let follows_training =
        options.split.as_ref().is_some_and(Split::is_held_out) && has_classes && !options.classes.renumbers();
    let trained = if follows_training { classes_of(input, TRAIN)? } else { BTreeSet::new() };
    if !choose(&mut input.files, |file| Some(split_folder(&file.name)?.0), options)? {
        return Ok(false);
    }
    let mut classes = input.files.iter().filter_map(|file| folder_in_split(&file.name));
    if let Some(class) = classes.find(|class| !trained.is_empty() && !trained.contains(*class)) {
        return Err(error!(
            Usage,
            "the training split has no class {:?}, so this split would number its classes differently; add an \
             empty folder of that name to the training split, or leave it out with --exclude",
            text::name(class)
        ));
    }
    let first = &input.files[0].name;
    let folder = first[..split_folder(first).map_or(0, |(_, length)| length)].to_vec();
    let is_inside = |file: &File| file.key.is_empty() && file.name.starts_with(&folder);
    if (has_classes || options.join) && input.files.iter().all(is_inside) {
        input.enter(&folder)?;
        if !trained.is_empty() {
            input.top_folders = trained.into_iter().collect();
        }
    }
    Ok(true)
}
