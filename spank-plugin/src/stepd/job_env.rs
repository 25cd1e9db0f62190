//! The job's environment, which is the user's and untrusted.

use gres_mapper::variables::is_relevant;
use gres_mapper::{Change, Environment, Error, ErrorKind};
use slurm_spank::SpankHandle;

/// The current values of the variables in the mapper's table.
pub(super) fn read(spank: &SpankHandle) -> Environment {
    let entries = spank.job_env_os().unwrap_or_default();
    let pairs = entries.iter().filter_map(|entry| {
        let bytes = entry.as_encoded_bytes();
        let equals = bytes.iter().position(|byte| *byte == b'=')?;
        let name = std::str::from_utf8(&bytes[..equals]).ok()?;
        is_relevant(name).then(|| (name, String::from_utf8_lossy(&bytes[equals + 1..])))
    });
    pairs.collect()
}

/// Only the variables with these names, which is quicker.
pub(super) fn read_only(spank: &SpankHandle, names: &[&str]) -> Environment {
    let value = |name: &str| Some(spank.getenv_os(name).ok()??.to_string_lossy().into_owned());
    names
        .iter()
        .filter_map(|name| Some((*name, value(name)?)))
        .collect()
}

/// Makes all the changes to the environment `before`, or none.
pub(super) fn apply(
    spank: &SpankHandle,
    before: &Environment,
    changes: &[Change],
) -> Result<(), Error> {
    let write = |name: &str, value: Option<&str>| match value {
        Some(value) => spank.setenv(name, value, true),
        None => spank.unsetenv(name),
    };
    for (made, change) in changes.iter().enumerate() {
        if let Err(error) = write(&change.name, change.value.as_deref()) {
            for earlier in &changes[..made] {
                let _ = write(&earlier.name, before.get(&earlier.name));
            }
            let message = format!("cannot set {}: {error}", change.name);
            return Err(
                Error::new(ErrorKind::Internal, message).with_remedy("use a smaller environment")
            );
        }
    }
    Ok(())
}
