//! Whether the job starts as many processes as it means to, each with a rank and a GPU of its own.

use std::net::IpAddr;

use gres_mapper::{Advice, Selector};

use super::{Check, Finding, Job, Remedy, symptom};
use crate::output::counted;
use crate::process::origin;
use crate::rendezvous::meet;

const NAME: &str = "processes";
const NO_RANK: &str = "the program expects a launcher's variables, and nothing has set them";
const TORCH: Remedy = |via| {
    format!(
        "{}  # and do not set RANK in the job's scripts",
        via.srun("by-rank,torch")
    )
};
const LOOPBACK: &str = "MASTER_ADDR is a loopback address, so each node looks for rank 0 on itself";
const ADDRESS: Remedy = |via| {
    format!(
        "{}  # and do not set MASTER_ADDR in the job's scripts",
        via.srun("by-rank,torch")
    )
};
/// What a Python program that expects to be one of several processes has in its text.
const DISTRIBUTED: [&str; 4] = [
    "init_process_group",
    "jax.distributed",
    "init_distributed",
    "import lightning",
];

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
        symptom("trying to connect to (127.", LOOPBACK, ADDRESS),
        symptom("trying to connect to (localhost", LOOPBACK, ADDRESS),
    ],
};

fn run(job: &Job) -> Vec<Finding> {
    let Some(task) = &job.process.slurm else {
        return Vec::new();
    };
    if job.process.worker.is_some_and(|worker| worker.size > 0) {
        return Vec::new();
    }
    let found = match launcher(&job.command) {
        Some(_) if task.is_job => vec![],
        Some(launcher) => vec![in_each_task(job, launcher, task.tasks)],
        None if task.is_job => vec![without_srun(job)],
        None => vec![
            same_rank(job),
            loopback(job, task.tasks),
            one_device(job, task.tasks),
        ],
    };
    found.into_iter().flatten().collect()
}

/// The launcher that a command starts, also from `sh -c`.
fn launcher(command: &[String]) -> Option<&'static str> {
    let line = command.join(" ");
    line.split([';', '&', '|', '\n']).find_map(|command| {
        let is_preamble = |word: &&str| {
            word.contains('=')
                || word.starts_with('-')
                || ["env", "exec", "sh", "bash", "time"].contains(word)
        };
        let mut words = command.split_whitespace().map(|word| {
            if word.contains('=') {
                word
            } else {
                word.rsplit('/').next().unwrap_or(word)
            }
        });
        let program = words.find(|word| !is_preamble(word))?;
        match (
            program.split('.').next()?,
            words.find(|word| !word.starts_with('-')).unwrap_or(""),
        ) {
            ("torchrun", _) | (_, "torch.distributed.run" | "torch.distributed.launch") => {
                Some("torchrun")
            }
            ("accelerate", "launch") | (_, "accelerate.commands.launch") => {
                Some("accelerate launch")
            }
            ("deepspeed", _) => Some("deepspeed"),
            ("mpirun" | "mpiexec", _) => Some("mpirun"),
            ("srun", _) => Some("srun"),
            _ => None,
        }
    })
}

/// How many GPUs the task's runtime lists.
fn visible(job: &Job) -> usize {
    job.here
        .as_ref()
        .map_or(0, |here| here.view(&job.env).devices.len())
}

fn in_each_task(job: &Job, launcher: &str, tasks: usize) -> Option<Finding> {
    let all_tasks = job.number("SLURM_STEP_NUM_TASKS")?;
    if launcher == "mpirun" && all_tasks > 1 {
        let evidence =
            format!("each of {all_tasks} tasks starts mpirun, and so a whole run of its own");
        return Some(Finding::new(
            NAME,
            evidence,
            "run mpirun in the batch script, with no srun in front",
        ));
    }
    let line = job.command.join(" ").replace('_', "-").replace('=', " ");
    let mut words = line
        .split_whitespace()
        .skip_while(|word| *word != "--nproc-per-node");
    let gpus = visible(job);
    let workers = words
        .nth(1)
        .and_then(|count| count.parse().ok())
        .unwrap_or(gpus);
    let on_node = job.process.gpu_count();
    // Several launchers on a node are right if each has GPUs of its own, and enough.
    if tasks == 1 || launcher == "srun" || (gpus * tasks <= on_node && workers <= gpus) {
        return None;
    }
    let evidence = format!(
        "each of {tasks} tasks on the node starts {launcher}, which makes {} on {}",
        counted(tasks * workers, "worker"),
        counted(on_node, "GPU")
    );
    let remedy = Advice::new(|via| {
        format!(
            "give the job --ntasks-per-node=1 --gpus-per-node={on_node}, and no --ntasks or --gpus-per-task; \
 or drop {launcher}, and use: {}",
            via.srun("by-rank,torch")
        )
    });
    Some(Finding::new(NAME, evidence, remedy))
}

