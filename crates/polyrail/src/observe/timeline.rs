//! One rank's part of the trace, in the JSON format of Chrome's trace events.
//!
//! A rank is a process. Arrows can only join slices of a thread, which must nest, so each send and each completed
//! receive is a short mark there. The time for which a transfer is in flight is an asynchronous slice beside it.

use std::time::{Duration, SystemTime};

use polyrail_engine::{Channel, Moment, Sighting};
use polyrail_link::{Error, Exchange, Result, share};
use serde::{Serialize, Serializer};

use super::trace_file::{MAX_LINE, TraceFile};

/// Events are written once they take this many bytes, or have waited this long, or the rank idles.
const BATCH: usize = 64 << 10;
const MAX_AGE: Duration = Duration::from_millis(100);
/// The length of a mark.
const MARK: Duration = Duration::from_nanos(200);
/// The characters of an error that are kept.
const MAX_ERROR: usize = 1000;
/// The bits of an arrow's id below the sender's rank.
const NUMBER_BITS: u32 = 40;

#[derive(Clone, Copy, Default, Serialize)]
struct Event<'a> {
    ph: &'a str,
    name: &'a str,
    cat: &'a str,
    pid: usize,
    tid: usize,
    ts: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    dur: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id2: Option<LocalId<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bp: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<&'a Details>,
}

#[derive(Clone, Copy, Serialize)]
struct LocalId<'a> {
    local: &'a str,
}

#[derive(Serialize)]
struct Details {
    #[serde(skip_serializing_if = "Option::is_none")]
    peer: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<Exact>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<usize>,
    communicator: Exact,
    #[serde(skip_serializing_if = "Option::is_none")]
    task: Option<Exact>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sender_task: Option<Exact>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

/// Perfetto rounds a number that is too large for an `i64`, so such a one is written as text.
struct Exact(u64);

impl Serialize for Exact {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match i64::try_from(self.0) {
            Ok(number) => serializer.serialize_i64(number),
            Err(_) => serializer.serialize_str(&self.0.to_string()),
        }
    }
}

/// An event that names something.
#[derive(Serialize)]
struct Metadata<'a> {
    ph: &'a str,
    name: &'a str,
    pid: usize,
    tid: usize,
    args: Name<'a>,
}

#[derive(Serialize)]
struct Name<'a> {
    name: &'a str,
}

impl<'a> Metadata<'a> {
    fn new(rank: usize, kind: &'a str, name: &'a str) -> Self {
        Self { ph: "M", name: kind, pid: process(rank), tid: process(rank), args: Name { name } }
    }
}

/// Not `serde_json`, whose comparisons of numbers with its `Value` break type inference in every crate above it.
fn encode<'a>(event: &impl Serialize, room: &'a mut [u8]) -> &'a [u8] {
    let len = serde_json_core::to_slice(event, room).expect("an event is plain data, and fits a line");
    &room[..len]
}

/// The first event, by which ranks know that they have opened this job's file.
fn heading(began: SystemTime) -> Vec<u8> {
    let began = began.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    encode(&Metadata::new(0, "polyrail", &format!("began at {began:?}")), &mut [0; MAX_LINE]).into()
}

pub(super) struct Timeline {
    /// `None` once a write has failed.
    file: Option<TraceFile>,
    rank: usize,
    /// When the trace's time is zero. Ranks on a host then read one clock, so that no arrow points back.
    began: SystemTime,
    /// No event comes before the last one, or inside the last mark, whatever the clock does.
    earliest: Duration,
    written_at: Duration,
    lines: Vec<u8>,
    /// Where each event is encoded.
    room: Vec<u8>,
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1000.0
}

/// Perfetto takes process 0 for the kernel's idle task.
fn process(rank: usize) -> usize {
    rank + 1
}

fn category(channel: Channel) -> &'static str {
    match channel {
        Channel::User => "message",
        Channel::Active => "active message",
        Channel::Collective => "collective",
        Channel::Data | Channel::Payload | Channel::Flow => "handle",
        Channel::Relay => "cooperative send",
        Channel::Internal => "communicator creation",
    }
}

