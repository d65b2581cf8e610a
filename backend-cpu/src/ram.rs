//! The RAM that this process can have: the machine's, within the limits of its container, control group or NUMA nodes.

#[cfg(target_os = "linux")]
use std::path::Path;

use sysinfo::{CGroupLimits, MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ram {
    pub(crate) total: u64,
    /// What can be had without swapping. It includes the page cache, which the system gives up on demand.
    pub(crate) available: u64,
}

impl Ram {
    /// Asks the system on every call, since a server plans again after it has unloaded a model.
    pub(crate) fn now() -> Option<Self> {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let mut ram = Self { total: system.total_memory(), available: system.available_memory() };
        if ram.total == 0 {
            return None;
        }
        // A container's limit is on the topmost group that it sees, and a service's is on the process's own group.
        let own_group = own_group(&mut system);
        for group in system.cgroup_limits().iter().chain(&own_group) {
            ram = ram.within(group);
        }
        #[cfg(target_os = "linux")]
        if let Ok(membership) = std::fs::read_to_string("/proc/self/cgroup")
            && let Some(limit) = throttling_limit(Path::new("/sys/fs/cgroup"), &membership)
        {
            let taken = own_group.map_or(0, |group| group.rss);
            ram.available = ram.available.min(limit.saturating_sub(taken));
        }
        #[cfg(target_os = "linux")]
        if let Some(bound) = crate::machine::bound_ram() {
            ram = Self { total: ram.total.min(bound.total), available: ram.available.min(bound.available) };
        }
        Some(ram)
    }

    /// A group's `free_memory` counts its page cache as used, so it is nearly 0 once a model has been downloaded or
    /// read. Only `rss`, its anonymous memory, is really taken.
    fn within(self, group: &CGroupLimits) -> Self {
        Self {
            total: self.total.min(group.total_memory),
            available: self.available.min(group.total_memory.saturating_sub(group.rss)),
        }
    }
}

fn own_group(system: &mut System) -> Option<CGroupLimits> {
    let pid = sysinfo::get_current_pid().ok()?;
    let nothing_more = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing_more);
    system.process(pid)?.cgroup_limits()
}

/// The lowest `memory.high` of the process's version 2 control group and those above it, which is what systemd's
/// `MemoryHigh` sets. Beyond it a process is not ended, but paged out and slowed to a crawl. `membership` is the text of
/// `/proc/self/cgroup`.
#[cfg(target_os = "linux")]
fn throttling_limit(root: &Path, membership: &str) -> Option<u64> {
    let own_group = membership.lines().find_map(|line| line.strip_prefix("0::/"))?;
    // A group without a limit has the word `max` there.
    let limit_of = |group| std::fs::read_to_string(root.join(group).join("memory.high")).ok()?.trim().parse().ok();
    Path::new(own_group).ancestors().filter_map(limit_of).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn a_container_full_of_page_cache_still_has_its_limit_less_what_it_holds() {
        let container = CGroupLimits { total_memory: 24 * GIB, free_memory: 0, free_swap: 0, rss: GIB };
        let idle_machine = Ram { total: 128 * GIB, available: 100 * GIB };
        assert_eq!(idle_machine.within(&container), Ram { total: 24 * GIB, available: 23 * GIB });
        let busy_machine = Ram { total: 128 * GIB, available: 10 * GIB };
        assert_eq!(busy_machine.within(&container), Ram { total: 24 * GIB, available: 10 * GIB });
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn the_lowest_throttling_limit_above_a_process_counts() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(root.path().join("user/app/own")).unwrap();
        for (group, limit) in [("", "max\n"), ("user", "8000\n"), ("user/app", "9000\n"), ("user/app/own", "max\n")] {
            std::fs::write(root.path().join(group).join("memory.high"), limit).unwrap();
        }
        assert_eq!(throttling_limit(root.path(), "4:memory:/other\n0::/user/app/own\n"), Some(8000));
        assert_eq!(throttling_limit(root.path(), "0::/\n"), None);
    }

    #[test]
    fn some_of_this_machines_ram_is_available() {
        let ram = Ram::now().unwrap();
        assert!((1..ram.total).contains(&ram.available), "{ram:?}");
    }
}
