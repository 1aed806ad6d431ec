//! The PMI-1 parser gives the same messages however the bytes arrive, and survives any of them.
//!
//! Run it with `cargo +nightly fuzz run pmi -- -max_len=20000`, which reaches past the limit on a line.

#![no_main]

use polyrail_bootstrap::pmi_wire::{Decoder, Message};

/// The messages, and whether the stream was refused after them.
fn decode(stream: &[u8], piece: usize) -> (Vec<Message>, bool) {
    let (mut decoder, mut messages) = (Decoder::default(), Vec::new());
    for bytes in stream.chunks(piece) {
        decoder.feed(bytes);
        loop {
            match decoder.take() {
                Ok(Some(message)) => messages.push(message),
                Ok(None) => break,
                Err(_) => return (messages, true),
            }
        }
    }
    (messages, false)
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (piece, stream) = input;
    let whole = decode(stream, usize::MAX);
    assert_eq!(whole, decode(stream, 1 + stream.len() / (usize::from(piece) + 1)));
    for message in whole.0 {
        assert!(!message.command().contains([' ', '\n']));
        assert!(message.is_success() || message.get("rc").is_some());
        // Errors quote the message, and go to a terminal.
        let quoted = message.parse::<usize>("size").err().map(|error| error.to_string()).unwrap_or_default();
        assert!(quoted.chars().count() < 300 && !quoted.contains(char::is_control) && !quoted.contains("value="));
    }
});
