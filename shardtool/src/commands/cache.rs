use std::path::PathBuf;

use loader_base::text::{count, size};
use loader_base::{Result, error};
use loader_store::cache::{self, Settings};
use serde_json::json;

use crate::terminal::Terminal;

/// Show what a cache holds, or clear it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shardtool cache /nvme/cache --clear")]
pub struct Cache {
    /// The cache's folder [default: $SHARDLINE_CACHE]
    #[arg(value_name = "DIR")]
    directory: Option<PathBuf>,
    /// Remove every cached page; running jobs carry on, and other files are left alone
    #[arg(long)]
    clear: bool,
}

impl Cache {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let settings = Settings::resolve(self.directory.as_deref(), None)?;
        let directory = settings
            .ok_or_else(|| error!(Usage, "name the cache's folder, or set SHARDLINE_CACHE"))?
            .directory;
        let total = |holdings: &[cache::Holding]| holdings.iter().map(|holding| holding.bytes).sum::<u64>();
        let before = total(&cache::holdings(&directory)?);
        if self.clear {
            cache::clear(&directory)?;
        }
        let holdings = cache::holdings(&directory)?;
        let (bytes, cleared) = (total(&holdings), if self.clear { before } else { 0 });
        let mut lines = Vec::from_iter(self.clear.then(|| format!("Cleared {}", size(cleared))));
        let datasets = count(holdings.len() as u64, "dataset");
        lines.push(format!("{} holds {} of {datasets}", directory.display(), size(bytes)));
        for it in &holdings {
            let usage = if it.in_use { "in use".into() } else { format!("idle for {} min", it.idle_s / 60) };
            lines.push(format!("  {}  {:>9}  {usage}", it.digest, size(it.bytes)));
        }
        terminal.show(&json!({ "bytes": bytes, "cleared_bytes": cleared, "datasets": holdings }), lines)
    }
}
