//! The value of `--gpu-remap`: a mode and its options.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::Error;
use crate::text::printable;

/// Which GPUs each task sees.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// The task sees exactly the GPUs that its Slurm flags asked for.
    #[default]
    Repair,
    /// The task sees all the step's GPUs. All tasks see one order, in which the GPU of local task *i* is at position
    /// *i*.
    ByRank,
    /// The task sees only its nearest GPUs. It can still open the step's other GPUs.
    PerTask,
    /// The task keeps Slurm's variables.
    Off,
    /// The task keeps Slurm's variables. The plugin logs each step that `default=repair` would change.
    Audit,
    /// `PerTask` for a step with a GPU binding, and `ByRank` for any other. Where that would change how many GPUs
    /// a task sees, it is `Repair`.
    Auto,
}

const MODES: [(&str, Mode); 6] = [
    ("repair", Mode::Repair),
    ("by-rank", Mode::ByRank),
    ("per-task", Mode::PerTask),
    ("auto", Mode::Auto),
    ("off", Mode::Off),
    ("audit", Mode::Audit),
];
const OPTIONS: [&str; 10] = [
    "uuid",
    "nic",
    "local-rank",
    "verbose",
    "strict",
    "cpus",
    "torch",
    "spare-first",
    "spare-last",
    "mps",
];

impl Mode {
    /// Whether the mode chooses GPUs by distance, and does not keep Slurm's choice.
    pub fn places(self) -> bool {
        matches!(self, Self::ByRank | Self::PerTask | Self::Auto)
    }

    /// Whether the mode may change anything in a task.
    pub fn maps(self) -> bool {
        !matches!(self, Self::Off | Self::Audit)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            MODES
                .iter()
                .find(|(_, mode)| mode == self)
                .map_or("", |(word, _)| word),
        )
    }
}

/// The value of `--gpu-remap`: a mode and its options. It parses from text such as `by-rank,nic`.
/// The default is `repair` with no options.
///
/// The options that work in every mode are fields. The mode, and the options that depend on it, are methods.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    mode: ModeWithOptions,
    /// Name GPUs by UUID.
    pub uuid: bool,
    /// Point UCX, MVAPICH or libfabric at the nearest NICs.
    pub nic: bool,
    /// Export `LOCAL_RANK`.
    pub local_rank: bool,
    /// Export the variables of `torch.distributed`.
    pub torch: bool,
    /// Print each task's mapping.
    pub verbose: bool,
    /// Stop a task that would otherwise get a warning.
    pub strict: bool,
}

/// A mode, with the options that only this mode allows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum ModeWithOptions {
    #[default]
    Repair,
    Off,
    Audit,
    ByRank {
        cpus: bool,
    },
    Auto {
        cpus: bool,
    },
    PerTask {
        cpus: bool,
        mps: bool,
        spare: Option<Spare>,
    },
}

/// Which of a node's tasks need no GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Spare {
    First,
    Last,
}

impl Request {
    /// The variable that modules and profiles can export in place of the flag.
    pub const VARIABLE: &str = "SLURM_GPU_REMAP";

    /// Which GPUs each task sees.
    pub fn mode(self) -> Mode {
        match self.mode {
            ModeWithOptions::Repair => Mode::Repair,
            ModeWithOptions::Off => Mode::Off,
            ModeWithOptions::Audit => Mode::Audit,
            ModeWithOptions::ByRank { .. } => Mode::ByRank,
            ModeWithOptions::Auto { .. } => Mode::Auto,
            ModeWithOptions::PerTask { .. } => Mode::PerTask,
        }
    }

    /// Whether each task is bound to the CPUs nearest its GPUs.
    pub fn cpus(self) -> bool {
        use ModeWithOptions::{Auto, ByRank, PerTask};
        matches!(
            self.mode,
            ByRank { cpus: true } | Auto { cpus: true } | PerTask { cpus: true, .. }
        )
    }

    /// Whether the tasks that share an NVIDIA GPU get an MPS daemon.
    pub fn mps(self) -> bool {
        matches!(self.mode, ModeWithOptions::PerTask { mps: true, .. })
    }

    /// Whether the first tasks on a node need no GPU.
    pub fn spare_first(self) -> bool {
        self.spare() == Some(Spare::First)
    }

    /// Whether the last tasks on a node need no GPU.
    pub fn spare_last(self) -> bool {
        self.spare() == Some(Spare::Last)
    }

    fn spare(self) -> Option<Spare> {
        match self.mode {
            ModeWithOptions::PerTask { spare, .. } => spare,
            _ => None,
        }
    }

    /// The same request with `auto` replaced by `mode`, which is `by-rank` or `per-task`.
    pub(crate) fn resolved(self, mode: Mode) -> Self {
        let mode = match (self.mode, mode) {
            (ModeWithOptions::Auto { cpus }, Mode::ByRank) => ModeWithOptions::ByRank { cpus },
            (ModeWithOptions::Auto { cpus }, _) => ModeWithOptions::PerTask {
                cpus,
                mps: false,
                spare: None,
            },
            (typed, _) => typed,
        };
        Self { mode, ..self }
    }

