//! Describes a dataset from its listing, its columns, and samples spread over it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use loader_base::progress::Progress;
use loader_base::{Result, text};
use loader_core::codec::{Column, Fields};
use loader_core::dataset::selection::Bitmap;
use loader_core::dataset::{Dataset, Opened};
use loader_core::driver::{Batch, Driver, Settings};
use loader_core::order::{Batching, Shuffle};
use loader_core::rows::Data;
use loader_fields::audio;
use loader_format::manifest::Tokenizer;
use loader_format::measure::Medium;
use serde::Serialize;

use super::distribution::Distribution;
use super::sheet::Sheet;
use super::video_advice::VideoSurvey;

const FIRST_KEYS: usize = 5;
const MAX_SAMPLES: u64 = 20_000;
const MAX_BYTES: u64 = 500_000_000;
/// Columns are read from this many shards, spread over the dataset.
const COLUMN_SHARDS: usize = 64;
const MAX_COLUMNS: usize = 60;
const MAX_MEMBER_SETS: usize = 10;
/// If this percentage of the samples has a member, the others are reported as lacking it.
const USUAL_PERCENT: u64 = 90;
const SMALL_SHARD: u64 = 50_000_000;
const LARGE_SHARD: u64 = 2_000_000_000;
const FEW_SHARDS: u64 = 4;

