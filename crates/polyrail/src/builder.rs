//! Starting a rank.

use std::time::{Duration, Instant};

use polyrail_bootstrap::Role;
use polyrail_collectives::Tuning;
use polyrail_engine::Group;
use polyrail_link::settings::{Origin, Progress};
use polyrail_link::{Config, Connector, Error, Exchange, Pool, Result, Settings, Setup};
use polyrail_strategy::Strategies;

use crate::engine::{Core, Driver, Shared};
use crate::greeting::{Gathering, greet};
use crate::rails::{Catalogue, launcher};
use crate::{Comm, Engine, Job, observe};

/// Communicators are numbered by their creator's rank, which has this much room.
const MAX_RANKS: usize = 1 << 22;
/// The default of `POLYRAIL_SPIN` under a CPU quota. Yielding saves none of the quota, and only sleeping does.
const SPIN_UNDER_QUOTA: Duration = Duration::from_micros(50);

/// Joins the job that started this process. Without a launcher, or as the child of a rank, it is rank 0 of 1.
pub fn init() -> Result<Job> {
    Job::builder().init()
}

/// Like [`init`], but without a launcher it starts this program again as `ranks` local ranks.
///
/// The process that starts them does not return: it exits with their status. So call this first in `main`.
pub fn launch(ranks: usize) -> Result<Job> {
    Job::builder().launch(ranks)
}

/// The parts of a job that a program may bring itself. Made by [`Job::builder`].
#[derive(Default)]
#[must_use]
pub struct Builder {
    config: Config,
    strategy: Option<Strategies>,
    catalogue: Catalogue,
    exchange: Option<Box<dyn Exchange>>,
}

impl Builder {
    /// The program's values for settings.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// A strategy of the program's own. The user's `POLYRAIL_STRATEGY` wins over it.
    #[cfg(feature = "strategy")]
    pub fn strategy(self, strategy: impl crate::strategy::Strategy + 'static) -> Self {
        Self { strategy: Some(Strategies::Custom(std::sync::Arc::new(strategy))), ..self }
    }

    /// Adds a transport that was written outside polyrail. `POLYRAIL_TRANSPORT`, or the configuration, selects it.
    pub fn transport(mut self, connector: impl Connector + 'static) -> Self {
        self.catalogue.outside.push(Box::new(connector));
        self
    }

    /// How the ranks find each other, in place of a launcher.
    pub fn exchange(self, exchange: impl Exchange + 'static) -> Self {
        Self { exchange: Some(Box::new(exchange)), ..self }
    }

    /// Starts a job among the ranks of an MPI communicator of the program's, which all call this together.
    ///
    /// polyrail works on duplicates, so the program's own messages, wildcards included, never meet polyrail's. The
    /// transport is `mpi` unless the settings name another. That one needs `MPI_THREAD_MULTIPLE`, or else manual
    /// progress. The program finalises MPI itself, after it has shut the job down.
    #[cfg(feature = "mpi")]
    pub fn adopt(mut self, communicator: &impl crate::mpi::raw::AsRaw<Raw = crate::mpi::ffi::MPI_Comm>) -> Result<Job> {
        if self.config.transport == polyrail_link::settings::Choice::Unset {
            self.config = self.config.transport("mpi");
        }
        let patience = self.config.resolve()?.start_timeout;
        self.catalogue.communicator = Some(polyrail_mpi::Communicator::adopt(communicator, patience)?);
        self.init()
    }

    /// As [`launch`].
    pub fn launch(self, ranks: usize) -> Result<Job> {
        if self.exchange.is_some() || polyrail_bootstrap::is_launched() {
            return self.init();
        }
        let settings = self.config.resolve()?;
        if settings.fake_size.is_some() {
            return self.init();
        }
        self.catalogue.check(&settings)?;
        let program =
            std::env::current_exe().map_err(|cause| Error::bootstrap(cause).during("finding this program"))?;
        let outcome = launcher(program, ranks, &settings)?.args(std::env::args_os().skip(1)).run()?;
        std::process::exit(outcome.code().into())
    }

    /// As [`init`].
    pub fn init(self) -> Result<Job> {
        pollster::block_on(self.init_async())
    }

