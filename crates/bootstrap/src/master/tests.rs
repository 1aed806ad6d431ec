use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{JoinHandle, spawn};
use std::time::Duration;

use polyrail_link::Config;

use super::*;

const PATIENCE: Duration = Duration::from_secs(20);

fn occupied_port() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn free_port() -> u16 {
    occupied_port().1
}

/// Later pairs replace earlier ones.
fn configure(port: u16, variables: &str) -> (Environment, Settings) {
    let all =
        format!("MASTER_ADDR=127.0.0.1 MASTER_PORT={port} POLYRAIL_SECRET=s POLYRAIL_START_TIMEOUT=20s {variables}");
    let pairs = || all.split(' ').filter_map(|pair| pair.split_once('='));
    let settings = Config::default().resolve_with(pairs().map(|(name, value)| (name.into(), value.into()))).unwrap();
    (pairs().collect::<HashMap<_, _>>().into_iter().collect(), settings)
}

fn start(port: u16, variables: &str) -> JoinHandle<Result<Star>> {
    let (environment, settings) = configure(port, variables);
    spawn(move || Star::connect(&environment, &settings))
}

fn join(port: u16, variables: &str) -> Star {
    start(port, variables).join().unwrap().unwrap()
}

fn refusal(port: u16, variables: &str) -> String {
    start(port, variables).join().unwrap().err().expect("it joined").to_string()
}

fn gather(stars: Vec<Star>) -> Vec<Result<Vec<Vec<u8>>>> {
    let give =
        |mut star: Star| spawn(move || star.all_gather("key", &[star.place.rank as u8], Deadline::after(PATIENCE)));
    let threads: Vec<_> = stars.into_iter().map(give).collect();
    threads.into_iter().map(|thread| thread.join().unwrap()).collect()
}

fn three_ranks() -> Vec<Star> {
    let port = free_port();
    let ranks = [0, 1, 2].map(|rank| start(port, &format!("RANK={rank} WORLD_SIZE=3")));
    ranks.map(|rank| rank.join().unwrap().unwrap()).into()
}

#[test]
fn garbage_silence_and_mistaken_ranks_leave_the_job_unharmed() {
    let port = free_port();
    let root = start(port, "RANK=0 WORLD_SIZE=3");
    let first = join(port, "RANK=1 WORLD_SIZE=3");
    let mut strangers: Vec<_> = (0..300).map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap()).collect();
    strangers[298].write_all(b"GET /").unwrap();
    strangers[299].write_all(&[0xff; 1000]).unwrap();
    assert!(refusal(port, "RANK=2 WORLD_SIZE=3 POLYRAIL_SECRET=t").contains("another POLYRAIL_SECRET"));
    assert!(refusal(port, "RANK=2 WORLD_SIZE=4").contains("WORLD_SIZE is not 4"));
    assert!(refusal(port, "RANK=1 WORLD_SIZE=3").contains("another process has RANK 1"));
    let second = join(port, "RANK=2 WORLD_SIZE=3");
    for gathered in gather(vec![root.join().unwrap().unwrap(), first, second]) {
        assert_eq!(gathered.unwrap(), [[0], [1], [2]]);
    }
}

#[test]
fn a_restarted_rank_takes_its_place_again() {
    let port = free_port();
    let root = start(port, "RANK=0 WORLD_SIZE=3");
    drop(join(port, "RANK=1 WORLD_SIZE=3"));
    let [first, second] = [1, 2].map(|rank| join(port, &format!("RANK={rank} WORLD_SIZE=3")));
    assert!(gather(vec![root.join().unwrap().unwrap(), first, second]).iter().all(Result::is_ok));
}

#[test]
fn every_survivor_names_the_rank_that_left() {
    for leaver in 0..3 {
        let mut stars = three_ranks();
        stars.remove(leaver);
        for gathered in gather(stars) {
            assert_eq!(gathered.unwrap_err().peer(), Some(leaver));
        }
    }
}

#[test]
fn an_absurd_length_and_an_altered_value_are_refused() {
    let altered = [&2u64.to_le_bytes()[..], &[1, 7], &[0; 32]].concat();
    for (bytes, expected) in [(&[0xff; 8][..], "past the limit"), (&altered, "altered")] {
        let mut stars = three_ranks();
        let mut sender = stars.remove(1);
        sender.channels[0].stream.write_all(bytes).unwrap();
        for gathered in gather(stars) {
            assert!(gathered.unwrap_err().to_string().contains(expected));
        }
    }
}

