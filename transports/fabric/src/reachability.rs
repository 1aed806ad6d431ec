//! The check, while the job starts, that the library reaches the other hosts.
//!
//! Later, a peer that accepts no connection cannot be told from one that computes. Now every rank is polling, so a
//! timeout is proof. The check also connects the ranks that no kernel can watch, so that the library sees them die.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use polyrail_link::foreign::Unheard;
use polyrail_link::{Error, HostId, Result, Setup};

use crate::door::interfaces;
use crate::{Carrier, Kind, Peers};

/// Ranks leave an exchange at different times, so a shorter `POLYRAIL_PEER_TIMEOUT` counts as this.
const MIN_TIMEOUT: Duration = Duration::from_secs(5);
/// A longer pause between two polls counts as this, since the whole job may have been suspended.
const MAX_COUNTED_PAUSE: Duration = Duration::from_millis(100);
const IDLE_SLEEP: Duration = Duration::from_micros(200);

/// The IP addresses that several hosts of the job have, as on a container bridge. All ranks call this together.
pub async fn find_duplicate_addresses(setup: &mut Setup<'_>) -> Result<HashSet<IpAddr>> {
    if setup.is_one_host() {
        return Ok(HashSet::new());
    }
    let local: Vec<IpAddr> = interfaces().into_iter().map(|(_, address)| address).collect();
    let all = setup.share(Ok(local.clone())).await?.into_iter().zip(setup.hosts);
    let remote = all.filter(|(_, host)| **host != setup.hosts[setup.rank]).flat_map(|(addresses, _)| addresses);
    Ok(remote.filter(|address| local.contains(address)).collect())
}

/// The ranks that `rank` exchanges a message with. Every rank has one on the next host and one on the previous host,
/// and a rank that `has_unwatched_peer` has all others. The relation is symmetric.
fn select_partners(rank: usize, hosts: &[HostId], has_unwatched_peer: &[bool]) -> Vec<usize> {
    let mut by_host: BTreeMap<HostId, Vec<usize>> = BTreeMap::new();
    hosts.iter().enumerate().for_each(|(rank, &host)| by_host.entry(host).or_default().push(rank));
    let groups: Vec<Vec<usize>> = by_host.into_values().collect();
    let mut is_partner: Vec<bool> = has_unwatched_peer.iter().map(|&it| it || has_unwatched_peer[rank]).collect();
    for (group, next_group) in groups.iter().zip(groups.iter().cycle().skip(1)) {
        let pair_count = group.len().max(next_group.len());
        for (&first, &second) in group.iter().cycle().zip(next_group.iter().cycle()).take(pair_count) {
            is_partner[first] |= second == rank;
            is_partner[second] |= first == rank;
        }
    }
    (0..hosts.len()).filter(|&peer| peer != rank && is_partner[peer]).collect()
}

impl Peers {
    /// Exchanges a message with ranks on other hosts. All ranks call this together, and all get an error if any fails.
    pub async fn check_reachability(&mut self, carrier: &mut impl Carrier, setup: &mut Setup<'_>) -> Result<()> {
        if setup.is_one_host() {
            return Ok(());
        }
        let has_unwatched_peer = setup.share(Ok(self.watch.find_unwatchable_peer().is_some())).await?;
        let partners = select_partners(setup.rank, setup.hosts, &has_unwatched_peer);
        let outcome = self.exchange_flushes(carrier, partners, setup.settings.peer_timeout.max(MIN_TIMEOUT));
        setup.share(outcome).await.map(drop)
    }

    fn exchange_flushes(
        &mut self,
        carrier: &mut impl Carrier,
        mut pending: Vec<usize>,
        timeout: Duration,
    ) -> Result<()> {
        let (mut unsent, mut waited, mut last_poll) = (pending.clone(), Duration::ZERO, Instant::now());
        while !pending.is_empty() && waited < timeout {
            unsent.retain(|&peer| !self.send(carrier, peer, Kind::Flush, &[], &[]));
            if !self.poll(carrier, &mut Unheard) {
                std::thread::sleep(IDLE_SLEEP);
            }
            if let Some(departure) = self.departures.first() {
                let (peer, cause) = (departure.peer, departure.cause.as_deref().unwrap_or_default());
                return Err(Error::transport(format!("no response from rank {peer}: {cause}")).with_peer(peer));
            }
            // This rank stops polling next, so nothing that a peer waits for may still need it.
            pending.retain(|&peer| {
                let state = &self.all[peer];
                state.window.is_unused() || !state.window.is_drained() || state.creditor || carrier.is_sending_to(peer)
            });
            waited += std::mem::replace(&mut last_poll, Instant::now()).elapsed().min(MAX_COUNTED_PAUSE);
        }
        match pending.into_iter().find(|&peer| !self.all[peer].has_received) {
            Some(peer) => Err(Error::transport(format!(
                "no response from rank {peer} within {timeout:?} (POLYRAIL_PEER_TIMEOUT): name an interface or device \
                 that reaches its host in POLYRAIL_TRANSPORT"
            ))
            .with_peer(peer)),
            None => Ok(()),
        }
    }
}
