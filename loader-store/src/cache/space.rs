//! One process's use of a cache folder: its claims, the space that it has leased, and its heartbeat.
//!
//! All its datasets share this, and so one descriptor. Nobody waits here for room. A write that finds none is
//! put aside, and a thread of its own evicts and then makes it.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use loader_base::process::{self, PerProcess};
use loader_base::sync::Mutex;

use super::evict::evict;
use super::folder::Folder;
use super::ledger::{Claim, Ledger, Tick};

/// A process leases this many bytes at a time, so that it seldom needs the ledger's lock.
const LEASE: u64 = 64 << 20;
/// The largest fraction of the cache that one lease takes. Without it, unused leases could fill a small cache.
const MAX_LEASE_FRACTION: f64 = 1.0 / 256.0;
/// Eviction begins when less than this fraction is free, so that it ends before space runs out. It frees twice as much.
const MIN_FREE_FRACTION: f64 = 0.05;
/// By default the cache may take this percentage of the space that is available to it.
const DEFAULT_PERCENT: u64 = 80;
const MAX_DEFERRED: u64 = 64 << 20;
/// Deferred writes are given up after this many evictions in a row have made room for none of them.
const MAX_FUTILE_ROUNDS: u32 = 3;
/// How long to leave a full or failing cache alone before looking again.
pub const REST: Duration = Duration::from_secs(30);
/// The ledger's lock is held for microseconds, unless its holder has been suspended.
const LEDGER_PATIENCE: Duration = Duration::from_micros(500);

pub struct Space {
    pub folder: Folder,
    given_limit: Option<u64>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ledger: Option<Arc<Ledger>>,
    limit: Option<u64>,
    /// The number of datasets in this process that hold each claim.
    claims: HashMap<Claim, usize>,
    lease: Range<u64>,
    /// The fetches that other processes may be waiting for.
    fetches: usize,
    heartbeat: Option<Tick>,
    is_evicting: bool,
    /// The last time at which eviction could not free enough space.
    exhausted: Option<Instant>,
    deferred: Vec<DeferredWrite>,
}

pub struct DeferredWrite {
    pub cost: u64,
    pub write: Box<dyn FnOnce() + Send>,
}

/// The right to add some bytes to the cache. Drop it once they are written.
pub struct Room {
    ledger: Arc<Ledger>,
    lease: Range<u64>,
}

impl Drop for Room {
    fn drop(&mut self) {
        self.ledger.end_lease(self.lease.clone());
    }
}

/// Keeps the heartbeat going while it lives.
pub struct FetchInProgress(Arc<Space>);

impl Drop for FetchInProgress {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.fetches -= 1;
        state.beat();
    }
}

impl State {
    fn beat(&mut self) {
        let now = (self.fetches > 0).then(Tick::now);
        if let Some(ledger) = self.ledger.as_ref().filter(|_| now != self.heartbeat) {
            ledger.beat(self.heartbeat, now);
            self.heartbeat = now;
        }
    }

    fn leased(&self) -> u64 {
        self.lease.end - self.lease.start
    }

    fn is_exhausted(&self) -> bool {
        self.exhausted.is_some_and(|at| at.elapsed() < REST)
    }

    fn deferred_cost(&self) -> u64 {
        self.deferred.iter().map(|write| write.cost).sum()
    }
}

impl Space {
    pub fn of(folder: &Folder, limit: Option<u64>) -> Arc<Self> {
        type Spaces = HashMap<(PathBuf, Option<u64>), Weak<Space>>;
        static OPEN: LazyLock<PerProcess<Mutex<Spaces>>> = LazyLock::new(PerProcess::default);
        let open = OPEN.get();
        let mut open = open.lock();
        open.retain(|_, space| space.strong_count() > 0);
        let known = open.entry((folder.root.clone(), limit)).or_default();
        known.upgrade().unwrap_or_else(|| {
            let space =
                Arc::new(Self { folder: folder.clone(), given_limit: limit, state: Mutex::default() });
            *known = Arc::downgrade(&space);
            space
        })
    }

    /// Returns the ledger. If the folder has been deleted, this creates it and takes every claim again.
    fn ledger(&self, state: &mut State) -> io::Result<Arc<Ledger>> {
        if let Some(ledger) = state.ledger.as_ref().filter(|ledger| !ledger.was_removed()) {
            return Ok(ledger.clone());
        }
        let ledger = Arc::new(Ledger::open(&self.folder)?);
        state.claims.keys().try_for_each(|&claim| ledger.claim(claim))?;
        ledger.begin(LEDGER_PATIENCE)?;
        state.lease = 0..0;
        state.heartbeat = None;
        state.exhausted = None;
        Ok(state.ledger.insert(ledger).clone())
    }

    fn limit(&self, state: &mut State, ledger: &Ledger) -> u64 {
        let by_disk = || {
            let disk = rustix::fs::statvfs(&self.folder.root).ok()?;
            let held = ledger.totals()?.bytes;
            // A total that was lost is counted again before it is relied on.
            (held <= disk.f_blocks * disk.f_frsize)
                .then(|| (disk.f_bavail * disk.f_frsize + held) / 100 * DEFAULT_PERCENT)
        };
        state.limit = state.limit.or(self.given_limit).or_else(by_disk);
        state.limit.unwrap_or(0)
    }

    pub fn claim(&self, claim: Claim) {
        let mut state = self.state.lock();
        *state.claims.entry(claim).or_default() += 1;
        state.exhausted = None;
        // A cache that cannot be written is reported by the first write.
        let _ = self.ledger(&mut state).and_then(|ledger| ledger.claim(claim));
    }

