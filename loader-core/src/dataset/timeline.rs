//! The shares of a blend's sources, from its first row on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::format::Digest;
use crate::{Result, ensure, error};

/// Stages in the order of their first rows. The first begins at row 0, and the last never ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timeline(Vec<Stage>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// Its first row, counting those of all ranks.
    pub from: u64,
    /// The sources that have a share, by name.
    pub sources: BTreeMap<String, Part>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub digest: Digest,
    /// Those of a stage add up to 1.
    pub share: f64,
}

impl Stage {
    /// Each source's name and share.
    pub fn describe(&self) -> String {
        let part = |(name, part): (&String, &Part)| format!("{name} {:.4}", part.share);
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

    pub fn from_json(text: &str) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            error!(Usage, "the state's list of shares is damaged ({cause}); use another checkpoint")
        };
        let stages: Vec<Stage> = serde_json::from_str(text).map_err(|cause| invalid(&cause))?;
        let is_possible = stages.first().is_some_and(|first| first.from == 0)
            && stages.is_sorted_by(|earlier, later| earlier.from < later.from)
            && stages.iter().all(Stage::is_possible);
        ensure!(is_possible, Usage, "{}", invalid(&"no loader saves such a list"));
        Ok(Self(stages))
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a timeline holds only text and numbers")
    }

    pub fn stages(&self) -> &[Stage] {
        &self.0
    }

    /// The place of the stage that a row is in.
    pub fn stage_of(&self, row: u64) -> usize {
        self.0.partition_point(|stage| stage.from <= row) - 1
    }

    /// The stages that have begun before a row, or else the first.
    pub fn before(&self, row: u64) -> Self {
        Self(self.0[..=self.stage_of(row.saturating_sub(1))].to_vec())
    }

    /// This one until a row, and `later` from there on.
    pub fn followed_by(&self, row: u64, later: &Self) -> Self {
        let mut stages: Vec<Stage> = self.0.iter().filter(|stage| stage.from < row).cloned().collect();
        let rest = &later.0[later.stage_of(row)..];
        stages.extend(rest.iter().map(|stage| Stage { from: stage.from.max(row), ..stage.clone() }));
        Self::new(stages)
    }
}
