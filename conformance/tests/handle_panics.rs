//! A panic at each call that the handles layer makes into user code, in turn.
//!
//! Every user type here also locks the engine when it is dropped, which deadlocks if the engine's lock is held.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicIsize, AtomicUsize};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, RawWaker, RawWakerVTable, Waker};
use std::time::Duration;

use polyrail::data::{Flow, Read, Reduce, Write};
use polyrail::testing::Ranks;
use polyrail::{Comm, Config, Engine, ErrorKind, Pack, Result};

const DEADLINE: Duration = Duration::from_secs(60);

static CALL_COUNT: AtomicUsize = AtomicUsize::new(0);
static PANIC_INDEX: AtomicUsize = AtomicUsize::new(usize::MAX);
static LIVE_TOKEN_COUNT: AtomicIsize = AtomicIsize::new(0);
static ENGINES: Mutex<Vec<Engine>> = Mutex::new(Vec::new());
/// The tests share the counters, so they run one at a time.
static TEST_LOCK: Mutex<()> = Mutex::new(());

/// A panic payload whose destructor panics too.
struct Payload;

impl Drop for Payload {
    fn drop(&mut self) {
        resume_unwind(Box::new("injected by the payload"));
    }
}

fn inject_panic() {
    if CALL_COUNT.fetch_add(1, SeqCst) == PANIC_INDEX.load(SeqCst) {
        resume_unwind(Box::new("injected"));
    }
}

/// Counts its instances, locks every engine in its destructor, and may panic there.
struct Token;

impl Drop for Token {
    fn drop(&mut self) {
        LIVE_TOKEN_COUNT.fetch_sub(1, SeqCst);
        let engines = ENGINES.lock().unwrap().clone();
        engines.iter().for_each(|engine| drop(engine.statistics()));
        inject_panic();
    }
}

fn create_token() -> Token {
    LIVE_TOKEN_COUNT.fetch_add(1, SeqCst);
    Token
}

struct Text(Vec<u8>, Token);

impl Default for Text {
    fn default() -> Self {
        inject_panic();
        Self(Vec::new(), create_token())
    }
}

impl Pack for Text {
    fn pack(&self, bytes: &mut Vec<u8>) -> Result<()> {
        inject_panic();
        bytes.extend(&self.0);
        Ok(())
    }

    fn unpack(bytes: &[u8]) -> Result<Self> {
        inject_panic();
        Ok(Self(bytes.into(), create_token()))
    }
}

struct Allocation(Vec<u8>, Token);

impl Deref for Allocation {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Allocation {
    fn deref_mut(&mut self) -> &mut [u8] {
        inject_panic();
        &mut self.0
    }
}

/// Runs `body` on two ranks. Afterwards both engines must work, and every user value must have been dropped once.
fn run_job(body: fn(&Comm)) {
    CALL_COUNT.store(0, SeqCst);
    let (sender, receiver) = mpsc::channel();
    // A deadlock on the engine's lock would also block the deadline of `Ranks`.
    std::thread::spawn(move || {
        Ranks::new(2).config(Config::default().transport("sim").spin(Duration::ZERO)).run_jobs(|job| {
            let world = job.world();
            ENGINES.lock().unwrap().push(world.engine().clone());
            body(&world);
            let flow = Flow::new(&world);
            let value = flow.value::<u64>().register_with(99, 0, |value| *value = 9).unwrap();
            assert_eq!(value.fetch_all().wait().and_then(|_| Ok(*value.read()?)), Ok(9));
            world.barrier().unwrap();
            drop((value, flow));
            job.shutdown().unwrap();
        });
        sender.send(()).unwrap();
    });
    let index = PANIC_INDEX.load(SeqCst);
    assert_eq!(receiver.recv_timeout(DEADLINE), Ok(()), "with a panic at call {index}");
    ENGINES.lock().unwrap().clear();
    assert_eq!(LIVE_TOKEN_COUNT.swap(0, SeqCst), 0, "with a panic at call {index}");
}

/// Runs `body` without a panic, and then with one at each call, until a run makes too few calls to panic.
fn inject_at_every_call(minimum_call_count: usize, body: fn(&Comm)) {
    let _guard = TEST_LOCK.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    ENGINES.lock().unwrap().clear();
    LIVE_TOKEN_COUNT.store(0, SeqCst);
    PANIC_INDEX.store(usize::MAX, SeqCst);
    run_job(body);
    assert!(CALL_COUNT.load(SeqCst) >= minimum_call_count, "only {CALL_COUNT:?} calls were made");
    for index in (0..).take_while(|&index| index <= CALL_COUNT.load(SeqCst)) {
        PANIC_INDEX.store(index, SeqCst);
        run_job(body);
    }
}

/// Runs `code`, in which polyrail calls user code directly, so that a panic unwinds to this caller.
fn catch_direct_panic<T>(code: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(code)).ok()
}

