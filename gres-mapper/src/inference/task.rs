//! A Slurm step, as one of its tasks can see it.

use super::inferred::Inferred;
use super::node_view::NodeView;
use super::peers::may_be_positions;
use super::{Process, cpus};
use crate::mapping::Overrides;
use crate::slurm::{Binding, cpu_bind, gpus_per_task, not_in_container};
use crate::{CpuSet, Environment, Error, ErrorKind, GresSet, Step, StepKind, Task};

/// Slurm numbers its batch, interactive and extern steps from here up.
const FIRST_SPECIAL_STEP: u64 = 0xffff_fff0;

/// The Slurm task that a process is, or is part of.
pub struct SlurmTask {
    /// Its local rank.
    pub rank: usize,
    /// How many the step has on this node.
    pub tasks: usize,
    /// Whether it is the batch script or an interactive shell.
    pub is_job: bool,
    /// Whether this process is the one that Slurm started, and not one of its children.
    pub is_this_process: bool,
}

impl SlurmTask {
    /// For process `pid`, given the text of its `/proc/self/cgroup`.
    pub fn of(env: &Environment, cgroups: &str, pid: u32) -> Option<Self> {
        env.get("SLURM_JOB_ID")?;
        // A job that was submitted from a step inherits that step's number, so the cgroup's name is more reliable.
        let named = cgroups
            .split(['/', '\n'])
            .find_map(|part| part.strip_prefix("step_"));
        let id = named
            .or(env.get("SLURM_STEP_ID"))
            .and_then(|id| id.parse::<u64>().ok());
        let is_job = id.is_none_or(|id| id >= FIRST_SPECIAL_STEP);
        let (rank, tasks) = match is_job {
            true => (0, 1),
            false => (
                env.number("SLURM_LOCALID").unwrap_or(0),
                env.get("SLURM_GTIDS")
                    .map_or(1, |ids| ids.split(',').count()),
            ),
        };
        Some(Self {
            rank,
            tasks,
            is_job,
            is_this_process: env.number("SLURM_TASK_PID") == Some(pid as usize),
        })
    }

    pub(super) fn with_step(&self, process: &Process, here: &NodeView) -> Result<Inferred, Error> {
        let env = &process.env;
        let node = &here.node;
        if env.get("SLURMD_NODENAME").is_none() {
            return Err(Error::invalid(
                "this process is in a job, but in none of its steps",
                "start it with srun",
            ));
        }
        let count = process.gpu_count();
        let mut task = Task::new(self.rank, here.open.clone(), env.clone());
        let mut step = self.step(process);
        let mut has_only_own_gpus = false;
        step.gpus = match &process.record {
            Some(record) => record.shared_gpus.clone(),
            None if count == 0 => GresSet::default(),
            None if node
                .gres
                .iter()
                .any(|gres| gres.files.is_empty() && gres.is_instance()) =>
            {
                self.listed_by_slurm(env)
            }
            None if node.constrained => self.openable(env, here, count)?,
            None => self.numbers(env, here, count)?.unwrap_or_else(|| {
                has_only_own_gpus = Binding::of_task(env) != Binding::None;
                self.listed_by_slurm(env)
            }),
        };
        let mut overrides = Overrides {
            bound_gpus: process.record.as_ref().map(|record| record.bound.to_vec()),
            unseen_gpus: if self.is_job {
                0
            } else {
                count.saturating_sub(step.gpus.len())
            },
            knows_only_bound_gpus: has_only_own_gpus,
            none_is_confined: here.peers.all_reach,
            lacks_indices: !here.has_slurm_files,
            ..Overrides::default()
        };
        if self.is_job {
            task.env.set("SLURMD_TRES_BIND", None);
        }
        step.set_task_cpus(self.cpus(env, here).unwrap_or_default());
        step.options.typed_cpu_bind =
            cpu_bind::typed_form_in_task(env, self.tasks, here.online.len());
        cpus::describe(&mut step, env, here);
        task.cpus = here.cpus.own.clone();

        // If a bound task can open all the step's GPUs, the step has `allow-task-sharing`. The exception is a node that
        // confines only the job, where Slurm gives every task the step's first GPUs. `map_gpu` and `mask_gpu` mean the
        // same in both cases.
        let listed_by_slurm = &here.peers.listed_by_slurm;
        let are_told_first_ones = self.tasks > 1
            && here.peers.all_reach
            && listed_by_slurm.len() < count
            && step.gpus.starts_with(listed_by_slurm);
        if node.constrained && !are_told_first_ones && !Binding::of_step(&step).names_gpus() {
            step.options.sharing = (here.peers.all_reach
                || Binding::of_step(&step).confines_all_or_none(count))
            .then_some(true);
        }
        // Without ConstrainDevices, only sharing makes Slurm name a GPU outside the step.
        let names_others = listed_by_slurm
            .iter()
            .any(|number| !step.gpus.contains(number));
        if !node.constrained && step.gpus.len() == count && names_others {
            step.options.sharing = Some(true);
        }
        here.peers
            .interpret(&self.listed_by_slurm(env), node, &step, &mut overrides);
        Ok(Inferred {
            step,
            task,
            overrides,
        })
    }

