//! The first exchange of a job, in which ranks check that they belong together.

use std::collections::HashMap;

use polyrail_bootstrap::cpus::CpuQuota;
use polyrail_link::{CpuMask, Error, Exchange, HostId, Result, Secret, Settings, share};
use serde::{Deserialize, Serialize};

/// Changes whenever the frames, the rails' formats or the greeting do.
const WIRE_VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Greeting {
    host: HostId,
    cores: CpuMask,
    quotas: Vec<CpuQuota>,
    /// The values of the settings that must agree, in the table's order.
    job_wide: Vec<String>,
    secret: SecretWord,
}

#[derive(Serialize, Deserialize)]
enum SecretWord {
    /// The user gave one, so it does not travel.
    Given,
    /// Rank 0 drew this one.
    Drawn(Secret),
    Expected,
}

/// What the ranks have learnt of each other.
pub(crate) struct Gathering {
    pub(crate) hosts: Vec<HostId>,
    pub(crate) secret: Secret,
    /// Whether this host's ranks outnumber their cores, or their CPU quota. All ranks of a host agree on it.
    pub(crate) crowded: bool,
    /// Whether a cgroup would throttle this rank if all its ranks polled.
    pub(crate) exceeds_quota: bool,
}

impl Greeting {
    fn new(exchange: &dyn Exchange, settings: &Settings) -> Result<Self> {
        let secret = match (&settings.secret, exchange.is_private(), exchange.rank()) {
            (Some(_), ..) => SecretWord::Given,
            (None, true, 0) => SecretWord::Drawn(Secret::random()?),
            (None, true, _) => SecretWord::Expected,
            (None, false, _) => {
                return Err(Error::config(
                    "this launcher cannot carry a secret privately: set POLYRAIL_SECRET to the same random text on every rank",
                ));
            }
        };
        let cores =
            CpuMask::read_affinity().map_err(|cause| Error::bootstrap(cause).during("reading this rank's cores"))?;
        let job_wide = settings.rows().iter().filter(|row| row.job_wide).map(|row| row.value.clone()).collect();
        Ok(Self { host: HostId::current()?, cores, quotas: CpuQuota::read_all(), job_wide, secret })
    }
}

/// `ready` is the rank's failure so far, if any, which all the others then hear of.
pub(crate) async fn greet(exchange: &mut dyn Exchange, settings: &Settings, ready: Result<()>) -> Result<Gathering> {
    let mine = ready.and_then(|()| Greeting::new(exchange, settings));
    let mine = mine.and_then(|mine| postcard::to_stdvec(&mine).map_err(Error::bootstrap));
    let read = |(rank, (version, bytes)): (usize, (u32, Vec<u8>))| {
        let refusal = || {
            Error::config(format!(
                "rank {rank} speaks wire version {version}, and this rank {WIRE_VERSION}: build all with one polyrail"
            ))
        };
        postcard::from_bytes(&bytes).ok().filter(|_| version == WIRE_VERSION).ok_or_else(refusal)
    };
    let all = share(exchange, mine.map(|mine| (WIRE_VERSION, mine))).await?;
    let all: Vec<Greeting> = all.into_iter().enumerate().map(read).collect::<Result<_>>()?;
    check_agreement(&all, settings)?;

    let neighbours = || all.iter().filter(|other| other.host == all[exchange.rank()].host);
    let cores: CpuMask = neighbours().flat_map(|other| other.cores.iter()).collect();
    let mut rank_counts = HashMap::new();
    neighbours().flat_map(|other| &other.quotas).for_each(|quota| *rank_counts.entry(quota).or_insert(0) += 1);
    let exceeds_quota = |rank: &Greeting| rank.quotas.iter().any(|quota| rank_counts[quota] > quota.cpu_count);
    let secret = match (&settings.secret, &all[0].secret) {
        (Some(secret), _) | (None, SecretWord::Drawn(secret)) => secret.clone(),
        _ => return Err(Error::bootstrap("rank 0 sent no secret")),
    };
    Ok(Gathering {
        hosts: all.iter().map(|other| other.host).collect(),
        secret,
        crowded: neighbours().count() > cores.iter().count() || neighbours().any(exceeds_quota),
        exceeds_quota: exceeds_quota(&all[exchange.rank()]),
    })
}

/// Compares all with rank 0, so that every rank gives the same error.
fn check_agreement(all: &[Greeting], settings: &Settings) -> Result<()> {
    let given = |greeting: &Greeting| matches!(greeting.secret, SecretWord::Given);
    for (rank, other) in all.iter().enumerate() {
        let rows = settings.rows().iter().filter(|row| row.job_wide);
        let mut values = rows.zip(all[0].job_wide.iter().zip(&other.job_wide));
        if let Some((row, (first, theirs))) = values.find(|(_, (first, theirs))| first != theirs) {
            let name = &row.name;
            return Err(Error::config(format!(
                "{name} must be the same on all ranks, but is {first} on rank 0 and {theirs} on rank {rank}"
            )));
        }
        if given(other) != given(&all[0]) {
            return Err(Error::config(format!("POLYRAIL_SECRET is set on only one of ranks 0 and {rank}")));
        }
    }
    Ok(())
}
