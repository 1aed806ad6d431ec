//! Reading one ring into the engine.

use std::time::{Duration, Instant};

use polyrail_link::{Flow, Inbox, Label};

use crate::ring::Reader;
use crate::segment::{CHUNK_HEAD, Lane};

/// The frames that one poll reads from one ring.
const FRAME_BUDGET: usize = 256;
/// A reader that has read this many frames at once, and then caught up, is at the heels of a writer in mid-burst.
const BURST: usize = 2;
/// It keeps off the ring for this long. Otherwise each line would change hands several times while it is written.
const HEAD_START: Duration = Duration::from_nanos(600);

pub(crate) struct Inbound {
    pub(crate) reader: Reader,
    pub(crate) peer: usize,
    lane: Lane,
    resting_until: Option<Instant>,
}

impl Inbound {
    pub(crate) fn new(reader: Reader, peer: usize, lane: Lane) -> Self {
        Self { reader, peer, lane, resting_until: None }
    }

    /// The length of the next record, if it is to be read now.
    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Option<usize> {
        if self.resting_until.is_some() && self.is_resting() { None } else { self.reader.peek() }
    }

    #[cold]
    fn is_resting(&mut self) -> bool {
        self.resting_until = self.resting_until.filter(|&until| Instant::now() < until);
        self.resting_until.is_some()
    }

    /// Delivers the record that [`peek`](Self::peek) found, and the frames behind it.
    #[inline(always)]
    pub(crate) fn read(&mut self, mut len: usize, inbox: &mut dyn Inbox) -> Flow {
        let peer = self.peer;
        if self.lane == Lane::Chunks {
            return self.reader.read(len, |record| deliver_chunk(inbox, peer, record));
        }
        for count in 1..=FRAME_BUDGET {
            if self.reader.read(len, |frame| inbox.frame(peer, frame)) == Flow::Pause {
                return Flow::Pause;
            }
            let Some(next) = self.reader.peek() else {
                self.resting_until = (count >= BURST).then(|| Instant::now() + HEAD_START);
                break;
            };
            len = next;
        }
        Flow::Continue
    }
}

#[inline(never)]
fn deliver_chunk(inbox: &mut dyn Inbox, peer: usize, record: &[u8]) -> Flow {
    let Some((head, bytes)) = record.split_first_chunk::<CHUNK_HEAD>() else { return Flow::Continue };
    let [message, offset, ..]: [u64; CHUNK_HEAD / 8] = bytemuck::cast(*head);
    inbox.chunk(peer, Label { message, offset }, bytes)
}
