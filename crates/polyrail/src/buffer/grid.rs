//! Rectangles of a row-major array, which can be split without copying.

use std::marker::PhantomData;
use std::ops::{Bound, Index, IndexMut, Range, RangeBounds};

use bytemuck::Pod;

use super::{RecvBuffer, SendBuffer, View};

/// Where a rectangle's elements are. It never overlaps itself.
#[derive(Debug)]
struct Rectangle<T> {
    start: *mut T,
    rows: usize,
    columns: usize,
    stride: usize,
}

impl<T> Clone for Rectangle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Rectangle<T> {}

// SAFETY: it is only an address. The grids' markers say what may cross threads.
unsafe impl<T> Send for Rectangle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Rectangle<T> {}

fn within(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    assert!(start <= end && end <= len, "{start}..{end} is not within a grid's {len} rows or columns");
    start..end
}

impl<T> Rectangle<T> {
    fn new(start: *mut T, len: usize, columns: usize) -> Self {
        assert!(columns > 0 && len.is_multiple_of(columns), "{len} elements are not rows of {columns}");
        Self { start, rows: len / columns, columns, stride: columns }
    }

    fn block(self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> Self {
        let (rows, columns) = (within(rows, self.rows), within(columns, self.columns));
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        Self { start, rows: rows.len(), columns: columns.len(), stride: self.stride }
    }

    #[inline]
    fn row(self, row: usize) -> *mut [T] {
        assert!(row < self.rows, "row {row} is not within a grid's {} rows", self.rows);
        std::ptr::slice_from_raw_parts_mut(self.start.wrapping_add(row * self.stride), self.columns)
    }

    fn view(self) -> View<T> {
        View::strided(self.start, self.rows, self.columns, self.stride)
    }
}

/// A rectangle that can be read and sent. `grid[row]` is a slice.
#[derive(Clone, Copy, Debug)]
pub struct Grid<'a, T>(Rectangle<T>, PhantomData<&'a [T]>);

/// A rectangle that can be written and received into. `grid[row]` is a slice.
#[derive(Debug)]
pub struct GridMut<'a, T>(Rectangle<T>, PhantomData<&'a mut [T]>);

/// A ghosted array in five parts, so that the ghosts can be received while the interior is read and sent.
///
/// The edges are as long as the interior's sides: they leave out the corners.
#[derive(Debug)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Halo<'a, T> {
    pub interior: GridMut<'a, T>,
    pub north: GridMut<'a, T>,
    pub south: GridMut<'a, T>,
    pub west: GridMut<'a, T>,
    pub east: GridMut<'a, T>,
}

impl<'a, T> Grid<'a, T> {
    /// All of `elements`, in rows of `columns`. Panics if they do not divide.
    pub fn new(elements: &'a [T], columns: usize) -> Self {
        Self(Rectangle::new(elements.as_ptr().cast_mut(), elements.len(), columns), PhantomData)
    }

    /// The number of rows and of columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.0.rows, self.0.columns)
    }

    /// Those rows and columns. Panics if they reach outside.
    pub fn block(&self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> Self {
        Self(self.0.block(rows, columns), PhantomData)
    }

    /// That row, as a grid.
    pub fn row(&self, row: usize) -> Self {
        self.block(row..=row, ..)
    }

    /// That column, as a grid.
    pub fn column(&self, column: usize) -> Self {
        self.block(.., column..=column)
    }
}

impl<'a, T> GridMut<'a, T> {
    /// All of `elements`, in rows of `columns`. Panics if they do not divide.
    pub fn new(elements: &'a mut [T], columns: usize) -> Self {
        Self(Rectangle::new(elements.as_mut_ptr(), elements.len(), columns), PhantomData)
    }

    /// The number of rows and of columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.0.rows, self.0.columns)
    }

    /// The same rectangle, for reading.
    pub fn into_shared(self) -> Grid<'a, T> {
        Grid(self.0, PhantomData)
    }

    /// The same rectangle, for a shorter time.
    pub fn reborrow(&mut self) -> GridMut<'_, T> {
        GridMut(self.0, PhantomData)
    }

    /// Those rows and columns. Panics if they reach outside.
    pub fn block(self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> Self {
        Self(self.0.block(rows, columns), PhantomData)
    }

    /// The rows before `row`, and the rest.
    pub fn split_rows(self, row: usize) -> (Self, Self) {
        (Self(self.0.block(..row, ..), PhantomData), self.block(row.., ..))
    }

    /// The columns before `column`, and the rest.
    pub fn split_columns(self, column: usize) -> (Self, Self) {
        (Self(self.0.block(.., ..column), PhantomData), self.block(.., column..))
    }

    /// Splits off ghosts of that width on all four sides. Panics if the grid is too small for them.
    pub fn halo(self, width: usize) -> Halo<'a, T> {
        let (rows, columns) = self.shape();
        assert!(width <= rows.min(columns) / 2, "a grid of {rows} by {columns} has no room for ghosts {width} wide");
        let (north, rest) = self.split_rows(width);
        let (middle, south) = rest.split_rows(rows - 2 * width);
        let (west, rest) = middle.split_columns(width);
        let (interior, east) = rest.split_columns(columns - 2 * width);
        let [north, south] = [north, south].map(|edge| edge.block(.., width..columns - width));
        Halo { interior, north, south, west, east }
    }
}

macro_rules! readable {
    ($($grid:ident),+) => {$(
        impl<T> Index<usize> for $grid<'_, T> {
            type Output = [T];

            #[inline]
            fn index(&self, row: usize) -> &[T] {
                // SAFETY: the row lies within the borrowed elements, and no other grid writes it.
                unsafe { &*self.0.row(row) }
            }
        }

        // SAFETY: the elements are borrowed for as long as the grid lives.
        unsafe impl<T: Pod> SendBuffer for $grid<'_, T> {
            type Element = T;

            fn view(&self) -> View<T> {
                self.0.view()
            }
        }
    )+};
}

readable!(Grid, GridMut);

impl<T> IndexMut<usize> for GridMut<'_, T> {
    #[inline]
    fn index_mut(&mut self, row: usize) -> &mut [T] {
        // SAFETY: the row lies within the borrowed elements, and no other grid has it.
        unsafe { &mut *self.0.row(row) }
    }
}

// SAFETY: the elements are borrowed for as long as the grid lives, and splitting never gives one to two grids.
unsafe impl<T: Pod> RecvBuffer for GridMut<'_, T> {
    type Element = T;
    const COUNTS: bool = false;

    fn view_mut(&mut self) -> View<T> {
        self.0.view()
    }
}
