use loader_base::Result;
use loader_base::text::{count, first_few};
use loader_format::encoding::{self, Encoding};

use crate::arguments::{self, Columns, Storage};
use crate::terminal::Terminal;
use crate::write::layer::{KeyCount, Options, RowOptions, layer};
use crate::write::pack::TableOptions;

/// Make a layer: tars that add members to a dataset's samples, or replace them, joined by key
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shardtool layer shards/train captions.csv shards/recaptioned")]
pub struct Layer {
    /// The dataset, named as the loader will open it
    #[arg(value_name = "BASE")]
    base: String,
    /// Shards, a folder of files, or tables (CSV, TSV, JSON Lines or Parquet), in any order
    #[arg(value_name = "SOURCE")]
    source: String,
    /// The folder or prefix for the layer
    #[arg(value_name = "DST")]
    destination: String,
    /// Take only these members of the source, such as txt,json. The base's json is replaced only if it is named here
    #[arg(long, value_name = "EXT", value_delimiter = ',', value_parser = extension)]
    only: Vec<String>,
    /// Call each member PREFIX.EXT, so that it does not replace the base's
    #[arg(long, value_parser = extension)]
    prefix: Option<String>,
    /// Where the key of a loose file ends
    #[arg(long, value_enum, default_value = "auto")]
    keys: crate::write::pack::Keys,
    #[command(flatten)]
    columns: Columns,
    /// The maximum size of a shard
    #[arg(long, value_name = "SIZE", default_value = "256MB", value_parser = arguments::size)]
    shard_size: u64,
    /// Replace the layer at DST; the old one stays whole until the new one is finished
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    storage: Storage,
    #[command(flatten)]
    table: Table,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Tables")]
struct Table {
    /// The column of keys or file names, by name or by number from 1
    #[arg(long, value_name = "COLUMN")]
    key_column: Option<String>,
    /// The column that becomes txt
    #[arg(long, value_name = "COLUMN")]
    text_column: Option<String>,
    /// Store this column as COLUMN.npy, and not in json; may be repeated
    #[arg(long, value_name = "COLUMN")]
    array: Vec<String>,
    /// What stands between the columns: one character, or tab
    #[arg(long, value_name = "CHAR", value_parser = TableOptions::parse_delimiter)]
    delimiter: Option<u8>,
    /// The first row is data
    #[arg(long)]
    no_header: bool,
    /// The table's encoding, such as utf-8, gbk or windows-1251
    #[arg(long, value_name = "NAME", value_parser = encoding::by_name)]
    encoding: Option<&'static Encoding>,
}

fn extension(text: &str) -> Result<String, &'static str> {
    let plain = text.trim().trim_matches('.').to_lowercase();
    if plain.is_empty() || plain.contains('/') { Err("write a word such as new") } else { Ok(plain) }
}

fn warn_of(keys: &KeyCount, noun: &str, what: &str) {
    if keys.count > 0 {
        let examples = first_few(keys.examples.iter().map(|key| format!("{key:?}")));
        log::warn!("{} {what}, such as {examples}", count(keys.count, noun));
    }
}

impl Layer {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let folder = self.storage.locator()?.parse(&self.destination)?;
        let Table { key_column, text_column, array, delimiter, no_header, encoding } = self.table;
        let table = TableOptions {
            file_column: key_column,
            label_column: None,
            text_column,
            delimiter,
            no_header,
            encoding,
        };
        let options = Options {
            shard_size: self.shard_size,
            overwrite: self.overwrite,
            columns: self.columns.paths,
            only: self.only.clone(),
            prefix: self.prefix,
            keys: self.keys,
            rows: RowOptions { table, arrays: array },
            storage: self.storage.options()?,
        };
        let report = layer(&[self.base], &self.source, &folder, &options, terminal)?;
        warn_of(&report.lacking, "sample", "of the base got nothing from the source");
        warn_of(&report.unmatched, "key", "of the source matched no sample of the base");
        let mut lines = vec![format!("Made a layer for {} in {folder}", count(report.samples, "sample"))];
        lines.extend(report.table_columns.iter().map(|(name, role)| format!("  column {name}: {role}")));
        for (extension, &samples) in &report.members {
            let verb = if report.replaced.contains(extension) { "replaces" } else { "adds" };
            lines.push(format!("  {verb} {extension} in {}", count(samples, "sample")));
        }
        terminal.show(&report, lines)
    }
}
