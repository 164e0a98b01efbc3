//! Carries out a plan: many threads read files into blocks, and one writes the blocks in order.

use std::fs;
use std::io::{BufRead, Read};
use std::ops::Range;
use std::sync::Arc;

use loader_base::progress::Progress;
use loader_base::sync::Mutex;
use loader_base::{Error, Kind, Result, error, interrupt, parallel, text};
use loader_format::describe::SampleScan;
use loader_format::in_place::Placement;
use loader_format::index::{Entry, IndexedShard};
use loader_format::{Crc, name, tar};
use loader_store::{Reader, local};

use super::formats::spool::Spooled;
use super::input::{File, Input, Origin};
use super::plan::{Plan, PlannedSample};
use super::{Options, Packed};
use crate::write::shard::{Block, ShardFile};

/// A block of this size is still in the CPU's cache when it is written.
pub const BLOCK: u64 = 1 << 20;
/// A sample over this size is copied piece by piece, and never held whole.
pub(crate) const LARGE: u64 = 16 << 20;
/// Each remote file is a round trip, so many are read at once.
const REMOTE_THREADS: usize = 48;
const REMOTE_BLOCK_SAMPLES: usize = 8;

/// Writes the shards of the plan that have these numbers, or all of them if `shards` is `None`.
pub fn write(
    plan: &Plan,
    shards: Option<&[usize]>,
    create: &dyn Fn(usize) -> Result<ShardFile>,
    options: &Options,
    packed: &mut Packed,
    progress: &dyn Progress,
) -> Result<Vec<IndexedShard>> {
    let shards = shards.map_or_else(|| (0..plan.shards.len()).collect(), <[usize]>::to_vec);
    let (threads, most) = match plan.input.is_remote() {
        false => (parallel::io_threads(), usize::MAX),
        true => (REMOTE_THREADS, REMOTE_BLOCK_SAMPLES),
    };
    // Fresh memory for each block would cost more in page faults than filling it does.
    let spare = Mutex::new(Vec::<Vec<u8>>::new());
    let read = |(number, range): (usize, Range<usize>)| {
        let (samples, mut block, mut faults) = (&plan.samples[range.clone()], Block::default(), Vec::new());
        if samples[0].length <= LARGE {
            let size = samples.iter().map(|sample| sample.length).sum::<u64>().max(BLOCK) + 1;
            let reused = spare.lock().pop().filter(|bytes| bytes.capacity() as u64 >= size);
            block.bytes = reused.map_or_else(|| loader_base::ring::reserved(size), Ok)?;
            for sample in samples {
                match copy_sample(plan, sample, &mut block).and_then(|()| block.end_sample(&options.columns))
                {
                    Ok(()) => {}
                    Err(fault) if is_about_a_file(&fault, &plan.input) => {
                        block.abandon_sample();
                        faults.push(fault);
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok((number, range, block, faults))
    };
    let (mut open, mut finished) = (None, Vec::new());
    let jobs = shards.into_iter().flat_map(|number| {
        let samples = plan.shards[number].samples.clone();
        blocks(&plan.samples, samples, |sample| sample.length, most).map(move |range| (number, range))
    });
    parallel::ordered(jobs, threads, read, |(number, range, mut block, faults)| {
        packed.skip(faults, options)?;
        let mut shard = open.take().map_or_else(|| create(number), Ok)?;
        let first = &plan.samples[range.start];
        if first.length <= LARGE {
            shard.append(&block)?;
            progress.advance(block.bytes.len() as u64);
            block.bytes.clear();
            spare.lock().push(block.bytes);
        } else if let Some(fault) = plan.files(first).iter().find_map(|file| probe(&plan.input, file).err()) {
            packed.skip(vec![fault], options)?;
        } else {
            let mut direct = Direct::new(&mut shard, &options.columns, progress);
            copy_sample(plan, first, &mut direct)?;
            direct.end_sample()?;
        }
        match range.end == plan.shards[number].samples.end {
            true => finished.push(shard.finish()?),
            false => open = Some(shard),
        }
        Ok(())
    })?;
    Ok(finished)
}

/// Returns whether an error concerns only one file. A store that denies one file has more likely stopped taking the
/// credentials.
fn is_about_a_file(error: &Error, input: &Input) -> bool {
    matches!(error.kind(), Kind::Data | Kind::NotFound)
        || (error.kind() == Kind::Denied && !input.is_remote())
}

/// Cuts a range of `samples` into blocks of at most `most` samples. A sample over [`BLOCK`] bytes is alone.
pub(crate) fn blocks<T>(
    samples: &[T],
    mut left: Range<usize>,
    length: impl Fn(&T) -> u64,
    most: usize,
) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = left.next()?;
        let mut size = length(&samples[start]);
        while !left.is_empty() && left.start - start < most && size + length(&samples[left.start]) <= BLOCK {
            size += length(&samples[left.next()?]);
        }
        Some(start..left.start)
    })
}

/// Where a sample's bytes go.
pub trait Sink {
    fn begin_member(&mut self, name: &[u8], size: u64) -> Result<()>;

    /// Adds bytes, of which `placements` say where they are in their source.
    fn put_placed(&mut self, bytes: &[u8], placements: &[Placement]) -> Result<()>;

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.put_placed(bytes, &[])
    }

    /// Copies all of `from`, and says how much that was.
    fn drain(&mut self, from: &mut impl Read, failed: impl Fn(std::io::Error) -> Error) -> Result<u64>;

    /// Copies a file that should have `size` bytes, and says how many were copied.
    fn file(&mut self, file: &fs::File, size: u64, failed: impl Fn(std::io::Error) -> Error) -> Result<u64> {
        self.drain(&mut file.take(size), failed)
    }
}

