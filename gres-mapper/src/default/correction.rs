//! Whether Slurm's variables select the wrong GPUs for a task, and which values Slurm should have written.
//!
//! A *position* is a place in the step's lists. In a step on GPUs 1, 2, 3 and 7, GPU 7 has position 3.

use crate::slurm::{Slurmstepd, StepFacts, is_bound_to_none, positions_by_binding, release};
use crate::text::{listed, printable};
use crate::{Change, Environment, Error, Gres, GresSet, Node};

const STEP_GPUS: &str = "SLURM_STEP_GPUS";
/// The variables in which Slurm selects GPUs. `Flags=` in `gres.conf` can turn off each of them.
const SELECTORS: [&str; 4] = [
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "GPU_DEVICE_ORDINAL",
];
/// The only variables of a task that the default reads.
pub const TASK_VARIABLES: [&str; 7] = [
    SELECTORS[0],
    SELECTORS[1],
    SELECTORS[2],
    SELECTORS[3],
    STEP_GPUS,
    "SLURMD_TRES_BIND",
    "SLURM_SHARDS_ON_NODE",
];

/// The step's variables and settings, saved before Slurm writes each task's variables.
pub(super) struct StepLists {
    pub gpus: GresSet,
    env: Environment,
    confinement: Confinement,
    /// `--gres-flags=allow-task-sharing`, which only `srun` knows. `None` if `srun` did not forward it.
    sharing: Option<bool>,
    /// Whether this release gives a task positions in place of GRES indices under `allow-task-sharing`.
    sharing_gives_positions: bool,
    /// With UUIDs, or with a MIG instance anywhere on the node, Slurm gives a bound task its true GRES indices.
    binds_by_index: bool,
    /// Whether the tasks are the daemons of `mpirun` or of another launcher.
    is_launcher: bool,
}

/// Which GPUs the device cgroup lets a task open.
enum Confinement {
    /// All of the node's: there is no `ConstrainDevices`.
    None,
    /// The step's, or those bound to the task.
    Step,
    /// All of the job's. The node has Slurm's list of devices.
    Job(Node),
    Unknown,
}

/// The result for one task. It is empty if Slurm's variables are right.
#[derive(Default)]
pub(super) struct Correction {
    pub changes: Vec<Change>,
    /// The positions of the GPUs that the task lacks without the changes.
    pub lost: Vec<usize>,
    /// Why a variable stays although it may be wrong.
    pub doubt: Option<Error>,
}

impl Correction {
    pub fn uncertain(doubt: Error) -> Self {
        Self {
            doubt: Some(doubt),
            ..Self::default()
        }
    }
}

impl StepLists {
    pub fn new(gpus: GresSet, facts: &StepFacts, stepd: &impl Slurmstepd) -> Self {
        let lists = || SELECTORS.iter().filter_map(|name| facts.env.get(name));
        let devices = stepd.device_list();
        let has_mig = devices
            .iter()
            .flat_map(|node| &node.gres)
            .any(Gres::is_instance);
        let has_uuids = lists().any(|list| list.contains("GPU-") || list.contains("MIG-"));
        let confinement = match devices {
            Some(node) if !node.constrained => Confinement::None,
            // Slurm has made no device filter for the step.
            Some(node) if stepd.last_allowed() == Some(GresSet::default()) => {
                Confinement::Job(node)
            }
            Some(_) => Confinement::Step,
            // Slurm's private list of devices is not available. But Slurm numbers a confined step's GPUs from 0, so the
            // numbers show the confinement.
            None if lists().any(|list| list == listed(0..gpus.len())) => {
                if gpus.counts_from_zero() {
                    Confinement::Unknown
                } else {
                    Confinement::Step
                }
            }
            None if lists().any(|list| list == gpus.to_string()) => Confinement::None,
            None => Confinement::Unknown,
        };
        Self {
            gpus,
            env: facts.env.clone(),
            confinement,
            sharing: facts.launch.as_ref().map(|launch| launch.sharing),
            sharing_gives_positions: facts.host.slurm.is_some_and(|version| {
                version >= release::SHARING_BY_POSITION && release::is_checked(version)
            }),
            binds_by_index: has_mig || has_uuids,
            is_launcher: facts.launch.as_ref().is_some_and(|launch| launch.launcher),
        }
    }

    /// Tests the task with local rank `rank` and environment `task`.
    pub fn correct(&self, rank: usize, task: &Environment, stepd: &impl Slurmstepd) -> Correction {
        match self.intended_positions(rank, task, stepd) {
            Ok(Some(positions)) => self.select(&positions, task),
            Ok(None) => Correction::default(),
            Err(doubt) => Correction::uncertain(doubt),
        }
    }

