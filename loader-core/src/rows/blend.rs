//! Several datasets as one endless stream, with shares that may change. Its order is in `order::blend`.

use std::collections::BTreeMap;
use std::sync::Arc;

use loader_base::{Result, ensure, error};
use loader_format::{Digest, Digester};

use super::timeline::{SourceShare, Stage, Timeline};
use super::{Data, Rows, check_alike};
use crate::dataset::Dataset;

/// A row's source must fit in its [`RowId`](crate::order::RowId).
const MAX_SOURCES: usize = 1 << u16::BITS;

/// How much of each source a blend takes.
pub enum Amounts {
    /// Each source in proportion to its size.
    Whole,
    Shares(Vec<f64>),
    Repeats(Vec<f64>),
}

#[derive(Clone)]
pub struct Source {
    pub name: String,
    pub rows: Arc<dyn Rows>,
}

/// New amounts from a row on, one for each source.
pub struct Change {
    pub from: u64,
    pub amounts: Vec<f64>,
}

#[derive(Clone)]
pub struct Blend {
    sources: Vec<Source>,
    /// The timeline that the caller asked for.
    given: Timeline,
    /// The timeline that is in force, which includes the past of a run that was resumed.
    timeline: Timeline,
    size: u64,
    /// The sources' weights at row 0. They are numbers of rows, unless the caller gave shares.
    first_weights: Vec<f64>,
    /// The samples of all sources, for what depends only on how those are stored.
    dataset: Arc<Dataset>,
}

impl Source {
    fn new(name: String, data: Data) -> Result<Self> {
        match data {
            Data::Rows(rows) => Ok(Self { name, rows }),
            Data::Streamed(_) => {
                Err(error!(Usage, "{name:?} is streamed, and a Blend needs indexes; run `shardtool index`"))
            }
            Data::Blended(_) => {
                Err(error!(Usage, "{name:?} is a Blend itself; give its sources to this one instead"))
            }
        }
    }
}

/// Makes a stage from weights that are in the order of the sources. They are summed in the order of the names, so that
/// rounding does not depend on the former.
fn stage(sources: &[Source], from: u64, weights: &[f64]) -> Result<Stage> {
    let is_valid =
        weights.iter().all(|weight| (0.0..1e30).contains(weight)) && weights.iter().any(|&it| it > 0.0);
    ensure!(
        is_valid,
        Usage,
        "shares and repeats must be finite numbers, none below 0 and at least one above"
    );
    let part = |(source, &share): (&Source, &f64)| {
        (source.name.clone(), SourceShare { digest: source.rows.digest(), share })
    };
    let mut parts: BTreeMap<_, _> = sources.iter().zip(weights).map(part).collect();
    let total: f64 = parts.values().map(|part| part.share).sum();
    parts.values_mut().for_each(|part| part.share /= total);
    parts.retain(|_, part| part.share > 0.0);
    Ok(Stage { from, sources: parts })
}

impl Blend {
    /// Creates a blend. The values in `changes` are of the same kind as `amounts`, or are shares if the sources are taken
    /// whole.
    pub fn new(named: Vec<(String, Data)>, amounts: &Amounts, changes: &[Change]) -> Result<Self> {
        ensure!((1..MAX_SOURCES).contains(&named.len()), Usage, "a Blend needs between 1 and 65,535 sources");
        let sources =
            named.into_iter().map(|(name, data)| Source::new(name, data)).collect::<Result<Vec<_>>>()?;
        check_alike(
            sources.iter().map(|source| (format!("{:?}", source.name), &source.rows)),
            "the sources of a Blend",
        )?;

        let sizes: Vec<f64> = sources.iter().map(|source| source.rows.count() as f64).collect();
        let weights = |given: &[f64]| match amounts {
            Amounts::Repeats(_) => given.iter().zip(&sizes).map(|(times, rows)| times * rows).collect(),
            Amounts::Shares(_) | Amounts::Whole => given.to_vec(),
        };
        let first: Vec<f64> = match amounts {
            Amounts::Whole => sizes.clone(),
            Amounts::Shares(given) | Amounts::Repeats(given) => weights(given),
        };
        let mut stages = vec![stage(&sources, 0, &first)?];
        for Change { from, amounts } in changes {
            let is_later = *from > stages[stages.len() - 1].from;
            ensure!(is_later, Usage, "a change must come after row 0, whose shares are given by shares=");
            stages.push(stage(&sources, *from, &weights(amounts))?);
        }

        let size = match amounts {
            Amounts::Repeats(_) => (first.iter().sum::<f64>().round() as u64).max(1),
            Amounts::Shares(_) | Amounts::Whole => sources.iter().map(|source| source.rows.count()).sum(),
        };
        let datasets = sources.iter().map(|source| source.rows.dataset().clone());
        let dataset = Arc::new(Dataset::concatenated(datasets.collect()));
        let given = Timeline::new(stages);
        Ok(Self { sources, timeline: given.clone(), given, size, first_weights: first, dataset })
    }

