//! The checks. `launch` and `gpu_use` judge [`Facts`] from any source. The others need doctor's own step, and each has
//! a `CHECK` in the list below.

mod fabric_provider;
mod gpu_use;
mod gpu_visibility;
mod launch;
mod mpi_launch;
mod mpi_malloc;
mod mps;
mod nic;
mod processes;
mod sharp_daemon;

pub use gpu_use::slow_variables;
use gres_mapper::Interface;
pub use processes::{is_distributed_torch, shared_facts};

use super::facts::Facts;
use super::own_step::OwnStep;
use crate::output::finding::Finding;

pub const ALL: &[Check] = &[
    gpu_visibility::CHECK,
    processes::CHECK,
    mps::CHECK,
    nic::CHECK,
    mpi_malloc::CHECK,
    mpi_launch::CHECK,
    sharp_daemon::CHECK,
    fabric_provider::CHECK,
];

/// The faults of a step, whether it is doctor's own, a running one, or one in a script.
pub fn faults(step: &Facts) -> Vec<Finding> {
    let mut findings = launch::check(step);
    findings.extend(gpu_use::check(step, !findings.is_empty()));
    findings
}

pub struct Check {
    /// Scripts rely on it, so it never changes.
    pub name: &'static str,
    /// Finds nothing where the check does not apply.
    pub run: fn(&OwnStep) -> Vec<Finding>,
    /// What the fault prints into a job's output, the most telling first.
    pub symptoms: &'static [Symptom],
}

pub struct Symptom {
    pub text: &'static str,
    pub cause: &'static str,
    pub remedy: Remedy,
}

/// Writes a remedy for a cluster with or without the plugin.
type Remedy = fn(Interface) -> String;

const fn symptom(text: &'static str, cause: &'static str, remedy: Remedy) -> Symptom {
    Symptom {
        text,
        cause,
        remedy,
    }
}
