//! Finds the file through which Apptainer and Singularity get a task's variables.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use gres_mapper::runtime::ENV_FILE;

/// The file that `make install` put under the same prefix as `program`, which is the plugin or the command.
pub fn installed(program: &Path) -> Option<String> {
    // The plugin may be as deep as PREFIX/lib/x86_64-linux-gnu/slurm/. Requiring `bin` or `lib` keeps a directory such
    // as /tmp from counting as the prefix.
    let is_below_prefix = |directory: &&Path| {
        ["bin", "lib", "lib64"]
            .iter()
            .any(|name| directory.ends_with(name))
    };
    let prefix = program
        .ancestors()
        .skip(1)
        .take(3)
        .find(is_below_prefix)?
        .parent()?;
    usable(prefix.join("share/gpu-remap/apptainer.env"))
}

/// Writes the file into the user's `home` if necessary, and returns its path. Only `gpu-remap exec` uses this.
pub fn in_home(home: Option<&str>) -> Option<String> {
    let home = Path::new(home?);
    let directory = home.join(".cache/gpu-remap");
    let file = directory.join("apptainer.env");
    let is_current = || crate::read_text(&file, ENV_FILE.len()).is_ok_and(|text| text == ENV_FILE);
    if !is_current() && home.is_absolute() && home.is_dir() {
        // Other tasks, also on other nodes, may be writing or reading it.
        let draft = directory.join(format!(
            "{:x}",
            RandomState::new().hash_one(std::process::id())
        ));
        fs::create_dir_all(&directory).ok()?;
        if fs::write(&draft, ENV_FILE)
            .and_then(|()| fs::rename(&draft, &file))
            .is_err()
        {
            let _ = fs::remove_file(&draft);
            return None;
        }
    }
    usable(file)
}

/// Apptainer splits the variable at commas, and starts no container if it cannot read the file.
fn usable(file: PathBuf) -> Option<String> {
    let is_readable = file.is_absolute() && file.is_file() && fs::File::open(&file).is_ok();
    file.to_str()
        .filter(|path| is_readable && !path.contains(','))
        .map(str::to_owned)
}
