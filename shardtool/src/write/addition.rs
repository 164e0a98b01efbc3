//! Shards that join others in a folder: those of one part of many, or those appended to a dataset.
//!
//! They get names that no listed shard has, so whatever is there stays whole until the manifest is replaced.
//! A part ends by leaving a receipt, and [`finish_parts`] publishes them all once every receipt is there.

use std::collections::BTreeMap;
use std::ops::Range;

use itertools::Itertools;
use loader_base::{Result, ensure, error, parallel, text};
use loader_core::dataset::selection::Bitmap;
use loader_core::dataset::{Catalog, source};
use loader_format::Digest;
use loader_format::index::IndexedShard;
use loader_format::manifest::{
    self, ColumnList, LAYER_SUBSET, LayerBase, Listing, Manifest, Tokenizer, UNFINISHED,
};
use loader_format::values::ValueType;
use loader_store::{Access, FolderLock, Location, net};
use serde::{Deserialize, Serialize};

use super::folder::{self, files_of, part_shard_name, shard_name};
use super::shard::index_of;
use super::{WriterOptions, columns, coverage};

const RECEIPT: &str = "shardline.part-";
/// Holds how often the parts have been started afresh, if they ever were.
const RERUNS: &str = "shardline.reruns";
const MARKER: &[u8] = b"Shards are still being added to this folder.\n";

/// Says what to do with a dataset that is already at the destination.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Existing {
    Refuse,
    Replace,
    Append,
}

#[derive(Clone, Copy)]
pub struct WriterPart {
    pub number: u64,
    pub count: u64,
}

/// What all parts must agree on.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Terms {
    parts: u64,
    existing: Existing,
    /// The dataset that was there when writing began.
    old: Option<Digest>,
    classes: Option<Vec<String>>,
    columns: Vec<String>,
    layer_of: Option<LayerBase>,
}

#[derive(Serialize, Deserialize)]
struct Receipt {
    terms: Terms,
    #[serde(default)]
    tokenizer: Option<Tokenizer>,
    shards: Vec<(String, IndexedShard)>,
    /// The number in [`RERUNS`] when the part ended.
    #[serde(default)]
    reruns: u64,
    /// If the part belongs to a layer, these are the runs of the base's samples that it has.
    #[serde(default)]
    covered: Vec<Range<u64>>,
}

pub struct Addition {
    part: Option<WriterPart>,
    terms: Terms,
    tokenizer: Option<Tokenizer>,
    /// The number of the first new shard, which is higher than that of any listed shard.
    first_number: usize,
    /// The types of the chosen columns in the dataset that is being appended to.
    old_types: BTreeMap<String, Option<ValueType>>,
    lock: FolderLock,
}

fn receipt_name(part: u64) -> String {
    format!("{RECEIPT}{part:06}")
}

fn reruns_in(folder: &Location) -> Result<u64> {
    let text = folder.join(RERUNS).read_if_present(64)?.unwrap_or_default();
    Ok(text::name(&text).trim().parse().unwrap_or(0))
}

/// Removes a part's receipt. A part that had already finished is begun again only if the whole job is, so the other
/// parts that have finished are then out of date. Parts that notice this together write the same number.
fn reopen(folder: &Location, part: u64) -> Result<()> {
    let file = folder.join(receipt_name(part));
    let Some(bytes) = file.read_if_present(manifest::MAX_SIZE)? else { return Ok(()) };
    let reruns = reruns_in(folder)?;
    if serde_json::from_slice(&bytes).is_ok_and(|receipt: Receipt| receipt.reruns == reruns) {
        folder.join(RERUNS).put((reruns + 1).to_string().as_bytes(), true)?;
    }
    file.remove()
}

/// Returns the tokenizer of a dataset to which samples are added. If only one side names a tokenizer, it stands for both.
fn common_tokenizer(earlier: Option<Tokenizer>, later: Option<Tokenizer>) -> Result<Option<Tokenizer>> {
    if let (Some(earlier), Some(later)) = (&earlier, &later) {
        ensure!(
            earlier.digest == later.digest,
            Usage,
            "the tokenizer {} numbers its tokens differently from {}, which made the samples before these; use that \
             one, or write another dataset",
            later.name,
            earlier.name
        );
    }
    Ok(earlier.or(later))
}

impl Terms {
    /// Takes over the columns and classes of the dataset that is appended to, and refuses any that conflict.
    fn follow(&mut self, old: &Manifest, folder: &Location) -> Result<()> {
        ensure!(old.layer_of.is_none(), Usage, "{folder} is a layer; make it again with `shardtool layer`");
        if let Some(new) = self.columns.iter().find(|name| !old.columns.chosen.contains_key(*name)) {
            let command = Catalog::new(folder, old).index_command(Some(new));
            return Err(error!(Usage, "{folder} has no column {new:?}; first add it with `{command}`"));
        }
        self.columns = old.columns.chosen.keys().cloned().collect();
        if let (Some(new), Some(old)) = (&self.classes, &old.classes) {
            ensure!(
                new.starts_with(old),
                Usage,
                "{folder} numbers its classes differently; give its classes, with any new ones after them"
            );
        }
        self.classes = self.classes.take().or_else(|| old.classes.clone());
        Ok(())
    }
}

