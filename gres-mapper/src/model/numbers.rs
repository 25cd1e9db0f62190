//! The four numbers of a GPU, and lists of them.

use std::fmt;
use std::ops::{Deref, RangeInclusive};
use std::str::FromStr;

use crate::text::printable;
use crate::{Error, ErrorKind};

/// The most GPUs or MIG instances that one node may have.
pub const MAX_GRES: u32 = 1024;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// Slurm's number for a GPU on its node, as in `SLURM_STEP_GPUS`.
    GresIndex
}
number! {
    /// The N of `/dev/nvidiaN` or `/dev/dri/renderDN`.
    DeviceMinor
}
number! {
    /// The runtime's number for a GPU, as in `CUDA_VISIBLE_DEVICES`. It counts only the GPUs that the process can open.
    Ordinal
}

/// Stores a type as the text that it displays as and parses from.
macro_rules! stored_as_text {
    ($name:ty) => {
        #[cfg(feature = "serde")]
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use stored_as_text;

/// A PCI address such as `0000:4e:00.0`. Addresses compare as numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    location: u16,
}
stored_as_text!(PciAddress);

impl PciAddress {
    /// Builds an address from its domain and its packed bus (8 bits), device (5) and function (3).
    pub fn new(domain: u32, location: u16) -> Self {
        Self { domain, location }
    }

    /// The address of function 0 of the same device.
    pub fn first_function(self) -> Self {
        Self::new(self.domain, self.location & !7)
    }

    /// The bus number.
    pub fn bus(self) -> u8 {
        self.location.to_be_bytes()[0]
    }
}

impl FromStr for PciAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let hex = |digits: &str, most: u32| digits_in(digits, 16).filter(|n| *n <= most);
            let (domain, rest) = text.split_once(':')?;
            let (bus, rest) = rest.split_once(':')?;
            let (device, function) = rest.split_once('.')?;
            let location = (hex(bus, 0xff)? << 8) | (hex(device, 0x1f)? << 3) | hex(function, 7)?;
            Some(Self::new(hex(domain, u32::MAX)?, location as u16))
        };
        parse().ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                format!(
                    "'{}' is not a PCI address such as 0000:4e:00.0",
                    printable(text)
                ),
            )
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = (self.location >> 3) & 0x1f;
        let function = self.location & 7;
        write!(
            f,
            "{:04x}:{:02x}:{device:02x}.{function}",
            self.domain,
            self.bus()
        )
    }
}

/// Parses a number that has only digits. Unlike `str::parse`, it refuses a sign.
pub fn digits_in(text: &str, radix: u32) -> Option<u32> {
    if text.starts_with('+') {
        return None;
    }
    u32::from_str_radix(text, radix).ok()
}

/// Parses a list such as `0,2-3,5` whose numbers are all below `limit`, without expanding it.
pub fn ranges(text: &str, limit: u32) -> Result<Vec<RangeInclusive<u32>>, Error> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let first = digits_in(first.trim(), 10)?;
        let last = digits_in(last.trim(), 10)?;
        (first <= last && last < limit).then_some(first..=last)
    };
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let refusal = || {
        format!(
            "'{}' is not a list such as 0,2-3,5 of numbers below {limit}",
            printable(text)
        )
    };
    let items = text
        .split(',')
        .map(range)
        .take(limit as usize + 1)
        .collect::<Option<Vec<_>>>();
    items
        .filter(|items| items.len() <= limit as usize)
        .ok_or_else(|| Error::new(ErrorKind::InvalidInput, refusal()))
}

/// An ordered list that displays with commas, as the selection variables want it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct List<T>(Vec<T>);

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().collect())
    }
}

impl<T: fmt::Display> fmt::Display for List<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut items = self.0.iter().enumerate();
        items.try_for_each(|(at, item)| write!(f, "{}{item}", if at == 0 { "" } else { "," }))
    }
}

/// GRES indices, ascending and without repeats. Parses from `1-3,7`, `N/A` or `gpu:4(IDX:1-3,7)`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GresSet(List<GresIndex>);
stored_as_text!(GresSet);

impl Default for GresSet {
    fn default() -> Self {
        Self(List(Vec::new()))
    }
}

impl GresSet {
    /// Whether each index is also its position in the set.
    pub(crate) fn counts_from_zero(&self) -> bool {
        self.last()
            .is_some_and(|last| last.0 as usize + 1 == self.len())
    }
}

impl Deref for GresSet {
    type Target = [GresIndex];

    fn deref(&self) -> &[GresIndex] {
        &self.0
    }
}

impl FromIterator<GresIndex> for GresSet {
    fn from_iter<I: IntoIterator<Item = GresIndex>>(indices: I) -> Self {
        let mut indices: Vec<_> = indices.into_iter().collect();
        indices.sort_by_key(|index| *index);
        indices.dedup();
        Self(List(indices))
    }
}

impl FromStr for GresSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let inner = text
            .split_once("(IDX:")
            .and_then(|(_, rest)| rest.strip_suffix(')'));
        let list = Some(inner.unwrap_or(text)).filter(|list| *list != "N/A");
        let ranges = ranges(list.unwrap_or(""), MAX_GRES)?;
        let end = ranges
            .iter()
            .map(|range| range.end() + 1)
            .max()
            .unwrap_or(0);
        Ok((0..end)
            .filter(|index| ranges.iter().any(|range| range.contains(index)))
            .map(GresIndex)
            .collect())
    }
}

impl fmt::Display for GresSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
