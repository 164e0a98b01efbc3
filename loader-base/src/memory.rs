//! Finds out how much memory there is, and divides it.

use std::fs;
use std::path::Path;

/// Returns a fraction of a number of bytes.
pub fn share(fraction: f64, bytes: u64) -> u64 {
    (bytes as f64 * fraction.min(1.0)) as u64
}

/// Returns the size of a page. It is 4 KiB on x86-64, and 64 KiB on many ARM servers.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// Returns the memory that the machine has available, or the limit of this process's cgroup if that is less.
pub fn available() -> Option<u64> {
    let machine = fs::read_to_string("/proc/meminfo").ok()?;
    let kilobytes =
        machine.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"))?;
    let available = kilobytes.trim().parse::<u64>().ok()? << 10;
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Some(cgroup_limit(Path::new("/sys/fs/cgroup"), &groups).map_or(available, |limit| limit.min(available)))
}

/// Returns the least limit of the groups that `/proc/self/cgroup` lists, and of those above them.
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
