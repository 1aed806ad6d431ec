//! The workloads by name.

use std::fmt;
use std::str::FromStr;

use polyrail::settings::Size;
use polyrail::{Comm, Error, Result};
use strum::{EnumMessage, IntoEnumIterator};

use super::buffer::Memory;
use super::sampling::Trial;
use super::{absence, collectives, handles, interfaces, layouts, messages, one_sided};

/// No case may ask for more memory than this for one buffer.
pub(super) const MAX_BUFFER: usize = 64 << 30;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString, strum::EnumIter, strum::EnumMessage)]
#[strum(ascii_case_insensitive, serialize_all = "kebab-case")]
pub(super) enum Workload {
    /// Ping-pong of N bytes; the cost of one direction.
    Latency,
    /// 256 non-blocking messages of N bytes, then an acknowledgement.
    Rate,
    /// `rate` through blocking calls.
    RateBlocking,
    /// `rate` through requests that own their buffers.
    RateRequest,
    /// `rate` through callbacks.
    RateCallback,
    /// `rate` through a completion queue.
    RateQueue,
    /// `rate` through active messages.
    RateActive,
    /// `rate` through futures under tokio.
    RateAsync,
    /// `rate` from two threads at once.
    #[strum(serialize = "threads-2")]
    Threads2,
    /// `rate` from four threads at once.
    #[strum(serialize = "threads-4")]
    Threads4,
    /// `rate` from eight threads at once.
    #[strum(serialize = "threads-8")]
    Threads8,
    /// `latency` on blocks of 512 bytes with gaps between them.
    Strided,
    /// `latency` on blocks of 8 bytes, as in a column of a matrix.
    Column,
    /// `latency` on a value that packs itself.
    Packed,
    /// What is left of a transfer of N bytes after both ranks have computed.
    Overlap,
    /// How long a message of N bytes waits for the progress thread of a rank that has stopped making calls.
    Takeover,
    /// The share of a core that a rank uses while it is blocked for N ms.
    Idle,
    /// The growth of a rank that stalls under N blocking sends of 200 bytes.
    Stalled,
    /// `rate` with 16 messages.
    Stream,
    /// The `rate` workload through data handles.
    Handles,
    /// N small tasks on 64 handles, with flushes; the cost of one.
    Tasks,
    /// Blocking messages, with every word written and checked.
    Fresh,
    /// N receives posted in shuffled tag order, then the N sends.
    Posted,
    /// N sends, then the N receives in shuffled order.
    Unexpected,
    /// Post 64 sends of N bytes, then a small round trip at high priority.
    Urgent,
    /// One-sided, visible at the target before the next.
    Put,
    /// One-sided, landed before the next.
    Get,
    /// On any number of ranks.
    Barrier,
    /// N bytes from each rank in turn, on any number of ranks.
    Broadcast,
    /// The sum of N bytes of f64, on any number of ranks.
    Allreduce,
    /// N bytes from every rank to every rank, on any number of ranks.
    Alltoall,
}

/// A workload and its size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) workload: Workload,
    pub(super) n: usize,
}

pub(super) fn help() -> String {
    let line = |workload: Workload| {
        format!("\n  {:20}{}", format!("{workload}/N"), workload.get_documentation().unwrap_or(""))
    };
    format!("Workloads with their sizes. N is 8, or at least 16.\n{}", Workload::iter().map(line).collect::<String>())
}

impl Case {
    pub(super) fn check(&self, ranks: usize) -> Result<()> {
        let any_ranks =
            matches!(self.workload, Workload::Barrier | Workload::Broadcast | Workload::Allreduce | Workload::Alltoall);
        if any_ranks || ranks == 2 { Ok(()) } else { Err(Error::invalid(format!("{self} needs 2 ranks, not {ranks}"))) }
    }

    /// The payload of one operation, where a bandwidth means anything.
    pub(super) fn bytes(&self) -> Option<usize> {
        (!matches!(
            self.workload,
            Workload::Tasks
                | Workload::Posted
                | Workload::Unexpected
                | Workload::Urgent
                | Workload::Barrier
                | Workload::Takeover
        ))
        .then_some(self.n)
    }

    /// What the case measures, if that is not time.
    pub(super) fn other_unit(&self) -> Option<&'static str> {
        match self.workload {
            Workload::Idle => Some("%"),
            Workload::Stalled => Some("MiB"),
            _ => None,
        }
    }

    /// The seconds that one operation takes, or the figure in its other unit.
    pub(super) fn measure(&self, world: &Comm, memory: Memory) -> Result<f64> {
        let trial = Trial { world, n: self.n, memory };
        match self.workload {
            Workload::Latency => messages::latency(trial),
            Workload::Rate => messages::window(trial, messages::RATE_WINDOW),
            Workload::RateBlocking => interfaces::blocking(trial),
            Workload::RateRequest => interfaces::request(trial),
            Workload::RateCallback => interfaces::callback(trial),
            Workload::RateQueue => interfaces::queue(trial),
            Workload::RateActive => interfaces::active(trial),
            Workload::RateAsync => interfaces::tokio(trial),
            Workload::Threads2 => interfaces::threads(trial, 2),
            Workload::Threads4 => interfaces::threads(trial, 4),
            Workload::Threads8 => interfaces::threads(trial, 8),
            Workload::Strided => layouts::strided(trial, 512),
            Workload::Column => layouts::strided(trial, 8),
            Workload::Packed => layouts::packed(trial),
            Workload::Overlap => absence::overlap(trial),
            Workload::Takeover => absence::measure_takeover(trial),
            Workload::Idle => absence::idle(trial),
            Workload::Stalled => absence::stalled(trial),
            Workload::Stream => messages::window(trial, messages::STREAM_WINDOW),
            Workload::Handles => handles::rate(trial),
            Workload::Tasks => handles::tasks(trial),
            Workload::Fresh => messages::fresh(trial),
            Workload::Posted => messages::matching(trial, true),
            Workload::Unexpected => messages::matching(trial, false),
            Workload::Urgent => messages::urgent(trial),
            Workload::Put => one_sided::put(trial),
            Workload::Get => one_sided::get(trial),
            Workload::Barrier => trial.time(1, |_| world.barrier()),
            Workload::Broadcast => collectives::broadcast(trial),
            Workload::Allreduce => collectives::all_reduce(trial),
            Workload::Alltoall => collectives::all_to_all(trial),
        }
        .map_err(|error| Error::invalid(error).during(self))
    }
}

impl FromStr for Case {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, size) = text.split_once('/').ok_or("a case is a workload and a size, such as latency/8")?;
        let names = || Workload::iter().map(|workload| workload.to_string()).collect::<Vec<_>>().join(", ");
        let workload = name.trim().parse().map_err(|_| format!("the workloads are {}", names()))?;
        let n = size.parse().ok().map(|Size(n)| n).filter(|&n| n == 8 || (16..=MAX_BUFFER).contains(&n));
        Ok(Self { workload, n: n.ok_or("the size is 8, or from 16 to 64G")? })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.workload, self.n)
    }
}
