use loader_base::text::{count, first_so_many, size};
use loader_base::{Result, error};

use super::nonzero_counts;
use crate::arguments::{self, Columns, SourceArguments};
use crate::terminal::Terminal;
use crate::write::index::{self, Options};
use crate::write::repoint::repoint;

/// Write indexes and a manifest for tars that exist, upgrade old ones, or add columns
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  shardtool index 's3://bucket/train-{000..127}.tar' --output indexes/train"
)]
pub struct Index {
    #[command(flatten)]
    source: SourceArguments,
    #[command(flatten)]
    columns: Columns,
    /// Write the indexes and the manifest here, and not beside the tars; then open this folder as the dataset
    #[arg(long, value_name = "DIR")]
    output: Option<String>,
    /// Replace the manifest, and read every tar again
    #[arg(long)]
    overwrite: bool,
    /// Point a dataset from `pack --in-place` at the folder that its source was moved to
    #[arg(long = "source", value_name = "DIR", conflicts_with_all = ["output", "overwrite", "part", "paths"])]
    moved_to: Option<String>,
    /// Index only the Ith of each N tars, counting from 0; a last run without it writes the manifest
    #[arg(long, value_name = "I/N", value_parser = arguments::part)]
    part: Option<(usize, usize)>,
}

impl Index {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let mut locator = self.source.storage.locator()?;
        if let Some(root) = &self.moved_to {
            let [folder] = &self.source.names[..] else {
                return Err(error!(Usage, "--source takes one dataset"));
            };
            let (folder, root) = (locator.parse(folder)?, locator.parse(root)?);
            let shards = repoint(&folder, &root, &mut locator, terminal)?;
            let line = format!("Pointed {} of {folder} at {root}", count(shards, "shard"));
            return terminal
                .show(&serde_json::json!({"shards": shards, "source": root.to_string()}), vec![line]);
        }
        let output = self.output.map(|output| locator.parse(&output)).transpose()?;
        let options =
            Options { output, overwrite: self.overwrite, columns: self.columns.paths, part: self.part };
        let indexed = index::index(&self.source.names, &mut locator, &options, terminal)?;
        let (samples, shards) = (count(indexed.samples, "sample"), count(indexed.shards, "shard"));
        let mut lines = vec![format!("Indexed {samples} in {shards} ({})", size(indexed.bytes))];
        if let Some(manifest) = &indexed.manifest {
            lines.push(format!("  manifest: {manifest}"));
            lines.push(format!("  columns: {}", first_so_many(&indexed.columns, 20)));
        }
        lines.extend(nonzero_counts(&[
            ("indexes kept from an earlier run", indexed.kept_shards),
            ("stray members skipped", indexed.stray_members),
        ]));
        terminal.show(&indexed, lines)
    }
}
