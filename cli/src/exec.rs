//! `gpu-remap exec`: the plugin's mapping, made from inside the task.

use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use gres_mapper::internal::{Binding, Outcome, Record, leftovers};
use gres_mapper::{Error, Mode, Request};
use node_probe::Probe;

use crate::args::Exec;
use crate::machine::NO_GPU;
use crate::output::warn;
use crate::process::Process;
use crate::{rendezvous, sigpipe};

pub fn run(options: &Exec) -> ExitCode {
    let mut command = Command::new(&options.program[0]);
    command.args(&options.program[1..]);
    let process = Process::new();
    let outcome = match options.remap.mode {
        Mode::Off => Outcome { changes: leftovers(&process.env), ..Outcome::default() },
        _ => map(&process, options.remap).unwrap_or_else(|error| Outcome::new(options.remap, &process.env, Err(error))),
    };
    if let Some(failure) = outcome.failure {
        warn(&failure);
        return ExitCode::FAILURE;
    }
    if !outcome.warnings.is_empty() {
        let say = || outcome.warnings.iter().for_each(|warning| warn(warning));
        rendezvous::say_once(&process.env, process.local_size(), &outcome.warnings, say);
    }
    if let Some(report) = outcome.report {
        let task = process.env.get("SLURM_PROCID").filter(|_| process.worker.is_none());
        warn(&format!("task {}: {report}", task.map_or(process.local_rank().to_string(), str::to_owned)));
    }
    for change in outcome.changes {
        match change.value {
            Some(value) => command.env(change.name, value),
            None => command.env_remove(change.name),
        };
    }
    sigpipe::pass_on(&mut command);
    let error = command.exec();
    warn(&format!("cannot run {}: {error}", options.program[0].to_string_lossy()));
    ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}

fn map(process: &Process, request: Request) -> Result<Outcome, Error> {
    if process.own_record().is_some_and(|record| record.request == request) {
        return Ok(Outcome::default());
    }
    let mut here = process.surroundings_in_reach()?;
    if here.node.gpus.is_empty() {
        let wants_none = process.slurm.is_some() && process.env.get("SLURM_GPUS_ON_NODE").is_none();
        return if wants_none {
            Ok(Outcome { changes: leftovers(&process.env), ..Outcome::default() })
        } else {
            Err(Error::new(NO_GPU))
        };
    }
    if request.needs_topology() || Binding::of_task(&process.env) == Binding::Closest {
        Probe::default().add_topology(&mut here.node);
    }
    if request.nic {
        here.node.ports = Probe::default().ports();
    }
    let (step, task) = process.as_task(&here)?;
    let mapping = gres_mapper::plan(&here.node, &step, request)?.map(&task)?;
    let mut outcome = Outcome::new(request, &task.env, Ok(mapping));
    if let Some(worker) = process.worker.filter(|_| outcome.failure.is_none()) {
        let mut mapped = task.env;
        mapped.apply(&outcome.changes);
        if let Some(mut record) = Record::read(&mapped) {
            record.worker = worker.to_string();
            outcome.changes.push(gres_mapper::Change::new(Record::VARIABLE, Some(record.to_string())));
        }
    }
    outcome.changes.splice(..0, process.restored.clone());
    Ok(outcome)
}
