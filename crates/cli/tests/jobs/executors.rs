//! Requests under tokio's two runtimes, and under the least that an executor can be.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Duration;

use polyrail::{Comm, Result};
use tokio::runtime::Builder;

use crate::harness::as_ranks;

const LENS: [usize; 4] = [0, 8, 20_000, 1 << 20];

fn on_two_ranks(body: impl FnOnce(polyrail::Job) -> Result<()>) {
    as_ranks(2, || body(polyrail::init()?), |ended| ended.with_code(0).with_finished_ranks(2));
}

async fn converse(world: Comm, tag: u64) -> Result<()> {
    let other = 1 - world.rank();
    for len in LENS {
        let sent = world.to(other).tag(tag).start(vec![tag as u8; len]);
        assert!(world.from(other).tag(tag).start_vec::<u8>().await?.0 == vec![tag as u8; len]);
        sent.await?;
    }
    Ok(())
}

/// Most receives lose to the timer at least once, and are dropped.
async fn receive_against_a_timer(world: Comm, tag: u64) -> Result<()> {
    let other = 1 - world.rank();
    for (index, len) in LENS.into_iter().cycle().take(12).enumerate() {
        if index % 2 == world.rank() {
            tokio::time::sleep(Duration::from_millis(3)).await;
            world.to(other).tag(tag).start(vec![index as u8; len]).await?;
            continue;
        }
        let bytes = loop {
            tokio::select! {
                received = world.from(other).tag(tag).start_vec::<u8>() => break received?.0,
                () = tokio::time::sleep(Duration::from_millis(1)) => {}
            }
        };
        assert!(bytes == vec![index as u8; len]);
    }
    Ok(())
}

fn under_tokio(mut builder: Builder) {
    on_two_ranks(|job| {
        builder.enable_time().build().unwrap().block_on(async {
            let mut tasks: tokio::task::JoinSet<_> = (0..16).map(|tag| converse(job.world(), tag)).collect();
            tasks.spawn(receive_against_a_timer(job.world(), 16));
            tasks.join_all().await.into_iter().collect::<Result<()>>()?;
            job.shutdown_async().await
        })
    });
}

#[test]
fn tokio_on_one_thread() {
    under_tokio(Builder::new_current_thread());
}

#[test]
fn tokio_on_many_threads() {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(3);
    under_tokio(builder);
}

/// Polls only when it is woken, and with a new waker each time.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let mut future = pin!(future);
    loop {
        let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => std::thread::park(),
        }
    }
}

#[test]
fn minimal_executor() {
    on_two_ranks(|job| {
        // The other rank's future has gone to sleep by then.
        std::thread::sleep(Duration::from_millis(50) * job.world().rank() as u32);
        block_on(converse(job.world(), 0))?;
        block_on(job.shutdown_async())
    });
}
