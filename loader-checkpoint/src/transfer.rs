//! Reads and copies a checkpoint's files, with their checksums.

use std::io::{Read, Write};

use loader_base::{Error, Kind, Result, ensure, interrupt};
use loader_format::Crc;
use loader_store::{Location, Reader, Upload};

use super::record::SavedFile;

const PIECE: usize = 1 << 20;
const MAX_READS: u32 = 3;

/// Repeats a read that finds damaged data, since the damage may have happened in transit.
pub fn retry_if_damaged<T>(read: impl Fn() -> Result<T>) -> Result<T> {
    for _ in 1..MAX_READS {
        match read() {
            Err(error) if error.kind() == Kind::Data => {}
            outcome => return outcome,
        }
    }
    read()
}

/// Passes each piece of a file to `take`, and returns the file's size and checksum.
pub fn scan(file: &Location, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<(u64, u32)> {
    let (mut reader, mut buffer) = (Reader::open(file)?, vec![0; PIECE]);
    let (mut size, mut crc) = (0, Crc::default());
    loop {
        interrupt::check()?;
        let count = reader.read(&mut buffer).map_err(|cause| Error::io("read", file, cause))?;
        if count == 0 {
            return Ok((size, crc.value()));
        }
        size += count as u64;
        crc.update(&buffer[..count]);
        take(&buffer[..count])?;
    }
}

pub fn matches_checksum(file: &Location, expected: &SavedFile) -> bool {
    scan(file, |_| Ok(())).is_ok_and(|found| found == (expected.size, expected.crc32c))
}

/// Copies a file. The copy appears only if its checksum matches. `admit` gets each piece's size, and may delay it.
pub fn copy(
    from: &Location,
    to: &Location,
    expected: &SavedFile,
    admit: impl Fn(usize) -> Result<()>,
) -> Result<()> {
    let mut upload = Upload::new(to, true)?.of_size(expected.size);
    let found = scan(from, |piece| {
        admit(piece.len())?;
        upload.write_all(piece).map_err(|cause| Error::io("write", to, cause))
    })?;
    ensure!(found == (expected.size, expected.crc32c), Data, "{from} is not what was saved");
    upload.finish()
}
