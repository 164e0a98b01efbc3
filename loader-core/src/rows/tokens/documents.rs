//! Finds the documents that hold stretches of a corpus.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use loader_base::{Result, ensure, parallel};
use loader_format::npy;

use super::LENGTHS;
use super::corpus::Corpus;
use crate::dataset::members;
use crate::fetch::direct::{self, StoredMember};
use crate::rows::RowCache;
use crate::sized_lru::SizedLru;

/// The share of the memory for reading that bounds may take while they are kept for later rows.
const KEPT_BOUNDS_FRACTION: f64 = 0.05;

pub struct Document {
    pub sample: u64,
    /// The tokens that its sample has stored, and the first of them that is its own.
    pub sample_length: u64,
    pub offset: u64,
    /// The document's range in the corpus. It is never empty.
    pub tokens: Range<u64>,
}

/// Where each of some consecutive parts begins, and then where the last one ends. Those of samples count from the start
/// of the corpus, and those of documents from the start of their sample.
pub type Bounds = Arc<[u64]>;

#[derive(Default)]
struct KeptBounds {
    sections: SizedLru<Bounds>,
    samples: SizedLru<Bounds>,
}

/// The bounds of the samples and documents in some stretches of a corpus. A failure waits for the stretch that needs it.
pub struct Documents<'a> {
    corpus: &'a Corpus,
    sections: HashMap<u64, Result<Bounds>>,
    samples: HashMap<u64, Result<Bounds>>,
}

/// Returns the parts between these bounds that have any of `tokens`, each with its number.
fn overlapping(bounds: &[u64], tokens: &Range<u64>) -> impl Iterator<Item = (u64, Range<u64>)> {
    let first = bounds.partition_point(|&bound| bound <= tokens.start).saturating_sub(1);
    let parts = (first as u64..).zip(bounds[first..].windows(2).map(|pair| pair[0]..pair[1]));
    parts.take_while(|(_, part)| part.start < tokens.end).filter(|(_, part)| !part.is_empty())
}

/// Returns the bounds of each wanted section or sample. `load` is given those that the cache lacks, all at once.
fn kept_or_loaded<T>(
    corpus: &Corpus,
    mut wanted: Vec<(u64, T)>,
    cache: &mut RowCache,
    kept: fn(&mut KeptBounds) -> &mut SizedLru<Bounds>,
    load: impl FnOnce(&[(u64, T)], &mut RowCache) -> Result<Vec<Result<Bounds>>>,
) -> Result<HashMap<u64, Result<Bounds>>> {
    wanted.sort_unstable_by_key(|&(number, _)| number);
    wanted.dedup_by_key(|&mut (number, _)| number);
    let mut found = HashMap::default();
    wanted.retain(|&(number, _)| {
        let bounds = kept(cache.state.get()).get((corpus.id, number));
        bounds.map(|bounds| found.insert(number, Ok(bounds.clone()))).is_none()
    });
    let limit = (cache.memory as f64 * KEPT_BOUNDS_FRACTION) as u64;
    for (&(number, _), loaded) in wanted.iter().zip(load(&wanted, cache)?) {
        if let Ok(bounds) = &loaded {
            kept(cache.state.get()).insert(
                (corpus.id, number),
                bounds.clone(),
                size_of_val(&**bounds),
                limit,
            );
        }
        found.insert(number, loaded);
    }
    Ok(found)
}

impl<'a> Documents<'a> {
    pub fn load(corpus: &'a Corpus, stretches: &[Range<u64>], cache: &mut RowCache) -> Result<Self> {
        let wanted =
            stretches.iter().flat_map(|stretch| corpus.sections(stretch)).map(|it| (it as u64, ())).collect();
        let sections = kept_or_loaded(
            corpus,
            wanted,
            cache,
            |kept| &mut kept.sections,
            |lacking, cache| {
                let meter = &cache.meter;
                let offsets = |&(section, ()): &(u64, ())| {
                    Ok(corpus.offsets(section as usize, meter).map(Bounds::from))
                };
                parallel::map(lacking, corpus.threads(), offsets)
            },
        )?;
        let mut documents = Self { corpus, sections, samples: HashMap::default() };
        if corpus.has_bundles {
            let wanted = stretches
                .iter()
                .flat_map(|stretch| documents.samples_in(stretch).unwrap_or_default())
                .map(|(sample, whole)| (sample, documents.stored_length(sample, &whole)))
                .collect();
            documents.samples = bounds_in_samples(corpus, wanted, cache)?;
        }
        Ok(documents)
    }

