//! Advice for a task that is far from its GPUs. Each remedy is first tried on a copy of the step, and is given only if
//! it works.

use std::cell::OnceCell;

use super::nearness::{Nearness, cpus_near};
use super::{MAX_GPUS, distance, place};
use crate::{Advice, CpuSet, Gpu, Interface, Locality, Node, Request, Step, StepCpus, StepKind};

const WHOLE_NODE: &str = "take the whole node: use no -c, and --exclusive only on sbatch or salloc";

/// A change to the launch.
#[derive(Clone, Copy, PartialEq)]
enum Remedy {
    /// Add the option `cpus`.
    CpusOption,
    /// Keep `-c`, but choose from all the job's CPUs.
    Overcommit,
    /// All the job's CPUs.
    JobsCpus,
    /// As many CPUs as now, but from the GPUs' sockets.
    OtherCores,
    /// All the node's CPUs.
    WholeNode,
}

/// The smallest change comes first.
const REMEDIES: [Remedy; 5] = [
    Remedy::CpusOption,
    Remedy::Overcommit,
    Remedy::JobsCpus,
    Remedy::OtherCores,
    Remedy::WholeNode,
];

/// The remedies for one step's tasks on a node.
pub struct Remedies<'a> {
    node: &'a Node,
    step: &'a Step,
    request: Request,
    /// For each remedy, the GPUs whose tasks would still be far; `None` if it is of no use here.
    still_far: [OnceCell<Option<Vec<&'a Gpu>>>; REMEDIES.len()],
}

impl<'a> Remedies<'a> {
    /// For a step that was mapped with this `request`.
    pub fn new(node: &'a Node, step: &'a Step, request: Request) -> Self {
        Self {
            node,
            step,
            request,
            still_far: Default::default(),
        }
    }

    /// For a task on `cpus` whose own GPUs are `gpus`. `None` if the node does not tell.
    pub fn nearness(&self, cpus: &CpuSet, gpus: &[&Gpu]) -> Option<Nearness> {
        let mut nearness = Nearness::of(self.node, cpus, &localities(gpus))?;
        if !nearness.is_near() {
            nearness.remedy = Some(Advice::new(|interface| self.advice(gpus, interface)));
        }
        Some(nearness)
    }

    /// Whether the task on these GPUs would be near if its step had the CPUs that its job leaves idle.
    pub(crate) fn has_idle_cores_near(&self, gpus: &[&Gpu]) -> bool {
        // The job's other steps may need them.
        !self.step.cpus.job.has_more_gpus
            && (self.cures(Remedy::Overcommit, gpus) || self.cures(Remedy::JobsCpus, gpus))
    }

    fn advice(&self, gpus: &[&Gpu], interface: Interface) -> String {
        let step = self.step;
        if step.keeps_all_gpus() && !step.is_one_task_on_one_gpu() {
            return "a launcher keeps its CPUs, so move its workers with gpu-remap exec, or start a task for each GPU".to_owned();
        }
        let Some(allocated) = &step.cpus.allocated else {
            return if self.request.cpus() {
                "gpu-remap has no remedy, since it cannot tell which CPUs the step has".to_owned()
            } else {
                format!("use {}", self.flag(interface))
            };
        };
        let remedy = REMEDIES
            .into_iter()
            .find(|remedy| self.cures(*remedy, gpus));
        if remedy == Some(Remedy::CpusOption) {
            return format!("use {}", self.flag(interface));
        }
        let near = allocated.overlap(&cpus_near(self.node, &localities(gpus)));
        let cause = match near {
            0 => "Slurm gave the step no core near the GPU",
            _ => "the step has too few cores near the GPU",
        };
        let mut advice = match remedy {
            Some(remedy) => format!("{cause}, so {}", self.text_of(remedy)),
            None if self.with_remedy(Remedy::WholeNode).is_some() => {
                return "even the whole node has too few cores near the GPU for so many tasks"
                    .to_owned();
            }
            None => return cause.to_owned(),
        };
        if !self.is_moved() {
            advice += &format!(", with {}", self.flag(interface));
        }
        advice
    }

    fn is_moved(&self) -> bool {
        self.request.cpus()
            && self
                .step
                .options
                .typed_cpu_bind
                .is_none_or(|form| form == "none")
    }

    fn flag(&self, interface: Interface) -> String {
        let mut request = self.request.with_cpus();
        request.verbose = false;
        let flag = match interface {
            Interface::Plugin => format!("--gpu-remap={request}"),
            Interface::Exec => interface.srun(&request.to_string()),
        };
        match self.step.options.typed_cpu_bind {
            Some(form) if form != "none" => format!("{flag} and no --cpu-bind"),
            _ => flag,
        }
    }

    /// On `srun`, `-c` and `--exclusive` both imply `--exact`, and the step then gets each socket's lowest cores.
    fn text_of(&self, remedy: Remedy) -> String {
        let job = &self.step.cpus.job;
        let idle_ones = if job.has_more_gpus {
            "if no other step needs them, give the step the job's idle cores"
        } else {
            "give the step the job's idle cores"
        };
        match remedy {
            Remedy::Overcommit => {
                format!("{idle_ones}: add --overcommit to srun, which keeps its -c")
            }
            Remedy::JobsCpus => {
                let without = if job.may_own_node {
                    "no -c, and --exclusive only on sbatch or salloc"
                } else {
                    "no -c or --exact on srun"
                };
                format!("{idle_ones}: use {without}")
            }
            Remedy::OtherCores if domains_are_sockets(self.node) => {
                "add --gres-flags=enforce-binding to the job, which then waits for such cores"
                    .to_owned()
            }
            Remedy::OtherCores => "ask an administrator for SlurmdParameters=numa_node_as_socket, \
                and add --gres-flags=enforce-binding to the job"
                .to_owned(),
            _ if job.may_own_node => {
                format!("{WHOLE_NODE}, unless the job has that, and the other cores are set aside")
            }
            _ => WHOLE_NODE.to_owned(),
        }
    }

