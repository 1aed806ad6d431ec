//! Two ranks over a carrier that the test controls.

use std::time::{Duration, Instant};

use polyrail_link::{Error, Flow, Inbox, Label, Nap, Result, Span, Started, Token};

use crate::door::Doors;
use crate::{Brief, Carrier, Duty, Header, Kind, LARGEST_CHUNK, Peers};

const PROOF: u64 = 0x5eed;

/// Keeps what is sent, and delivers what the test hands it, one message for each poll.
#[derive(Default)]
struct Tray {
    sent: Vec<Vec<u8>>,
    arriving: Vec<Vec<u8>>,
    has_exposures: bool,
    is_cancelled: bool,
    is_released: bool,
}

impl Carrier for Tray {
    fn carry(&mut self, _: usize, header: Header, head: &[u8], body: &[u8]) -> Result<bool> {
        self.sent.push([header.bytes(), head, body].concat());
        Ok(true)
    }

    fn progress(&mut self, peers: &mut Peers, inbox: &mut dyn Inbox) -> bool {
        self.arriving.pop().map(|message| _ = peers.receive(&message, inbox)).is_some()
    }

    fn is_sending_to(&self, _: usize) -> bool {
        false
    }

    fn is_accessing(&self, _: usize) -> bool {
        false
    }

    fn needs_quiescence(&self) -> bool {
        self.has_exposures
    }

    fn cancel(&mut self, _: usize, _: bool) {
        self.is_cancelled = true;
    }

    fn release(&mut self, _: usize, _: &mut Peers, _: &mut dyn Inbox) {
        self.is_released = true;
    }
}

/// What the engine is told, in words.
#[derive(Default)]
struct Log(Vec<String>);

impl Inbox for Log {
    fn frame(&mut self, peer: usize, frame: &[u8]) -> Flow {
        self.0.push(format!("{peer}: {frame:?}"));
        Flow::Continue
    }

    fn chunk(&mut self, peer: usize, label: Label, bytes: &[u8]) -> Flow {
        self.0.push(format!("{peer}: {bytes:?} at {} of {}", label.offset, label.message));
        Flow::Continue
    }

    fn place(&mut self, _: usize, _: Label, _: usize) -> Option<Span> {
        None
    }

    fn landed(&mut self, _: Label, _: usize, _: Result<()>) {}

    fn finished(&mut self, token: Token, outcome: Result<()>) {
        self.0.push(format!("{token:?}: {outcome:?}"));
    }

    fn lost(&mut self, peer: usize, cause: &str) {
        self.0.push(format!("{peer}: {cause}"));
    }
}

fn rank(rank: usize, proof: u64) -> (Peers, Tray) {
    (Peers::new(rank, 2, proof), Tray::default())
}

/// Hands over `messages`, the last first, and polls until the rank would sleep.
fn deliver((peers, tray): &mut (Peers, Tray), messages: Vec<Vec<u8>>) -> Vec<String> {
    let mut log = Log::default();
    tray.arriving = messages;
    while peers.poll(tray, &mut log) || peers.nap(Some(true)) == Nap::Busy {}
    log.0
}

#[test]
fn a_farewell_that_overtakes_frames_is_reported_after_them() {
    let (mut sender, mut tray) = rank(0, PROOF);
    assert!(sender.send(&mut tray, 1, Kind::Frame, &[1], &[2]));
    assert_eq!(sender.send_small_chunk(&mut tray, 1, Label { message: 7, offset: 8 }, &[3]), Started::Done);
    assert!(sender.send(&mut tray, 1, Kind::Farewell, &[], &[]));
    assert_eq!(deliver(&mut rank(1, PROOF), tray.sent), ["0: [1, 2]", "0: [3] at 8 of 7", "0: it closed its end"]);
}

#[test]
fn a_farewell_is_answered_once_and_nothing_follows_either() {
    let (mut leaver, mut stayer) = (rank(0, PROOF), rank(1, PROOF));
    assert!(leaver.0.send(&mut leaver.1, 1, Kind::Farewell, &[], &[]));
    assert_eq!(deliver(&mut stayer, std::mem::take(&mut leaver.1.sent)), ["0: it closed its end"]);
    assert_eq!(deliver(&mut leaver, std::mem::take(&mut stayer.1.sent)), ["1: it closed its end"]);
    for ((peers, tray), peer) in [(&mut leaver, 1), (&mut stayer, 0)] {
        assert!(peers.send(tray, peer, Kind::Credit, &[], &[]) && tray.sent.is_empty());
    }
}

