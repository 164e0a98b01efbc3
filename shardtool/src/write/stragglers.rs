//! Names a shard that takes far longer than the others, while it is still being read.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use loader_base::sync::Mutex;
use loader_base::{Result, process};
use loader_store::Location;

const MIN_TIME: Duration = Duration::from_secs(5);
/// A straggler has taken this many times as long as the slowest shard that is done.
const SLOWNESS: u32 = 4;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Stragglers(Arc<Mutex<Times>>);

#[derive(Default)]
struct Times {
    running: HashMap<String, Instant>,
    slowest_done: Option<Duration>,
}

impl Times {
    fn report(&mut self) {
        let Some(limit) = self.slowest_done.map(|slowest| MIN_TIME.max(slowest * SLOWNESS)) else { return };
        for (shard, start) in self.running.extract_if(|_, start| start.elapsed() > limit) {
            let seconds = start.elapsed().as_secs();
            log::warn!("{shard} is slow: it is still being read after {seconds} s, while the others go on");
        }
    }
}

impl Stragglers {
    /// Starts a thread that warns of slow shards. The thread ends soon after the result is dropped.
    pub fn watch() -> Result<Self> {
        let times = Arc::<Mutex<Times>>::default();
        let watched = Arc::downgrade(&times);
        process::spawn("watch", move || {
            while watched.upgrade().map(|times| times.lock().report()).is_some() {
                std::thread::sleep(POLL_INTERVAL);
            }
        })?;
        Ok(Self(times))
    }

    pub fn time<T>(&self, shard: &Location, work: impl FnOnce() -> T) -> T {
        self.0.lock().running.insert(shard.to_string(), Instant::now());
        let result = work();
        let mut times = self.0.lock();
        let took = times.running.remove(&shard.to_string()).map(|start| start.elapsed());
        times.slowest_done = times.slowest_done.max(took);
        result
    }
}
