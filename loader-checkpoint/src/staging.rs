//! The local disk. Each run has a folder there, which no other process changes while the run holds its lock.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use loader_base::{Error, Result, ensure, error};
use loader_store::{Access, FolderLock, Location, local};
use serde::{Deserialize, Serialize};

use super::name::{Name, RunId, folder_of};
use super::record::{self, FileName, RankPart, SavedFile};
use super::transfer;

const SEAL: &str = "seal";

/// The staging of one destination.
#[derive(Clone)]
pub struct Staging(PathBuf);

/// One run's folder.
#[derive(Clone)]
pub struct RunFolder(pub PathBuf);

/// A file that records that a rank has written all its files.
#[derive(Serialize, Deserialize)]
struct Seal {
    part: RankPart,
    /// The boot in which the files were written, if they have no checksums yet. They can be trusted only in that boot.
    unchecked_in: Option<String>,
    /// When each file was last written.
    changed: Vec<i64>,
}

fn boot() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

fn entries<T>(folder: &Path, parse: impl Fn(&str) -> Option<T>) -> Vec<T> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    found.filter_map(|entry| parse(entry.file_name().to_str()?)).collect()
}

/// Adds the files under a folder to `files`, including hidden ones: torch.distributed.checkpoint writes one.
fn add_files(folder: &Path, prefix: &str, files: &mut Vec<(SavedFile, i64)>) -> Result<()> {
    let failed = |cause| Error::io("list", folder.display(), cause);
    for entry in fs::read_dir(folder).map_err(failed)? {
        let path = entry.map_err(failed)?.path();
        let Some(own) = path.file_name().and_then(|name| name.to_str()) else {
            return Err(error!(Usage, "the name of {} is not UTF-8", path.display()));
        };
        let name = format!("{prefix}{own}");
        let found = path.symlink_metadata().map_err(|cause| Error::io("read", path.display(), cause))?;
        ensure!(
            !found.is_symlink(),
            Usage,
            "{name} is a link, whose target may change before it is stored; copy it"
        );
        if found.is_dir() {
            add_files(&path, &format!("{name}/"), files)?;
        } else {
            let name = FileName::try_from(name).map_err(|reason| error!(Usage, "{reason}"))?;
            files.push((SavedFile { name, size: found.len(), crc32c: 0 }, local::changed(&found)));
        }
    }
    Ok(())
}

impl Staging {
    pub fn new(folder: &Path, destination: &Location) -> Result<Self> {
        let hash = xxhash_rust::xxh3::xxh3_64(destination.identity().as_bytes());
        let own = folder.join(format!("shardline-{hash:016x}"));
        local::create_folder(&own).map(|()| Self(own))
    }

    /// Returns the file by which the ranks of a node tell each other that a loader is short of data.
    pub fn signal(&self) -> PathBuf {
        self.0.join("short-of-data")
    }

    pub fn runs(&self) -> Vec<RunFolder> {
        entries(&self.0, |name| RunId::parse(name).map(|_| RunFolder(self.0.join(name))))
    }

    /// Locks a run's folder and then creates it. In that order, nobody mistakes the run for one that has ended.
    pub fn enter(&self, run: RunId) -> Result<(RunFolder, FolderLock)> {
        let folder = RunFolder(self.0.join(run.to_string()));
        let lock = FolderLock::wait(&Location::Local(folder.locks()), Access::Shared)?;
        local::create_folder(&folder.0).map(|()| (folder, lock))
    }

    /// Locks and returns each run that has ended, unless another process is already cleaning it up.
    pub fn ended(&self) -> impl Iterator<Item = (RunFolder, FolderLock)> {
        self.runs().into_iter().filter_map(|run| {
            let lock = FolderLock::take(&Location::Local(run.locks()), Access::Exclusive).ok()?;
            Some((run, lock))
        })
    }

    pub fn remove_ended(&self) {
        for (run, lock) in self.ended() {
            let _ = fs::remove_dir_all(&run.0);
            drop(lock);
            let _ = fs::remove_dir(run.locks());
        }
    }
}

impl RunFolder {
    /// Returns the folder of the ranks' locks, which is removed after the run's own folder.
    fn locks(&self) -> PathBuf {
        self.0.with_extension("locks")
    }

    pub fn files(&self, name: Name, rank: u64) -> PathBuf {
        self.0.join(folder_of(name, rank))
    }

    fn seal_of(&self, name: Name, rank: u64) -> PathBuf {
        self.files(name, rank).with_extension(SEAL)
    }

