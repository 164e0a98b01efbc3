//! The results of a simulated job. As in MLPerf Storage, the wait for the first batch is left out.

use loader_base::stats::{Bottleneck, Causes, Delivery, Meter, Percentiles, Report, TrafficReport, Waits};
use loader_base::text::{count, size};
use loader_core::dataset::Opened;
use loader_core::dataset::stream::Origin;
use loader_core::driver::Driver;
use loader_store::redact;
use serde::{Deserialize, Serialize};

use super::Pace;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Step {
    /// The time at which every rank had its batch.
    pub at_s: f64,
    pub delivery: Delivery,
    pub is_last: bool,
}

impl Step {
    pub fn wait_ms(&self) -> f64 {
        self.delivery.waited.as_secs_f64() * 1e3
    }

    /// Adds another rank's batch to this step. The step waits as long as the slower rank.
    pub fn with(self, other: Self) -> Self {
        let (ours, theirs) = (self.delivery, other.delivery);
        let slower = if theirs.waited > ours.waited { theirs } else { ours };
        let delivery =
            Delivery { samples: ours.samples + theirs.samples, bytes: ours.bytes + theirs.bytes, ..slower };
        Self { delivery, ..self }
    }
}

#[derive(Serialize)]
pub struct Swept {
    pub ranks: usize,
    pub utilization: f64,
    pub bottleneck: Bottleneck,
}

/// What an epoch asks of a remote store.
#[derive(Serialize)]
pub struct EpochCost {
    pub bytes: u64,
    pub requests: u64,
    /// Whether the cost is extrapolated, because the steps that were taken were not one whole epoch.
    pub is_estimate: bool,
}

#[derive(Default, Serialize)]
pub struct Outcome {
    pub source: String,
    pub ranks: usize,
    pub batch_size: u64,
    pub step_ms: f64,
    pub steps: usize,
    pub samples: u64,
    pub samples_per_s: f64,
    pub bytes_per_s: f64,
    pub utilization: f64,
    pub target: f64,
    pub wait_ms: Percentiles,
    pub first_batch_s: f64,
    pub compute_s: f64,
    pub wait_on_s: Causes,
    pub bottleneck: Bottleneck,
    pub advice: String,
    /// Summed over the ranks, with the highest of their latencies.
    pub remote: TrafficReport,
    pub file: TrafficReport,
    pub cache: TrafficReport,
    pub epoch_cost: Option<EpochCost>,
    /// The seconds that each checkpoint took.
    pub checkpoints: Vec<f64>,
    pub max_ranks: Option<usize>,
    pub sweep: Vec<Swept>,
    #[serde(skip)]
    pub timeline: Vec<Step>,
}

impl Outcome {
    pub fn new(timeline: Vec<Step>, pace: Pace, driver: &Driver, mut reports: Vec<Report>) -> Self {
        reports.push(driver.report());
        let (first, last) = (timeline[0], timeline[timeline.len() - 1]);
        let mut waits = Waits::default();
        timeline[usize::from(timeline.len() > 1)..].iter().for_each(|step| waits.record(step.delivery));
        let steady = waits.report(&Meter::default());

        let wall_s = (last.at_s - first.at_s).max(steady.wait_s).max(f64::MIN_POSITIVE);
        // A sleep lasts longer than it is asked to. The loader gets that extra time too, so it counts as computing.
        let compute_s = if pace.step.is_zero() { 0.0 } else { wall_s - steady.wait_s };
        let utilization = compute_s / wall_s;
        let bottleneck = Bottleneck::of(1.0 - utilization, steady.wait_on_s);
        let all_ranks = Report { bottleneck, ..driver.report() }.served_by(&reports).advise();
        Self {
            ranks: reports.len(),
            batch_size: driver.pipeline().batching().batch_size,
            step_ms: pace.step.as_secs_f64() * 1e3,
            steps: timeline.len(),
            samples: timeline.iter().map(|step| step.delivery.samples).sum(),
            samples_per_s: steady.samples as f64 / wall_s,
            bytes_per_s: steady.bytes as f64 / wall_s,
            utilization,
            target: pace.target,
            wait_ms: steady.wait_ms,
            first_batch_s: first.delivery.waited.as_secs_f64(),
            compute_s,
            wait_on_s: steady.wait_on_s,
            bottleneck,
            advice: all_ranks.advice,
            remote: all_ranks.remote,
            file: all_ranks.file,
            cache: all_ranks.cache,
            timeline,
            ..Self::default()
        }
    }

