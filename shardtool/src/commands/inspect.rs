use loader_core::Result;
use loader_core::review::inspect::{Inspected, inspect};
use loader_core::text::{count, size};

use crate::arguments::SourceArguments;
use crate::terminal::Terminal;

const SAMPLES: u64 = 20_000;
const BYTES: u64 = 500_000_000;

/// Describe a dataset: its size, extensions, classes and incomplete samples
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shardtool inspect shards/train --sheet train.png")]
pub struct Inspect {
    #[command(flatten)]
    source: SourceArguments,
    /// Read every sample, and not up to 20,000 or 500 MB of them spread over the dataset
    #[arg(long)]
    all: bool,
    /// Draw a contact sheet of some images
    #[arg(long, value_name = "FILE.png")]
    sheet: Option<String>,
}

fn describe(it: &Inspected) -> Vec<String> {
    let mut lines = Vec::new();
    let mut row = |name: &str, value: String| lines.push(format!("{name:<12}{value}"));
    row("samples", it.samples.map_or("unknown without --all".into(), |samples| samples.to_string()));
    let sizes = it.bytes.zip(it.smallest_shard.zip(it.largest_shard));
    let sizes = sizes.map(|(all, (least, most))| {
        format!("{} in all, from {} to {} each", size(all), size(least), size(most))
    });
    row("shards", format!("{}; {}", it.shards, sizes.unwrap_or("streamed".into())));
    row("first keys", it.first_keys.join(", "));
    if it.samples != Some(it.examined) {
        row("examined", format!("{}, which the rows below describe", count(it.examined, "sample")));
    }
    for (name, extension) in it.extensions.iter().take(30) {
        let (mean, largest) = (size(extension.bytes / extension.samples), size(extension.largest));
        row(
            &format!(".{name} "),
            format!("{}; mean {mean}, largest {largest}", count(extension.samples, "sample")),
        );
    }
    let name = |label: i64| {
        it.classes.as_ref().and_then(|classes| classes.get(usize::try_from(label).ok()?).cloned())
    };
    let shown: Vec<_> = it
        .labels
        .iter()
        .take(10)
        .map(|(&label, count)| format!("{} ({count})", name(label).unwrap_or(label.to_string())))
        .collect();
    if !shown.is_empty() {
        let classes = it.classes.as_ref().map_or(it.labels.len(), Vec::len);
        row(
            "classes",
            format!("{classes}: {}{}", shown.join(", "), if it.labels.len() > 10 { ", ..." } else { "" }),
        );
    }
    row(
        "incomplete",
        if it.incomplete == 0 {
            "none".into()
        } else {
            format!("{}, such as {}", it.incomplete, it.incomplete_keys.join(", "))
        },
    );
    lines.extend(it.advice.iter().cloned());
    lines
}

impl Inspect {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let (samples, bytes) = if self.all { (u64::MAX, u64::MAX) } else { (SAMPLES, BYTES) };
        let found = inspect(&self.source.open(None, None)?, samples, bytes, self.sheet.is_some(), terminal)?;
        terminal.show(&found, describe(&found))?;
        self.sheet
            .map_or(Ok(()), |sheet| self.source.storage.locator()?.parse(&sheet)?.put(&found.sheet()?, false))
    }
}
