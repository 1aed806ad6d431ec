//! Starting a launcher, and reading what its job prints.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

pub(crate) const POLYRAIL: &str = env!("CARGO_BIN_EXE_polyrail");
pub(crate) const REPORT_PREFIX: &str = "report: ";
pub(crate) const DEADLINE: Duration = Duration::from_secs(60);

/// A launcher that is killed, and so fails its test, if it outlasts the deadline.
pub(crate) struct Launcher(pub(crate) Child, Sender<()>);

pub(crate) struct Finished {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
}

impl Launcher {
    pub(crate) fn start(command: &mut Command) -> Self {
        let child = command.process_group(0).spawn().unwrap();
        let (group, (finished, watchdog)) = (Pid::from_child(&child), channel());
        // It also cleans up after a test that panics.
        std::thread::spawn(move || {
            watchdog.recv_timeout(DEADLINE).or_else(|_| kill_process_group(group, Signal::KILL))
        });
        Self(child, finished)
    }

    /// Waits for the next `count` reports of the ranks, and returns them sorted.
    pub(crate) fn read_reports(&mut self, count: usize) -> Vec<String> {
        let lines = BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).lines();
        let mut reports: Vec<_> = lines.filter_map(|line| parse_report(&line.unwrap())).take(count).collect();
        assert_eq!(reports.len(), count, "{reports:?}");
        reports.sort();
        reports
    }

    pub(crate) fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.0), signal).unwrap();
    }

    /// Waits for the first `count` lines, and reads nothing past them.
    pub(crate) fn lines(&mut self, count: usize) -> Vec<String> {
        let lines = BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).lines().take(count);
        let lines: Vec<_> = lines.map(Result::unwrap).collect();
        assert_eq!(lines.len(), count);
        lines
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub(crate) fn finish(self) -> Finished {
        let output = self.0.wait_with_output().unwrap();
        let _ = self.1.send(());
        let stderr = String::from_utf8_lossy(&output.stderr).into();
        Finished { code: output.status.code(), stdout: output.stdout, stderr }
    }
}

impl Finished {
    #[track_caller]
    pub(crate) fn expect(self, code: i32, in_stderr: &str) -> Self {
        assert!(self.code == Some(code) && self.stderr.contains(in_stderr), "{:?}: {}", self.code, self.stderr);
        self
    }

    pub(crate) fn get_reports(&self) -> Vec<String> {
        let mut reports: Vec<_> = self.sorted_lines().into_iter().filter_map(parse_report).collect();
        reports.sort();
        reports
    }

    pub(crate) fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = str::from_utf8(&self.stdout).unwrap().lines().collect();
        lines.sort();
        lines
    }
}

pub(crate) fn piped(program: &str) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub(crate) fn command(options: &str, program: &[&str]) -> Command {
    let mut command = piped(POLYRAIL);
    command.arg("run").args(options.split_whitespace()).args(program);
    command
}

pub(crate) fn run(options: &str, program: &[&str]) -> Finished {
    Launcher::start(&mut command(options, program)).finish()
}

pub(crate) fn shell(options: &str, script: &str) -> Launcher {
    Launcher::start(&mut command(options, &["bash", "-c", script]))
}

/// A script, in which "$0" is the `polyrail` command.
pub(crate) fn around(script: &str) -> Launcher {
    Launcher::start(piped("bash").args(["-c", script, POLYRAIL]))
}

pub(crate) fn assert_gone(pids: &[String]) {
    for pid in pids.iter().flat_map(|line| line.split(' ')) {
        wait_until(&format!("process {pid} has exited"), || matches!(get_state(pid), None | Some('Z')));
    }
}

/// The letter that /proc gives for the state of a process.
pub(crate) fn get_state(pid: impl Display) -> Option<char> {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

#[track_caller]
pub(crate) fn wait_until(description: &str, condition: impl Fn() -> bool) {
    let start_time = Instant::now();
    while !condition() {
        assert!(start_time.elapsed() < DEADLINE, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Prints a line that `read_reports` can tell from the output of libtest and of the launcher.
pub(crate) fn print_report(text: impl Display) {
    // One write, since an mpiexec does not keep lines whole.
    std::io::stdout().write_all(format!("{REPORT_PREFIX}{text}\n").as_bytes()).unwrap();
}

fn parse_report(line: &str) -> Option<String> {
    Some(line.split_once(REPORT_PREFIX)?.1.trim_end().into())
}

/// In a process that a test started through `start_script`, runs `body` on the value of `ROLE` and exits.
pub(crate) fn run_if_child(body: impl FnOnce(&str)) {
    if let Ok(role) = std::env::var("ROLE") {
        body(&role);
        std::process::exit(0);
    }
}

/// Starts a bash script in which "$0" is the `polyrail` command, and "$@" runs the calling test again as `role`.
pub(crate) fn start_script(role: &str, script: &str) -> Launcher {
    let mut command = piped("bash");
    command.args(["-c", script, POLYRAIL]).arg(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    Launcher::start(command.env("ROLE", role))
}

/// Runs the command that follows it with only loopback, since an mpiexec listens on every interface.
pub(crate) const CONFINE: &str =
    r#"PATH=$PATH:/usr/sbin:/sbin exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' -"#;

/// For `polyrail run` and each installed `mpiexec`, a command for `start_script` that takes `-n N` and a program.
pub(crate) fn list_launchers() -> Vec<String> {
    let is_installed = |launcher: &&str| {
        let is_installed = Command::new(launcher.split(' ').next().unwrap()).arg("--version").output().is_ok();
        if !is_installed {
            println!("skipped, since it is not installed: {launcher}");
        }
        is_installed
    };
    let mpi_launchers = [
        "mpiexec.hydra -launcher fork -hosts localhost",
        "mpiexec.openmpi --allow-run-as-root --oversubscribe --mca odls_base_sigkill_timeout 0",
    ];
    let mpi_launchers = mpi_launchers.into_iter().filter(is_installed).map(|launcher| format!("{CONFINE} {launcher}"));
    [r#"exec "$0" run"#.into()].into_iter().chain(mpi_launchers).collect()
}
