//! Plans a window of steps: finds each row's place, and decides how it will be read.
//!
//! Windows start at one step and grow, so the first batch comes soon and later requests are long.

use std::sync::Arc;

use foldhash::HashMap;
use futures_util::{StreamExt, stream};

use super::bundles::{self, Bundles};
use super::files::{self, OpenFiles};
use super::joining::{self, Cut, Joined, Need};
use super::spans::{Fetcher, Span};
use super::{Feeder, Opened, Plan, Supply, Want, Way};
use crate::dataset::Dataset;
use crate::dataset::pages::{IndexPages, Page};
use crate::format::index::Entry;
use crate::order::{Cursor, Schedule, Shuffle, Steps};
use crate::pool::Pool;
use crate::stats::Meter;
use crate::store::net;
use crate::{Error, Result};

/// How much longer each window is than the last, at first.
const RAMP: u64 = 6;
/// The two windows that are planned at any time take at most one part in this many of the budget.
const PLANS_SHARE: u64 = 8;
const MOST_ROWS: u64 = 1 << 20;
/// What planning a row costs in memory.
const ROW_BYTES: u64 = 160;
/// Direct reads gain nothing from a longer window than it takes to spread the cost of planning.
const DIRECT_ROWS: u64 = 4096;
/// Two windows' bundles may be in memory at once.
const BUNDLES_SHARE: u64 = 3;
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
    pool: Option<Pool>,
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
            pool: None,
            fetcher: None,
            budget,
            ramp: 1,
        }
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

    fn pool(&mut self) -> Pool {
        self.pool.get_or_insert_with(|| Pool::new(self.budget - self.budget / PLANS_SHARE)).clone()
    }

    fn has_small_samples(&self) -> bool {
        self.dataset.mean_size() <= bundles::LARGEST_SAMPLE && self.schedule.batching.shuffle != Shuffle::Full
    }

    /// The rows in a window of warm files.
    fn direct_rows(&self) -> u64 {
        let mean = self.dataset.mean_size().max(1);
        let bundled =
            (self.schedule.open_strands() * (bundles::USUAL_STRETCH / mean).min(16)).max(DIRECT_ROWS);
        if self.has_small_samples() {
            bundled.min(self.budget / BUNDLES_SHARE / mean).max(1)
        } else {
            DIRECT_ROWS
        }
    }

    /// Starts to fetch what these rows need.
    fn fetch(&mut self, rows: &mut [Located], mut needs: Vec<Need>, shards: &[Opened]) -> Result<()> {
        let gap = if self.dataset.has_gaps() { SUBSET_GAP } else { 0 };
        // The rest of the budget holds the plans, and spans that are on their way before they are needed.
        let joined = joining::join(&mut needs, self.budget / 10 * 7, gap);
        let pool = self.pool();
        let fetcher = match &mut self.fetcher {
            Some(fetcher) => fetcher,
            none => none.insert(Fetcher::start(
                self.budget - self.budget / PLANS_SHARE,
                pool,
                self.meter.clone(),
            )?),
        };
        let mut piece = |cut: Cut| {
            let piece = fetcher.piece(cut.bytes);
            needs[cut.needs]
                .iter()
                .for_each(|need| rows[need.user as usize].want.way = Way::Fetched(piece.clone()));
            piece
        };
        let span = |Joined { shard, pieces, allowance, .. }| Span {
            shard: shards[shard as usize].shard.clone(),
            pieces: pieces.into_iter().map(&mut piece).collect(),
            allowance,
        };
        fetcher.fetch(joined.into_iter().map(span).collect());
        Ok(())
    }
}

impl Feeder for Planner {
    fn at(&self) -> Cursor {
        self.at
    }

    fn plan(&mut self, most: usize) -> Result<Vec<Plan>> {
        let batch_size = self.schedule.batching.batch_size;
        // A window's end cuts every span, so it is several budgets long if there is room to plan that.
        let fit = (8 * self.budget / self.dataset.mean_size().max(1))
            .min(self.budget / PLANS_SHARE / 2 / ROW_BYTES)
            .min(MOST_ROWS)
            / batch_size;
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

        let warm = self.open_files(&mut rows, &mut shards);
        let is_far = |want: &Want| {
            matches!(want.way, Way::Direct)
                && !(warm && shards[want.shard as usize].shard.data.is_plain_file())
        };
        let steps = (0..).zip(&plans).flat_map(|(step, plan)| std::iter::repeat_n(step, plan.rows.len()));
        let need = |((user, Located { row, want }), step): ((u32, &Located), u32)| {
            is_far(want).then_some(Need {
                shard: want.shard,
                row: *row,
                offset: want.entry.offset,
                length: want.entry.length,
                step,
                user,
                turn: 0,
            })
        };
        let far: Vec<Need> = (0..).zip(&rows).zip(steps).filter_map(need).collect();
        self.ramp = match far.iter().map(|need| need.length).sum::<u64>() {
            0 => (2 * count).min(self.direct_rows().div_ceil(batch_size)),
            bytes if bytes < self.budget / 5 => RAMP * count,
            _ => u64::MAX,
        };
        let mut bundles = Arc::default();
        if !far.is_empty() {
            self.fetch(&mut rows, far, &shards)?;
        } else if self.has_small_samples() {
            let wants = rows.iter_mut().map(|it| &mut it.want);
            bundles = Arc::new(Bundles::plan(wants, &shards, self.pool(), self.budget / BUNDLES_SHARE));
        }

        let (shards, mut wants): (Arc<[Opened]>, _) = (shards.into(), rows.into_iter().map(|it| it.want));
        for plan in &mut plans {
            plan.supply = Supply::Indexed {
                wants: wants.by_ref().take(plan.rows.len()).collect(),
                shards: shards.clone(),
                bundles: bundles.clone(),
            };
            self.at = plan.after;
        }
        Ok(plans)
    }
}
