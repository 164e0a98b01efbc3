//! Makes rows of tokens, in any order and on any number of threads, within a fixed memory.
//!
//! All that it keeps can be read again, so no token waits here that a saved state would have to hold.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::chunks::{Chunks, LargeArray};
use super::documents::{Documents, ItemKey};
use super::group::{Array, Group, Sample};
use super::memo::Memo;
use super::vector::Vector;
use super::{TokenRows, TokenView};
use crate::format::token_row::RowWriter;
use crate::stats::Meter;
use crate::store::net::{self, Net};
use crate::{Result, ensure, text};

/// Memory is divided into this many parts. One holds documents, one groups and one arrays; the rest, chunks.
const MEMORY_PARTS: u64 = 10;
const CHUNK_PARTS: u64 = MEMORY_PARTS - 3;
/// Fetching this many times what the rows hold is worth a warning, once it is also this many times the memory.
const WASTEFUL: u64 = 4;
/// The room that a row's buffer gets for each token of each array, before it has to grow.
const LIKELY_ELEMENT_BYTES: usize = 4;

pub struct TokenReader {
    /// The arrays that each row gets.
    extensions: Vec<String>,
    documents: Documents,
    groups: Memo<ItemKey, Group>,
    /// By a shard's id and an offset there.
    arrays: Memo<ItemKey, LargeArray>,
    chunks: Chunks,
    memory: u64,
    meter: Arc<Meter>,
    /// Keeps connections open.
    net: OnceLock<Arc<Net>>,
    made_bytes: AtomicU64,
    has_warned: AtomicBool,
}

pub struct MadeRow {
    /// As a tar whose one member is a [`TokenRow`](crate::format::token_row::TokenRow).
    pub sample: Vec<u8>,
    pub tokens: u64,
}

impl TokenReader {
    pub fn new(extensions: Vec<String>, memory: u64, meter: Arc<Meter>) -> Self {
        let part = memory / MEMORY_PARTS;
        Self {
            extensions,
            documents: Documents::new(part, meter.clone()),
            groups: Memo::new(part, meter.clone()),
            arrays: Memo::new(part, meter.clone()),
            chunks: Chunks::new(CHUNK_PARTS * part, meter.clone()),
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
            Group::new(&rows.corpus, documents, layout, &self.extensions, &self.meter)
        })
    }

    /// The number of the sample that each of a row's segments is from.
    pub fn samples(&self, view: &TokenView, number: u64) -> Result<Vec<u64>> {
        let (group, place) = view.rows.locate(view.row_of_all(number));
        let group = self.group(view, group)?;
        let pieces = &group.layout.pieces[group.layout.row(place)];
        Ok(pieces.iter().map(|piece| group.sample_of(piece.document).number).collect())
    }

    pub fn row(&self, view: &TokenView, number: u64) -> Result<MadeRow> {
        let rows = &*view.rows;
        let number = view.row_of_all(number);
        let (group_number, place) = rows.locate(number);
        let group = self.group(view, group_number)?;
        if group.unused.take(1) {
            self.groups.forget(&(rows.id, group_number));
        }

        let pieces = &group.layout.pieces[group.layout.row(place)];
        let tokens: u64 = pieces.iter().map(|piece| u64::from(piece.length)).sum();
        let room = self.extensions.len() * tokens as usize * LIKELY_ELEMENT_BYTES;
        let mut row = RowWriter::new(pieces.iter().map(|piece| piece.length), room);
        for (array, extension) in self.extensions.iter().enumerate() {
            row.begin_array(extension);
            let mut unspent = rows.stride();
            for piece in pieces {
                let sample = group.sample_of(piece.document);
                let elements = piece.elements(&group.documents[piece.document as usize]);
                let spent = unspent.min(piece.length.into());
                unspent -= spent;
                let segment = Segment { rows, group: &group, sample, elements, spent };
                self.copy(segment, &sample.arrays[array], &mut row).map_err(|error| {
                    error
                        .at(format_args!("{}, {extension}", rows.corpus.describe(sample.number, &self.meter)))
                })?;
            }
        }
        let sample = row.into_sample(number);
        self.made_bytes.fetch_add(sample.len() as u64, Relaxed);
        Ok(MadeRow { sample, tokens })
    }

    fn copy(&self, segment: Segment<'_>, array: &Array, row: &mut RowWriter) -> Result<()> {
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
            Array::Large(member) => {
                let key = (member.shard.id, member.listed.entry.offset);
                let array = self.arrays.get(&key, || self.chunks.open(corpus, member))?;
                check_length(&array.vector)?;
                self.chunks.copy_large(corpus, &array, elements, spent, row)
            }
            &Array::Small(span, member) => {
                let span = &group.spans[span];
                self.chunks.with_small(corpus, span, &span.members[member], |bytes| {
                    let vector = Vector::parse(bytes, bytes.len() as u64)?;
                    check_length(&vector)?;
                    let Range { start, end } = vector.bytes(elements);
                    row.begin_segment(vector.code).extend_from_slice(&bytes[start as usize..end as usize]);
                    Ok(())
                })
            }
        }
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

/// A piece of a row, and where it comes from.
struct Segment<'a> {
    rows: &'a TokenRows,
    group: &'a Group,
    sample: &'a Sample,
    elements: Range<u64>,
    /// How many of its first elements are in no later row.
    spent: u64,
}
