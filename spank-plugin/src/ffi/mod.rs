//! All the plugin's `unsafe` code: what Slurm calls, what we call in Slurm, and a few system calls.

mod devices;
mod duplicates;
mod entry;
mod layout;
mod private;
mod system;

pub(crate) use devices::SlurmDevices;
pub(crate) use layout::Layout;
pub(crate) use private::{ParsedOptions, cpus_of_cores};
pub(crate) use system::{CommandEnvironment, exit, first_operand, own_path, shared_words};

/// Constants and types from the headers that this plugin was built against.
#[allow(dead_code, non_camel_case_types, non_upper_case_globals)]
pub(crate) mod headers {
    include!(concat!(env!("OUT_DIR"), "/headers.rs"));
}

/// `slurm-spank` may use the bindings that it ships, so what we use of them must match our headers.
macro_rules! same_in_both {
    ($($name:ident),*) => {
        $(const _: () = assert!(headers::$name as i64 == slurm_spank::spank_sys::$name as i64);)*
    };
}
same_in_both!(
    spank_context_S_CTX_ALLOCATOR,
    spank_context_S_CTX_LOCAL,
    spank_context_S_CTX_REMOTE,
    spank_item_S_JOB_ALLOC_CORES,
    spank_item_S_JOB_ENV,
    spank_item_S_JOB_ID,
    spank_item_S_JOB_UID,
    spank_item_S_JOB_LOCAL_TASK_COUNT,
    spank_item_S_JOB_NCPUS,
    spank_item_S_JOB_NNODES,
    spank_item_S_JOB_STEPID,
    spank_item_S_SLURM_VERSION,
    spank_item_S_STEP_ALLOC_CORES,
    spank_item_S_STEP_CPUS_PER_TASK,
    spank_item_S_TASK_GLOBAL_ID,
    spank_item_S_TASK_ID,
    spank_item_S_TASK_PID
);
