use loader_base::text::count;
use loader_base::{Result, ensure};

use crate::arguments::{self, SourceArguments};
use crate::review::verify::verify;
use crate::terminal::Terminal;

/// Check every sample against its checksum, and list all faults
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shardtool verify s3://bucket/train --decode")]
pub struct Verify {
    #[command(flatten)]
    source: SourceArguments,
    /// Also decode every image, every sound, and every frame of each video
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
        let kinds = [(found.images, "image"), (found.sounds, "sound"), (found.videos, "video")];
        let met: Vec<String> =
            kinds.into_iter().filter(|(n, _)| *n > 0).map(|(n, kind)| count(n, kind)).collect();
        let decoded = match (self.decode, met.is_empty()) {
            (false, _) => String::new(),
            (true, true) => ", with nothing to decode".into(),
            (true, false) => format!(", with {}", met.join(" and ")),
        };
        let faults = count(found.faults.len() as u64, "fault");
        let summary = format!(
            "Checked {} in {}{decoded}: {faults}",
            count(found.samples, "sample"),
            count(found.shards, "shard")
        );
        terminal.show(&found, found.faults.iter().cloned().chain([summary]).collect())?;
        ensure!(found.faults.is_empty(), Data, "the dataset has {faults}; the first: {}", found.faults[0]);
        ensure!(
            found.samples > 0 || self.part.is_some(),
            Data,
            "the shards hold no samples; a sample's files are named KEY.EXTENSION"
        );
        Ok(())
    }
}
