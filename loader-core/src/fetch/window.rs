//! Plans a window of steps: finds each row's place, and joins neighbours into spans.
//!
//! Windows start at one step and double, so the first batch comes soon and later requests are long.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use futures_util::{StreamExt, stream};

use super::files::{self, OpenFiles};
use super::spans::{Fetcher, Piece, Span};
use super::{Feeder, Opened, Plan, Supply, Want, Way};
use crate::dataset::Dataset;
use crate::dataset::pages::{IndexPages, Page};
use crate::format::index::Entry;
use crate::order::{Cursor, Schedule, Shuffle, Steps};
use crate::stats::Meter;
use crate::store::net;
use crate::{Error, Result};

const LONGEST_SPAN: u64 = 16 << 20;
/// Samples are freed in pieces of at least this size.
const PIECE: u64 = 64 << 10;
/// What planning a row costs in memory.
const ROW_BYTES: u64 = 160;
/// Direct reads gain nothing from a longer window than it takes to spread the cost of planning.
const DIRECT_ROWS: u64 = 4096;
/// In a subset, skipping this much costs less than another request would.
const SUBSET_GAP: u64 = 256 << 10;
const INDEX_REQUESTS: usize = 64;

pub struct Planner {
    dataset: Arc<Dataset>,
    schedule: Schedule,
    steps: Steps,
    at: Cursor,
    meter: Arc<Meter>,
    pages: IndexPages,
    files: OpenFiles,
    fetcher: Option<Fetcher>,
    budget: u64,
    /// The steps in the next window, if nothing else limits it.
    ramp: u64,
}

/// A row of the window, while it is being planned.
struct Located {
    row: u64,
    want: Want,
}

impl Planner {
    pub fn new(
        dataset: Arc<Dataset>,
        schedule: Schedule,
        at: Cursor,
        budget: u64,
        meter: Arc<Meter>,
    ) -> Self {
        let entries = match schedule.batching.shuffle {
            // Every page is needed all the time, so hold what a tenth of the budget allows.
            Shuffle::Full => (budget / 20 / size_of::<Entry>() as u64).max(1 << 18),
            _ => (schedule.open_strands() * 1024).clamp(1 << 16, 1 << 20),
        };
        let (steps, pages) = (Steps::new(schedule), IndexPages::new(entries as usize));
        Self {
            dataset,
            schedule,
            steps,
            at,
            meter,
            pages,
            files: OpenFiles::new(),
            fetcher: None,
            budget,
            ramp: 1,
        }
    }

    /// The rest of the budget lets the next window begin to arrive while this one is used.
    fn window_bytes(&self) -> u64 {
        (self.budget / 4 * 3).min(self.schedule.open_strands().max(32) * LONGEST_SPAN)
    }

    /// Fills in each row's index entry. Pages that are not at hand are loaded together.
    fn find_entries(&mut self, rows: &mut [Located], shards: &[Opened]) -> Result<()> {
        let mut lacking = HashMap::<(u32, u64), Vec<usize>>::default();
        for (at, Located { row, want }) in rows.iter_mut().enumerate() {
            let shard = &shards[want.shard as usize].shard;
            let page = *row / shard.page_entries();
            match self.pages.entry(shard, *row) {
                Some(entry) => want.entry = entry,
                None => lacking.entry((want.shard, page)).or_default().push(at),
            }
        }
        let (meter, pages) = (&self.meter, &mut self.pages);
        let mut take = |(shard, page): (u32, u64), users: Vec<usize>, loaded: Result<Page>| {
            let shard = &shards[shard as usize].shard;
            let loaded = loaded.map(|entries| pages.insert(shard, page, entries)).map_err(Arc::new);
            for at in users {
                match &loaded {
                    Ok(entries) => {
                        rows[at].want.entry = entries[(rows[at].row % shard.page_entries()) as usize]
                    }
                    Err(error) => rows[at].want.way = Way::Failed(error.clone()),
                }
            }
        };
        // Local pages are read right here for as long as that proves quick.
        let (start, mut done, mut far) = (std::time::Instant::now(), 0, Vec::new());
        for (key, users) in lacking {
            let shard = &shards[key.0 as usize].shard;
            if shard.index.is_plain_file() && start.elapsed().as_micros() < 20_000 + 50 * done {
                take(key, users, shard.index_page_blocking(key.1, meter));
                done += 1;
            } else {
                far.push((key, users));
            }
        }
        if far.is_empty() {
            return Ok(());
        }
        let load = |(key, users): ((u32, u64), _)| async move {
            (key, users, shards[key.0 as usize].shard.index_page(key.1, meter).await)
        };
        net::block_on(async {
            let mut loaded = stream::iter(far).map(load).buffer_unordered(INDEX_REQUESTS);
            while let Some((key, users, page)) = loaded.next().await {
                take(key, users, page);
            }
            Ok(())
        })
    }

