//! `polyrail::testing` fails a test with the cause, and not with its echo on another rank.
#![cfg(feature = "shm")]

use std::panic::catch_unwind;
use std::time::Duration;

use polyrail::ErrorKind;
use polyrail::testing::{Ranks, ranks, try_ranks};

fn panic_of<T>(test: fn() -> T) -> String {
    *catch_unwind(test).map(drop).unwrap_err().downcast().unwrap()
}

#[test]
fn the_first_panic_is_the_tests() {
    let test = || {
        ranks(4, |world| {
            assert!(world.rank() != 2, "rank {} is the cause", world.rank());
            world.barrier().unwrap();
        })
    };
    assert_eq!(panic_of(test), "rank 2 is the cause");
}

#[test]
fn the_first_error_wins_over_the_panics_that_follow() {
    let outcome = try_ranks(3, |world| match world.rank() {
        1 => world.to(7).send_value(0u8),
        _ => world.barrier().inspect_err(|echo| panic!("{echo}")),
    });
    assert_eq!(*outcome.unwrap_err().kind(), ErrorKind::BadRank { rank: 7, size: 3 });
}

#[test]
fn a_message_that_is_never_received_fails_the_test() {
    let panic = panic_of(|| ranks(1, |world| world.to(0).tag(5).send_value(0u8).unwrap()));
    assert!(panic.starts_with("on rank 0, shutdown") && panic.contains("tag 5"), "{panic}");
}

#[test]
fn a_deadlock_shows_what_every_rank_waits_for() {
    let panic = panic_of(|| {
        let both = Ranks::new(2).synchronous().deadline(Duration::from_secs(2));
        both.try_run(|world| world.to(1 - world.rank()).send_value(0u8))
    });
    assert!(panic.contains("to rank 0 with tag 0") && panic.contains("to rank 1 with tag 0"), "{panic}");
}

/// A dependency that compares numbers with its own types, as `serde_json` does, would stop this from compiling.
#[test]
fn depending_on_polyrail_leaves_type_inference_alone() {
    assert_eq!(ranks(1, |_| Vec::<u64>::new())[0], []);
}

#[test]
fn every_option_takes_effect_in_any_order() {
    use std::sync::atomic::{AtomicUsize, Ordering};
    static CALL_COUNT: AtomicUsize = AtomicUsize::new(0);
    let count_call = |builder| (CALL_COUNT.fetch_add(1, Ordering::Relaxed), builder).1;
    let ranks = Ranks::new(1).synchronous().config(polyrail::Config::default()).builder(count_call).builder(count_call);
    assert_eq!(ranks.run(|world| world.engine().settings().synchronous), [true]);
    assert_eq!(CALL_COUNT.load(Ordering::Relaxed), 2);
}

#[test]
#[should_panic(expected = "POLYRAIL_PROGRESS_CORE needs POLYRAIL_PROGRESS=dedicated")]
fn placing_a_progress_thread_that_does_not_exist_is_refused() {
    Ranks::new(1).config(polyrail::Config::default().progress_core(0)).run(drop);
}
