//! Checkpoints that are written to a local disk, and drained to any store while the loaders can spare the bandwidth.
//!
//! Ranks communicate only through the destination. The caller makes them agree on a [`RunId`] and on what to restore.

mod destination;
mod drain;
mod name;
mod pace;
mod record;
mod restore;
mod staging;
mod transfer;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::SystemTime;

use crossbeam::channel::{self, Receiver, Sender};
use loader_base::sync::Mutex;
use loader_base::{Kind, Result, ensure, error, interrupt, process};
use loader_store::{FolderLock, Location, local};

use self::destination::Destination;
use self::drain::Drain;
pub use self::name::{Name, RunId};
use self::pace::DrainThrottle;
use self::record::RankPart;
use self::restore::Fetch;
use self::staging::{RunFolder, Staging};

/// A save waits while this many earlier saves have not been drained.
const MAX_UNDRAINED: usize = 2;

#[derive(Clone, Copy)]
pub struct Settings {
    pub rank: u64,
    pub world_size: u64,
    pub keep: usize,
    /// The highest rate at which this rank copies to the destination.
    pub bytes_per_s: Option<u64>,
    /// The most bytes that this rank keeps in staging.
    pub staging_size: Option<u64>,
    /// Says whether a loader of this process is waiting for storage. The drain then leaves it the bandwidth.
    pub is_short_of_data: fn() -> bool,
}

/// The newest checkpoint that a rank knows to exist.
#[derive(Clone, Copy)]
pub struct Durable {
    pub step: u64,
    /// Milliseconds since 1970.
    pub saved_at: u64,
}

/// A destination, and its staging on this node.
#[derive(Clone)]
pub struct Place {
    destination: Destination,
    staging: Staging,
}

fn is_damage(error: &loader_base::Error) -> bool {
    matches!(error.kind(), Kind::Data | Kind::NotFound)
}

fn loss_as_damage(error: loader_base::Error) -> loader_base::Error {
    if is_damage(&error) { error!(Data, "{error}") } else { error }
}

/// Turns damage into a warning. A killed run may leave damaged files, which must not keep the next run from starting.
fn skip_if_damaged(name: Name, outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if is_damage(&error) => {
            log::warn!("step {} cannot be finished: {error}", name.step);
            Ok(())
        }
        outcome => outcome,
    }
}

impl Place {
    pub fn new(destination: Location, staging: &Path) -> Result<Self> {
        ensure!(
            !destination.is_read_only(),
            Usage,
            "{destination} cannot be written, so it can hold no checkpoints"
        );
        let is_file = destination.path().is_some_and(Path::is_file);
        ensure!(!is_file, Usage, "{destination} is a file; name a folder for the checkpoints");
        Ok(Self { staging: Staging::new(staging, &destination)?, destination: Destination(destination) })
    }

    /// Returns the checkpoints that exist, newest first.
    pub fn whole(&self) -> Result<Vec<Name>> {
        self.destination.whole()
    }

    /// Drains what killed runs left on this node. All nodes do so before one calls [`next_run`](Self::next_run).
    pub fn finish_drains(&self) -> Result<()> {
        for (run, _lock) in self.staging.ended() {
            self.withdraw_if_incomplete(&run)?;
            // Any other run has lost the destination, or has saved to one of this name that has been deleted.
            let owner = self.destination.latest_run()?;
            let newest = self.whole()?.first().copied();
            for (name, rank) in run.sealed().into_iter().filter(|&(name, _)| Some(name) > newest) {
                if Some(name.run) != owner || self.destination.ranks_done(name)?.contains(&rank) {
                    continue;
                }
                log::warn!("storing what rank {rank} had saved of step {} when it was stopped", name.step);
                let files = Location::Local(run.files(name, rank));
                let stored = run.checksummed(name, rank, false).and_then(|part| {
                    run.check_complete(name, &part)?;
                    self.destination.store(name, &part, &files, |_| Ok(()))?;
                    self.destination.mark_done(name, rank)
                });
                skip_if_damaged(name, stored)?;
            }
        }
        Ok(())
    }

    /// Withdraws the newest checkpoint if a run's staging shows that files were written after it had been stored.
    fn withdraw_if_incomplete(&self, run: &RunFolder) -> Result<()> {
        let Some(&name) = self.whole()?.first().filter(|name| run.0.ends_with(name.run.to_string())) else {
            return Ok(());
        };
        // A record that cannot be read is reported when it is restored.
        for part in self.destination.parts(name).unwrap_or_default() {
            if let Some(file) = run.unlisted_file(name, &part) {
                log::warn!(
                    "step {} is withdrawn, since {file} was written after its save had ended",
                    name.step
                );
                return self.destination.retract(name, part.rank);
            }
        }
        Ok(())
    }

