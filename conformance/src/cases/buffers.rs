//! What can be sent from and received into.

use std::collections::BTreeMap;
use std::sync::Arc;

use polyrail::buffer::{Part, Raw, Segments, Serde, Spare};
use polyrail::{Comm, Error, ErrorKind, GridMut, Pack, Result};

use crate::case::{Case, case};
use crate::support::{LARGE, SIZES, SMALL, assert_fails, assert_pattern, finish, pattern, ring};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(shared_buffer_goes_to_every_rank),
        case!(spare_capacity),
        case!(raw_memory),
        case!(pool_at_either_end),
        case!(strided_blocks),
        case!(slices_of_slices),
        case!(ghosts_arrive_while_the_interior_is_sent),
        case!(packed_value),
        case!(serde_value),
    ]
}

fn shared_buffer_goes_to_every_rank(world: &Comm) -> Result<()> {
    let shared: Arc<[u8]> = pattern(world.rank(), LARGE / 4).into();
    let sent: Vec<_> = (0..world.size()).map(|rank| world.to(rank).start(Arc::clone(&shared))).collect();
    for rank in 0..world.size() {
        assert_pattern(&world.from(rank).recv()?.0, rank, LARGE / 4);
    }
    finish(sent)?;
    assert_eq!(Arc::strong_count(&shared), 1, "the engine has kept the buffer");
    Ok(())
}

fn spare_capacity(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in SIZES {
        let mut vector = Vec::with_capacity(len + 10);
        vector.push(9u8);
        let received = world.from(previous).start(Spare(vector));
        world.to(next).send(pattern(1, len))?;
        let Spare(vector) = received.wait()?.0;
        assert_eq!(vector[0], 9);
        assert_pattern(&vector[1..], 1, len);
    }
    Ok(())
}

fn raw_memory(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in SIZES {
        let mut arena = std::mem::ManuallyDrop::new(vec![0u8; len]);
        // SAFETY: the pattern is static, and the arena is neither used nor freed until its receive has succeeded.
        let (from, into) = unsafe { (Raw::new(pattern(1, len).as_ptr(), len), Raw::new(arena.as_mut_ptr(), len)) };
        finish([world.from(previous).start(into), world.to(next).start(from)])?;
        assert_pattern(&std::mem::ManuallyDrop::into_inner(arena), 1, len);
    }
    Ok(())
}

fn pool_at_either_end(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let (to, from) = (world.to(next), world.from(previous));
    for len in SIZES {
        let (mut first, mut second) = (world.engine().allocate::<u8>(len)?, world.engine().allocate::<u8>(len)?);
        let mut heap = vec![0u8; len];
        assert!(*first == *heap, "a new pool buffer is not zeroed");
        world.send_recv(to, pattern(len, len), from, &mut first)?;
        world.send_recv(to, &first, from, &mut second)?;
        world.send_recv(to, &second, from, &mut heap)?;
        assert_pattern(&heap, len, len);
    }
    Ok(())
}

fn strided_blocks(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for (blocks, block) in [(1, 5), (40, 1), (3000, 7), (9, 30_001)] {
        let source = pattern(1, blocks * (block + 3));
        let sent = world.to(next).start(Part::strided(source, 2..2 + block, blocks, block + 3)?);
        let into = Part::strided(vec![0xEEu8; blocks * (block + 1)], 1..1 + block, blocks, block + 1)?;
        let whole = world.from(previous).start(into).wait()?.0.into_inner();
        for (ours, theirs) in whole.chunks(block + 1).zip(source.chunks(block + 3)) {
            assert!(ours[0] == 0xEE && ours[1..] == theirs[2..2 + block], "{blocks} blocks of {block} came wrong");
        }
        sent.wait()?;
    }
    assert_fails!(Part::strided(vec![0u8; 10], 0..4, 3, 4), ErrorKind::InvalidInput(_));
    Ok(())
}

fn slices_of_slices(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in [SMALL, LARGE] {
        let (head, tail) = pattern(1, len).split_at(33);
        let sent = [0; 2].map(|_| world.to(next).start(Segments(vec![&[], head, &[], tail])));
        assert_pattern(&world.from(previous).recv()?.0, 1, len);
        let into = Segments(vec![vec![0u8; len - 1], Vec::new(), vec![0; 1]]);
        assert_pattern(&world.from(previous).start(into).wait()?.0.0.concat(), 1, len);
        finish(sent)?;
    }
    Ok(())
}

fn ghosts_arrive_while_the_interior_is_sent(world: &Comm) -> Result<()> {
    const SIDE: usize = 12;
    let (next, previous) = ring(world);
    let cell = |rank: usize, row: usize, column: usize| (rank * SIDE + row) * SIDE + column;
    let mut cells: Vec<usize> = (0..SIDE * SIDE).map(|index| cell(world.rank(), 0, index)).collect();
    let halo = GridMut::new(&mut cells, SIDE).halo(1);
    let interior = halo.interior.into_shared();
    world.scope(|scope| {
        scope.from(previous).tag(0).start(halo.west);
        scope.from(next).tag(1).start(halo.south);
        scope.to(next).tag(0).start(interior.column(SIDE - 3));
        scope.to(previous).tag(1).start(interior.row(0));
        Ok(())
    })?;
    for index in 1..SIDE - 1 {
        assert_eq!(cells[index * SIDE..][..2], [cell(previous, index, SIDE - 2), cell(world.rank(), index, 1)]);
        assert_eq!(cells[(SIDE - 1) * SIDE + index], cell(next, 1, index));
    }
    Ok(())
}

fn packed_value(world: &Comm) -> Result<()> {
    #[derive(Debug, PartialEq)]
    struct Name(String);
    impl Pack for Name {
        fn pack(&self, bytes: &mut Vec<u8>) -> Result<()> {
            bytes.extend(self.0.as_bytes());
            Ok(())
        }
        fn unpack(bytes: &[u8]) -> Result<Self> {
            str::from_utf8(bytes).map(|text| Self(text.into())).map_err(Error::invalid)
        }
    }
    let (next, previous) = ring(world);
    let name = |rank: usize| Name(format!("rank {rank}"));
    let sent = [name(world.rank()).packed()?, vec![0xFF; LARGE]].map(|bytes| world.to(next).start(bytes));
    assert_eq!(world.from(previous).recv_packed::<Name>()?.0, name(previous));
    assert_fails!(world.from(previous).recv_packed::<Name>(), ErrorKind::InvalidInput(_));
    assert!(world.from(previous).recv::<u8>()?.0 == vec![0xFF; LARGE], "a message that did not unpack was lost");
    finish(sent)
}

fn serde_value(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let value = |rank: usize| Serde(BTreeMap::from([("rank".to_owned(), Some(rank)), ("none".to_owned(), None)]));
    let sent = world.to(next).start(value(world.rank()).packed()?);
    assert_fails!(world.from(previous).recv_packed::<Serde<bool>>(), ErrorKind::Mismatch(_));
    assert_eq!(world.from(previous).recv_packed::<Serde<_>>()?.0, value(previous));
    finish([sent])
}
