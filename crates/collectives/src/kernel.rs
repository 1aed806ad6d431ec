//! A reduction with its type erased, over raw memory.

use bytemuck::Pod;
use polyrail_link::unwind::catch_panic;
use polyrail_link::{ErrorKind, Result, Span};

use crate::reduction::Reduction;

/// Elements that are loaded before any is stored, so that the loop vectorises although its ranges may be the same.
const LANES: usize = 16;

/// The loop of one reduction on one type.
#[derive(Clone, Copy, Debug)]
pub struct Apply(unsafe fn(*const (), *const u8, *const u8, Span));

impl Apply {
    /// The loop of `R` on `T`.
    #[inline]
    pub fn of<T: Pod, R: Reduction<T>>() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return Self(apply_with_avx2::<T, R>);
        }
        Self(apply::<T, R>)
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn apply_with_avx2<T: Pod, R: Reduction<T>>(
    reduction: *const (),
    left: *const u8,
    right: *const u8,
    into: Span,
) {
    // SAFETY: the caller's promise.
    unsafe { apply::<T, R>(reduction, left, right, into) }
}

/// Every rank runs this one loop whichever operand it holds, so that even the bits of a NaN come out the same.
#[inline(always)]
unsafe fn apply<T: Pod, R: Reduction<T>>(reduction: *const (), left: *const u8, right: *const u8, into: Span) {
    let (left, right, count) = (left.cast::<T>(), right.cast::<T>(), into.len() / size_of::<T>());
    let into = into.as_ptr().cast::<T>();
    let vectorised = if size_of::<T>() <= 8 { count / LANES * LANES } else { 0 };
    // SAFETY: the promises of `Kernel::new` and `Kernel::combine`, and any bytes are a `T`.
    unsafe {
        let reduction = &*reduction.cast::<R>();
        if const { size_of::<T>() <= 8 } {
            for at in (0..vectorised).step_by(LANES) {
                in_lanes(reduction, left.add(at), right.add(at), into.add(at));
            }
        }
        for at in vectorised..count {
            let result = reduction.combine(left.add(at).read_unaligned(), right.add(at).read_unaligned());
            into.add(at).write_unaligned(result);
        }
    }
}

#[inline(always)]
unsafe fn in_lanes<T: Pod, R: Reduction<T>>(reduction: &R, left: *const T, right: *const T, into: *mut T) {
    // SAFETY: each pointer has `LANES` elements.
    unsafe {
        let (mut lanes, right) =
            (left.cast::<[T; LANES]>().read_unaligned(), right.cast::<[T; LANES]>().read_unaligned());
        for lane in 0..LANES {
            lanes[lane] = reduction.combine(lanes[lane], right[lane]);
        }
        into.cast::<[T; LANES]>().write_unaligned(lanes);
    }
}

/// A reduction whose lifetime is tracked elsewhere.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    reduction: *const (),
    apply: Apply,
}

// SAFETY: reductions are `Sync`.
unsafe impl Send for Kernel {}

impl Kernel {
    /// # Safety
    ///
    /// `apply` was made for `R`, and `reduction` stays where it is for as long as the kernel is used.
    #[inline]
    pub unsafe fn new<R>(reduction: &R, apply: Apply) -> Self {
        Self { reduction: std::ptr::from_ref(reduction).cast(), apply }
    }

    /// Stores the reduction of two operands of the length of `into`, and catches a panic of the program's.
    ///
    /// # Safety
    ///
    /// The operands are initialised, `into` is writable, and nothing else uses them meanwhile.
    #[inline]
    pub(crate) unsafe fn combine(self, [left, right]: [Span; 2], into: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        let apply = || unsafe { (self.apply.0)(self.reduction, left.as_ptr(), right.as_ptr(), into) };
        catch_panic(apply).map_err(|message| describe_panic("a reduction", &message))
    }
}

#[cold]
pub(crate) fn describe_panic(what: &str, message: &str) -> polyrail_link::Error {
    ErrorKind::Panicked(format!("{what} panicked: {message}")).into()
}
