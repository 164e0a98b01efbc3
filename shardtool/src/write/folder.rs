//! The files of a dataset's folder: which names are ours, who may write there, and clearing up.

use std::fs;

use foldhash::{HashMap, HashSet};
use loader_base::{Result, ensure, error, parallel, text};
use loader_core::dataset::source;
use loader_format::index::SUFFIX;
use loader_format::manifest::{self, LAYER_SUBSET, Listing, Manifest, PREVIOUS, STAGED, UNFINISHED};
use loader_format::{Digest, chosen, in_place};
use loader_store::{Access, FolderLock, Location, if_found, local};

const MIN_DIGITS: usize = 6;

/// The advice that the command line gives when a folder already holds a dataset.
pub const OVERWRITE_ADVICE: &str = "or replace it with --overwrite";

pub type Names = HashSet<String>;

pub(crate) fn shard_name(number: usize) -> String {
    format!("shard-{number:06}.tar")
}

/// Returns the name of a part's `number`th shard. It sorts where shard number `first` would.
pub(crate) fn part_shard_name(first: usize, part: u64, number: usize) -> String {
    format!("shard-{first:06}-{part:06}-{number:06}.tar")
}

/// Returns the name of the file that stands in for a tar of ours.
pub(crate) fn name_in_place(tar: &str) -> String {
    tar.replace(".tar", in_place::SUFFIX)
}

/// Returns the first number in a name that we would give to a shard.
pub(crate) fn shard_number(name: &str) -> Option<usize> {
    let stem = name.strip_suffix(".tar").or_else(|| name.strip_suffix(in_place::SUFFIX))?;
    let numbers: Vec<&str> = stem.strip_prefix("shard-")?.split('-').collect();
    let is_number = |it: &&str| it.len() >= MIN_DIGITS && it.bytes().all(|byte| byte.is_ascii_digit());
    (matches!(numbers.len(), 1 | 3) && numbers.iter().all(is_number)).then(|| numbers[0].parse().ok())?
}

/// Returns the shard that a file is, or that it belongs to as its index or its columns.
pub fn shard_of(name: &str) -> &str {
    let of_columns = || name.strip_prefix(chosen::FOLDER)?.strip_prefix('/')?.strip_suffix(chosen::SUFFIX);
    name.strip_suffix(SUFFIX).or_else(of_columns).unwrap_or(name)
}

/// Returns a shard's files, with the one that marks it as finished last.
pub(crate) fn files_of(shard: &str, has_columns: bool) -> Vec<String> {
    let columns = has_columns.then(|| format!("{}/{shard}{}", chosen::FOLDER, chosen::SUFFIX));
    [shard.to_owned()].into_iter().chain(columns).chain([format!("{shard}{SUFFIX}")]).collect()
}

/// Returns whether we would give this name to a shard, or to one of a shard's other files.
pub fn is_ours(name: &str) -> bool {
    shard_number(shard_of(name)).is_some()
}

/// Returns the size of the shards and indexes in a folder, those that wait to replace others too.
pub(crate) fn size_of_ours(folder: &Location) -> Result<u64> {
    let names = folder
        .names()?
        .into_iter()
        .filter(|name| is_ours(manifest::name_after_staging(name).unwrap_or(name)));
    let sizes = parallel::map(names, parallel::io_threads(), |name| folder.join(name).size())?;
    Ok(sizes.into_iter().flatten().sum())
}

pub(crate) fn is_temporary(name: &str) -> bool {
    name.rsplit('/').next().is_some_and(|base| base.starts_with(local::TEMPORARY))
}

fn check_writable(folder: &Location) -> Result<()> {
    ensure!(
        !folder.path().is_some_and(|path| path.is_file()),
        Usage,
        "{folder} is a file; name a folder for the shards"
    );
    ensure!(!folder.is_read_only(), Usage, "{folder} can only be read; write to a folder or a bucket");
    Ok(())
}

pub fn lock(folder: &Location, access: Access) -> Result<FolderLock> {
    check_writable(folder)?;
    FolderLock::take(folder, access)
}

/// Returns the names in a folder and in its folder of columns, hidden ones too.
pub fn names(folder: &Location) -> Result<Names> {
    check_writable(folder)?;
    let mut found = Names::from_iter(folder.names()?);
    let of_columns = folder.join(chosen::FOLDER).names()?;
    found.extend(of_columns.into_iter().map(|name| format!("{}/{name}", chosen::FOLDER)));
    Ok(found)
}

/// Returns the tars that no interrupted writer can have left.
fn finished_tars(found: &Names) -> impl Iterator<Item = &String> {
    let is_unfinished = |name: &str| found.contains(UNFINISHED) && is_ours(name);
    found
        .iter()
        .filter(move |name| source::is_shard_name(name) && !name.starts_with('.') && !is_unfinished(name))
}

/// Returns the first finished tar, by name, that the manifest does not list.
pub(crate) fn unlisted_tar<'a>(found: &'a Names, manifest: Option<&Manifest>) -> Option<&'a String> {
    let listed: HashSet<&String> = manifest.iter().flat_map(|it| &it.shards).map(|it| &it.name).collect();
    finished_tars(found).filter(|name| !listed.contains(name)).min()
}

