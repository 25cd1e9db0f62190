//! Asks the system's dynamic loader which libraries a program gets. `ld.so --list` runs none of their code.

use std::path::{Path, PathBuf};
use std::process::Command;

use gres_mapper::Environment;

use super::Elf;
use crate::subprocess::output_of;

/// Never the one that the program names, which would be the program's own code.
const SYSTEM_LOADER: &str = if cfg!(target_arch = "aarch64") {
    "/lib/ld-linux-aarch64.so.1"
} else {
    "/lib64/ld-linux-x86-64.so.2"
};

pub struct Loader {
    env: Environment,
}

/// All that is in a process once something has been loaded.
#[derive(Clone, Default)]
pub struct Closure {
    /// In the order that symbols are looked up in.
    pub objects: Vec<Elf>,
    /// The program, if the loader could list it, and what has been opened on top of it.
    program: Option<PathBuf>,
    opened: Vec<String>,
    /// The first library that is nowhere, with the file that was being loaded.
    pub missing: Vec<(String, PathBuf)>,
    /// Why some files could not be read.
    pub faults: Vec<String>,
}

impl Closure {
    /// The first object whose name begins so.
    pub fn find(&self, prefix: &str) -> Option<&Elf> {
        self.objects
            .iter()
            .find(|object| object.name().starts_with(prefix))
    }
}

impl Loader {
    pub fn new(env: &Environment) -> Self {
        Self { env: env.clone() }
    }

    /// What a program has when it starts.
    pub fn start(&self, program: Elf) -> Closure {
        // $ORIGIN is the directory behind any links.
        let path = program.path.canonicalize().unwrap_or(program.path.clone());
        let mut closure = Closure::default();
        if program.has_auditor {
            closure.faults.push(format!(
                "{} names an auditing library, which listing the others would run",
                path.display()
            ));
        }
        let can_be_listed = program.needs_libraries && !program.has_auditor;
        closure.objects.push(program);
        if can_be_listed && self.add(&mut closure, &path, &path) {
            closure.program = Some(path);
        }
        closure
    }

    /// What a process has after `dlopen(name)`. What it lacked before is not repeated.
    pub fn open(&self, before: &Closure, name: &str) -> Closure {
        let mut closure = Closure {
            missing: Vec::new(),
            faults: Vec::new(),
            ..before.clone()
        };
        closure.opened.push(name.to_owned());
        let program = before.program.clone().unwrap_or("/bin/sh".into());
        if !self.add(&mut closure, &program, Path::new(name)) {
            closure.opened.pop();
        }
        closure
    }

    /// Adds what the loader lists for `program`, and says whether the file `wanted` has loaded.
    fn add(&self, closure: &mut Closure, program: &Path, wanted: &Path) -> bool {
        let mut preload: Vec<&str> = self.env.get("LD_PRELOAD").into_iter().collect();
        preload.extend(closure.opened.iter().map(String::as_str));
        let mut loader = Command::new(SYSTEM_LOADER);
        loader
            .env_clear()
            .env("LD_PRELOAD", preload.join(":"))
            .arg("--list")
            .arg(program);
        for name in ["LD_LIBRARY_PATH", "GLIBC_TUNABLES"] {
            loader.envs(self.env.get(name).map(|value| (name, value)));
        }
        let Some(printed) = output_of(&mut loader) else {
            closure
                .faults
                .push(format!("{SYSTEM_LOADER} does not answer"));
            return false;
        };
        // As in `libm.so.6 => /lib/libm.so.6 (0x7f3c)`.
        let lines = printed
            .out
            .lines()
            .filter_map(|line| line.trim().rsplit_once(" (0x"));
        let paths = lines
            .filter_map(|(line, _)| line.rsplit(" => ").next())
            .filter(|path| path.contains('/'));
        for path in paths.map(Path::new) {
            if closure.objects.iter().all(|object| object.path != path) {
                match Elf::read(path) {
                    Ok(elf) => closure.objects.push(elf),
                    Err(fault) => closure.faults.push(fault),
                }
            }
        }
        // The loader only warns of a library that it cannot preload.
        let refusal = format!("object '{}' from LD_PRELOAD", wanted.display());
        let is_fatal = |line: &&str| !line.contains("from LD_PRELOAD") || line.contains(&refusal);
        let error = printed.errors.lines().rfind(is_fatal);
        let error = match error {
            Some(error) if printed.out.is_empty() || error.contains(&refusal) => error,
            None if printed.out.is_empty() => "it crashes the loader",
            _ => return true,
        };
        let cause = error.rsplit("shared libraries: ").next().unwrap_or(error);
        match cause.split_once(": cannot open shared object file") {
            Some((library, _)) => closure
                .missing
                .push((library.to_owned(), wanted.to_owned())),
            None if cause.contains("cannot open shared object file") => closure
                .missing
                .push((wanted.display().to_string(), program.to_owned())),
            None => closure
                .faults
                .push(format!("{} does not load: {cause}", wanted.display())),
        }
        false
    }
}
