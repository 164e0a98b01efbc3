//! Which members of each sample are read, where that is cheaper than reading whole samples.

use loader_format::index::columns::BYTES;
use loader_format::index::members::{ListedMember, MemberPage};
use loader_format::measure::Medium;
use loader_store::{local, mapping};

use super::{Dataset, View};
use crate::codec::parts::PartChoice;

/// Whole samples are fetched unless this much of the average one can be left out. Below it, a request for the
/// rest costs less than one for each member.
const WORTH_SKIPPING: f64 = 16_384.0;
/// A page of members costs more to load than one of entries. That pays if this fraction of the samples is used.
const MIN_USED_FRACTION: f64 = 0.125;

/// What one field needs.
#[derive(Clone, PartialEq, Eq)]
pub struct WantedMember {
    /// In lower case, by priority.
    pub extensions: Vec<String>,
    /// Whether the field reads it later, and now needs to know only that it is there.
    pub is_deferred: bool,
}

/// What one field needs of a recording, of which it does not read all.
pub struct WantedParts {
    pub field: String,
    pub extensions: Vec<String>,
    pub choice: PartChoice,
}

pub struct MemberChoice {
    pub wanted: Vec<WantedMember>,
    pub parts: Vec<WantedParts>,
    /// The loader's seed, on which the parts may depend.
    pub seed: u64,
    /// The bytes that are fetched of the average sample.
    pub mean_size: u64,
    /// Whether whole samples are fetched, because the members that are not needed are too small to be worth skipping.
    pub fetches_samples: bool,
}

/// What an index says of one sample.
#[derive(Default)]
pub struct ListedSample {
    pub key: Box<[u8]>,
    pub members: Vec<ListedMember>,
}

/// The bytes that one extension takes of the average sample.
struct MemberSize {
    extension: String,
    mean: f64,
    is_replaced: bool,
}

impl ListedSample {
    pub fn new(page: &MemberPage, row: usize) -> Self {
        Self { key: page.key(row).into(), members: page.members(row).collect() }
    }
}

/// Returns the member with the first of these extensions, and its part. Later parts replace earlier ones.
pub fn find<'a>(parts: &'a [ListedSample], extensions: &[String]) -> Option<(usize, &'a ListedMember)> {
    extensions.iter().find_map(|wanted| {
        let in_part = |part: &'a ListedSample| part.members.iter().find(|it| *it.extension == **wanted);
        parts.iter().enumerate().rev().find_map(|(number, part)| Some((number, in_part(part)?)))
    })
}

pub fn is_video(extension: &str) -> bool {
    Medium::of(extension) == Some(Medium::Video)
}

impl MemberChoice {
    /// Chooses the wanted members, and gives the bytes of the average sample that this leaves out. Returns `None` if an
    /// index does not list members.
    pub(crate) fn new(wanted: Vec<WantedMember>, dataset: &Dataset) -> Option<(Self, f64)> {
        let is_read = |size: &MemberSize| {
            !size.is_replaced
                && wanted.iter().any(|it| !it.is_deferred && it.extensions.contains(&size.extension))
        };
        let (read, skipped): (Vec<_>, Vec<_>) = dataset.member_sizes()?.into_iter().partition(is_read);
        let total = |sizes: Vec<MemberSize>| sizes.iter().map(|size| size.mean).sum::<f64>();
        let mean_size = (total(read) as u64).max(1);
        Some((Self { wanted, parts: Vec::new(), seed: 0, mean_size, fetches_samples: false }, total(skipped)))
    }

    /// Adds the parts of recordings that fields want. A row has about `row_size` of its sample's bytes.
    pub(crate) fn add_parts(&mut self, parts: Vec<WantedParts>, row_size: u64, seed: u64) {
        /// A row may be a whole film, of which a field takes only a clip. That is taken to have at most this size.
        const LARGE_PART: u64 = 1 << 20;
        self.mean_size += row_size.min(parts.len() as u64 * LARGE_PART);
        (self.parts, self.seed) = (parts, seed);
    }