/// Passes a value on, after checking that an error is the result of the injected panic.
#[track_caller]
fn accept_injected<T>(result: Result<T>) -> Option<T> {
    let is_injected = |kind: &ErrorKind| match kind {
        ErrorKind::Panicked(cause) | ErrorKind::Poisoned(cause) => {
            cause.contains("injected") || cause.contains("cancelled")
        }
        _ => *kind == ErrorKind::Cancelled,
    };
    result.inspect_err(|error| assert!(is_injected(error.kind()), "unexpected error: {error}")).ok()
}

/// Repeats `register`, which can fail only once, since the other rank relies on the handle.
fn retry_registration<T>(register: impl Fn() -> Result<T>) -> T {
    accept_injected(register()).unwrap_or_else(|| register().unwrap())
}

fn exchange_packed_values(world: &Comm, len: usize) {
    let flow = Flow::new(world);
    let combine = |text: &mut Text, other: &Text| {
        inject_panic();
        text.0.extend(&other.0);
    };
    let shape = flow.packed::<Text>().reduction(|_| inject_panic(), combine);
    let [text, copy] = [1, 2].map(|tag| retry_registration(|| shape.register(tag, 0)));
    flow.task(Write(&text)).on(1).run(move |text| text.0 = vec![1; len]).unwrap();
    for rank in 0..2 {
        flow.task(Reduce(&text)).on(rank).run(move |text| text.0.extend(vec![1; len])).unwrap();
    }
    copy.copy_from(&text);
    copy.fetch_all();
    if let Some(copy) = accept_injected(copy.read()) {
        assert_eq!(copy.0, vec![1; 3 * len]);
    }
    drop((text, copy));
    accept_injected(flow.wait_all());
}

#[test]
fn a_panic_in_pack_default_or_a_reduction_is_an_error() {
    inject_at_every_call(30, |world| exchange_packed_values(world, 2));
    inject_at_every_call(30, |world| exchange_packed_values(world, 20_000));
}

#[test]
fn a_panic_in_an_allocator_or_its_storage_is_an_error() {
    inject_at_every_call(12, |world| {
        let flow = Flow::new(world).allocator(|layout| {
            inject_panic();
            Ok(Allocation(vec![0; layout.size()], create_token()))
        });
        let shape = flow.vector::<u8>(20_000).reduction(|_| inject_panic(), |sum, term| sum[0] += term[0]);
        let bytes = retry_registration(|| shape.register(1, 0));
        flow.task(Write(&bytes)).on(1).run(|bytes| bytes[0] = 1).unwrap();
        flow.task(Reduce(&bytes)).on(1).run(|bytes| bytes[0] = 2).unwrap();
        flow.task(Read(&bytes)).on(1).run(|bytes| assert_eq!(bytes[0], 3)).unwrap();
        drop(bytes);
        accept_injected(flow.wait_all());
    });
}

/// A task body that may panic when it is called and when it is dropped.
fn create_body() -> impl FnOnce(&mut u64) + Send + 'static {
    let token = create_token();
    move |_| {
        inject_panic();
        drop(token);
    }
}

