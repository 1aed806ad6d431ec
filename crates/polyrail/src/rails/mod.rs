//! The transports that are compiled in, and the choice among them.

mod dispatch;
#[cfg(feature = "mpi")]
mod mpi;

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;

pub(crate) use dispatch::AnyRail;
use dispatch::{Outside, Rail};
use polyrail_launch::Launch;
use polyrail_link::settings::{RailName, Rails};
use polyrail_link::{Connector, Error, Result, Settings, Setup};

/// Every transport of polyrail, compiled in or not. Each is also a cargo feature.
const KNOWN: [&str; 6] = ["shm", "tcp", "mpi", "ofi", "ucx", "sim"];

struct Transport {
    name: &'static str,
    probe: fn(&Settings) -> Result<()>,
    /// How good it is between hosts. `auto` tries those whose probe passes, highest first, and never probes one of 0.
    priority: fn(&Settings) -> u8,
    caveats: &'static [&'static str],
}

/// The priority of libfabric and UCX on a host without an RDMA card: a last resort, for a build without `tcp`.
#[cfg(any(feature = "ofi", feature = "ucx"))]
const WITHOUT_RDMA: u8 = if cfg!(feature = "tcp") { 0 } else { 5 };

const COMPILED: &[Transport] = &[
    #[cfg(feature = "shm")]
    Transport { name: "shm", probe: polyrail_shm::Shm::probe, priority: |_| 0, caveats: &[] },
    #[cfg(feature = "tcp")]
    Transport { name: "tcp", probe: polyrail_tcp::Tcp::probe, priority: |_| 10, caveats: &[] },
    #[cfg(feature = "mpi")]
    Transport { name: "mpi", probe: polyrail_mpi::probe, priority: mpi::priority, caveats: polyrail_mpi::CAVEATS },
    #[cfg(feature = "ofi")]
    Transport {
        name: "ofi",
        probe: polyrail_ofi::Ofi::probe,
        priority: |_| if polyrail_ofi::Ofi::has_hardware() { 20 } else { WITHOUT_RDMA },
        caveats: polyrail_ofi::Ofi::CAVEATS,
    },
    #[cfg(feature = "ucx")]
    Transport {
        name: "ucx",
        probe: polyrail_ucx::Ucx::probe,
        priority: |_| if polyrail_ucx::Ucx::has_hardware() { 30 } else { WITHOUT_RDMA },
        caveats: polyrail_ucx::Ucx::CAVEATS,
    },
    #[cfg(feature = "sim")]
    Transport {
        name: "sim",
        probe: |_| Ok(()),
        priority: |_| 0,
        caveats: &["It joins only the threads of one process."],
    },
];

/// A transport that is compiled in.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransportInfo {
    /// Its name in `POLYRAIL_TRANSPORT`.
    pub name: &'static str,
    /// Whether it can run here, and why not.
    pub usable: Result<()>,
    /// What its library defeats of polyrail's promises.
    pub caveats: &'static [&'static str],
}

/// The transports that are compiled in. It loads their libraries to try them.
pub fn transports(settings: &Settings) -> Vec<TransportInfo> {
    let describe = |transport: &Transport| TransportInfo {
        name: transport.name,
        usable: (transport.probe)(settings),
        caveats: transport.caveats,
    };
    COMPILED.iter().map(describe).collect()
}

/// Checks that every transport which `settings` name is compiled in.
pub fn check_transports(settings: &Settings) -> Result<()> {
    Catalogue::default().check(settings)
}

/// What starts `ranks` local copies of `program` for the transport that `settings` name.
#[cfg_attr(not(feature = "mpi"), expect(unused_variables, reason = "only MPI has a launcher of its own"))]
pub fn launcher(program: impl Into<OsString>, ranks: usize, settings: &Settings) -> Result<Launch> {
    #[cfg(feature = "mpi")]
    if mpi::is_wanted(settings) {
        return Ok(Launch::through(&polyrail_mpi::mpiexec(ranks, settings)?, program));
    }
    Ok(Launch::new(program, ranks))
}

/// The transports that a job can choose from.
#[derive(Default)]
pub(crate) struct Catalogue {
    pub(crate) outside: Vec<Box<dyn Connector>>,
    /// The job's ranks in MPI, once they are known.
    #[cfg(feature = "mpi")]
    pub(crate) communicator: Option<polyrail_mpi::Communicator>,
    /// Whether this process runs alone and must not initialise MPI. A job of one needs no rail.
    pub(crate) skips_mpi: bool,
}

impl Catalogue {
    /// Checks that every rail which the settings name exists.
    pub(crate) fn check(&self, settings: &Settings) -> Result<()> {
        let names: Vec<&str> = COMPILED
            .iter()
            .map(|transport| transport.name)
            .chain(self.outside.iter().map(|outside| outside.name()))
            .collect();
        let Some(RailName { transport, .. }) =
            settings.transport.0.iter().find(|rail| !names.contains(&&*rail.transport))
        else {
            return Ok(());
        };
        let problem = if KNOWN.contains(&&**transport) {
            format!("{transport}, which is not compiled in: enable the cargo feature `{transport}`")
        } else {
            format!("{transport:?}, which is no transport")
        };
        Err(Error::config(format!("POLYRAIL_TRANSPORT names {problem}; this program takes auto, {}", names.join(", "))))
    }

