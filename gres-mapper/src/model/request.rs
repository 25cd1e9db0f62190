//! The words of `--gpu-remap`.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::model::numbers::List;
use crate::text::printable;
use crate::{Error, ErrorKind};

/// Which GPUs each task sees.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Exactly those that its Slurm flags asked for.
    #[default]
    Repair,
    /// All the step's, in one order for all tasks, with local task *i*'s at position *i*.
    ByRank,
    /// Only its own, the nearest; the others stay openable.
    PerTask,
    /// Whatever Slurm set.
    Off,
    /// Whatever Slurm set. The plugin logs each step that `default=repair` would change.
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

/// A mode and its options. Parses from words such as `by-rank,nic`; the default is `repair`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// Which GPUs each task sees.
    pub mode: Mode,
    /// Name GPUs by UUID.
    pub uuid: bool,
    /// Bind each task to its share of the step's CPUs, those nearest its GPUs. Only for a mode that places.
    pub cpus: bool,
    /// Point UCX, MVAPICH or libfabric at the nearest network cards.
    pub nic: bool,
    /// Export `LOCAL_RANK`.
    pub local_rank: bool,
    /// Export `LOCAL_RANK`, `LOCAL_WORLD_SIZE`, `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`.
    pub torch: bool,
    /// Under `per-task`, the first tasks on a node need no GPU, as many as an even division leaves over.
    pub spare_first: bool,
    /// The same for the last.
    pub spare_last: bool,
    /// Under `per-task`, the tasks that share an NVIDIA GPU get one MPS daemon for it.
    pub mps: bool,
    /// Report each task's mapping.
    pub verbose: bool,
    /// Fail the task where the mapping cannot be established.
    pub strict: bool,
}

impl Request {
    /// The variable that stands in for the flag, for modules and profiles.
    pub const VARIABLE: &str = "SLURM_GPU_REMAP";

    /// In the order of [`OPTIONS`].
    fn options(&mut self) -> [&mut bool; 10] {
        [
            &mut self.uuid,
            &mut self.nic,
            &mut self.local_rank,
            &mut self.verbose,
            &mut self.strict,
            &mut self.cpus,
            &mut self.torch,
            &mut self.spare_first,
            &mut self.spare_last,
            &mut self.mps,
        ]
    }

    pub(crate) fn exports_local_rank(self) -> bool {
        self.local_rank || self.torch
    }

    /// The local ranks that are not spare, of so many `tasks` on so many `gpus`.
    pub(crate) fn working_ranks(self, tasks: usize, gpus: usize) -> Range<usize> {
        let left_over = match gpus {
            _ if tasks <= gpus => 0,
            // Any number of tasks divides evenly here.
            1 => 1,
            _ => tasks % gpus.max(1),
        };
        match (self.spare_first, self.spare_last) {
            (true, _) => left_over..tasks,
            (_, true) => 0..tasks - left_over,
            _ => 0..tasks,
        }
    }

    /// Whether the answer depends on NUMA domains and PCI bridges.
    pub fn needs_topology(self) -> bool {
        self.mode.places() || self.nic || self.verbose
    }
}

impl FromStr for Request {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut request = Self::default();
        // A bare flag on sbatch or salloc reaches their steps as "(null)".
        if text.is_empty() || text == "(null)" {
            return Ok(request);
        }
        let mut named = None;
        for word in text.split(',').map(str::trim) {
            if let Some(at) = OPTIONS
                .iter()
                .position(|option| option.eq_ignore_ascii_case(word))
            {
                *request.options()[at] = true;
            } else if let Some(&(_, mode)) = MODES
                .iter()
                .find(|(mode, _)| mode.eq_ignore_ascii_case(word))
            {
                if let Some(first) = named.replace(mode).filter(|first| *first != mode) {
                    return Err(refusal(&format!("'{first}' and '{mode}' are both modes")));
                }
                request.mode = mode;
            } else {
                return Err(refusal(&format!("unknown word '{}'", printable(word))));
            }
        }
        if request.cpus && !request.mode.places() {
            let message = format!(
                "cpus chooses CPUs and GPUs together, but {} keeps Slurm's choice of GPUs; \
                 use by-rank,cpus or per-task,cpus",
                request.mode
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        if request.mps && request.mode != Mode::PerTask {
            let message = format!(
                "mps needs each task to see only its own GPU, which {} does not give; use per-task,mps",
                request.mode
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let spare = match (request.spare_first, request.spare_last) {
            (false, false) => return Ok(request),
            (true, true) => {
                let message = "the spare tasks are either the first or the last; use one of spare-first and spare-last";
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            (true, false) => "spare-first",
            (false, true) => "spare-last",
        };
        if request.mode != Mode::PerTask {
            let message = format!(
                "{spare} leaves tasks without a GPU of their own, which {} cannot; use per-task,{spare}",
                request.mode
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(request)
    }
}

fn refusal(cause: &str) -> Error {
    let modes = MODES.map(|(word, _)| word).join(", ");
    let options = OPTIONS.join(", ");
    Error::new(
        ErrorKind::InvalidInput,
        format!("{cause}; use at most one mode ({modes}) and any options ({options})"),
    )
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = self.mode.to_string();
        let mut request = *self;
        let options = OPTIONS
            .into_iter()
            .zip(request.options())
            .filter(|(_, on)| **on)
            .map(|(word, _)| word);
        [mode.as_str()]
            .into_iter()
            .chain(options)
            .collect::<List<_>>()
            .fmt(f)
    }
}
