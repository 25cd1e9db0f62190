//! The `gpu-remap` command.

#![deny(unsafe_code)]

mod args;
mod check;
mod cpu_bind;
mod doctor;
mod elf;
mod exec;
mod explain;
mod finding;
mod inventory;
mod launcher;
mod machine;
mod manual;
mod output;
mod process;
mod rendezvous;
mod runtime;
mod show;
#[allow(unsafe_code)]
mod sigpipe;
mod snapshot;
mod tree;

use std::process::ExitCode;

use clap::Parser;

use args::{Arguments, Exec, Verb};

/// Why a verb could not do its job.
enum Failure {
    /// Something is wrong with the machine or the job: exit 1.
    Found(String),
    /// Something is wrong with the arguments, or a file that they name: exit 2.
    Usage(String),
}

impl From<gres_mapper::Error> for Failure {
    fn from(error: gres_mapper::Error) -> Self {
        Self::Found(error.to_string())
    }
}

/// Whether all is fine, or why the verb cannot say.
type Verdict = Result<bool, Failure>;

fn main() -> ExitCode {
    let verdict = match Exec::in_usual_form().map_or_else(|| Arguments::parse().verb, Verb::Exec) {
        Verb::Exec(options) => return exec::run(&options),
        Verb::Show(options) => show::run(&options),
        Verb::Explain(options) => explain::run(&options),
        Verb::Check(options) => check::run(&options),
        Verb::Snapshot(options) => snapshot::run(&options),
        Verb::Doctor(options) => doctor::run(&options),
        Verb::Completions { shell } => manual::completions(shell),
        Verb::Man { folder } => manual::pages(&folder),
    };
    let (code, message) = match verdict {
        Ok(fine) => return ExitCode::from(u8::from(!fine)),
        Err(Failure::Found(message)) => (1, message),
        Err(Failure::Usage(message)) => (2, message),
    };
    output::warn(&message);
    ExitCode::from(code)
}
