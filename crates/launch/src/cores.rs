//! Divides the launcher's cores among the ranks.

use polyrail_link::CpuMask;

use std::collections::BTreeMap;

use crate::openmp;

/// The affinity mask of each rank, or nothing if the ranks keep the calling thread's.
pub(crate) fn assign_masks(ranks: usize, bind: bool) -> Vec<CpuMask> {
    let Ok(own) = CpuMask::read_affinity() else { return Vec::new() };
    let allowed: CpuMask = own.iter().chain(openmp::list_place_cpus()).collect();
    let shares = if bind { divide(&group_by_core(&allowed), ranks) } else { Vec::new() };
    if shares.is_empty() && allowed != own {
        return vec![allowed; ranks];
    }
    shares.into_iter().map(CpuMask::from_iter).collect()
}

/// The hardware threads of each core, package by package.
fn group_by_core(allowed: &CpuMask) -> Vec<Vec<usize>> {
    let mut cores = BTreeMap::<_, Vec<usize>>::new();
    for processor in allowed.iter() {
        let first_of = |list: &str| {
            let text =
                std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{processor}/topology/{list}")).ok()?;
            text.split([',', '-', '\n']).next()?.parse::<usize>().ok()
        };
        let core = (first_of("core_siblings_list"), first_of("thread_siblings_list").unwrap_or(processor));
        cores.entry(core).or_default().push(processor);
    }
    cores.into_values().collect()
}

/// Whole cores while there are enough, then single hardware threads.
fn divide(cores: &[Vec<usize>], ranks: usize) -> Vec<Vec<usize>> {
    let threads: Vec<_> = cores.iter().flatten().map(|&thread| vec![thread]).collect();
    let Some(units) = [cores, &threads].into_iter().find(|units| units.len() >= ranks) else { return Vec::new() };
    (0..ranks).map(|rank| units[rank * units.len() / ranks..(rank + 1) * units.len() / ranks].concat()).collect()
}

#[cfg(test)]
mod tests {
    use super::divide;

    #[test]
    fn siblings_stay_together_until_cores_run_out() {
        let cores = [vec![0, 3], vec![1, 4], vec![2, 5]];
        assert_eq!(divide(&cores, 1), [[0, 3, 1, 4, 2, 5]]);
        assert_eq!(divide(&cores, 2), [vec![0, 3], vec![1, 4, 2, 5]]);
        assert_eq!(divide(&cores, 3), cores);
        assert_eq!(divide(&cores, 6), [[0], [3], [1], [4], [2], [5]]);
        assert!(divide(&cores, 7).is_empty());
    }
}
