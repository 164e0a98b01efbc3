//! What makes a run harder: a page cache that keeps nothing, and checkpoints on the same storage.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, unbounded};
use loader_core::dataset::Data;
use loader_core::dataset::stream::Origin;
use loader_core::review::probe::{Scratch, write_noise};
use loader_core::store::{Location, local};
use loader_core::{Kind, Result, ensure, error, interrupt, process};

const BETWEEN_CHECKPOINTS: Duration = Duration::from_secs(2);

pub struct Disturbance {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
    checkpoints: Receiver<Result<f64>>,
}

impl Disturbance {
    pub fn start(data: &Data, cold: bool, checkpoint: Option<u64>) -> Result<Self> {
        let shards: Vec<Location> = match data {
            Data::Indexed(dataset) => dataset.shards().iter().map(|shard| shard.location().clone()).collect(),
            Data::Streamed(stream) => stream
                .shards
                .iter()
                .filter_map(|it| if let Origin::File(file) = &it.origin { Some(file.clone()) } else { None })
                .collect(),
            Data::Tokens(_) | Data::Blended(_) => Vec::new(),
        };
        let (written, checkpoints) = unbounded();
        let mut this = Self { stop: Arc::default(), threads: Vec::new(), checkpoints };
        if let Some(size) = checkpoint {
            let folder = shards
                .first()
                .ok_or_else(|| error!(Usage, "--checkpoint needs shards that are files"))?
                .split()
                .0;
            ensure!(!folder.is_read_only(), Usage, "--checkpoint cannot write to a web server");
            this.repeat(move || {
                let (file, start) = (Scratch(vec![Scratch::name_in(&folder)]), Instant::now());
                let result = write_noise(&file.0[0], size, &()).map(|()| start.elapsed().as_secs_f64());
                let _ = written.send(result.clone());
                drop(file);
                result.and_then(|_| interrupt::sleep(BETWEEN_CHECKPOINTS))
            })?;
        }
        if cold {
            let chill =
                move || shards.iter().filter_map(Location::path).for_each(local::drop_from_page_cache);
            chill();
            // A small dataset would otherwise be warm from its second epoch on.
            this.repeat(move || {
                let start = Instant::now();
                chill();
                interrupt::sleep((4 * start.elapsed()).max(Duration::from_millis(250)))
            })?;
        }
        Ok(this)
    }

    fn repeat(&mut self, work: impl Fn() -> Result<()> + Send + 'static) -> Result<()> {
        let stop = self.stop.clone();
        let thread = process::spawn("disturb", move || {
            interrupt::scope(move || stop.load(Relaxed), || while work().is_ok() {})
        })?;
        self.threads.push(thread);
        Ok(())
    }

    /// The seconds that each finished checkpoint took.
    pub fn stop(self) -> Result<Vec<f64>> {
        let checkpoints = self.checkpoints.clone();
        drop(self);
        checkpoints
            .try_iter()
            .filter(|result| !matches!(result, Err(error) if error.kind() == Kind::Interrupted))
            .collect()
    }
}

impl Drop for Disturbance {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
