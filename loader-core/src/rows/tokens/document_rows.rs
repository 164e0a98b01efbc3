//! One row for each document, however many a sample holds. A subset of these rows chooses the documents of other rows.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use loader_base::{Result, ensure, interrupt};
use loader_format::chosen::KEY;
use loader_format::index::columns::LENGTH;
use loader_format::values::{Value, Values};
use loader_format::{Digest, Digester};
use loader_store::net;

use super::corpus::Corpus;
use super::documents::{Bounds, bounds_in_samples};
use super::{LENGTHS, MAX_LENGTH, check_divided, remembered};
use crate::dataset::selection::Bitmap;
use crate::dataset::{Dataset, part_of, starts_of, subset};
use crate::rows::recordings::{SAMPLE, START};
use crate::rows::{NOMINAL_TOKEN_BYTES, RowCache, RowShape, Rows, Segment, columns, views};

/// The lengths of this many samples' documents are read together.
const SAMPLES_AT_ONCE: usize = 256;

/// A dataset, the extension of its tokens, and which of its documents are used unless all are.
pub(super) type Origin = (Arc<Dataset>, String, Option<ChosenDocuments>);

pub struct DocumentRows {
    corpus: Corpus,
    numbers: Arc<DocumentNumbers>,
    /// The tokens that a row keeps of its document, if the caller has said.
    limit: Option<u64>,
    length: u64,
    shape: RowShape,
}

/// What the indexes say of the documents in each sample.
struct DocumentNumbers {
    /// The number of each sample's first document, and then the number of all.
    firsts: Vec<u64>,
    tokens: Vec<u64>,
}

/// The documents of a dataset that are used. A corpus of them has no gaps where the others were.
pub struct ChosenDocuments {
    numbers: Arc<DocumentNumbers>,
    chosen: Bitmap,
    /// The tokens that each sample has in chosen documents.
    pub kept_tokens: Vec<u64>,
    pub digest: Digest,
}

impl ChosenDocuments {
    pub fn stored_tokens(&self, sample: u64) -> u64 {
        self.numbers.tokens[sample as usize]
    }

    /// Returns the places in a sample of its chosen documents, given the bounds of all.
    pub fn places(&self, sample: u64, bounds: &[u64]) -> impl Iterator<Item = Range<u64>> {
        let numbered = (self.numbers.firsts[sample as usize]..).zip(bounds.windows(2));
        numbered.filter(|(number, _)| self.chosen.contains(*number)).map(|(_, pair)| pair[0]..pair[1])
    }
}

impl DocumentRows {
    /// Without a `limit`, rows are as long as the longest document.
    pub fn new(dataset: Arc<Dataset>, extension: Option<&str>, limit: Option<u64>) -> Result<Self> {
        check_divided(&dataset, "Documents")?;
        let corpus = Corpus::open(dataset, extension, None)?;
        let tokens = corpus.sample_lengths()?;
        let counts = match corpus.has_bundles {
            true => corpus.dataset.column(&format!("{LENGTHS}.{LENGTH}"))?,
            false => Values::missing(tokens.len()),
        };
        let counts = counts.iter().map(|count| if let Value::Int(count) = count { count as u64 } else { 1 });
        let length = limit.map_or_else(|| longest_document(&corpus, &tokens), Ok)?;
        ensure!(
            (1..=MAX_LENGTH).contains(&length),
            Usage,
            "length must be between 1 and 2**28, not {length}"
        );
        Ok(Self {
            numbers: Arc::new(DocumentNumbers { firsts: starts_of(counts.chain([0])), tokens }),
            shape: RowShape::Tokens { length, extension: corpus.extension.clone(), multiple_of: 1 },
            corpus,
            limit,
            length,
        })
    }

    /// Returns the dataset and the extension of the tokens, if these rows are documents. If they are a subset of those,
    /// it also says which.
    pub(super) fn behind(rows: &Arc<dyn Rows>) -> Result<Option<Origin>> {
        let (whole, chosen) = views::whole_and_chosen(rows);
        let Some(own) = (&*whole as &dyn Any).downcast_ref::<Self>() else { return Ok(None) };
        let chosen = chosen.map(|chosen| own.choose(chosen)).transpose()?;
        Ok(Some((own.corpus.dataset.clone(), own.corpus.extension.clone(), chosen)))
    }

    fn choose(&self, chosen: Bitmap) -> Result<ChosenDocuments> {
        let all =
            Digester::default().digest(self.corpus.dataset.digest()).bytes(&self.corpus.extension).finish();
        let digest = subset::digest(all, self.count(), &chosen)?;
        let kept_tokens = remembered::numbers(digest, || {
            let mut kept = vec![0; self.numbers.tokens.len()];
            self.for_each_place(&chosen, |sample, place| kept[sample as usize] += place.end - place.start)?;
            Ok(kept)
        })?;
        Ok(ChosenDocuments { numbers: self.numbers.clone(), chosen, kept_tokens, digest })
    }

    /// Returns a document's sample, and its number there.
    fn locate(&self, row: u64) -> (u64, usize) {
        let (sample, number) = part_of(&self.numbers.firsts, row);
        (sample as u64, number as usize)
    }

    fn bounds(&self, samples: &[u64], cache: &mut RowCache) -> Result<Vec<Result<Bounds>>> {
        let sized = || samples.iter().map(|&sample| (sample, self.numbers.tokens[sample as usize]));
        if !self.corpus.has_bundles {
            return Ok(sized().map(|(_, tokens)| Ok([0, tokens].into())).collect());
        }
        let found = bounds_in_samples(&self.corpus, sized().collect(), cache)?;
        Ok(samples.iter().map(|sample| found[sample].clone()).collect())
    }

