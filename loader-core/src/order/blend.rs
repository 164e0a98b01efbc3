//! The row at each position of a blend. Saved states depend on every step here.
//!
//! Each source is an endless order of its own joined epochs, with the blend's lanes. When a lane draws from a
//! source for the Kth time, it takes that order's Kth position in the same lane.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use loader_base::random::{Key, Purpose};
use loader_base::{Result, interrupt};
use xxhash_rust::xxh3::xxh3_64;

use super::rotation::{CIRCLE, Rotation};
use super::{Batching, EpochOrder, EpochShape, Row};
use crate::dataset::strands::run_length;
use crate::rows::blend::{Blend, Source};
use crate::rows::growth::Epochs;
use crate::rows::timeline::Stage;

/// A pure function from position to row. It remembers how far each lane is, which changes no result.
pub struct BlendOrder {
    blend: Arc<Blend>,
    sizes: Arc<[Epochs]>,
    batching: Batching,
    lanes: u64,
    rotation: Rotation,
    /// The sources' arcs for each stage of the timeline, in their order on the circle.
    arcs: Vec<Vec<Sector>>,
    progress: HashMap<u64, LaneProgress>,
    /// Each source's order for an even epoch and for an odd one, because the lanes do not all leave an epoch at once.
    epochs: Vec<[Option<EpochOrder>; 2]>,
}

/// A source's arc of the circle.
struct Sector {
    /// The source's number, or `None` if the blend no longer has it.
    source: Option<usize>,
    points: Range<u64>,
}

#[derive(Default)]
struct LaneProgress {
    round: u64,
    /// How often the lane has drawn from each source before that round, for the sources where this has been computed.
    draws: HashMap<usize, u64>,
}

/// What a run has taken of one source.
#[derive(Default)]
pub(crate) struct Drawn {
    pub rows: u64,
    /// The furthest position that any lane has taken of the source's joined epochs.
    pub last: Option<u128>,
}

/// Returns the shape of one epoch of one source. It depends on the source's name, and not on the other sources.
pub(crate) fn source_shape(
    (source, sizes): (&Source, &Epochs),
    batching: &Batching,
    lanes: u64,
    epoch: u64,
) -> EpochShape {
    let own_seed = Key::new(batching.seed, 0, Purpose::Blend).with(xxh3_64(source.name.as_bytes())).value();
    let version = sizes.version(epoch);
    EpochShape {
        samples: version.rows,
        shuffle: batching.shuffle,
        seed: if sizes.was_alone { batching.seed } else { own_seed },
        epoch,
        lanes,
        run: run_length(version.rows, version.nominal_size, lanes),
    }
}

fn arcs(blend: &Blend, stage: &Stage) -> Vec<Sector> {
    let mut arcs: Vec<Sector> = Vec::new();
    let (mut share, mut start) = (0.0, 0);
    for (name, part) in &stage.sources {
        share += part.share;
        let is_last = arcs.len() + 1 == stage.sources.len();
        let end = if is_last { CIRCLE } else { CIRCLE.min((share * CIRCLE as f64) as u64) };
        arcs.push(Sector { source: blend.position_of(name), points: start..end });
        start = end;
    }
    arcs
}

impl BlendOrder {
    /// `sizes` has the epochs of each source. Only [`row`](Self::row) needs them.
    pub fn new(blend: Arc<Blend>, sizes: Arc<[Epochs]>, batching: Batching, lanes: u64) -> Self {
        Self {
            sizes,
            batching,
            lanes,
            rotation: Rotation::new(lanes, Key::new(batching.seed, 0, Purpose::Blend)),
            arcs: blend.timeline().stages().iter().map(|stage| arcs(&blend, stage)).collect(),
            progress: HashMap::default(),
            epochs: blend.sources().iter().map(|_| [None, None]).collect(),
            blend,
        }
    }

    pub fn lanes(&self) -> u64 {
        self.lanes
    }

    /// Returns the row at a position. The blend must [have the sources](Blend::check_has_sources_from) of that position.
    pub fn row(&mut self, position: u64) -> Row {
        let (lane, round) = (position % self.lanes, position / self.lanes);
        let arcs = &self.arcs[self.blend.timeline().stage_of(position)];
        let point = self.rotation.point(lane, round);
        let arc = &arcs[arcs.partition_point(|arc| arc.points.end <= point)];
        let source = arc.source.expect("the sources were checked");

        let draw = self.take_draw(lane, round, source);
        self.row_of_source(source, draw * self.lanes + lane)
    }

    /// Records a lane's draw from a source in this round, and returns how often it has drawn from that source before.
    fn take_draw(&mut self, lane: u64, round: u64, source: usize) -> u64 {
        let progress = self.progress.entry(lane).or_default();
        if progress.round != round {
            progress.draws.clear();
        }
        progress.round = round + 1;
        if let Some(draws) = progress.draws.get_mut(&source) {
            *draws += 1;
            return *draws - 1;
        }
        let draw = self.count_draws(lane, round, source);
        self.progress.entry(lane).or_default().draws.insert(source, draw + 1);
        draw
    }

    fn count_draws(&self, lane: u64, round: u64, source: usize) -> u64 {
        let stages = self.blend.timeline().stages();
        let first_round = |stage: &Stage| stage.from.saturating_sub(lane).div_ceil(self.lanes).min(round);
        let in_stage = |(number, arcs): (usize, &Vec<Sector>)| {
            let rounds = first_round(&stages[number])..stages.get(number + 1).map_or(round, first_round);
            let arc = arcs.iter().find(|arc| arc.source == Some(source));
            arc.map_or(0, |arc| self.rotation.count(lane, rounds, &arc.points))
        };
        self.arcs.iter().enumerate().map(in_stage).sum()
    }

    /// Returns what the positions before `row` have taken of a source.
    pub(crate) fn drawn(&self, source: usize, row: u64) -> Result<Drawn> {
        let mut drawn = Drawn::default();
        for lane in 0..self.lanes.min(row) {
            interrupt::check()?;
            let draws = self.count_draws(lane, (row - lane).div_ceil(self.lanes), source);
            let last =
                draws.checked_sub(1).map(|draw| u128::from(draw) * u128::from(self.lanes) + u128::from(lane));
            drawn = Drawn { rows: drawn.rows + draws, last: drawn.last.max(last) };
        }
        Ok(drawn)
    }

    fn row_of_source(&mut self, number: usize, position: u64) -> Row {
        let source = (&self.blend.sources()[number], &self.sizes[number]);
        let (epoch, position) = self.sizes[number].locate(position.into());
        let order = &mut self.epochs[number][(epoch % 2) as usize];
        order.take_if(|order| order.shape().epoch != epoch);
        let order = order
            .get_or_insert_with(|| EpochOrder::new(source_shape(source, &self.batching, self.lanes, epoch)));
        Row::new(number as u16, order.sample(position), epoch)
    }
}
