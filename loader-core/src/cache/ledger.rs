//! The cache's folder: how much it holds, who is using what, and what to drop.
//!
//! The file `ledger` holds the total size of the chunk files. Files grow only under its lock, after
//! the total has, so a crash can make it too high but never too low. Whoever finds the cache full
//! counts again. Each open dataset also holds a shared lock on one byte of it, as a claim.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::chunk::{PAGE, TABLE};
use super::lock::{self, Unlocking};
use crate::format::{Digest, array};

const CHUNK_SUFFIX: &str = "pages";
/// A claimed file that nobody has read for this long belongs to a share that has moved elsewhere.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub struct Folder {
    pub root: PathBuf,
    shared: bool,
}

/// One chunk file.
pub struct Stored {
    path: PathBuf,
    pub dataset: Digest,
    pub size: u64,
    pub used: SystemTime,
    pub claimed: bool,
}

fn claim_byte(dataset: Digest) -> Range<u64> {
    let at = 1 + (dataset.0 as u64 >> 8);
    at..at + 1
}

impl Folder {
    /// Our own folder inside the user's. Nothing outside it is ever touched.
    pub fn new(directory: &Path) -> Self {
        let shared = std::env::var("SHARDLINE_CACHE_SHARED").is_ok_and(|value| value == "1");
        let owner =
            if shared { "shared".into() } else { format!("uid{}", rustix::process::geteuid().as_raw()) };
        Self { root: directory.join(format!("shardline-v1-{owner}")), shared }
    }

    pub fn chunk_path(&self, dataset: Digest, object: Digest, chunk: u64) -> PathBuf {
        self.root.join(format!("{dataset}/{object}-{chunk}.{CHUNK_SUFFIX}"))
    }

    fn make(&self, folder: &Path) -> io::Result<()> {
        match DirBuilder::new().mode(0o700).create(folder) {
            Ok(()) if self.shared => fs::set_permissions(folder, fs::Permissions::from_mode(0o2770)),
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(cause),
            _ => Ok(()),
        }
    }

    /// Makes the folder, and refuses one that another user could have filled.
    pub fn prepare(&self) -> io::Result<()> {
        self.root.parent().map(fs::create_dir_all).transpose()?;
        self.make(&self.root)?;
        let found = fs::symlink_metadata(&self.root)?;
        let ours = self.shared || found.uid() == rustix::process::geteuid().as_raw();
        if found.is_dir() && ours {
            Ok(())
        } else {
            Err(io::Error::other("it is not a folder of this user's"))
        }
    }

    /// Opens a file of the cache for writing, making it and its folders if need be.
    pub fn create(&self, path: &Path) -> io::Result<File> {
        let open = || {
            File::options()
                .read(true)
                .write(true)
                .create(true)
                .mode(0o600)
                .custom_flags(libc::O_NOFOLLOW)
                .open(path)
        };
        let file = open().or_else(|_| {
            self.prepare()?;
            self.make(path.parent().unwrap_or(path))?;
            open()
        })?;
        if self.shared {
            // This fails for a file that another user made, who has already done it.
            let _ = file.set_permissions(fs::Permissions::from_mode(0o660));
        }
        Ok(file)
    }

    fn ledger_path(&self) -> PathBuf {
        self.root.join("ledger")
    }

    /// Protects a dataset's files from eviction while the result is open.
    pub fn claim(&self, dataset: Digest) -> io::Result<File> {
        let file = self.create(&self.ledger_path())?;
        lock::share(&file, claim_byte(dataset)).map(|()| file)
    }

    /// The total as last written.
    pub fn total(&self) -> Option<u64> {
        read_total(&File::open(self.ledger_path()).ok()?)
    }

