//! The CPU quotas of this process's cgroups.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The CPU bandwidth limit of one cgroup. Ranks on a host that have equal values share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CpuQuota {
    cgroup_inode: u64,
    /// How many threads can run all the time without being throttled.
    pub cpu_count: u64,
}

impl CpuQuota {
    /// The quotas of this process's cgroup and of its ancestors, as far as they are visible.
    pub fn read_all() -> Vec<Self> {
        Self::read_all_under(
            Path::new("/sys/fs/cgroup"),
            &std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default(),
        )
    }

    fn read_all_under(root: &Path, memberships: &str) -> Vec<Self> {
        let mut quotas = Vec::new();
        for (controllers, path) in memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
            let (mount, files): (_, &[_]) = match controllers {
                "" => (root.into(), &["cpu.max"]),
                _ if controllers.split(',').any(|name| name == "cpu") => {
                    (root.join("cpu"), &["cpu.cfs_quota_us", "cpu.cfs_period_us"])
                }
                _ => continue,
            };
            // In a container the mount may be the cgroup itself, and then only the last, empty ancestor exists.
            quotas.extend(Path::new(path).ancestors().filter_map(|path| Self::read(&mount.join(path), files)));
        }
        quotas
    }

    /// `files` together hold the quota and then the period. Without a limit, the quota is `max` or -1.
    fn read(directory: &Path, files: &[&str]) -> Option<Self> {
        let text: String = files.iter().flat_map(|file| std::fs::read_to_string(directory.join(file))).collect();
        let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
        let cpu_count = numbers.next()??.checked_div(numbers.next()??)?;
        Some(Self { cgroup_inode: directory.metadata().ok()?.ino(), cpu_count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_of_both_cgroup_versions_are_found_in_any_ancestor() {
        let root = std::env::temp_dir().join(format!("polyrail-cgroups-{}", std::process::id()));
        for (file, text) in [
            ("pod/cpu.max", "250000 100000\n"),
            ("pod/task/cpu.max", "max 100000\n"),
            ("cpu/cpu.cfs_quota_us", "50000\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
            ("cpu/free/cpu.cfs_quota_us", "-1\n"),
            ("cpu/free/cpu.cfs_period_us", "100000\n"),
        ] {
            std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            std::fs::write(root.join(file), text).unwrap();
        }
        let counts = ["0::/pod/task", "0::/", "2:cpu,cpuacct:/free/hidden", "3:cpuset:/"].map(|memberships| {
            CpuQuota::read_all_under(&root, memberships).iter().map(|quota| quota.cpu_count).collect::<Vec<_>>()
        });
        std::fs::remove_dir_all(root).unwrap();
        assert_eq!(counts, [vec![2], vec![], vec![0], vec![]]);
    }
}
