//! Calling one peer: its addresses race, each started a little after the one before.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use polyrail_link::{Challenge, Secret};
use rustix::event::epoll::EventFlags;

use crate::handshake::{self, Answer, Awaited, Greeting, Meeting, Party, Verdict};
use crate::network::Route;
use crate::poller::{Key, Poller};
use crate::socket::{Patience, Stream, is_out_of_descriptors, out_of_descriptors};

/// The head start of each address.
const STAGGER: Duration = Duration::from_millis(25);
/// The head start of an address that takes the call but does not speak, which most likely means a busy peer.
const STAGGER_WHILE_RINGING: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How often an address may hang up before any greeting.
const MOST_HANG_UPS: u8 = 3;
/// How often a call may find no descriptor. Other handshakes hold some, and free them as they end.
const MOST_SHORTAGES: u8 = 8;

/// What every call needs.
pub(crate) struct Caller {
    pub(crate) party: Party,
    pub(crate) secret: Secret,
    pub(crate) patience: Patience,
}

/// How a call ended: with the connection and the address that led to it, or with the cause.
pub(crate) type Dialled = Result<(Stream, SocketAddr), String>;

enum Stage {
    Connecting,
    Ringing(Awaited<Greeting>),
    Introduced(Box<Meeting>, Awaited<Answer>),
}

/// Why an attempt has stopped.
enum Setback {
    /// The peer lives, but dropped this call.
    CallAgain,
    /// This address does not lead to the peer.
    DeadEnd(String),
    /// No address will do.
    Final(String),
}

struct Candidate {
    route: Route,
    /// Whether this address has led to the peer's host before, so that its refusal means that the peer is gone.
    proven: bool,
    attempt: Option<(Stream, Stage)>,
    failure: Option<String>,
    hang_ups: u8,
    shortages: u8,
}

/// A call that is under way. It has no deadline while the peer's host holds the line: the peer may be computing.
pub(crate) struct Dial {
    peer: Party,
    candidates: Vec<Candidate>,
    last_start: Instant,
    not_before: Instant,
    pause: Duration,
}

impl Dial {
    /// `routes` are best first. Each says whether it has led to the peer's host before.
    pub(crate) fn new(peer: Party, routes: impl Iterator<Item = (Route, bool)>) -> Self {
        let candidate =
            |(route, proven)| Candidate { route, proven, attempt: None, failure: None, hang_ups: 0, shortages: 0 };
        let mut candidates: Vec<_> = routes.map(candidate).collect();
        candidates.sort_by_key(|candidate| !candidate.proven);
        let now = Instant::now();
        Self { peer, candidates, last_start: now, not_before: now, pause: FIRST_PAUSE }
    }

    /// Whether a hello is out, so that the peer may already have welcomed this call.
    pub(crate) fn is_introduced(&self) -> bool {
        self.stages().any(|stage| matches!(stage, Stage::Introduced(..)))
    }

    /// Whether an address waits for its turn.
    pub(crate) fn has_more_to_try(&self) -> bool {
        self.next_start().is_some()
    }

    /// Moves every attempt on, starts those that are due, and asks `poller` for the next wake-up.
    pub(crate) fn advance(&mut self, caller: &Caller, poller: &mut Poller) -> Option<Dialled> {
        for index in 0..self.candidates.len() {
            if let Some(ended) = self.step(index, caller) {
                return Some(ended);
            }
        }
        while let Some((index, due)) = self.next_start() {
            let now = Instant::now();
            if now < due {
                poller.wake_by(due);
                break;
            }
            self.last_start = now;
            let ended = match self.candidates[index].start(caller, poller) {
                Ok(()) => self.step(index, caller),
                Err(setback) => self.suffer(index, setback),
            };
            if ended.is_some() {
                return ended;
            }
        }
        let causes: Option<Vec<_>> = self.candidates.iter().map(|candidate| candidate.failure.as_deref()).collect();
        Some(Err(match causes?.join("; ") {
            causes if causes.is_empty() => "it has no address that this host can call".into(),
            causes => format!("it cannot be reached: {causes}"),
        }))
    }

    fn stages(&self) -> impl Iterator<Item = &Stage> {
        self.candidates.iter().filter_map(|candidate| Some(&candidate.attempt.as_ref()?.1))
    }

    /// The next address to try, and when.
    fn next_start(&self) -> Option<(usize, Instant)> {
        let index = self.candidates.iter().position(|next| next.attempt.is_none() && next.failure.is_none())?;
        let mut head_start = Duration::ZERO;
        for stage in self.stages() {
            head_start = head_start.max(match stage {
                Stage::Connecting => STAGGER,
                Stage::Ringing(_) => STAGGER_WHILE_RINGING,
                Stage::Introduced(..) => return None,
            });
        }
        Some((index, self.not_before.max(self.last_start + head_start)))
    }

