//! Looks up single samples in the indexes, in any order.

use std::sync::{Arc, OnceLock};

use loader_base::stats::Meter;
use loader_base::sync::Mutex;
use loader_base::{Result, ensure, text};
use loader_format::index::Entry;
use loader_format::index::members::MemberPage;
use loader_store::net::{self, Net};

use super::members::ListedSample;
use super::pages::{self, EntryPage, IndexPages};
use super::{Dataset, Place, Shard};

/// What random access keeps between reads.
#[derive(Default)]
pub(super) struct Access {
    entries: Mutex<IndexPages<EntryPage>>,
    members: Mutex<IndexPages<Arc<MemberPage>>>,
    net: OnceLock<Arc<Net>>,
}

impl Dataset {
    pub fn entry(&self, shard: &Shard, row: u64, meter: &Arc<Meter>) -> Result<Entry> {
        let (page, at) = shard.page_of(row);
        Ok(pages::load(&self.access.get().entries, shard, page, meter)?[at])
    }

    /// Returns what the indexes say of each of a sample's parts.
    pub fn listed(&self, place: Place<'_>, meter: &Arc<Meter>) -> Result<Vec<ListedSample>> {
        let listed = |(shard, row): (&Arc<Shard>, u64)| {
            let (page, at) = shard.page_of(row);
            Ok(ListedSample::new(&*pages::load(&self.access.get().members, shard, page, meter)?, at))
        };
        place.parts().map(listed).collect()
    }

    /// Returns a sample's shard and key, for a message.
    pub fn describe(&self, number: u64, meter: &Arc<Meter>) -> String {
        let place = self.locate(number);
        match self.listed(place, meter) {
            Ok(parts) => format!("{}, sample {:?}", place.shard.location(), text::name(&parts[0].key)),
            Err(_) => format!("{}, sample number {number}", place.shard.location()),
        }
    }

    /// Finds a sample for a caller who will ask for more, and so keeps connections open from then on.
    pub(crate) fn visit(&self, number: u64) -> Result<Place<'_>> {
        ensure!(number < self.samples, Usage, "there is no sample {number} in {}", self.samples);
        let place = self.locate(number);
        if place.parts().any(|(shard, _)| !shard.data.is_plain_file()) {
            self.access.get().net.get_or_init(net::lease);
        }
        Ok(place)
    }
}