    /// Adds what depends on the dataset. `by_epoch` says that a last step ended an epoch.
    pub fn describe(&mut self, names: &[String], data: &Opened, by_epoch: bool) {
        let shown = |name: &String| {
            name.strip_prefix("pipe:")
                .map_or_else(|| redact(name), |command| Origin::Command(command.into()).to_string())
        };
        self.source = names.iter().take(3).map(shown).collect::<Vec<_>>().join(", ");
        let is_whole = by_epoch && self.timeline.last().is_some_and(|step| step.is_last);
        let scale = match data {
            _ if is_whole => 1.0,
            Opened::Indexed(dataset) => {
                (dataset.samples() * dataset.mean_size()) as f64
                    / (self.remote.bytes + self.cache.bytes).max(1) as f64
            }
            _ => return,
        };
        let [bytes, requests] =
            [self.remote.bytes, self.remote.requests].map(|it| (it as f64 * scale).ceil() as u64);
        self.epoch_cost = (requests > 0).then_some(EpochCost { bytes, requests, is_estimate: !is_whole });
    }

    pub fn verdict(&self) -> String {
        let (busy, target) = (100.0 * self.utilization, 100.0 * self.target);
        let at_least =
            if self.sweep.iter().all(|it| it.utilization >= self.target) { "at least " } else { "" };
        match self.max_ranks {
            Some(0) => {
                format!("Even one accelerator is only {busy:.1}% busy, under the target of {target:.0}%.")
            }
            Some(most) => format!(
                "The data keeps {at_least}{} over {target:.0}% busy.",
                count(most as u64, "accelerator")
            ),
            None if self.step_ms == 0.0 => format!(
                "With no step to wait for, the loader gives {:.0} samples a second.",
                self.samples_per_s
            ),
            None => format!(
                "The data keeps {} {busy:.1}% busy; the target is {target:.0}%.",
                count(self.ranks as u64, "accelerator")
            ),
        }
    }

    /// Returns the figures, each with its name.
    pub fn rows(&self) -> Vec<(&'static str, String)> {
        let Causes { storage, decode, python, device, network } = self.wait_on_s;
        let others = [("Python", python), ("device", device), ("network", network)].into_iter();
        let others = others
            .filter(|&(_, seconds)| seconds > 0.0)
            .map(|(name, seconds)| format!(", {name} {seconds:.3} s"));
        let (steps, ranks) = (count(self.steps as u64, "step"), count(self.ranks as u64, "rank"));
        let (speed, others) = (size(self.bytes_per_s as u64), others.collect::<String>());
        let mut rows = vec![
            ("run", format!("{steps} of {} ms on {ranks}, batch {}", self.step_ms, self.batch_size)),
            ("delivered", format!("{:.0} samples/s, {speed}/s", self.samples_per_s)),
            ("batch wait", format!("{}; the first {:.3} s", self.wait_ms, self.first_batch_s)),
            ("waiting on", format!("storage {storage:.3} s, decode {decode:.3} s{others}")),
        ];
        for (name, tier) in
            [("remote reads", self.remote), ("file reads", self.file), ("cache reads", self.cache)]
        {
            if tier.requests > 0 {
                rows.push((name, tier.to_string()));
            }
        }
        if let Some(EpochCost { bytes, requests, is_estimate }) = self.epoch_cost {
            let about = if is_estimate { "about " } else { "" };
            rows.push(("an epoch", format!("{about}{} in {}", size(bytes), count(requests, "request"))));
        }
        if !self.checkpoints.is_empty() {
            let mean = self.checkpoints.iter().sum::<f64>() / self.checkpoints.len() as f64;
            rows.push(("checkpoints", format!("{}, of {mean:.2} s each", self.checkpoints.len())));
        }
        rows.extend(self.sweep.iter().map(|it| {
            ("sweep", format!("{}: {:.1}% busy", count(it.ranks as u64, "rank"), 100.0 * it.utilization))
        }));
        rows
    }

    pub fn lines(&self) -> Vec<String> {
        self.rows()
            .into_iter()
            .map(|(name, value)| format!("{name:<13}{value}"))
            .chain([self.verdict(), self.advice.clone()])
            .collect()
    }
}
