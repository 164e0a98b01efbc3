use std::sync::Arc;

use loader_base::text::{self, count, size};
use loader_base::{Result, error};
use loader_core::dataset::{OpenOptions, Opened};

use crate::arguments::SourceArguments;
use crate::review::distribution::Distribution;
use crate::review::inspect::{Inspected, draw_sheet, inspect};
use crate::terminal::Terminal;

const MAX_SOUNDS: usize = 10;
const SIGNIFICANT_DIGITS: usize = 4;

/// Describe a dataset: its size, members, classes and columns
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shardtool inspect shards/train --sheet train.png")]
pub struct Inspect {
    #[command(flatten)]
    source: SourceArguments,
    /// Read every sample, and not up to 20,000 or 500 MB of them spread over the dataset
    #[arg(long)]
    all: bool,
    /// Draw some samples' images and masks, with their keys, labels and captions, as PNG or HTML
    #[arg(long, value_name = "FILE.png|FILE.html")]
    sheet: Option<String>,
    /// Join this layer first; may be repeated
    #[arg(long, value_name = "LAYER")]
    join: Vec<String>,
}

fn short(number: f64) -> String {
    let rounded = format!("{number:.*e}", SIGNIFICANT_DIGITS - 1).parse().unwrap_or(number);
    if number.fract() == 0.0 { number } else { rounded }.to_string()
}

fn describe_column(column: &Distribution) -> String {
    let common = column.commonest.iter().map(|(value, count)| format!("{} ({count})", text::excerpt(value)));
    let mut parts = vec![match column.percentiles.map(|numbers| numbers.map(short)) {
        Some([least, low, median, high, most]) => {
            format!("{least} to {most}; median {median}, 90% from {low} to {high}")
        }
        None if column.present == 0 => "no values".into(),
        None => format!("mostly {}", text::first_few(common)),
    }];
    if column.missing > 0 {
        parts.push(format!("missing in {} of {}", column.missing, column.missing + column.present));
    }
    parts.join("; ")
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
    if let Some(tokenizer) = &it.tokenizer {
        let size = count(tokenizer.vocabulary_size, "token");
        let end = tokenizer.end_token.map(|id| format!("; documents end with {id}")).unwrap_or_default();
        row("tokenizer", format!("{}; {size}{end}", text::printable(&tokenizer.name)));
    }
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
        for (sound, members) in extension.sounds.iter().take(MAX_SOUNDS) {
            row("  sound", format!("{sound} ({members})"));
        }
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
    for set in it.member_sets.iter().filter(|_| it.member_sets.len() > 1) {
        let members = text::first_so_many(&set.extensions, 10);
        row("members", format!("{members}: {}, such as {}", count(set.samples, "sample"), set.first_keys[0]));
    }
    for (name, column) in &it.columns {
        row("column", format!("{name}: {}", describe_column(column)));
    }
    lines.extend(it.advice.iter().cloned());
    lines
}

impl Inspect {
    fn open(&self) -> Result<Opened> {
        let options = OpenOptions {
            cache: None,
            storage: self.source.storage.options()?,
            stream: Some(false),
            split: None,
        };
        let join = |data, layer: &String| match (data, Opened::open(std::slice::from_ref(layer), &options)?) {
            (Opened::Indexed(base), Opened::Indexed(layer)) => {
                Ok(Opened::Indexed(Arc::new(base.join(&layer)?)))
            }
            _ => Err(error!(Usage, "a streamed dataset has no layers; run `shardtool index` on it")),
        };
        self.join.iter().try_fold(self.source.open(None)?, join)
    }

    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let data = self.open()?;
        let found = inspect(&data, self.all, terminal)?;
        let sheet = self.sheet.is_some().then(|| draw_sheet(&data)).transpose()?;
        terminal.show(&found, describe(&found))?;
        let Some((name, sheet)) = self.sheet.zip(sheet) else { return Ok(()) };
        let is_page = name.to_lowercase().ends_with(".html");
        let bytes = if is_page { sheet.html()?.into_bytes() } else { sheet.png()? };
        self.source.storage.locator()?.parse(&name)?.put(&bytes, false)
    }
}
