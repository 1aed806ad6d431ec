//! The rail, as the layers above see it.

use std::time::Duration;

use polyrail_fabric::LibraryDescriptors;
use polyrail_link::foreign::Backoff;
use polyrail_link::{Error, Exchange, Inbox, Label, Link, Nap, Profile, Result, Settings, Setup, Span, Started, Token};

use crate::Communicator;
use crate::library::{self, Turn};
use crate::traffic::Traffic;
use crate::wire::{Kind, MAX_CHUNK, MAX_MESSAGE};

/// Whether the rail can run with these settings. It does not initialise MPI.
pub fn probe(settings: &Settings) -> Result<()> {
    if settings.mpi_tags == 0 {
        return Err(Error::config("POLYRAIL_MPI_TAGS is 0; it takes 1 or more"));
    }
    library::allows(settings.progress)
}

/// Opens the rail among the ranks of `communicator`, which must be the job's ranks in the same order.
pub async fn open(setup: &mut Setup<'_>, communicator: &Communicator) -> Result<Mpi> {
    let (rank, size) = (communicator.rank(), communicator.size());
    let usable = if let Some(argument) = setup.argument {
        Err(Error::config(format!("the mpi rail takes no argument, but was given {argument:?}")))
    } else if (rank, size) != (setup.rank, setup.size) {
        Err(Error::config(format!(
            "the mpi rail needs the job's ranks to be MPI's, but rank {} of {} is rank {rank} of {size} there",
            setup.rank, setup.size
        )))
    } else {
        probe(setup.settings)
    };
    setup.share(usable).await?;

    let mut descriptors = library::get_descriptors();
    descriptors.share_listeners(setup).await?;
    let comms = [communicator.duplicate()?, communicator.duplicate()?];
    descriptors.request_scan();
    let mut turn = library::enter()?;
    let tags = setup.settings.mpi_tags.min(turn.calls.tag_bound()? as usize + 1);
    turn.rail_opened();
    Ok(Mpi {
        traffic: Some(Traffic::new(rank, size, comms, tags)),
        rank,
        descriptors,
        fault: None,
        backoff: Backoff::default(),
        close_timeout: setup.settings.get_close_timeout(),
    })
}

/// A rail over MPI's point-to-point calls.
pub struct Mpi {
    /// `None` once closed.
    traffic: Option<Traffic>,
    rank: usize,
    descriptors: LibraryDescriptors,
    /// The first error from MPI. The standard promises nothing after one, so it loses every peer.
    fault: Option<Error>,
    backoff: Backoff,
    close_timeout: Duration,
}

impl Mpi {
    /// Does `work` in a turn inside MPI. `None` stands for a fault, which the next poll reports.
    #[inline]
    fn in_turn<T>(&mut self, work: impl FnOnce(&mut Traffic, &mut Turn) -> Result<T>) -> Option<T> {
        let traffic = self.traffic.as_mut()?;
        let outcome = library::enter().and_then(|mut turn| work(traffic, &mut turn));
        outcome.map_err(|error| self.fault.get_or_insert(error)).ok()
    }

    /// Shortens the next nap if traffic has moved.
    #[inline]
    fn noting(&mut self, moved: bool) -> bool {
        if moved {
            self.backoff.moved();
        }
        moved
    }
}

// SAFETY: MPI has a span only while its request is pending. The report follows the request's completion, and `close`
// returns true only when no such request is left.
unsafe impl Link for Mpi {
    fn profile(&self) -> Profile {
        let mut profile = Profile::new(MAX_MESSAGE);
        (profile.min_chunk, profile.max_chunk) = (MAX_CHUNK, MAX_CHUNK);
        profile.latency = Duration::from_micros(2);
        profile
    }

    fn reaches(&self, peer: usize) -> bool {
        peer != self.rank
    }

    #[inline]
    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> bool {
        let sent = self.in_turn(|traffic, turn| traffic.send_frame(&turn.calls, peer, [head, body]));
        self.noting(sent == Some(true))
    }

    unsafe fn send_chunk(&mut self, peer: usize, label: Label, body: Span, token: Token) -> Started {
        // SAFETY: the caller's promise is the same.
        let sent = self.in_turn(|traffic, turn| unsafe { traffic.send_chunk(&turn.calls, peer, label, body, token) });
        let started = sent.unwrap_or(Started::Full);
        self.noting(started != Started::Full);
        started
    }

    #[inline]
    fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        let moved = self.in_turn(|traffic, turn| {
            turn.serve_lingering();
            traffic.poll(&turn.calls, inbox)
        });
        if let (Some(fault), Some(traffic)) = (&self.fault, &mut self.traffic) {
            traffic.lose_all(&fault.to_string(), inbox);
        }
        self.noting(moved == Some(true))
    }

    fn arm(&mut self) -> Nap {
        self.descriptors.scan_if_due();
        self.backoff.nap()
    }

    fn disconnect(&mut self, peer: usize) {
        let farewell = if self.fault.is_some() { Kind::Failed } else { Kind::Closed };
        self.in_turn(|traffic, turn| traffic.dismiss(&turn.calls, peer, farewell));
    }

    fn close(&mut self, orderly: bool) -> bool {
        let Some(mut traffic) = self.traffic.take() else { return true };
        let orderly = orderly && self.fault.is_none();
        traffic.close(if orderly { Kind::Closed } else { Kind::Failed });
        let patience = if orderly { self.close_timeout } else { Duration::ZERO };
        let mut broken = false;
        let ended = library::wait(patience, |turn| traffic.wind_down(&turn.calls).inspect_err(|_| broken = true));
        let released = !traffic.borrows();
        library::rail_closed((ended != Ok(true) && !broken).then_some(traffic));
        released
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        self.close(false);
    }
}
