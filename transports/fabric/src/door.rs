//! Ports that tell whether a rank lives, without any work of the rank's.
//!
//! Silence in a library proves nothing, since a live peer may compute for days. So each rank has a door: a TCP port that
//! lets nobody in. Its kernel answers a knock while the rail is open, and refuses it afterwards. A knock is a TCP
//! handshake that the door never completes, and leaves nothing behind at either end.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use polyrail_link::HostId;
use polyrail_link::fork::CloseOnFork;
use socket2::{Domain, SockFilter, Socket, Type};

/// Every rank keeps every rank's doors, so their number is bounded.
const MOST_DOORS: usize = 8;
/// Each knock takes one of the program's descriptors until it is answered.
pub(crate) const MOST_KNOCKS: usize = 128;
/// How long a survey waits for each answer. The kernel repeats a lost knock after a second.
const SURVEY_PATIENCE: Duration = Duration::from_millis(1500);
const SURVEY_NAP: Duration = Duration::from_micros(200);
/// Loads a segment's flags, and passes it only if SYN or RST is among them.
const ONLY_SYN_AND_RESET: [SockFilter; 4] = [
    SockFilter::new((libc::BPF_LD | libc::BPF_B | libc::BPF_ABS) as u16, 0, 0, 13),
    SockFilter::new((libc::BPF_JMP | libc::BPF_JSET) as u16, 0, 1, 0b110),
    SockFilter::new(libc::BPF_RET as u16, 0, 0, u32::MAX),
    SockFilter::new(libc::BPF_RET as u16, 0, 0, 0),
];

/// This rank's doors.
#[derive(Default)]
pub(crate) struct Doors(Vec<CloseOnFork<Socket>>);

/// This host's addresses that another host could call, each with its interface.
pub(crate) fn interfaces() -> Vec<(String, IpAddr)> {
    let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    all.filter(|it| !it.is_loopback() && !it.is_link_local()).map(|it| (it.name.clone(), it.ip())).collect()
}

impl Doors {
    /// One door, for a job on one host.
    pub(crate) fn on_loopback() -> Self {
        Self::on([Ipv4Addr::LOCALHOST.into()].into_iter())
    }

    /// Doors on as many of `addresses` as will take one.
    pub(crate) fn on(addresses: impl Iterator<Item = IpAddr>) -> Self {
        Self(addresses.flat_map(|address| listen(SocketAddr::new(address, 0))).take(MOST_DOORS).collect())
    }

    pub(crate) fn addresses(&self) -> Vec<SocketAddr> {
        self.0.iter().filter_map(|door| door.local_addr().ok()?.as_socket()).collect()
    }

    /// Drops the strangers who did more than knock. A full queue of them would silence the door.
    pub(crate) fn sweep(&self) {
        for door in &self.0 {
            std::iter::from_fn(|| door.accept().ok()).take(MOST_KNOCKS).for_each(drop);
        }
    }
}

impl Drop for Doors {
    // Closing alone would leave them open while a spawned child has yet to call `exec`.
    fn drop(&mut self) {
        self.0.iter().for_each(|door| _ = door.shutdown(Shutdown::Both));
    }
}

fn socket(address: SocketAddr) -> io::Result<CloseOnFork<Socket>> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None).map(CloseOnFork::new)
}

fn listen(address: SocketAddr) -> io::Result<CloseOnFork<Socket>> {
    let door = socket(address)?;
    // A caller who sends nothing then never enters the queue, which a rank that computes would not empty.
    let (option, seconds, len) = (libc::TCP_DEFER_ACCEPT, libc::c_int::MAX, size_of::<libc::c_int>() as _);
    // SAFETY: the option takes one int.
    if unsafe { libc::setsockopt(door.as_raw_fd(), libc::IPPROTO_TCP, option, (&raw const seconds).cast(), len) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // Under more knocks at once than the queue holds, SYN cookies would pass the deferral. Some kernels refuse a filter.
    let _ = door.attach_filter(&ONLY_SYN_AND_RESET);
    door.bind(&address.into())?;
    // The kernel lowers this to its own limit.
    door.listen(i32::MAX)?;
    Ok(door)
}

/// What has come of a knock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Open,
    /// The host answers, but the door has gone.
    Closed,
    /// The network says that there is no way to the host.
    Unreachable,
}

/// A knock that is on its way, or whose answer came at once.
pub(crate) struct Knock(Result<CloseOnFork<Socket>, Answer>);

