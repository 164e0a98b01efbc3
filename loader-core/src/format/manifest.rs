//! `shardline.json`: the list of a dataset's shards. Writing it is what publishes a dataset.

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::index::Summary;
use super::{Digest, Digester};
use crate::{Result, ensure, error};

pub const NAME: &str = "shardline.json";
/// Stands in a folder while it is being written, so that nobody reads the shards so far as a whole.
pub const UNFINISHED: &str = "shardline.unfinished";
pub const MAX_SIZE: u64 = 1 << 30;
const VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    version: u64,
    /// Class names, by label.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub classes: Option<Vec<String>>,
    pub shards: Vec<Listing>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// The path from the manifest's folder to the shard, and with a suffix to its index.
    pub name: String,
    size: u64,
    samples: u64,
    digest: Digest,
    /// Where the shard is, if `shardtool index --output` wrote the manifest away from it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
}

impl Listing {
    pub fn new(name: String, Summary { size, samples, digest }: Summary) -> Self {
        Self { name, size, samples, digest, url: None }
    }

    pub fn summary(&self) -> Summary {
        Summary { size: self.size, samples: self.samples, digest: self.digest }
    }
}

/// Whether a name stays inside the folder that it is joined to.
pub fn is_inside(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | "..")) && !name.contains('\0')
}

/// The digest of shards in an order, whatever their names.
pub fn digest(shards: impl IntoIterator<Item = Summary>) -> Digest {
    let mut digester = Digester::default();
    for shard in shards {
        digester.digest(shard.digest);
    }
    digester.finish()
}

impl Manifest {
    pub fn new(shards: Vec<Listing>, classes: Option<Vec<String>>) -> Self {
        Self { version: VERSION, classes, shards }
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
                "it is not a valid manifest ({cause}); restore it, or run `shardtool index --overwrite`"
            )
        };
        // The version is read alone first: a later one may change everything else.
        let Versioned { version } = serde_json::from_slice(bytes).map_err(invalid)?;
        ensure!(
            version == VERSION,
            Data,
            "it has format version {version}, and this release reads version {VERSION}; upgrade Shardline"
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

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = serde_json::to_vec_pretty(self).expect("a manifest holds only text and integers");
        bytes.push(b'\n');
        bytes
    }
}
