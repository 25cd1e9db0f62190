//! Every variable that the plugin reads or writes. The plugin ignores the rest of a job's environment.

use Shown::{InExplain, Nowhere};
use Use::{AlsoSlurms, AlsoTorchruns, ForNodes, Own, Read, Written};

/// Whether we write a variable, and how that is undone for a later step or job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// Never written.
    Read,
    /// A mapping writes it, and records the old value in `GPU_REMAP_UNDO`.
    Written,
    /// Like `Written`, but a compute node does not restore it, because Slurm may have written a new value.
    AlsoSlurms,
    /// Like `Written`, but `exec` does not restore it in a `torchrun` worker, because `torchrun` may have written the
    /// same value.
    AlsoTorchruns,
    /// Only gpu-remap sets it, so a later step simply removes it.
    Own,
    /// `srun` writes it for the nodes, where it is removed.
    ForNodes,
}

/// Where a change to it is shown.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shown {
    Nowhere,
    InExplain,
}

/// A row of the table.
#[derive(Clone, Copy)]
pub(crate) struct Variable {
    /// A name that ends in `*` matches every name with that prefix.
    pub name: &'static str,
    pub used: Use,
    pub shown: Shown,
}

const fn row(name: &'static str, used: Use, shown: Shown) -> Variable {
    Variable { name, used, shown }
}

const fn read(name: &'static str) -> Variable {
    row(name, Read, Nowhere)
}

