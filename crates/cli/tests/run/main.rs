//! Jobs under `polyrail run` and other launchers: their output, status and signals, and what they leave behind.

mod arguments;
mod children;
mod cpus;
mod failure;
mod harness;
mod output;
mod signals;
mod startup;
mod warnings;
