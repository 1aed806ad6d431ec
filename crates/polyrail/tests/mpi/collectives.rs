//! The same random inputs through polyrail's collectives and through the MPI library's own.

use std::ffi::{c_int, c_void};

use polyrail::collective::Blocks;
use polyrail::mpi::topology::Color;
use polyrail::mpi::traits::*;
use polyrail::mpi::{self, Threading, ffi};
use polyrail::reduction::{Max, Sum};
use polyrail::{Comm, Job, Result, Root};

use super::on_ranks;

/// One communicator in both libraries.
struct Twins<'a> {
    ours: &'a Comm,
    theirs: ffi::MPI_Comm,
    random: fastrand::Rng,
}

/// MPI's counts and displacements.
fn layout(counts: &[usize]) -> (Vec<c_int>, Vec<c_int>) {
    usize::ranges(counts).into_iter().map(|block| (block.len() as c_int, block.start as c_int)).unzip()
}

impl Twins<'_> {
    /// Gives both sides one random input and one random output of these lengths, and compares what they make of it.
    #[track_caller]
    fn compare(
        &mut self,
        [input, output]: [usize; 2],
        ours: impl FnOnce(&[i64], &mut [i64]) -> Result<()>,
        theirs: impl FnOnce(*const c_void, *mut c_void) -> c_int,
    ) {
        // One more, so that no two buffers have one address.
        let mut draw = |len| Vec::from_iter((0..=len).map(|_| self.random.i64(-1 << 40..1 << 40)));
        let (operands, mut got) = (draw(input), draw(output));
        let mut expected = got.clone();
        ours(&operands[..input], &mut got[..output]).unwrap();
        assert_eq!(theirs(operands.as_ptr().cast(), expected.as_mut_ptr().cast()), 0);
        assert!(got == expected, "the results differ for {input} elements on {:?}", self.ours);
    }

    /// # Safety
    ///
    /// `theirs` is a live communicator with the ranks of `ours`.
    unsafe fn compare_all(&mut self, len: usize, roots: &[Root]) {
        let (comm, raw, n, me) = (self.ours, self.theirs, len as c_int, self.ours.world_rank());
        let (peers, size) = (comm.world_ranks().count(), comm.size());
        let count = |from: usize, to: usize| len * ((from + 2 * to) % 3);
        let each = |count: &dyn Fn(usize) -> usize| Vec::from_iter(comm.world_ranks().map(count));
        let (parts, sent, received) =
            (each(&|peer| count(peer, 0)), each(&|peer| count(me, peer)), each(&|peer| count(peer, me)));
        let (own, all, total) = (count(me, 0), parts.iter().sum(), len * peers * size);
        let ((counts, starts), (out, out_starts), (inn, in_starts)) =
            (layout(&parts), layout(&sent), layout(&received));
        let (counts, starts) = (counts.as_ptr(), starts.as_ptr());
        // SAFETY: each call is given the lengths of the buffers that `compare` makes for it.
        unsafe {
            let (word, sum, max) = (ffi::RSMPI_INT64_T, ffi::RSMPI_SUM, ffi::RSMPI_MAX);
            for &root in roots {
                let at = match root {
                    Root::Rank(rank) => rank as c_int,
                    Root::Me => ffi::MPI_ROOT as c_int,
                    Root::Sibling => ffi::RSMPI_PROC_NULL,
                };
                self.compare([0, len], |_, o| comm.broadcast(root, o), |_, o| ffi::MPI_Bcast(o, n, word, at, raw));
                self.compare(
                    [len, len],
                    |i, o| comm.reduce_into(root, i, o, Max),
                    |i, o| ffi::MPI_Reduce(i, o, n, word, max, at, raw),
                );
                self.compare(
                    [len, len * peers],
                    |i, o| comm.gather_into(root, i, o),
                    |i, o| ffi::MPI_Gather(i, n, word, o, n, word, at, raw),
                );
                self.compare(
                    [len * peers, len],
                    |i, o| comm.scatter_into(root, i, o),
                    |i, o| ffi::MPI_Scatter(i, n, word, o, n, word, at, raw),
                );
                self.compare(
                    [own, all],
                    |i, o| comm.gather_varying_into(root, i, o, &parts),
                    |i, o| ffi::MPI_Gatherv(i, own as c_int, word, o, counts, starts, word, at, raw),
                );
                self.compare(
                    [all, own],
                    |i, o| comm.scatter_varying_into(root, i, &parts, o),
                    |i, o| ffi::MPI_Scatterv(i, counts, starts, word, o, own as c_int, word, at, raw),
                );
            }
            self.compare(
                [len, len],
                |i, o| comm.all_reduce_into(i, o, Sum),
                |i, o| ffi::MPI_Allreduce(i, o, n, word, sum, raw),
            );
            self.compare(
                [len, len * peers],
                |i, o| comm.all_gather_into(i, o),
                |i, o| ffi::MPI_Allgather(i, n, word, o, n, word, raw),
            );
            self.compare(
                [own, all],
                |i, o| comm.all_gather_varying_into(i, o, &parts),
                |i, o| ffi::MPI_Allgatherv(i, own as c_int, word, o, counts, starts, word, raw),
            );
            self.compare(
                [len * peers; 2],
                |i, o| comm.all_to_all_into(i, o),
                |i, o| ffi::MPI_Alltoall(i, n, word, o, n, word, raw),
            );
            self.compare(
                [sent.iter().sum(), received.iter().sum()],
                |i, o| comm.all_to_all_varying_into(i, &sent, o, &received),
                |i, o| {
                    ffi::MPI_Alltoallv(
                        i,
                        out.as_ptr(),
                        out_starts.as_ptr(),
                        word,
                        o,
                        inn.as_ptr(),
                        in_starts.as_ptr(),
                        word,
                        raw,
                    )
                },
            );
            let shares = vec![(total / size) as c_int; size];
            self.compare(
                [total, total / size],
                |i, o| comm.reduce_scatter_into(i, o, Sum),
                |i, o| ffi::MPI_Reduce_scatter(i, o, shares.as_ptr(), word, sum, raw),
            );
            if comm.remote_size().is_none() {
                self.compare(
                    [len, len],
                    |i, o| comm.scan_into(i, o, Sum),
                    |i, o| ffi::MPI_Scan(i, o, n, word, sum, raw),
                );
                // MPI leaves the result of rank 0 undefined.
                let mut ignored = vec![0i64; len];
                let ignored = (comm.rank() == 0).then_some(ignored.as_mut_ptr().cast());
                self.compare(
                    [len, len],
                    |i, o| comm.exclusive_scan_into(i, o, Sum),
                    |i, o| ffi::MPI_Exscan(i, ignored.unwrap_or(o), n, word, sum, raw),
                );
            }
        }
    }
}

