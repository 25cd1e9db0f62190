//! Lines for `slurmd`'s log, which a task can still write to before it starts.
//! They have the level `info`: the log takes that by default, and the user's stderr does not.

use gres_mapper::GresIndex;
use gres_mapper::slurm::log::{Entry, LogSubject};
use slurm_spank::{LogLevel, SpankHandle, spank_log};

use crate::ffi::headers;

pub(super) fn write(spank: &SpankHandle, gpus: &[GresIndex], entries: &[Entry]) {
    if entries.is_empty() {
        return;
    }
    let subject = LogSubject {
        job: spank.job_id().unwrap_or_default(),
        step: match spank.job_stepid().unwrap_or_default() {
            headers::SLURM_BATCH_SCRIPT => "batch".to_owned(),
            headers::SLURM_INTERACTIVE_STEP => "interactive".to_owned(),
            number => number.to_string(),
        },
        uid: spank.job_uid().unwrap_or_default(),
        gpus,
    };
    for entry in entries {
        spank_log(LogLevel::Info, &subject.line(entry));
    }
}
