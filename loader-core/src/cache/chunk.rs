//! One file of the cache, which holds any of 512 consecutive pages of an object.
//!
//! A table comes first, with each page's place in the file and its CRC32C. Pages follow in the order
//! in which they arrived, so the file has no holes and its size is what it takes. A page is written
//! before its entry, and checked at every read: a torn or damaged one is simply absent.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use super::lock::{self, Unlocking};
use crate::format::{array, crc32c};

/// Small, since a rank fetches whole pages at both ends of everything that it reads.
pub const PAGE: u64 = 16 << 10;
pub const PAGES: u64 = 512;
pub const TABLE: u64 = PAGES * 8;

pub struct Chunk {
    file: Unlocking,
    /// Ties checksums to the object, so that a misplaced file holds nothing.
    salt: u32,
}

/// Pages of an object, all in one chunk, and memory for them. The last may be short.
pub struct Pages<'a> {
    pub numbers: Range<u64>,
    pub bytes: &'a mut [u8],
}

fn entries(pages: &Range<u64>) -> Range<u64> {
    let start = pages.start % PAGES * 8;
    start..start + (pages.end - pages.start) * 8
}

impl Chunk {
    pub fn new(file: File, salt: u32) -> Self {
        Self { file: Unlocking(file), salt }
    }

    pub fn file(&self) -> &File {
        &self.file.0
    }

    fn checksum(&self, page: u64, bytes: &[u8]) -> u32 {
        crc32c(bytes) ^ self.salt ^ page as u32
    }

    /// Each page's number, place and checksum.
    fn table(&self, pages: &Range<u64>) -> Vec<(u64, u32, u32)> {
        let place = entries(pages);
        let mut table = vec![0; (place.end - place.start) as usize];
        if self.file().read_exact_at(&mut table, place.start).is_err() {
            table.fill(0);
        }
        let entry = |(page, entry): (u64, &[u8])| {
            (page, u32::from_le_bytes(array(entry, 0)), u32::from_le_bytes(array(entry, 4)))
        };
        pages.clone().zip(table.chunks_exact(8)).map(entry).collect()
    }

    /// How many of the pages have been stored.
    pub fn count(&self, pages: &Range<u64>) -> u64 {
        self.table(pages).iter().filter(|(_, place, _)| *place != 0).count() as u64
    }

    /// Reads the pages that are here and whole, and returns the ranges of the others.
    pub fn read(&self, Pages { numbers, bytes }: Pages<'_>) -> Vec<Range<u64>> {
        let table = self.table(&numbers);
        let mut missing: Vec<Range<u64>> = Vec::new();
        // Places count from 1, and 0 is an absent page. Neighbours in the file are read as one.
        for run in table.chunk_by(|a, b| a.1 != 0 && a.1.checked_add(1) == Some(b.1)) {
            let start = ((run[0].0 - numbers.start) * PAGE) as usize;
            let end = bytes.len().min(start + run.len() * PAGE as usize);
            let at = u64::from(run[0].1).checked_sub(1).map(|place| TABLE + place * PAGE);
            let read = at.is_some_and(|at| self.file().read_exact_at(&mut bytes[start..end], at).is_ok());
            for (&(page, _, stored), bytes) in run.iter().zip(bytes[start..end].chunks(PAGE as usize)) {
                match missing.last_mut() {
                    _ if read && self.checksum(page, bytes) == stored => {}
                    Some(last) if last.end == page => last.end += 1,
                    _ => missing.push(page..page + 1),
                }
            }
        }
        missing
    }

    /// Writes pages into the room at `at`, which the ledger has added to the file.
    pub fn write(&self, Pages { numbers, bytes }: Pages<'_>, at: u64) -> io::Result<()> {
        self.file().write_all_at(bytes, at)?;
        let places = ((at - TABLE) / PAGE + 1) as u32..;
        let entry = |((page, bytes), place): ((u64, &[u8]), u32)| {
            [place.to_le_bytes(), self.checksum(page, bytes).to_le_bytes()]
        };
        let table: Vec<u8> =
            numbers.clone().zip(bytes.chunks(PAGE as usize)).zip(places).flat_map(entry).flatten().collect();
        self.file().write_all_at(&table, entries(&numbers).start)
    }

    pub fn forget(&self, pages: &Range<u64>) -> io::Result<()> {
        let place = entries(pages);
        self.file().write_all_at(&vec![0; (place.end - place.start) as usize], place.start)
    }

    /// Takes on fetching those of the pages that nobody else is fetching. Neighbouring reads share
    /// just their end pages, so the middle is tried apart from the ends.
    pub fn lock(&self, pages: Range<u64>) -> io::Result<Option<Range<u64>>> {
        let (start, end) = (pages.start, pages.end);
        for range in [start..end, start + 1..end, start..end - 1, start + 1..end - 1] {
            if !range.is_empty() && lock::try_exclusive(self.file(), range.clone())? {
                return Ok(Some(range));
            }
        }
        Ok(None)
    }

    /// Notes that the file is in use, since access times are often not kept.
    pub fn touch(&self) {
        let age = self.file().metadata().and_then(|metadata| metadata.modified()).map(|at| at.elapsed());
        if matches!(age, Ok(Ok(age)) if age > Duration::from_secs(60)) {
            let _ = self.file().set_modified(SystemTime::now());
        }
    }
}
