//! What depends on the process: state that must not cross a fork, and the share of the machine.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;

use crate::{Error, Result};

/// A value that a forked child makes anew. The parent's may be locked by a thread that the child
/// lacks, or own threads that cannot be joined, so the child neither uses nor drops it.
pub struct PerProcess<T>(ArcSwap<(u32, Arc<T>)>);

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self(ArcSwap::from_pointee((std::process::id(), Arc::default())))
    }
}

impl<T: Default> PerProcess<T> {
    pub fn get(&self) -> Arc<T> {
        loop {
            let held = self.0.load_full();
            if held.0 == std::process::id() {
                return held.1.clone();
            }
            self.0.compare_and_swap(&held, Arc::new((std::process::id(), Arc::default())));
            std::mem::forget(held);
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let held = self.0.load_full();
        if held.0 != std::process::id() {
            std::mem::forget(held);
        }
    }
}

/// Returns an environment variable without surrounding white space, such as the CR of a Windows line end, unless it is
/// empty.
pub fn env_var(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Returns an environment variable that turns something on or off.
pub fn env_switch(name: &str) -> Option<bool> {
    crate::text::parse_switch(&env_var(name)?)
}

/// Returns a number that no other process draws. A number from fastrand would be the same in a forked child.
pub fn unique_number() -> u128 {
    let half = || RandomState::new().hash_one((std::process::id(), SystemTime::now()));
    u128::from(half()) << 64 | u128::from(half())
}

/// Returns the cores that this process may use, by its affinity mask and cgroup.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

static ASSUMED_LOCAL_RANKS: AtomicUsize = AtomicUsize::new(1);

/// Sets the number of ranks on this node, for launchers that do not export it. Returns the number that now counts.
pub fn assume_local_ranks(ranks: usize) -> usize {
    ASSUMED_LOCAL_RANKS.store(ranks.max(1), Relaxed);
    local_ranks()
}

/// Returns the number of ranks on this node.
pub fn local_ranks() -> usize {
    let read = |name| std::env::var(name).ok()?.parse::<usize>().ok().filter(|&ranks| ranks > 0);
    let launchers = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"];
    launchers.into_iter().find_map(read).unwrap_or_else(|| ASSUMED_LOCAL_RANKS.load(Relaxed))
}

/// Returns the number of decoding threads for one rank, which is its share of the cores among the ranks on this node.
pub fn default_threads() -> usize {
    threads_for(
        Cores { usable: cores(), in_affinity_mask: cores_in_affinity_mask(), in_cpuset: cores_in_cpuset() },
        local_ranks(),
    )
}

const MAX_DEFAULT_THREADS: usize = 64;

struct Cores {
    /// The least of the affinity mask and the cgroup's quota.
    usable: usize,
    /// The cores that the process may run on. A launcher that binds ranks gives each rank its own.
    in_affinity_mask: usize,
    /// The cores of the cgroup, or else of the machine.
    in_cpuset: usize,
}

/// Divides the cores among the ranks. A quota and a cpuset are shared by all ranks of the node.
fn threads_for(cores: Cores, ranks: usize) -> usize {
    let has_quota = cores.usable < cores.in_affinity_mask;
    let shared = if has_quota { cores.usable } else { cores.in_cpuset };
    (shared / ranks).min(cores.usable).clamp(1, MAX_DEFAULT_THREADS)
}

fn cores_in_affinity_mask() -> usize {
    #[cfg(target_os = "linux")]
    if let Ok(mask) = rustix::thread::sched_getaffinity(None) {
        return mask.count() as usize;
    }
    online_cores()
}

fn cores_in_cpuset() -> usize {
    let own = std::fs::read_to_string("/proc/self/cpuset").unwrap_or_default();
    let own = own.trim();
    // These are the files of cgroups version 2, of version 1, and of version 1 as a container sees it.
    let files = [
        format!("/sys/fs/cgroup{own}/cpuset.cpus.effective"),
        format!("/sys/fs/cgroup/cpuset{own}/cpuset.effective_cpus"),
        "/sys/fs/cgroup/cpuset/cpuset.effective_cpus".into(),
    ];
    files
        .iter()
        .find_map(|file| count_listed(&std::fs::read_to_string(file).ok()?))
        .unwrap_or_else(online_cores)
}

/// Counts the cores in a list such as `0-3,8`.
fn count_listed(list: &str) -> Option<usize> {
    let count = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        (last.parse::<usize>().ok()? + 1).checked_sub(first.parse().ok()?)
    };
    list.trim().split(',').map(count).sum()
}

#[allow(unsafe_code)]
fn online_cores() -> usize {
    // SAFETY: sysconf takes no pointers and changes nothing.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }).unwrap_or(1)
}

/// Keeps this thread, when it wakes, from taking the processor from the one that woke it. That is the
/// trainer, which would otherwise wait a whole time slice for a batch that was ready.
#[allow(unsafe_code)]
pub fn yield_to_the_trainer() {
    #[cfg(target_os = "linux")]
    // SAFETY: `sched_param` holds only integers, and the call reads it and changes only this thread.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
    }
}

/// Kills this process once it is no longer a child of `parent`, whatever its own threads are doing. The
/// kernel's signal for that would also come when only the thread that forked it ends.
pub fn end_with_parent(parent: u32) -> Result<()> {
    const LOOK_EVERY: Duration = Duration::from_millis(200);
    let watch = move || {
        while std::os::unix::process::parent_id() == parent {
            std::thread::sleep(LOOK_EVERY);
        }
        let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    };
    spawn("orphan", watch).map(drop)
}

pub fn spawn(role: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let builder = std::thread::Builder::new().name(format!("sl-{role}"));
    builder.spawn(work).map_err(|cause| Error::io("start", "a thread", cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eight_ranks_share_what_their_cgroup_has_of_128_cores() {
        let threads = |usable, in_affinity_mask, in_cpuset| {
            threads_for(Cores { usable, in_affinity_mask, in_cpuset }, 8)
        };
        assert_eq!(threads(16, 128, 128), 2, "a quota of 16");
        assert_eq!(threads(16, 16, 16), 2, "a cpuset of 16");
        assert_eq!(threads(16, 16, 128), 16, "each rank bound to 16");
        assert_eq!(threads(128, 128, 128), 16, "the whole machine");
        assert_eq!(threads(4, 128, 128), 1, "fewer cores than ranks");
        assert_eq!(count_listed("0-3,8,64-74\n"), Some(16));
    }
}
