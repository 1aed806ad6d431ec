//! Making connections, and keeping strangers out.

mod common;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use common::{Rank, deliver, job, noise, run, try_open, until};
use polyrail_link::{Link, Result};

/// Has every rank send three numbered frames to every other, with the ranks taking turns at random.
fn all_to_all(size: usize, seed: u64) {
    let (mut ranks, mut random) = (job(size), fastrand::Rng::with_seed(seed));
    let mut sent = vec![vec![0; size]; size];
    until(|| {
        let me = random.usize(..size);
        for (peer, sent) in sent[me].iter_mut().enumerate().filter(|(peer, _)| *peer != me) {
            *sent += u8::from(*sent < 3 && random.bool() && ranks[me].rail.try_send(peer, &[*sent], &[]));
        }
        ranks[me].poll();
        assert_eq!(ranks[me].log.lost, []);
        ranks.iter().all(|rank| rank.log.frames.len() == 3 * (size - 1))
    });
    for (me, rank) in ranks.iter().enumerate() {
        for peer in (0..size).filter(|&peer| peer != me) {
            assert!(rank.log.frames.iter().filter(|(from, _)| *from == peer).map(|(_, frame)| frame[0]).eq(0..3));
        }
    }
}

fn loss_of(ranks: &mut [Rank], peer: usize) -> String {
    ranks[0].rail.connect(peer);
    run(ranks, |ranks| !ranks[0].log.lost.is_empty());
    let (lost, cause) = ranks[0].log.lost.remove(0);
    assert_eq!(lost, peer);
    cause
}

#[test]
fn crossed_calls_lose_and_reorder_nothing() {
    (0..200).for_each(|seed| all_to_all(2, seed));
    all_to_all(12, 0);
}

#[test]
fn a_peer_may_compute_at_every_step_of_the_handshake() {
    let mut ranks = job(2);
    ranks[0].rail.connect(1);
    for turn in [1, 0, 1] {
        // Longer than the peer timeout.
        std::thread::sleep(Duration::from_millis(2200));
        ranks[1 - turn].poll();
        ranks[turn].poll();
    }
    deliver(&mut ranks, 0, 1, b"at last");
}

#[test]
fn a_death_at_any_step_of_the_handshake_is_reported() {
    for steps in 0..6 {
        let mut ranks = job(2);
        for step in 0..steps {
            ranks[0].rail.connect(1);
            ranks[step % 2].poll();
        }
        ranks.truncate(1);
        assert!(!loss_of(&mut ranks, 1).is_empty());
    }
}

#[test]
fn another_service_on_a_dead_peers_port_is_told_nothing() {
    let mut ranks = job(2);
    let address = ranks.pop().unwrap().address;
    let service = TcpListener::bind(address).unwrap();
    ranks[0].rail.connect(1);
    let (mut stream, _) = service.accept().unwrap();
    stream.write_all(&noise(48)).unwrap();
    assert!(loss_of(&mut ranks, 1).contains("something else listens"));
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_wrong_secret_is_refused_and_the_job_goes_on() {
    let mut ranks: Vec<_> = try_open(&["wrong", "right", "right"], None).into_iter().map(Result::unwrap).collect();
    assert!(loss_of(&mut ranks, 1).contains("another secret"));
    deliver(&mut ranks, 2, 1, b"still here");
    assert_eq!(ranks[1].log.lost, []);
}

#[test]
fn a_rank_that_was_given_up_is_told_so() {
    let mut ranks = job(2);
    ranks[1].rail.disconnect(0);
    assert!(loss_of(&mut ranks, 1).contains("given up"));
}

#[test]
fn garbage_and_idle_callers_leave_the_job_running() {
    let mut ranks = job(2);
    // This call is the oldest when the crowd comes, so it is dropped and has to be made again.
    ranks[0].rail.connect(1);
    let mut crowd = Vec::new();
    for garbage in [vec![], vec![0; 56], vec![255; 4096], noise(55)].iter().cycle().take(200) {
        let mut stream = TcpStream::connect(ranks[1].address).unwrap();
        stream.write_all(garbage).unwrap();
        stream.set_nonblocking(true).unwrap();
        crowd.push(stream);
        ranks[1].poll();
    }
    deliver(&mut ranks, 0, 1, b"through the crowd");
    let is_held = |mut stream: &TcpStream| {
        stream.read_to_end(&mut Vec::new()).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    };
    run(&mut ranks, |_| crowd.iter().filter(|stream| is_held(stream)).count() <= 66);
    assert_eq!(ranks[1].log.lost, []);
}

#[test]
fn a_wrong_interface_fails_every_rank() {
    for rank in try_open(&["secret"; 2], Some("nosuch0")) {
        assert!(rank.err().unwrap().to_string().contains("tcp:nosuch0 names no interface"));
    }
}
