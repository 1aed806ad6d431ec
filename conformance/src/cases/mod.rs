//! The cases, a file for each topic.

use crate::case::Case;

mod abandon;
mod active;
mod any_source;
mod buffers;
mod cancel;
mod collective;
mod failure;
mod flow;
mod foreign;
mod handles;
mod isolation;
mod messages;
mod one_sided;
mod order;
mod probes;
mod progress;
mod regions;
mod registration;
mod requests;
mod scopes;
mod shutdown;
mod sizes;
mod soak;
mod threads;
mod timeouts;

pub(crate) fn all() -> Vec<Case> {
    let mut all = Vec::new();
    all.extend(messages::cases());
    all.extend(order::cases());
    all.extend(sizes::cases());
    all.extend(buffers::cases());
    all.extend(probes::cases());
    all.extend(requests::cases());
    all.extend(cancel::cases());
    all.extend(timeouts::cases());
    all.extend(active::cases());
    all.extend(abandon::cases());
    all.extend(scopes::cases());
    all.extend(threads::cases());
    all.extend(progress::cases());
    all.extend(flow::cases());
    all.extend(one_sided::cases());
    all.extend(regions::cases());
    all.extend(collective::cases());
    all.extend(shutdown::cases());
    all.extend(failure::cases());
    all.extend(any_source::cases());
    all.extend(isolation::cases());
    all.extend(foreign::cases());
    all.extend(registration::cases());
    all.extend(handles::cases());
    all.extend(soak::cases());
    all
}
