//! What a rail gets while the job starts.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Link, Pool, Result, Settings};

/// How ranks find each other before any rail exists: a launcher's key-value store, or the embedding runtime's own.
#[async_trait]
pub trait Exchange: Send {
    /// This process's rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Whether only the job's ranks can read what is exchanged, so that it may carry the job's secret. If not, the user
    /// must set `POLYRAIL_SECRET`.
    fn is_private(&self) -> bool;

    /// Gives `mine` to every rank, and returns what each gave, by rank. All ranks call it the same number of times.
    async fn all_gather(&mut self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// Tells the launcher that the exchange is over. Called once, when the rails are open.
    async fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Gives every rank this rank's value, and returns theirs by rank. If any rank failed, all get an error that names it.
pub async fn share<T: Serialize + DeserializeOwned>(exchange: &mut dyn Exchange, mine: Result<T>) -> Result<Vec<T>> {
    let encoded = postcard::to_stdvec(&mine.as_ref().map_err(Error::to_string)).map_err(Error::bootstrap)?;
    let gathered = exchange.all_gather(encoded).await;
    mine?;
    let decode = |(rank, bytes): (usize, &Vec<u8>)| {
        postcard::from_bytes::<Result<T, String>>(bytes)
            .unwrap_or_else(|_| Err("its greeting is unreadable: is it another version of polyrail?".into()))
            .map_err(|cause| Error::bootstrap(format!("rank {rank} could not start: {cause}")).with_peer(rank))
    };
    gathered?.iter().enumerate().map(decode).collect()
}

/// Opens a transport that was written outside polyrail.
#[async_trait]
pub trait Connector: Send + Sync {
    /// Its name in `POLYRAIL_TRANSPORT`, in lower case.
    fn name(&self) -> &str;

    /// Opens the rail. Every rank does so at the same point.
    async fn open(&self, setup: &mut Setup<'_>) -> Result<Box<dyn Link>>;
}

/// The job as a rail finds it. Every rank opens the same rails in the same order.
#[non_exhaustive]
pub struct Setup<'a> {
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Where each rank runs.
    pub hosts: &'a [HostId],
    /// What a peer must prove that it knows.
    pub secret: &'a Secret,
    /// The job's settings.
    pub settings: &'a Settings,
    /// What follows the rail's name in `POLYRAIL_TRANSPORT`, as `eth0` in `tcp:eth0`.
    pub argument: Option<&'a str>,
    /// This rank's pool.
    pub pool: &'a Arc<Pool>,
    /// Whether this host has more ranks than cores for them.
    pub crowded: bool,
    exchange: &'a mut dyn Exchange,
}

impl<'a> Setup<'a> {
    /// The setup for a rail without an argument.
    pub fn new(
        exchange: &'a mut dyn Exchange,
        hosts: &'a [HostId],
        secret: &'a Secret,
        settings: &'a Settings,
        pool: &'a Arc<Pool>,
    ) -> Self {
        Self {
            rank: exchange.rank(),
            size: exchange.size(),
            hosts,
            secret,
            settings,
            argument: None,
            pool,
            crowded: false,
            exchange,
        }
    }

    /// The setup for one rail.
    pub fn for_rail<'b>(&'b mut self, argument: Option<&'b str>) -> Setup<'b> {
        Setup { argument, exchange: &mut *self.exchange, ..*self }
    }

    /// Whether all ranks share this host, so that a rail must listen on loopback alone.
    pub fn is_one_host(&self) -> bool {
        self.hosts.iter().all(|host| *host == self.hosts[self.rank])
    }

    /// Gives every rank this rank's value, such as its address, and returns theirs by rank.
    ///
    /// Pass a failure in instead of returning early: then every rank gets the error, and none waits.
    pub async fn share<T: Serialize + DeserializeOwned>(&mut self, mine: Result<T>) -> Result<Vec<T>> {
        share(self.exchange, mine).await
    }
}

/// A running kernel and one of its network namespaces. Ranks with equal ids share loopback and can share memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HostId {
    boot: u128,
    network: u64,
}

impl HostId {
    /// The calling thread's host.
    pub fn current() -> Result<Self> {
        let identify = || -> Result<Self, Box<dyn std::error::Error>> {
            let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().replace('-', "");
            let network = std::fs::metadata("/proc/thread-self/ns/net")?.ino();
            Ok(Self { boot: u128::from_str_radix(&boot, 16)?, network })
        };
        identify().map_err(|cause| Error::bootstrap(cause).during("identifying this host through /proc"))
    }
}

/// The key that the ranks of one job share. It compares in constant time and never prints.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret(Vec<u8>);

impl Secret {
    /// 32 bytes from the system's generator.
    pub fn random() -> Result<Self> {
        let mut bytes = vec![0; 32];
        getrandom::fill(&mut bytes).map_err(|cause| Error::bootstrap(cause).during("drawing a secret"))?;
        Ok(Self(bytes))
    }

    /// The key, of any length.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        constant_time_eq::constant_time_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}
