//! Says which samples exist, and where they are stored. It reads manifests and indexes, and never sample data.

mod access;
pub mod auto_index;
mod catalog;
mod classes;
mod columns;
pub mod conversion;
pub mod indexing;
mod keys;
mod layer;
pub(crate) mod lookup;
pub(crate) mod members;
mod neighbours;
mod open;
pub(crate) mod pages;
pub mod selection;
mod shard;
pub mod shard_columns;

pub mod source;
pub mod splits;
pub(crate) mod strands;
pub mod stream;
pub mod subset;

mod wids;

use std::sync::{Arc, OnceLock};

use loader_base::process::PerProcess;
use loader_format::{Digest, Digester, manifest};
use loader_store::cache;

use self::access::Access;
pub use self::catalog::Catalog;
pub use self::classes::Classes;
pub use self::keys::FoundKeys;
use self::keys::KeyTable;
use self::layer::Layer;
pub use self::open::{OpenOptions, Opened};
use self::selection::Selection;
pub use self::shard::{Blob, Shard};

/// Numbered samples. It never changes, and may be used from any thread and after a fork.
pub struct Dataset {
    view: View,
    samples: u64,
    /// The mean size of a sample without its layers, so that joining a layer does not change the order.
    mean_size: u64,
    /// The mean size of a sample with its layers.
    stored_size: u64,
    /// A digest of the samples and their order, whatever layers they have.
    numbering: Digest,
    /// A digest of the layers, if there are any.
    layers: Option<Digest>,
    classes: Classes,
    cache: Option<cache::Settings>,
    key_table: OnceLock<KeyTable>,
    access: PerProcess<Access>,
}

enum View {
    Shards {
        shards: Vec<Arc<Shard>>,
        starts: Vec<u64>,
        catalogs: Vec<Arc<Catalog>>,
    },
    /// The base is always a view of shards.
    Joined {
        base: Arc<Dataset>,
        layers: Vec<Layer>,
    },
    Subset {
        parent: Arc<Dataset>,
        selection: Arc<Selection>,
    },
    Concatenated {
        parts: Vec<Arc<Dataset>>,
        /// The number of each part's first sample.
        starts: Vec<u64>,
    },
}

/// Where a sample is.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub shard: &'a Arc<Shard>,
    pub row: u64,
    /// The sample's number among those that are used. Unlike its row, it has no gaps where a subset leaves samples out.
    pub ordinal: u64,
    layers: &'a [Layer],
    /// Its number in the dataset that the layers were made for.
    base_number: u64,
}

impl<'a> Place<'a> {
    /// Returns the sample's shard and row, and then its shard and row in each layer that has it.
    #[inline]
    pub fn parts(self) -> impl Iterator<Item = (&'a Arc<Shard>, u64)> {
        let in_layers = self.layers.iter().filter_map(move |layer| layer.locate(self.base_number));
        std::iter::once((self.shard, self.row)).chain(in_layers)
    }

    /// Returns the shard of one of the sample's [parts](Self::parts).
    pub(crate) fn shard_of_part(self, part: usize) -> &'a Arc<Shard> {
        self.parts().nth(part).expect("each listed part has a place").0
    }
}

/// Returns where each of several parts begins, given their sizes.
pub(crate) fn starts_of(sizes: impl Iterator<Item = u64>) -> Vec<u64> {
    sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect()
}

/// Returns the part that holds a number, and the number's place in that part.
#[inline]
pub(crate) fn part_of(starts: &[u64], number: u64) -> (usize, u64) {
    let part = starts.partition_point(|&start| start <= number) - 1;
    (part, number - starts[part])
}

/// Returns the mean of values that each come after their weight, rounded down.
pub(crate) fn weighted_mean(values: impl Iterator<Item = (u64, u64)>) -> u64 {
    let add = |(weights, sum), (weight, value)| {
        (weights + u128::from(weight), sum + u128::from(weight) * u128::from(value))
    };
    let (weights, sum): (u128, u128) = values.fold((0, 0), add);
    (sum / weights.max(1)) as u64
}

impl Dataset {
    fn of_shards(shards: Vec<Arc<Shard>>, classes: Classes, cache: Option<cache::Settings>) -> Self {
        let samples: u64 = shards.iter().map(|shard| shard.summary.samples).sum();
        let starts = starts_of(shards.iter().map(|shard| shard.summary.samples));
        let bytes: u128 = shards.iter().map(|shard| u128::from(shard.summary.size)).sum();
        let mean_size = (bytes / u128::from(samples.max(1))) as u64;
        let runs = shards.chunk_by(|one, next| Arc::ptr_eq(&one.catalog, &next.catalog));
        let catalogs = runs.map(|run| run[0].catalog.clone()).collect();
        Self {
            numbering: manifest::digest(shards.iter().map(|shard| shard.summary)),
            view: View::Shards { shards, starts, catalogs },
            samples,
            mean_size,
            stored_size: mean_size,
            layers: None,
            classes,
            cache,
            key_table: OnceLock::new(),
            access: PerProcess::default(),
        }
    }

    /// Returns a copy of this dataset with another view.
    fn with_view(&self, view: View) -> Self {
        Self {
            view,
            classes: self.classes.clone(),
            cache: self.cache.clone(),
            key_table: OnceLock::new(),
            access: PerProcess::default(),
            ..*self
        }
    }

