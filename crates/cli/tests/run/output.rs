//! Standard input and output.

use std::fs::File;
use std::io::{Read, Write};

use crate::harness::{Launcher, POLYRAIL, command, run, shell};

#[test]
fn only_rank_0_gets_the_input() {
    let mut launcher = shell("-n 3", r#"echo "$PMI_RANK/$PMI_SIZE:$(cat)""#);
    launcher.0.stdin.take().unwrap().write_all(b"typed").unwrap();
    assert_eq!(launcher.finish().expect(0, "").sorted_lines(), ["0/3:typed", "1/3:", "2/3:"]);
}

#[test]
fn lines_written_in_pieces_stay_whole() {
    let script = "for n in {1..300}; do for piece in {1..20}; do printf $PMI_RANK; done; echo; done; echo end >&2";
    let finished = shell("-n 4", script).finish().expect(0, "end\nend\nend\nend\n");
    let expected = (0..4).flat_map(|rank| vec![rank.to_string().repeat(20); 300]);
    assert!(finished.sorted_lines().into_iter().eq(expected));
}

#[test]
fn binary_output_passes_unchanged() {
    assert!(run("-n 1", &["cat", POLYRAIL]).expect(0, "").stdout == std::fs::read(POLYRAIL).unwrap());
}

#[test]
fn an_endless_line_is_not_hoarded_and_a_closed_output_ends_the_job() {
    let mut launcher = shell("-n 2", "exec cat /dev/zero");
    launcher.0.stdout.take().unwrap().read_exact(&mut vec![0; 8 << 20]).unwrap();
    launcher.finish().expect(141, "SIGPIPE");
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    Launcher::start(command("-n 1", &["echo", "result"]).stdout(full)).finish().expect(1, "No space left");
}

#[test]
fn progress_bar_appears_before_its_line_ends() {
    let mut launcher = shell("-n 1", r"for text in '10%\r' '20%' '\r30%'; do printf %b $text; read; done");
    for expected in ["10%\r", "20%", "\r30%"] {
        let mut received = vec![0; expected.len()];
        launcher.0.stdout.as_mut().unwrap().read_exact(&mut received).unwrap();
        assert_eq!(received, expected.as_bytes());
        launcher.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }
    launcher.finish().expect(0, "");
}

#[test]
fn lines_that_end_in_crlf_stay_whole() {
    let script = r"printf '%s\r\n' $PMI_RANK; for n in {1..300}; do printf '%s\r' $PMI_RANK; printf '\n'; done";
    let finished = shell("-n 4", script).finish().expect(0, "");
    assert!(finished.sorted_lines().into_iter().eq((0..4).flat_map(|rank| vec![rank.to_string(); 301])));
}
