//! Forwards the ranks' output by whole lines, and progress bars as they come.
//!
//! It has its own thread, so that a slow reader stalls only the writers.

use std::fmt::Display;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use polyrail_link::signals::with_signals_blocked;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, ioctl_fionread, read, write};
use rustix::net::{SendFlags, send};
use rustix::stdio::{stderr, stdout};

use crate::wait;

/// A longer line is forwarded in pieces.
const MAX_LINE: usize = 1 << 20;
/// What a pipe holds by default.
const CHUNK: usize = 1 << 16;

pub(crate) struct Output {
    /// The launcher's own lines take the same way as the ranks', so that they split none and follow what they explain.
    notices: UnixStream,
    done: Receiver<io::Result<()>>,
}

impl Output {
    /// Starts forwarding each rank's standard output and standard error.
    pub(crate) fn start(pipes: Vec<(OwnedFd, OwnedFd)>) -> io::Result<Self> {
        let (notices, noticed) = UnixStream::pair()?;
        let pipes = pipes.into_iter().flat_map(|(out, err)| [(out, stdout()), (err, stderr())]);
        let streams = pipes.chain([(noticed.into(), stderr())]);
        let streams = streams
            .map(|(from, to)| Stream { from: Some(from), to, partial: Vec::new(), line_state: LineState::default() })
            .collect();
        let (report, done) = channel();
        let forwarder = Forwarder { streams, closed: Vec::new(), buffer: vec![0; CHUNK], result: Ok(()) };
        let thread = std::thread::Builder::new().name("polyrail-output".into());
        with_signals_blocked(|| thread.spawn(move || report.send(forwarder.run())))?;
        Ok(Self { notices, done })
    }

    /// Prints a line on standard error, without blocking.
    pub(crate) fn say(&self, notice: impl Display) {
        let line = format!("polyrail: {notice}\n");
        let _ = send(&self.notices, line.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Waits until what the ranks have written is forwarded, for at most `patience`.
    pub(crate) fn finish(self, patience: Duration) -> io::Result<()> {
        self.notices.shutdown(Shutdown::Write)?;
        self.done.recv_timeout(patience).unwrap_or(Ok(()))
    }
}

struct Stream {
    /// Until it ends.
    from: Option<OwnedFd>,
    to: BorrowedFd<'static>,
    /// What came after the last newline.
    partial: Vec<u8>,
    line_state: LineState,
}

/// Tells a line that is redrawn with carriage returns from one that ends in CRLF.
#[derive(Default)]
struct LineState {
    /// The carriage returns in the unfinished line.
    return_count: usize,
    ends_with_return: bool,
    /// Whether the previous line's only carriage return was part of its end.
    uses_crlf: bool,
}

impl LineState {
    /// Takes the stream's next `bytes`, and returns true if its unfinished line is being redrawn.
    fn update(&mut self, bytes: &[u8]) -> bool {
        // Only the last finished line and the unfinished one matter.
        let lines: Vec<_> = bytes.rsplitn(4, |&byte| byte == b'\n').take(3).collect();
        for (index, line) in lines.into_iter().enumerate().rev() {
            self.return_count += line.iter().filter(|&&byte| byte == b'\r').count();
            self.ends_with_return = line.last().map_or(self.ends_with_return, |&byte| byte == b'\r');
            if index > 0 {
                *self = Self { uses_crlf: self.ends_with_return && self.return_count == 1, ..Self::default() };
            }
        }
        self.return_count > usize::from(self.uses_crlf && self.ends_with_return)
    }
}

struct Forwarder {
    /// The notices come last, and their end is the job's.
    streams: Vec<Stream>,
    /// The destinations that take no more.
    closed: Vec<i32>,
    buffer: Vec<u8>,
    result: io::Result<()>,
}

impl Forwarder {
    fn run(mut self) -> io::Result<()> {
        let notices = self.streams.len() - 1;
        while self.streams[notices].from.is_some() {
            let open =
                self.streams.iter().enumerate().filter_map(|(index, stream)| Some((index, stream.from.as_ref()?)));
            let (indices, polled): (Vec<_>, _) =
                open.map(|(index, from)| (index, PollFd::new(from, PollFlags::IN))).unzip();
            for (index, _) in indices.into_iter().zip(wait(polled, None)?).filter(|&(_, ready)| ready) {
                self.pump(index);
            }
            // The ranks then find their output closed, as they would in a pipeline of their own.
            for stream in &mut self.streams[..notices] {
                stream.from.take_if(|_| self.closed.contains(&stream.to.as_raw_fd()));
            }
        }
        // A process outside the job may still hold a pipe, so take what is there and wait for no end.
        for index in 0..notices {
            let waiting = self.streams[index].from.as_ref().map_or(Ok(0), ioctl_fionread)?;
            (0..waiting.div_ceil(CHUNK as u64)).for_each(|_| self.pump(index));
            self.emit(index, 0);
        }
        self.result
    }

    fn pump(&mut self, index: usize) {
        let stream = &mut self.streams[index];
        let Some(from) = &stream.from else { return };
        match read(from, &mut self.buffer[..]) {
            Err(Errno::INTR) => {}
            Ok(0) | Err(_) => {
                stream.from = None;
                self.emit(index, 0);
            }
            Ok(length) => {
                stream.partial.extend_from_slice(&self.buffer[..length]);
                let is_redrawn = stream.line_state.update(&self.buffer[..length]);
                match self.buffer[..length].iter().rev().position(|&byte| byte == b'\n') {
                    _ if is_redrawn => self.emit(index, 0),
                    Some(unfinished) => self.emit(index, unfinished),
                    None if stream.partial.len() > MAX_LINE => self.emit(index, 0),
                    None => {}
                }
            }
        }
    }

    /// Writes all that the stream holds but its last `keep` bytes.
    fn emit(&mut self, index: usize, keep: usize) {
        let Stream { to, partial, .. } = &mut self.streams[index];
        let lines = partial.drain(..partial.len() - keep);
        if !self.closed.contains(&to.as_raw_fd())
            && let Err(cause) = write_all(*to, lines.as_slice())
        {
            self.closed.push(to.as_raw_fd());
            if cause.kind() != io::ErrorKind::BrokenPipe {
                self.result = Err(cause);
            }
        }
    }
}

/// Unlike the standard library's, it copes with a destination that someone else has made non-blocking.
fn write_all(to: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match write(to, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => drop(wait(vec![PollFd::new(&to, PollFlags::OUT)], None)?),
            Err(cause) => return Err(cause.into()),
        }
    }
    Ok(())
}
