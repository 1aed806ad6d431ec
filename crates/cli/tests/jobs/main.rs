//! What only whole processes can show: killed ranks, sandboxes, settings from the environment, and the commands.

mod commands;
mod executors;
mod fork;
mod harness;
mod killed;
mod limits;
mod sandbox;
mod settings;
mod trace;
