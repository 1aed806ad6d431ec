//! The ways to learn that an operation has ended, each of which tells of it exactly once.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use polyrail::{Comm, CompletionQueue, ErrorKind, Result, wait_any};

use crate::case::{Case, case};
use crate::support::{MOMENT, SIZES, assert_fails, assert_pattern, finish, pattern, ring, unwind};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(tested),
        case!(awaited),
        case!(posted_at_the_call_not_at_the_first_poll),
        case!(wait_timeout_leaves_it_going),
        case!(wait_any_takes_the_one_that_ended),
        case!(completion_queue),
        case!(every_kind_completes_exactly_once),
        case!(callback_never_runs_inside_a_post).when(|mode| !mode.has_thread()),
        case!(callbacks_post_and_are_waited_for),
        case!(callback_may_block),
        case!(panic_in_a_callback_stops_only_that_one),
        case!(wait_outstanding_times_out),
        case!(wait_any_among_many_starves_no_request).once(),
    ]
}

fn tested(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in SIZES {
        let mut received = world.from(previous).start(vec![0u8; len]);
        assert!(!received.test(), "nothing has been sent yet");
        world.barrier()?;
        let mut sent = world.to(next).start(pattern(len, len));
        while !(received.test() & sent.test()) {
            std::thread::yield_now();
        }
        assert_pattern(&received.wait()?.0, len, len);
        sent.wait()?;
    }
    Ok(())
}

fn awaited(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    pollster::block_on(async {
        for len in SIZES {
            let sent = world.to(next).start(pattern(len, len));
            assert_pattern(&world.from(previous).start_vec().await?.0, len, len);
            assert_eq!(sent.await?.1.len, len);
        }
        Ok(())
    })
}

fn posted_at_the_call_not_at_the_first_poll(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let [first, second] = [0; 2].map(|_| world.from(previous).start(vec![0u8]));
    let [one, two] = [1u8, 2].map(|value| world.to(next).synchronous().start(vec![value]));
    pollster::block_on(async {
        two.await?;
        assert_eq!((second.await?.0, first.await?.0), (vec![2], vec![1]));
        Ok(one.await.map(drop)?)
    })
}

fn wait_timeout_leaves_it_going(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let mut received = world.from(previous).start(vec![0u8]);
    assert!(!received.wait_timeout(Duration::ZERO) && !received.wait_timeout(MOMENT));
    world.barrier()?;
    world.to(next).send(&[1u8])?;
    assert!(received.wait_timeout(Duration::MAX));
    assert_eq!(received.wait()?.0, [1]);
    Ok(())
}

fn wait_any_takes_the_one_that_ended(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let mut requests: Vec<_> = (0..3).map(|tag| world.from(previous).tag(tag).start(vec![0u64])).collect();
    for (tag, expected) in [(1, 1), (2, 1), (0, 0)] {
        world.barrier()?;
        world.to(next).tag(tag).send_value(tag)?;
        let (index, completion) = wait_any(&mut requests).expect("requests are left");
        assert_eq!((index, completion?.0), (expected, vec![tag]));
    }
    assert!(wait_any(&mut requests).is_none());
    Ok(())
}

fn completion_queue(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let mut queue = CompletionQueue::new(world);
    for len in SIZES {
        queue.push(world.from(previous).tag(len as u64).start(vec![0u8; len]), u64::MAX - len as u64);
    }
    assert!(queue.try_next().is_none() && queue.wait_timeout(MOMENT).is_none());
    world.barrier()?;
    for len in SIZES {
        queue.push(world.to(next).tag(len as u64).start(pattern(len, len).to_vec()), len as u64);
    }
    let mut seen = Vec::new();
    while let Some((user_data, completion)) = queue.wait() {
        let len = user_data.min(u64::MAX - user_data) as usize;
        assert_pattern(&completion?.0, len, len);
        assert!(!seen.contains(&user_data), "a request was returned twice");
        seen.push(user_data);
    }
    assert_eq!((seen.len(), queue.len()), (2 * SIZES.len(), 0));
    Ok(())
}

