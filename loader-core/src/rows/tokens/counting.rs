//! Counts the packed rows of each group. That is done once for a node, since it lays out every document.

use std::sync::Arc;

use loader_base::{Result, error, interrupt, parallel};
use loader_store::net;

use super::corpus::Corpus;
use super::documents::{Document, Documents};
use super::packing::{GROUP_ROWS, Packing, TooLong};
use crate::rows::RowCache;

/// One thread counts the groups of about this many tokens.
const TASK_TOKENS: u64 = 1 << 28;
/// It loads the documents of about this many tokens at once.
const LOADED_TOKENS: u64 = 1 << 26;

/// What packing one group gives.
struct Counted {
    tokens: u64,
    long_documents: u64,
    rows: u64,
}

/// Returns the tokens that are packed, the documents that are longer than a row, and then the rows of each group.
pub fn count(corpus: &Corpus, packing: &Packing) -> Result<Vec<u64>> {
    let _net = net::lease();
    let groups_of = |tokens: u64| tokens.div_ceil(GROUP_ROWS * packing.length);
    let count_task = |first: u64| {
        let mut cache = RowCache::for_one_caller(Arc::default());
        let groups: Vec<u64> = (first..packing.groups().min(first + groups_of(TASK_TOKENS))).collect();
        let mut counted = Vec::with_capacity(groups.len());
        for chunk in groups.chunks(groups_of(LOADED_TOKENS) as usize) {
            let stretches: Vec<_> = chunk.iter().map(|&group| packing.tokens_of(group)).collect();
            let documents = Documents::load(corpus, &stretches, &mut cache)?;
            for (&group, stretch) in chunk.iter().zip(&stretches) {
                interrupt::check()?;
                counted.push(count_group(corpus, packing, group, &documents.find(stretch)?)?);
            }
        }
        Ok(counted)
    };
    let mut counts = vec![0, 0];
    let firsts = (0..packing.groups()).step_by(groups_of(TASK_TOKENS) as usize);
    parallel::ordered(firsts, corpus.threads(), count_task, |groups| {
        for group in groups {
            counts[0] += group.tokens;
            counts[1] += group.long_documents;
            counts.push(group.rows);
        }
        Ok(())
    })?;
    Ok(counts)
}

fn count_group(corpus: &Corpus, packing: &Packing, group: u64, documents: &[Document]) -> Result<Counted> {
    let long = || documents.iter().filter(|it| it.tokens.end - it.tokens.start > packing.length);
    if let Some(Document { sample, offset, tokens, .. }) =
        long().next().filter(|_| packing.too_long == TooLong::Raise)
    {
        return Err(error!(
            Data,
            "{}: the document at its token {offset} has {} tokens, and a row holds {}; give too_long=\"split\", \"truncate\" or \
             \"drop\"",
            corpus.dataset.describe(*sample, &Arc::default()),
            tokens.end - tokens.start,
            packing.length
        ));
    }
    let mut tokens = 0;
    let rows =
        packing.best_fit(&packing.pieces(group, documents), |_, piece| tokens += u64::from(piece.length));
    Ok(Counted { tokens, long_documents: long().count() as u64, rows: rows as u64 })
}
