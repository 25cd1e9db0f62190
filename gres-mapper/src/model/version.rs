//! A release of Slurm.

use std::fmt;
use std::str::FromStr;

use crate::model::numbers::{digits_in, stored_as_text};
use crate::text::printable;
use crate::{Error, ErrorKind};

/// A Slurm release such as `24.11.5`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlurmVersion([u8; 3]);
stored_as_text!(SlurmVersion);

impl SlurmVersion {
    /// Builds a version from its three numbers.
    pub const fn new(major: u8, minor: u8, micro: u8) -> Self {
        Self([major, minor, micro])
    }

    /// The first two numbers, which a plugin must share with the Slurm that loads it.
    pub fn release(self) -> (u8, u8) {
        (self.0[0], self.0[1])
    }
}

impl FromStr for SlurmVersion {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut parts = text
            .split(['.', '-'])
            .map(|part| u8::try_from(digits_in(part, 10)?).ok());
        match (parts.next(), parts.next(), parts.next().unwrap_or(Some(0))) {
            (Some(Some(major)), Some(Some(minor)), Some(micro)) => {
                Ok(Self::new(major, minor, micro))
            }
            _ => Err(Error::new(
                ErrorKind::InvalidInput,
                format!(
                    "'{}' is not a Slurm version such as 24.11.5",
                    printable(text)
                ),
            )),
        }
    }
}

impl fmt::Display for SlurmVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}.{}", self.0[0], self.0[1], self.0[2])
    }
}
