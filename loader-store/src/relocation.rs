//! Finds a shard, or its index, again after its dataset was overwritten.

use std::time::{Duration, Instant};

use loader_base::sync::Mutex;
use loader_format::Digest;
use loader_format::index::SUFFIX;
use loader_format::manifest::{self, PREVIOUS};

use super::Location;

/// A shard that is simply damaged must not cost a search for each of its samples.
const SEARCH_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Role {
    Shard,
    Index,
}

pub struct Relocation {
    digest: Digest,
    role: Role,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    found: Option<Box<Location>>,
    searched_in_vain: Option<Instant>,
}

impl Relocation {
    pub fn new(digest: Digest, role: Role) -> Self {
        Self { digest, role, state: Mutex::default() }
    }

    pub fn found(&self) -> Option<Location> {
        self.state.lock().found.as_deref().cloned()
    }

    /// Says whether the file that was at `home` is somewhere else now.
    pub async fn search(&self, home: &Location) -> bool {
        // A commit on the Hub never changes, and each request to it counts against a quota.
        let is_on_the_hub = home.is_read_only() && !home.is_web();
        if is_on_the_hub || self.state.lock().searched_in_vain.is_some_and(|at| at.elapsed() < SEARCH_EVERY) {
            return false;
        }
        let (folder, name) = home.split();
        let suffix = if matches!(self.role, Role::Index) { SUFFIX } else { "" };
        let retired = folder.join(PREVIOUS).join(manifest::retired_name(self.digest) + suffix);
        let renamed = manifest::name_after_staging(&name).map(|name| folder.join(name));
        for place in [retired].into_iter().chain(renamed) {
            let is_there = match &place {
                Location::Local(path) => path.is_file(),
                Location::Remote(remote) => remote.probe().await.is_ok(),
            };
            if is_there {
                self.state.lock().found = Some(Box::new(place));
                return true;
            }
        }
        self.state.lock().searched_in_vain = Some(Instant::now());
        false
    }
}
