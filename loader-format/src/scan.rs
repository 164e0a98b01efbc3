//! Reads a whole tar in sequence: its entries, and the samples that they form.

use std::io::{self, BufRead};

use foldhash::HashMap;
use loader_base::pool::{Buffer, Pool};
use loader_base::{Error, Result, ensure, error, interrupt, text};
use xxhash_rust::xxh3::xxh3_128;

use super::describe::{DescribedSample, SampleScan};
use super::index::Entry as IndexEntry;
use super::tar::{BLOCK, Header, Overrides, Type, padded};
use super::{Crc, name};

const CUT: &str = "the file was cut short, so copy or download it again";

/// An entry whose headers have been read.
pub struct Found {
    pub entry_type: Type,
    pub name: Vec<u8>,
    pub link: Vec<u8>,
    pub size: u64,
    /// The offset of its first header.
    pub start: u64,
    /// Whether an end marker came before it, as in tars joined by `cat`.
    pub follows_end: bool,
}

/// Walks the entries of a tar, or of several joined ones.
pub struct Walker<R> {
    input: R,
    offset: u64,
    /// The headers of the latest entry, as they stand in the tar.
    headers: Vec<u8>,
    ended: bool,
}

impl<R: BufRead> Walker<R> {
    pub fn new(input: R) -> Self {
        Self { input, offset: 0, headers: Vec::new(), ended: false }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Hands `take` up to `count` bytes, and says how many there were.
    fn pass(&mut self, count: u64, mut take: impl FnMut(&[u8])) -> Result<u64> {
        let mut left = count;
        while left > 0 {
            let ready = match self.input.fill_buf() {
                Ok([]) => break,
                Ok(ready) => ready,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                Err(cause) => return Err(read_error(self.offset, cause)),
            };
            let length = left.min(ready.len() as u64);
            take(&ready[..length as usize]);
            self.input.consume(length as usize);
            if (self.offset + length) >> 22 != self.offset >> 22 {
                interrupt::check()?;
            }
            (self.offset, left) = (self.offset + length, left - length);
        }
        Ok(count - left)
    }

    fn pass_to_headers(&mut self, count: u64) -> Result<u64> {
        let mut headers = std::mem::take(&mut self.headers);
        let passed = self.pass(count, |bytes| headers.extend_from_slice(bytes));
        self.headers = headers;
        passed
    }

    /// Returns the next entry. The caller must then read its [`data`](Self::data).
    pub fn entry(&mut self) -> Result<Option<Found>> {
        let (mut overrides, mut follows_end) = (Overrides::default(), false);
        self.headers.clear();
        while !self.ended {
            let (at, held) = (self.offset, self.headers.len());
            self.pass_to_headers(BLOCK as u64)?;
            let Some(&block) = self.headers[held..].first_chunk::<BLOCK>() else {
                let only_zeros = self.headers.iter().all(|&byte| byte == 0);
                ensure!(self.offset > 0, Data, "the file is empty; copy or download it again");
                ensure!(at > 0 || only_zeros, Data, "it is too short to be a tar; check the source");
                ensure!(only_zeros, Data, "it ends at byte {} inside a header; {CUT}", self.offset);
                ensure!(follows_end, Data, "it ends at byte {} without tar's end marker; {CUT}", self.offset);
                self.ended = true;
                break;
            };
            let header = Header(&block);
            // Only a global header may stand before the end marker.
            if header.is_zero() && (held == 0 || self.headers[156] == b'g') {
                self.headers.clear();
                follows_end = true;
                continue;
            }
            if !header.has_right_checksum() {
                ensure!(at > 0, Data, "it does not begin with a tar header; check the source");
                return Err(error!(Data, "the tar header at byte {at} is damaged; restore the file"));
            }
            let located = |error: Error| error.at(format_args!("byte {at}"));
            if header.entry_type() == Type::Extension {
                ensure!(held < 4 << 20, Data, "the headers before byte {at} are over the 4 MiB limit");
                let size = header.extension_size().map_err(located)?;
                let whole = self.pass_to_headers(padded(size as u64))? == padded(size as u64);
                ensure!(whole, Data, "it ends at byte {} inside a header; {CUT}", self.offset);
                overrides.absorb(header, &self.headers[held + BLOCK..][..size]).map_err(located)?;
                continue;
            }
            let link = overrides.link(header);
            let entry = overrides.apply(header).map_err(located)?;
            let (entry_type, name, size) = (entry.entry_type, entry.name.into_owned(), entry.size);
            ensure!(
                entry_type != Type::Sparse,
                Data,
                "{} is stored as a sparse file; make the tar again without --sparse",
                text::name(&name)
            );
            let start = self.offset - self.headers.len() as u64;
            return Ok(Some(Found { entry_type, name, link, size, start, follows_end }));
        }
        Ok(None)
    }

    /// Hands `take` the entry's data and the padding after it.
    pub fn data(&mut self, entry: &Found, take: impl FnMut(&[u8])) -> Result<()> {
        let whole = self.pass(padded(entry.size), take)? == padded(entry.size);
        ensure!(whole, Data, "it ends at byte {} inside {}; {CUT}", self.offset, text::name(&entry.name));
        Ok(())
    }
}

/// Describes a failed read at `offset` of a file that may be compressed.
pub fn read_error(offset: u64, cause: io::Error) -> Error {
    match cause.kind() {
        // These kinds of error come from a decompressor.
        io::ErrorKind::UnexpectedEof => error!(Data, "the compressed data ends early; {CUT}"),
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => {
            error!(Data, "the compressed data is damaged ({cause}); restore the file")
        }
        _ => Error::io("read", format_args!("byte {offset}"), cause),
    }
}

/// A sample that [`Scanner`] found.
pub struct Scanned {
    pub entry: IndexEntry,
    /// Its bytes, if the scanner keeps them.
    pub bytes: Buffer,
    /// The sample's description, if the scanner describes samples.
    pub described: Option<DescribedSample>,
}

/// How to keep the bytes of samples.
pub struct Keep {
    pub pool: Pool,
    pub largest: u64,
    /// Whether to compute checksums. It is false if there is no index to compare them with.
    pub checksums: bool,
}

struct Open {
    key: Vec<u8>,
    extensions: Vec<String>,
    sample: Scanned,
    /// The checksum of all bytes since the sample began, including stray members after its last member.
    crc: Crc,
}

/// Groups a tar's entries into samples, and refuses those that a reader would get wrong.
pub struct Scanner<R> {
    walker: Walker<R>,
    keep: Option<Keep>,
    /// The chosen columns and the open sample's description, if samples are described.
    describer: Option<(Vec<String>, SampleScan)>,
    open: Option<Open>,
    /// For each key so far, a bit for each of its extensions.
    seen: HashMap<u128, u64>,
    bits: HashMap<String, u64>,
    /// Files and links that belong to no sample.
    pub strays: u64,
}

impl<R: BufRead> Scanner<R> {
    pub fn new(input: R, keep: Option<Keep>) -> Self {
        let (seen, bits) = Default::default();
        Self { walker: Walker::new(input), keep, describer: None, open: None, seen, bits, strays: 0 }
    }

