//! Payloads too large for the oracle, which works element by element. These repeat one tile, and are compared by tiles.

use polyrail::bytemuck::{cast_slice_mut, pod_collect_to_vec};
use polyrail::reduction::Sum;
use polyrail::{Comm, Result};

use crate::case::{Case, case};
use crate::support::pattern;

/// Wide, since a build without optimisation reduces one element at a time.
type Word = u128;

/// A prime number of words, so that no piece that lands a power of two away looks right.
const TILE: usize = 8191;

pub(super) fn cases() -> Vec<Case> {
    vec![case!(some_mebibytes).ranks(2).once(), case!(beyond_4_gib).ranks(2).once().slow()]
}

fn tile(seed: usize) -> Vec<Word> {
    pod_collect_to_vec(pattern(seed, TILE * size_of::<Word>()))
}

fn fill(words: &mut [Word], tile: &[Word]) {
    words.chunks_mut(TILE).for_each(|words| words.copy_from_slice(&tile[..words.len()]));
}

/// Faulting in gibibytes by small pages takes longer than moving them.
fn prefer_huge_pages(words: &mut [Word]) {
    let (start, len) = (words.as_mut_ptr().cast::<u8>(), size_of_val(words));
    let skipped = start.align_offset(rustix::param::page_size()).min(len);
    // SAFETY: the range lies within `words`, and this advice changes no byte.
    unsafe { libc::madvise(start.add(skipped).cast(), len - skipped, libc::MADV_HUGEPAGE) };
}

#[track_caller]
fn assert_tiled(words: &[Word], tile: &[Word]) {
    assert_eq!(words.chunks(TILE).position(|words| !tile.starts_with(words)), None, "that tile is wrong");
}

/// The broadcast is of bytes, so that it has the most elements.
fn broadcast_and_all_reduce(comm: &Comm, len: usize) -> Result<()> {
    let (mut words, root) = (vec![0; len], comm.size() - 1);
    prefer_huge_pages(&mut words);
    fill(&mut words, &tile(comm.rank()));
    comm.all_reduce_in_place(&mut words, Sum)?;
    let add =
        |sums: Vec<Word>, more: Vec<Word>| sums.iter().zip(more).map(|(sum, more)| sum.wrapping_add(more)).collect();
    assert_tiled(&words, &(0..comm.size()).map(tile).fold(vec![0; TILE], add));

    if comm.rank() == root {
        fill(&mut words, &tile(root));
    }
    comm.broadcast(root, cast_slice_mut::<Word, u8>(&mut words))?;
    assert_tiled(&words, &tile(root));
    Ok(())
}

fn some_mebibytes(world: &Comm) -> Result<()> {
    const WORDS: usize = (3 << 20) / size_of::<Word>() + 1;
    let (rank, size) = (world.rank(), world.size());
    let block = WORDS / size;
    let (mut input, mut output) = (vec![0; size * block], vec![0; size * block]);
    input.chunks_mut(block).enumerate().for_each(|(to, words)| fill(words, &tile(rank * size + to)));
    world.all_to_all_into(&input, &mut output)?;
    output.chunks(block).enumerate().for_each(|(from, words)| assert_tiled(words, &tile(from * size + rank)));
    world.all_gather_into(&input[..block], &mut output)?;
    output.chunks(block).enumerate().for_each(|(from, words)| assert_tiled(words, &tile(from * size)));
    broadcast_and_all_reduce(world, WORDS)
}

/// On two ranks, which take 4 GiB each.
fn beyond_4_gib(world: &Comm) -> Result<()> {
    world.subset(&[0, 1])?.map_or(Ok(()), |pair| broadcast_and_all_reduce(&pair, (4 << 30) / size_of::<Word>() + 4099))
}
