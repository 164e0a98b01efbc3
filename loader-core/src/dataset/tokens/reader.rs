//! Makes rows of tokens, in any order and on any number of threads, within a fixed memory.
//!
//! All that it keeps can be read again, so no token waits here that a saved state would have to hold.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use loader_base::stats::Meter;
use loader_base::{Result, ensure, text};
use loader_format::token_row::{MASK, RowWriter};
use loader_store::net::{self, Net};

use super::chunks::{Chunks, LargeArray};
use super::documents::{Documents, ItemKey};
use super::group::{Array, Group, Sample};
use super::mapped::{Copier, Mappings};
use super::memo::Memo;
use super::vector::Vector;
use super::{TokenRows, TokenView};

/// Memory is divided into this many parts. One holds documents, and one arrays. Groups and chunks share the rest.
const MEMORY_PARTS: u64 = 10;
const GROUP_PARTS: u64 = 1;
/// Local shards are mostly mapped, and then need no chunks.
const LOCAL_GROUP_PARTS: u64 = 5;
/// Fetching this many times what the rows hold is worth a warning, once it is also this many times the memory.
const WASTEFUL: u64 = 4;

pub struct TokenReader {
    /// The arrays that each row gets.
    extensions: Vec<String>,
    documents: Documents,
    groups: Memo<ItemKey, Group>,
    /// By a shard's id and an offset there.
    arrays: Memo<ItemKey, LargeArray>,
    chunks: Chunks,
    mappings: Mappings,
    memory: u64,
    meter: Arc<Meter>,
    /// Keeps connections open.
    net: OnceLock<Arc<Net>>,
    made_bytes: AtomicU64,
    has_warned: AtomicBool,
}

/// A row whose pieces are known, and on their way into the CPU's cache.
pub struct FoundRow<'a> {
    rows: &'a TokenRows,
    number: u64,
    group: Arc<Group>,
    place: usize,
}

/// Makes rows on one thread, for one piece of work.
pub struct RowMaker<'a> {
    reader: &'a TokenReader,
    copier: Copier<'a>,
    row: RowWriter,
}

impl TokenReader {
    pub fn new(extensions: Vec<String>, memory: u64, is_local: bool, meter: Arc<Meter>) -> Self {
        let part = memory / MEMORY_PARTS;
        let group_parts = if is_local { LOCAL_GROUP_PARTS } else { GROUP_PARTS };
        Self {
            extensions,
            documents: Documents::new(part, meter.clone()),
            groups: Memo::new(group_parts * part, meter.clone()),
            arrays: Memo::new(part, meter.clone()),
            chunks: Chunks::new((MEMORY_PARTS - 2 - group_parts) * part, meter.clone()),
            mappings: Mappings::default(),
            memory,
            meter,
            net: OnceLock::new(),
            made_bytes: 0.into(),
            has_warned: false.into(),
        }
    }

    fn group(&self, view: &TokenView, number: u64) -> Result<Arc<Group>> {
        let rows = &view.rows;
        self.groups.get(&(rows.id, number), || {
            if !view.is_local() {
                self.net.get_or_init(net::lease);
            }
            let documents = self.documents.find(rows, &rows.tokens_of(number))?;
            let layout = rows.layout(number, &documents)?;
            Group::new(&rows.corpus, documents, layout, &self.extensions, &self.mappings, &self.meter)
        })
    }

    /// The number of the sample that each of a row's segments is from.
    pub fn samples(&self, view: &TokenView, number: u64) -> Result<Vec<u64>> {
        let (group, place) = view.rows.locate(view.row_of_all(number));
        let group = self.group(view, group)?;
        let pieces = &group.layout.pieces[group.layout.row(place)];
        Ok(pieces.iter().map(|piece| group.sample_of(piece.document).number).collect())
    }

