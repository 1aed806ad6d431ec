//! A panic in the program's own code frees nothing that the engine still uses, wherever polyrail calls that code.
//!
//! One workload calls every kind of such code. It runs once for each of those calls, which then panics.

#![cfg(feature = "shm")]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, RawWaker, RawWakerVTable, Waker};
use std::time::Duration;

use polyrail::buffer::View;
use polyrail::collective::{Call, Component, Offer, Operation, Schedule, Site, Team, Tuning};
use polyrail::settings::Progress;
use polyrail::strategy::{Queued, Strategy};
use polyrail::testing::Ranks;
use polyrail::{Comm, Config, Pack, RecvBuffer, Result, SendBuffer};

const LEN: usize = 100_000;
const PAYLOAD: u8 = 1;
const POISON: u8 = 0xDD;

/// Makes one call of one kind of code panic, on rank 0.
struct Injector {
    kind: &'static str,
    calls_left: AtomicUsize,
    has_fired: AtomicBool,
    /// The memory of the buffers that have been dropped, filled with `POISON`.
    dropped_buffers: Mutex<Vec<Vec<u8>>>,
}

/// Its destructor panics too.
struct PanicPayload;

impl Drop for PanicPayload {
    fn drop(&mut self) {
        resume_unwind(Box::new("the payload's destructor panicked"));
    }
}

#[derive(Clone)]
struct Probe(Arc<Injector>, bool);

impl Probe {
    fn call(&self, kind: &str) {
        let Self(injector, is_armed) = self;
        let count_down = || injector.calls_left.fetch_sub(1, Ordering::Relaxed) == 0;
        if *is_armed && kind == injector.kind && !std::thread::panicking() && count_down() {
            injector.has_fired.store(true, Ordering::Relaxed);
            resume_unwind(Box::new(PanicPayload));
        }
    }

    fn create_buffer(&self, value: u8) -> Buffer {
        Buffer(vec![value; LEN], self.clone())
    }

    fn create_waker(&self) -> Waker {
        // The probe is leaked, so every waker may point to it.
        unsafe fn get<'a>(data: *const ()) -> &'a Probe {
            // SAFETY: `data` comes from `Box::leak`.
            unsafe { &*data.cast() }
        }
        static VTABLE: RawWakerVTable = RawWakerVTable::new(
            // SAFETY: each function gets the data of a waker that `create_waker` has made.
            |data| (unsafe { get(data) }.call("waker clone"), RawWaker::new(data, &VTABLE)).1,
            // SAFETY: as for `clone`.
            |data| unsafe { get(data) }.call("waker wake"),
            |_| {},
            // SAFETY: as for `clone`.
            |data| unsafe { get(data) }.call("waker drop"),
        );
        // SAFETY: the functions of `VTABLE` are thread-safe, and own nothing.
        unsafe { Waker::new(std::ptr::from_ref(Box::leak(Box::new(self.clone()))).cast(), &VTABLE) }
    }
}

struct Buffer(Vec<u8>, Probe);

impl Drop for Buffer {
    fn drop(&mut self) {
        self.0.fill(POISON);
        self.1.0.dropped_buffers.lock().unwrap().push(std::mem::take(&mut self.0));
        self.1.call("buffer drop");
    }
}

// SAFETY: the bytes lie behind the vector's pointer, and only `drop` touches them.
unsafe impl SendBuffer for Buffer {
    type Element = u8;

    fn view(&self) -> View<u8> {
        self.1.call("buffer view");
        View::of(&self.0)
    }
}

// SAFETY: as for `SendBuffer`.
unsafe impl RecvBuffer for Buffer {
    type Element = u8;

    fn view_mut(&mut self) -> View<u8> {
        self.1.call("buffer view");
        View::of_mut(&mut self.0)
    }

    unsafe fn received(&mut self, count: usize) {
        assert!(!self.0[..count].contains(&POISON), "a dropped buffer was sent from");
        self.1.call("buffer received");
    }
}

impl Strategy for Probe {
    fn urgency(&self, message: Queued) -> i32 {
        self.call("strategy");
        message.priority
    }

