//! The folder that a dataset is written to. Wherever the writing stops, the folder opens as the old
//! dataset, as the new one, or not at all.
//!
//! A new folder holds a marker until its manifest is written. Beside an old dataset, shards are
//! written under hidden names; the manifest switches to those, the shards then also get their usual
//! names, and the manifest switches back. Marker and hidden names both carry the plan's digest, which
//! is how a second run knows what it may keep.

use std::fs::{self, File, TryLockError};

use foldhash::HashSet;

use super::index::stored;
use super::shard::{ShardFile, index_of};
use crate::dataset::source;
use crate::format::Digest;
use crate::format::index::{SUFFIX, Summary};
use crate::format::manifest::{self, Listing, Manifest, UNFINISHED};
use crate::store::{Location, local};
use crate::{Error, Result, ensure, error, parallel, text};

const STAGED: &str = ".shardline-new-";

#[derive(Clone, Copy)]
pub struct WriteMode {
    pub overwrite: bool,
    pub sync: bool,
    /// Whether other processes are writing other shards of the same plan.
    pub shared: bool,
    /// Whether they have written them all, so that nothing here may be thrown away.
    pub finishing: bool,
}

pub struct Destination {
    folder: Location,
    mode: WriteMode,
    plan: Digest,
    /// Whether there is an old dataset to keep whole.
    replacing: bool,
    /// The files that were there at the start.
    found: HashSet<String>,
    _lock: Option<File>,
}

fn shard_name(number: usize) -> String {
    format!("shard-{number:06}.tar")
}

/// Whether we would give this name to a shard or an index.
fn is_shard_name(name: &str) -> bool {
    let number = name
        .strip_suffix(SUFFIX)
        .unwrap_or(name)
        .strip_prefix("shard-")
        .and_then(|rest| rest.strip_suffix(".tar"));
    number.is_some_and(|number| number.len() >= 6 && number.bytes().all(|byte| byte.is_ascii_digit()))
}

