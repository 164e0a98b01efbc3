//! The small file of a lease, with the same conditional writes in a folder as in a bucket.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use loader_base::{Error, Result};
use object_store::{PutMode, UpdateVersion};

use crate::remote::Written;
use crate::{Location, local, net};

const MAX_LEASE_BYTES: u64 = 4096;
const MAX_REREADS: usize = 4;
/// A writer that was suspended in the middle of an update is not waited for any longer than this.
const LONGEST_UPDATE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct LeaseFile(pub Location);

impl LeaseFile {
    /// Reads the lease, and reads it again if it seems to be damaged.
    pub async fn read(&self) -> Result<Option<(Bytes, UpdateVersion)>> {
        for _ in 0..MAX_REREADS {
            match self.read_once().await? {
                Some((bytes, _)) if super::Holder::decode(&bytes).is_none() => {}
                found => return Ok(found),
            }
        }
        self.read_once().await
    }

    async fn read_once(&self) -> Result<Option<(Bytes, UpdateVersion)>> {
        match self.0.clone() {
            Location::Remote(remote) => remote.read_versioned().await,
            Location::Local(path) => {
                let read = move || match File::open(&path).and_then(|file| contents(&file)) {
                    Ok(bytes) => Ok(Some((bytes.clone().into(), version_of(&bytes)))),
                    Err(cause) if is_gone(&cause) => Ok(None),
                    Err(cause) => Err(Error::io("read", path.display(), cause)),
                };
                net::blocking(read).await
            }
        }
    }

    pub async fn write(&self, bytes: Vec<u8>, mode: PutMode) -> Result<Written> {
        match self.0.clone() {
            Location::Remote(remote) => remote.put_if(bytes.into(), mode).await,
            Location::Local(path) => {
                let write = move || {
                    let done = match mode {
                        PutMode::Update(version) => update(&path, &bytes, &version),
                        PutMode::Create | PutMode::Overwrite => create(&path, &bytes),
                    };
                    match done {
                        Ok(true) => Ok(Written::Done),
                        Ok(false) => Ok(Written::Refused),
                        Err(cause) if is_gone(&cause) => Ok(Written::Refused),
                        Err(cause) => Err(Error::io("write", path.display(), cause)),
                    }
                };
                net::blocking(write).await
            }
        }
    }

    pub async fn remove(&self) -> Result<()> {
        match self.0.clone() {
            Location::Remote(remote) => remote.remove().await,
            Location::Local(path) => net::blocking(move || local::remove(&path)).await,
        }
    }
}

fn is_gone(cause: &io::Error) -> bool {
    cause.kind() == ErrorKind::NotFound || local::is_stale(cause)
}

/// Uses a lease's bytes as its version, because no two writes of a lease have the same bytes.
fn version_of(bytes: &[u8]) -> UpdateVersion {
    UpdateVersion { e_tag: Some(String::from_utf8_lossy(bytes).into_owned()), version: None }
}

fn contents(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_LEASE_BYTES).read_to_end(&mut bytes).map(|_| bytes)
}

/// Creates the file if it does not exist. That is exclusive between nodes on every shared file system, also where `flock`
/// is not.
fn create(path: &Path, bytes: &[u8]) -> io::Result<bool> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    match File::create_new(path) {
        Ok(mut file) => file.write_all(bytes).map(|()| true).inspect_err(|_| drop(fs::remove_file(path))),
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(cause) => Err(cause),
    }
}

/// Rewrites the file in place, which needs no free space. `flock` makes this one step for those that it reaches.
fn update(path: &Path, bytes: &[u8], expected: &UpdateVersion) -> io::Result<bool> {
    let (file, start) = (File::options().read(true).write(true).open(path)?, Instant::now());
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < LONGEST_UPDATE {
        std::thread::sleep(Duration::from_millis(1));
    }
    let updated = contents(&file).and_then(|old| {
        if version_of(&old) != *expected {
            return Ok(false);
        }
        file.write_all_at(bytes, 0)?;
        file.set_len(bytes.len() as u64).map(|()| true)
    });
    // A child that was forked meanwhile would keep the lock.
    let _ = file.unlock();
    updated
}
