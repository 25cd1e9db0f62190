//! Parses the arguments of `srun` or `sbatch`.

use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, Command, CommandFactory, FromArgMatches};

use super::flags::Flags;
use super::other_flags::with_equals;
use crate::text::printable;
use crate::{Error, Request};

/// The most flags of other plugins that one line may have.
const MAX_PLUGIN_FLAGS: usize = 32;

impl Flags {
    /// From a line as a shell would read it.
    pub(super) fn from_line(line: &str) -> Result<Self, Error> {
        let words = shlex::split(line)
            .ok_or_else(|| Error::invalid("the line ends inside quotes", "close them"))?;
        let has_name = words
            .first()
            .is_some_and(|word| word.rsplit('/').next() == Some("srun"));
        Self::from_arguments(&words[usize::from(has_name)..])
    }

    /// From the arguments of `srun`.
    pub fn from_arguments(arguments: &[String]) -> Result<Self, Error> {
        let (flags, _) = parse(Self::command(), "srun", arguments)?;
        flags.checked()
    }

    /// Refuses a line with several components, or whose program is really a value of `--gpu-remap`.
    pub fn checked(self) -> Result<Self, Error> {
        if self.rest.iter().any(|word| word == ":") {
            return Err(Error::invalid(
                "the line has several components",
                "give one at a time",
            ));
        }
        match self.rest.first() {
            Some(program)
                if self.gpu_remap.is_some()
                    && !program.is_empty()
                    && program.parse::<Request>().is_ok() =>
            {
                let program = printable(program);
                Err(Error::invalid(
                    format!("srun would take '{program}' for the program"),
                    format!("use --gpu-remap={program}"),
                ))
            }
            _ => Ok(self),
        }
    }

    /// Whether the text of a flag that affects the prediction contains this character.
    pub fn contains(&self, character: char) -> bool {
        let texts = [
            &self.gres,
            &self.tres_per_task,
            &self.gpu_bind,
            &self.tres_bind,
            &self.gres_flags,
            &self.cpu_bind,
            &self.mem_bind,
        ];
        texts
            .into_iter()
            .flatten()
            .any(|text| text.contains(character))
    }
}

/// Parses the `arguments` of the program `name`. The flags of other SPANK plugins are ignored.
pub(super) fn parse(
    mut command: Command,
    name: &str,
    arguments: &[String],
) -> Result<(Flags, ArgMatches), Error> {
    let mut words: Vec<String> = arguments.iter().map(|word| with_equals(word)).collect();
    let mut of_plugins = Vec::new();
    let matches = loop {
        let error = match command.try_get_matches_from_mut(&words) {
            Ok(matches) => break matches,
            Err(error) => error,
        };
        match flag_of_a_plugin(&error, &command, &words)? {
            Some((at, flag)) if of_plugins.len() < MAX_PLUGIN_FLAGS => {
                words.remove(at);
                of_plugins.push(flag);
            }
            _ => return Err(refusal(&error, name)),
        }
    };
    let mut flags = Flags::from_arg_matches(&matches).map_err(|error| refusal(&error, name))?;
    flags.others.0.extend(of_plugins);
    Ok((flags, matches))
}

/// The position and the name of the unknown flag that caused the `error`. `None` if that flag looks like a typing mistake.
fn flag_of_a_plugin(
    error: &clap::Error,
    command: &Command,
    words: &[String],
) -> Result<Option<(usize, String)>, Error> {
    let (ErrorKind::UnknownArgument, Some(flag)) =
        (error.kind(), error.get(ContextKind::InvalidArg))
    else {
        return Ok(None);
    };
    let flag = flag.to_string();
    let position = words
        .iter()
        .position(|word| word.split('=').next() == Some(&flag));
    let (Some(name), Some(at)) = (flag.strip_prefix("--"), position) else {
        return Ok(None);
    };
    let resembles = |known: &str| {
        known.starts_with(name)
            || strsim::osa_distance(&name.replace('_', "-"), known) <= known.len() / 6
    };
    if name.len() > 64
        || command
            .get_arguments()
            .filter_map(|known| known.get_long())
            .any(resembles)
    {
        return Ok(None);
    }
    let may_have_value =
        !words[at].contains('=') && words.get(at + 1).is_some_and(|next| !next.starts_with('-'));
    if may_have_value {
        let flag = printable(&flag);
        return Err(Error::invalid(
            format!(
                "{flag} is not a flag of Slurm, so it is not known whether the next word is its value"
            ),
            format!("write {flag}=VALUE, or leave the flag out"),
        ));
    }
    Ok(Some((at, name.to_owned())))
}

fn refusal(error: &clap::Error, name: &str) -> Error {
    if error.kind() == ErrorKind::DisplayHelp {
        return Error::invalid("--help starts no step", "drop it");
    }
    let text = error.render().to_string();
    let cause = text
        .lines()
        .next()
        .unwrap_or("")
        .trim_start_matches("error: ");
    Error::invalid(printable(cause), format!("see '{name} --help'"))
}
