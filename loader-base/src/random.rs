//! The generator and the keyed permutation behind every order and augmentation.
//!
//! They are ours because a saved state must mean the same samples in every release, which no
//! library promises. Golden tests pin them: no constant or step here may change.

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// Applies the SplitMix64 finaliser.
#[inline]
fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Keeps the draws for one purpose apart from all others.
#[derive(Clone, Copy)]
pub enum Purpose {
    Round = 1,
    Strand = 2,
    Full = 3,
    Rows = 4,
    Sample = 5,
    Step = 6,
    Stream = 7,
    Pack = 8,
    Substitute = 9,
    Regroup = 10,
    Blend = 11,
    Buckets = 12,
}

/// A hash of a path of numbers, from which draws start. Seed and epoch are hashed, never added, so
/// that seed 1 in epoch 0 is not seed 0 in epoch 1.
#[derive(Clone, Copy, Debug)]
pub struct Key(u64);

impl Key {
    pub const ROOT: Self = Self(0);

    #[inline]
    pub fn new(seed: u64, epoch: u64, purpose: Purpose) -> Self {
        Self::ROOT.with(seed).with(epoch).with(purpose as u64)
    }

    #[must_use]
    #[inline]
    pub fn with(self, number: u64) -> Self {
        Self(mix(mix(self.0.wrapping_add(GOLDEN_GAMMA)) ^ number))
    }

    pub fn value(self) -> u64 {
        self.0
    }

    pub fn generator(self) -> Generator {
        Generator(self.0)
    }
}

/// The SplitMix64 random number generator.
#[derive(Clone)]
pub struct Generator(u64);

impl Generator {
    #[inline]
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GOLDEN_GAMMA);
        mix(self.0)
    }

    /// Returns a number in `0..bound`.
    #[inline]
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.bits()) * u128::from(bound)) >> 64) as u64
    }

    /// Returns a number in `low..high`.
    pub fn uniform(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * ((self.bits() >> 11) as f64 / (1u64 << 53) as f64)
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }
}

/// A permutation of `0..size` that takes no memory: a Feistel network, applied again until its
/// result is in range.
#[derive(Clone, Copy)]
pub struct Permutation {
    key: u64,
    size: u64,
    half: u32,
}

impl Permutation {
    const ROUNDS: u64 = 8;

    pub fn new(key: Key, size: u64) -> Self {
        // The permutation mixes badly if each half of a number has fewer than four bits.
        let half = (u64::BITS - size.saturating_sub(1).leading_zeros()).div_ceil(2).max(4);
        Self { key: key.0, size, half }
    }

    pub fn get(&self, place: u64) -> u64 {
        self.walk(place, |(left, right), round| (right, left ^ self.noise(right, round)))
    }

    /// Returns the place that holds `value`.
    pub fn find(&self, value: u64) -> u64 {
        self.walk(value, |(left, right), round| (right ^ self.noise(left, Self::ROUNDS - 1 - round), left))
    }

    fn noise(&self, half: u64, round: u64) -> u64 {
        mix(self.key.wrapping_add((half * Self::ROUNDS + round).wrapping_mul(GOLDEN_GAMMA)))
            >> (64 - self.half)
    }

    fn walk(&self, mut x: u64, round: impl Fn((u64, u64), u64) -> (u64, u64)) -> u64 {
        assert!(x < self.size, "{x} is outside a permutation of {}", self.size);
        loop {
            let (left, right) = (0..Self::ROUNDS).fold((x >> self.half, x & ((1 << self.half) - 1)), &round);
            x = left << self.half | right;
            if x < self.size {
                return x;
            }
        }
    }
}
