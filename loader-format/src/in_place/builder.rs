//! Makes the table and the pages from the bytes of a tar, as they pass.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use loader_base::Result;

use super::page::{FIRST_FILE, HEADER, INLINE};
use super::{BODY, HEAD, MAGIC, Placement, Reference, Source};
use crate::index::wire::{put_number, put_string};
use crate::tar::{self, BLOCK, Header, Overrides, Type};
use crate::{Digest, crc32c};

/// A reader holds a page for each strand, so pages end once they have this size.
const PAGE: usize = 8 << 10;
/// Copied bytes stay in their page if there are at most this many. Longer runs go to the body.
const MAX_INLINE: usize = 256;

/// Takes the bytes of the body.
type Body<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

#[derive(Default)]
pub struct Builder {
    sources: Vec<(Arc<Source>, Range<u64>)>,
    numbers: HashMap<Arc<Source>, u32>,
    /// Each page, after the place in the tar where it begins.
    pages: Vec<(u64, Vec<u8>)>,
    /// Where the last extent that was written ends.
    end: u64,
    /// The latest reference, which the next one may lengthen. It comes after its start and its file.
    pending: Option<(u64, u32, Reference)>,
    /// The bytes of the tar and of the body so far.
    size: u64,
    body_size: u64,
}

/// Returns the name and the size in the headers that `bytes` begin with, if writing those gives the same bytes.
fn member_at(bytes: &[u8]) -> Option<(Vec<u8>, u64)> {
    let mut header = Header(bytes.first_chunk().filter(|block| block[257..].starts_with(b"ustar"))?);
    let mut overrides = Overrides::default();
    if header.entry_type() == Type::Extension {
        let size = header.extension_size().ok()?;
        overrides.absorb(header, bytes.get(BLOCK..BLOCK + size)?).ok()?;
        header = Header(bytes.get(BLOCK + tar::padded(size as u64) as usize..)?.first_chunk()?);
    }
    let (entry, mut written) = (overrides.apply(header).ok()?, Vec::new());
    tar::write_header(&mut written, &entry.name, entry.size);
    bytes.starts_with(&written).then(|| (entry.name.into_owned(), entry.size))
}

impl Builder {
    /// Adds the next bytes of the tar. Those that `placements` cover are referred to, and the others are kept.
    pub fn add(&mut self, bytes: &[u8], placements: &[Placement], body: Body<'_>) -> Result<()> {
        let mut done = 0;
        for Placement { start, source, reference } in placements {
            self.keep(&bytes[done..*start as usize], body)?;
            let file = self.number_of(source, reference.stored());
            self.refer(file, *reference);
            done = (start + reference.length()) as usize;
        }
        self.keep(&bytes[done..], body)
    }

    fn number_of(&mut self, source: &Arc<Source>, stored: Range<u64>) -> u32 {
        let number = *self.numbers.entry(source.clone()).or_insert_with(|| {
            self.sources.push((source.clone(), stored.clone()));
            self.sources.len() as u32
        });
        let used = &mut self.sources[number as usize - 1].1;
        *used = used.start.min(stored.start)..used.end.max(stored.end);
        number
    }

    /// Keeps bytes that no source has. Of a tar header, it keeps only the name and the size.
    fn keep(&mut self, mut bytes: &[u8], body: Body<'_>) -> Result<()> {
        loop {
            let first_block = (tar::padded(self.size) - self.size) as usize;
            let mut blocks = (first_block..bytes.len()).step_by(BLOCK);
            let Some((at, (name, size))) = blocks.find_map(|at| Some((at, member_at(&bytes[at..])?))) else {
                return self.copy(bytes, body);
            };
            self.copy(&bytes[..at], body)?;
            let length = tar::member_length(name.len(), 0);
            self.flush();
            let page = self.begin_extent(self.size, length, HEADER);
            put_string(page, &name);
            put_number(page, size);
            self.size += length;
            bytes = &bytes[at + length as usize..];
        }
    }

    fn copy(&mut self, bytes: &[u8], body: Body<'_>) -> Result<()> {
        let end = self.size + bytes.len() as u64;
        let bytes = &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
        if bytes.len() > MAX_INLINE {
            body(bytes)?;
            self.body_size += bytes.len() as u64;
            self.refer(BODY, Reference::plain(self.body_size - bytes.len() as u64..self.body_size));
        } else if !bytes.is_empty() {
            self.flush();
            put_string(self.begin_extent(self.size, bytes.len() as u64, INLINE), bytes);
        }
        self.size = end;
        Ok(())
    }

    fn refer(&mut self, file: u32, reference: Reference) {
        let is_absorbed = self.pending.as_mut().is_some_and(|(start, last_file, last)| {
            *last_file == file && *start + last.length() == self.size && last.absorb(&reference)
        });
        if !is_absorbed {
            self.flush();
            self.pending = Some((self.size, file, reference));
        }
        self.size += reference.length();
    }

    fn flush(&mut self) {
        if let Some((start, file, reference)) = self.pending.take() {
            reference.write(self.begin_extent(start, reference.length(), FIRST_FILE + u64::from(file)));
        }
    }

    /// Writes the start of an extent, and returns the page that gets the rest of it.
    fn begin_extent(&mut self, start: u64, length: u64, code: u64) -> &mut Vec<u8> {
        if self.pages.last().is_none_or(|(_, page)| page.len() >= PAGE) {
            self.pages.push((self.end, Vec::new()));
        }
        let (_, page) = self.pages.last_mut().expect("there is a page");
        put_number(page, start - self.end);
        put_number(page, code);
        self.end = start + length;
        page
    }

    /// Returns what comes before the body, and the zeros that come after it.
    pub fn finish(mut self, digest: Digest) -> (Vec<u8>, Vec<u8>) {
        self.flush();
        // A shard whose samples were all skipped is only zeros, and still needs a page.
        if self.pages.is_empty() {
            put_string(self.begin_extent(0, 1, INLINE), &[0]);
        }
        let mut table = digest.0.to_le_bytes().to_vec();
        put_number(&mut table, self.size);
        put_number(&mut table, self.sources.len() as u64);
        for (source, used) in &self.sources {
            put_string(&mut table, source.name.as_bytes());
            [source.size, used.start, used.end].into_iter().for_each(|it| put_number(&mut table, it));
        }
        put_number(&mut table, self.pages.len() as u64);
        for (start, page) in &self.pages {
            put_number(&mut table, *start);
            put_number(&mut table, page.len() as u64);
            table.extend(crc32c(page).to_le_bytes());
        }
        put_number(&mut table, self.body_size);

        let sums = [table.len() as u32, crc32c(&table)].map(u32::to_le_bytes);
        let mut start = [MAGIC, sums.as_flattened(), &table].concat();
        self.pages.iter().for_each(|(_, page)| start.extend_from_slice(page));
        let padding = HEAD.saturating_sub(start.len() as u64 + self.body_size);
        (start, vec![0; padding as usize])
    }
}
