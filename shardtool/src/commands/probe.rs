use loader_base::Result;
use loader_base::text::size;

use crate::arguments::{self, Storage};
use crate::review::probe::{Reads, probe};
use crate::terminal::Terminal;

/// Measure a path or bucket as a loader meets it, and recommend settings
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shardtool probe s3://bucket/scratch")]
pub struct Probe {
    /// A folder or prefix, in which hidden files are written and removed; or one file, which is only read
    #[arg(value_name = "PATH_OR_URL")]
    place: String,
    /// The size of the file to write
    #[arg(long, value_name = "SIZE", default_value = "512MB", value_parser = arguments::size)]
    size: u64,
    #[command(flatten)]
    storage: Storage,
}

fn row(kind: &str, it: &Reads) -> String {
    let (speed, times) = (size(it.bytes_per_s as u64), it.latency_ms);
    format!(
        "{kind:<11}{:>9}{:>9}{speed:>11}/s{:>10.2}{:>10.2}{:>10.2}",
        size(it.size),
        it.concurrency,
        times.p50,
        times.p99,
        times.max
    )
}

impl Probe {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let found = probe(&self.storage.locator()?.parse(&self.place)?, self.size, terminal)?;
        let mut lines = vec![format!(
            "{:<11}{:>9}{:>9}{:>13}{:>10}{:>10}{:>10}",
            "reads", "size", "at once", "speed", "p50 ms", "p99 ms", "max ms"
        )];
        lines.extend(found.sequential.iter().map(|it| row("sequential", it)));
        lines.extend(found.random.iter().map(|it| row("random", it)));
        lines.extend(
            found.write_bytes_per_s.map(|speed| format!("writing one file: {}/s", size(speed as u64))),
        );
        lines.extend(found.small_files.as_ref().map(|it| {
            format!(
                "small files a second, 16 at once: {:.0} written, {:.0} read, {:.0} removed",
                it.writes_per_s, it.reads_per_s, it.removals_per_s
            )
        }));
        lines.push(String::new());
        lines.extend_from_slice(&found.recommendations);
        terminal.show(&found, lines)
    }
}
