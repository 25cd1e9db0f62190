//! In `slurmstepd` and the tasks that it forks: one file for each hook, and what they hand to each other.

mod cpus;
mod job_env;
mod log;
mod node;
mod shared;
pub(crate) mod task_init;
pub(crate) mod task_post_fork;
pub(crate) mod user_init;

use std::sync::{Mutex, MutexGuard, PoisonError};

use gres_mapper::placement::Placement;
use gres_mapper::{Error, Node, Step};
use shared::SharedMemory;

/// What `user_init` found. The tasks inherit it through `fork`.
struct Gathered {
    step: Step,
    node: Result<Node, Error>,
    /// One that chooses CPUs too, and so need not wait for those of the tasks.
    early_placement: Option<Placement>,
    shared: SharedMemory,
}

static GATHERED: Mutex<Option<Gathered>> = Mutex::new(None);

fn gathered() -> MutexGuard<'static, Option<Gathered>> {
    GATHERED.lock().unwrap_or_else(PoisonError::into_inner)
}
