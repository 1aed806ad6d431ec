//! Who moves operations, and that waiting costs no core.

use std::os::unix::thread::RawPthread;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use polyrail::settings::Progress;
use polyrail::{Comm, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::case::{Case, case};
use crate::mode::Mode;
use crate::start::Start;
use crate::support::{LARGE, MOMENT, SIZES, assert_pattern, finish, next_report, pattern, ring};

pub(crate) fn cases() -> Vec<Case> {
    let dedicated = |mode: &Mode| mode.progress == Progress::Dedicated;
    vec![
        case!(messages_move_with_no_call).when(Mode::has_thread),
        case!(target_makes_no_call).ranks(2).when(Mode::has_thread),
        case!(waiting_rank_sleeps).ranks(2).when(|mode| mode.progress != Progress::Dedicated),
        case!(manual_has_no_thread).when(|mode| !mode.has_thread()),
        // In jobs of their own: once a program has taken the descriptor, idle futures sleep.
        case!(future_ends_while_the_event_loop_is_not_running).when(|mode| !mode.has_thread()).config(|config| config),
        case!(manual_sleeps_on_the_descriptor).when(|mode| !mode.has_thread()).config(|config| config),
        case!(dedicated_thread_runs_the_callbacks).when(dedicated),
        case!(starting dedicated_thread_is_pinned_and_reserves_its_core).when(dedicated).once(),
    ]
}

fn messages_move_with_no_call(world: &Comm) -> Result<()> {
    let ((next, previous), (report, reports)) = (ring(world), mpsc::channel());
    // The burst at the end would wait to be packed with more.
    let lens = || SIZES.into_iter().rev().chain(1..20);
    for len in lens() {
        let report = report.clone();
        world.from(previous).start_vec().detach(move |completion| _ = report.send((len, completion)));
    }
    let sent: Vec<_> = lens().map(|len| world.to(next).start(pattern(len, len))).collect();
    drop(report);
    for (len, completion) in reports {
        assert_pattern(&completion?.0, len, len);
    }
    finish(sent)
}

fn target_makes_no_call(world: &Comm) -> Result<()> {
    if world.rank() == 0 {
        let (region, (report, reports)) = (world.expose(vec![0u64; LARGE / 8 + 2])?, mpsc::channel());
        world.from(1).tag(1).start_vec::<u8>().detach(move |completion| _ = report.send(completion));
        world.to(1).send_value(region.key())?;
        reports.recv().expect("the callback runs")?;
        assert_eq!(region.fetch_add(0, 0)?, 3);
    } else if world.rank() == 1 {
        let key = world.from(0).recv_value()?.0;
        std::thread::sleep(MOMENT);
        for len in SIZES {
            world.put_from(&key, 8, pattern(len, len))?;
            assert_pattern(&world.get(&key, 8, vec![0; len]).wait()?.0, len, len);
        }
        world.fetch_add(&key, 0, 3)?;
        world.to(0).tag(1).send(&[0u8])?;
    }
    Ok(())
}

fn this_thread() -> RawPthread {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() }
}

/// The processor time of the calling thread and of the progress thread.
fn time_used(world: &Comm) -> Duration {
    let of_thread = |thread| {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: both threads live as long as the job, and the pointers are to locals.
        let status = unsafe { libc::pthread_getcpuclockid(thread, &mut clock) | libc::clock_gettime(clock, &mut time) };
        assert_eq!(status, 0, "a thread's clock cannot be read");
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    };
    world.engine().progress_thread().into_iter().chain([this_thread()]).map(of_thread).sum()
}

/// Waits blocking and then in an executor. A rank that polled would use all of that time.
fn waiting_rank_sleeps(world: &Comm) -> Result<()> {
    let pause = Duration::from_millis(40) + 10 * world.engine().settings().spin;
    let (began, used_before) = (Instant::now(), time_used(world));
    if world.rank() == 0 {
        for _ in 0..2 {
            std::thread::sleep(pause);
            (1..world.size()).try_for_each(|rank| world.to(rank).send(&[0u8]))?;
        }
    } else {
        world.from(0).recv::<u8>()?;
        let request = world.from(0).start_vec::<u8>();
        // Without a thread to wake it, a future has to keep its executor polling.
        if world.engine().progress_thread().is_some() { pollster::block_on(request) } else { request.wait() }?;
    }
    let (used, waited) = (time_used(world) - used_before, began.elapsed().max(2 * pause));
    assert!(used < waited / 3, "it used {used:?} of a core while it waited for {waited:?}");
    Ok(())
}

