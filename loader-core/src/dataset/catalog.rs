//! What the shards of one manifest have in common.

use std::collections::BTreeMap;

use foldhash::HashMap;
use loader_base::text;
use loader_format::Digest;
use loader_format::manifest::{ColumnList, LayerBase, Manifest, SourceColumn, Tokenizer};
use loader_store::Location;

pub struct Catalog {
    /// The folder of the manifest, or of tars that have none.
    pub folder: Location,
    /// The digest of all the manifest's shards, whether or not they are open. The cache stores them under it.
    pub digest: Digest,
    pub samples: u64,
    pub columns: ColumnList,
    pub layer_of: Option<LayerBase>,
    pub tokenizer: Option<Tokenizer>,
    pub source_columns: Vec<SourceColumn>,
    pub has_in_place: bool,
    /// If the shards' tokens are not divided into documents, this says how to divide them.
    pub undivided: Option<String>,
    /// The total length of each array member, by the digests of the shards that have any.
    pub shard_lengths: HashMap<Digest, BTreeMap<String, u64>>,
}

impl Catalog {
    pub fn new(folder: &Location, manifest: &Manifest) -> Self {
        let with_arrays = manifest.shards.iter().filter(|shard| !shard.lengths.is_empty());
        let counts = manifest.shards.iter().map(|shard| shard.summary().samples);
        Self {
            folder: folder.clone(),
            digest: manifest.digest(),
            samples: counts.fold(0, u64::saturating_add),
            columns: manifest.columns.clone(),
            layer_of: manifest.layer_of,
            tokenizer: manifest.tokenizer.clone(),
            source_columns: manifest.source_columns.clone(),
            has_in_place: manifest.shards.iter().any(|shard| shard.source.is_some()),
            undivided: None,
            shard_lengths: with_arrays.map(|shard| (shard.summary().digest, shard.lengths.clone())).collect(),
        }
    }

    pub fn has_chosen(&self, column: &str) -> bool {
        matches!(self.columns.chosen.get(column), Some(Some(_)))
    }

    /// Returns the command that upgrades the indexes, and adds a chosen column if one is given.
    pub fn index_command(&self, column: Option<&str>) -> String {
        let mut command = format!("shardtool index {}", text::shell_word(&self.folder.to_string()));
        if let Some(column) = column {
            command += &format!(" --column {}", text::shell_word(column));
        }
        if self.folder.is_read_only() {
            command += " --output indexes";
        }
        command
    }
}
