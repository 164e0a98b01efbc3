//! The file through which the processes of a node agree: how much the cache holds, and who is using what.
//!
//! It stores only the total. The rest is locks on bytes far past its end, so that it all ends with its holder:
//!
//! | Lock | Says |
//! | --- | --- |
//! | a claim | this dataset, or this share of it, is open |
//! | a lease | so many bytes are in the total, and have not been written yet |
//! | a heartbeat | a process that is fetching for others last ran at this time |
//!
//! Files grow only within a lease, so a crash can make the total too high but never too low.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime};

use loader_format::{Digest, Digester};

use super::Share;
use super::folder::Folder;
use super::lock::{self, Unlocking};

const TOTALS_LOCK: Range<u64> = 0..1;
/// Where each kind of lock begins, and the room that each has.
const AREA: u64 = 1 << 60;
const CLAIMS: u64 = AREA;
const LEASES: u64 = 2 * AREA;
const HEARTBEATS: u64 = 4 * AREA;
/// This stands for a total that was lost. It is larger than any limit.
const UNKNOWN: u64 = AREA;
/// The disk space that the ledger itself takes.
const OWN_SIZE: u64 = 4096;
pub const HEARTBEAT: Duration = Duration::from_millis(100);
/// A process that misses this many heartbeats is taken to be suspended.
const MISSED_HEARTBEATS: u64 = 5;

/// An open ledger file. It cannot see the locks that were taken through itself.
pub struct Ledger {
    file: Unlocking,
    folder: Folder,
}

/// The byte whose lock protects a share of a dataset, or with [`Share::NONE`] the dataset itself.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Claim(u64);

#[derive(Clone, Copy)]
pub struct Totals {
    pub bytes: u64,
    /// The bytes that have ever been leased. Counting them gives each lease a range of its own to lock.
    leased: u64,
}

/// What a scan of the folder may miss.
pub struct Recount {
    leased: u64,
    pub unwritten: u64,
}

/// A number of heartbeats since 1970. Containers share that clock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tick(u64);

impl Claim {
    pub fn new(dataset: Digest, share: Share) -> Self {
        Self(CLAIMS + Digester::default().digest(dataset).number(share.0.into()).finish().0 as u64 % AREA)
    }
}

impl Tick {
    pub fn now() -> Self {
        Self(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().div_duration_f64(HEARTBEAT) as u64)
    }
}

fn byte(at: u64) -> Range<u64> {
    at..at + 1
}

impl Ledger {
    pub fn open(folder: &Folder) -> io::Result<Self> {
        folder
            .create(&folder.ledger_path())
            .map(|file| Self { file: Unlocking(file), folder: folder.clone() })
    }

    /// Opens the ledger read-only, to inspect its locks.
    pub fn view(folder: &Folder) -> Option<Self> {
        File::open(folder.ledger_path())
            .ok()
            .map(|file| Self { file: Unlocking(file), folder: folder.clone() })
    }

    fn file(&self) -> &File {
        &self.file.0
    }

    pub fn was_removed(&self) -> bool {
        self.file().metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }

    pub fn claim(&self, claim: Claim) -> io::Result<()> {
        lock::share(self.file(), byte(claim.0))
    }

    pub fn release(&self, claim: Claim) {
        lock::release(self.file(), byte(claim.0));
    }

    pub fn is_claimed(&self, claim: Claim) -> bool {
        lock::holder(self.file(), byte(claim.0)).is_some()
    }

    /// Moves this process's heartbeat, or begins or ends it.
    pub fn beat(&self, from: Option<Tick>, to: Option<Tick>) {
        to.map(|tick| lock::share(self.file(), byte(HEARTBEATS + tick.0)));
        from.inspect(|tick| lock::release(self.file(), byte(HEARTBEATS + tick.0)));
    }

    pub fn has_a_suspended_fetcher(&self) -> bool {
        let long_ago = HEARTBEATS..HEARTBEATS + Tick::now().0.saturating_sub(MISSED_HEARTBEATS);
        lock::holder(self.file(), long_ago).is_some()
    }

    /// Reads the totals, or returns `None` if they are missing or do not match their check value.
    pub fn totals(&self) -> Option<Totals> {
        let mut numbers = [0u64; 3];
        self.file().read_exact_at(bytemuck::cast_slice_mut(&mut numbers), 0).ok()?;
        let [bytes, leased, check] = numbers;
        (check == !(bytes ^ leased) && bytes <= UNKNOWN && leased < AREA).then_some(Totals { bytes, leased })
    }

    /// Changes the totals under the one lock of the whole node, which is held for a read and a write. It gives
    /// `None` if it could not have that in time.
    fn update<T>(
        &self,
        patience: Duration,
        change: impl FnOnce(&mut Totals) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        lock::while_locked(self.file(), TOTALS_LOCK, patience, || {
            let lost =
                || Totals { bytes: if self.folder.is_empty() { OWN_SIZE } else { UNKNOWN }, leased: 0 };
            let mut totals = self.totals().unwrap_or_else(lost);
            let result = change(&mut totals)?;
            let numbers = [totals.bytes, totals.leased, !(totals.bytes ^ totals.leased)];
            self.file().write_all_at(bytemuck::cast_slice(&numbers), 0).map(|()| result)
        })
    }

    /// Writes the totals of a new ledger. This must happen before any dataset's folder exists, or they would need a
    /// recount.
    pub fn begin(&self, patience: Duration) -> io::Result<()> {
        match self.totals() {
            Some(_) => Ok(()),
            None => self.update(patience, |_| Ok(())).map(drop),
        }
    }

    /// Trades what is left of `lease` for one whose length is in `wanted`, if that stays within `limit`.
    pub fn renew(
        &self,
        lease: &mut Range<u64>,
        wanted: Range<u64>,
        limit: u64,
        patience: Duration,
    ) -> io::Result<()> {
        let trade = |totals: &mut Totals| {
            let others = totals.bytes.saturating_sub(lease.end - lease.start);
            let length = limit.saturating_sub(others).min(wanted.end);
            if length >= wanted.start {
                let fresh = LEASES + totals.leased..LEASES + totals.leased + length;
                self.end_lease(lease.clone());
                lock::share(self.file(), fresh.clone())?;
                *lease = fresh;
                *totals = Totals { bytes: others + length, leased: (totals.leased + length) % AREA };
            }
            Ok(())
        };
        self.update(patience, trade).map(drop)
    }

    /// Releases a part of a lease that has been written, or never will be.
    pub fn end_lease(&self, part: Range<u64>) {
        lock::release(self.file(), part);
    }

    /// Begins a recount. Call it before scanning the folder, on a `Ledger` that holds no lease.
    pub fn begin_recount(&self, patience: Duration) -> io::Result<Option<Recount>> {
        let leased = self.update(patience, |totals| Ok(totals.leased))?;
        let unwritten = || OWN_SIZE + lock::held_bytes(self.file(), LEASES..HEARTBEATS);
        Ok(leased.map(|leased| Recount { leased, unwritten: unwritten() }))
    }

    /// Sets the total from the bytes that the scan found, and those that may have been written behind it.
    pub fn end_recount(&self, recount: Recount, found: u64, patience: Duration) -> io::Result<()> {
        let set = |totals: &mut Totals| {
            totals.bytes = found + recount.unwritten + totals.leased.saturating_sub(recount.leased);
            Ok(())
        };
        self.update(patience, set).map(drop)
    }
}
