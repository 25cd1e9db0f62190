//! Finds out which job the arguments of `explain` name.

use std::path::Path;

use gres_mapper::srun::Flags;
use gres_mapper::text::printable;
use gres_mapper::{Environment, Error, ErrorKind};

use crate::script::{Command, Script, commands_in};

pub enum Job {
    /// No job was named.
    Example,
    /// The flags of one step, and its command.
    Step(Box<Flags>, Command),
    Script(Box<Script>),
}

fn usage(cause: impl Into<String>, remedy: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, cause).with_remedy(remedy)
}

impl Job {
    /// `typed` has the flags of `srun` that were typed among `explain`'s own, and all the words after them.
    pub fn named_by(typed: &Flags) -> Result<Self, Error> {
        let command = command_of(typed.program())?;
        let is_script = |path: &String| {
            node_probe::read_text(Path::new(path), 1 << 20)
                .is_ok_and(|text| text.contains("\n#SBATCH"))
        };
        match (command.name(), &command.words[..]) {
            ("srun" | "sbatch", _) if !typed.is_empty() => Err(usage(
                format!("there are flags in front of {}", command.name()),
                "put them after it",
            )),
            ("srun", _) => Ok(Self::Step(Box::new(command.srun_flags()?), command)),
            ("sbatch", [_, arguments @ ..]) => {
                Ok(Self::Script(Box::new(Script::of_sbatch(arguments)?)))
            }
            (_, [path, ..]) if !typed.is_empty() && is_script(path) => Err(usage(
                format!("{} is a job script, not a program", printable(path)),
                "write: gpu-remap explain sbatch FLAGS SCRIPT",
            )),
            _ if !typed.is_empty() => Ok(Self::Step(
                Box::new(typed.clone().checked()?),
                Command::new(&[], &Environment::default()),
            )),
            (_, []) => Ok(Self::Example),
            (_, [path]) => Ok(Self::Script(Box::new(Script::read(Path::new(path), &[])?))),
            (name, _) => Err(usage(
                format!(
                    "the line starts {}, and explain predicts only srun",
                    printable(name)
                ),
                "give an srun line, a job script, or sbatch with its flags and a script",
            )),
        }
    }
}

/// A whole line may also come as one argument, in quotes.
fn command_of(words: &[String]) -> Result<Command, Error> {
    let line = match words {
        [line] if line.contains(' ') && !Path::new(line).exists() => line,
        _ => return Ok(Command::new(words, &Environment::default()).without_prefixes()),
    };
    let mut commands = commands_in(line).ok_or_else(|| {
        usage(
            "the line is not valid shell syntax",
            "check its quotes and brackets",
        )
    })?;
    if commands.len() > 1 {
        commands.retain(|command| ["srun", "sbatch"].contains(&command.name()));
    }
    match <[Command; 1]>::try_from(commands) {
        Ok([command]) => Ok(command),
        Err(_) => Err(usage(
            "the line does not have exactly one srun",
            "give one at a time",
        )),
    }
}
