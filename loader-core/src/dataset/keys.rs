//! Finds samples by their keys, which the indexes hold.

use std::sync::Arc;

use foldhash::HashMap;
use loader_base::{Result, error, text};
use loader_format::name::plain_key;
use loader_store::net;
use xxhash_rust::xxh3::xxh3_64;

use super::Dataset;
use super::columns::Column;
use super::selection::{Bitmap, bitmap_of_all};

/// A sorted table with one entry for each sample: a hash of its key, with its number in the low bits.
pub(super) struct KeyTable {
    entries: Vec<u64>,
    number_mask: u64,
}

/// The samples that a list of keys names.
#[derive(Default)]
pub struct FoundKeys {
    pub numbers: Bitmap,
    /// The places in the list of the keys that no sample has.
    pub missing: Vec<usize>,
    /// The places in the list of the keys that repeat an earlier one.
    pub listed_twice: Vec<usize>,
    /// The places in the list of the keys that several samples have.
    pub shared: Vec<usize>,
}

impl Dataset {
    /// Hands `take` each sample's number and key, in order, and holds only a few shards' keys.
    pub fn for_each_key(&self, mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let _net = net::lease();
        let mut numbers = 0..;
        self.for_each_piece(Column::Keys, &bitmap_of_all(self.samples), &mut |keys| {
            (0..keys.len()).zip(&mut numbers).try_for_each(|(row, number)| take(number, keys.text_at(row)))
        })
    }

    pub fn find_keys(&self, keys: &[impl AsRef<[u8]>]) -> Result<FoundKeys> {
        let mut found = FoundKeys::default();
        // For each key, its first place in the list and the number of samples that have it.
        let mut wanted = HashMap::default();
        for (place, key) in keys.iter().enumerate() {
            if wanted.entry(plain_key(key.as_ref())).or_insert((place, 0u64)).0 != place {
                found.listed_twice.push(place);
            }
        }
        self.for_each_key(|number, key| {
            if let Some((_, samples)) = wanted.get_mut(&plain_key(key)) {
                *samples += 1;
                found.numbers.insert(number);
            }
            Ok(())
        })?;
        for (place, samples) in wanted.into_values() {
            match samples {
                0 => found.missing.push(place),
                1 => {}
                _ => found.shared.push(place),
            }
        }
        found.missing.sort_unstable();
        found.shared.sort_unstable();
        Ok(found)
    }

    fn key_table(&self) -> Result<&KeyTable> {
        if let Some(table) = self.key_table.get() {
            return Ok(table);
        }
        let number_mask = self.samples.next_power_of_two() - 1;
        let mut entries = Vec::new();
        self.for_each_key(|number, key| {
            entries.push(xxh3_64(&plain_key(key)) & !number_mask | number);
            Ok(())
        })?;
        entries.sort_unstable();
        Ok(self.key_table.get_or_init(|| KeyTable { entries, number_mask }))
    }

    /// Returns the number of the sample with this key, if there is one, and the key as it is stored. The first call reads
    /// all keys, and keeps 8 bytes for each.
    pub fn find_key(&self, key: &[u8]) -> Result<Option<(u64, Box<[u8]>)>> {
        let KeyTable { entries, number_mask } = self.key_table()?;
        let plain = plain_key(key);
        let hash = xxh3_64(&plain) & !number_mask;
        let start = entries.partition_point(|&entry| entry < hash);
        let mut found = None;
        for entry in entries[start..].iter().take_while(|&entry| entry & !number_mask == hash) {
            let number = entry & number_mask;
            let listed = self.listed(self.visit(number)?, &Arc::default())?;
            if plain_key(&listed[0].key) == plain
                && let Some((first, _)) = found.replace((number, listed[0].key.clone()))
            {
                let key = text::name(key);
                return Err(error!(
                    Usage,
                    "samples {first} and {number} both have the key {key:?}; ask for one by its number"
                ));
            }
        }
        Ok(found)
    }
}
