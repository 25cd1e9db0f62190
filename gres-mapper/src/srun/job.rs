//! The flags of `sbatch`, and what the job's steps inherit from them.

use std::num::NonZeroU16;

use clap::CommandFactory;

use super::flags::{Flags, Size, size};
use super::other_flags::for_sbatch;
use super::parse::parse;
use crate::Error;

/// The flags of a batch job.
#[derive(Debug, Clone, Default)]
pub struct JobFlags {
    /// The flags that `sbatch` shares with `srun`. Their program is the job script.
    pub flags: Flags,
    /// The value of `--wrap`.
    pub wrap: Option<String>,
}

impl JobFlags {
    /// From the arguments of `sbatch`.
    pub fn from_arguments(arguments: &[String]) -> Result<Self, Error> {
        let (flags, matches) = parse(for_sbatch(Flags::command()), "sbatch", arguments)?;
        if flags.cpu_bind.is_some() || flags.options().sharing {
            return Err(Error::invalid(
                "sbatch refuses --cpu-bind and allow-task-sharing",
                "move that flag to srun",
            ));
        }
        Ok(Self {
            flags,
            wrap: matches.get_one("wrap").cloned(),
        })
    }

    /// Whether the job has whole nodes.
    pub fn is_exclusive(&self) -> bool {
        self.flags.exclusive.as_deref() == Some("")
    }

    /// Whether the scheduler is free to give the job's nodes different numbers of tasks or GPUs.
    pub fn may_be_uneven(&self) -> bool {
        let flags = &self.flags;
        let has_total = (flags.ntasks.is_some() && flags.ntasks_per_node.is_none())
            || (flags.gpus.is_some() && flags.gpus_on_node().is_none());
        has_total && size(flags.nodes) != Some(1)
    }

    /// The job's size, on nodes with `node_gpus` GPUs each.
    pub fn size(&self, node_gpus: usize) -> Result<Size, Error> {
        let mut flags = self.flags.clone();
        if !flags.asks_for_gpus() && !self.is_exclusive() {
            return Err(Error::invalid(
                "the job asks for no GPU",
                "add a flag such as --gpus-per-node=4",
            ));
        }
        if flags.gpus_on_node().is_none() && flags.gpus.is_none() && flags.ntasks_per_node.is_none()
        {
            // A step fills its job's GPUs with tasks, but a job gets only one task for each node.
            flags.ntasks = flags.ntasks.or(flags.nodes).or(NonZeroU16::new(1));
        }
        let mut size = flags.size(node_gpus)?;
        if self.is_exclusive() {
            size.gpus = node_gpus;
        }
        Ok(size)
    }

    /// The variables that describe the job to its script.
    pub fn variables(&self, job: &Size) -> Vec<(&'static str, usize)> {
        let flags = &self.flags;
        let variables = [
            ("SLURM_JOB_NUM_NODES", Some(job.nodes)),
            ("SLURM_NNODES", Some(job.nodes)),
            ("SLURM_NTASKS", self.tasks(job)),
            ("SLURM_NPROCS", self.tasks(job)),
            ("SLURM_NTASKS_PER_NODE", size(flags.ntasks_per_node)),
            ("SLURM_CPUS_PER_TASK", size(flags.cpus_per_task)),
            ("SLURM_GPUS", size(flags.gpus)),
            ("SLURM_GPUS_PER_NODE", size(flags.gpus_per_node)),
            ("SLURM_GPUS_PER_TASK", size(flags.gpus_per_task)),
            ("SLURM_GPUS_ON_NODE", Some(job.gpus)),
        ];
        variables
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect()
    }

    /// The value of `SLURM_NTASKS`, which is set only if the job's flags say how many tasks it has.
    pub fn tasks(&self, job: &Size) -> Option<usize> {
        let flags = &self.flags;
        let is_given = flags
            .ntasks
            .or(flags.ntasks_per_node)
            .or(flags.ntasks_per_gpu)
            .or(flags.gpus_per_task)
            .is_some();
        is_given.then_some(job.all_tasks)
    }

