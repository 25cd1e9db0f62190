//! What `check` and `doctor` report.

use gres_mapper::Advice;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::remedy::for_this_cluster;
use super::{Page, Tone};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// The stable name of the check.
    pub check: String,
    pub evidence: String,
    pub remedy: Advice,
    /// False where the check could not tell, which is no pass.
    pub certain: bool,
}

impl Finding {
    pub fn new(check: &str, evidence: impl Into<String>, remedy: impl Into<Advice>) -> Self {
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
        remedy: impl Into<Advice>,
    ) -> Self {
        Self {
            certain: false,
            ..Self::new(check, format!("cannot tell: {cause}"), remedy)
        }
    }

    /// The finding as `--json` prints it.
    pub fn to_json(&self) -> Value {
        let remedy = for_this_cluster(&self.remedy);
        json!({"check": self.check, "evidence": self.evidence, "remedy": remedy, "certain": self.certain})
    }

    /// `place` says where it was found, if that is not plain.
    pub fn write(&self, page: &mut Page, place: &str) {
        page.line(
            Tone::Bad,
            &format!("{}{place}: {}", self.check, self.evidence),
        );
        page.line(
            Tone::Plain,
            &format!("  remedy: {}", for_this_cluster(&self.remedy)),
        );
    }
}
