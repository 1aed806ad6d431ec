//! Ranks within one process, driven from a single thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use polyrail_bootstrap::in_process;
use polyrail_link::Exchange;

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

#[test]
fn a_rank_may_run_ahead_of_one_that_has_not_collected_yet() {
    let [mut slow, mut fast] = in_process(2).try_into().unwrap();
    let context = &mut Context::from_waker(Waker::noop());
    let mut first = slow.all_gather(vec![1]);
    assert!(first.as_mut().poll(context).is_pending());
    assert_eq!(fast.all_gather(vec![2]).as_mut().poll(context), Poll::Ready(Ok(vec![vec![1], vec![2]])));
    assert!(fast.all_gather(vec![4]).as_mut().poll(context).is_pending());
    drop(fast);
    assert_eq!(first.as_mut().poll(context), Poll::Ready(Ok(vec![vec![1], vec![2]])));
    drop(first);
    assert_eq!(slow.all_gather(vec![3]).as_mut().poll(context), Poll::Ready(Ok(vec![vec![3], vec![4]])));
}

#[test]
fn a_dropped_rank_wakes_and_fails_those_that_wait() {
    let [mut waiting, _late, dropped] = in_process(3).try_into().unwrap();
    let woken = Arc::new(Woken::default());
    let waker = woken.clone().into();
    let mut round = waiting.all_gather(Vec::new());
    assert!(round.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    drop(dropped);
    assert!(woken.0.load(Ordering::SeqCst));
    assert_eq!(pollster::block_on(round).unwrap_err().peer(), Some(2));
}
