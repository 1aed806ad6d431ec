//! The ranks of a job, as MPI knows them.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use mpi::ffi::MPI_Comm;
use mpi::raw::AsRaw;
use polyrail_link::{Error, Exchange, Result, Settings, Span, async_trait};

use crate::calls::{Calls, Comm, Request};
use crate::library;

/// A private duplicate of an MPI communicator, which none of the program's own traffic can match.
///
/// Making one is collective: all ranks of the original do so, in the same order as their other collective calls on it.
/// Clones share the duplicate, and the last of them frees it.
#[derive(Clone, Debug)]
pub struct Communicator {
    comm: Arc<Owned>,
    rank: usize,
    size: usize,
    patience: Duration,
}

#[derive(Debug)]
struct Owned(Comm);

impl Communicator {
    /// Duplicates `MPI_COMM_WORLD`.
    ///
    /// If the program has not initialised MPI, this does, and MPI is finalised when the process exits with success.
    pub fn world(settings: &Settings) -> Result<Self> {
        library::start()?;
        let world = Self::over(Comm::world(), settings.start_timeout)?;
        // Under another MPI's launcher, every process would quietly run as a job of one.
        let announced: Vec<_> = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].into_iter().flat_map(std::env::var).collect();
        if world.size == 1 && !announced.is_empty() && announced.iter().all(|ranks| ranks != "1") {
            return Err(Error::bootstrap(format!(
                "{} ranks were started, but {} sees only one: use its own mpiexec, or `polyrail run` with \
                 POLYRAIL_TRANSPORT=mpi",
                announced[0],
                library::description()
            )));
        }
        Ok(world)
    }

    /// Duplicates a communicator of the program's, waiting up to `patience` for the other ranks, now and in each
    /// exchange. The program finalises MPI itself, after it has shut polyrail down.
    pub fn adopt(original: &impl AsRaw<Raw = MPI_Comm>, patience: Duration) -> Result<Self> {
        if !mpi::environment::is_initialized() {
            return Err(Error::invalid("initialise MPI before polyrail adopts a communicator"));
        }
        library::start()?;
        let original = Comm(original.as_raw());
        if library::enter()?.calls.joins_two_groups(original)? {
            return Err(Error::invalid("polyrail cannot adopt an inter-communicator; merge it first"));
        }
        Self::over(original, patience)
    }

    fn over(original: Comm, patience: Duration) -> Result<Self> {
        let comm = Arc::new(Owned(duplicate(original, patience)?));
        let (rank, size) = library::enter()?.calls.rank_and_size(comm.0)?;
        Ok(Self { comm, rank, size, patience })
    }

    /// Another duplicate, which the caller frees.
    pub(crate) fn duplicate(&self) -> Result<Comm> {
        duplicate(self.comm.0, self.patience)
    }

    /// Every rank's bytes, which all have one length, end to end.
    fn gather_equal(&self, mine: Vec<u8>) -> Result<Vec<u8>> {
        let all = vec![0; mine.len() * self.size];
        let (_, all) = collective((mine, all), self.patience, |calls, (mine, all)| {
            // SAFETY: `all` has room for every rank, and `collective` keeps both until MPI is done with them.
            unsafe { calls.start_all_gather(self.comm.0, Span::of(mine), Span::of_mut(all)) }
        })?;
        Ok(all)
    }
}

#[async_trait]
impl Exchange for Communicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn is_private(&self) -> bool {
        true
    }

    async fn all_gather(&mut self, mut mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let lengths = self.gather_equal((mine.len() as u64).to_le_bytes().into())?;
        let lengths = lengths.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes) as usize);
        // Padding avoids MPI_Iallgatherv, whose displacements are only ints.
        let longest = lengths.clone().fold(1, usize::max);
        mine.resize(longest, 0);
        let all = self.gather_equal(mine)?;
        Ok(all.chunks(longest).zip(lengths).map(|(padded, len)| padded[..len].to_vec()).collect())
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if library::is_forked_child() {
            return;
        }
        // SAFETY: this was the handle's only owner. If MPI cannot be called, it frees the handle as it ends.
        let _ = library::enter().and_then(|turn| unsafe { turn.calls.free(self.0) });
    }
}

fn duplicate(original: Comm, patience: Duration) -> Result<Comm> {
    // SAFETY: `collective` keeps the place until MPI has filled it.
    let copy = collective(original, patience, |calls, copy| unsafe { calls.start_duplicate(original, copy) })?;
    library::enter()?.calls.return_errors(copy)?;
    Ok(copy)
}

/// Runs a non-blocking collective on `memory`, so that other instances in the process keep moving meanwhile.
///
/// MPI cannot cancel a collective, so one that does not complete keeps the memory for good.
fn collective<T>(memory: T, patience: Duration, start: impl FnOnce(&Calls, &mut T) -> Result<Request>) -> Result<T> {
    let mut memory = ManuallyDrop::new(Box::new(memory));
    let mut request = start(&library::enter()?.calls, &mut memory)?;
    if library::wait(patience, |turn| turn.calls.test(&mut request))? {
        Ok(*ManuallyDrop::into_inner(memory))
    } else {
        Err(Error::bootstrap(format!("not every MPI rank joined within {patience:?} (POLYRAIL_START_TIMEOUT)")))
    }
}
