//! The one error type: a kind to match on, and a sentence with the cause and the remedy.

use std::fmt;

/// Why input was refused or a mapping cannot be established. The text names cause and remedy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What sort of thing went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Text that does not parse, or a number out of range.
    InvalidInput,
    /// One of Slurm's files cannot be read, or is wrong.
    Configuration,
    /// A GPU driver's file is missing or makes no sense.
    Driver,
    /// Slurm's list of devices does not fit the node, or the step's cgroup.
    NodeMismatch,
    /// The facts allow more than one mapping.
    Ambiguous,
    /// The step is beyond what can be mapped, as one with two vendors' GPUs is.
    Unsupported,
    /// The task would get a GPU that is not its own, so it must not start.
    ForeignGpu,
    /// The task's container lacks the device files of the step's GPUs.
    NotInContainer,
    /// A fault of gpu-remap, or of a call into Slurm.
    Internal,
}

impl Error {
    /// An error with this text, which should name the cause and the remedy.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// An [`ErrorKind::NodeMismatch`] with this cause, and the usual remedy.
    pub(crate) fn node_mismatch(cause: String) -> Self {
        Self::new(
            ErrorKind::NodeMismatch,
            format!("{cause}; ask an administrator to run 'gpu-remap check' on this node"),
        )
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
