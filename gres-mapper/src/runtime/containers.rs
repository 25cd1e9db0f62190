//! Copies of a task's variables for Apptainer and Singularity.
//!
//! Only a copy gets through `--cleanenv`. But it also beats the plain variable, and so whatever the
//! task's script sets before it starts a container. Hence there are as few as will do.

use crate::{Change, Environment, Selector};

pub(crate) const PREFIXES: [&str; 2] = ["APPTAINERENV_", "SINGULARITYENV_"];

/// Copies the variable that selects the task's GPUs in `mapped`, and those that say how it counts them.
pub(crate) fn copy_selection(mapped: &Environment, selector: Selector) -> Vec<Change> {
    let Some(list) = mapped.get(selector.name()) else {
        return Vec::new();
    };
    let mut copies = PREFIXES
        .map(|prefix| Change::set(&[prefix, selector.name()].concat(), list))
        .to_vec();
    copies.extend(match selector {
        Selector::Cuda => copy_settings(mapped, ["CUDA_DEVICE_ORDER"]),
        Selector::LevelZero => copy_settings(mapped, ["ZE_FLAT_DEVICE_HIERARCHY"]),
        _ => Vec::new(),
    });
    copies
}

/// Copies those of `names` that are set in `mapped`, unless the user made a copy.
pub(crate) fn copy_settings<'a>(
    mapped: &Environment,
    names: impl IntoIterator<Item = &'a str>,
) -> Vec<Change> {
    let mut copies = Vec::new();
    for name in names {
        let Some(value) = mapped.get(name) else {
            continue;
        };
        let copy_names = PREFIXES.map(|prefix| [prefix, name].concat());
        if copy_names.iter().all(|copy| mapped.get(copy).is_none()) {
            copies.extend(copy_names.map(|copy| Change::set(&copy, value)));
        }
    }
    copies
}
