//! The facts: a GPU's numbers, the node, the step and its tasks, CPU sets and the environment.

pub(crate) mod cpus;
pub(crate) mod environment;
pub(crate) mod node;
pub(crate) mod numbers;
pub(crate) mod step;
