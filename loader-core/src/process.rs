//! What depends on the process: state that must not cross a fork, and the share of the machine.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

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

/// An environment variable, unless it is empty.
pub fn exported(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The cores that this process may use, by its affinity mask and cgroup.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Decoding threads for one rank: its share of the cores among the ranks on this node.
pub fn default_threads() -> usize {
    let read = |name| std::env::var(name).ok()?.parse::<usize>().ok().filter(|&ranks| ranks > 0);
    let launchers = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"];
    let ranks = launchers.into_iter().find_map(read).unwrap_or(1);
    // A launcher that binds each rank to its own cores has divided the machine already.
    let share = if cores() * ranks <= online_cores() { cores() } else { cores() / ranks };
    share.clamp(1, 64)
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
