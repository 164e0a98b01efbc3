//! A disk cache that all processes of a node share, with no daemon and no shared memory.
//!
//! It holds sparse copies of objects (`sparse`), within a limit (`space`, `ledger`, `evict`). Range locks say who is
//! fetching which bytes, so that each is fetched once (`read`). Whatever goes wrong here costs speed and one
//! warning: readers check what they get, and the source is always there to fall back on.

mod evict;
mod folder;
mod ledger;
mod lock;
mod read;
mod records;
mod space;
mod sparse;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use loader_base::process::{PerProcess, env_var};
use loader_base::sync::Mutex;
use loader_base::{Error, Result, ensure, interrupt, text};
use loader_format::Digest;
use serde::Serialize;

use self::folder::{Folder, StoredDataset};
use self::ledger::{Claim, Ledger};
pub use self::read::{Cached, Fetched, Wanted, Writes};
pub use self::records::Records;
use self::space::{REST, Space};
pub use self::sparse::MappedCopy;
use crate::Location;

const SETTLE_POLL: Duration = Duration::from_millis(2);

/// Where the cache is, and how large it may be.
#[derive(Clone, Debug)]
pub struct Settings {
    pub directory: PathBuf,
    pub limit: Option<u64>,
}

impl Settings {
    /// Combines the arguments with `SHARDLINE_CACHE` and `SHARDLINE_CACHE_SIZE`, which stand in for those that are missing.
    pub fn resolve(directory: Option<&Path>, limit: Option<u64>) -> Result<Option<Self>> {
        let Some(directory) =
            directory.map(Path::to_owned).or_else(|| env_var("SHARDLINE_CACHE").map(Into::into))
        else {
            ensure!(
                limit.is_none(),
                Usage,
                "cache_size needs a cache; pass its folder, or set SHARDLINE_CACHE"
            );
            return Ok(None);
        };
        ensure!(!directory.to_string_lossy().contains("://"), Usage, "the cache must be a local folder");
        let Location::Local(directory) = Location::local(&directory)? else { unreachable!("it is local") };
        let parse = |size: String| text::parse_size(&size).map_err(|error| error.at("SHARDLINE_CACHE_SIZE"));
        let limit = limit.map(Ok).or_else(|| env_var("SHARDLINE_CACHE_SIZE").map(parse)).transpose()?;
        ensure!(limit != Some(0), Usage, "cache_size must be more than 0");
        Ok(Some(Self { directory, limit }))
    }
}

/// Stands for the samples that one rank reads in every epoch. A node that comes back as another rank can thus
/// evict what it no longer needs of a dataset that is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Share(u16);

impl Share {
    /// The share of bytes that are read outside an epoch, such as indexes. They are kept while the dataset is open.
    pub const NONE: Self = Self(1);

    pub fn new(name: Digest) -> Self {
        let first = Self::NONE.0 + 1;
        Self(first + (name.0 % u128::from(u16::MAX - first)) as u16)
    }
}

/// The cache, as one dataset uses it.
pub struct Cache {
    folder: Folder,
    limit: Option<u64>,
    dataset: Digest,
    /// False if the folder could not be made, or is somebody else's.
    is_usable: bool,
    has_warned: Arc<AtomicBool>,
    state: PerProcess<State>,
}

#[derive(Default)]
struct State {
    space: OnceLock<Arc<Space>>,
    claims: Mutex<Vec<Claim>>,
    /// When writing last failed.
    failed: Mutex<Option<Instant>>,
}

impl Drop for State {
    fn drop(&mut self) {
        if let Some(space) = self.space.get() {
            self.claims.get_mut().drain(..).for_each(|claim| space.release(claim));
        }
    }
}

impl Cache {
    /// Opens the cache for a dataset. Caches that share `has_warned` give one warning between them.
    pub fn open(settings: &Settings, dataset: Digest, has_warned: Arc<AtomicBool>) -> Arc<Self> {
        let folder = Folder::new(&settings.directory);
        let prepared = folder.prepare();
        let is_usable = prepared.is_ok();
        let cache = Self {
            folder,
            limit: settings.limit,
            dataset,
            is_usable,
            has_warned,
            state: PerProcess::default(),
        };
        cache.report(prepared);
        if is_usable {
            cache.space();
        }
        Arc::new(cache)
    }