    /// The flags of a step with its `own` flags, after it has inherited the others from this job.
    pub fn for_step(&self, own: &Flags, job: &Size) -> Result<Flags, Error> {
        let count = |number: usize| NonZeroU16::new(number as u16);
        let (of_job, mut step) = (&self.flags, own.clone());
        if !own.asks_for_gpus() && !of_job.asks_for_gpus() {
            let cause = "the step gets no GPU, because --exclusive alone gives GPUs only to the batch script";
            return Err(Error::invalid(
                cause,
                "add a flag such as --gpus-per-node=4",
            ));
        }
        step.gpu_remap = own.gpu_remap.or(of_job.gpu_remap);
        step.cpus_per_task = own.cpus_per_task.or(of_job.cpus_per_task);
        step.threads_per_core = own.threads_per_core.or(of_job.threads_per_core);
        step.distribution = own.distribution.or(of_job.distribution);
        step.hint = own.hint.clone().or(of_job.hint.clone());
        step.mem_bind = own.mem_bind.clone().or(of_job.mem_bind.clone());
        step.ntasks_per_gpu = own.ntasks_per_gpu.or(of_job.ntasks_per_gpu);
        if own.options().gpus_per_task().is_none() {
            step.gpus_per_task = of_job.options().gpus_per_task().and_then(count);
        }
        if own.gpu_bind.is_none() && own.tres_bind.is_none() {
            // sbatch exports the binding that its --gpus-per-task implies, as if that had been typed.
            let is_inherited = of_job.gpu_bind.is_some() || of_job.tres_bind.is_some();
            step.tres_bind = is_inherited.then(|| of_job.options().tres_bind);
            let counts = [own, of_job].map(|flags| flags.options().gpus_per_task());
            if !is_inherited
                && step.gpu_remap.is_none()
                && matches!(counts, [Some(own), Some(of_job)] if own != of_job)
            {
                return Err(Error::ambiguous(
                    "the step's --gpus-per-task differs from the job's, and Slurm's releases differ in which one binds the tasks",
                    "add --gpu-remap or --gpu-bind to srun",
                ));
            }
        }

        // The job's SLURM_NTASKS overrides the step's --ntasks-per-node, unless the step also has -N.
        let per_node = own.ntasks_per_node.or(of_job.ntasks_per_node);
        step.ntasks = match (own.ntasks, own.nodes, per_node) {
            (Some(tasks), ..) => Some(tasks),
            (None, Some(nodes), Some(each)) => nodes.checked_mul(each),
            _ => self
                .tasks(job)
                .or(size(per_node).map(|each| each * job.nodes))
                .and_then(count),
        };
        if step.ntasks_per_gpu.is_some() && own.ntasks_per_gpu.is_none() {
            // The job's --ntasks-per-gpu overrides even the step's -n.
            step.ntasks = None;
        }
        step.ntasks_per_node = None;
        let nodes =
            size(own.nodes).unwrap_or(job.nodes.min(size(step.ntasks).unwrap_or(job.nodes)));
        step.nodes = count(nodes);
        if nodes > job.nodes {
            return Err(Error::invalid(
                format!(
                    "the step asks for {nodes} nodes, but the job has {}",
                    job.nodes
                ),
                "correct -N",
            ));
        }
        if step.ntasks.is_none() && step.ntasks_per_gpu.is_none() {
            step.ntasks = step.nodes;
        }
        if own.gpus_on_node().is_none() && own.gpus.is_none() {
            // A step's --gpus-per-task replaces the job's --gres and --gpus, but not its --gpus-per-node.
            let asked = of_job
                .gpus_on_node()
                .or(size(of_job.gpus).map(|all| all.div_ceil(job.nodes)));
            let has_own_count = own.options().gpus_per_task().is_some();
            step.gpus_per_node = if has_own_count {
                of_job.gpus_per_node
            } else {
                asked.and_then(count)
            };
        }
        Ok(step)
    }
}
