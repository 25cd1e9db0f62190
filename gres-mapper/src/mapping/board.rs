//! The memory that the plugin's tasks still share with `slurmstepd` and each other after `fork`, and lose at `exec`.
//! No process ever waits on it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::audit::{Entry, Finding, Hint};
use crate::placement::{Assignment, GpuPosition, Placement};
use crate::{CpuSet, Step};

/// Zeroed words that stay shared across `fork`.
pub type SharedWords = Box<dyn AsRef<[AtomicU32]> + Send>;

/// The first words, each of which holds one number.
#[derive(Clone, Copy)]
enum Counter {
    /// The placement's assignments; 0 until all are written.
    Assignments,
    /// Under an audit: the tasks that were examined, and those that `repair` would change, are confined and are far.
    Examined,
    Changed,
    Confined,
    Far,
}
const COUNTERS: usize = 5;
/// More than a node has different things to say.
const TOPICS: usize = 32;

/// What a node's tasks share.
pub(super) struct Board {
    words: SharedWords,
    tasks: usize,
    /// A hash of each topic that a task has spoken on.
    topics: Range<usize>,
    /// For each of the step's GPUs, whether an audited task lacks it.
    lost: Range<usize>,
    /// Each task's mask of CPUs, in halves of 64-bit words. All are empty if the tasks keep theirs.
    masks: Range<usize>,
    /// The rank and the GPU of each assignment.
    assignments: Range<usize>,
}

impl Board {
    /// `share` gives so many words. Pages that are never written cost nothing.
    pub fn new(step: &Step, share: impl FnOnce(usize) -> Option<SharedWords>) -> Option<Self> {
        let after = |before: &Range<usize>, count: usize| before.end..before.end + count;
        let topics = COUNTERS..COUNTERS + TOPICS;
        let lost = after(&topics, step.gpus.len());
        let masks = after(&lost, step.tasks * 2 * step.allocated_cpus.mask().len());
        let assignments = after(&masks, 2 * step.tasks * step.gpus.len());
        Some(Self {
            words: share(assignments.end)?,
            tasks: step.tasks,
            topics,
            lost,
            masks,
            assignments,
        })
    }

    fn part(&self, range: &Range<usize>) -> &[AtomicU32] {
        &(*self.words).as_ref()[range.clone()]
    }

    fn counter(&self, counter: Counter) -> &AtomicU32 {
        &self.part(&(0..COUNTERS))[counter as usize]
    }

    fn task_masks(&self) -> impl Iterator<Item = &[AtomicU32]> {
        let each = self.masks.len() / self.tasks.max(1);
        self.part(&self.masks).chunks(each.max(1))
    }

    pub fn write_placement(&self, Placement { assignments, cpus }: &Placement) {
        for (words, cpus) in self.task_masks().zip(cpus) {
            for (halves, word) in words.chunks(2).zip(cpus.mask()) {
                halves[0].store(*word as u32, SeqCst);
                halves[1].store((*word >> 32) as u32, SeqCst);
            }
        }
        for (pair, assignment) in self.part(&self.assignments).chunks(2).zip(assignments) {
            pair[0].store(assignment.rank as u32, SeqCst);
            pair[1].store(assignment.gpu.0 as u32, SeqCst);
        }
        self.counter(Counter::Assignments)
            .store(assignments.len() as u32, SeqCst);
    }

    pub fn read_placement(&self) -> Option<Placement> {
        let count = self.counter(Counter::Assignments).load(SeqCst) as usize;
        let assignment = |pair: &[AtomicU32]| Assignment {
            rank: pair[0].load(SeqCst) as usize,
            gpu: GpuPosition(pair[1].load(SeqCst) as usize),
        };
        let word = |halves: &[AtomicU32]| {
            u64::from(halves[0].load(SeqCst)) | (u64::from(halves[1].load(SeqCst)) << 32)
        };
        let mut buffer = Vec::new();
        let mask = |words: &[AtomicU32]| {
            buffer.clear();
            buffer.extend(words.chunks(2).map(word));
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

    /// True for only one of the tasks that have something to say on `topic`.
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

    /// Adds what an audit found in one task, and says whether that was the last.
    pub fn tally(&self, step: &Step, finding: &Finding) -> bool {
        for (flag, index) in self.part(&self.lost).iter().zip(step.gpus.iter()) {
            if finding
                .lost
                .as_ref()
                .is_some_and(|lost| lost.contains(index))
            {
                flag.store(1, SeqCst);
            }
        }
        self.counter(Counter::Changed)
            .fetch_add(finding.lost.is_some().into(), SeqCst);
        self.counter(Counter::Confined)
            .fetch_add(finding.is_confined.into(), SeqCst);
        self.counter(Counter::Far)
            .fetch_add(finding.is_far.into(), SeqCst);
        self.counter(Counter::Examined).fetch_add(1, SeqCst) as usize + 1 == self.tasks
    }

    /// The audit's lines, for the tasks that were tallied so far.
    pub fn audit_entries(&self, step: &Step) -> Vec<Entry> {
        let count = |counter| self.counter(counter).load(SeqCst) as usize;
        let mut entries = Vec::new();
        if count(Counter::Changed) > 0 {
            let flags = self.part(&self.lost).iter().zip(step.gpus.iter());
            let lost = flags.filter(|(flag, _)| flag.load(SeqCst) == 1);
            entries.push(Entry::Audit(lost.map(|(_, index)| *index).collect()));
        }
        let hint = Hint {
            tasks: self.tasks,
            confined: count(Counter::Confined),
            far: count(Counter::Far),
        };
        if hint.confined > 0 || hint.far > 0 {
            entries.push(Entry::Hint(hint));
        }
        entries
    }
}
