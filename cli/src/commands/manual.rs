//! Shell completions and man pages.

use std::fs;
use std::path::Path;

use clap::Command;
use clap_complete::Shell;

use crate::output;
use crate::verdict::{Failure, Verdict};

pub fn completions(mut command: Command, shell: Shell) -> Verdict {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "gpu-remap", &mut script);
    output::print(&String::from_utf8_lossy(&script))?;
    Ok(true)
}

pub fn pages(command: Command, directory: &Path) -> Verdict {
    let written =
        fs::create_dir_all(directory).and_then(|()| clap_mangen::generate_to(command, directory));
    if let Err(error) = written {
        return Err(Failure::usage(
            format!("cannot write into {}: {error}", directory.display()),
            "name another directory",
        ));
    }
    Ok(true)
}