#[test]
fn another_service_on_the_port_is_reported_and_sent_nothing() {
    let (service, port) = occupied_port();
    assert!(refusal(port, "RANK=0 WORLD_SIZE=2").contains("POLYRAIL_MASTER_PORT"));
    assert!(refusal(port, "RANK=1 WORLD_SIZE=2 POLYRAIL_START_TIMEOUT=200ms").contains("POLYRAIL_START_TIMEOUT"));
    assert_eq!(service.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
}

#[test]
fn rank_0_says_who_never_came() {
    let error = refusal(free_port(), "RANK=0 WORLD_SIZE=4 POLYRAIL_START_TIMEOUT=50ms");
    assert!(error.contains("rank 1 and 2 more") && error.contains("POLYRAIL_START_TIMEOUT"), "{error}");
}

#[test]
fn bad_variables_are_named() {
    let (_held, port) = occupied_port();
    for (variables, expected) in [
        ("RANK=0 WORLD_SIZE=2 POLYRAIL_SECRET=", "set POLYRAIL_SECRET"),
        ("WORLD_SIZE=2", "RANK is not set"),
        ("RANK=-1 WORLD_SIZE=2", "RANK is \"-1\""),
        ("RANK=2 WORLD_SIZE=2", "no rank 2 among 2"),
        ("RANK=0 WORLD_SIZE=99999999999", "at most"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=tcp://localhost:1", "MASTER_ADDR is \"tcp://localhost:1\""),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=node[0-3]", "one host name"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost:http", "one host name"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost:1", "MASTER_ADDR names another port"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost:70000 MASTER_PORT=", "the port in MASTER_ADDR is 70000"),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=0", "MASTER_PORT is 0"),
        ("RANK=0 WORLD_SIZE=2 POLYRAIL_MASTER_PORT=70000", "POLYRAIL_MASTER_PORT is 70000"),
    ] {
        let error = refusal(port, variables);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn master_addr_may_include_the_port() {
    let port = free_port();
    let root = start(port, &format!("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1:{port} MASTER_PORT="));
    let other = join(port, &format!("RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1:{port}"));
    assert!(gather(vec![root.join().unwrap().unwrap(), other]).iter().all(Result::is_ok));
    for (text, host, port) in [("[::1]:7", "::1", Some(7)), ("::1", "::1", None), ("fe80::1%lo", "fe80::1%lo", None)] {
        assert_eq!(parse_master_address(text), Ok((host.into(), port)));
    }
}

#[test]
fn host_name_that_resolves_to_loopback_here_is_still_reachable_from_other_hosts() {
    let listens_on_loopback = |host: &str| {
        let resolved = vec![([127, 0, 1, 1], 29500).into()];
        listen::list_bind_addresses(&Venue { host: host.into(), port: 29500 }, resolved)[0].ip().is_loopback()
    };
    assert_eq!(
        ["node0", "127.0.1.1", "localhost", "Localhost.localdomain"].map(listens_on_loopback),
        [false, true, true, true]
    );
}

#[test]
fn the_venue_avoids_torchruns_port_and_stays_on_loopback_for_one_host() {
    let venue = |port, variables| {
        let (environment, settings) = configure(port, variables);
        Venue::read(&environment, &settings, Place { rank: 0, size: 2 }).unwrap()
    };
    assert_eq!(venue(29500, "").port, 29500);
    assert_eq!(venue(29500, "TORCHELASTIC_RUN_ID=a").port, 30734);
    assert_eq!(venue(65535, "TORCHELASTIC_RUN_ID=a").port, 64301);
    assert_eq!(venue(29500, "TORCHELASTIC_RUN_ID=a POLYRAIL_MASTER_PORT=7000").port, 7000);
    assert_eq!(venue(29500, "MASTER_ADDR=[::1]").host, "::1");
    assert_eq!(venue(29500, "MASTER_ADDR=node1 LOCAL_WORLD_SIZE=2").host, "127.0.0.1");
    for host in ["localhost", "127.0.0.1"] {
        assert!(listen::bind(&Venue { host: host.into(), port: 0 }).unwrap().local_addr().unwrap().ip().is_loopback());
    }
}
