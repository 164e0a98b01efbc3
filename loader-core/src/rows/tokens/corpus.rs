//! A dataset's tokens as one sequence, in storage order: how long it is, and which samples hold a part of it.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use loader_base::stats::Meter;
use loader_base::{Result, ensure, error, parallel, text};
use loader_format::Digester;
use loader_format::index::columns::{BYTES, LENGTH};
use loader_format::values::{Value, Values};
use loader_store::net;

use super::{ChosenDocuments, LENGTHS, remembered};
use crate::dataset::{Dataset, shard_columns};
use crate::rows::check_one_tokenizer;

const USUAL_EXTENSION: &str = "tokens.npy";

pub struct Corpus {
    /// A number that no other corpus of this process has, under which it is known in a cache.
    pub id: u64,
    pub dataset: Arc<Dataset>,
    pub extension: String,
    /// The name of its column of lengths.
    column: String,
    /// Whether any sample may hold several documents.
    pub has_bundles: bool,
    pub is_local: bool,
    /// If only some documents are used, the sequence consists of those.
    pub chosen: Option<ChosenDocuments>,
    /// The first sample of each section, and then the end. A section is the samples that come from one shard.
    first_samples: Vec<u64>,
    /// The first token of each section, and then the end.
    first_tokens: Vec<u64>,
}

const USUAL_IDS: [&str; 3] = ["input_ids", "tokens", "token_ids"];

/// Returns the extension of a dataset's tokens, and refuses a dataset that rows cannot be made from.
pub fn checked_extension(dataset: &Dataset, given: Option<&str>) -> Result<String> {
    if let Some(shard) = dataset.shard_without_columns() {
        return Err(shard_columns::old_index(shard));
    }
    check_one_tokenizer(dataset.catalogs().into_iter().map(|it| (it.folder.to_string(), it)))?;
    let mut arrays = dataset.members_with(LENGTH);
    arrays.remove(LENGTHS);
    // Lists of labels, such as the column `labels` beside `input_ids`, are tokens only if the caller says so.
    arrays.retain(|&array| given == Some(array) || array.rsplit('.').nth(1) != Some("cls"));
    let columns = dataset.catalogs().into_iter().flat_map(|catalog| &catalog.source_columns);
    if let Some(ids) = columns.map(|column| &column.name).find(|name| USUAL_IDS.contains(&name.as_str())) {
        ensure!(
            !arrays.is_empty(),
            Usage,
            "the ids of the column {ids} are not stored as tokens; run `shardtool pack SRC DST --tokens-column {ids}`, \
             and then open DST"
        );
    }
    let only = arrays.first().filter(|_| arrays.len() == 1).copied();
    let extension = given.or(only).unwrap_or(USUAL_EXTENSION);
    ensure!(
        !arrays.is_empty(),
        Usage,
        "the samples have no .npy member that can be tokens, only {}; to make tokens of text, run `shardtool pack --tokenizer`",
        text::first_few(dataset.members_with(BYTES))
    );
    ensure!(
        arrays.contains(extension),
        Usage,
        "the samples have no array {extension}, only {}; name the tokens with ext=",
        text::first_few(&arrays)
    );
    Ok(extension.to_owned())
}

fn first_samples(dataset: &Dataset) -> Vec<u64> {
    let mut starts = vec![0];
    let mut start = 0;
    while start < dataset.samples() {
        let place = dataset.locate(start);
        let is_inside = |number: u64| dataset.locate(number).shard.id == place.shard.id;
        // The section ends where its shard does, or sooner in a subset.
        let mut inside = start;
        let mut outside = dataset.samples().min(start + place.shard.summary.samples - place.row);
        while inside + 1 < outside {
            let middle = inside.midpoint(outside);
            *if is_inside(middle) { &mut inside } else { &mut outside } = middle;
        }
        start = outside;
        starts.push(start);
    }
    starts
}

