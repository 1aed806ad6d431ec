//! The rail by itself, between real MPI ranks.

mod harness;

use std::time::Duration;
use std::{fs, thread};

use harness::{Rank, all_passed, launch, on_ranks};
use polyrail_link::settings::Progress;
use polyrail_link::{Config, Exchange, Label, Link, Span, Started, Token};
use polyrail_mpi::Communicator;
use polyrail_mpi::bindings::traits::CommunicatorCollectives;
use polyrail_mpi::bindings::{self as mpi, Threading};

fn open() -> Rank {
    Rank::open(&Config::default()).unwrap()
}

fn pattern(sender: usize, message: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251 + 7 * message + 101 * sender) as u8).collect()
}

/// Sends a chunk as soon as there is room, and returns whether it is pending.
fn send_chunk(me: &mut Rank, message: usize, body: &[u8]) -> bool {
    let (peer, label) = (1 - me.rank, Label { message: message as u64, offset: message as u64 / 3 });
    let mut started = Started::Full;
    me.poll_until(|rail, _| {
        // SAFETY: each test keeps its bodies until their tokens have finished.
        started = unsafe { rail.send_chunk(peer, label, Span::of(body), Token(0)) };
        started != Started::Full
    });
    started == Started::Pending
}

#[test]
fn the_exchange_gathers_values_of_unequal_length() {
    on_ranks(3, || {
        let mut world = Communicator::world(&Config::default().resolve().unwrap()).unwrap();
        for scale in [0, 5000] {
            let all = pollster::block_on(world.all_gather(pattern(world.rank(), 0, world.rank() * scale)));
            assert_eq!(all.unwrap(), [0, 1, 2].map(|rank| pattern(rank, 0, rank * scale)));
        }
    });
}

#[test]
fn frames_keep_each_senders_order_and_come_before_its_loss() {
    const FRAMES: usize = 500;
    on_ranks(4, || {
        let mut me = open();
        let largest = me.rail.profile().max_frame;
        let frame = |sender, index| pattern(sender, index, [1, 300, largest][index % 3]);
        if me.rank == 0 {
            me.poll_until(|_, seen| seen.lost.len() == 3);
            for sender in 1..4 {
                let from_sender = me.seen.frames.iter().filter(|(peer, _)| *peer == sender);
                assert!(from_sender.map(|(_, bytes)| bytes.clone()).eq((0..FRAMES).map(|index| frame(sender, index))));
            }
        } else {
            for index in 0..FRAMES {
                let bytes = frame(me.rank, index);
                me.poll_until(|rail, _| rail.try_send(0, &bytes[..1], &bytes[1..]));
            }
        }
        assert!(me.rail.close(true));
    });
}

#[test]
fn crossing_chunks_keep_their_payloads_with_eight_tags() {
    on_ranks(2, || {
        let mut me = Rank::open(&Config::default().mpi_tags(8usize)).unwrap();
        let rank = me.rank;
        let profile = me.rail.profile();
        let sizes = [1, profile.max_frame - 16, profile.max_frame, 5000, 5000, 9000, 5000];
        let len = |message: usize| if message % 50 == 49 { profile.max_chunk } else { sizes[message % sizes.len()] };
        let bodies: Vec<_> = (0..200).map(|message| pattern(rank, message, len(message))).collect();
        let pending = bodies.iter().enumerate().filter(|(message, body)| send_chunk(&mut me, *message, body)).count();
        me.poll_until(|_, seen| seen.landed == bodies.len() && seen.finished == pending);
        for message in 0..bodies.len() {
            assert!(me.seen.chunks[&(message as u64)] == pattern(1 - rank, message, len(message)), "chunk {message}");
        }
        assert!(me.rail.close(true));
    });
}

#[test]
fn a_chunk_sent_to_a_rank_that_has_closed_finishes_and_never_reaches_the_next_instance() {
    on_ranks(2, || {
        for orderly in [true, false] {
            let (mut first, body) = (open(), pattern(0, 0, 100_000));
            if first.rank == 0 {
                assert!(first.rail.try_send(1, b"stale", &[]) && send_chunk(&mut first, 0, &body));
                first.poll_until(|_, seen| seen.finished == 1 && !seen.lost.is_empty());
                assert_eq!(first.seen.lost[0].1.contains("failed"), !orderly);
            }
            assert!(first.rail.close(orderly));
            let mut second = open();
            second.swap(b"fresh");
            assert!(second.rail.close(true) && second.seen.chunks.is_empty());
        }
    });
}

