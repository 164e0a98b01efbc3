//! A lock on any store: a small file that its holder keeps rewriting.
//!
//! It is taken and renewed by conditional writes. One that stands unchanged for [`LIFETIME`] is of a dead writer, and
//! may be taken over; no clocks are compared. A holder that cannot renew in half that time stops writing. It belongs to
//! one process, so a forked child neither holds it nor keeps it alive.

mod fence;
mod file;
mod holder;

use std::sync::Arc;
use std::time::{Duration, Instant};

use loader_base::sync::Mutex;
use loader_base::{Error, Result, error, interrupt};
use object_store::{PutMode, UpdateVersion};

pub(crate) use self::fence::{Fence, check_path};
pub(crate) use self::file::LeaseFile;
use self::holder::Holder;
use super::net::{self, AbortOnDrop, Net};
use super::remote::Written;

const LIFETIME: Duration = Duration::from_secs(20);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Without conditional writes, a rival who found the lease free must have written it within this time.
const SETTLING_TIME: Duration = Duration::from_secs(2);

/// The outcome of watching another holder's lease.
pub enum Observed {
    Free,
    Held,
    Abandoned(UpdateVersion),
}

/// Watches a lease until it is clear whether its holder is alive.
pub async fn observe(file: &LeaseFile) -> Result<Observed> {
    let Some((first, version)) = file.read().await? else { return Ok(Observed::Free) };
    let LeaseFile(object) = file;
    match Holder::decode(&first).and_then(|holder| holder.is_running()) {
        Some(false) => return Ok(Observed::Abandoned(version)),
        Some(true) if object.path().is_some() => return Ok(Observed::Held),
        _ => {}
    }
    let start = Instant::now();
    let mut has_warned = false;
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let waited = start.elapsed();
        match file.read().await? {
            None => return Ok(Observed::Free),
            Some((now, _)) if now != first => return Ok(Observed::Held),
            Some(_) if waited > LIFETIME => return Ok(Observed::Abandoned(version)),
            Some(_) if waited > 2 * RENEW_EVERY && !std::mem::replace(&mut has_warned, true) => {
                log::warn!(
                    "the lock {object} belongs to a writer that may have died; waiting {} s to be sure",
                    LIFETIME.as_secs()
                );
            }
            Some(_) => {}
        }
    }
}

struct LeaseClaim {
    object: LeaseFile,
    holder: Holder,
}

impl LeaseClaim {
    /// Returns the lease's version, if it is ours.
    async fn read_own(&self) -> Result<Option<UpdateVersion>> {
        let is_own = |bytes: &[u8]| Holder::decode(bytes).is_some_and(|it| it.id == self.holder.id);
        Ok(self.object.read().await?.filter(|(bytes, _)| is_own(bytes)).map(|(_, version)| version))
    }

    async fn write(&self, mode: PutMode) -> Result<Written> {
        self.object.write(self.holder.encode(), mode).await
    }

    async fn take(&self) -> Result<bool> {
        let start = Instant::now();
        let is_conditional = loop {
            let mode = match observe(&self.object).await? {
                Observed::Held => return Ok(false),
                Observed::Free => PutMode::Create,
                Observed::Abandoned(version) => PutMode::Update(version),
            };
            match self.write(mode).await? {
                // A store that ignores conditions lets the object be created again.
                Written::Done => break matches!(self.write(PutMode::Create).await?, Written::Refused),
                // The answer to an earlier try may have been lost.
                Written::Refused if self.read_own().await?.is_some() => break true,
                // The last renewal of a dead holder may have landed only now.
                Written::Refused if start.elapsed() < 2 * LIFETIME => tokio::time::sleep(POLL_INTERVAL).await,
                Written::Refused => return Ok(false),
                Written::Unsupported => break self.write(PutMode::Overwrite).await.map(|_| false)?,
            }
        };
        // In a folder, a rival on another node may have waited for the same dead writer, out of the reach of `flock`.
        let may_have_rival = self.object.0.path().is_some() && start.elapsed() > LIFETIME;
        if !is_conditional || may_have_rival {
            tokio::time::sleep(SETTLING_TIME).await;
        }
        Ok(self.read_own().await?.is_some())
    }

