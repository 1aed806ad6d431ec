//! A failure spoils what depends on it, everywhere, and nothing else.

use std::panic::{AssertUnwindSafe, catch_unwind};

use polyrail::data::{Flow, Overwrite, Read, Reduce, Write};
use polyrail::{Comm, Error, ErrorKind, Result};

use super::{MEDIUM, Text, everywhere, last, number, patterned, sums};
use crate::case::{Case, case};
use crate::start::Start;
use crate::support::{LARGE, assert_fails, assert_pattern, unwind};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(another_size_or_type_is_refused_and_kept).ranks(2),
        case!(a_receive_brings_a_failure_and_a_good_one_ends_it).ranks(2),
        case!(a_mismatched_input_fails_its_task_and_frees_its_sender).ranks(2),
        case!(a_failed_task_poisons_its_outputs_on_every_rank),
        case!(dropped_and_panicking_tasks_fail).once(),
        case!(a_value_that_does_not_unpack_is_an_error).ranks(2).once(),
        case!(starting a_dead_owner_is_an_error).ranks(2),
        case!(starting shutdown_reports_a_failure_that_nobody_saw).once(),
    ]
}

fn another_size_or_type_is_refused_and_kept(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    for len in [8, LARGE] {
        if world.rank() == 0 {
            patterned(&flow, 1, 0, len)?.to(1).send()?;
        } else if world.rank() == 1 {
            let longer = patterned(&flow, 1, 1, len + 1)?;
            assert_fails!(longer.from(0).recv(), ErrorKind::Mismatch(_));
            assert_fails!(longer.read(), ErrorKind::Poisoned(_));
            longer.recover();
            assert_pattern(&longer.unregister()?.expect("this rank owns it"), 1, len + 1);
            let error = assert_fails!(flow.vector::<i8>(len).register(1, 0)?.from(0).recv(), ErrorKind::Mismatch(_));
            assert!(error.to_string().contains("i8") && error.to_string().contains("tag 1"), "{error}");
            let fitting = patterned(&flow, 1, 0, len)?;
            fitting.from(0).recv()?;
            assert_pattern(&fitting.read()?, 1, len);
        }
    }
    flow.wait_all()
}

fn a_receive_brings_a_failure_and_a_good_one_ends_it(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let value = number(&flow, 1, world.rank(), 0)?;
    if world.rank() == 0 {
        flow.acquire(Write(&value))?.wait()?.fail(Error::invalid("out of luck"));
        assert_fails!(value.to(1).send(), ErrorKind::Poisoned(_));
        *value.overwrite()? = 7;
        assert_eq!(value.to(1).send()?, 8);
        assert_fails!(flow.wait_all(), ErrorKind::InvalidInput(_));
    } else if world.rank() == 1 {
        assert_fails!(value.from(0).recv(), ErrorKind::Poisoned(cause) if cause.contains("out of luck"));
        assert_eq!((value.from(0).recv()?, *value.read()?), (8, 7));
    }
    flow.wait_all()
}

fn a_mismatched_input_fails_its_task_and_frees_its_sender(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let input = patterned(&flow, 1, 0, LARGE + world.rank())?;
    flow.task(Read(&input)).on(1).run(|_| unreachable!("its input never came"))?;
    if world.rank() == 1 {
        assert_fails!(flow.wait_all(), ErrorKind::Mismatch(_));
    }
    flow.wait_all().and(world.barrier())
}

fn a_failed_task_poisons_its_outputs_on_every_rank(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let (first, second) = (patterned(&flow, 1, 0, MEDIUM)?, number(&flow, 2, last(world), 2)?);
    let (sum, spared) = (sums(&flow).register(3, 0)?, number(&flow, 4, 0, 4)?);
    flow.task((Read(&spared), Write(&first))).on(1 % world.size()).try_run(|_| Err(Error::invalid("out of luck")))?;
    flow.task((Read(&first), Write(&second))).run(|_| unreachable!("its input is poisoned"))?;
    flow.task((Read(&second), Reduce(&sum))).run(|_| unreachable!("its input is poisoned"))?;
    assert!(assert_fails!(everywhere(&sum), ErrorKind::Poisoned(_)).to_string().contains("out of luck"));
    let involved = [0, 1, last(world)].contains(&world.rank());
    assert_eq!(flow.wait_all().is_err_and(|error| error.to_string().contains("out of luck")), involved);
    flow.task((Read(&spared), Overwrite(&second))).run(|(spared, second)| *second = *spared)?;
    assert_eq!(everywhere(&second)?, 4);
    assert_eq!(first.unregister().is_err_and(|failure| failure.into_buffer().is_some()), world.rank() == 0);
    flow.wait_all()
}

fn dropped_and_panicking_tasks_fail(world: &Comm) -> Result<()> {
    let (flow, careless) = (Flow::new(world), Flow::new(world).executor(drop));
    let value = number(&flow, 1, world.rank(), 1)?;
    let assert_poisoned = || {
        assert_fails!(value.read(), ErrorKind::Poisoned(_));
        *value.overwrite()? = 1;
        value.read().map(drop)
    };
    flow.task(Write(&value)).run(|_| unwind())?;
    assert_fails!(flow.wait_all(), ErrorKind::Panicked(cause) if cause.contains("on purpose"));
    assert_poisoned()?;
    drop(flow.task(Write(&value)).start()?);
    assert_fails!(flow.wait_all(), ErrorKind::Cancelled);
    assert_poisoned()?;
    careless.task(Write(&value)).run(|_| {})?;
    assert_fails!(flow.wait_all(), ErrorKind::Cancelled);
    assert_poisoned()?;
    assert!(catch_unwind(AssertUnwindSafe(|| value.write().map(|_guard| unwind()))).is_err());
    assert_poisoned().and(flow.wait_all())
}

fn a_value_that_does_not_unpack_is_an_error(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    for len in [1, MEDIUM] {
        let fetched = flow.packed::<Text>().register_with(1, 0, |text| text.0 = vec![0xff; len])?.fetch(1).wait();
        assert_eq!(fetched.is_err_and(|error| error.to_string().contains("utf-8")), world.rank() == 1);
    }
    flow.wait_all()
}

fn a_dead_owner_is_an_error(start: &Start) -> Result<()> {
    let job = start.job()?;
    let (world, victim) = (job.world(), last(&job.world()));
    // The cause is sure to arrive only where a connection already stands.
    world.all_to_all(&vec![0u8; world.size()])?;
    if world.rank() == victim {
        // Not `start.meet`: under manual progress, a library may need this job's polls to deliver what was sent.
        (0..victim).try_for_each(|rank| world.from(rank).recv::<u8>().map(drop))?;
        job.abort("it has had enough");
        return Ok(());
    }
    let flow = Flow::new(&world);
    let (input, output) = (patterned(&flow, 1, victim, MEDIUM)?, number(&flow, 2, world.rank(), 0)?);
    flow.task((Read(&input), Write(&output))).run(|_| unreachable!("its input never came"))?;
    world.to(victim).send(&[0u8])?;
    assert_fails!(flow.wait_all(), ErrorKind::PeerFailed { rank, .. } if *rank == victim);
    assert_fails!(output.read(), ErrorKind::Poisoned(cause) if cause.contains("had enough"));
    job.shutdown()
}

fn shutdown_reports_a_failure_that_nobody_saw(start: &Start) -> Result<()> {
    let job = start.job()?;
    number(&Flow::new(&job.world()), 1, 0, 0)?.fetch(usize::MAX);
    assert_fails!(job.shutdown(), ErrorKind::Unmatched(list) if list.contains("tag 1"));
    Ok(())
}
