//! How a task names its handles, and what it gets for them.

use std::marker::PhantomData;

use polyrail_data::{Mode, Use};
use polyrail_link::Span;

use self::sealed::{List, Sealed};
use super::{Data, Flow, Handle};

/// The handles of a task: a [`Read`], [`Write`], [`Overwrite`] or [`Reduce`], or a tuple or a `Vec` of such.
pub trait Accesses: Sealed {
    /// What they lend.
    type Loan: Loan;

    #[doc(hidden)]
    fn list(&self, list: &mut List<'_>) -> Self::Loan;
}

/// What a task gets: references in the same arrangement as its [`Accesses`].
pub trait Loan: Sealed + Clone + Send + 'static {
    /// The references.
    type Data<'a>;

    /// # Safety
    ///
    /// The spans are those of the handles that were listed, in order, and have been granted for `'a`.
    #[doc(hidden)]
    unsafe fn bind<'a>(&self, spans: &mut &[Span]) -> Self::Data<'a>;
}

pub(super) mod sealed {
    use polyrail_data::Use;
    use smallvec::SmallVec;

    pub trait Sealed {}

    pub struct List<'f> {
        pub(crate) flow: &'f super::Flow,
        pub(crate) uses: polyrail_link::Result<SmallVec<[Use; 4]>>,
    }
}

impl<'f> List<'f> {
    pub(super) fn new(flow: &'f Flow) -> Self {
        Self { flow, uses: Ok(Default::default()) }
    }

    fn add(&mut self, handle: &super::handle::Registered, mode: Mode) {
        match (handle.check_flow(self.flow), &mut self.uses) {
            (Ok(()), Ok(uses)) => uses.push(Use { handle: handle.id, mode }),
            (Err(error), _) => self.uses = Err(error),
            (Ok(()), Err(_)) => {}
        }
    }
}

macro_rules! loans {
    ($($(#[$doc:meta])* $loan:ident $($mutability:ident)?;)+) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $loan<T: ?Sized>(PhantomData<fn(&T) -> &T>);

        impl<T: ?Sized> Clone for $loan<T> {
            fn clone(&self) -> Self {
                Self(PhantomData)
            }
        }

        impl<T: Data + ?Sized> Sealed for $loan<T> {}

        impl<T: Data + ?Sized> Loan for $loan<T> {
            type Data<'a> = &'a $($mutability)? T;

            #[inline]
            unsafe fn bind<'a>(&self, spans: &mut &[Span]) -> Self::Data<'a> {
                let span = *spans.split_off_first().expect("each handle has a span");
                // SAFETY: the caller's promise. A handle that is changed is listed only once.
                unsafe { &$($mutability)? *T::at(span) }
            }
        }
    )+};
}

loans! {
    /// The loan of a `&T`.
    Reading;
    /// The loan of a `&mut T`.
    Writing mut;
}

macro_rules! modes {
    ($($(#[$doc:meta])* $mode:ident => $loan:ident;)+) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $mode<'h, T: Data + ?Sized>(pub &'h Handle<T>);

        impl<T: Data + ?Sized> Sealed for $mode<'_, T> {}

        impl<T: Data + ?Sized> Accesses for $mode<'_, T> {
            type Loan = $loan<T>;

            #[inline]
            fn list(&self, list: &mut List<'_>) -> Self::Loan {
                list.add(&self.0.raw, Mode::$mode);
                $loan(PhantomData)
            }
        }
    )+};
}

modes! {
    /// Reads the value, as a `&T`.
    Read => Reading;
    /// Reads and changes the value, as a `&mut T`.
    Write => Writing;
    /// Replaces all of the value, as a `&mut T`. The old one is not fetched, so what it holds at first is unspecified.
    Overwrite => Writing;
    /// Adds to this rank's private contribution, as a `&mut T` that starts as the
    /// [identity](super::Shape::reduction).
    Reduce => Writing;
}

impl<A: Sealed> Sealed for Vec<A> {}

impl<A: Accesses> Accesses for Vec<A> {
    type Loan = Vec<A::Loan>;

    fn list(&self, list: &mut List<'_>) -> Self::Loan {
        self.iter().map(|access| access.list(list)).collect()
    }
}

impl<L: Loan> Loan for Vec<L> {
    type Data<'a> = Vec<L::Data<'a>>;

    unsafe fn bind<'a>(&self, spans: &mut &[Span]) -> Self::Data<'a> {
        // SAFETY: the caller's promise, in the order of listing.
        self.iter().map(|loan| unsafe { loan.bind(spans) }).collect()
    }
}

macro_rules! tuples {
    ($(($($part:ident $index:tt),+))+) => {$(
        impl<$($part: Sealed),+> Sealed for ($($part,)+) {}

        impl<$($part: Accesses),+> Accesses for ($($part,)+) {
            type Loan = ($($part::Loan,)+);

            #[inline]
            fn list(&self, list: &mut List<'_>) -> Self::Loan {
                ($(self.$index.list(list),)+)
            }
        }

        impl<$($part: Loan),+> Loan for ($($part,)+) {
            type Data<'a> = ($($part::Data<'a>,)+);

            #[inline]
            unsafe fn bind<'a>(&self, spans: &mut &[Span]) -> Self::Data<'a> {
                // SAFETY: the caller's promise, in the order of listing.
                unsafe { ($(self.$index.bind(spans),)+) }
            }
        }
    )+};
}

tuples! {
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