    pub fn release(&self, claim: Claim) {
        let mut state = self.state.lock();
        let holders = state.claims.entry(claim).or_insert(1);
        *holders -= 1;
        if *holders == 0 {
            state.claims.remove(&claim);
            state.exhausted = None;
            state.ledger.as_ref().inspect(|ledger| ledger.release(claim));
        }
    }

    /// Returns whether any process has the claim.
    pub fn is_claimed(&self, claim: Claim) -> bool {
        let state = self.state.lock();
        state.claims.contains_key(&claim)
            || state.ledger.as_ref().is_some_and(|ledger| ledger.is_claimed(claim))
    }

    pub fn begin_fetch(self: &Arc<Self>) -> FetchInProgress {
        let mut state = self.state.lock();
        state.fetches += 1;
        state.beat();
        FetchInProgress(self.clone())
    }

    pub fn beat(&self) {
        self.state.lock().beat();
    }

    pub fn has_a_suspended_fetcher(&self) -> bool {
        self.state.lock().ledger.as_ref().is_some_and(|ledger| ledger.has_a_suspended_fetcher())
    }

    /// Returns whether `cost` more bytes may fit, perhaps after an eviction. It reserves nothing.
    pub fn admits(&self, cost: u64) -> io::Result<bool> {
        let mut state = self.state.lock();
        let ledger = self.ledger(&mut state)?;
        if !state.is_exhausted() {
            return Ok(self.given_limit.is_none_or(|limit| cost <= limit));
        }
        let held = ledger.totals().map_or(u64::MAX, |totals| totals.bytes);
        Ok(cost <= state.leased() + self.limit(&mut state, &ledger).saturating_sub(held))
    }

    /// Reserves room for `cost` bytes, if there is some at once. Eviction begins when room is getting scarce.
    pub fn reserve(self: &Arc<Self>, cost: u64) -> io::Result<Option<Room>> {
        let mut state = self.state.lock();
        let ledger = self.ledger(&mut state)?;
        if state.leased() < cost {
            let limit = self.limit(&mut state, &ledger);
            let wanted = cost..LEASE.min(fraction_of(limit, MAX_LEASE_FRACTION)).max(cost);
            ledger.renew(&mut state.lease, wanted, limit, LEDGER_PATIENCE)?;
            if is_nearly_full(&ledger, limit, 0) && !state.is_exhausted() {
                self.begin_eviction(&mut state);
            }
        }
        if state.leased() < cost {
            return Ok(None);
        }
        state.lease.start += cost;
        Ok(Some(Room { ledger, lease: state.lease.start - cost..state.lease.start }))
    }

    /// Makes the write once there is room, unless too many are waiting or no room can be made.
    pub fn defer(self: &Arc<Self>, write: DeferredWrite) {
        let mut state = self.state.lock();
        if !state.is_exhausted() && state.deferred_cost() < MAX_DEFERRED {
            state.deferred.push(write);
            self.begin_eviction(&mut state);
        }
    }

    pub fn is_evicting(&self) -> bool {
        self.state.lock().is_evicting
    }

    fn begin_eviction(self: &Arc<Self>, state: &mut State) {
        if !state.is_evicting {
            let space = self.clone();
            state.is_evicting = process::spawn("evict", move || space.evict_and_write()).is_ok();
        }
    }

    fn evict_and_write(self: Arc<Self>) {
        let mut futile_rounds = 0;
        loop {
            let has_room = self.make_room().unwrap_or(false);
            let deferred = std::mem::take(&mut self.state.lock().deferred);
            let count = deferred.len();
            let mut unwritten = Vec::new();
            for deferred in deferred {
                match self.reserve(deferred.cost) {
                    Ok(Some(_room)) => (deferred.write)(),
                    _ => unwritten.push(deferred),
                }
            }
            // Writes that came during the eviction may need more room than it made, so they get another round.
            futile_rounds = if unwritten.len() < count { 0 } else { futile_rounds + 1 };
            if futile_rounds >= MAX_FUTILE_ROUNDS {
                unwritten.clear();
            }

            let mut state = self.state.lock();
            state.deferred.append(&mut unwritten);
            state.exhausted = (!has_room).then(Instant::now);
            if !has_room || state.deferred.is_empty() {
                state.is_evicting = false;
                // These writes may hold the last reference to a dataset, and dropping that takes the lock.
                let abandoned = std::mem::take(&mut state.deferred);
                drop(state);
                return drop(abandoned);
            }
        }
    }

    /// Evicts if the cache is nearly full, and says whether it now has the room that is wanted.
    fn make_room(&self) -> io::Result<bool> {
        let mut state = self.state.lock();
        let ledger = self.ledger(&mut state)?;
        let limit = self.limit(&mut state, &ledger);
        let is_limit_known = state.limit.is_some();
        let waiting = state.deferred_cost();
        drop(state);
        if !is_limit_known {
            return evict(&self.folder, u64::MAX);
        }
        let target = limit.saturating_sub(waiting + fraction_of(limit, 2.0 * MIN_FREE_FRACTION));
        if is_nearly_full(&ledger, limit, waiting) { evict(&self.folder, target) } else { Ok(true) }
    }
}

fn is_nearly_full(ledger: &Ledger, limit: u64, waiting: u64) -> bool {
    ledger
        .totals()
        .is_none_or(|totals| totals.bytes + waiting > limit - fraction_of(limit, MIN_FREE_FRACTION))
}

fn fraction_of(bytes: u64, fraction: f64) -> u64 {
    (bytes as f64 * fraction) as u64
}
