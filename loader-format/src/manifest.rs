//! `shardline.json`: the list of a dataset's shards. Writing it is what publishes a dataset.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;
use loader_base::{Result, ensure, error};
use serde::{Deserialize, Serialize};

use super::index::{IndexedShard, Summary};
use super::values::ValueType;
use super::{Digest, Digester};

pub const NAME: &str = "shardline.json";
/// This file marks a folder that is being written, so that nobody takes the shards so far for a whole dataset.
pub const UNFINISHED: &str = "shardline.unfinished";
/// The prefix of the file that lists the samples that a partial layer covers. The layer's digest follows it.
pub const LAYER_SUBSET: &str = "shardline.subset-";
/// The start of the names under which shards wait beside the dataset that they will replace.
pub const STAGED: &str = ".shardline-new-";
/// The folder that keeps a replaced dataset, for the jobs that are still reading it.
pub const PREVIOUS: &str = ".shardline-previous";
pub const MAX_SIZE: u64 = 1 << 30;
/// A manifest has version 2 only if a shard is in place, so that a release which cannot read those refuses it.
const VERSION: u64 = 1;
const IN_PLACE_VERSION: u64 = 2;
/// What follows an extension in the name of the column of its arrays' lengths.
const LENGTH: &str = ".length";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    version: u64,
    /// Class names, by label.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub classes: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer_of: Option<LayerBase>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<Tokenizer>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub source_columns: Vec<SourceColumn>,
    #[serde(default)]
    pub columns: ColumnList,
    pub shards: Vec<Listing>,
}

/// A column of the rows that the samples were made from, so that a field can name it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceColumn {
    pub name: String,
    pub kind: ColumnKind,
    /// The extensions of the members that it became. Unless it is bytes or an array, it is also in `json`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<String>,
    /// Whether some rows may have no value.
    pub is_optional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ColumnKind {
    Image,
    Audio,
    Video,
    Bytes,
    Array,
    Label,
    Int,
    Float,
    Double,
    Text,
    /// Any other value, and any kind that a later release adds.
    #[serde(other)]
    Json,
}

/// The dataset that a layer was made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerBase {
    pub digest: Digest,
    pub shards: u64,
    pub samples: u64,
}

/// The tokenizer that made a dataset's tokens.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokenizer {
    /// A readable name, such as that of a file or a repository.
    pub name: String,
    /// Equal for tokenizers that give the same tokens the same numbers, however their files are laid out.
    pub digest: Digest,
    pub vocabulary_size: u64,
    /// The token that was appended to each document.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end_token: Option<u32>,
    /// The token that stands for each image of a chat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_token: Option<u32>,
}

/// The columns of some shards.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnList {
    pub built_in: BTreeMap<String, Total>,
    /// A column with no type has no value that can be used.
    pub chosen: BTreeMap<String, Option<ValueType>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Total {
    /// The samples that have a value.
    pub samples: u64,
    /// The sum of the positive values, each rounded.
    pub sum: u64,
}

impl Total {
    pub fn add(&mut self, other: Self) {
        self.samples = self.samples.saturating_add(other.samples);
        self.sum = self.sum.saturating_add(other.sum);
    }
}

impl ColumnList {
    /// Keys with dots in them make an extension for each sample, so only this many columns are listed.
    const MAX_BUILT_IN: usize = 1000;

    /// Returns the columns that have values.
    pub fn names(&self) -> Vec<String> {
        let chosen = self.chosen.iter().filter(|(_, value_type)| value_type.is_some()).map(|(name, _)| name);
        self.built_in.keys().chain(chosen).collect::<BTreeSet<_>>().into_iter().cloned().collect()
    }

    /// Returns the sum of the arrays' lengths for each extension that holds arrays. A sum that overflowed is left out.
    fn lengths(&self) -> BTreeMap<String, u64> {
        let exact = self.built_in.iter().filter(|(_, total)| total.sum < u64::MAX);
        exact.filter_map(|(name, total)| Some((name.strip_suffix(LENGTH)?.to_owned(), total.sum))).collect()
    }

    pub fn add_built_in(&mut self, other: &Self) {
        for (name, &total) in &other.built_in {
            self.built_in.entry(name.clone()).or_default().add(total);
        }
    }

    /// Returns whether there are so few built-in columns that [`trim`](Self::trim) has left none out.
    pub fn is_complete(&self) -> bool {
        self.built_in.len() < Self::MAX_BUILT_IN
    }

