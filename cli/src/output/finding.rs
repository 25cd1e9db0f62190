//! What `check` and `doctor` report.

use serde::{Deserialize, Serialize};

use crate::output::{Page, Tone};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// The stable name of the check.
    pub check: String,
    pub evidence: String,
    pub remedy: String,
    /// False where the check could not tell, which is no pass.
    pub certain: bool,
}

impl Finding {
    pub fn new(check: &str, evidence: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            check: check.to_owned(),
            evidence: evidence.into(),
            remedy: remedy.into(),
            certain: true,
        }
    }

    pub fn cannot_tell(
        check: &str,
        cause: impl std::fmt::Display,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            certain: false,
            ..Self::new(check, format!("cannot tell: {cause}"), remedy)
        }
    }

    /// `place` says where it was found, if that is not plain.
    pub fn write(&self, page: &mut Page, place: &str) {
        page.line(
            Tone::Bad,
            &format!("{}{place}: {}", self.check, self.evidence),
        );
        page.line(Tone::Plain, &format!("  remedy: {}", self.remedy));
    }
}
