use std::sync::Arc;
use std::time::{Duration, Instant};

use loader_core::decode::{Field, Fields};
use loader_core::order::{Batching, Shuffle};
use loader_core::pipeline::{Loader, Run, Settings};
use loader_core::stats::{Causes, Delivery};
use loader_core::{Result, interrupt};

use crate::arguments::{Cache, Source};
use crate::terminal::Terminal;

/// Run the real loader against a simulated training step
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shardtool bench shards/train --image 224 --batch-size 256 --step-ms 100")]
pub struct Bench {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    cache: Cache,
    #[arg(long, value_name = "N", default_value_t = 64)]
    batch_size: u64,
    /// How long a training step takes
    #[arg(long, value_name = "MS", default_value_t = 0)]
    step_ms: u64,
    /// How many steps to take [default: one epoch]
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Decode each image, crop it at random to this size, and flip it
    #[arg(long, value_name = "SIZE")]
    image: Option<u32>,
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

impl Bench {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let fields =
            self.image.map_or(Fields::Members, |side| Fields::Named(vec![Field::training_image(side)]));
        let batching =
            Batching { shuffle: Shuffle::Strands, steps: self.steps, ..Batching::new(self.batch_size) };
        let settings = Settings { threads: self.threads, ..Settings::new(batching) };
        let loader =
            Arc::new(Loader::new(self.source.open(self.cache.settings()?, None)?, fields, settings)?);
        let (run, mut worked) = (Run::start(&loader, loader.course.seek(None, 0)?)?, Duration::ZERO);
        loop {
            let start = Instant::now();
            let (batch, waited) = (run.next()?, start.elapsed());
            let causes = Causes {
                storage: batch.storage_wait.as_secs_f64(),
                decode: waited.saturating_sub(batch.storage_wait).as_secs_f64(),
                ..Causes::default()
            };
            loader.record(|waits| {
                waits.record(Delivery {
                    worked,
                    waited,
                    causes,
                    samples: batch.rows.len() as u64,
                    bytes: batch.bytes,
                    bad_samples: 0,
                })
            });
            if batch.after.iteration > 0 {
                let report = loader.report();
                return terminal.show(&report, report.to_string().lines().map(String::from));
            }
            interrupt::sleep(Duration::from_millis(self.step_ms))?;
            worked = start.elapsed() - waited;
        }
    }
}