fn every_kind_completes_exactly_once(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let region = world.expose(vec![0u8; 8])?;
    let mut cancelled = world.from(previous).tag(9).start(vec![0u8; 8]);
    cancelled.cancel();
    let mut requests = vec![
        (cancelled, false),
        (world.to(world.size()).start(vec![0; 8]), false),
        (world.get(&region.key(), 1, vec![0; 8]), false),
        (world.get(&region.key(), 0, vec![0; 8]), true),
        (world.put(&region.key(), 0, vec![0; 8]), true),
        (world.to(None).start(vec![0; 8]), true),
    ];
    for len in SIZES {
        requests.push((world.from(previous).start(vec![0; len]), true));
        requests.push((world.to(next).start(vec![0; len]), true));
    }
    let (report, reports) = mpsc::channel();
    let expected: Vec<_> = requests.iter().enumerate().map(|(index, (_, succeeds))| (index, *succeeds, true)).collect();
    for (index, (request, _)) in requests.into_iter().enumerate() {
        let report = report.clone();
        request.detach(move |completion| {
            let succeeded = completion.is_ok();
            let buffer = completion.map_or_else(|failure| failure.into_buffer(), |(buffer, _)| Some(buffer));
            _ = report.send((index, succeeded, buffer.is_some()));
        });
    }
    world.engine().wait_outstanding();
    let mut reported: Vec<_> = reports.try_iter().collect();
    reported.sort_unstable();
    assert_eq!(reported, expected);
    Ok(())
}

/// Needs manual progress, where no other thread may run the callback meanwhile.
fn callback_never_runs_inside_a_post(world: &Comm) -> Result<()> {
    let (me, (report, reports)) = (world.rank(), mpsc::channel());
    world.from(me).start(vec![0u8]).detach(move |completion| _ = report.send(completion.is_ok()));
    let sent: Vec<_> = (0..100).map(|_| world.to(me).start(vec![1u8])).collect();
    let received: Vec<_> = (1..100).map(|_| world.from(me).start(vec![0u8])).collect();
    assert!(reports.try_recv().is_err(), "the callback ran inside a post");
    world.engine().wait_outstanding();
    assert_eq!(reports.try_recv(), Ok(true));
    finish(sent.into_iter().chain(received))
}

fn callbacks_post_and_are_waited_for(world: &Comm) -> Result<()> {
    const HOPS: usize = 30;
    fn hop(world: Comm, hops: Arc<AtomicUsize>) {
        let ((next, previous), count) = (ring(&world), hops.load(Ordering::Relaxed));
        world.to(next).start(vec![count]).detach(drop);
        world.from(previous).start(vec![0usize]).detach(move |completion| {
            if completion.is_ok_and(|(theirs, _)| theirs == [count]) && hops.fetch_add(1, Ordering::Relaxed) + 1 < HOPS
            {
                hop(world, hops);
            }
        });
    }
    let hops = Arc::new(AtomicUsize::new(0));
    hop(world.clone(), Arc::clone(&hops));
    world.engine().wait_outstanding();
    assert_eq!(hops.load(Ordering::Relaxed), HOPS);
    Ok(())
}

fn callback_may_block(world: &Comm) -> Result<()> {
    let ((next, previous), (report, reports), inner) = (ring(world), mpsc::channel(), world.clone());
    world.to(None).start(vec![0u8]).detach(move |_| {
        let mut theirs = [0];
        let status = inner.send_recv(inner.to(next).synchronous(), &[inner.rank()], inner.from(previous), &mut theirs);
        _ = report.send(status.map(|_| theirs));
    });
    world.engine().wait_outstanding();
    assert_eq!(reports.try_recv(), Ok(Ok([previous])));
    Ok(())
}

fn panic_in_a_callback_stops_only_that_one(world: &Comm) -> Result<()> {
    let ((next, previous), (report, reports)) = (ring(world), mpsc::channel());
    world.from(previous).start(vec![0u8]).detach(|_| unwind());
    world.from(previous).start(vec![0u8]).detach(move |completion| _ = report.send(completion.ok().map(|done| done.0)));
    finish([1u8, 2].map(|value| world.to(next).start(vec![value])))?;
    world.engine().wait_outstanding();
    assert_eq!(reports.try_recv(), Ok(Some(vec![2])));
    Ok(())
}

fn wait_outstanding_times_out(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    world.from(previous).start(vec![0u8]).detach(drop);
    assert_fails!(world.engine().wait_outstanding_timeout(MOMENT), ErrorKind::TimedOut);
    world.barrier()?;
    world.to(next).send(&[1u8])?;
    world.engine().wait_outstanding_timeout(Duration::MAX)
}

/// A request that has ended is appended after each call.
fn wait_any_among_many_starves_no_request(world: &Comm) -> Result<()> {
    let start_request = |tag: u64| world.to(None).tag(tag).start(vec![0u8]);
    let mut requests: Vec<_> = (0..1000).map(start_request).collect();
    let mut tags: Vec<u64> = (0..1000).collect();
    for new_tag in 1000..1100 {
        let (index, completion) = wait_any(&mut requests).expect("there are requests");
        assert_eq!(completion?.1.tag, tags.remove(index));
        requests.push(start_request(new_tag));
        tags.push(new_tag);
    }
    assert!(tags[0] > 0, "the oldest request was never returned");
    Ok(())
}
