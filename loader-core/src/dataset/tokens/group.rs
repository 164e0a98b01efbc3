//! A group's rows, and where each array of each of its samples is. It holds no tokens.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use loader_base::stats::Meter;
use loader_base::{Error, Result, error};
use loader_format::index::has_block_checksums;

use super::chunks::{LargeArray, Member, Span};
use super::corpus::Corpus;
use super::documents::Document;
use super::layout::Layout;
use super::mapped::Mappings;
use super::memo::{Unused, Weighed};
use crate::dataset::members::{self, ListedSample};

pub struct Group {
    pub documents: Vec<Document>,
    pub layout: Layout,
    /// For each document, its sample's place in `samples`.
    sample_places: Vec<u32>,
    samples: Vec<Sample>,
    pub spans: Vec<Span>,
    /// Counts rows.
    pub unused: Unused,
}

pub struct Sample {
    pub number: u64,
    /// How long each of its arrays must be.
    pub tokens: u64,
    /// One for each that is wanted.
    pub arrays: Vec<Array>,
    pieces: u64,
}

pub enum Array {
    /// It is opened by the first row that needs it.
    Large(Member, OnceLock<Arc<LargeArray>>),
    /// A span of the group, and a member of that.
    Small(usize, usize),
    /// The error waits for a row that needs it.
    Failed(Error),
}

impl Array {
    /// Starts to bring these elements into the CPU's cache, if they are mapped.
    pub fn prefetch(&self, elements: &Range<u64>) {
        if let Self::Large(Member { mapping: Some(mapping), .. }, opened) = self
            && let Some(LargeArray { slices: Some(slices), vector, .. }) = opened.get().map(Arc::as_ref)
        {
            slices.prefetch(mapping, &vector.bytes(elements.clone()));
        }
    }
}

fn no_member(listed: &[ListedSample], extension: &str) -> Error {
    let present: Vec<&str> = listed.iter().flat_map(|part| &part.members).map(|it| &*it.extension).collect();
    error!(
        Sample,
        "the sample has no such member, only {}; give each sample a {extension}",
        present.join(", ")
    )
}

impl Weighed for Group {
    fn memory(&self) -> usize {
        let arrays: usize = self.samples.iter().map(|sample| sample.arrays.len()).sum();
        size_of_val(&self.documents[..])
            + size_of_val(&self.layout.pieces[..])
            + size_of_val(&self.sample_places[..])
            + size_of_val(&self.samples[..])
            + arrays * (size_of::<Array>() + size_of::<Member>())
    }
}

impl Group {
    pub fn new(
        corpus: &Corpus,
        documents: Vec<Document>,
        layout: Layout,
        extensions: &[String],
        mappings: &Mappings,
        meter: &Arc<Meter>,
    ) -> Result<Self> {
        mappings.begin_group();
        let mut samples: Vec<Sample> = Vec::new();
        let mut sample_places = Vec::with_capacity(documents.len());
        for document in &documents {
            if samples.last().is_none_or(|last| last.number != document.sample) {
                let tokens = document.sample_end - document.sample_start;
                samples.push(Sample { number: document.sample, tokens, arrays: Vec::new(), pieces: 0 });
            }
            sample_places.push(samples.len() as u32 - 1);
        }
        for piece in &layout.pieces {
            samples[sample_places[piece.document as usize] as usize].pieces += 1;
        }

        let mut small = Vec::new();
        for (place, sample) in samples.iter_mut().enumerate().filter(|(_, sample)| sample.pieces > 0) {
            let located = corpus.dataset.locate(0, sample.number);
            let listed = corpus.dataset.listed(located, meter)?;
            for (array, extension) in extensions.iter().enumerate() {
                let Some((part, found)) = members::find(&listed, std::slice::from_ref(extension)) else {
                    sample.arrays.push(Array::Failed(no_member(&listed, extension)));
                    continue;
                };
                let shard = located.shard_of_part(part);
                let member = Member {
                    sample: sample.number,
                    shard: shard.clone(),
                    listed: found.clone(),
                    mapping: mappings.get(shard),
                };
                if !has_block_checksums(found.entry.length) {
                    small.push((place, array, member.clone()));
                }
                sample.arrays.push(Array::Large(member, OnceLock::new()));
            }
        }

        let unused = Unused::new(layout.rows() as u64);
        let mut group = Self { documents, layout, sample_places, samples, spans: Vec::new(), unused };
        group.gather_into_spans(small);
        Ok(group)
    }

    /// Each member comes with the places of its sample and its array.
    fn gather_into_spans(&mut self, mut small: Vec<(usize, usize, Member)>) {
        small.sort_by_key(|(_, _, member)| (member.shard.id, member.listed.entry.offset));
        for (place, array, member) in small {
            if !self.spans.last().is_some_and(|span| span.can_take(&member)) {
                self.spans.push(Span { members: Vec::new(), pieces: 0 });
            }
            let number = self.spans.len() - 1;
            let (span, sample) = (&mut self.spans[number], &mut self.samples[place]);
            sample.arrays[array] = Array::Small(number, span.members.len());
            span.members.push(member);
            span.pieces += sample.pieces;
        }
    }

    pub fn sample_of(&self, document: u32) -> &Sample {
        &self.samples[self.sample_places[document as usize] as usize]
    }
}
