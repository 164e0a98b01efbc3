use loader_base::text::{count, size};
use loader_base::{Result, ensure, error};
use loader_core::order::{Batching, Shuffle};

use crate::arguments::{self, Cache, SourceArguments};
use crate::open;
use crate::review::stage;
use crate::terminal::Terminal;

/// Fill the cache ahead of a job, with a whole dataset or one node's share
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  shardtool stage s3://bucket/train --cache /nvme/cache --node 1/4 --ranks-per-node 8 --batch-size 256"
)]
pub struct Stage {
    #[command(flatten)]
    source: SourceArguments,
    #[command(flatten)]
    cache: Cache,
    /// Stage only what the Ith of N nodes reads, counting from 0
    #[arg(long, value_name = "I/N", value_parser = arguments::part, requires = "batch_size")]
    node: Option<(usize, usize)>,
    /// How many ranks each node runs
    #[arg(long, value_name = "N", default_value_t = 1, requires = "node")]
    ranks_per_node: u32,
    /// The job's batch_size, which decides the shares
    #[arg(long, value_name = "N", requires = "node")]
    batch_size: Option<u64>,
    /// The job's global_batch_size, if it sets one
    #[arg(long, value_name = "N", requires = "node")]
    global_batch_size: Option<u64>,
    /// The job has shuffle=False
    #[arg(long, requires = "node")]
    no_shuffle: bool,
}

impl Stage {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let settings = self
            .cache
            .settings()?
            .ok_or_else(|| error!(Usage, "name the cache with --cache DIR, or set SHARDLINE_CACHE"))?;
        let dataset =
            open::indexed(&self.source.names, self.source.storage.options()?, Some(settings.clone()))?;
        let ((node, nodes), ranks) = (self.node.unwrap_or((0, 1)), u64::from(self.ranks_per_node));
        let batching = Batching {
            world_size: nodes as u64 * ranks,
            global_batch_size: self.global_batch_size,
            shuffle: if self.no_shuffle { Shuffle::Off } else { Shuffle::Strands },
            ..Batching::new(self.batch_size.unwrap_or(1))
        };
        let share = stage::share(&dataset, batching, node as u64 * ranks..(node as u64 + 1) * ranks)?;
        let staged = stage::stage(&dataset, &share, terminal)?;
        let (samples, directory) = (count(staged.samples, "sample"), settings.directory.display());
        let (read, fetched) = (size(staged.bytes), size(staged.fetched_bytes));
        let summary = format!("Read {samples} ({read}) into {directory}; {fetched} came from the source");
        terminal.show(&staged, vec![summary])?;
        ensure!(
            staged.left_out_bytes == 0,
            Storage,
            "the cache had no room for {}; raise --cache-size, or free some space",
            size(staged.left_out_bytes)
        );
        Ok(())
    }
}
