//! Slurm's binding of CPUs: values of `--cpu-bind`, and the variables that describe it to a task.

use crate::{Change, CpuSet, Domain, Environment};

/// A longer list, with its copies, could push the environment over the kernel's limits.
const LONGEST_LIST: usize = 4096;

/// The form in a value of `--cpu-bind` that leaves Slurm no choice of CPUs, if it has one.
pub fn typed_form(binding: &str) -> Option<&'static str> {
    let kinds = binding.split(':').next().unwrap_or("");
    let forms = [
        "none",
        "map_cpu",
        "mask_cpu",
        "map_ldom",
        "mask_ldom",
        "rank_ldom",
    ];
    forms
        .into_iter()
        .find(|form| kinds.split(',').any(|kind| kind == *form))
}

/// Like [`typed_form`], inside a task. There Slurm also describes its own choice as `mask_cpu`. Slurm's masks are
/// recognised by their form: one mask or one for each task, in capitals, and as wide as the node's `cpus` need.
pub(crate) fn typed_form_in_task(
    env: &Environment,
    tasks: usize,
    cpus: u32,
) -> Option<&'static str> {
    let form = typed_form(env.get("SLURM_CPU_BIND_TYPE")?)?;
    let masks: Vec<&str> = env.get("SLURM_CPU_BIND_LIST")?.split(',').collect();
    let is_as_slurm_writes = |mask: &&str| {
        let digits = mask.strip_prefix("0x").unwrap_or("");
        mask.len() == masks[0].len()
            && digits.len() * 4 >= cpus as usize
            && digits
                .bytes()
                .all(|digit| matches!(digit, b'0'..=b'9' | b'A'..=b'F'))
    };
    let is_slurms = form == "mask_cpu"
        && [1, tasks].contains(&masks.len())
        && masks.iter().all(is_as_slurm_writes);
    (!is_slurms).then_some(form)
}

/// Rewrites Slurm's CPU binding variables so that they describe `shares`.
pub(crate) fn rewritten(env: &Environment, shares: &[CpuSet]) -> Vec<Change> {
    let Some(old) = env.get("SLURM_CPU_BIND_LIST") else {
        return removed();
    };
    let all: CpuSet = shares.iter().fold(CpuSet::default(), CpuSet::with);
    let highest = all.iter().last().unwrap_or(0);
    let old_width = old
        .split(',')
        .next()
        .unwrap_or("")
        .len()
        .saturating_sub("0x".len());
    let width = old_width.max(highest as usize / 4 + 1);
    if shares.len() * width > LONGEST_LIST {
        return removed();
    }
    let mut list = String::new();
    for cpus in shares {
        list.push_str(if list.is_empty() { "0x" } else { ",0x" });
        for place in (0..width).rev() {
            let word = cpus.mask().get(place / 16).unwrap_or(&0);
            let digit = (word >> (place % 16 * 4)) & 0xf;
            list.extend(char::from_digit(digit as u32, 16).map(|digit| digit.to_ascii_uppercase()));
        }
    }
    let verbosity = env.get("SLURM_CPU_BIND_VERBOSE").unwrap_or("quiet");
    vec![
        Change::set("SLURM_CPU_BIND", format!("{verbosity},mask_cpu:{list}")),
        Change::set("SLURM_CPU_BIND_TYPE", "mask_cpu:"),
        Change::set("SLURM_CPU_BIND_LIST", list),
    ]
}

pub(crate) fn removed() -> Vec<Change> {
    let names = [
        "SLURM_CPU_BIND",
        "SLURM_CPU_BIND_TYPE",
        "SLURM_CPU_BIND_LIST",
    ];
    names.map(|name| Change::new(name, None)).to_vec()
}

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
    let request: Vec<u64> = digits
        .rchunks(16)
        .take(128)
        .map(word)
        .collect::<Option<_>>()?;
    Some(CpuSet::from_mask(&request)).filter(|cpus| !cpus.is_empty())
}
