//! The watch on peers that have fallen quiet, by knocks at their [doors](crate::door).

use std::net::SocketAddr;
use std::time::Duration;

use crate::door::{Answer, Knock, MOST_KNOCKS};
use crate::watch::PERIOD;

/// A peer gets a knock when it has been quiet for this part of the timeout, and another after each such part.
const PERIODS_PER_TIMEOUT: u32 = 8;
/// This many in a row without an answer lose the peer. They are counted, not timed, since this rank may compute too.
const KNOCKS: u32 = 4;
/// Below this, a knock would have too little time to be answered.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(2);

/// How a peer has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Closed,
    Silent,
}

struct Watched {
    peer: usize,
    door: SocketAddr,
    /// When to knock next. `None` starts a new period.
    due: Option<Duration>,
    /// The time from an answer to the next knock. It is less than the period while the door is expected to close.
    delay: Duration,
    knock: Option<Knock>,
    unanswered: u32,
}

#[derive(Default)]
pub(crate) struct Pulses {
    watched: Vec<Watched>,
    period: Duration,
}

/// The interval between two checks on a quiet peer.
pub(crate) fn compute_check_period(peer_timeout: Duration) -> Duration {
    peer_timeout.max(SHORTEST_TIMEOUT) / PERIODS_PER_TIMEOUT
}

impl Pulses {
    pub(crate) fn new(peer_timeout: Duration) -> Self {
        Self { watched: Vec::new(), period: compute_check_period(peer_timeout) }
    }

    pub(crate) fn add(&mut self, peer: usize, door: SocketAddr) {
        self.watched.push(Watched { peer, door, due: None, delay: self.period, knock: None, unanswered: 0 });
    }

    /// Knocks at the door of `peer` at the next check, and then at growing intervals.
    pub(crate) fn expect_close(&mut self, peer: usize) {
        if let Some(watched) = self.watched.iter_mut().find(|watched| watched.peer == peer) {
            watched.delay = Duration::ZERO;
            watched.due.take_if(|_| watched.unanswered == 0);
        }
    }

    pub(crate) fn forget(&mut self, peer: usize) {
        self.watched.retain(|watched| watched.peer != peer);
    }

    /// Takes answers, knocks where that is due, and returns the peers that have ended. `was_heard` says whether a
    /// message has come from a peer since the last call.
    pub(crate) fn check(&mut self, now: Duration, mut was_heard: impl FnMut(usize) -> bool) -> Vec<(usize, End)> {
        let mut ended = Vec::new();
        for watched in &mut self.watched {
            let answer = watched.knock.as_ref().and_then(Knock::answer);
            if was_heard(watched.peer) || answer == Some(Answer::Open) {
                (watched.due, watched.knock, watched.unanswered) = (None, None, 0);
            }
            if answer == Some(Answer::Open) {
                watched.delay = watched.delay.saturating_mul(2).max(PERIOD).min(self.period);
            }
            let is_due = now >= *watched.due.get_or_insert(now.saturating_add(watched.delay));
            watched.knock.take_if(|_| is_due || answer.is_some());
            if answer == Some(Answer::Closed) {
                ended.push((watched.peer, End::Closed));
            } else if is_due && watched.unanswered == KNOCKS {
                ended.push((watched.peer, End::Silent));
            }
        }

        let room = MOST_KNOCKS - self.watched.iter().filter(|watched| watched.knock.is_some()).count();
        let is_due = |watched: &&mut Watched| watched.due <= Some(now) && watched.unanswered < KNOCKS;
        let mut due: Vec<_> = self.watched.iter_mut().filter(is_due).collect();
        due.sort_by_key(|watched| watched.due);
        for watched in due.into_iter().take(room) {
            watched.knock = Knock::at(watched.door).ok();
            watched.unanswered += u32::from(watched.knock.is_some());
            watched.due = Some(now.saturating_add(self.period));
        }
        ended
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;
    use crate::door::Doors;

    const TIMEOUT: Duration = Duration::from_secs(8);

    /// The first end that is found within ten timeouts of made-up time, and when.
    fn first_end(door: SocketAddr, is_heard: bool) -> Option<(End, Duration)> {
        let mut pulses = Pulses::new(TIMEOUT);
        pulses.add(1, door);
        (0..160).map(|step| step * TIMEOUT / 16).find_map(|now| {
            std::thread::sleep(Duration::from_millis(1));
            Some((pulses.check(now, |_| is_heard).first()?.1, now))
        })
    }

    #[test]
    fn a_quiet_peer_lives_as_long_as_its_door_is_open() {
        let doors = Doors::on_loopback();
        let door = doors.addresses()[0];
        assert_eq!(first_end(door, false), None);
        drop(doors);
        assert!(matches!(first_end(door, false), Some((End::Closed, when)) if when < TIMEOUT));
    }

    #[test]
    fn a_host_that_answers_nothing_is_lost_in_time_unless_messages_come() {
        // A listener whose queue is full ignores calls.
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        socket2::SockRef::from(&listener).listen(0).unwrap();
        let door = listener.local_addr().unwrap();
        let _filler = TcpStream::connect(door).unwrap();
        assert!(matches!(first_end(door, false), Some((End::Silent, when)) if when < TIMEOUT));
        assert_eq!(first_end(door, true), None);
    }
}
