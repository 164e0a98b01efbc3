use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use loader_base::{Error, Kind, Result, ensure, error};
use loader_core::codec::{Field, Fields};
use loader_core::dataset::Opened;
use loader_core::driver::{Driver, Settings};
use loader_core::order::{Batching, Shuffle};
use loader_fields::image::Image;
use loader_store::cache::Settings as CacheSettings;

use crate::arguments::{self, Cache, SourceArguments};
use crate::simulation::{self, Disturbance, Outcome, Pace, Rank, Workload};
use crate::telemetry::{MetricsServer, Trace};
use crate::terminal::Terminal;

/// Without `--steps`, a run ends after one epoch or this long.
const LONGEST: Duration = Duration::from_secs(30);
const MAX_SWEPT_RANKS: usize = 16;

/// Run the real loader against a simulated training step, and say what limits it
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  shardtool bench shards/train --image 224 --batch-size 256 --step-ms 100 --html wait.html"
)]
pub struct Bench {
    #[command(flatten)]
    source: SourceArguments,
    /// Each rank's batch [default: 64, or the workload's]
    #[arg(long, value_name = "N")]
    batch_size: Option<u64>,
    /// How long a training step takes [default: 0, or the workload's]
    #[arg(long, value_name = "MS", value_parser = milliseconds)]
    step_ms: Option<Duration>,
    /// How many steps to take [default: one epoch, for at most 30 s]
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Decode each image, crop it at random to this size, and flip it
    #[arg(long, value_name = "SIZE")]
    image: Option<u32>,
    /// Processes that step in lock-step; with --sweep, the most to try [default: 1, or 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: Option<u16>,
    /// Take the batch, step and target of a workload shaped after MLPerf Storage; not an official result
    #[arg(long, value_enum, conflicts_with = "image")]
    workload: Option<Workload>,
    /// First write the workload's data to SOURCE [default: 2 GB, or 8 batches if that is more]
    #[arg(long, value_name = "SIZE", num_args = 0..=1, require_equals = true, requires = "workload", value_parser = arguments::size)]
    generate: Option<Option<u64>>,
    /// Keep local shards out of the page cache, and start with an empty cache
    #[arg(long)]
    cold: bool,
    /// Meanwhile write bursts of this size beside the shards, and remove them
    #[arg(long, value_name = "SIZE", value_parser = arguments::size)]
    checkpoint: Option<u64>,
    /// Stage the bursts of --checkpoint in this local folder, and drain them in the background
    #[arg(long, value_name = "DIR", requires = "checkpoint")]
    staging: Option<PathBuf>,
    /// Find the most ranks whose utilisation stays above the target
    #[arg(long)]
    sweep: bool,
    /// The utilisation to reach, from 0 to 1 [default: 0.9, or the workload's]
    #[arg(long, value_name = "SHARE")]
    target: Option<f64>,
    /// Decoding threads for each rank [default: its share of the cores]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Each rank's memory budget
    #[arg(long, value_name = "SIZE", value_parser = arguments::size)]
    memory: Option<u64>,
    #[command(flatten)]
    cache: Cache,
    /// Write the result as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write rank 0's reads, decodes and waits as a trace for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Serve rank 0's Prometheus metrics on this port of 127.0.0.1
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
}

fn milliseconds(text: &str) -> Result<Duration, &'static str> {
    text.parse::<f64>()
        .ok()
        .filter(|ms| (0.0..1e9).contains(ms))
        .map(|ms| Duration::from_secs_f64(ms / 1e3))
        .ok_or("write milliseconds, from 0 up")
}

