//! The `gpu-remap` command. It gathers facts and prints or applies results; `gres-mapper` decides.

#![deny(unsafe_code)]

mod claims;
mod commands;
mod elf;
mod inventory;
mod machine;
mod nvml;
mod output;
mod process;
mod rendezvous;
#[allow(unsafe_code)]
mod runtimes;
mod script;
#[allow(unsafe_code)]
mod sigpipe;
mod subprocess;
mod verdict;

use std::process::ExitCode;

use node_probe::Probe;

fn main() -> ExitCode {
    commands::Arguments::read().run(&Probe::default())
}
