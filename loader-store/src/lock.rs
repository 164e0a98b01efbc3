//! Keeps two writers out of one folder, on any store. Datasets, checkpoints and staging all use this lock.

use futures_util::{StreamExt, TryStreamExt, stream};
use loader_base::{Kind, Result, error, interrupt};

use super::lease::{self, Lease, LeaseFile, Observed};
use super::{Location, net};

/// The name of the exclusive lock's file. Shared locks and locks of parts add a dash and a name.
const LOCK: &str = ".shardline-lock";
const LEASES_WATCHED_AT_ONCE: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Exclusive,
    /// Allows other shared writers, any of which may write the same files with the same bytes.
    Shared,
    /// Allows the writers of parts with other numbers.
    Part(u64),
}

pub struct FolderLock {
    folder: Location,
    lease: Lease,
}

impl FolderLock {
    pub fn take(folder: &Location, access: Access) -> Result<Self> {
        let lock = Self::try_take(folder, access).map_err(|error| match folder.path() {
            Some(_) => error,
            None => error.at(format_args!("cannot write {folder}")),
        });
        lock?.ok_or_else(|| error!(Exists, "another process is writing to {folder}; wait for it to end"))
    }

    /// Takes the lock as soon as it is free.
    pub fn wait(folder: &Location, access: Access) -> Result<Self> {
        loop {
            match Self::take(folder, access) {
                Err(error) if error.kind() == Kind::Exists => interrupt::sleep(interrupt::SLICE)?,
                outcome => return outcome,
            }
        }
    }

    /// Takes the lock if it is free. Each writer puts its own lease down before it looks for those that rule it out, so of
    /// two rivals at least one sees the other.
    fn try_take(folder: &Location, access: Access) -> Result<Option<Self>> {
        let _net = net::lease();
        // Looking first disturbs no holder, and on a full disk the leases of the dead make room for ours.
        if folder.path().is_some() && !has_no_rival(folder, access)? {
            return Ok(None);
        }
        let name = match access {
            Access::Exclusive => LOCK.to_owned(),
            Access::Shared => format!("{LOCK}-{:032x}", loader_base::process::unique_number()),
            Access::Part(number) => format!("{LOCK}-{number}"),
        };
        let Some(lease) = Lease::take(LeaseFile(folder.join(name)))? else { return Ok(None) };
        if !has_no_rival(folder, access)? {
            return Ok(None);
        }
        let folder = match folder {
            Location::Remote(remote) => Location::Remote(remote.fenced(lease.fence())),
            Location::Local(path) => {
                lease.fence().guard(path);
                folder.clone()
            }
        };
        Ok(Some(Self { folder, lease }))
    }

    /// Returns the locked folder. Writes to it, and to paths that are joined to it, stop if the lock is lost.
    pub fn folder(&self) -> &Location {
        &self.folder
    }

    /// Asks the store whether the lock still holds, as a writer must before it publishes.
    pub fn confirm(&self) -> Result<()> {
        self.lease.confirm()
    }
}

/// Says whether no lease rules out this kind of access, and removes those that dead writers left.
fn has_no_rival(folder: &Location, access: Access) -> Result<bool> {
    let mut rivals = vec![LOCK.to_owned()];
    if access == Access::Exclusive {
        // A local folder that cannot be listed is reported by the first write to it.
        rivals = if folder.path().is_some() { folder.names().unwrap_or_default() } else { folder.names()? };
        rivals.retain(|name| name.starts_with(LOCK) && name != LOCK);
    }
    let is_free = |name: String| async move {
        let rival = LeaseFile(folder.join(&name));
        match lease::observe(&rival).await? {
            Observed::Held => Ok(false),
            Observed::Free => Ok(true),
            Observed::Abandoned(_) => rival.remove().await.map(|()| true),
        }
    };
    let watched = stream::iter(rivals).map(is_free).buffer_unordered(LEASES_WATCHED_AT_ONCE);
    net::block_on(watched.try_all(std::future::ready))
}
