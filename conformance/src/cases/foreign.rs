//! What libfabric, UCX and MPI would do to the host program, and to its messages, if their rails let them.

use std::collections::BTreeSet;
use std::io::Read;
use std::mem::ManuallyDrop;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{FromRawFd, RawFd};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{fs, thread};

use polyrail::settings::Progress;
use polyrail::{Comm, ErrorKind, ExposeOptions, Registration, Result};

use super::isolation::talk_to_all;
use crate::case::{Case, case};
use crate::process;
use crate::start::Start;
use crate::support::{LARGE, assert_fails, pattern};

pub(crate) fn cases() -> Vec<Case> {
    LazyLock::force(&INITIAL_DESCRIPTORS);
    const BUILT_IN: &str = "it is for the ofi, ucx and mpi rails";
    let is_built_in = |world: &Comm| !["ofi", "ucx", "mpi"].iter().any(|name| uses_rail(world, name));
    let has_no_sockets = |world: &Comm| !["ofi:tcp", "ucx:tcp"].contains(&world.engine().transport());
    vec![
        case!(spawned_program_inherits_no_descriptor).once().on_processes().skip_if(is_built_in, BUILT_IN),
        case!(library_threads_block_signals).once().on_processes().skip_if(is_built_in, BUILT_IN),
        case!(forked_child_neither_holds_sockets_nor_ends_the_job).once().on_processes().skip_if(is_built_in, BUILT_IN),
        case!(starting message_lost_in_a_reset_fails_both_ranks)
            .ranks(2)
            .when(|mode| mode.progress == Progress::Manual)
            .on_processes()
            .skip_if(has_no_sockets, "it is for ofi:tcp and ucx:tcp"),
    ]
}

fn uses_rail(world: &Comm, name: &str) -> bool {
    world.engine().transport().split('+').any(|rail| rail.split(':').next() == Some(name))
}

fn borrow_socket(number: RawFd) -> ManuallyDrop<TcpStream> {
    // SAFETY: the descriptor is never closed here, and a socket call on any other kind of file only fails.
    ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(number) })
}

/// The IP sockets that the process has opened since the suite started.
fn list_new_sockets() -> BTreeSet<RawFd> {
    let numbers = process::descriptors().into_iter().map(|(number, _)| number);
    numbers.filter(|&number| !was_inherited(number) && borrow_socket(number).local_addr().is_ok()).collect()
}

/// The descriptors that the launcher left open. The suite lists its cases, and so fills this, before it starts a job.
static INITIAL_DESCRIPTORS: LazyLock<BTreeSet<RawFd>> =
    LazyLock::new(|| process::descriptors().into_iter().map(|(number, _)| number).collect());

fn was_inherited(number: RawFd) -> bool {
    INITIAL_DESCRIPTORS.contains(&number)
}

fn spawned_program_inherits_no_descriptor(world: &Comm) -> Result<()> {
    talk_to_all(world)?;
    let mut inherited = process::descriptors();
    inherited.retain(|&(number, _)| !was_inherited(number) && process::is_inherited(number));
    assert!(inherited.is_empty(), "a spawned program would inherit {inherited:?}");
    Ok(())
}

/// The suite itself runs only the main thread and this one.
fn library_threads_block_signals(world: &Comm) -> Result<()> {
    talk_to_all(world)?;
    let own_id = rustix::thread::gettid().as_raw_nonzero().to_string();
    for task in fs::read_dir("/proc/self/task").expect("/proc is mounted").flatten() {
        let Ok(status) = fs::read_to_string(task.path().join("status")) else { continue };
        let get_field = |name| status.lines().find_map(|line| line.strip_prefix(name)).expect("a field").trim();
        let is_of_the_suite = [&own_id, get_field("Tgid:")].contains(&get_field("Pid:"));
        let blocked = u64::from_str_radix(get_field("SigBlk:"), 16).expect("a hexadecimal mask");
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGALRM] {
            let name = get_field("Name:");
            assert!(is_of_the_suite || blocked >> (signal - 1) & 1 == 1, "thread {name} can take signal {signal}");
        }
    }
    Ok(())
}

fn forked_child_neither_holds_sockets_nor_ends_the_job(world: &Comm) -> Result<()> {
    talk_to_all(world)?;
    // MPI's launcher reports a rank's death, whatever a child keeps open.
    let sockets = if uses_rail(world, "mpi") { BTreeSet::new() } else { list_new_sockets() };
    // RDMA libraries may leave registered pages out of the child, and with them parts of its heap.
    let exposed: Arc<[u8]> = pattern(0, LARGE).into();
    let _region =
        world.expose_read_only(Arc::clone(&exposed), ExposeOptions::new().registration(Registration::Eager))?;
    // SAFETY: the child takes no lock until `exit`, whose handlers are what the case tests.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let open_count = sockets.iter().filter(|&&number| borrow_socket(number).local_addr().is_ok()).count();
        std::hint::black_box(exposed[LARGE / 2]);
        // SAFETY: `exit` does not return into the suite.
        unsafe { libc::exit(open_count.min(100) as _) };
    }
    let mut status = -1;
    // SAFETY: `status` is a valid `int`.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert!(libc::WIFEXITED(status), "the child ended with wait status {status}");
    assert_eq!(libc::WEXITSTATUS(status), 0, "the child held that many sockets");
    talk_to_all(world)
}

/// Rank 1 discards a message from its socket and ends the connection, as a reset by the network would.
fn message_lost_in_a_reset_fails_both_ranks(start: &Start) -> Result<()> {
    // The suite's own job makes its connections now.
    start.meet()?;
    start.meet()?;
    let earlier_sockets = list_new_sockets();
    let job = start.job_with(|config| config.peer_timeout(Duration::from_secs(2)))?;
    let (world, rank) = (job.world(), job.world().rank());
    if rank < 2 {
        for _ in 0..3 {
            world.send_recv(world.to(1 - rank), &[0u8], world.from(1 - rank), &mut [0u8])?;
        }
    }
    start.meet()?;
    if rank == 0 {
        world.to(1).send(&MARKER)?;
    } else if rank == 1 {
        let sockets: Vec<_> = list_new_sockets().difference(&earlier_sockets).map(|&it| borrow_socket(it)).collect();
        discard_marker_and_disconnect(&sockets);
    }
    if rank < 2 {
        assert_fails!(world.from(1 - rank).recv::<u8>(), ErrorKind::PeerFailed { rank: peer, .. } if *peer == 1 - rank);
    }
    // Neither rank may learn of the failure from the end of the other's job.
    let control = start.clone();
    let meeting = thread::spawn(move || control.meet());
    while !meeting.is_finished() {
        world.engine().progress(16);
        thread::sleep(Duration::from_millis(1));
    }
    job.abort("the case is over");
    meeting.join().expect("the barrier does not panic")
}

const MARKER: [u8; 64] = [0xa5; 64];

fn discard_marker_and_disconnect(sockets: &[ManuallyDrop<TcpStream>]) {
    let mut bytes = [0; 4096];
    loop {
        // The libraries' sockets are non-blocking.
        for mut socket in sockets.iter().map(|socket| &**socket) {
            let len = socket.peek(&mut bytes).unwrap_or(0);
            if bytes[..len].windows(MARKER.len()).any(|window| window == MARKER) {
                socket.read_exact(&mut bytes[..len]).expect("the bytes have arrived");
                return socket.shutdown(Shutdown::Both).expect("the socket is connected");
            }
        }
        thread::sleep(Duration::from_millis(1));
    }
}
