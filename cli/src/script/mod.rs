//! Reads a job script, and never runs it.
//!
//! `header` reads the `#SBATCH` lines. `shell` and `words` find the commands and expand their arguments.
//! `steps` predicts what each `srun` starts.

mod command;
mod header;
mod shell;
mod steps;
mod words;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub use command::{Command, commands_in};
use gres_mapper::srun::JobFlags;
use gres_mapper::{Error, ErrorKind};
pub use steps::{Cluster, PredictedJob, PredictedStep, predict_step};
pub use words::{TaskVariable, UNKNOWN, for_display};

use header::Header;

/// Slurm's own limit, `max_script_size`, is 4 MiB by default. Scripts that people write are far smaller.
const MAX_BYTES: usize = 256 << 10;

/// A job script, with the flags of its `sbatch`.
pub struct Script {
    text: String,
    /// Where to look for the files that the script names.
    directory: PathBuf,
    header: Header,
    job: JobFlags,
}

impl Script {
    /// Reads the file, or standard input if `path` is `-`. `arguments` are the flags on the command line of `sbatch`.
    /// An error of the kind `Configuration` means that `sbatch` would refuse the script.
    pub fn read(path: &Path, arguments: &[String]) -> Result<Self, Error> {
        let text = if path == Path::new("-") {
            text_of(io::stdin())
        } else {
            node_probe::read_text(path, MAX_BYTES)
        };
        let text = text.map_err(|error| {
            Error::new(
                ErrorKind::InvalidInput,
                format!("cannot read the job script {}: {error}", path.display()),
            )
        })?;
        Self::new(text, path.with_file_name(""), arguments)
            .map_err(|error| error.at(path.display()))
    }

    /// The script for `sbatch` with these `arguments`, which include the script's name or `--wrap`.
    pub fn of_sbatch(arguments: &[String]) -> Result<Self, Error> {
        let job = JobFlags::from_arguments(arguments)?;
        let flags = &arguments[..arguments.len() - job.flags.program().len()];
        match (&job.wrap, job.flags.program().first()) {
            (Some(line), _) => Self::new(format!("#!/bin/sh\n{line}\n"), PathBuf::new(), flags),
            (None, Some(path)) => Self::read(Path::new(path), flags),
            (None, None) => Err(Error::new(
                ErrorKind::InvalidInput,
                "the sbatch line has no script",
            )
            .with_remedy("name one, or use --wrap")),
        }
    }

    fn new(text: String, directory: PathBuf, arguments: &[String]) -> Result<Self, Error> {
        let header = Header::read(&text)?;
        let job = header.flags(arguments)?;
        Ok(Self {
            text,
            directory,
            header,
            job,
        })
    }

    /// The text of a file that the script names. Jobs are usually submitted from the current directory or the script's.
    pub fn file(&self, name: &str) -> Option<String> {
        let places = [PathBuf::from(name), self.directory.join(name)];
        places
            .iter()
            .find_map(|path| node_probe::read_text(path, MAX_BYTES).ok())
    }
}

fn text_of(source: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES {
        return Err(io::Error::other(format!(
            "it has over {} KiB",
            MAX_BYTES >> 10
        )));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
