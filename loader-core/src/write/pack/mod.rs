//! Packs files into shards. The whole job is planned first, from names and sizes alone, so equal
//! input gives equal bytes whatever the threads, the machines or the interruptions.

mod copy;
pub(super) mod formats;
pub(super) mod group;
pub(super) mod input;
mod labels;
mod plan;
mod surprises;
pub(super) mod table;
mod tasks;

use std::sync::Arc;

use serde::Serialize;

pub use self::formats::Format;
pub use self::group::Keys;
pub use self::labels::classes::ClassOptions;
pub use self::labels::{LabelReport, Labels};
use self::plan::Plan;
pub use self::table::TableOptions;
pub use self::tasks::{ShardTask, Written};
use super::destination::{Description, Destination, WriteMode};
use super::shard::ShardFile;
use crate::format::chosen;
use crate::format::index::IndexedShard;
use crate::progress::Progress;
use crate::store::net::{self, Net};
use crate::store::{Location, Locator};
use crate::{Error, Result, ensure, error, parallel, text};

#[derive(Clone)]
pub struct Options {
    pub shard_size: u64,
    /// `None` keeps the files in the order of their names.
    pub seed: Option<u64>,
    pub labels: Labels,
    pub table: TableOptions,
    pub classes: ClassOptions,
    /// The columns of Parquet, TFRecord or MDS that are stored as arrays.
    pub arrays: Vec<String>,
    /// Paths into each sample's JSON.
    pub columns: Vec<String>,
    /// `None` tells it from the names of the files.
    pub format: Option<Format>,
    pub keys: Keys,
    /// Whether the top folders are parallel trees.
    pub join: bool,
    pub include: Vec<String>,
    pub exclude: Vec<String>,
    pub require: Vec<String>,
    pub skip_bad: bool,
    pub dry_run: bool,
    pub overwrite: bool,
    pub sync: bool,
    pub share: Share,
}

/// The shards that one run writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Share {
    All,
    /// The Ith of N even shares, and no manifest.
    Part(usize, usize),
    /// None: the parts have written them, and only the manifest is left.
    Finish,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            shard_size: super::DEFAULT_SHARD_SIZE,
            seed: Some(0),
            labels: Labels::None,
            table: TableOptions::default(),
            classes: ClassOptions::default(),
            arrays: Vec::new(),
            columns: Vec::new(),
            format: None,
            keys: Keys::Auto,
            join: false,
            include: Vec::new(),
            exclude: Vec::new(),
            require: Vec::new(),
            skip_bad: false,
            dry_run: false,
            overwrite: false,
            sync: true,
            share: Share::All,
        }
    }
}

impl Options {
    /// A flag about columns that nothing has would otherwise be passed over in silence.
    fn check_columns_exist(&self, input: &input::Input) -> Result<()> {
        ensure!(
            self.arrays.is_empty() || input.has_records,
            Usage,
            "--array is for Parquet, TFRecord or MDS as SRC"
        );
        let TableOptions { file_column, label_column, text_column, delimiter, no_header, .. } = &self.table;
        let has_table = matches!(self.labels, Labels::Tables(_));
        ensure!(
            has_table || (file_column.is_none() && delimiter.is_none() && !no_header),
            Usage,
            "--file-column, --delimiter and --no-header need --labels with a table"
        );
        let has_columns = has_table || (input.has_records && matches!(self.labels, Labels::None));
        ensure!(
            has_columns
                || (label_column.is_none() && text_column.is_none() && self.classes.separator.is_none()),
            Usage,
            "--label-column, --text-column and --label-separator need --labels with a table, or Parquet, \
             TFRecord or MDS as SRC"
        );
        ensure!(
            has_columns || matches!(self.labels, Labels::Folder) || !self.classes.renumbers(),
            Usage,
            "--classes-from and --numbered-classes need --labels"
        );
        Ok(())
    }
}

#[derive(Default, Serialize)]
pub struct Packed {
    pub samples: u64,
    pub shards: u64,
    pub bytes: u64,
    pub classes: Option<usize>,
    /// Shards that an earlier run had finished.
    pub kept_shards: u64,
    /// Files and folders that an operating system left.
    pub junk: u64,
    /// Files that `include` or `exclude` ruled out.
    pub excluded: u64,
    /// Files with no extension or no class, which cannot be part of a sample.
    pub left_out: u64,
    pub rows_without_file: u64,
    pub samples_without_row: u64,
    /// How a table, or the rows of the source, were understood.
    pub labels: Option<LabelReport>,
    /// What was wrong with each sample or file that `skip_bad` passed over.
    pub skipped: Vec<String>,
}

impl Packed {
    /// Faults stop the job unless the caller has chosen to pass over them.
    fn skip(&mut self, faults: Vec<Error>, options: &Options) -> Result<()> {
        if let Some(first) = faults.first().filter(|_| !options.skip_bad) {
            let others = if faults.len() > 1 {
                format!(" (and {} more, which --dry-run --skip-bad lists)", faults.len() - 1)
            } else {
                String::new()
            };
            return Err(Error::new(
                first.kind(),
                format!("{first}{others}; or leave such files out with --skip-bad"),
            ));
        }
        self.skipped.extend(faults.iter().map(Error::to_string));
        Ok(())
    }
}

/// A planned pack, which holds its destination.
pub struct PackJob {
    plan: Plan,
    options: Options,
    packed: Packed,
    /// `None` in a dry run.
    destination: Option<Destination>,
    /// This run's shards, and those that an earlier one finished.
    shards: Vec<(usize, Option<IndexedShard>)>,
    _net: Arc<Net>,
}

