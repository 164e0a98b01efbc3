//! Local shards that are kept open, and whether their bytes are in the page cache.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::Result;
use crate::dataset::Shard;

/// Far over a read from memory, and under one from the fastest disk.
const SLOW: Duration = Duration::from_micros(30);
pub const PROBES: usize = 16;

/// The descriptors that this process may have.
pub fn descriptor_limit() -> usize {
    rustix::process::getrlimit(rustix::process::Resource::Nofile)
        .current
        .map_or(usize::MAX, |limit| limit as usize)
}

pub struct OpenFiles {
    most: usize,
    /// Each file, and the last window that used it.
    files: HashMap<u64, (Arc<File>, u64)>,
    window: u64,
    swept: u64,
}

impl OpenFiles {
    pub fn new() -> Self {
        Self { most: (descriptor_limit() / 8).min(2048), files: HashMap::default(), window: 0, swept: 0 }
    }

    pub fn begin_window(&mut self) {
        self.window += 1;
    }

    /// The shard's file, unless too many are open: its readers then open it each time.
    pub fn get(&mut self, shard: &Shard) -> Result<Option<Arc<File>>> {
        if let Some((file, used)) = self.files.get_mut(&shard.id) {
            *used = self.window;
            return Ok(Some(file.clone()));
        }
        if self.files.len() >= self.most && std::mem::replace(&mut self.swept, self.window) != self.window {
            self.files.retain(|_, (_, used)| *used + 2 > self.window);
        }
        if self.files.len() >= self.most {
            return Ok(None);
        }
        let Some(file) = shard.data.object.open()?.map(Arc::new) else { return Ok(None) };
        // The kernel's read-ahead would stray into other ranks' shares.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(&*file, 0, None, rustix::fs::Advice::Random);
        self.files.insert(shard.id, (file.clone(), self.window));
        Ok(Some(file))
    }
}

/// Whether reading at these places is as fast as memory. One may only have lost the processor.
pub fn are_warm<'a>(places: impl Iterator<Item = (&'a File, u64)>) -> bool {
    places.filter(|&(file, offset)| !is_warm(file, offset)).nth(1).is_none()
}

/// The kernel tells for some file systems. Timing a read works on all, but a busy machine misleads it.
fn is_warm(file: &File, offset: u64) -> bool {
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
