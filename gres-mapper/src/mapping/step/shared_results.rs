//! Memory that `slurmstepd` and its tasks share between `fork` and `exec`. No process ever waits on it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::placement::{Assignment, GpuPosition, Placement};
use crate::{CpuSet, SharedMemory, Step};

/// The first value is the number of the placement's assignments. It is 0 until all of them are written.
const COUNTERS: usize = 1;
/// The most different messages that a node can remember.
const TOPICS: usize = 32;

/// What a node's tasks share.
pub(crate) struct SharedResults {
    memory: SharedMemory,
    tasks: usize,
    /// A hash of each message that a task has printed.
    topics: Range<usize>,
    /// Each task's mask of CPUs, in halves of 64-bit words. All are empty if the tasks keep theirs.
    masks: Range<usize>,
    /// The rank and the GPU of each assignment.
    assignments: Range<usize>,
}

impl SharedResults {
    /// `share` allocates the given number of values. Pages that are never written cost nothing.
    pub fn new(step: &Step, share: impl FnOnce(usize) -> Option<SharedMemory>) -> Option<Self> {
        let after = |before: &Range<usize>, count: usize| before.end..before.end + count;
        let topics = COUNTERS..COUNTERS + TOPICS;
        let mask_length = step
            .cpus
            .allocated
            .as_ref()
            .map_or(0, |cpus| cpus.mask().len());
        let masks = after(&topics, step.tasks * 2 * mask_length);
        let assignments = after(&masks, 2 * step.tasks * step.gpus.len());
        Some(Self {
            memory: share(assignments.end)?,
            tasks: step.tasks,
            topics,
            masks,
            assignments,
        })
    }

    fn part(&self, range: &Range<usize>) -> &[AtomicU32] {
        &(*self.memory).as_ref()[range.clone()]
    }

    fn assignment_count(&self) -> &AtomicU32 {
        &self.part(&(0..COUNTERS))[0]
    }

    fn task_masks(&self) -> impl Iterator<Item = &[AtomicU32]> {
        let each = self.masks.len() / self.tasks.max(1);
        self.part(&self.masks).chunks(each.max(1))
    }

    pub fn write_placement(&self, Placement { assignments, cpus }: &Placement) {
        for (memory, cpus) in self.task_masks().zip(cpus) {
            for (halves, word) in memory.chunks(2).zip(cpus.mask()) {
                halves[0].store(*word as u32, SeqCst);
                halves[1].store((*word >> 32) as u32, SeqCst);
            }
        }
        for (pair, assignment) in self.part(&self.assignments).chunks(2).zip(assignments) {
            pair[0].store(assignment.rank as u32, SeqCst);
            pair[1].store(assignment.gpu.0 as u32, SeqCst);
        }
        self.assignment_count()
            .store(assignments.len() as u32, SeqCst);
    }

    pub fn read_placement(&self) -> Option<Placement> {
        let count = self.assignment_count().load(SeqCst) as usize;
        let assignment = |pair: &[AtomicU32]| Assignment {
            rank: pair[0].load(SeqCst) as usize,
            gpu: GpuPosition(pair[1].load(SeqCst) as usize),
        };
        let word = |halves: &[AtomicU32]| {
            u64::from(halves[0].load(SeqCst)) | (u64::from(halves[1].load(SeqCst)) << 32)
        };
        let mut buffer = Vec::new();
        let mask = |memory: &[AtomicU32]| {
            buffer.clear();
            buffer.extend(memory.chunks(2).map(word));
            CpuSet::from_mask(&buffer)
        };
        (count > 0).then(|| Placement {
            assignments: self
                .part(&self.assignments)
                .chunks(2)
                .take(count)
                .map(assignment)
                .collect(),
            cpus: self
                .task_masks()
                .map(mask)
                .take_while(|cpus| !cpus.is_empty())
                .collect(),
        })
    }

    /// True only for the first task that asks about `topic`. A node uses this to print each message once.
    pub fn is_first(&self, topic: &str) -> bool {
        let mut hasher = DefaultHasher::new();
        topic.hash(&mut hasher);
        let hash = (hasher.finish() as u32).max(1);
        for slot in self.part(&self.topics) {
            match slot.compare_exchange(0, hash, SeqCst, SeqCst) {
                Ok(_) => return true,
                Err(taken) if taken == hash => return false,
                Err(_) => {}
            }
        }
        true
    }
}