    /// The same request with the option `cpus`. Any mode but `by-rank` becomes `per-task`.
    pub(crate) fn with_cpus(self) -> Self {
        let mode = match self.mode {
            ModeWithOptions::ByRank { .. } => ModeWithOptions::ByRank { cpus: true },
            _ => ModeWithOptions::PerTask {
                cpus: true,
                mps: self.mps(),
                spare: self.spare(),
            },
        };
        Self { mode, ..self }
    }

    /// The same request in the mode `repair`, without the options that need another mode.
    #[cfg(feature = "internals")]
    pub fn as_repair(self) -> Self {
        Self {
            mode: ModeWithOptions::Repair,
            ..self
        }
    }

    /// The local ranks that get a GPU, on a node with this many `tasks` and `gpus`. The other ranks are spare.
    pub(crate) fn working_ranks(self, tasks: usize, gpus: usize) -> Range<usize> {
        let left_over = match gpus {
            _ if tasks <= gpus => 0,
            // With one GPU no task is ever left over, so one task counts as spare.
            1 => 1,
            _ => tasks % gpus.max(1),
        };
        match self.spare() {
            Some(Spare::First) => left_over..tasks,
            Some(Spare::Last) => 0..tasks - left_over,
            None => 0..tasks,
        }
    }

    /// Whether the mapping depends on NUMA domains and PCI bridges.
    pub fn needs_topology(self) -> bool {
        self.mode().places() || self.nic || self.verbose
    }
}

impl FromStr for Request {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        // A bare flag on sbatch or salloc reaches their steps as "(null)".
        if text.is_empty() || text == "(null)" {
            return Ok(Self::default());
        }
        let mut named_mode = None;
        let mut options = Vec::new();
        for part in text.split(',').map(str::trim) {
            if let Some(option) = OPTIONS
                .iter()
                .find(|option| option.eq_ignore_ascii_case(part))
            {
                options.push(*option);
            } else if let Some(&(_, mode)) = MODES
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(part))
            {
                if let Some(first) = named_mode.replace(mode).filter(|first| *first != mode) {
                    return Err(refusal(&format!("'{first}' and '{mode}' are both modes")));
                }
            } else {
                return Err(refusal(&format!(
                    "unknown mode or option '{}'",
                    printable(part)
                )));
            }
        }
        let has = |option| options.contains(&option);
        Ok(Self {
            mode: ModeWithOptions::new(named_mode.unwrap_or_default(), has)?,
            uuid: has("uuid"),
            nic: has("nic"),
            local_rank: has("local-rank"),
            torch: has("torch"),
            verbose: has("verbose"),
            strict: has("strict"),
        })
    }
}

impl ModeWithOptions {
    /// `has` says whether an option was typed. Fails for an option that the mode does not allow.
    fn new(mode: Mode, has: impl Fn(&'static str) -> bool) -> Result<Self, Error> {
        let (cpus, mps) = (has("cpus"), has("mps"));
        if cpus && !mode.places() {
            let cause = format!(
                "cpus chooses CPUs and GPUs together, but {mode} keeps Slurm's choice of GPUs"
            );
            return Err(Error::invalid(cause, "use by-rank,cpus or per-task,cpus"));
        }
        let spare = match (has("spare-first"), has("spare-last")) {
            (true, true) => {
                let cause = "the spare tasks are either the first or the last";
                return Err(Error::invalid(
                    cause,
                    "use one of spare-first and spare-last",
                ));
            }
            (true, false) => Some(Spare::First),
            (false, true) => Some(Spare::Last),
            (false, false) => None,
        };
        if mode != Mode::PerTask {
            if let Some(option) = ["mps", "spare-first", "spare-last"]
                .into_iter()
                .find(|option| has(option))
            {
                let cause = format!(
                    "{option} needs each task to see only its own GPU, and {mode} does not do that"
                );
                return Err(Error::invalid(cause, format!("use per-task,{option}")));
            }
        }
        Ok(match mode {
            Mode::Repair => Self::Repair,
            Mode::Off => Self::Off,
            Mode::Audit => Self::Audit,
            Mode::ByRank => Self::ByRank { cpus },
            Mode::Auto => Self::Auto { cpus },
            Mode::PerTask => Self::PerTask { cpus, mps, spare },
        })
    }
}

fn refusal(cause: &str) -> Error {
    let modes = MODES.map(|(name, _)| name).join(", ");
    let options = OPTIONS.join(", ");
    Error::invalid(
        cause,
        format!("use at most one mode ({modes}) and any options ({options})"),
    )
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // In the order of `OPTIONS`.
        let chosen = [
            self.uuid,
            self.nic,
            self.local_rank,
            self.verbose,
            self.strict,
            self.cpus(),
            self.torch,
            self.spare_first(),
            self.spare_last(),
            self.mps(),
        ];
        let mut options = OPTIONS
            .iter()
            .zip(chosen)
            .filter(|(_, is_chosen)| *is_chosen);
        self.mode().fmt(f)?;
        options.try_for_each(|(option, _)| write!(f, ",{option}"))
    }
}
