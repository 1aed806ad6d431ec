//! What a rank waits for, in words.

use polyrail_link::Link;

use crate::bulk::Step;
use crate::op::{Op, Role, Stage};
use crate::{Core, Pattern};

/// How many entries a list spells out.
const LISTED: usize = 10;

/// What probes have looked for in vain lately. A probe is no operation, so nothing else remembers it.
#[derive(Default)]
pub(crate) struct Probes(Vec<Pattern>);

impl Probes {
    pub(crate) fn missed(&mut self, pattern: Pattern) {
        if self.0.len() < LISTED && !self.0.contains(&pattern) {
            self.0.push(pattern);
        }
    }
}

/// Lines under a heading, of which only the first few are put into words.
fn list(heading: &str, count: usize, lines: impl Iterator<Item = String>) -> String {
    let more = count.checked_sub(LISTED).filter(|&more| more > 0).map(|more| format!("and {more} more"));
    let lines = lines.take(LISTED).chain(more);
    lines.fold(format!("  {heading}\n"), |text, line| format!("{text}    {line}\n"))
}

impl<L: Link> Core<L> {
    /// A number that changes whenever a message or a byte moves.
    pub fn progress_mark(&self) -> u64 {
        let state = &self.state;
        let messages = state.peers.known().map(|(rank, peer)| peer.traffic.messages() + self.gates.released(rank));
        let under_way = state.moves.iter().map(|(_, moving)| (moving.len - moving.remaining) as u64);
        messages.chain(under_way).chain([state.totals.stored, self.gates.bulk_bytes()]).fold(0, u64::wrapping_add)
    }

    /// Forgets the probes so far, and makes those that still wait look again.
    pub fn renew_probes(&mut self) {
        self.state.probes.0.clear();
        self.state.probe_waiters.wake_all(&mut self.state.wakers);
    }

    /// What has not ended, beside the messages that nothing has matched. `None` if only handlers are posted.
    pub fn describe_waits(&self) -> Option<String> {
        let state = &self.state;
        let waits = |op: &&Op| {
            !op.is_done() && !matches!(op.stage, Stage::Free(_)) && !matches!(op.role, Role::Standing | Role::Task)
        };
        let mut ops: Vec<&Op> = state.ops.iter().map(|(_, op)| op).filter(waits).collect();
        ops.sort_by_key(|op| (op.pattern.context, op.role != Role::Receive, op.order));
        let held: Vec<_> = self.gates.held().collect();
        let count = state.probes.0.len() + ops.len() + held.len();
        let probes = state.probes.0.iter().map(|pattern| format!("probe of {pattern}"));
        let held = held.iter().map(|(peer, frames)| format!("room for {frames} messages on the way to rank {peer}"));
        let lines = probes.chain(ops.iter().filter_map(|op| self.describe_wait(op))).chain(held);
        let waits = (count > 0).then(|| list("It waits for:", count, lines))?;

        let unmatched = state.unexpected.all();
        let lines = unmatched.iter().map(|&id| state.unexpected.get(id));
        let lines = lines.map(|message| format!("{} bytes from {}", message.len, message.pattern));
        Some(match unmatched.len() {
            0 => waits + "  No message has arrived unmatched.\n",
            count => waits + &list("These messages have arrived, and no receive matches them:", count, lines),
        })
    }

    fn describe_wait(&self, op: &Op) -> Option<String> {
        let what = op.describe()?;
        let Stage::Moving(id) = op.stage else { return Some(what) };
        let moving = &self.state.moves[id as usize];
        Some(match moving.step {
            Step::Offered { .. } => format!("{what}, which no receive has matched"),
            Step::Attaching => format!("{what}, which has not answered"),
            _ => format!("{what}, which has {} bytes to go", moving.remaining),
        })
    }
}
