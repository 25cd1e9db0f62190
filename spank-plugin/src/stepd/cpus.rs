//! The step's CPUs on this node, and what its flags say of them.

use gres_mapper::slurm::cpu_bind::{typed_form, usable_threads};
use gres_mapper::{Node, Request, Step};
use node_probe::Probe;
use slurm_spank::SpankHandle;

use crate::config::Config;
use crate::ffi;

/// Leaves the step's CPUs empty if they cannot be established.
pub(super) fn read(
    spank: &SpankHandle,
    config: &Config,
    request: Request,
    step: &mut Step,
    node: &mut Node,
) {
    // These are still srun's variables. slurmd's own choice of CPUs replaces them only in the tasks.
    step.typed_cpu_bind = step.env.get("SLURM_CPU_BIND").and_then(typed_form);
    // Slurm says 1 also where there is no -c. The variable alone may be another component's.
    step.cpus_per_task = match spank.step_cpus_per_task().map(|cpus| cpus as u32) {
        Ok(1) if step.env.get("SLURM_CPUS_PER_TASK") != Some("1") => None,
        cpus => cpus.ok().map(|cpus| cpus as usize),
    };
    if config.public_only {
        return;
    }
    let Some(allocated) = spank.step_alloc_cores().ok().and_then(ffi::cpus_of_cores) else {
        return;
    };
    if request.cpus {
        node.cores = Probe::default().threads_of(&allocated);
    }
    let counted = spank.job_ncpus().ok().map(usize::from);
    step.allocated_cpus = usable_threads(node, &allocated, counted, &step.env);
}
