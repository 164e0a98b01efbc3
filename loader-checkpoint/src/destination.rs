//! Where checkpoints are durable.
//!
//! A rank lists its files in `parts/`, copies them, and marks its part as done. Whoever then sees all parts done writes
//! the record, by which alone a checkpoint exists. Removal goes the other way, and takes only what a part lists.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use loader_base::{Error, Kind, Result, ensure, error, parallel, text};
use loader_store::{Access, FolderLock, Listed, Location, if_found, local};

use super::name::{Name, RunId, folder_of};
use super::record::{self, RankPart};
use super::transfer;

/// Two copies at a time keep the network busy between files. More would take longer to yield to the loaders.
const FILES_AT_ONCE: usize = 2;
const LIST: &str = "jsonl";
const DONE: &str = "done";
/// The file that names the run that last took the lock.
const LATEST_RUN: &str = "latest-run";

#[derive(Clone)]
pub struct Destination(pub Location);

/// A file in `parts/`.
struct PartMarker {
    name: Name,
    rank: u64,
    is_done: bool,
}

impl PartMarker {
    fn parse(text: &str) -> Option<Self> {
        let (name, rest) = text.split_once(".rank-")?;
        let (rank, kind) = rest.split_once('.').filter(|(_, kind)| [LIST, DONE].contains(kind))?;
        Some(Self { name: Name::parse(name)?, rank: rank.parse().ok()?, is_done: kind == DONE })
    }
}

impl Destination {
    fn record(&self, name: Name) -> Location {
        self.0.join(format!("records/{name}.{LIST}"))
    }

    fn mark(&self, name: Name, rank: u64, kind: &str) -> Location {
        self.0.join(format!("parts/{name}.rank-{rank}.{kind}"))
    }

    pub fn files(&self, name: Name, rank: u64) -> Location {
        self.0.join(folder_of(name, rank))
    }

    fn file_names(&self, folder: &str) -> Result<Vec<String>> {
        let folder = self.0.join(folder);
        let files = match folder.path() {
            Some(path) => present_files(path)?,
            None => folder.list(false)?,
        };
        Ok(files.iter().map(|file| text::name(&file.name).into_owned()).collect())
    }

    fn marks(&self) -> Result<Vec<PartMarker>> {
        Ok(self.file_names("parts")?.iter().filter_map(|file| PartMarker::parse(file)).collect())
    }

    /// Returns the checkpoints that exist, newest first.
    pub fn whole(&self) -> Result<Vec<Name>> {
        let parse = |file: &String| Name::parse(file.strip_suffix(LIST)?.strip_suffix('.')?);
        let names: BTreeSet<Name> = self.file_names("records")?.iter().filter_map(parse).collect();
        Ok(names.into_iter().rev().collect())
    }

    /// Returns the checkpoints that any rank has begun to copy.
    pub fn begun(&self) -> Result<BTreeSet<Name>> {
        Ok(self.marks()?.iter().map(|mark| mark.name).collect())
    }

    pub fn latest_run(&self) -> Result<Option<RunId>> {
        let text = self.0.join(LATEST_RUN).read_if_present(256)?.unwrap_or_default();
        Ok(RunId::parse(text::name(&text).trim()))
    }

    /// Takes the lock for a run that knows of no checkpoint after `known`.
    pub fn claim(&self, run: RunId, known: Option<Name>) -> Result<FolderLock> {
        let lock = FolderLock::take(&self.0, Access::Exclusive)?;
        let unknown = self.whole()?.into_iter().find(|it| it.run != run && Some(*it) > known);
        unknown.map_or(Ok(()), |name| Err(self.rival_error(name)))?;
        self.refuse_rival(run, &self.whole()?)?;
        lock.folder().join(LATEST_RUN).put(format!("{run}\n").as_bytes(), true).map(|()| lock)
    }

    /// Refuses to go on beside checkpoints of another job that would count as newer than ours.
    pub fn refuse_rival(&self, own: RunId, whole: &[Name]) -> Result<()> {
        let rival = whole.iter().find(|other| other.run != own && other.run.number >= own.number);
        rival.map_or(Ok(()), |&name| Err(self.rival_error(name)))
    }

    fn rival_error(&self, name: Name) -> Error {
        error!(
            Exists,
            "another job has saved step {} to {} since this one started; start again to go on from that, or name \
             another destination",
            name.step,
            self.0
        )
    }

    /// Withdraws a checkpoint, because this rank wrote files that its part does not list.
    pub fn retract(&self, name: Name, rank: u64) -> Result<()> {
        self.mark(name, rank, DONE).remove()?;
        self.record(name).remove()
    }

    pub fn parts(&self, name: Name) -> Result<Vec<RankPart>> {
        record::read(&self.record(name))
    }

