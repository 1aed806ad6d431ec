//! Running the command, and running a test's own body as the ranks of a job.

use std::process::Command;

use polyrail::Result;

pub(crate) const POLYRAIL: &str = env!("CARGO_BIN_EXE_polyrail");
/// In the environment of a process that is a rank of a test.
const AS_RANK: &str = "TEST_IS_RANK";
const FINISHED: &str = "the rank has finished";

/// How a command ended, with its standard output followed by its standard error.
pub(crate) struct Ended {
    code: Option<i32>,
    pub(crate) text: String,
}

impl Ended {
    #[track_caller]
    pub(crate) fn with_code(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.text);
        self
    }

    #[track_caller]
    pub(crate) fn saying(self, expected: &str) -> Self {
        assert!(self.text.contains(expected), "{expected:?} is missing from:\n{}", self.text);
        self
    }

    #[track_caller]
    pub(crate) fn with_finished_ranks(self, count: usize) -> Self {
        assert_eq!(self.text.matches(FINISHED).count(), count, "{}", self.text);
        self
    }
}

/// Runs `polyrail` with these settings and no others. At the deadline it is killed, and takes its ranks with it.
pub(crate) fn polyrail(variables: &[(&str, &str)], args: &[&str]) -> Ended {
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", "120", POLYRAIL]).args(args);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("POLYRAIL_")) {
        command.env_remove(name);
    }
    let output = command.envs(variables.iter().copied()).output().unwrap();
    Ended { code: output.status.code(), text: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into() }
}

/// Runs the calling test again as `ranks` processes on shm and then on tcp, and gives `check` each job's end. In those
/// processes it runs `body` instead. The other ranks go on when one fails.
pub(crate) fn as_ranks(ranks: usize, body: impl FnOnce() -> Result<()>, check: impl Fn(Ended) -> Ended) {
    if std::env::var_os(AS_RANK).is_some() {
        body().unwrap();
        return println!("{FINISHED}");
    }
    let (program, thread, ranks) = (std::env::current_exe().unwrap(), std::thread::current(), ranks.to_string());
    let (program, test) = (program.to_str().unwrap(), thread.name().unwrap());
    for transport in ["shm", "tcp"] {
        println!("on {transport}");
        let args = ["run", "--keep-going", "-n", &ranks, program, "--exact", "--nocapture", test];
        check(polyrail(&[("POLYRAIL_TRANSPORT", transport), (AS_RANK, "1")], &args));
    }
}

/// This rank, before it has joined the job.
pub(crate) fn launched_rank() -> usize {
    std::env::var("PMI_RANK").unwrap().parse().unwrap()
}
