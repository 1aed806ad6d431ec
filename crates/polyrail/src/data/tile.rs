//! Rectangles that share one row-major array, and can each belong to a handle.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{DerefMut, Index, IndexMut};
use std::sync::Arc;

use bytemuck::Pod;
use polyrail_link::{Error, Span};

use super::value::Value;
use crate::Failure;
use crate::buffer::View;

/// Equal runs of bytes at a fixed distance, which is no less than their length.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub(super) first: Span,
    pub(super) count: usize,
    pub(super) stride: usize,
}

impl Rows {
    /// `count` rows of `len` bytes that fill `span`.
    #[inline]
    pub(super) fn filling(span: Span, count: usize, len: usize) -> Self {
        Self { first: Span::new(span.as_ptr(), len), count, stride: len }
    }

    #[inline]
    fn row(self, row: usize) -> Span {
        Span::new(self.first.as_ptr().wrapping_add(row * self.stride), self.first.len())
    }

    #[inline]
    pub(super) fn spans(self) -> impl Iterator<Item = Span> {
        (0..self.count).map(move |row| self.row(row))
    }

    pub(super) fn view(self) -> View<u8> {
        View::strided(self.first.as_ptr(), self.count, self.first.len(), self.stride)
    }
}

/// A tile of any element type.
pub(super) struct Area {
    pub(super) rows: Rows,
    pub(super) storage: Arc<Value>,
}

/// A rectangle of a row-major array, with the only access to its elements. `tile[row]` is a slice.
///
/// For a column-major array, read columns for rows throughout.
#[repr(transparent)]
pub struct Tile<T>(Area, PhantomData<Box<[T]>>);

impl<T: Pod> Tile<T> {
    const ELEMENT: usize = {
        assert!(size_of::<T>() > 0, "an element has at least one byte");
        size_of::<T>()
    };

    /// All of `storage`, in rows of `columns`.
    ///
    /// # Errors
    ///
    /// If the elements are not whole rows.
    pub fn new<B: DerefMut<Target = [T]> + Send + 'static>(storage: B, columns: usize) -> Result<Self, Failure<B>> {
        let value = Value::new(storage);
        let len = value.span.len() / Self::ELEMENT;
        if columns == 0 || len < columns || !len.is_multiple_of(columns) {
            let error = Error::invalid(format!("{len} elements are not rows of {columns}"));
            return Err(Failure { error, buffer: value.downcast().ok() });
        }
        let rows = Rows::filling(value.span, len / columns, columns * Self::ELEMENT);
        Ok(Self(Area { rows, storage: Arc::new(value) }, PhantomData))
    }

    /// The number of rows and of columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.0.rows.count, self.0.rows.first.len() / Self::ELEMENT)
    }

    /// The number of elements from the start of one row to the start of the next.
    pub fn stride(&self) -> usize {
        self.0.rows.stride / Self::ELEMENT
    }

    /// The first element, for a kernel that takes a leading dimension.
    pub fn as_ptr(&self) -> *const T {
        self.0.rows.first.as_ptr().cast()
    }

    /// The same, for writing.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.0.rows.first.as_ptr().cast()
    }

    /// Cuts it into rows of tiles with that many rows and columns. Those at the far edges may be smaller.
    ///
    /// # Panics
    ///
    /// If either number is 0.
    pub fn split(self, rows: usize, columns: usize) -> Vec<Vec<Self>> {
        assert!(rows > 0 && columns > 0, "a tile has at least one row and one column");
        let (whole, (height, width)) = (self.0.rows, self.shape());
        let tile = |top: usize, left: usize| {
            let first = whole.row(top).part(left * Self::ELEMENT, columns.min(width - left) * Self::ELEMENT);
            let rows = Rows { first, count: rows.min(height - top), ..whole };
            Self(Area { rows, storage: Arc::clone(&self.0.storage) }, PhantomData)
        };
        (0..height).step_by(rows).map(|top| (0..width).step_by(columns).map(|left| tile(top, left)).collect()).collect()
    }

    /// The whole storage, if it is a `B` and no other tile of it is left.
    pub fn into_storage<B: 'static>(self) -> Result<B, Self> {
        let Area { rows, storage } = self.0;
        let storage = Arc::try_unwrap(storage).and_then(|value| value.downcast().map_err(Arc::new));
        storage.map_err(|storage| Self(Area { rows, storage }, PhantomData))
    }

    #[inline]
    fn row(&self, row: usize) -> *mut [T] {
        let (rows, columns) = self.shape();
        assert!(row < rows, "row {row} is not within a tile's {rows} rows");
        std::ptr::slice_from_raw_parts_mut(self.0.rows.row(row).as_ptr().cast(), columns)
    }
}

impl<T: Pod> Index<usize> for Tile<T> {
    type Output = [T];

    #[inline]
    fn index(&self, row: usize) -> &[T] {
        // SAFETY: the row lies within the storage, which this tile keeps alive, and no other tile has it.
        unsafe { &*self.row(row) }
    }
}

impl<T: Pod> IndexMut<usize> for Tile<T> {
    #[inline]
    fn index_mut(&mut self, row: usize) -> &mut [T] {
        // SAFETY: as for `index`.
        unsafe { &mut *self.row(row) }
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Tile<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries((0..self.shape().0).map(|row| &self[row])).finish()
    }
}
