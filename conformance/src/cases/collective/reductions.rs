//! The built-in reductions, and the bits of floating-point results.

use std::fmt::Debug;

use polyrail::collective::{Algorithm, Operation};
use polyrail::reduction::*;
use polyrail::{Comm, Pod, Result};

use crate::case::{Case, case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(built_in).once(),
        case!(with_location).once(),
        case!(elements_larger_than_a_chunk).once(),
        case!(floats_have_the_same_bits_everywhere).once(),
    ]
}

/// Enough elements for the vectorised loop, and some for its tail.
fn agrees<T: Pod + PartialEq + Debug>(
    world: &Comm,
    value: impl Fn(usize) -> T,
    reduction: impl Reduction<T>,
    serial: impl Fn(T, T) -> T,
) -> Result<()> {
    let element = |rank: usize, index: usize| value((rank + 3) * (index + 1) % 7);
    let mut values = Vec::from_iter((0..37).map(|index| element(world.rank(), index)));
    world.all_reduce_in_place(&mut values, reduction)?;
    let expected = (0..37).filter_map(|index| (0..world.size()).map(|rank| element(rank, index)).reduce(&serial));
    assert_eq!(values, Vec::from_iter(expected));
    Ok(())
}

fn elements_larger_than_a_chunk(world: &Comm) -> Result<()> {
    const WORDS: usize = 4096;
    let (size, words) = (world.size(), 2 * world.size() * WORDS);
    for algorithm in [Algorithm::Blocks, Algorithm::Ring, Algorithm::Staged] {
        let comm = world.duplicate_with(world.tuning().algorithm(Operation::AllReduce, algorithm))?;
        let mut values = Vec::from_iter(world.rank()..world.rank() + words);
        comm.all_reduce_in_place(values.as_chunks_mut::<WORDS>().0, Sum)?;
        assert!(values.into_iter().eq((0..words).map(|index| size * index + size * (size - 1) / 2)), "by {algorithm}");
    }
    Ok(())
}

fn built_in(world: &Comm) -> Result<()> {
    agrees(world, |n| n as u8 * 40, Sum, u8::wrapping_add)?;
    agrees(world, |n| n as f32 - 2.0, Sum, |a, b| a + b)?;
    agrees(world, |n| n as i128 - 3, Product, i128::wrapping_mul)?;
    agrees(world, |n| [0.5, 2.0, -1.0][n % 3], Product, |a: f64, b| a * b)?;
    agrees(world, |n| n as i16 - 3, Min, Ord::min)?;
    agrees(world, |n| n as f64, Max, f64::max)?;
    agrees(world, |n| !(1u32 << n), BitAnd, |a, b| a & b)?;
    agrees(world, |n| n as u64, BitOr, |a, b| a | b)?;
    agrees(world, |n| n as isize, BitXor, |a, b| a ^ b)?;
    agrees(world, |n| n as i8, LogicalAnd, |a, b| (a != 0 && b != 0).into())?;
    agrees(world, |n| n as u16 / 5, LogicalOr, |a, b| (a != 0 || b != 0).into())?;
    agrees(world, |n| n as i32 / 2, LogicalXor, |a, b| ((a == 0) != (b == 0)).into())?;
    agrees(world, |n| [n as u8; 3], Commutative(Ord::max), Ord::max)
}

fn with_location(world: &Comm) -> Result<()> {
    let (rank, last) = (world.rank(), world.size() - 1);
    let highest = world.all_reduce(Located::new(rank.min(2) as u8, rank), MaxLocation)?;
    assert_eq!((highest.value(), highest.index()), (last.min(2) as u8, last.min(2)));
    let lowest = world.all_reduce(Located::new(if rank < last.min(1) { f32::NAN } else { -1.0 }, rank), MinLocation)?;
    assert_eq!(lowest, Located::new(-1.0, last.min(1)));
    Ok(())
}

fn floats_have_the_same_bits_everywhere(world: &Comm) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(world.rank() as u64);
    let mut input = Vec::from_iter((0..1500).map(|_| (random.f64() - 0.5) * 10f64.powi(random.i32(-8..8))));
    input[0] = f64::from_bits(f64::NAN.to_bits() + world.rank() as u64);
    for &algorithm in Operation::AllReduce.algorithms() {
        let comm = world.duplicate_with(world.tuning().algorithm(Operation::AllReduce, algorithm))?;
        let (mut first, mut second) = (input.clone(), input.clone());
        comm.all_reduce_into(&input, &mut first, Sum)?;
        comm.all_reduce_in_place(&mut second, Sum)?;
        world.broadcast(0, &mut second)?;
        let bits = |values: Vec<f64>| Vec::from_iter(values.into_iter().map(f64::to_bits));
        assert!(bits(first) == bits(second), "{algorithm} gave other bits here than on rank 0 a second time");
    }
    Ok(())
}