    fn packet_size(&self, preferred: usize) -> usize {
        self.call("strategy");
        preferred
    }
}

impl Component for Probe {
    fn name(&self) -> &str {
        "probe"
    }

    fn offer(&self, _: &Team, _: &Site, _: &Tuning) -> Option<Offer> {
        self.call("component");
        Some(Offer::new(99, [Operation::AllGatherVarying]))
    }

    fn plan(&self, call: &Call, schedule: &mut Schedule) {
        self.call("component");
        let (rank, peer) = (call.team().rank(), 1 - call.team().rank());
        schedule.send(call.team().peer(peer), call.input());
        schedule.receive(call.team().peer(peer), call.received(peer));
        schedule.copy(call.input(), call.received(rank));
    }
}

struct Packed(Option<Probe>);

impl Pack for Packed {
    fn pack(&self, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.resize(LEN, PAYLOAD);
        self.0.iter().for_each(|probe| probe.call("pack"));
        Ok(())
    }

    fn unpack(_: &[u8]) -> Result<Self> {
        UNPACKING.with_borrow(|probe| probe.iter().for_each(|probe| probe.call("pack")));
        Ok(Self(None))
    }
}

thread_local!(static UNPACKING: std::cell::RefCell<Option<Probe>> = const { std::cell::RefCell::new(None) });

