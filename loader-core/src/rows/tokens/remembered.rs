//! Lists of numbers that take long to count, kept in the user's cache folder.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use loader_base::{Result, interrupt};
use loader_format::{Digest, crc32c};
use loader_store::Location;

use crate::dataset::auto_index;

/// How long to wait for another process that is counting the same. It may be suspended.
const PATIENCE: Duration = Duration::from_secs(600);
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// Returns the numbers that are stored under `name`, or counts them. One rank on a node counts, and the others wait for it.
///
/// Keeping them only saves time, so failing to is no error.
pub fn numbers(name: Digest, count: impl FnOnce() -> Result<Vec<u64>>) -> Result<Vec<u64>> {
    let Ok(folder) = auto_index::folder() else { return count() };
    let path = folder.join(format!("{name}.counts"));
    if let Some(numbers) = load(&path) {
        return Ok(numbers);
    }

    let lock_path = path.with_extension("lock");
    let lock = File::create(&lock_path).ok();
    let is_taken = |lock: &File| matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock));
    let start = Instant::now();
    while lock.as_ref().is_some_and(is_taken) && start.elapsed() < PATIENCE {
        interrupt::sleep(LOOK_EVERY)?;
    }
    let numbers = load(&path).map_or_else(|| count().inspect(|numbers| store(&path, numbers)), Ok);
    let _ = fs::remove_file(lock_path);
    numbers
}

fn load(path: &Path) -> Option<Vec<u64>> {
    let bytes = fs::read(path).ok()?;
    let (body, checksum) = bytes.split_last_chunk()?;
    let is_whole = !body.is_empty() && crc32c(body) == u32::from_le_bytes(*checksum);
    is_whole.then(|| body.as_chunks().0.iter().map(|&number| u64::from_le_bytes(number)).collect())
}

fn store(path: &Path, numbers: &[u64]) {
    let mut bytes: Vec<u8> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
    bytes.extend(crc32c(&bytes).to_le_bytes());
    if let Err(error) = Location::Local(path.into()).put(&bytes, false) {
        log::warn!("the next start will count the tokens again: {error}");
    }
}