    /// The GPUs that Slurm meant the task to have. `None` if Slurm has no fault in this kind of task.
    fn intended_positions(
        &self,
        rank: usize,
        task: &Environment,
        stepd: &impl Slurmstepd,
    ) -> Result<Option<Vec<usize>>, Error> {
        if let Confinement::Job(node) = &self.confinement {
            let open = stepd.open_files(node);
            let accessible = node.indexed().filter(|(_, gres)| gres.is_among(&open));
            if accessible.map(|(index, _)| index).collect::<GresSet>() != self.gpus {
                return Err(doubt(
                    "Slurm confines only the job, and the task can open other GPUs than the step's",
                ));
            }
        }
        if SELECTORS
            .iter()
            .all(|name| task.get(name) == self.env.get(name))
        {
            return Ok(None);
        }
        let all = Some((0..self.gpus.len()).collect());
        let Some(named) = task.get(STEP_GPUS) else {
            // Slurm has removed the variables, so the task sees every GPU that it can open.
            return match self.confinement {
                Confinement::None => Ok(all),
                Confinement::Step | Confinement::Job(_) => Ok(None),
                Confinement::Unknown => Err(doubt(
                    "Slurm removed the task's GPU variables, and it is not known whether the task is confined",
                )),
            };
        };
        if is_bound_to_none(task) {
            return Ok(all);
        }
        if self.binds_by_index {
            return Ok(None);
        }
        match self.confinement {
            Confinement::None => self.without_confinement(&named.parse()?),
            Confinement::Job(_) if !self.is_launcher => self.in_the_jobs_cgroup(rank, task),
            _ => Ok(None),
        }
    }

    /// For a bound task that can open all the node's GPUs, and has `named` in `SLURM_STEP_GPUS`.
    fn without_confinement(&self, named: &GresSet) -> Result<Option<Vec<usize>>, Error> {
        let positions: Vec<usize> = named.iter().map(|number| number.0 as usize).collect();
        let are_positions = self.sharing == Some(true)
            && self.sharing_gives_positions
            && positions.iter().all(|position| *position < self.gpus.len());
        if are_positions {
            Ok(Some(positions))
        } else if named.iter().all(|index| self.gpus.contains(index)) {
            Ok(None)
        } else {
            Err(doubt(&format!(
                "Slurm gave a task GPUs {named}, which are not all the step's, and it is not known how Slurm counted"
            )))
        }
    }

    /// Only the job is confined. Slurm assumes that each bound task is confined too, and so gives every task the first
    /// positions.
    fn in_the_jobs_cgroup(
        &self,
        rank: usize,
        task: &Environment,
    ) -> Result<Option<Vec<usize>>, Error> {
        let tres_bind = task.get("SLURMD_TRES_BIND").unwrap_or("");
        match (
            self.sharing,
            positions_by_binding(tres_bind, self.gpus.len(), rank),
        ) {
            // Here Slurm knows that the task is not confined.
            (Some(true), _) => Ok(None),
            (Some(false), Some(positions)) => Ok(Some(positions)),
            _ => Err(doubt(
                "Slurm confines only the job, and it is not known which GPUs the binding gives each task",
            )),
        }
    }

    /// Gives each variable that is wrong the entries at `positions` of its own list for the step.
    fn select(&self, positions: &[usize], task: &Environment) -> Correction {
        let mut correction = Correction::default();
        for name in SELECTORS {
            let value = task.get(name);
            // A variable that Slurm did not write for the task may be the user's.
            if value == self.env.get(name) {
                continue;
            }
            let right = self.entries(name, positions);
            if right.as_deref() == value {
                continue;
            }
            if right.is_none() || !self.is_from_slurm(name, task) {
                correction.doubt = Some(doubt(&format!(
                    "a task has {name}={}, which Slurm did not write",
                    printable(value.unwrap_or(""))
                )));
                continue;
            }
            correction.changes.push(Change::new(name, right));
            correction.lost.extend(self.lost(name, value, positions));
        }
        if !correction.changes.is_empty() {
            let indices = positions.iter().map(|position| self.gpus[*position]);
            correction
                .changes
                .push(Change::set(STEP_GPUS, listed(indices)));
        }
        correction
    }

    /// The entries at `positions` of the step's value of a variable. `None` unless it has one entry for each GPU.
    fn entries(&self, name: &str, positions: &[usize]) -> Option<String> {
        let list: Vec<&str> = self.env.get(name)?.split(',').collect();
        (list.len() == self.gpus.len()).then(|| listed(positions.iter().map(|at| list[*at])))
    }

    /// Whether the task's value comes from Slurm, and not from another plugin. Slurm writes it together with
    /// `SLURM_STEP_GPUS`: either the same text, or the step's entries for the GPUs that are named there.
    fn is_from_slurm(&self, name: &str, task: &Environment) -> bool {
        let named = task.get(STEP_GPUS);
        let position = |number| {
            self.gpus
                .iter()
                .position(|index| index.to_string() == number)
        };
        let positions: Option<Vec<usize>> = named.unwrap_or("").split(',').map(position).collect();
        let entries = positions.and_then(|positions| self.entries(name, &positions));
        task.get(name) == named || (entries.is_some() && task.get(name) == entries.as_deref())
    }

    /// The `positions` that are missing from this `value` of a variable. If the variable is not set, none is missing.
    fn lost(&self, name: &str, value: Option<&str>, positions: &[usize]) -> Vec<usize> {
        let is_lost = |position: &usize| match (value, self.entries(name, &[*position])) {
            (Some(value), Some(own)) => value.split(',').all(|entry| entry != own),
            _ => false,
        };
        positions.iter().copied().filter(is_lost).collect()
    }
}

fn doubt(cause: &str) -> Error {
    Error::ambiguous(cause, "pass --gpu-remap to srun, which reads the node")
}
