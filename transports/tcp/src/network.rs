//! Which of this host's addresses the rail uses, and in what order it tries a peer's.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use if_addrs::IfAddr;
use ipnet::IpNet;
use polyrail_link::{Error, Result};

/// Every rank keeps every rank's addresses, so their number is bounded.
pub(crate) const MOST_ADDRESSES: usize = 16;

/// This host's end of a socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Origin {
    pub(crate) address: IpAddr,
    /// The interface to hold the socket to, where routing alone might choose another.
    pub(crate) device: Option<String>,
}

impl Origin {
    pub(crate) const LOOPBACKS: [Self; 2] = [
        Self { address: IpAddr::V4(Ipv4Addr::LOCALHOST), device: None },
        Self { address: IpAddr::V6(Ipv6Addr::LOCALHOST), device: None },
    ];
}

/// One way to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub(crate) to: SocketAddr,
    /// `None` leaves the choice to the kernel.
    pub(crate) from: Option<Origin>,
}

/// One address of one interface.
#[derive(Clone, Debug)]
struct Local {
    interface: String,
    net: IpNet,
}

/// This host's addresses.
#[derive(Default)]
pub(crate) struct Network {
    all: Vec<Local>,
    /// Those that other hosts may call, best first.
    chosen: Vec<Local>,
    named_by_user: bool,
}

impl Network {
    /// The addresses that `wanted` names by interface or subnet, or all of them.
    pub(crate) fn discover(wanted: Option<&str>) -> Result<Self> {
        let mut found = if_addrs::get_if_addrs()
            .map_err(|cause| Error::transport(format!("tcp cannot list the network interfaces: {cause}")))?;
        found.sort_by_cached_key(|interface| Reverse((interface.is_oper_up(), speed(&interface.name))));
        let describe = |interface: if_addrs::Interface| {
            let prefix = match &interface.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            };
            Some(Local { net: IpNet::new(interface.ip(), prefix).ok()?, interface: interface.name })
        };
        Self::choose(found.into_iter().filter_map(describe).collect(), wanted)
    }

    fn choose(all: Vec<Local>, wanted: Option<&str>) -> Result<Self> {
        let mut chosen = all.clone();
        if let Some(wanted) = wanted.map(str::trim) {
            match wanted.parse::<IpNet>().or_else(|_| wanted.parse::<IpAddr>().map(IpNet::from)) {
                Ok(subnet) => chosen.retain(|local| subnet.contains(&local.net.addr())),
                Err(_) if all.iter().any(|local| local.interface == wanted) => {
                    chosen.retain(|local| local.interface == wanted);
                }
                Err(_) => chosen.retain(|local| local.interface.eq_ignore_ascii_case(wanted)),
            }
            if chosen.is_empty() {
                let present: Vec<_> = all.iter().map(|local| format!("{} ({})", local.interface, local.net)).collect();
                return Err(Error::config(format!(
                    "tcp:{wanted} names no interface or subnet in which this host has an address; it has {}",
                    present.join(", ")
                )));
            }
        }
        chosen.retain(|local| match local.net.addr() {
            IpAddr::V4(address) => !address.is_loopback(),
            IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
        });
        Ok(Self { all, chosen, named_by_user: wanted.is_some() })
    }

    /// Where to listen for other hosts, best first.
    pub(crate) fn origins(&self) -> impl Iterator<Item = Origin> {
        self.chosen.iter().map(|local| self.origin(local))
    }

    /// The ways to a peer on another host that listens on `addresses`, best first.
    pub(crate) fn routes(&self, addresses: &[SocketAddr]) -> Vec<Route> {
        let neighbour = |to: &SocketAddr| self.chosen.iter().find(|local| local.net.contains(&to.ip()));
        // An address that both hosts have, as on a container bridge, would lead back here.
        let is_ours = |to: &SocketAddr| self.all.iter().any(|local| local.net.addr() == to.ip());
        let mut usable: Vec<_> = addresses.iter().filter(|to| !to.ip().is_loopback() && !is_ours(to)).collect();
        usable.sort_by_key(|to| neighbour(to).is_none());
        let route = |to: &SocketAddr| {
            if !self.named_by_user {
                return Some(Route { to: *to, from: None });
            }
            let same_family = || self.chosen.iter().find(|local| local.net.addr().is_ipv4() == to.is_ipv4());
            Some(Route { to: *to, from: Some(self.origin(neighbour(to).or_else(same_family)?)) })
        };
        usable.into_iter().filter_map(route).collect()
    }

    fn origin(&self, local: &Local) -> Origin {
        let shares_subnet =
            |other: &Local| other.interface != local.interface && other.net.trunc() == local.net.trunc();
        let pinned = self.named_by_user && self.all.iter().any(shares_subnet);
        // What follows a colon labels an address, not a device.
        let device = local.interface.split(':').next().filter(|_| pinned).map(String::from);
        Origin { address: local.net.addr(), device }
    }
}

