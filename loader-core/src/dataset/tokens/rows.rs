//! A corpus cut into numbered rows. They come in groups, each of which is laid out from its documents alone.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use loader_base::stats::Meter;
use loader_base::{Result, ensure, error, interrupt, parallel};
use loader_format::{Digest, Digester};
use loader_store::net;
use serde::Deserialize;

use super::corpus::Corpus;
use super::documents::{Document, Documents};
use super::kept;
use super::layout::Layout;
use super::packing::{GROUP_ROWS, Packing, TooLong};
use super::windows::Windows;
use crate::dataset::Dataset;

const MAX_LENGTH: u64 = 1 << 28;
const MAX_TOKENS: u64 = 1 << 48;
/// A thread counts this many consecutive groups at a time.
const GROUPS_IN_A_TASK: u64 = 64;
const COUNTING_MEMORY: u64 = 64 << 20;
/// The order takes a token to have this size, so that it does not depend on their type.
const NOMINAL_TOKEN_BYTES: u64 = 2;
/// And it takes a group to have this size, so that a run holds several however long the rows are.
const NOMINAL_GROUP_BYTES: u64 = 1 << 20;

/// The caller's choices.
#[derive(Clone, Deserialize)]
pub struct RowOptions {
    pub extension: Option<String>,
    pub length: u64,
    pub method: Method,
    /// A seed that moves the cuts, unless it is 0.
    pub regroup: u64,
    /// Whether the caller chose what becomes of long documents. It does not affect the rows.
    #[serde(default)]
    pub is_too_long_chosen: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Windows { overlap: u64 },
    Packed { too_long: TooLong },
}

pub struct TokenRows {
    /// Unique in the process.
    pub(super) id: u64,
    pub(super) corpus: Corpus,
    pub(super) length: u64,
    pub(super) digest: Digest,
    /// The tokens that are in any row.
    pub(super) tokens: u64,
    /// The number of documents that are split over several packed rows although the caller did not ask for that.
    pub(super) split_by_default: u64,
    cut: Cut,
}

enum Cut {
    Windows(Windows),
    /// With the first row of each group, and then the end.
    Packed(Packing, Vec<u64>),
}

impl RowOptions {
    fn check(&self) -> Result<()> {
        let length = self.length;
        ensure!(
            (1..=MAX_LENGTH).contains(&length),
            Usage,
            "length must be between 1 and 2**28, not {length}"
        );
        if let Method::Windows { overlap } = self.method {
            ensure!(overlap < length, Usage, "overlap must be less than the length, {length}, not {overlap}");
        }
        Ok(())
    }

    fn digest(&self, corpus: &Corpus) -> Digest {
        let mut digester = Digester::default();
        match self.method {
            Method::Windows { overlap } => digester.bytes("windows").number(overlap),
            Method::Packed { too_long } => digester.bytes("packed").number(too_long as u64),
        };
        digester.digest(corpus.dataset.digest()).bytes(&corpus.extension);
        digester.number(self.length).number(self.regroup).finish()
    }
}

