//! The files to pack, wherever their bytes are.

use std::ops::Range;
use std::sync::Arc;

use loader_base::{Result, text};
use loader_format::manifest::{SourceColumn, Tokenizer};
use loader_format::measure::Medium;
use loader_store::{Listed, Location, Object, local};
use serde::{Deserialize, Serialize};

use super::formats::pieces::Sources;
use super::formats::spool::Spooled;
use super::plan::PlannedSample;

#[derive(Clone, Serialize, Deserialize)]
pub struct File {
    /// Its path in the source.
    pub name: Box<[u8]>,
    /// The part of the name that is the key. Grouping sets it, unless the source already has.
    pub key: Range<u32>,
    pub size: u64,
    pub origin: Origin,
    /// Whether it comes from a tar, and so may already be named as WebDataset names members.
    pub is_member: bool,
}

impl From<Listed> for File {
    fn from(Listed { name, size, changed }: Listed) -> Self {
        Self { name, key: 0..0, size, origin: Origin::Loose { changed }, is_member: false }
    }
}

impl File {
    fn medium(&self) -> Option<Medium> {
        Medium::of(&text::name(&self.name).to_lowercase())
    }

    pub(crate) fn is_video(&self) -> bool {
        self.medium() == Some(Medium::Video)
    }

    pub(crate) fn is_recording(&self) -> bool {
        matches!(self.medium(), Some(Medium::Audio | Medium::Video))
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Origin {
    /// A file under the root, with its modification time.
    Loose {
        changed: i64,
    },
    Inside {
        container: u32,
        offset: u64,
    },
    Spooled {
        offset: u64,
    },
    /// At this offset of a tar that can only be read from its start.
    Streamed {
        container: u32,
        offset: u64,
    },
    /// A video that was cut from another. The spool has its own bytes from `offset` on.
    Remuxed {
        offset: u64,
        number: u32,
    },
}

/// Says which bytes a video has in common with the one that it was cut from.
pub struct Remuxed {
    pub container: u32,
    /// The path of that container in the source.
    pub source: String,
    /// Ranges of the video, in order, each with its offset in the container.
    pub shared: Vec<(Range<u64>, u64)>,
    pub crc: u32,
}

/// A tar or a video whose bytes are left in it until they are needed.
#[derive(Clone)]
pub struct Container {
    pub object: Arc<Object>,
    /// Its version when it was listed.
    pub changed: Option<i64>,
}

pub struct Input {
    pub root: Location,
    pub files: Vec<File>,
    pub containers: Vec<Container>,
    pub remuxed: Vec<Remuxed>,
    pub spool: Option<Spooled>,
    /// The folders right under the root, empty ones too.
    pub top_folders: Vec<Vec<u8>>,
    /// The names of classes that the source has already numbered.
    pub classes: Option<Vec<String>>,
    /// The tokenizer of shards that are packed again.
    pub tokenizer: Option<Tokenizer>,
    pub source_columns: Vec<SourceColumn>,
    /// The chosen columns that the source has.
    pub columns: Vec<String>,
    /// Whether a manifest vouches that the source is WebDataset shards.
    pub is_sharded: bool,
    /// Whether the samples are the rows of Parquet, JSON Lines, TFRecord or MDS.
    pub has_records: bool,
    /// Whether the source is text or tokens, to be stored as documents.
    pub has_tokens: bool,
    /// Whether the filter has chosen among the files of rows, and so is not for their members.
    pub is_filtered: bool,
    /// A source that is packed without listing its samples. `files` is then empty.
    pub unread: Option<Sources>,
}

impl Input {
    pub fn new(root: Location) -> Self {
        Self {
            root,
            files: Vec::new(),
            containers: Vec::new(),
            remuxed: Vec::new(),
            spool: None,
            top_folders: Vec::new(),
            classes: None,
            tokenizer: None,
            source_columns: Vec::new(),
            columns: Vec::new(),
            is_sharded: false,
            has_records: false,
            has_tokens: false,
            is_filtered: false,
            unread: None,
        }
    }

    pub(crate) fn files_of(&self, sample: &PlannedSample) -> &[File] {
        &self.files[sample.files.start as usize..sample.files.end as usize]
    }

    /// Adds a container and returns its number.
    pub(crate) fn add_container(&mut self, container: Container) -> u32 {
        self.containers.push(container);
        self.containers.len() as u32 - 1
    }

    pub(crate) fn has_loose_files(&self) -> bool {
        self.files.iter().any(|file| matches!(file.origin, Origin::Loose { .. }))
    }

    /// Lists the folders right under a local folder, whose name ends with a slash.
    pub(crate) fn folders_in(&self, folder: &[u8]) -> Result<Vec<Vec<u8>>> {
        let folder = self.root.join(&folder[..folder.len() - 1]);
        let path = folder.path().filter(|_| self.has_loose_files());
        let tree = path.map(|path| local::walk(path, true)).transpose()?;
        Ok(tree.map(|tree| tree.top_folders).unwrap_or_default())
    }

    /// Makes a folder that holds all the files the root. Its name ends with a slash.
    pub fn enter(&mut self, folder: &[u8]) -> Result<()> {
        // A class whose folder is empty still takes a number.
        self.top_folders = self.folders_in(folder)?;
        if self.has_loose_files() {
            self.root = self.root.join(&folder[..folder.len() - 1]);
        }
        self.files.iter_mut().for_each(|file| file.name = file.name[folder.len()..].into());
        Ok(())
    }

    /// Returns whether reading a file is a round trip.
    pub(crate) fn is_remote(&self) -> bool {
        self.root.path().is_none() && self.spool.is_none()
    }
}
