//! Keeps two writers out of one folder, on any store.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::lease::{self, Lease, Observed};
use super::remote::Remote;
use super::{Location, net};
use crate::{Error, Result, error, interrupt, text};

/// The lock's file. Those of parts have a dash and a name after this.
const LOCK: &str = ".shardline-lock";
/// A holder that is leaving has the lock to itself for a moment.
const WAIT_FOR_LEAVER: Duration = Duration::from_millis(500);
const LEASES_WATCHED_AT_ONCE: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Exclusive,
    /// Beside other parts, any of which may write the same files with the same bytes.
    Shared,
    /// Beside the parts with other numbers.
    Part(u64),
}

pub struct FolderLock {
    folder: Location,
    lease: Option<Lease>,
    _files: Vec<LockFile>,
}

fn taken(folder: &Location) -> Error {
    error!(Exists, "another process is writing to {folder}; wait for it to end")
}

impl FolderLock {
    pub fn take(folder: &Location, access: Access) -> Result<Self> {
        let lock = match folder {
            Location::Local(path) => Self::take_local(path, access),
            Location::Remote(remote) => Self::take_remote(remote, access)
                .map_err(|error| error.at(format_args!("cannot write {folder}"))),
        };
        lock?.ok_or_else(|| taken(folder))
    }

    fn take_local(folder: &Path, access: Access) -> Result<Option<Self>> {
        fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder.display(), cause))?;
        let mut files = vec![LockFile::take(folder.join(LOCK), access != Access::Exclusive)?];
        if let Access::Part(number) = access {
            files.push(LockFile::take(folder.join(format!("{LOCK}-{number}")), false)?);
        }
        let files: Option<_> = files.into_iter().collect();
        Ok(files.map(|_files| Self { folder: Location::Local(folder.into()), lease: None, _files }))
    }

    /// Each writer puts its own lease down before it looks for those that rule it out, so of two rivals at least one
    /// sees the other.
    fn take_remote(folder: &Remote, access: Access) -> Result<Option<Self>> {
        let name = match access {
            Access::Exclusive => LOCK.to_owned(),
            Access::Shared => format!("{LOCK}-{:032x}", crate::process::unique_number()),
            Access::Part(number) => format!("{LOCK}-{number}"),
        };
        let Some(lease) = Lease::take(&folder.join(&name))? else { return Ok(None) };
        let rivals = match access {
            Access::Exclusive => {
                let files = net::block_on(folder.list(false))?;
                let names = files.iter().map(|file| text::name(&file.name).into_owned());
                names.filter(|name| name.starts_with(LOCK) && name != LOCK).collect()
            }
            Access::Shared | Access::Part(_) => vec![LOCK.to_owned()],
        };
        let is_free = |name: String| async move {
            let rival = folder.join(&name);
            match lease::observe(&rival).await? {
                Observed::Held => Ok(false),
                Observed::Free => Ok(true),
                Observed::Abandoned(_) => rival.remove().await.map(|()| true),
            }
        };
        let watched = stream::iter(rivals).map(is_free).buffer_unordered(LEASES_WATCHED_AT_ONCE);
        let are_free = net::block_on(watched.try_all(std::future::ready))?;
        let folder = Location::Remote(folder.fenced(lease.fence()));
        Ok(are_free.then_some(Self { folder, lease: Some(lease), _files: Vec::new() }))
    }

    /// The folder. Writes to it, and to what is joined to it, stop if the lock is lost.
    pub fn folder(&self) -> &Location {
        &self.folder
    }

    /// Asks the store whether the lock still holds, as a writer must before it publishes.
    pub fn confirm(&self) -> Result<()> {
        self.lease.iter().try_for_each(Lease::confirm)
    }
}

/// NFS shares a lock between nodes only if it is on a regular file that is open for writing.
struct LockFile {
    path: PathBuf,
    file: File,
    pid: u32,
}

impl LockFile {
    fn take(path: PathBuf, is_shared: bool) -> Result<Option<Self>> {
        let start = Instant::now();
        loop {
            let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
            let file = file.map_err(|cause| Error::io("write", path.display(), cause))?;
            match if is_shared { file.try_lock_shared() } else { file.try_lock() } {
                Err(TryLockError::WouldBlock) if start.elapsed() > WAIT_FOR_LEAVER => return Ok(None),
                Err(TryLockError::WouldBlock) => interrupt::sleep(interrupt::SLICE)?,
                Ok(()) if !is_at(&file, &path) => interrupt::check()?,
                Ok(()) => return Ok(Some(Self { path, file, pid: std::process::id() })),
                Err(TryLockError::Error(cause)) => {
                    log::warn!(
                        "{} cannot be locked ({cause}), so see to it that only one job writes there",
                        path.display()
                    );
                    return Ok(Some(Self { path, file, pid: std::process::id() }));
                }
            }
        }
    }
}

/// The last holder removes the file, and another may have opened it just before.
fn is_at(file: &File, path: &Path) -> bool {
    file.metadata().ok().zip(path.metadata().ok()).is_some_and(|(open, named)| open.ino() == named.ino())
}

impl Drop for LockFile {
    fn drop(&mut self) {
        if self.pid != std::process::id() {
            return;
        }
        // A forked child may keep the file open, and with it a lock that was not given up.
        let _ = self.file.unlock();
        if !matches!(self.file.try_lock(), Err(TryLockError::WouldBlock)) && is_at(&self.file, &self.path) {
            let _ = fs::remove_file(&self.path);
        }
        let _ = self.file.unlock();
    }
}
