//! The subcommands, each with its arguments. The help, the man pages and the completions are all generated from here.

mod check;
mod doctor;
mod exec;
mod explain;
mod manual;
mod selftest;
mod show;
mod snapshot;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand, ValueHint};
use clap_complete::Shell;
use node_probe::Probe;

use crate::machine::Files;
use crate::output;

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), env!("BUILD_ID"));
const VALUE_HELP: &str = "One of repair, by-rank, per-task, auto, off, audit, and any of cpus, nic, torch, mps, spare-first, spare-last, local-rank, uuid, verbose, strict";
const VALUE_LONG_HELP: &str = "\
At most one mode and any options, separated by commas.

Modes:
  repair      Each task sees exactly the GPUs that its Slurm flags asked for.
  by-rank     Each task sees all the step's GPUs, its nearest at its local rank.
  per-task    Each task sees only its nearest GPUs, from device 0.
  auto        per-task for a step with a GPU binding, and by-rank for any other; repair where
              that would change how many GPUs a task sees.
  off         Each task keeps what Slurm set.
  audit       Like off. The plugin logs each step that a site's default=repair would change.

Options:
  cpus        With by-rank or per-task: bind each task to the CPUs nearest its GPUs.
  nic         Point UCX, MVAPICH or Slingshot at the nearest NICs.
  torch       Export LOCAL_RANK, LOCAL_WORLD_SIZE, RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
              With one task on each node, a plain torchrun also joins the nodes.
  mps         With per-task: the tasks that share an NVIDIA GPU get one MPS daemon for it.
  spare-first With per-task: the first tasks on a node need no GPU, as many as an even division leaves over.
  spare-last  Like spare-first, for the last tasks on a node.
  local-rank  Export LOCAL_RANK, the position of the task's own GPU.
  uuid        Name GPUs by UUID.
  verbose     Print each task's mapping.
  strict      Fail the task where it would get a warning.";

/// See, predict and fix which GPUs the tasks of a Slurm job get
#[derive(Parser)]
#[command(
    name = "gpu-remap",
    version = VERSION,
    after_help = OVERVIEW,
    after_long_help = format!("{OVERVIEW}\n\nThe value of --gpu-remap=MODE,OPTION,... and --remap\n\n{VALUE_LONG_HELP}\n\n{PLUGIN_ARGUMENTS}"),
)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
}

const PLUGIN_ARGUMENTS: &str = "\
The plugin's arguments, on its line in plugstack.conf:
  default=MODE      For steps that do not pass the flag: repair, audit or off.
  gres_conf=PATH    The gres.conf to read if slurmd's own list of GPUs is not available.";
const OVERVIEW: &str = "\
Examples:
  gpu-remap doctor --job 4711                   why a running job leaves GPUs idle
  gpu-remap explain                             the defect, and its repair
  srun -n4 --gpus=4 gpu-remap show              the GPUs that each task really has
  srun -n4 --gpus=4 gpu-remap exec -- ./prog    run on the right ones, without the plugin

Modes, for 'exec --remap' and 'srun --gpu-remap':
  repair      each task sees exactly the GPUs that its Slurm flags asked for
  by-rank     each task sees all the step's GPUs, its nearest at its local rank
  per-task    each task sees only its nearest GPUs, from device 0
  auto        per-task for a step with a GPU binding, and by-rank for any other
  off         each task keeps what Slurm set

Exit status: 0 for fine, 1 for a finding, 2 for wrong use.";

#[derive(Subcommand)]
enum Action {
    Exec(exec::Exec),
    /// List the GPUs that this process really has
    #[command(after_help = "\
Examples:
  srun -n4 --gpus-per-task=1 --gpu-bind=none gpu-remap show
  srun -n2 --gpus=2 --gpu-remap gpu-remap show --runtime
  gpu-remap show --topology")]
    Show(show::Show),
    /// Predict, offline, what each task gets from stock Slurm and from gpu-remap
    #[command(after_help = "\
Examples:
  gpu-remap explain
  gpu-remap explain job.sh
  gpu-remap explain --example dgx-a100 --allocation 2-5 -n4 --gpus-per-task=1 --remap by-rank
  gpu-remap explain --allocation 1-3,7 srun -N2 --ntasks-per-node=4 --gres=gpu:4 -p gpu --gpu-remap ./prog
  gpu-remap explain --snapshot node.json --allocation 0,3 -n2 --gpu-bind=map_gpu:1,0
  gpu-remap explain --snapshot node.json --allocation 1-3,7 -n4 --gpu-bind=none --site-default")]
    Explain(Box<explain::Explain>),
    /// Validate gres.conf, cgroup.conf and plugstack.conf against this GPU node or login node
    #[command(after_help = "\
Examples:
  gpu-remap check
  gpu-remap check --ignore unconstrained,gres-cores
  gpu-remap check --gres-conf gres.conf.new --node-name gpu07")]
    Check(check::Check),
    /// Write this node's facts as JSON, without host or user names
    #[command(after_help = "\
Example:
  srun --gpus=1 gpu-remap snapshot > node.json")]
    Snapshot(Files),
    /// Find out why a GPU job fails or leaves GPUs idle
    #[command(after_help = "\
Examples:
  gpu-remap doctor --job 4711
  gpu-remap doctor --script job.sh
  srun -N2 -n8 --gpus-per-node=4 gpu-remap doctor -- python solver.py
  gpu-remap doctor --log slurm-4711.out")]
    Doctor(doctor::Doctor),
    /// Compare our model of the GPU driver and runtime with this machine's, for a report
    #[command(after_help = "\
Examples:
  gpu-remap selftest
  srun --gpus=2 gpu-remap selftest")]
    Selftest,
    /// Print completions for a shell
    #[command(after_help = "\
Example:
  source <(gpu-remap completions bash)")]
    Completions {
        /// The shell
        shell: Shell,
    },
    /// Write the man pages into a directory
    #[command(after_help = "\
Example:
  gpu-remap man ~/.local/share/man/man1")]
    Man {
        /// The directory
        #[arg(value_hint = ValueHint::DirPath)]
        directory: PathBuf,
    },
}

impl Arguments {
    /// `exec` starts with every task, so a valid `exec` does not wait for the other subcommands' arguments to be built.
    pub fn read() -> Self {
        let words = || std::env::args_os().skip(1);
        let is_exec = words().next().is_some_and(|word| word == "exec");
        match is_exec.then(|| exec::Exec::try_parse_from(words())) {
            Some(Ok(options)) => Self {
                action: Action::Exec(options),
            },
            _ => Self::parse(),
        }
    }

    pub fn run(self, probe: &Probe) -> ExitCode {
        output::exit_code(match self.action {
            Action::Exec(options) => return exec::run(&options, probe),
            Action::Show(options) => show::run(&options, probe),
            Action::Explain(options) => explain::run(&options),
            Action::Check(options) => check::run(&options, probe),
            Action::Snapshot(options) => snapshot::run(&options, probe),
            Action::Doctor(options) => doctor::run(&options, probe),
            Action::Selftest => selftest::run(),
            Action::Completions { shell } => manual::completions(Self::command(), shell),
            Action::Man { directory } => manual::pages(Self::command(), &directory),
        })
    }
}
