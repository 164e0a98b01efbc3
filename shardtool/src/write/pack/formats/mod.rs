//! Sources that are not loose files: archives, and the record formats of other loaders.
//!
//! Shuffling needs every member within reach at once. Those of a plain tar are left where they are, and those of other
//! small sources are copied to a spool, a temporary file with no name. Large sources are packed a part at a time, by
//! the modules `piles` and `streams`.

mod archive;
mod detect;
pub(crate) mod flat;
pub(crate) mod jsonl;
pub(crate) mod lerobot;
mod mds;
pub(crate) mod megatron;
pub mod parquet;
mod parquet_cells;
mod parquet_file;
mod parquet_pages;
pub(crate) mod parquet_stream;
mod parquet_values;
pub(crate) mod pieces;
pub(crate) mod ranged;
pub(crate) mod record;
mod snappy;
pub(crate) mod spool;
mod tfrecord;

use std::io::Read;

use foldhash::HashMap;
use loader_base::progress::Progress;
use loader_base::{Error, Result, parallel};
use loader_core::dataset::source;
use loader_store::{InPlaceTar, Location, Reader};

use self::pieces::{Sources, USUAL_EXPANSION, join_adjacent};
use self::record::Records;
use self::spool::Spool;
use super::input::{File, Input, Origin};
use super::{Options, Packed};

const COMPRESSIONS: [&str; 5] = [".gz", ".zst", ".zstd", ".xz", ".bz2"];
/// These suffixes are removed from a container's name, in this order. What is left begins the keys of its samples.
const SUFFIXES: [&str; 12] = [
    ".gz",
    ".zst",
    ".zstd",
    ".zlib",
    ".zz",
    ".tar",
    ".zip",
    ".parquet",
    ".tfrecord",
    ".tfrecords",
    ".tfrec",
    mds::INDEX,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Format {
    Files,
    Tar,
    Zip,
    Parquet,
    TfRecord,
    Mds,
    #[value(name = "jsonl")]
    JsonLines,
    LeRobot,
    Megatron,
    // These are flat files of tokens.
    Tokens,
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Files => "loose",
            Self::Tar => "tar",
            Self::Zip => "zip",
            Self::Parquet => "Parquet",
            Self::TfRecord => "TFRecord",
            Self::Mds => "MDS",
            Self::JsonLines => "JSON Lines",
            Self::LeRobot => "LeRobot",
            Self::Megatron => "Megatron",
            Self::Tokens => "token",
        })
    }
}

impl Format {
    /// Returns whether the format has rows, each of which can be a sample.
    pub(super) fn has_rows(self) -> bool {
        matches!(self, Self::Parquet | Self::TfRecord | Self::Mds | Self::JsonLines)
    }

    pub(crate) fn has_bare_tokens(self) -> bool {
        matches!(self, Self::Megatron | Self::Tokens)
    }
}

pub(crate) fn without_compression(name: &str) -> &str {
    COMPRESSIONS.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name)
}

/// Reads enough of a file to tell its format.
pub(crate) fn first_bytes(location: &Location) -> Result<Vec<u8>> {
    const COUNT: u64 = 512;
    let mut bytes = Vec::new();
    let read = Reader::with(location, COUNT, &Default::default())?.take(COUNT).read_to_end(&mut bytes);
    read.map(|_| bytes).map_err(|cause| Error::io("read", location, cause))
}

/// Names the file in any error of `read`. The libraries behind these formats may panic on a damaged file.
fn reading<T>(location: &Location, read: impl FnOnce() -> Result<T>) -> Result<T> {
    loader_base::error::foreign_reader(read).map_err(|error| {
        match error.to_string().contains(&location.to_string()) {
            true => error,
            false => error.at(location),
        }
    })
}

/// A file to read, its format, and its path in the source.
pub type NamedFile = (Location, Format, String);

/// Gathers the members of containers.
pub struct Gatherer<'a> {
    input: Input,
    containers: &'a [NamedFile],
    /// The containers that are shards in place, by their identities.
    pub in_place: HashMap<String, InPlaceTar>,
    /// Whether the containers are few enough to be copied, once that has been asked.
    may_spool_tars: Option<bool>,
    options: &'a Options,
    junk: u64,
    faults: Vec<Error>,
    /// Where each container's members end, and its name without an extension.
    extents: Vec<(usize, String)>,
    progress: &'a dyn Progress,
    spool: Spool,
    records: Option<Records>,
}

