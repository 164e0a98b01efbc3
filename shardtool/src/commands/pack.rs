use loader_base::Result;
use loader_base::progress::Progress;
use loader_base::text::{count, size};

use super::labelling::Labelling;
use super::tokenising::Tokenising;
use crate::arguments::{self, Columns, Storage};
use crate::terminal::Terminal;
use crate::write::pack::{Format, Keys, Options, PackJob, Share, Split, Transcode};

/// Only this many skipped samples are listed, because a long list would bury the summary.
const SKIPS_SHOWN: usize = 20;

/// Pack files, archives or another format into shards, with their indexes and a manifest
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  shardtool pack photos/train s3://bucket/train --labels folder\n  shardtool pack corpus/ shards/corpus --tokenizer hf://openai-community/gpt2"
)]
pub struct Pack {
    /// A folder or prefix of files or of a LeRobot dataset; or tar, zip, Parquet, JSON Lines, TFRecord, MDS or token files, by folder or pattern
    #[arg(value_name = "SRC")]
    source: String,
    /// The folder or prefix for the shards
    #[arg(value_name = "DST")]
    destination: String,
    /// The maximum size of a shard; shards are made equally large
    #[arg(long, value_name = "SIZE", default_value = "256MB", value_parser = arguments::size)]
    shard_size: u64,
    /// The seed of the shuffle
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Keep the files in the order of their names
    #[arg(long, conflicts_with = "seed")]
    no_shuffle: bool,
    /// Leave large files, large values of Parquet, and tokens where they are; DST then refers to SRC and keeps its order
    #[arg(long, conflicts_with = "seed")]
    in_place: bool,
    /// How many bytes of rows, text, tokens or compressed tars to shuffle at a time, in a temporary file [default: 2GB]
    #[arg(long, value_name = "SIZE", value_parser = arguments::size)]
    shuffle_buffer: Option<u64>,
    /// What SRC holds [default: told from the names of its files]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// The split to pack, going by the names of files and folders; needed if SRC holds several
    #[arg(long, value_name = "train|validation|test|NAME|all")]
    split: Option<String>,
    /// Where a file's key ends
    #[arg(long, value_enum, default_value = "auto")]
    keys: Keys,
    /// Join parallel trees: images/a.jpg and masks/a.png become a.images.jpg and a.masks.png
    #[arg(long)]
    join: bool,
    /// Take only files or folders that match, by name or path; may be repeated
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
    /// Leave out files or folders that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Extensions that every sample needs, such as jpg,txt; a sample without them is bad
    #[arg(long, value_name = "EXT", value_delimiter = ',')]
    require: Vec<String>,
    /// Leave out and list bad samples, in place of stopping at them
    #[arg(long)]
    skip_bad: bool,
    /// Report what would be packed, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Replace the dataset at DST; the old one stays whole until the new one is finished
    #[arg(long)]
    overwrite: bool,
    /// Do not wait for the disk; a power cut may then lose shards
    #[arg(long)]
    no_sync: bool,
    /// Write only the Ith of N shares of the shards, counting from 0
    #[arg(long, value_name = "I/N", value_parser = arguments::part)]
    part: Option<(usize, usize)>,
    /// Check that the parts have written every shard, and write the manifest
    #[arg(long, conflicts_with = "part")]
    finish: bool,
    #[command(flatten)]
    columns: Columns,
    #[command(flatten)]
    storage: Storage,
    #[command(flatten)]
    labelling: Labelling,
    #[command(flatten)]
    tokenising: Tokenising,
    #[command(flatten)]
    transcoding: Transcoding,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Video, which any of these flags transcodes with the program ffmpeg")]
#[group(conflicts_with = "in_place")]
struct Transcoding {
    /// Shrink frames to this shorter side
    #[arg(long, value_name = "PIXELS", value_parser = clap::value_parser!(u32).range(2..=8192))]
    video_size: Option<u32>,
    /// The most frames from one key frame to the next; 1 is fastest for single steps [default: 16]
    #[arg(long, value_name = "FRAMES", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    keyframe_interval: Option<u32>,
    /// The rate factor of H.264, from 0 to 51; a lower one is closer to the source, and larger [default: 21]
    #[arg(long, value_name = "CRF", value_parser = clap::value_parser!(u8).range(..=51))]
    video_quality: Option<u8>,
}

impl Transcoding {
    fn options(&self) -> Option<Transcode> {
        let Self { video_size: size, keyframe_interval, video_quality } = *self;
        (size.or(keyframe_interval).is_some() || video_quality.is_some()).then(|| Transcode {
            size,
            keyframe_interval: keyframe_interval.unwrap_or(Transcode::KEYFRAME_INTERVAL),
            quality: video_quality.unwrap_or(Transcode::QUALITY),
        })
    }
}

impl Pack {
    /// Returns the storage options as they were given, for the tasks that other machines run.
    pub fn storage_options(&self) -> Result<Vec<(String, String)>> {
        self.storage.pairs()
    }

