//! What `--mem-bind` does to a task on stock Slurm.

use crate::slurm::cpu_bind::{number, repeated};
use crate::text::printable;
use crate::{CpuSet, Environment, Error, Node, Task};

/// The form without `verbose`, `quiet` and `prefer`, and whether `prefer` was given.
fn split(value: &str) -> (&str, bool) {
    let mut form = value
        .trim_end_matches(",verbose")
        .trim_end_matches(",prefer");
    while let Some(("verbose" | "quiet" | "prefer", rest)) = form.split_once(',') {
        form = rest;
    }
    (form, value.split(',').any(|word| word == "prefer"))
}

/// Sets the variables from which the plugin learns of it.
pub(super) fn export(value: &str, env: &mut Environment) {
    let (form, prefer) = split(value);
    env.set("SLURM_MEM_BIND_TYPE", Some(form));
    env.set("SLURM_MEM_BIND_PREFER", prefer.then_some("prefer"));
}

/// The NUMA domains of the task's memory; `None` if it is not bound.
pub(super) fn domains(value: &str, node: &Node, task: &Task) -> Result<Option<Vec<u32>>, Error> {
    let (form, prefer) = split(value);
    let own_entry = |list| number(repeated(list, task.rank + 1)?.pop()?);
    let domains: Option<Vec<u32>> = match form.split_once(':').unwrap_or((form, "")) {
        ("none", "") => return Ok(None),
        ("local", "") => {
            let own = node
                .domains
                .iter()
                .filter(|domain| domain.cpus.overlap(&task.cpus) > 0);
            Some(own.map(|domain| domain.id).collect())
        }
        ("map_mem", list) => own_entry(list).map(|id| vec![id]),
        // Slurm reads a mask as hexadecimal, with or without 0x.
        ("mask_mem", list) => repeated(list, task.rank + 1)
            .and_then(|mut entries| {
                u64::from_str_radix(entries.pop()?.trim_start_matches("0x"), 16).ok()
            })
            .map(|mask| CpuSet::from_mask(&[mask]).iter().collect()),
        _ => None,
    };
    let Some(mut domains) = domains else {
        let value = printable(value);
        return Err(Error::invalid(
            format!("--mem-bind={value} is not known"),
            "use none, local, map_mem:LIST or mask_mem:LIST",
        ));
    };
    if prefer {
        domains.truncate(1);
    }
    Ok(Some(domains))
}
