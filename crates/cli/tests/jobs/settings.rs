//! Settings as users type them, mistakes included.

use crate::harness::{Ended, POLYRAIL, polyrail};

const ONE_CASE: [&str; 5] = ["conformance", "-n", "2", "typed_values", "priority,automatic"];

/// A job in which only rank 1 has this setting.
fn disagreeing(assignment: &str) -> Ended {
    let script = format!(r#"[ "$PMI_RANK" = 0 ] || export {assignment}; exec "$0" conformance typed_values"#);
    polyrail(&[], &["run", "--keep-going", "-n", "2", "sh", "-c", &script, POLYRAIL]).with_code(1)
}

#[test]
fn misspelt_name_is_a_warning_with_the_nearest() {
    for args in [&["info"][..], &ONE_CASE] {
        polyrail(&[("POLYRAIL_TRANSPROT", "tcp")], args)
            .with_code(0)
            .saying("POLYRAIL_TRANSPROT is not a setting; did you mean POLYRAIL_TRANSPORT?");
    }
}

#[test]
fn misspelt_name_is_named_when_it_keeps_the_job_from_starting() {
    let job = [("RANK", "1"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "29500")];
    polyrail(&[&job[..], &[("POLYRAIL_SECERT", "word")]].concat(), &ONE_CASE)
        .with_code(1)
        .saying("did you mean POLYRAIL_SECRET?");
}

#[test]
fn case_and_spaces_do_not_matter() {
    polyrail(&[("POLYRAIL_TRANSPORT", " TCP "), ("POLYRAIL_STRATEGY", "Priority ")], &ONE_CASE)
        .with_code(0)
        .saying("transport: tcp,");
}

#[test]
fn bad_value_says_what_is_accepted() {
    let mistakes = [
        ("POLYRAIL_STRATEGY", "fastest", "fifo, aggregate, priority"),
        ("POLYRAIL_SPIN", "5", "a time with its unit"),
        ("POLYRAIL_UNEXPECTED_LIMIT", "-1", "a size"),
        ("POLYRAIL_DIRECT", "maybe", "on or off"),
        ("POLYRAIL_TRANSPORT", "shm+", "names joined by +"),
        ("POLYRAIL_TRANSPORT", "pigeon", "auto, shm, tcp"),
    ];
    for (name, value, accepted) in mistakes {
        for args in [&["info"][..], &ONE_CASE] {
            polyrail(&[(name, value)], args).with_code(1).saying(name).saying(value).saying(accepted);
        }
    }
}

#[test]
#[cfg(not(feature = "ucx"))]
fn transport_that_is_not_compiled_in_names_its_feature() {
    for args in [&["info"][..], &ONE_CASE] {
        polyrail(&[("POLYRAIL_TRANSPORT", "shm+ucx")], args).with_code(1).saying("enable the cargo feature `ucx`");
    }
}

#[test]
fn every_rank_hears_of_a_disagreement() {
    let disagreements = [
        ("POLYRAIL_UNEXPECTED_LIMIT=1M", "is 32 MiB on rank 0 and 1 MiB on rank 1"),
        ("POLYRAIL_TRANSPORT=tcp", "is auto on rank 0 and tcp on rank 1"),
        ("POLYRAIL_SECRET=word", "POLYRAIL_SECRET is set on only one of ranks 0 and 1"),
    ];
    for (assignment, refusal) in disagreements {
        let text = disagreeing(assignment).text;
        assert_eq!(text.matches(refusal).count(), 2, "{text}");
    }
}

#[test]
fn bad_value_on_one_rank_stops_the_others() {
    disagreeing("POLYRAIL_PROGRESS=never").saying("POLYRAIL_PROGRESS is \"never\"");
}