impl Bench {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        if let Some(rank_settings) = simulation::RankSettings::of_this_process() {
            let cache = self.cache.settings()?.map(|settings| CacheSettings {
                directory: rank_settings.cache.clone().unwrap_or_default(),
                ..settings
            });
            let driver = self.driver(self.source.open(cache)?, rank_settings.rank, rank_settings.ranks)?;
            return simulation::follow(&driver);
        }
        let shape = self.workload.map(Workload::shape);
        let step = self.step_ms.or(shape.map(|it| it.step)).unwrap_or_default();
        let target = self.target.or(shape.map(|it| it.target)).unwrap_or(0.9);
        ensure!((0.0..=1.0).contains(&target), Usage, "--target is a share, from 0 to 1");
        ensure!(
            !self.sweep || !step.is_zero(),
            Usage,
            "--sweep needs a step to keep busy; give --step-ms or --workload"
        );
        if let Some((size, workload)) = self.generate.zip(self.workload) {
            let folder = self.source.storage.locator()?.parse(&self.source.names[0])?;
            workload.generate(&folder, size, terminal)?;
        }
        let _trace = self.trace.as_deref().map(Trace::start).transpose()?;
        let pace = Pace {
            step,
            target,
            longest: self.steps.is_none().then_some(if self.sweep { LONGEST / 3 } else { LONGEST }),
        };
        let simulate = |ranks| self.simulate(ranks, pace, terminal);
        let outcome = match self.sweep {
            true => simulation::sweep(self.ranks.map_or(MAX_SWEPT_RANKS, usize::from), simulate)?,
            false => simulate(self.ranks.unwrap_or(1).into())?,
        };
        terminal.show(&outcome, outcome.lines())?;
        self.html.map_or(Ok(()), |path| {
            std::fs::write(&path, simulation::page(&outcome))
                .map_err(|cause| Error::io("write", path.display(), cause))
        })
    }

    fn driver(&self, data: Opened, rank: usize, ranks: usize) -> Result<Arc<Driver>> {
        let image = |side| Fields::Named(vec![Field::new("image", &[], Image::for_training(side))]);
        let fields = self.image.map_or(Fields::Members, image);
        let batch_size = self.batch_size.or(self.workload.map(|it| it.shape().batch_size)).unwrap_or(64);
        // A sweep's epochs get ever shorter, and a stream on several ranks has none.
        let is_endless = self.sweep || (ranks > 1 && matches!(data, Opened::Streamed(_)));
        let steps = self.steps.or(is_endless.then_some(1 << 40));
        let batching = Batching {
            rank: rank as u64,
            world_size: ranks as u64,
            shuffle: Shuffle::Strands,
            steps,
            ..Batching::new(batch_size)
        };
        let threads = self.threads.unwrap_or((loader_base::process::default_threads() / ranks).max(1));
        let settings = Settings {
            threads: Some(threads),
            memory: self.memory,
            stays_cold: self.cold,
            ..Settings::new(batching)
        };
        Driver::new(data.into(), fields, settings)
    }

    fn simulate(&self, ranks: usize, pace: Pace, terminal: &Terminal) -> Result<Outcome> {
        // A cold run gets a cache of its own, and leaves the user's as it is.
        let mut cache = self.cache.settings()?;
        let _empty = cache.as_mut().filter(|_| self.cold).map(|settings| {
            let made = std::fs::create_dir_all(&settings.directory)
                .and_then(|()| tempfile::tempdir_in(&settings.directory));
            made.inspect(|empty| settings.directory = empty.path().into())
                .map_err(|cause| Error::io("create", "an empty cache", cause))
        });
        let _empty = _empty.transpose()?;
        let data = self.source.open(cache.clone()).map_err(|error| match (error.kind(), self.workload) {
            (Kind::NotFound | Kind::Data, Some(_)) => {
                error!(NotFound, "{error}; or add --generate to write the workload's data there")
            }
            _ => error,
        })?;
        let driver = self.driver(data.clone(), 0, ranks)?;
        let _metrics =
            self.metrics_port.map(|port| MetricsServer::start(&driver, "127.0.0.1", port)).transpose()?;
        let disturbance = Disturbance::start(&data, self.cold, self.checkpoint, self.staging.as_deref())?;
        let rank_settings = |rank| simulation::RankSettings {
            rank,
            ranks,
            cache: cache.as_ref().map(|it| it.directory.clone()),
        };
        let others = (1..ranks)
            .map(|rank| Rank::spawn(&terminal.invocation, &rank_settings(rank)))
            .collect::<Result<_>>()?;
        let mut outcome = simulation::lead(&driver, others, pace, terminal)?;
        outcome.describe(&self.source.names, &data, self.steps.is_none() && !self.sweep);
        outcome.checkpoints = disturbance.stop()?;
        Ok(outcome)
    }
}
