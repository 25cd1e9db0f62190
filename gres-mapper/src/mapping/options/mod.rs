//! What the options add to a task's mapping, with one file for each.

pub(crate) mod containers;
pub(crate) mod cpus;
pub(crate) mod far_tasks;
pub(crate) mod mps;
pub(crate) mod nic;
pub(crate) mod torch;
pub(crate) mod torchrun;
pub(crate) mod verbose;