    /// Writes the records that the last run did not get to, and names a new run.
    pub fn next_run(&self) -> Result<RunId> {
        let (newest, begun) = (self.whole()?.first().copied(), self.destination.begun()?);
        let owner = self.destination.latest_run()?;
        // A destination has no owner if release 0.2 saved to it last.
        let is_due = |name: Name| Some(name) > newest && owner.is_none_or(|owner| owner == name.run);
        for &name in begun.iter().filter(|&&name| is_due(name)) {
            skip_if_damaged(name, self.destination.commit(name).map(drop))?;
        }
        let latest = newest.max(begun.last().copied()).map(|name| name.run);
        let latest = latest.max(owner).map_or(0, |run| run.number);
        Ok(RunId { number: latest.saturating_add(1), token: process::unique_number() as u64 })
    }

    /// Removes every checkpoint from the destination.
    pub fn clear(&self) -> Result<()> {
        self.destination.clear()
    }
}

/// A restored checkpoint, as one rank sees it.
pub struct Restored {
    pub folder: PathBuf,
    pub state: Option<String>,
    pub saved_at: u64,
}

/// What a rank remembers of its last restore.
#[derive(Clone, Copy)]
struct Adopted {
    name: Name,
    /// The newest checkpoint at that time.
    newest: Name,
}

/// The checkpoints of one rank in one run. Dropping it stops any drain at once.
pub struct Checkpoints {
    drain: Arc<Drain>,
    run: RunId,
    saves: AtomicU64,
    /// The size of this rank's latest part, which is the estimate for the next part.
    part_size: AtomicU64,
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
    /// The drain's queue. It is `None` only while the drain is being stopped.
    queue: Option<Sender<Name>>,
    drained: Receiver<()>,
    adopted: Mutex<Option<Adopted>>,
    staging_lock: Mutex<FolderLock>,
}

impl Checkpoints {
    pub fn start(place: Place, run: RunId, settings: Settings) -> Result<Self> {
        let (folder, lock) = place.staging.enter(run)?;
        let pace = DrainThrottle::new(&place.staging.signal(), settings.bytes_per_s)?;
        let (state, claim) = (Mutex::default(), OnceLock::new());
        let drain = Arc::new(Drain { place, folder, settings, pace, state, claim });
        let ((queue, queued), (tell_drained, drained)) = (channel::unbounded(), channel::bounded(1));
        let mut this = Self {
            drain,
            run,
            saves: AtomicU64::new(0),
            part_size: AtomicU64::new(0),
            stop: Arc::default(),
            threads: Vec::new(),
            queue: Some(queue),
            drained,
            adopted: Mutex::default(),
            staging_lock: Mutex::new(lock),
        };
        this.spawn("drain", move |drain| drain.run(&queued, &tell_drained))?;
        this.spawn("pace", |drain| drain.pace.watch_loaders(drain.settings.is_short_of_data))?;
        Ok(this)
    }

    fn spawn(&mut self, role: &str, work: impl FnOnce(&Drain) + Send + 'static) -> Result<()> {
        let (drain, stop) = (self.drain.clone(), self.stop.clone());
        self.threads.push(process::spawn(role, move || {
            process::yield_to_the_trainer();
            interrupt::scope(move || stop.load(Relaxed), || work(&drain));
        })?);
        Ok(())
    }

    pub fn durable(&self) -> Option<Durable> {
        self.drain.state.lock().durable
    }

    /// Locks the run's staging folder again if somebody has emptied staging since the run began.
    fn hold_staging(&self) -> Result<()> {
        let mut lock = self.staging_lock.lock();
        if lock.confirm().is_err() {
            *lock = self.drain.place.staging.enter(self.run)?.1;
        }
        Ok(())
    }

    /// Makes this run the only one that saves to the destination. Jobs that only restore never come here.
    fn claim_destination(&self) -> Result<()> {
        if self.drain.settings.rank == 0 && self.drain.claim.get().is_none() {
            let known = self.adopted.lock().map(|it| it.newest);
            let _ = self.drain.claim.set(self.drain.place.destination.claim(self.run, known)?);
        }
        Ok(())
    }

    /// Waits until `is_over` holds, which only the end of a drain can bring about.
    fn wait_until(&self, is_over: impl Fn() -> bool) -> Result<()> {
        while !is_over() {
            let _ = self.drained.recv_timeout(interrupt::SLICE);
            interrupt::check()?;
        }
        Ok(())
    }

    fn raise_failure(&self) -> Result<()> {
        self.drain.check_late_files()?;
        self.drain.state.lock().failure.take().map_or(Ok(()), Err)
    }

    /// Returns whether another part fits beside `staged` parts of this rank, and beside those of the node's other
    /// ranks.
    fn has_room(&self, staged: usize) -> bool {
        let size = self.part_size.load(Relaxed);
        let is_allowed =
            self.drain.settings.staging_size.is_none_or(|most| (staged as u64 + 1) * size <= most);
        is_allowed && self.drain.folder.free_bytes() / process::local_ranks() as u64 > size
    }

