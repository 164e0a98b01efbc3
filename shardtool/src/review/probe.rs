//! Measures a path or bucket as a loader meets it.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use loader_base::progress::Progress;
use loader_base::stats::{Meter, Percentiles};
use loader_base::{Error, Kind, Result, ensure, error, interrupt, parallel, text};
use loader_core::dataset::source;
use loader_store::{Location, Object, Upload, local, net};
use serde::Serialize;

const SIZES: [u64; 4] = [16 << 10, 128 << 10, 1 << 20, 8 << 20];
const CONCURRENCIES: [usize; 3] = [1, 8, 64];
const CELL_TIME: Duration = Duration::from_millis(500);
const SMALL_FILES: usize = 256;
/// What one accelerator reads when it trains ResNet-50, in bytes a second.
const RESNET: f64 = 114_660.0 * 400.0 / 0.224;

#[derive(Clone, Copy, Serialize)]
pub struct Reads {
    pub size: u64,
    pub concurrency: usize,
    pub bytes_per_s: f64,
    pub latency_ms: Percentiles,
}

#[derive(Serialize)]
pub struct SmallFiles {
    pub writes_per_s: f64,
    pub reads_per_s: f64,
    pub removals_per_s: f64,
}

#[derive(Default, Serialize)]
pub struct Probed {
    /// The file that was read, and its size.
    pub file: String,
    pub bytes: u64,
    /// The write speed. Both it and `small_files` are `None` if the location cannot be written to.
    pub write_bytes_per_s: Option<f64>,
    pub sequential: Vec<Reads>,
    pub random: Vec<Reads>,
    pub small_files: Option<SmallFiles>,
    pub recommendations: Vec<String>,
}

/// Temporary files, which are removed when this is dropped.
pub struct Scratch(pub Vec<Location>);

impl Scratch {
    pub(crate) fn name_in(folder: &Location) -> Location {
        folder.join(format!(".shardline-scratch-{:016x}", fastrand::u64(..)))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let start = Instant::now();
        let remove = || parallel::map(&self.0, 16, Location::remove);
        if let Err(error) = interrupt::scope(move || start.elapsed() > Duration::from_secs(20), remove) {
            log::warn!("files named .shardline-scratch-* were left behind: {error}");
        }
    }
}

/// Writes `size` bytes that no store can compress or deduplicate.
pub(crate) fn write_noise(file: &Location, size: u64, progress: &dyn Progress) -> Result<()> {
    let (mut upload, mut block, mut random) =
        (Upload::new(file, true)?, vec![0; 1 << 20], fastrand::Rng::new());
    for start in (0..size).step_by(block.len()) {
        interrupt::check()?;
        let block = &mut block[..(size - start).min(1 << 20) as usize];
        random.fill(block);
        upload.write_all(block).map_err(|cause| Error::io("write", file, cause))?;
        progress.advance(block.len() as u64);
    }
    upload.finish()
}

/// Measures reads of one size. Each block is read at most once, so that none comes from the page cache.
fn reads(file: &Location, length: u64, size: u64, concurrency: usize, in_order: bool) -> Result<Reads> {
    file.path().inspect(|path| local::drop_from_page_cache(path));
    let (object, meter, size) =
        (&Arc::new(Object::new(file.clone(), None)), &Arc::<Meter>::default(), size.min(length));
    let mut blocks: Vec<u64> = (0..(length / size).min(1 << 20)).collect();
    if !in_order {
        fastrand::shuffle(&mut blocks);
    }
    let (start, read) = (Instant::now(), |block: u64| async move {
        object.read_range(block * size..(block + 1) * size, meter).await.map(drop)
    });
    let wanted = stream::iter(blocks).take_while(|_| std::future::ready(start.elapsed() < CELL_TIME));
    net::block_on(wanted.map(read).buffer_unordered(concurrency).try_collect::<()>())?;
    let traffic = if file.path().is_some() { meter.file.report() } else { meter.remote.report() };
    Ok(Reads {
        size,
        concurrency,
        bytes_per_s: traffic.bytes as f64 / start.elapsed().as_secs_f64(),
        latency_ms: traffic.latency_ms,
    })
}

