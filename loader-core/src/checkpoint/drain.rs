//! Copies one rank's staged parts to the destination, in the order in which they were saved.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::name::Name;
use super::pace::Pace;
use super::staging::RunFolder;
use super::{Durable, Place, Settings};
use crate::error::guarded;
use crate::store::Location;
use crate::sync::Mutex;
use crate::{Error, Kind, Result, interrupt, text};

pub const POLL: Duration = Duration::from_millis(10);
/// A rank that is done looks for the others' parts after this long, and then ever more rarely.
const FIRST_LOOK: Duration = Duration::from_secs(1);
/// Ranks that step together are never so many checkpoints apart.
const SUSPICIOUS_LEAD: u32 = 4;

pub struct Drain {
    pub place: Place,
    pub folder: RunFolder,
    pub settings: Settings,
    pub pace: Pace,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// The first is being copied.
    pub undrained: VecDeque<Name>,
    /// One that the caller has not been told of.
    pub failure: Option<Error>,
    /// The latest part that has been copied, or has failed to be, if it is still staged.
    pub spare: Option<Name>,
    /// The latest part that has been copied, until its checkpoint is seen to exist, and when it was saved.
    pub awaited: Option<(Name, u64)>,
    /// The parts that have been copied since one was.
    lead: u32,
    pub durable: Option<Durable>,
    /// Those that a restore has passed over.
    pub damaged: Vec<Name>,
}

impl Drain {
    /// The thread's whole life.
    pub fn run(&self) {
        let (mut looked, mut pause) = (Instant::now(), FIRST_LOOK);
        while interrupt::sleep(POLL).is_ok() {
            let next = self.state.lock().undrained.front().copied();
            if let Some(name) = next {
                self.drain(name);
                (looked, pause) = (Instant::now(), FIRST_LOOK);
            } else if looked.elapsed() > pause {
                // What else fails here is tried again by the next save or wait.
                if let Some(error) = self.settle().err().filter(|error| error.kind() == Kind::Data) {
                    self.fail(error);
                }
                (looked, pause) = (Instant::now(), 2 * pause);
            }
        }
    }

    fn drain(&self, name: Name) {
        let outcome = guarded(|| self.copy(name));
        let older = self.state.lock().spare.replace(name);
        older.inspect(|&older| self.folder.remove_part(older, self.settings.rank));
        if let Err(error) = outcome {
            self.fail(error.at(format_args!("the checkpoint of step {} was not stored", name.step)));
        }
        self.state.lock().undrained.pop_front();
    }

    fn fail(&self, error: Error) {
        self.state.lock().failure.get_or_insert(error);
    }

    fn copy(&self, name: Name) -> Result<()> {
        let rank = self.settings.rank;
        let part = self.folder.checksummed(name, rank, true)?;
        let files = Location::Local(self.folder.files(name, rank));
        self.place.destination.store(name, &part, &files, |bytes| self.pace.admit(bytes))?;
        self.folder.unseal(name, rank);
        let lead = {
            let mut state = self.state.lock();
            state.awaited = Some((name, part.saved_at));
            state.lead += 1;
            state.lead
        };
        if !self.settle()? && lead == SUSPICIOUS_LEAD {
            log::warn!("{}", self.what_lacks(name)?);
        }
        Ok(())
    }

    pub fn what_lacks(&self, name: Name) -> Result<String> {
        let done = self.place.destination.ranks_done(name)?;
        let lacking = text::first_few((0..self.settings.world_size).filter(|rank| !done.contains(rank)));
        Ok(format!(
            "the checkpoint of step {} lacks the part of rank {lacking}; every rank must call save at the same steps, \
             even if it writes nothing",
            name.step
        ))
    }

    fn warn_of_rival(&self, own: Name, whole: &[Name]) {
        if whole.iter().any(|other| other.run != own.run && other.run.number >= own.run.number) {
            log::warn!(
                "another job is saving to {}, and one's checkpoints displace the other's; stop it",
                self.place.destination.0
            );
        }
    }

    fn prune(&self) {
        let damaged = self.state.lock().damaged.clone();
        if let Err(error) = self.place.destination.prune(self.settings.keep, &damaged)
            && error.kind() != Kind::Interrupted
        {
            log::warn!("old checkpoints are left for now: {error}");
        }
    }

    /// Writes the record of the awaited checkpoint if that is due, and says whether nothing is awaited any more.
    pub fn settle(&self) -> Result<bool> {
        let Some((name, saved_at)) = self.state.lock().awaited else { return Ok(true) };
        let destination = &self.place.destination;
        let whole = destination.whole()?;
        self.warn_of_rival(name, &whole);
        let give_up = |error: &Error| {
            self.state.lock().awaited.take_if(|_| error.kind() == Kind::Data);
        };
        let mut newest = whole.into_iter().find(|whole| whole.run == name.run);
        if newest < Some(name) && destination.commit(name).inspect_err(give_up)? {
            newest = Some(name);
            self.prune();
        }
        // Every rank is past a checkpoint that a whole one follows.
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
}
