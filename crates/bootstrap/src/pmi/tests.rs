use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use super::wire::{Decoder, MAX_LINE};
use super::*;

const GREETING: &str = "cmd=response_to_init rc=0\ncmd=maxes vallen_max=6\ncmd=my_kvsname kvsname=job\n";
const PATIENCE: Duration = Duration::from_secs(20);

/// Rank 0 of 2 gives six bytes to a server that has sent these `replies`. Also returns what the server was sent.
fn gather(replies: &str, hang_up: bool, timeout: Duration) -> (Result<Vec<Vec<u8>>>, String) {
    let (socket, mut server) = UnixStream::pair().unwrap();
    write!(server, "{GREETING}{replies}").unwrap();
    if hang_up {
        server.shutdown(Shutdown::Write).unwrap();
    }
    let client = Client::greet(Connection::new(socket), Place { rank: 0, size: 2 }, true, Deadline::after(PATIENCE));
    let gathered = client.unwrap().all_gather("k", b"abcdef", Deadline::after(timeout));
    (gathered, std::io::read_to_string(server).unwrap())
}

#[test]
fn values_travel_in_parts_within_the_servers_limit() {
    let replies =
        "cmd=put_result\ncmd=put_result\ncmd=barrier_out\ncmd=get_result value=mZ2hp\ncmd=get_result value=lag\n";
    let (gathered, sent) = gather(replies, true, PATIENCE);
    assert_eq!(gathered.unwrap(), [&b"abcdef"[..], b"ghij"]);
    assert!(sent.contains("key=k-0-0 value=mYWJj\ncmd=put kvsname=job key=k-0-1 value=lZGVm\ncmd=barrier_in\n"));
}

#[test]
fn a_failing_server_is_an_error() {
    let barrier = |rest: &str| format!("cmd=put_result\ncmd=put_result\ncmd=barrier_out{rest}\n");
    for (replies, expected) in [
        (String::new(), "the launcher is gone"),
        ("cmd=put_result rc=-1 msg=full\n".into(), "msg=full"),
        ("HTTP/1.1 400\n".into(), "HTTP"),
        ("x".repeat(MAX_LINE + 1), "exceeds"),
        (barrier(" rc=-1 exited=1"), "rank 1 has failed"),
        (barrier("\ncmd=get_result rc=-1"), "what rank 1 gave"),
        (barrier("\ncmd=get_result value=\u{e9}"), "damaged"),
    ] {
        let error = gather(&replies, true, PATIENCE).0.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let silence = gather("", false, Duration::from_millis(20)).0.unwrap_err();
    assert!(silence.to_string().contains("POLYRAIL_START_TIMEOUT"));
    let closed_during_get = gather(&barrier(""), true, PATIENCE).0.unwrap_err().to_string();
    assert!(closed_during_get.starts_with("the launcher is gone"), "{closed_during_get}");
}

#[test]
fn a_stale_descriptor_is_neither_written_nor_closed() {
    let (mut own, mut other) = UnixStream::pair().unwrap();
    let file = std::fs::File::open("/dev/null").unwrap();
    for number in [-1, i32::MAX, file.as_raw_fd(), own.as_raw_fd()] {
        assert!(Connection::inherit(number).is_err_and(|error| error.to_string().contains("unset PMI_FD")));
    }
    own.write_all(b"!").unwrap();
    let mut first = [0];
    other.read_exact(&mut first).unwrap();
    assert_eq!(&first, b"!");
}

#[test]
fn a_port_gives_the_place_and_is_not_private() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        write!(stream, "cmd=initack\ncmd=set size=3\ncmd=set rank=2\ncmd=set debug=0\n{GREETING}").unwrap();
        std::io::read_to_string(stream).unwrap()
    });
    let client = Client::connect(&[("PMI_PORT", &*address), ("PMI_ID", "7")].into_iter().collect(), PATIENCE).unwrap();
    assert_eq!((client.place(), client.is_private()), (Place { rank: 2, size: 3 }, false));
    drop(client);
    assert!(server.join().unwrap().starts_with("cmd=initack pmiid=7\ncmd=init "));
}

#[test]
fn messages_are_cut_at_newlines_and_never_show_their_value() {
    let mut decoder = Decoder::default();
    decoder.feed(b"cmd=put  keys=no key=a=b val");
    assert_eq!(decoder.take(), Ok(None));
    decoder.feed(b"ue=secret\n\n");
    let message = decoder.take().unwrap().unwrap();
    assert_eq!((message.command(), message.get("key"), message.get("value")), ("put", Some("a=b"), Some("secret")));
    assert!(!message.to_string().contains("secret"));
    assert_eq!(decoder.take().unwrap().unwrap().command(), "");
}
