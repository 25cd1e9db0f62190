//! A bound task sees only its own GPUs in its variables. It learns the step's GPUs from the node's other tasks, and
//! from `scontrol`.

use super::Process;
use super::node_view::NodeView;
use crate::mapping::{Meaning, Overrides, likelier_meaning};
use crate::slurm::Binding;
use crate::{Gres, GresIndex, GresSet, Node, Step};

/// What one task tells the node's other tasks.
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct PeerReport {
    listed_by_slurm: GresSet,
    is_confined: bool,
}

/// The combined reports of the node's tasks.
#[derive(Default, Clone)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct PeerSummary {
    /// All the numbers in the tasks' `SLURM_STEP_GPUS`.
    pub(super) listed_by_slurm: GresSet,
    /// Whether all the tasks reported in time.
    pub(super) all_met: bool,
    /// Whether all the tasks reported in time, and none of them is confined.
    pub(super) all_reach: bool,
    /// The job's GPUs on this node, if Slurm had to be asked and has answered.
    pub(super) job_gpus: Option<GresSet>,
}

impl Process {
    /// `None` if the task needs nothing from its peers. That is true either for all the node's tasks or for none.
    pub fn report_for_peers(&self, here: &NodeView) -> Option<PeerReport> {
        let task = self.slurm.as_ref()?;
        if task.is_job || self.record.is_some() {
            return None;
        }
        // Even `none` is subject to `allow-task-sharing`, which Slurm does not export.
        self.env.get("SLURMD_TRES_BIND")?;
        let count = self.gpu_count();
        let listed_by_slurm = task.listed_by_slurm(&self.env);
        let binding = Binding::of_task(&self.env);
        let is_confined = here.open_count() < count;
        let tells_all = if here.node.constrained {
            binding == Binding::None
                || count <= 1
                || (is_confined && binding.confines_all_or_none(count))
        } else {
            count == 0
                || count == here.node.gres.len()
                || (binding == Binding::None && !may_be_positions(&listed_by_slurm, count))
        };
        (!tells_all).then_some(PeerReport {
            listed_by_slurm,
            is_confined,
        })
    }

    /// Combines `all` the reports. It calls `ask_for_jobs_gpus` only if the numbers are ambiguous, or if the tasks are
    /// to be `placed` and their lists lack some of the step's GPUs.
    pub fn conclude(
        &self,
        here: &NodeView,
        all: &[PeerReport],
        placed: bool,
        ask_for_jobs_gpus: impl FnOnce() -> Option<GresSet>,
    ) -> PeerSummary {
        let count = self.gpu_count();
        let listed_by_slurm: GresSet = all
            .iter()
            .flat_map(|task| task.listed_by_slurm.iter().copied())
            .collect();
        let is_unsettled =
            may_be_positions(&listed_by_slurm, count) || (placed && listed_by_slurm.len() < count);
        let all_met = all.len() == self.local_size();
        PeerSummary {
            all_met,
            all_reach: all_met && all.iter().all(|task| !task.is_confined),
            job_gpus: if is_unsettled && !here.node.constrained {
                ask_for_jobs_gpus()
            } else {
                None
            },
            listed_by_slurm,
        }
    }
}

/// Under `allow-task-sharing`, Slurm writes positions in the step's list in place of GRES indices.
pub(super) fn may_be_positions(listed_by_slurm: &[GresIndex], count: usize) -> bool {
    listed_by_slurm
        .iter()
        .all(|index| (index.0 as usize) < count)
}

impl PeerSummary {
    /// Decides what the task's `own` numbers in `SLURM_STEP_GPUS` mean, where that needs the numbers of its peers.
    pub(super) fn interpret(
        &self,
        own: &GresSet,
        node: &Node,
        step: &Step,
        overrides: &mut Overrides,
    ) {
        // A task cannot see whether Slurm has UUIDs for MIG instances that are not its own.
        let is_confined = node.constrained && !node.gres.iter().any(Gres::is_instance);
        let has_uuids = node.gres.iter().any(|gres| gres.uuid.is_some());
        if has_uuids || (is_confined && step.options.sharing != Some(true)) {
            return;
        }
        let meaning = likelier_meaning(
            &[&own[..], &self.listed_by_slurm].concat(),
            &step.gpus,
            is_confined,
        );
        overrides.meaning = Some(meaning);

        let at_position = |number: &GresIndex| step.gpus.get(number.0 as usize);
        let has_two_readings = may_be_positions(own, step.gpus.len())
            && own.iter().any(|number| at_position(number) != Some(number));
        if meaning == Meaning::Indices && has_two_readings && !node.constrained && !self.all_met {
            overrides.doubt_about_meaning = Some(format!(
                "the task keeps Slurm's GPUs {own}, which are wrong if the step has allow-task-sharing, and a late peer \
                 left that unknown; drop allow-task-sharing, or start gpu-remap exec in all tasks at once"
            ));
        }
    }
}
