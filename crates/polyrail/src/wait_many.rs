//! Waiting for several requests.

use std::cell::Cell;
use std::task::Waker;
use std::time::Duration;

use crate::engine::{Core, EngineId, deadline};
use crate::{Completion, CompletionQueue, Request};

/// How long [`wait_any`] waits on one job's engine before it polls those of other jobs.
const ENGINE_TIME_SLICE: Duration = Duration::from_micros(100);
/// The requests that each call of [`wait_any`] may move, on average, to remove an old one.
const MOVES_PER_CALL: usize = 32;
/// [`wait_any`] polls once for this many pending requests that it has scanned, so that the next scan is shorter.
const SCANNED_PER_POLL: usize = 16;

thread_local! {
    static MOVE_BUDGET: Cell<usize> = const { Cell::new(0) };
}

/// Waits for all the requests, and returns their completions in the same order.
#[doc(alias = "MPI_Waitall")]
pub fn wait_all<B: Send + 'static>(requests: impl IntoIterator<Item = Request<B>>) -> Vec<Completion<B>> {
    // Collected first, since the iterator may be what posts them.
    let requests: Vec<Request<B>> = requests.into_iter().collect();
    requests.into_iter().map(Request::wait).collect()
}

/// Yields each request's index among `requests` and its completion, as the requests end. Each step blocks, and takes
/// constant time however many requests there are. Dropping the iterator drops the requests that it has not yielded.
///
/// ```
/// polyrail::testing::ranks(1, |world| {
///     let receives: Vec<_> = (0..3).map(|tag| world.from(0).tag(tag).start_vec::<u8>()).collect();
///     let mut completions = polyrail::wait_each(receives);
///     for tag in [2, 0, 1] {
///         world.to(0).tag(tag).send("ready").unwrap();
///         assert_eq!(completions.next().unwrap().0, tag as usize);
///     }
/// });
/// ```
///
/// # Panics
///
/// If the requests belong to more than one job.
#[doc(alias = "MPI_Waitsome")]
pub fn wait_each<B: Send + 'static>(
    requests: impl IntoIterator<Item = Request<B>>,
) -> impl Iterator<Item = (usize, Completion<B>)> {
    let (mut finished, mut queue) = (Vec::new(), None);
    for (index, request) in requests.into_iter().enumerate() {
        match request.engaged() {
            Some((comm, _)) => queue.get_or_insert_with(|| CompletionQueue::new(comm)).push(request, index as u64),
            None => finished.push((index, request.wait())),
        }
    }
    let pending = std::iter::from_fn(move || queue.as_mut()?.wait());
    finished.into_iter().chain(pending.map(|(index, completion)| (index as usize, completion)))
}

/// Waits for one of the requests, removes it, and returns the index that it had. `None` if there are none.
///
/// Of the requests that have ended, it returns the first if there are at most 32 requests. Among more it usually returns
/// the last, which is cheaper to remove, but never starves the first. A call may scan all requests that are pending;
/// [`wait_each`] and [`CompletionQueue`] never do.
#[doc(alias = "MPI_Waitany")]
pub fn wait_any<B: Send + 'static>(requests: &mut Vec<Request<B>>) -> Option<(usize, Completion<B>)> {
    let budget = MOVE_BUDGET.get() + MOVES_PER_CALL;
    let takes_first = budget >= requests.len();
    MOVE_BUDGET.set(if takes_first { 0 } else { budget });
    let start = if takes_first { 0 } else { requests.len() - 1 };
    let index = loop {
        let Some((comm, Some(_))) = requests.get(start)?.engaged() else { break start };
        let (comm, engine) = (comm.clone(), comm.engine().id);
        let find = |core: &mut Core, waker: Option<&Waker>| find_ended(requests, takes_first, engine, core, waker);
        let found = comm.driver().with(|core| find(core, None)).or_else(|| {
            let has_other_jobs =
                requests.iter().filter_map(Request::engaged).any(|(other, _)| other.engine().id != engine);
            comm.driver().wait(deadline(has_other_jobs.then_some(ENGINE_TIME_SLICE)), find)
        });
        if let Some(index) = found.or_else(|| requests.iter_mut().position(Request::test)) {
            comm.driver().progress(index.abs_diff(start) / SCANNED_PER_POLL);
            break index;
        }
    };
    Some((index, requests.remove(index).wait()))
}

/// The index of the first or last request that has ended, as far as `core`, which is the engine `engine`, knows.
fn find_ended<B: Send + 'static>(
    requests: &[Request<B>],
    takes_first: bool,
    engine: EngineId,
    core: &mut Core,
    waker: Option<&Waker>,
) -> Option<usize> {
    let has_ended = |request: &Request<B>| match request.engaged() {
        Some((comm, Some(_))) if comm.engine().id != engine => false,
        Some((_, Some(op))) if !core.is_done(op) => {
            waker.into_iter().for_each(|waker| core.wake_on(op, waker));
            false
        }
        _ => true,
    };
    if takes_first { requests.iter().position(has_ended) } else { requests.iter().rposition(has_ended) }
}