fn without_srun(job: &Job) -> Option<Finding> {
    let tasks = job.number("SLURM_NTASKS").filter(|tasks| *tasks > 1)?;
    // A shell script may well call srun.
    job.program.as_ref()?;
    let is_for_torch = job.number("WORLD_SIZE").is_some_and(|size| size > 1)
        || DISTRIBUTED.iter().any(|call| job.script.contains(call));
    let remedy: Remedy = if job.mpi().is_some() {
        |via| via.srun("per-task")
    } else if is_for_torch && !job.script.contains("spawn(") {
        TORCH
    } else {
        return None;
    };
    let evidence = format!(
        "the job has {tasks} tasks, but this is its batch script, which starts a distributed program only once"
    );
    Some(Finding::new(NAME, evidence, Advice::new(remedy)))
}

fn same_rank(job: &Job) -> Option<Finding> {
    let rank = job.process.without_own_mapping().number("RANK")?;
    let on_node: Vec<usize> = meet(&job.process, "rank", rank, |all| all);
    let is_repeated = on_node.iter().filter(|other| **other == rank).count() > 1;
    // Tasks on other nodes cannot be asked. They have the same RANK if srun passed it on, or if it is a local rank.
    let is_inherited =
        origin::task_environment().is_some_and(|env| env.number("RANK") == Some(rank));
    let is_local = job.number("SLURM_LOCALID") == Some(rank)
        && job.number("WORLD_SIZE") == job.number("SLURM_STEP_NUM_TASKS");
    let is_repeated_elsewhere =
        job.number("SLURM_PROCID") != Some(rank) && (is_inherited || is_local);
    let is_one_of_several = job.number("WORLD_SIZE") != Some(1);
    let evidence = format!("several tasks have RANK={rank}");
    (is_one_of_several && (is_repeated || is_repeated_elsewhere))
        .then(|| Finding::new(NAME, evidence, Advice::new(TORCH)))
}

fn loopback(job: &Job, tasks: usize) -> Option<Finding> {
    let env = job.process.without_own_mapping();
    let address = env.get("MASTER_ADDR")?;
    let is_loopback = address == "localhost"
        || address
            .parse()
            .is_ok_and(|address: IpAddr| address.is_loopback());
    let spans_nodes = job.nodes() > 1 && job.number("WORLD_SIZE").is_none_or(|size| size > tasks);
    (is_loopback && spans_nodes).then(|| Finding::new(NAME, LOOPBACK, Advice::new(ADDRESS)))
}

/// A script that has run before doctor, or that the task is about to run, gives every task the same device.
fn one_device(job: &Job, tasks: usize) -> Option<Finding> {
    let here = job.here.as_ref().ok()?;
    if tasks < 2 || job.process.gpu_count() < 2 {
        return None;
    }
    let devices: Vec<_> = here
        .view(&job.env)
        .devices
        .iter()
        .map(|device| {
            (
                device.gpu.map(|gpu| gpu.minor),
                device.instance.map(str::to_owned),
            )
        })
        .collect();
    let have_one = meet(&job.process, "devices", devices, |all| {
        all.len() > 1 && all.iter().all(|other| other.len() == 1 && *other == all[0])
    });
    let name = match job.process.changed_selectors(here).first() {
        Some(selector) if have_one => selector.name(),
        _ if here.open_count() > 1 => constant_in(&job.script)?,
        _ => return None,
    };
    let evidence = format!("a script sets {name} to one device, which is the same for every task");
    Some(Finding::new(
        NAME,
        evidence,
        Advice::new(|via| {
            format!(
                "{}  # and do not set {name} in the job's scripts",
                via.srun("per-task")
            )
        }),
    ))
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
