//! No frame or chunk from a peer panics an engine, makes it touch freed memory, or leaves an operation without an end.
//!
//! Run it with `cargo +nightly fuzz run engine -- -malloc_limit_mb=4 -max_len=300 -len_control=0`. The first option
//! bounds what a peer can make it allocate: no receive here takes a message of any length.

#![no_main]

use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use polyrail_engine::{Atomic, Channel, Context, Core, Exposing, Memory, OpId, Outgoing, Pattern, Posted, RegionKey};
use polyrail_engine::{Registration, Remote, RemoteAction, Target};
use polyrail_link::{Access, Config, Direction, ErrorKind, Exposure, Inbox, Label, Link, Nap, Profile, Purpose};
use polyrail_link::{Settings, Span, Started, Token, Transfer};
use polyrail_strategy::Strategies;

const WORLD: Context = Context::new(0, Channel::User);
const LEN: usize = 3000;
/// The first byte of a control frame.
const CONTROL: u8 = 2;

enum Arrival {
    Frame(Vec<u8>),
    Chunk { label: Label, len: usize, placed: bool },
}

/// A rail to two peers that say whatever the input says. What it is lent, it touches one poll later.
struct Scripted {
    script: Receiver<(usize, Arrival)>,
    lent: Vec<(Span, Direction, Token)>,
}

// SAFETY: lent memory is touched just before its token finishes, and placements at once.
unsafe impl Link for Scripted {
    fn profile(&self) -> Profile {
        Profile::new(1024)
    }

    fn reaches(&self, _: usize) -> bool {
        true
    }

    fn try_send(&mut self, _: usize, head: &[u8], body: &[u8]) -> bool {
        assert!(head.len() + body.len() <= self.profile().max_frame);
        true
    }

    unsafe fn send_chunk(&mut self, _: usize, _: Label, body: Span, token: Token) -> Started {
        assert!((1..=self.profile().max_chunk).contains(&body.len()));
        self.lent.push((body, Direction::Write, token));
        Started::Pending
    }

    unsafe fn expose(&mut self, _: Span, _: Access, _: Purpose) -> Option<Exposure> {
        Some(Exposure { id: 0, ticket: [0][..].into() })
    }

    unsafe fn transfer(&mut self, _: usize, transfer: Transfer<'_>) -> Started {
        if transfer.ticket.len() != 1 {
            return Started::Declined;
        }
        self.lent.push((transfer.local, transfer.direction, transfer.token));
        Started::Pending
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        match self.script.try_recv() {
            Ok((peer, Arrival::Frame(frame))) => _ = inbox.frame(peer, &frame),
            Ok((peer, Arrival::Chunk { label, len, placed })) => {
                match placed.then(|| inbox.place(peer, label, len)).flatten() {
                    Some(place) => {
                        // SAFETY: a placement is ours until it has landed.
                        unsafe { place.write(&vec![0; len]) };
                        inbox.landed(label, len, Ok(()));
                    }
                    None => _ = inbox.chunk(peer, label, &vec![0; len]),
                }
            }
            Err(_) => {}
        }
        for (span, direction, token) in self.lent.drain(..) {
            // SAFETY: its token has not finished.
            unsafe {
                match direction {
                    Direction::Read => span.write(&vec![0; span.len()]),
                    Direction::Write => drop(std::hint::black_box(span.bytes().to_vec())),
                }
            }
            inbox.finished(token, Ok(()));
        }
        true
    }

    fn arm(&mut self) -> Nap {
        Nap::Busy
    }

    fn disconnect(&mut self, _: usize) {}

    fn close(&mut self, _: bool) -> bool {
        true
    }
}

/// Rank 0 of three. Each buffer is freed as its operation ends, so that the sanitizer sees any later access.
struct Rank {
    core: Core<Scripted>,
    operations: Vec<(OpId, Vec<u8>)>,
}

impl Rank {
    fn post(&mut self, len: usize, post: impl FnOnce(&mut Core<Scripted>, Memory) -> Posted) {
        let mut buffer = vec![0; len];
        // SAFETY: the buffer is kept until the outcome has been taken.
        let memory = unsafe { Memory::span(Span::of_mut(&mut buffer)) };
        if let Posted::Op(op) = post(&mut self.core, memory) {
            self.operations.push((op, buffer));
        }
    }

