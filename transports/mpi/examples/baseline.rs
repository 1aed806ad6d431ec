//! The workloads of `polyrail bench` on the installed MPI alone, for `conformance/compare`.
//!
//! It takes one case, such as `latency/8`, and prints the line that `polyrail bench --format tsv` would.
//!
//! It stamps and samples as that command does, but with code of its own: the command's runs on polyrail's communicators
//! and errors, and a baseline must not have polyrail in the process.

use std::time::Instant;

use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;
use mpi::{Tag, ffi};

const ACK: Tag = 0;
const DATA: Tag = 1;

struct Ranks {
    world: SimpleCommunicator,
    n: usize,
    out: Vec<u8>,
    into: Vec<u8>,
    requests: Vec<ffi::MPI_Request>,
}

fn stamp(message: &mut [u8], value: u64) {
    let last = message.len() - 8;
    message[..8].copy_from_slice(&value.to_ne_bytes());
    message[last..].copy_from_slice(&value.to_ne_bytes());
}

fn check(message: &[u8], value: u64) {
    assert!(message.starts_with(&value.to_ne_bytes()) && message.ends_with(&value.to_ne_bytes()), "wrong data arrived");
}

impl Ranks {
    fn signal_from(&self, sender: i32) {
        if self.world.rank() == sender {
            self.world.process_at_rank(1 - sender).send_with_tag(&[0u8; 0][..], ACK);
        } else {
            self.world.process_at_rank(sender).receive_into_with_tag(&mut [0u8; 0][..], ACK);
        }
    }

    fn latency(&mut self, step: u64) {
        let peer = self.world.process_at_rank(1 - self.world.rank());
        for sender in 0..2 {
            if self.world.rank() == sender {
                stamp(&mut self.out[..self.n], step);
                peer.send_with_tag(&self.out[..self.n], DATA);
            } else {
                peer.receive_into_with_tag(&mut self.into[..self.n], DATA);
                check(&self.into[..self.n], step);
            }
        }
    }

    /// Rank 0 sends, and rank 1 receives, the message at `index`. The bindings' own requests would slow MPI down.
    fn post(&mut self, index: usize, len: usize, tag: Tag, step: u64) {
        let (sends, count) = (self.world.rank() == 0, i32::try_from(len).expect("a count fits an int"));
        let message = &mut (if sends { &mut self.out } else { &mut self.into })[index * len..][..len];
        if sends {
            stamp(message, step + index as u64);
        }
        let (start, world) = (message.as_mut_ptr().cast(), self.world.as_raw());
        // SAFETY: each message is posted once, and left alone until `finish` has waited for it.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            if sends {
                ffi::MPI_Isend(start, count, ffi::RSMPI_UINT8_T, 1, tag, world, &mut request);
            } else {
                ffi::MPI_Irecv(start, count, ffi::RSMPI_UINT8_T, 0, tag, world, &mut request);
            }
            self.requests.push(request);
        }
    }

    fn finish(&mut self, len: usize, step: u64) {
        let count = self.requests.len();
        // SAFETY: they are live requests.
        unsafe { ffi::MPI_Waitall(count as i32, self.requests.as_mut_ptr(), ffi::RSMPI_STATUSES_IGNORE) };
        self.requests.clear();
        if self.world.rank() == 1 {
            self.into.chunks(len).take(count).zip(step..).for_each(|(message, value)| check(message, value));
        }
        self.signal_from(1);
    }

    fn window(&mut self, count: usize, step: u64) {
        (0..count).for_each(|index| self.post(index, self.n, DATA, step));
        self.finish(self.n, step);
    }

    fn matching(&mut self, shuffled: &[usize], first: i32, step: u64) {
        let rank = self.world.rank();
        if rank != first {
            self.signal_from(first);
        }
        for (position, &index) in shuffled.iter().enumerate() {
            let index = if rank == 0 { position } else { index };
            self.post(index, 8, DATA + index as Tag, step);
        }
        if rank == first {
            self.signal_from(first);
        }
        self.finish(8, step);
    }

    /// The median of seven samples of at least 30 ms, in seconds for a step.
    fn time(&mut self, mut step: impl FnMut(&mut Self, u64)) -> f64 {
        let (mut steps, mut number, mut samples) = (1u32, 0, Vec::new());
        while samples.len() < 7 {
            self.world.barrier();
            let start = Instant::now();
            (number..number + u64::from(steps)).for_each(|number| step(self, number));
            self.world.barrier();
            let mut seconds = start.elapsed().as_secs_f64();
            self.world.process_at_rank(0).broadcast_into(&mut seconds);
            number += u64::from(steps);
            if seconds < 0.03 && samples.is_empty() { steps *= 2 } else { samples.push(seconds / f64::from(steps)) }
        }
        samples.sort_by(f64::total_cmp);
        samples[3]
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let case = std::env::args().nth(1).unwrap_or_default();
    let (name, n) = case.split_once('/').ok_or("give one case, such as latency/8")?;
    let n = Some(n.parse::<polyrail_link::settings::Size>()?.0)
        .filter(|&n| n == 8 || n >= 16)
        .ok_or("N is 8, or at least 16")?;
    let universe = mpi::initialize().ok_or("MPI did not start")?;
    let bytes = n * if name == "rate" { 256 } else { 16 };
    let mut ranks =
        Ranks { world: universe.world(), n, out: vec![1; bytes], into: vec![1; bytes], requests: Vec::new() };
    let cost = match name {
        "latency" => ranks.time(Ranks::latency) / 2.0,
        "rate" => ranks.time(|ranks, step| ranks.window(256, step)) / 256.0,
        "stream" => ranks.time(|ranks, step| ranks.window(16, step)) / 16.0,
        "posted" | "unexpected" => {
            let mut shuffled: Vec<usize> = (0..n).collect();
            fastrand::shuffle(&mut shuffled);
            ranks.time(|ranks, step| ranks.matching(&shuffled, i32::from(name == "posted"), step)) / n as f64
        }
        "barrier" => ranks.time(|ranks, _| ranks.world.barrier()),
        "allreduce" => {
            let (mine, mut sums) = (vec![1.0f64; n / 8], vec![0.0; n / 8]);
            ranks.time(|ranks, _| ranks.world.all_reduce_into(&mine[..], &mut sums[..], SystemOperation::sum()))
        }
        _ => return Err("the workloads are latency, rate, stream, posted, unexpected, barrier and allreduce".into()),
    };
    if ranks.world.rank() == 0 {
        println!("{name}/{n}\t{:.4}\tus", cost * 1e6);
    }
    Ok(())
}
