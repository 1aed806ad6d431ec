//! The host program is left alone, and strangers are kept out.

use std::io::Write;
use std::net::TcpStream;

use polyrail::{Comm, Result};

use crate::case::{Case, case};
use crate::process::{self, Belongings};
use crate::start::Start;
use crate::support::{LARGE, assert_pattern, pattern, ring};

pub(crate) fn cases() -> Vec<Case> {
    const FOREIGN: &str = "a foreign library is loaded, and `polyrail info` lists what it does not keep";
    let foreign = |_: &Comm| process::has_foreign_library();
    vec![
        case!(signal_handlers_are_left_alone),
        case!(environment_is_left_alone).once().skip_if(foreign, FOREIGN),
        case!(starting descriptors_are_private_and_given_back).once().on_processes().skip_if(foreign, FOREIGN),
        case!(one_host_listens_only_on_loopback)
            .once()
            .on_processes()
            .skip_if(foreign, FOREIGN)
            .skip_if(|world| world.engine().host_count() > 1, "the job has several hosts"),
        case!(garbage_and_silence_on_a_port_leave_the_job_running)
            .ranks(2)
            .once()
            .on_processes()
            .skip_if(foreign, FOREIGN)
            .skip_if(|world| world.engine().transport() != "tcp", "it is for the tcp rail")
            .skip_if(|world| world.engine().host_count() > 1, "the job has several hosts"),
    ]
}

/// Libraries set some things up only when they are first used.
pub(super) fn talk_to_all(world: &Comm) -> Result<()> {
    let mut buffer = vec![0u8; LARGE];
    let (rank, size) = (world.rank(), world.size());
    for distance in 0..size {
        let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
        world.send_recv(world.to(to), pattern(rank, LARGE), world.from(from), &mut buffer)?;
        assert_pattern(&buffer, from, LARGE);
    }
    Ok(())
}

fn signal_handlers_are_left_alone(world: &Comm) -> Result<()> {
    talk_to_all(world)?;
    assert_eq!(Belongings::now().signals, Belongings::at_first().signals);
    Ok(())
}

fn environment_is_left_alone(world: &Comm) -> Result<()> {
    talk_to_all(world)?;
    let (now, before) = (Belongings::now().variables, &Belongings::at_first().variables);
    let changed: Vec<_> = now.symmetric_difference(before).map(|(name, _)| name).collect();
    assert!(changed.is_empty(), "these variables have changed: {changed:?}");
    Ok(())
}

fn descriptors_are_private_and_given_back(start: &Start) -> Result<()> {
    // The suite's own job makes its connections now.
    start.meet()?;
    let before = process::descriptors();
    let job = start.job()?;
    talk_to_all(&job.world())?;
    for (number, target) in process::descriptors().difference(&before) {
        assert!(!process::is_inherited(*number), "a child process would inherit {target:?}");
    }
    let files = process::socket_files();
    assert!(files.is_empty(), "a killed rank would leave {files:?} behind");
    job.shutdown()?;
    let after = process::descriptors();
    let kept: Vec<_> = after.difference(&before).collect();
    assert!(kept.is_empty(), "these descriptors are still open after shutdown: {kept:?}");
    let lost: Vec<_> = Belongings::at_first().streams.difference(&after).collect();
    assert!(lost.is_empty(), "these standard streams were closed or replaced: {lost:?}");
    Ok(())
}

fn one_host_listens_only_on_loopback(world: &Comm) -> Result<()> {
    talk_to_all(world)?;
    let open: Vec<_> = process::new_listeners().into_iter().filter(|address| !address.ip().is_loopback()).collect();
    assert!(open.is_empty(), "it listens on {open:?}");
    Ok(())
}

/// Each rank calls only the ports that its own process listens on.
fn garbage_and_silence_on_a_port_leave_the_job_running(world: &Comm) -> Result<()> {
    let mut callers = Vec::new();
    for address in process::new_listeners().into_iter().filter(|address| address.ip().is_loopback()) {
        for len in [0, 1, 4000] {
            let mut caller = TcpStream::connect(address).expect("the port is open");
            // The rail may hang up at any point.
            _ = caller.write_all(pattern(ring(world).0, len));
            callers.push(caller);
        }
    }
    assert!(!callers.is_empty(), "the rail has no port");
    talk_to_all(world)
}