impl Corpus {
    pub fn open(
        dataset: Arc<Dataset>,
        extension: Option<&str>,
        chosen: Option<ChosenDocuments>,
    ) -> Result<Self> {
        let extension = checked_extension(&dataset, extension)?;
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut corpus = Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            column: format!("{extension}.{LENGTH}"),
            extension,
            has_bundles: dataset.members_with(BYTES).contains(LENGTHS),
            first_samples: first_samples(&dataset),
            first_tokens: vec![0],
            is_local: dataset.is_local(),
            dataset,
            chosen,
        };
        for total in corpus.section_totals()? {
            corpus.first_tokens.push(corpus.tokens().saturating_add(total));
        }
        ensure!(corpus.tokens() > 0, Data, "every {} is empty, so there are no tokens", corpus.extension);
        Ok(corpus)
    }

    /// Returns the number of tokens in each section. It comes from the manifests if they have it, and is otherwise counted
    /// once from the indexes.
    fn section_totals(&self) -> Result<Vec<u64>> {
        let sections = 0..self.first_samples.len() - 1;
        if self.chosen.is_some() {
            return sections
                .map(|section| Ok(self.lengths(section, &Arc::default())?.iter().sum()))
                .collect();
        }
        if let Some(listed) = sections.clone().map(|section| self.listed_total(section)).collect() {
            return Ok(listed);
        }
        let name = Digester::default().digest(self.dataset.digest()).bytes(&self.column).finish();
        remembered::numbers(name, || {
            let _net = net::lease();
            let meter = Arc::default();
            let total = |section| Ok(self.lengths(section, &meter)?.iter().sum());
            parallel::map(sections, self.threads(), total)
        })
    }

    fn listed_total(&self, section: usize) -> Option<u64> {
        let samples = self.samples_of(section);
        let shard = self.dataset.locate(samples.start).shard;
        let is_whole = samples.end - samples.start == shard.summary.samples && self.dataset.follows_storage();
        let catalog = &shard.catalog;
        let all_have_it = catalog.columns.built_in.get(&self.column)?.samples == catalog.samples;
        let total = catalog.shard_lengths.get(&shard.summary.digest)?.get(&self.extension)?;
        let is_possible = *total <= shard.summary.size;
        (is_whole && is_possible && all_have_it && self.dataset.most_parts() == 1).then_some(*total)
    }

    /// Returns how many threads should read the corpus.
    pub fn threads(&self) -> usize {
        parallel::read_threads(self.is_local)
    }

    pub fn tokens(&self) -> u64 {
        self.first_tokens[self.first_tokens.len() - 1]
    }

    fn samples_of(&self, section: usize) -> Range<u64> {
        self.first_samples[section]..self.first_samples[section + 1]
    }

    /// Returns the sections that hold any of these tokens.
    pub(crate) fn sections(&self, tokens: &Range<u64>) -> Range<usize> {
        let first = self.first_tokens.partition_point(|&start| start <= tokens.start) - 1;
        first..self.first_tokens.partition_point(|&start| start < tokens.end)
    }

    pub fn first_sample(&self, section: usize) -> u64 {
        self.first_samples[section]
    }

    /// Returns the number of tokens in each sample.
    pub fn sample_lengths(&self) -> Result<Vec<u64>> {
        let (_net, meter) = (net::lease(), Arc::default());
        let sections = 0..self.first_samples.len() - 1;
        Ok(parallel::map(sections, self.threads(), |section| self.lengths(section, &meter))?.concat())
    }

    /// Returns the number of tokens in each of a section's samples.
    fn lengths(&self, section: usize, meter: &Arc<Meter>) -> Result<Vec<u64>> {
        if let Some(chosen) = &self.chosen {
            return Ok(self.samples_of(section).map(|sample| chosen.kept_tokens[sample as usize]).collect());
        }
        let mut columns: HashMap<u64, Values> = HashMap::default();
        let length = |number: u64| {
            let mut length = None;
            for (shard, row) in self.dataset.locate(number).parts() {
                let column = match columns.entry(shard.id) {
                    Entry::Occupied(loaded) => loaded.into_mut(),
                    Entry::Vacant(new) => new.insert(shard_columns::built_in(shard, &self.column, meter)?),
                };
                if let Value::Int(found) = column.get(row as usize) {
                    ensure!(
                        found as u64 <= shard.summary.size,
                        Data,
                        "{}: its {} claims {found} tokens, which is more than its shard holds; write it again",
                        self.dataset.describe(number, meter),
                        self.extension
                    );
                    length = Some(found as u64);
                }
            }
            length.ok_or_else(|| {
                error!(
                    Data,
                    "{}: it has no {} that is an array; leave such samples out with \
                     data.subset(data.column({:?}) > 0)",
                    self.dataset.describe(number, meter),
                    self.extension,
                    self.column
                )
            })
        };
        self.samples_of(section).map(length).collect()
    }

    /// Returns where each of a section's samples begins in the sequence, and then where the last one ends.
    pub fn offsets(&self, section: usize, meter: &Arc<Meter>) -> Result<Vec<u64>> {
        let mut offsets = vec![self.first_tokens[section]];
        for length in self.lengths(section, meter)? {
            offsets.push(offsets[offsets.len() - 1].saturating_add(length));
        }
        ensure!(
            offsets.last() == Some(&self.first_tokens[section + 1]),
            Data,
            "the manifest and the index of {} disagree on its tokens; run `shardtool index --overwrite`",
            self.dataset.locate(self.first_sample(section)).shard.location()
        );
        Ok(offsets)
    }
}