impl Sink for Block {
    fn begin_member(&mut self, name: &[u8], size: u64) -> Result<()> {
        tar::write_header(&mut self.bytes, name, size);
        Ok(())
    }

    fn put_placed(&mut self, bytes: &[u8], placements: &[Placement]) -> Result<()> {
        Placement::append(&mut self.placements, self.bytes.len() as u64, placements);
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn drain(&mut self, from: &mut impl Read, failed: impl Fn(std::io::Error) -> Error) -> Result<u64> {
        from.read_to_end(&mut self.bytes).map(|count| count as u64).map_err(failed)
    }

    /// Appends a file of a known size. `read_to_end` would make several small reads to find that size.
    fn file(&mut self, file: &fs::File, size: u64, failed: impl Fn(std::io::Error) -> Error) -> Result<u64> {
        let start = self.bytes.len();
        while ((self.bytes.len() - start) as u64) < size {
            match rustix::io::read(file, rustix::buffer::spare_capacity(&mut self.bytes)) {
                Ok(0) => break,
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(cause) => return Err(failed(cause.into())),
            }
        }
        Ok((self.bytes.len() - start) as u64)
    }
}

/// Writes one large sample straight to its shard.
pub struct Direct<'a> {
    shard: &'a mut ShardFile,
    start: u64,
    key: Vec<u8>,
    crc: Crc,
    scan: SampleScan,
    columns: &'a [String],
    progress: &'a dyn Progress,
}

impl<'a> Direct<'a> {
    pub fn new(shard: &'a mut ShardFile, columns: &'a [String], progress: &'a dyn Progress) -> Self {
        let (start, crc, scan) = (shard.size(), Crc::default(), SampleScan::default());
        Self { shard, start, key: Vec::new(), crc, scan, columns, progress }
    }

    pub(crate) fn end_sample(mut self) -> Result<()> {
        let entry =
            Entry { offset: self.start, length: self.shard.size() - self.start, crc: self.crc.value() };
        self.shard.end_sample(&self.scan.finish(self.key, entry, self.columns)?)
    }
}

impl Sink for Direct<'_> {
    fn begin_member(&mut self, name: &[u8], size: u64) -> Result<()> {
        let mut header = Vec::new();
        tar::write_header(&mut header, name, size);
        self.put(&header)?;
        let dot = name::split(name)
            .ok_or_else(|| error!(Data, "readers would pass over {}; rename its file", text::name(name)))?;
        self.key = name[..dot].into();
        let offset = self.shard.size() - self.start;
        self.scan.begin_member(name::extension(&name[dot + 1..]), offset, size, self.columns);
        Ok(())
    }

    fn put_placed(&mut self, bytes: &[u8], placements: &[Placement]) -> Result<()> {
        interrupt::check()?;
        self.crc.update(bytes);
        self.scan.update(bytes);
        self.progress.advance(bytes.len() as u64);
        self.shard.write(bytes, placements)
    }

    fn drain(&mut self, from: &mut impl Read, failed: impl Fn(std::io::Error) -> Error) -> Result<u64> {
        let (mut from, start) = (std::io::BufReader::with_capacity(BLOCK as usize, from), self.shard.size());
        while let piece @ [_, ..] = from.fill_buf().map_err(&failed)? {
            let count = piece.len();
            self.put(piece)?;
            from.consume(count);
        }
        Ok(self.shard.size() - start)
    }
}