/// Returns a container's name without its extension.
fn stem(name: &str, format: Format) -> &str {
    let base = name.rfind('/').map_or(0, |slash| slash + 1);
    if format == Format::JsonLines || format.has_bare_tokens() {
        let plain = without_compression(name);
        return plain.rfind('.').filter(|&dot| dot > base).map_or(plain, |dot| &plain[..dot]);
    }
    let strip =
        |name: &'_ str, suffix: &str| name.strip_suffix(suffix).map(str::len).filter(|&end| end >= base);
    let stripped =
        || SUFFIXES.iter().fold(name, |name, suffix| strip(name, suffix).map_or(name, |end| &name[..end]));
    source::tar_stem(name).unwrap_or_else(stripped)
}

impl<'a> Gatherer<'a> {
    pub fn new(
        root: Location,
        containers: &'a [NamedFile],
        destination: &Location,
        options: &'a Options,
        progress: &'a dyn Progress,
    ) -> Self {
        Self {
            input: Input::new(root),
            containers,
            in_place: HashMap::default(),
            may_spool_tars: None,
            options,
            junk: 0,
            faults: Vec::new(),
            extents: Vec::new(),
            progress,
            spool: Spool::beside(destination),
            records: None,
        }
    }

    fn add(&mut self, name: Vec<u8>, size: u64, origin: Origin) {
        self.input.files.push(File { name: name.into(), key: 0..0, size, origin, is_member: false });
    }

    /// Returns whether tars may be spooled. Only tars that are the whole source can be read again later.
    fn may_spool_tars(&mut self) -> Result<bool> {
        if let Some(answer) = self.may_spool_tars {
            return Ok(answer);
        }
        let size = |(location, ..): &NamedFile| Ok(location.size()?.unwrap_or(0));
        let sizes = parallel::map(self.containers, parallel::io_threads(), size)?;
        let total = sizes.into_iter().fold(0, u64::saturating_add).saturating_mul(USUAL_EXPANSION);
        let has_others = self.containers.iter().any(|(_, format, _)| *format != Format::Tar);
        Ok(*self.may_spool_tars.insert(has_others || total <= self.options.buffer_size()))
    }

    /// Stages each row as a sample. It is called at most once.
    pub(crate) fn read_rows(&mut self, mut sources: Sources) -> Result<()> {
        let records = self.records.insert(Records::new(&self.spool)?);
        records.survey.classes = sources.classes;
        join_adjacent(&mut sources.pieces, &sources.files);
        for piece in &sources.pieces {
            let file = &sources.files[piece.file];
            let mut reader = file.open(piece, &[], &self.spool)?;
            while let Some(row) = reader.next_row()? {
                self.progress.advance(row.content.size() as u64);
                match row.content.cells(file) {
                    Ok(cells) => records.add(piece.key(&file.stem, row.number), cells, &mut self.spool)?,
                    Err(fault) => self.faults.push(fault.at(file.place(piece, row.number, row.line, true))),
                }
            }
        }
        Ok(())
    }

    /// Reads every container.
    pub fn read_all(&mut self) -> Result<()> {
        let is_archive = |format: &Format| matches!(format, Format::Tar | Format::Zip);
        let (archives, others): (Vec<_>, Vec<_>) =
            self.containers.iter().cloned().partition(|(_, format, _)| is_archive(format));
        for (location, format, name) in &archives {
            let read = if *format == Format::Tar { archive::tar } else { archive::zip };
            reading(location, || read(location, self))?;
            self.extents.push((self.input.files.len(), stem(name, *format).to_owned()));
        }
        if !others.is_empty() {
            self.read_rows(Sources::cut(&others, self.options, &self.spool)?)?;
        }
        Ok(())
    }

    /// Returns the input, and the `extents` that say which of its files came from each archive.
    pub fn finish(mut self, packed: &mut Packed) -> Result<(Input, Vec<(usize, String)>)> {
        if let Some(records) = self.records {
            packed.labels =
                Some(records.finish(&mut self.input, &mut self.spool, self.options, &mut self.faults)?);
        }
        self.input.spool = self.spool.finish()?;
        packed.junk += self.junk;
        packed.skip(self.faults, self.options)?;
        Ok((self.input, self.extents))
    }
}

/// Returns copies with seeded damage, for the tests of the parsers. `SHARDLINE_FUZZ_ROUNDS` sets how many.
#[cfg(test)]
fn damaged_copies(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let rounds = std::env::var("SHARDLINE_FUZZ_ROUNDS").ok().and_then(|rounds| rounds.parse().ok());
    let mut random = fastrand::Rng::with_seed(1);
    (0..rounds.unwrap_or(20_000usize)).map(move |_| {
        let mut copy = bytes.to_vec();
        for _ in 0..random.usize(1..4) {
            copy[random.usize(..bytes.len())] = [0, 1, 0xff, random.u8(..)][random.usize(..4)];
        }
        copy.truncate(if random.u8(..8) == 0 { random.usize(1..bytes.len()) } else { bytes.len() });
        copy
    })
}
