//! Migrates a state that a `Mix` of release 0.2 saved to a `Blend` of the same sources.
//!
//! Such a state holds a digest of the sources and of the number of samples that an epoch drew from each. Those numbers
//! are worked out again from the blend, so that the state of any other data is refused.

use loader_base::{Result, ensure};
use loader_format::Digester;

use super::buckets::SavedWindow;
use super::{ANY_BLEND, Batching, State};
use crate::rows::blend::Blend;

/// A state with this as its `blend` is taken for that of a Mix without a check.
pub(crate) const VOUCHED_FOR: &str = "mix";
/// At most this many sizes are tried for an epoch that has the loader's number of steps.
const MAX_TRIED_SIZES: u64 = 1 << 16;

/// Divides `size` as a Mix did, which gave what rounding leaves to the largest remainders.
fn apportion(size: u64, shares: &[f64]) -> Vec<u64> {
    let exact: Vec<f64> = shares.iter().map(|share| share * size as f64).collect();
    let mut counts: Vec<u64> = exact.iter().map(|&exact| exact as u64).collect();
    let mut sources: Vec<usize> = (0..shares.len()).collect();
    sources.sort_by(|&one, &other| exact[other].fract().total_cmp(&exact[one].fract()));
    let left = size.saturating_sub(counts.iter().sum());
    sources.into_iter().take(left as usize).for_each(|source| counts[source] += 1);
    counts
}

/// Returns the size of the Mix that saved this state, if it had the blend's sources and amounts.
fn size_of_mix(state: &State, blend: &Blend, batching: &Batching) -> Option<u64> {
    let is_it = |counts: &Vec<u64>| {
        let mut numbering = Digester::default();
        numbering.bytes("mix");
        for (source, &count) in blend.sources().iter().zip(counts) {
            numbering.digest(source.rows.dataset().numbering()).number(count);
        }
        blend.dataset().digest_with(numbering.finish()) == state.dataset
    };
    // A Mix that was given a size has become a number of steps, or else ran for `steps` at a time.
    let (steps, stride) = (batching.steps.unwrap_or(0), batching.stride());
    let (by_steps, reach) = (steps.saturating_mul(stride), batching.global().min(MAX_TRIED_SIZES));
    let taken = state.iteration.saturating_mul(by_steps).saturating_add(state.step.saturating_mul(stride));
    let by_position = taken.saturating_sub(state.position) / state.epoch.max(1);
    let sizes = [blend.size(), by_position]
        .into_iter()
        .chain(by_steps.saturating_sub(reach)..by_steps.saturating_add(reach));

    let weights = blend.first_weights();
    let shares: Vec<f64> = weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect();
    let repeated = weights.iter().map(|weight| weight.round() as u64).collect();
    let counts = std::iter::once(repeated)
        .chain(sizes.map(|size| apportion(size.min(1 << 48), &shares)))
        .find(is_it)?;
    Some(counts.iter().sum())
}

/// Returns the state and the blend that take over. The counts of steps and samples carry on, and each source starts
/// from its beginning.
pub(crate) fn migrate(saved: &State, blend: &Blend, batching: &Batching) -> Result<(State, Blend)> {
    let size = size_of_mix(saved, blend, batching);
    ensure!(
        size.is_some() || saved.blend.is_some(),
        Usage,
        "the state is not that of a Blend, or of a run on one of this Blend's sources. If a Mix of release 0.2 saved \
         it, give the Blend the same sources in the same order with the same amounts, or skip this check by loading \
         {{**state, \"blend\": {VOUCHED_FOR:?}}}"
    );
    let mut position =
        saved.epoch.saturating_mul(size.unwrap_or(blend.size())).saturating_add(saved.position);
    let buckets = saved.buckets.as_deref().map(SavedWindow::from_json).transpose()?;
    if buckets.is_some() {
        position -= position % saved.lanes.max(1);
    }
    let buckets = buckets.map(|window| window.rewound().to_json());
    let state = State { dataset: ANY_BLEND, epoch: 0, position, buckets, blend: None, ..saved.clone() };
    state.check(ANY_BLEND, batching)?;
    log::warn!(
        "the state is that of a Mix of the same sources; its counts of steps and samples carry on, and the blend's order \
         starts at row {position}"
    );
    Ok((state, blend.begun_after(saved.dataset, position)))
}
