//! Sorts more records than fit in memory: sorted runs go to a temporary file, and are then merged.

use std::fs::File;
use std::io::{self, Write};
use std::iter::Peekable;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use itertools::Itertools;

pub type Record = [u64; 4];

/// This many records take 16 MiB.
pub(crate) const RUN_RECORDS: usize = 1 << 19;
/// While merging, this many records of each run are held, which is 32 KiB.
const READ_RECORDS: u64 = 1 << 10;
const RECORD_BYTES: u64 = size_of::<Record>() as u64;

pub struct Sorter {
    file: File,
    run_records: usize,
    open: Vec<Record>,
    /// The position of each sorted run in the file, counted in records.
    runs: Vec<Range<u64>>,
}

pub struct Sorted(Peekable<Box<dyn Iterator<Item = io::Result<Record>> + Send>>);

fn read_run(file: Arc<File>, run: Range<u64>) -> impl Iterator<Item = io::Result<Record>> {
    let read = move |start: u64| {
        let mut records = vec![Record::default(); READ_RECORDS.min(run.end - start) as usize];
        file.read_exact_at(bytemuck::cast_slice_mut(&mut records), start * RECORD_BYTES).map(|()| records)
    };
    run.step_by(READ_RECORDS as usize).map(read).flatten_ok()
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
        let file = Arc::new(self.file);
        let runs = self.runs.into_iter().map(|run| read_run(file.clone(), run));
        // An error sorts before every record.
        let merged = runs.kmerge_by(|one, other| one.as_ref().ok() < other.as_ref().ok());
        Ok(Sorted((Box::new(merged) as Box<dyn Iterator<Item = _> + Send>).peekable()))
    }
}

impl Sorted {
    /// Takes the least record that is left, if it passes the test.
    pub fn next_if(&mut self, test: impl FnOnce(&Record) -> bool) -> io::Result<Option<Record>> {
        self.0.next_if(|next| next.as_ref().map_or(true, test)).transpose()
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
