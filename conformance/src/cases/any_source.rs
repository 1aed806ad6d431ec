//! Any-source receives learn of each failure, and do not wait for ranks that have all gone.

use std::sync::mpsc;

use polyrail::{Comm, ErrorKind, Result};

use crate::case::{Case, case};
use crate::mode::Mode;
use crate::start::Start;
use crate::support::{MOMENT, assert_fails};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(starting dropped_receive_keeps_the_failure_report).ranks(2).once(),
        case!(starting wait_fails_when_no_member_can_send).ranks(2).on_processes().once(),
        case!(starting wait_fails_when_no_member_can_send_with_manual_progress)
            .ranks(2)
            .on_processes()
            .when(|mode: &Mode| !mode.has_thread())
            .once(),
    ]
}

fn dropped_receive_keeps_the_failure_report(start: &Start) -> Result<()> {
    let job = start.job()?;
    let world = job.world();
    if world.rank() == 1 {
        job.abort("on purpose");
        return start.meet();
    }
    let mut dropped = world.from_any().start_vec::<u8>();
    while !dropped.wait_timeout(MOMENT) {}
    drop(dropped);
    // The scope returns the body's error in place of the receive's.
    let mut buffer = [0u8];
    let scoped = world.scope::<()>(|scope| {
        scope.from_any().start(&mut buffer);
        Err(ErrorKind::Cancelled.into())
    });
    assert_fails!(scoped, ErrorKind::Cancelled);
    assert_fails!(world.from_any().timeout(MOMENT).recv::<u8>(), ErrorKind::PeerFailed { rank: 1, .. });
    assert_fails!(world.from_any().timeout(MOMENT).recv::<u8>(), ErrorKind::TimedOut);
    start.meet()?;
    job.shutdown()
}

/// Rank 1 shuts down, and rank 0 runs `wait` on a communicator of the two. The other ranks stay, and so does a thread.
fn run_without_senders(start: &Start, wait: impl FnOnce(&Comm)) -> Result<()> {
    let job = start.job()?;
    let (world, pair) = (job.world(), job.world().subset(&[0, 1])?);
    match (world.rank(), &pair) {
        (0, Some(pair)) => {
            let with_timeout = pair.from_any().tag(1).timeout(std::time::Duration::MAX).start_vec::<u8>();
            std::thread::scope(|threads| {
                let (_stop, stopped) = mpsc::channel::<()>();
                threads.spawn(move || stopped.recv());
                wait(pair);
            });
            pair.to(0).tag(1).send_value(7u8)?;
            assert_eq!(with_timeout.wait()?.0, [7]);
            (2..world.size()).try_for_each(|rank| world.to(rank).send_value(0u8))?;
        }
        (1, _) => {}
        _ => _ = world.from(0).recv::<u8>()?,
    }
    job.shutdown()
}

fn wait_fails_when_no_member_can_send(start: &Start) -> Result<()> {
    run_without_senders(start, |pair| {
        let source = pair.from_any().tag(2);
        std::thread::scope(|threads| {
            threads.spawn(|| assert_fails!(source.probe(), ErrorKind::PeerLeft { rank: 1 }));
            assert_fails!(source.recv::<u8>(), ErrorKind::PeerLeft { rank: 1 });
        });
    })
}

fn wait_fails_when_no_member_can_send_with_manual_progress(start: &Start) -> Result<()> {
    run_without_senders(start, |pair| {
        assert_fails!(pollster::block_on(pair.from_any().tag(2).start_vec::<u8>()), ErrorKind::PeerLeft { rank: 1 });
    })
}
