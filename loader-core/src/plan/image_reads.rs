//! Adds the images of a row's chats to its reads.

use loader_base::{Result, text};

use super::{BatchPlan, Read, ShardRange};
use crate::dataset::Dataset;
use crate::dataset::lookup::ShardList;
use crate::dataset::members::ListedSample;
use crate::rows::vision::image_number;

/// In the view of a row, a member with this extension names a chat's sample, and the chat's images follow it.
pub const CHAT_MARK: &[u8] = b"/chat";

pub struct PlannedChat {
    /// Names its shard and its sample, for messages.
    pub place: String,
    /// The extension of each image, and the place of its read in the plan.
    pub images: Vec<(Box<str>, usize)>,
}

/// Adds a read for each of a sample's images. `listed` is what the indexes say of the sample.
pub(super) fn add_chat(
    dataset: &Dataset,
    sample: u64,
    listed: Result<Vec<ListedSample>>,
    plan: &mut BatchPlan,
    shards: &mut ShardList,
) -> Result<PlannedChat> {
    let (place, listed) = (dataset.locate(sample), listed?);
    let members =
        listed.iter().enumerate().rev().flat_map(|(part, it)| it.members.iter().map(move |it| (part, it)));
    let mut found: Vec<_> =
        members.filter_map(|(part, it)| Some((image_number(&it.extension)?, part, it))).collect();
    // The member of a later layer replaces that of an earlier one.
    found.sort_by_key(|&(number, _, member)| (number, &member.extension));
    found.dedup_by_key(|&mut (_, _, member)| &member.extension);
    let mut images = Vec::with_capacity(found.len());
    for (_, part, member) in found {
        images.push((member.extension[..].into(), plan.reads.len()));
        let shard = shards.place_of(place.shard_of_part(part));
        plan.reads.push(Read::Range(ShardRange {
            shard,
            ordinal: place.ordinal,
            entry: member.entry,
            before: 0,
            after: 0,
        }));
    }
    Ok(PlannedChat {
        place: format!("{}, sample {:?}", place.shard.location(), text::name(&listed[0].key)),
        images,
    })
}
