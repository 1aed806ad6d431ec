//! A get or put that fits one frame, which the target answers at once.
//!
//! It needs no move and no hold on its lease: the frame reaches the owner before any release that follows it.

use polyrail_link::{Link, Profile};
use polyrail_strategy::{Dispatch, Place};

use super::RemoteAction;
use crate::inbox::Violation;
use crate::op::{Role, Stage};
use crate::state::State;
use crate::wire::{Answer, Question};
use crate::{Context, Core, Memory, OpId, Pattern};

/// Every rail's frames hold this much.
const SMALL: usize = 896;
/// No credit bounds these frames where they wait, so larger ones go only while few operations are under way.
const LARGE: usize = 8 << 10;
const FEW: usize = 8;

/// The largest get or put that goes in one frame, beside `pending` other operations.
#[inline(always)]
pub(super) fn largest_answer(profile: &Profile, pending: usize) -> usize {
    if pending < FEW { profile.eager_limit.max(SMALL).min(largest_possible(profile)) } else { SMALL }
}

/// What both ends agree on.
#[inline(always)]
fn largest_possible(profile: &Profile) -> usize {
    LARGE.min(profile.max_frame - size_of::<Question>())
}

impl<L: Link> Core<L> {
    /// Sends an allowed get or put to the owner of the region.
    #[inline(always)]
    pub(super) fn ask(
        &mut self,
        owner: usize,
        region: u32,
        offset: usize,
        action: RemoteAction,
        memory: Memory,
    ) -> OpId {
        let (len, role) = (memory.size(), action.role());
        let (id, op) = self.state.admit(role, Pattern::exact(Context(0), owner, offset as u64), memory);
        (op.stage, op.len) = (Stage::Asking, len);
        let (wanted, data) =
            if role == Role::Put { (0, op.memory.read(0, len, &mut self.scratch)) } else { (len, &[][..]) };
        let question = Question::new(region, offset, wanted, id);
        self.gates.send(owner, Dispatch { place: Place::First, may_linger: true }, bytemuck::bytes_of(&question), data);
        OpId(id)
    }
}

impl State {
    #[inline(never)]
    pub(crate) fn answer(&mut self, peer: usize, question: &Question, data: &[u8]) -> Result<(), Violation> {
        let (region, offset, wanted) = question.range();
        let (action, len) = if data.is_empty() { (RemoteAction::Get, wanted) } else { (RemoteAction::Put, data.len()) };
        let largest = self.peers.get(peer).route.map_or(SMALL, |route| largest_possible(&route.profile));
        let mut memory =
            self.leased_memory(peer, region, action, offset, len).ok().filter(|_| len <= largest).ok_or(Violation)?;
        let (answer, mut unused) = (question.answer(), Vec::new());
        let found = if data.is_empty() {
            memory.read(0, len, &mut unused)
        } else {
            memory.write(0, data);
            &[]
        };
        self.post_frame(peer, Place::First, bytemuck::bytes_of(&answer), found);
        Ok(())
    }

    #[inline(never)]
    pub(crate) fn answered(&mut self, peer: usize, answer: &Answer, data: &[u8]) -> Result<(), Violation> {
        let op = self.ops.get_mut(answer.op()).filter(|op| op.stage == Stage::Asking && op.pattern.sender() == peer);
        let op = op.filter(|op| data.len() == if op.role == Role::Get { op.len } else { 0 }).ok_or(Violation)?;
        if !data.is_empty() {
            op.memory.write(0, data);
        }
        self.finish(answer.op());
        Ok(())
    }

    /// Fails the questions to the peers that `chosen` picks.
    pub(crate) fn fail_questions(&mut self, error: &polyrail_link::Error, chosen: impl Fn(usize) -> bool) {
        let ops = self.ops.iter().take_while(|_| self.pending > 0);
        let asking = ops.filter(|(_, op)| op.stage == Stage::Asking && chosen(op.pattern.sender()));
        for id in asking.map(|(id, _)| id).collect::<Vec<_>>() {
            self.fail(id, error.clone());
        }
    }
}
