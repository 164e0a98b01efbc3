//! Plans batches of token rows. A row is a few pieces of large members, so it is read as it is planned, from
//! chunks that the following rows share.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use loader_base::pool::Pool;
use loader_base::process::PerProcess;
use loader_base::stats::{Meter, TokenCounts};
use loader_base::{Kind, Result, interrupt, parallel};
use loader_format::token_row::TokenRow;
use loader_store::cache::{Records, Share};

use super::{
    AccessPattern, BatchPlan, Labelling, Needs, Planner, Read, Source, StepOutline, Substitute, WindowSize,
};
use crate::dataset::blend::split_number;
use crate::dataset::tokens::{SINGLE_ROW_MEMORY, TokenReader, TokenView};
use crate::order::{Cursor, Order, Row, Sequence, StepRows};

/// The reader may keep this share of the planner's memory. The rest holds the planned rows.
const READER_PERCENT: u64 = 85;
/// Where storage is quick, windows hold about this much, so that rows are decoded from the CPU's cache.
const QUICK_WINDOW_BYTES: u64 = 1 << 20;
const POOLED_WINDOWS: u64 = 8;
/// Storage is slow if a byte of a row takes longer than this. Its rows are then read on many threads.
const SLOW_BYTE: Duration = Duration::from_nanos(25);
const SLOW_THREADS: usize = 32;
/// Each thread takes consecutive rows, so that an unshuffled order is read at many places too.
const SLOW_TASKS: usize = 2 * SLOW_THREADS;

#[derive(Clone)]
struct Views {
    /// One, or the sources of a blend.
    views: Arc<[Arc<TokenView>]>,
    /// The arrays that the fields want.
    extensions: Vec<String>,
    labelling: Option<Labelling>,
}

pub struct TokenSource {
    views: Views,
    sequence: Sequence,
    /// For substitutes.
    reader: PerProcess<OnceLock<TokenReader>>,
}

impl Views {
    /// A row's view, and its number there.
    fn locate(&self, row: Row) -> (&TokenView, u64) {
        let (source, index) = split_number(row.sample);
        (&self.views[source], index)
    }

    fn are_local(&self) -> bool {
        self.views.iter().all(|view| view.is_local())
    }

    fn reader(&self, memory: u64, meter: Arc<Meter>) -> TokenReader {
        TokenReader::new(self.extensions.clone(), memory, self.are_local(), meter)
    }

    fn count_tokens(&self, row: TokenRow<'_>) -> TokenCounts {
        let labelled = self.labelling.as_ref().map_or(0, |it| row.labelled_tokens(it.mask.as_deref()));
        TokenCounts { all: row.tokens() as u64, labelled: labelled as u64 }
    }

    /// What a planned row is likely to take.
    fn row_bytes(&self) -> u64 {
        const HEADERS: u64 = 1024;
        HEADERS + self.views[0].length() * (self.extensions.len() * size_of::<u32>()) as u64
    }
}

impl TokenSource {
    pub fn new(views: Vec<Arc<TokenView>>, needs: Needs, sequence: Sequence) -> Self {
        let views = Views { views: views.into(), extensions: needs.token_arrays, labelling: needs.labelling };
        Self { views, sequence, reader: PerProcess::default() }
    }
}

impl Source for TokenSource {
    fn order(&self) -> &dyn Order {
        self.sequence.order()
    }

    fn access_pattern(&self) -> AccessPattern {
        AccessPattern {
            mean_size: self.views.row_bytes(),
            node_bytes: 0,
            share: Share::NONE,
            plan_bytes_per_row: self.views.row_bytes(),
            open_strands: self.sequence.open_strands(),
            reads_runs: false,
            may_read_ahead: true,
        }
    }

    fn planner(&self, at: Cursor, memory: u64, meter: Arc<Meter>) -> Box<dyn Planner> {
        Box::new(TokenPlanner {
            reader: self.views.reader(memory / 100 * READER_PERCENT, meter),
            pool: Pool::new(POOLED_WINDOWS * QUICK_WINDOW_BYTES),
            views: self.views.clone(),
            sequence: self.sequence.clone(),
            steps: self.sequence.step_rows(),
            at,
            is_slow: !self.views.are_local(),
        })
    }

