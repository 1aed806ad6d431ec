//! The rail's protocol.
//!
//! Frames, descriptors and farewells share one communicator, and arrive in order in [`Arrivals`]. A large chunk goes on
//! a second communicator under a tag of its sender's, so chunks that cross cannot match each other's receives.
//!
//! MPI cannot take a send back. A rank that closes therefore says farewell and keeps receiving, into scratch memory,
//! until each peer has answered. Then nothing is left in MPI to turn up on a later communicator.

use std::ffi::c_int;

use polyrail_link::foreign::Unheard;
use polyrail_link::{Error, Flow, Inbox, Label, Result, Span, Started, Token};

use crate::arrivals::Arrivals;
use crate::calls::{Calls, Comm, Completions, Envelope, Request};
use crate::peer::Peer;
use crate::wire::{self, Descriptor, Header, Kind, MAX_CHUNK, MAX_MESSAGE, Place};

/// What a pending request is for.
enum Operation {
    /// Sends a message from the rail's memory.
    Message(Vec<u8>),
    /// Sends a chunk from the engine's memory.
    Lent { peer: usize, tag: c_int, token: Token },
    /// Receives a chunk into the engine's memory.
    Placed { peer: usize, label: Label, len: usize },
    /// Receives a chunk into the rail's memory.
    Staged { peer: usize, label: Label, bytes: Vec<u8> },
}

pub(crate) struct Traffic {
    rank: usize,
    frames: Comm,
    chunks: Comm,
    tags: usize,
    peers: Vec<Peer>,
    arrivals: Arrivals,
    /// In step with `operations`, and apart from it because MPI wants an array.
    requests: Vec<Request>,
    operations: Vec<Operation>,
    completions: Completions,
    spare: Vec<Vec<u8>>,
    /// Peers that have said farewell and have not yet been reported.
    leaving: Vec<usize>,
    /// The rail's own farewell, once it is closing.
    closing: Option<Kind>,
}

impl Traffic {
    /// Takes over two communicators.
    pub(crate) fn new(rank: usize, size: usize, [frames, chunks]: [Comm; 2], tags: usize) -> Self {
        let mut peers: Vec<Peer> = std::iter::repeat_with(Peer::default).take(size).collect();
        (peers[rank].told, peers[rank].dismissed) = (true, true);
        Self {
            rank,
            frames,
            chunks,
            tags,
            peers,
            arrivals: Arrivals::new(frames),
            requests: Vec::new(),
            operations: Vec::new(),
            completions: Completions::default(),
            spare: Vec::new(),
            leaving: Vec::new(),
            closing: None,
        }
    }

    /// Sends a frame, if the window has room.
    #[inline]
    pub(crate) fn send_frame(&mut self, calls: &Calls, peer: usize, parts: [&[u8]; 2]) -> Result<bool> {
        if !self.peers[peer].has_room() {
            return Ok(false);
        }
        self.send(calls, peer, Kind::Frame, parts).map(|()| true)
    }

    #[inline]
    fn send(&mut self, calls: &Calls, peer: usize, kind: Kind, parts: [&[u8]; 2]) -> Result<()> {
        let mut message = self.spare.pop().unwrap_or_else(|| Vec::with_capacity(MAX_MESSAGE));
        message.clear();
        parts.iter().for_each(|part| message.extend_from_slice(part));
        let to = Envelope::new(peer, self.peers[peer].sending(kind).to_tag());
        // SAFETY: the operation owns the bytes until the request completes.
        let request = unsafe { calls.send(self.frames, to, Span::of(&message))? };
        self.track(request, Operation::Message(message));
        Ok(())
    }

    #[inline]
    fn track(&mut self, request: Request, operation: Operation) {
        self.requests.push(request);
        self.operations.push(operation);
    }