    /// Says whether the lease is still ours. `previous` is when its last renewal began.
    ///
    /// It reads first, since MinIO lets an update create an object that is gone, as a lease is once a rival has taken
    /// it over and finished. Where that could have happened, the write must follow the read closely.
    async fn renew(&mut self, previous: Instant) -> Result<bool> {
        self.holder.renewals += 1;
        loop {
            let asked = Instant::now();
            let is_timely = || previous.elapsed() < LIFETIME || asked.elapsed() < RENEW_EVERY;
            let Some(version) = self.read_own().await? else { return Ok(false) };
            if is_timely() {
                return Ok(self.update(version).await? && is_timely());
            }
        }
    }

    async fn update(&self, version: UpdateVersion) -> Result<bool> {
        match self.write(PutMode::Update(version)).await? {
            Written::Done => Ok(true),
            // The answer to an earlier try may have been lost.
            Written::Refused => Ok(self.read_own().await?.is_some()),
            Written::Unsupported => self.write(PutMode::Overwrite).await.map(|_| true),
        }
    }
}

pub struct Lease {
    claim: Arc<tokio::sync::Mutex<LeaseClaim>>,
    fence: Arc<Fence>,
    pid: u32,
    renewing: Option<AbortOnDrop<()>>,
    _net: Arc<Net>,
}

impl Lease {
    /// Takes the lease, or returns `None` if another writer holds it.
    pub fn take(object: LeaseFile) -> Result<Option<Self>> {
        let (holder, net) = (Holder::this_process(), net::lease());
        let mut lease = Self {
            claim: Arc::new(LeaseClaim { object: object.clone(), holder }.into()),
            fence: Arc::new(Fence { renewed: Mutex::new(Err(lost(&object))) }),
            pid: std::process::id(),
            renewing: None,
            _net: net.clone(),
        };
        if !net::block_on(async { lease.claim.lock().await.take().await })? {
            return Ok(None);
        }
        *lease.fence.renewed.lock() = Ok(Instant::now());
        lease.renewing = Some(net.spawn(keep(lease.claim.clone(), lease.fence.clone()))?);
        Ok(Some(lease))
    }

    pub fn fence(&self) -> Arc<Fence> {
        self.fence.clone()
    }

    /// Fails unless the lease is held at this moment.
    pub fn confirm(&self) -> Result<()> {
        net::block_on(renew(&self.claim, &self.fence))
    }
}

fn lost(LeaseFile(object): &LeaseFile) -> Error {
    error!(
        Exists,
        "{} or its lock has been deleted, or another writer has taken over, as it may once this one has been suspended \
         or cut off for {} s; wait for any other writer to end, and start again",
        object.split().0,
        LIFETIME.as_secs()
    )
}

async fn renew(claim: &tokio::sync::Mutex<LeaseClaim>, fence: &Fence) -> Result<()> {
    let mut claim = claim.lock().await;
    let previous = fence.renewed.lock().clone()?;
    let start = Instant::now();
    let renewed = claim.renew(previous).await?.then_some(start).ok_or_else(|| lost(&claim.object));
    *fence.renewed.lock() = renewed.clone();
    renewed.map(drop)
}

async fn keep(claim: Arc<tokio::sync::Mutex<LeaseClaim>>, fence: Arc<Fence>) {
    loop {
        tokio::time::sleep(RENEW_EVERY).await;
        // The fence tells writers of a loss. After any other failure, the next round may do better.
        let _ = renew(&claim, &fence).await;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.pid != std::process::id() {
            return std::mem::forget(self.renewing.take());
        }
        let release = async {
            // Any renewal in progress must finish first, or it could bring the lease back.
            let claim = self.claim.lock().await;
            self.renewing = None;
            if claim.read_own().await?.is_some() { claim.object.remove().await } else { Ok(()) }
        };
        // A lease that cannot be removed only makes the next writer wait.
        let _ = interrupt::briefly(|| net::block_on(release));
    }
}
