//! Values between a rank and rank 0, each with a length before it and a proof after it.

use std::io;
use std::net::TcpStream;

use bytemuck::Pod;
use polyrail_link::Proof;
use polyrail_link::fork::CloseOnFork;
use rustix::event::{PollFd, PollFlags, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handshake::Meeting;
use crate::deadline::Deadline;

/// What a rank sends, and what rank 0 does.
pub(super) const UP: [&str; 2] = ["value", "round"];
pub(super) const DOWN: [&str; 2] = ["round", "value"];

pub(super) struct Channel {
    pub(super) stream: CloseOnFork<TcpStream>,
    pub(super) meeting: Meeting,
    /// The roles of the proofs that this end sends and expects.
    pub(super) roles: [&'static str; 2],
}

impl Channel {
    /// Each `key` is used once, so a recorded value proves nothing later.
    pub(super) fn send(&mut self, key: &str, value: &impl Serialize, deadline: Deadline) -> io::Result<()> {
        let body = postcard::to_stdvec(value).map_err(io::Error::other)?;
        let proof = self.meeting.prove(self.roles[0], &[key.as_bytes(), &body]);
        deadline.send_all(&self.stream, &[&(body.len() as u64).to_le_bytes()[..], &body, &proof.0].concat())
    }

    pub(super) fn receive<T: DeserializeOwned>(
        &mut self,
        key: &str,
        limit: usize,
        deadline: Deadline,
    ) -> io::Result<T> {
        let length = u64::from_le_bytes(receive_fixed(&self.stream, deadline)?);
        if length > limit as u64 {
            return Err(io::Error::other(format!("it announced {length} bytes, past the limit of {limit}")));
        }
        let body = deadline.receive_exactly(&self.stream, length as usize)?;
        if Proof(receive_fixed(&self.stream, deadline)?) != self.meeting.prove(self.roles[1], &[key.as_bytes(), &body])
        {
            return Err(io::Error::other("its message was altered, or is for another polyrail instance"));
        }
        postcard::from_bytes(&body).map_err(io::Error::other)
    }

    /// Whether the other end may still be there. A rank sends its value early, so look for the end behind that.
    pub(super) fn is_open(&self) -> bool {
        let mut polled = [PollFd::new(&self.stream, PollFlags::RDHUP)];
        poll(&mut polled, Some(&Default::default())) != Ok(1)
    }
}

pub(super) fn receive_fixed<T: Pod>(stream: &TcpStream, deadline: Deadline) -> io::Result<T> {
    Ok(bytemuck::pod_read_unaligned(&deadline.receive_exactly(stream, size_of::<T>())?))
}
