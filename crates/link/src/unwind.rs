//! Calling the program's own code from places that a panic must not unwind through.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `action`, and returns the message of its panic instead of unwinding.
#[inline(always)]
pub fn catch_panic<T>(action: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(action)).map_err(into_message)
}

#[cold]
fn into_message(payload: Box<dyn Any + Send>) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str).or_else(|| payload.downcast_ref().copied());
    let message = text.unwrap_or("no message").to_owned();
    // The payload is the program's value too, and its destructor may panic in turn.
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
    message
}

#[cfg(test)]
mod tests {
    use std::panic::resume_unwind;

    use super::*;

    #[test]
    fn payload_that_panics_when_dropped_does_not_unwind() {
        struct PanicOnDrop;
        impl Drop for PanicOnDrop {
            fn drop(&mut self) {
                resume_unwind(Box::new(PanicOnDrop));
            }
        }
        assert_eq!(catch_panic::<()>(|| resume_unwind(Box::new(PanicOnDrop))), Err("no message".into()));
        assert_eq!(catch_panic::<()>(|| resume_unwind(Box::new("cause"))), Err("cause".into()));
    }
}
