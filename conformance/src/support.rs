//! What cases have in common.

use std::fmt::Debug;
use std::panic::resume_unwind;
use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use polyrail::{Comm, Error, RegionKey, Request, Result, wait_all};

/// Travels in one frame, before its receive is posted.
pub(crate) const SMALL: usize = 100;
/// Waits at the sender for its receive, and then takes several chunks or a direct transfer.
pub(crate) const LARGE: usize = 600_001;
/// One size for each way in which a message travels.
pub(crate) const SIZES: [usize; 5] = [0, 8, SMALL, 20_000, LARGE];
/// The longest [`pattern`].
pub(crate) const LONGEST: usize = (4 << 20) + 64;
/// The threads of each rank in [`on_threads`].
pub(crate) const THREADS: usize = 3;
/// A timeout that is meant to run out.
pub(crate) const MOMENT: Duration = Duration::from_millis(2);

/// The next and the previous rank in a ring. A lone rank is its own neighbour.
pub(crate) fn ring(world: &Comm) -> (usize, usize) {
    let (rank, size) = (world.rank(), world.size());
    ((rank + 1) % size, (rank + size - 1) % size)
}

/// `len` random bytes, which are the same on every rank and differ for each `seed`.
pub(crate) fn pattern(seed: usize, len: usize) -> &'static [u8] {
    /// A prime, so that seeds which differ by less give different starts.
    const STARTS: usize = 65_521;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; LONGEST + STARTS];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise
    });
    &NOISE[seed % STARTS * 257 % STARTS..][..len]
}

/// Panics unless `bytes` are `pattern(seed, len)`.
#[track_caller]
pub(crate) fn assert_pattern(bytes: &[u8], seed: usize, len: usize) {
    assert_eq!(bytes.len(), len, "the length is wrong");
    let expected = pattern(seed, len);
    if bytes != expected {
        let first = bytes.iter().zip(expected).take_while(|(got, expected)| got == expected).count();
        panic!("of {len} bytes with seed {seed}, the first wrong one is at {first}");
    }
}

/// Waits for all the requests, and returns the first error.
pub(crate) fn finish<B: Send + 'static>(requests: impl IntoIterator<Item = Request<B>>) -> Result<()> {
    Ok(wait_all(requests).into_iter().try_for_each(|completion| completion.map(drop))?)
}

/// Gives `key` to rank `to`, and returns the one that rank `from` gives.
pub(crate) fn share_key(world: &Comm, to: usize, from: usize, key: RegionKey) -> Result<RegionKey> {
    const TAG: u64 = u64::from_be_bytes(*b"\0\0\0\0\0key");
    let mut theirs = [key];
    world.send_recv(world.to(to).tag(TAG), &[key], world.from(from).tag(TAG), &mut theirs)?;
    Ok(theirs[0])
}

/// Makes progress until a callback has sent a report.
pub(crate) fn next_report<T>(world: &Comm, reports: &Receiver<T>) -> T {
    loop {
        let pause = if world.engine().progress(16) { Duration::ZERO } else { Duration::from_micros(100) };
        match reports.recv_timeout(pause) {
            Ok(report) => return report,
            Err(cause) => assert_eq!(cause, RecvTimeoutError::Timeout, "the callback was dropped without a report"),
        }
    }
}

/// Runs `body` on [`THREADS`] threads at once, each with its index.
pub(crate) fn on_threads(body: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..THREADS).map(|index| scope.spawn(move || body(index))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

/// Panics on purpose, and prints nothing.
pub(crate) fn unwind() -> ! {
    resume_unwind(Box::new("on purpose"))
}

/// The error of a call or a request that must have failed.
#[track_caller]
pub(crate) fn error_of<T>(result: Result<T, impl Into<Error> + Debug>) -> Error {
    result.map(drop).expect_err("it must fail").into()
}

/// Panics unless the result is an error whose kind matches the pattern. Gives the error.
macro_rules! assert_fails {
    ($result:expr, $kind:pat $(if $guard:expr)?) => {{
        let error = $crate::support::error_of($result);
        assert!(matches!(error.kind(), $kind $(if $guard)?), "expected {}, but got: {error}", stringify!($kind));
        error
    }};
}
pub(crate) use assert_fails;
