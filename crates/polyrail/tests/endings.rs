//! What a scope, a shutdown and an abort owe to the operations that they end.

#![cfg(feature = "shm")]

use std::sync::mpsc;
use std::time::Duration;

use polyrail::Config;
use polyrail::buffer::Spare;
use polyrail::settings::Progress;
use polyrail::testing::{Ranks, ranks};

#[test]
fn cancelling_one_receive_of_a_scope_leaves_the_others_alone() {
    ranks(2, |world| {
        if world.rank() == 1 {
            world.from(0).recv_value::<u8>().unwrap();
            // Long enough for the scope to have reached its end.
            std::thread::sleep(Duration::from_millis(20));
            return world.to(0).tag(2).send_value(7u64).unwrap();
        }
        let (mut unwanted, mut wanted) = ([0u64], [0u64]);
        let ended = world.scope(|scope| {
            scope.from(1).tag(1).start(&mut unwanted).cancel();
            scope.from(1).tag(2).start(&mut wanted);
            world.to(1).send_value(0u8)
        });
        assert_eq!((ended, wanted), (Ok(()), [7]));
    });
}

#[test]
fn a_scope_sets_the_length_of_a_vector_whose_request_was_dropped() {
    ranks(1, |world| {
        let mut spare = Spare(Vec::<u64>::with_capacity(4));
        let ended = world.scope(|scope| {
            scope.from(0).start(&mut spare);
            world.to(0).send(&[7u64, 8])
        });
        assert_eq!((ended, spare.0), (Ok(()), vec![7, 8]));
    });
}

#[test]
fn an_abort_inside_a_callback_still_runs_the_other_callbacks() {
    Ranks::new(1).run_jobs(|job| {
        let (world, (report, reported)) = (job.world(), mpsc::channel());
        world.from(0).tag(1).start_vec::<u8>().detach(move |ended| report.send(ended.is_err()).unwrap());
        world.to(0).tag(2).start(vec![0u8]).detach(|_| job.abort("the test gives up"));
        assert_eq!(reported.recv_timeout(Duration::from_secs(5)), Ok(true));
    });
}

#[test]
fn shutdown_handles_the_active_messages_behind_a_large_one() {
    let handled = Ranks::new(2).config(Config::default().progress(Progress::Manual)).run(|world| {
        let (report, handled) = mpsc::channel();
        if world.rank() == 0 {
            let large = world.to(1).handler(1).start(vec![0u8; 4 << 20]);
            world.to(1).handler(1).send_value(0u8).unwrap();
            world.to(1).send_value(0u8).unwrap();
            large.wait().unwrap();
        } else {
            world.register(1, move |_, data: Vec<u8>, _| report.send(data.len()).unwrap()).unwrap();
            world.from(0).recv_value::<u8>().unwrap();
        }
        handled
    });
    assert_eq!(handled[1].try_iter().collect::<Vec<_>>(), [4 << 20, 1]);
}

/// The receiver makes no call after its receives, which leave a backlog of offers.
#[cfg(feature = "tcp")]
#[test]
fn blocking_receive_from_a_backlog_completes_its_send() {
    const RECEIVED_COUNT: usize = 10;
    for progress in [Progress::Automatic, Progress::Manual] {
        let sends_completed = std::sync::Barrier::new(2);
        Ranks::new(2).config(Config::default().transport("tcp").progress(progress)).run(|world| {
            let start_send = |_| world.to(1).synchronous().start(vec![0u8]);
            let receive = |_| world.from(0).recv_value::<u8>().map(drop).unwrap();
            let mut sends: Vec<_> = (0..if world.rank() == 0 { 1000 } else { 0 }).map(start_send).collect();
            world.barrier().unwrap();
            if world.rank() == 0 {
                sends.drain(..RECEIVED_COUNT).for_each(|send| drop(send.wait().unwrap()));
                sends_completed.wait();
                sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
            } else {
                (0..RECEIVED_COUNT).for_each(receive);
                sends_completed.wait();
                (RECEIVED_COUNT..1000).for_each(receive);
            }
        });
    }
}