    /// Hands `take` the sample of each of these documents, and its place there.
    fn for_each_place(&self, rows: &Bitmap, mut take: impl FnMut(u64, Range<u64>)) -> Result<()> {
        let (_net, mut cache) = (net::lease(), RowCache::for_one_caller(Arc::default()));
        let mut places = rows.iter().map(|row| self.locate(row)).peekable();
        let samples = Vec::from_iter(places.clone().map(|(sample, _)| sample).collect::<Bitmap>());
        for samples in samples.chunks(SAMPLES_AT_ONCE) {
            interrupt::check()?;
            for (&sample, bounds) in samples.iter().zip(self.bounds(samples, &mut cache)?) {
                let bounds = bounds?;
                while let Some((_, number)) = places.next_if(|&(owner, _)| owner == sample) {
                    take(sample, place_in(&bounds, number)?);
                }
            }
        }
        Ok(())
    }

    fn digest_on(&self, dataset: Digest) -> Digest {
        digest_of(dataset, &self.corpus.extension, self.limit)
    }
}

fn digest_of(dataset: Digest, extension: &str, limit: Option<u64>) -> Digest {
    Digester::default()
        .bytes("documents")
        .digest(dataset)
        .bytes(extension)
        .number(limit.unwrap_or(0))
        .finish()
}

/// Returns the length of a row that cuts no document, given the tokens of each sample.
fn longest_document(corpus: &Corpus, tokens: &[u64]) -> Result<u64> {
    let read = || {
        let (_net, mut cache) = (net::lease(), RowCache::for_one_caller(Arc::default()));
        let mut longest = 0;
        for (first, sizes) in (0..).step_by(SAMPLES_AT_ONCE).zip(tokens.chunks(SAMPLES_AT_ONCE)) {
            let samples = (first..).zip(sizes.iter().copied());
            interrupt::check()?;
            for (sample, bounds) in bounds_in_samples(corpus, samples.collect(), &mut cache)? {
                // A sample whose lengths cannot be read fails with its rows, and counts as one document here.
                let bounds = bounds.unwrap_or_else(|_| [0, tokens[sample as usize]].into());
                longest = bounds.windows(2).map(|pair| pair[1] - pair[0]).fold(longest, u64::max);
            }
        }
        Ok(vec![longest])
    };
    let longest = match corpus.has_bundles {
        true => remembered::numbers(digest_of(corpus.dataset.digest(), &corpus.extension, None), read)?.pop(),
        false => tokens.iter().copied().max(),
    };
    Ok(longest.unwrap_or(1).clamp(1, MAX_LENGTH))
}

fn place_in(bounds: &[u64], number: usize) -> Result<Range<u64>> {
    ensure!(
        number + 1 < bounds.len(),
        Sample,
        "a sample's {LENGTHS} is not one list of lengths; write it again"
    );
    Ok(bounds[number]..bounds[number + 1])
}

impl Rows for DocumentRows {
    fn dataset(&self) -> &Arc<Dataset> {
        &self.corpus.dataset
    }

    fn count(&self) -> u64 {
        self.numbers.firsts[self.numbers.tokens.len()]
    }

    fn digest(&self) -> Digest {
        self.digest_on(self.corpus.dataset.digest())
    }

    fn numbering(&self) -> Digest {
        digest_of(self.corpus.dataset.digest(), &self.corpus.extension, None)
    }

    fn shape(&self) -> &RowShape {
        &self.shape
    }

    fn segments(&self, row: u64, cache: &mut RowCache, out: &mut Vec<Segment>) -> Result<()> {
        let (sample, number) = self.locate(row);
        let place = place_in(&self.bounds(&[sample], cache)?.swap_remove(0)?, number)?;
        ensure!(
            !place.is_empty(),
            Sample,
            "document {row} has no tokens; leave such documents out with subset(documents.column(\"length\") > 0)"
        );
        let kept = place.start..place.end.min(place.start + self.length);
        out.push(Segment::elements(sample, kept, self.numbers.tokens[sample as usize]));
        Ok(())
    }

    fn prepare(&self, rows: &[u64], cache: &mut RowCache) -> Result<()> {
        let samples: Bitmap = rows.iter().map(|&row| self.locate(row).0).collect();
        self.bounds(&Vec::from_iter(samples), cache).map(drop)
    }

    fn sample_of(&self, row: u64) -> Option<u64> {
        Some(self.locate(row).0)
    }

    fn nominal_size(&self) -> u64 {
        NOMINAL_TOKEN_BYTES * self.corpus.tokens().div_ceil(self.count())
    }

    fn before_append(&self, digest: Digest) -> Result<Option<Arc<dyn Rows>>> {
        let earlier = self.corpus.dataset.before_append(|dataset, _| self.digest_on(dataset) == digest);
        let extension = Some(self.corpus.extension.as_str());
        earlier.map(|it| Ok(Arc::new(Self::new(it, extension, self.limit)?) as _)).transpose()
    }

    fn column_names(&self) -> Vec<String> {
        [LENGTH, SAMPLE, START]
            .map(String::from)
            .into_iter()
            .chain(self.corpus.dataset.chosen_names())
            .collect()
    }

    fn column(&self, name: &str, rows: &Bitmap) -> Result<Values> {
        match name {
            KEY => columns::values(self, name, rows),
            LENGTH | START => {
                let mut values = Vec::new();
                let value =
                    |place: Range<u64>| if name == START { place.start } else { place.end - place.start };
                self.for_each_place(rows, |_, place| values.push(value(place)))?;
                columns::whole_numbers(values)
            }
            _ => columns::of_samples(self, name, rows),
        }
    }

    fn check_keeps_chats(&self, _mask: &str, _is_named: bool) -> Result<()> {
        Ok(())
    }
}
