//! How the other ranks reach rank 0, which may start long after them.

use std::io;
use std::time::Duration;

use polyrail_link::fork::CloseOnFork;
use polyrail_link::{Challenge, Error, Result, Secret};

use super::Venue;
use super::channel::{Channel, UP, receive_fixed};
use super::handshake::{Greeting, Meeting, PROTOCOL, Verdict};
use crate::deadline::Deadline;
use crate::environment::Place;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// Rank 0 greets at once, so longer silence is some other service's.
const GREETING: Duration = Duration::from_secs(10);

pub(super) fn reach(venue: &Venue, place: Place, secret: &Secret, deadline: Deadline) -> Result<Channel> {
    let failed =
        |cause: &str| Error::bootstrap(format!("rank 0 at {} port {}: {cause}", venue.host, venue.port)).with_peer(0);
    let (mut pause, mut last) = (FIRST_PAUSE, String::from("it is unreachable or silent"));
    loop {
        match attempt(venue, place, secret, deadline) {
            Ok((channel, Some(Verdict::Welcome))) => return Ok(channel),
            Ok((_, Some(Verdict::OtherSize))) => return Err(failed(&format!("its WORLD_SIZE is not {}", place.size))),
            Ok((_, Some(Verdict::RankTaken))) => {
                return Err(failed(&format!("another process has RANK {}", place.rank)));
            }
            Ok((_, None)) => return Err(failed("it has another POLYRAIL_SECRET; is it another job's?")),
            Err(cause) if cause.kind() == io::ErrorKind::TimedOut => {}
            Err(cause) => last = cause.to_string(),
        }
        let wait = deadline.begin_wait_up_to(pause).map_err(|missed| failed(&format!("{missed}: {last}")))?;
        std::thread::sleep(wait);
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

fn attempt(venue: &Venue, place: Place, secret: &Secret, deadline: Deadline) -> io::Result<(Channel, Option<Verdict>)> {
    let stream = CloseOnFork::new(deadline.connect((venue.host.as_str(), venue.port))?);
    // Calling a free local port can pick that same port as the source, and so keep it from rank 0.
    if stream.local_addr()? == stream.peer_addr()? {
        rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let greeting: Greeting = receive_fixed(&stream, Deadline::after(deadline.begin_wait_up_to(GREETING)?))?;
    if greeting.protocol != PROTOCOL {
        return Err(io::Error::other("something else listens there; choose a free port with POLYRAIL_MASTER_PORT"));
    }
    let (meeting, hello) = Meeting::propose(secret, greeting, place, Challenge::random().map_err(io::Error::other)?);
    deadline.send_all(&stream, bytemuck::bytes_of(&hello))?;
    let verdict = meeting.verdict(receive_fixed(&stream, deadline)?);
    Ok((Channel { stream, meeting, roles: UP }, verdict))
}
