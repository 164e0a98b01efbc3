//! Packs files into shards. The whole job is planned first, from names and sizes alone, so equal
//! input gives equal bytes whatever the threads, the machines or the interruptions.

mod copy;
pub mod formats;
mod group;
mod input;
mod join;
mod labels;
mod plan;
mod table;

use std::ops::Range;

use serde::Serialize;

pub use self::formats::Format;
pub use self::group::Keys;
pub use self::labels::Labels;
use self::plan::Plan;
use super::destination::{Destination, Manner};
use crate::progress::Progress;
use crate::store::{Location, Locator, net};
use crate::{Error, Result, ensure, error, parallel, text};

#[derive(Clone)]
pub struct Options {
    pub shard_size: u64,
    /// `None` keeps the files in the order of their names.
    pub seed: Option<u64>,
    pub labels: Labels,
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

pub fn pack(
    source: &str,
    folder: &Location,
    locator: &mut Locator,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Packed> {
    ensure!(options.shard_size > 0, Usage, "the shard size must be more than 0");
    super::warn_of_shard_size(options.shard_size);
    let (_net, mut packed) = (net::lease(), Packed::default());
    Destination::check(folder, options.overwrite)?;
    let input = input::Lister { destination: folder, options, packed: &mut packed, progress }
        .list(source, locator)?;
    let plan = Plan::new(input, options, &mut packed)?;
    ensure!(
        !plan.samples.is_empty(),
        Data,
        "there is nothing to pack in {}; check the path and any filters",
        crate::store::redact(source)
    );
    packed.classes = plan.labels.classes.as_ref().map(Vec::len);
    if options.dry_run {
        let (samples, shards) = (plan.samples.len() as u64, plan.shards.len() as u64);
        return Ok(Packed {
            samples,
            shards,
            bytes: plan.shards.iter().map(|shard| shard.size).sum(),
            ..packed
        });
    }

    let manner = Manner {
        overwrite: options.overwrite,
        sync: options.sync,
        shared: matches!(options.share, Share::Part(..)),
    };
    let destination = Destination::begin(folder, plan.digest(), manner)?;
    let count = plan.shards.len();
    let ours: Range<usize> = match options.share {
        Share::Part(part, parts) => count * part / parts..count * (part + 1) / parts,
        _ => 0..count,
    };
    let kept = parallel::map(ours.clone(), parallel::io_threads(), |number| destination.finished(number))?;
    let missing: Vec<usize> =
        ours.zip(&kept).filter(|(_, kept)| kept.is_none()).map(|(number, _)| number).collect();
    if let Some(first) = missing.first().filter(|_| options.share == Share::Finish) {
        let lacking = text::count(missing.len() as u64, "shard");
        return Err(error!(
            Data,
            "{folder} lacks {lacking} of {count}, from number {first}; run the parts that failed, with the same options"
        ));
    }
    let mut written = copy::write(&plan, &missing, &destination, options, &mut packed, progress)?.into_iter();
    let shards: Vec<_> = kept.iter().filter_map(|kept| kept.or_else(|| written.next())).collect();
    packed.kept_shards = (shards.len() - missing.len()) as u64;
    packed.shards = shards.len() as u64;
    packed.samples = shards.iter().map(|shard| shard.samples).sum();
    packed.bytes = shards.iter().map(|shard| shard.size).sum();
    if !manner.shared {
        ensure!(
            packed.samples > 0,
            Data,
            "no sample could be read; the first fault: {}",
            packed.skipped.first().map_or("", |it| it)
        );
        destination.publish(&shards, plan.labels.classes)?;
    }
    Ok(packed)
}
