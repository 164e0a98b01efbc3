//! The sample at each position of one epoch.

use std::ops::Range;

use foldhash::HashMap;
use loader_base::random::{Key, Permutation, Purpose};

use super::Shuffle;
use crate::dataset::strands::{RUNS_IN_A_STRAND, STRANDS, strand_count};

/// Up to this many runs are put in order by shuffling a list of them.
const FEW_RUNS: usize = 32;

/// `0..samples` cut into contiguous parts, of which the first few hold one more.
#[derive(Clone, Copy)]
pub(super) struct Partition {
    short: u64,
    longer: u64,
}

impl Partition {
    pub(super) fn new(samples: u64, parts: u64) -> Self {
        Self { short: samples / parts, longer: samples % parts }
    }

    pub(super) fn part(self, number: u64) -> Range<u64> {
        let start = number * self.short + number.min(self.longer);
        start..start + self.short + u64::from(number < self.longer)
    }

    /// Returns the number of the part that holds a sample.
    fn part_of(self, sample: u64) -> u64 {
        let in_longer = sample < self.longer * (self.short + 1);
        if in_longer { sample / (self.short + 1) } else { (sample - self.longer) / self.short }
    }
}

/// Everything that an epoch's order depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EpochShape {
    pub samples: u64,
    pub shuffle: Shuffle,
    pub seed: u64,
    pub epoch: u64,
    pub lanes: u64,
    pub run: u64,
}

impl EpochShape {
    fn strands(&self) -> Partition {
        let shuffled = self.shuffle.is_random();
        Partition::new(self.samples, if shuffled { strand_count(self.lanes) } else { self.lanes })
    }

    /// Returns the strands of the lane that a sample is in, in storage order.
    pub(super) fn lane_of(&self, sample: u64) -> Vec<Range<u64>> {
        self.share(self.strands().part_of(sample) % self.lanes, self.lanes).collect()
    }

    /// Returns the strands whose positions `rank` takes, when `world_size` divides the lanes.
    pub fn share(&self, rank: u64, world_size: u64) -> impl Iterator<Item = Range<u64>> + use<> {
        let (strands, samples) = (self.strands(), self.samples);
        (rank..)
            .step_by(world_size as usize)
            .map(move |t| strands.part(t))
            .take_while(move |part| part.start < samples && !part.is_empty())
    }
}

/// A pure function from position to sample. It remembers each lane's round and each strand's run,
/// which makes walking it cheap and changes no result.
pub struct EpochOrder {
    shape: EpochShape,
    strands: Partition,
    strands_in_a_lane: u64,
    key: Key,
    strand_key: Key,
    lanes: HashMap<u64, Lane>,
}

struct Lane {
    round: u64,
    /// The lane's strands, in the order of this round.
    turns: Vec<u16>,
    runs: Vec<Run>,
}

/// A stretch of a strand's draws that gives consecutive samples, starting with `first`.
#[derive(Clone, Default)]
struct Run {
    draws: Range<u64>,
    first: u64,
}

impl EpochOrder {
    pub fn new(shape: EpochShape) -> Self {
        let key = |purpose| Key::new(shape.seed, shape.epoch, purpose);
        Self {
            shape,
            strands: shape.strands(),
            strands_in_a_lane: STRANDS.div_ceil(shape.lanes),
            key: key(match shape.shuffle {
                Shuffle::Off | Shuffle::Strands => Purpose::Round,
                Shuffle::Full | Shuffle::Listed => Purpose::Full,
            }),
            strand_key: key(Purpose::Strand),
            lanes: HashMap::default(),
        }
    }

    pub fn shape(&self) -> EpochShape {
        self.shape
    }

    pub fn sample(&mut self, position: u64) -> u64 {
        let (lane, draw) = (position % self.shape.lanes, position / self.shape.lanes);
        match self.shape.shuffle {
            Shuffle::Off => self.strands.part(lane).start + draw,
            Shuffle::Strands => self.draw(lane, draw),
            Shuffle::Full => Permutation::new(self.key, self.shape.samples).get(position),
            Shuffle::Listed => unreachable!("a list has an order of its own"),
        }
    }

    fn draw(&mut self, number: u64, draw: u64) -> u64 {
        let (lanes, width) = (self.shape.lanes, self.strands_in_a_lane);
        let (round, turn) = (draw / width, draw % width);
        let new = || Lane { round: u64::MAX, turns: Vec::new(), runs: vec![Run::default(); width as usize] };
        let lane = self.lanes.entry(number).or_insert_with(new);
        if lane.round != round {
            // Only the longer strands take part in the last round.
            let whole = round < self.strands.short;
            let unfinished = if whole { width } else { (self.strands.longer - number).div_ceil(lanes) };
            lane.round = round;
            lane.turns.clear();
            lane.turns.extend(0..unfinished as u16);
            self.key.with(number).with(round).generator().shuffle(&mut lane.turns);
        }
        let column = lane.turns[turn as usize];
        let run = &mut lane.runs[usize::from(column)];
        if !run.draws.contains(&round) {
            let strand = number + u64::from(column) * lanes;
            *run = find_run(self.strands.part(strand), self.shape.run, self.strand_key.with(strand), round);
        }
        run.first + (round - run.draws.start)
    }
}

/// Returns the run that gives a strand's `draw`th sample.
fn find_run(strand: Range<u64>, longest: u64, key: Key, draw: u64) -> Run {
    let samples = strand.end - strand.start;
    let length = longest.min(samples / RUNS_IN_A_STRAND).max(1);
    let first_cut = 1 + key.with(0).generator().below(length);
    let count = 1 + (samples - first_cut).div_ceil(length);
    let bounds =
        |run: u64| (first_cut + run * length).saturating_sub(length)..samples.min(first_cut + run * length);
    // A keyed permutation is slow for a few items, and a short strand needs one every few samples.
    let mut listed: [u8; FEW_RUNS] = std::array::from_fn(|run| run as u8);
    let (listed, keyed) =
        (listed.get_mut(..count as usize).unwrap_or_default(), Permutation::new(key.with(1), count));
    key.with(1).generator().shuffle(listed);
    let visit_of = |run: u64| {
        listed.iter().position(|&it| u64::from(it) == run).map_or_else(|| keyed.find(run), |at| at as u64)
    };
    let run_at = |visit: u64| listed.get(visit as usize).map_or_else(|| keyed.get(visit), |&run| run.into());

    // Only the first and last runs can be short. Pretend that they are not, and move the draw past
    // what each lacks if it is visited earlier.
    let mut short = [0, count - 1].map(|run| (visit_of(run), length - (bounds(run).end - bounds(run).start)));
    short.sort_unstable();
    let padded = short.iter().fold(
        draw,
        |at, &(visit, lacks)| {
            if at >= (visit + 1) * length - lacks { at + lacks } else { at }
        },
    );
    let (run, start) = (bounds(run_at(padded / length)), draw - padded % length);
    Run { draws: start..start + (run.end - run.start), first: strand.start + run.start }
}
