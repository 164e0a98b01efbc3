//! Which source each lane of a blend draws from, by arithmetic alone. Saved states depend on every step here.
//!
//! The shares divide a circle into arcs, and each draw of each lane is a point on it.
//!
//! - In one round the lanes' points are evenly spaced, so a global batch holds each share to within a row.
//! - The lanes of one rank are evenly spaced among themselves, so the same holds for a rank's batch.
//! - From round to round all points turn by the golden angle, so each lane holds the shares over time.

use std::ops::Range;

use loader_base::random::Key;

/// The number of points on the circle.
pub(crate) const CIRCLE: u64 = 1 << 63;
/// The circle's length divided by the golden ratio.
const GOLDEN_TURN: u64 = 0x4f1b_bcdc_bfa5_3e0b;

#[derive(Clone, Copy)]
pub struct Rotation {
    lanes: u64,
    /// The next lane's point is this many places on, which spreads any stretch of lanes over the circle.
    spacing: u64,
    origin: u64,
}

fn are_coprime(a: u64, b: u64) -> bool {
    if b == 0 { a == 1 } else { are_coprime(b, a % b) }
}

/// Returns the sum of `(slope * i + offset) / divisor`, each rounded down, for `i` in `0..count`. It wraps around, which
/// leaves the difference of two such sums right.
fn floor_sum(mut count: u128, mut divisor: u128, mut slope: u128, mut offset: u128) -> u128 {
    let mut sum = 0u128;
    while count > 0 {
        sum = sum.wrapping_add((count * (count - 1) / 2).wrapping_mul(slope / divisor));
        sum = sum.wrapping_add(count.wrapping_mul(offset / divisor));
        // What is left counts the points of a grid under a line, which can as well be counted along the other axis.
        let height = slope % divisor * count + offset % divisor;
        (count, offset) = (height / divisor, height % divisor);
        (divisor, slope) = (slope % divisor, divisor);
    }
    sum
}

impl Rotation {
    pub fn new(lanes: u64, key: Key) -> Self {
        let golden = (u128::from(lanes) * u128::from(GOLDEN_TURN) / u128::from(CIRCLE)) as u64;
        let spacing = (golden..).find(|&it| are_coprime(it, lanes)).expect("one more than the lanes is");
        Self { lanes, spacing, origin: key.value() }
    }

    pub fn point(&self, lane: u64, round: u64) -> u64 {
        let place = u128::from(lane) * u128::from(self.spacing) % u128::from(self.lanes);
        let phase = (place * u128::from(CIRCLE) / u128::from(self.lanes)) as u64;
        self.origin.wrapping_add(phase).wrapping_add(round.wrapping_mul(GOLDEN_TURN)) % CIRCLE
    }

    /// Returns how many of a lane's points in these rounds are on an arc.
    pub fn count(&self, lane: u64, rounds: Range<u64>, arc: &Range<u64>) -> u64 {
        // A point is at or past a bound if adding the rest of the circle to it completes another turn.
        let turns = |bound: u64| {
            let offset = u128::from(self.point(lane, rounds.start)) + u128::from(CIRCLE - bound);
            floor_sum((rounds.end - rounds.start).into(), CIRCLE.into(), GOLDEN_TURN.into(), offset)
        };
        turns(arc.start).wrapping_sub(turns(arc.end)) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_agree_with_visiting_every_point() {
        let mut random = fastrand::Rng::with_seed(1);
        for case in 0..300 {
            let lanes = random.u64(1..5000);
            let rotation = Rotation::new(lanes, Key::ROOT.with(case));
            let (lane, first) = (random.u64(..lanes), random.u64(..1 << 61) >> random.u32(..61));
            let rounds = first..first + random.u64(..2000);
            let start = if random.bool() { 0 } else { random.u64(..CIRCLE) };
            let arc = start..if random.bool() { CIRCLE } else { random.u64(start..CIRCLE) };
            let visited = rounds.clone().filter(|&round| arc.contains(&rotation.point(lane, round))).count();
            assert_eq!(rotation.count(lane, rounds, &arc), visited as u64);
            assert_eq!(rotation.count(lane, 0..first, &(0..CIRCLE)), first);
        }
    }
}