    /// The same, for an [exchange](Self::exchange) that needs the caller's executor. Each rank needs its own thread.
    ///
    /// If the future is dropped, this rank does not join, and the others fail as their exchange finds that out.
    pub async fn init_async(mut self) -> Result<Job> {
        // Before any thread is spawned, while it is quick.
        polyrail_progress::enable_bias();
        let mut settings = self.config.resolve()?;
        if let Some(job) = dry_run(&settings).transpose() {
            warn(&settings);
            return job;
        }
        if settings.trace.is_some() && self.exchange.is_none() && polyrail_bootstrap::get_role() == Role::ChildOfRank {
            // The file is the parent's job's, and would be replaced.
            settings.trace = None;
        }
        // MPI logs warnings as it starts, before the rank is known.
        observe::start_logging(&settings, polyrail_link::logging::rank());
        // A misspelt variable may be why the launcher cannot be reached.
        let mut exchange = self.find_exchange(&settings).inspect_err(|_| warn(&settings))?;
        let (rank, size) = (exchange.rank(), exchange.size());
        polyrail_link::logging::set_rank(rank);
        if rank == 0 {
            warn(&settings);
        }
        let pool = check(&settings, rank, size)
            .and(self.catalogue.check(&settings))
            .and_then(|()| Pool::new(settings.pool_size.0));
        let Gathering { hosts, secret, crowded, exceeds_quota } =
            greet(&mut *exchange, &settings, pool.as_ref().map(drop).map_err(Error::clone)).await?;
        let pool = pool?;
        if exceeds_quota && settings.get_origin("POLYRAIL_SPIN") == Some(Origin::Default) {
            settings.spin = SPIN_UNDER_QUOTA;
        }
        let observer = observe::observer(&mut *exchange, &settings).await?;
        let mut setup = Setup::new(&mut *exchange, &hosts, &secret, &settings, &pool);
        setup.crowded = crowded;
        let (transport, rails) = self.catalogue.open(setup).await?;
        exchange.finish().await?;

        let chosen_by_user = settings.get_origin("POLYRAIL_STRATEGY") == Some(Origin::Environment);
        let strategy =
            self.strategy.filter(|_| !chosen_by_user).unwrap_or_else(|| Strategies::named(settings.strategy));
        let mut core = Core::new(rank, size, rails, strategy, &settings, start_clock());
        observer.into_iter().for_each(|observer| core.observe(observer));
        polyrail_link::log!(INFO, size, transport, crowded, "joined the job");
        let driver = Driver::start(core, &settings, crowded)?;
        let engine = Engine::new(driver, Shared { settings, transport, pool, hosts, crowded });
        Ok(Job::new(Comm::new(engine, 0, Group::world(size), rank)))
    }

    fn find_exchange(&mut self, settings: &Settings) -> Result<Box<dyn Exchange>> {
        #[cfg(feature = "mpi")]
        if self.exchange.is_none() {
            self.exchange = self.catalogue.exchange_over_mpi(settings)?;
        }
        match self.exchange.take() {
            Some(exchange) => Ok(exchange),
            None => Ok(polyrail_bootstrap::detect(settings)?.unwrap_or_else(alone)),
        }
    }
}

fn warn(settings: &Settings) {
    settings.warnings().iter().for_each(|warning| eprintln!("polyrail: warning: {warning}"));
}

/// The job of a dry run, if the settings ask for one. It has no rails.
fn dry_run(settings: &Settings) -> Result<Option<Job>> {
    let (rank, size) = match (settings.fake_rank, settings.fake_size) {
        (0, None) => return Ok(None),
        (rank, Some(size)) if rank < size && size <= MAX_RANKS => (rank, size),
        (rank, _) => {
            let range = format!("from {} to {MAX_RANKS}", rank.saturating_add(1));
            return Err(Error::config(format!("POLYRAIL_FAKE_RANK is {rank}, so POLYRAIL_FAKE_SIZE must be {range}")));
        }
    };
    check(settings, rank, size)?;
    observe::start_logging(settings, rank);
    eprintln!("polyrail: DRY RUN as rank {rank} of {size}: nothing moves, and the results are not real");
    let strategy = Strategies::named(settings.strategy);
    let core = Core::new(rank, size, Vec::new(), strategy, settings, start_clock());
    let (driver, pool) = (Driver::start(core, settings, false)?, Pool::new(settings.pool_size.0)?);
    let hosts = vec![polyrail_link::HostId::current()?; size];
    let shared = Shared { settings: settings.clone(), transport: "none (dry run)".into(), pool, hosts, crowded: false };
    Ok(Some(Job::new(Comm::new(Engine::new(driver, shared), 0, Group::world(size), rank))))
}

fn start_clock() -> polyrail_strategy::Clock {
    let start = Instant::now();
    Box::new(move || start.elapsed())
}

fn alone() -> Box<dyn Exchange> {
    Box::new(polyrail_bootstrap::in_process(1).remove(0))
}

fn check(settings: &Settings, rank: usize, size: usize) -> Result<()> {
    if rank >= size || size > MAX_RANKS {
        return Err(Error::bootstrap(format!(
            "the exchange says rank {rank} of {size}; a job has up to {MAX_RANKS} ranks"
        )));
    }
    if settings.funnel && settings.progress != Progress::Dedicated {
        return Err(Error::config("POLYRAIL_FUNNEL needs POLYRAIL_PROGRESS=dedicated"));
    }
    let placements = [
        ("POLYRAIL_PROGRESS_CORE", settings.progress_core.is_some()),
        ("POLYRAIL_PROGRESS_RESERVE", settings.progress_reserve),
    ];
    for (name, is_set) in placements {
        // A user who overrides the program's dedicated thread overrides the program's placement of it too.
        let is_overridden = settings.get_origin(name) == Some(Origin::Program)
            && settings.get_origin("POLYRAIL_PROGRESS") == Some(Origin::Environment);
        if is_set && settings.progress != Progress::Dedicated && !is_overridden {
            return Err(Error::config(format!("{name} needs POLYRAIL_PROGRESS=dedicated")));
        }
    }
    Tuning::new(settings).check()
}
