//! Making communicators, and keeping their traffic apart.

use polyrail::reduction::Sum;
use polyrail::{Comm, Result};

use super::inter;
use crate::case::{Case, case};
use crate::support::{finish, ring};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(duplicates_keep_their_traffic_apart),
        case!(split_by_colour_and_key).once(),
        case!(split_by_host).once(),
        case!(subsets_involve_only_their_members).once(),
        case!(ten_thousand_at_once).once(),
        case!(inter_point_to_point).ranks(2).once(),
        case!(inter_split_and_merge).ranks(2).once(),
    ]
}

fn members(comm: &Comm) -> Vec<usize> {
    comm.world_ranks().collect()
}

fn duplicates_keep_their_traffic_apart(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let first = world.duplicate()?;
    let comms = [world.clone(), first.duplicate()?, world.duplicate()?, first];
    let sent: Vec<_> = comms.iter().zip(0..).map(|(comm, index)| comm.to(next).start(vec![index])).collect();
    let mut order = [0, 1, 2, 3];
    order.rotate_left(world.rank() % 4);
    let sums = order.map(|index| (index, comms[index].start().all_reduce_in_place(vec![index], Sum)));
    for (index, sum) in sums {
        assert_eq!(sum.wait()?.0, [index * world.size()]);
        let (value, status) = comms[index].from_any().recv_value::<usize>()?;
        assert_eq!((value, status.source), (index, previous));
    }
    finish::<Vec<usize>>(sent)
}

fn split_by_colour_and_key(world: &Comm) -> Result<()> {
    let (rank, colour) = (world.rank(), |rank: usize| (rank != 2).then_some(rank % 2));
    let Some(half) = world.split(colour(rank), -(rank as i64 / 4))? else {
        assert_eq!(rank, 2);
        return Ok(());
    };
    let mut expected = Vec::from_iter((0..world.size()).filter(|&other| colour(other) == colour(rank)));
    expected.sort_by_key(|other| std::cmp::Reverse(other / 4));
    assert_eq!((members(&half), expected[half.rank()], half.world_rank()), (expected.clone(), rank, rank));
    assert_eq!(half.all_gather(rank)?, expected);
    let ((next, previous), mut theirs) = (ring(&half), [0]);
    let status = half.send_recv(half.to(next), &[rank], half.from_any(), &mut theirs)?;
    assert_eq!((status.source, theirs), (previous, [expected[previous]]));
    Ok(())
}

fn split_by_host(world: &Comm) -> Result<()> {
    let host = world.split_by_host()?;
    assert!(members(&host).is_sorted());
    assert_eq!(world.all_reduce(usize::from(host.rank() == 0), Sum)?, world.engine().host_count());
    Ok(())
}

fn subsets_involve_only_their_members(world: &Comm) -> Result<()> {
    let even = Vec::from_iter((0..world.size()).step_by(2).rev());
    if even.contains(&world.rank()) {
        for _ in 0..2 {
            assert_eq!(world.subset(&even)?.expect("it is a member").all_gather(world.rank())?, even);
        }
    }
    assert!(world.subset(&[])?.is_none());
    world.barrier()
}

fn ten_thousand_at_once(world: &Comm) -> Result<()> {
    // On two ranks, so that a crowded host gets through them quickly.
    let Some(pair) = world.subset(&Vec::from_iter(0..world.size().min(2)))? else { return Ok(()) };
    let ranks = Vec::from_iter(0..pair.size());
    let comms: Vec<Comm> = (0..10_000).filter_map(|_| pair.subset(&ranks).transpose()).collect::<Result<_>>()?;
    let start = |index: usize| (index, comms[index].start().all_reduce_in_place(vec![index], Sum));
    let order = (0..comms.len()).map(|index| if pair.rank() == 0 { index } else { 9999 - index });
    for (index, sum) in Vec::from_iter(order.map(start)) {
        assert_eq!(sum.wait()?.0, [index * pair.size()]);
    }
    Ok(())
}

fn halves(world: &Comm) -> Result<Comm> {
    Ok(inter(world, world.size() / 2, world.size().div_ceil(2))?.expect("every rank is in a half"))
}

fn inter_point_to_point(world: &Comm) -> Result<()> {
    let comm = halves(world)?.duplicate()?;
    let remote = members(&comm);
    assert_eq!((comm.remote_size(), comm.size()), (Some(remote.len()), world.size() - remote.len()));
    let sent: Vec<_> = (0..remote.len()).map(|rank| comm.to(rank).start(vec![world.rank(), comm.rank()])).collect();
    for _ in &remote {
        let (words, status) = comm.from_any().recv::<usize>()?;
        assert_eq!(words, [remote[status.source], status.source]);
    }
    finish(sent)
}

fn inter_split_and_merge(world: &Comm) -> Result<()> {
    let (comm, boundary) = (halves(world)?, world.size().div_ceil(2));
    let (low, high) = (Vec::from_iter(0..boundary), Vec::from_iter((boundary..world.size()).rev()));
    assert_eq!(members(&comm.merge(world.rank() < boundary)?), [&high[..], &low].concat());
    assert_eq!(comm.merge(true)?.all_gather(world.rank())?, [&low[..], &high].concat());

    let alike = Vec::from_iter(members(&comm).into_iter().rev().filter(|other| other % 2 == world.rank() % 2));
    match comm.split(world.rank() % 2, -(comm.rank() as i64))? {
        Some(part) => assert_eq!(part.all_gather(world.rank())?, alike),
        None => assert!(alike.is_empty(), "there is no communicator with {alike:?}"),
    }
    Ok(())
}
