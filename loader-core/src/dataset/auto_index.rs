//! Indexes for local tars that have none. They go to the user's cache folder, since the tars may be
//! somebody else's.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use loader_base::progress::{Logged, Progress};
use loader_base::{Error, Result, interrupt, parallel};
use loader_format::Digester;
use loader_format::index::{self, IndexedShard, Summary};
use loader_format::manifest::ColumnList;
use loader_store::{Location, local};

use super::shard_columns;

/// How long to wait for another process that is indexing the same tar. It may be suspended.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

/// A stored index of up to this size is checked whole, and a larger one as it is used.
const CHECKED_WHOLE: u64 = 1 << 20;
/// The number of a tar's first bytes that are hashed into the name of its index.
const NAMING_BYTES: u64 = 4096;

/// Returns the index of each tar, and builds those that are missing. Ranks that start together share the work: each first
/// takes the tars that no other has begun, and then waits for the rest.
pub(super) fn ensure(tars: &[&Path]) -> Result<Vec<(Location, IndexedShard)>> {
    let folder = folder()?;
    let threads = parallel::io_threads();
    let progress = Logged::new(format!("{} and the tars with it are indexed once", tars[0].display()));
    progress.begin("reading", tars.iter().filter_map(|tar| Some(tar.metadata().ok()?.len())).sum());
    let index_of = |tar, timeout| index_of(tar, &folder, timeout, &progress);
    let first = parallel::map(tars, threads, |tar| index_of(tar, Duration::ZERO))?;
    parallel::map(tars.iter().zip(first), threads, |(tar, done)| match done {
        Some(done) => Ok(done),
        None => Ok(index_of(tar, LOCK_TIMEOUT)?.expect("the index is built after the timeout")),
    })
}

/// Returns the folder for indexes. It is a temporary one if the home is not writable, as in many containers.
pub fn folder() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let home = named
        .or_else(|| Some(std::env::home_dir()?.join(".cache")))
        .map(|path| path.join("shardline/indexes"));
    let prepare = |path: PathBuf| {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        tempfile::tempfile_in(&path).map(|_| path)
    };
    if let Some(Ok(path)) = home.map(prepare) {
        return Ok(path);
    }
    let path = std::env::temp_dir().join(format!("shardline-indexes-{user}"));
    let check_owner = |path: PathBuf| match fs::symlink_metadata(&path)?.uid() == user {
        true => Ok(path),
        false => Err(std::io::Error::other("it belongs to another user")),
    };
    let place = format!("indexes in {} (set XDG_CACHE_HOME to another folder)", path.display());
    prepare(path).and_then(check_owner).map_err(|cause| Error::io("keep", place, cause))
}

/// Returns the path of a tar's index, and the tar's change time, which shows whether that index is still valid.
///
/// The name survives a move, a link, `chmod` and another mount, so none of them leaves an index behind.
/// The change time is used because the modification time can be set back.
fn index_path(tar: &Path, folder: &Path) -> Result<(PathBuf, String)> {
    let (file, metadata) = local::open(tar)?;
    // Tars on two file systems can have the same inode, size and time, so the start of the file counts too.
    let mut start = vec![0; metadata.len().min(NAMING_BYTES) as usize];
    local::read_at(&file, tar, &mut start, 0)?;
    let mut name = Digester::default();
    name.number(index::VERSION.into()).bytes(start);
    name.number(metadata.len()).number(metadata.ino()).number(local::changed(&metadata) as u64);
    let change_time = format!("{}.{:09}", metadata.ctime(), metadata.ctime_nsec());
    Ok((folder.join(name.finish().to_string() + index::SUFFIX), change_time))
}

/// Loads or builds a tar's index. Returns `None` if `timeout` is zero and another process is building it.
fn index_of(
    tar: &Path,
    folder: &Path,
    timeout: Duration,
    progress: &dyn Progress,
) -> Result<Option<(Location, IndexedShard)>> {
    let (path, change_time) = index_path(tar, folder)?;
    let (location, note) = (Location::Local(path.clone()), path.with_extension("changed"));
    let load = || fs::read_to_string(&note).ok().filter(|it| *it == change_time).and_then(|_| stored(&path));
    if let Some(shard) = load() {
        return Ok(Some((location, shard)));
    }
    // The lock only saves work: the rename makes two writers safe, so failing to lock is no error.
    let (lock_path, start) = (path.with_extension("lock"), Instant::now());
    let lock = File::create(&lock_path).ok();
    while lock.as_ref().is_some_and(|lock| matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock))) {
        if timeout.is_zero() {
            return Ok(None);
        }
        if start.elapsed() > timeout {
            break;
        }
        interrupt::sleep(Duration::from_millis(20))?;
    }
    let shard = load().map(Ok).unwrap_or_else(|| {
        let index = super::indexing::scan(&Location::Local(tar.to_owned()), None, &[], progress)?.0;
        // If only the tar's mode or links have changed, a job that is reading the old index gets the same bytes.
        location.put(&index.bytes, false)?;
        Location::Local(note.clone()).put(change_time.as_bytes(), false).map(|()| index.shard)
    });
    let _ = fs::remove_file(lock_path);
    Ok(Some((location, shard?)))
}

/// Reads the summary and columns of a stored index. Returns `None` if the index is missing or damaged.
fn stored(path: &Path) -> Option<IndexedShard> {
    let (file, metadata) = local::open(path).ok()?;
    let size = metadata.len();
    let read = |range: Range<u64>| {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        local::read_at(&file, path, &mut bytes, range.start).map(|()| bytes)
    };
    let summary = Summary::decode(&read(0..index::HEADER as u64).ok()?).ok()?;
    if summary.index_size != Some(size) {
        return None;
    }
    let contents = match size <= CHECKED_WHOLE {
        true => summary.check(&read(0..size).ok()?).ok()??,
        false => shard_columns::contents(&summary, read).ok()?,
    };
    Some(IndexedShard {
        summary,
        columns: ColumnList { built_in: contents.totals(), ..ColumnList::default() },
    })
}