#[rustfmt::skip]
pub(crate) const TABLE: &[Variable] = &[
    row("CUDA_VISIBLE_DEVICES",       AlsoSlurms,    InExplain),
    row("ROCR_VISIBLE_DEVICES",       AlsoSlurms,    InExplain),
    row("ZE_AFFINITY_MASK",           AlsoSlurms,    InExplain),
    row("GPU_DEVICE_ORDINAL",         AlsoSlurms,    InExplain),
    row("SLURM_STEP_GPUS",            AlsoSlurms,    InExplain),
    row("HIP_VISIBLE_DEVICES",        Written,       InExplain),
    row("CUDA_DEVICE_ORDER",          Written,       InExplain),
    row("SLURM_CPU_BIND",             AlsoSlurms,    Nowhere),
    row("SLURM_CPU_BIND_TYPE",        AlsoSlurms,    Nowhere),
    row("SLURM_CPU_BIND_LIST",        AlsoSlurms,    Nowhere),
    row("LOCAL_RANK",                 AlsoTorchruns, InExplain),
    row("LOCAL_WORLD_SIZE",           AlsoTorchruns, Nowhere),
    row("RANK",                       AlsoTorchruns, InExplain),
    row("WORLD_SIZE",                 AlsoTorchruns, InExplain),
    row("MASTER_ADDR",                AlsoTorchruns, Nowhere),
    row("MASTER_PORT",                AlsoTorchruns, Nowhere),
    row("PET_NNODES",                 Written,       Nowhere),
    row("PET_NODE_RANK",              Written,       Nowhere),
    row("PET_MASTER_ADDR",            Written,       Nowhere),
    row("PET_MASTER_PORT",            Written,       Nowhere),
    row("UCX_NET_DEVICES",            Written,       InExplain),
    row("MV2_IBA_HCA",                Written,       InExplain),
    row("MVP_IBA_HCA",                Written,       InExplain),
    row("FI_CXI_DEVICE_NAME",         Written,       InExplain),
    row("MV2_ENABLE_AFFINITY",        Written,       Nowhere),
    row("CUDA_MPS_PIPE_DIRECTORY",    Written,       InExplain),
    row("CUDA_DEVICE_MAX_CONNECTIONS", Written,      InExplain),
    row("SINGULARITY_ENV_FILE",       Written,       Nowhere),
    row("APPTAINERENV_CUDA_VISIBLE_DEVICES",   Written, Nowhere),
    row("APPTAINERENV_ROCR_VISIBLE_DEVICES",   Written, Nowhere),
    row("APPTAINERENV_ZE_AFFINITY_MASK",       Written, Nowhere),
    row("APPTAINERENV_CUDA_DEVICE_ORDER",      Written, Nowhere),
    row("SINGULARITYENV_CUDA_VISIBLE_DEVICES", Written, Nowhere),
    row("SINGULARITYENV_ROCR_VISIBLE_DEVICES", Written, Nowhere),
    row("SINGULARITYENV_ZE_AFFINITY_MASK",     Written, Nowhere),
    row("SINGULARITYENV_CUDA_DEVICE_ORDER",    Written, Nowhere),
    row("GPU_REMAP_CLAIM",            Own,           Nowhere),
    row("GPU_REMAP_COPIES",           Own,           Nowhere),
    row("GPU_REMAP_CONTAINER",        Own,           Nowhere),
    row("GPU_REMAP_DEVICE",           Own,           InExplain),
    row("GPU_REMAP_NIC",              Own,           Nowhere),
    row("GPU_REMAP_PCI_IDS",          Own,           Nowhere),
    row("GPU_REMAP_UUIDS",            Own,           Nowhere),
    row("GPU_REMAP_STATE",            Own,           Nowhere),
    row("GPU_REMAP_UNDO",             Own,           Nowhere),
    row("_SLURM_SPANK_OPTION_gpu_remap_launch", ForNodes, Nowhere),
    row("SLURM_GPU_REMAP_LAUNCH",     ForNodes,      Nowhere),
    row("SLURM_GPU_REMAP_FIRST_NODE", ForNodes,      Nowhere),
    read("APPTAINER_BIND*"),
    read("APPTAINER_ENV_FILE"),
    read("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"),
    read("PET_STANDALONE"),
    read("SINGULARITY_BIND*"),
    read("SLURMD_NODENAME"),
    read("SLURMD_TRES_BIND"),
    read("SLURM_CPUS_PER_TASK"),
    read("SLURM_CPU_BIND_VERBOSE"),
    read("SLURM_DISTRIBUTION"),
    read("SLURM_GPUS_ON_NODE"),
    read("SLURM_GPU_REMAP"),
    read("SLURM_HET_SIZE"),
    read("SLURM_JOB_GPUS"),
    read("SLURM_JOB_ID"),
    read("SLURM_JOB_ID_*"),
    read("SLURM_JOB_NUM_NODES"),
    read("SLURM_JOB_SLUID"),
    read("SLURM_MEM_BIND_PREFER"),
    read("SLURM_MEM_BIND_TYPE"),
    read("SLURM_NTASKS"),
    read("SLURM_NTASKS_PER_GPU"),
    read("SLURM_NTASKS_PER_TRES"),
    read("SLURM_PROCID"),
    read("SLURM_SHARDS_ON_NODE"),
    read("SLURM_STEP_ID"),
    read("SLURM_STEP_NODELIST"),
    read("SLURM_STEP_NUM_TASKS"),
    read("SLURM_STEP_TASKS_PER_NODE"),
    read("SLURM_TASK_PID"),
    read("SLURM_THREADS_PER_CORE"),
    read("SLURM_TOPOLOGY_ADDR_PATTERN"),
    read("SLURM_TRES_BIND*"),
    read("SLURM_TRES_PER_TASK*"),
    read("ZE_FLAT_DEVICE_HIERARCHY"),
];

pub(crate) fn find(name: &str) -> Option<&'static Variable> {
    TABLE.iter().find(|row| match row.name.as_bytes() {
        [start @ .., b'*'] => name.as_bytes().starts_with(start),
        whole => name.as_bytes() == whole,
    })
}

/// What we do with the variable, if anything.
pub fn use_of(name: &str) -> Option<Use> {
    Some(find(name)?.used)
}

/// Whether the mapper ever reads or writes this variable.
pub fn is_relevant(name: &str) -> bool {
    use_of(name).is_some()
}

pub(crate) fn names(used: Use) -> impl Iterator<Item = &'static str> {
    let rows = TABLE.iter().filter(move |row| row.used == used);
    rows.map(|row| row.name)
}

/// The variables that `explain` shows.
pub fn explained() -> impl Iterator<Item = &'static str> {
    let rows = TABLE.iter().filter(|row| row.shown == InExplain);
    rows.map(|row| row.name)
}
