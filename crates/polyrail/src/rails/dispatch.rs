//! All rails as one type, so that the calls on a message's path are direct.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use enum_dispatch::enum_dispatch;
use polyrail_link::{
    Access, Exposure, Inbox, Label, Link, Nap, Plan, Profile, Purpose, Span, Started, Token, Transfer,
};

/// `enum_dispatch` needs its trait in this crate. It has the hot calls of [`Link`], and a way to the rest.
#[enum_dispatch]
trait Hot {
    fn link(&self) -> &dyn Link;
    fn link_mut(&mut self) -> &mut dyn Link;
    fn send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> bool;
    fn advance(&mut self, inbox: &mut dyn Inbox) -> bool;
    fn advise(&self, peer: usize, ticket: &[u8], local: Span, purpose: Purpose) -> Plan;
    unsafe fn copy(&mut self, peer: usize, transfer: Transfer<'_>) -> Started;
}

#[enum_dispatch(Hot)]
#[allow(clippy::large_enum_variant, reason = "a rank has only a few, and boxing would cost each message a load")]
pub(super) enum Rail {
    #[cfg(feature = "shm")]
    Shm(polyrail_shm::Shm),
    #[cfg(feature = "tcp")]
    Tcp(polyrail_tcp::Tcp),
    #[cfg(feature = "mpi")]
    Mpi(polyrail_mpi::Mpi),
    #[cfg(feature = "ofi")]
    Ofi(polyrail_ofi::Ofi),
    #[cfg(feature = "ucx")]
    Ucx(polyrail_ucx::Ucx),
    #[cfg(feature = "sim")]
    Sim(polyrail_sim::Sim),
    Outside(Outside),
}

/// A transport that was written outside polyrail.
pub(super) struct Outside(pub(super) Box<dyn Link>);

macro_rules! hot {
    ([$($generics:tt)*] $type:ty, $this:ident => $link:expr) => {
        impl<$($generics)*> Hot for $type {
            fn link(&$this) -> &dyn Link {
                &$link
            }

            fn link_mut(&mut $this) -> &mut dyn Link {
                &mut $link
            }

            #[inline(always)]
            fn send(&mut $this, peer: usize, head: &[u8], body: &[u8]) -> bool {
                $link.try_send(peer, head, body)
            }

            #[inline(always)]
            fn advance(&mut $this, inbox: &mut dyn Inbox) -> bool {
                $link.poll(inbox)
            }

            #[inline(always)]
            fn advise(&$this, peer: usize, ticket: &[u8], local: Span, purpose: Purpose) -> Plan {
                $link.plan(peer, ticket, local, purpose)
            }

            #[inline(always)]
            unsafe fn copy(&mut $this, peer: usize, transfer: Transfer<'_>) -> Started {
                // SAFETY: the caller's promise.
                unsafe { $link.transfer(peer, transfer) }
            }
        }
    };
}

hot!([L: Link] L, self => *self);
hot!([] Outside, self => *self.0);

/// The generated match is too large to be inlined, and on shm a call costs a tenth of a message.
macro_rules! shm_first {
    ($rail:expr, $direct:ident | $dispatched:ident $arguments:tt) => {
        match $rail {
            #[cfg(feature = "shm")]
            Rail::Shm(shm) => shm.$direct $arguments,
            rail => rail.$dispatched $arguments,
        }
    };
}

pub(crate) struct AnyRail(Rail);

impl AnyRail {
    pub(super) fn from(rail: Rail) -> Self {
        Self(rail)
    }
}

// SAFETY: every call goes to a rail that keeps the contract, with the caller's promises.
unsafe impl Link for AnyRail {
    fn profile(&self) -> Profile {
        self.0.link().profile()
    }

    fn reaches(&self, peer: usize) -> bool {
        self.0.link().reaches(peer)
    }

    fn connect(&mut self, peer: usize) {
        self.0.link_mut().connect(peer);
    }

    #[inline(always)]
    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> bool {
        shm_first!(&mut self.0, try_send | send(peer, head, body))
    }

    unsafe fn send_chunk(&mut self, peer: usize, label: Label, body: Span, token: Token) -> Started {
        // SAFETY: the caller's promise.
        unsafe { self.0.link_mut().send_chunk(peer, label, body, token) }
    }

    unsafe fn expose(&mut self, span: Span, access: Access, purpose: Purpose) -> Option<Exposure> {
        // SAFETY: the caller's promise.
        unsafe { self.0.link_mut().expose(span, access, purpose) }
    }

    fn revoke(&mut self, exposure: u64) {
        self.0.link_mut().revoke(exposure);
    }

    #[inline(always)]
    fn plan(&self, peer: usize, ticket: &[u8], local: Span, purpose: Purpose) -> Plan {
        shm_first!(&self.0, plan | advise(peer, ticket, local, purpose))
    }

    #[inline(always)]
    unsafe fn transfer(&mut self, peer: usize, transfer: Transfer<'_>) -> Started {
        // SAFETY: the caller's promise.
        unsafe { shm_first!(&mut self.0, transfer | copy(peer, transfer)) }
    }

    unsafe fn show(&mut self, peer: usize, ticket: &[u8], range: Range<usize>, reader: &mut dyn FnMut(&[u8])) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.0.link_mut().show(peer, ticket, range, reader) }
    }

    #[inline(always)]
    fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        self.0.advance(inbox)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.link().descriptor()
    }

    fn arm(&mut self) -> Nap {
        self.0.link_mut().arm()
    }

    fn disconnect(&mut self, peer: usize) {
        self.0.link_mut().disconnect(peer);
    }

    fn is_access_pending(&mut self, peer: usize, token: Token) -> bool {
        self.0.link_mut().is_access_pending(peer, token)
    }

    fn close(&mut self, orderly: bool) -> bool {
        self.0.link_mut().close(orderly)
    }
}
