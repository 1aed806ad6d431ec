//! The table of settings. The parser, the defaults, `polyrail info` and the reference page all come from it.

use std::time::Duration;

use super::{Algorithms, Choice, Entry, LogLevel, Progress, Rails, Report, Resolver, Size, StrategyName};
use crate::{Result, Secret};

/// Whether every rank must have the same value.
const JOB_WIDE: bool = true;
const PER_RANK: bool = false;

macro_rules! settings {
    ($($(#[doc = $help:literal])+ $field:ident: $type:ty = $default:literal, $job_wide:ident;)+) => {
        /// What a program asks for. The user's `POLYRAIL_*` variables win, except over [`Choice::Require`].
        #[derive(Clone, Debug, Default)]
        #[non_exhaustive]
        pub struct Config {
            $($(#[doc = $help])+ pub $field: Choice<$type>,)+
        }

        impl Config {
            $($(#[doc = $help])+
            #[must_use]
            pub fn $field(mut self, value: impl Into<$type>) -> Self {
                self.$field = Choice::Prefer(value.into());
                self
            })+

            pub(super) fn fill(&self, mut resolver: Resolver) -> Result<Settings> {
                Ok(Settings {
                    $($field: {
                        let (field, help) = (stringify!($field), concat!($($help),+));
                        resolver.pick(Entry { field, help, default: $default, job_wide: $job_wide }, &self.$field)?
                    },)+
                    report: resolver.finish(),
                })
            }
        }

        /// The value of every setting.
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[doc = $help])+ pub $field: $type,)+
            pub(super) report: Report,
        }
    };
}

settings! {
    /// The rails, joined by `+`, as in `shm+tcp` or `tcp:eth0+tcp:eth1`. With `auto`, ranks that can share memory do,
    /// and the rest use the best network rail that every rank can run.
    transport: Rails = "auto", JOB_WIDE;
    /// How messages leave the backlog: `fifo` one by one, `aggregate` packed together, `priority` packed and most
    /// urgent first.
    strategy: StrategyName = "priority", PER_RANK;
    /// Who moves operations: `automatic` (callers, and a parked thread when they do not), `dedicated` (a thread that
    /// polls) or `manual` (callers only).
    progress: Progress = "automatic", PER_RANK;
    /// The core that the dedicated progress thread is pinned to.
    progress_core: Option<usize> = "none", PER_RANK;
    /// Whether the dedicated thread gets its core to itself. The thread that starts polyrail, and those that it spawns
    /// later, then keep off that core: the one named above, or else the rank's last.
    progress_reserve: bool = "off", PER_RANK;
    /// Whether posts leave the rails to the dedicated progress thread, instead of calling them directly.
    funnel: bool = "off", PER_RANK;
    /// How long a waiting thread keeps polling, after the last traffic, before it sleeps. When it is not set and a
    /// cgroup's CPU quota is below its rank count, it is 50us.
    spin: Duration = "1ms", PER_RANK;
    /// The largest message that is sent before its receive is posted, in place of each rail's own choice. A rail's
    /// frame size caps it.
    eager_limit: Option<Size> = "none", PER_RANK;
    /// Whether every send waits for its receive. A program that finishes this way never depends on buffering.
    synchronous: bool = "off", PER_RANK;
    /// The memory that a rank may spend on messages that came before their receives. Each peer gets an equal share,
    /// of at most an eighth and at least 16 KiB. Cooperative sends may take half as much again.
    unexpected_limit: Size = "32 MiB", JOB_WIDE;
    /// The most that the pool can hold. It takes memory only as it is used.
    pool_size: Size = "64 GiB", PER_RANK;
    /// Whether large messages, gets and puts may go straight to a peer's memory. Off forces the tag handshake.
    direct: bool = "on", PER_RANK;
    /// Whether the shm rail may use cross-memory attach, where the system allows it.
    shm_cma: bool = "on", PER_RANK;
    /// How many MPI tags the mpi rail draws from for the chunks that it sends to one peer. `MPI_TAG_UB` caps it.
    mpi_tags: usize = "32768", PER_RANK;
    /// The program that starts ranks for the mpi rail, in place of the `mpiexec` beside the library.
    mpi_exec: Option<String> = "none", PER_RANK;
    /// Whether a handle's value goes to each rank only once until it is written again.
    cache: bool = "on", JOB_WIDE;
    /// Whether sends of one handle to several ranks merge into a tree.
    cooperative_sends: bool = "on", PER_RANK;
    /// Whether the transfers of handles take the priorities of their tasks and sends. Off, all have priority 0.
    priorities: bool = "on", PER_RANK;
    /// The memory for copies of handles that other ranks own. Transfers wait for room within it.
    copy_limit: Option<Size> = "none", PER_RANK;
    /// How many unfinished tasks and transfers make `Flow::wait_for_room` hold a submitter back.
    task_window: usize = "10000", PER_RANK;
    /// Makes this process a dry run of one rank in a job of this size. Nothing moves, and the results are not real.
    fake_size: Option<usize> = "none", PER_RANK;
    /// The rank that a dry run plays.
    fake_rank: usize = "0", PER_RANK;
    /// The priority of the `tuned` collectives, which choose by size and rank count. `basic` has 10, and 0 is off.
    coll_tuned_priority: usize = "30", JOB_WIDE;
    /// The priority of the `host` collectives, for ranks that share a host. 0 is off.
    coll_host_priority: usize = "40", JOB_WIDE;
    /// The priority of the `inter` collectives, which join two groups through their leaders. 0 is off.
    coll_inter_priority: usize = "40", JOB_WIDE;
    /// The `inter` collectives decline when both groups are smaller than this.
    coll_inter_crossover: usize = "4", JOB_WIDE;
    /// Algorithms that `tuned` must use, as in `all_reduce=ring,broadcast=tree`.
    coll_algorithms: Algorithms = "auto", JOB_WIDE;
    /// Makes collectives count each run of this many ranks on a host as a host of its own, such as a socket.
    coll_ranks_per_host: Option<usize> = "none", JOB_WIDE;
    /// The least severe events that are printed on stderr: `off`, `error`, `warn`, `info`, `debug` or `trace`.
    /// When it is not set, an event that the program's own subscriber accepts is not printed a second time.
    log: LogLevel = "warn", PER_RANK;
    /// Whether every send, receive, get and put is printed on stderr.
    log_messages: bool = "off", PER_RANK;
    /// Whether each rank prints its statistics on stderr when it leaves the job.
    statistics: bool = "off", PER_RANK;
    /// The file, which all ranks must share, for a timeline of their transfers that opens in Perfetto.
    trace: Option<String> = "none", JOB_WIDE;
    /// How long a rank waits, with nothing moving, before it says on stderr what it waits for. It keeps waiting.
    stall_report: Option<Duration> = "30s", PER_RANK;
    /// How long shutdown waits for live peers to match this rank's pending operations. With `none` it waits for as long
    /// as they take.
    shutdown_timeout: Option<Duration> = "none", PER_RANK;
    /// How long a peer's host may stay silent or unreachable before the peer counts as failed.
    peer_timeout: Duration = "30s", PER_RANK;
    /// How long a rank waits for the others while the job starts. Time spent suspended does not count.
    start_timeout: Duration = "5m", PER_RANK;
    /// The job's secret, for launchers that cannot carry one privately.
    secret: Option<Secret> = "none", PER_RANK;
    /// The port at `MASTER_ADDR` where the ranks meet, when something else holds `MASTER_PORT`.
    master_port: Option<usize> = "none", PER_RANK;
    /// The libpmix to load under a PMIx launcher, in place of the system's.
    pmix_library: Option<String> = "none", PER_RANK;
}

impl Settings {
    /// How long a rail waits for its last frames to leave. By then every peer has all that it needs from this rank.
    pub fn get_close_timeout(&self) -> Duration {
        self.shutdown_timeout.unwrap_or(self.peer_timeout)
    }
}
