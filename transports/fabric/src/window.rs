//! The two streams between this rank and one peer.
//!
//! One wrapping counter gives both order and flow control, as in TCP. It counts units: a few for each message, and one
//! for each KiB.

use crate::Kind;

/// The units that may be on their way: 64 small messages, or about 200 KiB.
const WINDOW: u16 = 256;
const UNITS_PER_MESSAGE: u16 = 4;
/// A message must fit in the half of the window that is sure to be handed back.
pub(crate) const LARGEST_MESSAGE: usize = ((WINDOW / 2 - UNITS_PER_MESSAGE) as usize) << 10;

#[inline]
fn units(len: usize) -> u16 {
    UNITS_PER_MESSAGE + (len >> 10) as u16
}

/// A message that overtook another.
pub(crate) struct Early {
    pub(crate) position: u16,
    pub(crate) kind: Kind,
    pub(crate) payload: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Window {
    /// The end of our stream.
    sent: u16,
    /// How far the peer is known to have got in it.
    acknowledged: u16,
    /// How far we have got in the peer's stream.
    taken: u16,
    /// The last value of `taken` that we sent.
    announced: u16,
    early: Vec<Early>,
}

impl Window {
    /// Offers and receipts have a second window, so that a flood of frames does not starve bulk data.
    #[inline]
    pub(crate) fn has_room(&self, kind: Kind, len: usize) -> bool {
        let limit = match kind {
            Kind::Frame | Kind::Chunk | Kind::Fragment => WINDOW,
            Kind::Offer | Kind::Receipt => 2 * WINDOW,
            _ => return true,
        };
        self.sent.wrapping_sub(self.acknowledged) + units(len) <= limit
    }

    /// The position up to which the peer is known to have taken our stream.
    pub(crate) fn acknowledged(&self) -> u16 {
        self.acknowledged
    }

    /// Whether either stream is still at its start.
    pub(crate) fn is_unused(&self) -> bool {
        self.sent == 0 || self.taken == 0
    }

    /// Whether the peer has taken all that we sent.
    pub(crate) fn is_drained(&self) -> bool {
        self.sent == self.acknowledged
    }

    /// The `position` and `taken` of the next header.
    #[inline]
    pub(crate) fn counters(&self) -> (u16, u16) {
        (self.sent, self.taken)
    }

    /// The least `position` and the least new `taken` that a header from the peer can have.
    #[inline]
    pub(crate) fn floors(&self) -> (u16, u16) {
        (self.taken, self.acknowledged)
    }

    /// Notes that a message has left with the current [`counters`](Self::counters).
    #[inline]
    pub(crate) fn advance(&mut self, kind: Kind, len: usize) {
        self.announced = self.taken;
        if kind.is_ordered() {
            self.sent = self.sent.wrapping_add(units(len));
        }
    }

    /// Takes the `taken` of a header, unless a newer one overtook it.
    #[inline]
    pub(crate) fn acknowledge(&mut self, taken: u16) {
        if taken.wrapping_sub(self.acknowledged) <= self.sent.wrapping_sub(self.acknowledged) {
            self.acknowledged = taken;
        }
    }

    /// Whether an ordered message is the next one. If not, keeps a copy until it is.
    #[inline]
    pub(crate) fn admit(&mut self, position: u16, kind: Kind, payload: &[u8]) -> bool {
        let is_next = position == self.taken;
        if is_next {
            self.taken = position.wrapping_add(units(payload.len()));
        } else {
            self.early.push(Early { position, kind, payload: payload.to_vec() });
        }
        is_next
    }

    /// The kept message whose turn has come.
    #[inline]
    pub(crate) fn admit_early(&mut self) -> Option<Early> {
        let next = self.early.swap_remove(self.early.iter().position(|early| early.position == self.taken)?);
        self.taken = self.taken.wrapping_add(units(next.payload.len()));
        Some(next)
    }

    /// Whether the peer may stall unless it hears how far we have got.
    #[inline]
    pub(crate) fn owes_credit(&self) -> bool {
        self.taken.wrapping_sub(self.announced) >= WINDOW / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends until the window is full, and returns the position of each message.
    fn fill(window: &mut Window, len: usize) -> Vec<u16> {
        let next = || {
            let position = window.has_room(Kind::Frame, len).then(|| window.counters().0)?;
            window.advance(Kind::Frame, len);
            Some(position)
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn reversed_messages_come_out_in_order_across_the_wrap() {
        let (mut sender, mut receiver) = (Window::default(), Window::default());
        for len in [1, 5000, LARGEST_MESSAGE].into_iter().cycle().take(900) {
            let positions = fill(&mut sender, len);
            let payload = vec![0; len];
            for &position in positions[1..].iter().rev() {
                assert!(!receiver.admit(position, Kind::Frame, &payload));
            }
            assert!(receiver.admit(positions[0], Kind::Frame, &payload));
            let rest: Vec<u16> = std::iter::from_fn(|| receiver.admit_early()).map(|early| early.position).collect();
            assert_eq!(rest, positions[1..]);

            assert!(receiver.owes_credit(), "a stalled sender must get credit");
            sender.acknowledge(receiver.counters().1);
            receiver.advance(Kind::Credit, 0);
            assert!(sender.is_drained() && !receiver.owes_credit());
        }
    }

    #[test]
    fn an_overtaken_acknowledgement_changes_nothing() {
        let mut sender = Window::default();
        let positions = fill(&mut sender, 1);
        sender.acknowledge(positions[10]);
        sender.acknowledge(positions[5]);
        assert_eq!(fill(&mut sender, 1).len(), 10);
    }
}
