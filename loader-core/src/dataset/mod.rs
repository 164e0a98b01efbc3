//! What exists: shards, the samples in them, and views that select or mix those samples.

mod auto_index;
pub mod indexing;
pub mod mix;
mod open;
pub mod pages;
mod shard;
pub mod source;
pub mod strands;
pub mod stream;
mod wids;

use std::sync::{Arc, OnceLock};

pub use self::open::{Data, OpenOptions};
use self::pages::IndexPages;
pub use self::shard::{Shard, damaged};
use crate::format::{Digest, Digester, manifest};
use crate::process::PerProcess;
use crate::stats::Meter;
use crate::store::net::{self, Net};
use crate::sync::Mutex;
use crate::{Result, cache, ensure, error};

/// Numbered samples. It never changes, and may be used from any thread and after a fork.
pub struct Dataset {
    view: View,
    samples: u64,
    mean_size: u64,
    digest: Digest,
    classes: Option<Vec<String>>,
    cache: Option<cache::Settings>,
    access: PerProcess<Access>,
}

enum View {
    Shards { shards: Vec<Arc<Shard>>, starts: Vec<u64> },
    Subset { parent: Arc<Dataset>, numbers: Vec<u64> },
    Mix { sources: Vec<Arc<Dataset>>, layout: mix::MixLayout },
}

/// What random access keeps between reads.
#[derive(Default)]
struct Access {
    pages: Mutex<IndexPages>,
    meter: Arc<Meter>,
    net: OnceLock<Arc<Net>>,
}

/// Where a sample is.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub shard: &'a Arc<Shard>,
    pub row: u64,
    /// Which dataset of the outermost mix it comes from.
    pub source: u32,
}

impl Dataset {
    fn of_shards(
        shards: Vec<Arc<Shard>>,
        classes: Option<Vec<String>>,
        cache: Option<cache::Settings>,
    ) -> Self {
        let mut samples = 0;
        let start = |shard: &Arc<Shard>| {
            samples += shard.summary.samples;
            samples - shard.summary.samples
        };
        let starts = shards.iter().map(start).collect();
        let bytes: u128 = shards.iter().map(|shard| u128::from(shard.summary.size)).sum();
        let (mean_size, digest) = (
            (bytes / u128::from(samples.max(1))) as u64,
            manifest::digest(shards.iter().map(|shard| shard.summary)),
        );
        Self {
            view: View::Shards { shards, starts },
            samples,
            mean_size,
            digest,
            classes,
            cache,
            access: PerProcess::default(),
        }
    }

