//! Shards that can only be read whole and in sequence: compressed, piped, or with no index at hand.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use loader_base::Result;
use loader_format::index::{Entry, Summary};
use loader_format::{Digest, Digester};
use loader_store::{InPlaceTar, Location, redact};

use super::conversion::SampleReader;

#[derive(Clone)]
pub enum Origin {
    File(Location),
    Command(String),
}

/// Shows only the start of a command, because the rest may hold a token.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(location) => location.fmt(f),
            Self::Command(command) => f.write_str(&shown_command(command)),
        }
    }
}

/// Returns the program and the shards that a command names, without its other words.
pub(crate) fn shown_command(command: &str) -> String {
    let mut words = command.split_whitespace().map(|word| redact(word.trim_matches(['"', '\''])));
    // After an assignment, the next word may still be part of its value.
    let program = words.next().filter(|word| !word.contains('=')).unwrap_or_else(|| "...".into());
    words
        .filter(|word| super::source::is_tar_name(word))
        .fold(format!("pipe:{program}"), |text, word| text + " " + &word)
}

#[derive(Clone)]
pub struct StreamedShard {
    pub origin: Origin,
    /// The shard's summary in its manifest, and the location of its index.
    pub listed: Option<(Summary, Location)>,
    pub catalog: Option<Arc<super::Catalog>>,
    pub form: Form,
}

/// What a shard's file holds.
#[derive(Clone)]
pub enum Form {
    Tar,
    InPlace(InPlaceTar),
    /// Rows of another format, which this reader makes samples of.
    Rows(Arc<dyn SampleReader>),
}

impl From<Option<InPlaceTar>> for Form {
    fn from(tar: Option<InPlaceTar>) -> Self {
        tar.map_or(Self::Tar, Self::InPlace)
    }
}

impl Form {
    pub fn in_place(&self) -> Option<&InPlaceTar> {
        let Self::InPlace(tar) = self else { return None };
        Some(tar)
    }

    pub fn reader(&self) -> Option<&dyn SampleReader> {
        let Self::Rows(reader) = self else { return None };
        Some(&**reader)
    }
}

/// A file's size, and when it was written.
pub type Stamp = (u64, SystemTime);

impl StreamedShard {
    /// Returns the stamp of a local file that has no index, since nothing else shows that it was replaced.
    pub(crate) fn stamp(&self) -> Option<Stamp> {
        let (Origin::File(file), None) = (&self.origin, &self.listed) else { return None };
        let metadata = file.path()?.metadata().ok().filter(std::fs::Metadata::is_file)?;
        Some((metadata.len(), metadata.modified().ok()?))
    }

    /// Returns the shard's whole index, if it has one.
    pub fn entries(&self) -> Result<Option<Vec<Entry>>> {
        let Some((summary, index)) = &self.listed else { return Ok(None) };
        summary.decode_entries(&index.read(u64::MAX)?).map(Some).map_err(|error| error.at(index))
    }
}

pub struct Stream {
    pub shards: Vec<StreamedShard>,
    pub classes: super::Classes,
}

impl Stream {
    /// Returns a streamed sample's number, which is made of its shard's number and its place in that shard.
    pub fn number(shard: usize, row: u64) -> u64 {
        (shard as u64) << 32 | row
    }

    /// Returns whether its shards are rows of another format. Either all are, or none is.
    pub(crate) fn is_converted(&self) -> bool {
        self.shards.first().is_some_and(|shard| shard.form.reader().is_some())
    }

    /// Returns the size of these shards, if manifests list them all.
    pub fn listed_bytes(shards: &[StreamedShard]) -> Option<u64> {
        shards.iter().map(|shard| Some(shard.listed.as_ref()?.0.size)).sum()
    }

    pub(crate) fn origin_of(&self, number: u64) -> &Origin {
        &self.shards[(number >> 32) as usize].origin
    }

    /// Returns a digest of everything that is known about the shards without reading them.
    pub fn digest(&self) -> Digest {
        let mut digester = Digester::default();
        digester.bytes("stream");
        for shard in &self.shards {
            match (&shard.listed, &shard.origin) {
                (Some((listed, _)), _) => digester.digest(listed.digest),
                (None, Origin::File(file)) => digester.bytes(file.split().1),
                (None, Origin::Command(command)) => {
                    digester.bytes(shown_command(command).rsplit(['/', ' ']).next().unwrap_or_default())
                }
            };
        }
        digester.finish()
    }
}