    /// # Safety
    ///
    /// As for [`Link::send_chunk`](polyrail_link::Link::send_chunk).
    pub(crate) unsafe fn send_chunk(
        &mut self,
        calls: &Calls,
        peer: usize,
        label: Label,
        body: Span,
        token: Token,
    ) -> Result<Started> {
        let place = Place::from(label);
        if !self.peers[peer].has_room() {
            return Ok(Started::Full);
        }
        if size_of::<Place>() + body.len() <= MAX_MESSAGE {
            // SAFETY: the body is readable during the call.
            self.send(calls, peer, Kind::Chunk, [bytemuck::bytes_of(&place), unsafe { body.bytes() }])?;
            return Ok(Started::Done);
        }
        let Some(tag) = self.peers[peer].draw_tag(self.tags, body.len()) else { return Ok(Started::Full) };
        let descriptor = Descriptor { place, len: body.len() as u32, tag };
        self.send(calls, peer, Kind::Descriptor, [bytemuck::bytes_of(&descriptor), &[]])?;
        // An ordinary send could complete while MPI still held the chunk, and its tag, unmatched at the peer.
        // SAFETY: the body is readable until the token finishes, which follows the request.
        let request = unsafe { calls.send_matched(self.chunks, Envelope::new(peer, tag), body)? };
        self.track(request, Operation::Lent { peer, tag, token });
        Ok(Started::Pending)
    }

    /// Returns whether anything moved.
    #[inline]
    pub(crate) fn poll(&mut self, calls: &Calls, inbox: &mut dyn Inbox) -> Result<bool> {
        self.arrivals.refill(calls)?;
        let mut moved = !self.requests.is_empty() && self.complete(calls, inbox)?;
        while let Some((from, message)) = self.arrivals.take(calls)? {
            moved = true;
            // SAFETY: MPI has filled these bytes, and gets them back only in the next poll.
            if self.dispatch(calls, from, unsafe { message.bytes() }, inbox)? == Flow::Pause {
                break;
            }
        }
        if !self.leaving.is_empty() {
            moved |= self.report_losses(inbox);
        }
        Ok(moved)
    }

    fn complete(&mut self, calls: &Calls, inbox: &mut dyn Inbox) -> Result<bool> {
        calls.test_some(&mut self.requests, &mut self.completions)?;
        let moved = !self.completions.found.is_empty();
        // From the highest index down, so that each removal moves only a request that is still pending.
        while let Some((index, outcome)) = self.completions.found.pop() {
            self.requests.swap_remove(index);
            match self.operations.swap_remove(index) {
                Operation::Message(message) => {
                    self.spare.push(message);
                    outcome?;
                }
                Operation::Lent { peer, tag, token } => {
                    self.peers[peer].release_tag(tag);
                    inbox.finished(token, outcome.map_err(|error| error.with_peer(peer)));
                }
                Operation::Placed { peer, label, len } => {
                    self.peers[peer].incoming -= 1;
                    inbox.landed(label, len, outcome.map_err(|error| error.with_peer(peer)));
                }
                Operation::Staged { peer, label, bytes } => {
                    self.peers[peer].incoming -= 1;
                    outcome?;
                    if !self.peers[peer].dismissed {
                        inbox.chunk(peer, label, &bytes);
                    }
                }
            }
        }
        Ok(moved)
    }

    #[inline]
    fn dispatch(&mut self, calls: &Calls, from: Envelope, message: &[u8], inbox: &mut dyn Inbox) -> Result<Flow> {
        let garbled = || Error::transport(format!("MPI delivered a message that polyrail did not send: {from:?}"));
        let peer = from.rank as usize;
        let (state, header) = self.peers.get_mut(peer).zip(Header::from_tag(from.tag)).ok_or_else(garbled)?;
        let wanted = !state.dismissed;
        if let Some(answer) = state.received(header) {
            self.send(calls, peer, answer, [&[], &[]])?;
        }
        match header.kind {
            Kind::Frame if wanted => return Ok(inbox.frame(peer, message)),
            Kind::Chunk if wanted => {
                let (place, bytes) = wire::split::<Place>(message).ok_or_else(garbled)?;
                return Ok(inbox.chunk(peer, place.into(), bytes));
            }
            Kind::Descriptor => {
                let descriptor = wire::split::<Descriptor>(message).map(|(descriptor, _)| descriptor);
                let descriptor = descriptor.filter(|it| it.len as usize <= MAX_CHUNK).ok_or_else(garbled)?;
                self.receive_chunk(calls, peer, descriptor, inbox)?;
                // MPI may have copied the whole chunk by now. Its sender and our caller should not wait for more.
                return Ok(Flow::Pause);
            }
            Kind::Closed | Kind::Failed => self.leaving.push(peer),
            Kind::Frame | Kind::Chunk | Kind::Credit => {}
        }
        Ok(Flow::Continue)
    }