    /// Opens the window's local shards, and says whether their rows should be read directly.
    fn open_files(&mut self, rows: &mut [Located], shards: &mut [Opened]) -> bool {
        self.files.begin_window();
        let open = |opened: &mut Opened| match opened.shard.data.is_plain_file() {
            true => self.files.get(&opened.shard).map(|file| opened.file = file).err().map(Arc::new),
            false => None,
        };
        let faults: Vec<Option<Arc<Error>>> = shards.iter_mut().map(open).collect();
        for Located { want, .. } in rows.iter_mut() {
            if let Some(fault) = &faults[want.shard as usize] {
                want.way = Way::Failed(fault.clone());
            }
        }
        let place = |Located { want, .. }: &'_ Located| {
            Some((shards[want.shard as usize].file.as_deref()?, want.entry.offset + want.entry.length / 2))
        };
        let step = rows.len().div_ceil(files::PROBES);
        files::are_warm(rows.chunks(step).filter_map(|stretch| stretch.iter().rev().find_map(place)))
    }

    /// Starts to fetch these rows.
    fn fetch(&mut self, rows: &mut [Located], mut wanted: Vec<usize>, shards: &[Opened]) -> Result<()> {
        let bytes: u64 = wanted.iter().map(|&at| rows[at].want.entry.length).sum();
        // Several requests share even a window that is all one stretch.
        let longest = (bytes / 16).clamp(1 << 20, LONGEST_SPAN);
        let gap = if self.dataset.has_gaps() { SUBSET_GAP } else { 0 };
        let fetcher = match &mut self.fetcher {
            Some(fetcher) => fetcher,
            none => none.insert(Fetcher::start(self.budget, self.meter.clone())?),
        };
        let window = fetcher.window();
        wanted.sort_unstable_by_key(|&at| (rows[at].want.shard, rows[at].row));

        let mut spans: Vec<(usize, u32, Range<u64>, Vec<Arc<Piece>>)> = Vec::new();
        let (mut left, mut last_row) = (&wanted[..], 0);
        while let [first, ..] = *left {
            let (shard, first_row, mut range) =
                (rows[first].want.shard, rows[first].row, rows[first].want.entry.range());
            let mut row = first_row;
            let joins = |&&at: &&usize| {
                let (next, entry) = (rows[at].row, &rows[at].want.entry);
                let has_room =
                    range.end - range.start < PIECE && (range.end..range.end + PIECE).contains(&entry.offset);
                let joins = rows[at].want.shard == shard && (next == row || (next == row + 1 && has_room));
                if joins {
                    (row, range.end) = (next, entry.range().end);
                }
                joins
            };
            let count = left.iter().take_while(joins).count();
            let (users, piece) = (&left[..count], Piece::new(range.clone(), &window));
            users.iter().for_each(|&at| rows[at].want.way = Way::Fetched(piece.clone()));
            let need = users.iter().copied().min().unwrap_or(first);
            // Stray members between two neighbours are read and dropped.
            let reach = if first_row == last_row + 1 { gap.max(PIECE) } else { gap };
            match spans.last_mut() {
                Some((soonest, same, whole, pieces))
                    if *same == shard
                        && (whole.end..=whole.end + reach).contains(&range.start)
                        && range.end - whole.start <= longest =>
                {
                    (*soonest, whole.end) = (need.min(*soonest), range.end);
                    pieces.push(piece);
                }
                _ => spans.push((need, shard, range, vec![piece])),
            }
            (left, last_row) = (&left[count..], row);
        }
        spans.sort_unstable_by_key(|span| span.0);
        fetcher.fetch(
            spans
                .into_iter()
                .map(|(_, shard, _, pieces)| Span { shard: shards[shard as usize].shard.clone(), pieces })
                .collect(),
        );
        Ok(())
    }
}

