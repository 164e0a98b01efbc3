//! Rows that are stretches of recordings: the segments that each sample lists, or the cells of a grid.

use std::sync::Arc;

use loader_base::{Error, Result, ensure, error, interrupt, text};
use loader_format::index::Entry;
use loader_format::index::columns::{BYTES, LENGTH, SECONDS};
use loader_format::seek::segments::{self, Span};
use loader_format::values::{Value, ValueType, Values};
use loader_format::{Digest, Digester, chosen};
use loader_store::net;
use serde::Deserialize;

use super::{Numbering, SAMPLE, SAMPLES_AT_ONCE, START, check_index_version, column_of};
use crate::dataset::selection::{Bitmap, bitmap_of_all};
use crate::dataset::{Dataset, members};
use crate::fetch::direct::{self, StoredMember};
use crate::fetch::tables::{Piece, Tables};
use crate::rows::{Extent, RowCache, RowShape, Rows, Segment, columns};

/// Durations are rounded by their containers, so a remainder under this many seconds makes no clip.
const ROUNDING_SECONDS: f64 = 1e-3;
/// The recordings of one sample may differ by this much in length. The shortest then counts.
const MAX_DIFFERENCE_SECONDS: f64 = 1.0;
/// A remainder of a video under this many seconds has no frame of its own at the usual rates.
const SHORTEST_FRAME_SECONDS: f64 = 0.016;
/// This many rows, spread over all, are read to tell whether segments have a value of some name.
const PROBED_ROWS: u64 = 64;

#[derive(Clone, Deserialize)]
pub struct ClipOptions {
    /// The recording whose length counts, if the samples have several.
    extension: Option<String>,
    /// Without a grid, the clips are the segments that the samples list.
    grid: Option<Grid>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Grid {
    /// So many clips of each recording, evenly spaced. Without `seconds`, they divide it among them.
    Count {
        count: u64,
        seconds: Option<f64>,
    },
    Stride {
        seconds: f64,
        stride: f64,
        drop_last: bool,
    },
}

pub struct Clips {
    dataset: Arc<Dataset>,
    clips: Numbering,
    options: ClipOptions,
    /// On a grid, the seconds of each sample. They are NaN for a sample that has none.
    durations: Vec<f64>,
}

/// What the index says of a sample's segments.
struct SegmentList {
    table: Piece,
    key: Box<[u8]>,
    /// The part of the sample that has the list, and the place of the list in that part's shard.
    part: usize,
    member: Entry,
}

impl Grid {
    fn count(self, duration: f64, least_remainder: f64) -> u64 {
        match self {
            // The loader reports or skips this row when it comes to it.
            _ if duration.is_nan() => 1,
            Self::Count { count, .. } => count,
            Self::Stride { seconds, stride, drop_last: true } => {
                (((duration + ROUNDING_SECONDS - seconds) / stride).floor() + 1.0) as u64
            }
            Self::Stride { seconds, stride, .. } => {
                let end = duration - least_remainder;
                (1.0 + ((end - seconds) / stride).ceil()).min((end / stride).ceil()).max(1.0) as u64
            }
        }
    }

    fn span(self, duration: f64, number: u64) -> Span {
        let (start, seconds) = match self {
            Self::Count { count, seconds } => {
                let seconds = seconds.map_or(duration / count as f64, |seconds| seconds.min(duration));
                let place = if count == 1 { 0.5 } else { number as f64 / (count - 1) as f64 };
                (place * (duration - seconds), seconds)
            }
            Self::Stride { seconds, stride, .. } => {
                (number as f64 * stride, seconds.min(duration - number as f64 * stride))
            }
        };
        Span { start, seconds: Some(seconds), channel: None }
    }