impl Addition {
    pub fn begin(folder: &Location, options: WriterOptions, layer_of: Option<LayerBase>) -> Result<Self> {
        let WriterOptions { part, existing, overwrite_advice, classes, columns, mut tokenizer, .. } = options;
        let lock = folder::lock(folder, part.map_or(Access::Exclusive, |part| Access::Part(part.number)))?;
        let folder = &lock.folder().clone();
        let found = folder::names(folder)?;
        folder::holds_dataset(folder, &found, existing != Existing::Refuse, overwrite_advice)?;
        let old = match existing {
            Existing::Append if found.contains(manifest::NAME) => source::manifest_in(folder)?,
            _ => folder::old_manifest(folder)?,
        };
        let parts = part.map_or(1, |part| part.count);
        let mut terms =
            Terms { parts, existing, old: old.as_ref().map(Manifest::digest), classes, columns, layer_of };
        if existing == Existing::Append {
            if let Some(unlisted) = folder::unlisted_tar(&found, old.as_ref()) {
                return Err(error!(
                    Data,
                    "{folder} holds {unlisted}, which no manifest lists; move it, or run `shardtool index --overwrite`"
                ));
            }
            old.iter().try_for_each(|old| terms.follow(old, folder))?;
            let earlier = old.as_ref().and_then(|old| old.tokenizer.clone());
            tokenizer = common_tokenizer(earlier, tokenizer).map_err(|error| error.at(folder))?;
        }

        folder.join(UNFINISHED).put(MARKER, true)?;
        part.iter().try_for_each(|part| reopen(folder, part.number))?;
        let listed = old.iter().flat_map(|old| &old.shards);
        let first_number =
            listed.filter_map(|it| folder::shard_number(&it.name)).max().map_or(0, |last| last + 1);
        let kept = old.filter(|_| existing == Existing::Append);
        let old_types = kept.map(|old| old.columns.chosen).unwrap_or_default();
        Ok(Self { part, terms, tokenizer, first_number, old_types, lock })
    }

    /// Returns the type that a column has in the samples before these.
    pub(crate) fn old_type(&self, column: &str) -> Option<ValueType> {
        *self.old_types.get(column)?
    }

    pub fn columns(&self) -> &[String] {
        &self.terms.columns
    }

    fn name(&self, number: usize) -> String {
        match self.part {
            Some(part) => part_shard_name(self.first_number, part.number, number),
            None => shard_name(self.first_number + number),
        }
    }

    pub fn location(&self, number: usize) -> Location {
        self.lock.folder().join(self.name(number))
    }

    pub fn end(self, shards: Vec<IndexedShard>, covered: &Bitmap) -> Result<()> {
        let shards = (0..).map(|number| self.name(number)).zip(shards).collect();
        let Some(part) = self.part else {
            return publish(&self.lock, &self.terms, self.tokenizer, shards, covered);
        };
        let reruns = reruns_in(self.lock.folder())?;
        let join = |run: Range<u64>, next: Range<u64>| {
            if run.end == next.start { Ok(run.start..next.end) } else { Err((run, next)) }
        };
        let covered = covered.iter().map(|number| number..number + 1).coalesce(join).collect();
        let receipt = Receipt { terms: self.terms, tokenizer: self.tokenizer, shards, reruns, covered };
        let receipt = serde_json::json!(receipt).to_string();
        self.lock.confirm()?;
        self.lock.folder().join(receipt_name(part.number)).put(receipt.as_bytes(), true)
    }

    /// Removes the first `count` shards.
    pub fn abandon(self, count: usize) -> Result<()> {
        let has_columns = !self.terms.columns.is_empty();
        let files: Vec<_> = (0..count).flat_map(|number| files_of(&self.name(number), has_columns)).collect();
        parallel::map(files, parallel::io_threads(), |name| self.lock.folder().join(name).remove())?;
        // Other parts may still be writing.
        if self.part.is_some() { Ok(()) } else { self.lock.folder().join(UNFINISHED).remove() }
    }
}

