//! `gpu-remap exec`: the plugin's mapping, made from inside the task.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use clap::{Args, ValueHint};
use gres_mapper::inference::{HostFacts, NodeView, Process};
use gres_mapper::mapping::hides_mps;
use gres_mapper::mapping::{FactsNeeded, Outcome, Start, leftovers};
use gres_mapper::slurm::Binding;
use gres_mapper::{Error, Request};
use node_probe::{Probe, affinity, env_file, mps};

use super::{VALUE_HELP, VALUE_LONG_HELP};
use crate::machine::NO_GPU;
use crate::output::{exit_code, warn};
use crate::rendezvous::meet;
use crate::verdict::Failure;
use crate::{process, sigpipe};

const DEFAULT: &str = "[default: SLURM_GPU_REMAP, or repair]";

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Exec {
    #[arg(long, value_name = "MODE,OPTION,...", help = format!("{VALUE_HELP} {DEFAULT}"), long_help = format!("{VALUE_LONG_HELP}\n\n{DEFAULT}"))]
    pub remap: Option<Request>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub program: Vec<OsString>,
}

pub fn run(options: &Exec, probe: &Probe) -> ExitCode {
    let mut command = Command::new(&options.program[0]);
    command.args(&options.program[1..]);
    let mut process = process::current();
    let from_variable = || process.env.get(Request::VARIABLE).unwrap_or("").parse();
    let request = match options.remap.map_or_else(from_variable, Ok) {
        Ok(request) => request,
        Err(error) => return exit_code(Err(Failure::Usage(error.at(Request::VARIABLE)))),
    };
    let id = process::rank(&process);
    let start = match with_daemon(outcome(&mut process, request, &options.program, probe)) {
        Outcome::Start(start) => start,
        Outcome::Fail(reason) => {
            warn(&format!("task {id} does not start: {reason}"));
            return ExitCode::FAILURE;
        }
    };
    if let Some(Err(error)) = start.affinity.as_ref().map(affinity::bind) {
        warn(&format!("task {id}: {error}"));
        if request.strict {
            return ExitCode::FAILURE;
        }
    }
    if !start.warnings.is_empty() {
        meet(&process, "warnings", start.warnings, |all| {
            let distinct: BTreeSet<&String> = all.iter().flatten().collect();
            distinct.into_iter().for_each(|warning| warn(warning));
        });
    }
    if let Some(report) = start.report {
        warn(&format!("task {id}: {report}"));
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

fn with_daemon(outcome: Outcome) -> Outcome {
    let Outcome::Start(Start {
        mps: Some(daemon), ..
    }) = &outcome
    else {
        return outcome;
    };
    mps::join(daemon, |name| std::env::var_os(name)).map_or_else(Outcome::Fail, |()| outcome)
}

/// `JOB.STEP`. A batch script may have inherited the number of one of its own steps.
fn step_name(process: &Process) -> String {
    let number = |name| process.env.number(name).unwrap_or(0);
    match &process.slurm {
        Some(task) if task.is_job => format!("{}.batch", number("SLURM_JOB_ID")),
        Some(_) => format!("{}.{}", number("SLURM_JOB_ID"), number("SLURM_STEP_ID")),
        None => "local".to_owned(),
    }
}

fn outcome(
    process: &mut Process,
    request: Request,
    program: &[OsString],
    probe: &Probe,
) -> Outcome {
    let untouched = Outcome::Start(Start {
        changes: leftovers(&process.env),
        ..Start::default()
    });
    let is_done = process
        .own_record()
        .is_some_and(|record| record.request == request);
    if is_done || !request.mode().maps() {
        return untouched;
    }
    let here = read_node(process, request, probe);
    match &here {
        Ok(here) if here.node.gpus.is_empty() && !request.torch => return untouched,
        // Its numbers are Slurm's, which mean nothing here.
        Ok(here) if !here.has_slurm_files && process.slurm.is_some() => process.record = None,
        _ => {}
    }
    let installed = std::env::current_exe()
        .ok()
        .and_then(|program| env_file::installed(&program));
    let mut host = HostFacts {
        driver: probe.driver(),
        env_file: installed.or_else(|| env_file::in_home(process.env.get("HOME"))),
        ..HostFacts::default()
    };
    let env = process.without_own_mapping();
    host.mps.reaches = mps::running_daemon(&env);
    if request.mps() {
        host.mps.directory_prefix = mps::directory_prefix(&env, &step_name(process));
        host.mps.is_out_of_reach = hides_mps(program, &env);
    }
    let is_task_of_step =
        process.worker.is_none() && process.slurm.as_ref().is_some_and(|task| !task.is_job);
    let has_address = env
        .get("MASTER_ADDR")
        .is_some_and(|address| !address.is_empty());
    if request.torch && is_task_of_step && !has_address {
        host.first_node = process::ask::first_node(process);
    }
    process.outcome(here.as_ref().map_err(Clone::clone), request, host)
}

fn read_node(process: &Process, request: Request, probe: &Probe) -> Result<NodeView, Error> {
    let mut here = process::node_view_in_reach(probe, process, request.mode().places())?;
    if here.node.gpus.is_empty() && (process.slurm.is_none() || process.gpu_count() > 0) {
        return Err(Error::new(gres_mapper::ErrorKind::Driver, NO_GPU));
    }
    let needed = FactsNeeded::new(request, Binding::of_task(&process.env));
    probe.add_needed(&mut here.node, needed);
    if needed.cpus {
        process::add_cpus(probe, process, &mut here);
    }
    Ok(here)
}