/// Returns whether the files are a dataset. Without `overwrite` that is an error, which ends with `advice`.
///
/// It also refuses a tar that is not known to be ours, but has a name that we would overwrite or remove.
pub(crate) fn holds_dataset(folder: &Location, found: &Names, overwrite: bool, advice: &str) -> Result<bool> {
    let has_manifest = found.contains(manifest::NAME);
    let holds = has_manifest || finished_tars(found).next().is_some();
    ensure!(!holds || overwrite, Exists, "{folder} already holds a dataset; choose another folder, {advice}");

    let old = if has_manifest { old_manifest(folder)? } else { None };
    let listed: Option<Names> = old.as_ref().map(|old| old.shards.iter().map(|it| it.name.clone()).collect());
    // Where the manifest is missing or damaged, a shard of ours still has its index.
    let is_known = |name: &String| {
        listed.as_ref().map_or_else(|| found.contains(&format!("{name}{SUFFIX}")), |it| it.contains(name))
    };
    finished_tars(found).filter(|name| is_ours(name) && !is_known(name)).min().map_or(Ok(holds), |name| {
        // A rival may have begun to switch the shards after the names were listed. Its manifest then lists the staged
        // names. It removes its marker only after it has written the final manifest, so the marker is looked for first.
        let is_switching = names(folder)?.contains(UNFINISHED);
        ensure!(
            !is_switching && old_manifest(folder)? == old,
            Exists,
            "another process is writing to {folder}; wait for it to end"
        );
        Err(error!(
            Data,
            "{folder} holds {name}, which no manifest lists; move or delete it, or run `shardtool index --overwrite` \
             to make it part of the dataset"
        ))
    })
}

pub fn remove(folder: &Location, names: impl IntoIterator<Item = String>) -> Result<()> {
    parallel::map(names, parallel::io_threads(), |name| folder.join(name).remove())?;
    if let Some(path) = folder.path() {
        // This fails, as it should, unless the folder is empty.
        let _ = fs::remove_dir(path.join(chosen::FOLDER));
    }
    Ok(())
}

/// Returns the folder's manifest, unless it is missing or damaged.
pub(crate) fn old_manifest(folder: &Location) -> Result<Option<Manifest>> {
    let bytes = folder.join(manifest::NAME).read_if_present(manifest::MAX_SIZE)?;
    Ok(bytes.and_then(|bytes| Manifest::decode(&source::inflated(bytes).ok()?).ok()))
}

/// Gives the files of `old` second names before they are replaced, so that jobs still reading them will find them. They
/// take the place of the files that the previous overwrite kept.
pub(crate) fn retire(
    folder: &Location,
    old: &Manifest,
    new: Digest,
    is_in_place: bool,
    sync: bool,
) -> Result<()> {
    // Only files right in the folder are ever replaced or removed.
    let is_here = |shard: &Listing| shard.url.is_none() && !shard.name.contains('/');
    let is_same = old.digest() == new && old.shards.iter().all(|shard| shard.source.is_some() == is_in_place);
    if is_same || !old.shards.iter().any(is_here) {
        return Ok(());
    }
    let previous = folder.join(PREVIOUS);
    let has_columns = !old.columns.chosen.is_empty();
    let mut retired = old.clone();
    let mut sources = HashMap::default();
    for shard in retired.shards.iter_mut().filter(|shard| is_here(shard)) {
        let digest = shard.summary().digest;
        let name = std::mem::replace(&mut shard.name, manifest::retired_name(digest));
        sources.extend(files_of(&shard.name, has_columns).into_iter().zip(files_of(&name, has_columns)));
    }
    let subset = format!("{LAYER_SUBSET}{}", old.digest());
    sources.insert(subset.clone(), subset);

    remove(&previous, names(&previous)?.into_iter().filter(|name| !sources.contains_key(name)))?;
    // Files may be missing, since the old dataset may be damaged, and be replaced for that reason.
    parallel::map(&sources, parallel::io_threads(), |(to, from)| {
        if_found(folder.join(from).duplicate(&previous.join(to), sync))
    })?;
    previous.join(manifest::NAME).put(&retired.encode(), sync)?;
    let tars = old.shards.iter().filter(|shard| shard.source.is_none());
    if let size @ 1.. = tars.fold(0, |sum: u64, shard| sum.saturating_add(shard.summary().size)) {
        log::warn!(
            "the old dataset ({}) stays in {previous} for jobs that are reading it; delete that once they have ended",
            text::size(size)
        );
    }
    Ok(())
}

/// Removes the marker, and those files of ours and of `old` that `new` does not use. `new` must have been published.
pub(crate) fn clear_up(folder: &Location, old: Option<&Manifest>, new: &Manifest) -> Result<()> {
    let files = |manifest: &Manifest| -> Names {
        let has_columns = !manifest.columns.chosen.is_empty();
        let shards = manifest.shards.iter().flat_map(|shard| files_of(&shard.name, has_columns));
        shards.chain([format!("{LAYER_SUBSET}{}", manifest.digest())]).collect()
    };
    let (old, new) = (old.map(files).unwrap_or_default(), files(new));
    let is_left_over = |name: &String| {
        let is_from_us = shard_of(name).starts_with(STAGED) || is_temporary(name) || is_ours(name);
        (is_from_us || old.contains(name)) && !new.contains(name)
    };
    remove(folder, names(folder)?.into_iter().filter(is_left_over))?;
    folder.join(UNFINISHED).remove()
}