#[test]
fn brief_headers_keep_order_and_credit_across_the_wrap() {
    let mut ranks = [rank(0, PROOF), rank(1, PROOF)];
    for round in 0..600 {
        let [(sender, tray), (receiver, _)] = ranks.get_disjoint_mut([round % 2, 1 - round % 2]).unwrap();
        let (from, to) = (round % 2, 1 - round % 2);
        // Only the acknowledgement in the last round's frames can have opened the window.
        let sent: Vec<u8> = (0..).take_while(|&n| sender.send(tray, to, Kind::Frame, &[n], &[])).collect();
        let mut log = Log::default();
        for message in tray.sent.drain(..).rev() {
            let (header, frame) = Header::split(&message).unwrap();
            receiver.receive_brief(&[bytemuck::bytes_of(&Brief::of(header).unwrap()), frame].concat(), &mut log);
        }
        assert_eq!(sent.len(), 64);
        assert_eq!(log.0, sent.iter().map(|n| format!("{from}: [{n}]")).collect::<Vec<_>>());
    }
}

#[test]
fn strangers_and_scraps_are_dropped() {
    let (mut stranger, mut tray) = rank(0, PROOF + 1);
    assert!(stranger.send(&mut tray, 1, Kind::Frame, &[1], &[]));
    tray.sent.extend([vec![], vec![0; Header::LEN - 1], Header::new(PROOF, 2, Kind::Frame, 0, 0).bytes().to_vec()]);
    assert!(deliver(&mut rank(1, PROOF), tray.sent).is_empty());
}

#[test]
fn a_full_window_reopens_without_any_reply_from_the_engine() {
    let (mut sender, mut receiver) = (rank(0, PROOF), rank(1, PROOF));
    let taken = (0..1000).take_while(|_| sender.0.send(&mut sender.1, 1, Kind::Frame, &[0], &[])).count();
    assert!(taken < 1000);
    assert_eq!(deliver(&mut receiver, std::mem::take(&mut sender.1.sent)).len(), taken);
    assert!(deliver(&mut sender, receiver.1.sent).is_empty());
    assert!(sender.0.send(&mut sender.1, 1, Kind::Frame, &[0], &[]));
}

#[test]
fn no_room_is_made_for_a_chunk_past_the_limit() {
    let room = |len| Duty::for_chunk(&mut Log::default(), 1, Label { message: 0, offset: 0 }, len).map(|it| it.1.len());
    assert_eq!([LARGEST_CHUNK, LARGEST_CHUNK + 1, usize::MAX].map(room), [Some(LARGEST_CHUNK), None, None]);
}

#[test]
fn bulk_data_waits_until_earlier_data_has_been_settled() {
    let (mut peers, _) = rank(0, PROOF);
    let (huge, mut held, mut log) = (Span::new(std::ptr::dangling_mut(), 1 << 30), None, Log::default());
    assert_eq!(
        peers.start_bulk(1, Token(5), huge, |_, duty| held.replace(duty).map_or(Started::Pending, |_| Started::Full)),
        Started::Pending
    );
    assert_eq!(peers.start_bulk(1, Token(6), huge, |_, _| Started::Pending), Started::Full);
    peers.settle(1, held.unwrap(), Ok(()), &mut log);
    assert_eq!(log.0, ["Token(5): Ok(())"]);
    assert_eq!(peers.start_bulk(1, Token(6), huge, |_, _| Started::Pending), Started::Pending);
}

/// Delivers, in order, what `sender` has sent.
fn forward(sender: &mut (Peers, Tray), receiver: &mut (Peers, Tray)) -> Vec<String> {
    deliver(receiver, sender.1.sent.drain(..).rev().collect())
}

/// Runs both ranks' delivery checks once a simulated second. Returns what each rank's engine is told.
fn run_delivery_checks(ranks: &mut [(Peers, Tray); 2], seconds: std::ops::Range<u64>) -> [Vec<String>; 2] {
    let ([first, second], mut logs) = (ranks, [Vec::new(), Vec::new()]);
    for now in seconds.map(Duration::from_secs) {
        first.0.check_delivery(&mut first.1, now);
        logs[1].extend(forward(first, second));
        second.0.check_delivery(&mut second.1, now);
        logs[0].extend(forward(second, first));
    }
    logs
}

#[test]
fn a_lost_message_of_any_kind_fails_both_ranks() {
    for kind in [Kind::Frame, Kind::Offer, Kind::Receipt] {
        let mut ranks = [rank(0, PROOF), rank(1, PROOF)];
        let (sender, tray) = &mut ranks[0];
        assert!(sender.send(tray, 1, kind, &[1], &[]));
        tray.sent.clear();
        let [sender_log, receiver_log] = run_delivery_checks(&mut ranks, 0..20);
        assert_eq!(sender_log, ["1: a message to it was lost, as happens when a connection is reset"]);
        assert_eq!(receiver_log, ["0: its connection to this rank failed, or lost a message"]);
    }
}

