//! `polyrail info` and `polyrail conformance`.

use crate::harness::{POLYRAIL, polyrail};

#[test]
fn info_shows_transports_and_each_settings_value_default_and_origin() {
    let variables = [("POLYRAIL_STRATEGY", "fifo"), ("POLYRAIL_SECRET", "open-sesame")];
    let text = polyrail(&variables, &["info"]).with_code(0).text;
    let lines: Vec<_> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let expected = [
        "shm can run here",
        "tcp can run here",
        "POLYRAIL_STRATEGY fifo priority environment",
        "POLYRAIL_PROGRESS automatic automatic default",
    ];
    for line in expected {
        assert!(lines.contains(&line.into()), "{line:?} is missing from:\n{text}");
    }
    assert!(!text.contains("open-sesame"), "the secret is shown");
}

#[test]
fn conformance_names_the_transport_and_ends_with_the_count() {
    let one_case = |ranks| polyrail(&[], &["conformance", "-n", ranks, "Blocking_calls_borrow"]).with_code(0);
    let text = one_case("3").saying("transport: shm, ranks: 3").text;
    assert_eq!(text.lines().last(), Some("5 passed, 0 failed, 0 skipped"));
    one_case("1").saying("it needs 2 ranks").saying("0 passed, 0 failed, 5 skipped");
}

#[test]
fn conformance_joins_the_job_that_launched_it() {
    polyrail(&[], &["run", "-n", "9", POLYRAIL, "conformance", "all_to_all", "fifo"])
        .with_code(0)
        .saying("ranks: 9")
        .saying("1 passed, 0 failed");
}

#[test]
fn conformance_runs_only_the_modes_that_the_users_settings_leave() {
    polyrail(&[("POLYRAIL_PROGRESS", "manual"), ("POLYRAIL_STRATEGY", "fifo")], &["conformance", "typed_values"])
        .with_code(0)
        .saying("[fifo,manual,handshake]")
        .saying("3 passed, 0 failed");
}

#[test]
fn conformance_fails_on_a_hang_and_on_a_filter_that_matches_nothing() {
    // The case takes half a second on purpose.
    polyrail(&[], &["conformance", "--deadline", "100ms", "busy_rank_is_not_dead"])
        .with_code(1)
        .saying("it hangs")
        .saying("0 passed, 1 failed, 0 skipped");
    polyrail(&[], &["conformance", "no_such_case"]).with_code(1).saying("no case matches \"no_such_case\"");
}

#[test]
fn soak_runs_only_mixed_traffic() {
    polyrail(&[], &["conformance", "--soak", "1s", "fifo"])
        .with_code(0)
        .saying("ok    soak::")
        .saying("1 passed, 0 failed");
}
