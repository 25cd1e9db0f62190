//! `gpu-remap exec`: the plugin's mapping, made from inside the task.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use clap::{Args, ValueHint};
use gres_mapper::mapping::{Outcome, Start};
use gres_mapper::slurm::Binding;
use gres_mapper::slurm::inference::Process;
use gres_mapper::{Error, Request};
use node_probe::{Probe, affinity};

use super::{WORDS, WORDS_IN_FULL};
use crate::machine::NO_GPU;
use crate::output::warn;
use crate::{process, rendezvous, sigpipe};

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Exec {
    #[arg(long, value_name = "WORD,...", default_value = "repair", help = WORDS, long_help = WORDS_IN_FULL)]
    pub remap: Request,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub program: Vec<OsString>,
}

pub fn run(options: &Exec, probe: &Probe) -> ExitCode {
    let mut command = Command::new(&options.program[0]);
    command.args(&options.program[1..]);
    let process = process::current();
    let outcome = match map(&process, options.remap, probe) {
        Ok(outcome) => outcome,
        Err(error) => Outcome::new(options.remap, &process.env, Err(error)),
    };
    let start = match outcome {
        Outcome::Start(start) => start,
        Outcome::Fail(reason) => {
            warn(&reason);
            return ExitCode::FAILURE;
        }
    };
    if let Some(Err(error)) = start.affinity.as_ref().map(affinity::bind) {
        warn(&error.to_string());
        if options.remap.strict {
            return ExitCode::FAILURE;
        }
    }
    if !start.warnings.is_empty() {
        let say = || start.warnings.iter().for_each(|warning| warn(warning));
        rendezvous::say_once(&process.env, process.local_size(), &start.warnings, say);
    }
    if let Some(report) = start.report {
        match (process.env.get("SLURM_PROCID"), process.worker) {
            (Some(task), None) => warn(&format!("task {task}: {report}")),
            _ => warn(&format!("task {}: {report}", process.local_rank())),
        }
    }
    for change in start.changes {
        match change.value {
            Some(value) => command.env(change.name, value),
            None => command.env_remove(change.name),
        };
    }
    sigpipe::pass_on(&mut command);
    let error = command.exec();
    warn(&format!(
        "cannot run {}: {error}",
        options.program[0].to_string_lossy()
    ));
    ExitCode::from(if error.kind() == ErrorKind::NotFound {
        127
    } else {
        126
    })
}

fn map(process: &Process, request: Request, probe: &Probe) -> Result<Outcome, Error> {
    let is_done = process
        .own_record()
        .is_some_and(|record| record.request == request);
    if is_done || !request.mode.maps() {
        return Ok(Outcome::Start(Start::unmapped(&process.env)));
    }
    let mut here = process::node_view_in_reach(probe, process)?;
    if here.node.gpus.is_empty() {
        if process.slurm.is_none() || process.env.get("SLURM_GPUS_ON_NODE").is_some() {
            return Err(Error::new(gres_mapper::ErrorKind::Driver, NO_GPU));
        }
        if !request.torch {
            return Ok(Outcome::Start(Start::unmapped(&process.env)));
        }
    }
    if request.cpus || request.verbose {
        process::add_cpus(probe, process, &mut here);
    }
    if request.torch {
        here.first_node = slurm_conf::first_node(&process.env);
    }
    if request.needs_topology() || Binding::of_task(&process.env) == Binding::Closest {
        probe.add_topology(&mut here.node);
    }
    if request.nic {
        here.node.ports = probe.ports();
    }
    process.map(&here, request)
}