    fn planning_waits_for(&self) -> &'static str {
        "tokens to be read"
    }

    fn outline(&self, at: Cursor, portions: u64) -> Result<StepOutline> {
        StepOutline::new(&self.sequence, at, portions)
    }

    fn shard_of(&self, row: Row) -> String {
        let (view, index) = self.views.locate(row);
        view.shard_of(index).location().to_string()
    }

    fn reread(&self, row: Row, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        let reader = self.reader.get();
        let (view, index) = self.views.locate(row);
        reader.get_or_init(|| self.views.reader(SINGLE_ROW_MEMORY, meter.clone())).row(view, index)
    }

    fn substitute<'a>(
        &self,
        plan: &'a BatchPlan,
        row: usize,
        attempt: u64,
        meter: &Arc<Meter>,
    ) -> Result<Option<Substitute<'a>>> {
        let bad = &plan.rows[row];
        let Some(row) = self.sequence.substitute(plan.at, bad.row, attempt)? else { return Ok(None) };
        Ok(Some(Substitute { row, source: bad.source, bytes: self.reread(row, meter)?.into() }))
    }

    fn records(&self, _: u64) -> Option<Records> {
        None
    }
}

struct TokenPlanner {
    reader: TokenReader,
    pool: Pool,
    views: Views,
    sequence: Sequence,
    steps: StepRows,
    at: Cursor,
    /// Going by the last window.
    is_slow: bool,
}

/// A row's sample, and the count of its tokens.
type MadeRow = (Bytes, TokenCounts);

impl TokenPlanner {
    /// The rows or their errors, and the time that they took.
    fn read(&self, rows: &[Row]) -> Result<(Vec<Result<MadeRow>>, Duration)> {
        let start = Instant::now();
        let mut maker = self.reader.maker();
        let mut buffer = self.pool.reserved(rows.len() as u64 * self.views.row_bytes())?;
        let mut places = Vec::with_capacity(rows.len());
        let find = |&row: &Row| {
            let (view, index) = self.views.locate(row);
            self.reader.find(view, index)
        };
        // Finding a row prefetches its tokens, which come while the row before it is made.
        let mut found = rows.iter().map(find).peekable();
        while let Some(row) = found.next() {
            interrupt::check()?;
            if row.is_ok() {
                found.peek();
            }
            let place = row.and_then(|row| {
                let sample = maker.make(&row)?;
                let tokens = self.views.count_tokens(TokenRow::of_sample(sample));
                buffer.extend_from_slice(sample);
                Ok((buffer.len() - sample.len()..buffer.len(), tokens))
            });
            // Only a bad sample lets the iteration go on, and a dead store would be tried for every row.
            if place.as_ref().is_err_and(|error| error.kind() != Kind::Sample) {
                places.resize(rows.len(), place);
                break;
            }
            places.push(place);
        }
        let bytes = Bytes::from(buffer);
        let made = places.into_iter().map(|place| place.map(|(range, tokens)| (bytes.slice(range), tokens)));
        Ok((made.collect(), start.elapsed()))
    }

    fn read_window(&mut self, rows: &[Row]) -> Result<Vec<Result<MadeRow>>> {
        let tasks = match self.is_slow {
            true => {
                parallel::map(rows.chunks(rows.len().div_ceil(SLOW_TASKS)), SLOW_THREADS, |it| self.read(it))?
            }
            false => vec![self.read(rows)?],
        };
        let time: Duration = tasks.iter().map(|(_, time)| *time).sum();
        self.is_slow = time > SLOW_BYTE.mul_f64(rows.len() as f64 * self.views.row_bytes() as f64);
        self.reader.warn_of_waste();
        Ok(tasks.into_iter().flat_map(|(made, _)| made).collect())
    }
}

impl Planner for TokenPlanner {
    fn at(&self) -> Cursor {
        self.at
    }

    fn plan(&mut self, mut size: WindowSize) -> Result<Vec<BatchPlan>> {
        if !self.is_slow {
            size.rows = size.rows.min(QUICK_WINDOW_BYTES / self.views.row_bytes());
        }
        let window = size.list(&self.sequence, &mut self.steps, self.at)?;
        let rows: Vec<Row> = window.iter().flat_map(|(_, rows)| rows).copied().collect();
        let mut made = self.read_window(&rows)?.into_iter();

        let mut plans = Vec::with_capacity(window.len());
        for (mut plan, rows) in window {
            for (row, made) in rows.into_iter().zip(made.by_ref()) {
                if let (Ok((_, tokens)), false) = (&made, row.pad) {
                    plan.tokens = plan.tokens + *tokens;
                }
                let read =
                    made.map_or_else(|error| Read::Failed(error.into()), |(sample, _)| Read::Shared(sample));
                plan.push(row, split_number(row.sample).0 as u32, [read]);
            }
            self.at = plan.after;
            plans.push(plan);
        }
        Ok(plans)
    }
}
