//! Recognises `torchrun`, `mpirun` and the other programs that start workers.

use gres_mapper::Environment;

use crate::script::{Command, UNKNOWN};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Launcher {
    pub name: &'static str,
    pub workers: Workers,
    /// Whether it starts workers on this node only, although no flag asks for that.
    pub ignores_other_nodes: bool,
}

/// How many workers a launcher starts on its node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Workers {
    Count(usize),
    /// `torchrun` starts one worker if no flag gives a number.
    OneByDefault,
    OnePerGpu,
    Unknown,
}

pub const TORCHRUN: &str = "torchrun";
pub const MPIRUN: &str = "mpirun";
pub const SRUN: &str = "srun";

impl Launcher {
    /// The launcher that a command is, or that it starts from shell code. `file` gives the text of a script.
    pub fn in_command(command: &Command, file: &dyn Fn(&str) -> Option<String>) -> Option<Self> {
        let of = |command: &Command| Self::of(&command.words, &command.environment());
        of(&command.clone().without_prefixes())
            .or_else(|| command.clone().programs(file).iter().find_map(of))
    }

    /// For a process with these arguments and this environment.
    pub fn of(words: &[String], env: &Environment) -> Option<Self> {
        let name_of = |word: &'_ String| word.rsplit('/').next().unwrap_or("").to_owned();
        // A running torchrun is Python, with the launcher as its script or module.
        let is_python = name_of(words.first()?).starts_with("python");
        let at = words
            .iter()
            .skip(usize::from(is_python))
            .position(|word| !word.starts_with('-'))?
            + usize::from(is_python);
        let arguments = &words[at + 1..];
        let name = match name_of(&words[at]).as_str() {
            "torchrun" | "torch.distributed.run" | "torch.distributed.launch" => {
                return Some(torchrun(arguments, env));
            }
            "accelerate" if arguments.first()? == "launch" => "accelerate launch",
            "accelerate.commands.launch" => "accelerate launch",
            "deepspeed" => "deepspeed",
            "srun" => SRUN,
            other if ["mpirun", "mpiexec"].contains(&other.split('.').next()?) => MPIRUN,
            _ => return None,
        };
        Some(Self {
            name,
            workers: Workers::OnePerGpu,
            ignores_other_nodes: false,
        })
    }
}

fn torchrun(arguments: &[String], env: &Environment) -> Launcher {
    const SWITCHES: [&str; 6] = [
        "--standalone",
        "--no-python",
        "--run-path",
        "--module",
        "-m",
        "--use-env",
    ];
    let mut flags = Environment::default();
    let mut is_all_known = true;
    let mut words = arguments.iter().peekable();
    // Its flags end at the script's name.
    while let Some(word) =
        words.next_if(|word| word.starts_with(['-', UNKNOWN]) && !word.ends_with(".py"))
    {
        let (name, attached) = word
            .split_once('=')
            .map_or((word.as_str(), None), |(name, value)| (name, Some(value)));
        let name = name.replace('_', "-");
        is_all_known &= !name.contains(UNKNOWN);
        let takes_value =
            attached.is_none() && !SWITCHES.contains(&name.as_str()) && name.starts_with('-');
        let value = if takes_value {
            words.next().map(String::as_str)
        } else {
            attached
        };
        flags.set(&name, Some(value.unwrap_or("")));
    }
    // argparse accepts abbreviations.
    let flag = |start: &str| {
        flags
            .iter()
            .find(|(name, _)| name.starts_with(start))
            .map(|(_, value)| value)
    };
    let workers = match flag("--nproc").or(env.get("PET_NPROC_PER_NODE")) {
        Some("gpu" | "auto") => Workers::OnePerGpu,
        Some(count) => count.parse().map_or(Workers::Unknown, Workers::Count),
        None if is_all_known => Workers::OneByDefault,
        None => Workers::Unknown,
    };
    let names_nodes = flag("--nn")
        .or(flag("--standalone"))
        .or(env.get("PET_NNODES"))
        .is_some();
    Launcher {
        name: TORCHRUN,
        workers,
        ignores_other_nodes: is_all_known && !names_nodes,
    }
}