    pub(crate) fn first_weights(&self) -> &[f64] {
        &self.first_weights
    }

    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    pub(crate) fn position_of(&self, name: &str) -> Option<usize> {
        self.sources.iter().position(|source| source.name == name)
    }

    pub fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    /// Returns the number of rows in all sources, counting each as often as it is repeated.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn dataset(&self) -> &Arc<Dataset> {
        &self.dataset
    }

    /// Returns a digest of the sources, in the order in which they are numbered.
    pub fn digest(&self) -> Digest {
        let mut digester = Digester::default();
        digester.bytes("blend");
        for source in &self.sources {
            digester.bytes(&source.name).digest(source.rows.digest());
        }
        digester.finish()
    }

    /// Returns the blend that continues at `row` of a run whose earlier shares were `past`.
    pub fn resumed(&self, past: &Timeline, row: u64) -> Result<Self> {
        let timeline = past.followed_by(row, &self.given);
        let blend = self.with_timeline(timeline)?;
        let before = &past.stages()[past.stage_of(row.saturating_sub(1))];
        let now = &blend.timeline.stages()[blend.timeline.stage_of(row)];
        if row > 0 && now.sources != before.sources {
            log::warn!(
                "from row {row}, the blend's shares are {}; they were {}",
                now.describe(),
                before.describe()
            );
            self.warn_of_renaming(past);
        }
        self.warn_of_outdated_shares(past, row);
        Ok(blend)
    }

    /// Returns the blend whose own order starts at `row`, after a run that read the data with this digest.
    pub(crate) fn begun_after(&self, digest: Digest, row: u64) -> Self {
        let past = Timeline::of_one_source(&format!("the Mix {digest}"), digest);
        Self { timeline: past.followed_by(row, &self.given), ..self.clone() }
    }

    /// Warns if past `changes` override new `shares`. A caller who changes `shares` on a resume expects them to hold from
    /// there.
    fn warn_of_outdated_shares(&self, past: &Timeline, row: u64) {
        let (first, now) = (&self.given.stages()[0], &self.given.stages()[self.given.stage_of(row)]);
        if now.from > 0 && past.stages().iter().all(|stage| stage.sources != first.sources) {
            log::warn!(
                "the blend's own shares have no effect, since its change at row {} is past and gives {}; to use them \
                 from here on, leave out the changes that are past",
                now.from,
                now.describe()
            );
        }
    }

    fn warn_of_renaming(&self, past: &Timeline) {
        let earlier: BTreeMap<_, _> = past.stages().iter().flat_map(|stage| &stage.sources).collect();
        for source in self.sources.iter().filter(|source| !earlier.contains_key(&source.name)) {
            if let Some((name, _)) = earlier.iter().find(|(_, part)| part.digest == source.rows.digest()) {
                log::warn!(
                    "{:?} has the data that the run knew as {name:?}, and under a new name it begins again; to go \
                     on where it stood, keep the old name",
                    source.name
                );
            }
        }
    }

    /// Rebuilds the blend that another process [resumed](Self::resumed).
    pub fn with_timeline(&self, timeline: Timeline) -> Result<Self> {
        for (name, part) in timeline.stages().iter().flat_map(|stage| &stage.sources) {
            let digest = self.position_of(name).map(|source| self.sources[source].rows.digest());
            ensure!(
                digest.is_none_or(|digest| digest == part.digest),
                Usage,
                "the source {name:?} is not the data that the state was saved with (digest {}): its shards, subset, \
                 length or cuts differ, and not by an append alone; open the same data, or give the new data a new name",
                part.digest
            );
        }
        Ok(Self { timeline, ..self.clone() })
    }

    /// Refuses to go back to a row if the run has drawn from a source after it that the blend no longer has.
    pub(crate) fn check_has_sources_from(&self, row: u64) -> Result<()> {
        let stages = &self.timeline.stages()[self.timeline.stage_of(row)..];
        let mut names = stages.iter().flat_map(|stage| stage.sources.keys());
        match names.find(|name| self.position_of(name).is_none()) {
            None => Ok(()),
            Some(name) => Err(error!(
                Usage,
                "at row {row} the run still drew from {name:?}; to go back there, give the Blend that source with a \
                 share of 0"
            )),
        }
    }
}
