//! What the biased lock asks of the system, and loom's model of the same.

/// Thread tokens are multiples of this, so that a token plus a seat fits one word.
pub(crate) const SEATS: usize = 64;

#[cfg(loom)]
pub use model::*;
#[cfg(not(loom))]
pub use system::*;

#[cfg(not(loom))]
mod system {
    pub(crate) use std::cell::UnsafeCell;
    use std::sync::OnceLock;
    pub(crate) use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
    pub(crate) use std::sync::{Mutex, MutexGuard};
    use std::time::Duration;

    use polyrail_link::barrier::fence_other_threads;
    use rustix::thread::{MembarrierCommand, membarrier};

    static REGISTERED: OnceLock<bool> = OnceLock::new();
    /// Set when `membarrier` fails although it is registered, as under a seccomp filter that was installed later.
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);

    /// Lets locks be biased, where the kernel allows. It is quick only while the process has one thread.
    pub fn enable_bias() {
        REGISTERED.get_or_init(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());
    }

    pub(crate) fn can_bias() -> bool {
        REGISTERED.get() == Some(&true) && !HAS_FAILED.load(Ordering::Relaxed)
    }

    /// Differs between live threads, and is never 0.
    #[inline(always)]
    pub(crate) fn thread_token() -> usize {
        #[repr(align(64))]
        struct Anchor(#[expect(dead_code, reason = "only its address is used")] u8);
        thread_local!(static ANCHOR: Anchor = const { Anchor(0) });
        ANCHOR.with(|anchor| std::ptr::from_ref(anchor).addr())
    }

    #[inline(always)]
    pub(crate) fn light_barrier() {
        compiler_fence(Ordering::SeqCst);
    }

    /// Makes every other thread's light barrier a full fence.
    pub(crate) fn heavy_barrier() {
        if !fence_other_threads(MembarrierCommand::PrivateExpedited) {
            HAS_FAILED.store(true, Ordering::Relaxed);
        }
    }

    pub(crate) fn wait_a_moment(attempt: u32) {
        // A yield would give a holder on our own core its whole time slice.
        if attempt < 200 { std::hint::spin_loop() } else { std::thread::sleep(Duration::from_micros(1)) }
    }
}

#[cfg(loom)]
mod model {
    pub(crate) use loom::sync::atomic::AtomicUsize;
    use loom::sync::atomic::{Ordering, fence};
    pub(crate) use loom::sync::{Mutex, MutexGuard};

    pub(crate) struct UnsafeCell<T>(loom::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::cell::UnsafeCell::new(value))
        }

        pub(crate) fn get(&self) -> *mut T {
            self.0.with_mut(|value| value)
        }
    }

    /// The model's locks are always biased.
    pub fn enable_bias() {}

    pub(crate) fn can_bias() -> bool {
        true
    }

    pub(crate) fn thread_token() -> usize {
        static NEXT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(super::SEATS);
        loom::thread_local!(static TOKEN: usize = NEXT.fetch_add(super::SEATS, Ordering::Relaxed));
        TOKEN.with(|token| *token)
    }

    // Together the two barriers are a fence on each side.
    pub(crate) fn light_barrier() {
        fence(Ordering::SeqCst);
    }

    pub(crate) fn heavy_barrier() {
        fence(Ordering::SeqCst);
    }

    pub(crate) fn wait_a_moment(_: u32) {
        loom::thread::yield_now();
    }
}
