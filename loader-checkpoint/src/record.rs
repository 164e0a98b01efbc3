//! The lists of a checkpoint's files. Each is stored as two lines of JSON: a header with a checksum, and the list.

use std::path::{Component, Path};

use loader_base::{Result, ensure, error};
use loader_format::crc32c;
use loader_store::Location;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::transfer::retry_if_damaged;

const VERSION: u32 = 1;
const MAX_RECORD_BYTES: u64 = 1 << 30;

/// What one rank saved.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankPart {
    pub rank: u64,
    pub world_size: u64,
    /// Milliseconds since 1970.
    pub saved_at: u64,
    /// The loader's state as JSON, or `None` if this rank shares the state of rank 0.
    pub state: Option<String>,
    pub files: Vec<SavedFile>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedFile {
    pub name: FileName,
    pub size: u64,
    pub crc32c: u32,
}

/// A path that stays inside its folder.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct FileName(pub(super) String);

impl TryFrom<String> for FileName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_plain = Path::new(&name).components().all(|it| matches!(it, Component::Normal(_)));
        match is_plain && !name.is_empty() && !name.contains(char::is_control) {
            true => Ok(Self(name)),
            false => Err(format!("{name:?} cannot be the name of a checkpoint's file")),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct RecordHeader {
    version: u32,
    crc32c: u32,
}

pub fn write(location: &Location, list: &impl Serialize, sync: bool) -> Result<()> {
    let body = serde_json::json!(list).to_string();
    let header = serde_json::json!(RecordHeader { version: VERSION, crc32c: crc32c(body.as_bytes()) });
    location.put(format!("{header}\n{body}").as_bytes(), sync)
}

pub fn read<T: DeserializeOwned>(location: &Location) -> Result<T> {
    let damaged = || error!(Data, "{location} is damaged");
    retry_if_damaged(|| {
        let text = String::from_utf8(location.read(MAX_RECORD_BYTES)?).map_err(|_| damaged())?;
        let (header, body) = text.split_once('\n').ok_or_else(damaged)?;
        let header: RecordHeader = serde_json::from_str(header).map_err(|_| damaged())?;
        let version = header.version;
        ensure!(version <= VERSION, Usage, "{location} has format version {version}; upgrade Shardline");
        if header.crc32c != crc32c(body.as_bytes()) {
            return Err(damaged());
        }
        serde_json::from_str(body).map_err(|_| damaged())
    })
}