fn publish(
    lock: &FolderLock,
    terms: &Terms,
    tokenizer: Option<Tokenizer>,
    added: Vec<(String, IndexedShard)>,
    covered: &Bitmap,
) -> Result<()> {
    let folder = lock.folder();
    let old = folder::old_manifest(folder)?;
    ensure!(
        old.as_ref().map(Manifest::digest) == terms.old,
        Exists,
        "another writer has changed the dataset in {folder} meanwhile; write these samples again"
    );
    let kept = old.as_ref().filter(|_| terms.existing == Existing::Append);
    let mut shards = kept.map(listed_shards).unwrap_or_default();
    shards.extend(added.into_iter().map(|(name, shard)| (Listing::of(name, &shard), shard)));
    ensure!(!shards.is_empty(), Usage, "no sample was written, and a dataset cannot be empty");

    let with_indexes = shards.iter().map(|(listing, shard)| (index_of(&folder.join(&listing.name)), shard));
    let columns = columns::settle(&with_indexes.collect::<Vec<_>>(), true)?;
    let listings = shards.into_iter().map(|(listing, _)| listing).collect();
    let mut new = Manifest::new(listings, columns, terms.classes.clone());
    (new.tokenizer, new.layer_of) = (tokenizer, terms.layer_of);
    if let Some(subset) = terms.layer_of.and_then(|base| coverage::saved_subset(base, covered)) {
        folder.join(format!("{LAYER_SUBSET}{}", new.digest())).put(&subset, true)?;
    }
    new.source_columns = kept.map(|old| old.source_columns.clone()).unwrap_or_default();
    if let Some(old) = old.as_ref().filter(|_| terms.existing == Existing::Replace) {
        folder::retire(folder, old, new.digest(), false, true)?;
    }
    lock.confirm()?;
    folder.join(manifest::NAME).put(&new.encode(), true)?;
    folder::clear_up(folder, old.as_ref(), &new)
}

/// Lists a manifest's shards. It has only the totals of its built-in columns, so the first shard gets them all.
fn listed_shards(manifest: &Manifest) -> Vec<(Listing, IndexedShard)> {
    let mut built_in = manifest.columns.built_in.clone();
    let shard = |listing: &Listing| {
        let columns =
            ColumnList { built_in: std::mem::take(&mut built_in), chosen: manifest.columns.chosen.clone() };
        (listing.clone(), IndexedShard { summary: listing.summary(), columns })
    };
    manifest.shards.iter().map(shard).collect()
}

/// Publishes the shards of all parts as one dataset, in the order of the parts.
pub fn finish_parts(folder: &Location) -> Result<()> {
    let _net = net::lease();
    let lock = folder::lock(folder, Access::Exclusive)?;
    let folder = lock.folder();
    let found = folder::names(folder)?;
    let read = |part: u64| -> Result<Receipt> {
        let file = folder.join(receipt_name(part));
        serde_json::from_slice(&file.read(manifest::MAX_SIZE)?)
            .map_err(|cause| error!(Data, "{file} is damaged ({cause}); write part {part} again"))
    };
    let receipts: Vec<String> = found.iter().filter(|name| name.starts_with(RECEIPT)).cloned().collect();
    let first = receipts.iter().filter_map(|name| name[RECEIPT.len()..].parse().ok()).min().ok_or_else(|| {
        error!(Data, "{folder} holds no finished parts that are still to be published; call finish once, after every part's Writer has been closed")
    })?;
    let terms = read(first)?.terms;
    let lacking = || (0..terms.parts).filter(|&part| !found.contains(&receipt_name(part)));
    ensure!(
        lacking().next().is_none(),
        Data,
        "of the {} parts in {folder}, these are not finished: {}; wait for their Writers to close, or write them again",
        terms.parts,
        text::first_few(lacking())
    );

    let reruns = reruns_in(folder)?;
    let mut shards = Vec::new();
    let (mut tokenizer, mut covered) = (None, Bitmap::new());
    for (part, receipt) in
        parallel::map(0..terms.parts, parallel::io_threads(), read)?.into_iter().enumerate()
    {
        ensure!(
            receipt.terms == terms,
            Data,
            "part {part} in {folder} was written with another number of parts, classes, columns or mode than part \
             {first}, or in an earlier run; write it again"
        );
        ensure!(
            receipt.reruns >= reruns,
            Data,
            "part {part} in {folder} may be from an earlier run, since finished parts have been written again \
             after it; write it again too"
        );
        tokenizer = common_tokenizer(tokenizer, receipt.tokenizer)
            .map_err(|error| error.at(format_args!("part {part} in {folder}")))?;
        shards.extend(receipt.shards);
        for run in receipt.covered {
            ensure!(
                covered.max() < Some(run.start) && terms.layer_of.is_some_and(|base| run.end <= base.samples),
                Data,
                "part {part} in {folder} has samples that do not come after those of the parts before it; give each \
                 rank's Loader no shuffle, and each Writer that loader's rank as its part"
            );
            covered.insert_range(run);
        }
    }
    // An earlier call may have been interrupted after it had done everything except cleaning up.
    let has_them = |now: &Manifest| {
        let last = now.shards.iter().rev().map(|listing| (&listing.name, listing.summary()));
        !shards.is_empty()
            && last.take(shards.len()).eq(shards.iter().rev().map(|(name, it)| (name, it.summary)))
    };
    match folder::old_manifest(folder)?.filter(has_them) {
        Some(published) => folder::clear_up(folder, None, &published)?,
        None => publish(&lock, &terms, tokenizer, shards, &covered)?,
    }
    folder::remove(folder, receipts)?;
    folder.join(RERUNS).remove()
}
