//! The matrix, and the check of its factor.

use std::ops::Index;

use polyrail::Result;
use polyrail::data::{Flow, Handle};

/// The lower triangle of a symmetric matrix. `a[i][j]` is a column-major tile, for `j <= i`.
pub(crate) struct Matrix {
    rows: Vec<Vec<Handle<[f64]>>>,
    side: usize,
}

/// A dominant diagonal makes it positive definite.
fn element(row: usize, column: usize, order: usize) -> f64 {
    if row == column { order as f64 } else { 1.0 / (1 + row.abs_diff(column)) as f64 - 0.5 }
}

/// The row and the column of each element of a tile, in order.
fn positions(i: usize, j: usize, side: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..side).flat_map(move |column| (0..side).map(move |row| (i * side + row, j * side + column)))
}

impl Matrix {
    /// Deals the tiles to a grid of ranks that is as square as can be.
    pub(crate) fn new(flow: &Flow, tiles: usize, side: usize) -> Result<Self> {
        let ranks = flow.comm().size();
        let height = (1..=ranks.isqrt()).rfind(|&height| ranks.is_multiple_of(height)).unwrap_or(1);
        let (width, shape) = (ranks / height, flow.vector(side * side));
        let tile = |i: usize, j: usize| {
            shape.register_with((i * tiles + j) as u64, i % height * width + j % width, |tile| {
                for (value, (row, column)) in tile.iter_mut().zip(positions(i, j, side)) {
                    *value = element(row, column, tiles * side);
                }
            })
        };
        let rows = (0..tiles).map(|i| (0..=i).map(|j| tile(i, j)).collect()).collect::<Result<_>>()?;
        Ok(Self { rows, side })
    }

    pub(crate) fn tiles(&self) -> usize {
        self.rows.len()
    }

    /// On rank 0, `‖A x − L Lᵀ x‖ / ‖A x‖` for an `x` with no pattern, where the tiles now hold `L`.
    pub(crate) fn residual(&self, flow: &Flow) -> Result<Option<f64>> {
        flow.gather(0, self.rows.iter().flatten()).wait()?;
        if flow.comm().rank() != 0 {
            return Ok(None);
        }
        let order = self.tiles() * self.side;
        let x: Vec<f64> = (0..order).map(|index| (index as f64).sin() + 0.1).collect();
        let (mut half, mut whole) = (vec![0.0; order], vec![0.0; order]);
        self.for_lower_triangle(|row, column, l| half[column] += l * x[row])?;
        self.for_lower_triangle(|row, column, l| whole[row] += l * half[column])?;
        let (mut error, mut norm) = (0.0, 0.0);
        for (row, got) in whole.iter().enumerate() {
            let wanted: f64 = x.iter().enumerate().map(|(column, x)| element(row, column, order) * x).sum();
            (error, norm) = (error + (wanted - got).powi(2), norm + wanted * wanted);
        }
        Ok(Some((error / norm).sqrt()))
    }

    fn for_lower_triangle(&self, mut visit: impl FnMut(usize, usize, f64)) -> Result<()> {
        for (i, tiles) in self.rows.iter().enumerate() {
            for (j, tile) in tiles.iter().enumerate() {
                for (&value, (row, column)) in tile.read()?.iter().zip(positions(i, j, self.side)) {
                    if column <= row {
                        visit(row, column, value);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Index<usize> for Matrix {
    type Output = [Handle<[f64]>];

    fn index(&self, row: usize) -> &Self::Output {
        &self.rows[row]
    }
}
