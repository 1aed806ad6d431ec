//! How a rank and rank 0 prove to each other that they know the secret.
//!
//! Rank 0 sends a [`Greeting`], the caller a [`Hello`], and rank 0 an [`Answer`]. Rank 0 speaks first, so that a caller
//! who reaches some other service sends it nothing. Each message has a fixed size.

use bytemuck::{Pod, Zeroable};
use polyrail_link::{Challenge, Proof, Secret};

use crate::environment::Place;

pub(super) const PROTOCOL: [u8; 16] = *b"polyrail meet 1\n";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Greeting {
    pub(super) protocol: [u8; 16],
    pub(super) challenge: [u8; 16],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Hello {
    rank: [u8; 4],
    size: [u8; 4],
    challenge: [u8; 16],
    proof: [u8; 32],
}

/// The verdict, with proof. All zeros for a caller whose own proof was wrong.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Answer {
    verdict: u8,
    proof: [u8; 32],
}

/// What rank 0 says to a caller who knows the secret.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Welcome = 1,
    OtherSize,
    RankTaken,
}

/// One connection, which every proof on it vouches for.
pub(super) struct Meeting {
    secret: Secret,
    greeting: Greeting,
    /// Without its proof.
    hello: Hello,
}

impl Meeting {
    /// The caller's side, and what it must send.
    pub(super) fn propose(secret: &Secret, greeting: Greeting, place: Place, challenge: Challenge) -> (Self, Hello) {
        let [rank, size] = [place.rank, place.size].map(|number| (number as u32).to_le_bytes());
        let hello = Hello { rank, size, challenge: challenge.0, proof: [0; 32] };
        let meeting = Self { secret: secret.clone(), greeting, hello };
        let proof = meeting.prove("hello", &[]).0;
        (meeting, Hello { proof, ..hello })
    }

    /// Rank 0's side, if the caller has proved itself.
    pub(super) fn accept(secret: &Secret, greeting: Greeting, hello: Hello) -> Option<Self> {
        let meeting = Self { secret: secret.clone(), greeting, hello: Hello { proof: [0; 32], ..hello } };
        (meeting.prove("hello", &[]) == Proof(hello.proof)).then_some(meeting)
    }

    /// What the caller takes itself for.
    pub(super) fn caller(&self) -> Place {
        let [rank, size] = [self.hello.rank, self.hello.size].map(|bytes| u32::from_le_bytes(bytes) as usize);
        Place { rank, size }
    }

    pub(super) fn answer(&self, verdict: Verdict) -> Answer {
        Answer { verdict: verdict as u8, proof: self.prove("answer", &[&[verdict as u8]]).0 }
    }

    /// The verdict in `answer`, if rank 0 has proved it.
    pub(super) fn verdict(&self, answer: Answer) -> Option<Verdict> {
        let verdicts = [Verdict::Welcome, Verdict::OtherSize, Verdict::RankTaken];
        verdicts.into_iter().find(|&verdict| Proof(self.answer(verdict).proof) == Proof(answer.proof))
    }

    pub(super) fn prove(&self, role: &str, facts: &[&[u8]]) -> Proof {
        let meeting = [bytemuck::bytes_of(&self.greeting), bytemuck::bytes_of(&self.hello)];
        self.secret.prove(&format!("meet {role}"), &[&meeting, facts].concat())
    }
}
