//! Gives a decoding thread the bytes of one row after another.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use loader_base::ring::{self, Ring, Slot};
use loader_base::stats::Meter;
use loader_base::{Error, Result};
use loader_format::sample::SampleBytes;

use super::FetchedBatch;
use super::reader::{BatchRead, Reader};
use crate::dataset::members::WantedMember;
use crate::plan::{MemberNames, Read};

/// A read of this size goes into a slot of the ring, which takes it back at once. Buffers of the threads'
/// own would each stay that large.
pub const LARGE_ROW: u64 = 8 << 20;
/// The row that is this far ahead is brought into the CPU's cache.
const PREFETCH_DISTANCE: usize = 2;

/// One thread's buffers and counts.
pub struct RowReader {
    reader: Reader,
    room: Room,
}

struct Room {
    ring: Arc<Ring>,
    buffer: Vec<u8>,
}

/// A row whose reads are members. They are numbered as the plan's choice wants them.
pub struct MemberRow<'a> {
    rows: &'a mut RowReader,
    batch: &'a FetchedBatch,
    names: &'a MemberNames,
    key: &'a [u8],
    first_read: usize,
    /// Why a member could not be read. It names its own place, which an error of a field does not.
    failure: Option<Error>,
}

impl Room {
    /// A large one is kept in `large`.
    #[inline]
    fn take<'a>(&'a mut self, bytes: u64, large: &'a mut Option<Slot>) -> Result<&'a mut [u8]> {
        match bytes >= LARGE_ROW {
            true => Ok(large.insert(self.ring.take(bytes as usize)?).bytes_mut()),
            false => ring::scratch(&mut self.buffer, bytes as usize),
        }
    }
}

fn whole_reads(batch: &FetchedBatch, numbers: Range<usize>) -> impl Iterator<Item = BatchRead<'_>> {
    numbers.map(move |number| BatchRead { batch, number, key: None })
}

/// The reads of a row. It also prefetches a later row.
#[inline]
fn begin_row(batch: &FetchedBatch, row: usize) -> Range<usize> {
    let later = row + PREFETCH_DISTANCE;
    if later < batch.plan.rows.len() {
        whole_reads(batch, batch.plan.reads_of(later..later + 1)).for_each(BatchRead::prefetch);
    }
    batch.plan.reads_of(row..row + 1)
}

impl RowReader {
    pub fn new(ring: Arc<Ring>, meter: Arc<Meter>) -> Self {
        Self { reader: Reader::new(meter), room: Room { ring, buffer: Vec::new() } }
    }

    /// Ends a task: reports its reads, and gives the time that went to storage.
    pub fn report(&mut self) -> Duration {
        self.reader.report()
    }

    /// Hands `take` a row of whole samples, once they have come and their checksums are right.
    pub fn with_sample<T>(
        &mut self,
        batch: &FetchedBatch,
        row: usize,
        take: impl FnOnce(SampleBytes<'_>) -> T,
    ) -> Result<T> {
        let Self { reader, room } = self;
        let numbers = begin_row(batch, row);
        let size =
            whole_reads(batch, numbers.clone()).map(|read| reader.room_for(read)).sum::<Result<u64>>()?;
        let mut large = None;
        let mut room = room.take(size, &mut large)?;
        let mut parts = whole_reads(batch, numbers.clone()).map(|read| reader.checked(read, &mut room));
        if numbers.len() == 1 {
            return Ok(take(SampleBytes::Tar(&parts.next().expect("there is one")?)));
        }
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let parts: Vec<&[u8]> = parts.iter().map(AsRef::as_ref).collect();
        Ok(take(SampleBytes::Layered(&parts)))
    }

    /// A row of a plan that has these names.
    #[inline]
    pub fn members<'a>(
        &'a mut self,
        batch: &'a FetchedBatch,
        names: &'a MemberNames,
        row: usize,
    ) -> Result<MemberRow<'a>> {
        let first_read = begin_row(batch, row).start;
        if let Read::Failed(error) = &batch.plan.reads[first_read] {
            return Err(Error::clone(error));
        }
        Ok(MemberRow { rows: self, batch, names, key: names.key(row), first_read, failure: None })
    }
}

impl<'a> MemberRow<'a> {
    pub fn key(&self) -> &'a [u8] {
        self.key
    }

    fn wanted(&self) -> &'a [WantedMember] {
        &self.names.choice.wanted
    }

    pub fn count(&self) -> usize {
        self.wanted().len()
    }

    /// The member's extension, unless the sample lacks it.
    #[inline]
    pub fn extension(&self, member: usize) -> Option<&'a str> {
        Some(&self.wanted()[member].extensions[self.names.extension(self.first_read + member)?])
    }

    #[inline]
    pub fn lacks_a_required_member(&self) -> bool {
        (0..self.count()).any(|member| self.wanted()[member].is_required && self.extension(member).is_none())
    }

    #[inline]
    fn read(&self, member: usize) -> BatchRead<'a> {
        BatchRead { batch: self.batch, number: self.first_read + member, key: Some(self.key) }
    }

    #[inline]
    pub fn length(&self, member: usize) -> u64 {
        self.read(member).length()
    }

    /// The bytes of all its members.
    #[inline]
    pub fn size(&self) -> u64 {
        (0..self.count()).map(|member| self.length(member)).sum()
    }

    /// Moves a member to `out`, which has its length, and checks it there.
    #[inline]
    pub fn copy(&mut self, member: usize, out: &mut [u8]) -> Result<()> {
        let read = self.read(member);
        self.rows.reader.copy(read, out).inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// Hands `take` a member, once it has come and its checksum is right.
    #[inline]
    pub fn with_member<T>(&mut self, member: usize, take: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let read = self.read(member);
        let RowReader { reader, room } = self.rows;
        let mut large = None;
        let room = reader.room_for(read).and_then(|size| room.take(size, &mut large));
        let bytes = room.and_then(|mut room| reader.checked(read, &mut room));
        take(&bytes.inspect_err(|error| self.failure = Some(error.clone()))?)
    }

    pub fn into_failure(self) -> Option<Error> {
        self.failure
    }
}
