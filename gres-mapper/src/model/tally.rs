//! Counters that a node's tasks share, so that the node logs one line for all of them. No task waits for another.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

/// Zeroed memory that stays shared between `slurmstepd` and its tasks after `fork`. A task loses it at `exec`.
pub type SharedMemory = Box<dyn AsRef<[AtomicU32]> + Send + Sync>;

/// The first counters belong to the tally itself. The caller's counters follow.
const FINISHED_TASKS: usize = 0;
const REPORTS: usize = 1;
const OWN_COUNTERS: usize = 2;

pub(crate) struct Tally {
    memory: SharedMemory,
    tasks: usize,
}

impl Tally {
    /// `share` allocates the given number of values.
    pub fn new(
        tasks: usize,
        counters: usize,
        share: impl FnOnce(usize) -> Option<SharedMemory>,
    ) -> Option<Self> {
        let memory = share(OWN_COUNTERS + counters)?;
        Some(Self { memory, tasks })
    }

    fn slot(&self, at: usize) -> &AtomicU32 {
        &(*self.memory).as_ref()[at]
    }

    /// Adds one to a counter, and returns the new value.
    pub fn add(&self, counter: usize) -> usize {
        self.slot(OWN_COUNTERS + counter).fetch_add(1, SeqCst) as usize + 1
    }

    pub fn get(&self, counter: usize) -> usize {
        self.slot(OWN_COUNTERS + counter).load(SeqCst) as usize
    }

    /// Each task calls this once. It returns true in the last task.
    pub fn finish_task(&self) -> bool {
        self.slot(FINISHED_TASKS).fetch_add(1, SeqCst) as usize + 1 == self.tasks
    }

    /// Returns true for the first caller, who then writes the log line.
    pub fn claim_report(&self) -> bool {
        self.slot(REPORTS).fetch_add(1, SeqCst) == 0
    }
}
