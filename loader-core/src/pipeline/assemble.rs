//! From a planned step to a batch: its tasks, what each does, and the replacing of bad samples.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Batch, Course, Loader};
use crate::decode::{self, Decoded, Decoder, Sheet};
use crate::fetch::{Plan, Reading};
use crate::order::Row;
use crate::ring::Ring;
use crate::stats::Meter;
use crate::{Error, Kind, Result, error, interrupt};

/// Bytes in and out of one decoding task: a few milliseconds of work.
const TASK_BYTES: u64 = 1 << 20;

/// What assembling needs, looked up once.
pub struct Bench<'a> {
    course: &'a Course,
    decoder: &'a Decoder,
    skip: bool,
    ring: Arc<Ring>,
    pub meter: Arc<Meter>,
}

/// One thread's buffers.
#[derive(Default)]
pub struct Tools {
    reading: Reading,
    scratch: decode::Scratch,
}

pub struct Task {
    rows: Range<usize>,
    sheet: Sheet,
}

pub struct Done {
    sheet: Sheet,
    /// Each bad row's place and fault, and the row and source that took its place.
    replaced: Vec<(usize, Error, Row, u32)>,
    bytes: u64,
    storage: Duration,
    total: Duration,
}

impl<'a> Bench<'a> {
    pub fn new(loader: &'a Loader, decoder: &'a Decoder, skip: bool) -> Self {
        Self {
            course: &loader.course,
            decoder,
            skip,
            ring: loader.ring(),
            meter: loader.local.get().meter.clone(),
        }
    }

    /// Light rows are one task, so that nothing has to be joined; threads then take a batch each.
    pub fn tasks(&self, plan: &Plan, threads: usize) -> Result<Vec<Task>> {
        let (rows, stored) = (plan.rows.len(), plan.bytes() / plan.rows.len() as u64);
        let most = match self.decoder.is_heavy() && threads > 1 {
            true => ((TASK_BYTES / (stored + self.decoder.row_bytes(stored)).max(1)) as usize)
                .clamp(1, rows.div_ceil(threads)),
            false => rows,
        };
        let ranges: Vec<_> = (0..rows).step_by(most).map(|start| start..rows.min(start + most)).collect();
        let sheets = self.decoder.sheets(&ranges, &self.ring)?;
        Ok(ranges.into_iter().zip(sheets).map(|(rows, sheet)| Task { rows, sheet }).collect())
    }

    pub fn work(&self, plan: &Plan, Task { rows, mut sheet }: Task, tools: &mut Tools) -> Result<Done> {
        let (Tools { reading, scratch }, start) = (tools, Instant::now());
        let (mut replaced, mut bytes) = (Vec::new(), 0);
        let mut add = |data: &[u8], row: Row| {
            let added = self.decoder.add(&mut sheet, data, row, &self.ring, scratch);
            added.map(|()| bytes += data.len() as u64).map_err(|error| error.at(self.course.shard_of(row)))
        };
        for at in rows {
            interrupt::check()?;
            let row = plan.rows[at];
            let fault = match plan.with_sample(at, reading, &self.meter, |data| add(data, row)).flatten() {
                Err(fault) if self.skip && fault.kind() == Kind::Sample => fault,
                other => {
                    other?;
                    continue;
                }
            };
            let mut attempts: Box<dyn Iterator<Item = Result<(Row, u32)>>> =
                match self.course.substitutes(plan.at, row) {
                    Some(samples) => Box::new(samples.map(|sample| {
                        let other = Row { sample, ..row };
                        self.read(other)
                            .and_then(|(source, data)| add(&data, other).map(|()| (other, source)))
                    })),
                    // A stream has only the rest of the batch at hand.
                    None => Box::new((at + 1..plan.rows.len()).chain(0..at).map(|next| {
                        let other = plan.rows[next];
                        plan.with_sample(next, reading, &self.meter, |data| add(data, other))
                            .flatten()
                            .map(|()| (other, 0))
                    })),
                };
            let found =
                attempts.find(|attempt| !matches!(attempt, Err(error) if error.kind() == Kind::Sample));
            let (other, source) = found
                .ok_or_else(|| error!(Data, "{fault}; and no good sample was found to take its place"))??;
            replaced.push((at, fault, Row { pad: true, ..other }, source));
        }
        Ok(Done { sheet, replaced, bytes, storage: reading.settle(&self.meter), total: start.elapsed() })
    }

    /// The source and bytes of a sample that was not planned.
    pub fn read(&self, row: Row) -> Result<(u32, Vec<u8>)> {
        let Course::Indexed(dataset, _) = self.course else { unreachable!("a stream has no substitutes") };
        interrupt::check()?;
        let place = dataset.locate(row.epoch, row.sample);
        Ok((place.source, dataset.read(place, &self.meter)?))
    }

    /// The batch, and the share of the time on it that went to storage.
    pub fn finish(&self, plan: &Plan, done: Vec<Done>) -> Result<(Batch, f64)> {
        let (mut rows, mut sources, mut skipped) = (plan.rows.clone(), plan.sources.clone(), Vec::new());
        let (mut sheets, mut bytes, mut storage, mut total) = (Vec::new(), 0, Duration::ZERO, Duration::ZERO);
        for task in done {
            for (at, fault, row, source) in task.replaced {
                // A row that only fills the batch has been counted in its own turn.
                skipped.extend((!rows[at].pad).then_some(fault));
                (rows[at], sources[at]) = (row, source);
            }
            sheets.push(task.sheet);
            (bytes, storage, total) = (bytes + task.bytes, storage + task.storage, total + task.total);
        }
        let located = |error: Error| {
            error.at(format_args!("the batch that begins in {}", self.course.shard_of(rows[0])))
        };
        let Decoded { keys, columns } = self.decoder.finish(sheets, &self.ring).map_err(located)?;
        let batch = Batch {
            at: plan.at,
            after: plan.after,
            rows,
            sources,
            keys,
            columns,
            skipped,
            bytes,
            storage_wait: Duration::ZERO,
        };
        Ok((batch, storage.div_duration_f64(total.max(Duration::from_nanos(1))).min(1.0)))
    }
}
