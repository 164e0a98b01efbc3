use loader_base::text::{count, size};
use loader_base::{Result, ensure};

use crate::arguments::SourceArguments;
use crate::review::unpack::unpack;
use crate::terminal::Terminal;

/// Write a dataset's members back out as files
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shardtool unpack shards/train photos/train")]
pub struct Unpack {
    #[command(flatten)]
    source: SourceArguments,
    /// A new or empty folder
    #[arg(value_name = "DST")]
    destination: String,
}

impl Unpack {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let folder = self.source.storage.locator()?.parse(&self.destination)?;
        let done = unpack(&*self.source.shards()?, &folder, terminal)?;
        if done.renamed > 0 {
            log::warn!(
                "{} had the key of an earlier one, and got ~1, ~2 and so on after it",
                count(done.renamed, "sample")
            );
        }
        let summary = format!(
            "Wrote {} of {} ({}) to {folder}",
            count(done.files, "file"),
            count(done.samples, "sample"),
            size(done.bytes)
        );
        terminal.show(&done, done.faults.iter().cloned().chain([summary]).collect())?;
        ensure!(
            done.faults.is_empty(),
            Data,
            "not everything was written; the first of {}: {}",
            count(done.faults.len() as u64, "fault"),
            done.faults[0]
        );
        Ok(())
    }
}