fn manual_has_no_thread(world: &Comm) -> Result<()> {
    let ((next, previous), (report, reports)) = (ring(world), mpsc::channel());
    assert_eq!(world.engine().progress_thread(), None);
    world.from(previous).start_vec::<u8>().detach(move |_| _ = report.send(this_thread()));
    let sent = world.to(next).start(pattern(1, LARGE));
    assert!(reports.recv_timeout(MOMENT).is_err(), "a callback ran without a call");
    assert_eq!(next_report(world, &reports), this_thread());
    finish([sent])
}

fn manual_sleeps_on_the_descriptor(world: &Comm) -> Result<()> {
    let ((next, previous), engine) = (ring(world), world.engine());
    for (round, len) in SIZES.into_iter().enumerate() {
        let (report, reports) = mpsc::channel();
        let mut requests = vec![world.from(previous).start(vec![0u8; len])];
        if round % world.size() == world.rank() {
            std::thread::sleep(MOMENT);
        }
        requests.push(world.to(next).synchronous().start(pattern(len, len).to_vec()));
        for (request, report) in requests.into_iter().zip([report.clone(), report]) {
            request.detach(move |completion| _ = report.send(completion));
        }
        for _ in 0..2 {
            let completion = loop {
                engine.progress(16);
                if let Ok(completion) = reports.try_recv() {
                    break completion;
                } else if engine.prepare_sleep()? {
                    _ = poll(&mut [PollFd::from_borrowed_fd(engine.descriptor()?, PollFlags::IN)], None);
                }
            };
            assert_pattern(&completion?.0, len, len);
        }
    }
    Ok(())
}

fn dedicated_thread_runs_the_callbacks(world: &Comm) -> Result<()> {
    let ((next, previous), (report, reports)) = (ring(world), mpsc::channel());
    world.from(previous).start_vec::<u8>().detach(move |_| _ = report.send(this_thread()));
    world.to(next).send(&[0u8])?;
    world.engine().wait_outstanding();
    assert_eq!(reports.try_recv().ok(), Some(world.engine().progress_thread().expect("there is a thread")));
    Ok(())
}

fn dedicated_thread_is_pinned_and_reserves_its_core(start: &Start) -> Result<()> {
    let my_cores = || {
        let allowed = sched_getaffinity(None).expect("a thread may read its own cores");
        (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect::<Vec<_>>()
    };
    let trial = || {
        let cores = my_cores();
        let job = start.job_with(|config| config.progress_core(cores[0]).progress_reserve(cores.len() > 1))?;
        let (settings, (report, reports)) = (job.engine().settings(), mpsc::channel());
        job.world().to(None).start(vec![0u8]).detach(move |_| _ = report.send(my_cores()));
        assert_eq!(reports.recv().ok(), settings.progress_core.map(|core| vec![core]));
        assert_eq!(my_cores(), cores[usize::from(settings.progress_reserve)..]);
        job.shutdown()
    };
    // On a thread of its own, since a reservation moves the thread that starts the job.
    std::thread::scope(|threads| threads.spawn(trial).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn future_ends_while_the_event_loop_is_not_running(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    world.engine().descriptor()?;
    for (round, len) in SIZES.into_iter().enumerate() {
        world.engine().prepare_sleep()?;
        if round % world.size() == world.rank() {
            std::thread::sleep(5 * MOMENT);
        }
        let (received, sent) = (world.from(previous).start_vec(), world.to(next).start(pattern(len, len)));
        assert_pattern(&pollster::block_on(received)?.0, len, len);
        pollster::block_on(sent)?;
    }
    assert_eq!(world.engine().progress_thread(), None);
    Ok(())
}
