//! What waits at the sender when the receiver has no room or the rail is full, and what leaves first.

use polyrail::settings::{Progress, StrategyName};
use polyrail::{Comm, CompletionQueue, Config, ErrorKind, Result};

use crate::case::{Case, case};
use crate::mode::set_by_user;
use crate::start::Start;
use crate::support::{MOMENT, assert_fails, assert_pattern, finish, pattern, ring};

pub(crate) fn cases() -> Vec<Case> {
    let tight = |config: Config| config.unexpected_limit(128 << 10);
    vec![
        case!(unexpected_payload_is_bounded_and_blocks_nothing).config(tight),
        case!(try_start_hands_the_buffer_back_until_there_is_room).config(tight),
        case!(room_comes_back).config(tight).once(),
        case!(every_send_can_be_made_synchronous).config(|config| config.synchronous(true)).once(),
        case!(starting strategy_decides_what_overtakes).ranks(2).when(|mode| !mode.funnel).skip_if(
            |world| set_by_user(world.engine().settings(), "POLYRAIL_PROGRESS"),
            "it stalls a rank with manual progress, and POLYRAIL_PROGRESS is set",
        ),
    ]
}

fn unexpected_payload_is_bounded_and_blocks_nothing(world: &Comm) -> Result<()> {
    const LEN: usize = 800;
    let (next, previous) = ring(world);
    let limit = world.engine().settings().unexpected_limit.0;
    let count = 3 * limit / LEN;
    let mut sent = CompletionQueue::new(world);
    (0..count).for_each(|index| sent.push(world.to(next).tag(1).start(pattern(index, LEN)), 0));
    // These would finish if every send were synchronous, so they must pass the messages that have no room.
    world.send_recv(world.to(next).tag(2), pattern(0, LEN), world.from(previous).tag(2), vec![0u8; LEN])?;
    let taken = std::iter::from_fn(|| sent.try_next()).count() * LEN;
    assert!(taken <= limit, "a rank with room for {limit} bytes took {taken} before it posted a receive");
    world.barrier()?;
    for index in 0..count {
        assert_pattern(&world.from(previous).recv()?.0, index, LEN);
    }
    Ok(std::iter::from_fn(|| sent.wait()).try_for_each(|(_, completion)| completion.map(drop))?)
}

fn try_start_hands_the_buffer_back_until_there_is_room(world: &Comm) -> Result<()> {
    const LEN: usize = 500;
    let (next, previous) = ring(world);
    let mut sent = Vec::new();
    let refusal = loop {
        match world.to(next).tag(1).try_start(pattern(sent.len(), LEN)) {
            Ok(request) => sent.push(request),
            Err(refusal) => break refusal,
        }
        assert!(sent.len() < world.engine().settings().unexpected_limit.0 / 100, "there is room without end");
    };
    assert_eq!((refusal.error().kind(), refusal.error().peer()), (&ErrorKind::Full, Some(next)));
    assert_pattern(refusal.into_buffer().unwrap_or_default(), sent.len(), LEN);
    let mut theirs = [0];
    world.send_recv(world.to(next).tag(2), &[sent.len()], world.from(previous).tag(2), &mut theirs)?;
    for index in 0..theirs[0] {
        assert_pattern(&world.from(previous).recv()?.0, index, LEN);
    }
    world.to(next).wait_for_room()?;
    pollster::block_on(world.to(next).room())?;
    finish(sent)
}

fn room_comes_back(world: &Comm) -> Result<()> {
    const COUNT: usize = 1500;
    let (next, previous) = ring(world);
    std::thread::scope(|threads| {
        let sender = threads.spawn(|| (0..COUNT).try_for_each(|index| world.to(next).send(pattern(index, 200))));
        for index in 0..COUNT {
            assert_pattern(&world.from(previous).recv()?.0, index, 200);
        }
        sender.join().expect("the sender does not panic")
    })
}

fn every_send_can_be_made_synchronous(world: &Comm) -> Result<()> {
    assert_fails!(world.to(ring(world).0).timeout(MOMENT).send(&[0u8]), ErrorKind::TimedOut);
    Ok(())
}

/// Rank 1 makes no call while rank 0 sends more than a rail should take, so that a backlog forms.
fn strategy_decides_what_overtakes(start: &Start) -> Result<()> {
    const BULK: usize = 3000;
    let job = start.job_with(|config| config.progress(Progress::Manual))?;
    let world = job.world();
    let mut sent = Vec::new();
    if world.rank() == 0 {
        sent.extend((0..BULK).map(|_| world.to(1).start(pattern(0, 1000))));
        sent.push(world.to(1).tag(1).priority(1).start(pattern(0, 1)));
    }
    start.meet()?;
    if world.rank() == 1 {
        let tags = (0..=BULK).map(|_| Ok(world.from(0).recv::<u8>()?.1.tag)).collect::<Result<Vec<_>>>()?;
        let should_overtake = matches!(start.mode.strategy, Some(StrategyName::Priority) | None);
        assert_eq!(tags[BULK] == 0, should_overtake, "whether the urgent message overtook");
    }
    finish(sent)?;
    job.shutdown()
}
