//! Freeing what the store keeps for a communicator, some time after the program has dropped it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use polyrail_data::SpaceId;

use super::Store;
use crate::Comm;
use crate::comm::Members;
use crate::engine::Core;

/// The communicators that have had a flow, by their numbers.
#[derive(Default)]
pub(super) struct Communicators {
    known: BTreeMap<u64, Weak<Members>>,
    /// The number that were left by the last sweep. The next waits until it has doubled, which keeps the cost linear.
    swept_count: usize,
}

impl Store {
    /// Enters the space of `comm`, for a new flow.
    pub(in crate::data) fn open_space(&mut self, core: &mut Core, comm: &Comm) -> SpaceId {
        let (number, Communicators { known, swept_count }) = (comm.0.context.communicator(), &mut self.communicators);
        known.entry(number).or_insert_with(|| Arc::downgrade(&comm.0));
        if known.len() > 2 * *swept_count {
            known.retain(|&number, members| members.strong_count() > 0 || !self.ledger.forget_communicator(number));
            self.divergences.retain(core, |number| known.contains_key(&number));
            *swept_count = known.len();
        }
        self.ledger.enter(number, comm.rank(), comm.size())
    }
}