/// Samples that have the same extensions.
#[derive(Default, Serialize)]
pub struct MemberSet {
    pub extensions: Vec<String>,
    pub samples: u64,
    pub first_keys: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Extension {
    pub samples: u64,
    pub bytes: u64,
    pub largest: u64,
    /// For audio and video, the members that have each kind of sound.
    pub sounds: BTreeMap<String, u64>,
}

#[derive(Default, Serialize)]
pub struct Inspected {
    pub streamed: bool,
    pub shards: u64,
    /// The number of samples. It is unknown for a streamed dataset that was not read to its end.
    pub samples: Option<u64>,
    pub bytes: Option<u64>,
    pub smallest_shard: Option<u64>,
    pub largest_shard: Option<u64>,
    pub classes: Option<Vec<String>>,
    pub tokenizer: Option<Tokenizer>,
    pub first_keys: Vec<String>,
    /// The samples that were read. The figures below count only those.
    pub examined: u64,
    pub extensions: BTreeMap<String, Extension>,
    /// The number of samples with each `cls`.
    pub labels: BTreeMap<i64, u64>,
    /// The sets of extensions that samples have, most common first.
    pub member_sets: Vec<MemberSet>,
    /// Samples that lack a kind of member which nearly all have, and have nothing in its place.
    pub incomplete: u64,
    pub incomplete_keys: Vec<String>,
    /// The distribution of each column. They come from the indexes, so they cover more samples than were read.
    pub columns: BTreeMap<String, Distribution>,
    pub advice: Vec<String>,
}

/// Passes batches of one sample to `take` until it returns false. Returns whether the epoch has ended.
fn read(data: &Opened, shuffle: Shuffle, take: &mut dyn FnMut(Batch) -> bool) -> Result<bool> {
    let batching = Batching { shuffle, ..Batching::new(1) };
    let driver = Driver::new(data.clone().into(), Fields::Members, Settings::new(batching))?;
    let Some(mut iteration) = driver.begin() else { return Ok(true) };
    while let Some((batch, _)) = iteration.next_batch()? {
        if !take(batch) {
            break;
        }
    }
    Ok(iteration.is_over())
}

/// Describes a dataset. With `all` it reads every sample, and otherwise a limited number from across the dataset.
pub fn inspect(data: &Opened, all: bool, progress: &dyn Progress) -> Result<Inspected> {
    let mut found =
        Inspected { classes: Data::from(data.clone()).classes().map(Into::into), ..Inspected::default() };
    match data {
        Opened::Streamed(stream) => {
            found.streamed = true;
            found.shards = stream.shards.len() as u64;
        }
        Opened::Indexed(dataset) => found.describe_indexed(dataset, all)?,
    }
    read(data, Shuffle::Off, &mut |batch| {
        found.first_keys.extend(batch.decoded.keys.iter().map(|key| text::name(key).into_owned()));
        found.first_keys.len() < FIRST_KEYS
    })?;

    progress.begin("reading", 0);
    let mut bytes = 0;
    let is_video = |extension: &str| Medium::of(extension) == Some(Medium::Video);
    let (mut sets, mut videos) = (BTreeMap::new(), VideoSurvey::default());
    let has_ended = read(data, Shuffle::Strands, &mut |batch| {
        found.examine(&batch, &mut sets);
        members_of(&batch).iter().filter(|(name, _)| is_video(name)).for_each(|(_, video)| videos.add(video));
        bytes += batch.bytes;
        progress.advance(batch.bytes);
        all || (found.examined < MAX_SAMPLES && bytes < MAX_BYTES)
    })?;
    found.samples = found.samples.or(has_ended.then_some(found.examined));

    found.member_sets = sets.into_iter().map(|(extensions, set)| MemberSet { extensions, ..set }).collect();
    found.member_sets.sort_by_key(|set| std::cmp::Reverse(set.samples));
    found.find_incomplete();
    found.member_sets.truncate(MAX_MEMBER_SETS);
    found.advise_on_shards();
    let video_bytes: u64 =
        found.extensions.iter().filter(|(name, _)| is_video(name)).map(|(_, it)| it.bytes).sum();
    let video_bytes =
        found.samples.map(|all| (video_bytes as f64 * all as f64 / found.examined as f64) as u64);
    found.advice.extend(videos.advice(video_bytes, found.extensions.contains_key("action.npy")));
    Ok(found)
}

/// Draws a contact sheet. For a joined dataset it shows samples that the last layer has, however few those are.
pub fn draw_sheet(data: &Opened) -> Result<Sheet> {
    let mut shown = data.clone();
    if let Opened::Indexed(dataset) = data
        && let Some(covered) = dataset.covered_samples()
    {
        shown = Opened::Indexed(Arc::new(dataset.subset(covered)?));
    }
    let rows = Data::from(data.clone());
    let mut sheet = Sheet::default();
    read(&shown, Shuffle::Strands, &mut |batch| {
        sheet.add(batch.decoded.keys.get(0), &members_of(&batch), rows.classes());
        !sheet.is_full()
    })?;
    Ok(sheet)
}

/// Returns the extension and the bytes of each member, in a batch of one sample.
fn members_of(batch: &Batch) -> Vec<(&str, &[u8])> {
    let columns = batch.decoded.columns.iter().filter(|(_, column)| matches!(column, Column::Ragged(_)));
    columns.map(|(name, column)| (name.as_str(), column.slot().bytes())).collect()
}

/// Returns what a member is for. `jpg` and `png` are of one kind, and so are `0.flac` and `1.wav`.
fn kind(extension: &str) -> String {
    let (tag, last) = extension.rsplit_once('.').unwrap_or(("", extension));
    let noun = match Medium::of(last) {
        Some(Medium::Image) => "image",
        Some(Medium::Audio) => "audio",
        Some(Medium::Video) => "video",
        _ => last,
    };
    match tag.trim_matches(|letter: char| !letter.is_alphabetic()) {
        "" => noun.into(),
        tag => format!("{tag}.{noun}"),
    }
}

impl Inspected {
    fn describe_indexed(&mut self, dataset: &Dataset, all: bool) -> Result<()> {
        let shards = dataset.shards();
        let sizes = || shards.iter().map(|shard| shard.summary.size);
        self.shards = shards.len() as u64;
        self.samples = Some(dataset.samples());
        self.tokenizer = dataset.catalogs().iter().find_map(|catalog| catalog.tokenizer.clone());
        self.bytes = Some(sizes().sum());
        self.smallest_shard = sizes().min();
        self.largest_shard = sizes().max();
        if let Some(shard) = dataset.shard_without_columns() {
            let command = shard.catalog.index_command(None);
            self.advice.push(format!(
                "Its indexes have no columns, and make loaders read whole samples; run `{command}`."
            ));
            return Ok(());
        }

        let spacing = if all { 1 } else { shards.len().div_ceil(COLUMN_SHARDS) };
        let mut numbers = Bitmap::new();
        let mut start = 0;
        for (position, shard) in shards.iter().enumerate() {
            if position.is_multiple_of(spacing) {
                numbers.insert_range(start..start + shard.summary.samples);
            }
            start += shard.summary.samples;
        }
        let mut names = dataset.column_names();
        let chosen = dataset.chosen_names();
        names.sort_by_key(|name| !chosen.contains(name));
        for name in names.into_iter().take(MAX_COLUMNS) {
            let distribution = Distribution::of(&dataset.column_of(&name, &numbers)?);
            self.columns.insert(name, distribution);
        }
        Ok(())
    }

