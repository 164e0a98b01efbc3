//! Copies one rank's staged parts to the destination, in the order in which they were saved.

use std::sync::OnceLock;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender};
use loader_base::error::guarded;
use loader_base::sync::Mutex;
use loader_base::{Error, Kind, Result, text};
use loader_store::{FolderLock, Location};

use super::name::Name;
use super::pace::DrainThrottle;
use super::record::RankPart;
use super::staging::RunFolder;
use super::{Durable, Place, Settings};

/// A rank that is done first checks for the other ranks' parts after this long. The interval then doubles.
const FIRST_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A rank warns when it is this many checkpoints ahead, which never happens to ranks that step together.
const SUSPICIOUS_LEAD: u32 = 4;

pub struct Drain {
    pub place: Place,
    pub folder: RunFolder,
    pub settings: Settings,
    pub pace: DrainThrottle,
    pub state: Mutex<State>,
    /// Rank 0 holds the destination from its first save on.
    pub claim: OnceLock<FolderLock>,
}

#[derive(Default)]
pub struct State {
    /// The parts that are queued or being copied.
    pub undrained: usize,
    /// The latest part that has been copied, whose folder is watched for files that come late.
    stored: Option<(Name, RankPart)>,
    /// The first error that has not yet been reported to the caller.
    pub failure: Option<Error>,
    /// The latest part whose copy has finished or failed, if it is still in staging.
    pub spare: Option<Name>,
    /// The latest part that has been copied, and when it was saved. It is cleared once its checkpoint is known to exist.
    pub awaited: Option<(Name, u64)>,
    /// The number of parts copied since one of this run's recent checkpoints was last seen to exist.
    lead: u32,
    pub durable: Option<Durable>,
    /// The checkpoints that a restore has skipped as damaged.
    pub damaged: Vec<Name>,
}

/// Returns whether trying again would fail in the same way.
fn is_permanent(error: &Error) -> bool {
    matches!(error.kind(), Kind::Data | Kind::Exists)
}

impl Drain {
    /// Drains parts until the queue is closed, and signals `drained` after each part.
    pub fn run(&self, queue: &Receiver<Name>, drained: &Sender<()>) {
        let mut pause = FIRST_POLL_INTERVAL;
        loop {
            match queue.recv_timeout(pause) {
                Ok(name) => {
                    self.drain(name);
                    let _ = drained.try_send(());
                    pause = FIRST_POLL_INTERVAL;
                }
                Err(RecvTimeoutError::Timeout) => {
                    // The next save or wait retries after any other error.
                    let outcome = self.check_late_files().and_then(|()| self.settle());
                    if let Some(error) = outcome.err().filter(is_permanent) {
                        self.fail(error);
                    }
                    pause *= 2;
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// Fails unless this run still holds the destination, as far as this rank can tell.
    pub fn confirm_claim(&self) -> Result<()> {
        self.claim.get().map_or(Ok(()), FolderLock::confirm)
    }

    /// Withdraws the latest stored part if more has been written into its folder.
    pub fn check_late_files(&self) -> Result<()> {
        let Some((name, part)) = self.state.lock().stored.clone() else { return Ok(()) };
        let Err(error) = self.folder.check_complete(name, &part) else { return Ok(()) };
        self.place.destination.retract(name, part.rank)?;
        let mut state = self.state.lock();
        state.awaited.take_if(|(awaited, _)| *awaited == name);
        state.durable.take_if(|durable| durable.saved_at == part.saved_at);
        // The caller and the drain's thread may both find the late file, but only one of them reports it.
        match state.stored.take_if(|(stored, _)| *stored == name) {
            Some(_) => Err(error.at(format_args!("the checkpoint of step {} has been withdrawn", name.step))),
            None => Ok(()),
        }
    }

    fn drain(&self, name: Name) {
        self.check_late_files().unwrap_or_else(|error| self.fail(error));
        let outcome = guarded(|| self.copy(name));
        let older = self.state.lock().spare.replace(name);
        older.inspect(|&older| self.folder.remove_part(older, self.settings.rank));
        if let Err(error) = outcome {
            self.fail(error.at(format_args!("the checkpoint of step {} was not stored", name.step)));
        }
        self.state.lock().undrained -= 1;
    }

    fn fail(&self, error: Error) {
        self.state.lock().failure.get_or_insert(error);
    }

    fn copy(&self, name: Name) -> Result<()> {
        let rank = self.settings.rank;
        self.confirm_claim()?;
        let part = self.folder.checksummed(name, rank, true)?;
        let files = Location::Local(self.folder.files(name, rank));
        self.place.destination.store(name, &part, &files, |bytes| self.pace.admit(bytes))?;
        self.folder.check_complete(name, &part)?;
        self.confirm_claim()?;
        self.place.destination.mark_done(name, rank)?;
        self.folder.unseal(name, rank);
        let lead = {
            let mut state = self.state.lock();
            state.awaited = Some((name, part.saved_at));
            state.stored = Some((name, part));
            state.lead += 1;
            state.lead
        };
        if !self.settle()? && lead == SUSPICIOUS_LEAD {
            log::warn!("{}", self.describe_missing_ranks(name)?);
        }
        Ok(())
    }

    pub fn describe_missing_ranks(&self, name: Name) -> Result<String> {
        let done = self.place.destination.ranks_done(name)?;
        let lacking = text::first_few((0..self.settings.world_size).filter(|rank| !done.contains(rank)));
        Ok(format!(
            "the checkpoint of step {} lacks the part of rank {lacking}; every rank must call save at the same steps, \
             even if it writes nothing",
            name.step
        ))
    }

    /// Writes the record of the awaited checkpoint if that is due, and says whether nothing is awaited any more.
    pub fn settle(&self) -> Result<bool> {
        let Some((name, saved_at)) = self.state.lock().awaited else { return Ok(true) };
        let newest = self.commit_if_due(name).inspect_err(|error| {
            self.state.lock().awaited.take_if(|_| is_permanent(error));
        })?;
        // No rank still needs a staged checkpoint that is older than a complete one.
        self.folder.remove_where(|&staged| Some(staged) < newest);

        let mut state = self.state.lock();
        let is_whole = newest >= Some(name);
        if is_whole {
            state.durable = Some(Durable { step: name.step, saved_at });
            state.awaited.take_if(|(awaited, _)| *awaited == name);
        }
        if is_whole || newest.is_some_and(|newest| newest.save + u64::from(SUSPICIOUS_LEAD) > name.save) {
            state.lead = 0;
        }
        Ok(is_whole)
    }

    /// Writes a checkpoint's record if every rank is done, and returns the newest whole checkpoint of its run.
    fn commit_if_due(&self, name: Name) -> Result<Option<Name>> {
        let destination = &self.place.destination;
        let whole = destination.whole()?;
        destination.refuse_rival(name.run, &whole)?;
        let newest = whole.into_iter().find(|whole| whole.run == name.run);
        if newest >= Some(name) || !destination.commit(name)? {
            return Ok(newest);
        }
        let damaged = self.state.lock().damaged.clone();
        if let Err(error) = destination.prune(self.settings.keep, &damaged)
            && error.kind() != Kind::Interrupted
        {
            log::warn!("old checkpoints are left for now: {error}");
        }
        Ok(Some(name))
    }
}
