//! Turns a plan into a batch. It works out the memory that this takes, cuts it into tasks, and replaces bad samples.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use loader_base::ring::Ring;
use loader_base::stats::{Meter, TokenCounts};
use loader_base::{Error, Result, error, interrupt, parallel, span};

use super::queue::{Assembly, Need};
use super::{OnError, Pipeline};
use crate::codec::{BatchPart, ChatFormat, Decoded, DecodedRow, Decoder, RowImages, Scratch, Stacking};
use crate::fetch::{FetchedBatch, LARGE_ROW, MemberLoader, RowReader, RowView};
use crate::order::{Cursor, Row};
use crate::plan::{BatchPlan, RowCost, VariableSize};

/// The estimate of how samples expand follows a larger batch at once, and keeps this much of itself
/// after a smaller one.
const EXPANSION_MEMORY: f64 = 0.9;

pub struct Batch {
    pub at: Cursor,
    pub after: Cursor,
    pub rows: Vec<Row>,
    pub decoded: Decoded,
    /// What was wrong with each sample that was replaced, and with each chat that was left out.
    pub faults: Vec<String>,
    /// The bytes of its samples in their shards.
    pub bytes: u64,
    /// The tokens in the rows that count, if they are rows of tokens.
    pub tokens: TokenCounts,
    /// The fraction of the time to make the batch that went to storage. The rest went to decoding.
    pub storage_share: f64,
    /// The part of the caller's wait for it that went to storage.
    pub storage_wait: Duration,
    /// Counts the reads of its loader, also those that the caller makes later.
    pub meter: Arc<Meter>,
    /// The plan is kept if the caller takes the batch apart, because the caller may then ask for substitutes.
    pub plan: Option<Arc<BatchPlan>>,
}

impl Batch {
    /// Returns the sizes of the pinned buffers that another such batch would take.
    pub fn pinned_sizes(&self) -> Vec<usize> {
        self.decoded.columns.iter().filter_map(|(_, column)| column.slot().pinned_size()).collect()
    }

    fn slot_bytes(&self) -> u64 {
        self.decoded.columns.iter().map(|(_, column)| column.slot().bytes().len() as u64).sum()
    }
}

/// A plan whose bytes are on their way, with the sizes that admitting it needs.
pub struct SizedBatch {
    pub fetched: FetchedBatch,
    stored_bytes: u64,
    /// The buffer that a thread needs for its largest row, if that is worth counting.
    read_buffer: u64,
}

impl SizedBatch {
    pub fn new(fetched: FetchedBatch, decoder: &Decoder) -> Self {
        let plan = &fetched.plan;
        let stored_bytes = plan.stored_bytes(plan.all_rows());
        let largest = if stored_bytes < LARGE_ROW { 0 } else { decoder.read_buffer(plan) };
        Self { stored_bytes, read_buffer: if largest < LARGE_ROW { 0 } else { largest }, fetched }
    }
}

pub struct Assembler {
    pipeline: Arc<Pipeline>,
    decoder: Arc<Decoder>,
    /// If this is `None`, no row is replaced, because the row is a substitute itself.
    on_error: Option<OnError>,
    threads: usize,
    chats: Option<ChatFormat>,
    cost: RowCost,
    ring: Arc<Ring>,
    meter: Arc<Meter>,
    /// The recent ratio of variable-size output to stored bytes, as the bits of a float.
    expansion: AtomicU64,
}

/// One thread's buffers.
pub struct Workspace {
    reader: RowReader,
    scratch: Scratch,
    /// What was wrong with each chat that the present task has left out of its row.
    bad_chats: Vec<Error>,
}

pub struct DecodeTask {
    rows: Range<usize>,
    part: BatchPart,
}

pub struct FinishedTask {
    part: BatchPart,
    replacements: Vec<Replacement>,
    bad_chats: Vec<Error>,
    bytes: u64,
    tokens: TokenCounts,
    storage_time: Duration,
    time: Duration,
}

struct Replacement {
    position: usize,
    fault: Error,
    /// The plan of the row that took its place.
    substitute: FetchedBatch,
}

impl Assembler {
    pub fn new(
        pipeline: &Arc<Pipeline>,
        decoder: &Arc<Decoder>,
        on_error: Option<OnError>,
        threads: usize,
    ) -> Self {
        let cost = decoder.cost();
        // Until one batch has been seen, rows that expand may take any amount of memory.
        let expansion = if cost.variable == VariableSize::Expanded { f64::INFINITY } else { 1.0 };
        let expansion = AtomicU64::new(expansion.to_bits());
        Self {
            pipeline: pipeline.clone(),
            decoder: decoder.clone(),
            on_error,
            threads,
            chats: ChatFormat::of(&pipeline.data),
            cost,
            ring: pipeline.ring(),
            meter: pipeline.meter(),
            expansion,
        }
    }

