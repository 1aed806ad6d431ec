//! faer's sequential kernels, on square column-major tiles.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::triangular::BlockStructure::{Rectangular, TriangularLower};
use faer::linalg::matmul::{matmul, triangular};
use faer::linalg::triangular_solve::solve_lower_triangular_in_place;
use faer::{Accum, MatMut, MatRef, Par};
use polyrail::{Error, Result};

fn view(tile: &[f64]) -> MatRef<'_, f64> {
    let side = tile.len().isqrt();
    MatRef::from_column_major_slice(tile, side, side)
}

fn view_mut(tile: &mut [f64]) -> MatMut<'_, f64> {
    let side = tile.len().isqrt();
    MatMut::from_column_major_slice_mut(tile, side, side)
}

/// POTRF: the lower triangle of `a` becomes its factor.
pub(crate) fn factor(a: &mut [f64]) -> Result<()> {
    let a = view_mut(a);
    let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f64>(a.nrows(), Par::Seq, Default::default()));
    let factored = cholesky_in_place(a, Default::default(), Par::Seq, MemStack::new(&mut scratch), Default::default());
    factored.map(drop).map_err(|_| Error::invalid("the matrix is not positive definite"))
}

/// TRSM: `b = b L⁻ᵀ`.
pub(crate) fn solve(l: &[f64], b: &mut [f64]) {
    solve_lower_triangular_in_place(view(l), view_mut(b).transpose_mut(), Par::Seq);
}

/// SYRK: `c -= a aᵀ`, in the lower triangle.
pub(crate) fn square(a: &[f64], c: &mut [f64]) {
    let (a, c) = (view(a), view_mut(c));
    triangular::matmul(c, TriangularLower, Accum::Add, a, Rectangular, a.transpose(), Rectangular, -1.0, Par::Seq);
}

/// GEMM: `c -= a bᵀ`.
pub(crate) fn update(a: &[f64], b: &[f64], c: &mut [f64]) {
    matmul(view_mut(c), Accum::Add, view(a), view(b).transpose(), -1.0, Par::Seq);
}
