//! Single interleavings that are too narrow to leave to chance.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::Duration;

use polyrail_engine::{Core, Memory, Outgoing, Pattern, Posted, Remote, RemoteAction, Target};
use polyrail_link::{Access, Config, Exposure, Inbox, Label, Link, Nap, Profile, Purpose, Span, Started, Token};
use polyrail_sim::{Conditions, Network, Sim};
use polyrail_strategy::Strategies;

use crate::buffer::{Buffer, noise};
use crate::cluster::{Cluster, Life, WORLD};
use crate::for_seeds;
use crate::messages::anything;

#[test]
fn shutdown_names_what_never_matched() {
    let mut cluster = Cluster::lockstep(2);
    cluster.send(0, Outgoing::new(WORLD, 1, 11), noise(0, 8));
    cluster.send(0, Outgoing::new(WORLD, 1, 12), noise(0, 100_000));
    cluster.receive(0, Pattern::new(WORLD, Some(1), Some(13)));
    cluster.settle();
    cluster.finish();
    let names = |rank: usize, what: &str| matches!(&cluster.lives[rank], Life::Closed(Err(error)) if error.to_string().contains(what));
    assert!(names(0, "send of 100000 bytes to rank 1 with tag 12") && names(0, "receive from rank 1 with tag 13"));
    assert!(names(1, "8 bytes from rank 0 with tag 11") && names(1, "100000 bytes from rank 0 with tag 12"));
}

#[test]
fn a_frame_that_follows_a_ranks_last_does_not_lose_its_chunks() {
    for_seeds(40, |seed| {
        let mut conditions = Conditions::lockstep();
        conditions.max_delay = 32;
        let mut cluster = Cluster::new(2, conditions, seed, Config::default);
        let receive = cluster.receive(1, anything());
        cluster.send(0, Outgoing::new(WORLD, 1, 0), noise(0, 100_000));
        cluster.shut_down(0);
        // Each of these is denied, some only after rank 0 has closed.
        for secret in 0..200 {
            let key = &bytemuck::cast([0u64, secret, 0]);
            let posted = cluster.cores[1].access(Remote {
                key,
                offset: 0,
                action: RemoteAction::Get,
                memory: Memory::default(),
            });
            cluster.enter(1, Buffer::blank(0), posted);
            cluster.round();
        }
        cluster.finish();
        assert!(cluster.ledger[receive].bytes == noise(0, 100_000), "{:?}", cluster.ledger[receive].result);
    });
}

#[test]
fn whoever_drains_a_gate_wakes_those_who_wait_for_that() {
    let drains: [fn(&mut Core<Sim>); 2] = [Core::flush, |core| {
        _ = core.send(Outgoing { may_linger: false, ..Outgoing::new(WORLD, 1, 0) }, Memory::default());
    }];
    for drain in drains {
        let mut cluster = Cluster::lockstep(2);
        let core = &mut cluster.cores[0];
        let posted = [(); 2].map(|()| core.send(Outgoing::new(WORLD, 1, 0), Memory::default()));
        assert_eq!(posted, [Posted::Done, Posted::Held]);
        core.wake_on_change(Waker::noop());
        drain(core);
        core.poll();
        assert!(core.is_idle());
        assert_eq!(core.wakers().len(), 1);
    }
}

#[test]
fn a_send_that_is_cancelled_while_claimed_ends_when_the_claim_does() {
    for (peer, received) in [(0, false), (0, true), (1, false), (1, true)] {
        let mut cluster = Cluster::lockstep(2);
        let send = cluster.send(0, Outgoing::new(WORLD, peer, 0), noise(0, 100_000));
        cluster.settle();
        let (claim, _) = cluster.cores[peer].claim(anything()).unwrap().unwrap();
        cluster.cancel(send);
        cluster.settle();
        if received {
            let id = cluster.cores[peer].receive_claimed(claim, Target::of::<u8>(Memory::fresh::<u8>()));
            cluster.enter(peer, Buffer::blank(0), Posted::Op(id));
        } else {
            cluster.cores[peer].unclaim(claim);
        }
        cluster.settle();
        assert_eq!(cluster.ledger[send].result.as_ref().map(Result::is_ok), Some(received));
        cluster.finish_cleanly();
    }
}

