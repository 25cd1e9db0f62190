//! Sets of CPUs.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::model::numbers::{List, ranges, stored_as_text};

/// The kernel's own largest `NR_CPUS`.
pub(crate) const MAX_CPUS: u32 = 8192;

/// CPUs by the kernel's numbers. Parses from and displays as a list such as `0-23,48-71`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CpuSet(Vec<u64>);
stored_as_text!(CpuSet);

impl CpuSet {
    /// Builds a set from an affinity mask, lowest CPUs first.
    pub fn from_mask(words: &[u64]) -> Self {
        let used = words
            .iter()
            .rposition(|word| *word != 0)
            .map_or(0, |last| last + 1);
        Self(words[..used].to_vec())
    }

    /// The number of CPUs in the set.
    pub fn len(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    /// Whether the set has no CPU.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` for an empty set, which is how Slurm and the kernel report CPUs that they do not know.
    pub(crate) fn non_empty(self) -> Option<Self> {
        (!self.is_empty()).then_some(self)
    }

    /// The number of CPUs that are in both sets.
    pub fn overlap(&self, other: &Self) -> u32 {
        self.0
            .iter()
            .zip(&other.0)
            .map(|(own, other)| (own & other).count_ones())
            .sum()
    }

    /// The CPUs that are in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        let both = self.0.iter().zip(&other.0).map(|(own, other)| own & other);
        Self::from_mask(&both.collect::<Vec<_>>())
    }

    pub(crate) fn with(mut self, other: &Self) -> Self {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            *own |= other;
        }
        self
    }

    pub(crate) fn without(&self, other: &Self) -> Self {
        let others = other.0.iter().chain(std::iter::repeat(&0));
        let rest = self.0.iter().zip(others).map(|(own, other)| own & !other);
        Self::from_mask(&rest.collect::<Vec<_>>())
    }

    /// The set as an affinity mask, lowest CPUs first.
    pub fn mask(&self) -> &[u64] {
        &self.0
    }

    /// Whether the set has this CPU.
    pub fn contains(&self, cpu: u32) -> bool {
        self.0
            .get(cpu as usize / 64)
            .is_some_and(|word| (word >> (cpu % 64)) & 1 == 1)
    }

    /// The CPUs, ascending.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        let used = (0u32..).zip(&self.0).filter(|(_, word)| **word != 0);
        used.flat_map(|(at, _)| at * 64..(at + 1) * 64)
            .filter(|cpu| self.contains(*cpu))
    }
}

/// CPUs from 8192 up, which Linux cannot have, are left out.
impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        let mut words = [0; MAX_CPUS as usize / 64];
        for cpu in cpus.into_iter().filter(|cpu| *cpu < MAX_CPUS) {
            words[cpu as usize / 64] |= 1 << (cpu % 64);
        }
        Self::from_mask(&words)
    }
}

impl FromStr for CpuSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut words = [0; MAX_CPUS as usize / 64];
        // Filling whole words keeps a long list of wide, overlapping ranges cheap.
        for (first, last) in ranges(text, MAX_CPUS)?
            .into_iter()
            .map(|range| range.into_inner())
        {
            for word in first / 64..=last / 64 {
                let below = first.saturating_sub(word * 64);
                let above = (word * 64 + 63).saturating_sub(last);
                words[word as usize] |= (u64::MAX << below) & (u64::MAX >> above);
            }
        }
        Ok(Self::from_mask(&words))
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<u32> = self.iter().collect();
        let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        runs.collect::<List<_>>().fmt(f)
    }
}
