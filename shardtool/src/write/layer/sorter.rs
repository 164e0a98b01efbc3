//! Sorts more records than fit in memory: sorted runs go to a temporary file, and are then merged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub type Record = [u64; 4];

/// 16 MiB of records.
pub const RUN_RECORDS: usize = 1 << 19;
/// 32 KiB of each run are held while merging.
const READ_RECORDS: u64 = 1 << 10;
const RECORD_BYTES: u64 = size_of::<Record>() as u64;

pub struct Sorter {
    file: File,
    run_records: usize,
    open: Vec<Record>,
    /// Counted in records.
    runs: Vec<Range<u64>>,
}

pub struct Sorted {
    file: File,
    runs: Vec<Run>,
    /// The next record of each run, and the run's number.
    heads: BinaryHeap<Reverse<(Record, usize)>>,
}

struct Run {
    unread: Range<u64>,
    held: std::vec::IntoIter<Record>,
}

impl Sorter {
    pub fn new(file: File, run_records: usize) -> Self {
        Self { file, run_records, open: Vec::new(), runs: Vec::new() }
    }

    pub fn push(&mut self, record: Record) -> io::Result<()> {
        self.open.push(record);
        if self.open.len() < self.run_records { Ok(()) } else { self.end_run() }
    }

    fn end_run(&mut self) -> io::Result<()> {
        self.open.sort_unstable();
        self.file.write_all(bytemuck::cast_slice(&self.open))?;
        let start = self.runs.last().map_or(0, |run| run.end);
        self.runs.push(start..start + self.open.len() as u64);
        self.open.clear();
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<Sorted> {
        self.end_run()?;
        let runs = self.runs.into_iter().map(|unread| Run { unread, held: Vec::new().into_iter() });
        let mut sorted = Sorted { file: self.file, runs: runs.collect(), heads: BinaryHeap::new() };
        (0..sorted.runs.len()).try_for_each(|run| sorted.advance(run))?;
        Ok(sorted)
    }
}

impl Sorted {
    fn advance(&mut self, number: usize) -> io::Result<()> {
        let run = &mut self.runs[number];
        if run.held.len() == 0 {
            let count = READ_RECORDS.min(run.unread.end - run.unread.start);
            let mut records = vec![Record::default(); count as usize];
            self.file
                .read_exact_at(bytemuck::cast_slice_mut(&mut records), run.unread.start * RECORD_BYTES)?;
            run.unread.start += count;
            run.held = records.into_iter();
        }
        self.heads.extend(run.held.next().map(|record| Reverse((record, number))));
        Ok(())
    }

    /// Takes the least record that is left, if it passes the test.
    pub fn next_if(&mut self, test: impl FnOnce(&Record) -> bool) -> io::Result<Option<Record>> {
        let Some(&Reverse((record, run))) = self.heads.peek().filter(|head| test(&head.0.0)) else {
            return Ok(None);
        };
        self.heads.pop();
        self.advance(run).map(|()| Some(record))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_back_in_order_whatever_the_runs() {
        let mut random = fastrand::Rng::with_seed(1);
        for (count, run_records) in [(0, 4), (8, 4), (5000, 7), (5000, 2049)] {
            let mut records: Vec<Record> =
                (0..count).map(|_| [random.u64(..50), random.u64(..), 0, 1]).collect();
            let mut sorter = Sorter::new(tempfile::tempfile().unwrap(), run_records);
            records.iter().for_each(|&record| sorter.push(record).unwrap());
            let mut sorted = sorter.finish().unwrap();
            records.sort_unstable();
            assert_eq!(std::iter::from_fn(|| sorted.next_if(|_| true).unwrap()).collect::<Vec<_>>(), records);
        }
    }
}
