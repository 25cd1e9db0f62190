//! Each task's CPUs, from a value of `--cpu-bind` or of `SLURM_CPU_BIND`.

use crate::{CpuSet, Domain};

/// The CPUs of `tasks` tasks under a binding such as `mask_cpu:0x3,0xc` or `map_cpu:0*2,8`.
/// It is empty if they are not bound, and `None` if the form is not known.
pub fn task_cpus(binding: &str, tasks: usize, domains: &[Domain]) -> Option<Vec<CpuSet>> {
    let (kinds, list) = binding.split_once(':').unwrap_or((binding, ""));
    let has = |kind: &str| kinds.split(',').any(|one| one == kind);
    let of_domains = |ids: CpuSet| {
        domains
            .iter()
            .filter(|domain| ids.contains(domain.id))
            .flat_map(|domain| domain.cpus.iter())
            .collect()
    };
    let entry: &dyn Fn(&str) -> Option<CpuSet> = match () {
        () if has("none") || has("no") || kinds.is_empty() => return Some(Vec::new()),
        () if has("mask_cpu") => &mask,
        () if has("map_cpu") => &|text| Some(CpuSet::from_iter([number(text)?])),
        () if has("mask_ldom") => &|text| mask(text).map(of_domains),
        () if has("map_ldom") => &|text| Some(of_domains(CpuSet::from_iter([number(text)?]))),
        () => return None,
    };
    repeated(list, tasks)?.into_iter().map(entry).collect()
}

/// The entry for each task of a list such as `0*2,8`, which starts over when it runs out.
pub fn repeated(list: &str, tasks: usize) -> Option<Vec<&str>> {
    let mut entries = Vec::new();
    for item in list.split(',').take(tasks) {
        let (entry, times) = item.split_once('*').unwrap_or((item, "1"));
        entries.extend(std::iter::repeat_n(
            entry,
            times
                .parse::<usize>()
                .ok()?
                .max(1)
                .min(tasks - entries.len()),
        ));
    }
    Some(entries.into_iter().cycle().take(tasks).collect())
}

/// A decimal number, or a hexadecimal one after `0x`.
pub fn number(text: &str) -> Option<u32> {
    text.strip_prefix("0x").map_or_else(
        || text.parse().ok(),
        |digits| u32::from_str_radix(digits, 16).ok(),
    )
}

fn mask(text: &str) -> Option<CpuSet> {
    let digits = text.strip_prefix("0x").unwrap_or(text).as_bytes();
    let word = |digits: &[u8]| u64::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok();
    let words: Vec<u64> = digits
        .rchunks(16)
        .take(128)
        .map(word)
        .collect::<Option<_>>()?;
    Some(CpuSet::from_mask(&words)).filter(|cpus| !cpus.is_empty())
}
