//! Records of any size in the cache, by a 128-bit name. Their readers check what they hold.
//!
//! They share files that the ledger counts and evicts like any others. A file's table lists the place
//! of each record, and 32 bits of its name.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::chunk::{Chunk, PAGE, TABLE};
use super::{Cache, Settings};
use crate::format::{Digest, Digester, array};

/// A quarter of what a table can list, so that chance never fills one.
const RECORDS_IN_A_FILE: u64 = 128;

pub struct Records {
    cache: Arc<Cache>,
    files: u64,
}

pub struct Record {
    file: Chunk,
    start: u64,
}

impl Record {
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Option<()> {
        self.file.file().read_exact_at(out, self.start + offset as u64).ok()
    }
}

/// The place in the table of a name's entry, or else of a free one, and where its record begins.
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
    /// Room for about `count` records that belong to a dataset.
    pub fn open(settings: &Settings, dataset: Digest, count: u64) -> Self {
        let own = Digester::default().bytes("records").digest(dataset).finish();
        Self {
            cache: Cache::open(settings, own, Arc::default()),
            files: count.div_ceil(RECORDS_IN_A_FILE).max(1),
        }
    }

    fn path(&self, name: u128) -> PathBuf {
        self.cache.folder.chunk_path(self.cache.dataset, Digest(self.files.into()), name as u64 % self.files)
    }

    pub fn find(&self, name: u128) -> Option<Record> {
        let file = Chunk::new(self.cache.is_usable().then(|| File::open(self.path(name)).ok())??, 0);
        let start = look_up(file.file(), name)?.1?;
        file.touch();
        Some(Record { file, start })
    }

    /// Stores these parts as one record, if there is room. It replaces any of that name.
    pub fn store(&self, name: u128, parts: &[&[u8]]) {
        let (cache, pages) =
            (&self.cache, parts.iter().map(|part| part.len() as u64).sum::<u64>().div_ceil(PAGE));
        let write = || {
            let file = cache.folder.create(&self.path(name))?;
            let is_listable = file.metadata()?.len() < TABLE || look_up(&file, name).is_some();
            let Some(start) = is_listable.then(|| cache.grow(&file, pages)).flatten() else {
                return Ok(());
            };
            parts
                .iter()
                .try_fold(start, |at, part| file.write_all_at(part, at).map(|()| at + part.len() as u64))?;
            let entry =
                [(((start - TABLE) / PAGE + 1) as u32).to_le_bytes(), ((name >> 64) as u32).to_le_bytes()];
            // The ledger's lock keeps two writers from taking the same free entry.
            cache.with_ledger(|_| {
                look_up(&file, name).map(|(at, _)| file.write_all_at(entry.as_flattened(), at)).transpose()
            });
            Ok(())
        };
        if let Some(Err(cause)) = (cache.is_usable() && cache.admits(pages)).then(write) {
            cache.fail(&cause);
        }
    }
}
