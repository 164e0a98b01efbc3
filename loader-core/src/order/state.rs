//! The saved state: a cursor, and what is needed to refuse it in another run.

use loader_base::{Result, ensure, error};
use loader_format::Digest;
use serde::{Deserialize, Serialize};

use super::schedule::{MAX_COUNT, MAX_LANES};
use super::{Batching, Cursor, ListPlace, Order, Shuffle};
use crate::rows::growth::{History, SourceHistory};

const VERSION: u64 = 1;
/// The digest that the state of any blend has in place of its dataset's.
pub(crate) const ANY_BLEND: Digest = Digest(0xb1e4d);

/// Its keys never vary and none is null, since torch.distributed.checkpoint loads into the keys of
/// a fresh state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub version: u64,
    pub dataset: Digest,
    pub seed: u64,
    pub shuffle: Shuffle,
    pub epoch: u64,
    pub position: u64,
    pub lanes: u64,
    pub run: u64,
    pub iteration: u64,
    pub step: u64,
    /// The world size for a streamed dataset, and otherwise 0.
    pub world_size: u64,
    /// Only for a blend: its timeline so far. It is JSON text, so that new sources bring no new keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blend: Option<String>,
    /// Only for buckets: their window and the place in it, as JSON text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub buckets: Option<String>,
    #[serde(skip)]
    pub history: History,
    #[serde(skip)]
    pub listed: ListPlace,
}

/// What only some runs have. It follows the digest in the text of `dataset`, since it must bring no keys of its own.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Extras {
    #[serde(default, skip_serializing_if = "History::is_empty")]
    history: History,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    order: Option<ListPlace>,
}

impl State {
    pub fn new(dataset: Digest, order: &dyn Order, at: Cursor) -> Self {
        let Cursor { epoch, position, lanes, run, iteration, step, listed, .. } = at;
        let Batching { seed, shuffle, .. } = *order.batching();
        let world_size = order.tied_world_size();
        Self {
            version: VERSION,
            dataset,
            seed,
            shuffle,
            epoch,
            position,
            lanes,
            run,
            iteration,
            step,
            world_size,
            blend: None,
            buckets: order.saved_buckets(at),
            history: History::new(),
            listed,
        }
    }

    pub fn to_json(&self) -> String {
        let order = Some(self.listed).filter(|listed| *listed != ListPlace::default());
        let (extras, mut value) = (Extras { history: self.history.clone(), order }, serde_json::json!(self));
        if extras != Extras::default() {
            value["dataset"] = format!("{} {}", self.dataset, serde_json::json!(extras)).into();
        }
        value.to_string()
    }

    pub fn from_json(text: &str) -> Result<Self> {
        let invalid =
            |cause| error!(Usage, "this is not a Shardline state ({cause}); pass what state_dict() returned");
        let mut value: serde_json::Value = serde_json::from_str(text).map_err(invalid)?;
        if let Some(version) = value["version"].as_u64().filter(|&version| version != VERSION) {
            return Err(error!(
                Usage,
                "the state has version {version}, and this release reads {VERSION}; upgrade Shardline"
            ));
        }
        let mut extras = Extras::default();
        if let Some((digest, text)) = value["dataset"].as_str().and_then(|text| text.split_once(' ')) {
            extras = serde_json::from_str(text).map_err(invalid)?;
            value["dataset"] = digest.to_owned().into();
        }
        ensure!(
            extras.history.values().all(SourceHistory::is_possible),
            Usage,
            "the state holds numbers that no loader saves; use another checkpoint"
        );
        let state: Self = serde_json::from_value(value).map_err(invalid)?;
        Ok(Self { history: extras.history, listed: extras.order.unwrap_or_default(), ..state })
    }

    /// Refuses a state that would mean other samples here than where it was saved.
    pub fn check(&self, dataset: Digest, batching: &Batching) -> Result<()> {
        ensure!(
            self.blend.is_none() || dataset == ANY_BLEND,
            Usage,
            "the state is that of a Blend; to go on with one of its sources, make a Blend of that one"
        );
        ensure!(
            self.dataset == dataset,
            Usage,
            "the state is for another dataset (digest {}, not {dataset}): the shards, their order, a layer, \
             a subset or the options of the rows differ. A run can follow only samples that are appended at the very end, \
             and not through a subset. Open the same data, which --overwrite keeps in \
             .shardline-previous, or start afresh with set_epoch({}). A state of release 0.2's Mix loads into a \
             Blend of its sources",
            self.dataset,
            self.iteration
        );
        let (seed, shuffle) = (self.seed, self.shuffle);
        ensure!(
            (seed, shuffle) == (batching.seed, batching.shuffle),
            Usage,
            "the state was saved with seed={seed} and {shuffle}, but this loader has seed={} and {}; make the loader with the saved values",
            batching.seed,
            batching.shuffle
        );
        let counts = [self.epoch, self.iteration, self.step, self.run];
        let in_range = counts.iter().all(|&count| count < MAX_COUNT) && (1..=MAX_LANES).contains(&self.lanes);
        ensure!(
            in_range && self.run > 0,
            Usage,
            "the state holds numbers that no loader saves; use another checkpoint"
        );
        Ok(())
    }
}
