//! Sources that are not loose files: archives, and the record formats of other loaders.
//!
//! Shuffling needs every member within reach at once. Those of a plain tar are left where they are;
//! all others are first copied to a spool, a temporary file with no name.

mod archive;
mod mds;
mod parquet;
mod record;
mod tfrecord;

use std::fs;
use std::io::{self, BufWriter, Read, Write};
use std::path::PathBuf;

use super::input::{Container, File, Input, Origin};
use crate::format::{Crc, manifest, tar};
use crate::progress::Progress;
use crate::store::{Listed, Location, Reader};
use crate::{Error, Result, ensure, error, interrupt, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
            _ if crate::dataset::source::is_tar_name(&name) => Self::Tar,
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
    pub input: Input,
    pub junk: u64,
    pub faults: Vec<Error>,
    /// Where each container's members end, and its name without an extension.
    pub extents: Vec<(usize, String)>,
    progress: &'a dyn Progress,
    spool_folder: PathBuf,
    spool: Option<BufWriter<fs::File>>,
    spooled: u64,
    crc: Crc,
    columns: record::Columns,
}

impl<'a> Gatherer<'a> {
    pub fn new(root: Location, destination: &Location, progress: &'a dyn Progress) -> Self {
        // The destination must have room for the data anyway, and /tmp often has not.
        let near = destination.path().and_then(|path| path.ancestors().find(|folder| folder.is_dir()));
        let is_named = std::env::var_os("TMPDIR").is_some();
        let spool_folder = near.filter(|_| !is_named).map_or_else(std::env::temp_dir, Into::into);
        let (junk, faults, extents, crc, columns) = Default::default();
        Self {
            input: Input::new(root),
            junk,
            faults,
            extents,
            progress,
            spool_folder,
            spool: None,
            spooled: 0,
            crc,
            columns,
        }
    }

    fn spool_error(&self, cause: io::Error) -> Error {
        Error::io(
            "write",
            format_args!("a temporary file in {} (TMPDIR chooses the folder)", self.spool_folder.display()),
            cause,
        )
    }

    /// Copies bytes to the spool, and says where they begin.
    fn spool(&mut self, bytes: &[u8]) -> Result<Origin> {
        interrupt::check()?;
        if self.spool.is_none() {
            let file = tempfile::tempfile_in(&self.spool_folder).map_err(|cause| self.spool_error(cause))?;
            self.spool = Some(BufWriter::with_capacity(1 << 20, file));
        }
        self.spool
            .iter_mut()
            .try_for_each(|spool| spool.write_all(bytes))
            .map_err(|cause| self.spool_error(cause))?;
        self.crc.update(bytes);
        self.spooled += bytes.len() as u64;
        Ok(Origin::Spooled { offset: self.spooled - bytes.len() as u64 })
    }

    /// Spools all of `from`, which says that it has `size` bytes.
    fn spool_from(&mut self, from: impl Read, size: u64) -> Result<Origin> {
        ensure!(size <= tar::MAX_MEMBER, Data, "it is over the 1 TiB limit");
        let (origin, start) = (self.spool(&[])?, self.spooled);
        let (mut from, mut buffer) = (from.take(size + 1), vec![0; size.clamp(1, 1 << 20) as usize]);
        while let count @ 1.. =
            from.read(&mut buffer).map_err(|cause| error!(Data, "it is damaged ({cause})"))?
        {
            self.spool(&buffer[..count])?;
        }
        ensure!(self.spooled - start == size, Data, "it does not have the size that its archive says");
        Ok(origin)
    }

    fn add(&mut self, name: Vec<u8>, size: u64, origin: Origin) {
        self.input.files.push(File { name: name.into(), key: 0..0, size, origin, is_member: false });
    }

    /// The file, or a copy of it if it is remote, for formats that are read by seeking.
    fn seekable(&self, location: &Location) -> Result<fs::File> {
        if let Some(path) = location.path() {
            return Ok(crate::store::local::open(path)?.0);
        }
        let mut copy = tempfile::tempfile_in(&self.spool_folder).map_err(|cause| self.spool_error(cause))?;
        io::copy(&mut Reader::open(location)?, &mut copy).map_err(|cause| self.spool_error(cause))?;
        Ok(copy)
    }

    /// `name` is the container's path in the source.
    pub fn read(&mut self, location: &Location, name: &str, format: Format) -> Result<()> {
        let base = name.rfind('/').map_or(0, |slash| slash + 1);
        let suffixes = [
            ".gz",
            ".zst",
            ".zstd",
            ".tar",
            ".tgz",
            ".tzst",
            ".zip",
            ".parquet",
            ".tfrecord",
            ".tfrecords",
            ".tfrec",
            "index.json",
        ];
        let stem = suffixes.iter().fold(name, |name, suffix| {
            name.strip_suffix(suffix).filter(|it| it.len() >= base).unwrap_or(name)
        });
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

    pub fn finish(&mut self) -> Result<()> {
        if let Some(spool) = self.spool.take() {
            let file = spool.into_inner().map_err(|cause| self.spool_error(cause.into_error()))?;
            self.input.spool = Some((file, self.crc.value()));
        }
        Ok(())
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