/// The speed of an interface in Mbit/s, if it is hardware that has one. Bridges and tunnels claim speeds that they lack.
fn speed(interface: &str) -> Option<u32> {
    let directory = std::path::Path::new("/sys/class/net").join(interface);
    let is_hardware = directory.join("device").exists() || directory.join("bonding").exists();
    is_hardware.then(|| std::fs::read_to_string(directory.join("speed")).ok()?.trim().parse().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(wanted: Option<&str>) -> Result<Network> {
        let addresses = [
            ("lo", "127.0.0.1/8"),
            ("docker0", "172.17.0.1/16"),
            ("eth0", "10.1.0.1/16"),
            ("eth0", "fe80::1/64"),
            ("eth1", "fd00::1/64"),
            ("ib0", "10.2.0.1/16"),
            ("ib1", "10.2.0.2/16"),
        ];
        let all = addresses.map(|(interface, net)| Local { interface: interface.into(), net: net.parse().unwrap() });
        Network::choose(all.into(), wanted)
    }

    fn listens_on(wanted: Option<&str>) -> Vec<String> {
        host(wanted).unwrap().origins().map(|origin| origin.address.to_string()).collect()
    }

    #[test]
    fn addresses_are_chosen_by_interface_or_subnet() {
        assert_eq!(listens_on(None), ["172.17.0.1", "10.1.0.1", "fd00::1", "10.2.0.1", "10.2.0.2"]);
        assert_eq!(listens_on(Some(" ETH0 ")), ["10.1.0.1"]);
        assert_eq!(listens_on(Some("10.2.0.0/16")), ["10.2.0.1", "10.2.0.2"]);
        assert_eq!(listens_on(Some("fd00::/8")), ["fd00::1"]);
        assert_eq!(listens_on(Some("10.2.0.2")), ["10.2.0.2"]);
    }

    #[test]
    fn a_wrong_name_lists_the_real_ones() {
        let message = host(Some("eth7")).err().unwrap().to_string();
        assert!(message.contains("tcp:eth7") && message.contains("eth0 (10.1.0.1/16)"), "{message}");
    }

    #[test]
    fn neighbours_come_first_and_our_own_addresses_never() {
        let theirs = ["127.0.0.1:1", "172.17.0.1:2", "192.0.2.9:3", "10.1.0.9:4"].map(|to| to.parse().unwrap());
        let ports: Vec<_> = host(None).unwrap().routes(&theirs).iter().map(|route| route.to.port()).collect();
        assert_eq!(ports, [4, 3]);
    }

    #[test]
    fn a_named_interface_is_pinned_only_where_another_shares_its_subnet() {
        let device = |wanted| host(Some(wanted)).unwrap().origins().next().unwrap().device;
        assert_eq!(device("eth0"), None);
        assert_eq!(device("ib1").as_deref(), Some("ib1"));
    }
}
