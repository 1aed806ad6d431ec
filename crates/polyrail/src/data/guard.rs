//! Blocking access to this rank's value of one handle.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use polyrail_data::{Mode, Use};
use polyrail_link::{Result, Span};

use super::handle::Registered;
use super::pending::Claim;
use super::{Data, Handle};

/// A turn on a handle.
struct Held<'h> {
    handle: &'h Registered,
    span: Span,
}

impl Registered {
    #[inline]
    fn hold(&self, mode: Mode) -> Result<Held<'_>> {
        let used = Use { handle: self.id, mode };
        let span = self.with(|store, _| store.try_hold(used)).map_or_else(|| self.wait_for_turn(used), Ok)?;
        Ok(Held { handle: self, span })
    }

    #[cold]
    fn wait_for_turn(&self, used: Use) -> Result<Span> {
        Ok(Claim::local(&self.flow, &[used])?.wait()?.into_hold())
    }

    fn let_go(&self, interrupted: bool) {
        self.with(|store, core| store.let_go(core, self.id, interrupted));
    }
}

impl<T: Data + ?Sized> Handle<T> {
    /// Waits for the writes and receives submitted so far, and lends this rank's value for reading.
    ///
    /// # Errors
    ///
    /// If the value is poisoned, or this rank has none.
    #[inline]
    pub fn read(&self) -> Result<ReadGuard<'_, T>> {
        self.raw.hold(Mode::Read).map(|held| ReadGuard(held, PhantomData))
    }

    /// Waits for all that was submitted so far, and lends this rank's value for writing. Errors as for
    /// [`read`](Self::read).
    ///
    /// After a write on the owner, the next task or fetch on another rank gets the new value, even if that rank has a
    /// cached copy. After a write to a cached copy, they fail on this rank until the handle is [flushed](Self::flush).
    #[inline]
    pub fn write(&self) -> Result<WriteGuard<'_, T>> {
        self.raw.hold(Mode::Write).map(|held| WriteGuard(held, PhantomData))
    }

    /// The same for a caller that replaces all of the value. A rank that has none gets a blank one, and poisoning ends.
    #[inline]
    pub fn overwrite(&self) -> Result<WriteGuard<'_, T>> {
        self.raw.hold(Mode::Overwrite).map(|held| WriteGuard(held, PhantomData))
    }
}

/// A value that is being read. Later writes and receives wait until this is dropped.
pub struct ReadGuard<'h, T: Data + ?Sized>(Held<'h>, PhantomData<&'h T>);

/// A value that is being written. All later uses wait until this is dropped. Dropped in a panic, it poisons the value.
pub struct WriteGuard<'h, T: Data + ?Sized>(Held<'h>, PhantomData<&'h mut T>);

macro_rules! guards {
    ($($guard:ident, interrupted: $interrupted:expr;)+) => {$(
        impl<T: Data + ?Sized> Deref for $guard<'_, T> {
            type Target = T;

            #[inline]
            fn deref(&self) -> &T {
                // SAFETY: the value is a `T`, and nothing else changes or frees it during this turn.
                unsafe { &*T::at(self.0.span) }
            }
        }

        impl<T: Data + ?Sized> Drop for $guard<'_, T> {
            #[inline]
            fn drop(&mut self) {
                self.0.handle.let_go($interrupted);
            }
        }

        impl<T: Data + fmt::Debug + ?Sized> fmt::Debug for $guard<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                (**self).fmt(f)
            }
        }
    )+};
}

guards! {
    ReadGuard, interrupted: false;
    WriteGuard, interrupted: std::thread::panicking();
}

impl<T: Data + ?Sized> DerefMut for WriteGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the value is a `T`, and nothing else reaches it during this turn.
        unsafe { &mut *T::at(self.0.span) }
    }
}
