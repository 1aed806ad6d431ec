//! The blocking collectives that return their result.

use std::slice::{from_mut, from_ref};

use bytemuck::Pod;
use polyrail_collectives::Root;
use polyrail_link::{ErrorKind, Result};

use super::Collective;
use crate::Comm;
use crate::reduction::{LogicalAnd, LogicalOr, Reduction};

/// Each entry gives a method of a blocking [`Collective`], and the same of [`Comm`].
macro_rules! values {
    ($(
        $(#[doc = $doc:literal])+
        fn $name:ident$(<$element:ident>)?($this:ident $(, $argument:ident: $type:ty)*) -> $result:ty $body:block
    )+) => {
        impl Collective<'_> {$(
            $(#[doc = $doc])+
            #[inline]
            pub fn $name$(<$element: Pod>)?($this $(, $argument: $type)*) -> Result<$result> $body
        )+}

        impl Comm {$(
            $(#[doc = $doc])+
            #[inline]
            pub fn $name$(<$element: Pod>)?(&self $(, $argument: $type)*) -> Result<$result> {
                self.tagged(0).$name($($argument),*)
            }
        )+}
    };
}

impl Comm {
    pub(super) fn is_root(&self, root: Root) -> bool {
        root == Root::Me || (root == Root::Rank(self.rank()) && self.remote_size().is_none())
    }
}

values! {
    /// The root's `value`. The others' is not used.
    fn broadcast_value<T>(self, root: impl Into<Root>, value: T) -> T {
        let mut value = value;
        self.broadcast(root, from_mut(&mut value)).map(|()| value)
    }

    /// Makes everyone's `values` a copy of the root's, whatever their length was.
    fn broadcast_vec<T>(self, root: impl Into<Root>, values: &mut Vec<T>) -> () {
        let root = root.into();
        let len = self.broadcast_value(root, values.len())?;
        if values.try_reserve_exact(len.saturating_sub(values.len())).is_err() {
            let error = ErrorKind::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) }.into();
            self.comm.resign(&error);
            return Err(error);
        }
        values.resize(len, T::zeroed());
        self.broadcast(root, values)
    }

    /// On the root, every rank's `value`.
    fn gather<T>(self, root: impl Into<Root>, value: T) -> Option<Vec<T>> {
        let root = root.into();
        let mut values = self.comm.is_root(root).then(|| vec![value; self.comm.0.peers.size()]);
        self.gather_into(root, from_ref(&value), values.as_deref_mut().unwrap_or_default()).map(|()| values)
    }

    /// This rank's one of the root's `values`. The others' are not used. The root's group of an inter-communicator gets
    /// zeros.
    fn scatter<T>(self, root: impl Into<Root>, values: &[T]) -> T {
        let mut value = T::zeroed();
        self.scatter_into(root, values, from_mut(&mut value)).map(|()| value)
    }

    /// Every rank's `value`.
    fn all_gather<T>(self, value: T) -> Vec<T> {
        let mut values = vec![value; self.comm.0.peers.size()];
        self.all_gather_into(from_ref(&value), &mut values).map(|()| values)
    }

    /// Sends each rank one of `values`, and returns the one from each.
    fn all_to_all<T>(self, values: &[T]) -> Vec<T> {
        let mut theirs = vec![T::zeroed(); values.len()];
        self.all_to_all_into(values, &mut theirs).map(|()| theirs)
    }

    /// On the root, the reduction of every rank's `value`.
    fn reduce<T>(self, root: impl Into<Root>, value: T, reduction: impl Reduction<T>) -> Option<T> {
        let (root, mut result) = (root.into(), value);
        self.reduce_into(root, from_ref(&value), from_mut(&mut result), reduction)?;
        Ok(self.comm.is_root(root).then_some(result))
    }

    /// The reduction of every rank's `value`. All get the same bits.
    fn all_reduce<T>(self, value: T, reduction: impl Reduction<T>) -> T {
        let mut result = value;
        self.all_reduce_into(from_ref(&value), from_mut(&mut result), reduction).map(|()| result)
    }

    /// Whether `holds` is true on every rank.
    fn all(self, holds: bool) -> bool {
        Ok(self.all_reduce(u8::from(holds), LogicalAnd)? != 0)
    }

    /// Whether `holds` is true on any rank.
    fn any(self, holds: bool) -> bool {
        Ok(self.all_reduce(u8::from(holds), LogicalOr)? != 0)
    }

    /// The reduction of the values that all ranks have for this one.
    fn reduce_scatter<T>(self, values: &[T], reduction: impl Reduction<T>) -> T {
        let mut result = T::zeroed();
        self.reduce_scatter_into(values, from_mut(&mut result), reduction).map(|()| result)
    }

    /// The reduction of the values of the ranks up to this one, itself included.
    fn scan<T>(self, value: T, reduction: impl Reduction<T>) -> T {
        let mut value = value;
        self.scan_in_place(from_mut(&mut value), reduction).map(|()| value)
    }

    /// The reduction of the values of the ranks before this one. `None` on rank 0.
    fn exclusive_scan<T>(self, value: T, reduction: impl Reduction<T>) -> Option<T> {
        let mut value = value;
        self.exclusive_scan_in_place(from_mut(&mut value), reduction)?;
        Ok((self.comm.rank() > 0).then_some(value))
    }
}