    /// Returns a scanner that keeps no bytes, and describes each sample for the index.
    pub(crate) fn describing(input: R, columns: &[String]) -> Self {
        Self { describer: Some((columns.to_vec(), SampleScan::default())), ..Self::new(input, None) }
    }

    /// Returns the number of bytes read so far.
    pub fn offset(&self) -> u64 {
        self.walker.offset
    }

    pub fn sample(&mut self) -> Result<Option<Scanned>> {
        while let Some(found) = self.walker.entry()? {
            let dot = self.member_dot(&found)?;
            let same_key = |open: &Open| dot.is_none_or(|dot| open.key == found.name[..dot]);
            let adjacent = !found.follows_end && self.open.as_ref().is_some_and(same_key);
            let finished = if adjacent { None } else { self.close()? };
            self.take(&found, dot)?;
            if finished.is_some() {
                return Ok(finished);
            }
        }
        self.close()
    }

    fn member_dot(&mut self, found: &Found) -> Result<Option<usize>> {
        let dot = name::split(&found.name);
        match found.entry_type {
            Type::File if dot.is_some() => return Ok(dot),
            Type::HardLink | Type::SymbolicLink if dot.is_some() => {
                return Err(error!(
                    Data,
                    "{} is a link to {} and has no data of its own; repack the tar with `shardtool pack`, \
                     or make it again with `tar --dereference --hard-dereference`",
                    text::name(&found.name),
                    text::name(&found.link)
                ));
            }
            Type::Folder => {}
            _ => self.strays += 1,
        }
        Ok(None)
    }

