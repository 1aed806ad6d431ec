//! Warnings reach stderr by default.

use crate::harness::{run_if_child, start_script};

/// Rank 1 exits without a shutdown, except in the role `healthy`. Rank 0 then logs a warning.
fn lose_rank_1(role: &str) {
    if role == "subscriber" {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    }
    let job = polyrail::init().unwrap();
    job.world().barrier().unwrap();
    if role != "healthy" {
        if job.world().rank() == 1 {
            std::process::exit(0);
        }
        job.world().from(1).recv::<u8>().unwrap_err();
    }
}

#[test]
fn warning_is_printed_once_unless_the_log_is_off() {
    run_if_child(lose_rank_1);
    for (role, level, expected) in [("plain", "", 1), ("subscriber", "", 1), ("plain", "off", 0)] {
        let finished =
            start_script(role, &format!(r#"POLYRAIL_LOG={level} exec "$0" run -n 2 "$@""#)).finish().expect(0, "");
        assert_eq!(finished.stderr.matches("WARN").count(), expected, "{role} {level}: {}", finished.stderr);
    }
}

#[test]
fn healthy_job_prints_nothing() {
    run_if_child(lose_rank_1);
    for transport in ["shm", "tcp"] {
        let finished =
            start_script("healthy", &format!(r#"POLYRAIL_TRANSPORT={transport} exec "$0" run -n 4 "$@""#)).finish();
        assert_eq!(finished.expect(0, "").stderr, "");
    }
}
