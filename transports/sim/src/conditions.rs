//! What a simulated network is like.

use polyrail_link::Profile;

/// The limits and habits of a network. Times are in ticks of its clock.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Conditions {
    /// What the rails tell the engine.
    pub profile: Profile,
    /// Everything takes at least one tick, and at most this many.
    pub max_delay: u64,
    /// The frames, and the chunks, that may be on their way from one rank to another.
    pub window: usize,
    /// Whether memory can be exposed.
    pub tickets: bool,
    /// The share of transfers that are declined.
    pub declines: f64,
    /// Whether each poll moves the clock on. If not, only [`Network::tick`](crate::Network::tick) does.
    pub self_clocked: bool,
}

impl Conditions {
    /// Everything takes one tick, nothing is refused, and the test moves the clock: ticks count rounds.
    pub fn lockstep() -> Self {
        Self {
            profile: Profile::new(64 << 10),
            max_delay: 1,
            window: usize::MAX,
            tickets: false,
            declines: 0.0,
            self_clocked: false,
        }
    }

    /// A tight and erratic network, different for each seed.
    pub fn from_seed(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut profile = Profile::new(1024 << random.u32(..4));
        profile.eager_limit = random.usize(..profile.max_frame);
        profile.packet = if random.bool() { profile.max_frame } else { 0 };
        profile.max_chunk = random.usize(1000..20_000);
        profile.min_chunk = random.usize(500..=profile.max_chunk);
        profile.copies_on_cpu = random.bool();
        let (max_delay, window, tickets) = (1 << random.u32(..6), random.usize(1..8), random.bool());
        Self { profile, max_delay, window, tickets, declines: random.f64() / 3.0, self_clocked: true }
    }
}