impl Feeder for Planner {
    fn at(&self) -> Cursor {
        self.at
    }

    fn plan(&mut self, most: usize) -> Result<Vec<Plan>> {
        let batch_size = self.schedule.batching.batch_size;
        let fit = self.window_bytes() / (batch_size * (self.dataset.mean_size() + ROW_BYTES));
        let (count, mut at) = (self.ramp.min(fit).min(most as u64).max(1), self.at);
        let (mut plans, mut rows) = (Vec::new(), Vec::new());
        let (mut shards, mut numbers) = (Vec::new(), HashMap::default());
        // The next epoch may never be asked for, so a window does not run into it.
        while (plans.len() as u64) < count
            && (at.iteration == self.at.iteration || self.schedule.batching.steps.is_some())
        {
            let (step, mut sources) = (self.steps.rows(at), Vec::new());
            for row in &step {
                let place = self.dataset.locate(row.epoch, row.sample);
                let shard = *numbers.entry(place.shard.id).or_insert_with(|| {
                    shards.push(Opened { shard: place.shard.clone(), file: None });
                    shards.len() as u32 - 1
                });
                rows.push(Located {
                    row: place.row,
                    want: Want { shard, entry: Entry::default(), way: Way::Direct },
                });
                sources.push(place.source);
            }
            plans.push(Plan {
                at,
                after: self.schedule.advance(at),
                rows: step,
                sources,
                supply: Supply::Held(Vec::new()),
            });
            at = plans[plans.len() - 1].after;
        }
        self.find_entries(&mut rows, &shards)?;

        // These samples may be larger than the mean.
        let (mut kept, mut bytes, limit) = (0, 0, self.window_bytes());
        plans.retain(|plan| {
            bytes += rows[kept..][..plan.rows.len()]
                .iter()
                .map(|it| it.want.entry.length + ROW_BYTES)
                .sum::<u64>();
            let fits = kept == 0 || bytes <= limit;
            kept += if fits { plan.rows.len() } else { 0 };
            fits
        });
        rows.truncate(kept);

        let warm = self.open_files(&mut rows, &mut shards);
        let is_far = |want: &Want| {
            matches!(want.way, Way::Direct)
                && !(warm && shards[want.shard as usize].shard.data.is_plain_file())
        };
        let far: Vec<usize> = (0..rows.len()).filter(|&at| is_far(&rows[at].want)).collect();
        self.ramp =
            if far.is_empty() { (2 * count).min(DIRECT_ROWS.div_ceil(batch_size)) } else { 2 * count };
        if !far.is_empty() {
            self.fetch(&mut rows, far, &shards)?;
        }

        let (shards, mut wants): (Arc<[Opened]>, _) = (shards.into(), rows.into_iter().map(|it| it.want));
        for plan in &mut plans {
            plan.supply = Supply::Indexed {
                wants: wants.by_ref().take(plan.rows.len()).collect(),
                shards: shards.clone(),
            };
            self.at = plan.after;
        }
        Ok(plans)
    }
}