    fn receive_chunk(&mut self, calls: &Calls, peer: usize, chunk: Descriptor, inbox: &mut dyn Inbox) -> Result<()> {
        let (label, len, from) = (Label::from(chunk.place), chunk.len as usize, Envelope::new(peer, chunk.tag));
        let placement = if self.peers[peer].dismissed { None } else { inbox.place(peer, label, len) };
        if let Some(room) = placement {
            // SAFETY: the placement is ours until `landed`, which follows the request.
            let posted = unsafe { calls.receive(self.chunks, from, room.part(0, len)) };
            let request = posted.inspect_err(|error| inbox.landed(label, len, Err(error.clone())))?;
            self.track(request, Operation::Placed { peer, label, len });
        } else {
            let mut bytes = vec![0; len];
            // SAFETY: the operation owns the bytes until the request completes.
            let request = unsafe { calls.receive(self.chunks, from, Span::of_mut(&mut bytes))? };
            self.track(request, Operation::Staged { peer, label, bytes });
        }
        self.peers[peer].incoming += 1;
        Ok(())
    }

    #[cold]
    fn report_losses(&mut self, inbox: &mut dyn Inbox) -> bool {
        let before = self.leaving.len();
        self.leaving.retain(|&peer| {
            let state = &mut self.peers[peer];
            if let Some(cause) = state.loss().filter(|_| !state.dismissed) {
                state.dismissed = true;
                inbox.lost(peer, cause);
            }
            !state.dismissed
        });
        self.leaving.len() < before
    }

    /// Reports every peer that is left as lost.
    #[cold]
    pub(crate) fn lose_all(&mut self, cause: &str, inbox: &mut dyn Inbox) {
        for (peer, state) in self.peers.iter_mut().enumerate().filter(|(_, state)| !state.dismissed) {
            state.dismissed = true;
            inbox.lost(peer, cause);
        }
    }

    /// Stops delivering what `peer` sends, and tells it so.
    pub(crate) fn dismiss(&mut self, calls: &Calls, peer: usize, farewell: Kind) -> Result<()> {
        self.peers[peer].dismissed = true;
        if self.peers[peer].told { Ok(()) } else { self.send(calls, peer, farewell, [&[], &[]]) }
    }

    /// Whether MPI may still touch the engine's memory.
    pub(crate) fn borrows(&self) -> bool {
        self.operations.iter().any(|operation| matches!(operation, Operation::Lent { .. } | Operation::Placed { .. }))
    }

    /// Chooses the farewell that [`wind_down`](Self::wind_down) will say.
    pub(crate) fn close(&mut self, farewell: Kind) {
        self.closing = Some(farewell);
    }

    /// Takes a step towards the end. Returns true once all is given back to MPI, and then no call may follow.
    pub(crate) fn wind_down(&mut self, calls: &Calls) -> Result<bool> {
        if let Some(farewell) = self.closing.take() {
            (0..self.peers.len()).try_for_each(|peer| self.dismiss(calls, peer, farewell))?;
        }
        while self.poll(calls, &mut Unheard)? {}
        let answered = self.peers.iter().enumerate().all(|(peer, state)| peer == self.rank || state.farewell.is_some());
        if !answered || !self.requests.is_empty() {
            return Ok(false);
        }
        self.arrivals.cancel(calls)?;
        // SAFETY: no call follows.
        unsafe { calls.free(self.frames).and(calls.free(self.chunks)).map(|()| true) }
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        // MPI may still use the memory of requests that never completed.
        self.operations.drain(..).for_each(std::mem::forget);
    }
}
