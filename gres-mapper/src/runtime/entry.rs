//! How CUDA, ROCr and HIP each read one entry of their list. The tests compare each with the real library.

/// The part of a runtime that reads a list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reader {
    /// CUDA, for a list that starts with a number. A UUID ends such a list.
    CudaNumbers,
    /// CUDA, for a list that starts with a UUID. A number ends such a list.
    CudaUuids,
    Rocr,
    Hip,
}

impl Reader {
    /// CUDA's reader for this value of its variable.
    pub fn for_cuda(list: &str) -> Self {
        match after_uuid_prefix(list) {
            Some(_) => Self::CudaUuids,
            None => Self::CudaNumbers,
        }
    }

    /// Which of the devices with these `uuids` the entry names.
    pub fn position(self, entry: &str, uuids: &[&str]) -> Option<usize> {
        let position = match self {
            Self::CudaNumbers => leading_number(entry),
            Self::CudaUuids => {
                let digits = uuid_digits(entry)?;
                only(uuids, |uuid| {
                    uuid_digits(uuid).is_some_and(|all| all.starts_with(&digits))
                })
            }
            Self::Rocr => {
                let entry = entry.trim().to_ascii_uppercase();
                let is_uuid = entry.starts_with("GPU-") && entry.len() > 4;
                let fits = |uuid: &str| is_uuid && uuid.to_ascii_uppercase().starts_with(&entry);
                as_strtol(&entry).or_else(|| only(uuids, fits))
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
fn only(uuids: &[&str], fits: impl Fn(&str) -> bool) -> Option<usize> {
    let mut fitting = (0..uuids.len()).filter(|at| fits(uuids[*at]));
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

/// The decimal number at the start of an entry. CUDA ignores the rest, and keeps only the lowest 32 bits.
fn leading_number(entry: &str) -> Option<usize> {
    let entry = entry.trim_ascii_start();
    let sign = usize::from(entry.starts_with(['+', '-']));
    let digits = entry[sign..].bytes().take_while(u8::is_ascii_digit).count();
    let number: i64 = entry[..sign + digits].parse().ok()?;
    Some(number as u32 as usize)
}

fn after_uuid_prefix(entry: &str) -> Option<&str> {
    entry.strip_prefix("GPU-").or(entry.strip_prefix("MIG-"))
}

/// The hexadecimal digits of a UUID or of its beginning. CUDA 550 skips dashes, and ignores all from any other character on.
fn uuid_digits(entry: &str) -> Option<String> {
    let rest = after_uuid_prefix(entry)?;
    let characters = rest.chars().filter(|c| *c != '-');
    let digits: String = characters
        .take_while(char::is_ascii_hexdigit)
        .take(32)
        .collect();
    let is_valid = !digits.is_empty() && !rest.starts_with('-');
    is_valid.then(|| digits.to_ascii_lowercase())
}