    /// Locks the ledger, unless its holder keeps it for longer than `patience`: it may be suspended.
    pub fn ledger(&self, patience: Duration) -> io::Result<Option<Ledger<'_>>> {
        let (file, start) = (Unlocking(self.create(&self.ledger_path())?), Instant::now());
        while !lock::try_exclusive(&file.0, 0..1)? {
            if start.elapsed() > patience {
                return Ok(None);
            }
            std::thread::sleep(Duration::from_micros(50).max(start.elapsed() / 8));
        }
        Ok(Some(Ledger { folder: self, file }))
    }

    /// The chunk files, known by their names.
    pub fn contents(&self) -> Vec<Stored> {
        let ledger = File::open(self.ledger_path()).ok();
        let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        let digest = |name: &str| Digest::try_from(name.to_owned()).ok();
        let mut stored = Vec::new();
        for folder in entries(&self.root).filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
            let Some(dataset) = folder.file_name().to_str().and_then(digest) else { continue };
            let claimed = ledger.as_ref().is_some_and(|file| lock::is_held(file, claim_byte(dataset)));
            stored.extend(entries(&folder.path()).filter_map(|file| {
                let (path, metadata) = (file.path(), file.metadata().ok().filter(fs::Metadata::is_file)?);
                digest(path.file_stem()?.to_str()?.split_once('-')?.0)
                    .filter(|_| path.extension() == Some(CHUNK_SUFFIX.as_ref()))?;
                Some(Stored { path, dataset, size: metadata.len(), used: metadata.modified().ok()?, claimed })
            }));
        }
        stored
    }
}

/// The total is stored with its complement, to tell it from damage.
fn read_total(file: &File) -> Option<u64> {
    let mut bytes = [0; 16];
    file.read_exact_at(&mut bytes, 0).ok()?;
    Some(u64::from_le_bytes(array(&bytes, 0))).filter(|total| !total == u64::from_le_bytes(array(&bytes, 8)))
}

pub struct Ledger<'a> {
    folder: &'a Folder,
    file: Unlocking,
}

impl Ledger<'_> {
    fn set_total(&self, total: u64) -> io::Result<u64> {
        self.file
            .0
            .write_all_at([total.to_le_bytes(), (!total).to_le_bytes()].as_flattened(), 0)
            .map(|()| total)
    }

    /// The total, counted again if it is damaged.
    pub fn total(&self) -> io::Result<u64> {
        read_total(&self.file.0).map_or_else(|| self.evict(u64::MAX, u64::MAX), Ok)
    }

    /// Adds room for `pages` to a chunk file if the limit allows, and says where the room is.
    pub fn grow(&self, chunk: &File, pages: u64, limit: u64) -> io::Result<Option<u64>> {
        let total = self.total()?;
        let found = chunk.metadata()?;
        let at = TABLE + found.len().saturating_sub(TABLE).next_multiple_of(PAGE);
        let grown = total + (at + pages * PAGE - found.len());
        // A file without a name has been evicted since it was opened.
        if grown > limit || found.nlink() == 0 {
            return Ok(None);
        }
        self.set_total(grown)?;
        chunk.set_len(at + pages * PAGE).map(|()| Some(at))
    }

    /// Counts again and removes files, least recently used first. Those of datasets that are not in
    /// use go until the total is down to `wanted`, and any others until it is down to `required`.
    ///
    /// A dataset never evicts itself. An epoch reads each page once, so the page that a new one would
    /// replace is as likely to be needed; keeping it lets half a dataset serve half the reads.
    pub fn evict(&self, wanted: u64, required: u64) -> io::Result<u64> {
        let mut files = self.folder.contents();
        let in_use = |file: &Stored| file.claimed && file.used.elapsed().unwrap_or_default() < ABANDONED;
        files.sort_by_cached_key(|file| (in_use(file), file.used));
        let mut total = files.iter().map(|file| file.size).sum();
        for file in &files {
            let target = if in_use(file) { required } else { wanted };
            if total > target || target == 0 {
                fs::remove_file(&file.path)?;
                total -= file.size;
                // This succeeds only for a folder that is now empty.
                let _ = file.path.parent().filter(|_| !file.claimed).map(fs::remove_dir);
            }
        }
        self.set_total(total)
    }
}
