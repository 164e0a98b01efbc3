//! Which members of each sample are read, where reading them all would be a waste.

use std::sync::Arc;

use super::{Dataset, View};
use crate::Result;
use crate::format::index::Entry;
use crate::format::index::columns::BYTES;
use crate::format::index::members::{ListedMember, MemberPage};
use crate::format::sample::{MemberNames, misaligned_layer};

/// Samples are read whole unless this much of the average one can be left out. Below it, copying the rest
/// costs less than looking members up and reading each by itself.
const WORTH_SKIPPING: f64 = 16_384.0;

/// What one field needs.
#[derive(Clone)]
pub struct WantedMember {
    /// In lower case, by priority.
    pub extensions: Vec<String>,
    /// Whether the field reads it later, and now needs to know only that it is there.
    pub is_deferred: bool,
}

pub struct MemberChoice {
    wanted: Vec<WantedMember>,
    /// The bytes that are read of the average sample.
    pub mean_size: u64,
}

/// What an index says of one sample.
pub struct ListedSample {
    pub key: Box<[u8]>,
    pub members: Vec<ListedMember>,
}

/// A member of a row.
pub struct ChosenMember {
    /// Which of the sample's parts it is in: 0 for the base, and then its layers.
    pub part: usize,
    /// `None` if it is not read, and the row has an empty member in its place.
    pub entry: Option<Entry>,
}

/// The bytes that one extension takes of the average sample.
struct MemberSize {
    extension: String,
    mean: f64,
    is_replaced: bool,
}

impl ListedSample {
    pub fn new(page: &MemberPage, row: usize) -> Self {
        Self { key: page.keys.text_at(row).into(), members: page.members(row).into() }
    }
}

/// The member with the first of these extensions, and its part. Later parts replace earlier ones.
pub fn find<'a>(parts: &'a [ListedSample], extensions: &[String]) -> Option<(usize, &'a ListedMember)> {
    extensions.iter().find_map(|wanted| {
        let in_part = |part: &'a ListedSample| part.members.iter().find(|it| *it.extension == **wanted);
        parts.iter().enumerate().rev().find_map(|(number, part)| Some((number, in_part(part)?)))
    })
}

impl MemberChoice {
    /// `None` if whole samples are as cheap to read, or if an index does not list members.
    pub fn if_worthwhile(wanted: Vec<WantedMember>, dataset: &Dataset) -> Option<Self> {
        let is_read = |size: &MemberSize| {
            !size.is_replaced
                && wanted.iter().any(|it| !it.is_deferred && it.extensions.contains(&size.extension))
        };
        let (read, skipped): (Vec<_>, Vec<_>) = dataset.member_sizes()?.into_iter().partition(is_read);
        let total = |sizes: Vec<MemberSize>| sizes.iter().map(|size| size.mean).sum::<f64>();
        let is_worthwhile = total(skipped) >= WORTH_SKIPPING || wanted.iter().any(|it| it.is_deferred);
        is_worthwhile.then(|| Self { wanted, mean_size: (total(read) as u64).max(1) })
    }

    /// The most members that a row has.
    pub fn reads_per_row(&self) -> u64 {
        self.wanted.len() as u64
    }

    /// The members of one sample's row, given its parts.
    pub fn choose(&self, parts: &[ListedSample]) -> Result<(MemberNames, Vec<ChosenMember>)> {
        if parts.iter().any(|part| part.key != parts[0].key) {
            return Err(misaligned_layer());
        }
        let mut extensions: Vec<Arc<str>> = Vec::new();
        let mut chosen: Vec<ChosenMember> = Vec::new();
        let mut add = |part: usize, member: &ListedMember, is_read: bool| {
            let entry = Some(member.entry).filter(|entry| is_read && entry.length > 0);
            match extensions.iter().position(|other| *other == member.extension) {
                Some(earlier) => chosen[earlier].entry = chosen[earlier].entry.or(entry),
                None => {
                    extensions.push(member.extension.clone());
                    chosen.push(ChosenMember { part, entry });
                }
            }
        };
        let mut lacks_any = self.wanted.is_empty();
        for wanted in &self.wanted {
            match find(parts, &wanted.extensions) {
                Some((part, member)) => add(part, member, !wanted.is_deferred),
                None => lacks_any = true,
            }
        }
        // The error for a missing member lists those that are there.
        if lacks_any {
            parts.iter().flat_map(|part| &part.members).for_each(|member| add(0, member, false));
        }
        Ok((MemberNames { key: parts[0].key.clone(), extensions }, chosen))
    }
}

fn scaled(sizes: Vec<MemberSize>, factor: f64) -> impl Iterator<Item = MemberSize> {
    sizes.into_iter().map(move |size| MemberSize { mean: size.mean * factor, ..size })
}

impl Dataset {
    /// From the manifests' totals, if every index lists its members.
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
            View::Mix { sources, layout } => {
                let mut sizes = Vec::new();
                for (source, &count) in sources.iter().zip(&layout.counts) {
                    sizes.extend(scaled(source.member_sizes()?, count as f64 / self.samples as f64));
                }
                Some(sizes)
            }
        }
    }
}