impl Timeline {
    /// Rank 0 makes the file, and then all open it. One rank's failure is everybody's.
    pub(super) async fn start(exchange: &mut dyn Exchange, path: &str) -> Result<Self> {
        let unusable = |cause| {
            Error::config(format!(
                "POLYRAIL_TRACE is {path:?}, which must be one file that every rank can write: {cause}"
            ))
        };
        let (rank, now) = (exchange.rank(), SystemTime::now());
        let created = if rank == 0 { TraceFile::create(path, &heading(now)) } else { Ok(()) };
        let began = share(exchange, created.map(|()| now).map_err(unusable)).await?[0];

        let (earliest, written_at, lines) = Default::default();
        let mut timeline = Self { file: None, rank, began, earliest, written_at, lines, room: vec![0; MAX_LINE] };
        timeline.add(&Metadata::new(rank, "process_name", &format!("rank {rank}")));
        timeline.add(&Metadata::new(rank, "thread_name", "transfers"));
        let opened = TraceFile::open(path, &heading(began))
            .and_then(|file| file.append(&std::mem::take(&mut timeline.lines)).map(|()| timeline.file = Some(file)));
        share(exchange, opened.map_err(unusable)).await?;
        Ok(timeline)
    }

    fn add(&mut self, event: &impl Serialize) {
        self.lines.push(b',');
        self.lines.extend_from_slice(encode(event, &mut self.room));
        self.lines.push(b'\n');
    }

    pub(super) fn record(&mut self, moment: Moment<'_>, transfer: &Sighting) {
        if self.file.is_none() {
            return;
        }
        let now = self.began.elapsed().unwrap_or_default().max(self.earliest);
        self.earliest = now;
        let &Sighting { action, peer, tag, bytes, communicator, task, stamp, .. } = transfer;
        let (posted, error) = match moment {
            Moment::Posted => (true, None),
            Moment::Ended(error) => (false, error.map(|error| error.to_string().chars().take(MAX_ERROR).collect())),
        };
        let sender_task = stamp.and_then(|stamp| stamp.task).filter(|_| !posted);
        let [tag, task, sender_task] = [tag, task, sender_task].map(|number| number.map(Exact));
        let details = Details { peer, tag, bytes, communicator: Exact(communicator), task, sender_task, error };
        let (pid, cat) = (process(self.rank), category(transfer.channel));
        let event = Event { name: action, cat, pid, tid: pid, ts: microseconds(now), ..Event::default() };

        if let Some(operation) = transfer.operation {
            // Operations' numbers are reused, and Perfetto names an id's track after its first slice.
            let (name, local) = (&format!("{action} in flight"), &format!("{action} {operation}"));
            let ph = if posted { "b" } else { "e" };
            self.add(&Event { ph, name, id2: Some(LocalId { local }), args: Some(&details), ..event });
        }
        if let (Some(stamp), Some(sender)) = (stamp, if posted { Some(self.rank) } else { peer }) {
            self.add(&Event { ph: "X", dur: Some(microseconds(MARK)), args: Some(&details), ..event });
            let id = format!("{:#x}", (sender as u64) << NUMBER_BITS | (stamp.number % (1 << NUMBER_BITS)));
            let (ph, bp) = if posted { ("s", None) } else { ("f", Some("e")) };
            self.add(&Event { ph, bp, name: "message", id: Some(&id), ts: microseconds(now + MARK / 2), ..event });
            self.earliest = now + MARK * 5 / 4;
        }
        if self.lines.len() >= BATCH || now >= self.written_at + MAX_AGE {
            self.written_at = now;
            self.flush();
        }
    }

    pub(super) fn flush(&mut self) {
        if let Some(Err(cause)) =
            self.file.as_ref().filter(|_| !self.lines.is_empty()).map(|file| file.append(&self.lines))
        {
            eprintln!("polyrail: rank {}: the trace ends here, since it cannot be written: {cause}", self.rank);
            self.file = None;
        }
        self.lines.clear();
    }
}