#[test]
fn a_rail_that_sees_a_death_first_loses_no_message_on_another() {
    for_seeds(20, |seed| {
        let mut slow = Conditions::lockstep();
        slow.max_delay = 32;
        let networks = [Network::new(2, slow, seed), Network::new(2, Conditions::lockstep(), seed)];
        let [mut sender, mut receiver] = [0, 1].map(|rank| {
            let (settings, clock) = (Config::default().resolve_with([]).unwrap(), networks[0].clone());
            let (rails, strategy) = (networks.iter().map(|net| net.rail(rank)), Strategies::named(settings.strategy));
            Core::new(
                rank,
                2,
                rails.collect(),
                strategy,
                &settings,
                Box::new(move || Duration::from_millis(clock.now())),
            )
        });
        let to = Outgoing { may_linger: false, ..Outgoing::new(WORLD, 1, 0) };
        assert_eq!(sender.send(to, Memory::default()), Posted::Done);
        networks.iter().for_each(|network| network.kill(0));
        let from = Pattern::exact(WORLD, 0, 0);
        let receives = [(); 2].map(|()| receiver.receive(from, Target::of::<u8>(Memory::default())));
        for _ in 0..200 {
            networks.iter().for_each(Network::tick);
            receiver.poll();
        }
        assert_eq!(receives.map(|id| receiver.take(id).unwrap().result.is_ok()), [true, false]);
    });
}

/// A rail whose disconnected peer stays in this rank's memory for as long as `is_copying` is set.
struct SlowDisconnect {
    rail: Sim,
    is_copying: Arc<AtomicBool>,
    token: Option<Token>,
}

// SAFETY: it forwards to a rail that keeps the contract, and only delays one report.
unsafe impl Link for SlowDisconnect {
    fn profile(&self) -> Profile {
        self.rail.profile()
    }

    fn reaches(&self, peer: usize) -> bool {
        self.rail.reaches(peer)
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> bool {
        self.rail.try_send(peer, head, body)
    }

    unsafe fn send_chunk(&mut self, _: usize, _: Label, _: Span, _: Token) -> Started {
        Started::Full
    }

    unsafe fn expose(&mut self, span: Span, access: Access, purpose: Purpose) -> Option<Exposure> {
        // SAFETY: the caller keeps `span` valid.
        unsafe { self.rail.expose(span, access, purpose) }
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        let token = self.token.take_if(|_| !self.is_copying.load(Ordering::Relaxed));
        token.into_iter().for_each(|token| inbox.finished(token, Ok(())));
        self.rail.poll(inbox)
    }

    fn arm(&mut self) -> Nap {
        Nap::Busy
    }

    fn disconnect(&mut self, _: usize) {}

    fn is_access_pending(&mut self, _: usize, token: Token) -> bool {
        self.token = Some(token);
        true
    }

    fn close(&mut self, orderly: bool) -> bool {
        self.rail.close(orderly)
    }
}

#[test]
fn lost_peer_that_is_still_copying_delays_only_the_exposed_buffer() {
    let mut conditions = Conditions::lockstep();
    (conditions.tickets, conditions.self_clocked) = (true, true);
    let (network, is_copying) = (Network::new(2, conditions, 0), Arc::new(AtomicBool::new(true)));
    let settings = Config::default().resolve_with([]).unwrap();
    let rails = vec![SlowDisconnect { rail: network.rail(0), is_copying: is_copying.clone(), token: None }];
    let buffer = Buffer::blank(100_000);
    let mut core = Core::new(0, 2, rails, Strategies::named(settings.strategy), &settings, Box::new(Duration::default));
    let Posted::Op(send) = core.send(Outgoing::new(WORLD, 1, 0), buffer.memory(true)) else {
        panic!("it went eagerly")
    };
    let receive = core.receive(Pattern::exact(WORLD, 1, 0), Target::of::<u8>(Memory::default()));
    network.kill(1);
    (0..10).for_each(|_| _ = core.poll());
    assert_eq!((core.has_failed(receive), core.is_done(send)), (true, false));
    is_copying.store(false, Ordering::Relaxed);
    core.poll();
    assert!(core.has_failed(send));
}

/// On a lockstep network a round is one trip, so this counts round trips and not time.
#[test]
fn backlog_beyond_the_credit_costs_no_round_trip_for_each_message() {
    const MESSAGE_COUNT: usize = 2000;
    let mut cluster = Cluster::new(2, Conditions::lockstep(), 0, || Config::default().unexpected_limit(0));
    (0..MESSAGE_COUNT).for_each(|index| _ = cluster.send(0, Outgoing::new(WORLD, 1, 0), noise(index, 64)));
    cluster.settle();
    let start = cluster.network.now();
    for index in 0..MESSAGE_COUNT {
        let receive = cluster.receive(1, anything());
        cluster.collect(1);
        while cluster.ledger[receive].result.is_none() {
            cluster.round();
        }
        assert_eq!(cluster.ledger[receive].bytes, noise(index, 64));
    }
    let round_count = cluster.network.now() - start;
    assert!(round_count < MESSAGE_COUNT as u64 / 4, "{MESSAGE_COUNT} messages took {round_count} rounds");
    cluster.finish_cleanly();
}