    pub fn is_usable(&self) -> bool {
        self.is_usable
    }

    /// Returns the cache's disk space. Each process claims the dataset when it first uses it.
    fn space(&self) -> Arc<Space> {
        let state = self.state.get();
        let open = || {
            let space = Space::of(&self.folder, self.limit);
            self.add_claim(&state, &space, Share::NONE);
            space
        };
        state.space.get_or_init(open).clone()
    }

    /// Keeps what is stored for a share from being evicted, until the dataset is closed.
    pub fn claim(&self, share: Share) {
        self.add_claim(&self.state.get(), &self.space(), share);
    }

    fn add_claim(&self, state: &State, space: &Space, share: Share) {
        let claim = Claim::new(self.dataset, share);
        let mut claims = state.claims.lock();
        if !claims.contains(&claim) {
            claims.push(claim);
            space.claim(claim);
        }
    }

    /// Returns whether a loader of any process has claimed the share.
    pub fn is_being_read(&self, share: Share) -> bool {
        share != Share::NONE && self.space().is_claimed(Claim::new(self.dataset, share))
    }

    /// Tells eviction that there are sectors with this tag.
    fn note_share(&self, share: Share) -> io::Result<()> {
        match share {
            Share::NONE => Ok(()),
            _ => self.folder.create(&self.folder.share_path(self.dataset, share)).map(drop),
        }
    }

    /// Waits for the writes that were deferred for lack of room, and returns whether `bytes` more may fit.
    pub fn settle(&self, bytes: u64) -> Result<bool> {
        while self.space().is_evicting() {
            interrupt::sleep(SETTLE_POLL)?;
        }
        Ok(self.admits(sparse::cost(bytes)))
    }

    fn admits(&self, cost: u64) -> bool {
        let has_failed = self.state.get().failed.lock().is_some_and(|at| at.elapsed() < REST);
        !has_failed && self.space().admits(cost).inspect_err(|cause| self.fail(cause)).unwrap_or(false)
    }

    fn report(&self, outcome: io::Result<()>) {
        outcome.unwrap_or_else(|cause| self.fail(&cause));
    }

    fn fail(&self, cause: &io::Error) {
        // The folder was deleted under this write, and the next will make it again.
        if self.is_usable && cause.kind() == io::ErrorKind::NotFound {
            return;
        }
        *self.state.get().failed.lock() = Some(Instant::now());
        if !self.has_warned.swap(true, Ordering::Relaxed) {
            let root = self.folder.root.display();
            log::warn!(
                "cannot write to the cache {root} ({cause}); what it lacks is read from the source, which is slower"
            );
        }
    }
}

/// What a cache holds of one dataset.
#[derive(Serialize)]
pub struct Holding {
    pub digest: Digest,
    pub bytes: u64,
    pub files: u64,
    pub in_use: bool,
    pub idle_s: u64,
}

/// Returns the datasets in the cache at `directory`, largest first.
pub fn holdings(directory: &Path) -> Result<Vec<Holding>> {
    std::fs::read_dir(directory).map_err(|cause| Error::io("list", directory.display(), cause))?;
    let folder = Folder::new(directory);
    let ledger = Ledger::view(&folder);
    let holding = |StoredDataset { digest, files, .. }| {
        Some(Holding {
            digest,
            bytes: files.iter().map(|file| file.size).sum(),
            files: files.len() as u64,
            in_use: ledger.as_ref().is_some_and(|ledger| ledger.is_claimed(Claim::new(digest, Share::NONE))),
            idle_s: files.iter().map(|file| file.used).max()?.elapsed().unwrap_or_default().as_secs(),
        })
    };
    let mut holdings: Vec<_> = folder.scan().into_iter().filter_map(holding).collect();
    holdings.sort_by_key(|holding| std::cmp::Reverse(holding.bytes));
    Ok(holdings)
}

/// Removes all that is stored. Jobs that are using the cache carry on, and fill it again.
pub fn clear(directory: &Path) -> Result<()> {
    let folder = Folder::new(directory);
    let clear = || {
        if folder.root.exists() {
            folder.prepare()?;
            folder.clear()?;
            evict::evict(&folder, u64::MAX)?;
        }
        Ok(())
    };
    clear().map_err(|cause| Error::io("clear", folder.root.display(), cause))
}
