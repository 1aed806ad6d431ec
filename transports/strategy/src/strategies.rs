//! The policies that order and pack a backlog.

use std::sync::Arc;

use enum_dispatch::enum_dispatch;
use polyrail_link::settings::StrategyName;
use polyrail_link::unwind::catch_panic;

/// A message that waits for a rail.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Queued {
    /// The receiver's rank in the world.
    pub peer: usize,
    /// The priority that the sender gave it.
    pub priority: i32,
    /// The bytes that wait: a frame, or the rest of a large message.
    pub len: usize,
}

/// Decides what leaves a backlog first, and how much is packed together.
///
/// No strategy can break the order of matching: a message never passes an older one with its tag or its priority.
/// The methods run under the engine's lock, and must not call polyrail. If one panics, the panic is logged, and the
/// answer of the default `priority` strategy is used for that call.
#[enum_dispatch]
pub trait Strategy: Send + Sync {
    /// Messages of higher urgency leave first, and those of equal urgency in the order sent.
    fn urgency(&self, message: Queued) -> i32;

    /// The largest packet to build for a rail that prefers `preferred` bytes, and takes no more. 0 packs nothing.
    fn packet_size(&self, preferred: usize) -> usize {
        preferred
    }
}

/// The strategy of a job.
#[enum_dispatch(Strategy)]
#[derive(Clone)]
pub enum Strategies {
    /// One message at a time, in the order sent.
    Fifo(Fifo),
    /// In the order sent, packed.
    Aggregate(Aggregate),
    /// Most urgent first, packed.
    Priority(Priority),
    /// The program's own.
    Custom(Arc<dyn Strategy>),
}

impl Strategies {
    /// The built-in strategy of that name.
    pub fn named(name: StrategyName) -> Self {
        match name {
            StrategyName::Fifo => Fifo.into(),
            StrategyName::Aggregate => Aggregate.into(),
            _ => Priority.into(),
        }
    }
}

#[derive(Clone)]
pub struct Fifo;

impl Strategy for Fifo {
    #[inline]
    fn urgency(&self, _: Queued) -> i32 {
        0
    }

    fn packet_size(&self, _: usize) -> usize {
        0
    }
}

#[derive(Clone)]
pub struct Aggregate;

impl Strategy for Aggregate {
    #[inline]
    fn urgency(&self, _: Queued) -> i32 {
        0
    }
}

#[derive(Clone)]
pub struct Priority;

impl Strategy for Priority {
    #[inline]
    fn urgency(&self, message: Queued) -> i32 {
        message.priority
    }
}

/// The engine is in the middle of a change when it asks, so a panic must not unwind into it.
impl Strategy for Arc<dyn Strategy> {
    fn urgency(&self, message: Queued) -> i32 {
        catch_panic(|| (**self).urgency(message)).unwrap_or_else(|cause| {
            polyrail_link::log!(ERROR, cause, "Strategy::urgency panicked, so the message keeps its own priority");
            message.priority
        })
    }

    fn packet_size(&self, preferred: usize) -> usize {
        catch_panic(|| (**self).packet_size(preferred)).unwrap_or_else(|cause| {
            polyrail_link::log!(
                ERROR,
                cause,
                preferred,
                "Strategy::packet_size panicked, so the preferred size is used"
            );
            preferred
        })
    }
}
