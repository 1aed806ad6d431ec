//! Ending an engine.

use std::time::{Duration, Instant};

use polyrail_link::settings::Progress;
use polyrail_link::{Link, Result};

use crate::Driver;
use crate::driver::Leader;

/// How long a failing rank tries to tell its peers, for the rails that would not notice.
const LAST_WORDS: Duration = Duration::from_millis(200);

impl<L: Link> Driver<L> {
    /// Lets what was posted finish, and closes the engine. The error names what never did.
    pub fn shut_down(&self) -> Result<()> {
        if self.with(|core| core.is_forked()) {
            return Ok(());
        }
        let deadline = self.shutdown_timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.wait_until(deadline, |inner| {
            !inner.core.has_tasks() && !inner.core.is_serving() && inner.callbacks_are_done()
        });
        self.stop_background();
        self.with(|core| core.is_open().then(|| core.begin_closing()));
        self.wait_until(deadline, |inner| inner.down || inner.core.has_closed());
        if self.with(|core| core.has_ended_all()) {
            self.close()
        } else {
            self.give_up("it shut down, and POLYRAIL_SHUTDOWN_TIMEOUT ran out before its operations had matched")
        }
    }

    /// Tells the peers that this rank has failed, and closes the engine at once.
    pub fn give_up(&self, cause: &str) -> Result<()> {
        let inner = self.lock();
        let is_down = inner.down;
        inner.unlock();
        if is_down {
            return Ok(());
        }
        self.stop_background();
        self.with(|core| core.begin_failing(cause));
        self.wait_until(Some(Instant::now() + LAST_WORDS), |inner| inner.core.has_flushed());
        self.close()
    }

    fn stop_background(&self) {
        let mut inner = self.lock();
        inner.mode = Progress::Manual;
        if inner.leader == Leader::Background {
            inner.leader = Leader::Nobody;
        }
        inner.pass_lead();
        let in_callback = inner.calling != 0;
        self.release(inner);
        self.background.stop(!in_callback);
    }

    fn close(&self) -> Result<()> {
        let mut inner = self.lock();
        let result = inner.core.close();
        inner.down = true;
        self.release(inner);
        self.hand_over(|_| {});
        result
    }
}
