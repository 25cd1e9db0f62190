//! As root, when the step has ended.

use slurm_spank::SpankHandle;

use super::{local_step, log};

pub(crate) fn finish_audit(spank: &SpankHandle) {
    if let Some(local) = local_step().as_ref() {
        log::write(spank, &local.step.gpus, &local.end());
    }
}
