//! MPI as the whole process shares it: who initialises it, who may call it, and when it ends.

use std::ffi::{c_int, c_void};
use std::sync::{Barrier, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::time::Duration;
use std::{process, ptr, thread};

use mpi::traits::Communicator;
use mpi::{Threading, environment, ffi};
use polyrail_fabric::{LibraryDescriptors, set_close_on_exec};
use polyrail_link::failure::{wait_for_failed_peer, wait_for_output_to_drain};
use polyrail_link::foreign::{Backoff, keeping_signal_handlers};
use polyrail_link::settings::{Progress, StartDeadline};
use polyrail_link::signals::with_signals_blocked;
use polyrail_link::{Error, Nap, Result};

use crate::calls::{Calls, Comm, checked};
use crate::confine::without_idle_listeners;
use crate::traffic::Traffic;

/// How long a program's own `MPI_Finalize` is held up for the peers of rails that closed without their answer.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Every call into MPI holds this lock, so `MPI_THREAD_SERIALIZED` serves any number of polyrail instances.
static LIBRARY: Mutex<Library> = Mutex::new(Library { phase: Phase::Untouched, open_rails: 0, lingering: Vec::new() });

struct Library {
    phase: Phase,
    open_rails: usize,
    /// Closed rails whose peers have yet to answer.
    lingering: Vec<Traffic>,
}

#[derive(Clone, Copy)]
enum Phase {
    Untouched,
    /// polyrail initialised MPI, and is its only caller.
    Ours,
    /// The program initialised MPI, at this level.
    Adopted(Threading),
    Ended(&'static str),
}

/// One thread's turn inside MPI. Nothing that waits for another rank may hold it.
pub(crate) struct Turn {
    pub(crate) calls: Calls,
    library: MutexGuard<'static, Library>,
}

fn lock() -> MutexGuard<'static, Library> {
    LIBRARY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The name and version of the MPI library. It does not initialise MPI.
pub(crate) fn description() -> String {
    let text = environment::library_version().unwrap_or_default();
    text.split([',', '\n', '\0']).next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}

pub(crate) fn is_open_mpi() -> bool {
    description().starts_with("Open MPI")
}

/// Whether MPI has been initialised, by anyone, and not yet finalised. It is false in a forked child of a rank.
pub fn is_running() -> bool {
    !is_forked_child() && environment::is_initialized() && !environment::is_finalized()
}

/// Waits for this thread's turn, or says why it may not call MPI.
#[inline]
pub(crate) fn enter() -> Result<Turn> {
    let library = lock();
    match library.phase {
        Phase::Ours => {}
        Phase::Adopted(level) if level >= Threading::Serialized || is_main_thread() => {}
        Phase::Adopted(level) => {
            let level = name_of(level);
            return Err(Error::transport(format!("with {level}, only the thread that initialised MPI may call it")));
        }
        Phase::Untouched => return Err(Error::transport("MPI is not initialised")),
        Phase::Ended(cause) => return Err(Error::transport(cause)),
    }
    // SAFETY: MPI is running, this thread is allowed in, and the turn holds the lock.
    Ok(Turn { calls: unsafe { Calls::assume() }, library })
}

/// Takes turns until `step` returns true, and sleeps between them. Returns false if `patience` runs out first.
pub(crate) fn wait(patience: Duration, mut step: impl FnMut(&mut Turn) -> Result<bool>) -> Result<bool> {
    let (deadline, mut backoff) = (StartDeadline::after(patience), Backoff::default());
    loop {
        let mut turn = enter()?;
        turn.serve_lingering();
        if step(&mut turn)? {
            return Ok(true);
        }
        drop(turn);
        if deadline.begin_wait().is_none() {
            return Ok(false);
        }
        if let Nap::AtMost(nap) = backoff.nap() {
            thread::sleep(nap);
        }
    }
}

impl Turn {
    pub(crate) fn rail_opened(&mut self) {
        self.library.open_rails += 1;
    }

    /// Keeps answering the peers of closed rails, so that none of them waits on this rank for ever.
    #[inline]
    pub(crate) fn serve_lingering(&mut self) {
        if !self.library.lingering.is_empty() {
            // After an error nothing more can be done for them.
            self.library.lingering.retain_mut(|traffic| !traffic.wind_down(&self.calls).unwrap_or(true));
        }
    }
}

/// Notes that a rail has closed, and takes over what it could not finish.
pub(crate) fn rail_closed(unfinished: Option<Traffic>) {
    let mut library = lock();
    library.open_rails -= 1;
    library.lingering.extend(unfinished);
}

/// Whether the thread level allows this kind of progress, and MPI can still be used. It does not initialise MPI.
pub(crate) fn allows(progress: Progress) -> Result<()> {
    let mut library = lock();
    notice_program(&mut library)?;
    match library.phase {
        Phase::Ended(cause) => Err(Error::transport(cause)),
        Phase::Adopted(level) if level < Threading::Multiple && progress != Progress::Manual => {
            Err(Error::config(format!(
                "the program initialised MPI with {}, but polyrail's progress thread needs MPI_THREAD_MULTIPLE: ask \
                 MPI_Init_thread for that, or set POLYRAIL_PROGRESS=manual",
                name_of(level)
            )))
        }
        _ => Ok(()),
    }
}

/// Initialises MPI, unless the program or an earlier instance has.
pub(crate) fn start() -> Result<()> {
    OWNER.get_or_init(process::id);
    if is_forked_child() {
        return Err(Error::transport("a forked child of a rank cannot use MPI"));
    }
    let mut library = lock();
    notice_program(&mut library)?;
    if let Phase::Untouched = library.phase {
        library.phase = Phase::Ended("MPI could not be initialised, and allows no second attempt");
        initialise()?;
        library.phase = Phase::Ours;
    }
    Ok(())
}

/// Finds out whether the program has initialised MPI, and if so arranges to hear of its `MPI_Finalize`.
fn notice_program(library: &mut Library) -> Result<()> {
    const FINALISED: Phase = Phase::Ended("the program has finalised MPI; shut polyrail down before that");

    extern "C" fn finalising(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
        if !is_forked_child() {
            settle(LAST_WORDS);
            lock().phase = FINALISED;
        }
        ffi::MPI_SUCCESS as c_int
    }

    if !matches!(library.phase, Phase::Untouched) || !environment::is_initialized() {
        return Ok(());
    }
    if environment::is_finalized() {
        library.phase = FINALISED;
        return Ok(());
    }
    let level = environment::threading_support();
    if level < Threading::Serialized && !is_main_thread() {
        let level = name_of(level);
        return Err(Error::config(format!("with {level}, start polyrail on the thread that initialised MPI")));
    }
    let mut key = 0;
    // SAFETY: MPI is running and allows this thread. It deletes this communicator's attributes first as it finalises.
    unsafe {
        checked!(MPI_Comm_create_keyval(Some(not_copied), Some(finalising), &mut key, ptr::null_mut()))?;
        checked!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut()))?;
    }
    library.phase = Phase::Adopted(level);
    Ok(())
}

