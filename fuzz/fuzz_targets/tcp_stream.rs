//! The tcp rail delivers the same records however the bytes arrive, and holds at most one, whatever lengths they claim.
//!
//! Run it with `cargo +nightly fuzz run tcp_stream`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: ([u16; 4], &[u8])| {
    let (cuts, stream) = input;
    polyrail_tcp::check_stream(stream, &cuts);
});
