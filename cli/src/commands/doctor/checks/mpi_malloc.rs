//! Whether an MPI library that replaces `malloc` is loaded early enough to do so.

use super::{Check, Finding, OwnStep, Symptom};
use crate::output::quoted;

const NAME: &str = "mpi-malloc";

pub const CHECK: Check = Check {
    name: NAME,
    run: |step| {
        examine(step)
            .unwrap_or_else(|cause| Some(Finding::cannot_tell(NAME, cause, "reinstall it")))
            .into_iter()
            .collect()
    },
    symptoms: &[Symptom {
        text: "Error in initializing MVAPICH2 ptmalloc library",
        cause: "MVAPICH replaces malloc but was loaded after the C library, and so runs without its registration cache",
        remedy: |_| "srun gpu-remap doctor -- PROGRAM  # prints the exact LD_PRELOAD".into(),
    }],
};

fn examine(step: &OwnStep) -> Result<Option<Finding>, String> {
    let Some((program, mpi)) = step.program.as_ref().zip(step.mpi()) else {
        return Ok(None);
    };
    if !mpi.defines("malloc")? {
        return Ok(None);
    }
    // Every call goes to the first definition among the objects that were there at the start.
    for object in &program.at_start.objects {
        if object.path == mpi.path {
            return Ok(None);
        }
        if object.defines("malloc")? {
            let directory = mpi
                .path
                .parent()
                .and_then(|directory| directory.canonicalize().ok())
                .unwrap_or_default();
            let path = directory.join(mpi.path.file_name().unwrap_or_default());
            let preload = [path.to_string_lossy().as_ref()]
                .into_iter()
                .chain(step.variable("LD_PRELOAD"))
                .collect::<Vec<_>>()
                .join(":");
            let evidence = format!(
                "{} replaces malloc, but is loaded after {}",
                path.display(),
                object.name()
            );
            return Ok(Some(Finding::new(
                NAME,
                evidence,
                format!("export LD_PRELOAD={}", quoted(preload)),
            )));
        }
    }
    Ok(None)
}
