//! Which component serves an operation, and components of the program's own.

use polyrail::collective::{Algorithm, Call, Component, Offer, Operation, Schedule, Site, Team, Tuning};
use polyrail::reduction::Sum;
use polyrail::{Comm, ErrorKind, Result};

use super::inter;
use super::oracle::check;
use crate::case::{Case, case};
use crate::support::{assert_fails, unwind};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(highest_offer_wins).once(),
        case!(settings_choose)
            .config(|config| {
                config.coll_tuned_priority(11usize).coll_algorithms([(Operation::AllReduce, Algorithm::Ring)])
            })
            .once(),
        case!(own_component_is_inherited).once(),
        case!(ranks_that_select_differently_get_an_error).ranks(2).once(),
        case!(inter_crossover).ranks(3).once(),
    ]
}

/// Broadcasts from each rank to the next, and panics at a scan on the first rank.
struct Relay {
    priority: usize,
}

impl Component for Relay {
    fn name(&self) -> &str {
        "relay"
    }

    fn offer(&self, _: &Team, _: &Site, _: &Tuning) -> Option<Offer> {
        Some(Offer::new(self.priority, [Operation::Broadcast, Operation::Scan]))
    }

    fn plan(&self, call: &Call, schedule: &mut Schedule) {
        let (team, rank, size) = (call.team(), call.team().rank(), call.team().size());
        if call.operation() == Operation::Scan {
            return if rank == 0 { unwind() } else { schedule.receive(team.peer(0), call.output()) };
        }
        if call.root().is_some() {
            schedule.receive(team.peer((rank + size - 1) % size), call.output());
        }
        if (rank + 1) % size != call.root().unwrap_or(rank) {
            schedule.send(team.peer((rank + 1) % size), call.output());
        }
    }
}

fn highest_offer_wins(world: &Comm) -> Result<()> {
    let serving = |tuning: Tuning, operation| -> Result<String> {
        Ok(world.duplicate_with(tuning.host_priority(0))?.component(operation).into())
    };
    let tuned = || world.tuning().tuned_priority(30);
    assert_eq!(serving(tuned(), Operation::AllReduce)?, "tuned");
    assert_eq!(serving(tuned(), Operation::GatherVarying)?, "basic");
    assert_eq!(serving(tuned().tuned_priority(0), Operation::AllReduce)?, "basic");
    assert_eq!(serving(tuned().component(Relay { priority: 29 }), Operation::Broadcast)?, "tuned");
    assert_eq!(serving(tuned().component(Relay { priority: 31 }), Operation::Broadcast)?, "relay");
    assert_eq!(serving(tuned().component(Relay { priority: 31 }), Operation::Barrier)?, "tuned");
    assert_fails!(
        world.duplicate_with(tuned().algorithm(Operation::Scan, Algorithm::Tree)),
        ErrorKind::InvalidInput(_)
    );
    Ok(())
}

fn settings_choose(world: &Comm) -> Result<()> {
    assert_eq!(world.component(Operation::AllReduce), "tuned");
    check(world, Operation::AllReduce, 50)
}

fn own_component_is_inherited(world: &Comm) -> Result<()> {
    let comm = world.duplicate_with(world.tuning().component(Relay { priority: 1000 }))?;
    let half = comm.split(comm.rank() % 2, 0)?.expect("it gave a colour");
    assert_eq!(half.component(Operation::Broadcast), "relay");
    check(&half, Operation::Broadcast, 3000)?;
    comm.barrier()?;
    assert_fails!(half.scan(1, Sum), ErrorKind::Panicked(text) if text.contains("relay"));
    Ok(())
}

fn ranks_that_select_differently_get_an_error(world: &Comm) -> Result<()> {
    let fickle = Relay { priority: if world.rank() == 1 { 1000 } else { 0 } };
    assert_fails!(world.duplicate_with(world.tuning().component(fickle)), ErrorKind::Mismatch(_));
    Ok(())
}

fn inter_crossover(world: &Comm) -> Result<()> {
    let Some(comm) = inter(world, 1, 2)? else { return Ok(()) };
    for (crossover, expected) in [(2, "inter"), (3, "basic")] {
        let comm = comm.duplicate_with(comm.tuning().inter_priority(40).inter_crossover(crossover))?;
        assert_eq!(
            [Operation::AllReduce, Operation::AllToAll].map(|operation| comm.component(operation)),
            [expected, "basic"]
        );
        comm.duplicate_with(comm.tuning().algorithm(Operation::Reduce, Algorithm::Staged))?.barrier()?;
    }
    Ok(())
}
