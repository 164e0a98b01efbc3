//! The shares of a blend's sources, from its first row on.

use std::collections::{BTreeMap, BTreeSet};

use loader_base::{Result, ensure, error};
use loader_format::Digest;
use serde::{Deserialize, Serialize};

/// Stages in the order of their first rows. The first begins at row 0, and the last never ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timeline(Vec<Stage>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// Its first row, counting those of all ranks.
    pub from: u64,
    /// The sources that have a share, by name.
    pub sources: BTreeMap<String, SourceShare>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceShare {
    pub digest: Digest,
    /// The source's share. The shares of a stage add up to 1.
    pub share: f64,
}

/// A state holds a longer timeline than this as a [`CompactTimeline`].
const MOST_LISTED_STAGES: usize = 8;

/// A compact form of many stages, in which each source is named once.
#[derive(Serialize, Deserialize)]
struct CompactTimeline {
    sources: Vec<(String, Digest)>,
    /// Each stage's first row, and each source's share in it, which may be 0.
    stages: Vec<(u64, Vec<f64>)>,
}

impl CompactTimeline {
    fn of(stages: &[Stage]) -> Self {
        let parts = stages.iter().flat_map(|stage| &stage.sources);
        let named: BTreeSet<(&String, u128)> = parts.map(|(name, part)| (name, part.digest.0)).collect();
        let shares = |stage: &Stage| {
            let part =
                |&(name, digest)| stage.sources.get(name).filter(|it: &&SourceShare| it.digest.0 == digest);
            (stage.from, named.iter().map(|source| part(source).map_or(0.0, |it| it.share)).collect())
        };
        Self {
            stages: stages.iter().map(shares).collect(),
            sources: named.iter().map(|&(name, digest)| (name.clone(), Digest(digest))).collect(),
        }
    }

    fn into_stages(self) -> Vec<Stage> {
        let stage = |(from, shares): (u64, Vec<f64>)| {
            let parts = self.sources.iter().zip(shares).filter(|&(_, share)| share != 0.0);
            let sources =
                parts.map(|((name, digest), share)| (name.clone(), SourceShare { digest: *digest, share }));
            Stage { from, sources: sources.collect() }
        };
        self.stages.into_iter().map(stage).collect()
    }
}

impl Stage {
    /// Returns each source's name and share.
    pub fn describe(&self) -> String {
        let part = |(name, part): (&String, &SourceShare)| format!("{name} {:.4}", part.share);
        self.sources.iter().map(part).collect::<Vec<_>>().join(", ")
    }

    fn is_possible(&self) -> bool {
        let shares = || self.sources.values().map(|part| part.share);
        shares().all(|share| share > 0.0) && (shares().sum::<f64>() - 1.0).abs() < 1e-6
    }
}

impl Timeline {
    pub fn new(mut stages: Vec<Stage>) -> Self {
        stages.dedup_by(|later, earlier| later.sources == earlier.sources);
        Self(stages)
    }

    pub(crate) fn of_one_source(name: &str, digest: Digest) -> Self {
        Self(vec![Stage { from: 0, sources: [(name.into(), SourceShare { digest, share: 1.0 })].into() }])
    }

    /// Returns the digest of a source, if it has ever had a share.
    pub(crate) fn digest_of(&self, name: &str) -> Option<Digest> {
        self.0.iter().rev().find_map(|stage| Some(stage.sources.get(name)?.digest))
    }

    pub(crate) fn set_digest(&mut self, name: &str, digest: Digest) {
        self.0
            .iter_mut()
            .filter_map(|stage| stage.sources.get_mut(name))
            .for_each(|part| part.digest = digest);
    }

    pub fn from_json(text: &str) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            error!(Usage, "the state's list of shares is damaged ({cause}); use another checkpoint")
        };
        let stages: Vec<Stage> = match text.starts_with('[') {
            true => serde_json::from_str(text),
            false => serde_json::from_str(text).map(CompactTimeline::into_stages),
        }
        .map_err(|cause| invalid(&cause))?;
        let is_possible = stages.first().is_some_and(|first| first.from == 0)
            && stages.is_sorted_by(|earlier, later| earlier.from < later.from)
            && stages.iter().all(Stage::is_possible);
        ensure!(is_possible, Usage, "{}", invalid(&"no loader saves such a list"));
        Ok(Self(stages))
    }

    pub fn to_json(&self) -> String {
        match self.0.len() <= MOST_LISTED_STAGES {
            true => serde_json::to_string(&self.0),
            false => serde_json::to_string(&CompactTimeline::of(&self.0)),
        }
        .expect("a timeline holds only text and numbers")
    }

    pub fn stages(&self) -> &[Stage] {
        &self.0
    }

    /// Returns the place of the stage that a row is in.
    pub(crate) fn stage_of(&self, row: u64) -> usize {
        self.0.partition_point(|stage| stage.from <= row) - 1
    }

    /// Returns the stages that have begun before a row, or the first stage if none has.
    pub fn before(&self, row: u64) -> Self {
        Self(self.0[..=self.stage_of(row.saturating_sub(1))].to_vec())
    }

    /// Returns a timeline that follows this one until `row`, and `later` from there on.
    pub(crate) fn followed_by(&self, row: u64, later: &Self) -> Self {
        let mut stages: Vec<Stage> = self.0.iter().filter(|stage| stage.from < row).cloned().collect();
        let rest = &later.0[later.stage_of(row)..];
        stages.extend(rest.iter().map(|stage| Stage { from: stage.from.max(row), ..stage.clone() }));
        Self::new(stages)
    }
}
