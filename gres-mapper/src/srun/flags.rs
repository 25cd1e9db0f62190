//! The flags of `srun` that bear on a launch, as they are typed.

use std::num::NonZeroU16;

use clap::Parser;

use super::distribution::Distribution;
use super::other_flags::IgnoredFlags;
use crate::slurm::SrunOptions;
use crate::stock::CpuFlags;
use crate::{Error, Request};

/// `explain` takes them among its own.
#[derive(Parser, Debug, Clone, Default, PartialEq)]
#[command(no_binary_name = true, args_override_self = true, infer_long_args = true, about = None, long_about = None)]
pub struct Flags {
    /// The plugin's mode and options
    #[arg(long, value_name = "MODE,OPTION,...", num_args = 0..=1, require_equals = true, default_missing_value = "repair")]
    pub gpu_remap: Option<Request>,
    /// How many nodes; the first is shown
    #[arg(short = 'N', long, value_name = "N", value_parser = fewest)]
    pub(super) nodes: Option<NonZeroU16>,
    /// How many tasks
    #[arg(short, long, value_name = "N")]
    pub(super) ntasks: Option<NonZeroU16>,
    /// How many tasks on each node
    #[arg(long, value_name = "N", alias = "tasks-per-node")]
    pub(super) ntasks_per_node: Option<NonZeroU16>,
    /// How many GPUs the step takes of the allocation, lowest first
    #[arg(short = 'G', long, value_name = "N", value_parser = count)]
    pub(super) gpus: Option<NonZeroU16>,
    /// Like --gpus, for each node
    #[arg(long, value_name = "N", value_parser = count)]
    pub(super) gpus_per_node: Option<NonZeroU16>,
    /// GPUs for each node, as gpu:N
    #[arg(long, value_name = "LIST")]
    pub(super) gres: Option<String>,
    /// How many GPUs each task asks for
    #[arg(long, value_name = "N", value_parser = count, conflicts_with = "ntasks_per_gpu")]
    pub(super) gpus_per_task: Option<NonZeroU16>,
    /// GPUs for each task, as gres/gpu=N
    #[arg(long, value_name = "LIST")]
    pub(super) tres_per_task: Option<String>,
    /// How many tasks share a GPU
    #[arg(long, value_name = "N", alias = "ntasks-per-tres")]
    pub(super) ntasks_per_gpu: Option<NonZeroU16>,
    /// none, closest, single:N, per_task:N, map_gpu:LIST or mask_gpu:LIST
    #[arg(long, value_name = "FORM")]
    pub(super) gpu_bind: Option<String>,
    /// The GPU binding, as gres/gpu:FORM
    #[arg(long, value_name = "LIST")]
    pub(super) tres_bind: Option<String>,
    /// Only allow-task-sharing affects the prediction
    #[arg(long, value_name = "FLAGS")]
    pub(super) gres_flags: Option<String>,
    /// How many CPUs each task asks for
    #[arg(short, long, value_name = "N")]
    pub(super) cpus_per_task: Option<NonZeroU16>,
    /// Give the step only the CPUs that it asks for, as -c does
    #[arg(long)]
    exact: bool,
    /// Keep -c from implying --exact
    #[arg(short = 'O', long)]
    overcommit: bool,
    /// On srun, this implies --exact
    #[arg(long, value_name = "KIND", num_args = 0..=1, require_equals = true, default_missing_value = "")]
    pub(super) exclusive: Option<String>,
    /// How many threads of each core the tasks may use
    #[arg(long, value_name = "N")]
    pub(super) threads_per_core: Option<NonZeroU16>,
    /// nomultithread is the same as --threads-per-core=1
    #[arg(long, value_name = "HINT", value_parser = ["nomultithread", "multithread", "compute_bound", "memory_bound"])]
    pub(super) hint: Option<String>,
    /// none, sockets, cores, threads, map_cpu:LIST, mask_cpu:LIST, map_ldom:LIST or mask_ldom:LIST
    #[arg(long, value_name = "FORM", alias = "cpu_bind")]
    pub(super) cpu_bind: Option<String>,
    /// block, cyclic or plane=N over the nodes, and after a colon block, cyclic or fcyclic over the sockets
    #[arg(short = 'm', long, value_name = "FORM")]
    pub(super) distribution: Option<Distribution>,
    /// none, local, map_mem:LIST or mask_mem:LIST, each also after prefer,
    #[arg(long, value_name = "FORM")]
    pub mem_bind: Option<String>,
    #[arg(long, hide = true)]
    external_launcher: bool,
    #[command(flatten)]
    pub(super) others: IgnoredFlags,
    /// A job script; sbatch with its flags and a script; a whole srun line; or, after flags of srun, a program
    #[arg(trailing_var_arg = true, value_name = "JOB")]
    pub(super) rest: Vec<String>,
}

