//! Frames, chunks, sleep and the ways in which a connection ends.

mod common;

use std::time::Duration;

use common::{Rank, connected_pair, deliver, job, noise, run, until};
use polyrail_link::{Label, Link, Span, Started, Token};

const LONG: Duration = Duration::from_secs(10);

/// Sends `frame` to rank 1, who does not poll, until there is no room. Returns how many went.
fn fill(sender: &mut Rank, frame: &[u8]) -> usize {
    let mut sent = 0;
    until(|| {
        while sender.rail.try_send(1, frame, &[]) {
            sent += 1;
        }
        let has_room = sender.wakes_within(Duration::from_millis(100));
        sender.poll();
        !has_room
    });
    sent
}

/// Sends `chunk` to rank 1, who does not poll, until one is left pending.
fn leave_pending(sender: &mut Rank, chunk: &[u8]) {
    // SAFETY: each test keeps its chunk until the token has finished.
    let mut send = || unsafe { sender.rail.send_chunk(1, Label { message: 0, offset: 0 }, Span::of(chunk), Token(7)) };
    let outcome = std::iter::repeat_with(&mut send).find(|started| *started != Started::Done);
    assert_eq!(outcome, Some(Started::Pending));
}

#[test]
fn frames_of_every_size_arrive_in_order_both_ways() {
    let mut ranks = job(2);
    let most = ranks[0].rail.profile().max_frame;
    let frames: Vec<_> = [1, 16, 2043, 2044, 2045, 20_000, most - 1, most].repeat(20).into_iter().map(noise).collect();
    let mut sent = [0, 0];
    run(&mut ranks, |ranks| {
        for (me, sent) in sent.iter_mut().enumerate() {
            while let Some((head, body)) = frames.get(*sent).map(|frame| frame.split_at(frame.len().min(16)))
                && ranks[me].rail.try_send(1 - me, head, body)
            {
                *sent += 1;
            }
        }
        ranks.iter().all(|rank| rank.log.frames.len() == frames.len())
    });
    for rank in &ranks {
        assert!(rank.log.frames.iter().map(|(_, frame)| frame).eq(&frames));
    }
}

#[test]
fn chunks_land_in_place_or_are_handed_over() {
    let mut ranks = connected_pair();
    let size = ranks[0].rail.profile().max_chunk;
    let data = noise(8 * size + 1);
    ranks[1].log.places.insert(0, vec![0; data.len()]);
    let mut pending = 0;
    for (index, chunk) in data.chunks(size).enumerate() {
        for message in [0, 1] {
            let label = Label { message, offset: (index * size) as u64 };
            run(&mut ranks, |ranks| {
                // SAFETY: `data` outlives every token.
                let started = unsafe { ranks[0].rail.send_chunk(1, label, Span::of(chunk), Token(message)) };
                pending += usize::from(started == Started::Pending);
                started != Started::Full
            });
        }
    }
    deliver(&mut ranks, 0, 1, b"after the chunks");
    assert!(ranks[1].log.places[&0] == data);
    assert_eq!(ranks[1].log.landed, vec![Ok(()); 9]);
    assert!(ranks[1].log.staged.iter().map(|(_, bytes)| &bytes[..]).eq(data.chunks(size)));
    assert!(ranks[0].log.finished.len() == pending && ranks[0].log.finished.iter().all(|(_, end)| end.is_ok()));
}

#[test]
fn arrivals_and_room_end_a_sleep_and_nothing_else_does() {
    let mut ranks = connected_pair();
    // Enough traffic that the connection is read directly.
    (0..50).for_each(|_| deliver(&mut ranks, 0, 1, b"warm"));
    assert!(!ranks[1].wakes_within(Duration::from_millis(20)));
    assert!(ranks[0].rail.try_send(1, b"wake", &[]));
    assert!(ranks[1].wakes_within(LONG));

    let frame = noise(50_000);
    let sent = fill(&mut ranks[0], &frame);
    assert!(sent * frame.len() < 16 << 20, "the window is shallow");
    until(|| !ranks[1].poll());
    assert!(ranks[0].wakes_within(LONG));
}

#[test]
fn a_quiet_peer_is_heard_among_busy_ones() {
    let mut ranks = job(6);
    for _ in 0..30 {
        (1..5).for_each(|from| deliver(&mut ranks, from, 0, b"busy"));
    }
    deliver(&mut ranks, 5, 0, b"quiet");
}

#[test]
fn a_peer_that_does_not_read_is_not_lost() {
    let mut ranks = connected_pair();
    let sent = fill(&mut ranks[0], &noise(50_000));
    assert!(!ranks[0].wakes_within(Duration::from_secs(3)));
    run(&mut ranks, |ranks| ranks[1].log.frames.len() == sent);
    assert_eq!(ranks[0].log.lost, []);
}

#[test]
fn a_dead_peers_frames_come_before_its_loss() {
    let mut ranks = connected_pair();
    let mut dying = ranks.pop().unwrap();
    // Unread input makes its end a reset, which fails the survivor's next write.
    assert!(ranks[0].rail.try_send(1, b"never read", &[]));
    assert!(dying.rail.try_send(0, b"last words", &[]));
    drop(dying);
    until(|| !ranks[0].rail.try_send(1, b"too late", &[]));
    run(&mut ranks, |ranks| !ranks[0].log.lost.is_empty());
    assert_eq!(ranks[0].log.frames, [(1, b"last words".to_vec())]);
    assert!(!ranks[0].rail.try_send(1, b"later still", &[]) && !ranks[0].poll());
    assert_eq!(ranks[0].log.lost.len(), 1);
}

#[test]
fn a_death_or_a_disconnection_fails_a_pending_chunk() {
    for dies in [true, false] {
        let mut ranks = connected_pair();
        let chunk = noise(ranks[0].rail.profile().max_chunk - 1);
        leave_pending(&mut ranks[0], &chunk);
        if dies {
            ranks.truncate(1)
        } else {
            ranks[0].rail.disconnect(1)
        }
        run(&mut ranks[..1], |ranks| !ranks[0].log.finished.is_empty());
        let [(Token(7), Err(error))] = &ranks[0].log.finished[..] else { panic!("{:?}", ranks[0].log.finished) };
        assert_eq!((error.peer(), ranks[0].log.lost.len()), (Some(1), usize::from(dies)));
    }
}

#[test]
fn a_death_fails_a_half_filled_placement() {
    let mut ranks = connected_pair();
    let chunk = noise(ranks[0].rail.profile().max_chunk - 1);
    ranks[1].log.places.insert(0, vec![0; chunk.len()]);
    leave_pending(&mut ranks[0], &chunk);
    ranks.remove(0);
    run(&mut ranks, |ranks| !ranks[0].log.lost.is_empty());
    assert_eq!(ranks[0].log.landed.len(), ranks[0].log.placed);
    assert!(ranks[0].log.landed.last().unwrap().is_err());
}

#[test]
fn closing_delivers_what_was_taken_even_while_input_arrives() {
    let mut ranks = connected_pair();
    let sent = fill(&mut ranks[0], &noise(50_000));
    let mut leaving = ranks.remove(0);
    let closing = std::thread::spawn(move || leaving.rail.close(true));
    run(&mut ranks, |ranks| {
        ranks[0].rail.try_send(0, b"never read", &[]);
        !ranks[0].log.lost.is_empty()
    });
    assert_eq!(ranks[0].log.frames.len(), sent);
    assert!(closing.join().unwrap());
}
