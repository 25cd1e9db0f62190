//! One task: which GPUs it gets, how its runtime numbers them, and which variables select them.

pub(crate) mod bound_gpus;
pub(crate) mod choice;
pub(crate) mod choose;
pub(crate) mod device;
pub(crate) mod mapping;
pub(crate) mod numbering;
pub(crate) mod own_gpus;
pub(crate) mod placed_gpus;
pub(crate) mod tiles;
pub(crate) mod uuids;
pub(crate) mod variables;