impl PackJob {
    pub fn plan(
        source: &str,
        folder: &Location,
        locator: &mut Locator,
        mut options: Options,
        progress: &dyn Progress,
    ) -> Result<Self> {
        ensure!(options.shard_size > 0, Usage, "the shard size must be more than 0");
        super::warn_of_shard_size(options.shard_size);
        let (_net, mut packed) = (net::lease(), Packed::default());
        Destination::check(folder, options.overwrite)?;
        let input = input::Lister { destination: folder, options: &options, packed: &mut packed, progress }
            .list(source, locator)?;
        options.check_columns_exist(&input)?;
        options.columns = chosen::checked_names(options.columns.iter().chain(&input.columns).cloned())?;
        let plan = Plan::new(input, &options, &mut packed)?;
        ensure!(
            !plan.samples.is_empty(),
            Data,
            "there is nothing to pack in {}; check the path and any filters",
            crate::store::redact(source)
        );
        packed.classes = plan.labels.classes.as_ref().map(Vec::len);
        if options.dry_run {
            return Ok(Self { plan, options, packed, destination: None, shards: Vec::new(), _net });
        }

        let mode = WriteMode {
            overwrite: options.overwrite,
            sync: options.sync,
            shared: matches!(options.share, Share::Part(..)),
            finishing: options.share == Share::Finish,
        };
        let (destination, count) = (Destination::begin(folder, plan.digest(), mode)?, plan.shards.len());
        let ours = match options.share {
            Share::Part(part, parts) => count * part / parts..count * (part + 1) / parts,
            _ => 0..count,
        };
        let shards = parallel::map(ours, parallel::io_threads(), |number| {
            // A shard that lacks samples is written again, so that their faults are reported again.
            let is_whole =
                |kept: &IndexedShard| kept.summary.samples == plan.shards[number].samples.len() as u64;
            Ok((
                number,
                destination
                    .finished(number, &options.columns)?
                    .filter(|kept| is_whole(kept) || (mode.finishing && options.skip_bad)),
            ))
        })?;
        let lacks = |(number, kept): &(usize, Option<IndexedShard>)| {
            Some((plan.shards[*number].samples.len() as u64).saturating_sub(kept.as_ref()?.summary.samples))
        };
        if let skipped @ 1.. = shards.iter().filter_map(lacks).sum() {
            log::warn!("the parts skipped {}, which their own output lists", text::count(skipped, "sample"));
        }
        let job = Self { plan, options, packed, destination: Some(destination), shards, _net };
        if let (Share::Finish, missing @ [first, ..]) = (job.options.share, &job.missing()[..]) {
            let lacking = text::count(missing.len() as u64, "shard");
            return Err(error!(
                Data,
                "{folder} lacks {lacking} of {count}, from number {first}; run the parts that failed, with the same options"
            ));
        }
        Ok(job)
    }

    pub fn label_report(&self) -> Option<&LabelReport> {
        self.packed.labels.as_ref()
    }

    fn destination(&self) -> Result<&Destination> {
        self.destination.as_ref().ok_or_else(|| error!(Usage, "a dry run writes nothing"))
    }

    /// The shards that are still to be written.
    pub fn missing(&self) -> Vec<usize> {
        self.shards.iter().filter(|(_, kept)| kept.is_none()).map(|(number, _)| *number).collect()
    }

    /// Writes them all in this process.
    pub fn run(mut self, progress: &dyn Progress) -> Result<Packed> {
        let mut packed = std::mem::take(&mut self.packed);
        let create = |number| {
            ShardFile::create(self.destination()?.location(number), &self.options.columns, self.options.sync)
        };
        let shards = copy::write(&self.plan, &self.missing(), &create, &self.options, &mut packed, progress)?;
        Self { packed, ..self }
            .finish(shards.into_iter().map(|shard| Written { shard, skipped: Vec::new() }).collect())
    }

    /// Publishes the dataset, once the [missing](Self::missing) shards have been written.
    pub fn finish(self, written: Vec<Written>) -> Result<Packed> {
        ensure!(written.len() == self.missing().len(), Usage, "not every shard has been written");
        let Self { plan, options, mut packed, shards, .. } = self;
        let Some(destination) = self.destination else {
            let (samples, shards) = (plan.samples.len() as u64, plan.shards.len() as u64);
            return Ok(Packed {
                samples,
                shards,
                bytes: plan.shards.iter().map(|shard| shard.size).sum(),
                ..packed
            });
        };
        packed.kept_shards = (shards.len() - written.len()) as u64;
        packed.skipped.extend(written.iter().flat_map(|it| it.skipped.clone()));
        let mut written = written.into_iter().map(|it| it.shard);
        let shards: Vec<_> =
            shards.into_iter().filter_map(|(_, kept)| kept.or_else(|| written.next())).collect();
        packed.shards = shards.len() as u64;
        packed.samples = shards.iter().map(|shard| shard.summary.samples).sum();
        packed.bytes = shards.iter().map(|shard| shard.summary.size).sum();
        if !matches!(options.share, Share::Part(..)) {
            ensure!(
                packed.samples > 0,
                Data,
                "no sample could be read; the first fault: {}",
                packed.skipped.first().map_or("", |it| it)
            );
            destination.publish(
                &shards,
                Description {
                    classes: plan.labels.classes,
                    tokenizer: plan.input.tokenizer,
                    ..Description::default()
                },
            )?;
        }
        Ok(packed)
    }
}
