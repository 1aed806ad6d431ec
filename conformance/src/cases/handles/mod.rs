//! Data handles.

mod access;
mod cache;
mod cooperative;
mod failure;
mod memory;
mod reductions;
mod registration;
mod tasks;
mod transfers;

use polyrail::data::{Flow, Handle, Shape};
use polyrail::{Comm, Error, Pack, Result};

use crate::case::Case;
use crate::support::pattern;

/// Too large to travel with its header, and small enough to be quick.
const MEDIUM: usize = 3000;

pub(crate) fn cases() -> Vec<Case> {
    let topics = [
        registration::cases,
        access::cases,
        transfers::cases,
        tasks::cases,
        cache::cases,
        cooperative::cases,
        reductions::cases,
        memory::cases,
        failure::cases,
    ];
    topics.into_iter().flat_map(|cases| cases()).collect()
}

/// A handle of `len` bytes that starts as `pattern(tag, len)`.
fn patterned(flow: &Flow, tag: u64, owner: usize, len: usize) -> Result<Handle<[u8]>> {
    flow.vector(len).register_with(tag, owner, |bytes| bytes.copy_from_slice(pattern(tag as usize, len)))
}

fn number(flow: &Flow, tag: u64, owner: usize, value: u64) -> Result<Handle<u64>> {
    flow.value().register_with(tag, owner, |number| *number = value)
}

fn sums(flow: &Flow) -> Shape<u64> {
    flow.value().reduction(|sum| *sum = 0, |sum, more| *sum += more)
}

/// The owner's value, on every rank.
fn everywhere(handle: &Handle<u64>) -> Result<u64> {
    handle.fetch_all().wait()?;
    handle.read().map(|value| *value)
}

fn last(world: &Comm) -> usize {
    world.size() - 1
}

/// A value that packs itself, to any size. It refuses to unpack what is not text.
#[derive(Clone, Debug, Default, PartialEq)]
struct Text(Vec<u8>);

impl Pack for Text {
    fn pack(&self, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.extend(&self.0);
        Ok(())
    }

    fn unpack(bytes: &[u8]) -> Result<Self> {
        str::from_utf8(bytes).map(|text| Self(text.into())).map_err(Error::invalid)
    }
}
