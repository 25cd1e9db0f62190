//! Gathers the facts of doctor's own step for the shared checks, and compares the ranks of the node's tasks.

use gres_mapper::{Advice, Selector};

use super::launch::{ADDRESS, LOOPBACK, NAME};
use super::{Check, Facts, Finding, OwnStep, Remedy, faults, symptom};
use crate::commands::doctor::facts::Program;
use crate::commands::doctor::launcher::Launcher;
use crate::process::origin;
use crate::rendezvous::meet;
use crate::script::Command;

const NO_RANK: &str = "the program expects a launcher's variables, and nothing has set them";
const TORCH: Remedy = |via| {
    via.srun("by-rank,torch")
        + "  # with a GPU for each task; and do not set RANK in the job's scripts"
};

pub const CHECK: Check = Check {
    name: NAME,
    run,
    symptoms: &[
        symptom("KeyError: 'RANK'", NO_RANK, TORCH),
        symptom("KeyError: 'LOCAL_RANK'", NO_RANK, TORCH),
        symptom("KeyError: 'WORLD_SIZE'", NO_RANK, TORCH),
        symptom("environment variable RANK expected", NO_RANK, TORCH),
        symptom(
            "environment variable MASTER_ADDR expected",
            NO_RANK,
            ADDRESS,
        ),
        symptom(
            "can't honor --ntasks-per-node",
            "the job's number of tasks contradicts --ntasks-per-node on srun, so srun ignores that flag",
            |_| "give the job the same --ntasks-per-node as srun, and no --ntasks".into(),
        ),
        symptom("trying to connect to (127.", LOOPBACK, ADDRESS),
        symptom("trying to connect to (localhost", LOOPBACK, ADDRESS),
    ],
};

fn run(step: &OwnStep) -> Vec<Finding> {
    let is_worker = step.process.worker.is_some_and(|worker| worker.size > 0);
    if step.process.slurm.is_none() || is_worker {
        return Vec::new();
    }
    let mut facts = shared_facts(step);
    let mut findings = Vec::new();
    if facts.launcher.is_none() && !facts.is_batch {
        findings.extend(same_rank(step));
        facts.pinned = one_device(step, facts.tasks);
    }
    findings.extend(faults(&facts));
    findings
}

/// The facts that a task knows without asking its peers.
pub fn shared_facts(step: &OwnStep) -> Facts {
    let process = &step.process;
    let is_batch = process.slurm.as_ref().is_some_and(|task| task.is_job);
    let is_torch = is_distributed_torch(&step.script);
    let is_distributed = is_torch
        || step.script.contains("jax.distributed")
        || step.number("WORLD_SIZE").is_some_and(|size| size > 1);
    let runs_once = match step.mpi() {
        Some(_) => Some(Program::Mpi),
        // A shell script has no `program`. It may well call srun.
        None => (step.program.is_some() && is_distributed && !step.script.contains("spawn("))
            .then_some(Program::Torch),
    };
    Facts {
        is_batch,
        nodes: step.nodes(),
        tasks: process.local_size(),
        all_tasks: step
            .number(if is_batch {
                "SLURM_NTASKS"
            } else {
                "SLURM_STEP_NUM_TASKS"
            })
            .unwrap_or(1),
        gpus: process.gpu_count(),
        visible: step
            .here
            .as_ref()
            .map_or(0, |here| here.view(&step.env).devices.len()),
        env: process.without_own_mapping(),
        request: process.record.as_ref().map(|record| record.request),
        launcher: Launcher::in_command(&Command::new(&step.command, &step.env), &|_| None),
        runs_once,
        is_one_communicator: is_torch,
        ..Facts::default()
    }
}

/// Whether the text of a Python program shows that it is one rank of a PyTorch run.
pub fn is_distributed_torch(text: &str) -> bool {
    ["init_process_group", "init_distributed", "import lightning"]
        .iter()
        .any(|call| text.contains(call))
}

fn same_rank(step: &OwnStep) -> Option<Finding> {
    let rank = step.process.without_own_mapping().number("RANK")?;
    let on_node: Vec<usize> = meet(&step.process, "rank", rank, |all| all);
    let is_repeated = on_node.iter().filter(|other| **other == rank).count() > 1;
    // Tasks on other nodes cannot be asked. They have the same RANK if srun passed it on, or if it is a local rank.
    let is_inherited =
        origin::task_environment().is_some_and(|env| env.number("RANK") == Some(rank));
    let is_local = step.number("SLURM_LOCALID") == Some(rank)
        && step.number("WORLD_SIZE") == step.number("SLURM_STEP_NUM_TASKS");
    let is_repeated_elsewhere =
        step.number("SLURM_PROCID") != Some(rank) && (is_inherited || is_local);
    let is_one_of_several = step.number("WORLD_SIZE") != Some(1);
    let evidence = format!("several tasks have RANK={rank}");
    (is_one_of_several && (is_repeated || is_repeated_elsewhere))
        .then(|| Finding::new(NAME, evidence, Advice::new(TORCH)))
}

/// The variable in which a script gives every task the same device. That script has run before doctor, or is the program.
fn one_device(step: &OwnStep, tasks: usize) -> Option<&'static str> {
    let here = step.here.as_ref().ok()?;
    if tasks < 2 || step.process.gpu_count() < 2 {
        return None;
    }
    let devices: Vec<_> = here
        .view(&step.env)
        .devices
        .iter()
        .map(|device| {
            (
                device.gpu.map(|gpu| gpu.minor),
                device.instance.map(str::to_owned),
            )
        })
        .collect();
    let have_one = meet(&step.process, "devices", devices, |all| {
        all.len() > 1 && all.iter().all(|other| other.len() == 1 && *other == all[0])
    });
    match step.process.changed_selectors(here).first() {
        Some(selector) if have_one => Some(selector.name()),
        _ if here.open_count() > 1 => constant_in(&step.script),
        _ => None,
    }
}

/// The variable that a shell or Python script sets to one number, whatever happens, and never again.
fn constant_in(script: &str) -> Option<&'static str> {
    [Selector::Cuda, Selector::Hip, Selector::Rocr]
        .map(Selector::name)
        .into_iter()
        .find(|name| {
            let assignment = format!("{name}=");
            let bare = |line: &str| line.replace(['"', '\'', ']'], "").replace(" = ", "=");
            let mut lines = script
                .lines()
                .map(bare)
                .filter(|line| line.contains(&assignment) && !line.starts_with('#'));
            let (Some(line), None) = (lines.next(), lines.next()) else {
                return false;
            };
            let value = line
                .trim_start_matches("export ")
                .trim_start_matches("os.environ[")
                .strip_prefix(&assignment);
            value
                .and_then(|value| value.split([' ', ';']).next())
                .is_some_and(|value| value.parse::<u8>().is_ok())
        })
}
