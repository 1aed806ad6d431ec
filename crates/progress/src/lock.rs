//! A lock that costs its usual holder no atomic read-modify-write and no fence.
//!
//! A thread that takes the mutex many times in a row gets the *bias*. It then enters by marking its own seat and
//! checking that it still has the bias. Any other thread takes the mutex, withdraws the bias, and waits for that seat to
//! empty. This is Dekker's protocol, with `membarrier` on the rare side in place of a fence on both.
//!
//! The engine is inconsistent while it is locked, and holds pointers into its callers' frames. So a panic that unwinds
//! through a guard aborts the process. The program's own code, where it runs under the lock, is caught before that.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use polyrail_link::fork::OwnerProcess;

use crate::platform::{AtomicUsize, Mutex, MutexGuard, UnsafeCell};
use crate::platform::{SEATS, can_bias, heavy_barrier, light_barrier, thread_token, wait_a_moment};

const MIN_STREAK: u32 = if cfg!(loom) { 1 } else { 32 };
const MAX_STREAK: u32 = if cfg!(loom) { 1 } else { 1 << 16 };
/// A bias that is withdrawn sooner than this cost more than it saved.
const WORTHWHILE: Duration = Duration::from_micros(100);

pub(crate) struct BiasedLock<T> {
    /// The favoured thread's token plus its seat, or 0.
    bias: AtomicUsize,
    /// A thread keeps its seat for good, since it may mark it late, after it has lost the bias. The mark is the
    /// value of `bias` that it entered with.
    seats: [AtomicUsize; SEATS],
    /// How many of the seats belong to a thread.
    seated_count: AtomicUsize,
    /// Runs once in a forked child, before the value is first used there.
    on_fork: fn(&mut T),
    /// The token of the thread that holds the mutex.
    holder: AtomicUsize,
    /// The guard of the mutex. Keeping it here lets [`Guard`] travel in registers.
    held: UnsafeCell<Option<MutexGuard<'static, History>>>,
    history: Mutex<History>,
    value: UnsafeCell<T>,
}

// SAFETY: `held` is empty unless a guard borrows the lock, so only the value moves.
unsafe impl<T: Send> Send for BiasedLock<T> {}
// SAFETY: the cells are reached only by the one thread that holds the lock.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

struct History {
    seated: Vec<usize>,
    last: usize,
    streak: u32,
    streak_for_bias: u32,
    granted: Instant,
    owner: OwnerProcess,
}

pub(crate) struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// `None` if it holds the mutex.
    seat: Option<&'a AtomicUsize>,
    not_send: PhantomData<*mut T>,
}

impl<T> BiasedLock<T> {
    pub(crate) fn new(value: T, on_fork: fn(&mut T)) -> Self {
        let (granted, owner) = (Instant::now(), OwnerProcess::current());
        let history = History { seated: Vec::new(), last: 0, streak: 0, streak_for_bias: MIN_STREAK, granted, owner };
        Self {
            bias: AtomicUsize::new(0),
            seats: std::array::from_fn(|_| AtomicUsize::new(0)),
            seated_count: AtomicUsize::new(0),
            on_fork,
            holder: AtomicUsize::new(0),
            held: UnsafeCell::new(None),
            history: Mutex::new(history),
            value: UnsafeCell::new(value),
        }
    }

    /// Panics if this thread holds the lock already.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        let bias = self.bias.load(Relaxed);
        if let Some(seat) = self.seats.get(bias.wrapping_sub(thread_token())) {
            if seat.load(Relaxed) != 0 {
                reentered();
            }
            seat.store(bias, Relaxed);
            light_barrier();
            if self.bias.load(Acquire) == bias {
                return Guard { lock: self, seat: Some(seat), not_send: PhantomData };
            }
            seat.store(0, Release);
        }
        self.lock_mutex();
        Guard { lock: self, seat: None, not_send: PhantomData }
    }

    fn is_held_by_this_thread(&self) -> bool {
        let (me, seats) = (thread_token(), &self.seats[..self.seated_count.load(Relaxed)]);
        self.holder.load(Relaxed) == me || seats.iter().any(|seat| seat.load(Relaxed).wrapping_sub(me) < SEATS)
    }

    /// Takes the mutex before a `fork`, so that the child inherits a consistent value. Returns false if this thread
    /// holds the lock already, as in a signal handler.
    pub(crate) fn lock_for_fork(&self) -> bool {
        let is_free = !self.is_held_by_this_thread();
        if is_free {
            self.lock_mutex();
        }
        is_free
    }

    /// Undoes [`lock_for_fork`](Self::lock_for_fork), which returned `was_locked`. A child's next `lock` takes the mutex.
    ///
    /// # Safety
    ///
    /// It is called once in each process, on the thread that called `lock_for_fork`.
    pub(crate) unsafe fn unlock_after_fork(&self, was_locked: bool, is_child: bool) {
        if was_locked {
            self.unlock_mutex();
        }
        if is_child {
            self.bias.store(0, Relaxed);
        }
    }

    #[cold]
    fn lock_mutex(&self) {
        let me = thread_token();
        if self.is_held_by_this_thread() {
            reentered();
        }
        let mut history = self.history.lock().unwrap_or_else(PoisonError::into_inner);
        self.holder.store(me, Relaxed);
        self.withdraw_bias(&mut history);
        if !history.owner.is_current() {
            history.owner = OwnerProcess::current();
            // SAFETY: this thread holds the mutex, and no thread has the bias.
            (self.on_fork)(unsafe { &mut *self.value.get() });
        }
        history.streak =
            if std::mem::replace(&mut history.last, me) == me { history.streak.saturating_add(1) } else { 1 };
        // SAFETY: the mutex gives us `held`, and `unlock_mutex` empties it while our guard still borrows the lock.
        unsafe { *self.held.get() = Some(std::mem::transmute::<MutexGuard<'_, _>, MutexGuard<'static, _>>(history)) };
    }

    fn withdraw_bias(&self, history: &mut History) {
        let bias = self.bias.load(Acquire);
        if bias == 0 {
            return;
        }
        self.bias.store(0, Relaxed);
        heavy_barrier();
        for attempt in (0..).take_while(|_| self.seats[bias % SEATS].load(Acquire) != 0) {
            wait_a_moment(attempt);
        }
        let streak = history.streak_for_bias;
        let streak = if history.granted.elapsed() < WORTHWHILE { streak * 2 } else { streak / 2 };
        history.streak_for_bias = streak.clamp(MIN_STREAK, MAX_STREAK);
    }

    #[cold]
    fn unlock_mutex(&self) {
        // SAFETY: this thread holds the mutex.
        let Some(mut history) = (unsafe { (*self.held.get()).take() }) else { return };
        self.holder.store(0, Relaxed);
        if history.streak < history.streak_for_bias || !can_bias() {
            return;
        }
        let (me, taken) = (history.last, history.seated.len());
        let seat = history.seated.iter().position(|&token| token == me).unwrap_or(taken);
        history.streak = 0;
        if seat < SEATS {
            history.seated.extend((seat == taken).then_some(me));
            self.seated_count.store(history.seated.len(), Relaxed);
            history.granted = Instant::now();
            self.bias.store(me + seat, Release);
        }
    }
}

