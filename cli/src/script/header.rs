//! The `#SBATCH` lines, read by the rules of `_opt_batch_script` in Slurm's source.

use gres_mapper::srun::JobFlags;
use gres_mapper::text::printable;
use gres_mapper::{Error, ErrorKind};

use crate::machine;

const DIRECTIVE: &str = "#SBATCH";
/// The flags that affect a prediction, and that a variable such as `SBATCH_GPUS` can set.
const FROM_VARIABLES: [&str; 11] = [
    "distribution",
    "gpu-bind",
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
    "gres",
    "hint",
    "mem-bind",
    "threads-per-core",
    "tres-bind",
    "tres-per-task",
];

pub(super) struct Header {
    /// The arguments of the first component, each with its line number.
    arguments: Vec<(usize, String)>,
    pub is_heterogeneous: bool,
    /// The number of the first line that is neither blank nor a comment. `sbatch` stops reading there.
    first_command: usize,
}

/// A comment that looks like a directive, but that `sbatch` ignores.
pub struct IgnoredDirective {
    pub line: usize,
    pub cause: String,
    pub remedy: String,
}

fn refusal(line: usize, cause: &str, remedy: &str) -> Error {
    Error::new(
        ErrorKind::Configuration,
        format!("line {line}: sbatch refuses the script, because {cause}"),
    )
    .with_remedy(remedy)
}

impl Header {
    pub fn read(text: &str) -> Result<Self, Error> {
        check_text(text)?;
        let mut header = Self {
            arguments: Vec::new(),
            is_heterogeneous: false,
            first_command: usize::MAX,
        };
        for (number, line) in (1..).zip(text.lines()) {
            if let Some(rest) = line.strip_prefix(DIRECTIVE) {
                let words = split(rest)
                    .ok_or_else(|| refusal(number, "a quote is not closed", "close it"))?;
                let starts_component =
                    |word: &String| ["hetjob", "packjob"].contains(&word.to_lowercase().as_str());
                header.is_heterogeneous |= words.first().is_some_and(starts_component);
                if !header.is_heterogeneous {
                    header
                        .arguments
                        .extend(words.into_iter().map(|word| (number, word)));
                }
            } else if !line.trim().is_empty() && !line.trim_start().starts_with('#') {
                header.first_command = number;
                break;
            }
        }
        Ok(header)
    }

    /// The job's flags. The `command_line` overrides the `SBATCH_*` variables, and those override the directives.
    pub fn flags(&self, command_line: &[String]) -> Result<JobFlags, Error> {
        let mut arguments: Vec<String> = self
            .arguments
            .iter()
            .map(|(_, word)| word.clone())
            .collect();
        let directives = JobFlags::from_arguments(&arguments)
            .map_err(|error| error.at("in the #SBATCH lines"))?;
        if let Some((line, word)) = self
            .arguments
            .get(arguments.len() - directives.flags.program().len())
        {
            let cause = format!("'{}' is neither a flag nor a flag's value", printable(word));
            return Err(refusal(
                *line,
                &cause,
                "remove it, or put a # in front of it",
            ));
        }
        for flag in FROM_VARIABLES {
            let value =
                machine::variable(&format!("SBATCH_{}", flag.replace('-', "_").to_uppercase()));
            arguments.extend(value.map(|value| format!("--{flag}={value}")));
        }
        arguments.extend_from_slice(command_line);
        JobFlags::from_arguments(&arguments)
    }

    /// For a `comment` of the shell that starts in this `line` and `column`. `##SBATCH` and `# SBATCH` are the usual
    /// ways to turn a directive off, so they are no fault.
    pub fn ignored(&self, comment: &str, line: usize, column: usize) -> Option<IgnoredDirective> {
        let (start, rest) = comment.split_at_checked(DIRECTIVE.len())?;
        if !start.eq_ignore_ascii_case(DIRECTIVE) || !rest.trim_start().starts_with('-') {
            return None;
        }
        let (cause, remedy) = if line > self.first_command {
            let first = self.first_command;
            (
                format!("it comes after the first command, in line {first}"),
                format!("move it above line {first}"),
            )
        } else if start != DIRECTIVE {
            (
                "it is not in capitals".to_owned(),
                format!("write {DIRECTIVE}"),
            )
        } else if column > 0 {
            (
                "it is indented".to_owned(),
                "remove the spaces in front of it".to_owned(),
            )
        } else {
            return None;
        };
        Some(IgnoredDirective {
            line,
            cause: format!("sbatch ignores '{}', because {cause}", printable(comment)),
            remedy,
        })
    }
}

fn check_text(text: &str) -> Result<(), Error> {
    if text.contains('\0') {
        Err(refusal(
            1,
            "it has NUL bytes, as a program or a UTF-16 file does",
            "name a job script, saved as UTF-8",
        ))
    } else if text.starts_with('\u{feff}') {
        Err(refusal(
            1,
            "it starts with a byte-order mark",
            "save it as UTF-8 without that mark",
        ))
    } else if let Some(at) = text.find("\r\n") {
        Err(refusal(
            text[..at].matches('\n').count() + 1,
            "it has Windows (CRLF) line ends",
            "convert it with dos2unix",
        ))
    } else if !text.contains('\n') && text.contains('\r') {
        Err(refusal(
            1,
            "its lines end in CR alone",
            "convert it with mac2unix",
        ))
    } else if !text.starts_with("#!") {
        Err(refusal(
            1,
            "its first line does not start with #!",
            "make #!/bin/bash the first line",
        ))
    } else {
        Ok(())
    }
}

/// Splits a directive into words. An unquoted `#` starts a comment, even inside a word. `None` if a quote stays open.
fn split(line: &str) -> Option<Vec<String>> {
    let mut words = vec![String::new()];
    let mut quote = None;
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match (character, quote) {
            ('\\', _) => words.last_mut()?.extend(characters.next()),
            ('"' | '\'', None) => quote = Some(character),
            (_, Some(open)) if character == open => quote = None,
            ('#', None) => break,
            (_, None) if character.is_ascii_whitespace() => words.push(String::new()),
            _ => words.last_mut()?.push(character),
        }
    }
    words.retain(|word| !word.is_empty());
    quote.is_none().then_some(words)
}
