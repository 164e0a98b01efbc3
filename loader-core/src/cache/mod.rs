//! A disk cache that all processes of a node share, with no daemon and no shared memory.
//!
//! It holds checksummed pages of objects (`chunk`), within a limit (`ledger`). Range locks say who is
//! fetching which pages, so that each is fetched once (`read`). Whatever goes wrong here costs speed
//! and one warning: the source is always there to fall back on.

mod chunk;
mod ledger;
mod lock;
mod read;
mod records;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;

use self::chunk::{PAGE, TABLE};
use self::ledger::Folder;
pub use self::read::Cached;
pub use self::records::Records;
use crate::format::Digest;
use crate::process::{PerProcess, exported};
use crate::store::Location;
use crate::sync::Mutex;
use crate::{Error, Result, ensure, error, text};

/// How long to leave a full or failing cache alone before looking again.
const REST: Duration = Duration::from_secs(30);
const LEDGER_PATIENCE: Duration = Duration::from_secs(2);

/// Where the cache is, and how large it may be.
#[derive(Clone, Debug)]
pub struct Settings {
    pub directory: PathBuf,
    pub limit: Option<u64>,
}

impl Settings {
    /// The arguments, with `SHARDLINE_CACHE` and `SHARDLINE_CACHE_SIZE` for those that are missing.
    pub fn resolve(directory: Option<&Path>, limit: Option<u64>) -> Result<Option<Self>> {
        let Some(directory) =
            directory.map(Path::to_owned).or_else(|| exported("SHARDLINE_CACHE").map(Into::into))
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
        let limit = limit.map(Ok).or_else(|| exported("SHARDLINE_CACHE_SIZE").map(parse)).transpose()?;
        ensure!(limit != Some(0), Usage, "cache_size must be more than 0");
        Ok(Some(Self { directory, limit }))
    }
}

/// The cache, as one dataset uses it.
pub struct Cache {
    folder: Folder,
    limit: Option<u64>,
    dataset: Digest,
    _claim: Option<File>,
    /// False if the folder could not be made, or is somebody else's.
    usable: bool,
    warned: Arc<AtomicBool>,
    state: PerProcess<State>,
}

#[derive(Default)]
struct State {
    limit: OnceLock<u64>,
    /// When writing last failed, or the ledger was out of reach.
    failed: Mutex<Option<Instant>>,
    /// When eviction last found nothing more to remove.
    exhausted: Mutex<Option<Instant>>,
    /// Threads queue here for the ledger, so that only another process can keep one waiting too long.
    turn: Mutex<()>,
}

fn is_recent(event: &Mutex<Option<Instant>>) -> bool {
    event.lock().is_some_and(|at| at.elapsed() < REST)
}

impl Cache {
    /// `warned` is shared by all that should give one warning between them.
    pub fn open(settings: &Settings, dataset: Digest, warned: Arc<AtomicBool>) -> Arc<Self> {
        let folder = Folder::new(&settings.directory);
        let prepared = folder.prepare();
        let claim = prepared.as_ref().ok().and_then(|()| folder.claim(dataset).ok());
        let (usable, state) = (prepared.is_ok(), PerProcess::default());
        let cache = Self { folder, limit: settings.limit, dataset, _claim: claim, usable, warned, state };
        if let Err(cause) = prepared {
            cache.fail(&cause);
        }
        Arc::new(cache)
    }

    pub fn is_usable(&self) -> bool {
        self.usable
    }

    /// By default, four fifths of the space that the cache could take.
    fn limit(&self, state: &State) -> u64 {
        *state.limit.get_or_init(|| {
            let free =
                || rustix::fs::statvfs(&self.folder.root).map_or(0, |disk| disk.f_bavail * disk.f_frsize);
            self.limit.unwrap_or_else(|| (free() + self.folder.total().unwrap_or(0)) / 5 * 4)
        })
    }

    fn fail(&self, cause: &io::Error) {
        *self.state.get().failed.lock() = Some(Instant::now());
        if !self.warned.swap(true, Ordering::Relaxed) {
            let root = self.folder.root.display();
            log::warn!(
                "cannot write to the cache {root} ({cause}); what it lacks is read from the source, which is slower"
            );
        }
    }

    /// Whether `pages` more may fit, perhaps after evicting. It reserves nothing.
    fn admits(&self, pages: u64) -> bool {
        let state = self.state.get();
        let fits = || self.folder.total().unwrap_or(0) + TABLE + pages * PAGE <= self.limit(&state);
        !is_recent(&state.failed) && (!is_recent(&state.exhausted) || fits())
    }

    /// Adds room for `pages` to a file, and says where it is. Evicting and growing are one step, so that
    /// no other reader takes the room between them.
    fn grow(&self, file: &File, pages: u64) -> Option<u64> {
        let state = self.state.get();
        let (limit, needed) = (self.limit(&state), TABLE + pages * PAGE);
        self.with_ledger(|ledger| {
            if ledger.total()? + needed > limit && !is_recent(&state.exhausted) {
                // Each count reads the whole folder, so it makes room for more than this once.
                let wanted = limit.saturating_sub(needed.max(limit / 20));
                // Only the first count enforces this process's limit on datasets in use.
                let required = if state.exhausted.lock().is_none() { limit } else { u64::MAX };
                if ledger.evict(wanted.max(1), required)? > wanted {
                    *state.exhausted.lock() = Some(Instant::now());
                }
            }
            ledger.grow(file, pages, limit)
        })
    }

    fn with_ledger<T>(&self, work: impl FnOnce(&ledger::Ledger<'_>) -> io::Result<Option<T>>) -> Option<T> {
        let state = self.state.get();
        let _turn = state.turn.lock();
        if is_recent(&state.failed) {
            return None;
        }
        let locked = || io::Error::other("another process keeps it locked");
        let done = self.folder.ledger(LEDGER_PATIENCE).and_then(|ledger| work(&ledger.ok_or_else(locked)?));
        done.inspect_err(|cause| self.fail(cause)).ok()?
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

/// The datasets in the cache at `directory`, largest first.
pub fn holdings(directory: &Path) -> Result<Vec<Holding>> {
    std::fs::read_dir(directory).map_err(|cause| Error::io("list", directory.display(), cause))?;
    let mut files = Folder::new(directory).contents();
    files.sort_unstable_by_key(|file| file.dataset.0);
    let holding = |files: &[ledger::Stored]| Holding {
        digest: files[0].dataset,
        bytes: files.iter().map(|file| file.size).sum(),
        files: files.len() as u64,
        in_use: files[0].claimed,
        idle_s: files
            .iter()
            .map(|file| file.used)
            .max()
            .unwrap_or(SystemTime::now())
            .elapsed()
            .unwrap_or_default()
            .as_secs(),
    };
    let mut holdings: Vec<_> = files.chunk_by(|a, b| a.dataset == b.dataset).map(holding).collect();
    holdings.sort_by_key(|holding| std::cmp::Reverse(holding.bytes));
    Ok(holdings)
}

/// Removes every page. Jobs that are using the cache carry on, and fill it again.
pub fn clear(directory: &Path) -> Result<()> {
    let folder = Folder::new(directory);
    if !folder.root.exists() {
        return Ok(());
    }
    let failed = |cause| Error::io("clear", folder.root.display(), cause);
    folder.prepare().map_err(failed)?;
    let ledger = folder.ledger(Duration::from_secs(10)).map_err(failed)?;
    let ledger = ledger
        .ok_or_else(|| error!(Storage, "a suspended process has locked the cache; resume or end it"))?;
    ledger.evict(0, 0).map(drop).map_err(failed)
}
