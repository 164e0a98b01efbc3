//! What one thread keeps between the rows that it looks up.

use std::sync::Arc;

use loader_base::Result;
use loader_base::stats::Meter;
use loader_base::type_map::TypeMap;
use loader_format::index::members::MemberPage;

use crate::dataset::Dataset;
use crate::dataset::lookup::{Lookup, ShardList};
use crate::dataset::members::ListedSample;
use crate::dataset::pages::IndexPages;

pub(crate) const MEMORY_FOR_ONE_CALLER: u64 = 128 << 20;

/// Everything in it can be loaded again, so nothing here belongs in a saved state.
pub struct RowCache {
    /// Counts the reads that are made for rows.
    pub meter: Arc<Meter>,
    /// The memory that the loader has for all its reading. Rows should keep well under half of it here.
    pub memory: u64,
    /// Each kind of rows keeps a value of its own type here. Several rows of one kind share it.
    pub state: TypeMap,
    lookup: Lookup<Arc<MemberPage>, (usize, usize)>,
}

impl RowCache {
    pub fn new(memory: u64, pages: IndexPages<Arc<MemberPage>>, meter: Arc<Meter>) -> Self {
        Self { meter, memory, state: TypeMap::default(), lookup: Lookup::new(pages) }
    }

    /// Returns a cache for work outside a loader.
    pub(crate) fn for_one_caller(meter: Arc<Meter>) -> Self {
        Self::new(MEMORY_FOR_ONE_CALLER, IndexPages::default(), meter)
    }

    /// Returns what the indexes say of each of these samples, in its own shard and then in those of its layers.
    pub fn listed(&mut self, samples: &[(&Dataset, u64)]) -> Result<Vec<Result<Vec<ListedSample>>>> {
        let mut shards = ShardList::default();
        let mut found: Vec<Result<Vec<ListedSample>>> = Vec::with_capacity(samples.len());
        for (place, &(dataset, number)) in samples.iter().enumerate() {
            let parts = dataset.locate(number).parts().enumerate().map(|(part, (shard, row))| {
                let (page, at) = shard.page_of(row);
                self.lookup.pages.with_page(shard, page, |page| ListedSample::new(page, at)).unwrap_or_else(
                    || {
                        self.lookup.defer(shard, shards.place_of(shard), row, (place, part));
                        ListedSample::default()
                    },
                )
            });
            found.push(Ok(parts.collect()));
        }
        self.lookup.load(&shards.shards, &self.meter, |(place, part), page| {
            match (&mut found[place], page) {
                (Ok(parts), Ok((page, at))) => parts[part] = ListedSample::new(page, at),
                (sample, Err(error)) => *sample = Err(error),
                (Err(_), Ok(_)) => {}
            }
        })?;
        Ok(found)
    }
}
