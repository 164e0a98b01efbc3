//! Byte-range locks that belong to an open file. They exclude threads as well as processes, and the
//! kernel drops them when their holder dies, so no lock is ever stale.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

#[allow(unsafe_code, clippy::unnecessary_cast)]
fn control(
    file: &File,
    command: libc::c_int,
    kind: libc::c_short,
    range: Range<u64>,
) -> io::Result<libc::c_short> {
    // SAFETY: `flock` holds only integers, for which zero is valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_whence) = (kind, libc::SEEK_SET as libc::c_short);
    (lock.l_start, lock.l_len) = (range.start as libc::off_t, (range.end - range.start) as libc::off_t);
    // SAFETY: the descriptor is open, and both commands take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type),
    }
}

/// Takes the range unless somebody else has it.
pub fn try_exclusive(file: &File, range: Range<u64>) -> io::Result<bool> {
    match control(file, libc::F_OFD_SETLK, libc::F_WRLCK as _, range) {
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
        other => other.map(|_| true),
    }
}

pub fn share(file: &File, range: Range<u64>) -> io::Result<()> {
    control(file, libc::F_OFD_SETLK, libc::F_RDLCK as _, range).map(drop)
}

pub fn is_held(file: &File, range: Range<u64>) -> bool {
    control(file, libc::F_OFD_GETLK, libc::F_WRLCK as _, range)
        .is_ok_and(|kind| kind != libc::F_UNLCK as libc::c_short)
}

/// A file whose locks end when it is dropped. Closing is not enough: a forked child may have a copy
/// of the descriptor.
pub struct Unlocking(pub File);

impl Drop for Unlocking {
    fn drop(&mut self) {
        let _ = control(&self.0, libc::F_OFD_SETLK, libc::F_UNLCK as _, 0..0);
    }
}
