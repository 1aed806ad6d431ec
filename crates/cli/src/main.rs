//! The `polyrail` command.

mod bench;
mod conformance;
mod info;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Starts, inspects, times and tests polyrail jobs.
#[derive(Parser)]
#[command(name = "polyrail", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start local ranks of a program.
    Run(run::Run),
    /// Show the transports and the settings.
    Info(info::Info),
    /// Time workloads.
    Bench(bench::Bench),
    /// Check that a transport keeps every promise.
    Conformance(conformance::Conformance),
}

fn main() -> ExitCode {
    let mut command_line: Vec<_> = std::env::args_os().collect();
    let is_run = command_line.get(1).is_some_and(|command| command == "run");
    let further_programs = if is_run { run::split_off_programs(&mut command_line) } else { Vec::new() };
    let outcome = match Arguments::parse_from(command_line).command {
        Command::Run(run) => run.execute(further_programs),
        Command::Info(info) => info.execute(),
        Command::Bench(bench) => bench.execute(),
        Command::Conformance(conformance) => conformance.execute(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("polyrail: {error}");
        ExitCode::FAILURE
    })
}
