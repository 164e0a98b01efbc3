//! Packs files into shards. The whole job is planned first, from names and sizes alone, so equal
//! input gives equal bytes whatever the threads, the machines or the interruptions.
//!
//! The plan lists every sample (`planned`), or for text, tokens and very many rows only pieces of files (`piles`).

mod copy;
mod filter;
pub(crate) mod formats;
pub(super) mod group;
pub(crate) mod in_place;
pub(crate) mod input;
mod labels;
pub(crate) mod listing;
mod members;
mod piles;
mod plan;
mod planned;
pub(crate) mod split;
mod streams;
pub(crate) mod surprises;
pub(super) mod table;
mod tasks;
mod tokens;
pub(crate) mod transcode;

use std::ops::Range;
use std::sync::Arc;

use loader_base::progress::Progress;
use loader_base::{Error, Result, ensure, error, text};
pub use loader_core::dataset::splits::Split;
use loader_format::{Digester, chosen};
use loader_store::net::{self, Net};
use loader_store::{Location, Locator};
use serde::Serialize;

pub(crate) use self::formats::Format;
pub use self::group::Keys;
pub(crate) use self::in_place::stored_root;
pub use self::labels::Labels;
pub(crate) use self::labels::classes::ClassOptions;
pub(crate) use self::labels::{LabelReport, SegmentReport};
use self::listing::Named;
use self::piles::PiledPack;
use self::planned::PlannedPack;
pub(crate) use self::table::TableOptions;
pub use self::tasks::{Task, Written};
pub use self::tokens::TokenOptions;
pub(crate) use self::tokens::{SpecialTokens, TokenReport};
pub use self::transcode::Transcode;
use super::destination::{Destination, WriteMode};

const DEFAULT_SHUFFLE_BUFFER: u64 = 2_000_000_000;

#[derive(Clone)]
pub struct Options {
    pub shard_size: u64,
    /// The seed of the shuffle. With `None`, the files keep the order of their names.
    pub seed: Option<u64>,
    /// Whether large values stay in their source files. The samples then keep their order, whatever the seed.
    pub in_place: bool,
    /// A pack in place is refused if it would copy more than this.
    pub most_copied: Option<u64>,
    /// About how much of a source that must be copied is shuffled at once. `None` is the default.
    pub shuffle_buffer: Option<u64>,
    /// How videos are encoded again, if they are.
    pub transcode: Option<Transcode>,
    pub tokens: TokenOptions,
    pub labels: Labels,
    pub table: TableOptions,
    pub classes: ClassOptions,
    /// The columns of Parquet, TFRecord or MDS that are stored as arrays.
    pub arrays: Vec<String>,
    /// Paths into each sample's JSON.
    pub columns: Vec<String>,
    /// With `None`, the format is detected from the names of the files.
    pub format: Option<Format>,
    /// With none, a source that holds several splits is refused.
    pub split: Option<Split>,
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
    /// No shards. The parts have written them, and only the manifest is left.
    Finish,
}