    /// Makes a batch on this thread, and on as many more as it was given.
    pub(crate) fn assemble(&self, fetched: FetchedBatch) -> Result<Batch> {
        let job = SizedBatch::new(fetched, &self.decoder);
        let tasks = self.split(&job)?;
        let decode = |task| self.decode(&job, task, &mut self.workspace());
        let finished = match tasks.len() {
            1 => tasks.into_iter().map(decode).collect(),
            _ => parallel::map(tasks, self.threads, decode),
        };
        self.finish(&job, finished?).map(|(batch, _)| batch)
    }

    fn expansion(&self) -> f64 {
        f64::from_bits(self.expansion.load(Relaxed))
    }

    fn learn_expansion(&self, batch: &Batch) {
        let variable = batch.slot_bytes().saturating_sub(batch.rows.len() as u64 * self.cost.fixed_bytes);
        let latest = variable as f64 / batch.bytes.max(1) as f64;
        let earlier = Some(self.expansion()).filter(|it| it.is_finite()).unwrap_or(0.0);
        self.expansion.store(latest.max(earlier * EXPANSION_MEMORY).to_bits(), Relaxed);
    }

    fn output_bytes(&self, job: &SizedBatch) -> u64 {
        self.cost.output_bytes(job.fetched.plan.rows.len() as u64, job.stored_bytes, self.expansion())
    }

    fn slot_limit(&self) -> u64 {
        self.pipeline.budget.slots(self.meter.span_bytes.load(Relaxed) > 0)
    }

    /// Threads take a batch each where they can, so that nothing has to be joined.
    fn most_tasks(&self, job: &SizedBatch) -> usize {
        let output = self.output_bytes(job);
        let fitting_batches = self.slot_limit() / output.saturating_add(job.read_buffer).max(1);
        let has_batch_for_each_thread = fitting_batches >= self.threads as u64;
        let splits_cheaply = self.cost.splits_cheaply(&job.fetched.plan, output);
        if self.threads == 1 || (has_batch_for_each_thread && !splits_cheaply) {
            return 1;
        }
        let wanted = if splits_cheaply { usize::MAX } else { self.threads };
        if job.read_buffer == 0 {
            return wanted;
        }
        // Each task holds a large row while it works, and parts are held until they have been joined.
        let parts = if self.cost.variable <= VariableSize::Planned { 0 } else { output };
        let room = self.pipeline.budget.memory.saturating_sub(output.saturating_add(parts));
        match (room / job.read_buffer) as usize {
            fitting if fitting < self.threads => fitting.max(1),
            _ => wanted,
        }
    }

    /// Reads the row at `position` and adds it to a part. Returns its stored bytes, and the tokens of it that count.
    #[inline]
    fn add(
        &self,
        batch: &FetchedBatch,
        position: usize,
        part: &mut BatchPart,
        workspace: &mut Workspace,
    ) -> Result<(u64, TokenCounts)> {
        let Workspace { reader, scratch, bad_chats } = workspace;
        let row = batch.plan.rows[position].row;
        let added = reader.with_row(batch, position, |stored, loader| {
            let mut add = |view: &RowView<'_>, images: &RowImages<'_>, loader: &mut MemberLoader<'_>| {
                // A worker process gets the stored row, but its tokens are counted here.
                let given = if self.decoder.encodes() { stored } else { view };
                let decoded = DecodedRow { row, view: given, images, loader, meter: &self.meter };
                self.decoder.add(part, decoded, &self.ring, scratch)?;
                let counts = (!row.pad).then(|| self.pipeline.decoder.count_tokens(view, images));
                Ok((stored.stored_bytes, counts.unwrap_or_default()))
            };
            let Some(chats) = &self.chats else { return add(stored, &RowImages::default(), loader) };
            let skips = |fault: &Error| self.pipeline.settings.on_error.replaces(fault);
            let (added, faults) = chats.with_row(stored, loader, &skips, add)?;
            bad_chats.extend(faults.into_iter().filter(|_| !row.pad && !self.decoder.encodes()));
            Ok(added)
        });
        added?.map_err(|error| match self.chats {
            // A chat that is at fault has named its own shard.
            Some(_) => error.at(format_args!("row {}", row.id.index)),
            None => error.at(self.pipeline.shard_of(row)),
        })
    }

    /// Adds a good row in place of the one at `position`. Returns its stored bytes too.
    fn replace(
        &self,
        plan: &BatchPlan,
        position: usize,
        fault: Error,
        part: &mut BatchPart,
        workspace: &mut Workspace,
    ) -> Result<(Replacement, u64)> {
        let add = |substitute: FetchedBatch| Ok((self.add(&substitute, 0, part, workspace)?.0, substitute));
        let found = self.pipeline.find_substitute(plan, position, &mut 0, add)?;
        let (bytes, substitute) =
            found.ok_or_else(|| error!(Data, "{fault}; and no good sample was found to take its place"))?;
        Ok((Replacement { position, fault, substitute }, bytes))
    }
}

