//! Brings a checkpoint's files into one folder for a rank. The ranks of a node fetch each file once between them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use loader_base::{Result, ensure, parallel, text};
use loader_store::{Access, FolderLock, Location, local};

use super::name::Name;
use super::record::{RankPart, SavedFile};
use super::staging::RunFolder;
use super::transfer::{self, retry_if_damaged};
use super::{Place, loss_as_damage};

const FILES_AT_ONCE: usize = 4;

/// A file, and the rank that saved it.
type WantedFile<'a> = (u64, &'a SavedFile);

/// Returns the files of a rank's folder, by their names there.
///
/// Where ranks saved different files of one name, a rank gets its own if the world is as it was. Otherwise none of them is
/// this rank's, so it gets them all, each in a folder that names its rank.
fn files_for(parts: &[RankPart], rank: u64, world_size: u64) -> BTreeMap<String, WantedFile<'_>> {
    let is_same_world = parts.len() as u64 == world_size;
    let all = || parts.iter().flat_map(|part| part.files.iter().map(|file| (part.rank, file)));
    let (mut chosen, mut differing) = (BTreeMap::new(), BTreeSet::new());
    for (saver, file) in all() {
        let first = chosen.entry(file.name.0.clone()).or_insert((saver, file));
        if is_same_world && saver == rank {
            *first = (rank, file);
        } else if !is_same_world && first.1 != file {
            differing.insert(&file.name.0);
        }
    }
    for (saver, file) in all().filter(|(_, file)| differing.contains(&file.name.0)) {
        chosen.remove(&file.name.0);
        chosen.insert(format!("saved-by-rank-{saver}/{}", file.name.0), (saver, file));
    }
    if rank == 0 && !differing.is_empty() {
        log::warn!(
            "{} ranks saved different files called {}, so these {world_size} find them under saved-by-rank-0/, \
             saved-by-rank-1/ and so on",
            parts.len(),
            text::first_few(differing)
        );
    }
    chosen
}

/// Returns the loader's state for a rank, if the checkpoint has one.
pub fn state_for(parts: &[RankPart], rank: u64, world_size: u64) -> Result<Option<String>> {
    let first = parts[0].state.as_ref();
    let is_shared = parts.iter().all(|part| part.state.is_none() || part.state.as_ref() == first);
    ensure!(
        is_shared || parts.len() as u64 == world_size,
        Usage,
        "each of {} ranks saved a loader state of its own, which {world_size} ranks cannot go on from; use as many \
         ranks, or start the data again with loader=False",
        parts.len()
    );
    Ok(parts.get(rank as usize).and_then(|part| part.state.as_ref()).or(first).cloned())
}

pub struct Fetch<'a> {
    pub place: &'a Place,
    pub folder: &'a RunFolder,
    pub name: Name,
}

impl Fetch<'_> {
    fn staged(&self, run: &RunFolder, (rank, file): WantedFile<'_>) -> Location {
        Location::Local(run.files(self.name, rank).join(&file.name.0))
    }

    fn is_here(&self, wanted: WantedFile<'_>) -> bool {
        transfer::matches_checksum(&self.staged(self.folder, wanted), wanted.1)
    }

    /// Fetches a file from another run's staging if an intact copy is there, and otherwise from the destination.
    fn bring(&self, wanted: WantedFile<'_>) -> Result<()> {
        // Another rank may have fetched the file meanwhile, and may be linking to it now.
        if self.is_here(wanted) {
            return Ok(());
        }
        let (own, (rank, file)) = (self.staged(self.folder, wanted), wanted);
        for run in self.place.staging.runs().iter().filter(|run| run.0 != self.folder.0) {
            if self.staged(run, wanted).duplicate(&own, false).is_ok() && self.is_here(wanted) {
                return Ok(());
            }
        }
        let stored = self.place.destination.files(self.name, rank).join(&file.name.0);
        retry_if_damaged(|| transfer::copy(&stored, &own, file, |_| Ok(()))).map_err(loss_as_damage)
    }

    pub fn folder_for(&self, parts: &[RankPart], rank: u64, world_size: u64) -> Result<PathBuf> {
        let wanted = files_for(parts, rank, world_size);
        let lacking =
            parallel::map(wanted.values(), FILES_AT_ONCE, |&it| Ok((!self.is_here(it)).then_some(it)))?;
        let lock = FolderLock::wait(&Location::Local(self.folder.0.join("fetching")), Access::Exclusive)?;
        // What earlier runs left of other checkpoints must not keep this one from fitting.
        if self.folder.free_bytes() / 2 < lacking.iter().flatten().map(|(_, file)| file.size).sum() {
            self.place.staging.ended().for_each(|(run, _lock)| run.remove_where(|&name| name != self.name));
        }
        parallel::map(lacking.into_iter().flatten(), FILES_AT_ONCE, |it| self.bring(it))?;
        drop(lock);

        let folder = self.folder.0.join(format!("{}/restored-{rank}", self.name));
        let _ = fs::remove_dir_all(&folder);
        local::create_folder(&folder)?;
        for (name, it) in wanted {
            self.staged(self.folder, it).duplicate(&Location::Local(folder.join(name)), false)?;
        }
        Ok(folder)
    }
}
