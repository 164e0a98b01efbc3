//! Small samples of warm files that may not be mapped, such as those of a network mount, read several at a time.
//!
//! A system call costs more than copying a few KB, so each run of neighbouring samples that a window needs
//! is read with one. The first thread to need a sample reads its whole bundle of runs, and checks them while
//! they are in the CPU's cache. If anything is wrong, each sample is read by itself and gives its own error.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use foldhash::{HashMap, HashMapExt};
use loader_base::pool::{Buffer, Pool};
use loader_format::crc32c;

use super::Route;
use super::files::ShardFile;
use crate::plan::ShardRange;

/// Larger samples gain less from a shared call than they lose by leaving the CPU's cache.
pub(crate) const MAX_MEAN_SIZE: u64 = 12 << 10;
const MAX_SAMPLE_SIZE: u64 = 4 * MAX_MEAN_SIZE;
/// A window is long enough for runs of about this size. Longer ones gain no more than they cost in memory.
pub(crate) const USUAL_RUN_BYTES: u64 = 32 << 10;
const MAX_RUN_BYTES: u32 = 64 << 10;
const BUNDLE_BYTES: u32 = 256 << 10;
/// About the most runs that are open at once.
const OPEN_RUNS: usize = 4096;

/// A sample's checksum. Those of a run form a linked list.
struct Check {
    length: u32,
    crc: u32,
    next: Option<u32>,
}

/// Samples that follow each other in a shard.
struct Run {
    shard: u32,
    offset: u64,
    length: u32,
    first_check: u32,
    last_check: u32,
    /// `None` for a lone sample, which is read by itself.
    place: Option<BundleOffset>,
}

#[derive(Clone, Copy)]
struct BundleOffset {
    bundle: u32,
    offset: u32,
}

struct Bundle {
    runs: Range<usize>,
    size: u32,
    /// `None` inside if it could not be read, or was wrong.
    bytes: OnceLock<Option<Buffer>>,
}

pub enum BundleState<'a> {
    Unread,
    Checked(&'a [u8]),
    Failed,
}

/// Where in its run a read of the window is.
struct RunMember {
    read: usize,
    run: usize,
    offset: u32,
    length: u32,
}

/// One window's bundles, which are freed together.
#[derive(Default)]
pub struct Bundles {
    pool: Pool,
    checks: Vec<Check>,
    runs: Vec<Run>,
    bundles: Vec<Bundle>,
}

impl Bundles {
    /// Bundles up to `limit` bytes of these reads, each with its place in `routes`.
    pub fn plan<'a>(
        reads: impl Iterator<Item = (usize, &'a ShardRange)>,
        routes: &mut [Route],
        files: &[Option<Arc<ShardFile>>],
        pool: Pool,
        limit: u64,
    ) -> Self {
        let mut planned = Self { pool, checks: Vec::with_capacity(routes.len()), ..Self::default() };
        let is_open = |range: &ShardRange| {
            files[range.shard as usize].as_deref().and_then(ShardFile::descriptor).is_some()
        };
        let members = planned.find_runs(reads.filter(|(_, range)| is_open(range)), limit);
        planned.group_runs();
        for member in members {
            if let Some(BundleOffset { bundle, offset }) = planned.runs[member.run].place {
                routes[member.read] =
                    Route::Bundled { bundle, offset: offset + member.offset, length: member.length };
            }
        }
        planned
    }

    fn find_runs<'a>(
        &mut self,
        reads: impl Iterator<Item = (usize, &'a ShardRange)>,
        mut limit: u64,
    ) -> Vec<RunMember> {
        let mut members = Vec::with_capacity(self.checks.capacity());
        let mut runs_by_end = HashMap::<(u32, u64), usize>::with_capacity(OPEN_RUNS);
        for (read, &ShardRange { shard, entry, .. }) in reads {
            if entry.length > limit.min(MAX_SAMPLE_SIZE) {
                continue;
            }
            limit -= entry.length;
            let check = self.checks.len() as u32;
            self.checks.push(Check { length: entry.length as u32, crc: entry.crc, next: None });

            let before = runs_by_end.remove(&(shard, entry.offset));
            let number = match before.filter(|&run| self.runs[run].length < MAX_RUN_BYTES) {
                Some(run) => {
                    self.checks[self.runs[run].last_check as usize].next = Some(check);
                    run
                }
                None => {
                    let offset = entry.offset;
                    self.runs.push(Run {
                        shard,
                        offset,
                        length: 0,
                        first_check: check,
                        last_check: check,
                        place: None,
                    });
                    self.runs.len() - 1
                }
            };
            let run = &mut self.runs[number];
            members.push(RunMember { read, run: number, offset: run.length, length: entry.length as u32 });
            run.last_check = check;
            run.length += entry.length as u32;
            runs_by_end.insert((shard, entry.range().end), number);
        }
        members
    }

    /// Runs are in the order of their first need, so those of a bundle are needed at about the same time.
    fn group_runs(&mut self) {
        let of_several =
            self.runs.iter_mut().enumerate().filter(|(_, run)| run.first_check != run.last_check);
        for (number, run) in of_several {
            if self.bundles.last().is_none_or(|bundle| bundle.size >= BUNDLE_BYTES) {
                self.bundles.push(Bundle { runs: number..number, size: 0, bytes: OnceLock::new() });
            }
            let last = self.bundles.len() - 1;
            let bundle = &mut self.bundles[last];
            run.place = Some(BundleOffset { bundle: last as u32, offset: bundle.size });
            bundle.runs.end = number + 1;
            bundle.size += run.length;
        }
    }

    #[inline]
    pub fn state(&self, bundle: u32) -> BundleState<'_> {
        match self.bundles[bundle as usize].bytes.get() {
            None => BundleState::Unread,
            Some(Some(bytes)) => BundleState::Checked(bytes),
            Some(None) => BundleState::Failed,
        }
    }

    /// Reads a bundle unless another thread does, and gives the calls and bytes that this took.
    pub fn read(&self, bundle: u32, files: &[Option<Arc<ShardFile>>]) -> (u64, u64) {
        let bundle = &self.bundles[bundle as usize];
        let mut calls = 0;
        let mut total = 0;
        bundle.bytes.get_or_init(|| {
            let mut buffer = self.pool.take(bundle.size.into()).ok()?;
            for run in &self.runs[bundle.runs.clone()] {
                let Some(place) = run.place else { continue };
                let bytes = &mut buffer[place.offset as usize..][..run.length as usize];
                files[run.shard as usize].as_ref()?.descriptor()?.read_exact_at(bytes, run.offset).ok()?;
                calls += 1;
                total += u64::from(run.length);
                self.is_intact(run, bytes).then_some(())?;
            }
            Some(buffer)
        });
        (calls, total)
    }

    fn is_intact(&self, run: &Run, mut bytes: &[u8]) -> bool {
        let check = |number: u32| &self.checks[number as usize];
        let mut checks = std::iter::successors(Some(check(run.first_check)), |it| it.next.map(check));
        checks.all(|it| bytes.split_off(..it.length as usize).is_some_and(|sample| crc32c(sample) == it.crc))
    }
}
