//! Finds out what a source without shards holds, and chooses the files of one split.

use std::collections::BTreeSet;

use itertools::Itertools;
use loader_base::{Result, ensure, error, text};
use loader_core::dataset::conversion::OtherSource;
use loader_core::dataset::source;
use loader_core::dataset::splits::{self, Split};
use loader_format::name::is_junk;
use loader_format::{chosen, manifest};
use loader_store::{Listed, Location};

use super::advice::Advice;
use crate::write::pack::Options;
use crate::write::pack::formats::{Format, NamedFile, first_bytes, lerobot};
use crate::write::pack::in_place::SMALLEST_FILE;
use crate::write::pack::input::File;
use crate::write::pack::listing::join_pairs;
use crate::write::pack::split::training_files;
use crate::write::pack::surprises::class_folders;

/// Files with these endings describe a dataset, however large they are beside it.
const DESCRIPTIONS: [&str; 6] = [".md", ".json", ".py", ".yaml", ".yml", ".crc"];
/// Files with these endings hold data, but none that can be opened.
const TABLES: [&str; 4] = [".arrow", ".csv", ".tsv", ".txt"];

/// Files of one format that can be read where they are.
pub struct Files {
    pub root: Location,
    pub format: Format,
    pub named: Vec<NamedFile>,
    /// The files of the training split, if another has been chosen.
    pub training: Vec<NamedFile>,
    /// The split that is still to be chosen, of a folder that is packed whole.
    pub split: Option<Split>,
}

pub enum Discovered {
    /// Folders of shards inside the source, and the split if that is still to be chosen.
    Shards(Vec<Location>, Option<Split>),
    Files(Files),
}

/// Returns whether a file is known not to be a tar.
pub fn is_other_file(file: &Location, is_listed: bool) -> Result<bool> {
    let name = file.split().1.to_ascii_lowercase();
    let is_other = !matches!(Format::of_name(&name), Format::Files | Format::Tar)
        || [Format::JsonLines, Format::Megatron, Format::Tokens].iter().any(|format| format.is_name(&name))
        || TABLES.iter().any(|ending| name.ends_with(ending));
    Ok(match file.path() {
        _ if !is_other || source::is_tar_name(&name) => false,
        Some(_) => !first_bytes(file)?.get(257..).is_some_and(|magic| magic.starts_with(b"ustar")),
        // Spark gives such names to folders.
        None => is_listed || file.size()?.is_some(),
    })
}

pub fn discover(source: OtherSource, split: Option<&Split>, advice: &Advice) -> Result<Discovered> {
    match source {
        OtherSource::Files(files) => of_files(files, split, advice).map(Discovered::Files),
        OtherSource::Folder(folder) => of_folder(folder, split, advice),
    }
}

fn of_files(files: Vec<Location>, split: Option<&Split>, advice: &Advice) -> Result<Files> {
    let (root, names) = source::common_folder(&files)
        .ok_or_else(|| error!(Usage, "the files must be on one store; name local ones without .."))?;
    let format = Format::of_file(&files[0])?;
    if !(format == Format::Parquet || format.has_bare_tokens()) {
        return Err(advice.for_format(format, &files[0]));
    }
    if let Some(other) = names.iter().find(|name| !format.is_name(name)) {
        return Err(error!(
            Usage,
            "the source has {format} files and also {other}; name files of one format"
        ));
    }
    let named = files.into_iter().zip(names).map(|(file, name)| (file, format, name)).collect();
    choose(root, format, named, split)
}

fn choose(root: Location, format: Format, named: Vec<NamedFile>, split: Option<&Split>) -> Result<Files> {
    let mut files = Files { root, format, training: training_files(&named, split), named, split: None };
    join_pairs(&mut files.named);
    let root = files.root.to_string();
    splits::choose_to_open(&mut files.named, |(_, _, name)| name, split, &root)?;
    let held_out = splits::held_out(files.named.iter().map(|(_, _, name)| name.as_str()));
    if let Some((name, split, other)) = held_out.filter(|_| split.is_none()) {
        return Err(error!(
            Usage,
            "{root}: {name} is named for the {split} split, and {other} is not; name the files that you want, or take \
             them as one dataset with split=\"all\""
        ));
    }
    Ok(files)
}

fn folder_of(name: &str) -> &str {
    name.rsplit_once('/').map_or("", |(folder, _)| folder)
}