    fn start(&mut self, kind: u8) {
        let (peer, len) = (1 + usize::from(kind >> 7), [8, 100, LEN, LEN][usize::from(kind >> 5 & 3)]);
        let key: RegionKey = bytemuck::cast([peer as u64, 0, LEN as u64]);
        let mut access =
            |len, action| self.post(len, |core, memory| core.access(Remote { key: &key, offset: 0, action, memory }));
        match kind % 8 {
            0 => access(len, RemoteAction::Get),
            1 => access(len, RemoteAction::Put),
            2 => access(8, RemoteAction::Atomic(Atomic::Add(1))),
            3 => self.post(len, |core, memory| {
                core.send(Outgoing { synchronous: true, ..Outgoing::new(WORLD, peer, 0) }, memory)
            }),
            4 => {
                self.post(0, |core, _| core.send(Outgoing::new(WORLD, peer, 0), Memory::layout(Box::new(vec![0; LEN]))))
            }
            5 => self.post(len, |core, memory| {
                let announced = core.announce(WORLD, 0, len, &[(1, 0), (2, 0)]);
                Posted::Op(core.multicast(announced, memory))
            }),
            _ => self.post(len, |core, memory| {
                let pattern = Pattern::new(WORLD, (kind % 8 == 6).then_some(peer), None);
                Posted::Op(core.receive(pattern, Target::of::<u8>(memory)))
            }),
        }
    }

    fn collect(&mut self) {
        self.operations.retain(|(op, _)| self.core.take(*op).is_none());
        self.core.due().drain(..).for_each(|(callback, outcome)| callback(outcome));
    }
}

/// Any bytes, or else bytes in the shape of a frame. A peer is not heard after its first bad one, so most must parse.
fn frame(shape: u8, argument: u8, input: &mut &[u8]) -> Vec<u8> {
    let mut take = |count: u8| input.split_off(..input.len().min(count.into())).unwrap();
    match shape {
        7 => take(argument).into(),
        // A kind, one to three words of small numbers, and a payload.
        8 | 9 => {
            let &[kind, second, high, a, b] = take(5) else { return Vec::new() };
            let words =
                [[kind % 8, second, 0, 0, high, 0, 0, 0], u64::from(a).to_le_bytes(), u64::from(b).to_le_bytes()];
            [words[..1 + usize::from(kind >> 3) % 3].concat(), vec![0; argument.into()]].concat()
        }
        // A control frame. Zeros fill the fields that the input leaves out, and what remains of them trails it.
        _ => {
            let &[padding] = take(1) else { return Vec::new() };
            [&[CONTROL, argument % 32], take(argument / 32 * 2), &vec![0; usize::from(padding % 16)]].concat()
        }
    }
}

fn run(mut input: &[u8], settings: &Settings) {
    let (script, arrivals) = channel();
    let (rail, strategy) = (Scripted { script: arrivals, lent: Vec::new() }, Strategies::named(settings.strategy));
    let core = Core::new(0, 3, vec![rail], strategy, settings, Box::new(|| Duration::ZERO));
    let (mut rank, mut exposed) = (Rank { core, operations: Vec::new() }, vec![0; LEN]);
    let terms = Exposing { access: Access::ReadWrite, registration: Registration::OnFirstUse, notify: true };
    // SAFETY: the buffer is kept until the region's close has ended.
    let key = unsafe { rank.core.expose(Span::of_mut(&mut exposed), terms, 0) }.unwrap();
    let mut exposed = Some(exposed);
    (0x40..0x48).for_each(|kind| rank.start(kind));

    while let Some(&[step, argument]) = input.split_off(..2) {
        let (peer, count) = (1 + usize::from(step >> 7), usize::from(argument));
        let chosen = count.checked_rem(rank.operations.len());
        match (step % 16, chosen) {
            (0, _) => rank.start(argument),
            (1, Some(index)) => rank.core.cancel(rank.operations[index].0, ErrorKind::Cancelled.into()),
            (2, Some(index)) => {
                let (op, buffer) = rank.operations.remove(index);
                rank.core.abandon(op, Box::new(|_| drop(buffer)));
            }
            (3, _) => rank.operations.extend(exposed.take().map(|buffer| (rank.core.close_region(&key), buffer))),
            (4, _) if rank.core.is_open() => rank.core.begin_closing(),
            (5 | 6, _) => {
                let Some(&[message, top, offset]) = input.split_off(..3) else { break };
                let offset = if offset == u8::MAX { u64::MAX } else { u64::from(offset) * 100 };
                let label = Label { message: u64::from(message) | u64::from(top) << 56, offset };
                script.send((peer, Arrival::Chunk { label, len: 1 + count * 4, placed: step % 16 == 5 })).unwrap();
            }
            (shape, _) => script.send((peer, Arrival::Frame(frame(shape, argument, &mut input)))).unwrap(),
        }
        rank.core.poll();
        rank.core.has_closed();
        rank.collect();
    }

    // Much is unmatched by now.
    let _ = rank.core.close();
    rank.collect();
    assert!(rank.operations.is_empty() && rank.core.is_idle(), "an operation never ended");
}

/// Recording stacks and cycling through fresh memory would take half the time. To see where a buffer was freed, run the
/// failing input with `ASAN_OPTIONS=malloc_context_size=30`.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"malloc_context_size=0:quarantine_size_mb=4:detect_stack_use_after_return=0".as_ptr()
}

static SETTINGS: std::sync::LazyLock<Settings> =
    std::sync::LazyLock::new(|| Config::default().unexpected_limit(64 << 10).resolve_with([]).unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| run(input, &SETTINGS));