/// The count of `4` or `a100:4`.
fn count(text: &str) -> Result<NonZeroU16, String> {
    let number = text.rsplit(':').next().unwrap_or("");
    number
        .parse()
        .map_err(|_| "expected a count above 0, as in 4 or a100:4".to_owned())
}

/// The 2 of `2` or `2-4`.
fn fewest(text: &str) -> Result<NonZeroU16, String> {
    count(text.split('-').next().unwrap_or(""))
}

pub(super) fn size(count: Option<NonZeroU16>) -> Option<usize> {
    count.map(|count| count.get().into())
}

/// How large a step is.
pub struct Size {
    /// The number of nodes.
    pub nodes: usize,
    /// The number of tasks on all nodes.
    pub all_tasks: usize,
    /// The number of tasks on the first node.
    pub tasks: usize,
    /// The number of GPUs on the first node.
    pub gpus: usize,
}

impl Flags {
    /// Whether no flag describes a step.
    pub fn is_empty(&self) -> bool {
        let mut flags = self.clone();
        flags.gpu_remap = None;
        flags.rest.clear();
        flags == Self::default()
    }

    /// The flags that were given and that the model ignores, each as `--name`.
    pub fn passed_over(&self) -> Vec<String> {
        let mut names = self.others.0.clone();
        if self
            .hint
            .as_ref()
            .is_some_and(|hint| hint.ends_with("_bound"))
        {
            names.push("hint".to_owned());
        }
        if self.gres.is_some() && self.gpus_in_gres().is_none() {
            names.push("gres".to_owned());
        }
        names.iter().map(|name| format!("--{name}")).collect()
    }

    /// The program and its arguments.
    pub fn program(&self) -> &[String] {
        &self.rest
    }

    pub(super) fn gpus_on_node(&self) -> Option<usize> {
        size(self.gpus_per_node).or(self.gpus_in_gres())
    }

    /// Whether any flag asks for GPUs.
    pub fn asks_for_gpus(&self) -> bool {
        self.gpus_on_node().is_some()
            || self.gpus.is_some()
            || self.ntasks_per_gpu.is_some()
            || self.options().gpus_per_task().is_some()
    }

    /// The count in an item such as `gpu`, `gpu:4` or `gpu:a100:4`.
    fn gpus_in_gres(&self) -> Option<usize> {
        let items = self.gres.as_ref()?.split(',');
        let of_gpus =
            items.filter(|item| item.trim_start_matches("gres/").split(':').next() == Some("gpu"));
        let counts = of_gpus.map(|item| {
            item.rsplit(':')
                .next()
                .and_then(|last| last.parse::<u16>().ok())
                .unwrap_or(1)
        });
        counts.map(usize::from).reduce(|sum, count| sum + count)
    }