#[test]
fn a_panic_in_a_task_an_executor_or_a_callback_is_an_error() {
    inject_at_every_call(20, |world| {
        let flow = Flow::new(world);
        let value = flow.value::<u64>().register(1, world.rank()).unwrap();
        let guard = value.write().unwrap();
        // The tasks hold the last references to their executors.
        for is_run in [true, false] {
            let token = create_token();
            let flow = flow.clone().executor(move |work| {
                let _ = &token;
                inject_panic();
                if is_run {
                    work.run();
                }
            });
            flow.acquire(Write(&value)).unwrap().run(create_body());
        }
        flow.acquire(Write(&value)).unwrap().run(create_body());
        let (first, second) = (create_body(), create_body());
        flow.acquire(Read(&value)).unwrap().detach(move |_| first(&mut 0));
        value.fetch(world.rank()).detach(move |_| second(&mut 0));
        drop(guard);
        drop(value);
        accept_injected(flow.wait_all());
    });
}

#[test]
fn a_panic_payload_that_panics_when_dropped_is_an_error() {
    inject_at_every_call(0, |world| {
        let flow = Flow::new(world);
        let shape = flow.value::<u64>().reduction(|_| resume_unwind(Box::new(Payload)), |_, _| {});
        let sum = shape.register(1, world.rank()).unwrap();
        flow.task(Reduce(&sum)).run(|_| {}).unwrap();
        assert!(flow.wait_all().is_err_and(|error| matches!(error.kind(), ErrorKind::Panicked(_))));
    });
}

/// A waker whose `clone`, `wake` and `drop` may panic. Each instance is a [`Token`].
fn create_waker() -> Waker {
    static VTABLE: RawWakerVTable = RawWakerVTable::new(clone_waker, drop_waker, |_| inject_panic(), drop_waker);
    fn clone_waker(_: *const ()) -> RawWaker {
        inject_panic();
        create_raw_waker()
    }
    fn drop_waker(token: *const ()) {
        // SAFETY: the pointer is the `Arc` that `create_raw_waker` leaked for this waker.
        drop(unsafe { Arc::from_raw(token.cast::<Token>()) });
    }
    fn create_raw_waker() -> RawWaker {
        RawWaker::new(Arc::into_raw(Arc::new(create_token())).cast(), &VTABLE)
    }
    // SAFETY: the functions of the table are thread-safe, and each waker owns its pointer.
    unsafe { Waker::from_raw(create_raw_waker()) }
}

/// Polls `future` with two wakers, so that the second replaces the first.
fn poll_twice(future: &mut (impl Future + Unpin)) {
    for _ in 0..2 {
        let waker = create_waker();
        let poll = catch_direct_panic(|| Pin::new(&mut *future).poll(&mut Context::from_waker(&waker)).is_pending());
        assert_ne!(poll, Some(false));
        catch_direct_panic(|| drop(waker));
    }
}

#[test]
fn a_panic_in_a_waker_leaves_the_handles_usable() {
    inject_at_every_call(20, |world| {
        if world.rank() == 1 {
            return;
        }
        let flow = Flow::new(world).executor(|work| work.run());
        let value = flow.value::<u64>().register(1, 0).unwrap();
        let guard = value.write().unwrap();
        let mut transfers = [value.fetch(0), value.fetch(0)];
        let mut accesses = [flow.acquire(Read(&value)).unwrap(), flow.acquire(Read(&value)).unwrap()];
        transfers.iter_mut().for_each(poll_twice);
        accesses.iter_mut().for_each(poll_twice);
        let ([transfer, dropped_transfer], [access, dropped_access]) = (transfers, accesses);
        drop((dropped_transfer, dropped_access));
        flow.acquire(Write(&value)).unwrap().run(|value| *value = 4);
        drop(guard);
        assert_eq!((transfer.wait(), access.wait().map(|mut granted| *granted.get())), (Ok(0), Ok(0)));
        assert_eq!((flow.wait_all(), *value.read().unwrap()), (Ok(()), 4));
    });
}