    pub fn ranks_done(&self, name: Name) -> Result<Vec<u64>> {
        Ok(self.marks()?.iter().filter(|it| it.name == name && it.is_done).map(|it| it.rank).collect())
    }

    /// Copies a part's files. It counts only once it is [marked as done](Self::mark_done).
    pub fn store(
        &self,
        name: Name,
        part: &RankPart,
        from: &Location,
        admit: impl Fn(usize) -> Result<()> + Sync,
    ) -> Result<()> {
        record::write(&self.mark(name, part.rank, LIST), part, true)?;
        let to = self.files(name, part.rank);
        parallel::map(&part.files, FILES_AT_ONCE, |file| {
            transfer::copy(&from.join(&file.name.0), &to.join(&file.name.0), file, &admit)
        })
        .map(drop)
    }

    pub fn mark_done(&self, name: Name, rank: u64) -> Result<()> {
        self.mark(name, rank, DONE).put(b"done\n", true)
    }

    /// Writes the record if every rank is done, and says whether it did. Ranks that race write the same bytes.
    pub fn commit(&self, name: Name) -> Result<bool> {
        let Some(parts) = self.finished_parts(name)? else { return Ok(false) };
        let has_files = parts.iter().any(|part| !part.files.is_empty());
        ensure!(has_files, Data, "no rank wrote a file into the folder that save gave it");
        record::write(&self.record(name), &parts, true).map(|()| true)
    }

    /// Returns every rank's part, or `None` if a part is not done or a faster rank has pruned it.
    fn finished_parts(&self, name: Name) -> Result<Option<Vec<RankPart>>> {
        let read = |rank| if_found(record::read::<RankPart>(&self.mark(name, rank, LIST)));
        let done = self.ranks_done(name)?;
        let any = done.first().map(|&rank| read(rank)).transpose()?.flatten();
        let Some(any) = any.filter(|any| done.len() as u64 >= any.world_size) else { return Ok(None) };
        Ok(parallel::map(0..any.world_size, parallel::io_threads(), read)?.into_iter().collect())
    }

    /// Removes all but the newest `keep`, and the parts of saves that those have overtaken. The `damaged`
    /// do not count.
    pub fn prune(&self, keep: usize, damaged: &[Name]) -> Result<()> {
        let whole = self.whole()?;
        let last_kept =
            (0..whole.len()).filter(|&at| !damaged.contains(&whole[at])).nth(keep.saturating_sub(1));
        let (kept, old) = whole.split_at(last_kept.map_or(whole.len(), |at| at + 1));
        self.remove(old, |name| kept.first().is_some_and(|newest| name < newest) && !kept.contains(name))
    }

    /// Removes every checkpoint, whole or not.
    pub fn clear(&self) -> Result<()> {
        self.remove(&self.whole()?, |_| true)?;
        self.0.join(LATEST_RUN).remove()?;
        self.0.path().inspect(|folder| remove_empty(folder));
        Ok(())
    }

    fn remove(&self, records: &[Name], is_unwanted: impl Fn(&Name) -> bool) -> Result<()> {
        records.iter().try_for_each(|&name| self.record(name).remove())?;
        let mut unwanted = self.marks()?;
        unwanted.retain(|mark| !mark.is_done && is_unwanted(&mark.name));
        parallel::map(&unwanted, parallel::io_threads(), |mark| self.remove_part(mark.name, mark.rank))?;
        for mark in unwanted {
            self.0.join(mark.name.to_string()).path().inspect(|folder| remove_empty(folder));
        }
        Ok(())
    }

    fn remove_part(&self, name: Name, rank: u64) -> Result<()> {
        let (list, folder) = (self.mark(name, rank, LIST), self.files(name, rank));
        self.mark(name, rank, DONE).remove()?;
        match record::read::<RankPart>(&list) {
            Ok(part) => part.files.iter().try_for_each(|file| folder.join(&file.name.0).remove())?,
            Err(error) if error.kind() == Kind::Data => {
                log::warn!("{error}, so the files in {folder} are left there")
            }
            // Another rank has removed it.
            Err(error) if error.kind() == Kind::NotFound => {}
            Err(error) => return Err(error),
        }
        list.remove()
    }
}

/// Lists a folder's files. A folder that is not there is empty, as in a store. A file that another rank prunes meanwhile is
/// left out.
fn present_files(folder: &Path) -> Result<Vec<Listed>> {
    let tree = if_found(local::walk(folder, false))?.unwrap_or_default();
    match tree.faults.into_iter().find(|fault| fault.kind() != Kind::NotFound) {
        Some(fault) => Err(fault),
        None => Ok(tree.files),
    }
}

/// Removes the folders that hold nothing, or only what a killed copy left.
fn remove_empty(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove_empty(&entry.path());
        } else if entry.file_name().to_string_lossy().starts_with(local::TEMPORARY) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let _ = fs::remove_dir(folder);
}