    /// The options that the plugin would find in `srun`.
    pub fn options(&self) -> SrunOptions {
        let typed = self.gpus_per_task.map(|count| format!("gres/gpu={count}"));
        let mut options = SrunOptions {
            tres_bind_given: self.tres_bind.is_some(),
            gpu_bind_given: self.gpu_bind.is_some(),
            tres_per_task: typed.or(self.tres_per_task.clone()).unwrap_or_default(),
            tasks_per_gpu: size(self.ntasks_per_gpu),
            sharing: self
                .gres_flags
                .as_ref()
                .is_some_and(|flags| flags.contains("allow-task-sharing")),
            external_launcher: self.external_launcher,
            ..SrunOptions::default()
        };
        let per_task = options
            .gpus_per_task()
            .map(|count| format!("per_task:{count}"));
        let single = options.tasks_per_gpu.map(|count| format!("single:{count}"));
        let of_gpus = |form: String| format!("gres/gpu:{form}");
        let typed = self
            .gpu_bind
            .clone()
            .map(of_gpus)
            .or(self.tres_bind.clone());
        options.tres_bind = typed
            .or(per_task.or(single).map(of_gpus))
            .unwrap_or_default();
        options
    }

    /// The flags that affect CPUs.
    pub fn cpu_flags(&self) -> CpuFlags<'_> {
        let one_thread = (self.hint.as_deref() == Some("nomultithread")).then_some(1);
        let form = self.cpu_bind.as_deref().unwrap_or("");
        let form = form
            .trim_start_matches("verbose")
            .trim_start_matches("quiet")
            .trim_end_matches(",verbose");
        CpuFlags {
            per_task: size(self.cpus_per_task),
            threads_per_core: size(self.threads_per_core).or(one_thread),
            exact: self.exact || self.exclusive.is_some(),
            overcommit: self.overcommit,
            bind: Some(form.trim_start_matches(',')).filter(|form| !form.is_empty()),
            over_sockets: self.distribution.unwrap_or_default().over_sockets,
        }
    }

    /// For a job that has so many GPUs on each node. Tasks and GPUs are spread evenly, the first node getting the most.
    pub fn size(&self, allocated: usize) -> Result<Size, Error> {
        let on_each = size(self.ntasks_per_node);
        let filled = size(self.ntasks)
            .zip(on_each)
            .map(|(all, each)| all.div_ceil(each));
        let nodes = size(self.nodes).or(filled).unwrap_or(1);
        let on_node = self.gpus_on_node();
        let asked = on_node.or(size(self.gpus).map(|all| all.div_ceil(nodes)));
        if asked == Some(0) || self.gres.as_deref() == Some("none") {
            return Err(Error::invalid(
                "--gres asks for no GPU",
                "name some, as in --gres=gpu:4",
            ));
        }
        let offered = asked.unwrap_or(allocated);

        let each = self.options().gpus_per_task();
        let per_gpu = size(self.ntasks_per_gpu);
        let implied = each
            .map(|each| offered / each)
            .or(per_gpu.map(|tasks| offered * tasks));
        let all_tasks =
            size(self.ntasks).unwrap_or(nodes * on_each.or(implied).unwrap_or(1).max(1));
        if all_tasks < nodes || on_each.is_some_and(|each| each * nodes < all_tasks) {
            return Err(Error::invalid(
                format!("-n{all_tasks} does not fit -N{nodes} and --ntasks-per-node"),
                "correct one",
            ));
        }
        let tasks = match on_each {
            Some(each) if !self.distribution.unwrap_or_default().takes_turns() => {
                each.min(all_tasks - (nodes - 1))
            }
            _ => all_tasks.div_ceil(nodes),
        };

        let needed = each
            .map(|each| each * tasks)
            .or(per_gpu.map(|per_gpu| tasks.div_ceil(per_gpu)));
        let gpus = asked.max(needed).unwrap_or(allocated);
        let most = offered.min(allocated);
        if gpus > most {
            return Err(Error::invalid(
                format!("the flags ask for {gpus} GPUs, but there are {most}"),
                "ask for fewer, or allocate more",
            ));
        }
        Ok(Size {
            nodes,
            all_tasks,
            tasks,
            gpus,
        })
    }
}