    /// Chooses every member, if samples are so large that a second copy would matter.
    pub(crate) fn of_all(dataset: &Dataset) -> Option<Self> {
        const MIN_SAMPLE_BYTES: u64 = 1 << 20;
        const MAX_EXTENSIONS: usize = 64;
        let is_suitable = |all: &Vec<_>| all.len() <= MAX_EXTENSIONS && dataset.is_mappable();
        let all = dataset.all_extensions().filter(|_| dataset.stored_size() >= MIN_SAMPLE_BYTES)?;
        let all = Some(Vec::from_iter(all)).filter(is_suitable)?;
        let wanted =
            all.into_iter().map(|it| WantedMember { extensions: vec![it.into()], is_deferred: false });
        Self::if_worthwhile(wanted.collect(), dataset, true)
    }

    /// Chooses the wanted members. Returns `None` if whole samples are as cheap to read, or if an index does not list
    /// members. With `may_copy_once`, members are also chosen when little is left out, because they then go from a mapping
    /// to their slots with one copy.
    pub(crate) fn if_worthwhile(
        wanted: Vec<WantedMember>,
        dataset: &Dataset,
        may_copy_once: bool,
    ) -> Option<Self> {
        let (choice, skipped) = Self::new(wanted, dataset)?;
        if skipped >= WORTH_SKIPPING || choice.wanted.iter().any(|it| it.is_deferred) {
            return Some(choice);
        }
        let copies_once = may_copy_once && dataset.is_dense() && dataset.is_mappable();
        copies_once.then(|| Self { mean_size: dataset.stored_size(), fetches_samples: true, ..choice })
    }
}

fn scaled(sizes: Vec<MemberSize>, factor: f64) -> impl Iterator<Item = MemberSize> {
    sizes.into_iter().map(move |size| MemberSize { mean: size.mean * factor, ..size })
}

impl Dataset {
    /// Returns the bytes that the average sample has in members with these extensions, or 0 if that is unknown.
    pub(crate) fn mean_member_size(&self, extensions: &[String]) -> f64 {
        let sizes = self.member_sizes().into_iter().flatten();
        sizes.filter(|size| extensions.contains(&size.extension)).map(|size| size.mean).sum()
    }

    fn is_dense(&self) -> bool {
        let stored: u64 = self.leaves().iter().map(|leaf| leaf.samples).sum();
        self.samples >= (stored as f64 * MIN_USED_FRACTION) as u64
    }

    /// Returns whether the dataset's shards seem to be on a local disk, or to have a cache. Shards that are in place
    /// count too, because their tar headers would be made only to be parsed.
    fn is_mappable(&self) -> bool {
        let is_on_a_disk = |path| local::open_any(path).is_ok_and(|file| local::is_on_a_disk(&file));
        let mut first_shards = self.leaves().into_iter().filter_map(|leaf| leaf.shards().first());
        mapping::is_allowed()
            && first_shards.all(|shard| {
                shard.data.cache().is_some()
                    || shard.data.object.in_place().is_some()
                    || shard.location().path().is_some_and(is_on_a_disk)
            })
    }

    /// Returns the mean size of each extension from the manifests' totals, if every index lists its members.
    fn member_sizes(&self) -> Option<Vec<MemberSize>> {
        match &self.view {
            View::Shards { shards, catalogs, .. } => {
                shards.iter().all(|shard| shard.summary.index_size.is_some()).then_some(())?;
                let samples: f64 = catalogs.iter().map(|catalog| catalog.samples as f64).sum();
                let totals = catalogs.iter().flat_map(|catalog| &catalog.columns.built_in);
                let sizes = totals.filter_map(|(name, total)| {
                    let extension = name.strip_suffix(BYTES)?.strip_suffix('.')?.into();
                    Some(MemberSize { extension, mean: total.sum as f64 / samples, is_replaced: false })
                });
                Some(sizes.collect())
            }
            View::Subset { parent, .. } => parent.member_sizes(),
            View::Joined { base, layers } => {
                let mut sizes = base.member_sizes()?;
                for layer in layers {
                    let added = layer.dataset.member_sizes()?;
                    let share = layer.dataset.samples as f64 / self.samples as f64;
                    for size in sizes.iter_mut().filter(|_| share > 0.5) {
                        size.is_replaced |= added.iter().any(|it| it.extension == size.extension);
                    }
                    sizes.extend(scaled(added, share));
                }
                Some(sizes)
            }
            View::Concatenated { parts, .. } => {
                let mut sizes = Vec::new();
                for part in parts {
                    sizes.extend(scaled(part.member_sizes()?, part.samples as f64 / self.samples as f64));
                }
                Some(sizes)
            }
        }
    }
}
