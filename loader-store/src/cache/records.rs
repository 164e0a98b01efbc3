//! Records of any size in the cache, by a 128-bit name. Their readers check what they hold.
//!
//! They share files that are counted and evicted like any others. A file begins with a table that lists the place
//! of each record, and 32 bits of its name.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use loader_format::{Digest, Digester, array};

use super::lock::{self, Unlocking};
use super::{Cache, Settings, folder};

const TABLE: u64 = 4096;
/// Records begin at multiples of this.
const PAGE: u64 = 4096;
/// A file's lock is held only to extend it or to list a record, unless its holder has been suspended.
const LOCK_PATIENCE: Duration = Duration::from_millis(20);
/// The mean number of records in a file. It is a quarter of what a table can list, so that no table fills by chance.
const RECORDS_IN_A_FILE: u64 = 128;

pub struct Records {
    cache: Arc<Cache>,
    files: u64,
}

pub struct Record {
    file: File,
    start: u64,
}

impl Record {
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Option<()> {
        self.file.read_exact_at(out, self.start + offset as u64).ok()
    }
}

/// Returns the place of a name's entry in the table and where its record begins, or the place of a free entry if the name
/// is absent.
fn look_up(file: &File, name: u128) -> Option<(u64, Option<u64>)> {
    let mut table = [0; TABLE as usize];
    file.read_exact_at(&mut table, 0).ok()?;
    let entry =
        |entry: &[u8]| (u64::from(u32::from_le_bytes(array(entry, 0))), u32::from_le_bytes(array(entry, 4)));
    let (at, (place, _)) = (0..)
        .zip(table.chunks_exact(8).map(entry))
        .find(|(_, (place, tag))| *place == 0 || *tag == (name >> 64) as u32)?;
    Some((8 * at, place.checked_sub(1).map(|place| TABLE + place * PAGE)))
}

impl Records {
    /// Opens room for about `count` records that belong to a dataset.
    pub fn open(settings: &Settings, dataset: Digest, count: u64) -> Self {
        let own = Digester::default().bytes("records").digest(dataset).finish();
        Self {
            cache: Cache::open(settings, own, Arc::default()),
            files: count.div_ceil(RECORDS_IN_A_FILE).max(1),
        }
    }

    fn path(&self, name: u128) -> PathBuf {
        self.cache.folder.records_path(self.cache.dataset, self.files, name as u64 % self.files)
    }

    pub fn find(&self, name: u128) -> Option<Record> {
        let file = self.cache.is_usable().then(|| File::open(self.path(name)).ok())??;
        let start = look_up(&file, name)?.1?;
        folder::touch(&file);
        Some(Record { file, start })
    }

    /// Stores these parts as one record, if there is room. It replaces any of that name.
    pub fn store(&self, name: u128, parts: &[&[u8]]) {
        let size = parts.iter().map(|part| part.len() as u64).sum::<u64>().next_multiple_of(PAGE);
        if self.cache.is_usable() && self.cache.admits(TABLE + size) {
            self.cache.report(self.append(name, parts, size));
        }
    }

    fn append(&self, name: u128, parts: &[&[u8]], size: u64) -> io::Result<()> {
        let Some(_room) = self.cache.space().reserve(TABLE + size)? else { return Ok(()) };
        let opened = Unlocking(self.cache.folder.create(&self.path(name))?);
        let file = &opened.0;
        let extend = || {
            let start = file.metadata()?.len().max(TABLE).next_multiple_of(PAGE);
            let is_listable = start == TABLE || look_up(file, name).is_some();
            is_listable.then(|| file.set_len(start + size).map(|()| start)).transpose()
        };
        // The lock keeps two writers from taking the same space or the same entry.
        let start = lock::while_locked(file, 0..TABLE, LOCK_PATIENCE, extend)?;
        let Some(start) = start.flatten() else { return Ok(()) };

        parts
            .iter()
            .try_fold(start, |at, part| file.write_all_at(part, at).map(|()| at + part.len() as u64))?;
        let entry =
            [(((start - TABLE) / PAGE + 1) as u32).to_le_bytes(), ((name >> 64) as u32).to_le_bytes()];
        let list =
            || look_up(file, name).map(|(at, _)| file.write_all_at(entry.as_flattened(), at)).transpose();
        lock::while_locked(file, 0..TABLE, LOCK_PATIENCE, list).map(drop)
    }
}
