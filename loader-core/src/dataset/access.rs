//! Reads single samples, in any order.

use std::sync::{Arc, OnceLock};

use loader_base::stats::Meter;
use loader_base::sync::Mutex;
use loader_base::{Result, ensure};
use loader_format::index::Entry;
use loader_format::index::members::MemberPage;
use loader_format::sample::{Layout, SampleBytes};
use loader_format::tar;
use loader_store::net::{self, Net};

use super::members::{ChosenMember, ListedSample, MemberChoice};
use super::pages::{self, EntryPage, IndexPages};
use super::{Dataset, Place, Shard};

/// What random access keeps between reads.
#[derive(Default)]
pub(super) struct Access {
    entries: Mutex<IndexPages<EntryPage>>,
    members: Mutex<IndexPages<Arc<MemberPage>>>,
    pub meter: Arc<Meter>,
    net: OnceLock<Arc<Net>>,
}

impl Dataset {
    pub fn entry(&self, shard: &Shard, row: u64, meter: &Arc<Meter>) -> Result<Entry> {
        let (page, at) = shard.page_of(row);
        Ok(pages::load(&self.access.get().entries, shard, page, meter)?[at])
    }

    /// What the indexes say of each of a sample's parts.
    pub fn listed(&self, place: Place<'_>, meter: &Arc<Meter>) -> Result<Vec<ListedSample>> {
        let listed = |(shard, row): (&Arc<Shard>, u64)| {
            let (page, at) = shard.page_of(row);
            Ok(ListedSample::new(&*pages::load(&self.access.get().members, shard, page, meter)?, at))
        };
        place.parts().map(listed).collect()
    }

    /// One sample's members, checked, as they would stand in a tar.
    pub fn read(
        &self,
        place: Place<'_>,
        choice: Option<&MemberChoice>,
        meter: &Arc<Meter>,
    ) -> Result<Vec<u8>> {
        let Some(choice) = choice else { return self.read_whole(place, meter) };
        let shards: Vec<_> = place.parts().map(|(shard, _)| shard).collect();
        let listed = self.listed(place, meter)?;
        let key = &listed[0].key[..];
        let mut out = Vec::new();
        for ChosenMember { extension, part, entry } in
            choice.choose(&listed).map_err(|error| error.at(place.shard.location()))?
        {
            let data = entry.map(|entry| shards[part].sample(&entry, Some(key), meter)).transpose()?;
            tar::write_member(
                &mut out,
                &[key, b".", extension.as_bytes()].concat(),
                &data.unwrap_or_default(),
            );
        }
        Ok(out)
    }

    fn read_whole(&self, place: Place<'_>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        let read =
            |(shard, row): (&Arc<Shard>, u64)| shard.sample(&self.entry(shard, row, meter)?, None, meter);
        let mut parts = place.parts().map(read).collect::<Result<Vec<_>>>()?;
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        let parts: Vec<&[u8]> = parts.iter().map(Vec::as_slice).collect();
        let joined = Layout::default().read(SampleBytes::Layered(&parts)).map(|sample| sample.to_tar());
        joined.map_err(|error| error.at(place.shard.location()))
    }

    /// A whole sample, for a caller who will be back.
    pub fn get(&self, number: u64) -> Result<(Place<'_>, Vec<u8>)> {
        let place = self.visit(0, number)?;
        Ok((place, self.read_whole(place, &self.access.get().meter)?))
    }

    /// Finds a sample, and from then on keeps connections open.
    pub(super) fn visit(&self, epoch: u64, number: u64) -> Result<Place<'_>> {
        ensure!(number < self.samples, Usage, "there is no sample {number} in {}", self.samples);
        let place = self.locate(epoch, number);
        if place.parts().any(|(shard, _)| !shard.data.is_plain_file()) {
            self.access.get().net.get_or_init(net::lease);
        }
        Ok(place)
    }
}
