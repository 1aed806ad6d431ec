//! Conjugate gradients on a sparse system: the five-point Laplacian of a square, in strips of rows.
//!
//! A product with the matrix needs one row from each neighbour, and a dot product is an all-reduce. At the end rank 0
//! gathers the solution, and checks its residual without the others.

use std::time::Instant;

use polyrail::reduction::Sum;
use polyrail::{Comm, Result};

const SIDE: usize = 128;
const TOLERANCE: f64 = 1e-10;

/// The right-hand side at one point of the square.
fn source(point: usize) -> f64 {
    (point % SIDE * (point / SIDE) % 7) as f64 - 2.5
}

/// The matrix times `x`, given the rows that lie above and below it.
fn product(above: &[f64], x: &[f64], below: &[f64]) -> Vec<f64> {
    let padded = [above, x, below].concat();
    let at = |point: usize| {
        let west = if point.is_multiple_of(SIDE) { 0.0 } else { padded[point - 1] };
        let east = if (point + 1).is_multiple_of(SIDE) { 0.0 } else { padded[point + 1] };
        4.0 * padded[point] - west - east - padded[point - SIDE] - padded[point + SIDE]
    };
    (SIDE..SIDE + x.len()).map(at).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// This rank's strip of the matrix times a vector that is spread over all.
fn distributed_product(strips: &Comm, x: &[f64]) -> Result<Vec<f64>> {
    let (up, down) = (strips.rank().checked_sub(1), Some(strips.rank() + 1).filter(|&rank| rank < strips.size()));
    let (mut above, mut below) = ([0.0; SIDE], [0.0; SIDE]);
    strips.send_recv(strips.to(up), &x[..SIDE], strips.from(down), &mut below)?;
    strips.send_recv(strips.to(down), &x[x.len() - SIDE..], strips.from(up), &mut above)?;
    Ok(product(&above, x, &below))
}

/// This rank's strip of the solution, and the iterations that it took.
fn solve(strips: &Comm) -> Result<(Vec<f64>, usize)> {
    let first_point = |rank: usize| rank * SIDE / strips.size() * SIDE;
    let mut residual: Vec<f64> = (first_point(strips.rank())..first_point(strips.rank() + 1)).map(source).collect();
    let (mut x, mut direction) = (vec![0.0; residual.len()], residual.clone());
    let mut squared = strips.all_reduce(dot(&residual, &residual), Sum)?;
    let (goal, mut iterations) = (squared * TOLERANCE.powi(2), 0);
    // Every rank gets the same bits from an all-reduce, so all leave the loop together.
    while squared > goal && iterations < SIDE * SIDE {
        let image = distributed_product(strips, &direction)?;
        let step = squared / strips.all_reduce(dot(&direction, &image), Sum)?;
        x.iter_mut().zip(&direction).for_each(|(x, direction)| *x += step * direction);
        residual.iter_mut().zip(&image).for_each(|(residual, image)| *residual -= step * image);
        let before = std::mem::replace(&mut squared, strips.all_reduce(dot(&residual, &residual), Sum)?);
        direction.iter_mut().zip(&residual).for_each(|(old, residual)| *old = residual + squared / before * *old);
        iterations += 1;
    }
    Ok((x, iterations))
}

fn main() -> Result<()> {
    let job = polyrail::launch(4)?;
    let (world, start) = (job.world(), Instant::now());
    // Ranks beyond the number of rows have nothing to do.
    if let Some(strips) = world.split((world.rank() < SIDE).then_some(0), 0)? {
        let (strip, iterations) = solve(&strips)?;
        let x = strips.gather_varying(0, strip)?.values;
        if strips.rank() == 0 {
            let b: Vec<f64> = (0..SIDE * SIDE).map(source).collect();
            let misses: Vec<f64> =
                product(&[0.0; SIDE], &x, &[0.0; SIDE]).iter().zip(&b).map(|(ax, b)| b - ax).collect();
            let residual = (dot(&misses, &misses) / dot(&b, &b)).sqrt();
            let (unknowns, ranks, time) = (x.len(), strips.size(), start.elapsed());
            println!(
                "{unknowns} unknowns on {ranks} ranks: {iterations} iterations in {time:.1?}, residual {residual:.1e}"
            );
            assert!(residual < 10.0 * TOLERANCE, "the solution does not solve the system");
        }
    }
    job.shutdown()
}
