//! The three messages with which two ranks prove that they belong to the job.
//!
//! The listener sends a [`Greeting`], the caller a [`Hello`], and the listener an [`Answer`]. The listener speaks first
//! so that a caller who reaches some other service sends it nothing.

use std::io;

use bytemuck::{Pod, Zeroable};
use polyrail_link::{Challenge, Proof, Secret};

use crate::socket::Stream;

const PROTOCOL: [u8; 15] = *b"polyrail tcp 1\n";

/// One rank's end of one rail of one job.
#[derive(Clone, Copy)]
pub(crate) struct Party {
    pub(crate) rank: usize,
    /// Drawn when the rail opens, so that proofs hold for this rail alone even if the secret is used again.
    pub(crate) instance: Challenge,
}

/// Who listens, and what the caller must answer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Greeting {
    protocol: [u8; 15],
    out_of_descriptors: u8,
    instance: [u8; 16],
    challenge: [u8; 16],
}

impl Greeting {
    pub(crate) fn new(listener: Party, challenge: Challenge, out_of_descriptors: bool) -> Self {
        let out_of_descriptors = out_of_descriptors.into();
        Self { protocol: PROTOCOL, out_of_descriptors, instance: listener.instance.0, challenge: challenge.0 }
    }

    /// Whether it claims to come from `listener`. Only the [`Answer`] proves it.
    pub(crate) fn names(&self, listener: Party) -> bool {
        self.protocol == PROTOCOL && self.instance == listener.instance.0
    }

    pub(crate) fn is_out_of_descriptors(&self) -> bool {
        self.out_of_descriptors != 0
    }

    pub(crate) fn challenge(&self) -> Challenge {
        Challenge(self.challenge)
    }
}

/// Who calls, with proof.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Hello {
    rank: [u8; 8],
    challenge: [u8; 16],
    proof: [u8; 32],
}

impl Hello {
    /// The rank that the caller claims to be.
    pub(crate) fn rank(&self) -> Option<usize> {
        u64::from_le_bytes(self.rank).try_into().ok()
    }

    pub(crate) fn challenge(&self) -> Challenge {
        Challenge(self.challenge)
    }
}

/// What the listener does with a caller who belongs to the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// This is the pair's connection.
    Welcome = 1,
    /// Both called at once, and the listener's call is the one that stays.
    Crossed,
    /// The listener has given up on the caller.
    Dismissed,
}

/// The verdict, with proof. All zeros for a caller whose own proof was wrong.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Answer {
    verdict: u8,
    proof: [u8; 32],
}

/// Everything that both proofs vouch for.
#[derive(Clone, Copy)]
pub(crate) struct Meeting {
    pub(crate) caller: Party,
    pub(crate) listener: Party,
    pub(crate) callers_challenge: Challenge,
    pub(crate) listeners_challenge: Challenge,
}

impl Meeting {
    pub(crate) fn hello(&self, secret: &Secret) -> Hello {
        let proof = self.prove(secret, "tcp caller", 0).0;
        Hello { rank: (self.caller.rank as u64).to_le_bytes(), challenge: self.callers_challenge.0, proof }
    }

    pub(crate) fn is_proved_by(&self, secret: &Secret, hello: &Hello) -> bool {
        Proof(self.hello(secret).proof) == Proof(hello.proof)
    }

    pub(crate) fn answer(&self, secret: &Secret, verdict: Verdict) -> Answer {
        Answer { verdict: verdict as u8, proof: self.prove(secret, "tcp listener", verdict as u8).0 }
    }

    /// The verdict in `answer`, if the listener has proved it.
    pub(crate) fn verdict(&self, secret: &Secret, answer: &Answer) -> Option<Verdict> {
        let verdicts = [Verdict::Welcome, Verdict::Crossed, Verdict::Dismissed];
        let claimed = verdicts.into_iter().find(|&verdict| verdict as u8 == answer.verdict)?;
        (Proof(self.answer(secret, claimed).proof) == Proof(answer.proof)).then_some(claimed)
    }

    fn prove(&self, secret: &Secret, role: &str, verdict: u8) -> Proof {
        let facts: [&[u8]; 7] = [
            &(self.caller.rank as u64).to_le_bytes(),
            &(self.listener.rank as u64).to_le_bytes(),
            &self.caller.instance.0,
            &self.listener.instance.0,
            &self.callers_challenge.0,
            &self.listeners_challenge.0,
            &[verdict],
        ];
        secret.prove(role, &facts)
    }
}

/// Sends one message. A new socket has room for the whole handshake.
pub(crate) fn send(stream: &Stream, message: &impl Pod) -> io::Result<()> {
    let bytes = bytemuck::bytes_of(message);
    if stream.write(bytes)? == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

/// A message that is arriving.
pub(crate) struct Awaited<T> {
    message: T,
    filled: usize,
}

impl<T: Pod> Awaited<T> {
    pub(crate) fn new() -> Self {
        Self { message: T::zeroed(), filled: 0 }
    }

    /// The message, once it is whole. Reads nothing past it.
    pub(crate) fn receive(&mut self, stream: &Stream) -> io::Result<Option<T>> {
        self.filled += stream.read_into(&mut bytemuck::bytes_of_mut(&mut self.message)[self.filled..])?;
        Ok((self.filled == size_of::<T>()).then_some(self.message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proofs_hold_for_one_meeting_only() {
        let (secret, fresh) = (Secret::from("secret"), || Challenge::random().unwrap());
        let (caller, listener) = (Party { rank: 1, instance: fresh() }, Party { rank: 2, instance: fresh() });
        let meeting = Meeting { caller, listener, callers_challenge: fresh(), listeners_challenge: fresh() };
        let (hello, answer) = (meeting.hello(&secret), meeting.answer(&secret, Verdict::Crossed));
        assert!(meeting.is_proved_by(&secret, &hello));
        assert_eq!(meeting.verdict(&secret, &answer), Some(Verdict::Crossed));
        assert_eq!(meeting.verdict(&secret, &Answer { verdict: Verdict::Welcome as u8, ..answer }), None);

        let others = [
            (Secret::from("other"), meeting),
            (secret.clone(), Meeting { caller: Party { rank: 3, ..caller }, ..meeting }),
            (secret.clone(), Meeting { listener: Party { rank: 3, ..listener }, ..meeting }),
            (secret.clone(), Meeting { caller: Party { instance: fresh(), ..caller }, ..meeting }),
            (secret.clone(), Meeting { listener: Party { instance: fresh(), ..listener }, ..meeting }),
            (secret.clone(), Meeting { callers_challenge: fresh(), ..meeting }),
            (secret.clone(), Meeting { listeners_challenge: fresh(), ..meeting }),
        ];
        for (secret, other) in others {
            assert!(!other.is_proved_by(&secret, &hello));
            assert_eq!(other.verdict(&secret, &answer), None);
        }
    }
}
