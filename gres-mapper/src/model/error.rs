//! The one error type. It has a kind to match on, a cause and a remedy.

use std::fmt;

/// Why input was refused or a mapping cannot be established. The text names cause and remedy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    cause: String,
    remedy: Option<String>,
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
    /// An error with this cause, and no remedy yet.
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self {
            kind,
            cause: cause.into(),
            remedy: None,
        }
    }

    /// Adds what the user or the administrator should do.
    pub fn with_remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = Some(remedy.into());
        self
    }

    /// Says where the error happened, such as a file and a line, in front of its cause.
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.cause = format!("{place}: {}", self.cause);
        self
    }

    /// The kind of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What went wrong.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// What to do about it. `None` where the cause already says that, as in "is not a list such as 0,2-3".
    pub fn remedy(&self) -> Option<&str> {
        self.remedy.as_deref()
    }

    pub(crate) fn invalid(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, cause).with_remedy(remedy)
    }

    pub(crate) fn ambiguous(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(ErrorKind::Ambiguous, cause).with_remedy(remedy)
    }

    pub(crate) fn node_mismatch(cause: String) -> Self {
        Self::new(ErrorKind::NodeMismatch, cause)
            .with_remedy("ask an administrator to run 'gpu-remap check' on this node")
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.remedy {
            Some(remedy) => write!(f, "{}; {remedy}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

impl std::error::Error for Error {}
