use loader_core::review::verify::verify;
use loader_core::text::count;
use loader_core::{Result, ensure};

use crate::arguments::{self, SourceArguments};
use crate::terminal::Terminal;

/// Check every sample against its checksum, and list all faults
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shardtool verify s3://bucket/train --decode")]
pub struct Verify {
    #[command(flatten)]
    source: SourceArguments,
    /// Also decode every image
    #[arg(long)]
    decode: bool,
    /// Check only the Ith of each N shards, counting from 0
    #[arg(long, value_name = "I/N", value_parser = arguments::part)]
    part: Option<(usize, usize)>,
}

impl Verify {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let found = verify(&*self.source.shards()?, self.part.unwrap_or((0, 1)), self.decode, terminal)?;
        if found.unindexed_shards > 0 {
            log::warn!(
                "{} had no index, so only the structure was checked",
                count(found.unindexed_shards, "shard")
            );
        }
        let images =
            if self.decode { format!(", with {}", count(found.images, "image")) } else { String::new() };
        let faults = count(found.faults.len() as u64, "fault");
        let summary = format!(
            "Checked {} in {}{images}: {faults}",
            count(found.samples, "sample"),
            count(found.shards, "shard")
        );
        terminal.show(&found, found.faults.iter().cloned().chain([summary]))?;
        ensure!(found.faults.is_empty(), Data, "the dataset has {faults}; the first: {}", found.faults[0]);
        ensure!(
            found.samples > 0 || self.part.is_some(),
            Data,
            "the shards hold no samples; a sample's files are named KEY.EXTENSION"
        );
        Ok(())
    }
}
