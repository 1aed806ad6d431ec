//! The ring of receives that are always posted.

use std::mem::ManuallyDrop;

use polyrail_link::{Result, Span};

use crate::calls::{Calls, Comm, Envelope, Request};
use crate::peer::WINDOW;
use crate::wire::MAX_MESSAGE;

const SLOTS: usize = WINDOW as usize;

/// MPI matches wildcard receives in the order posted, so taking them in that order keeps each sender's order.
pub(crate) struct Arrivals {
    comm: Comm,
    /// Freed only once MPI has let go of it.
    memory: ManuallyDrop<Vec<u8>>,
    requests: [Request; SLOTS],
    /// The slot of the oldest posted receive.
    oldest: usize,
    posted: usize,
}

impl Arrivals {
    pub(crate) fn new(comm: Comm) -> Self {
        let memory = ManuallyDrop::new(vec![0; SLOTS * MAX_MESSAGE]);
        Self { comm, memory, requests: std::array::from_fn(|_| Request::none()), oldest: 0, posted: 0 }
    }

    fn slot(&mut self, index: usize) -> Span {
        Span::new(self.memory.as_mut_ptr(), self.memory.len()).part(index * MAX_MESSAGE, MAX_MESSAGE)
    }

    /// Posts the slots that have been taken. It is apart from taking them so that an answer need not wait for it.
    #[inline]
    pub(crate) fn refill(&mut self, calls: &Calls) -> Result<()> {
        while self.posted < SLOTS {
            let index = (self.oldest + self.posted) % SLOTS;
            // SAFETY: the slot is not read before its receive completes, nor freed while one is posted.
            self.requests[index] = unsafe { calls.receive(self.comm, Envelope::any(), self.slot(index))? };
            self.posted += 1;
        }
        Ok(())
    }

    /// The next message, if it has come. Its bytes last until the next refill.
    #[inline]
    pub(crate) fn take(&mut self, calls: &Calls) -> Result<Option<(Envelope, Span)>> {
        let index = self.oldest;
        if self.posted == 0 {
            return Ok(None);
        }
        let Some((from, len)) = calls.test_receive(&mut self.requests[index])? else { return Ok(None) };
        self.oldest = (index + 1) % SLOTS;
        self.posted -= 1;
        Ok(Some((from, self.slot(index).part(0, len))))
    }

    pub(crate) fn cancel(&mut self, calls: &Calls) -> Result<()> {
        while self.posted > 0 {
            calls.cancel_receive(&mut self.requests[(self.oldest + self.posted - 1) % SLOTS])?;
            self.posted -= 1;
        }
        Ok(())
    }
}

impl Drop for Arrivals {
    fn drop(&mut self) {
        if self.posted == 0 {
            // SAFETY: nothing uses the field after this.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}