fn copy_sample(plan: &Plan, sample: &PlannedSample, sink: &mut impl Sink) -> Result<()> {
    for file in plan.files(sample) {
        sink.begin_member(&file.member_name(), file.size)?;
        copy_file(&plan.input, file, sink)?;
        sink.put(tar::padding(file.size))?;
    }
    for (name, data) in plan.added(sample) {
        sink.begin_member(&name, data.len() as u64)?;
        sink.put(data)?;
        sink.put(tar::padding(data.len() as u64))?;
    }
    Ok(())
}

pub(crate) fn changed_while_packing(file: impl std::fmt::Display) -> Error {
    error!(Data, "{file} changed while it was being packed; run the command again once nothing writes to it")
}

/// Finds the faults of a large file that can be found before any of it is written.
fn probe(input: &Input, file: &File) -> Result<()> {
    if let (Some(root), Origin::Loose { changed }) = (input.root.path(), file.origin) {
        let path = local::under(root, &file.name);
        let now = local::open(&path)?.1;
        if (now.len(), local::changed(&now)) != (file.size, changed) {
            return Err(changed_while_packing(path.display()));
        }
    }
    Ok(())
}

pub(crate) fn read_spooled(spool: &Spooled, range: Range<u64>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    local::read_at(&spool.file, "the temporary file".as_ref(), &mut bytes, range.start)?;
    Ok(bytes)
}

pub(crate) fn copy_spooled(spool: &Spooled, range: Range<u64>, sink: &mut impl Sink) -> Result<()> {
    range.clone().step_by(BLOCK as usize).try_for_each(|start| {
        let piece = start..range.end.min(start + BLOCK);
        sink.put_placed(&read_spooled(spool, piece.clone())?, &Placement::within(&spool.placements, piece))
    })
}

fn copy_file(input: &Input, file: &File, sink: &mut impl Sink) -> Result<()> {
    let unchanged = match (file.origin, input.root.path()) {
        (Origin::Loose { changed }, Some(root)) => {
            let path = local::under(root, &file.name);
            let failed = |cause| Error::io("read", path.display(), cause);
            let opened = local::open_any(&path)?;
            let count = sink.file(&opened, file.size, failed)?;
            let now = opened.metadata().map_err(failed)?;
            (count, now.len(), local::changed(&now)) == (file.size, file.size, changed)
        }
        (Origin::Loose { .. }, None) if file.size <= LARGE => {
            let bytes = input.root.join(&file.name).read(2 * LARGE)?;
            sink.put(&bytes)?;
            bytes.len() as u64 == file.size
        }
        (Origin::Loose { .. }, None) => {
            let location = input.root.join(&file.name);
            sink.drain(&mut Reader::open(&location)?, |cause| Error::io("read", &location, cause))?
                == file.size
        }
        (Origin::Spooled { offset }, _) => {
            let spool = input.spool.as_ref().expect("spooled files have a spool");
            copy_spooled(spool, offset..offset + file.size, sink)?;
            true
        }
        (Origin::Streamed { .. }, _) => {
            return Err(error!(Internal, "a streamed member has not been spooled"));
        }
        (Origin::Inside { container, offset }, _) => {
            let (container, meter) = (&input.containers[container as usize], Arc::default());
            for start in (offset..offset + file.size).step_by(LARGE as usize) {
                let end = (start + LARGE).min(offset + file.size);
                sink.put(&container.object.read_blocking(start..end, &meter)?)?;
            }
            let location = &container.object.location;
            location.path().is_none() || location.version()? == container.changed
        }
    };
    if !unchanged {
        return Err(changed_while_packing(format_args!("{} in {}", text::name(&file.name), input.root)));
    }
    Ok(())
}
