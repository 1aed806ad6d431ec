//! Jobs that `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` describe, as under torchrun and Kubernetes.
//!
//! Nobody serves these ranks, so rank 0 does. It listens until all the others have called and proved that they know
//! `POLYRAIL_SECRET`, and then relays each round.

mod call;
mod channel;
mod handshake;
mod listen;

use std::net::{Ipv4Addr, Ipv6Addr};

use polyrail_link::{Error, ErrorKind, Result, Settings};

use self::channel::Channel;
use crate::deadline::Deadline;
use crate::environment::{Environment, Place};
use crate::store::Store;

/// The most that a rank can give in one round.
const MAX_VALUE: usize = 1 << 20;
/// Room for a value's length, or for an error in its place.
const OVERHEAD: usize = 1 << 10;
/// torchrun's own store holds `MASTER_PORT`, and the ports next to it are often other jobs'.
const TORCHRUN_OFFSET: u16 = 1234;

/// What rank 0 answers: all values, or which rank failed and how.
type Round = Result<Vec<Vec<u8>>, (usize, String)>;

pub(crate) fn is_under_torchrun(environment: &Environment) -> bool {
    environment.get("TORCHELASTIC_RUN_ID").is_some()
}

/// Where rank 0 listens.
#[derive(Debug, PartialEq)]
struct Venue {
    host: String,
    port: u16,
}

impl Venue {
    fn read(environment: &Environment, settings: &Settings, place: Place) -> Result<Self> {
        let is_one_host = environment.number("LOCAL_WORLD_SIZE") == Ok(place.size);
        let (host, address_port) = match environment.text("MASTER_ADDR").and_then(parse_master_address) {
            address if is_one_host => (Ipv4Addr::LOCALHOST.to_string(), address.ok().and_then(|(_, port)| port)),
            address => address?,
        };
        let (name, port) = match (settings.master_port, address_port) {
            (Some(port), _) => ("POLYRAIL_MASTER_PORT", port),
            (None, Some(port)) if environment.get("MASTER_PORT").is_none() => ("the port in MASTER_ADDR", port),
            (None, _) => match environment.number("MASTER_PORT")? {
                port if address_port.is_none_or(|other| other == port) => ("MASTER_PORT", port),
                port => {
                    return Err(Error::bootstrap(format!("MASTER_PORT is {port}, but MASTER_ADDR names another port")));
                }
            },
        };
        let Ok(mut port @ 1..) = u16::try_from(port) else {
            return Err(Error::bootstrap(format!("{name} is {port}; it takes 1 to 65535")));
        };
        if settings.master_port.is_none() && is_under_torchrun(environment) {
            port = port.checked_add(TORCHRUN_OFFSET).unwrap_or_else(|| port - TORCHRUN_OFFSET);
        }
        Ok(Self { host, port })
    }
}

/// Parses `host`, `host:port`, an IPv6 address or `[address]:port`.
///
/// A name that does not resolve yet is retried until the timeout, so text that can never resolve is refused here.
fn parse_master_address(text: &str) -> Result<(String, Option<usize>)> {
    let is_ipv6 = |host: &str| host.split('%').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok());
    let is_name = |host: &str| {
        !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
    };
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !is_ipv6(text) && !text.ends_with(']') => (host, Some(port.parse())),
        _ => (text, None),
    };
    let host = host.trim_matches(['[', ']']);
    match port.transpose() {
        Ok(port) if is_name(host) || is_ipv6(host) => Ok((host.into(), port)),
        _ => Err(Error::bootstrap(format!(
            "MASTER_ADDR is {text:?}; it takes one host name or IP address, optionally with a port, as in node0:29500"
        ))),
    }
}

pub(crate) struct Star {
    place: Place,
    /// On rank 0, to ranks 1 and up. Elsewhere, to rank 0.
    channels: Vec<Channel>,
}

impl Star {
    pub(crate) fn connect(environment: &Environment, settings: &Settings) -> Result<Self> {
        let connect = || -> Result<Self> {
            let place = environment.place("RANK", "WORLD_SIZE")?;
            let venue = Venue::read(environment, settings, place)?;
            let secret = settings.secret.as_ref().ok_or_else(|| {
                Error::config(
                    "anyone can reach MASTER_PORT, so set POLYRAIL_SECRET to the same random text on all ranks, such \
                     as one from `openssl rand -hex 32`",
                )
            })?;
            let deadline = Deadline::after(settings.start_timeout);
            let channels = match place.rank {
                0 => listen::admit_all(&venue, place.size, secret, deadline)?,
                _ => vec![call::reach(&venue, place, secret, deadline)?],
            };
            Ok(Self { place, channels })
        };
        connect().map_err(|cause| cause.during("joining the job that RANK and WORLD_SIZE describe"))
    }

    fn relay(&mut self, key: &str, mine: &[u8], deadline: Deadline) -> Round {
        let theirs = self.channels.iter_mut().zip(1..).map(|(channel, rank)| {
            channel.receive(key, MAX_VALUE + OVERHEAD, deadline).map_err(|cause| (rank, cause.to_string()))
        });
        let round: Round = [Ok(mine.to_vec())].into_iter().chain(theirs).collect();
        // Tell all who still listen, also of a failure, before giving up on one who does not.
        let tell = |(channel, rank): (&mut Channel, usize)| {
            channel.send(key, &round, deadline).map_err(|cause| (rank, cause.to_string()))
        };
        let told: Vec<_> = self.channels.iter_mut().zip(1..).map(tell).collect();
        let values = round?;
        told.into_iter().collect::<Result<(), _>>().map(|()| values)
    }

    fn ask(&mut self, key: &str, mine: &[u8], deadline: Deadline) -> Round {
        let (root, limit) = (&mut self.channels[0], self.place.size.saturating_mul(MAX_VALUE + OVERHEAD));
        // If rank 0 has hung up, its last words say why.
        let _ = root.send(key, &mine, deadline);
        root.receive(key, limit, deadline).map_err(|cause| (0, cause.to_string()))?
    }
}

impl Store for Star {
    fn place(&self) -> Place {
        self.place
    }

    fn is_private(&self) -> bool {
        false
    }

    fn all_gather(&mut self, key: &str, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        if mine.len() > MAX_VALUE {
            return Err(Error::invalid(format!("a rank can give {MAX_VALUE} bytes, not {}", mine.len())));
        }
        let round = if self.place.rank == 0 { self.relay(key, mine, deadline) } else { self.ask(key, mine, deadline) };
        round.map_err(|(rank, cause)| ErrorKind::PeerFailed { rank, cause }.into())
    }

    fn finalize(&mut self) {}
}

#[cfg(test)]
mod tests;
