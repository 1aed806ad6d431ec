//! Which rank failed first.
//!
//! The order of exits does not say. Peers learn of a failure before the failing process has exited, and may exit first.
//! So each rank reports the first peer that it sees fail, and those reports are followed back.

use std::process::ExitStatus;

pub(crate) struct RootCause {
    pub(crate) rank: usize,
    pub(crate) status: ExitStatus,
    /// False while a rank that failed even earlier has yet to exit.
    pub(crate) is_final: bool,
}

/// Follows `failed_peers` from `first_exit`, the first rank to exit with a failure, and its status.
pub(crate) fn find_root_cause(
    first_exit: (usize, ExitStatus),
    failed_peers: &[Option<usize>],
    get_status: impl Fn(usize) -> Option<ExitStatus>,
) -> RootCause {
    let mut root = RootCause { rank: first_exit.0, status: first_exit.1, is_final: true };
    let mut chain = vec![root.rank];
    // Ranks that a partition separates report each other.
    while let Some(rank) = failed_peers[chain[chain.len() - 1]].filter(|peer| !chain.contains(peer)) {
        chain.push(rank);
        match get_status(rank) {
            None => root.is_final = false,
            Some(status) if status.success() => {}
            Some(status) => root = RootCause { rank, status, is_final: true },
        }
    }
    root
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn reports_are_followed_to_the_earliest_rank_that_exited_with_a_failure() {
        let find = |failed_peers: [Option<usize>; 3], codes: [Option<i32>; 3]| {
            let get_status = |rank: usize| codes[rank].map(|code| ExitStatus::from_raw(code << 8));
            let root = find_root_cause((0, get_status(0).unwrap()), &failed_peers, get_status);
            (root.rank, root.is_final)
        };
        let chain = [Some(1), Some(2), None];
        assert_eq!(find(chain, [Some(1), None, Some(7)]), (2, true));
        assert_eq!(find(chain, [Some(1), Some(0), Some(7)]), (2, true));
        assert_eq!(find(chain, [Some(1), Some(1), None]), (1, false));
        assert_eq!(find(chain, [Some(1), Some(0), Some(0)]), (0, true));
        assert_eq!(find([Some(1), Some(0), None], [Some(1), Some(2), None]), (1, true));
    }
}