impl Knock {
    /// An error says nothing about the door: this host is short of descriptors, ports or memory.
    pub(crate) fn at(door: SocketAddr) -> io::Result<Self> {
        let socket = socket(door)?;
        // The drop then resets the connection, and both kernels forget it at once.
        socket.set_linger(Some(Duration::ZERO))?;
        match socket.connect(&door.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => match error.kind() {
                ErrorKind::ConnectionRefused => Ok(Self(Err(Answer::Closed))),
                ErrorKind::NetworkUnreachable | ErrorKind::HostUnreachable => Ok(Self(Err(Answer::Unreachable))),
                _ => Err(error),
            },
            _ => Ok(Self(Ok(socket))),
        }
    }

    /// The answer, if it has come. It is given only once.
    pub(crate) fn answer(&self) -> Option<Answer> {
        let socket = match &self.0 {
            Ok(socket) => socket,
            Err(answer) => return Some(*answer),
        };
        match socket.take_error().ok()?.map(|error| error.kind()) {
            Some(ErrorKind::ConnectionRefused) => Some(Answer::Closed),
            Some(_) => Some(Answer::Unreachable),
            None => socket.peer_addr().is_ok().then_some(Answer::Open),
        }
    }
}

/// Chooses one of each rank's `doors` that `rank` can reach, by knocking once at each address of each host. All ranks
/// must be alive meanwhile: only that tells a firewall from a death. `ours` are all of this host's addresses.
pub(crate) fn survey(
    rank: usize,
    hosts: &[HostId],
    doors: &[Vec<SocketAddr>],
    ours: impl Iterator<Item = IpAddr>,
) -> Vec<Option<SocketAddr>> {
    // An address that several hosts have, as on a container bridge, leads to one of them at most.
    let mut owners: HashMap<IpAddr, Option<HostId>> = ours.map(|address| (address, Some(hosts[rank]))).collect();
    let mut by_address: HashMap<IpAddr, Vec<SocketAddr>> = HashMap::new();
    for (&host, &door) in hosts.iter().zip(doors).flat_map(|(host, doors)| doors.iter().map(move |it| (host, it))) {
        owners.entry(door.ip()).or_insert(Some(host)).take_if(|owner| *owner != host);
        by_address.entry(door.ip()).or_default().push(door);
    }
    by_address.retain(|address, _| owners[address].is_some());
    // Different ranks try different doors, so that no door gets the whole job's knocks.
    let mut untried = by_address.values().map(|doors| doors[rank % doors.len()]);

    let (mut knocks, mut reached) = (Vec::new(), HashSet::new());
    loop {
        let knock = |door: SocketAddr| Some((door.ip(), Knock::at(door).ok()?, Instant::now()));
        knocks.extend(untried.by_ref().filter_map(knock).take(MOST_KNOCKS - knocks.len()));
        let outstanding = knocks.len();
        knocks.retain(|(address, knock, since)| {
            let answer = knock.answer();
            if answer == Some(Answer::Open) {
                reached.insert(*address);
            }
            answer.is_none() && since.elapsed() < SURVEY_PATIENCE
        });
        let chosen = doors.iter().map(|doors| doors.iter().copied().find(|door| reached.contains(&door.ip())));
        if outstanding == 0 || chosen.clone().all(|door| door.is_some()) {
            return chosen.collect();
        }
        std::thread::sleep(SURVEY_NAP);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn knock(door: SocketAddr) -> Answer {
        let (knock, start) = (Knock::at(door).unwrap(), Instant::now());
        let answer = std::iter::repeat_with(|| knock.answer()).take_while(|_| start.elapsed().as_secs() < 10);
        answer.flatten().next().expect("loopback answers")
    }

    #[test]
    fn a_door_answers_more_knocks_than_a_queue_holds_until_it_closes() {
        let doors = Doors::on_loopback();
        let door = doors.addresses()[0];
        doors.0[0].listen(4).unwrap();
        assert!((0..100).all(|_| knock(door) == Answer::Open));
        assert!(doors.0[0].accept().is_err(), "a knock got in");
        drop(doors);
        assert_eq!(knock(door), Answer::Closed);
    }

    #[test]
    fn a_survey_passes_over_an_address_that_does_not_answer() {
        let [closed, open] = [2, 1].map(|last| Doors::on([Ipv4Addr::new(127, 0, 0, last).into()].into_iter()));
        let (dead_end, door) = (closed.addresses()[0], open.addresses()[0]);
        drop(closed);
        let (hosts, doors) = ([HostId::current().unwrap(); 3], [vec![dead_end, door], vec![dead_end], vec![]]);
        assert_eq!(survey(0, &hosts, &doors, std::iter::empty()), [Some(door), None, None]);
    }
}