    /// Counts a batch of one sample.
    fn examine(&mut self, batch: &Batch, sets: &mut BTreeMap<Vec<String>, MemberSet>) {
        let key = batch.decoded.keys.get(0);
        let members = members_of(batch);
        for &(name, data) in &members {
            let extension = self.extensions.entry(name.into()).or_default();
            extension.samples += 1;
            extension.bytes += data.len() as u64;
            extension.largest = extension.largest.max(data.len() as u64);
            if matches!(Medium::of(name), Some(Medium::Audio | Medium::Video)) {
                let sound = audio::describe(data).unwrap_or_else(|| "none that Audio can open".into());
                *extension.sounds.entry(sound).or_default() += 1;
            }
            if let Some(label) = (name == "cls").then(|| text::name(data).trim().parse().ok()).flatten() {
                *self.labels.entry(label).or_default() += 1;
            }
        }

        let mut extensions: Vec<String> = members.iter().map(|(name, _)| (*name).into()).collect();
        extensions.sort_unstable();
        let set = sets.entry(extensions).or_default();
        set.samples += 1;
        if set.first_keys.len() < FIRST_KEYS {
            set.first_keys.push(text::name(key).into_owned());
        }
        self.examined += 1;
    }

    fn find_incomplete(&mut self) {
        let kinds_of = |set: &MemberSet| set.extensions.iter().map(|it| kind(it)).collect::<BTreeSet<_>>();
        let mut having = BTreeMap::<String, u64>::new();
        for set in &self.member_sets {
            kinds_of(set).into_iter().for_each(|kind| *having.entry(kind).or_default() += set.samples);
        }
        having.retain(|_, samples| 100 * *samples >= USUAL_PERCENT * self.examined);
        let usual: BTreeSet<String> = having.into_keys().collect();

        let mut lacking = BTreeMap::<&String, u64>::new();
        for set in &self.member_sets {
            let kinds = kinds_of(set);
            if let Some(absent) =
                usual.iter().find(|kind| !kinds.contains(*kind)).filter(|_| kinds.is_subset(&usual))
            {
                *lacking.entry(absent).or_default() += set.samples;
                self.incomplete += set.samples;
                self.incomplete_keys.extend(set.first_keys.iter().cloned());
            }
        }
        self.incomplete_keys.truncate(FIRST_KEYS);
        self.advice.extend(lacking.into_iter().take(FIRST_KEYS).map(|(kind, samples)| {
            format!(
                "{} had no {kind}, which nearly all have; a field that takes it needs a default.",
                text::count(samples, "sample")
            )
        }));
    }

    fn advise_on_shards(&mut self) {
        let advice = match self.bytes.map(|bytes| bytes / self.shards) {
            None => {
                "It is streamed; `shardtool index` or `shardtool pack` would give it a length and exact resume."
            }
            Some(..SMALL_SHARD) if self.shards > FEW_SHARDS => {
                "The shards are small, which costs requests; `shardtool pack` makes them 256 MB."
            }
            Some(LARGE_SHARD..) => {
                "The shards are large, and slow to copy or replace; `shardtool pack` makes them 256 MB."
            }
            Some(_) => return,
        };
        self.advice.push(advice.into());
    }
}
