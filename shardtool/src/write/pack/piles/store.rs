//! What a pile leaves in the destination: its shards, and hidden notes that last until the manifest is written.

use loader_base::{Error, Result};
use loader_format::index::IndexedShard;
use loader_format::manifest;
use loader_store::Location;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Settings;
use crate::write::destination::Destination;
use crate::write::folder::{name_in_place, part_shard_name, shard_name};
use crate::write::pack::Packed;
use crate::write::pack::formats::record::survey::PassingSurvey;
use crate::write::shard::{index_of, size_of_tar, stored_index};

/// A wrong flag may make every row bad, so only this many of a pile's faults are kept.
const MAX_LISTED: usize = 1000;

/// Counts the rows of a pile that were written or skipped.
#[derive(Default, Serialize, Deserialize)]
pub struct Tally {
    pub samples: u64,
    pub shards: u64,
    pub bytes: u64,
    pub documents: u64,
    pub tokens: u64,
    pub empty_documents: u64,
    pub excluded: u64,
    skipped: Vec<String>,
    unlisted_skips: u64,
}

impl Tally {
    pub fn skip(&mut self, fault: &dyn std::fmt::Display) {
        match self.skipped.len() < MAX_LISTED {
            true => self.skipped.push(fault.to_string()),
            false => self.unlisted_skips += 1,
        }
    }

    pub(crate) fn add_to(self, packed: &mut Packed) {
        packed.samples += self.samples;
        packed.shards += self.shards;
        packed.bytes += self.bytes;
        packed.excluded += self.excluded;
        packed.skipped.extend(self.skipped);
        packed.unlisted_skips += self.unlisted_skips;
        if let Some(report) = &mut packed.tokens {
            report.documents += self.documents;
            report.tokens += self.tokens;
            report.empty_documents += self.empty_documents;
        }
    }
}

/// How far a pile has been written.
#[derive(Default, Serialize, Deserialize)]
pub struct Receipt {
    /// The chunks whose rows are in `shards`.
    pub chunks: u64,
    pub is_done: bool,
    pub shards: Vec<IndexedShard>,
    pub tally: Tally,
}

/// Where piles write their shards and notes. `L` is `String` when it is sent to another process.
#[derive(Serialize, Deserialize)]
pub struct Target<L = Location> {
    pub folder: L,
    /// What the names of shards begin with until they are published.
    shard_prefix: String,
    note_prefix: String,
    is_only_pile: bool,
    is_in_place: bool,
}

impl<L> Target<L> {
    pub(crate) fn with_folder<M>(&self, folder: M) -> Target<M> {
        Target {
            folder,
            shard_prefix: self.shard_prefix.clone(),
            note_prefix: self.note_prefix.clone(),
            is_only_pile: self.is_only_pile,
            is_in_place: self.is_in_place,
        }
    }
}

impl Target {
    pub(super) fn new(destination: &Destination, is_only_pile: bool) -> Self {
        Self {
            folder: destination.folder().clone(),
            shard_prefix: destination.first_name(""),
            note_prefix: destination.hidden_name(""),
            is_only_pile,
            is_in_place: destination.is_in_place(),
        }
    }

    /// Returns the name of a pile's shard. A pile cannot know how many shards the piles before it make, so the name holds
    /// the pile's number.
    pub fn name(&self, pile: usize, number: usize) -> String {
        let name =
            if self.is_only_pile { shard_name(number) } else { part_shard_name(0, pile as u64, number) };
        if self.is_in_place { name_in_place(&name) } else { name }
    }

    pub fn shard(&self, pile: usize, number: usize) -> Location {
        self.folder.join(format!("{}{}", self.shard_prefix, self.name(pile, number)))
    }

    fn note(&self, kind: &str, pile: usize) -> Location {
        self.folder.join(format!("{}{kind}-{pile:06}", self.note_prefix))
    }

    /// Returns the receipt of an earlier run, if its shards are all still there. Otherwise the pile begins again.
    pub(super) fn receipt(&self, pile: usize, settings: &Settings) -> Result<Receipt> {
        let Some(receipt) = read::<Receipt>(&self.note("receipt", pile))? else {
            return Ok(Receipt::default());
        };
        let mut is_valid = settings.skip_bad || receipt.tally.skipped.is_empty();
        for (number, shard) in receipt.shards.iter().enumerate() {
            let location = self.shard(pile, number);
            is_valid = is_valid
                && size_of_tar(&location)? == Some(shard.summary.size)
                && stored_index(&index_of(&location), &settings.columns)?
                    .is_some_and(|it| it.summary == shard.summary);
        }
        Ok(if is_valid { receipt } else { Receipt::default() })
    }

    pub(crate) fn save_receipt(&self, pile: usize, receipt: &Receipt, sync: bool) -> Result<()> {
        write(&self.note("receipt", pile), receipt, sync)
    }

    pub(crate) fn has_survey(&self, pile: usize) -> Result<bool> {
        Ok(self.note("survey", pile).size()?.is_some())
    }

    pub(crate) fn survey(&self, pile: usize) -> Result<Option<PassingSurvey>> {
        read(&self.note("survey", pile))
    }

    pub(crate) fn save_survey(&self, pile: usize, survey: &PassingSurvey, sync: bool) -> Result<()> {
        write(&self.note("survey", pile), survey, sync)
    }
}

/// Reads a note, or returns `None` if it is missing or damaged. Its work is then done again.
fn read<T: DeserializeOwned>(note: &Location) -> Result<Option<T>> {
    Ok(note.read_if_present(manifest::MAX_SIZE)?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

fn write(note: &Location, value: &impl Serialize, sync: bool) -> Result<()> {
    note.put(&serde_json::to_vec(value).map_err(|cause| Error::io("write", note, cause.into()))?, sync)
}