    /// Reads an entry's data, into the open sample if there is one.
    fn take(&mut self, found: &Found, dot: Option<usize>) -> Result<()> {
        if let (Some(dot), None) = (dot, &self.open) {
            let sample = Scanned {
                entry: IndexEntry { offset: found.start, length: 0, crc: 0 },
                bytes: Buffer::default(),
                described: None,
            };
            let key = found.name[..dot].to_vec();
            self.open = Some(Open { key, extensions: vec![], sample, crc: Crc::default() });
        }
        let Some(open) = &mut self.open else { return self.walker.data(found, |_| {}) };
        let length = self.walker.offset + padded(found.size) - open.sample.entry.offset;
        if let Some(Keep { pool, largest, .. }) = &self.keep {
            ensure!(
                length <= *largest,
                Data,
                "{} is over the limit of {} for a streamed sample",
                text::name(&found.name),
                text::size(*largest)
            );
            // A header may lie, so a large buffer grows only as its bytes come.
            if (open.sample.bytes.len() + open.sample.bytes.room()) < length as usize && length <= 64 << 20 {
                // The slack is for the small members that usually follow. Growing by a fraction keeps the time linear for
                // many members.
                let slack = if length > 16 << 10 { 4096 } else { 0 }.max(open.sample.bytes.len() as u64 / 4);
                let mut larger = pool.reserved(length + slack)?;
                larger.extend_from_slice(&open.sample.bytes);
                open.sample.bytes = larger;
            }
        }
        let checksums = self.keep.as_ref().is_none_or(|keep| keep.checksums);
        let mut add = |bytes: &[u8]| {
            if checksums {
                open.crc.update(bytes);
            }
            if self.keep.is_some() {
                open.sample.bytes.extend_from_slice(bytes);
            }
        };
        add(&self.walker.headers);
        let extension = dot.map(|dot| name::extension(&found.name[dot + 1..]));
        let mut scan = self.describer.as_mut().zip(extension.as_ref()).map(|((columns, scan), extension)| {
            let offset = self.walker.offset - open.sample.entry.offset;
            scan.begin_member(extension.clone(), offset, found.size, columns);
            scan
        });
        self.walker.data(found, |bytes| {
            add(bytes);
            scan.iter_mut().for_each(|scan| scan.update(bytes));
        })?;
        if let Some(extension) = extension {
            ensure!(open.extensions.len() < 1 << 16, Data, "a sample has over 65,536 members");
            ensure!(
                !open.extensions.contains(&extension),
                Data,
                "{} appears twice in one sample; give one of them another name, and make the tar again",
                text::name(&found.name)
            );
            open.extensions.push(extension);
            open.sample.entry = IndexEntry { length, crc: open.crc.value(), ..open.sample.entry };
        }
        Ok(())
    }

    fn close(&mut self) -> Result<Option<Scanned>> {
        let Some(Open { key, extensions, mut sample, .. }) = self.open.take() else { return Ok(None) };
        let mut has = 0;
        for extension in extensions {
            let next = 1 << (self.bits.len() % 64);
            has |= *self.bits.entry(extension).or_insert(next);
        }
        // A key may come again as a whole new sample. With none of the same extensions, it is the
        // other half of the earlier one.
        let had = self.seen.insert(xxh3_128(&key), has);
        ensure!(
            had.is_none_or(|had| had & has != 0),
            Data,
            "the members of sample {} are not next to each other; repack the tar with `shardtool pack`, \
             or make it again with `tar --sort=name`",
            text::name(&key)
        );
        if let Some((columns, scan)) = &mut self.describer {
            sample.described = Some(scan.finish(key, sample.entry, columns)?);
        }
        sample.bytes.truncate(sample.entry.length as usize);
        Ok(Some(sample))
    }
}