fn of_folder(root: Location, split: Option<&Split>, advice: &Advice) -> Result<Discovered> {
    if root.is_web() {
        return Err(advice.for_web_folder(&root));
    }
    let mut files = root.list(true)?;
    files.retain(|file| !file.name.split(|&byte| byte == b'/').any(is_junk));
    let name = |file: &Listed| text::name(&file.name).into_owned();
    let folders_with = |is_wanted: &dyn Fn(&str) -> bool| -> BTreeSet<String> {
        files.iter().map(name).filter(|name| is_wanted(name)).map(|name| folder_of(&name).into()).collect()
    };
    let is_ours = |name: &str| matches!(name.rsplit('/').next(), Some(manifest::NAME | manifest::UNFINISHED));
    let (datasets, with_tars) = (folders_with(&is_ours), folders_with(&source::is_shard_name));
    let is_data = |file: &&Listed| {
        let name = name(file);
        !datasets.contains(folder_of(&name).trim_end_matches(chosen::FOLDER).trim_end_matches('/'))
            && !DESCRIPTIONS.iter().any(|ending| name.ends_with(ending))
    };
    let data: Vec<Listed> = files.iter().filter(is_data).cloned().collect();

    let format = if lerobot::is_dataset(&files) { Format::LeRobot } else { format_of(&root, &data) };
    if format == Format::LeRobot || (format == Format::Files && are_long_recordings(&files)) {
        let named = files.iter().map(name).map(|name| (root.join(&name), format, name)).collect();
        // LeRobot calls all its episodes the training split.
        let split = split.filter(|split| format == Format::Files || split.is_held_out()).cloned();
        return Ok(Discovered::Files(Files { root, format, named, training: Vec::new(), split }));
    }
    if format == Format::Parquet || format.has_bare_tokens() {
        let names = data.iter().map(name).filter(|name| format.is_name(name));
        let named = names.map(|name| (root.join(&name), format, name)).collect();
        let files = choose(root, format, named, split)?;
        return refuse_subsets(&files).and_then(|()| refuse_gaps(&files)).map(|()| Discovered::Files(files));
    }
    let mut inner = Vec::from_iter(datasets.union(&with_tars).filter(|folder| !folder.is_empty()));
    if (data.is_empty() || format == Format::Tar) && !inner.is_empty() {
        let is_by_folder = inner.iter().any(|folder| splits::of_file(folder).is_some());
        if is_by_folder {
            splits::choose_to_open(&mut inner, |folder| folder, split, &root.to_string())?;
        }
        ensure!(
            split.is_some_and(|split| *split == Split::All || inner.len() == 1),
            Data,
            "{root} holds no {} and no tar files, but its folders {} do; name one of them, or several in a list",
            manifest::NAME,
            text::first_few(&inner)
        );
        let split = split.filter(|split| !is_by_folder || **split == Split::All).cloned();
        return Ok(Discovered::Shards(inner.into_iter().map(|folder| root.join(folder)).collect(), split));
    }
    Err(advice.for_folder(&root, format, &files))
}

/// Returns whether loose files are nearly all recordings that can stay in place, with no labels that would be lost.
fn are_long_recordings(files: &[Listed]) -> bool {
    let is_recording = |file: &&Listed| File::from((*file).clone()).is_recording();
    let recordings = || files.iter().filter(is_recording);
    let long: u64 = recordings().map(|file| file.size).filter(|&size| size >= SMALLEST_FILE).sum();
    let is_table = |file: &Listed| {
        let name = text::name(&file.name).to_lowercase();
        [".csv", ".tsv", ".jsonl", ".jsonl.gz", ".parquet", ".scp"].iter().any(|it| name.ends_with(it))
    };
    10 * long > 9 * files.iter().map(|file| file.size).sum::<u64>()
        && class_folders(recordings().map(|file| &*file.name)).is_none()
        && !files.iter().any(is_table)
}

fn format_of(root: &Location, files: &[Listed]) -> Format {
    let are_tokens = |file: &Listed| Format::Tokens.is_name(&text::name(&file.name));
    match Format::of_containers(files) {
        Format::Files => match Format::of_loose_files(root, &Vec::from_iter(files), &Options::default()) {
            Format::Files if !files.is_empty() && files.iter().all(are_tokens) => Format::Tokens,
            other => other,
        },
        other => other,
    }
}

/// Refuses a folder that has fewer files than their names say, as it does after a download was interrupted.
fn refuse_gaps(files: &Files) -> Result<()> {
    let sets =
        files.named.iter().filter_map(|(_, _, path)| Some((folder_of(path), splits::sharded_name(path)?)));
    let short = sets.counts().into_iter().filter(|((_, (_, count)), found)| found < count).min();
    let Some(((folder, (name, count)), found)) = short else { return Ok(()) };
    let folder = if folder.is_empty() { files.root.clone() } else { files.root.join(folder) };
    Err(error!(
        Data,
        "{folder} has {found} of the {count} files of {name}; fetch the others, or open only these as {folder}/{name}-*.parquet"
    ))
}

/// Refuses Parquet that lies in several top folders. On the Hub those are languages, versions or samples of one another.
fn refuse_subsets(files: &Files) -> Result<()> {
    let is_subset = |folder: &&str| splits::of_word(folder).is_none() && !folder.contains('=');
    let tops = files.named.iter().map(|(_, _, name)| name.split_once('/').map_or(".", |(top, _)| top));
    let tops: BTreeSet<&str> = tops.filter(is_subset).collect();
    let root = &files.root;
    ensure!(
        tops.len() < 2 || files.format != Format::Parquet,
        Usage,
        "{root} has Parquet in the folders {}, which may be different datasets; name one, as in {root}/{}, or all with \
         {root}/**/*.parquet",
        text::first_so_many(&tops, 20),
        tops.iter().map(|&top| if top == "." { "*.parquet" } else { top }).next().unwrap_or_default()
    );
    Ok(())
}
