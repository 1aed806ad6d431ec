//! Moving frames and chunks, each as one packet.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use polyrail::bytemuck::{bytes_of, pod_read_unaligned};
use polyrail::transport::{Inbox, Label, Link, Nap, Profile, Span, Started, Token};
use rustix::event::epoll;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, sendmsg};

const MAX_FRAME: usize = 32 << 10;
/// The first byte of a packet says what follows: a frame, or a label and a chunk.
const FRAME: u8 = 0;
const CHUNK: u8 = 1;
const LABEL: usize = 16;

pub(crate) struct Rail {
    /// `None` for this rank itself, and for peers that have gone.
    sockets: Vec<Option<OwnedFd>>,
    /// Readable when any socket is.
    arrivals: OwnedFd,
    packet: Vec<u8>,
    /// The peers whose sockets were full at the last try.
    full: Vec<bool>,
}

impl Rail {
    pub(crate) fn new(sockets: Vec<Option<OwnedFd>>) -> io::Result<Self> {
        let arrivals = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for socket in sockets.iter().flatten() {
            epoll::add(&arrivals, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(Self { full: vec![false; sockets.len()], sockets, arrivals, packet: vec![0; 1 + LABEL + MAX_FRAME] })
    }

    /// Returns false if there is no room. What goes to a broken socket is discarded, and a poll reports the peer.
    fn send(&mut self, peer: usize, parts: [&[u8]; 3]) -> bool {
        let Some(socket) = &self.sockets[peer] else { return true };
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let sent = sendmsg(socket, &parts.map(IoSlice::new), &mut SendAncillaryBuffer::default(), flags);
        self.full[peer] = sent.is_err_and(|cause| !matches!(cause, Errno::PIPE | Errno::CONNRESET));
        !self.full[peer]
    }

    /// Delivers at most one packet. Returns whether anything happened.
    fn receive(&mut self, peer: usize, inbox: &mut dyn Inbox) -> bool {
        let Some(socket) = &self.sockets[peer] else { return false };
        let len = match recv(socket, &mut self.packet[..], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => return false,
            // A reset is reported ahead of the packets that are still queued.
            Err(Errno::INTR | Errno::CONNRESET) => return true,
            received => received.map_or(0, |(len, _)| len),
        };
        match &self.packet[..len] {
            [FRAME, frame @ ..] => _ = inbox.frame(peer, frame),
            [CHUNK, rest @ ..] if rest.len() > LABEL => {
                let [message, offset] = pod_read_unaligned(&rest[..LABEL]);
                inbox.chunk(peer, Label { message, offset }, &rest[LABEL..]);
            }
            _ => {
                self.disconnect(peer);
                inbox.lost(peer, "its socket has closed");
            }
        }
        true
    }
}

// SAFETY: the rail touches the engine's memory only during the call that lends it.
unsafe impl Link for Rail {
    fn profile(&self) -> Profile {
        let mut profile = Profile::new(MAX_FRAME);
        profile.costly_poll = true;
        profile
    }

    fn reaches(&self, _peer: usize) -> bool {
        true
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> bool {
        self.send(peer, [&[FRAME], head, body])
    }

    unsafe fn send_chunk(&mut self, peer: usize, label: Label, body: Span, _token: Token) -> Started {
        // SAFETY: the caller keeps `body` readable during the call.
        let (label, body) = ([label.message, label.offset], unsafe { body.bytes() });
        if self.send(peer, [&[CHUNK], bytes_of(&label), body]) { Started::Done } else { Started::Full }
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        (0..self.sockets.len()).fold(false, |moved, peer| self.receive(peer, inbox) | moved)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.arrivals.as_fd())
    }

    fn arm(&mut self) -> Nap {
        // The descriptor tells of arrivals only, so room is looked for after a short nap.
        if self.full.contains(&true) { Nap::AtMost(Duration::from_micros(100)) } else { Nap::UntilWoken }
    }

    fn disconnect(&mut self, peer: usize) {
        (self.sockets[peer], self.full[peer]) = (None, false);
    }

    fn close(&mut self, _orderly: bool) -> bool {
        self.sockets.clear();
        true
    }
}
