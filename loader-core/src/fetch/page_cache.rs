//! What the page cache has, and what it could keep.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use loader_base::process::env_switch;

const DIRECT_IO: &str = "SHARDLINE_DIRECT_IO";
/// Far over a read from memory, and under one from the fastest disk.
const SLOW: Duration = Duration::from_micros(30);
/// The trainer will take memory too, so data is kept only if it fits in this share of what is free.
const KEPT_PERCENT: u64 = 80;

/// Whether to read disks directly, given the bytes that this node reads in an epoch. An epoch that is larger than
/// the page cache pushes each page out before it is needed again, and so gets only its costs.
pub(crate) fn should_bypass(epoch_bytes: u64) -> bool {
    let is_too_large = || room().is_some_and(|room| epoch_bytes > room / 100 * KEPT_PERCENT);
    env_switch(DIRECT_IO).unwrap_or_else(is_too_large)
}

/// Whether the user wants direct reads even of what seems to be in memory.
pub(crate) fn is_always_bypassed() -> bool {
    env_switch(DIRECT_IO) == Some(true)
}

/// The memory that the page cache may have, by the machine and by this process's cgroup.
fn room() -> Option<u64> {
    let machine = fs::read_to_string("/proc/meminfo").ok()?;
    let kilobytes =
        machine.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"))?;
    let available = kilobytes.trim().parse::<u64>().ok()? << 10;
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Some(cgroup_limit(Path::new("/sys/fs/cgroup"), &groups).map_or(available, |limit| limit.min(available)))
}

/// The least limit of the groups that `/proc/self/cgroup` lists, and of those above them.
fn cgroup_limit(root: &Path, groups: &str) -> Option<u64> {
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| fs::read_to_string(mount.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit).min()
}

/// Whether reading there is as fast as memory. The kernel tells for some file systems. Timing a read works on
/// all, but a busy machine misleads it. `mincore` would call every page of another user's file present.
pub fn has(file: &File, offset: u64) -> bool {
    #[cfg(target_os = "linux")]
    {
        use rustix::io::{Errno, ReadWriteFlags, preadv2};
        match preadv2(file, &mut [std::io::IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT) {
            Ok(1) => return true,
            Err(Errno::AGAIN) => return false,
            _ => {}
        }
    }
    let start = Instant::now();
    file.read_at(&mut [0], offset).is_ok() && start.elapsed() <= SLOW
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_above_the_process_counts() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        };
        write("slurm/job/memory.max", "4096\n");
        write("slurm/job/step/memory.max", "max\n");
        write("memory/memory.limit_in_bytes", "8192\n");
        assert_eq!(cgroup_limit(root.path(), "0::/slurm/job/step\n"), Some(4096));
        assert_eq!(cgroup_limit(root.path(), "5:cpuset:/\n4:memory:/docker/abc\n"), Some(8192));
        assert_eq!(cgroup_limit(root.path(), "0::/user\n"), None);
    }
}
