//! Stops the writes of a holder whose lease may have been taken over.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Weak};
use std::time::Instant;

use loader_base::process::PerProcess;
use loader_base::sync::Mutex;
use loader_base::{Result, ensure, interrupt};

use super::LIFETIME;
use crate::failure::Failure;

type Fenced = Vec<(PathBuf, Weak<Fence>)>;

/// The local folders that this process has leases on. A path cannot carry its fence, as a remote location does.
static FOLDERS: LazyLock<PerProcess<Mutex<Fenced>>> = LazyLock::new(PerProcess::default);

/// Says whether a lease's holder may write. Each request that changes the store asks first.
pub struct Fence {
    /// The start of the last renewal, or the error if the lease has been lost.
    pub(super) renewed: Mutex<Result<Instant>>,
}

impl Fence {
    fn is_fresh(&self) -> Result<bool> {
        Ok(self.renewed.lock().clone()?.elapsed() < LIFETIME / 2)
    }

    pub(crate) fn check(&self) -> Result<(), Failure> {
        match self.is_fresh()? {
            true => Ok(()),
            false => Err(Failure::Transient("the lock on the folder could not be renewed".into())),
        }
    }

    /// Makes [`check_path`] ask this fence about all that is under a local folder.
    pub fn guard(self: &Arc<Self>, folder: &Path) {
        let folders = FOLDERS.get();
        let mut folders = folders.lock();
        folders.retain(|(_, fence)| fence.strong_count() > 0);
        folders.push((folder.into(), Arc::downgrade(self)));
    }
}

/// Returns once a local file may be replaced or removed, or fails if the lease on its folder is lost.
pub fn check_path(path: &Path) -> Result<()> {
    let guards =
        |(folder, fence): &(PathBuf, Weak<Fence>)| fence.upgrade().filter(|_| path.starts_with(folder));
    let fence = FOLDERS.get().lock().iter().rev().find_map(guards);
    let start = Instant::now();
    while fence.as_ref().map(|fence| fence.is_fresh()).transpose()? == Some(false) {
        ensure!(
            start.elapsed() < LIFETIME,
            Storage,
            "cannot write {}, since the lock on its folder could not be renewed; check the file system",
            path.display()
        );
        interrupt::sleep(interrupt::SLICE)?;
    }
    Ok(())
}