    fn add_to(self, digester: &mut Digester) {
        let (kind, numbers) = match self {
            Self::Count { count, seconds } => ("count", [count as f64, seconds.unwrap_or(0.0), 0.0]),
            Self::Stride { seconds, stride, drop_last } => {
                ("stride", [seconds, stride, u8::from(drop_last).into()])
            }
        };
        numbers.into_iter().fold(digester.bytes(kind), |digester, number| digester.number(number.to_bits()));
    }
}

/// Returns the seconds of these samples' recordings, or NaN for a sample that has none.
fn durations(dataset: &Dataset, extension: Option<&str>, samples: &Bitmap) -> Result<Vec<f64>> {
    let mut recordings = dataset.members_with(SECONDS);
    ensure!(
        !recordings.is_empty(),
        Usage,
        "the index has the length of no sound or video; if the samples have any, install shardline[video] and run \
         `shardtool index --overwrite`"
    );
    if let Some(named) = extension {
        ensure!(
            recordings.contains(named),
            Usage,
            "there is no recording {named:?}, only {}",
            text::first_few(recordings)
        );
        recordings.retain(|it| *it == named);
    }
    let mut shortest = vec![f64::NAN; samples.len() as usize];
    for recording in &recordings {
        let column = dataset.column_of(&format!("{recording}.{SECONDS}"), samples)?;
        for ((shortest, value), sample) in shortest.iter_mut().zip(column.iter()).zip(samples) {
            let Value::Float(seconds @ f64::MIN_POSITIVE..) = value else { continue };
            ensure!(
                shortest.is_nan() || (seconds - *shortest).abs() <= MAX_DIFFERENCE_SECONDS,
                Usage,
                "{} has recordings of {shortest:.1} s and {seconds:.1} s; name the one to cut into clips, as in \
                 ext={recording:?}",
                dataset.describe(sample, &Arc::default())
            );
            *shortest = shortest.min(seconds);
        }
    }
    Ok(shortest)
}

/// Returns the number of segments that each sample lists.
fn listed_counts(dataset: &Dataset) -> Result<Vec<u64>> {
    let list = segments::EXTENSION;
    ensure!(
        dataset.members_with(BYTES).contains(list),
        Usage,
        "these samples list no segments; cut them on a grid, as in Clips(data, seconds=30), or pack them with \
         `--segments MANIFEST`"
    );
    let sizes = dataset.column(&format!("{list}.{BYTES}"))?;
    let counts = match dataset.members_with(LENGTH).contains(list) {
        true => dataset.column(&format!("{list}.{LENGTH}"))?,
        false => Values::missing(sizes.len()),
    };
    let count = |(sample, pair)| match pair {
        (_, Value::Int(count)) => Ok(count as u64),
        (Value::Missing, _) => Ok(0),
        _ => Err(error!(
            Data,
            "{}: the index lacks the segments of its {list}; {}. If that is so, run `shardtool index --overwrite`",
            dataset.describe(sample, &Arc::default()),
            segments::RULE
        )),
    };
    (0..).zip(sizes.iter().zip(counts.iter())).map(count).collect()
}

impl Clips {
    pub fn new(dataset: Arc<Dataset>, options: ClipOptions) -> Result<Self> {
        check_index_version(&dataset)?;
        let (counts, durations) = match options.grid {
            None => (listed_counts(&dataset)?, Vec::new()),
            Some(grid) => {
                let durations =
                    durations(&dataset, options.extension.as_deref(), &bitmap_of_all(dataset.samples()))?;
                let has_video = dataset.members_with(SECONDS).into_iter().any(members::is_video);
                let least = if has_video { SHORTEST_FRAME_SECONDS } else { ROUNDING_SECONDS };
                (durations.iter().map(|&duration| grid.count(duration, least)).collect(), durations)
            }
        };
        Ok(Self { clips: Numbering::new(counts, "clips")?, dataset, options, durations })
    }

    /// Returns the digest that the clips would have on the first samples, which have this digest.
    fn digest_on(&self, dataset: Digest, samples: u64) -> Digest {
        let mut digester = Digester::default();
        digester.bytes("clips").digest(dataset).number(self.clips.parts_before(samples));
        if let Some(grid) = self.options.grid {
            grid.add_to(digester.bytes(self.options.extension.as_deref().unwrap_or_default()));
        }
        digester.finish()
    }

