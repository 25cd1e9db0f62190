//! The step that doctor itself runs in: the task's environment, its node and the program's libraries.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use gres_mapper::inference::{NodeView, Process};
use gres_mapper::{Environment, Error};
use node_probe::Probe;

use super::python;
use crate::elf::{Closure, Elf, Loader, beginning};
use crate::output::finding::Finding;
use crate::verdict::Failure;

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh"];
/// The names of MPI's C library, in the implementations that we know.
const MPI_LIBRARIES: [&str; 5] = [
    "libmpi.so",
    "libmpich.so",
    "libmpi_cray.so",
    "libmpi_gnu",
    "libmpi_ibm.so",
];

pub struct OwnStep {
    pub probe: Probe,
    pub process: Process,
    /// The process's environment, with any variables that `env` sets in front of the program.
    pub env: Environment,
    pub here: Result<NodeView, Error>,
    /// As it was typed.
    pub command: Vec<String>,
    /// The beginning of the script that it runs, if it runs one.
    pub script: String,
    pub loader: Loader,
    pub program: Option<Program>,
    /// What kept the program from being read whole.
    pub doubts: Vec<Finding>,
}

pub struct Program {
    /// What is loaded before `main`.
    pub at_start: Closure,
    /// The same libraries, and those that Python loads with mpi4py.
    pub in_the_end: Closure,
}

impl OwnStep {
    pub fn new(command: &[OsString], probe: &Probe) -> Result<Self, Failure> {
        let mut process = crate::process::current();
        let words: Vec<String> = command
            .iter()
            .map(|word| word.to_string_lossy().into_owned())
            .collect();
        let found = Some(words.clone())
            .filter(|words| !words.is_empty())
            .map(|words| resolve(words, &mut process.env));
        let env = process.env.clone();
        let found = found.transpose()?;
        let here = crate::process::node_view(probe, &process).map(|mut here| {
            probe.add_topology(&mut here.node);
            crate::process::add_cpus(probe, &process, &mut here);
            here
        });
        let files = found.iter().flat_map(|(_, arguments)| arguments.first());
        let script = files
            .filter_map(|file| beginning(Path::new(file), 1 << 20).ok())
            .next();
        let mut step = Self {
            here,
            command: words,
            script: String::from_utf8_lossy(&script.unwrap_or_default()).into_owned(),
            probe: probe.clone(),
            loader: Loader::new(&env),
            env,
            process,
            program: None,
            doubts: Vec::new(),
        };
        if let Some((path, arguments)) = found {
            step.load(&path, &arguments);
        }
        Ok(step)
    }

    fn load(&mut self, path: &Path, arguments: &[String]) {
        let mut doubt = |cause: &str, remedy: &str| {
            self.doubts
                .push(Finding::cannot_tell("program", cause, remedy))
        };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        // A shell runs any text that has no #! line. What a script starts cannot be told.
        let is_text = beginning(path, 256).is_ok_and(|head| {
            !head.is_empty() && !head.contains(&0) && !head.starts_with(b"\x7fELF")
        });
        if SHELLS.contains(&&*name) || is_text {
            return;
        }
        let at_start = match Elf::read(path) {
            Ok(elf) => self.loader.start(elf),
            Err(cause) => return doubt(&cause, "rebuild or reinstall it"),
        };
        let mut in_the_end = at_start.clone();
        if name.starts_with("python") || at_start.find("libpython").is_some() {
            match python::mpi4py(path, arguments, &self.env, &self.loader, &at_start) {
                Ok(loaded) => in_the_end = loaded.unwrap_or(in_the_end),
                Err(cause) => doubt(&cause, "put the directory that holds mpi4py in PYTHONPATH"),
            }
        }
        let late = Some(&in_the_end).filter(|late| late.objects.len() > at_start.objects.len());
        for closure in [&at_start].into_iter().chain(late) {
            closure
                .faults
                .iter()
                .for_each(|fault| doubt(fault, "reinstall it"));
            for (library, user) in &closure.missing {
                let cause = format!(
                    "{} needs {library}, which is not on the library path",
                    user.display()
                );
                doubt(
                    &cause,
                    "load its module, or add its directory to LD_LIBRARY_PATH",
                );
            }
        }
        self.program = Some(Program {
            at_start,
            in_the_end,
        });
    }

    /// All the program's libraries; none if no program was named.
    pub fn libraries(&self) -> Closure {
        self.program
            .as_ref()
            .map(|program| program.in_the_end.clone())
            .unwrap_or_default()
    }

    pub fn mpi(&self) -> Option<&Elf> {
        MPI_LIBRARIES
            .iter()
            .find_map(|name| self.program.as_ref()?.in_the_end.find(name))
    }

    /// A variable that is set and not empty.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.get(name).filter(|value| !value.is_empty())
    }

    pub fn number(&self, name: &str) -> Option<usize> {
        self.env.get(name)?.trim().parse().ok()
    }

    /// How many nodes the step has.
    pub fn nodes(&self) -> usize {
        self.number("SLURM_STEP_NUM_NODES")
            .or(self.number("SLURM_JOB_NUM_NODES"))
            .unwrap_or(1)
    }
}

/// Follows `env` and `#!` lines to the file that the kernel would load, and gives its arguments.
fn resolve(
    mut words: Vec<String>,
    env: &mut Environment,
) -> Result<(PathBuf, Vec<String>), Failure> {
    for _ in 0..8 {
        let name = words.remove(0);
        let search_path = if name.contains('/') {
            ""
        } else {
            env.get("PATH").unwrap_or("")
        };
        let directories = search_path.split(':');
        let path = directories
            .map(|directory| Path::new(directory).join(&name))
            .find(|path| path.is_file());
        let path = path.ok_or_else(|| {
            Failure::usage(
                format!("no program '{name}' was found"),
                "check its name, and PATH",
            )
        })?;
        let head = beginning(&path, 256).unwrap_or_default();
        if let Some(line) = head.strip_prefix(b"#!") {
            let line = String::from_utf8_lossy(line);
            let interpreter = line
                .lines()
                .next()
                .unwrap_or("")
                .split_whitespace()
                .map(str::to_owned);
            words = interpreter
                .chain([path.to_string_lossy().into_owned()])
                .chain(words)
                .collect();
        } else if path.ends_with("env") {
            while let Some(word) = words
                .first()
                .filter(|word| word.starts_with('-') || word.contains('='))
                .cloned()
            {
                words.remove(0);
                match word.split_once('=') {
                    None if word == "-u" && !words.is_empty() => env.set(&words.remove(0), None),
                    Some((name, value)) => env.set(name, Some(value)),
                    None => {}
                }
            }
            if words.is_empty() {
                return Ok((path, words));
            }
        } else {
            return Ok((path, words));
        }
    }
    Err(Failure::usage(
        "the program's #! lines loop",
        "name its interpreter",
    ))
}
