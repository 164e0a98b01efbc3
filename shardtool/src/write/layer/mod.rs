//! Makes a layer: the members that a source has for a dataset's keys, as tars in that dataset's order.
//!
//! Neither side need fit in memory. The source's samples are copied to a temporary file as they come. The
//! hashes of both sides' keys are sorted on disk and merged, and the matches are sorted by sample number.

mod rows;
mod sorter;
mod sources;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;

use loader_base::progress::Progress;
use loader_base::{Error, Result, ensure, error, interrupt, text};
use loader_core::dataset::Dataset;
use loader_core::dataset::selection::Bitmap;
use loader_format::chosen;
use loader_format::index::columns::BYTES;
use loader_format::name::plain_key;
use loader_format::values::Value;
use loader_store::{Location, StorageOptions, local, net};
use prost::Message;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128;

pub use self::rows::RowOptions;
use self::sorter::{RUN_RECORDS, Record, Sorted, Sorter};
use self::sources::{Source, SourceSample};
use super::pack::Keys;
use super::pack::formats::spool::Spool;
use super::{Existing, Writer, WriterOptions, coverage, folder};

const EXAMPLES: usize = 5;

pub struct Options {
    pub shard_size: u64,
    pub overwrite: bool,
    /// Paths into the JSON of the layer's samples.
    pub columns: Vec<String>,
    /// The extensions to take. With none, all are.
    pub only: Vec<String>,
    /// A prefix that is put before each extension, with a dot between them.
    pub prefix: Option<String>,
    /// Where the key of a file ends, if the source is a folder of files.
    pub keys: Keys,
    pub rows: RowOptions,
    pub storage: StorageOptions,
}

#[derive(Default, Serialize)]
pub struct Layered {
    /// The samples of the base that the layer adds to.
    pub samples: u64,
    /// How many samples have each extension.
    pub members: BTreeMap<String, u64>,
    /// The extensions that the base has too.
    pub replaced: Vec<String>,
    /// The samples of the base that the source has nothing for.
    pub lacking: KeyCount,
    /// The keys of the source that the base does not have.
    pub unmatched: KeyCount,
    /// What each column of a table became.
    pub table_columns: Vec<(String, String)>,
}

#[derive(Default, Serialize)]
pub struct KeyCount {
    pub count: u64,
    pub examples: Vec<String>,
}

impl KeyCount {
    fn add(&mut self, key: impl FnOnce() -> Result<String>) -> Result<()> {
        self.count += 1;
        if self.examples.len() < EXAMPLES {
            self.examples.push(key()?);
        }
        Ok(())
    }
}

fn hash(key: &[u8]) -> [u64; 2] {
    let hash = xxh3_128(&plain_key(key));
    [(hash >> 64) as u64, hash as u64]
}

fn has_value(json: &[u8], path: &String) -> bool {
    let values = chosen::values_in(json, false, std::slice::from_ref(path));
    values.is_ok_and(|values| values.is_some_and(|values| values[0] != Value::Missing))
}

/// The source's samples in a temporary file, and their places there by the hash of their keys.
struct SpooledSource {
    file: Option<File>,
    by_hash: Sorted,
}

/// The state of one command.
struct Join<'a> {
    base: &'a Dataset,
    options: &'a Options,
    /// Used only to create other temporary files, and to describe their errors.
    scratch: Spool,
    report: Layered,
    /// The layer's chosen columns.
    columns: Vec<String>,
    /// The base's columns for which no `json` of the source has had a value so far.
    unseen_columns: Vec<String>,
    /// Some of the members that `--only` left out.
    skipped_extensions: BTreeSet<String>,
}

