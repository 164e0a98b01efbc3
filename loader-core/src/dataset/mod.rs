//! What exists: shards, the samples in them, and views that select, join or mix those samples.

mod access;
mod auto_index;
pub mod blend;
mod catalog;
mod classes;
mod columns;
mod data;
pub mod indexing;
mod keys;
mod layer;
mod member_file;
pub mod members;
pub mod mix;
mod neighbours;
mod open;
pub mod pages;
pub mod selection;
mod shard;
pub mod shard_columns;
pub mod sort_column;
pub mod source;
pub mod splits;
pub mod strands;
pub mod stream;
pub mod subset;
pub mod timeline;
pub mod tokens;
mod wids;

use std::sync::{Arc, OnceLock};

use loader_base::process::PerProcess;
use loader_base::{Result, ensure};
use loader_format::{Digest, Digester, manifest};
use loader_store::cache;

use self::access::Access;
pub use self::catalog::Catalog;
pub use self::classes::Classes;
pub use self::data::Data;
pub use self::keys::FoundKeys;
use self::keys::KeyTable;
use self::layer::Layer;
pub use self::member_file::MemberFile;
pub use self::open::OpenOptions;
use self::selection::Selection;
pub use self::shard::{Shard, damaged};

/// Numbered samples. It never changes, and may be used from any thread and after a fork.
pub struct Dataset {
    view: View,
    samples: u64,
    /// Without layers, so that joining one does not change the order.
    mean_size: u64,
    /// With them.
    stored_size: u64,
    /// Stands for the samples and their order, whatever layers they have.
    numbering: Digest,
    /// Stands for those layers.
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
    Mix {
        sources: Vec<Arc<Dataset>>,
        layout: mix::MixLayout,
    },
}

/// Where a sample is.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub shard: &'a Arc<Shard>,
    pub row: u64,
    /// Which dataset of the outermost mix it comes from.
    pub source: u32,
    /// Goes up by one from a sample to the next that is used, whatever a subset leaves out between them.
    pub ordinal: u64,
    layers: &'a [Layer],
    /// Its number in the dataset that the layers were made for.
    base_number: u64,
}

impl<'a> Place<'a> {
    /// Its shard and row, and then those in each layer that has it.
    #[inline]
    pub fn parts(self) -> impl Iterator<Item = (&'a Arc<Shard>, u64)> {
        let in_layers = self.layers.iter().filter_map(move |layer| layer.locate(self.base_number));
        std::iter::once((self.shard, self.row)).chain(in_layers)
    }

    /// The shard of one of those.
    pub fn shard_of_part(self, part: usize) -> &'a Arc<Shard> {
        self.parts().nth(part).expect("each listed part has a place").0
    }
}

impl Dataset {
    fn of_shards(shards: Vec<Arc<Shard>>, classes: Classes, cache: Option<cache::Settings>) -> Self {
        let mut samples = 0;
        let start = |shard: &Arc<Shard>| {
            samples += shard.summary.samples;
            samples - shard.summary.samples
        };
        let starts = shards.iter().map(start).collect();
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

    /// A dataset that is like this one but for its view.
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

    pub fn mix(sources: Vec<Arc<Self>>, amounts: &mix::Amounts, size: Option<u64>) -> Result<Self> {
        let extents =
            sources.iter().map(|source| mix::Extent { samples: source.samples, mean_size: source.mean_size });
        let layout = mix::MixLayout::new(extents.collect(), amounts, size)?;
        let mut digester = Digester::default();
        digester.bytes("mix");
        for (source, &count) in sources.iter().zip(&layout.counts) {
            digester.digest(source.numbering).number(count);
        }
        let layers = sources.iter().any(|source| source.layers.is_some()).then(|| {
            let mut digester = Digester::default();
            for source in &sources {
                digester.digest(source.layers.unwrap_or_default());
            }
            digester.finish()
        });
        let classes = Classes::of_all(sources.iter().map(|source| source.classes.clone()));
        let weighted = sources.iter().zip(&layout.counts);
        let stored: u128 =
            weighted.map(|(source, &count)| u128::from(count) * u128::from(source.stored_size)).sum();
        Ok(Self {
            samples: layout.size,
            mean_size: layout.mean_size,
            stored_size: (stored / u128::from(layout.size)) as u64,
            numbering: digester.finish(),
            layers,
            classes,
            cache: sources.iter().find_map(|source| source.cache.clone()),
            view: View::Mix { sources, layout },
            key_table: OnceLock::new(),
            access: PerProcess::default(),
        })
    }

    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// Shard bytes for each sample, on which the order depends.
    pub fn mean_size(&self) -> u64 {
        self.mean_size
    }

    /// The same with the bytes of its layers.
    pub fn stored_size(&self) -> u64 {
        self.stored_size
    }

    /// Stands for the contents and their order, wherever they are stored.
    pub fn digest(&self) -> Digest {
        let joined =
            |layers| Digester::default().bytes("joined").digest(self.numbering).digest(layers).finish();
        self.layers.map_or(self.numbering, joined)
    }

    pub fn classes(&self) -> Option<&[String]> {
        self.classes.names()
    }

    /// Its cache, or that of the first source that has one.
    pub fn cache(&self) -> Option<&cache::Settings> {
        self.cache.as_ref()
    }

    /// The shards, unless this is a subset or a mix.
    pub fn shards(&self) -> &[Arc<Shard>] {
        match &self.view {
            View::Shards { shards, .. } => shards,
            View::Joined { base, .. } => base.shards(),
            View::Subset { .. } | View::Mix { .. } => &[],
        }
    }

    /// The views of shards that it is made of, layers included.
    fn leaves(&self) -> Vec<&Self> {
        match &self.view {
            View::Shards { .. } => vec![self],
            View::Joined { base, layers } => {
                std::iter::once(&**base).chain(layers.iter().map(|layer| &*layer.dataset)).collect()
            }
            View::Subset { parent, .. } => parent.leaves(),
            View::Mix { sources, .. } => sources.iter().flat_map(|source| source.leaves()).collect(),
        }
    }

    pub fn catalogs(&self) -> Vec<&Arc<Catalog>> {
        match &self.view {
            View::Shards { catalogs, .. } => catalogs.iter().collect(),
            _ => self.leaves().into_iter().flat_map(Self::catalogs).collect(),
        }
    }

    /// The samples that an epoch draws from each source, if this is a mix or part of one.
    pub fn mix_counts(&self) -> Option<&[u64]> {
        match &self.view {
            View::Shards { .. } | View::Joined { .. } => None,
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

    fn check_fixed(&self, consequence: &str) -> Result<()> {
        ensure!(!self.drifts(), Usage, "this Mix draws other samples in each epoch, so {consequence}");
        Ok(())
    }

    /// Where sample `number` is. Only a mix depends on the epoch.
    pub fn locate(&self, epoch: u64, number: u64) -> Place<'_> {
        match &self.view {
            View::Shards { shards, starts, .. } => {
                let at = starts.partition_point(|&start| start <= number) - 1;
                let row = number - starts[at];
                Place {
                    shard: &shards[at],
                    row,
                    source: 0,
                    ordinal: number,
                    layers: &[],
                    base_number: number,
                }
            }
            View::Joined { base, layers } => Place { layers, ..base.locate(epoch, number) },
            View::Subset { parent, selection } => {
                Place { ordinal: number, ..parent.locate(epoch, selection.number(number)) }
            }
            View::Mix { sources, layout } => {
                let (source, number) = layout.locate(epoch, number);
                Place { source: source as u32, ..sources[source].locate(epoch, number) }
            }
        }
    }
}
