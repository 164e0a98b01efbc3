//! Which epochs of a run had fewer rows, because samples were appended to the data later.

use std::collections::BTreeMap;
use std::sync::Arc;

use loader_base::{Result, ensure, error};
use loader_format::Digest;
use serde::{Deserialize, Serialize};

use super::{Data, Rows};
use crate::order::MAX_COUNT;

/// The name under which data that is no blend has its history.
pub(crate) const ONLY_SOURCE: &str = "";

/// What a run must remember of each of its sources, by name. Most runs have nothing here.
pub type History = BTreeMap<String, SourceHistory>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceHistory {
    /// The earlier versions of its rows, the oldest first.
    pub versions: Vec<Version>,
    /// Whether the run read this source alone before it became a blend. The source then keeps the run's own seed.
    pub was_alone: bool,
}

/// The rows that some consecutive epochs have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// The first epoch that has a later version.
    pub until: u64,
    pub digest: Digest,
    pub rows: u64,
    pub nominal_size: u64,
}

/// The size of each epoch of one source.
#[derive(Clone, Debug)]
pub struct Epochs {
    /// The last one is the present data, and never ends.
    versions: Arc<[Version]>,
    pub was_alone: bool,
}

impl Version {
    fn of(rows: &dyn Rows, until: u64) -> Self {
        Self { until, digest: rows.digest(), rows: rows.count(), nominal_size: rows.nominal_size() }
    }
}

impl SourceHistory {
    /// Records that the epochs before `until` have these rows, unless they already have an older version.
    pub(crate) fn keep(&mut self, rows: &dyn Rows, until: u64) {
        if until > self.first_present_epoch() {
            self.versions.push(Version::of(rows, until));
        }
    }

    pub(crate) fn first_present_epoch(&self) -> u64 {
        self.versions.last().map_or(0, |last| last.until)
    }

    pub(crate) fn is_possible(&self) -> bool {
        let is_in_range =
            |it: &Version| [it.until, it.rows].iter().all(|count| (1..MAX_COUNT).contains(count));
        self.versions.iter().all(is_in_range)
            && self.versions.is_sorted_by(|one, next| one.until < next.until)
    }
}

impl Epochs {
    /// Returns epochs that all have one size.
    pub fn alike(rows: u64, nominal_size: u64) -> Self {
        let only = Version { until: u64::MAX, digest: Digest::default(), rows, nominal_size };
        Self { versions: [only].into(), was_alone: false }
    }

    pub fn new(present: &dyn Rows, history: Option<&SourceHistory>) -> Self {
        let earlier = history.iter().flat_map(|history| &history.versions).copied();
        Self {
            versions: earlier.chain([Version::of(present, u64::MAX)]).collect(),
            was_alone: history.is_some_and(|history| history.was_alone),
        }
    }

    /// Returns the epochs of each source.
    pub fn of_sources(data: &Data, history: &History) -> Arc<[Self]> {
        match data {
            Data::Blended(blend) => {
                blend.sources().iter().map(|it| Self::new(&*it.rows, history.get(&it.name))).collect()
            }
            _ => data.sources().iter().map(|rows| Self::new(&**rows, history.get(ONLY_SOURCE))).collect(),
        }
    }

    pub fn earlier(&self) -> &[Version] {
        &self.versions[..self.versions.len() - 1]
    }

    pub fn present(&self) -> &Version {
        &self.versions[self.versions.len() - 1]
    }

    /// Returns the version of an epoch, unless that is the present one.
    #[inline]
    pub fn earlier_version(&self, epoch: u64) -> Option<&Version> {
        let earlier = self.earlier();
        earlier.get(earlier.partition_point(|version| version.until <= epoch))
    }

    #[inline]
    pub fn version(&self, epoch: u64) -> &Version {
        self.earlier_version(epoch).unwrap_or(self.present())
    }

    /// Returns the number of rows in all epochs before this one.
    pub fn rows_before(&self, epoch: u64) -> u128 {
        let mut first = 0;
        let in_version = |version: &Version| {
            let epochs =
                version.until.min(epoch).saturating_sub(std::mem::replace(&mut first, version.until));
            u128::from(epochs) * u128::from(version.rows)
        };
        self.versions.iter().map(in_version).sum()
    }

    /// Returns the epoch and the position there of a row, counting those of all epochs.
    #[inline]
    pub fn locate(&self, mut row: u128) -> (u64, u64) {
        let (mut first, mut size) = (0, self.present().rows);
        for version in self.earlier() {
            let Some(later) = row.checked_sub(u128::from(version.until - first) * u128::from(version.rows))
            else {
                size = version.rows;
                break;
            };
            (row, first) = (later, version.until);
        }
        (first.wrapping_add((row / u128::from(size)) as u64), (row % u128::from(size)) as u64)
    }
}

/// Makes an earlier version of some rows again.
pub(crate) fn rebuild(present: &dyn Rows, version: &Version) -> Result<Arc<dyn Rows>> {
    let rows = present.before_append(version.digest)?.ok_or_else(|| {
        error!(
            Usage,
            "an epoch of this run had other data (digest {}); open the data of that run", version.digest
        )
    })?;
    ensure!(
        (rows.digest(), rows.count()) == (version.digest, version.rows),
        Usage,
        "the state holds numbers that no loader saves; use another checkpoint"
    );
    Ok(rows)
}
