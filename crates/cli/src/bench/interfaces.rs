//! The `rate` workload through each interface, and from several threads.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Barrier, Mutex, PoisonError};

use polyrail::{Comm, CompletionQueue, Error, Request, Result};

use super::buffer::{check, check_stamp, stamp};
use super::messages::{DATA_TAG, RATE_WINDOW, signal_from};
use super::sampling::Trial;

type Message = Vec<u8>;

/// One step's worth of owned buffers.
fn window(trial: Trial) -> Vec<Message> {
    vec![vec![0; trial.n]; RATE_WINDOW]
}

#[inline(always)]
fn start(world: &Comm, mut message: Message, value: u64) -> Request<Message> {
    if world.rank() == 1 {
        return world.from(0).tag(DATA_TAG).start(message);
    }
    stamp(&mut message, value);
    world.to(1).tag(DATA_TAG).start(message)
}

fn finish(world: &Comm, messages: &[Message], step: u64) -> Result<()> {
    check(messages.len() == RATE_WINDOW)?;
    messages.iter().zip(step..).try_for_each(|(message, value)| check_stamp(message, value))?;
    signal_from(world, 1)
}

pub(super) fn blocking(trial: Trial) -> Result<f64> {
    let (world, mut messages) = (trial.world, window(trial));
    trial.time(RATE_WINDOW, |step| {
        for (message, value) in messages.iter_mut().zip(step..) {
            if world.rank() == 1 {
                world.from(0).tag(DATA_TAG).recv_into(message)?;
            } else {
                stamp(message, value);
                world.to(1).tag(DATA_TAG).send(message)?;
            }
        }
        finish(world, &messages, step)
    })
}

/// Starts a window of requests, and has `collect` put their buffers back in order.
fn with_requests(
    trial: Trial,
    mut collect: impl FnMut(&mut Vec<Request<Message>>, &mut Vec<Message>) -> Result<()>,
) -> Result<f64> {
    let (world, mut messages, mut requests) = (trial.world, window(trial), Vec::new());
    trial.time(RATE_WINDOW, |step| {
        requests.extend(messages.drain(..).zip(step..).map(|(message, value)| start(world, message, value)));
        collect(&mut requests, &mut messages)?;
        finish(world, &messages, step)
    })
}

pub(super) fn request(trial: Trial) -> Result<f64> {
    with_requests(trial, |requests, messages| {
        for request in requests.drain(..) {
            messages.push(request.wait()?.0);
        }
        Ok(())
    })
}

pub(super) fn tokio(trial: Trial) -> Result<f64> {
    let runtime = tokio::runtime::Builder::new_current_thread().build().map_err(Error::invalid)?;
    with_requests(trial, |requests, messages| {
        runtime.block_on(async {
            for request in requests.drain(..) {
                messages.push(request.await?.0);
            }
            Ok(())
        })
    })
}

pub(super) fn queue(trial: Trial) -> Result<f64> {
    let mut queue = CompletionQueue::new(trial.world);
    with_requests(trial, |requests, messages| {
        requests.drain(..).zip(0..).for_each(|(request, index)| queue.push(request, index));
        messages.resize(RATE_WINDOW, Vec::new());
        while let Some((index, completion)) = queue.wait() {
            messages[index as usize] = completion?.0;
        }
        Ok(())
    })
}

pub(super) fn callback(trial: Trial) -> Result<f64> {
    static RETURNED: Mutex<Vec<Message>> = Mutex::new(Vec::new());
    let returned = || RETURNED.lock().unwrap_or_else(PoisonError::into_inner);
    with_requests(trial, |requests, messages| {
        for request in requests.drain(..) {
            request.detach(move |completion| returned().extend(completion.ok().map(|(message, _)| message)));
        }
        trial.world.engine().wait_outstanding();
        messages.append(&mut returned());
        Ok(())
    })
}

pub(super) fn active(trial: Trial) -> Result<f64> {
    let (world, mut messages) = (trial.world, window(trial));
    let (handled, wrong) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)));
    let (count, flag) = (Arc::clone(&handled), Arc::clone(&wrong));
    world.register::<u8>(DATA_TAG, move |_, message, _| {
        let number = count.load(Ordering::Relaxed);
        if check_stamp(&message, number).is_err() {
            flag.store(true, Ordering::Relaxed);
        }
        count.store(number + 1, Ordering::Release);
    })?;
    let cost = trial.time(RATE_WINDOW, |step| {
        let numbers = (step - 1) * RATE_WINDOW as u64..step * RATE_WINDOW as u64;
        if world.rank() == 0 {
            world.scope(|scope| {
                for (message, number) in messages.iter_mut().zip(numbers) {
                    stamp(message, number);
                    scope.to(1).handler(DATA_TAG).start(&message[..]);
                }
                Ok(())
            })?;
        } else {
            while handled.load(Ordering::Acquire) < numbers.end {
                world.engine().progress(1);
            }
        }
        signal_from(world, 1)
    });
    world.unregister(DATA_TAG);
    check(!wrong.load(Ordering::Relaxed)).and(cost)
}

/// Each thread runs `rate` with its partner on the other rank, under tags of their own.
pub(super) fn threads(trial: Trial, threads: usize) -> Result<f64> {
    /// Enough that starting and ending a step together costs little.
    const WINDOWS: usize = 256;
    let (Trial { world, n, .. }, together, stopping) = (trial, Barrier::new(threads), AtomicBool::new(false));
    let work = |thread: u64, messages: &mut [u8]| {
        let (data, ack) = (2 * thread + 10, 2 * thread + 11);
        (0..WINDOWS as u64).try_for_each(|window| {
            world.scope(|scope| {
                for (message, value) in messages.chunks_exact_mut(n).zip(window..) {
                    if world.rank() == 1 {
                        scope.from(0).tag(data).start(message);
                    } else {
                        stamp(message, value);
                        scope.to(1).tag(data).start(&*message);
                    }
                }
                Ok(())
            })?;
            messages.chunks_exact(n).zip(window..).try_for_each(|(message, value)| check_stamp(message, value))?;
            if world.rank() == 1 {
                world.to(0).tag(ack).send(&[0u8; 0])
            } else {
                world.from(1).tag(ack).recv_into(&mut [0u8; 0]).map(drop)
            }
        })
    };
    // A thread that fails keeps meeting the others, so that none is left waiting.
    let step = |thread, messages: &mut [u8]| {
        together.wait();
        let outcome = (!stopping.load(Ordering::Acquire)).then(|| work(thread, messages));
        together.wait();
        outcome
    };
    std::thread::scope(|scope| {
        let helper = |thread| {
            scope.spawn(move || {
                let mut messages = vec![0; RATE_WINDOW * n];
                std::iter::from_fn(|| step(thread, &mut messages)).fold(Ok(()), Result::and)
            })
        };
        let helpers: Vec<_> = (1..threads as u64).map(helper).collect();
        let mut messages = vec![0; RATE_WINDOW * n];
        let cost = trial.time(threads * WINDOWS * RATE_WINDOW, |_| step(0, &mut messages).unwrap_or(Ok(())));
        stopping.store(true, Ordering::Release);
        step(0, &mut messages);
        helpers.into_iter().try_for_each(|helper| helper.join().expect("a thread of the benchmark panicked")).and(cost)
    })
}