impl Assembly for Assembler {
    type Job = SizedBatch;
    type Task = DecodeTask;
    type Part = FinishedTask;
    type Batch = Batch;
    type Workspace = Workspace;

    fn workspace(&self) -> Workspace {
        Workspace {
            reader: RowReader::new(self.ring.clone(), self.meter.clone()),
            scratch: Scratch::default(),
            bad_chats: Vec::new(),
        }
    }

    fn need(&self, job: &SizedBatch) -> Need {
        let bytes = self.output_bytes(job).saturating_add(job.read_buffer);
        Need { bytes, max_bytes: self.slot_limit(), max_batches: self.pipeline.budget.wanted_depth(bytes) }
    }

    fn split(&self, job: &SizedBatch) -> Result<Vec<DecodeTask>> {
        let plan = &job.fetched.plan;
        let ranges = self.cost.split(plan, self.most_tasks(job));
        let parts = self.decoder.parts(plan, &ranges, &self.ring)?;
        Ok(ranges.into_iter().zip(parts).map(|(rows, part)| DecodeTask { rows, part }).collect())
    }

    fn decode(&self, job: &SizedBatch, task: DecodeTask, workspace: &mut Workspace) -> Result<FinishedTask> {
        let DecodeTask { rows, mut part } = task;
        let plan = &job.fetched.plan;
        let _span = span!("decode", step = plan.at.step);
        let start = Instant::now();
        let mut replacements = Vec::new();
        let (mut bytes, mut tokens) = (0, TokenCounts::default());
        for position in rows {
            interrupt::check()?;
            match self.add(&job.fetched, position, &mut part, workspace) {
                Ok((stored_bytes, own_tokens)) => {
                    (bytes, tokens) = (bytes + stored_bytes, tokens + own_tokens)
                }
                Err(fault) if self.on_error.is_some_and(|it| it.replaces(&fault)) => {
                    let (replacement, stored_bytes) =
                        self.replace(plan, position, fault, &mut part, workspace)?;
                    replacements.push(replacement);
                    bytes += stored_bytes;
                }
                Err(error) => return Err(error),
            }
        }
        let reads = workspace.reader.report();
        Ok(FinishedTask {
            part,
            replacements,
            bad_chats: std::mem::take(&mut workspace.bad_chats),
            bytes: bytes + reads.bytes,
            tokens,
            storage_time: reads.time,
            time: start.elapsed(),
        })
    }

    fn finish(&self, job: &SizedBatch, mut tasks: Vec<FinishedTask>) -> Result<(Batch, u64)> {
        let plan = &job.fetched.plan;
        let mut rows: Vec<Row> = plan.rows.iter().map(|it| it.row).collect();
        let mut faults: Vec<String> =
            tasks.iter().flat_map(|task| &task.bad_chats).map(Error::to_string).collect();
        for Replacement { position, fault, substitute } in tasks.iter().flat_map(|task| &task.replacements) {
            // A row that only pads the batch repeats another, whose fault is counted there.
            if !rows[*position].pad {
                faults.push(fault.to_string());
            }
            rows[*position] = substitute.plan.rows[0].row;
        }
        let replaced: usize = tasks.iter().map(|task| task.replacements.len()).sum();
        if replaced == rows.len() && replaced > 1 && self.pipeline.shortens_bad_batches() {
            let first = tasks[0].replacements.swap_remove(0).substitute;
            drop(tasks);
            let batch = Batch { faults, ..self.assemble(first)? };
            let held = batch.slot_bytes();
            return Ok((batch, held));
        }
        let bytes = tasks.iter().map(|task| task.bytes).sum();
        let tokens = tasks.iter().fold(TokenCounts::default(), |sum, task| sum + task.tokens);
        let storage_time: Duration = tasks.iter().map(|task| task.storage_time).sum();
        let time: Duration = tasks.iter().map(|task| task.time).sum();

        let parts = tasks.into_iter().map(|task| task.part).collect();
        let decoded = self
            .decoder
            .finish(parts, &self.ring, self.threads)
            .map_err(|error| self.pipeline.in_batch(error, rows[0]))?;
        let batch = Batch {
            at: plan.at,
            after: plan.after,
            rows,
            meter: self.meter.clone(),
            decoded,
            faults,
            bytes,
            tokens,
            storage_share: storage_time.div_duration_f64(time.max(Duration::from_nanos(1))).min(1.0),
            storage_wait: Duration::ZERO,
            plan: (self.decoder.stacking() == Stacking::OnlyPadded).then(|| plan.clone()),
        };
        self.learn_expansion(&batch);
        let held = batch.slot_bytes();
        Ok((batch, held))
    }
}
