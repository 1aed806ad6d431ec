//! The traffic that a dry run would have caused.

use std::collections::BTreeMap;
use std::fmt;

use polyrail_data::Purpose;
use polyrail_link::Result;

use super::Store;
use crate::engine::Core;

/// How many of the busiest peers the report names.
const NAMED: usize = 8;

#[derive(Default)]
pub(super) struct Traffic {
    bytes_to: BTreeMap<usize, u64>,
    sends: u64,
    receives: u64,
    bytes_received: u64,
}

impl Traffic {
    pub(super) fn count_send(&mut self, peer: usize, len: usize) {
        self.sends += 1;
        *self.bytes_to.entry(peer).or_default() += len as u64;
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bytes_to, sends, receives, bytes_received } = self;
        let (bytes, peers) = (bytes_to.values().sum::<u64>(), bytes_to.len());
        write!(f, "Its handles would send {sends} values ({bytes} bytes) to {peers} ranks, ")?;
        write!(f, "and receive {receives} ({bytes_received} bytes).")?;
        let mut busiest: Vec<_> = bytes_to.iter().collect();
        busiest.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        busiest.iter().take(NAMED).try_for_each(|(rank, bytes)| write!(f, "\n  {bytes} bytes to rank {rank}"))
    }
}

impl Store {
    /// Lands nothing. A new copy is blank, and a packed one counts as empty.
    #[cold]
    pub(super) fn pretend(&mut self, core: &mut Core, id: u32, purpose: Purpose) -> Result<usize> {
        self.destination(core, id, purpose, None)?;
        let len = self.slots.of(self.wires.open[id as usize].handle).form.size().unwrap_or(0);
        let traffic = self.dry_run.get_or_insert_default();
        traffic.receives += 1;
        traffic.bytes_received += len as u64;
        Ok(len)
    }
}
