//! Ways to combine two elements into one.
//!
//! The built-in reductions work on the primitive numbers and, element by element, on arrays of them. Any
//! `Fn(T, T) -> T` is a reduction too.

use std::fmt;

use bytemuck::{Pod, Zeroable};

/// An associative operation on `T`.
///
/// It runs under the engine's lock, on whichever thread polls, so it must not call polyrail. A panic in it fails the
/// collective.
pub trait Reduction<T>: Send + Sync {
    /// Whether the operands may be swapped. If not, they are combined in rank order.
    const COMMUTATIVE: bool = false;

    /// Lets ranks notice that they have named different built-in reductions, or disagree on whether it is of floats.
    #[doc(hidden)]
    const IDENTITY: u8 = 0;

    /// `left` stands for lower ranks than `right`.
    fn combine(&self, left: T, right: T) -> T;
}

impl<T, F: Fn(T, T) -> T + Send + Sync> Reduction<T> for F {
    #[inline]
    fn combine(&self, left: T, right: T) -> T {
        self(left, right)
    }
}

/// A closure whose operands may be swapped, which allows every algorithm.
#[derive(Clone, Copy, Debug)]
pub struct Commutative<F>(pub F);

impl<T, F: Fn(T, T) -> T + Send + Sync> Reduction<T> for Commutative<F> {
    const COMMUTATIVE: bool = true;

    #[inline]
    fn combine(&self, left: T, right: T) -> T {
        self.0(left, right)
    }
}

macro_rules! built_in {
    ($($(#[doc = $doc:literal])+ $name:ident;)+) => {
        enum Identity { $($name),+ }

        $(
            $(#[doc = $doc])+
            #[derive(Clone, Copy, Debug, Default)]
            pub struct $name;

            impl<T: Copy, const N: usize> Reduction<[T; N]> for $name where Self: Reduction<T> {
                const COMMUTATIVE: bool = true;
                const IDENTITY: u8 = <Self as Reduction<T>>::IDENTITY;

                #[inline]
                fn combine(&self, left: [T; N], right: [T; N]) -> [T; N] {
                    std::array::from_fn(|index| self.combine(left[index], right[index]))
                }
            }
        )+
    };
}

built_in! {
    /// Addition. Integers wrap.
    Sum;
    /// Multiplication. Integers wrap.
    Product;
    /// The least. A NaN loses to any number.
    Min;
    /// The greatest. A NaN loses to any number.
    Max;
    /// The least [`Located`] value, and among equals the lowest index. A NaN loses to any number.
    MinLocation;
    /// The greatest [`Located`] value, and among equals the lowest index. A NaN loses to any number.
    MaxLocation;
    /// The bits that all have.
    BitAnd;
    /// The bits that any has.
    BitOr;
    /// The bits that an odd number have.
    BitXor;
    /// 1 if neither operand is 0, else 0.
    LogicalAnd;
    /// 1 if either operand is not 0, else 0.
    LogicalOr;
    /// 1 if exactly one operand is not 0, else 0.
    LogicalXor;
}

/// Where the identities of each class of numbers begin.
const INTEGER: u8 = 1;
const FLOAT: u8 = 101;

macro_rules! implement {
    ($type:ty, $class:expr, |$left:ident, $right:ident| { $($name:ident => $result:expr,)+ }) => {$(
        impl Reduction<$type> for $name {
            const COMMUTATIVE: bool = true;
            const IDENTITY: u8 = Identity::$name as u8 + $class;

            #[inline]
            fn combine(&self, $left: $type, $right: $type) -> $type {
                $result
            }
        }
    )+};
}

macro_rules! numbers {
    ($type:ty, $class:expr) => {
        implement!($type, $class, |left, right| {
            Min => left.min(right),
            Max => left.max(right),
        });
        implement!(Located<$type>, $class, |left, right| {
            MinLocation => left.holder(right, Min.combine(left.value, right.value)),
            MaxLocation => left.holder(right, Max.combine(left.value, right.value)),
        });
    };
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        numbers!($type, INTEGER);
        implement!($type, INTEGER, |left, right| {
            Sum => left.wrapping_add(right),
            Product => left.wrapping_mul(right),
            BitAnd => left & right,
            BitOr => left | right,
            BitXor => left ^ right,
            LogicalAnd => ((left != 0) & (right != 0)).into(),
            LogicalOr => ((left != 0) | (right != 0)).into(),
            LogicalXor => ((left != 0) ^ (right != 0)).into(),
        });
    )+};
}

macro_rules! floats {
    ($($type:ty),+) => {$(
        numbers!($type, FLOAT);
        implement!($type, FLOAT, |left, right| {
            Sum => left + right,
            Product => left * right,
        });
    )+};
}

integers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
floats!(f32, f64);

/// A value and where it is, such as its rank or its row, for [`MinLocation`] and [`MaxLocation`].
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Located<T> {
    value: T,
    index: usize,
}

impl<T: Copy> Located<T> {
    /// `value`, which is at `index`.
    pub fn new(value: T, index: usize) -> Self {
        Self { value, index }
    }

    /// The value.
    pub fn value(self) -> T {
        self.value
    }

    /// Where it is.
    pub fn index(self) -> usize {
        self.index
    }
}

impl<T: Copy + PartialEq> Located<T> {
    /// The one that holds `best`, and if both or neither do, the one with the lower index.
    #[inline]
    fn holder(self, other: Self, best: T) -> Self {
        std::cmp::min_by_key(self, other, |located| (located.value() != best, located.index))
    }
}

impl<T: Copy + fmt::Debug> fmt::Debug for Located<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {}", self.value(), self.index())
    }
}
