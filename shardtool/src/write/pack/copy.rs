//! Carries out a plan: many threads read files into blocks, and one writes the blocks in order.

use std::fs;
use std::io::{BufRead, Read};
use std::ops::Range;

use loader_base::progress::Progress;
use loader_base::sync::Mutex;
use loader_base::{Error, Kind, Result, error, interrupt, parallel, process, text};
use loader_format::describe::SampleScan;
use loader_format::in_place::Placement;
use loader_format::index::{Entry, IndexedShard};
use loader_format::{Crc, name, tar};

use super::formats::spool::Spool;
use super::input::Input;
use super::members::{copy_file, probe, transcoded};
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
    scratch: &Spool,
    options: &Options,
    packed: &mut Packed,
    progress: &dyn Progress,
) -> Result<Vec<IndexedShard>> {
    let shards = shards.map_or_else(|| (0..plan.shards.len()).collect(), <[usize]>::to_vec);
    let (threads, most) = match plan.input.is_remote() {
        _ if options.transcode.is_some() => (process::cores(), 1),
        false => (parallel::io_threads(), usize::MAX),
        true => (REMOTE_THREADS, REMOTE_BLOCK_SAMPLES),
    };
    // Fresh memory for each block would cost more in page faults than filling it does.
    let spare = Mutex::new(Vec::<Vec<u8>>::new());
    let read = |(number, range): (usize, Range<usize>)| {
        let (samples, mut block, mut faults) = (&plan.samples[range.clone()], Block::default(), Vec::new());
        // A block has only one sample if videos are transcoded.
        let videos = match transcoded(&plan.input, plan.files(&samples[0]), options.transcode, scratch) {
            Ok(videos) => videos,
            Err(fault) if is_about_a_file(&fault, &plan.input) => {
                return Ok((number, range, block, None, vec![fault]));
            }
            Err(error) => return Err(error),
        };
        if samples[0].length <= LARGE {
            let size = samples.iter().map(|sample| sample.length).sum::<u64>().max(BLOCK) + 1;
            let reused = spare.lock().pop().filter(|bytes| bytes.capacity() as u64 >= size);
            block.bytes = reused.map_or_else(|| loader_base::ring::reserved(size), Ok)?;
            for sample in samples {
                match copy_sample(plan, sample, &videos, options, &mut block)
                    .and_then(|()| block.end_sample(&options.columns))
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
        Ok((number, range, block, Some(videos), faults))
    };
    let (mut open, mut finished) = (None, Vec::new());
    let jobs = shards.into_iter().flat_map(|number| {
        let samples = plan.shards[number].samples.clone();
        blocks(&plan.samples, samples, |sample| sample.length, most).map(move |range| (number, range))
    });
    parallel::ordered(jobs, threads, read, |(number, range, mut block, videos, faults)| {
        packed.skip(faults, options)?;
        let mut shard = open.take().map_or_else(|| create(number), Ok)?;
        let first = &plan.samples[range.start];
        if first.length <= LARGE || videos.is_none() {
            shard.append(&block)?;
            progress.advance(block.bytes.len() as u64);
            block.bytes.clear();
            spare.lock().push(block.bytes);
        } else if let Some(fault) = plan.files(first).iter().find_map(|file| probe(&plan.input, file).err()) {
            packed.skip(vec![fault], options)?;
        } else {
            let mut direct = Direct::new(&mut shard, &options.columns, progress);
            copy_sample(plan, first, &videos.unwrap_or_default(), options, &mut direct)?;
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
    fn drain(&mut self, from: &mut impl Read, failed: impl Fn(std::io::Error) -> Error) -> Result<u64> {
        let (mut from, mut total) = (std::io::BufReader::with_capacity(BLOCK as usize, from), 0);
        while let piece @ [_, ..] = from.fill_buf().map_err(&failed)? {
            let count = piece.len();
            self.put(piece)?;
            from.consume(count);
            total += count as u64;
        }
        Ok(total)
    }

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
}

/// `videos` has the bytes that stand in for each file that was transcoded.
fn copy_sample(
    plan: &Plan,
    sample: &PlannedSample,
    videos: &[Option<fs::File>],
    options: &Options,
    sink: &mut impl Sink,
) -> Result<()> {
    let failed = |cause| Error::io("read", "a transcoded video", cause);
    for (at, file) in plan.files(sample).iter().enumerate() {
        let video = videos.get(at).and_then(Option::as_ref);
        let size = video.map_or(Ok(file.size), |it| it.metadata().map(|it| it.len())).map_err(failed)?;
        sink.begin_member(&file.member_name(), size)?;
        match video {
            Some(mut video) => sink.drain(&mut video, failed).map(drop)?,
            None => copy_file(&plan.input, file, options.in_place, sink)?,
        }
        sink.put(tar::padding(size))?;
    }
    for (name, data) in plan.added(sample) {
        sink.begin_member(&name, data.len() as u64)?;
        sink.put(data)?;
        sink.put(tar::padding(data.len() as u64))?;
    }
    Ok(())
}