    /// The samples with these numbers, in the parent's order.
    pub fn subset(parent: Arc<Self>, mut numbers: Vec<u64>) -> Result<Self> {
        ensure!(
            !parent.drifts(),
            Usage,
            "this Mix draws other samples in each epoch, so a subset of it would too; take subsets of its sources, and mix those"
        );
        numbers.sort_unstable();
        let last = *numbers
            .last()
            .ok_or_else(|| error!(Usage, "the subset is empty; select at least one sample"))?;
        ensure!(
            last < parent.samples,
            Usage,
            "the subset names sample {last}, but there are only {}",
            parent.samples
        );
        if let Some(pair) = numbers.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(error!(
                Usage,
                "the subset names sample {} twice; to repeat samples, use Mix(repeats=...)", pair[0]
            ));
        }
        let mut digester = Digester::default();
        digester.bytes("subset").digest(parent.digest);
        for &number in &numbers {
            digester.number(number);
        }
        let (samples, mean_size, classes) = (numbers.len() as u64, parent.mean_size, parent.classes.clone());
        let (cache, view, access) =
            (parent.cache.clone(), View::Subset { parent, numbers }, PerProcess::default());
        Ok(Self { view, samples, mean_size, digest: digester.finish(), classes, cache, access })
    }

    pub fn mix(sources: Vec<Arc<Self>>, amounts: &mix::Amounts, size: Option<u64>) -> Result<Self> {
        let extents =
            sources.iter().map(|source| mix::Extent { samples: source.samples, mean_size: source.mean_size });
        let layout = mix::MixLayout::new(extents.collect(), amounts, size)?;
        let mut digester = Digester::default();
        digester.bytes("mix");
        for (source, &count) in sources.iter().zip(&layout.counts) {
            digester.digest(source.digest).number(count);
        }
        // Labels have one meaning only if all sources agree on it.
        let classes = sources[0]
            .classes
            .clone()
            .filter(|_| sources.iter().all(|source| source.classes == sources[0].classes));
        let mut named = sources.iter().filter_map(|source| source.classes.as_ref());
        if named.next().is_some_and(|first| named.any(|other| other != first)) {
            log::warn!(
                "the datasets of a mix number their classes differently; if their labels are to agree, pack them with --classes-from"
            );
        }
        let (samples, mean_size, access) = (layout.size, layout.mean_size, PerProcess::default());
        let cache = sources.iter().find_map(|source| source.cache.clone());
        Ok(Self {
            view: View::Mix { sources, layout },
            samples,
            mean_size,
            digest: digester.finish(),
            classes,
            cache,
            access,
        })
    }

    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// Shard bytes for each sample.
    pub fn mean_size(&self) -> u64 {
        self.mean_size
    }

    /// Stands for the contents and their order, wherever they are stored.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn classes(&self) -> Option<&[String]> {
        self.classes.as_deref()
    }

    /// Its cache, or that of the first source that has one.
    pub fn cache(&self) -> Option<&cache::Settings> {
        self.cache.as_ref()
    }

    /// The shards, unless this is a subset or a mix.
    pub fn shards(&self) -> &[Arc<Shard>] {
        match &self.view {
            View::Shards { shards, .. } => shards,
            _ => &[],
        }
    }

    /// The samples that an epoch draws from each source, if this is a mix or part of one.
    pub fn mix_counts(&self) -> Option<&[u64]> {
        match &self.view {
            View::Shards { .. } => None,
            View::Subset { parent, .. } => parent.mix_counts(),
            View::Mix { layout, .. } => Some(&layout.counts),
        }
    }

    /// Whether a number stands for different samples in different epochs.
    fn drifts(&self) -> bool {
        let View::Mix { sources, layout } = &self.view else { return false };
        sources
            .iter()
            .zip(&layout.counts)
            .any(|(source, count)| !count.is_multiple_of(source.samples) || source.drifts())
    }

    /// Whether it leaves out samples between those that it has.
    pub fn has_gaps(&self) -> bool {
        match &self.view {
            View::Shards { .. } => false,
            View::Subset { .. } => true,
            View::Mix { sources, .. } => sources.iter().any(|source| source.has_gaps()),
        }
    }

    /// Where sample `number` is. Only a mix depends on the epoch.
    pub fn locate(&self, epoch: u64, number: u64) -> Place<'_> {
        match &self.view {
            View::Shards { shards, starts } => {
                let at = starts.partition_point(|&start| start <= number) - 1;
                Place { shard: &shards[at], row: number - starts[at], source: 0 }
            }
            View::Subset { parent, numbers } => parent.locate(epoch, numbers[number as usize]),
            View::Mix { sources, layout } => {
                let (source, number) = layout.locate(epoch, number);
                Place { source: source as u32, ..sources[source].locate(epoch, number) }
            }
        }
    }

    /// One sample's bytes, checked.
    pub fn read(&self, place: Place<'_>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        let entry = pages::entry(&self.access.get().pages, place.shard, place.row, meter)?;
        place.shard.sample(&entry, meter)
    }

    /// As [`read`](Self::read), for a caller who will be back: connections stay open.
    pub fn get(&self, number: u64) -> Result<(Place<'_>, Vec<u8>)> {
        ensure!(number < self.samples, Usage, "there is no sample {number} in {}", self.samples);
        let (access, place) = (self.access.get(), self.locate(0, number));
        if !place.shard.data.is_plain_file() {
            access.net.get_or_init(net::lease);
        }
        Ok((place, self.read(place, &access.meter)?))
    }
}
