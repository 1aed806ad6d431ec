//! Calling the program's code, and dropping its values, from under the engine's lock.
//!
//! No panic may unwind out of the lock, and no destructor may run under it, since a destructor may call polyrail.

use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use polyrail_link::unwind::catch_panic;
use polyrail_link::{ErrorKind, Result};
use polyrail_progress::Waiter;

use super::value::Value;
use crate::engine::{Core, Driver};

/// Runs the program's code, and turns its panic into an error.
pub(super) fn guarded<T>(what: &str, code: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(code).unwrap_or_else(|message| Err(ErrorKind::Panicked(format!("{what} panicked: {message}")).into()))
}

/// Runs the program's code where no operation is left to fail, and logs its panic.
pub(super) fn log_panic(what: &str, code: impl FnOnce()) {
    if let Err(cause) = catch_panic(code) {
        polyrail_link::log!(ERROR, cause, "{what} panicked");
    }
}

/// Has the thread that releases the lock run `action`, which must not panic. Unlike a callback, it waits for no other.
pub(super) fn after_unlocking<F: FnOnce() + Send + 'static>(core: &mut Core, action: F) {
    struct DeferredAction<F>(Mutex<Option<F>>);

    impl<F: FnOnce()> Wake for DeferredAction<F> {
        fn wake(self: Arc<Self>) {
            let action = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
            action.into_iter().for_each(|action| action());
        }
    }

    core.wakers().push(Arc::new(DeferredAction(Mutex::new(Some(action)))).into());
}

pub(super) fn drop_after_unlocking<T: Send + 'static>(core: &mut Core, value: T) {
    if std::mem::needs_drop::<T>() {
        after_unlocking(core, move || log_panic("a destructor", || drop(value)));
    }
}

/// Frees a handle's value: at once if that runs none of the program's code.
#[inline]
pub(super) fn free_value(core: &mut Core, value: Option<Value>) {
    if let Some(value) = value.filter(Value::has_user_destructor) {
        drop_after_unlocking(core, value);
    }
}

/// One poll of a future that waits until `check` returns a value. If `check` gets a waker and has no value, it takes it.
///
/// The waker is cloned before the lock is taken, so a panic in its `clone` unwinds to the caller and changes nothing.
pub(super) fn poll_with_waker<T>(
    driver: &Driver,
    waiter: &mut Waiter,
    context: &mut Context<'_>,
    mut check: impl FnMut(&mut Core, &mut Option<Waker>) -> Option<T>,
) -> Poll<T> {
    let mut clone = Some(context.waker().clone());
    let poll = driver.poll_wait(waiter, context, |core, waker| match waker {
        Some(_) => check(core, &mut clone),
        None => check(core, &mut None),
    });
    log_panic("a waker's destructor", || drop(clone));
    poll
}
