//! A directory in `/tmp` that only the user can enter.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use crate::access::user_id;

/// The path of the user's directory for this `purpose`, which may not exist yet. Anyone can make a directory in `/tmp`,
/// so the usual name may be taken, and may become free again while the user works with another.
pub fn find(purpose: &str) -> String {
    let usual = format!("/tmp/gpu-remap-{purpose}.{}", user_id());
    let is_own = |path: &String| fs::symlink_metadata(path).is_ok_and(|about| is_private(&about));
    if is_own(&usual) {
        return usual;
    }
    let entries = fs::read_dir("/tmp").into_iter().flatten().flatten();
    let paths = entries.filter_map(|entry| entry.path().into_os_string().into_string().ok());
    let existing = paths
        .filter(|path| path.starts_with(&format!("{usual}.")) && is_own(path))
        .min();
    let mut names =
        std::iter::once(usual.clone()).chain((1u64..).map(|number| format!("{usual}.{number}")));
    existing
        .or_else(|| names.find(|name| fs::symlink_metadata(name).is_err() || is_own(name)))
        .unwrap_or_default()
}

/// Makes the directory, unless it is there. Fails if it is not the user's alone.
pub fn make(directory: &Path) -> io::Result<()> {
    let made = DirBuilder::new().mode(0o700).create(directory);
    let about = fs::symlink_metadata(directory).or_else(|error| made.and(Err(error)))?;
    if is_private(&about) {
        Ok(())
    } else {
        Err(io::ErrorKind::AlreadyExists.into())
    }
}

fn is_private(about: &fs::Metadata) -> bool {
    about.is_dir() && about.uid() == user_id() && about.mode() & 0o077 == 0
}
