//! The manifest beside a tar that was named by itself.
//!
//! Users open hundreds of single tars of one prefix, each as a dataset. So the last few remote manifests are
//! kept, and used again while their store gives the same version.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use loader_base::process::PerProcess;
use loader_base::sync::Mutex;
use loader_base::{Kind, Result};
use loader_format::manifest::{self, Listing, Manifest};
use loader_store::Location;

use super::source;

const CACHED_MANIFESTS: usize = 4;

static RECENT: LazyLock<PerProcess<Mutex<VecDeque<Arc<Neighbours>>>>> = LazyLock::new(PerProcess::default);

pub struct Neighbours {
    pub manifest: Manifest,
    by_name: HashMap<String, usize>,
    identity: String,
    version: Option<i64>,
}

impl Neighbours {
    pub fn of(folder: &Location) -> Result<Option<Arc<Self>>> {
        let file = folder.join(manifest::NAME);
        let version = match file.path().map_or_else(|| file.version(), |_| Ok(None)) {
            Err(error) if matches!(error.kind(), Kind::NotFound | Kind::Denied) => None,
            other => other?,
        };
        let identity = file.identity();
        let is_same = |cached: &&Arc<Self>| cached.identity == identity && cached.version == version;
        let recent = RECENT.get();
        if let Some(cached) = recent.lock().iter().find(is_same) {
            return Ok(Some(cached.clone()));
        }

        let manifest = match source::manifest_in(folder) {
            // Permission to read one object does not cover its neighbours.
            Err(error) if error.kind() == Kind::Denied => None,
            other => other?,
        };
        let Some(manifest) = manifest else { return Ok(None) };
        let by_name =
            manifest.shards.iter().enumerate().map(|(at, shard)| (shard.name.clone(), at)).collect();
        let neighbours = Arc::new(Self { manifest, by_name, identity, version });
        if version.is_some() {
            let mut recent = recent.lock();
            recent.push_front(neighbours.clone());
            recent.truncate(CACHED_MANIFESTS);
        }
        Ok(Some(neighbours))
    }

    pub fn listing(&self, name: &str) -> Option<&Listing> {
        self.by_name.get(name).map(|&at| &self.manifest.shards[at])
    }
}