impl Share {
    /// Returns the range of `count` items that this run is responsible for.
    fn of(self, count: usize) -> Range<usize> {
        match self {
            Self::Part(part, parts) => count * part / parts..count * (part + 1) / parts,
            Self::All | Self::Finish => 0..count,
        }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            shard_size: super::DEFAULT_SHARD_SIZE,
            seed: Some(0),
            in_place: false,
            most_copied: None,
            shuffle_buffer: None,
            transcode: None,
            tokens: TokenOptions::default(),
            labels: Labels::None,
            table: TableOptions::default(),
            classes: ClassOptions::default(),
            arrays: Vec::new(),
            columns: Vec::new(),
            format: None,
            split: None,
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
    fn buffer_size(&self) -> u64 {
        self.shuffle_buffer.unwrap_or(DEFAULT_SHUFFLE_BUFFER.max(self.shard_size))
    }

    fn warn_of_weak_shuffle(&self, file: &Location) {
        if self.seed.is_some() {
            log::warn!(
                "files such as {file} cannot be read in small pieces, so only neighbours within about {} are \
                 shuffled together; if their order matters, raise --shuffle-buffer",
                text::size(self.buffer_size())
            );
        }
    }

    /// Refuses flags about columns if the source has none, because they would be silently ignored.
    fn check_columns_exist(&self, input: &input::Input) -> Result<()> {
        tokens::chats::check_flags(&self.tokens, false)?;
        let TokenOptions { mask_column, end_token, special_tokens, separate, .. } = &self.tokens;
        ensure!(
            mask_column.is_none() && end_token.is_none() && special_tokens.is_none() && !separate,
            Usage,
            "--mask-column, --end-token, --special-tokens and --separate are for tokens; give --tokenizer or --tokens-column too"
        );
        ensure!(
            self.arrays.is_empty() || input.has_records,
            Usage,
            "--array is for Parquet, JSON Lines, TFRecord or MDS as SRC"
        );
        let TableOptions { file_column, label_column, text_column, delimiter, no_header, .. } = &self.table;
        let has_table = !self.labels.files().is_empty();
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
             JSON Lines, TFRecord or MDS as SRC"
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
    /// The bytes that the destination holds, if the shards are in place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stored_bytes: Option<u64>,
    pub classes: Option<usize>,
    /// Shards that an earlier run had finished.
    pub kept_shards: u64,
    /// Files and folders that an operating system left.
    pub junk: u64,
    /// Files that `include`, `exclude` or `split` ruled out.
    pub excluded: u64,
    /// Files with no extension or no class, which cannot be part of a sample.
    pub left_out: u64,
    pub rows_without_file: u64,
    pub samples_without_row: u64,
    /// How a table, or the rows of the source, were understood.
    pub labels: Option<LabelReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub segments: Option<SegmentReport>,
    /// What was wrong with each sample or file that `skip_bad` passed over.
    pub skipped: Vec<String>,
    /// Bad rows that were too many to list.
    pub unlisted_skips: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<TokenReport>,
}

impl Packed {
    fn check_not_empty(&self) -> Result<()> {
        let first = self.skipped.first().map_or("", |it| it);
        ensure!(self.samples > 0, Data, "no sample could be read; the first fault: {first}");
        Ok(())
    }

    /// Records faults if the caller has chosen to skip them, and otherwise fails with them.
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

enum Work {
    Planned(Box<PlannedPack>),
    Piled(Box<PiledPack>),
}

/// A planned pack, which holds its destination.
///
/// [`settle`](Self::settle) and then [`finish`](Self::finish) do all the work. Each does less if other processes have
/// first run the [`surveys`](Self::surveys), or the [`tasks`](Self::tasks).
pub struct PackJob {
    work: Work,
    options: Options,
    packed: Packed,
    /// The destination, or `None` in a dry run.
    destination: Option<Destination>,
    _net: Arc<Net>,
}

impl PackJob {
    pub fn plan(
        source: &str,
        folder: &Location,
        locator: &mut Locator,
        options: Options,
        progress: &dyn Progress,
    ) -> Result<Self> {
        Self::of(&Named::Text(source), folder, locator, options, progress)
    }

    pub(crate) fn of(
        source: &Named<'_>,
        folder: &Location,
        locator: &mut Locator,
        mut options: Options,
        progress: &dyn Progress,
    ) -> Result<Self> {
        options.seed.take_if(|_| options.in_place);
        ensure!(options.shard_size > 0, Usage, "the shard size must be more than 0");
        ensure!(options.buffer_size() > 0, Usage, "the shuffle buffer must be more than 0");
        super::warn_of_shard_size(options.shard_size);
        let (_net, mut packed) = (net::lease(), Packed::default());
        Destination::check(folder, options.overwrite)?;
        let mut input = listing::list(source, folder, locator, &options, &mut packed, progress)?;
        if options.transcode.is_some() {
            ensure!(
                input.files.iter().any(input::File::is_video),
                Usage,
                "{} has no videos to transcode",
                input.root
            );
            transcode::check_program()?;
        }
        let root = options.in_place.then(|| stored_root(&input.root, folder, locator)).transpose()?;
        let shown =
            if let Named::Text(text) = source { loader_store::redact(text) } else { input.root.to_string() };
        if !input.has_tokens {
            options.check_columns_exist(&input)?;
        }
        options.columns = chosen::checked_names(options.columns.iter().chain(&input.columns).cloned())?;
        let work = match input.unread.take() {
            Some(sources) => {
                let pack = PiledPack::plan(input, sources, folder, locator, &options, &mut packed)?;
                Work::Piled(Box::new(pack))
            }
            None => Work::Planned(Box::new(PlannedPack::plan(input, &options, &mut packed)?)),
        };
        let is_empty = match &work {
            Work::Planned(pack) => pack.plan.samples.is_empty(),
            Work::Piled(pack) => pack.is_empty(),
        };
        ensure!(!is_empty, Data, "there is nothing to pack in {shown}; check the path and any filters");
        let mut job = Self { work, options, packed, destination: None, _net };
        if !job.options.dry_run {
            job.begin(folder, root)?;
        }
        Ok(job)
    }

    /// Claims the destination, and finds what earlier runs have left there. Shards in place refer to files under `root`.
    fn begin(&mut self, folder: &Location, root: Option<String>) -> Result<()> {
        let options = &self.options;
        let mode = WriteMode {
            overwrite: options.overwrite,
            sync: options.sync,
            shared: matches!(options.share, Share::Part(..)),
            finishing: options.share == Share::Finish,
        };
        let digest = match &self.work {
            Work::Planned(pack) => pack.plan.digest(),
            Work::Piled(pack) => pack.digest(options),
        };
        let digest =
            root.as_ref().map_or(digest, |root| Digester::default().digest(digest).bytes(root).finish());
        let transcoded =
            |how| Digester::default().digest(digest).bytes(serde_json::json!(how).to_string()).finish();
        let digest = options.transcode.map_or(digest, transcoded);
        let destination =
            self.destination.insert(Destination::begin(folder, digest, mode)?.referring_to(root));
        match &mut self.work {
            Work::Planned(pack) => pack.resume(destination, options, &mut self.packed),
            Work::Piled(pack) => pack.resume(destination, options.share, &mut self.packed),
        }
    }

    /// Returns the numbers of the tasks that survey a large source's rows.
    pub fn surveys(&self) -> Result<Vec<usize>> {
        match &self.work {
            Work::Planned(_) => Ok(Vec::new()),
            Work::Piled(pack) => pack.unsurveyed(),
        }
    }

    /// Decides what the rows of a large source become.
    pub fn settle(&mut self, progress: &dyn Progress) -> Result<()> {
        match &mut self.work {
            Work::Planned(_) => Ok(()),
            Work::Piled(pack) => pack.settle(&self.options, &mut self.packed, progress),
        }
    }

    /// Returns how the source was understood, for the user to check.
    pub fn description(&self) -> Vec<String> {
        let labels = self.packed.labels.iter().flat_map(LabelReport::lines);
        let labels = labels.chain(self.packed.segments.iter().flat_map(SegmentReport::lines));
        labels.chain(self.packed.tokens.iter().flat_map(|report| report.description.clone())).collect()
    }

    /// Returns the numbers of the tasks that write shards.
    pub fn tasks(&self) -> Vec<usize> {
        match &self.work {
            _ if self.destination.is_none() => Vec::new(),
            Work::Planned(pack) => pack.tasks(),
            Work::Piled(pack) => pack.missing(),
        }
    }

    /// Returns the task with this number. It surveys rows until the job is settled, and writes shards afterwards.
    pub fn task(&self, number: usize) -> Result<Task> {
        let destination =
            self.destination.as_ref().ok_or_else(|| error!(Usage, "a dry run writes nothing"))?;
        Ok(match &self.work {
            Work::Planned(pack) => Task::Shards(Box::new(pack.task(number, destination, &self.options)?)),
            Work::Piled(pack) => Task::Pile(Box::new(pack.task(number)?)),
        })
    }

    /// Takes note of what a task has done.
    pub fn record(&mut self, written: Written) {
        match (&mut self.work, written) {
            (Work::Planned(pack), Written::Shards { shards, skipped }) => {
                shards.into_iter().for_each(|(number, shard)| pack.record(number, shard));
                self.packed.skipped.extend(skipped);
            }
            (Work::Piled(pack), Written::Pile(pile, receipt)) => pack.record(pile, receipt),
            _ => {}
        }
    }

    /// Writes the shards that no task has written, and publishes the dataset unless this run is one part of it.
    pub fn finish(self, progress: &dyn Progress) -> Result<Packed> {
        let Self { work, options, mut packed, mut destination, _net } = self;
        // A part keeps its lock until it has ended.
        let to_publish = destination.take_if(|_| !matches!(options.share, Share::Part(..)));
        let in_place = to_publish.as_ref().filter(|it| it.is_in_place()).map(|it| it.folder().clone());
        match (work, to_publish.as_ref().or(destination.as_ref())) {
            (Work::Planned(pack), None) => pack.count(&mut packed),
            (Work::Planned(mut pack), Some(destination)) => {
                pack.write(destination, &options, &mut packed, progress)?;
                pack.finish(to_publish, &mut packed)?;
            }
            (Work::Piled(pack), _) => pack.finish(to_publish, &options, &mut packed, progress)?,
        }
        if let Some(folder) = in_place {
            packed.stored_bytes = Some(super::folder::size_of_ours(&folder)?);
        }
        Ok(packed)
    }
}
