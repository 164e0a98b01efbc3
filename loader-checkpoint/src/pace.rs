//! Holds a drain back: while a loader on this node is short of data, and to keep within a rate.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use loader_base::sync::Mutex;
use loader_base::{Error, Result, interrupt};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The drain waits for this long after a rank has signalled that its loader is short of data.
const SIGNAL_LASTS: Duration = Duration::from_millis(100);
/// Each copy sends at least this much, even if a loader is always short of data.
const MIN_BYTES_PER_S: f64 = (1 << 20) as f64;

pub struct DrainThrottle {
    /// A file whose modification time is when a loader on this node was last short of data.
    signal: File,
    bytes_per_s: Option<u64>,
    /// The time at which the rate limit allows the next piece to be sent.
    due: Mutex<Instant>,
}

impl DrainThrottle {
    pub fn new(path: &Path, bytes_per_s: Option<u64>) -> Result<Self> {
        let opened = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let signal = opened.map_err(|cause| Error::io("write", path.display(), cause))?;
        Ok(Self { signal, bytes_per_s, due: Mutex::new(Instant::now()) })
    }

    /// Touches the signal file whenever a loader of this process is short of data, until the thread is interrupted.
    pub fn watch_loaders(&self, is_short_of_data: fn() -> bool) {
        while interrupt::sleep(POLL_INTERVAL).is_ok() {
            if is_short_of_data() {
                let _ = self.signal.set_modified(SystemTime::now());
            }
        }
    }

    fn is_signalled(&self) -> bool {
        let changed = self.signal.metadata().and_then(|found| found.modified());
        changed.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < SIGNAL_LASTS))
    }

    /// Returns when a piece of this size may be sent.
    pub fn admit(&self, bytes: usize) -> Result<()> {
        let (start, longest) = (Instant::now(), Duration::from_secs_f64(bytes as f64 / MIN_BYTES_PER_S));
        while self.is_signalled() && start.elapsed() < longest {
            interrupt::sleep(POLL_INTERVAL.min(longest))?;
        }
        let Some(bytes_per_s) = self.bytes_per_s else { return Ok(()) };
        let own_turn = {
            let mut due = self.due.lock();
            *due = (*due).max(Instant::now()) + Duration::from_secs_f64(bytes as f64 / bytes_per_s as f64);
            *due
        };
        interrupt::sleep(own_turn.saturating_duration_since(Instant::now()))
    }
}
