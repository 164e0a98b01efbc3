//! Fills the cache ahead of a job.

use std::ops::Range;
use std::sync::Arc;

use loader_base::progress::Progress;
use loader_base::stats::Meter;
use loader_base::{Result, ensure, parallel};
use loader_core::dataset::{Dataset, Shard};
use loader_core::order::{Batching, Order, Schedule};
use loader_core::rows::growth::Epochs;
use loader_format::index::Entry;
use loader_store::net;
use serde::Serialize;

const SPAN: u64 = 8 << 20;
const CONNECTIONS: usize = 16;

#[derive(Default, Serialize)]
pub struct Staged {
    pub samples: u64,
    pub bytes: u64,
    /// What came from the source, which is less if some was cached already.
    pub fetched_bytes: u64,
    /// The part of `bytes` that the cache had no room for.
    pub left_out_bytes: u64,
}

/// Returns the samples that these ranks read in every epoch, when shuffled by strands or not at all.
pub fn share(dataset: &Dataset, batching: Batching, ranks: Range<u64>) -> Result<Vec<Range<u64>>> {
    let schedule = Schedule::new(batching, Epochs::alike(dataset.samples(), dataset.mean_size()))?;
    let shape = schedule.shape(schedule.start(0), 0);
    let mut ranges: Vec<_> = ranks.flat_map(|rank| shape.share(rank, batching.world_size)).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| (last.end == next.start).then(|| last.end = next.end).is_some());
    Ok(ranges)
}

/// Reads these samples of a dataset that has a cache, and checks them.
pub fn stage(dataset: &Dataset, samples: &[Range<u64>], progress: &dyn Progress) -> Result<Staged> {
    let usable = dataset.shards().iter().all(|shard| shard.data.cache().is_some());
    ensure!(usable, Storage, "the cache cannot be used; choose a folder that you can write to");
    let (_net, meter) = (net::lease(), Arc::<Meter>::default());
    let total: u64 = samples.iter().map(|range| range.end - range.start).sum();
    progress.begin("staging", total * dataset.mean_size());

    let step = (SPAN / dataset.mean_size()).max(1);
    let pieces = samples.iter().flat_map(|range| {
        range.clone().step_by(step as usize).map(|start| start..range.end.min(start + step))
    });
    let read = |piece: Range<u64>| {
        let entry = |number| {
            let place = dataset.locate(number);
            // A loader that reads only some members looks them up in another part of the index.
            if place.shard.summary.index_size.is_some() {
                dataset.listed(place, &meter)?;
            }
            Ok((place.shard, dataset.entry(place.shard, place.row, &meter)?))
        };
        let entries = piece.map(entry).collect::<Result<Vec<_>>>()?;
        entries
            .chunk_by(|a, b| a.0.id == b.0.id)
            .map(|span| stage_span(span, &meter))
            .collect::<Result<Vec<_>>>()
    };
    let mut staged = Staged::default();
    parallel::ordered(pieces, CONNECTIONS, read, |spans| {
        for span in spans {
            progress.advance(span.samples * dataset.mean_size());
            staged.samples += span.samples;
            staged.bytes += span.bytes;
            staged.left_out_bytes += span.left_out_bytes;
        }
        Ok(())
    })?;
    Ok(Staged { fetched_bytes: meter.remote.bytes() + meter.file.bytes(), ..staged })
}

fn stage_span(samples: &[(&Arc<Shard>, Entry)], meter: &Arc<Meter>) -> Result<Staged> {
    let entries: Vec<Entry> = samples.iter().map(|&(_, entry)| entry).collect();
    let left_out_bytes = loader_core::fetch::direct::fill_cache(samples[0].0, &entries, meter)?;
    let bytes = entries[entries.len() - 1].range().end - entries[0].offset;
    Ok(Staged { samples: samples.len() as u64, bytes, fetched_bytes: 0, left_out_bytes })
}
