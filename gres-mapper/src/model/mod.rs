//! The data types: a GPU's numbers, the node, the step, the value of the flag, and the variables.

pub(crate) mod advice;
pub(crate) mod cpus;
pub(crate) mod environment;
pub(crate) mod error;
pub(crate) mod node;
pub(crate) mod numbers;
pub(crate) mod request;
pub(crate) mod site;
pub(crate) mod step;
pub(crate) mod tally;
pub(crate) mod task;
pub mod text;
pub mod variables;
pub(crate) mod vendor;
pub(crate) mod version;
