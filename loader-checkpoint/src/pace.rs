//! Holds a drain back: while a loader on this node is short of data, and to keep within a rate.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use loader_base::sync::Mutex;
use loader_base::{Error, Result, interrupt};

const LOOK_EVERY: Duration = Duration::from_millis(20);
/// How long a rank's signal holds.
const SIGNAL_LASTS: Duration = Duration::from_millis(100);
/// Beside a loader that is always short, each copy still sends this much.
const LEAST_BYTES_PER_S: f64 = (1 << 20) as f64;

pub struct Pace {
    /// Its time of change is when a loader was last short.
    signal: File,
    bytes_per_s: Option<u64>,
    /// When the rate allows the next piece.
    due: Mutex<Instant>,
}

impl Pace {
    pub fn new(path: &Path, bytes_per_s: Option<u64>) -> Result<Self> {
        let opened = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let signal = opened.map_err(|cause| Error::io("write", path.display(), cause))?;
        Ok(Self { signal, bytes_per_s, due: Mutex::new(Instant::now()) })
    }

    /// Signals for this process's loaders until it is interrupted.
    pub fn watch_loaders(&self, is_short_of_data: fn() -> bool) {
        while interrupt::sleep(LOOK_EVERY).is_ok() {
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
        let (start, longest) = (Instant::now(), Duration::from_secs_f64(bytes as f64 / LEAST_BYTES_PER_S));
        while self.is_signalled() && start.elapsed() < longest {
            interrupt::sleep(LOOK_EVERY.min(longest))?;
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
