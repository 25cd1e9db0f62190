//! The flag's path: one file for each hook, and what they hand to each other.

pub(crate) mod task_init;
pub(crate) mod task_post_fork;
pub(crate) mod user_init;

use std::sync::{Mutex, MutexGuard, PoisonError};

use gres_mapper::mapping::LocalStep;
use gres_mapper::{Error, ErrorKind};

/// What `user_init` has begun.
static LOCAL_STEP: Mutex<Option<LocalStep>> = Mutex::new(None);

fn local_step() -> MutexGuard<'static, Option<LocalStep>> {
    LOCAL_STEP.lock().unwrap_or_else(PoisonError::into_inner)
}

fn internal_error() -> Error {
    let message = "the plugin had an internal error";
    Error::new(ErrorKind::Internal, message)
        .with_remedy("please report it, with this node's slurmd log")
}
