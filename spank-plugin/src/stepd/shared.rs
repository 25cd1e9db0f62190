//! Memory that the tasks still share with `slurmstepd` and each other after `fork`, and lose at `exec`.
//! `slurmstepd` only writes to it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use gres_mapper::Peers;
use gres_mapper::placement::{Assignment, GpuPosition, Placement};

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
    /// How many tasks have found that they reach all the step's GPUs.
    free_tasks: &'static AtomicU32,
    peers: &'static AtomicU32,
    /// How many assignments there are; 0 until all are written.
    assignments: &'static AtomicU32,
}

pub(super) struct SharedPlacement {
    header: Header,
    /// The rank and the GPU of each assignment.
    ranks: &'static [AtomicU32],
    gpus: &'static [AtomicU32],
}

impl SharedPlacement {
    pub fn new(most_assignments: usize) -> Option<Self> {
        let words = ffi::shared_words(4 + 2 * most_assignments)?;
        let [warned, free_tasks, peers, assignments, rest @ ..] = words else {
            return None;
        };
        let (ranks, gpus) = rest.split_at(most_assignments);
        Some(Self {
            header: Header {
                warned,
                free_tasks,
                peers,
                assignments,
            },
            ranks,
            gpus,
        })
    }

    /// True for the first task that asks.
    pub fn claim_warning(&self) -> bool {
        self.header.warned.swap(1, SeqCst) == 0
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
