//! How long work reports on itself, without knowing who is looking.

use std::time::{Duration, Instant};

use crate::sync::Mutex;
use crate::text;

pub trait Progress: Sync {
    /// Starts a stage of `total` bytes.
    fn begin(&self, _stage: &str, _total: u64) {}
    fn advance(&self, _bytes: u64) {}
}

/// Discards all progress.
impl Progress for () {}

/// Reports on work that nobody has asked for by name, such as a first index. Quick work logs nothing.
pub struct Logged {
    subject: String,
    state: Mutex<LoggedStage>,
}

struct LoggedStage {
    name: String,
    done: u64,
    total: u64,
    next_line: Instant,
}

impl Logged {
    const FIRST_LINE: Duration = Duration::from_secs(2);
    const INTERVAL: Duration = Duration::from_secs(10);

    /// Creates a report whose lines begin with `subject`.
    pub fn new(subject: String) -> Self {
        let next_line = Instant::now() + Self::FIRST_LINE;
        Self { subject, state: Mutex::new(LoggedStage { name: String::new(), done: 0, total: 0, next_line }) }
    }
}

impl Progress for Logged {
    fn begin(&self, stage: &str, total: u64) {
        let mut state = self.state.lock();
        *state = LoggedStage { name: stage.into(), done: 0, total, ..*state };
    }

    fn advance(&self, bytes: u64) {
        let mut state = self.state.lock();
        state.done += bytes;
        if Instant::now() >= state.next_line {
            state.next_line = Instant::now() + Self::INTERVAL;
            let total = (state.total >= state.done).then(|| format!(" of {}", text::size(state.total)));
            let done = text::size(state.done);
            log::warn!("{}: {}, {done}{}", self.subject, state.name, total.unwrap_or_default());
        }
    }
}
