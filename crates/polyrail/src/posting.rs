//! The calls into the engine that every message makes.
//!
//! Each is compiled here, twice: for borrowed, contiguous memory, which then travels in registers, and for the rest.
//! The generic builders stay thin, and a program's call site is one call.

use std::time::Duration;

use polyrail_engine::{
    Borrowed, Envelope, Memory, OpId, Outgoing, Pattern, Posted, RegionKey, Remote, RemoteAction, Target,
};
use polyrail_link::Result;
use polyrail_progress::Ran;

use crate::Comm;
use crate::engine::Core;

/// Memory that is about to be lent to the engine.
trait Lent: Sized {
    fn into_memory(self) -> Memory;

    #[inline(always)]
    fn send(self, core: &mut Core, to: &Outgoing) -> Posted {
        core.send(*to, self.into_memory())
    }
}

impl Lent for Memory {
    #[inline(always)]
    fn into_memory(self) -> Memory {
        self
    }
}

impl Lent for Borrowed {
    #[inline(always)]
    fn into_memory(self) -> Memory {
        self.into()
    }

    #[inline(always)]
    fn send(self, core: &mut Core, to: &Outgoing) -> Posted {
        core.send_borrowed(to, self)
    }
}

macro_rules! compiled_twice {
    ($($(#[$doc:meta])* fn $name:ident($comm:ident, $memory:ident $(, $argument:ident: $type:ty)*) -> $result:ty $body:block)+) => {
        impl Comm {$(
            $(#[$doc])*
            #[inline(always)]
            pub(crate) fn $name(&self, memory: Memory $(, $argument: $type)*) -> $result {
                #[inline(always)]
                fn body($comm: &Comm, $memory: impl Lent $(, $argument: $type)*) -> $result $body
                #[inline(never)]
                fn plain(comm: &Comm, memory: Borrowed $(, $argument: $type)*) -> $result {
                    body(comm, memory $(, $argument)*)
                }
                #[inline(never)]
                fn other(comm: &Comm, memory: Memory $(, $argument: $type)*) -> $result {
                    body(comm, memory $(, $argument)*)
                }
                match memory.into_borrowed() {
                    Ok(memory) => plain(self, memory $(, $argument)*),
                    Err(memory) => other(self, memory $(, $argument)*),
                }
            }
        )+}
    };
}

compiled_twice! {
    fn post_send(comm, memory, to: &Outgoing) -> Posted {
        comm.driver().with(#[inline(always)] |core| memory.send(core, to))
    }

    fn post_receive(comm, memory, pattern: &Pattern, element: u32) -> OpId {
        comm.driver().with(#[inline(always)] |core| core.receive(*pattern, Target { memory: memory.into_memory(), element }))
    }

    fn send_now(comm, memory, to: &Outgoing, timeout: &Option<Duration>) -> Result<()> {
        match comm.run_borrowing(*timeout, #[inline(always)] |core| memory.send(core, to)) {
            Ran::Ended(outcome) => return outcome.result.map(drop),
            Ran::Held => comm.wait_for_rail(to.peer, *timeout),
            Ran::Done | Ran::Moved(_) => {}
        }
        Ok(())
    }

    /// Not for fresh memory, whose blob it would drop.
    fn receive_now(comm, memory, pattern: &Pattern, element: u32, timeout: &Option<Duration>) -> Result<Envelope> {
        match comm.run_borrowing(*timeout, #[inline(always)] |core| Posted::Op(core.receive(*pattern, Target { memory: memory.into_memory(), element }))) {
            Ran::Moved(envelope) => Ok(envelope),
            Ran::Ended(outcome) => outcome.result,
            Ran::Done | Ran::Held => unreachable!("a receive has an outcome"),
        }
    }

    fn access_now(comm, memory, key: &RegionKey, offset: usize, action: &RemoteAction) -> Result<()> {
        match comm.run_borrowing(None, #[inline(always)] |core| core.access(Remote { key, offset, action: *action, memory: memory.into_memory() })) {
            Ran::Ended(outcome) => outcome.result.map(drop),
            _ => Ok(()),
        }
    }
}
