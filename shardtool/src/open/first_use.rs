//! Indexes local files where they are. The index goes to the user's cache folder, once for all processes that share it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use loader_base::progress::Logged;
use loader_base::{Error, Kind, Result, error, interrupt};
use loader_core::dataset::{auto_index, source};
use loader_format::index::SUFFIX;
use loader_format::manifest::Manifest;
use loader_format::{Digest, Digester};
use loader_store::{Location, Locator, local};

use super::discover::Files;
use crate::write::pack::formats::{Format, megatron};
use crate::write::pack::listing::Named;
use crate::write::pack::{Options, PackJob, Split};

/// Nobody has asked for a copy, so a home folder gets no larger one than this.
const MOST_COPIED: u64 = 10_000_000_000;
/// This file in an index says which state of the source it was made from.
const STAMP: &str = "shardline.source";

/// Returns the name of the files' index, and a stamp that changes whenever they do.
///
/// The name survives a move of their folder. The stamp has the change time, since the modification time can be set back.
fn identify(files: &Files) -> Result<(Digest, String)> {
    let (mut name, mut stamp) = (Digester::default(), Digester::default());
    for (location, format, path) in files.named.iter().chain(&files.training) {
        let index = (*format == Format::Megatron).then(|| megatron::file_of(location, megatron::INDEX));
        for file in index.iter().chain([location]).filter_map(Location::path) {
            let metadata = local::open(file)?.1;
            name.bytes(path).number(metadata.ino());
            stamp.number(metadata.len()).number(local::changed(&metadata) as u64);
            stamp.number(metadata.ctime() as u64).number(metadata.ctime_nsec() as u64);
        }
    }
    // An index that was made without FFmpeg lacks the lengths of videos.
    if files.format == Format::Files {
        stamp.number(loader_format::ffmpeg::get().is_some().into());
    }
    match &files.split {
        Some(Split::One(split)) => name.bytes(split),
        Some(Split::All) => name.bytes("all"),
        None => &mut name,
    };
    Ok((name.finish(), stamp.finish().to_string()))
}

/// Returns the manifest of an index that is whole, and was made from the files as they are now.
fn current(folder: &Path, stamp: &str) -> Option<Manifest> {
    // Another process may begin to replace the index in between.
    let has_stamp = || fs::read_to_string(folder.join(STAMP)).ok().filter(|found| found == stamp);
    has_stamp()?;
    let manifest = source::manifest_in(&Location::Local(folder.into())).ok()??;
    has_stamp()?;
    let has_files =
        |name: &String| folder.join(name).is_file() && folder.join(name.clone() + SUFFIX).is_file();
    manifest.shards.iter().all(|shard| has_files(&shard.name)).then_some(manifest)
}

/// Waits until no other process is indexing the same files. The lock ends with its process, however that ends.
fn lock(folder: &Path) -> Result<File> {
    let path = folder.with_extension("lock");
    let file = File::create(&path).map_err(|cause| Error::io("create", path.display(), cause))?;
    // Where files cannot be locked, the pack's own lock still keeps a second writer out.
    while matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) {
        interrupt::sleep(Duration::from_millis(50))?;
    }
    Ok(file)
}

fn build(files: &Files, folder: &Path, stamp: &str, locator: &mut Locator) -> Result<Manifest> {
    let (named, split) = match files.format {
        Format::Files | Format::LeRobot => (Named::Folder(&files.root), files.split.clone()),
        _ => (
            Named::Files { root: &files.root, chosen: &files.named, training: &files.training },
            Some(Split::All),
        ),
    };
    let options = Options {
        format: Some(files.format),
        in_place: true,
        most_copied: Some(MOST_COPIED),
        split,
        overwrite: true,
        ..Options::default()
    };
    let progress = Logged::new(format!("{} is indexed once, in {}", files.root, folder.display()));
    let destination = Location::Local(folder.into());
    destination.join(STAMP).remove()?;
    let mut job = PackJob::of(&named, &destination, locator, options, &progress)?;
    job.settle(&progress).and_then(|()| job.finish(&progress)).inspect_err(|error| {
        // What was refused will not be gone on with, and may be large.
        if error.kind() == Kind::Usage {
            let _ = fs::remove_dir_all(folder);
        }
    })?;
    destination.join(STAMP).put(stamp.as_bytes(), true)?;
    current(folder, stamp)
        .ok_or_else(|| error!(Data, "the index in {destination} has vanished; open the dataset again"))
}

/// Returns the folder of the files' index and its manifest, and makes them if need be.
pub fn index(files: &Files, locator: &mut Locator) -> Result<(Location, Manifest)> {
    let (name, stamp) = identify(files)?;
    let folder = auto_index::folder()?.join(name.to_string());
    let mut manifest = current(&folder, &stamp).map(Ok).unwrap_or_else(|| {
        let _lock = lock(&folder)?;
        current(&folder, &stamp).map_or_else(|| build(files, &folder, &stamp, locator), Ok)
    })?;
    manifest.shards.iter_mut().for_each(|shard| shard.source = Some(files.root.public_name()));
    Ok((Location::Local(folder), manifest))
}