#[test]
fn a_lost_credit_is_sent_again() {
    let mut ranks = [rank(0, PROOF), rank(1, PROOF)];
    let [sender, receiver] = &mut ranks;
    while sender.0.send(&mut sender.1, 1, Kind::Frame, &[0], &[]) {}
    forward(sender, receiver);
    receiver.1.sent.clear();
    assert!(run_delivery_checks(&mut ranks, 0..20).iter().all(Vec::is_empty));
    let (sender, tray) = &mut ranks[0];
    assert!(sender.send(tray, 1, Kind::Frame, &[0], &[]));
}

#[test]
fn a_peer_that_does_not_poll_is_neither_failed_nor_flooded() {
    let mut ranks = [rank(0, PROOF), rank(1, PROOF)];
    let (sender, tray) = &mut ranks[0];
    assert!(sender.send(tray, 1, Kind::Frame, &[7], &[]));
    (0..1000).for_each(|second| sender.check_delivery(tray, Duration::from_secs(second)));
    assert!((2..100).contains(&tray.sent.len()), "{} messages were sent", tray.sent.len());
    assert_eq!(run_delivery_checks(&mut ranks, 1000..1100), [vec![], vec!["0: [7]"]]);
}

fn poll_until(rank: &mut (Peers, Tray), log: &mut Log, is_done: impl Fn(&Tray, &Log) -> bool) {
    let start = Instant::now();
    while !is_done(&rank.1, log) {
        assert!(start.elapsed() < Duration::from_secs(60), "the condition never held; the log is {:?}", log.0);
        log.0.extend(deliver(rank, Vec::new()));
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn buffers_are_released_only_when_a_departed_peer_has_closed() {
    let (mut leaver, mut stayer, doors) = (rank(0, PROOF), rank(1, PROOF), Doors::on_loopback());
    stayer.0.watch.set_door(0, doors.addresses()[0]);
    assert!(leaver.0.send(&mut leaver.1, 1, Kind::Farewell, &[], &[]));
    assert_eq!(forward(&mut leaver, &mut stayer), ["0: it closed its end"]);
    poll_until(&mut stayer, &mut Log::default(), |tray, _| tray.is_cancelled);
    assert!(!stayer.1.is_released, "the peer may only be stopped");
    drop(doors);
    poll_until(&mut stayer, &mut Log::default(), |tray, _| tray.is_released);
}

#[test]
fn a_live_peer_that_can_write_exposed_memory_is_reported_after_its_reset() {
    let (mut local, mut remote, doors) = (rank(0, PROOF), rank(1, PROOF), Doors::on_loopback());
    local.0.watch.set_door(1, doors.addresses()[0]);
    local.1.has_exposures = true;
    let mut log = Log::default();
    local.0.fail_duty(1, Duty::Finish(Token(5), 0), Error::transport("reset"), &mut log);
    poll_until(&mut local, &mut log, |tray, _| !tray.sent.is_empty());
    assert_eq!(forward(&mut local, &mut remote).len(), 1);
    assert!(log.0.is_empty(), "the engine was told {:?}", log.0);
    poll_until(&mut remote, &mut Log::default(), |tray, _| !tray.sent.is_empty());
    assert_eq!(forward(&mut remote, &mut local), ["1: reset", "Token(5): Err(reset)"]);
}

#[test]
fn a_chunk_larger_than_the_window_is_copied_and_reassembled() {
    let (mut sender, mut receiver) = (rank(0, PROOF), rank(1, PROOF));
    let body: Vec<u8> = (0..1000).map(|index| (index % 251) as u8).collect();
    let chunk = (Label { message: 7, offset: 8 }, Span::of(&body), Token(5));
    // SAFETY: `body` outlives both ranks' polls.
    let mut copy = || unsafe { sender.0.copy_chunk(&mut sender.1, 1, chunk, 31) };
    assert_eq!([copy(), copy()], [Started::Pending, Started::Full]);
    let (mut received, mut finished) = (Vec::new(), Vec::new());
    while !sender.1.sent.is_empty() {
        received.extend(deliver(&mut receiver, std::mem::take(&mut sender.1.sent)));
        finished.extend(forward(&mut receiver, &mut sender));
    }
    assert_eq!(received, [format!("0: {body:?} at 8 of 7")]);
    assert_eq!(finished, ["Token(5): Ok(())"]);
}
