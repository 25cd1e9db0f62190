//! The site's default: `default=repair`, and the same test without a change under `default=audit`.
//!
//! Slurm writes a step's GPU variables twice. The first values are for the whole step, and are right. If the step has
//! a GPU binding, Slurm then writes them again for each task, and can get them wrong. This module keeps the first
//! values, and gives a task its entries of them where the second values select the wrong GPUs.
//!
//! It reads no file. This file has the sequence and the log, and `correction.rs` has the test.

mod correction;

pub use correction::TASK_VARIABLES;
use correction::{Correction, StepLists};

use crate::model::tally::Tally;
use crate::slurm::log::Entry;
use crate::slurm::{Slurmstepd, StepFacts};
use crate::{Change, Environment, Error, GresSet};

/// The counters of the tally. One counter for each of the step's GPUs follows them: how many tasks lose that GPU.
const WRONG_TASKS: usize = 0;
const UNCERTAIN_TASKS: usize = 1;
const FIRST_GPU: usize = 2;

/// A step on one node, under the default. The tasks inherit it through `fork`.
pub struct DefaultStep {
    lists: StepLists,
    only_audits: bool,
    /// `None` if there is no memory to share. The tasks are then repaired, but nothing is logged.
    tally: Option<Tally>,
}

impl DefaultStep {
    /// In `user_init`, while the variables are still the step's. `None` if there is nothing to test: Slurm writes the
    /// variables only once for a batch script or an interactive shell, and not at all for a step without GPUs.
    pub fn begin(facts: &StepFacts, only_audits: bool, stepd: &impl Slurmstepd) -> Option<Self> {
        let gpus = facts.gpus().ok()?;
        if facts.is_job || gpus.is_empty() {
            return None;
        }
        Some(Self {
            tally: Tally::new(facts.tasks, FIRST_GPU + gpus.len(), |count| {
                stepd.share(count)
            }),
            lists: StepLists::new(gpus, facts, stepd),
            only_audits,
        })
    }

    /// The step's GPUs on this node.
    pub fn gpus(&self) -> &GresSet {
        &self.lists.gpus
    }

    /// In `task_init`: tests the task with local rank `rank`, whose environment `env` has the [`TASK_VARIABLES`].
    /// `apply` makes all the changes or none. Returns the lines to log.
    pub fn start_task(
        &self,
        rank: usize,
        env: &Environment,
        stepd: &impl Slurmstepd,
        apply: impl FnOnce(&[Change]) -> Result<(), Error>,
    ) -> Vec<Entry> {
        let mut correction = self.lists.correct(rank, env, stepd);
        if !self.only_audits {
            if let Err(error) = apply(&correction.changes) {
                correction = Correction::uncertain(error);
            }
        }
        let Some(tally) = &self.tally else {
            return Vec::new();
        };
        if !correction.changes.is_empty() {
            tally.add(WRONG_TASKS);
        }
        for position in correction.lost {
            tally.add(FIRST_GPU + position);
        }
        let mut log = Vec::new();
        if let Some(doubt) = correction.doubt {
            if tally.add(UNCERTAIN_TASKS) == 1 {
                log.push(Entry::Unmapped(doubt));
            }
        }
        if tally.finish_task() {
            log.extend(self.report());
        }
        log
    }

    /// The step's line, once. The last task to start writes it. If a task dies before that, the `exit` hook does.
    pub fn report(&self) -> Option<Entry> {
        let tally = self.tally.as_ref()?;
        if tally.get(WRONG_TASKS) == 0 || !tally.claim_report() {
            return None;
        }
        let counters = (FIRST_GPU..).zip(self.gpus().iter());
        let lost = counters.filter(|(counter, _)| tally.get(*counter) > 0);
        let lost = lost.map(|(_, index)| *index).collect();
        Some(if self.only_audits {
            Entry::Audit(lost)
        } else {
            Entry::Repaired(lost)
        })
    }
}
