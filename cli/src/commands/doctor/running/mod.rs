//! `gpu-remap doctor --job`: which process of a running job uses which GPU, and what is wrong.
//!
//! `visit` starts this command on each of the job's nodes. There, `node` inspects the job's processes and prints a
//! [`NodeReport`]. `table` prints all the reports.

mod driver;
mod facts;
mod node;
mod processes;
mod table;
mod visit;

use gres_mapper::{CpuSet, GresIndex, PciAddress};
pub use node::inspect;
use serde::{Deserialize, Serialize};

use crate::output::finding::Finding;
use crate::verdict::Verdict;

#[derive(Default, Serialize, Deserialize)]
pub struct NodeReport {
    node: String,
    /// False if the processes' GPUs come from their variables.
    asked_driver: bool,
    gpus: Vec<GpuRow>,
    processes: Vec<ProcessRow>,
    notes: Vec<String>,
    /// Each with its step.
    findings: Vec<(String, Finding)>,
}

/// One of the job's GPUs, or another GPU that the job uses.
#[derive(Serialize, Deserialize)]
struct GpuRow {
    gres_index: Option<GresIndex>,
    pci: Option<PciAddress>,
    is_allocated: bool,
    /// In percent.
    utilization: Option<u32>,
    /// How many of the job's processes use it.
    processes: usize,
}

/// A process that uses a GPU.
#[derive(Serialize, Deserialize)]
struct ProcessRow {
    step: String,
    /// The rank of its Slurm task.
    rank: Option<usize>,
    /// Its local rank under `torchrun` or `mpirun`.
    worker: Option<usize>,
    pid: u32,
    command: String,
    /// `None` stands for a GPU that Slurm does not manage.
    gpus: Vec<Option<GresIndex>>,
    cpus: CpuSet,
    near: Option<bool>,
}

pub fn run(job: &str, as_json: bool) -> Verdict {
    let (reports, silent) = visit::all_nodes(job)?;
    table::print(job, reports, &silent, as_json)
}
