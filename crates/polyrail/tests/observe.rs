//! Statistics, the trace, the logs and the report of a stall, as a program sees them.
#![cfg(feature = "shm")]

use std::process::Command;
use std::time::Duration;

use polyrail::data::{Flow, Read, Write};
use polyrail::observe::{Count, with_task};
use polyrail::settings::Progress;
use polyrail::testing::{Ranks, ranks};
use polyrail::{Comm, Config, ErrorKind, Job};
use serde_json::Value;

const LARGE: usize = 1 << 20;
const STALLED: Duration = Duration::from_millis(1500);

/// Runs the calling test again in a process with these variables, where it runs `body`. Returns what that printed.
fn stderr_of(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<String> {
    if std::env::var_os("OBSERVED").is_some() {
        body();
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    let output = command.env("OBSERVED", "1").envs(variables.iter().copied()).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    Some(stderr)
}

fn assert_says(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}

fn traced(name: &str, size: usize, body: impl Fn(Job) + Sync) -> Vec<Value> {
    let path = format!("{}/{name}-{}.json", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    Ranks::new(size).config(Config::default().trace(path.clone())).run_jobs(body);
    let events = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    std::fs::remove_file(path).unwrap();
    events
}

/// The marks at the two ends of each arrow.
fn arrows(events: &[Value]) -> Vec<(&Value, &Value)> {
    let ends = |phase: &'static str| (0..events.len()).filter(move |&at| events[at]["ph"] == phase);
    assert_eq!(ends("s").count(), ends("f").count());
    let head = |tail: usize| ends("f").find(|&head| events[head]["id"] == events[tail]["id"]).unwrap();
    ends("s").map(|tail| (&events[tail - 1], &events[head(tail) - 1])).collect()
}

/// Rank 0 sends a small and a large message, and rank 1 takes them in the other order.
fn exchange(world: &Comm) {
    if world.rank() == 0 {
        with_task(41, || world.to(1).tag(1).send(&[0u8; 100])).unwrap();
        with_task(42, || world.to(1).tag(2).send(vec![0u8; LARGE])).unwrap();
    } else {
        with_task(7, || world.from(0).tag(2).recv::<u8>()).unwrap();
        world.from(0).tag(1).recv_into(&mut [0u8; 100]).unwrap();
    }
}

/// Tasks 5 and 6 on rank 1 both read a value of rank 0's.
fn read_twice(world: &Comm) {
    let flow = Flow::new(world);
    let vectors = flow.vector::<f64>(1000);
    let x = vectors.register_with(1, 0, |x| x.fill(2.0)).unwrap();
    let y = vectors.register_with(2, 1, |y| y.fill(1.0)).unwrap();
    for id in [5, 6] {
        with_task(id, || flow.task((Read(&x), Write(&y))).run(|(x, y)| y[0] += x[0])).unwrap();
    }
    flow.wait_all().unwrap();
}

#[test]
fn statistics_count_peers_rails_and_unexpected_data() {
    let all = ranks(2, |world| (exchange(&world), world.engine().clone()).1);
    let all: Vec<_> = all.iter().map(|engine| engine.statistics()).collect();
    let both = Count { messages: 2, bytes: 100 + LARGE as u64 };
    assert_eq!((all[0].peer(1).unwrap().sent, all[1].peer(0).unwrap().received), (both, both));
    assert_eq!(all[0].rails[0].moved + all[1].rails[0].moved, both);
    assert_eq!(all[1].peak_unexpected.bytes, 100);
}

#[test]
fn statistics_count_cache_hits_and_cooperative_sends() {
    let all = ranks(3, |world| {
        read_twice(&world);
        if world.rank() == 0 {
            world.to_many([1, 2]).start(vec![1u8; 5000]).wait().unwrap();
        } else {
            world.from(0).recv::<u8>().unwrap();
        }
        world.engine().statistics()
    });
    assert_eq!((all[0].cache_hits, all[0].cooperative_sends), (1, 1));
}

#[test]
fn arrows_join_each_send_to_its_receive_with_their_tasks() {
    let events = traced("arrows", 2, |job| exchange(&job.world()));
    let arrows = arrows(&events);
    assert_eq!(arrows.len(), 2);
    for ((send, receive), (tag, task)) in arrows.iter().zip([(1, 41), (2, 42)]) {
        assert!(send["name"] == "send" && receive["name"] == "receive" && send["pid"] != receive["pid"]);
        assert!(send["args"]["task"] == task && receive["args"]["sender_task"] == task, "{send} {receive}");
        assert!(send["args"]["tag"] == tag && receive["args"]["tag"] == tag);
    }
    assert_eq!(arrows[1].1["args"]["task"], 7);
}

#[test]
fn the_transfers_of_handles_carry_the_task_that_caused_them() {
    let events = traced("handles", 2, |job| read_twice(&job.world()));
    let arrows = arrows(&events);
    // The header and the value serve task 5, and the confirmation of the cache hit serves task 6.
    let count_arrows = |task: u64| {
        arrows.iter().filter(|(send, receive)| send["args"]["task"] == task && receive["args"]["task"] == task).count()
    };
    assert_eq!((count_arrows(5), count_arrows(6), arrows.len()), (2, 1, 3));
}

#[test]
fn the_cause_of_an_abort_stays_text_in_the_trace() {
    const CAUSE: &str = "\"}]\n\\";
    let events = traced("abort", 2, |job| match job.world().rank() {
        0 => job.abort(CAUSE),
        _ => assert!(job.world().from(0).recv::<u8>().is_err()),
    });
    assert!(events.iter().any(|event| event["args"]["error"].as_str().is_some_and(|error| error.contains(CAUSE))));
}

#[test]
fn a_trace_that_cannot_be_written_is_an_error_at_the_start() {
    let path = format!("{}/no/such/directory.json", env!("CARGO_TARGET_TMPDIR"));
    let error = Job::builder().config(Config::default().trace(path.clone())).init().unwrap_err();
    assert_says(&error.to_string(), &["POLYRAIL_TRACE", &path]);
}

#[test]
fn a_switch_is_no_name_for_the_trace() {
    let start = |word: &str| Job::builder().config(Config::default().trace(word.to_owned())).init();
    assert_says(&start("On").unwrap_err().to_string(), &["it takes a file name"]);
    start("off").unwrap().shutdown().unwrap();
    assert!(!std::fs::exists("off").unwrap());
}

#[test]
fn logs_and_statistics_are_printed_and_leave_the_global_subscriber_free() {
    let variables = [("POLYRAIL_LOG", " Info"), ("POLYRAIL_LOG_MESSAGES", "on"), ("POLYRAIL_STATISTICS", "on")];
    let body = || {
        ranks(2, |world| exchange(&world));
        tracing::subscriber::set_global_default(tracing::subscriber::NoSubscriber::new()).unwrap();
    };
    let Some(stderr) = stderr_of(&variables, body) else { return };
    assert_says(&stderr, &["joined the job rank=1", "send done rank=0 peer=1 tag=1 bytes=100", "sender_task=42"]);
    assert_says(&stderr, &["statistics of rank 0\n  peer 1: sent 2 messages"]);
    assert!(!stderr.contains("DEBUG"));
}

#[test]
fn a_mistyped_tag_is_reported_once_however_the_rank_waits() {
    let wait = |progress: Progress, how: u64| {
        Ranks::new(2).config(Config::default().progress(progress)).run(|world| {
            let wanted = world.from(0).tag(how);
            if world.rank() == 0 {
                world.to(1).tag(70).send(&[0u8; 8]).unwrap();
                std::thread::sleep(STALLED);
                return world.to(1).tag(how).send(&[0u8]).unwrap();
            }
            match how {
                0 => _ = wanted.recv::<u8>().unwrap(),
                1 => _ = pollster::block_on(wanted.start_vec::<u8>().into_future()).unwrap(),
                _ => _ = wanted.claim().unwrap().recv::<u8>().unwrap(),
            }
            world.from(0).tag(70).recv::<u8>().unwrap();
        });
    };
    let body = || {
        std::thread::scope(|scope| {
            for progress in [Progress::Automatic, Progress::Dedicated, Progress::Manual] {
                (0..3).for_each(|how| _ = scope.spawn(move || wait(progress, how)));
            }
        })
    };
    let Some(stderr) = stderr_of(&[("POLYRAIL_STALL_REPORT", "100ms")], body) else { return };
    let count = |part| stderr.matches(part).count();
    assert_eq!(count("8 bytes from rank 0 with tag 70"), 9, "{stderr}");
    let waits = ["receive from rank 0 with tag 0", "receive from rank 0 with tag 1", "probe of rank 0 with tag 2"];
    assert!(waits.into_iter().all(|wait| count(wait) >= 3), "{stderr}");
}

#[test]
fn a_rank_that_computes_is_silent_and_a_long_report_is_cut_short() {
    let body = || {
        ranks(1, |world| {
            world.register(1, |_, _: Vec<u8>, _| {}).unwrap();
            let posted: Vec<_> = (0..100).map(|tag| world.from(0).tag(tag).start_vec::<u8>()).collect();
            std::thread::sleep(STALLED / 3);
            eprintln!("computed");
            let error = world.from(0).tag(100).timeout(STALLED).recv::<u8>().unwrap_err();
            assert_eq!(*error.kind(), ErrorKind::TimedOut);
            drop(posted);
        });
    };
    let Some(stderr) = stderr_of(&[("POLYRAIL_STALL_REPORT", "50ms")], body) else { return };
    assert!(stderr.starts_with("computed") && stderr.matches("no progress").count() == 1, "{stderr}");
    assert_says(&stderr, &["and 91 more"]);
}

#[test]
fn a_killed_job_leaves_a_trace_that_shows_what_it_waited_for() {
    if let Ok(path) = std::env::var("KILLED_TRACE") {
        Ranks::new(2).config(Config::default().trace(path)).run(|world| {
            exchange(&world);
            world.from_any().tag(99).recv::<u8>().unwrap();
        });
    }
    let path = format!("{}/killed-{}.json", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env("KILLED_TRACE", &path);
    let mut job = command.stdout(std::process::Stdio::null()).spawn().unwrap();
    let text = || std::fs::read_to_string(&path).unwrap_or_default();
    while !(text().matches("\"tag\":99").count() == 2 && text().ends_with("]\n")) && job.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(10));
    }
    job.kill().and_then(|()| job.wait()).unwrap();
    let events: Vec<Value> = serde_json::from_str(&text()).unwrap();
    std::fs::remove_file(&path).unwrap();
    assert_eq!(arrows(&events).len(), 2);
    assert_eq!(events.iter().filter(|event| event["ph"] == "b" && event["args"]["tag"] == 99).count(), 2);
}

#[test]
fn the_programs_subscriber_hears_every_event_beside_the_printed_log() {
    let body = || {
        tracing_subscriber::fmt().with_writer(std::io::stderr).without_time().init();
        ranks(2, |world| exchange(&world));
    };
    let Some(stderr) = stderr_of(&[("POLYRAIL_LOG", "info"), ("POLYRAIL_LOG_MESSAGES", "on")], body) else { return };
    for event in ["joined the job rank=0", "send done rank=0 peer=1 tag=1"] {
        assert_eq!(stderr.matches(event).count(), 2, "{stderr}");
    }
}

#[cfg(feature = "tcp")]
#[test]
fn a_backlog_on_tcp_shares_packets() {
    let config = Config::default().transport("tcp:lo").progress(Progress::Manual);
    let all = Ranks::new(2).config(config).run(|world| {
        let other = 1 - world.rank();
        (0..500).for_each(|_| drop(world.to(other).start(vec![0u8; 8])));
        (0..500).for_each(|_| _ = world.from(other).recv::<u8>().unwrap());
        world.engine().clone()
    });
    let rail = all[0].statistics().rails.remove(0);
    assert_eq!(rail.moved, Count { messages: 500, bytes: 4000 });
    assert!(rail.messages_per_packet() > 1.0, "{rail:?}");
}
