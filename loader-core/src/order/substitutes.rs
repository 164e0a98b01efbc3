//! Which samples are tried in place of a bad one.
//!
//! Damage tends to cover neighbouring samples, so a substitute is taken from far away. Each attempt shifts
//! all samples by one distance, which gives different bad samples different substitutes, and gives
//! neighbours substitutes that share a page of the index. The distances depend only on seed and epoch.

use loader_base::random::{Key, Permutation, Purpose};

use super::EpochShape;

/// After this many bad substitutes in a row, the search stops, because the fields or the whole dataset must be wrong.
pub(super) const MAX_ATTEMPTS: u64 = 10_000;

impl EpochShape {
    /// Returns the sample for an attempt, counting from 0, or `None` when there are no more to try.
    ///
    /// The first is in the bad sample's lane, and so in its rank's share and cache. The others may be anywhere.
    pub(crate) fn substitute(&self, sample: u64, attempt: u64) -> Option<u64> {
        let key = Key::new(self.seed, self.epoch, Purpose::Substitute);
        let in_lane = self.across_the_lane(sample, key.with(0));
        let Some(later) = attempt.checked_sub(in_lane.is_some().into()) else { return in_lane };
        let others = self.samples - 1;
        let distance = (later < others.min(MAX_ATTEMPTS))
            .then(|| 1 + Permutation::new(key.with(1), others).get(later))?;
        Some((sample + distance) % self.samples)
    }

    /// Returns the sample that is about half the lane's length on, if the lane has another.
    fn across_the_lane(&self, sample: u64, key: Key) -> Option<u64> {
        let strands = self.lane_of(sample);
        let length: u64 = strands.iter().map(|strand| strand.end - strand.start).sum();
        if length < 2 {
            return None;
        }
        let place: u64 =
            strands.iter().map(|strand| sample.clamp(strand.start, strand.end) - strand.start).sum();
        let distance = (length / 4).max(1) + key.generator().below(length / 2);
        let mut left = (place + distance) % length;
        for strand in strands {
            match left.checked_sub(strand.end - strand.start) {
                Some(rest) => left = rest,
                None => return Some(strand.start + left),
            }
        }
        None
    }
}