fn small_files(folder: &Location) -> Result<SmallFiles> {
    let mut files = Scratch((0..SMALL_FILES).map(|_| Scratch::name_in(folder)).collect());
    let rate = |work: &(dyn Fn(&Location) -> Result<()> + Sync)| {
        let start = Instant::now();
        parallel::map(&files.0, 16, work).map(|_| SMALL_FILES as f64 / start.elapsed().as_secs_f64())
    };
    let writes_per_s = rate(&|file| file.put(&[1; 4096], false))?;
    files.0.iter().filter_map(Location::path).for_each(local::drop_from_page_cache);
    let (reads_per_s, removals_per_s) = (rate(&|file| file.read(4096).map(drop))?, rate(&Location::remove)?);
    files.0.clear();
    Ok(SmallFiles { writes_per_s, reads_per_s, removals_per_s })
}

/// Returns the largest file that is there already.
fn existing(place: &Location) -> Result<Option<(Location, u64)>> {
    let largest = match place.is_web() {
        true => source::manifest_in(place)?
            .and_then(|it| it.shards.into_iter().map(|it| (it.summary().size, it.name.into_bytes())).max()),
        false => place.list(false)?.into_iter().map(|file| (file.size, file.name.into())).max(),
    };
    Ok(largest.map(|(size, name)| (place.join(name), size)))
}

pub fn probe(place: &Location, size: u64, progress: &dyn Progress) -> Result<Probed> {
    ensure!(size >= 1 << 20, Usage, "the size must be at least 1 MiB");
    place.path().map(|path| path.metadata().map_err(|cause| Error::io("open", place, cause))).transpose()?;
    let (_net, mut found, mut scratch) = (net::lease(), Probed::default(), Scratch(Vec::new()));
    let mut target = place.size()?.map(|size| (place.clone(), size));
    if target.is_none() && !place.is_read_only() {
        progress.begin("writing", size);
        let (file, start) = (Scratch::name_in(place), Instant::now());
        match write_noise(&file, size, progress) {
            Ok(()) => {
                found.write_bytes_per_s = Some(size as f64 / start.elapsed().as_secs_f64());
                scratch.0.push(file.clone());
                (found.small_files, target) = (Some(small_files(place)?), Some((file, size)));
            }
            Err(error) if matches!(error.kind(), Kind::Denied | Kind::Storage) => {
                log::warn!("{error}; reading a file that is there instead")
            }
            Err(error) => return Err(error),
        }
    }
    let target = target
        .map_or_else(|| existing(place), |target| Ok(Some(target)))?
        .filter(|(_, size)| (1..u64::MAX).contains(size));
    let (file, length) = target.ok_or_else(|| {
        error!(NotFound, "{place} cannot be written to, and has no file to read; name a shard")
    })?;
    progress.begin("reading", 0);
    for concurrency in CONCURRENCIES {
        found.sequential.extend(
            (concurrency <= 8).then(|| reads(&file, length, 8 << 20, concurrency, true)).transpose()?,
        );
        for size in SIZES.into_iter().filter(|&size| size == SIZES[0] || size <= length) {
            found.random.push(reads(&file, length, size, concurrency, false)?);
        }
    }
    found.recommendations = recommend(&found.random, file.path().is_some());
    Ok(Probed { file: file.to_string(), bytes: length, ..found })
}

fn recommend(random: &[Reads], is_local: bool) -> Vec<String> {
    let best_of =
        |most: u64| random.iter().filter(|it| it.size <= most).map(|it| it.bytes_per_s).fold(0.0, f64::max);
    let best = best_of(u64::MAX);
    let enough = SIZES.into_iter().find(|&size| best_of(size) >= 0.7 * best).unwrap_or(SIZES[3]);
    let is_far = !is_local || random[0].latency_ms.p50 > 1.0;
    // A window holds three quarters of the budget, shared between a rank's strands: 1,024 over the ranks.
    let memory = (enough * 1024 / 3 * 4).div_ceil(1 << 30);
    vec![
        format!(
            "It gives up to {}/s, which feeds about {:.1} accelerators on ResNet-50.",
            text::size(best as u64),
            best / RESNET
        ),
        match memory {
            ..=1 => {
                format!("memory: keep the default; reads of {} are already efficient.", text::size(enough))
            }
            _ => format!(
                "memory: {memory}GiB divided by world_size, if that is over the default; reads need about {} to be efficient.",
                text::size(enough)
            ),
        },
        match is_far {
            true => "cache: set it to a folder on a local disk, with room for this node's share.".into(),
            false => "cache: none is needed.".into(),
        },
        match !is_far && enough <= 128 << 10 {
            true => "shuffle: True, or \"full\" for samples of 100 KB and more.".into(),
            false => "shuffle: True; \"full\" would make one read for each sample.".into(),
        },
    ]
}
