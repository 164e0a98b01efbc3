//! Who holds a lease, and whether that process is known to be running.

use std::fs;

use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub id: String,
    /// The kernel and the namespace in which `pid` has its meaning.
    machine: Option<String>,
    pid: u32,
    /// When the process began, which tells it from a later one with the same number.
    started: Option<u64>,
    pub renewals: u64,
}

impl Holder {
    pub fn this_process() -> Self {
        let (id, pid) = (format!("{:032x}", loader_base::process::unique_number()), std::process::id());
        Self { id, machine: this_machine(), pid, started: state_of(pid).map(|it| it.started), renewals: 0 }
    }

    /// Returns `None` for bytes that were damaged on their way, which would otherwise look like another holder's.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes)
            .ok()
            .map(|(holder, _): (Self, u32)| holder)
            .filter(|it| it.encode() == bytes)
    }

    pub fn encode(&self) -> Vec<u8> {
        let checksum =
            loader_format::crc32c(&serde_json::to_vec(self).expect("a holder has only text and numbers"));
        serde_json::to_vec(&(self, checksum)).expect("a holder has only text and numbers")
    }

    /// Says whether its process is running, or returns `None` if that cannot be seen from here.
    pub fn is_running(&self) -> Option<bool> {
        (self.machine.as_ref()? == &this_machine()?).then_some(())?;
        let pid = rustix::process::Pid::from_raw(self.pid.try_into().ok()?)?;
        if rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH) {
            return Some(false);
        }
        let state = state_of(self.pid)?;
        Some(!state.has_ended && state.started == self.started?)
    }
}

fn this_machine() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!("{} {}", boot.trim(), namespace.display()))
}

struct ProcessState {
    /// Whether the process is a zombie, which stays in the process table until its parent has waited for it.
    has_ended: bool,
    started: u64,
}

fn state_of(pid: u32) -> Option<ProcessState> {
    /// The place of `starttime` among the fields that follow the command's name.
    const STARTED: usize = 19;
    let line = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<&str> = line.rsplit_once(')')?.1.split_whitespace().collect();
    let started = fields.get(STARTED)?.parse().ok()?;
    Some(ProcessState { has_ended: matches!(fields[0], "Z" | "X"), started })
}