    /// Returns the samples of these datasets, one dataset after another. There must be at least one.
    pub(crate) fn concatenated(parts: Vec<Arc<Self>>) -> Self {
        let (mut numbering, mut layers) = (Digester::default(), Digester::default());
        numbering.bytes("concatenated");
        for part in &parts {
            numbering.digest(part.numbering);
            layers.digest(part.layers.unwrap_or_default());
        }
        let starts = starts_of(parts.iter().map(|part| part.samples));
        Self {
            samples: parts.iter().map(|part| part.samples).sum(),
            mean_size: weighted_mean(parts.iter().map(|part| (part.samples, part.mean_size))),
            stored_size: weighted_mean(parts.iter().map(|part| (part.samples, part.stored_size))),
            numbering: numbering.finish(),
            layers: parts.iter().any(|part| part.layers.is_some()).then(|| layers.finish()),
            classes: Classes::of_all(parts.iter().map(|part| part.classes.clone())),
            cache: parts.iter().find_map(|part| part.cache.clone()),
            view: View::Concatenated { parts, starts },
            key_table: OnceLock::new(),
            access: PerProcess::default(),
        }
    }

    /// Concatenates datasets. Whole datasets give just what opening all their paths together would give.
    pub(crate) fn concatenated_as_opened(parts: Vec<Arc<Self>>) -> Self {
        let are_whole = parts.iter().all(|part| matches!(part.view, View::Shards { .. }));
        let shards = parts.iter().flat_map(|part| part.shards()).cloned().collect();
        let all = Self::concatenated(parts);
        if are_whole { Self::of_shards(shards, all.classes, all.cache) } else { all }
    }

    /// Returns the dataset as it was before some of its last shards were appended.
    ///
    /// `is_it` gets the digest and the number of samples of each dataset that it could have been.
    pub fn before_append(&self, is_it: impl Fn(Digest, u64) -> bool) -> Option<Arc<Self>> {
        let (mut numbering, mut samples) = (Digester::default(), 0);
        let (_, earlier) = self.shards().split_last()?;
        let last = earlier.iter().position(|shard| {
            samples += shard.summary.samples;
            samples > 0 && is_it(self.digest_with(numbering.digest(shard.summary.digest).finish()), samples)
        })?;
        let base =
            Arc::new(Self::of_shards(earlier[..=last].to_vec(), self.classes.clone(), self.cache.clone()));
        let View::Joined { layers, .. } = &self.view else { return Some(base) };
        let joined = base.with_view(View::Joined { base: base.clone(), layers: layers.clone() });
        Some(Arc::new(Self { layers: self.layers, stored_size: self.stored_size, ..joined }))
    }

    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// Returns the mean size of a sample in its own shard. The order depends on it.
    pub fn mean_size(&self) -> u64 {
        self.mean_size
    }

    /// Returns the mean size of a sample with its layers.
    pub(crate) fn stored_size(&self) -> u64 {
        self.stored_size
    }

    /// Returns a digest of the contents and their order, which is the same wherever they are stored.
    pub fn digest(&self) -> Digest {
        self.digest_with(self.numbering)
    }

    /// Returns the digest that the dataset's layers would give together with another numbering.
    pub(crate) fn digest_with(&self, numbering: Digest) -> Digest {
        let joined = |layers| Digester::default().bytes("joined").digest(numbering).digest(layers).finish();
        self.layers.map_or(numbering, joined)
    }

    pub fn classes(&self) -> Option<&[String]> {
        self.classes.names()
    }

    /// Returns the dataset's cache, or the cache of the first source that has one.
    pub fn cache(&self) -> Option<&cache::Settings> {
        self.cache.as_ref()
    }

    /// Describes a label that means different classes in different parts, if there is one.
    pub fn class_conflict(&self) -> Option<&str> {
        self.classes.conflict()
    }

    /// Returns the shards, or none if this is a subset or a concatenation.
    pub fn shards(&self) -> &[Arc<Shard>] {
        match &self.view {
            View::Shards { shards, .. } => shards,
            View::Joined { base, .. } => base.shards(),
            View::Subset { .. } | View::Concatenated { .. } => &[],
        }
    }

    /// Returns the plain datasets of shards that this one is made of, including its layers.
    fn leaves(&self) -> Vec<&Self> {
        match &self.view {
            View::Shards { .. } => vec![self],
            View::Joined { base, layers } => {
                std::iter::once(&**base).chain(layers.iter().map(|layer| &*layer.dataset)).collect()
            }
            View::Subset { parent, .. } => parent.leaves(),
            View::Concatenated { parts, .. } => parts.iter().flat_map(|part| part.leaves()).collect(),
        }
    }

    pub fn catalogs(&self) -> Vec<&Arc<Catalog>> {
        match &self.view {
            View::Shards { catalogs, .. } => catalogs.iter().collect(),
            _ => self.leaves().into_iter().flat_map(Self::catalogs).collect(),
        }
    }

    /// Returns whether all shards are files on this machine, with no cache in front of them.
    pub fn is_local(&self) -> bool {
        self.leaves().into_iter().flat_map(Self::shards).all(|shard| shard.data.is_plain_file())
    }

    /// Returns whether each shard gives one stretch of the dataset's samples, in storage order.
    pub(crate) fn follows_storage(&self) -> bool {
        match &self.view {
            View::Shards { .. } | View::Joined { .. } => true,
            View::Subset { parent, .. } => parent.follows_storage(),
            View::Concatenated { .. } => false,
        }
    }

    /// Returns where a sample is stored.
    pub fn locate(&self, number: u64) -> Place<'_> {
        match &self.view {
            View::Shards { shards, starts, .. } => {
                let (shard, row) = part_of(starts, number);
                Place { shard: &shards[shard], row, ordinal: number, layers: &[], base_number: number }
            }
            View::Joined { base, layers } => Place { layers, ..base.locate(number) },
            View::Subset { parent, selection } => {
                Place { ordinal: number, ..parent.locate(selection.number(number)) }
            }
            View::Concatenated { parts, starts } => {
                let (part, number_in_part) = part_of(starts, number);
                Place { ordinal: number, ..parts[part].locate(number_in_part) }
            }
        }
    }
}
