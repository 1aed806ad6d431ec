//! A client of PMI-1, which `polyrail run`, MPICH's and Intel's `mpiexec` and `srun --mpi=pmi2` speak.

mod connection;
pub mod wire;

use std::os::fd::RawFd;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use polyrail_link::failure::{FAILED_RANK_EXIT_TIMEOUT, wait_for_failed_peer, wait_for_output_to_drain};
use polyrail_link::{Error, Result};

use self::connection::{Connection, check_reply, is_inherited_socket};
use crate::deadline::Deadline;
use crate::environment::{Environment, Place};
use crate::store::{Store, unreadable};

/// Servers read a request into a buffer of 1024 bytes, even those that allow a value as long as that.
const MAX_REQUEST: usize = 1000;
/// A value travels in parts, and each starts with one of these.
const MORE: char = 'm';
const LAST: char = 'l';
/// How long an exiting process waits for the launcher to answer `finalize`.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// How the name of the job's store starts under Hydra, the mpiexec of MPICH and Intel MPI.
const HYDRA_STORE_PREFIX: &str = "kvs_";

/// The descriptor in `PMI_FD`, if it is a socket that this process has inherited and has not yet claimed.
pub(crate) fn find_inherited_socket(environment: &Environment) -> Option<RawFd> {
    environment.number("PMI_FD").ok().filter(|&number| is_inherited_socket(number))
}

pub(crate) struct Client {
    connection: Connection,
    place: Place,
    is_private: bool,
    /// The name of the job's store.
    space: String,
    max_value: usize,
}

impl Client {
    pub(crate) fn connect(environment: &Environment, timeout: Duration) -> Result<Self> {
        let deadline = Deadline::after(timeout);
        let connect = || {
            // Anyone who finds the port can read the store.
            let is_private = environment.get("PMI_FD").is_some();
            let (connection, place) = if is_private {
                (Connection::inherit(environment.number("PMI_FD")?)?, environment.place("PMI_RANK", "PMI_SIZE")?)
            } else {
                Connection::dial(environment.text("PMI_PORT")?, environment.number("PMI_ID")?, deadline)?
            };
            Self::greet(connection, place, is_private, deadline)
        };
        connect().map_err(|cause| cause.during("reaching the launcher through PMI"))
    }

    fn greet(mut connection: Connection, place: Place, is_private: bool, deadline: Deadline) -> Result<Self> {
        connection.call("init pmi_version=1 pmi_subversion=1", "response_to_init", deadline)?;
        let max_value = connection.call("get_maxes", "maxes", deadline)?.parse("vallen_max")?;
        let space = connection.call("get_my_kvsname", "my_kvsname", deadline)?.parse("kvsname")?;
        Ok(Self { connection, place, is_private, space, max_value })
    }

    fn put(&mut self, key: &str, value: &[u8], deadline: Deadline) -> Result<()> {
        let text = BASE64.encode(value);
        let mut rest = text.as_str();
        for part in 0.. {
            let request = format!("put kvsname={} key={key}-{}-{part} value=", self.space, self.place.rank);
            // The limit counts the mark and C's terminator.
            let room = self.max_value.min(MAX_REQUEST.saturating_sub(request.len())).saturating_sub(2);
            if room == 0 {
                return Err(Error::bootstrap("the launcher's limits leave no room for a value"));
            }
            let piece;
            (piece, rest) = rest.split_at(room.min(rest.len()));
            let mark = if rest.is_empty() { LAST } else { MORE };
            self.connection.call(&format!("{request}{mark}{piece}"), "put_result", deadline)?;
            if mark == LAST {
                break;
            }
        }
        Ok(())
    }

    fn get(&mut self, key: &str, rank: usize, deadline: Deadline) -> Result<Vec<u8>> {
        let mut text = String::new();
        for part in 0.. {
            let request = format!("get kvsname={} key={key}-{rank}-{part}", self.space);
            let reply = check_reply(self.connection.exchange(&request, deadline)?, "get_result");
            let value: String =
                reply.and_then(|reply| reply.parse("value")).map_err(|cause| unreadable(rank, cause))?;
            match (value.strip_prefix(MORE), value.strip_prefix(LAST)) {
                (Some(piece), _) => text.push_str(piece),
                (_, Some(piece)) => {
                    text.push_str(piece);
                    break;
                }
                _ => return Err(unreadable(rank, Error::bootstrap("its value is damaged"))),
            }
        }
        BASE64.decode(text).map_err(|cause| unreadable(rank, Error::bootstrap(cause)))
    }
}

impl Store for Client {
    fn place(&self) -> Place {
        self.place
    }

    fn is_private(&self) -> bool {
        self.is_private
    }

    fn all_gather(&mut self, key: &str, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        self.put(key, mine, deadline)?;
        self.connection.call("barrier_in", "barrier_out", deadline)?;
        let size = self.place.size;
        let read = |rank| {
            if rank == self.place.rank {
                return Ok(mine.to_vec());
            }
            self.get(key, rank, deadline)
        };
        (0..size).map(read).collect()
    }

    fn finalize(&mut self) {
        // An MPI library in this process may have said it already, and then the launcher has hung up.
        let _ = self.connection.call("finalize", "finalize_ack", Deadline::after(EXIT_TIMEOUT));
    }

    fn report_peer_failure(&mut self, peer: usize) {
        if self.space.starts_with(wire::POLYRAIL_STORE_PREFIX) {
            self.connection.notify(&format!("{} rank={peer}", wire::PEER_FAILED));
        }
    }

    /// Hydra ignores the status of a rank that has finalised, and mixes that of one that has not with those of the ranks
    /// that it kills. `abort` gives the job the exact status. Other launchers act on the status by themselves.
    fn handle_failed_exit(&mut self, exit_code: u8) -> bool {
        let is_hydra = self.space.starts_with(HYDRA_STORE_PREFIX);
        if is_hydra {
            wait_for_output_to_drain();
            wait_for_failed_peer();
            // There is no reply: mpiexec kills this process. If it exited first, Hydra's proxy could exit too, and
            // mpiexec die of SIGPIPE before it has read the request.
            let deadline = Deadline::after(FAILED_RANK_EXIT_TIMEOUT);
            let _ = self.connection.exchange(&format!("abort exitcode={exit_code}"), deadline);
        }
        is_hydra
    }
}

#[cfg(test)]
mod tests;
