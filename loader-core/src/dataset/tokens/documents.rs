//! The documents that hold a stretch of a corpus.

use std::ops::Range;
use std::sync::Arc;

use loader_base::stats::Meter;
use loader_base::{Result, ensure};

use super::corpus::Corpus;
use super::memo::Memo;
use super::{LENGTHS, TokenRows, vector};
use crate::dataset::members;

pub struct Document {
    pub sample: u64,
    /// Where its sample begins and ends in the corpus.
    pub sample_start: u64,
    pub sample_end: u64,
    /// Its place in the corpus, which is never empty.
    pub tokens: Range<u64>,
}

/// The id of some rows, and a number that counts in them.
pub type ItemKey = (u64, u64);

pub struct Documents {
    /// For each section, where its samples begin and end.
    sections: Memo<ItemKey, Vec<u64>>,
    /// For each sample, where its documents begin and end.
    samples: Memo<ItemKey, Vec<u64>>,
    meter: Arc<Meter>,
}

/// The parts between these bounds that have any of `tokens`, each with its number.
fn overlapping(bounds: &[u64], tokens: &Range<u64>) -> impl Iterator<Item = (u64, Range<u64>)> {
    let first = bounds.partition_point(|&bound| bound <= tokens.start).saturating_sub(1);
    let parts = (first as u64..).zip(bounds[first..].windows(2).map(|pair| pair[0]..pair[1]));
    parts.take_while(|(_, part)| part.start < tokens.end).filter(|(_, part)| !part.is_empty())
}

impl Documents {
    pub fn new(memory: u64, meter: Arc<Meter>) -> Self {
        let memo = || Memo::new(memory / 2, meter.clone());
        Self { sections: memo(), samples: memo(), meter }
    }

    /// Those that have any of these tokens, in order.
    pub fn find(&self, rows: &TokenRows, tokens: &Range<u64>) -> Result<Vec<Document>> {
        let corpus = &rows.corpus;
        let mut documents = Vec::new();
        for section in corpus.sections(tokens) {
            let offsets =
                self.sections.get(&(rows.id, section as u64), || corpus.offsets(section, &self.meter))?;
            for (place, whole) in overlapping(&offsets, tokens) {
                let sample = corpus.first_sample(section) + place;
                let document =
                    |tokens| Document { sample, sample_start: whole.start, sample_end: whole.end, tokens };
                if !corpus.has_bundles {
                    documents.push(document(whole.clone()));
                    continue;
                }
                let bounds = self.samples.get(&(rows.id, sample), || self.bounds(corpus, sample, &whole))?;
                documents.extend(overlapping(&bounds, tokens).map(|(_, tokens)| document(tokens)));
            }
        }
        Ok(documents)
    }

    /// Where each document of a sample begins in the corpus, and then where the last one ends.
    fn bounds(&self, corpus: &Corpus, sample: u64, whole: &Range<u64>) -> Result<Vec<u64>> {
        let place = corpus.dataset.locate(0, sample);
        let listed = corpus.dataset.listed(place, &self.meter)?;
        let Some((part, member)) = members::find(&listed, &[LENGTHS.into()]) else {
            return Ok(vec![whole.start, whole.end]);
        };
        let shard = place.shard_of_part(part);
        let bytes = shard.sample(&member.entry, Some(&listed[0].key), &self.meter)?;

        let bounds = vector::counts(&bytes).and_then(|lengths| {
            let mut bounds = vec![whole.start];
            let mut end = whole.start;
            for length in lengths {
                end = end.saturating_add(length);
                bounds.push(end);
            }
            ensure!(
                end == whole.end,
                Sample,
                "its lengths add up to {}, but {} has {} tokens; write the sample again",
                end - whole.start,
                corpus.extension,
                whole.end - whole.start
            );
            Ok(bounds)
        });
        bounds.map_err(|error| error.at(format_args!("{}, {LENGTHS}", corpus.describe(sample, &self.meter))))
    }
}
