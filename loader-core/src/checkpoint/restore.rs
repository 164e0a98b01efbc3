//! Brings a checkpoint's files into one folder for a rank. The ranks of a node fetch each file once between them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;

use super::name::Name;
use super::record::{Part, SavedFile};
use super::staging::{RunFolder, create_folder, wait_for_lock};
use super::transfer::{self, patiently};
use super::{Place, loss_as_damage};
use crate::store::Location;
use crate::{Result, parallel, text};

const FILES_AT_ONCE: usize = 4;

/// A file, and the rank that saved it.
type Wanted<'a> = (u64, &'a SavedFile);

/// One file of each name. Where ranks saved the same name, a rank gets its own if the world is as it was.
fn files_for(parts: &[Part], rank: u64, world_size: u64) -> Vec<Wanted<'_>> {
    let is_same_world = parts.len() as u64 == world_size;
    let (mut chosen, mut differing) = (BTreeMap::new(), Vec::new());
    for part in parts {
        for file in &part.files {
            let first = chosen.entry(&file.name).or_insert((part.rank, file));
            if is_same_world && part.rank == rank {
                *first = (rank, file);
            } else if !is_same_world && first.1 != file && !differing.contains(&&file.name.0) {
                differing.push(&file.name.0);
            }
        }
    }
    if rank == 0 && !differing.is_empty() {
        log::warn!(
            "{} ranks saved different files called {}, and these {world_size} all get the lowest rank's",
            parts.len(),
            text::first_few(differing)
        );
    }
    chosen.into_values().collect()
}

pub struct Fetch<'a> {
    pub place: &'a Place,
    pub folder: &'a RunFolder,
    pub name: Name,
}

impl Fetch<'_> {
    fn staged(&self, run: &RunFolder, (rank, file): Wanted<'_>) -> Location {
        Location::Local(run.files(self.name, rank).join(&file.name.0))
    }

    fn is_here(&self, wanted: Wanted<'_>) -> bool {
        transfer::is_right(&self.staged(self.folder, wanted), wanted.1)
    }

    /// From any run's staging if it is there and right, and otherwise from the destination.
    fn bring(&self, wanted: Wanted<'_>) -> Result<()> {
        // Another rank may have brought it meanwhile, and be linking to it now.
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
        patiently(|| transfer::copy(&stored, &own, file, |_| Ok(()))).map_err(loss_as_damage)
    }

    pub fn folder_for(&self, parts: &[Part], rank: u64, world_size: u64) -> Result<PathBuf> {
        let wanted = files_for(parts, rank, world_size);
        let lacking = parallel::map(&wanted, FILES_AT_ONCE, |&it| Ok((!self.is_here(it)).then_some(it)))?;
        let lock = wait_for_lock(&self.folder.0.join("fetching"), File::try_lock)?;
        parallel::map(lacking.into_iter().flatten(), FILES_AT_ONCE, |it| self.bring(it))?;
        drop(lock);

        let folder = self.folder.0.join(format!("{}/restored-{rank}", self.name));
        let _ = fs::remove_dir_all(&folder);
        create_folder(&folder)?;
        for it in wanted {
            self.staged(self.folder, it).duplicate(&Location::Local(folder.join(&it.1.name.0)), false)?;
        }
        Ok(folder)
    }
}
