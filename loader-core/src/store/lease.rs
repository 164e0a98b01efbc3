//! A lock on an object store: an object that its holder keeps rewriting.
//!
//! It is taken and renewed by conditional writes. One that stands unchanged for [`LIFETIME`] is of a dead writer, and
//! may be taken over; no clocks are compared. A holder that cannot renew in half that time stops writing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use object_store::{PutMode, UpdateVersion};
use serde::{Deserialize, Serialize};

use super::failure::Failure;
use super::net::{self, AbortOnDrop, Net};
use super::remote::{Remote, Written};
use crate::sync::Mutex;
use crate::{Error, Result, error, interrupt};

const LIFETIME: Duration = Duration::from_secs(20);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// Without conditional writes, a rival who found the lease free must have written it within this time.
const SETTLING_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Holder {
    id: String,
    /// The kernel and the namespace in which `pid` has its meaning.
    machine: Option<String>,
    pid: u32,
    renewals: u64,
}

impl Holder {
    fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a holder has only text and numbers")
    }

    /// Whether it ran on this machine, and has ended.
    fn has_ended(&self) -> bool {
        let pid = i32::try_from(self.pid).ok().and_then(rustix::process::Pid::from_raw);
        let is_gone = |pid| rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH);
        self.machine.is_some() && self.machine == this_machine() && pid.is_some_and(is_gone)
    }
}

fn this_machine() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = std::fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!("{} {}", boot.trim(), namespace.display()))
}

/// Says whether a lease's holder may write. Each request that changes the store asks first.
pub struct Fence {
    /// When the last renewal began, unless the lease is lost.
    renewed: Mutex<Result<Instant>>,
}

impl Fence {
    pub(super) fn check(&self) -> Result<(), Failure> {
        match self.renewed.lock().clone()?.elapsed() < LIFETIME / 2 {
            true => Ok(()),
            false => Err(Failure::Transient("the lock on the folder could not be renewed".into())),
        }
    }
}

/// What became of a lease that was watched.
pub enum Observed {
    Free,
    Held,
    Abandoned(UpdateVersion),
}

/// Watches a lease for as long as it takes to tell.
pub async fn observe(object: &Remote) -> Result<Observed> {
    let Some((first, version)) = object.read_versioned().await? else { return Ok(Observed::Free) };
    if serde_json::from_slice(&first).is_ok_and(|holder: Holder| holder.has_ended()) {
        return Ok(Observed::Abandoned(version));
    }
    let start = Instant::now();
    let mut has_warned = false;
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let waited = start.elapsed();
        match object.read_versioned().await? {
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

struct Claim {
    object: Remote,
    holder: Holder,
}

impl Claim {
    /// The lease's version, if it is ours.
    async fn read_own(&self) -> Result<Option<UpdateVersion>> {
        let is_own =
            |bytes: &[u8]| serde_json::from_slice(bytes).is_ok_and(|it: Holder| it.id == self.holder.id);
        Ok(self.object.read_versioned().await?.filter(|(bytes, _)| is_own(bytes)).map(|(_, version)| version))
    }

    async fn write(&self, mode: PutMode) -> Result<Written> {
        self.object.put_if(self.holder.encode().into(), mode).await
    }

    async fn take(&self) -> Result<bool> {
        let mode = match observe(&self.object).await? {
            Observed::Held => return Ok(false),
            Observed::Free => PutMode::Create,
            Observed::Abandoned(version) => PutMode::Update(version),
        };
        let is_conditional = match self.write(mode).await? {
            // A store that ignores conditions lets the object be created again.
            Written::Done(_) => matches!(self.write(PutMode::Create).await?, Written::Refused),
            // The answer to an earlier try may have been lost.
            Written::Refused => true,
            Written::Unsupported => self.write(PutMode::Overwrite).await.map(|_| false)?,
        };
        if !is_conditional {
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
            Written::Done(_) => Ok(true),
            // The answer to an earlier try may have been lost.
            Written::Refused => Ok(self.read_own().await?.is_some()),
            Written::Unsupported => self.write(PutMode::Overwrite).await.map(|_| true),
        }
    }
}

pub struct Lease {
    claim: Arc<tokio::sync::Mutex<Claim>>,
    fence: Arc<Fence>,
    pid: u32,
    renewing: Option<AbortOnDrop<()>>,
    _net: Arc<Net>,
}

impl Lease {
    /// `None` if another writer has it.
    pub fn take(object: &Remote) -> Result<Option<Self>> {
        let id = format!("{:032x}", crate::process::unique_number());
        let holder = Holder { id, machine: this_machine(), pid: std::process::id(), renewals: 0 };
        let net = net::lease();
        let mut lease = Self {
            claim: Arc::new(Claim { object: object.clone(), holder }.into()),
            fence: Arc::new(Fence { renewed: Mutex::new(Err(lost(object))) }),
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

fn lost(object: &Remote) -> Error {
    error!(
        Exists,
        "another writer has taken over {}, as it may once this one has been suspended or cut off for {} s; wait for \
         it to end",
        object.split().0,
        LIFETIME.as_secs()
    )
}

async fn renew(claim: &tokio::sync::Mutex<Claim>, fence: &Fence) -> Result<()> {
    let mut claim = claim.lock().await;
    let previous = fence.renewed.lock().clone()?;
    let start = Instant::now();
    let renewed = claim.renew(previous).await?.then_some(start).ok_or_else(|| lost(&claim.object));
    *fence.renewed.lock() = renewed.clone();
    renewed.map(drop)
}

async fn keep(claim: Arc<tokio::sync::Mutex<Claim>>, fence: Arc<Fence>) {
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
            // A renewal that is under way lands first, or it could bring the lease back.
            let claim = self.claim.lock().await;
            self.renewing = None;
            if claim.read_own().await?.is_some() { claim.object.remove().await } else { Ok(()) }
        };
        // One that stays only makes the next writer wait.
        let _ = interrupt::briefly(|| net::block_on(release));
    }
}
