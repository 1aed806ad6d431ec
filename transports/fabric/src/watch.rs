//! Finding out who has died from the kernels, which know sooner and better than any library.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use polyrail_link::{Result, Setup};
use rustix::time::{ClockId, clock_gettime};

use crate::door::{Doors, interfaces, survey};
use crate::process::{Process, Processes};
use crate::pulse::{End, Pulses};

/// How often the watch needs a look, asleep or not.
pub(crate) const PERIOD: Duration = Duration::from_millis(100);

/// How one peer can be watched from here.
#[derive(Clone, Copy, Default)]
struct Signs {
    process: Option<Process>,
    door: Option<SocketAddr>,
    watched: bool,
}

/// A peer that the watch has found gone.
pub(crate) struct Loss {
    pub(crate) peer: usize,
    pub(crate) cause: &'static str,
    /// Whether its host has stopped answering.
    pub(crate) is_cut_off: bool,
}

#[derive(Default)]
pub(crate) struct Watch {
    signs: Vec<Signs>,
    doors: Doors,
    processes: Processes,
    pulses: Pulses,
    is_active: bool,
    next_look: Duration,
    polls: u8,
}

impl Watch {
    /// Opens this rank's doors, and learns how to watch the other ranks. The doors are on the interfaces and addresses
    /// that the library `uses`, or on all if it uses none.
    pub(crate) async fn open(setup: &mut Setup<'_>, uses: impl Fn(&str, IpAddr) -> bool) -> Result<Self> {
        let ours = if setup.is_one_host() { Vec::new() } else { interfaces() };
        let is_used = |(name, address): &(String, IpAddr)| uses(name, *address);
        let uses_none = !ours.iter().any(is_used);
        let doors = match setup.is_one_host() {
            true => Doors::on_loopback(),
            false => Doors::on(ours.iter().filter(|it| uses_none || is_used(it)).map(|(_, address)| *address)),
        };
        let me = Process::current();
        let (processes, all_doors): (Vec<_>, Vec<_>) =
            setup.share(Ok((me, doors.addresses()))).await?.into_iter().unzip();
        let reached = survey(setup.rank, setup.hosts, &all_doors, ours.iter().map(|(_, address)| *address));

        let mut signs = Vec::new();
        for ((process, door), host) in processes.into_iter().zip(reached).zip(setup.hosts) {
            let visible = |process: &Process| me.is_some_and(|me| me.can_see(*process));
            let process = process.filter(visible).filter(|_| *host == setup.hosts[setup.rank]);
            signs.push(Signs { process, door, watched: false });
        }
        let watch = Self { signs, doors, pulses: Pulses::new(setup.settings.peer_timeout), ..Self::default() };
        if let Some(peer) = watch.find_unwatchable_peer() {
            polyrail_link::log!(WARN, peer, "TCP does not reach a peer's host, so its death may be noticed late");
        }
        Ok(watch)
    }

    /// A watch on `size` ranks, none of which a kernel reports on.
    pub(crate) fn without_kernels(size: usize) -> Self {
        Self { signs: vec![Signs::default(); size], ..Self::default() }
    }

    /// A rank whose death only the library can report.
    pub(crate) fn find_unwatchable_peer(&self) -> Option<usize> {
        self.signs.iter().position(|signs| signs.process.is_none() && signs.door.is_none())
    }

    #[cfg(test)]
    pub(crate) fn set_door(&mut self, peer: usize, door: SocketAddr) {
        (self.signs[peer].door, self.pulses) = (Some(door), Pulses::new(Duration::MAX));
    }

    /// Whether another rank is a thread of the process of `rank`.
    pub(crate) fn shares_process(&self, rank: usize) -> bool {
        let mine = self.signs[rank].process;
        mine.is_some() && self.signs.iter().filter(|signs| signs.process == mine).count() > 1
    }

    /// Starts to watch `peer`. Returns false where only the library can tell of its death.
    pub(crate) fn add(&mut self, peer: usize) -> bool {
        let signs = &mut self.signs[peer];
        if !signs.watched {
            signs.watched = signs.process.is_some_and(|process| self.processes.add(peer, process));
            // A process may outlive its rail, so its door is watched too.
            if let Some(door) = signs.door {
                self.pulses.add(peer, door);
                signs.watched = true;
            }
        }
        self.is_active = true;
        signs.watched
    }

    /// Whether a kernel will report the end of `peer`.
    pub(crate) fn is_watching(&self, peer: usize) -> bool {
        self.signs[peer].watched
    }

    /// Checks soon, and often, whether `peer` has closed its rail.
    pub(crate) fn expect_close(&mut self, peer: usize) {
        self.add(peer);
        self.pulses.expect_close(peer);
    }

    /// Stops knocking at the door of `peer`.
    pub(crate) fn forget(&mut self, peer: usize) {
        self.pulses.forget(peer);
    }

    /// Whether it needs a look in each [`PERIOD`].
    pub(crate) fn is_active(&self) -> bool {
        self.is_active
    }

    /// Whether it is time for a look. After a poll that `moved`, a caller may be waiting, so few of those read the clock.
    #[inline]
    pub(crate) fn is_due(&mut self, moved: bool) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.is_active && (!moved || self.polls.is_multiple_of(16)) && now() >= self.next_look
    }

    /// The peers that have gone. `was_heard` says whether a message has come from a peer since the last look.
    pub(crate) fn look(&mut self, was_heard: impl FnMut(usize) -> bool) -> Vec<Loss> {
        let now = now();
        self.next_look = now + PERIOD / 2;
        self.doors.sweep();
        let gone = |peer, cause| Loss { peer, cause, is_cut_off: false };
        let mut losses: Vec<_> = self.processes.ended().into_iter().map(|it| gone(it, "its process ended")).collect();
        for (peer, end) in self.pulses.check(now, was_heard) {
            match end {
                End::Closed => losses.push(gone(peer, "it has died, or closed its end")),
                End::Silent => losses.extend(self.ranks_at_address_of(peer).map(|peer| Loss {
                    peer,
                    cause: "its host has stopped answering (POLYRAIL_PEER_TIMEOUT)",
                    is_cut_off: true,
                })),
            }
        }
        losses
    }

    /// Not those whose processes can be seen from here, since this host is not cut off from itself.
    fn ranks_at_address_of(&self, peer: usize) -> impl Iterator<Item = usize> {
        let address = |rank: usize| self.signs[rank].door.map(|door| door.ip());
        (0..self.signs.len()).filter(move |&rank| address(rank) == address(peer) && self.signs[rank].process.is_none())
    }
}

/// The coarse clock, which is cheap enough for a poll.
#[inline]
pub(crate) fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::MonotonicCoarse)).unwrap_or_default()
}