#[cold]
fn reentered() -> ! {
    panic!("polyrail was called from code that it runs under its lock, such as a strategy or a reduction")
}

impl<T> Guard<'_, T> {
    /// Whether this thread has had the lock to itself lately.
    #[inline]
    pub(crate) fn is_uncontended(&self) -> bool {
        self.seat.is_some()
    }

    /// Unlocks and gives up the bias, which spares the next thread its barrier.
    #[inline]
    pub(crate) fn surrender(self) {
        if self.seat.is_some() {
            self.lock.bias.store(0, Release);
        }
        self.unlock();
    }

    /// Unlocks. Unlike dropping the guard, this is allowed while the thread is panicking.
    #[inline(always)]
    pub(crate) fn unlock(self) {
        std::mem::ManuallyDrop::new(self).release_lock();
    }

    #[inline(always)]
    fn release_lock(&mut self) {
        match self.seat {
            Some(seat) => seat.store(0, Release),
            None => self.lock.unlock_mutex(),
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        abort_if_panicking();
        self.release_lock();
    }
}

#[cold]
fn abort_if_panicking() {
    if std::thread::panicking() {
        eprintln!("polyrail: aborting, since a panic inside the engine or a transport has left buffers in use");
        std::process::abort();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[cfg(loom)]
    #[test]
    fn loom_finds_no_race_as_the_bias_changes_hands() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            let lock = Arc::new(BiasedLock::new(0, |_| ()));
            let add = |lock: Arc<BiasedLock<u32>>| move || (0..2).for_each(|_| *lock.lock() += 1);
            *lock.lock() += 1;
            let other = loom::thread::spawn(add(lock.clone()));
            lock.lock().surrender();
            add(lock.clone())();
            other.join().unwrap();
            assert_eq!(*lock.lock(), 5);
        });
    }

    /// Locks until this thread has the bias.
    #[cfg(not(loom))]
    fn lock_with_bias<T>(lock: &BiasedLock<T>) -> Guard<'_, T> {
        let attempts = std::iter::repeat_with(|| lock.lock()).take(100_000_000);
        attempts.into_iter().find(Guard::is_uncontended).expect("the bias is never granted")
    }

    /// Every increment is made under the bias, which the other thread is trying to withdraw.
    #[cfg(not(loom))]
    #[test]
    fn no_increment_is_lost_as_the_bias_changes_hands() {
        const ROUNDS: u64 = 20;
        crate::enable_bias();
        let lock = Arc::new(BiasedLock::new(0u64, |_| ()));
        for _ in 0..ROUNDS {
            let mut biased = lock_with_bias(&lock);
            let before = *biased;
            std::thread::scope(|scope| {
                scope.spawn(|| *lock.lock() += 1);
                while lock.bias.load(Relaxed) != 0 {
                    std::thread::yield_now();
                }
                std::thread::sleep(Duration::from_millis(1));
                *biased = before + 1;
                biased.unlock();
            });
        }
        assert_eq!(*lock.lock(), 2 * ROUNDS);
    }

    #[cfg(not(loom))]
    #[test]
    fn locking_twice_panics_instead_of_hanging() {
        let lock_again =
            |lock: &BiasedLock<()>| polyrail_link::unwind::catch_panic(|| lock.lock().unlock()).unwrap_err();
        crate::enable_bias();
        let lock = Arc::new(BiasedLock::new((), |_| ()));
        let guard = lock.lock();
        assert!(lock_again(&lock).contains("under its lock"));
        guard.unlock();
        let guard = lock_with_bias(&lock);
        assert!(lock_again(&lock).contains("under its lock"));
        std::thread::scope(|scope| {
            scope.spawn(|| lock.lock().unlock());
            while lock.bias.load(Relaxed) != 0 {
                std::thread::yield_now();
            }
            assert!(lock_again(&lock).contains("under its lock"));
            guard.unlock();
        });
    }
}