    /// Gives up the copy of a drained part if that makes room, and says why a save must still wait.
    fn reason_to_wait(&self) -> Option<&'static str> {
        let (undrained, has_spare) = {
            let state = self.drain.state.lock();
            (state.undrained, state.spare.is_some())
        };
        if has_spare && !self.has_room(undrained + 1) {
            let spare = self.drain.state.lock().spare.take();
            spare.inspect(|&name| self.drain.folder.remove_part(name, self.drain.settings.rank));
        }
        match undrained {
            0 => None,
            MAX_UNDRAINED.. if self.drain.settings.bytes_per_s.is_some() => {
                Some("earlier checkpoints are still being drained; save less often, or raise rate=")
            }
            MAX_UNDRAINED.. => Some("earlier checkpoints are still being drained; save less often"),
            _ => (!self.has_room(undrained))
                .then_some("staging is full until a drain ends; give it more space"),
        }
    }

    /// Begins a checkpoint, and returns its name and an empty folder for this rank's files.
    pub fn begin(&self, step: u64) -> Result<(Name, PathBuf)> {
        // A save that fails on one rank still counts, so that the ranks' later names agree.
        let name = Name { run: self.run, save: self.saves.fetch_add(1, Relaxed), step };
        self.hold_staging()?;
        self.claim_destination()?;
        if name.save == 0 {
            self.drain.place.staging.remove_ended();
        }
        if let Some(restored) = self.adopted.lock().filter(|_| !self.has_room(1)) {
            self.drain.folder.remove_restored(restored.name, self.drain.settings.rank);
        }
        if let Some(reason) = self.reason_to_wait() {
            log::warn!("the save of step {step} waits: {reason}");
            self.wait_until(|| self.reason_to_wait().is_none())?;
        }
        self.raise_failure()?;
        let folder = self.drain.folder.files(name, self.drain.settings.rank);
        local::create_folder(&folder).map(|()| (name, folder))
    }

    /// Marks this rank's files as complete, and queues them for the drain.
    pub fn finish(&self, name: Name, state: Option<String>) -> Result<()> {
        let Settings { rank, world_size, .. } = self.drain.settings;
        let saved_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let part = RankPart { rank, world_size, saved_at, state, files: Vec::new() };
        self.part_size.store(self.drain.folder.seal(name, part)?, Relaxed);
        self.drain.state.lock().undrained += 1;
        let sent = self.queue.as_ref().and_then(|queue| queue.send(name).ok());
        sent.ok_or_else(|| error!(Internal, "the drain has ended; please report it"))
    }

    pub fn abandon(&self, name: Name) {
        self.drain.folder.remove_part(name, self.drain.settings.rank);
    }

    /// Waits for this rank's drains.
    pub fn wait(&self) -> Result<()> {
        self.wait_until(|| self.drain.state.lock().undrained == 0)?;
        self.raise_failure()
    }

    /// Checks that this rank's latest checkpoint exists. Call it after every rank has called [`wait`](Self::wait).
    pub fn confirm(&self) -> Result<()> {
        self.drain.confirm_claim()?;
        if self.drain.settle()? {
            return Ok(());
        }
        let Some((name, _)) = self.drain.state.lock().awaited.take() else { return Ok(()) };
        Err(error!(Storage, "{}", self.drain.describe_missing_ranks(name)?))
    }

    /// Fetches a checkpoint. If it is damaged or has lost a file, the error has the kind `Data`.
    pub fn fetch(&self, name: Name, wants_state: bool) -> Result<Restored> {
        let Drain { place, folder, settings, .. } = &*self.drain;
        self.hold_staging()?;
        let parts = place.destination.parts(name).map_err(loss_as_damage)?;
        let first = parts.first().ok_or_else(|| error!(Data, "its record lists no part"))?;
        let Settings { rank, world_size, .. } = *settings;
        let state =
            if wants_state { restore::state_for(&parts, rank, world_size)? } else { first.state.clone() };
        let folder = Fetch { place, folder, name }.folder_for(&parts, rank, world_size)?;
        // Any rank of this node may write all of the next checkpoint.
        self.part_size.store(parts.iter().flat_map(|part| &part.files).map(|file| file.size).sum(), Relaxed);
        Ok(Restored { folder, state, saved_at: first.saved_at })
    }

    /// Marks a checkpoint that a rank could not fetch, so that pruning does not keep it in place of an intact one.
    pub fn distrust(&self, name: Name) {
        self.drain.state.lock().damaged.push(name);
    }

    /// Frees the other staged checkpoints, up to `newest`. Call it after every rank has fetched the checkpoint `name`.
    pub fn adopt(&self, name: Name, saved_at: u64, newest: Name) {
        self.drain.state.lock().durable = Some(Durable { step: name.step, saved_at });
        *self.adopted.lock() = Some(Adopted { name, newest });
        self.drain.place.staging.remove_ended();
        self.drain.folder.remove_where(|&staged| staged <= newest && staged != name);
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        self.queue = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
