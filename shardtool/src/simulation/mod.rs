//! A training job with no model: real loaders, in real processes, and a sleep for each step.

mod disturbance;
mod outcome;
mod page;
mod ranks;
mod workload;

use std::sync::Arc;
use std::time::{Duration, Instant};

use loader_base::progress::Progress;
use loader_base::{Result, interrupt};
use loader_core::driver::Driver;

pub(crate) use self::disturbance::Disturbance;
use self::outcome::Swept;
pub use self::outcome::{Outcome, Step};
pub use self::page::page;
pub(crate) use self::ranks::RankSettings;
pub use self::ranks::{Rank, follow};
pub(crate) use self::workload::Workload;

#[derive(Clone, Copy)]
pub struct Pace {
    pub step: Duration,
    /// The utilisation that counts as keeping up.
    pub target: f64,
    pub longest: Option<Duration>,
}

/// Runs rank 0 here. A step begins when every rank has its batch, so it waits as long as the slowest.
pub fn lead(
    driver: &Arc<Driver>,
    mut others: Vec<Rank>,
    pace: Pace,
    progress: &dyn Progress,
) -> Result<Outcome> {
    others.iter_mut().try_for_each(Rank::ready)?;
    progress.begin(&format!("stepping on {}", loader_base::text::count(others.len() as u64 + 1, "rank")), 0);
    let mut iteration = ranks::begin(driver);
    let start = Instant::now();
    let mut steps = Vec::new();
    loop {
        others.iter_mut().try_for_each(Rank::ask)?;
        let mut step = ranks::take(&mut iteration)?;
        for other in &mut others {
            step = step.with(other.answer()?);
        }
        progress.advance(step.delivery.bytes);
        step.at_s = start.elapsed().as_secs_f64();
        steps.push(step);
        if step.is_last || pace.longest.is_some_and(|longest| start.elapsed() > longest) {
            break;
        }
        interrupt::check()?;
        if !pace.step.is_zero() {
            interrupt::sleep(pace.step)?;
        }
    }
    drop(iteration);
    driver.rest();
    let reports = others.into_iter().map(Rank::finish).collect::<Result<Vec<_>>>()?;
    Ok(Outcome::new(steps, pace, driver, reports))
}

/// Doubles the ranks until they fall short of the target, and then bisects.
pub fn sweep(most: usize, simulate: impl Fn(usize) -> Result<Outcome>) -> Result<Outcome> {
    let (mut good, mut bad, mut tried, mut shown) = (0, most + 1, Vec::new(), None);
    while good + 1 < bad {
        let ranks = if bad > most { (2 * good).clamp(1, most) } else { good.midpoint(bad) };
        let outcome = simulate(ranks)?;
        tried.push(Swept { ranks, utilization: outcome.utilization, bottleneck: outcome.bottleneck });
        let keeps_up = outcome.utilization >= outcome.target;
        *(if keeps_up { &mut good } else { &mut bad }) = ranks;
        if keeps_up || good == 0 {
            shown = Some(outcome);
        }
    }
    tried.sort_by_key(|it| it.ranks);
    let mut outcome = shown.expect("one rank is always tried");
    (outcome.max_ranks, outcome.sweep) = (Some(good), tried);
    Ok(outcome)
}
