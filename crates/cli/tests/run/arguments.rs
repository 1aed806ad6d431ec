//! Command lines as people type them.

use crate::harness::{POLYRAIL, around, run};

#[test]
fn arguments_reach_the_ranks_as_typed() {
    let finished = run("-n 1", &["printf", "%s|", "-n", "--keep-going", "--help", "a b", "$HOME", "", "--"]);
    assert_eq!(finished.expect(0, "").stdout, b"-n|--keep-going|--help|a b|$HOME||--|");
}

#[test]
fn mistakes_are_explained() {
    run("-n 2", &["no-such-program"]).expect(1, "cannot start \"no-such-program\"");
    run("-n 2", &["Cargo.toml"]).expect(1, "did you mean ./Cargo.toml?");
    run("-n 2", &["./Cargo.toml"]).expect(1, "Permission denied");
    run("-n 0", &["true"]).expect(1, "must be 1 to 4096, not 0");
    run("-n 99999999999", &["true"]).expect(1, "must be 1 to 4096");
    around(r#"ulimit -n 64; exec "$0" run -n 64 true"#).finish().expect(1, "ulimit -n");
}

#[test]
fn a_polyrail_program_joins_the_job() {
    let finished = run("-n 3", &[POLYRAIL, "bench", "barrier/8"]).expect(0, "");
    assert_eq!(finished.sorted_lines().iter().filter(|line| line.starts_with("3 ranks on")).count(), 1);
}

#[test]
fn np_is_accepted_as_in_mpirun() {
    for options in ["-np 2", "--np 2", "--no-bind -np 2", "-np=2", "-n2", "--ranks 2 --keep-going"] {
        assert_eq!(run(options, &["echo", "a", "-np"]).expect(0, "").sorted_lines(), ["a -np"; 2], "{options}");
    }
}

#[test]
fn colon_separates_the_programs_of_one_job() {
    let script =
        "echo $0 $PMI_RANK/$PMI_SIZE; echo cmd=get_appnum >&$PMI_FD; read reply <&$PMI_FD; echo $0 ${reply##* }";
    let finished = run("-n 1", &["bash", "-c", script, "a", ":", "-np", "2", "bash", "-c", script, "b"]).expect(0, "");
    assert_eq!(finished.sorted_lines(), ["a 0/3", "a appnum=0", "b 1/3", "b 2/3", "b appnum=1", "b appnum=1"]);
    run("-n 1", &["true", ":", "-n", "1"]).expect(2, "PROGRAM");
    run("-n 1", &["true", ":", "-n", "0", "true"]).expect(1, "not 0");
    run("-n 1", &["true", ":", "-n", "1", "no-such-program"]).expect(1, "\"no-such-program\" as rank 1");
}

#[test]
fn colon_is_an_argument_without_a_rank_count_or_after_two_dashes() {
    assert_eq!(run("-n 1", &["echo", ":", "a", ":"]).expect(0, "").stdout, b": a :\n");
    assert_eq!(run("-n 1 --", &["echo", ":", "-n", "1", "b"]).expect(0, "").stdout, b": -n 1 b\n");
}
