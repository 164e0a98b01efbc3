//! Describes a dataset from its listing and from samples spread over it.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::codec::fields::image;
use crate::codec::{Column, Fields};
use crate::dataset::Data;
use crate::driver::{Batch, Driver, Settings};
use crate::order::{Batching, Shuffle};
use crate::progress::Progress;
use crate::{Result, error, text};

const FIRST_KEYS: u64 = 5;
/// A contact sheet has up to this many images each way, each of `TILE` pixels.
const SHEET: usize = 8;
const TILE: usize = 128;

#[derive(Default, Serialize)]
pub struct Extension {
    pub samples: u64,
    pub bytes: u64,
    pub largest: u64,
}

#[derive(Default, Serialize)]
pub struct Inspected {
    pub streamed: bool,
    pub shards: u64,
    /// Unknown for a streamed dataset that was not read to its end.
    pub samples: Option<u64>,
    pub bytes: Option<u64>,
    pub smallest_shard: Option<u64>,
    pub largest_shard: Option<u64>,
    pub classes: Option<Vec<String>>,
    pub first_keys: Vec<String>,
    /// The samples that were read. The figures below count only those.
    pub examined: u64,
    pub extensions: BTreeMap<String, Extension>,
    /// The samples of each `cls`.
    pub labels: BTreeMap<i64, u64>,
    /// Samples that lack an extension which at least half of them have. All images count as one.
    pub incomplete: u64,
    pub incomplete_keys: Vec<String>,
    pub advice: Vec<String>,
    #[serde(skip)]
    tiles: Vec<Vec<u8>>,
}

/// Hands `take` batches until it returns false, and says whether the epoch had ended.
fn read(data: &Data, batching: Batching, mut take: impl FnMut(Batch) -> bool) -> Result<bool> {
    let driver = Driver::new(data.clone(), Fields::Members, Settings::new(batching))?;
    let Some(mut iteration) = driver.begin() else { return Ok(true) };
    while let Some((batch, _)) = iteration.next_batch()? {
        if !take(batch) {
            break;
        }
    }
    Ok(iteration.is_over())
}

/// Reads up to `most` samples, and fewer if they pass `most_bytes`.
pub fn inspect(
    data: &Data,
    most: u64,
    most_bytes: u64,
    wants_sheet: bool,
    progress: &dyn Progress,
) -> Result<Inspected> {
    let mut it = Inspected { classes: data.classes().map(Into::into), ..Inspected::default() };
    match data {
        Data::Streamed(stream) => (it.streamed, it.shards) = (true, stream.shards.len() as u64),
        Data::Indexed(dataset) => {
            let sizes = || dataset.shards().iter().map(|shard| shard.summary.size);
            (it.shards, it.samples, it.bytes) =
                (sizes().len() as u64, Some(dataset.samples()), Some(sizes().sum()));
            (it.smallest_shard, it.largest_shard) = (sizes().min(), sizes().max());
        }
    }
    read(data, Batching::new(1), |batch| {
        it.first_keys.extend(batch.decoded.keys.iter().map(|key| text::name(key).into_owned()));
        (it.first_keys.len() as u64) < FIRST_KEYS
    })?;

    progress.begin("reading", 0);
    let (mut bytes, mut scratch) = (0, image::Scratch::default());
    // For each set of extensions, how many samples have just those, and the first few keys.
    let mut sets = BTreeMap::<Vec<String>, (u64, Vec<String>)>::new();
    let ended = read(data, Batching { shuffle: Shuffle::Strands, ..Batching::new(1) }, |batch| {
        let (mut set, tiles) = (Vec::new(), it.tiles.len());
        for (name, column) in &batch.decoded.columns {
            let Column::Ragged(ragged) = column else { continue };
            let (member, extension) = (ragged.slot.bytes(), it.extensions.entry(name.clone()).or_default());
            (extension.samples, extension.bytes) =
                (extension.samples + 1, extension.bytes + member.len() as u64);
            extension.largest = extension.largest.max(member.len() as u64);
            set.push(if image::EXTENSIONS.contains(&&**name) { "image".into() } else { name.clone() });
            if let Some(label) = (name == "cls").then(|| text::name(member).trim().parse().ok()).flatten() {
                *it.labels.entry(label).or_default() += 1;
            }
            if wants_sheet && image::is_image(name) && it.tiles.len() == tiles && tiles < SHEET * SHEET {
                it.tiles.extend(image::thumbnail(member, TILE as u32, &mut scratch).ok());
            }
        }
        set.sort_unstable();
        set.dedup();
        let (count, keys) = sets.entry(set).or_default();
        keys.extend((*count < FIRST_KEYS).then(|| text::name(batch.decoded.keys.get(0)).into_owned()));
        (*count, it.examined, bytes) = (*count + 1, it.examined + 1, bytes + batch.bytes);
        progress.advance(batch.bytes);
        it.examined < most && bytes < most_bytes
    })?;
    it.samples = it.samples.or(ended.then_some(it.examined));

    let mut having = BTreeMap::<&String, u64>::new();
    sets.iter()
        .for_each(|(set, (count, _))| set.iter().for_each(|name| *having.entry(name).or_default() += count));
    for (set, (count, keys)) in &sets {
        if let Some((lacking, _)) =
            having.iter().find(|&(name, count)| 2 * count >= it.examined && !set.contains(name))
        {
            it.incomplete += count;
            it.incomplete_keys.extend(keys.iter().cloned());
            it.advice.push(format!(
                "{} had no {lacking}; give that field a default, or repack with --require.",
                text::count(*count, "sample")
            ));
        }
    }
    it.advice.truncate(5);
    it.incomplete_keys.truncate(FIRST_KEYS as usize);
    match it.bytes.map(|bytes| bytes / it.shards) {
        None => it.advice.push(
            "It is streamed; `shardtool index` or `shardtool pack` would give it a length and exact resume."
                .into(),
        ),
        Some(mean) if mean < 50_000_000 && it.shards > 4 => it
            .advice
            .push("The shards are small, which costs requests; `shardtool pack` makes them 256 MB.".into()),
        Some(mean) if mean > 2_000_000_000 => it.advice.push(
            "The shards are large, and slow to copy or mend; `shardtool pack` makes them 256 MB.".into(),
        ),
        Some(_) => {}
    }
    Ok(it)
}

impl Inspected {
    /// A PNG of the images that were met.
    pub fn sheet(&self) -> Result<Vec<u8>> {
        crate::ensure!(!self.tiles.is_empty(), Data, "no image was found to draw on the sheet");
        let (across, cell) = (self.tiles.len().min(SHEET), TILE + 2);
        let (width, height) = (across * cell, self.tiles.len().div_ceil(across) * cell);
        let (mut pixels, mut out) = (vec![255; width * height * 3], Vec::new());
        for (at, tile) in self.tiles.iter().enumerate() {
            for (y, row) in tile.chunks(TILE * 3).enumerate() {
                pixels[((at / across * cell + 1 + y) * width + at % across * cell + 1) * 3..][..row.len()]
                    .copy_from_slice(row);
            }
        }
        let mut encoder = png::Encoder::new(&mut out, width as u32, height as u32);
        encoder.set_color(png::ColorType::Rgb);
        encoder
            .write_header()
            .and_then(|mut writer| writer.write_image_data(&pixels))
            .map_err(|cause| error!(Internal, "cannot draw the sheet ({cause})"))?;
        Ok(out)
    }
}