/// Polls with a new waker each time, so that old ones are dropped.
fn poll_until_ready<F: Future>(future: F, probe: &Probe) -> F::Output {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&probe.create_waker())) {
            return output;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn run_workload(world: &Comm, probe: &Probe) -> Result<()> {
    let (rank, peer, waker) = (world.rank(), 1 - world.rank(), probe.create_waker());
    // The send ends the receive, and so wakes its waker inside the post.
    let mut own = world.from(rank).start(probe.create_buffer(0));
    for _ in 0..2 {
        assert!(pin!(&mut own).poll(&mut Context::from_waker(&probe.create_waker())).is_pending());
    }
    let mut small = world.from(rank).tag(9).start_vec::<u8>();
    assert!(pin!(&mut small).poll(&mut Context::from_waker(&waker)).is_pending());
    let sends = (world.to(rank).start(probe.create_buffer(PAYLOAD)), world.to(rank).tag(9).start(vec![PAYLOAD]));
    own.wait()?;
    small.wait()?;
    sends.0.wait()?;
    sends.1.wait()?;

    let received = world.from(peer).start(probe.create_buffer(0));
    drop(world.to(peer).start(probe.create_buffer(PAYLOAD)));
    poll_until_ready(received, probe)?;

    world.scope(|scope| {
        scope.from(peer).start(probe.create_buffer(0));
        scope.to(peer).start(probe.create_buffer(PAYLOAD));
        Ok(())
    })?;

    let reducing = probe.clone();
    let reduction = move |left: [u8; 50_000], _| (reducing.call("reduction"), left).1;
    let summed = world.start().all_reduce_in_place(vec![[PAYLOAD; 50_000]; 4], reduction);
    let broadcast = world.start().broadcast(1, probe.create_buffer(PAYLOAD));
    poll_until_ready(summed, probe)?;
    broadcast.wait()?;
    let tuned = world.duplicate_with(world.tuning().component(probe.clone()))?;
    tuned.start().all_gather_varying(probe.create_buffer(PAYLOAD)).wait()?;

    let (handling, calling) = (probe.clone(), probe.clone());
    world.register(1, move |_, _: Vec<u8>, _| handling.call("callback"))?;
    world.to(peer).handler(1).start(probe.create_buffer(PAYLOAD)).detach(move |_| calling.call("callback"));
    world.engine().wait_outstanding();

    let region = world.expose(probe.create_buffer(PAYLOAD))?;
    let key = world.all_gather(region.key())?[peer];
    let accesses = (world.get(&key, 0, probe.create_buffer(0)), world.put(&key, 0, probe.create_buffer(PAYLOAD)));
    accesses.0.wait()?;
    accesses.1.wait()?;

    UNPACKING.set(Some(probe.clone()));
    for sender in 0..2 {
        if rank == sender {
            world.to(peer).send_packed(&Packed(Some(probe.clone())))?;
        } else {
            world.from(peer).recv_packed::<Packed>()?;
        }
    }
    world.barrier()
}

/// Returns whether the workload made that many calls of that kind.
fn run_with_panic(kind: &'static str, call_index: usize) -> bool {
    let (calls_left, has_fired, dropped_buffers) = (AtomicUsize::new(call_index), false.into(), Mutex::default());
    let injector = Arc::new(Injector { kind, calls_left, has_fired, dropped_buffers });
    let strategy = Probe(injector.clone(), true);
    // With a dedicated thread, futures always register their wakers.
    let config = Config::default().transport("shm").progress(Progress::Dedicated).spin(Duration::ZERO);
    let ranks = Ranks::new(2).config(config).builder(move |builder| builder.strategy(strategy.clone()));
    let has_succeeded = ranks.run_jobs(|job| {
        let probe = Probe(injector.clone(), job.world().rank() == 0);
        let outcome = catch_unwind(AssertUnwindSafe(|| run_workload(&job.world(), &probe)));
        let has_succeeded = match outcome {
            Ok(result) => result.is_ok(),
            Err(payload) => {
                let text = payload.downcast_ref::<&str>().map(|text| text.to_string());
                let text = text.or_else(|| payload.downcast_ref::<String>().cloned()).unwrap_or_default();
                assert!(payload.is::<PanicPayload>() || text.starts_with("cloning the waker"), "{kind}: {text}");
                std::mem::forget(payload);
                false
            }
        };
        if !has_succeeded {
            // The operations of the dropped requests go on meanwhile.
            std::thread::sleep(Duration::from_millis(3));
        }
        if has_succeeded {
            drop(job.shutdown())
        } else {
            job.abort("a panic was injected")
        }
        has_succeeded
    });
    for bytes in injector.dropped_buffers.lock().unwrap().iter() {
        assert!(*bytes == [POISON; LEN], "{kind}, call {call_index}: a dropped buffer was written to");
    }
    let has_fired = injector.has_fired.load(Ordering::Relaxed);
    let is_contained = !has_fired || ["strategy", "waker wake", "callback"].contains(&kind);
    assert!(!is_contained || has_succeeded == [true; 2], "{kind}, call {call_index}: the workload failed");
    has_fired
}

fn panic_at_each_call(kinds: &[&'static str]) {
    /// The number of polls, and so of calls, depends on timing.
    const MAX_CALLS: usize = 40;
    for kind in kinds {
        let call_count = (0..MAX_CALLS).take_while(|&call_index| run_with_panic(kind, call_index)).count();
        assert!(call_count > 0, "the workload makes no call of the kind {kind:?}");
    }
}

#[test]
fn waker_panics() {
    panic_at_each_call(&["waker wake", "waker clone", "waker drop"]);
}

#[test]
fn strategy_panics() {
    panic_at_each_call(&["strategy"]);
}

#[test]
fn buffer_panics() {
    panic_at_each_call(&["buffer view", "buffer received", "buffer drop"]);
}

#[test]
fn reduction_or_component_panics() {
    panic_at_each_call(&["reduction", "component"]);
}

#[test]
fn callback_or_pack_panics() {
    panic_at_each_call(&["callback", "pack"]);
}

/// The engine logs a peer's failure while it is locked.
#[test]
fn log_subscriber_panics() {
    let create_writer = || -> std::io::Sink { resume_unwind(Box::new("the subscriber panicked")) };
    let results = Ranks::new(2).config(Config::default().progress(Progress::Manual)).run_jobs(|job| {
        let _subscriber =
            tracing::subscriber::set_default(tracing_subscriber::fmt().with_writer(create_writer).finish());
        let world = job.world();
        if world.rank() == 1 {
            job.abort("on purpose");
        }
        world.from(1).recv::<u8>().is_err()
    });
    assert_eq!(results, [true, true]);
}