#[test]
fn results_are_those_of_the_library_itself() {
    on_ranks(5, || {
        let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
        let job = Job::builder().adopt(&universe.world()).unwrap();
        let (world, rank) = (job.world(), job.world().rank());
        let compare = |ours: &Comm, theirs: ffi::MPI_Comm, roots: &[Root]| {
            let mut twins = Twins { ours, theirs, random: fastrand::Rng::with_seed(rank as u64) };
            // SAFETY: the callers below make both communicators of the same ranks.
            [1, 3000].into_iter().for_each(|len| unsafe { twins.compare_all(len, roots) });
        };
        compare(&world, universe.world().as_raw(), &[0, 3].map(Root::Rank));

        for boundary in [1, 2] {
            let (low, (lower, upper)) = (rank < boundary, (Vec::from_iter(0..boundary), Vec::from_iter(boundary..5)));
            let ours = world.between(&lower, &upper).unwrap().unwrap();
            let group = universe.world().split_by_color(Color::with_value(low.into())).unwrap();
            let here = if ours.rank() + 1 == ours.size() { Root::Me } else { Root::Sibling };
            let there = Root::Rank(ours.remote_size().unwrap() - 1);
            // SAFETY: the handles are live, and the new one is freed after its last use.
            unsafe {
                let (mut theirs, leader) = (ffi::RSMPI_COMM_NULL, if low { boundary as c_int } else { 0 });
                assert_eq!(
                    ffi::MPI_Intercomm_create(group.as_raw(), 0, universe.world().as_raw(), leader, 0, &mut theirs),
                    0
                );
                compare(&ours, theirs, &if low { [here, there] } else { [there, here] });
                ffi::MPI_Comm_free(&mut theirs);
            }
        }
        job.shutdown().unwrap();
    });
}