impl TokenRows {
    pub(super) fn new(dataset: Arc<Dataset>, options: &RowOptions) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        options.check()?;
        let corpus = Corpus::open(dataset, options.extension.as_deref())?;
        let (tokens, length) = (corpus.tokens(), options.length);
        ensure!(tokens < MAX_TOKENS, Data, "there may be at most 2**48 tokens, not {tokens}");
        let cut = match options.method {
            Method::Windows { overlap } => {
                Cut::Windows(Windows::new(tokens, length, overlap, options.regroup))
            }
            Method::Packed { too_long } => {
                Cut::Packed(Packing::new(tokens, length, too_long, options.regroup), Vec::new())
            }
        };
        let digest = options.digest(&corpus);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self { id, corpus, length, digest, tokens, split_by_default: 0, cut }.counted(options)
    }

    /// Fills in the rows of each packed group.
    fn counted(mut self, options: &RowOptions) -> Result<Self> {
        let Cut::Packed(packing, _) = &self.cut else { return Ok(self) };
        let counts = kept::numbers(self.counts_name(), || self.count(packing))?;
        let (&[packed_tokens, long_documents], group_rows) =
            counts.split_first_chunk().expect("the totals come first");
        self.split_by_default = if options.is_too_long_chosen { 0 } else { long_documents };
        let length = self.length;
        ensure!(
            packed_tokens > 0,
            Data,
            "every document is longer than {length} tokens, and would be dropped"
        );
        if packed_tokens < self.tokens {
            log::warn!(
                "too_long leaves out {} of {} tokens, from documents that are longer than {length}",
                self.tokens - packed_tokens,
                self.tokens
            );
        }

        self.tokens = packed_tokens;
        if let Cut::Packed(_, first_rows) = &mut self.cut {
            first_rows.push(0);
            group_rows.iter().for_each(|rows| first_rows.push(first_rows[first_rows.len() - 1] + rows));
        }
        Ok(self)
    }

    fn counts_name(&self) -> Digest {
        Digester::default().digest(self.digest).bytes("tokens, long documents, rows").finish()
    }

    /// Counts the tokens that are packed, the documents that are longer than a row, and the rows of each group.
    fn count(&self, packing: &Packing) -> Result<Vec<u64>> {
        let _net = net::lease();
        let meter = Arc::<Meter>::default();
        let finder = Documents::new(COUNTING_MEMORY, meter.clone());
        let count_group = |group: u64| {
            interrupt::check()?;
            let documents = finder.find(self, &packing.tokens_of(group))?;
            if packing.too_long == TooLong::Raise {
                self.refuse_long(&documents, &meter)?;
            }
            let mut tokens = 0;
            let pieces = packing.pieces(group, &documents);
            let rows = packing.best_fit(&pieces, |_, piece| tokens += u64::from(piece.length));
            let long = documents.iter().filter(|it| it.tokens.end - it.tokens.start > self.length).count();
            Ok((tokens, long as u64, rows as u64))
        };
        let count_from = |first: u64| {
            (first..packing.groups().min(first + GROUPS_IN_A_TASK))
                .map(count_group)
                .collect::<Result<Vec<_>>>()
        };

        let mut counts = vec![0, 0];
        let firsts = (0..packing.groups()).step_by(GROUPS_IN_A_TASK as usize);
        parallel::ordered(firsts, self.corpus.threads(), count_from, |groups| {
            for (tokens, long, rows) in groups {
                counts[0] += tokens;
                counts[1] += long;
                counts.push(rows);
            }
            Ok(())
        })?;
        Ok(counts)
    }

    fn refuse_long(&self, documents: &[Document], meter: &Arc<Meter>) -> Result<()> {
        match documents.iter().find(|it| it.tokens.end - it.tokens.start > self.length) {
            None => Ok(()),
            Some(Document { sample, sample_start, tokens, .. }) => Err(error!(
                Data,
                "{}: the document at its token {} has {} tokens, and a row holds {}; give too_long=\"split\", \
                 \"truncate\" or \"drop\"",
                self.corpus.describe(*sample, meter),
                tokens.start - sample_start,
                tokens.end - tokens.start,
                self.length
            )),
        }
    }

    pub(super) fn are_windows(&self) -> bool {
        matches!(self.cut, Cut::Windows(_))
    }

    pub(super) fn rows(&self) -> u64 {
        match &self.cut {
            Cut::Windows(windows) => windows.rows(),
            Cut::Packed(_, first_rows) => first_rows[first_rows.len() - 1],
        }
    }

    /// What the order takes a row's size to be.
    pub(super) fn nominal_size(&self) -> u64 {
        match self.cut {
            Cut::Windows(_) => self.length * NOMINAL_TOKEN_BYTES,
            Cut::Packed(..) => NOMINAL_GROUP_BYTES / GROUP_ROWS,
        }
    }

    /// How many of a row's first tokens are in no later row.
    pub(super) fn stride(&self) -> u64 {
        match &self.cut {
            Cut::Windows(windows) => windows.stride,
            Cut::Packed(..) => self.length,
        }
    }

    /// A row's group, and its place there.
    pub(super) fn locate(&self, row: u64) -> (u64, usize) {
        match &self.cut {
            Cut::Windows(windows) => windows.locate(row),
            Cut::Packed(_, first_rows) => {
                let group = first_rows.partition_point(|&first| first <= row) - 1;
                (group as u64, (row - first_rows[group]) as usize)
            }
        }
    }

    /// The stretch of the corpus whose documents make a group.
    pub(super) fn tokens_of(&self, group: u64) -> Range<u64> {
        match &self.cut {
            Cut::Windows(windows) => windows.tokens_of(group),
            Cut::Packed(packing, _) => packing.tokens_of(group),
        }
    }

    pub(super) fn layout(&self, group: u64, documents: &[Document]) -> Result<Layout> {
        match &self.cut {
            Cut::Windows(windows) => Ok(windows.layout(group, documents)),
            Cut::Packed(packing, first_rows) => {
                let layout = packing.layout(group, documents);
                let counted = first_rows[group as usize + 1] - first_rows[group as usize];
                ensure!(
                    layout.rows() as u64 == counted,
                    Data,
                    "the rows that were counted do not match the documents; remove {}.counts from {}",
                    self.counts_name(),
                    crate::dataset::auto_index::folder()?.display()
                );
                Ok(layout)
            }
        }
    }
}