unsafe extern "C" fn not_copied(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes a place for the answer.
    unsafe { *copied = 0 };
    ffi::MPI_SUCCESS as c_int
}

/// The process in which polyrail first used MPI.
static OWNER: OnceLock<u32> = OnceLock::new();
/// Recognises the descriptors of an MPI library that polyrail initialised.
static DESCRIPTORS: OnceLock<LibraryDescriptors> = OnceLock::new();
/// Where the exiting thread meets MPI's main thread: once to ask it to finalise, and once when it has.
static FAREWELL: Barrier = Barrier::new(2);

/// A forked child shares MPI's connections with its parent, and may have inherited the lock in a locked state.
pub(crate) fn is_forked_child() -> bool {
    OWNER.get().is_some_and(|&owner| owner != process::id())
}

/// The descriptors of an MPI library that the program initialised are the program's, so none is recognised then.
pub(crate) fn get_descriptors() -> LibraryDescriptors {
    DESCRIPTORS.get().cloned().unwrap_or_default()
}

unsafe extern "C" {
    /// Like `atexit`, but the handler learns the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// MPI starts once in a process and must end on the thread that started it, which the caller's might not outlive. So a
/// thread of its own starts it, and sleeps until the process exits.
fn initialise() -> Result<()> {
    let (report, started) = mpsc::channel();
    let main_thread = move || {
        let _ = report.send(initialise_here());
        FAREWELL.wait();
        // SAFETY: this thread initialised MPI, and the exiting thread has shut everyone else out.
        if let Err(error) = unsafe { checked!(MPI_Finalize()) } {
            polyrail_link::log!(WARN, %error, "MPI did not end cleanly");
        }
        FAREWELL.wait();
    };
    // The threads that MPI starts inherit this one's signal mask.
    let spawn = || thread::Builder::new().name("polyrail-mpi".into()).spawn(main_thread);
    with_signals_blocked(spawn).map_err(Error::transport)?;
    started.recv().map_err(Error::transport)??;
    // SAFETY: the handler is a plain function that ignores its argument.
    match unsafe { on_exit(exiting, ptr::null_mut()) } {
        0 => Ok(()),
        _ => Err(Error::transport("there is no room for the exit handler that finalises MPI")),
    }
}

fn initialise_here() -> Result<()> {
    let mut granted = 0;
    // SAFETY: MPI is not initialised, and null stands for no arguments.
    let init = || unsafe {
        checked!(MPI_Init_thread(ptr::null_mut(), ptr::null_mut(), ffi::RSMPI_THREAD_SERIALIZED, &mut granted))
    };
    let init = || LibraryDescriptors::capture(|| without_idle_listeners(init));
    let user_wants_handlers = std::env::var_os("OMPI_MCA_opal_signal").is_some();
    let (outcome, descriptors) = if user_wants_handlers { init() } else { keeping_signal_handlers(init) };
    outcome?;
    DESCRIPTORS.get_or_init(|| descriptors);
    // MPICH keeps its connection to the launcher on this inherited descriptor.
    std::env::var("PMI_FD").into_iter().flat_map(|number| number.parse()).for_each(set_close_on_exec);
    let level = Threading::from(granted);
    if level < Threading::Serialized {
        return Err(Error::config(format!(
            "{} grants only {}: initialise MPI in the program, set POLYRAIL_PROGRESS=manual and stay on that thread",
            description(),
            name_of(level)
        )));
    }
    // SAFETY: MPI has just started on this thread, and the lock keeps others out.
    unsafe { Calls::assume() }.return_errors(Comm::world())
}

/// `MPI_Finalize` waits for every rank. A rank that fails, or never shut down, leaves without it, and so has mpiexec
/// end the ranks that might wait for it.
extern "C" fn exiting(status: c_int, _: *mut c_void) {
    if is_forked_child() {
        return;
    }
    let orderly = status == 0 && lock().open_rails == 0;
    if orderly {
        settle(Duration::MAX);
    }
    // Threads that are still running must stay out of a library whose destructors are about to run.
    lock().phase = Phase::Ended("the process is exiting");
    if orderly && is_running() {
        FAREWELL.wait();
        FAREWELL.wait();
    } else if status != 0 && is_running() && mpi::topology::SimpleCommunicator::world().size() > 1 {
        set_job_status(status);
    }
}

/// Makes mpiexec exit with `status`, unless another rank has failed first.
fn set_job_status(status: c_int) {
    wait_for_failed_peer();
    // Open MPI takes the rank's exit status. Hydra mixes it with those of the ranks that it kills.
    if !is_open_mpi() {
        wait_for_output_to_drain();
        // SAFETY: MPI is running, and every other thread is shut out of it.
        unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, status) };
    }
}

/// Waits for the peers of closed rails to answer.
fn settle(patience: Duration) {
    // An error means that MPI cannot be called, and then there is nothing to wait for.
    let _ = wait(patience, |turn| Ok(turn.library.lingering.is_empty()));
}

fn is_main_thread() -> bool {
    let mut flag = 0;
    // SAFETY: any thread may make this call, at any thread level.
    unsafe { checked!(MPI_Is_thread_main(&mut flag)).is_ok() && flag != 0 }
}

fn name_of(level: Threading) -> String {
    format!("MPI_THREAD_{level:?}").to_uppercase()
}