    /// Opens the job's rails, and returns their names too.
    pub(crate) async fn open(&self, mut setup: Setup<'_>) -> Result<(String, Vec<AnyRail>)> {
        let named = &setup.settings.transport;
        let (chosen, rails) = if named.0.is_empty() {
            self.open_best(&mut setup).await?
        } else {
            let mut rails = Vec::new();
            for rail in named.0.iter().filter(|rail| !(self.skips_mpi && rail.transport == "mpi")) {
                let mut setup = setup.for_rail(rail.argument.as_deref());
                rails.push(AnyRail::from(self.open_one(&rail.transport, &mut setup).await?));
            }
            (named.clone(), rails)
        };
        let reached =
            |peer: &usize| *peer == setup.rank || rails.iter().any(|rail| polyrail_link::Link::reaches(rail, *peer));
        match (0..setup.size).find(|peer| !reached(peer)) {
            Some(peer) => Err(Error::config(format!(
                "{chosen} does not reach rank {peer}, which is on another host: add a network rail to POLYRAIL_TRANSPORT, as in shm+tcp"
            ))),
            None => Ok((chosen.to_string(), rails)),
        }
    }

    /// Opens shared memory where ranks share a host, and between hosts the best rail that opens on every rank.
    async fn open_best(&self, setup: &mut Setup<'_>) -> Result<(Rails, Vec<AnyRail>)> {
        let (mut opened, mut failures) = (Vec::new(), Vec::new());
        let has_shm = COMPILED.iter().any(|it| it.name == "shm" && (it.probe)(setup.settings).is_ok());
        let all_have_shm = setup.share(Ok(has_shm)).await?.into_iter().all(|has| has);
        let shares_a_host = setup.hosts.iter().collect::<HashSet<_>>().len() < setup.size;
        if all_have_shm && (shares_a_host || setup.is_one_host()) {
            opened.extend(self.open_first(vec!["shm".into()], setup, &mut failures).await?);
        }
        // Loading a network's library takes time, so ranks on one host first see whether they need any.
        if setup.size > 1 && (opened.is_empty() || !setup.is_one_host()) {
            let candidates = list_network_candidates(setup).await?;
            let Some(network) = self.open_first(candidates, setup, &mut failures).await? else {
                return Err(failures.into_iter().next().map_or_else(
                    || Error::config("no transport that is compiled in can run on all ranks; `polyrail info` says why"),
                    |(_, error)| error,
                ));
            };
            opened.push(network);
        }
        let (names, rails): (Vec<String>, Vec<AnyRail>) = opened.into_iter().unzip();
        let chosen = if names.is_empty() { Rails::default() } else { names.join("+").as_str().into() };
        for (transport, error) in failures.iter().filter(|_| setup.rank == 0) {
            polyrail_link::log!(WARN, %error, "{transport} failed to open, so the job runs on {chosen}");
        }
        Ok((chosen, rails))
    }

    /// Opens the first of `candidates` that opens on every rank, and adds the others that it tried to `failures`.
    async fn open_first(
        &self,
        candidates: Vec<String>,
        setup: &mut Setup<'_>,
        failures: &mut Vec<(String, Error)>,
    ) -> Result<Option<(String, AnyRail)>> {
        for name in candidates {
            let rail = self.open_one(&name, setup).await;
            // A rail may fail on one rank after its last exchange, and all ranks must make the same choice.
            let failed_rank = setup.share(Ok(rail.is_ok())).await.map(|all| all.iter().position(|is_open| !is_open));
            match (rail, failed_rank) {
                (Err(error), Err(_)) | (Ok(_), Err(error)) => return Err(error),
                (Ok(rail), Ok(None)) => return Ok(Some((name, AnyRail::from(rail)))),
                (Ok(_), Ok(Some(rank))) => failures.push((name, Error::transport(format!("it failed on rank {rank}")))),
                (Err(error), Ok(_)) => failures.push((name, error)),
            }
        }
        Ok(None)
    }

    async fn open_one(&self, name: &str, setup: &mut Setup<'_>) -> Result<Rail> {
        match (self.outside.iter().find(|outside| outside.name() == name), name) {
            (Some(outside), _) => outside.open(setup).await.map(|link| Outside(link).into()),
            #[cfg(feature = "shm")]
            (_, "shm") => polyrail_shm::Shm::open(setup).await.map(Rail::from),
            #[cfg(feature = "tcp")]
            (_, "tcp") => polyrail_tcp::Tcp::open(setup).await.map(Rail::from),
            #[cfg(feature = "mpi")]
            (_, "mpi") => self.open_mpi(setup).await.map(Rail::from),
            #[cfg(feature = "ofi")]
            (_, "ofi") => polyrail_ofi::Ofi::open(setup).await.map(Rail::from),
            #[cfg(feature = "ucx")]
            (_, "ucx") => polyrail_ucx::Ucx::open(setup).await.map(Rail::from),
            #[cfg(feature = "sim")]
            (_, "sim") => polyrail_sim::Sim::open(setup).await.map(Rail::from),
            _ => Err(Error::config(format!("the transport {name} is not compiled in"))),
        }
    }
}

/// The rails between hosts whose probe passes on every rank, best first. All ranks get the same list.
async fn list_network_candidates(setup: &mut Setup<'_>) -> Result<Vec<String>> {
    let offer = |transport: &Transport| {
        let priority = (transport.priority)(setup.settings);
        (priority > 0 && (transport.probe)(setup.settings).is_ok()).then(|| (transport.name.to_owned(), priority))
    };
    let local_offers: BTreeMap<String, u8> = COMPILED.iter().filter_map(offer).collect();
    let all = setup.share(Ok(local_offers)).await?;
    let get_lowest_priority = |name: &String| all.iter().map(|offers| offers.get(name)).min().flatten();
    let mut candidates: Vec<_> = all[0].keys().filter_map(|name| Some((get_lowest_priority(name)?, name))).collect();
    candidates.sort_unstable();
    Ok(candidates.into_iter().rev().map(|(_, name)| name.clone()).collect())
}