    fn step(&mut self, index: usize, caller: &Caller) -> Option<Dialled> {
        let candidate = &mut self.candidates[index];
        match candidate.converse(caller, self.peer) {
            Ok(true) => candidate.attempt.take().map(|(stream, _)| Ok((stream, candidate.route.to))),
            Ok(false) => {
                // One hello at a time, or the two ends could keep different connections.
                if matches!(candidate.attempt, Some((_, Stage::Introduced(..)))) {
                    let others = self.candidates.iter_mut().enumerate().filter(|(other, _)| *other != index);
                    others.for_each(|(_, other)| other.attempt = None);
                }
                None
            }
            Err(setback) => self.suffer(index, setback),
        }
    }

    fn suffer(&mut self, index: usize, setback: Setback) -> Option<Dialled> {
        let candidate = &mut self.candidates[index];
        candidate.attempt = None;
        match setback {
            Setback::CallAgain => {
                self.not_before = Instant::now() + self.pause;
                self.pause = LONGEST_PAUSE.min(self.pause * 2);
            }
            Setback::DeadEnd(cause) => candidate.failure = Some(format!("{}: {cause}", candidate.route.to)),
            Setback::Final(cause) => return Some(Err(cause)),
        }
        None
    }
}

impl Candidate {
    fn start(&mut self, caller: &Caller, poller: &Poller) -> Result<(), Setback> {
        match Stream::dial(poller, self.route.to, self.route.from.as_ref(), caller.patience) {
            Ok(stream) => self.attempt = Some((stream, Stage::Connecting)),
            Err(error) if is_out_of_descriptors(&error) => return Err(self.shortage(caller.party.rank)),
            Err(error) => return Err(self.judge(&error)),
        }
        Ok(())
    }

    /// Takes the handshake as far as it goes now. Returns whether the peer has welcomed us.
    fn converse(&mut self, caller: &Caller, peer: Party) -> Result<bool, Setback> {
        self.exchange(caller, peer).unwrap_or_else(|error| Err(self.judge(&error)))
    }

    fn exchange(&mut self, caller: &Caller, peer: Party) -> io::Result<Result<bool, Setback>> {
        let Some((stream, stage)) = &mut self.attempt else { return Ok(Ok(false)) };
        if matches!(stage, Stage::Connecting) && stream.is_connected()? {
            *stage = Stage::Ringing(Awaited::new());
        }
        if let Stage::Ringing(awaited) = stage
            && let Some(greeting) = awaited.receive(stream)?
        {
            if !greeting.names(peer) {
                return Ok(Err(Setback::DeadEnd("something else listens there".into())));
            }
            if greeting.is_out_of_descriptors() {
                return Ok(Err(self.shortage(peer.rank)));
            }
            let meeting = Meeting {
                caller: caller.party,
                listener: peer,
                callers_challenge: Challenge::random().map_err(io::Error::other)?,
                listeners_challenge: greeting.challenge(),
            };
            *stage = Stage::Introduced(Box::new(meeting), Awaited::new());
            handshake::send(stream, &meeting.hello(&caller.secret))?;
        }
        if let Stage::Introduced(meeting, awaited) = stage
            && let Some(answer) = awaited.receive(stream)?
        {
            return Ok(match meeting.verdict(&caller.secret, &answer) {
                Some(Verdict::Welcome) => Ok(true),
                // The peer's own call ends this one. Calling again notices if the peer dies first.
                Some(Verdict::Crossed) => Err(Setback::CallAgain),
                Some(Verdict::Dismissed) => Err(Setback::Final("it has given up on this rank".into())),
                None => Err(Setback::DeadEnd("it has another secret than this rank".into())),
            });
        }
        let events = if matches!(stage, Stage::Connecting) { EventFlags::OUT } else { EventFlags::IN };
        stream.watch(Key::Dial(peer.rank), events)?;
        Ok(Ok(false))
    }

    fn judge(&mut self, error: &io::Error) -> Setback {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        let was_greeted = matches!(self.attempt, Some((_, Stage::Introduced(..))));
        match error.kind() {
            // A crowded listener drops its oldest callers. If the peer has died instead, the next call is refused.
            UnexpectedEof | ConnectionReset | BrokenPipe if was_greeted || self.hang_ups < MOST_HANG_UPS => {
                self.hang_ups = if was_greeted { 0 } else { self.hang_ups + 1 };
                self.proven |= was_greeted;
                Setback::CallAgain
            }
            ConnectionRefused if self.proven => Setback::Final(format!("it no longer listens on {}", self.route.to)),
            _ => Setback::DeadEnd(error.to_string()),
        }
    }

    fn shortage(&mut self, rank: usize) -> Setback {
        self.shortages += 1;
        if self.shortages < MOST_SHORTAGES { Setback::CallAgain } else { Setback::Final(out_of_descriptors(rank)) }
    }
}
