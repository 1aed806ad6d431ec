//! Who drives an engine, and when.
//!
//! One *leader* at a time polls, and sleeps on the rails when they are idle. Other waiters *follow*: they sleep until
//! their operation ends or the lead passes to them. A background thread leads when nobody else has polled lately.

mod background;
mod callbacks;
mod driver;
mod future;
mod liveness;
mod lock;
mod manual;
mod platform;
mod shutdown;
mod sleep;
mod stall;
mod thread;
mod wait;

pub use driver::Driver;
pub use future::Waiter;
pub use platform::enable_bias;
pub use thread::spawn_thread;
pub use wait::Ran;
