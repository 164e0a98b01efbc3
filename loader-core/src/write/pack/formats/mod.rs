//! Sources that are not loose files: archives, and the record formats of other loaders.
//!
//! Shuffling needs every member within reach at once. Those of a plain tar are left where they are;
//! all others are first copied to a spool, a temporary file with no name.

mod archive;
mod mds;
pub mod parquet;
pub mod record;
pub mod spool;
mod tfrecord;

use self::record::{Cell, Records};
use self::spool::Spool;
use super::input::{Container, File, Input, Origin};
use super::{Options, Packed};
use crate::dataset::source;
use crate::format::manifest;
use crate::progress::Progress;
use crate::store::{Listed, Location};
use crate::{Error, Result, error, text};

/// What is taken off a container's name, in this order, to leave the start of its keys.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Files,
    Tar,
    Zip,
    Parquet,
    TfRecord,
    Mds,
}

impl Format {
    pub fn of_name(name: &str) -> Self {
        let name = name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase();
        match name {
            _ if source::is_tar_name(&name) => Self::Tar,
            _ if name.ends_with(".zip") => Self::Zip,
            _ if name.ends_with(".parquet") => Self::Parquet,
            _ if name.contains(".tfrec") || name.ends_with(".record") => Self::TfRecord,
            _ if name.ends_with(".mds") || name.contains(".mds.") => Self::Mds,
            // TensorFlow's own scripts write `train-00000-of-01024`.
            _ if !name.contains('.')
                && name.contains("-of-")
                && name.ends_with(|it: char| it.is_ascii_digit()) =>
            {
                Self::TfRecord
            }
            _ => Self::Files,
        }
    }

    /// What a folder is a dataset of: one kind of container if those are most of its bytes, or if a
    /// listing vouches for them. Otherwise its files are the samples.
    pub fn of_folder(files: &[Listed]) -> Self {
        let bytes = |format| {
            files
                .iter()
                .filter(|file| Self::of_name(&text::name(&file.name)) == format)
                .map(|file| file.size)
                .sum::<u64>()
        };
        let has = |name: &str| files.iter().any(|file| *file.name == *name.as_bytes());
        let loose = bytes(Self::Files);
        if loose == files.iter().map(|file| file.size).sum::<u64>() {
            return Self::Files;
        }
        let kinds = [Self::Tar, Self::Zip, Self::Parquet, Self::TfRecord, Self::Mds]
            .map(|format| (bytes(format), format));
        match kinds.into_iter().max_by_key(|(bytes, _)| *bytes) {
            Some((_, Self::Tar)) if has(manifest::NAME) => Self::Tar,
            Some((_, Self::Mds)) if has(mds::INDEX) => Self::Mds,
            Some((bytes, format)) if bytes > loose => format,
            _ => Self::Files,
        }
    }
}

/// Gathers the members of containers.
pub struct Gatherer<'a> {
    input: Input,
    options: &'a Options,
    junk: u64,
    faults: Vec<Error>,
    /// Where each container's members end, and its name without an extension.
    extents: Vec<(usize, String)>,
    progress: &'a dyn Progress,
    spool: Spool,
    records: Option<Records>,
}

/// A container's name without its extension.
fn stem(name: &str) -> &str {
    let base = name.rfind('/').map_or(0, |slash| slash + 1);
    let strip =
        |name: &'_ str, suffix: &str| name.strip_suffix(suffix).map(str::len).filter(|&end| end >= base);
    let stripped =
        || SUFFIXES.iter().fold(name, |name, suffix| strip(name, suffix).map_or(name, |end| &name[..end]));
    source::tar_stem(name).unwrap_or_else(stripped)
}

impl<'a> Gatherer<'a> {
    pub fn new(
        root: Location,
        destination: &Location,
        options: &'a Options,
        progress: &'a dyn Progress,
    ) -> Self {
        Self {
            input: Input::new(root),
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

    fn records(&mut self) -> Result<&mut Records> {
        let records = self.records.take().map_or_else(|| Records::new(&self.spool), Ok)?;
        Ok(self.records.insert(records))
    }

    /// Adds the `row`th sample of the container named `stem`.
    fn add_record(&mut self, stem: &str, row: u64, cells: Vec<(String, Cell)>) -> Result<()> {
        let before = self.spool.size();
        let mut records = self.records.take().map_or_else(|| Records::new(&self.spool), Ok)?;
        let added = records.add(stem, row, cells, &mut self.spool);
        self.records = Some(records);
        self.progress.advance(self.spool.size() - before);
        added
    }

    /// `name` is the container's path in the source.
    pub fn read(&mut self, location: &Location, name: &str, format: Format) -> Result<()> {
        let stem = stem(name);
        let read = || match format {
            Format::Tar => archive::tar(location, self),
            Format::Zip => archive::zip(location, self),
            Format::Parquet => parquet::read(location, stem, self),
            Format::TfRecord => tfrecord::read(location, stem, self),
            Format::Mds => mds::read(location, stem, self),
            Format::Files => Err(error!(Usage, "its format is unknown; name a folder, or give --format")),
        };
        // The libraries behind these formats may panic on a damaged file.
        crate::error::guarded(read).map_err(|error| match error.kind() {
            crate::Kind::Internal => error!(Data, "{location}: it is damaged, and its reader gave up"),
            _ if error.to_string().contains(&location.to_string()) => error,
            _ => error.at(location),
        })?;
        self.extents.push((self.input.files.len(), stem.to_owned()));
        Ok(())
    }

    /// The members, and where each container's end.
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

    fn add_container(&mut self, container: Container) -> u32 {
        self.input.containers.push(container);
        self.input.containers.len() as u32 - 1
    }
}

/// Seeded damage, for the tests of the parsers. `SHARDLINE_FUZZ_ROUNDS` makes it go on for longer.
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
