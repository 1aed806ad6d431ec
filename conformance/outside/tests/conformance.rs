//! The suite on this transport, and the manual's excerpts of it.

use polyrail::Config;
use polyrail_conformance::Suite;
use polyrail_seqpacket::SeqPacket;

#[test]
fn passes_the_suite() {
    let suite = Suite::new().config(Config::default().transport("seqpacket"));
    let report = suite.builder(|builder| builder.transport(SeqPacket)).on_threads(3).unwrap();
    assert!(report.is_success(), "{:#?}", report.failed);
}

#[test]
fn the_manual_shows_code_that_is_compiled() {
    let sources = [include_str!("../src/connect.rs"), include_str!("../src/rail.rs"), include_str!("conformance.rs")];
    let manual = include_str!("../../../docs/writing-a-transport.md");
    let excerpts: Vec<_> = manual.split("```rust\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(!excerpts.is_empty());
    for excerpt in excerpts {
        assert!(sources.iter().any(|source| source.contains(excerpt)), "this is not in the crate:\n{excerpt}");
    }
}