    /// Loads the lists of these samples, with the requests side by side.
    fn lists(&self, samples: &[u64], cache: &mut RowCache) -> Result<Vec<Result<SegmentList>>> {
        let listed =
            cache.listed(&samples.iter().map(|&sample| (&*self.dataset, sample)).collect::<Vec<_>>())?;
        Tables::settle(cache, samples.len(), |tables, at| {
            let listed = listed[at].as_ref().map_err(Error::clone)?;
            let (part, member) =
                members::find(listed, &[segments::EXTENSION.into()]).expect("it has segments");
            let shard = self.dataset.locate(samples[at]).shard_of_part(part);
            let (_, table) = tables.head(shard, member.entry)?.ok_or_else(loader_format::index::damaged)?;
            Ok(SegmentList { table, key: listed[0].key.clone(), part, member: member.entry })
        })
    }

    /// Hands `take` the listed segments of these rows in order, some at a time. Each comes with its line.
    fn for_each_listed(
        &self,
        rows: &Bitmap,
        mut take: impl FnMut(Vec<(Span, StoredMember<'_>)>) -> Result<()>,
    ) -> Result<()> {
        let (_net, mut cache) = (net::lease(), RowCache::for_one_caller(Arc::default()));
        let mut places = rows.iter().map(|row| self.clips.locate(row)).peekable();
        let samples = Vec::from_iter(places.clone().map(|(sample, _)| sample).collect::<Bitmap>());
        for samples in samples.chunks(SAMPLES_AT_ONCE) {
            interrupt::check()?;
            let mut found = Vec::new();
            for (&sample, list) in samples.iter().zip(self.lists(samples, &mut cache)?) {
                let SegmentList { table, key, part, member } = list?;
                let shard = self.dataset.locate(sample).shard_of_part(part);
                while let Some((_, number)) = places.next_if(|&(owner, _)| owner == sample) {
                    let (span, entry) = segments::decode(&table, number, member)?;
                    found.push((span, StoredMember { shard, entry, key: key.clone() }));
                }
            }
            take(found)?;
        }
        Ok(())
    }

    /// Returns the start and the seconds of these rows.
    fn times(&self, rows: &Bitmap) -> Result<Vec<[f64; 2]>> {
        let places = || rows.iter().map(|row| self.clips.locate(row));
        let as_times = |span: Span| [span.start, span.seconds.unwrap_or(f64::NAN)];
        if let Some(grid) = self.options.grid {
            let span = |(sample, number): (u64, u64)| match self.durations[sample as usize] {
                seconds if seconds.is_nan() => [f64::NAN; 2],
                seconds => as_times(grid.span(seconds, number)),
            };
            return Ok(places().map(span).collect());
        }
        let mut times = Vec::new();
        self.for_each_listed(rows, |found| {
            times.extend(found.into_iter().map(|(span, _)| as_times(span)));
            Ok(())
        })?;
        let open_ended: Bitmap =
            places().zip(&times).filter(|(_, it)| it[1].is_nan()).map(|(it, _)| it.0).collect();
        if !open_ended.is_empty() {
            let ends = durations(&self.dataset, self.options.extension.as_deref(), &open_ended)?;
            for ((sample, _), [start, seconds]) in places().zip(&mut times).filter(|(_, it)| it[1].is_nan()) {
                *seconds = ends[open_ended.rank(sample) as usize - 1] - *start;
            }
        }
        Ok(times)
    }

    /// Returns the value at a path of these rows' own JSON, which takes reading their lines.
    fn listed_values(&self, path: &str, rows: &Bitmap) -> Result<Values> {
        let mut values = Values::default();
        self.for_each_listed(rows, |found| {
            let lines: Vec<_> = found.iter().map(|(_, line)| line).collect();
            direct::read_members(&lines, &Arc::default())?.into_iter().try_for_each(|line| {
                let value = chosen::values_in(&line?, false, &[path.into()])?.and_then(|mut all| all.pop());
                values.push(&value.unwrap_or(Value::Missing))
            })
        })?;
        Ok(values)
    }
}

impl Rows for Clips {
    fn dataset(&self) -> &Arc<Dataset> {
        &self.dataset
    }

    fn count(&self) -> u64 {
        self.clips.count
    }

    fn digest(&self) -> Digest {
        self.digest_on(self.dataset.digest(), self.dataset.samples())
    }

    fn before_append(&self, digest: Digest) -> Result<Option<Arc<dyn Rows>>> {
        let earlier =
            self.dataset.before_append(|dataset, samples| self.digest_on(dataset, samples) == digest);
        earlier.map(|it| Ok(Arc::new(Self::new(it, self.options.clone())?) as _)).transpose()
    }

    fn shape(&self) -> &RowShape {
        &RowShape::Clip
    }

    fn segments(&self, row: u64, cache: &mut RowCache, out: &mut Vec<Segment>) -> Result<()> {
        let (sample, number) = self.clips.locate(row);
        let extent = match self.options.grid {
            Some(grid) => {
                let duration = self.durations[sample as usize];
                ensure!(
                    !duration.is_nan(),
                    Sample,
                    "{}: it has no recording whose length can be read; leave it out with a subset",
                    self.dataset.describe(sample, &cache.meter)
                );
                Extent::Span { span: grid.span(duration, number), line: None }
            }
            None => {
                let list = self.lists(&[sample], cache)?.swap_remove(0)?;
                let (span, line) = segments::decode(&list.table, number, list.member)?;
                Extent::Span { span, line: Some((list.part, line)) }
            }
        };
        out.push(Segment { sample, extent });
        Ok(())
    }

    fn prepare(&self, rows: &[u64], cache: &mut RowCache) -> Result<()> {
        let samples =
            rows.iter().filter(|_| self.options.grid.is_none()).map(|&row| self.clips.locate(row).0);
        self.lists(&Vec::from_iter(samples.collect::<Bitmap>()), cache).map(drop)
    }

    fn sample_of(&self, row: u64) -> Option<u64> {
        Some(self.clips.locate(row).0)
    }

    fn nominal_size(&self) -> u64 {
        self.dataset.mean_size().saturating_mul(self.dataset.samples()) / self.count()
    }

    fn column_names(&self) -> Vec<String> {
        let of_samples = self.dataset.column_names().into_iter().filter(|name| name != SECONDS);
        [SAMPLE, START, SECONDS].map(String::from).into_iter().chain(of_samples).collect()
    }

    fn column(&self, name: &str, rows: &Bitmap) -> Result<Values> {
        if let Some(which) = [START, SECONDS].iter().position(|it| *it == name) {
            let value = |times: [f64; 2]| {
                if times[which].is_nan() { Value::Missing } else { Value::Float(times[which]) }
            };
            let mut values = column_of(self.times(rows)?.into_iter().map(value))?;
            return values.widen(Some(ValueType::Float64)).map(|()| values);
        }
        if self.options.grid.is_some() || [SAMPLE, chosen::KEY].contains(&name) {
            return columns::values(self, name, rows);
        }
        // A value of the segments' own, such as their speaker, comes before that of their recording.
        let probed = (0..self.count()).step_by(self.count().div_ceil(PROBED_ROWS) as usize).collect();
        if self.listed_values(name, &probed).is_ok_and(|it| it.value_type().is_some()) {
            return self.listed_values(name, rows);
        }
        match columns::values(self, name, rows) {
            Err(lacking) if lacking.kind() == loader_base::Kind::Usage => {
                let advice = "the segments have no value of that name either, as clips[0][\"json\"] shows";
                Some(self.listed_values(name, rows)?)
                    .filter(|values| values.value_type().is_some())
                    .ok_or_else(|| error!(Usage, "{lacking}; {advice}"))
            }
            other => other,
        }
    }
}