pub fn layer(
    base: &[String],
    source: &str,
    folder: &Location,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Layered> {
    let _net = net::lease();
    let base = crate::open::indexed(base, options.storage.clone(), None)?;
    coverage::check_folder(&base, folder, options.overwrite, folder::OVERWRITE_ADVICE)?;
    let source = Source::find(source, options)?;

    let mut join = Join {
        base: &base,
        options,
        scratch: Spool::beside(folder),
        report: Layered::default(),
        columns: options.columns.clone(),
        unseen_columns: base.chosen_names(),
        skipped_extensions: BTreeSet::new(),
    };
    progress.begin("reading keys", 0);
    let base_by_hash = join.sort_base()?;
    progress.begin("reading", 0);
    let mut staged = join.stage(&source, Spool::beside(folder), progress)?;
    let matches = join.merge(base_by_hash, &mut staged)?;

    progress.begin("writing", 0);
    let writer_options = WriterOptions {
        shard_size: options.shard_size,
        classes: source.classes(),
        columns: join.columns.clone(),
        existing: if options.overwrite { Existing::Replace } else { Existing::Refuse },
        ..WriterOptions::default()
    };
    let mut writer = Writer::new(folder, writer_options)?;
    match join.write(matches, &staged, &mut writer, progress) {
        Ok(()) => writer.finish().map(|()| join.report),
        Err(error) => writer.abandon().and(Err(error)),
    }
}

impl SpooledSource {
    fn sample(&self, offset: u64, length: u64) -> Result<SourceSample> {
        let mut bytes = loader_base::ring::zeroed(length)?;
        let file = self.file.as_ref().expect("a place is in the file");
        local::read_at(file, "the temporary file".as_ref(), &mut bytes, offset)?;
        SourceSample::decode(&bytes[..])
            .map_err(|cause| error!(Storage, "the temporary file is damaged ({cause})"))
    }

    fn key(&self, offset: u64, length: u64) -> Result<String> {
        Ok(text::name(&self.sample(offset, length)?.key).into_owned())
    }
}

impl Join<'_> {
    fn sorter(&self) -> Result<Sorter> {
        Ok(Sorter::new(self.scratch.another_file()?, RUN_RECORDS))
    }

    fn on_disk<T>(&self, result: io::Result<T>) -> Result<T> {
        result.map_err(|cause| self.scratch.error(cause))
    }

    fn sort_base(&self) -> Result<Sorted> {
        let mut sorter = self.sorter()?;
        self.base.for_each_key(|number, key| {
            let [high, low] = hash(key);
            self.on_disk(sorter.push([high, low, number, 0]))
        })?;
        self.on_disk(sorter.finish())
    }

    fn stage(&mut self, source: &Source, mut spool: Spool, progress: &dyn Progress) -> Result<SpooledSource> {
        let Options { only, prefix, .. } = self.options;
        let mut sorter = self.sorter()?;
        let keeps_json =
            self.base.members_with(BYTES).contains("json") && !only.iter().any(|it| it == "json");
        let Self { scratch, columns, unseen_columns, skipped_extensions, .. } = self;
        let table_columns = source.read(self.options, scratch, &mut |mut sample| {
            for skipped in
                sample.members.extract_if(.., |it| !only.is_empty() && !only.contains(&it.extension))
            {
                if skipped_extensions.len() < EXAMPLES {
                    skipped_extensions.insert(skipped.extension);
                }
            }
            if sample.members.is_empty() {
                return Ok(());
            }
            for (member, prefix) in sample.members.iter_mut().zip(prefix.iter().cycle()) {
                member.extension = format!("{prefix}.{}", member.extension);
            }
            // A filter must not go by the base's old score where the loader gives a new one.
            if let Some(json) = sample.members.iter().find(|member| member.extension == "json") {
                ensure!(
                    !keeps_json,
                    Usage,
                    "the source's json, which holds a table's other columns, would replace that of the base; keep both \
                     with --prefix new, leave it out as with --only txt, or replace it by naming json in --only"
                );
                columns.extend(unseen_columns.extract_if(.., |path| has_value(&json.data, path)));
            }
            let bytes = sample.encode_to_vec();
            let [high, low] = hash(&sample.key);
            sorter
                .push([high, low, spool.size(), bytes.len() as u64])
                .map_err(|cause| scratch.error(cause))?;
            progress.advance(bytes.len() as u64);
            spool.write(&bytes).map(drop)
        })?;
        self.report.table_columns = table_columns;
        Ok(SpooledSource {
            file: spool.finish()?.map(|spooled| spooled.file),
            by_hash: self.on_disk(sorter.finish())?,
        })
    }

    /// Returns the number in the base and the place in the temporary file of each sample that both the base and the source
    /// have.
    fn merge(&mut self, mut base: Sorted, staged: &mut SpooledSource) -> Result<Sorted> {
        let mut matches = self.sorter()?;
        while let Some([high, low, offset, length]) = self.on_disk(staged.by_hash.next_if(|_| true))? {
            interrupt::check()?;
            let is_same = |other: &Record| other[..2] == [high, low];
            while self.on_disk(base.next_if(|other| other[..2] < [high, low][..]))?.is_some() {}
            let Some([_, _, number, _]) = self.on_disk(base.next_if(is_same))? else {
                self.report.unmatched.add(|| staged.key(offset, length))?;
                continue;
            };
            if let Some([_, _, other, _]) = self.on_disk(base.next_if(is_same))? {
                let key = staged.key(offset, length)?;
                return Err(error!(
                    Data,
                    "samples {number} and {other} of the base both have the key {key:?}, so it does not say which is \
                     meant; make a layer for each part of the base whose keys are unique"
                ));
            }
            if self.on_disk(staged.by_hash.next_if(is_same))?.is_some() {
                let key = staged.key(offset, length)?;
                return Err(error!(
                    Data,
                    "the source has the key {key:?} twice; keep one row or sample for each key"
                ));
            }
            self.on_disk(matches.push([number, offset, length, 0]))?;
            self.report.samples += 1;
        }
        if self.report.samples == 0 {
            return Err(self.nothing_matches()?);
        }
        self.on_disk(matches.finish())
    }

    fn nothing_matches(&self) -> Result<Error> {
        let Some(theirs) = self.report.unmatched.examples.first() else {
            return Ok(match text::first_few(&self.skipped_extensions).as_str() {
                "" => error!(Data, "the source has no members to add; check its path"),
                present => error!(Usage, "--only names no member of the source, which has {present}"),
            });
        };
        let first = self.base.column_of(chosen::KEY, &Bitmap::from_iter([0u64]))?;
        Ok(error!(
            Data,
            "no key of the source, such as {theirs:?}, is one of the base, such as {:?}; for a table choose the \
             column with --key-column and keep its leading zeros, for a folder of tables write 'DIR/*.csv', \
             and for files see --keys",
            text::name(first.text_at(0))
        ))
    }

    fn write(
        &mut self,
        mut matches: Sorted,
        staged: &SpooledSource,
        writer: &mut Writer,
        progress: &dyn Progress,
    ) -> Result<()> {
        let (base, report) = (self.base, &mut self.report);
        let mut covered = Bitmap::new();
        base.for_each_key(|number, key| {
            interrupt::check()?;
            let found =
                matches.next_if(|found| found[0] == number).map_err(|cause| self.scratch.error(cause))?;
            let Some([_, offset, length, _]) = found else {
                return report.lacking.add(|| Ok(text::name(key).into_owned()));
            };
            let sample = staged.sample(offset, length)?;
            let members: Vec<_> =
                sample.members.iter().map(|it| (it.extension.as_str(), &it.data[..])).collect();
            for (extension, _) in &members {
                *report.members.entry((*extension).into()).or_default() += 1;
            }
            covered.insert(number);
            progress.advance(length);
            writer.write_stored(key, &members)
        })?;

        let columns = base.column_names();
        let is_in_base = |extension: &&String| columns.contains(&format!("{extension}.{BYTES}"));
        report.replaced = report.members.keys().filter(is_in_base).cloned().collect();
        let description = writer.description().expect("a layer is written whole");
        description.layer_of = Some(coverage::layer_base(base));
        description.layer_subset = coverage::saved_subset(coverage::layer_base(base), &covered);
        Ok(())
    }
}
