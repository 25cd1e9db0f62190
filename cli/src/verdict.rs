//! How a verb ends.

use std::process::ExitCode;

use crate::output;

/// Why a verb could not do its job.
pub enum Failure {
    /// Something is wrong with the machine or the job: exit 1.
    Found(String),
    /// Something is wrong with the arguments, or a file that they name: exit 2.
    Usage(String),
}

impl From<gres_mapper::Error> for Failure {
    fn from(error: gres_mapper::Error) -> Self {
        Self::Found(error.to_string())
    }
}

/// Whether all is fine, or why the verb cannot say.
pub type Verdict = Result<bool, Failure>;

pub fn exit_code(verdict: Verdict) -> ExitCode {
    let (code, message) = match verdict {
        Ok(fine) => return ExitCode::from(u8::from(!fine)),
        Err(Failure::Found(message)) => (1, message),
        Err(Failure::Usage(message)) => (2, message),
    };
    output::warn(&message);
    ExitCode::from(code)
}
