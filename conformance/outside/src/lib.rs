//! A polyrail transport over Unix `SOCK_SEQPACKET` sockets, for the ranks of one host.

mod connect;
mod rail;

pub use connect::SeqPacket;
