//! The PMI-1 server: one key-value store and one barrier.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;

use polyrail_bootstrap::pmi_wire::{Decoder, Message, PEER_FAILED, POLYRAIL_STORE_PREFIX};
use polyrail_link::{Error, Result};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

pub(crate) struct Server {
    /// By rank, until the rank hangs up.
    clients: Vec<Option<Client>>,
    store: HashMap<String, String>,
    /// What the next barrier publishes. Held back, since a rank's next program may reuse keys that others still read.
    staged: HashMap<String, String>,
    in_barrier: Vec<usize>,
    /// The first rank to exit. No barrier can complete after that.
    exited: Option<usize>,
    /// By rank, the index of its program in the launch.
    program_indices: Vec<usize>,
    /// By rank, the first peer that it has seen fail.
    pub(crate) failed_peers: Vec<Option<usize>>,
}

struct Client {
    socket: UnixStream,
    decoder: Decoder,
}

/// A rank's request to end the job, as `MPI_Abort` makes.
pub(crate) struct Abort {
    pub(crate) code: u8,
}

impl Server {
    pub(crate) fn new(sockets: Vec<UnixStream>, program_indices: Vec<usize>) -> Self {
        // MPICH learns from this that all ranks share a host.
        let store = [("PMI_process_mapping".into(), format!("(vector,(0,1,{}))", sockets.len()))].into();
        let failed_peers = vec![None; sockets.len()];
        let clients = sockets.into_iter().map(|socket| Some(Client { socket, decoder: Decoder::default() })).collect();
        Self {
            clients,
            store,
            staged: HashMap::new(),
            in_barrier: Vec::new(),
            exited: None,
            program_indices,
            failed_peers,
        }
    }

    pub(crate) fn socket(&self, rank: usize) -> Option<&UnixStream> {
        self.clients[rank].as_ref().map(|client| &client.socket)
    }

    /// Answers what the rank has sent. A rank that does not speak PMI-1 is hung up on.
    pub(crate) fn serve(&mut self, rank: usize) -> Result<Option<Abort>> {
        let Some(client) = &mut self.clients[rank] else { return Ok(None) };
        let mut bytes = [0; 4096];
        match recv(&client.socket, &mut bytes, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok((0, _)) | Err(_) => self.clients[rank] = None,
            Ok((received, _)) => client.decoder.feed(&bytes[..received]),
        }
        self.answer_all(rank).inspect_err(|_| self.clients[rank] = None)
    }

    /// Fails the ranks that wait for this one, now or later.
    pub(crate) fn rank_exited(&mut self, rank: usize) {
        self.exited.get_or_insert(rank);
        self.settle_barrier();
    }

    fn answer_all(&mut self, rank: usize) -> Result<Option<Abort>> {
        while let Some(client) = &mut self.clients[rank]
            && let Some(request) = client.decoder.take()?
        {
            match request.command() {
                "abort" => {
                    let code = request.parse::<i64>("exitcode").map_or(1, |code| code as u8);
                    return Ok(Some(Abort { code: code.max(1) }));
                }
                PEER_FAILED => {
                    let peer = request.parse("rank").ok().filter(|&peer| peer < self.clients.len());
                    self.failed_peers[rank] = self.failed_peers[rank].or(peer);
                }
                "barrier_in" if !self.in_barrier.contains(&rank) => {
                    self.in_barrier.push(rank);
                    self.settle_barrier();
                }
                _ => {
                    let reply = self.answer(rank, &request)?;
                    self.reply(rank, &reply);
                }
            }
        }
        Ok(None)
    }

    fn answer(&mut self, rank: usize, request: &Message) -> Result<String> {
        Ok(match request.command() {
            "init" => {
                let code = if request.get("pmi_version") == Some("1") { 0 } else { -1 };
                format!("response_to_init pmi_version=1 pmi_subversion=1 rc={code}")
            }
            "get_maxes" => "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_appnum" => format!("appnum rc=0 appnum={}", self.program_indices[rank]),
            "get_universe_size" => format!("universe_size rc=0 size={}", self.clients.len()),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={POLYRAIL_STORE_PREFIX}{}", std::process::id()),
            "put" => {
                self.staged.insert(request.parse("key")?, request.parse("value")?);
                "put_result rc=0".into()
            }
            "get" => {
                let key: String = request.parse("key")?;
                match self.store.get(&key).or(self.staged.get(&key)) {
                    Some(value) => format!("get_result rc=0 value={value}"),
                    None => "get_result rc=-1 msg=no_such_key".into(),
                }
            }
            // The socket stays open, so that a rank that is a script can run one program after another.
            "finalize" => "finalize_ack rc=0".into(),
            _ => return Err(Error::bootstrap(format!("the PMI request {request} is not supported"))),
        })
    }

    fn settle_barrier(&mut self) {
        let reply = match self.exited {
            Some(rank) => format!("barrier_out rc=-1 msg=a_rank_has_exited exited={rank}"),
            None if self.in_barrier.len() == self.clients.len() => {
                self.store.extend(self.staged.drain());
                "barrier_out rc=0".into()
            }
            None => return,
        };
        for rank in std::mem::take(&mut self.in_barrier) {
            self.reply(rank, &reply);
        }
    }

    /// A client waits for each reply, so one whose socket is full has stopped listening.
    fn reply(&mut self, rank: usize, reply: &str) {
        let line = format!("cmd={reply}\n");
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        self.clients[rank].take_if(|client| send(&client.socket, line.as_bytes(), flags) != Ok(line.len()));
    }
}
