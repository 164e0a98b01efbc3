//! What makes a run harder: a page cache that keeps nothing, and checkpoints on the same storage.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, unbounded};
use loader_base::{Error, Kind, Result, ensure, error, interrupt, process};
use loader_checkpoint::{Checkpoints, Place, Settings};
use loader_core::dataset::Opened;
use loader_core::dataset::stream::Origin;
use loader_store::{Location, local};

use crate::review::probe::{Scratch, write_noise};

const BETWEEN_CHECKPOINTS: Duration = Duration::from_secs(2);

pub struct Disturbance {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
    checkpoints: Receiver<Result<f64>>,
}

/// Writes one checkpoint, and passes `paused` the seconds for which a trainer would have waited.
fn write_directly(folder: &Location, size: u64, paused: impl Fn(f64)) -> Result<()> {
    let (file, start) = (Scratch(vec![Scratch::name_in(folder)]), Instant::now());
    write_noise(&file.0[0], size, &()).map(|()| paused(start.elapsed().as_secs_f64()))
}

fn write_staged(folder: &Location, staging: &Path, size: u64, paused: impl Fn(f64)) -> Result<()> {
    let own = std::fs::create_dir_all(staging).and_then(|()| tempfile::tempdir_in(staging));
    let own = own.map_err(|cause| Error::io("write", staging.display(), cause))?;
    let place = Place::new(Scratch::name_in(folder), own.path())?;
    let save = || {
        let settings = Settings {
            is_short_of_data: loader_core::driver::is_any_short_of_data,
            rank: 0,
            world_size: 1,
            keep: 1,
            bytes_per_s: None,
            staging_size: None,
        };
        let (checkpoints, start) =
            (Checkpoints::start(place.clone(), place.next_run()?, settings)?, Instant::now());
        let (name, files) = checkpoints.begin(0)?;
        write_noise(&Location::Local(files.join("noise")), size, &())?;
        checkpoints.finish(name, None)?;
        paused(start.elapsed().as_secs_f64());
        checkpoints.wait()
    };
    let saved = save();
    interrupt::briefly(|| place.clear()).and(saved)
}

impl Disturbance {
    pub fn start(data: &Opened, cold: bool, checkpoint: Option<u64>, staging: Option<&Path>) -> Result<Self> {
        let shards: Vec<Location> = match data {
            Opened::Indexed(dataset) => {
                dataset.shards().iter().map(|shard| shard.location().clone()).collect()
            }
            Opened::Streamed(stream) => stream
                .shards
                .iter()
                .filter_map(|it| if let Origin::File(file) = &it.origin { Some(file.clone()) } else { None })
                .collect(),
        };
        let (written, checkpoints) = unbounded();
        let mut this = Self { stop: Arc::default(), threads: Vec::new(), checkpoints };
        if let Some(size) = checkpoint {
            let first =
                shards.first().ok_or_else(|| error!(Usage, "--checkpoint needs shards that are files"))?;
            let (folder, _) = first.split();
            ensure!(!folder.is_read_only(), Usage, "--checkpoint cannot write to a web server");
            let staging = staging.map(Path::to_owned);
            this.repeat(move || {
                let report = |result: Result<f64>| drop(written.send(result));
                let result = match &staging {
                    Some(staging) => write_staged(&folder, staging, size, |seconds| report(Ok(seconds))),
                    None => write_directly(&folder, size, |seconds| report(Ok(seconds))),
                };
                result.inspect_err(|error| report(Err(error.clone())))?;
                interrupt::sleep(BETWEEN_CHECKPOINTS)
            })?;
        }
        if cold {
            let mut shards = shards;
            if let Opened::Indexed(dataset) = data {
                for tar in dataset.shards().iter().filter_map(|shard| shard.data.object.in_place()) {
                    shards.extend(tar.sources()?.iter().map(|source| source.location.clone()));
                }
            }
            let drop_caches =
                move || shards.iter().filter_map(Location::path).for_each(local::drop_from_page_cache);
            drop_caches();
            // A small dataset would otherwise be warm from its second epoch on.
            this.repeat(move || {
                let start = Instant::now();
                drop_caches();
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

    /// Stops, and returns the seconds for which each checkpoint would have held the trainer. A short run waits for its
    /// first checkpoint.
    pub fn stop(self) -> Result<Vec<f64>> {
        let checkpoints = self.checkpoints.clone();
        let first = interrupt::receive(&checkpoints)?;
        drop(self);
        first
            .into_iter()
            .chain(checkpoints.try_iter())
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
