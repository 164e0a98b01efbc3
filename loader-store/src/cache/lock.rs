//! Byte-range locks that belong to an open file. They exclude threads as well as processes, and the
//! kernel drops them when their holder dies, so no lock is ever stale.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

const SHORTEST_WAIT: Duration = Duration::from_micros(50);

#[allow(unsafe_code, clippy::unnecessary_cast)]
fn control(
    file: &File,
    command: libc::c_int,
    kind: libc::c_short,
    range: Range<u64>,
) -> io::Result<libc::flock> {
    // SAFETY: `flock` holds only integers, for which zero is valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind;
    lock.l_whence = libc::SEEK_SET as libc::c_short;
    lock.l_start = range.start as libc::off_t;
    lock.l_len = (range.end - range.start) as libc::off_t;
    // SAFETY: the descriptor is open, and both commands take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

/// Takes the range unless somebody else has it.
pub fn try_exclusive(file: &File, range: Range<u64>) -> io::Result<bool> {
    match control(file, libc::F_OFD_SETLK, libc::F_WRLCK as _, range) {
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
        other => other.map(|_| true),
    }
}

/// Takes the range, unless its holder keeps it for longer than `patience`: it may be suspended.
fn exclusive(file: &File, range: Range<u64>, patience: Duration) -> io::Result<bool> {
    let start = Instant::now();
    while !try_exclusive(file, range.clone())? {
        if start.elapsed() >= patience {
            return Ok(false);
        }
        std::thread::sleep(SHORTEST_WAIT.max(start.elapsed() / 8));
    }
    Ok(true)
}

/// Runs `work` with an exclusive lock on the range. Returns `None` if the lock was not free within `patience`.
pub fn while_locked<T>(
    file: &File,
    range: Range<u64>,
    patience: Duration,
    work: impl FnOnce() -> io::Result<T>,
) -> io::Result<Option<T>> {
    if !exclusive(file, range.clone(), patience)? {
        return Ok(None);
    }
    let result = work();
    release(file, range);
    result.map(Some)
}

pub fn share(file: &File, range: Range<u64>) -> io::Result<()> {
    control(file, libc::F_OFD_SETLK, libc::F_RDLCK as _, range).map(drop)
}

pub fn release(file: &File, range: Range<u64>) {
    // A length of zero would mean all that follows.
    if !range.is_empty() {
        let _ = control(file, libc::F_OFD_SETLK, libc::F_UNLCK as _, range);
    }
}

/// Returns a part of the range that is locked through another opening of the file.
pub fn holder(file: &File, range: Range<u64>) -> Option<Range<u64>> {
    (!range.is_empty()).then_some(())?;
    let found = control(file, libc::F_OFD_GETLK, libc::F_WRLCK as _, range.clone()).ok()?;
    let start = found.l_start as u64;
    let end = if found.l_len == 0 { u64::MAX } else { start + found.l_len as u64 };
    (found.l_type != libc::F_UNLCK as libc::c_short).then(|| start.max(range.start)..end.min(range.end))
}

/// Returns how much of the range is locked through other openings of the file.
pub fn held_bytes(file: &File, range: Range<u64>) -> u64 {
    let mut total = 0;
    let mut unknown = vec![range];
    while let Some(range) = unknown.pop() {
        if let Some(held) = holder(file, range.clone()) {
            total += held.end - held.start;
            unknown.extend([range.start..held.start, held.end..range.end]);
        }
    }
    total
}

/// A file whose locks end when it is dropped. Closing is not enough: a forked child may have a copy
/// of the descriptor.
pub struct Unlocking(pub File);

impl Drop for Unlocking {
    fn drop(&mut self) {
        let _ = control(&self.0, libc::F_OFD_SETLK, libc::F_UNLCK as _, 0..0);
    }
}
