//! A temporary file with no name, which holds members that cannot be read again where they are.

use std::fs;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use loader_base::{Error, Result, ensure, error, interrupt};
use loader_format::in_place::Placement;
use loader_format::{Crc, tar};
use loader_store::{Location, Reader};

use crate::write::pack::input::Origin;

const BUFFER: u64 = 1 << 20;

/// Reports a read error as damage, unless it is already an error of the store.
fn damaged(cause: io::Error) -> Error {
    cause.downcast().unwrap_or_else(|cause| error!(Data, "it is damaged ({cause})"))
}

pub struct Spool {
    folder: PathBuf,
    /// Made when it is first needed.
    file: Option<BufWriter<fs::File>>,
    size: u64,
    crc: Crc,
    placements: Vec<Placement>,
}

/// A spool that has been written.
pub struct Spooled {
    pub file: fs::File,
    /// The checksum of all that it holds.
    pub crc: u32,
    /// Its bytes that a shard may refer to in their source file. They are spooled all the same, because their checksums
    /// must not depend on those references being right.
    pub placements: Vec<Placement>,
}

impl Spool {
    pub fn beside(destination: &Location) -> Self {
        // The destination must have room for the data anyway, and /tmp often has not.
        let near = destination.path().and_then(|path| path.ancestors().find(|folder| folder.is_dir()));
        let is_named = std::env::var_os("TMPDIR").is_some();
        let folder = near.filter(|_| !is_named).map_or_else(std::env::temp_dir, Into::into);
        Self { folder, file: None, size: 0, crc: Crc::default(), placements: Vec::new() }
    }

    /// Returns an empty spool in the same folder.
    pub fn another(&self) -> Self {
        Self { folder: self.folder.clone(), file: None, size: 0, crc: Crc::default(), placements: Vec::new() }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn error(&self, cause: io::Error) -> Error {
        let place = format!("a temporary file in {} (TMPDIR chooses the folder)", self.folder.display());
        Error::io("write", place, cause)
    }

    pub(crate) fn another_file(&self) -> Result<fs::File> {
        tempfile::tempfile_in(&self.folder).map_err(|cause| self.error(cause))
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Adds bytes, and says where they begin.
    pub fn write(&mut self, bytes: &[u8]) -> Result<Origin> {
        interrupt::check()?;
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(BufWriter::with_capacity(BUFFER as usize, self.another_file()?)),
        };
        file.write_all(bytes).map_err(|cause| self.error(cause))?;
        let origin = Origin::Spooled { offset: self.size };
        self.crc.update(bytes);
        self.size += bytes.len() as u64;
        Ok(origin)
    }

    /// Adds bytes of which `placements` say where else they are.
    pub fn write_placed(&mut self, bytes: &[u8], placements: &[Placement]) -> Result<Origin> {
        Placement::append(&mut self.placements, self.size, placements);
        self.write(bytes)
    }

    /// Adds all of `from`, which says that it has `size` bytes.
    pub fn copy(&mut self, from: impl Read, size: u64) -> Result<Origin> {
        ensure!(size <= tar::MAX_MEMBER, Data, "it is over the 1 TiB limit");
        let start = self.size;
        let origin = self.write(&[])?;
        let mut from = from.take(size + 1);
        let mut buffer = vec![0; size.clamp(1, BUFFER) as usize];
        while let count @ 1.. = from.read(&mut buffer).map_err(damaged)? {
            self.write(&buffer[..count])?;
        }
        ensure!(self.size - start == size, Data, "it does not have the size that its archive says");
        Ok(origin)
    }

    /// Returns the file, or a copy of it if it is remote, for formats that are read by seeking.
    pub(crate) fn seekable(&self, location: &Location) -> Result<fs::File> {
        if let Some(path) = location.path() {
            return Ok(loader_store::local::open(path)?.0);
        }
        let mut copy = self.another_file()?;
        io::copy(&mut Reader::open(location)?, &mut copy).map_err(|cause| self.error(cause))?;
        Ok(copy)
    }

    /// Returns the file, if anything was written.
    pub fn finish(mut self) -> Result<Option<Spooled>> {
        let Some(file) = self.file.take() else { return Ok(None) };
        let file = file.into_inner().map_err(|cause| self.error(cause.into_error()))?;
        Ok(Some(Spooled { file, crc: self.crc.value(), placements: self.placements }))
    }
}
