//! Memory that the tasks still share with `slurmstepd` and each other after `fork`, and lose at `exec`.
//! `slurmstepd` only writes to it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use gres_mapper::placement::{Assignment, GpuPosition, Placement};
use gres_mapper::{GresIndex, GresSet, Peers, Step};

use crate::ffi;

/// How long a task waits for one that has not reported, and has probably failed to start.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_micros(200);
/// The values of [`Header::peers`].
const UNDECIDED: u32 = 0;
const FREE: u32 = 1;
const CONFINED: u32 = 2;
const UNKNOWN: u32 = 3;

struct Header {
    /// Whether a task has warned.
    warned: &'static AtomicU32,
    /// Whether one has logged that the step was not mapped.
    logged: &'static AtomicU32,
    /// How many have been audited, and whether `repair` would change one.
    audited: &'static AtomicU32,
    differs: &'static AtomicU32,
    /// How many tasks have found that they reach all the step's GPUs.
    free_tasks: &'static AtomicU32,
    peers: &'static AtomicU32,
    /// How many assignments there are; 0 until all are written.
    assignments: &'static AtomicU32,
}

pub(super) struct SharedMemory {
    header: Header,
    /// The rank and the GPU of each assignment.
    ranks: &'static [AtomicU32],
    gpus: &'static [AtomicU32],
    /// By GRES index, whether an audited task lacks that GPU.
    lost: &'static [AtomicU32],
}

impl SharedMemory {
    pub fn new(step: &Step) -> Option<Self> {
        let most_assignments = step.tasks.max(step.gpus.len());
        let indices = step.gpus.last().map_or(0, |last| last.0 as usize + 1);
        let words = ffi::shared_words(7 + 2 * most_assignments + indices)?;
        let [
            warned,
            logged,
            audited,
            differs,
            free_tasks,
            peers,
            assignments,
            rest @ ..,
        ] = words
        else {
            return None;
        };
        let (ranks, rest) = rest.split_at(most_assignments);
        let (gpus, lost) = rest.split_at(most_assignments);
        Some(Self {
            header: Header {
                warned,
                logged,
                audited,
                differs,
                free_tasks,
                peers,
                assignments,
            },
            ranks,
            gpus,
            lost,
        })
    }

    /// True for the first task that asks.
    pub fn claim_warning(&self) -> bool {
        self.header.warned.swap(1, SeqCst) == 0
    }

    /// The same for the line in the log.
    pub fn claim_log(&self) -> bool {
        self.header.logged.swap(1, SeqCst) == 0
    }

    /// Adds what one task has `lost`, if it differs at all. The last of `tasks` gets the sum, and none waits.
    pub fn add_to_audit(&self, lost: Option<Vec<GresIndex>>, tasks: usize) -> Option<GresSet> {
        if let Some(lost) = lost {
            self.header.differs.store(1, SeqCst);
            for index in lost {
                self.lost[index.0 as usize].store(1, SeqCst);
            }
        }
        let is_last = self.header.audited.fetch_add(1, SeqCst) as usize + 1 == tasks;
        if !is_last || self.header.differs.load(SeqCst) == 0 {
            return None;
        }
        let flagged = (0..)
            .zip(self.lost)
            .filter(|(_, flag)| flag.load(SeqCst) == 1);
        Some(flagged.map(|(index, _)| GresIndex(index)).collect())
    }

    pub fn write_placement(&self, Placement { assignments, .. }: &Placement) {
        for (at, assignment) in assignments.iter().enumerate() {
            self.ranks[at].store(assignment.rank as u32, SeqCst);
            self.gpus[at].store(assignment.gpu.0 as u32, SeqCst);
        }
        self.header
            .assignments
            .store(assignments.len() as u32, SeqCst);
    }

    pub fn read_placement(&self) -> Option<Placement> {
        let count = self.header.assignments.load(SeqCst) as usize;
        let assignment = |at: usize| Assignment {
            rank: self.ranks[at].load(SeqCst) as usize,
            gpu: GpuPosition(self.gpus[at].load(SeqCst) as usize),
        };
        (count > 0).then(|| Placement {
            assignments: (0..count).map(assignment).collect(),
            cpus: Vec::new(),
        })
    }

    /// Gives each of the node's `tasks` the same answer. Only a task can test its own cgroup, so one
    /// that reaches all the step's GPUs waits until all have, or one has not.
    pub fn agree_on_peers(&self, reaches_all: bool, tasks: usize) -> Peers {
        let decide = |answer: u32| {
            let _ = self
                .header
                .peers
                .compare_exchange(UNDECIDED, answer, SeqCst, SeqCst);
        };
        if !reaches_all {
            decide(CONFINED);
        } else if self.header.free_tasks.fetch_add(1, SeqCst) as usize + 1 == tasks {
            decide(FREE);
        }
        let start = Instant::now();
        loop {
            match self.header.peers.load(SeqCst) {
                UNDECIDED if start.elapsed() > PATIENCE => decide(UNKNOWN),
                UNDECIDED => std::thread::sleep(PAUSE),
                FREE => return Peers::Free,
                CONFINED => return Peers::Confined,
                _ => return Peers::Unknown,
            }
        }
    }
}