    fn cures(&self, remedy: Remedy, gpus: &[&Gpu]) -> bool {
        let still_far =
            self.still_far[remedy as usize].get_or_init(|| self.far_in(&self.with_remedy(remedy)?));
        still_far
            .as_ref()
            .is_some_and(|far| gpus.iter().all(|gpu| !far.contains(gpu)))
    }

    /// The step as it would be after the remedy. `None` if the remedy does not apply.
    fn with_remedy(&self, remedy: Remedy) -> Option<Step> {
        let node = self.node;
        let StepCpus {
            allocated,
            per_task,
            job,
        } = &self.step.cpus;
        let count = |cpus: &Option<CpuSet>| cpus.as_ref().map_or(0, CpuSet::len);
        let job_has_more = count(&job.usable) > count(allocated);
        let is_in_slurm = self.step.kind == StepKind::Tasks;
        let mut step = self.step.clone();
        step.options.typed_cpu_bind = None;
        step.forked = None;
        match remedy {
            Remedy::CpusOption if !self.is_moved() => {}
            Remedy::Overcommit if job_has_more && per_task.is_some() => {
                step.cpus.allocated = job.usable.clone()
            }
            Remedy::JobsCpus if job_has_more || (job.has_all_cpus && per_task.is_some()) => {
                step.cpus.allocated = job.usable.clone();
                step.cpus.per_task = None;
            }
            Remedy::OtherCores
                if is_in_slurm && !job.has_all_cpus && self.can_bind_to_one_domain() =>
            {
                step.cpus.allocated = cpus_near(node, &localities(&self.gpus()?)).non_empty();
                return (count(&step.cpus.allocated) >= count(allocated)).then_some(step);
            }
            Remedy::WholeNode if is_in_slurm && !node.domains.is_empty() => {
                let all = node
                    .domains
                    .iter()
                    .map(|domain| &domain.cpus)
                    .fold(CpuSet::default(), CpuSet::with);
                step.cpus.allocated = node
                    .first_threads(&all, step.options.threads_per_core)
                    .non_empty();
                step.cpus.per_task = None;
                step.cpus.job.has_all_cpus = true;
            }
            _ => return None,
        }
        Some(step)
    }

    /// `enforce-binding` keeps a job to its GPUs' sockets, but does not balance its cores among them.
    fn can_bind_to_one_domain(&self) -> bool {
        let gpus = self.gpus().unwrap_or_default();
        let is_one = gpus
            .iter()
            .all(|gpu| gpu.locality.numa == gpus[0].locality.numa);
        is_one && every_domain_has_a_gpu(self.node)
    }

    /// The step's GPUs, in PCI order.
    fn gpus(&self) -> Option<Vec<&'a Gpu>> {
        let indices = self.step.gpus.iter();
        let gpus = indices.map(|index| self.node.gpu_of(self.node.gres.get(index.0 as usize)?));
        let mut gpus: Vec<&Gpu> = gpus.collect::<Option<_>>()?;
        gpus.sort_by_key(|gpu| gpu.pci);
        Some(gpus)
    }

    /// The GPUs of the tasks that `cpus` would leave far.
    fn far_in(&self, step: &Step) -> Option<Vec<&'a Gpu>> {
        let gpus = self.gpus()?;
        if step.cpus.allocated.is_none() || !(1..=MAX_GPUS).contains(&gpus.len()) {
            return None;
        }
        let placement = place(
            self.node,
            step,
            self.request.with_cpus(),
            &localities(&gpus),
        );
        let mut far = Vec::new();
        for (rank, cpus) in placement.cpus.iter().enumerate() {
            let own: Vec<&Gpu> = placement
                .share(rank)
                .map(|position| gpus[position.0])
                .collect();
            if Nearness::of(self.node, cpus, &localities(&own)).is_some_and(|task| !task.is_near())
            {
                far.extend(own);
            }
        }
        far.dedup();
        Some(far)
    }
}

fn localities<'a>(gpus: &[&'a Gpu]) -> Vec<&'a Locality> {
    gpus.iter().map(|gpu| &gpu.locality).collect()
}

fn domains_are_sockets(node: &Node) -> bool {
    let with_cpus = node.domains.iter().filter(|domain| !domain.cpus.is_empty());
    distance::sockets(node).len() == with_cpus.count()
}

/// Slurm matches GPUs to cores by socket. `numa_node_as_socket` helps only if every NUMA domain has a GPU. Otherwise
/// some cores are near no GPU, and some steps do not start.
pub fn every_domain_has_a_gpu(node: &Node) -> bool {
    let has_gpu = |id: u32| node.gpus.iter().any(|gpu| gpu.locality.numa == Some(id));
    node.domains
        .iter()
        .all(|domain| domain.cpus.is_empty() || has_gpu(domain.id))
}