    pub fn maker(&self) -> RowMaker<'_> {
        RowMaker { reader: self, copier: Copier::new(&self.meter), row: RowWriter::default() }
    }

    pub fn row(&self, view: &TokenView, number: u64) -> Result<Vec<u8>> {
        Ok(self.maker().make(&self.find(view, number)?)?.to_vec())
    }

    pub fn find<'a>(&self, view: &'a TokenView, number: u64) -> Result<FoundRow<'a>> {
        let rows = &*view.rows;
        let number = view.row_of_all(number);
        let (group_number, place) = rows.locate(number);
        let group = self.group(view, group_number)?;
        if group.unused.take(1) {
            self.groups.forget(&(rows.id, group_number));
        }
        for piece in &group.layout.pieces[group.layout.row(place)] {
            let elements = piece.elements(&group.documents[piece.document as usize]);
            group.sample_of(piece.document).arrays.iter().for_each(|array| array.prefetch(&elements));
        }
        Ok(FoundRow { rows, number, group, place })
    }

    /// Says once if the same bytes are fetched again and again.
    pub fn warn_of_waste(&self) {
        let Some(fetched) = self.chunks.fetched_under_pressure() else { return };
        let made = self.made_bytes.load(Relaxed);
        if fetched > WASTEFUL * made.max(self.memory) && !self.has_warned.swap(true, Relaxed) {
            log::warn!(
                "{} were fetched for rows of {}, since memory cannot hold all the places that are being read; \
                 raise memory=, or open the dataset with cache=",
                text::size(fetched),
                text::size(made)
            );
        }
    }
}

impl RowMaker<'_> {
    /// The row as a tar whose one member is a [`TokenRow`](loader_format::token_row::TokenRow).
    pub fn make(&mut self, found: &FoundRow<'_>) -> Result<&[u8]> {
        let &FoundRow { rows, number, ref group, place } = found;
        let TokenReader { extensions, meter, made_bytes, .. } = self.reader;
        let pieces = &group.layout.pieces[group.layout.row(place)];
        // A blend may join chats with plain text. The plain text has no mask, and all of it is learnt.
        let arrays = extensions.iter().enumerate().filter(|(_, it)| rows.corpus.has_mask || *it != MASK);
        self.row.begin(pieces.iter().map(|piece| piece.length), arrays.clone().count());
        for (array, extension) in arrays {
            self.row.begin_array(extension);
            let mut unspent = rows.stride();
            for piece in pieces {
                let sample = group.sample_of(piece.document);
                let elements = piece.elements(&group.documents[piece.document as usize]);
                let spent = unspent.min(piece.length.into());
                unspent -= spent;
                self.copy(Segment { rows, group, sample, elements, spent }, &sample.arrays[array]).map_err(
                    |error| {
                        error.at(format_args!("{}, {extension}", rows.corpus.describe(sample.number, meter)))
                    },
                )?;
            }
        }
        let sample = self.row.finish(number);
        made_bytes.fetch_add(sample.len() as u64, Relaxed);
        Ok(sample)
    }

    fn copy(&mut self, segment: Segment<'_>, array: &Array) -> Result<()> {
        let Self { reader: TokenReader { arrays, chunks, .. }, copier, row } = self;
        let Segment { rows, group, sample, elements, spent } = segment;
        let corpus = &rows.corpus;
        let check_length = |vector: &Vector| {
            ensure!(
                vector.length == sample.tokens,
                Sample,
                "it has {} elements, but {} has {}; only arrays as long as the tokens can follow their cuts",
                vector.length,
                corpus.extension,
                sample.tokens
            );
            Ok(())
        };
        match array {
            Array::Failed(error) => Err(error.clone()),
            Array::Large(member, opened) => {
                if opened.get().is_none() {
                    let key = (member.shard.id, member.listed.entry.offset);
                    let array = arrays.get(&key, || chunks.open(corpus, member, copier))?;
                    check_length(&array.vector)?;
                    opened.get_or_init(|| array);
                }
                let array = opened.wait();
                let spent_end = array.vector.bytes(0..elements.start + spent).end;
                let out = row.begin_segment(array.vector.code);
                chunks.copy_large(
                    corpus,
                    (member, array),
                    array.vector.bytes(elements),
                    spent_end,
                    copier,
                    out,
                )
            }
            &Array::Small(span, member) => {
                let span = &group.spans[span];
                chunks.with_small(corpus, span, &span.members[member], copier, |bytes| {
                    let vector = Vector::parse(bytes, bytes.len() as u64)?;
                    check_length(&vector)?;
                    let Range { start, end } = vector.bytes(elements);
                    row.begin_segment(vector.code).extend_from_slice(&bytes[start as usize..end as usize]);
                    Ok(())
                })
            }
        }
    }
}

/// A piece of a row, and where it comes from.
struct Segment<'a> {
    rows: &'a TokenRows,
    group: &'a Group,
    sample: &'a Sample,
    elements: Range<u64>,
    /// How many of its first elements are in no later row.
    spent: u64,
}
