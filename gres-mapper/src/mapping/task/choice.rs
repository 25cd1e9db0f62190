//! Which of the step's GPUs a task is to see.

use crate::Mode;
use crate::placement::GpuPosition;

pub(crate) struct Choice {
    /// What Slurm meant the task to have; empty if that cannot be told.
    pub bound: Vec<GpuPosition>,
    /// The GPUs that the task will see. Their order matters only if the task is placed.
    pub visible: Vec<GpuPosition>,
    /// The mode that it was placed in, if it was.
    pub placed: Option<Mode>,
}

impl Choice {
    pub fn unplaced(bound: Vec<GpuPosition>) -> Self {
        Self {
            visible: bound.clone(),
            bound,
            placed: None,
        }
    }
}
