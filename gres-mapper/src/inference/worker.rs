//! The local rank that `torchrun` or `mpirun` gave this process.

use std::fmt;

use crate::Environment;
use crate::mapping::{Record, WorkerFacts, is_ours};

const TORCHRUN: &str = "torchrun";
/// Name, local rank and local size. `torchrun` stands first, since `mpirun` may start it.
const LAUNCHERS: [(&str, &str, &str); 6] = [
    (TORCHRUN, "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    (
        "open-mpi",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("hydra", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    (
        "mvapich",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "MV2_COMM_WORLD_LOCAL_SIZE",
    ),
    ("pals", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    ("local-rank", "LOCAL_RANK", ""),
];

/// Name, global rank and global size. PALS gives the size only through PMI.
const WORLDS: [(&str, &str, &str); 6] = [
    (TORCHRUN, "RANK", "WORLD_SIZE"),
    ("open-mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("hydra", "PMI_RANK", "PMI_SIZE"),
    ("mvapich", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("pals", "PALS_RANKID", "PMI_SIZE"),
    ("local-rank", "RANK", "WORLD_SIZE"),
];

/// One of the processes that a launcher started on this node. Displays as a [`Record`] keeps it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Worker {
    launcher: &'static str,
    /// Its local rank.
    pub rank: usize,
    /// How many there are; 0 if the launcher does not say.
    pub size: usize,
}

impl Worker {
    /// Stands for a run of `exec --claim` in its record.
    pub(super) const CLAIMED: Self = Self {
        launcher: "claim",
        rank: 0,
        size: 0,
    };

    /// The worker that a process with this environment seems to be.
    pub fn of(env: &Environment) -> Option<Self> {
        Self::in_task(env, &Environment::default())
    }

    /// Like [`Self::of`], in a Slurm task whose first environment was `at_start`. A variable that was already there
    /// does not come from a launcher in this task.
    pub fn in_task(env: &Environment, at_start: &Environment) -> Option<Self> {
        let number = |name: &str| env.get(name)?.parse::<u16>().ok().map(usize::from);
        let is_new = |name: &str| env.get(name) != at_start.get(name) && !is_ours(env, name);
        // The size that `torch` has exported counts the Slurm tasks, and not the workers of a script in one of them.
        let is_for_tasks = |size: &str| is_ours(env, size) && !is_new("TORCHELASTIC_RUN_ID");
        let workers = LAUNCHERS.into_iter().filter_map(|(launcher, rank, size)| {
            let worker = Self {
                launcher,
                rank: number(rank)?,
                size: number(size).filter(|_| !is_for_tasks(size)).unwrap_or(0),
            };
            let is_launched = match launcher {
                TORCHRUN | "local-rank" if worker.size == 0 => is_new(rank),
                TORCHRUN if is_new(size) || is_new("TORCHELASTIC_RUN_ID") => true,
                // A script that only copies the task's own rank starts no worker.
                TORCHRUN => is_new(rank) && !worker.is_slurms_task(env),
                _ => is_new(rank) || is_new(size),
            };
            is_launched.then_some(worker)
        });
        // Prefer the first launcher that gives a size. Otherwise take the last.
        workers.reduce(|best, next| if best.size > 0 { best } else { next })
    }

    fn is_slurms_task(self, env: &Environment) -> bool {
        let tasks = env.get("SLURM_GTIDS").map(|ids| ids.split(',').count());
        env.number("SLURM_LOCALID") == Some(self.rank) && tasks == Some(self.size)
    }

    /// Whether its launcher writes the variables of `torch.distributed`.
    pub(super) fn is_torchruns(self) -> bool {
        self.launcher == TORCHRUN && self.size > 0
    }

    /// The worker that a mapping was made for.
    pub fn in_record(record: &Record) -> Option<Self> {
        let &[name, rank, size] = record.worker.split(':').collect::<Vec<_>>().as_slice() else {
            return None;
        };
        let launchers = LAUNCHERS.map(|(launcher, ..)| launcher).into_iter();
        let launcher = launchers
            .chain([Self::CLAIMED.launcher])
            .find(|launcher| *launcher == name)?;
        Some(Self {
            launcher,
            rank: rank.parse().ok()?,
            size: size.parse().ok()?,
        })
    }

    /// The ranks and sizes that the launcher has put into `env`.
    pub(super) fn launched(self, env: &Environment) -> WorkerFacts {
        let names = WORLDS
            .into_iter()
            .find(|(launcher, ..)| *launcher == self.launcher);
        let (_, rank, size) = names.unwrap_or_default();
        WorkerFacts {
            name: self.to_string(),
            rank: env.number(rank),
            size: env.number(size),
            local_size: (self.size > 0).then_some(self.size),
        }
    }

    /// Whether the same launcher started both workers. The ranks are not compared, because the option `local-rank`
    /// rewrites one.
    pub fn has_launcher_of(self, other: Self) -> bool {
        self.launcher == other.launcher
    }
}

impl fmt::Display for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.launcher, self.rank, self.size)
    }
}
