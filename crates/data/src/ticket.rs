//! One completion for any number of steps, none included.

use polyrail_link::{Error, Result};

use crate::{Event, Ledger, SpaceId};

/// A completion that has not been redeemed. The number is reused afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TicketId(pub u32);

pub(crate) struct Ticket {
    /// Its steps that have not finished, and one more until it is sealed.
    parts: usize,
    /// The bytes moved, or the first failure.
    result: Result<usize>,
    /// Whether somebody is blocked on it.
    awaited: bool,
    space: SpaceId,
}

impl Ledger {
    /// A ticket to pass to submissions, and then to [`seal`](Self::seal).
    #[inline]
    pub fn open_ticket(&mut self, space: SpaceId) -> TicketId {
        self.space(space).users += 1;
        TicketId(self.tickets.insert(Ticket { parts: 1, result: Ok(0), awaited: false, space }) as u32)
    }

    /// Says that no more steps will join a ticket, and whether submitting them went well.
    #[inline]
    pub fn seal(&mut self, ticket: TicketId, submitted: Result<()>) {
        self.end_part(ticket, submitted.as_ref().map(|()| 0));
    }

    #[inline]
    pub(crate) fn add_part(&mut self, ticket: Option<TicketId>) {
        if let Some(ticket) = ticket {
            self.tickets[ticket.0 as usize].parts += 1;
        }
    }

    #[inline]
    pub(crate) fn end_part(&mut self, id: TicketId, result: Result<usize, &Error>) {
        let ticket = &mut self.tickets[id.0 as usize];
        match (&mut ticket.result, result) {
            (Ok(total), Ok(bytes)) => *total += bytes,
            (Ok(_), Err(error)) => ticket.result = Err(error.clone()),
            (Err(_), _) => {}
        }
        ticket.parts -= 1;
        if ticket.parts == 0 {
            self.throttle.demand -= usize::from(ticket.awaited);
            self.events.push_back(Event::Completed(id));
        }
    }

    /// Whether all its steps have finished.
    #[inline]
    pub fn is_complete(&self, ticket: TicketId) -> bool {
        self.tickets[ticket.0 as usize].parts == 0
    }

    /// Notes that somebody is blocked until it completes.
    #[inline]
    pub fn await_ticket(&mut self, ticket: TicketId) {
        let ticket = &mut self.tickets[ticket.0 as usize];
        if ticket.parts > 0 && !std::mem::replace(&mut ticket.awaited, true) {
            self.throttle.demand += 1;
        }
    }

    /// Frees a complete ticket, and gives the bytes that its steps moved.
    #[inline]
    pub fn redeem(&mut self, ticket: TicketId) -> Result<usize> {
        let Ticket { result, space, .. } = self.tickets.remove(ticket.0 as usize);
        self.leave(space);
        result
    }

    /// Frees a complete ticket that nobody wants, and keeps its failure.
    pub fn write_off(&mut self, id: TicketId) {
        if let Ticket { result: Err(error), space, .. } = &self.tickets[id.0 as usize] {
            self.note_failure(*space, error.clone());
        }
        let _kept = self.redeem(id);
    }
}
