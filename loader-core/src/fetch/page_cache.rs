//! Finds out what the page cache has, and decides whether cold reads should fill it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use loader_base::memory::{self, share};
use loader_base::process::{self, env_switch};
use loader_base::sync::Mutex;
use loader_store::ReadOptions;
use loader_store::cache::Share;

use super::config::CONFIG;
use crate::dataset::Shard;
use crate::plan::AccessPattern;

const DIRECT_IO: &str = "SHARDLINE_DIRECT_IO";
/// This is far longer than a read from memory, and shorter than one from the fastest disk.
const SLOW: Duration = Duration::from_micros(30);
/// The trainer will take memory too, so data is kept only if it fits in this fraction of what is available.
const KEPT_FRACTION: f64 = 0.8;
/// The speed of reading is measured over intervals of at least this length.
const INTERVAL: Duration = Duration::from_millis(250);

/// Chooses for each request whether it uses the disk directly, or goes through the page cache.
///
/// Filling the page cache costs more CPU time than all the rest of a read, and only later epochs gain from it. So data
/// that fits in memory is kept only while reading is slow anyway, or once a second epoch has begun. Data that does not
/// fit is never kept, because each page would be pushed out before it is needed again.
pub struct DiskPolicy {
    pub options: ReadOptions,
    pub share: Share,
    /// Whether every request is direct or none is, if that does not depend on the speed.
    fixed: Option<bool>,
    epoch_bytes: u64,
    speed: Mutex<Speed>,
}

struct Speed {
    total_bytes: u64,
    /// When the present interval began, and the total at that time.
    interval: (Instant, u64),
    was_slow: bool,
}

impl DiskPolicy {
    pub fn new(options: ReadOptions, pattern: &AccessPattern) -> Self {
        let is_too_large = !pattern.may_fill_page_cache
            || memory::available().is_some_and(|it| pattern.node_bytes > share(KEPT_FRACTION, it));
        Self {
            options,
            share: pattern.share,
            fixed: env_switch(DIRECT_IO).or(is_too_large.then_some(true)),
            epoch_bytes: pattern.node_bytes / process::local_ranks() as u64,
            speed: Mutex::new(Speed { total_bytes: 0, interval: (Instant::now(), 0), was_slow: false }),
        }
    }

    /// Returns the options for a request of this size to a shard, which is about to be made.
    pub fn options_for(&self, shard: &Shard, bytes: u64) -> ReadOptions {
        let is_direct = self.fixed.unwrap_or_else(|| {
            let mut speed = self.speed.lock();
            speed.count(Instant::now(), bytes);
            // A cache is on a fast disk, however slow its source is.
            speed.total_bytes <= self.epoch_bytes && (!speed.was_slow || shard.data.cache().is_some())
        });
        ReadOptions { is_direct, ..self.options.clone() }
    }
}

impl Speed {
    fn count(&mut self, now: Instant, bytes: u64) {
        let (start, bytes_before) = self.interval;
        if now - start >= INTERVAL {
            let speed = (self.total_bytes - bytes_before) as f64 / (now - start).as_secs_f64();
            self.was_slow = speed < CONFIG.max_caching_bytes_per_s;
            self.interval = (now, self.total_bytes);
        }
        self.total_bytes += bytes;
    }
}

/// Returns whether the user wants direct reads even of what seems to be in memory.
pub(crate) fn is_always_bypassed() -> bool {
    env_switch(DIRECT_IO) == Some(true)
}

/// Returns whether reading at `offset` is as fast as memory. The kernel tells for some file systems. Timing a read works on
/// all of them, but a busy machine misleads it. `mincore` is not used, because it calls every page of another user's file
/// present.
pub fn has(file: &File, offset: u64) -> bool {
    #[cfg(target_os = "linux")]
    {
        use rustix::io::{Errno, ReadWriteFlags, preadv2};
        match preadv2(file, &mut [std::io::IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT) {
            Ok(1) => return true,
            Err(Errno::AGAIN) => return false,
            _ => {}
        }
    }
    let start = Instant::now();
    file.read_at(&mut [0], offset).is_ok() && start.elapsed() <= SLOW
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_counts_as_slow_after_a_slow_interval() {
        let start = Instant::now();
        let mut speed = Speed { total_bytes: 0, interval: (start, 0), was_slow: false };
        let requests = [(0, 900), (1, 900), (2, 10), (3, 10), (4, 900), (5, 900), (6, 900), (7, 900)];
        let are_slow = requests.map(|(second, megabytes)| {
            speed.count(start + Duration::from_secs(second), megabytes << 20);
            speed.was_slow
        });
        assert_eq!(are_slow, [false, false, false, true, true, false, false, false]);
    }
}