    /// Keeps the built-in columns that the most samples have.
    pub fn trim(&mut self) {
        let mut columns: Vec<_> = std::mem::take(&mut self.built_in).into_iter().collect();
        columns.sort_by_key(|(_, total)| std::cmp::Reverse(total.samples));
        self.built_in = columns.into_iter().take(Self::MAX_BUILT_IN).collect();
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// The path from the manifest's folder to the shard, and with a suffix to its index.
    pub name: String,
    size: u64,
    samples: u64,
    digest: Digest,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    index_size: Option<u64>,
    /// For each extension of arrays, the sum of the shard's `EXT.length` column.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub lengths: BTreeMap<String, u64>,
    /// Where the shard is, if `shardtool index --output` wrote the manifest away from it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The folder of the files that the shard refers to, if `shardtool pack --in-place` wrote it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

impl Listing {
    pub fn new(name: String, Summary { size, samples, digest, index_size }: Summary) -> Self {
        Self { name, size, samples, digest, index_size, lengths: BTreeMap::new(), url: None, source: None }
    }

    /// Returns the entry of a shard whose columns are known.
    pub fn of(name: String, shard: &IndexedShard) -> Self {
        Self { lengths: shard.columns.lengths(), ..Self::new(name, shard.summary) }
    }

    pub fn summary(&self) -> Summary {
        Summary { size: self.size, samples: self.samples, digest: self.digest, index_size: self.index_size }
    }
}

/// Returns whether a name stays inside the folder that it is joined to.
pub fn is_inside(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | "..")) && !name.contains('\0')
}

/// Returns a shard's name in [`PREVIOUS`]. It is not that of a tar, so that no pattern for the new shards finds it.
pub fn retired_name(digest: Digest) -> String {
    format!("{digest}.old")
}

pub fn staged_name(plan: Digest, name: &str) -> String {
    format!("{STAGED}{plan}-{name}")
}

/// Returns the name that a staged file is given in the end.
pub fn name_after_staging(name: &str) -> Option<&str> {
    Some(name.strip_prefix(STAGED)?.split_once('-')?.1)
}

/// Returns the digest of these shards in their order, whatever their names.
pub fn digest(shards: impl IntoIterator<Item = Summary>) -> Digest {
    let mut digester = Digester::default();
    for shard in shards {
        digester.digest(shard.digest);
    }
    digester.finish()
}

impl Manifest {
    /// Creates a manifest. The shards keep the lengths of only those extensions that `columns` lists.
    pub fn new(mut shards: Vec<Listing>, columns: ColumnList, classes: Option<Vec<String>>) -> Self {
        let listed = columns.lengths();
        for shard in &mut shards {
            shard.lengths.retain(|extension, _| listed.contains_key(extension));
        }
        let version = if shards.iter().any(|it| it.source.is_some()) { IN_PLACE_VERSION } else { VERSION };
        Self {
            version,
            classes,
            layer_of: None,
            tokenizer: None,
            source_columns: Vec::new(),
            columns,
            shards,
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let invalid = |cause| {
            error!(
                Data,
                "it is not a valid manifest ({cause}); restore it, or run `shardtool index --overwrite`; a list of files and their labels is for `shardtool pack FOLDER DST --labels FILE`, and a list of segments, such as NeMo's, is for `--segments FILE`"
            )
        };
        // The version is read alone first: a later one may change everything else.
        let Versioned { version } = serde_json::from_slice(bytes).map_err(invalid)?;
        ensure!(
            (VERSION..=IN_PLACE_VERSION).contains(&version),
            Data,
            "it has format version {version}, and this release reads up to version {IN_PLACE_VERSION}; upgrade Shardline"
        );
        let manifest: Self = serde_json::from_slice(bytes).map_err(invalid)?;
        let mut names = HashSet::default();
        for shard @ Listing { name, .. } in &manifest.shards {
            ensure!(
                is_inside(name),
                Data,
                "the shard name {name:?} points outside the dataset; restore the manifest"
            );
            ensure!(names.insert(name), Data, "it lists {name} twice; restore the manifest");
            ensure!(
                shard.summary().is_possible(),
                Data,
                "it gives {name} an impossible size; restore the manifest"
            );
        }
        Ok(manifest)
    }

    /// Returns whether the shards' lengths add up to the columns' totals. The shards of an earlier release have no lengths.
    pub fn has_all_lengths(&self) -> bool {
        self.columns.lengths().iter().all(|(extension, &total)| {
            let lengths = self.shards.iter().filter_map(|shard| shard.lengths.get(extension));
            lengths.fold(0, |sum: u64, &length| sum.saturating_add(length)) == total
        })
    }

    /// Returns the digest of the dataset that the manifest lists.
    pub fn digest(&self) -> Digest {
        digest(self.shards.iter().map(Listing::summary))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = serde_json::to_vec_pretty(self).expect("a manifest holds only text and integers");
        bytes.push(b'\n');
        bytes
    }
}