    /// Returns the tokens that a sample has stored, given its place in the corpus.
    fn stored_length(&self, sample: u64, whole: &Range<u64>) -> u64 {
        self.corpus.chosen.as_ref().map_or(whole.end - whole.start, |chosen| chosen.stored_tokens(sample))
    }

    /// Returns the samples that have any of these tokens, each with its place in the corpus.
    fn samples_in(&self, tokens: &Range<u64>) -> Result<Vec<(u64, Range<u64>)>> {
        let mut samples = Vec::new();
        for section in self.corpus.sections(tokens) {
            let (offsets, first) =
                (self.sections[&(section as u64)].clone()?, self.corpus.first_sample(section));
            samples.extend(overlapping(&offsets, tokens).map(|(place, whole)| (first + place, whole)));
        }
        Ok(samples)
    }

    /// Returns the documents that have any tokens of one of the stretches, in order.
    pub fn find(&self, tokens: &Range<u64>) -> Result<Vec<Document>> {
        let mut documents = Vec::new();
        for (sample, whole) in self.samples_in(tokens)? {
            let sample_length = self.stored_length(sample, &whole);
            let document = |stored: Range<u64>, start: u64| Document {
                sample,
                sample_length,
                offset: stored.start,
                tokens: start..start + stored.end - stored.start,
            };
            match (self.samples.get(&sample).cloned().transpose()?, &self.corpus.chosen) {
                (None, _) => documents.push(document(0..sample_length, whole.start)),
                (Some(bounds), None) => {
                    let wanted = tokens.start.saturating_sub(whole.start)..tokens.end - whole.start;
                    documents.extend(
                        overlapping(&bounds, &wanted)
                            .map(|(_, it)| document(it.clone(), whole.start + it.start)),
                    );
                }
                (Some(bounds), Some(chosen)) => {
                    let mut end = whole.start;
                    for stored in chosen.places(sample, &bounds).filter(|it| !it.is_empty()) {
                        let next = document(stored, end);
                        end = next.tokens.end;
                        documents
                            .extend((next.tokens.start < tokens.end && end > tokens.start).then_some(next));
                    }
                }
            }
        }
        Ok(documents)
    }
}

/// Returns the bounds of the documents in these samples, each of which comes with its number of tokens.
pub fn bounds_in_samples(
    corpus: &Corpus,
    samples: Vec<(u64, u64)>,
    cache: &mut RowCache,
) -> Result<HashMap<u64, Result<Bounds>>> {
    let load = |lacking: &[_], cache: &mut _| load_bundles(corpus, lacking, cache);
    kept_or_loaded(corpus, samples, cache, |kept| &mut kept.samples, load)
}

/// Reads the lengths of the documents in these samples, and returns their bounds.
fn load_bundles(
    corpus: &Corpus,
    samples: &[(u64, u64)],
    cache: &mut RowCache,
) -> Result<Vec<Result<Bounds>>> {
    let dataset = &*corpus.dataset;
    let listed = cache.listed(&samples.iter().map(|&(sample, _)| (dataset, sample)).collect::<Vec<_>>())?;
    let stored_lengths = |(&(sample, _), listed): (&(u64, _), Result<Vec<_>>)| {
        let listed = listed?;
        Ok(members::find(&listed, &[LENGTHS.into()]).map(|(part, member)| StoredMember {
            shard: dataset.locate(sample).shard_of_part(part),
            entry: member.entry,
            key: listed[0].key.clone(),
        }))
    };
    let members: Vec<Result<Option<StoredMember<'_>>>> =
        samples.iter().zip(listed).map(stored_lengths).collect();
    let mut files =
        direct::read_members(&members.iter().flatten().flatten().collect::<Vec<_>>(), &cache.meter)?
            .into_iter();
    let bounds = |((sample, tokens), member): (&(u64, u64), Result<Option<_>>)| {
        if member?.is_none() {
            return Ok([0, *tokens].into());
        }
        bounds_of(corpus, *tokens, &files.next().expect("each member was read")?)
            .map_err(|error| error.at(format_args!("{}, {LENGTHS}", dataset.describe(*sample, &cache.meter))))
    };
    Ok(samples.iter().zip(members).map(bounds).collect())
}

fn bounds_of(corpus: &Corpus, tokens: u64, lengths_file: &[u8]) -> Result<Bounds> {
    let (mut bounds, mut end) = (vec![0], 0u64);
    for length in npy::lengths(lengths_file)? {
        end = end.saturating_add(length);
        bounds.push(end);
    }
    ensure!(
        end == tokens,
        Sample,
        "its lengths add up to {end}, but {} has {tokens} tokens; write the sample again",
        corpus.extension
    );
    Ok(bounds.into())
}
