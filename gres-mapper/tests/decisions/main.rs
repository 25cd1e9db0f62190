//! Every decision of the policy, in tables. None needs Slurm or root.

mod audit;
mod bindings;
mod cpu_oracle;
mod cpus;
mod cpus_inside;
mod expected;
#[path = "../fixtures/mod.rs"]
mod fixtures;
mod inference;
mod launch;
mod leftovers;
mod lists;
mod network;
mod outcomes;
mod runtimes;
mod shares;
#[cfg(feature = "serde")]
mod snapshots;
mod stock;
mod tiles;
mod torch;
mod variables;
mod workers;
