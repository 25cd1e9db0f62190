//! Once for the step, with the user's effective ID, while the GPU variables are still the step's, and right.
//! Under cgroup v1 this runs behind the step's device filter, and under v2 behind the job's.

use gres_mapper::mapping::{Record, UNDO_NOTES, after_launch, placement_of};
use gres_mapper::placement::Placement;
use gres_mapper::slurm::{Launch, gpus_per_task};
use gres_mapper::{Error, GresSet, Node, Request, Step, StepKind};
use slurm_spank::SpankHandle;

use super::{Gathered, SharedMemory, cpus, gathered, job_env, node};
use crate::config::Config;
use crate::ffi::headers;

/// For a step that came from a mapped task by a command without the plugin.
pub(crate) fn remove_leftovers(spank: &SpankHandle) {
    let is_set = |name: &str| matches!(spank.getenv_os(name), Ok(Some(_)));
    if is_set(Record::VARIABLE) || is_set(UNDO_NOTES) {
        let env = job_env::read(spank);
        let _ = job_env::apply(spank, &env, &after_launch(&env));
    }
}

/// Remembers the step and reads the node.
pub(crate) fn gather(spank: &SpankHandle, config: &Config, request: Request) {
    let (Ok(id), Ok(tasks)) = (spank.job_stepid(), spank.job_local_task_count()) else {
        return;
    };
    let env = job_env::read(spank);
    // In these two, Slurm writes SLURM_JOB_GPUS, and any SLURM_STEP_GPUS is the user's.
    let is_job = [headers::SLURM_BATCH_SCRIPT, headers::SLURM_INTERACTIVE_STEP].contains(&id);
    let list = env.get(if is_job {
        "SLURM_JOB_GPUS"
    } else {
        "SLURM_STEP_GPUS"
    });
    let gpus = list.unwrap_or("").parse::<GresSet>();

    let mut step = Step::new(
        gpus.clone().unwrap_or(GresSet::from_iter([])),
        tasks as usize,
    );
    step.slurm = spank
        .slurm_version()
        .ok()
        .and_then(|version| version.parse().ok());
    match Launch::read(&env) {
        Some(launch) => launch.describe(&mut step),
        None => {
            step.gpus_per_task = gpus_per_task(&env);
            step.sharing = None;
        }
    }
    if is_job {
        step.kind = StepKind::Launcher;
        step.lifted = false;
    }
    step.env = env;
    if request.torch {
        step.first_node = slurm_conf::first_node(&step.env);
    }

    let mut node = gpus.and_then(|_| read_node(config, request, &step));
    let mut early_placement = None;
    // A lone task keeps its CPUs.
    let needs_cpus = (request.cpus && step.tasks > 1) || request.verbose;
    if let (Ok(node), true) = (&mut node, needs_cpus) {
        cpus::read(spank, config, request, &mut step, node);
        early_placement = placement_with_cpus(node, &step, request);
    }
    let Some(shared) = SharedMemory::new(&step) else {
        return;
    };
    // Slurm writes this for a bound task but never clears an outer step's.
    if step.env.get("SLURMD_TRES_BIND").is_some() {
        let _ = spank.unsetenv("SLURMD_TRES_BIND");
    }
    *gathered() = Some(Gathered {
        step,
        node,
        early_placement,
        shared,
    });
}

/// A plan that fails here fails again in the tasks, which can say so.
fn placement_with_cpus(node: &Node, step: &Step, request: Request) -> Option<Placement> {
    let plan = gres_mapper::plan(node, step, request).ok()?;
    placement_of(&plan)
        .filter(|placement| !placement.cpus.is_empty())
        .cloned()
}

fn read_node(config: &Config, request: Request, step: &Step) -> Result<Node, Error> {
    config.check_flag()?;
    if step.gpus.is_empty() && request.site_default {
        return Ok(Node::default());
    }
    node::read(config, request, step)
}
