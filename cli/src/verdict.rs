//! The result of a subcommand.

use gres_mapper::{Error, ErrorKind};

/// Why a subcommand could not do its job.
pub enum Failure {
    /// Something is wrong with the machine or the job: exit 1.
    Found(Error),
    /// Something is wrong with the arguments, or with a file that they name: exit 2.
    Usage(Error),
}

impl Failure {
    pub fn found(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Found(Error::new(ErrorKind::Configuration, cause).with_remedy(remedy))
    }

    pub fn usage(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Usage(Error::new(ErrorKind::InvalidInput, cause).with_remedy(remedy))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Found(error)
    }
}

/// `Ok(true)` if all is fine, and `Ok(false)` if the subcommand has reported a finding.
pub type Verdict = Result<bool, Failure>;
