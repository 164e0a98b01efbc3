//! The order against a naive model, which checks whole epochs for the structure that the docs promise.

use std::collections::{BTreeMap, BTreeSet};

use loader_core::order::{
    Batching, Cursor, EpochOrder, EpochShape, Order, Row, Schedule, Shuffle, State, Steps,
};
use loader_core::rows::growth::Epochs;
use loader_format::Digest;

const SHUFFLES: [Shuffle; 3] = [Shuffle::Off, Shuffle::Strands, Shuffle::Full];

fn whole(shape: EpochShape) -> Vec<u64> {
    let mut order = EpochOrder::new(shape);
    (0..shape.samples).map(|position| order.sample(position)).collect()
}

/// Deals out the samples one by one to find the strands' lengths.
fn naive_strands(samples: u64, lanes: u64) -> Vec<Vec<u64>> {
    let count = (1..).map(|times| times * lanes).find(|&count| count >= 1024).unwrap();
    let mut lengths = vec![0; count as usize];
    (0..samples).for_each(|sample| lengths[(sample % count) as usize] += 1);
    let mut all = 0..samples;
    lengths.into_iter().map(|length| all.by_ref().take(length).collect()).collect()
}

/// Whether some first cut splits the strand into runs of `length` that were each read through in order.
fn is_read_in_runs(strand: &[u64], drawn: &[u64], length: usize) -> bool {
    (1..=length).any(|first| {
        let (head, tail) = strand.split_at(first.min(strand.len()));
        let mut runs: BTreeMap<u64, &[u64]> =
            [head].into_iter().chain(tail.chunks(length)).map(|run| (run[0], run)).collect();
        let mut left = drawn;
        while let Some(run) = left.first().and_then(|start| runs.remove(start)) {
            let Some(rest) = left.strip_prefix(run) else { return false };
            left = rest;
        }
        left.is_empty() && runs.is_empty()
    })
}

#[test]
fn a_shuffled_epoch_has_the_models_lanes_rounds_and_runs() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..60 {
        let samples = [random.u64(1..50), random.u64(1..3000), random.u64(8000..90_000)][random.usize(..3)];
        let lanes = [1, random.u64(1..40), random.u64(1..1500)][random.usize(..3)];
        let shape = EpochShape {
            samples,
            shuffle: Shuffle::Strands,
            seed: random.u64(..),
            epoch: random.u64(..9),
            lanes,
            run: random.u64(1..14),
        };
        let (order, strands) = (whole(shape), naive_strands(samples, lanes));
        let strand_of: Vec<usize> = strands
            .iter()
            .enumerate()
            .flat_map(|(number, strand)| strand.iter().map(move |_| number))
            .collect();
        let mut drawn = vec![Vec::new(); strands.len()];
        for lane in 0..lanes as usize {
            let mut draws = order.iter().skip(lane).step_by(lanes as usize);
            for round in 0..strands[0].len() {
                let unfinished: BTreeSet<_> = (lane..strands.len())
                    .step_by(lanes as usize)
                    .filter(|&it| strands[it].len() > round)
                    .collect();
                let taken: Vec<u64> = draws.by_ref().take(unfinished.len()).copied().collect();
                assert_eq!(
                    taken.iter().map(|&it| strand_of[it as usize]).collect::<BTreeSet<_>>(),
                    unfinished,
                    "{shape:?}"
                );
                taken.into_iter().for_each(|sample| drawn[strand_of[sample as usize]].push(sample));
            }
            assert_eq!(draws.next(), None);
        }
        for (strand, drawn) in strands.iter().zip(&drawn).filter(|(strand, _)| !strand.is_empty()) {
            assert!(
                is_read_in_runs(strand, drawn, (shape.run as usize).min(strand.len() / 8).max(1)),
                "{shape:?}"
            );
        }
        // What it remembers between calls changes nothing.
        let mut jumping = EpochOrder::new(shape);
        assert!(
            (0..300).map(|_| random.u64(..samples)).all(|at| jumping.sample(at) == order[at as usize]),
            "{shape:?}"
        );
    }
}

#[test]
fn cut_points_and_the_order_of_runs_move_between_epochs() {
    let first_strand = |epoch| -> Vec<u64> {
        let shape =
            EpochShape { samples: 1024 * 64, shuffle: Shuffle::Strands, seed: 0, epoch, lanes: 1024, run: 8 };
        let mut order = EpochOrder::new(shape);
        (0..64).map(|draw| order.sample(draw * 1024)).collect()
    };
    let jumps = |drawn: Vec<u64>| {
        drawn.windows(2).filter(|it| it[1] != it[0] + 1).map(|it| it[1]).collect::<Vec<_>>()
    };
    let starts: BTreeSet<u64> = (0..400).flat_map(|epoch| jumps(first_strand(epoch))).collect();
    assert_eq!(starts.len(), 64);
}

