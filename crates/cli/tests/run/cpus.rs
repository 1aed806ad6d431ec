//! Binding, CPU quotas and hosts with many CPUs.

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::harness::{print_report, run, run_if_child, start_script};

#[test]
fn cores_are_divided_only_when_the_ranks_fit() {
    let cores = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    let distinct_masks = |options: String| {
        let finished = run(&options, &["grep", "Cpus_allowed_list", "/proc/self/status"]).expect(0, "");
        finished.sorted_lines().chunk_by(PartialEq::eq).count()
    };
    assert_eq!(distinct_masks(format!("-n {}", cores.min(8))), cores.min(8));
    assert_eq!(distinct_masks("-n 2 --no-bind".into()), 1);
    assert_eq!(distinct_masks(format!("-n {}", cores + 1)), 1);
}

#[test]
fn openmp_binding_of_the_launcher_does_not_confine_the_ranks() {
    run_if_child(|role| {
        let launch = polyrail::Launch::new("grep", 2).args(["Cpus_allowed_list", "/proc/self/status"]);
        assert_eq!(launch.env("LD_PRELOAD", "").bind(role == "bind").run().unwrap().code(), 0);
    });
    for role in ["bind", "no-bind"] {
        let list_masks = |script: &str| {
            let finished = start_script(role, script).finish().expect(0, "");
            assert_eq!(finished.stderr, "");
            let mut masks: Vec<_> =
                finished.sorted_lines().iter().filter_map(|line| Some(line.split_once('\t')?.1.to_owned())).collect();
            masks.sort();
            assert_eq!(masks.len(), 2);
            masks
        };
        assert_eq!(list_masks(r#"OMP_PROC_BIND=true LD_PRELOAD=libgomp.so.1 exec "$@""#), list_masks(r#"exec "$@""#));
    }
}

#[test]
fn cpu_quota_below_the_rank_count_makes_the_host_crowded() {
    run_if_child(|_| print_report(polyrail::init().unwrap().engine().is_crowded()));
    let has_one_cpu = rustix::thread::sched_getaffinity(None).unwrap().count() == 1;
    // The files stand in for both versions of cgroups, in a private mount namespace.
    for (quota, expected) in [(150_000, true), (200_000, has_one_cpu)] {
        let script = format!(
            r#"exec unshare --mount --map-root-user sh -ec 'mount -t tmpfs tmpfs /sys/fs/cgroup; (cd /sys/fs/cgroup
            mkdir cpu; echo {quota} 100000 >cpu.max; echo {quota} >cpu/cpu.cfs_quota_us; echo 100000 >cpu/cpu.cfs_period_us)
            exec "$0" run -n 2 "$@"' "$0" "$@""#
        );
        assert_eq!(start_script("rank", &script).finish().expect(0, "").get_reports(), vec![expected.to_string(); 2]);
    }
}

#[test]
fn job_starts_and_is_bound_on_a_host_with_4096_possible_cpus() {
    run_if_child(|role| {
        if role == "launcher" {
            // Such a kernel refuses a mask of under 512 bytes.
            let is_short = SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Lt, 512).unwrap();
            let rules = [(libc::SYS_sched_getaffinity, vec![SeccompRule::new(vec![is_short]).unwrap()])].into();
            let (refuse, architecture) =
                (SeccompAction::Errno(libc::EINVAL as u32), std::env::consts::ARCH.try_into().unwrap());
            let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, architecture).unwrap();
            seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
            let launch = polyrail::Launch::new(std::env::current_exe().unwrap(), 2).args(std::env::args().skip(1));
            assert_eq!(launch.env("ROLE", "rank").run().unwrap().code(), 0);
        } else {
            polyrail::init().unwrap().shutdown().unwrap();
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            print_report(status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap());
        }
    });
    let expected = start_script("rank", r#"exec "$0" run -n 2 "$@""#).finish().expect(0, "").get_reports();
    assert_eq!(start_script("launcher", r#"exec "$@""#).finish().expect(0, "").get_reports(), expected);
}
