//! What the rail remembers about one peer: the windows, the live tags and the farewells.
#![forbid(unsafe_code)]

use std::ffi::c_int;

use crate::wire::{Header, Kind};

/// The messages that a peer may have untaken, which bounds what MPI holds as unexpected.
pub(crate) const WINDOW: u8 = 32;
/// Past [`LEAST_CHUNKS`], no further chunk starts while this much is under way: urgent traffic waits behind it.
const CHUNK_BYTES: usize = 256 << 10;
/// The next chunk must be at the peer by the time it has finished one.
const LEAST_CHUNKS: usize = 2;
const MOST_CHUNKS: usize = 16;

#[derive(Debug, Default)]
pub(crate) struct Peer {
    /// Our messages that it has not yet said it took.
    untaken: u8,
    /// Its messages that we took and have not yet told it of.
    owed: u8,
    /// The tag and length of each chunk on its way there.
    outgoing: Vec<(c_int, usize)>,
    next_tag: usize,
    /// The number of its chunks on their way here.
    pub(crate) incoming: usize,
    /// Whether we have sent our last message.
    pub(crate) told: bool,
    /// Its last message, once that has come.
    pub(crate) farewell: Option<Kind>,
    /// Whether the layer above is done with it.
    pub(crate) dismissed: bool,
}

impl Peer {
    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.untaken < WINDOW && !self.told
    }

    /// Accounts for a message to the peer, and returns its header.
    #[inline]
    pub(crate) fn sending(&mut self, kind: Kind) -> Header {
        match kind {
            Kind::Frame | Kind::Chunk | Kind::Descriptor => self.untaken += 1,
            Kind::Closed | Kind::Failed => self.told = true,
            Kind::Credit => {}
        }
        Header { kind, credits: std::mem::take(&mut self.owed) }
    }

    /// Accounts for a message from the peer, and returns the answer that it needs, if any.
    #[inline]
    pub(crate) fn received(&mut self, header: Header) -> Option<Kind> {
        self.untaken = self.untaken.saturating_sub(header.credits);
        let answer = match header.kind {
            Kind::Frame | Kind::Chunk | Kind::Descriptor => {
                self.owed = self.owed.saturating_add(1);
                (self.owed >= WINDOW / 2).then_some(Kind::Credit)
            }
            Kind::Closed | Kind::Failed => {
                self.farewell = Some(header.kind);
                Some(Kind::Closed)
            }
            Kind::Credit => None,
        };
        answer.filter(|_| !self.told)
    }

    /// Draws a tag below `tags` that no live chunk has, if there is room for `len` more bytes.
    pub(crate) fn draw_tag(&mut self, tags: usize, len: usize) -> Option<c_int> {
        let (chunks, bytes) = (self.outgoing.len(), self.outgoing.iter().map(|&(_, len)| len).sum::<usize>());
        if chunks >= tags.min(MOST_CHUNKS) || (chunks >= LEAST_CHUNKS && bytes >= CHUNK_BYTES) {
            return None;
        }
        let is_free = |tag: &usize| self.outgoing.iter().all(|&(live, _)| live as usize != *tag);
        let tag = (self.next_tag..tags).chain(0..self.next_tag).find(is_free)?;
        self.next_tag = tag + 1;
        self.outgoing.push((tag as c_int, len));
        Some(tag as c_int)
    }

    pub(crate) fn release_tag(&mut self, tag: c_int) {
        self.outgoing.retain(|&(live, _)| live != tag);
    }

    /// Why the peer is lost, once that should be said. One that closed in good order finishes its chunks first, and
    /// they must not be taken for failures.
    pub(crate) fn loss(&self) -> Option<&'static str> {
        match self.farewell? {
            Kind::Failed => Some("it closed its end of the mpi rail as it failed"),
            _ => (self.incoming == 0 && self.outgoing.is_empty()).then_some("it closed its end of the mpi rail"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_tag_is_never_drawn_again() {
        let mut peer = Peer::default();
        let tags: Vec<_> = std::iter::from_fn(|| peer.draw_tag(8, 1)).collect();
        assert_eq!(tags, [0, 1, 2, 3, 4, 5, 6, 7]);
        for tag in [5, 2, 2, 7, 0] {
            peer.release_tag(tag);
            assert_eq!((peer.draw_tag(8, 1), peer.draw_tag(8, 1)), (Some(tag), None));
        }
    }

    #[test]
    fn large_chunks_go_through_a_shallow_window() {
        let mut peer = Peer::default();
        assert_eq!(std::iter::from_fn(|| peer.draw_tag(1000, 1 << 20)).count(), LEAST_CHUNKS);
    }

    #[test]
    fn a_one_way_stream_stops_at_the_window_and_resumes_on_credit() {
        let (mut sender, mut receiver) = (Peer::default(), Peer::default());
        let sent: Vec<_> = std::iter::from_fn(|| sender.has_room().then(|| sender.sending(Kind::Frame))).collect();
        assert_eq!(sent.len(), usize::from(WINDOW));
        let answer = sent.into_iter().find_map(|header| receiver.received(header)).unwrap();
        assert_eq!(sender.received(receiver.sending(answer)), None);
        assert!(sender.has_room());
    }

    #[test]
    fn a_farewell_is_answered_once_and_waits_for_chunks_unless_the_peer_failed() {
        for (farewell, lost_at_once) in [(Kind::Closed, false), (Kind::Failed, true)] {
            let (mut leaver, mut stayer) = (Peer::default(), Peer { incoming: 1, ..Peer::default() });
            let answer = stayer.received(leaver.sending(farewell)).unwrap();
            assert_eq!(leaver.received(stayer.sending(answer)), None);
            assert_eq!(stayer.loss().is_some(), lost_at_once);
            stayer.incoming = 0;
            assert!(stayer.loss().is_some() && !stayer.has_room());
        }
    }
}
