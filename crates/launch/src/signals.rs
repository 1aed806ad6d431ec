//! The signals that a launcher passes on.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use libc::{SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGURG, SIGUSR1, SIGUSR2, SIGWINCH, SIGXCPU};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook::low_level::{emulate_default_handler, register};

use crate::witness::GroupWitness;

/// The signals that tell a job to end.
pub(crate) const TERMINATION: [i32; 5] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU];
/// The signals that tell a program of an event, and that it is expected to survive.
pub(crate) const NOTIFICATION: [i32; 5] = [SIGUSR1, SIGUSR2, SIGALRM, SIGURG, SIGWINCH];
pub(crate) const JOB_CONTROL: [i32; 2] = [SIGTSTP, SIGCONT];
/// `timeout` signals its child and then its process group, and schedulers signal one process after another. So a signal
/// for the launcher alone stays pending for this long, and merges with any repetition.
const MERGE_INTERVAL: Duration = Duration::from_millis(200);

/// How many launches of this process are catching signals.
static CATCHING: AtomicUsize = AtomicUsize::new(0);

/// Catches signals until it is dropped.
pub(crate) struct Signals {
    delivery: SignalDelivery<UnixStream, WithRawSiginfo>,
    witness: Option<GroupWitness>,
    pending: Vec<Caught>,
    started_rank_count: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Caught {
    pub(crate) signal: i32,
    /// Whether it was sent to the launcher's whole process group.
    is_for_group: bool,
    started_rank_count: usize,
    forward_time: Instant,
}

impl Caught {
    /// Whether those processes of `rank` that are in the launcher's process group have got it already.
    pub(crate) fn has_reached_group_of(&self, rank: usize) -> bool {
        self.is_for_group && rank < self.started_rank_count
    }
}

impl Signals {
    pub(crate) fn catch() -> io::Result<Self> {
        static INSTALLING: Mutex<()> = Mutex::new(());
        let _installing = INSTALLING.lock().unwrap_or_else(PoisonError::into_inner);
        let mut forwarded = [&TERMINATION[..], &NOTIFICATION, &JOB_CONTROL].concat();
        // What is ignored, as under nohup, stays so for the ranks too.
        forwarded.retain(|&signal| handler(signal) != libc::SIG_IGN);
        for &signal in forwarded.iter().filter(|&&signal| handler(signal) == libc::SIG_DFL) {
            // A handler stays installed, so between launches it must act as if there were none.
            let restore = move || {
                if CATCHING.load(Ordering::SeqCst) == 0 {
                    let _ = emulate_default_handler(signal);
                }
            };
            // SAFETY: an atomic load and the emulation are both async-signal-safe.
            unsafe { register(signal, restore) }?;
        }
        let (read, write) = UnixStream::pair()?;
        let delivery = SignalDelivery::with_pipe(read, write, WithRawSiginfo, forwarded)?;
        CATCHING.fetch_add(1, Ordering::SeqCst);
        Ok(Self { delivery, witness: GroupWitness::start(), pending: Vec::new(), started_rank_count: 0 })
    }

    /// Readable when there is something to take.
    pub(crate) fn socket(&self) -> &UnixStream {
        self.delivery.get_read()
    }

    /// Call it after each rank has started. That rank may have missed the signals that have come so far.
    pub(crate) fn record_rank_start(&mut self) {
        self.collect();
        self.started_rank_count += 1;
    }

    /// When `take` will next return a signal that has come already.
    pub(crate) fn get_forward_time(&self) -> Option<Instant> {
        self.pending.iter().map(|caught| caught.forward_time).min()
    }

    /// Returns the signals to forward now.
    pub(crate) fn take(&mut self) -> Vec<Caught> {
        self.collect();
        if !self.pending.is_empty() {
            let group_signals = GroupWitness::take_signals(&mut self.witness);
            // The launcher has got those too, and must not take them for new ones later.
            self.collect();
            self.pending.iter_mut().for_each(|caught| caught.is_for_group |= group_signals.contains(caught.signal));
        }
        let now = Instant::now();
        self.pending.extract_if(.., |caught| caught.is_for_group || caught.forward_time <= now).collect()
    }

    /// Stops this process, as SIGTSTP would have, unless SIGCONT has come since.
    pub(crate) fn stop_launcher(&mut self) {
        self.collect();
        if !self.pending.iter().any(|caught| caught.signal == SIGCONT) {
            let _ = emulate_default_handler(SIGTSTP);
        }
    }

    fn collect(&mut self) {
        let mut arrivals: Vec<_> = self.delivery.pending().collect();
        // The order of arrival is lost. SIGCONT counts as the later, since a job that stays stopped would hang.
        arrivals.sort_by_key(|info| info.si_signo == SIGCONT);
        for libc::siginfo_t { si_signo: signal, si_code, .. } in arrivals {
            if JOB_CONTROL.contains(&signal) {
                self.pending.retain(|caught| caught.signal == signal || !JOB_CONTROL.contains(&caught.signal));
            }
            // These come from the terminal, which is known even without a witness.
            let is_for_group = si_code == libc::SI_KERNEL && [SIGINT, SIGQUIT, SIGTSTP, SIGWINCH].contains(&signal);
            if self.pending.iter().all(|caught| caught.signal != signal) {
                let (started_rank_count, forward_time) = (self.started_rank_count, Instant::now() + MERGE_INTERVAL);
                self.pending.push(Caught { signal, is_for_group, started_rank_count, forward_time });
            }
        }
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        CATCHING.fetch_sub(1, Ordering::SeqCst);
    }
}

fn handler(signal: i32) -> libc::sighandler_t {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: without a new action the call only fills in the old one, and zeroes are a valid one.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction
    }
}
