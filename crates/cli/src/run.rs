//! `polyrail run`.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;
use polyrail::{Config, Result};

const RANK_COUNT_OPTIONS: [&str; 4] = ["-n", "--ranks", "-np", "--np"];

#[derive(clap::Args)]
#[command(after_help = "To start several programs as one job: polyrail run -n 1 ./server : -n 3 ./client")]
pub(crate) struct Run {
    /// Let the other ranks go on when one fails.
    #[arg(long)]
    keep_going: bool,
    /// Let every rank use all cores, instead of dividing them.
    #[arg(long)]
    no_bind: bool,
    #[command(flatten)]
    program: Program,
}

#[derive(Parser)]
struct Program {
    /// The number of ranks. `-np N` means the same.
    #[arg(short = 'n', long, alias = "np", value_name = "N", value_parser = |text: &str| text.trim().parse::<usize>())]
    ranks: usize,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Run {
    /// `further_programs` comes from [`split_off_programs`].
    pub(crate) fn execute(self, further_programs: Vec<Vec<OsString>>) -> Result<ExitCode> {
        let Program { ranks, command } = self.program;
        let mut launch = polyrail::launcher(&command[0], ranks, &Config::default().resolve()?)?.args(&command[1..]);
        for Program { ranks, command } in further_programs.into_iter().map(Program::parse_from) {
            launch = launch.add_program(&command[0], ranks).args(&command[1..]);
        }
        Ok(launch.keep_going(self.keep_going).bind(!self.no_bind).run()?.into())
    }
}

/// Handles the mpiexec syntax that clap lacks, in a `command_line` that starts with `polyrail run`: `-np`, and `:`.
///
/// Returns the words of each program after the first, from its colon on. A colon is an ordinary argument unless a rank
/// count follows it, and so is every colon after a `--` that precedes the program.
pub(crate) fn split_off_programs(command_line: &mut Vec<OsString>) -> Vec<Vec<OsString>> {
    let (mut starts, mut index) = (Vec::new(), 2);
    loop {
        while let Some(option) =
            command_line.get(index).and_then(|word| word.to_str()).filter(|word| word.starts_with('-'))
        {
            let (takes_value, ends_options) = (RANK_COUNT_OPTIONS.contains(&option), option == "--");
            if option.split('=').next() == Some("-np") {
                command_line[index] = format!("-{option}").into();
            }
            index = if ends_options { command_line.len() } else { index + 1 + usize::from(takes_value) };
        }
        let mut pairs = command_line.get(index..).unwrap_or_default().windows(2);
        let Some(offset) = pairs.position(|pair| pair[0] == ":" && is_rank_count_option(&pair[1])) else { break };
        starts.push(index + offset);
        index += offset + 1;
    }
    let mut programs: Vec<_> = starts.into_iter().rev().map(|start| command_line.split_off(start)).collect();
    programs.reverse();
    programs
}

/// True for `-n`, `-n2`, `--ranks=2` and the like.
fn is_rank_count_option(word: &OsString) -> bool {
    let name = word.to_str().map(|word| word.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '='));
    name.is_some_and(|name| RANK_COUNT_OPTIONS.contains(&name))
}