/// The names in a folder, hidden ones too.
fn names(folder: &Location) -> Result<HashSet<String>> {
    let Some(path) = folder.path() else {
        return Ok(folder.list(false)?.iter().map(|file| text::name(&file.name).into_owned()).collect());
    };
    ensure!(!path.is_file(), Usage, "{folder} is a file; name a folder for the shards");
    match fs::read_dir(path) {
        Ok(entries) => {
            Ok(entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
        }
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(HashSet::default()),
        Err(cause) => Err(Error::io("list", folder, cause)),
    }
}

/// Whether these files are a dataset, which is an error without leave to replace it.
fn holds_dataset(folder: &Location, found: &HashSet<String>, overwrite: bool) -> Result<bool> {
    let unfinished = |name: &str| found.contains(UNFINISHED) && is_shard_name(name);
    let tars =
        found.iter().any(|name| source::is_shard_name(name) && !name.starts_with('.') && !unfinished(name));
    let holds = tars || found.contains(manifest::NAME);
    ensure!(
        !holds || overwrite,
        Exists,
        "{folder} already holds a dataset; choose another folder, or replace it with --overwrite"
    );
    Ok(holds)
}

fn lock(folder: &Location, shared: bool) -> Result<Option<File>> {
    let Some(path) = folder.path() else { return Ok(None) };
    let file = fs::create_dir_all(path)
        .and_then(|()| File::open(path))
        .map_err(|cause| Error::io("create", folder, cause))?;
    match if shared { file.try_lock_shared() } else { file.try_lock() } {
        Err(TryLockError::WouldBlock) => {
            Err(error!(Exists, "another process is writing to {folder}; wait for it to end"))
        }
        // Some network file systems have no locks.
        _ => Ok(Some(file)),
    }
}

impl Destination {
    /// Fails as [`begin`](Self::begin) would, before any time is spent on a plan.
    pub fn check(folder: &Location, overwrite: bool) -> Result<()> {
        holds_dataset(folder, &names(folder)?, overwrite).map(drop)
    }

    pub fn begin(folder: &Location, plan: Digest, mode: WriteMode) -> Result<Self> {
        let _lock = lock(folder, mode.shared)?;
        let found = names(folder)?;
        let replacing = holds_dataset(folder, &found, mode.overwrite)?;
        let mut this = Self { folder: folder.clone(), mode, plan, replacing, found, _lock };
        if !mode.shared {
            this.remove(|name| name.starts_with(local::TEMPORARY))?;
        }
        let marker = folder.join(UNFINISHED).read_if_present(4096)?;
        if !replacing && marker.as_deref() != Some(this.marker().as_bytes()) {
            ensure!(
                !(mode.shared || mode.finishing) || marker.is_none(),
                Exists,
                "{folder} holds parts made from other files or options; give every part and --finish the same ones, or empty it and start again"
            );
            ensure!(
                !mode.finishing,
                Data,
                "{folder} holds no parts; run the parts first, with the same options"
            );
            if !mode.shared {
                this.remove(is_shard_name)?;
            }
            this.found.retain(|name| !is_shard_name(name));
            folder.join(UNFINISHED).put(this.marker().as_bytes(), mode.sync)?;
        }
        Ok(this)
    }

    fn marker(&self) -> String {
        format!("This dataset is still being written. Plan: {}\n", self.plan)
    }

    fn remove(&mut self, unwanted: impl Fn(&str) -> bool) -> Result<()> {
        let names: Vec<String> = self.found.extract_if(|name| unwanted(name)).collect();
        parallel::map(names, parallel::io_threads(), |name| self.folder.join(name).remove()).map(drop)
    }

    /// The name that a shard is first written under.
    fn first_name(&self, number: usize) -> String {
        if self.replacing {
            format!("{STAGED}{}-{}", self.plan, shard_name(number))
        } else {
            shard_name(number)
        }
    }

    /// A shard that an earlier run of the same plan finished.
    pub fn finished(&self, number: usize) -> Result<Option<Summary>> {
        let name = self.first_name(number);
        if !self.found.contains(&format!("{name}{SUFFIX}")) {
            return Ok(None);
        }
        let shard = self.folder.join(name);
        let size = shard.size()?;
        Ok(stored(&index_of(&shard))?.filter(|summary| Some(summary.size) == size))
    }

    pub fn create(&self, number: usize) -> Result<ShardFile> {
        ShardFile::create(self.location(number), self.mode.sync)
    }

    pub fn location(&self, number: usize) -> Location {
        self.folder.join(self.first_name(number))
    }

    pub fn publish(mut self, shards: &[Summary], classes: Option<Vec<String>>) -> Result<Manifest> {
        let (folder, sync) = (self.folder.clone(), self.mode.sync);
        let switch = |name: &dyn Fn(usize) -> String| {
            let listings =
                shards.iter().enumerate().map(|(number, &shard)| Listing::new(name(number), shard));
            let manifest = Manifest::new(listings.collect(), classes.clone());
            folder.join(manifest::NAME).put(&manifest.encode(), sync).map(|()| manifest)
        };
        let old = folder.join(manifest::NAME).read_if_present(manifest::MAX_SIZE)?;
        let old = old.and_then(|bytes| Manifest::decode(&bytes).ok()).map_or(Vec::new(), |old| old.shards);
        if self.replacing {
            switch(&|number| self.first_name(number))?;
            folder.join(UNFINISHED).put(self.marker().as_bytes(), sync)?;
            parallel::map(0..shards.len(), parallel::io_threads(), |number| {
                let (from, to) = (folder.join(self.first_name(number)), folder.join(shard_name(number)));
                from.duplicate(&to, sync).and_then(|()| index_of(&from).duplicate(&index_of(&to), sync))
            })?;
        }
        let manifest = switch(&shard_name)?;

        let with_index = |shard: &Listing| [format!("{}{SUFFIX}", shard.name), shard.name.clone()];
        let [old, new] =
            [&old, &manifest.shards].map(|shards| shards.iter().flat_map(with_index).collect::<HashSet<_>>());
        self.found = names(&folder)?;
        self.remove(|name| {
            let ours = name.starts_with(STAGED) || name.starts_with(local::TEMPORARY) || is_shard_name(name);
            (ours || old.contains(name)) && !new.contains(name)
        })?;
        folder.join(UNFINISHED).remove()?;
        Ok(manifest)
    }

    /// Removes the first `count` shards, for a writer that cannot resume.
    pub fn abandon(mut self, count: usize) -> Result<()> {
        let written =
            (0..count).flat_map(|number| [self.first_name(number), self.first_name(number) + SUFFIX]);
        self.found = written.collect();
        self.remove(|_| true)?;
        if self.replacing { Ok(()) } else { self.folder.join(UNFINISHED).remove() }
    }
}
