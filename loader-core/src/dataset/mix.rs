//! Several datasets as one sequence of virtual samples.
//!
//! The sequence is a series of short periods, each with a piece of every source in proportion. Any
//! stretch of it therefore has the right shares, and the order can cut it like any dataset.

use loader_base::{Result, ensure};

use super::strands::run_length;

/// The most samples that a mix may have.
const MAX_SIZE: u64 = 1 << 48;

/// How much of each source an epoch takes.
pub enum Amounts {
    /// Each source once.
    Whole,
    Shares(Vec<f64>),
    Repeats(Vec<f64>),
}

/// What the layout needs to know of a source.
#[derive(Clone, Copy)]
pub struct Extent {
    pub samples: u64,
    pub mean_size: u64,
}

pub struct MixLayout {
    sources: Vec<Extent>,
    /// The samples that an epoch draws from each source.
    pub counts: Vec<u64>,
    pub size: u64,
    pub mean_size: u64,
    /// How many neighbouring samples are drawn together.
    run: u64,
    periods: u64,
}

/// `a * b / c`, rounded down.
fn scale(a: u64, b: u64, c: u64) -> u64 {
    a.checked_mul(b)
        .map_or_else(|| (u128::from(a) * u128::from(b) / u128::from(c)) as u64, |product| product / c)
}

/// Divides `size` by `weights`, giving what rounding leaves to the largest remainders.
fn apportion(size: u64, weights: &[f64]) -> Vec<u64> {
    let total: f64 = weights.iter().sum();
    let exact: Vec<f64> = weights.iter().map(|weight| weight / total * size as f64).collect();
    let mut counts: Vec<u64> = exact.iter().map(|&exact| exact as u64).collect();
    let mut by_remainder: Vec<usize> = (0..weights.len()).filter(|&source| weights[source] > 0.0).collect();
    by_remainder.sort_by(|&a, &b| exact[b].fract().total_cmp(&exact[a].fract()));
    for &source in by_remainder.iter().cycle().take(size.saturating_sub(counts.iter().sum()) as usize) {
        counts[source] += 1;
    }
    counts
}

impl MixLayout {
    pub fn new(sources: Vec<Extent>, amounts: &Amounts, size: Option<u64>) -> Result<Self> {
        ensure!(!sources.is_empty(), Usage, "a Mix needs at least one dataset");
        let (name, given) = match amounts {
            Amounts::Whole => ("repeats", &vec![1.0; sources.len()]),
            Amounts::Shares(shares) => ("shares", shares),
            Amounts::Repeats(repeats) => ("repeats", repeats),
        };
        ensure!(
            given.len() == sources.len(),
            Usage,
            "there are {} {name} for {} datasets",
            given.len(),
            sources.len()
        );
        let valid = given.iter().all(|&amount| (0.0..1e15).contains(&amount))
            && given.iter().any(|&amount| amount > 0.0);
        ensure!(valid, Usage, "{name} must be finite numbers, none below 0 and at least one above");

        let repeated = || given.iter().zip(&sources).map(|(times, source)| times * source.samples as f64);
        let counts = match (amounts, size) {
            (Amounts::Shares(_), _) => {
                apportion(size.unwrap_or(sources.iter().map(|source| source.samples).sum()), given)
            }
            (_, Some(size)) => apportion(size, &repeated().collect::<Vec<_>>()),
            (_, None) => repeated().map(|count| count.round() as u64).collect(),
        };
        let size = counts.iter().fold(0u64, |sum, &count| sum.saturating_add(count));
        ensure!(
            (1..MAX_SIZE).contains(&size),
            Usage,
            "a Mix must have between 1 and 2**48 samples, not {size}"
        );
        if let Some(source) = (0..counts.len()).find(|&source| counts[source] == 0 && given[source] > 0.0) {
            log::warn!(
                "dataset {source} of the mix rounds to no samples of {size}; raise its amount or the size"
            );
        }

        let bytes = counts
            .iter()
            .zip(&sources)
            .map(|(&count, source)| u128::from(count) * u128::from(source.mean_size));
        let mean_size = (bytes.sum::<u128>() / u128::from(size)) as u64;
        let run = run_length(size, mean_size, 1);
        let periods = (size / (run * sources.len() as u64)).max(1);
        Ok(Self { sources, counts, size, mean_size, run, periods })
    }

    fn period_start(&self, period: u64) -> u64 {
        self.counts.iter().map(|&count| scale(period, count, self.periods)).sum()
    }

    /// The source of a virtual sample, and the sample of that source which it is in `epoch`.
    pub fn locate(&self, epoch: u64, number: u64) -> (usize, u64) {
        // Rounding puts a period's start at most one sample a source before its exact place.
        let mut period = scale(number, self.periods, self.size);
        while self.period_start(period + 1) <= number {
            period += 1;
        }
        let mut offset = number - self.period_start(period);
        for (source, &count) in self.counts.iter().enumerate() {
            let (first, end) = (scale(period, count, self.periods), scale(period + 1, count, self.periods));
            if offset < end - first {
                return (source, self.draw(source, epoch, first + offset));
            }
            offset -= end - first;
        }
        unreachable!("sample {number} is outside the mix")
    }

    /// A source gives all its samples as often as they fit its count. The rest are pieces spread
    /// evenly over it, and each piece moves on through its own stretch from epoch to epoch.
    fn draw(&self, source: usize, epoch: u64, draw: u64) -> u64 {
        let (samples, count) = (self.sources[source].samples, self.counts[source]);
        let extra = count % samples;
        let Some(draw) = draw.checked_sub(count - extra) else { return draw % samples };
        let piece = self.run.min(extra / 256).max(1);
        let (first, end) = (draw / piece * piece, extra.min(draw / piece * piece + piece));
        let stretch = scale(first, samples, extra)..scale(end, samples, extra);
        let moved = u128::from(epoch) * u128::from(end - first) + u128::from(draw - first);
        stretch.start + (moved % u128::from(stretch.end - stretch.start)) as u64
    }
}
