//! How CUDA, ROCr and HIP each read one entry of their list. The tests hold the last two to the real libraries.

/// The part of a runtime that reads a list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reader {
    Cuda,
    Rocr,
    Hip,
}

impl Reader {
    /// Which of the devices with these `uuids` the entry names.
    pub fn position(self, entry: &str, uuids: &[&str]) -> Option<usize> {
        let position = match self {
            Self::Cuda => {
                let entry = entry.trim();
                let by_uuid = || only(uuids, entry, |uuid| uuid.starts_with(entry));
                entry.parse().ok().or_else(by_uuid)
            }
            Self::Rocr => {
                let entry = entry.trim().to_ascii_uppercase();
                let fits =
                    |uuid: &str| entry.len() > 4 && uuid.to_ascii_uppercase().starts_with(&entry);
                as_strtol(&entry).or_else(|| only(uuids, &entry, fits))
            }
            Self::Hip if entry.starts_with("GPU-") => {
                uuids.iter().position(|uuid| uuid.starts_with(entry))
            }
            Self::Hip => (0..uuids.len()).find(|at| at.to_string() == entry),
        };
        position.filter(|at| *at < uuids.len())
    }
}

/// The one device whose UUID `fits` the entry.
fn only(uuids: &[&str], entry: &str, fits: impl Fn(&str) -> bool) -> Option<usize> {
    let mut fitting = (0..uuids.len()).filter(|at| entry.starts_with("GPU-") && fits(uuids[*at]));
    match (fitting.next(), fitting.next()) {
        (Some(only), None) => Some(only),
        _ => None,
    }
}

/// A number in C's notation and in capitals, where `0X2` is 2 and `010` is 8.
fn as_strtol(entry: &str) -> Option<usize> {
    let unsigned = entry.strip_prefix(['+', '-']).unwrap_or(entry);
    let (digits, base) = match unsigned.strip_prefix("0X") {
        Some(digits) => (digits, 16),
        None if unsigned.starts_with('0') => (unsigned, 8),
        None => (unsigned, 10),
    };
    let number = crate::model::numbers::digits_in(digits, base)?;
    (number == 0 || !entry.starts_with('-')).then_some(number as usize)
}
