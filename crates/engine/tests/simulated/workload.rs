//! Random programs, and the ways in which they end.

use crate::cluster::{Cluster, Life};
use crate::for_seeds;
use crate::messages::Messages;
use crate::one_sided::OneSided;

#[derive(Clone, Copy, PartialEq)]
enum Mix {
    Messages,
    OneSided,
    Multicasts,
    Everything,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// Everything is received, and then all shut down.
    Orderly,
    /// Ranks shut down at random moments.
    Early,
    /// Ranks die at random moments, and others may shut down.
    Fatal,
}

struct Program {
    cluster: Cluster,
    messages: Messages,
    one_sided: OneSided,
}

impl Program {
    fn act(&mut self, mix: Mix) {
        let Self { cluster, messages, one_sided } = self;
        let (rank, choice) = (cluster.any_rank(), cluster.random.u8(..20));
        let one_sided_turn = mix == Mix::OneSided || (mix == Mix::Everything && cluster.one_in(3));
        match (one_sided_turn, choice) {
            (true, 0) => one_sided.expose(cluster, rank),
            (true, 1) => _ = one_sided.close(cluster),
            (true, 2..4) => one_sided.listen(cluster),
            (true, _) => one_sided.visit(cluster, rank),
            (false, 0..2) if mix != Mix::Messages => messages.announce(cluster, rank),
            (false, 2..4) if mix != Mix::Messages => _ = messages.supply(cluster),
            (false, 0..8) => messages.send(cluster, rank),
            (false, 8..15) => messages.receive(cluster, rank),
            (false, 15) => messages.claim(cluster, rank),
            (false, 16) => _ = messages.use_claim(cluster),
            (false, _) => messages.disturb(cluster),
        }
    }

    /// Polls some ranks. Outcomes are often left for later, so that finished receives are abandoned too.
    fn pass_time(&mut self, pace: usize) {
        for _ in 0..self.cluster.random.usize(..=pace) {
            let rank = self.cluster.any_rank();
            self.cluster.poll(rank);
            if self.cluster.one_in(2) {
                self.cluster.collect(rank);
                self.one_sided.check_new_puts(&self.cluster);
            }
        }
    }
}

fn run(seed: u64, mix: Mix, ending: Ending) {
    let size = if mix == Mix::Multicasts { 4 + seed as usize % 6 } else { 2 + seed as usize % 3 };
    let mut program = Program {
        cluster: Cluster::erratic(size, seed),
        messages: Messages::default(),
        one_sided: OneSided::default(),
    };
    let (steps, pace) = (program.cluster.random.usize(10..120), 1 << program.cluster.random.u32(..6));
    for _ in 0..steps {
        program.act(mix);
        program.pass_time(pace);
        let cluster = &mut program.cluster;
        if ending != Ending::Orderly && cluster.one_in(steps / 2) {
            let (rank, last_words) = (cluster.any_rank(), cluster.one_in(2));
            if ending == Ending::Fatal && !cluster.one_in(4) {
                cluster.kill(rank, last_words)
            } else {
                cluster.shut_down(rank)
            }
        }
    }
    let Program { cluster, mut messages, mut one_sided } = program;
    let cluster = &mut { cluster };
    messages.let_go(cluster);
    if ending == Ending::Orderly || cluster.one_in(2) {
        cluster.settle();
        for gone in (0..size).filter(|&rank| !cluster.is_running(rank)) {
            messages.check_nothing_waits_for(cluster, gone);
        }
    }
    if ending == Ending::Orderly {
        one_sided.check_open_regions(cluster);
        messages.drain(cluster);
    }
    while one_sided.close(cluster) {}
    if ending == Ending::Orderly {
        cluster.settle();
        assert!(cluster.cores.iter().all(|core| core.is_quiet()), "an engine still holds something");
        cluster.finish_cleanly();
    } else {
        cluster.finish();
    }
    messages.check(cluster, ending == Ending::Orderly);
    one_sided.check(cluster, cluster.lives.contains(&Life::Dead));
}

#[test]
fn every_message_arrives_once_whole_and_in_order() {
    for_seeds(150, |seed| run(seed, Mix::Messages, Ending::Orderly));
}

#[test]
fn gets_puts_and_atomics_take_effect_once_or_not_at_all() {
    for_seeds(100, |seed| run(seed, Mix::OneSided, Ending::Orderly));
}

#[test]
fn multicasts_keep_their_order_among_plain_sends() {
    for_seeds(40, |seed| run(seed, Mix::Multicasts, Ending::Orderly));
}

#[test]
fn shutdown_ends_at_any_moment() {
    for mix in [Mix::Messages, Mix::OneSided, Mix::Multicasts, Mix::Everything] {
        for_seeds(40, |seed| run(seed, mix, Ending::Early));
    }
}

#[test]
fn a_death_at_any_moment_fails_only_what_depended_on_it() {
    for mix in [Mix::Messages, Mix::OneSided, Mix::Multicasts, Mix::Everything] {
        for_seeds(40, |seed| run(seed, mix, Ending::Fatal));
    }
}
