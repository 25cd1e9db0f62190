//! `gpu-remap exec`: the plugin's mapping, made from inside the task.

mod claim;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use clap::{Parser, ValueHint, value_parser};
use gres_mapper::inference::{Claim, HostFacts, NodeView, Process};
use gres_mapper::mapping::{
    FactsNeeded, Outcome, Start, hides_mps, keeps_torchrun_local, leftovers,
};
use gres_mapper::slurm::Binding;
use gres_mapper::{Environment, Error, ErrorKind, Request};
use node_probe::{Probe, affinity, command, env_file, mps};

use super::{VALUE_HELP, VALUE_LONG_HELP};
use crate::machine::NO_GPU;
use crate::output::{exit_code, warn};
use crate::rendezvous::meet;
use crate::verdict::Failure;
use crate::{process, sigpipe};

const DEFAULT: &str = "[default: SLURM_GPU_REMAP, or repair]";
const MAX_RUNS: i64 = 1000;

/// Run a program on the right GPUs, without the plugin
#[derive(Parser)]
#[command(
    args_override_self = true,
    after_help = "\
Examples:
  srun -n4 --gpus-per-task=1 --gpu-bind=none gpu-remap exec -- ./prog
  srun -n4 --gpus=4 gpu-remap exec --remap by-rank,cpus,torch -- python train.py
  mpirun -np 4 gpu-remap exec --remap per-task -- ./prog
  for seed in $(seq 20); do gpu-remap exec --claim=1 -- ./run --seed $seed & done; wait

Exit status: the program's; 1 if the mapping stops it, 126 if it cannot run, 127 if it is not found."
)]
pub struct Exec {
    #[arg(long, value_name = "MODE,OPTION,...", help = format!("{VALUE_HELP} {DEFAULT}"), long_help = format!("{VALUE_LONG_HELP}\n\n{DEFAULT}"))]
    pub remap: Option<String>,
    /// Run on the least-used GPU, with no rank. With K, wait until some GPU has fewer than K runs
    #[arg(long, value_name = "K", require_equals = true, value_parser = value_parser!(u16).range(1..=MAX_RUNS))]
    pub claim: Option<Option<u16>>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub program: Vec<OsString>,
}

pub fn run(options: &Exec, probe: &Probe) -> ExitCode {
    let mut command = Command::new(&options.program[0]);
    command.args(&options.program[1..]);
    let mut process = process::current();
    let request = match request_of(options, &process.env) {
        Ok(request) => request,
        Err(error) => return exit_code(Err(Failure::Usage(error))),
    };
    let outcome = match options.claim {
        Some(limit) => match read_node(&mut process, request, false, probe)
            .and_then(|here| claim::take(&mut process, here, limit.map(usize::from)))
        {
            Ok(here) => mapped(&process, Ok(here), request, &options.program, probe),
            Err(error) => return exit_code(Err(Failure::Found(error))),
        },
        None => by_rank(&mut process, request, &options.program, probe),
    };
    let id = process::rank(&process);
    let start = match with_daemon(outcome) {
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
    if process.claim.is_some() {
        start.warnings.iter().for_each(|warning| warn(warning));
    } else if !start.warnings.is_empty() {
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
    if process.claim.is_some() {
        command.env(Claim::VARIABLE, std::process::id().to_string());
    }
    sigpipe::pass_on(&mut command);
    let error = command.exec();
    warn(&format!(
        "cannot run {}: {error}",
        options.program[0].to_string_lossy()
    ));
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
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

fn request_of(options: &Exec, env: &Environment) -> Result<Request, Error> {
    match (&options.remap, options.claim) {
        (typed, Some(_)) => claim::request(typed.as_deref()),
        (Some(typed), None) => typed
            .parse::<Request>()
            .map_err(|error| error.at("--remap")),
        (None, None) => {
            let exported = env.get(Request::VARIABLE).unwrap_or("");
            exported
                .parse::<Request>()
                .map_err(|error| error.at(Request::VARIABLE))
        }
    }
}

fn by_rank(
    process: &mut Process,
    request: Request,
    program: &[OsString],
    probe: &Probe,
) -> Outcome {
    let untouched = |process: &Process| {
        Outcome::Start(Start {
            changes: leftovers(&process.env),
            ..Start::default()
        })
    };
    process.adopt_local_rank(request);
    // A process without a rank may still need the note that says so.
    let is_done = process.is_mapped_with(request) && !process.lacks_rank_for(request);
    if is_done || !request.mode().maps() {
        return untouched(process);
    }
    match read_node(process, request, request.mode().places(), probe) {
        Ok(here) if here.node.gpus.is_empty() && !request.torch => untouched(process),
        here => mapped(process, here, request, program, probe),
    }
}

fn mapped(
    process: &Process,
    here: Result<NodeView, Error>,
    request: Request,
    program: &[OsString],
    probe: &Probe,
) -> Outcome {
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
    if request.torch && is_task_of_step && process.local_size() == 1 {
        host.keeps_torchrun_local = keeps_torchrun_local(&command::with_scripts(program));
    }
    process.outcome(here.as_ref().map_err(Clone::clone), request, host)
}

/// `placed` says whether the tasks of the Slurm step will be placed.
fn read_node(
    process: &mut Process,
    request: Request,
    placed: bool,
    probe: &Probe,
) -> Result<NodeView, Error> {
    let mut here = process::node_view_in_reach(probe, process, placed)?;
    if here.node.gpus.is_empty() && (process.slurm.is_none() || process.gpu_count() > 0) {
        return Err(Error::new(ErrorKind::Driver, NO_GPU));
    }
    if !here.has_slurm_files && process.slurm.is_some() {
        // Its numbers are Slurm's, which mean nothing here.
        process.record = None;
    }
    let needed = FactsNeeded::new(request, Binding::of_task(&process.env));
    probe.add_needed(&mut here.node, needed);
    if needed.cpus {
        process::add_cpus(probe, process, &mut here);
    }
    Ok(here)
}