#[test]
fn a_full_shuffle_puts_any_sample_anywhere_equally_often() {
    let mut counts = [[0u32; 10]; 10];
    for seed in 0..20_000 {
        let order =
            whole(EpochShape { samples: 10, shuffle: Shuffle::Full, seed, epoch: 0, lanes: 1, run: 1 });
        order.into_iter().enumerate().for_each(|(at, sample)| counts[at][sample as usize] += 1);
    }
    assert!(counts.as_flattened().iter().all(|count| count.abs_diff(2000) < 200), "{counts:?}");
}

fn random_batching(random: &mut fastrand::Rng, shuffle: Shuffle) -> Batching {
    let (batch_size, world_size) = (random.u64(1..20), random.u64(1..7));
    let global_batch_size = Some(batch_size * world_size * random.u64(1..4));
    Batching { world_size, global_batch_size, shuffle, seed: 3, ..Batching::new(batch_size) }
}

/// Each rank's rows for up to `most` steps of the cursor's iteration, and the place after them.
fn walk(schedule: &Schedule, mut at: Cursor, most: usize) -> (Vec<Vec<Vec<Row>>>, Cursor) {
    let rank = |rank| {
        Steps::new(Schedule::new(Batching { rank, ..schedule.batching }, schedule.epochs.clone()).unwrap())
    };
    let (mut ranks, mut steps, iteration) =
        ((0..schedule.batching.world_size).map(rank).collect::<Vec<_>>(), Vec::new(), at.iteration);
    while at.iteration == iteration && steps.len() < most && !schedule.is_spent(at) {
        steps.push(ranks.iter_mut().map(|rank| rank.rows(at)).collect());
        at = schedule.advance(at);
    }
    (steps, at)
}

fn real(steps: &[Vec<Vec<Row>>]) -> Vec<u64> {
    let mut samples: Vec<u64> =
        steps.iter().flatten().flatten().filter(|row| !row.pad).map(|row| row.id.index).collect();
    samples.sort_unstable();
    samples
}

#[test]
fn steps_are_slices_of_the_order_dealt_to_ranks() {
    let mut random = fastrand::Rng::with_seed(2);
    for case in 0..300 {
        let (samples, drop_last) = (random.u64(1..2500), random.bool());
        let batching = Batching { drop_last, ..random_batching(&mut random, SHUFFLES[case % 3]) };
        let Ok(schedule) = Schedule::new(batching, Epochs::alike(samples, 1)) else {
            assert!(drop_last && samples < batching.global());
            continue;
        };
        let mut order = whole(schedule.shape(schedule.start(2), 2));
        order.truncate((samples - if drop_last { samples % batching.global() } else { 0 }) as usize);
        let (steps, after) = walk(&schedule, schedule.start(2), usize::MAX);
        assert_eq!((steps.len() as u64, after), (schedule.steps().unwrap(), schedule.start(3)));
        assert_eq!(steps.len(), order.len().div_ceil(batching.stride() as usize));
        for (step, slice) in steps.iter().zip(order.chunks(batching.stride() as usize)) {
            for (rank, rows) in step.iter().enumerate() {
                let mut expected: Vec<u64> = slice.iter().skip(rank).step_by(step.len()).copied().collect();
                expected.sort_unstable();
                assert_eq!(
                    (real(&[vec![rows.clone()]]), rows.len()),
                    (expected, step[0].len()),
                    "{batching:?}"
                );
            }
        }
        assert!(drop_last || real(&steps).into_iter().eq(0..samples));
    }
}

#[test]
fn an_epoch_stays_exact_through_any_changes_of_topology() {
    let mut random = fastrand::Rng::with_seed(3);
    for case in 0..300 {
        let (samples, mut state, mut seen) = (random.u64(1..3000), None::<State>, Vec::new());
        while state.as_ref().is_none_or(|state| state.epoch == 0) {
            let schedule =
                Schedule::new(random_batching(&mut random, SHUFFLES[case % 3]), Epochs::alike(samples, 1))
                    .unwrap();
            let at = state.as_ref().map_or(schedule.start(0), |state| schedule.resume(state).unwrap());
            let (steps, after) = walk(&schedule, at, random.usize(..40));
            seen.extend(steps);
            state = Some(State::new(Digest(0), &schedule, after));
        }
        assert!(real(&seen).into_iter().eq(0..samples));
    }
}

#[test]
fn a_place_in_a_trillion_samples_costs_no_more_than_any_other() {
    for shuffle in SHUFFLES {
        let batching =
            Batching { rank: 5, world_size: 1024, shuffle, steps: Some(1000), ..Batching::new(256) };
        let schedule = Schedule::new(batching, Epochs::alike(1_000_000_000_000, 4096)).unwrap();
        let rows = Steps::new(schedule.clone()).rows(schedule.start(3000));
        assert_eq!(rows.iter().map(|row| row.id.index).collect::<BTreeSet<_>>().len(), 256);
    }
}