#[test]
fn instances_on_several_threads_keep_their_traffic_apart() {
    on_ranks(2, || {
        let instances = [0, 1, 2].map(|instance| (instance, open()));
        thread::scope(|scope| {
            for (instance, mut me) in instances {
                scope.spawn(move || {
                    (0..200).for_each(|round| me.swap(&[instance, round]));
                    assert!(me.rail.close(true));
                });
            }
        });
    });
}

#[test]
fn starting_mpi_leaves_signal_handlers_alone() {
    on_ranks(2, || {
        let caught = || {
            let status = fs::read_to_string("/proc/self/status").unwrap();
            status.lines().find(|line| line.starts_with("SigCgt")).unwrap().to_owned()
        };
        // The C library catches signals of its own from the first thread on.
        let before = thread::spawn(caught).join().unwrap();
        let mut me = open();
        assert_eq!(caught(), before);
        assert!(me.rail.close(true));
    });
}

#[test]
fn ranks_on_one_host_listen_on_loopback_alone() {
    let check = || {
        // Hydra's own listener is inherited.
        let before = outward_listeners();
        let mut me = open();
        me.swap(b"connected");
        assert_eq!(outward_listeners(), before);
        assert!(me.rail.close(true));
    };
    // With Open MPI's transports as a user's own mpiexec leaves them.
    all_passed(2, launch(2, |command| command.env_remove("OMPI_MCA_btl"), check));
}

/// This process's listening TCP sockets, other than on loopback, by local address.
fn outward_listeners() -> Vec<String> {
    const LISTENING: &str = "0A";
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    let ours: Vec<_> = descriptors.collect();
    let loopback = format!("{:08X}:", u32::from_ne_bytes([127, 0, 0, 1]));
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| fs::read_to_string(path).unwrap_or_default()).concat();
    let outward = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (address, state, inode) = (fields[1], fields[3], fields[9]);
        let is_ours = ours.contains(&format!("socket:[{inode}]").into());
        (is_ours && state == LISTENING && !address.starts_with(&loopback)).then(|| address.to_owned())
    };
    tables.lines().filter_map(outward).collect()
}

#[test]
fn a_failing_rank_exits_without_waiting_and_ends_the_job() {
    let output = launch(
        2,
        |command| command,
        || {
            let mut me = open();
            assert!(me.rail.close(true));
            if me.rank == 0 {
                std::process::exit(3);
            }
            thread::sleep(Duration::from_secs(20));
            println!("outlived");
        },
    );
    assert!(
        output.is_none_or(|job| !job.status.success() && !String::from_utf8_lossy(&job.stdout).contains("outlived"))
    );
}

#[test]
fn a_low_thread_level_needs_manual_progress_and_the_main_thread() {
    on_ranks(2, || {
        let (universe, _) = mpi::initialize_with_threading(Threading::Funneled).unwrap();
        let refusal = Rank::open(&Config::default()).err().unwrap().to_string();
        assert!(refusal.contains("MPI_THREAD_FUNNELED") && refusal.contains("POLYRAIL_PROGRESS=manual"), "{refusal}");

        let mut me = Rank::open(&Config::default().progress(Progress::Manual)).unwrap();
        me.swap(b"on the main thread");
        thread::scope(|scope| scope.spawn(|| me.rail.poll(&mut me.seen)).join().unwrap());
        assert!(me.seen.lost.last().unwrap().1.contains("only the thread that initialised MPI"));
        universe.world().barrier();
        assert!(me.rail.close(true));
    });
}

#[test]
fn a_rail_that_outlives_the_programs_mpi_reports_it() {
    on_ranks(2, || {
        let universe = mpi::initialize_with_threading(Threading::Multiple).unwrap();
        let mut me = open();
        drop(universe);
        me.poll_until(|_, seen| !seen.lost.is_empty());
        assert!(me.seen.lost[0].1.contains("finalised"));
        assert!(Rank::open(&Config::default()).err().unwrap().to_string().contains("finalised"));
    });
}