    pub fn free_bytes(&self) -> u64 {
        rustix::fs::statvfs(&self.0).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Returns each checkpoint and rank whose files were all written.
    pub fn sealed(&self) -> Vec<(Name, u64)> {
        let rank_of =
            |file: &str| file.strip_prefix("rank-")?.strip_suffix(SEAL)?.strip_suffix('.')?.parse().ok();
        let ranks = |name: Name| {
            entries(&self.0.join(name.to_string()), rank_of).into_iter().map(move |it| (name, it))
        };
        entries(&self.0, Name::parse).into_iter().flat_map(ranks).collect()
    }

    /// Records a part's files, and returns their total size. It does not read them, since the trainer is waiting.
    pub fn seal(&self, name: Name, mut part: RankPart) -> Result<u64> {
        let mut found = Vec::new();
        add_files(&self.files(name, part.rank), "", &mut found)?;
        let (files, changed) = found.into_iter().unzip();
        part.files = files;
        let (size, path) = (part.files.iter().map(|file| file.size).sum(), self.seal_of(name, part.rank));
        let unchecked_in = Some(boot().unwrap_or_else(|| std::process::id().to_string()));
        record::write(&Location::Local(path), &Seal { part, changed, unchecked_in }, false).map(|()| size)
    }

    /// Returns a sealed part with checksums, which reveal damage from a power cut. `is_own` means that this process
    /// sealed it.
    pub fn checksummed(&self, name: Name, rank: u64, is_own: bool) -> Result<RankPart> {
        let seal = Location::Local(self.seal_of(name, rank));
        let Seal { mut part, changed, unchecked_in } = record::read(&seal)?;
        if unchecked_in.is_none() {
            return Ok(part);
        }
        ensure!(is_own || unchecked_in == boot(), Data, "the machine stopped before its files had checksums");
        for (file, &changed) in part.files.iter_mut().zip(&changed) {
            let path = self.files(name, rank).join(&file.name.0);
            let (size, crc32c) = transfer::scan(&Location::Local(path.clone()), |_| Ok(()))?;
            let (shown, (_, found)) = (path.display(), local::open(&path)?);
            ensure!(
                size == file.size && local::changed(&found) == changed,
                Data,
                "{shown} changed after it was saved; finish each file inside the with block"
            );
            file.crc32c = crc32c;
        }
        record::write(&seal, &Seal { part: part.clone(), changed, unchecked_in: None }, true).map(|()| part)
    }

    /// Fails if a file has appeared or changed its size since the part was sealed.
    pub fn check_complete(&self, name: Name, part: &RankPart) -> Result<()> {
        let mut found = Vec::new();
        // Staging may have been emptied meanwhile, which says nothing about the part.
        let _ = add_files(&self.files(name, part.rank), "", &mut found);
        let sizes: BTreeMap<_, _> = part.files.iter().map(|file| (&file.name, file.size)).collect();
        let late = found.iter().find(|(file, _)| sizes.get(&file.name) != Some(&file.size));
        late.map_or(Ok(()), |(file, _)| {
            Err(error!(
                Data,
                "{} was written after its save had ended; finish each file inside the with block, or hand the \
                 writer's future to finish_after",
                file.name.0
            ))
        })
    }

    /// Returns the name of a file in a part's folder that the part does not list.
    pub fn unlisted_file(&self, name: Name, part: &RankPart) -> Option<String> {
        let mut found = Vec::new();
        add_files(&self.files(name, part.rank), "", &mut found).ok()?;
        let listed: BTreeSet<_> = part.files.iter().map(|file| &file.name).collect();
        found.into_iter().map(|(file, _)| file.name).find(|name| !listed.contains(name)).map(|name| name.0)
    }

    /// Removes a rank's folder of restored files, and the files that it links to.
    pub fn remove_restored(&self, name: Name, rank: u64) {
        let folder = self.0.join(name.to_string());
        let own = format!("restored-{rank}");
        for entry in entries(&folder, |it| (it == own || it.starts_with("rank-")).then(|| it.to_owned())) {
            let _ = fs::remove_dir_all(folder.join(entry));
        }
    }

    /// Removes the seal of a stored part. Its files stay, so that a restore need not download them.
    pub fn unseal(&self, name: Name, rank: u64) {
        let _ = fs::remove_file(self.seal_of(name, rank));
    }

    /// Removes a part. Errors are ignored, since leftover files only take space until the run has ended.
    pub fn remove_part(&self, name: Name, rank: u64) {
        self.unseal(name, rank);
        let _ = fs::remove_dir_all(self.files(name, rank));
    }

    /// Removes every rank's files of these checkpoints.
    pub fn remove_where(&self, is_unwanted: impl Fn(&Name) -> bool) {
        for name in entries(&self.0, Name::parse).into_iter().filter(is_unwanted) {
            let _ = fs::remove_dir_all(self.0.join(name.to_string()));
        }
    }
}