    /// The step as its variables describe it, without its GPUs.
    pub(super) fn step(&self, process: &Process) -> Step {
        let env = &process.env;
        let mut step = Step::new(GresSet::default(), self.tasks);
        step.env = process.without_leftovers();
        let bound = Binding::of_task(env).gpus_per_task();
        step.options.gpus_per_task = gpus_per_task(env).or(bound);
        step.options.sharing = None;
        if self.is_job {
            step.kind = StepKind::Launcher;
        } else {
            step.options.tres_bind = env.get("SLURMD_TRES_BIND").unwrap_or("").to_owned();
        }
        step
    }

    pub(super) fn slurm_list<'a>(&self, env: &'a Environment) -> Option<&'a str> {
        env.get(if self.is_job {
            "SLURM_JOB_GPUS"
        } else {
            "SLURM_STEP_GPUS"
        })
    }

    pub(super) fn listed_by_slurm(&self, env: &Environment) -> GresSet {
        let listed_by_slurm = self.slurm_list(env).and_then(|list| list.parse().ok());
        listed_by_slurm.unwrap_or_default()
    }

    /// Under `ConstrainDevices` the cgroup tells which of Slurm's GPUs are ours.
    fn openable(&self, env: &Environment, here: &NodeView, count: usize) -> Result<GresSet, Error> {
        let open: GresSet = here
            .node
            .indexed()
            .filter(|(_, gres)| gres.is_among(&here.open))
            .map(|(at, _)| at)
            .collect();
        let is_unbound = self.is_job || env.get("SLURMD_TRES_BIND").is_none();
        let listed_by_slurm = self.listed_by_slurm(env);
        if let Some(file) = here.absent {
            return Err(not_in_container(file, false, env));
        }
        if open.is_empty()
            || open.len() > count
            || (is_unbound
                && here.has_slurm_files
                && listed_by_slurm.len() == count
                && listed_by_slurm != open)
        {
            return Err(Error::node_mismatch(format!(
                "Slurm gave the step {count} GPUs, but of those in gres.conf it can open '{open}'"
            )));
        }
        Ok(open)
    }

    /// Without `ConstrainDevices` there are only Slurm's numbers, and a bound task has only its own.
    /// `None` if the step's GPUs cannot be told from them.
    fn numbers(
        &self,
        env: &Environment,
        here: &NodeView,
        count: usize,
    ) -> Result<Option<GresSet>, Error> {
        if count == here.node.gres.len() {
            return Ok(Some(here.node.indexed().map(|(index, _)| index).collect()));
        }
        let listed_by_slurm = self.listed_by_slurm(env);
        if self.is_job || env.get("SLURMD_TRES_BIND").is_none() {
            return if listed_by_slurm.len() == count {
                Ok(Some(listed_by_slurm))
            } else {
                Err(unknown_gpus("SLURM_STEP_GPUS does not list them"))
            };
        }
        let of_all: GresSet = listed_by_slurm
            .iter()
            .chain(here.peers.listed_by_slurm.iter())
            .copied()
            .collect();
        let are_indices = !may_be_positions(&of_all, count);
        match &here.peers.job_gpus {
            Some(job) if job.len() == count => Ok(Some(job.clone())),
            Some(job) if listed_by_slurm.iter().any(|index| !job.contains(index)) => {
                let cause = format!(
                    "Slurm gave the task GPUs {listed_by_slurm}, but the job has {job} on this node, and it is not known which of them belong to the step"
                );
                Err(Error::new(ErrorKind::ForeignGpu, cause).with_remedy(
                    "drop allow-task-sharing, which is not needed without ConstrainDevices",
                ))
            }
            None if !are_indices => Err(unknown_gpus(
                "under allow-task-sharing Slurm's numbers would be another job's, and scontrol does not answer",
            )),
            _ if of_all.len() == count && are_indices => Ok(Some(of_all)),
            _ => Ok(None),
        }
    }

    /// Every task's CPUs.
    fn cpus(&self, env: &Environment, here: &NodeView) -> Option<Vec<CpuSet>> {
        let binding = [
            env.get("SLURM_CPU_BIND_TYPE")?,
            env.get("SLURM_CPU_BIND_LIST")?,
        ]
        .concat();
        let listed = cpu_bind::task_cpus(&binding, self.tasks, &here.node.domains)?;
        Some(
            listed
                .iter()
                .map(|cpus| cpus.intersection(&here.online))
                .collect(),
        )
    }
}

fn unknown_gpus(cause: &str) -> Error {
    Error::ambiguous(
        format!("cannot tell which GPUs the step has, since {cause}"),
        "ask for them with --gpus-per-node and no --gpu-bind, or use the plugin",
    )
}
