//! The checks. To add one, write a file with a `CHECK` and add its name to the list.

mod fabric_provider;
mod gpu_visibility;
mod mpi_launch;
mod mpi_malloc;
mod mps;
mod nic;
mod processes;
mod sharp_daemon;

use gres_mapper::Interface;

use super::job::Job;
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

pub struct Check {
    /// Scripts rely on it, so it never changes.
    pub name: &'static str,
    /// Finds nothing where the check does not apply.
    pub run: fn(&Job) -> Vec<Finding>,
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