    /// Lists the source, and plans the shards.
    pub fn plan(&self, progress: &dyn Progress) -> Result<PackJob> {
        let mut locator = self.storage.locator()?;
        let options = Options {
            shard_size: self.shard_size,
            seed: (!self.no_shuffle).then_some(self.seed),
            shuffle_buffer: self.shuffle_buffer,
            tokens: self.tokenising.options(),
            transcode: self.transcoding.options(),
            labels: self.labelling.labels(&self.source, &mut locator)?,
            table: self.labelling.table_options(),
            classes: self.labelling.class_options(&mut locator)?,
            arrays: self.labelling.array.clone(),
            columns: self.columns.paths.clone(),
            in_place: self.in_place,
            most_copied: None,
            split: self.split.as_deref().map(Split::named),
            keys: self.keys,
            format: self.format,
            join: self.join,
            include: self.include.clone(),
            exclude: self.exclude.clone(),
            require: self.require.clone(),
            skip_bad: self.skip_bad,
            dry_run: self.dry_run,
            overwrite: self.overwrite,
            sync: !self.no_sync,
            share: self.part.map_or(if self.finish { Share::Finish } else { Share::All }, |(part, parts)| {
                Share::Part(part, parts)
            }),
        };
        let folder = locator.parse(&self.destination)?;
        PackJob::plan(&self.source, &folder, &mut locator, options, progress)
    }

    pub(crate) fn run(self, terminal: &Terminal) -> Result<()> {
        let folder = self.storage.locator()?.parse(&self.destination)?;
        let mut job = self.plan(terminal)?;
        job.settle(terminal)?;
        terminal.preface(job.description())?;
        let packed = job.finish(terminal)?;
        let shown = if self.dry_run { usize::MAX } else { SKIPS_SHOWN };
        packed.skipped.iter().take(shown).for_each(|fault| log::warn!("skipped: {fault}"));
        if packed.skipped.len() > shown {
            log::warn!("skipped {} more, which --dry-run and --json list", packed.skipped.len() - shown);
        }

        let verb = if self.dry_run { "Would pack" } else { "Packed" };
        let (samples, shards) = (count(packed.samples, "sample"), count(packed.shards, "shard"));
        let tokens = packed.tokens.as_ref();
        let notes = [
            ("documents", tokens.map_or(0, |it| it.documents)),
            ("tokens", tokens.map_or(0, |it| it.tokens)),
            ("empty documents left out", tokens.map_or(0, |it| it.empty_documents)),
            ("classes", packed.classes.unwrap_or(0) as u64),
            ("shards kept from an earlier run", packed.kept_shards),
            ("hidden and system files skipped", packed.junk),
            ("files excluded", packed.excluded),
            ("files left out", packed.left_out),
            ("rows with no file", packed.rows_without_file),
            ("samples with no row", packed.samples_without_row),
            ("bad samples or files skipped", packed.skipped.len() as u64 + packed.unlisted_skips),
        ];
        let mut lines = vec![format!("{verb} {samples} into {shards} ({}) in {folder}", size(packed.bytes))];
        lines.extend(packed.stored_bytes.map(|bytes| {
            format!("  the shards are in place, and take {} there; keep the source where it is", size(bytes))
        }));
        lines.extend(super::nonzero_counts(&notes));
        terminal.show(&packed, lines)
    }
}
