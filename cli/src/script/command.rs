//! One command of a script, and the programs that it starts through `env`, `time`, a shell or a wrapper script.

use std::sync::Arc;

use gres_mapper::Environment;

use super::shell;
use super::words::{TaskVariable, UNKNOWN, Value, Variables};

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ksh", "zsh"];
/// These run the command that follows their own flags.
const PREFIXES: [&str; 7] = [
    "env", "exec", "time", "nohup", "command", "timeout", "stdbuf",
];
/// The most wrappers inside one another that are followed.
const MAX_WRAPPERS: usize = 2;
const MAX_IN_WRAPPER: usize = 50;

#[derive(Clone)]
pub struct Command {
    pub line: usize,
    pub words: Vec<String>,
    /// The shell's variables when the command starts, with the assignments in front of it.
    pub variables: Arc<Variables>,
    /// The task variable that one of the words was made from, if any.
    pub made_from: Option<TaskVariable>,
    /// False inside a condition, a loop or a function.
    pub is_certain: bool,
    pub is_in_background: bool,
}

/// The commands of one line of shell, without their prefixes. `None` if the line is not valid.
pub fn commands_in(line: &str) -> Option<Vec<Command>> {
    let listing = shell::read(line, Variables::new()).ok()?;
    listing.syntax_error.is_none().then(|| {
        listing
            .commands
            .into_iter()
            .map(Command::without_prefixes)
            .collect()
    })
}

impl Command {
    /// A command whose `words` are already expanded, and which gets the variables of `env`.
    pub fn new(words: &[String], env: &Environment) -> Self {
        let exported = |text: &str| Value {
            text: text.to_owned(),
            is_exported: true,
            ..Value::default()
        };
        Self {
            line: 0,
            words: words.to_vec(),
            variables: Arc::new(
                env.iter()
                    .map(|(name, text)| (name.to_owned(), exported(text)))
                    .collect(),
            ),
            made_from: None,
            is_certain: true,
            is_in_background: false,
        }
    }

    /// The program's name, without its directory.
    pub fn name(&self) -> &str {
        self.words
            .first()
            .and_then(|path| path.rsplit('/').next())
            .unwrap_or("")
    }

    /// The exported variables whose values are known.
    pub fn environment(&self) -> Environment {
        let known = self
            .variables
            .iter()
            .filter(|(_, value)| value.is_exported && value.is_known());
        known.map(|(name, value)| (name, &value.text)).collect()
    }

    /// Removes `time`, `env`, `NAME=VALUE` and the like from the front, and applies their assignments.
    pub fn without_prefixes(mut self) -> Self {
        let mut is_after_prefix = false;
        while self.words.len() > 1 {
            let is_prefix = PREFIXES.contains(&self.name());
            let word = &self.words[0];
            let assignment = word
                .split_once('=')
                .filter(|(name, _)| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'));
            let value = |text: &str, is_exported| Value {
                text: text.to_owned(),
                line: self.line.max(1),
                made_from: None,
                is_exported,
            };
            if let Some((name, text)) = assignment {
                Arc::make_mut(&mut self.variables).insert(name.to_owned(), value(text, true));
            } else if is_after_prefix && word == "-u" {
                Arc::make_mut(&mut self.variables).insert(self.words.remove(1), value("", false));
            } else if !(is_prefix
                || is_after_prefix && word.starts_with(|c: char| c == '-' || c.is_ascii_digit()))
            {
                break;
            }
            is_after_prefix = true;
            self.words.remove(0);
        }
        self
    }

    /// The value of `--remap` and the wrapped command, if this is `gpu-remap exec`.
    pub fn after_exec(&self) -> Option<(Option<String>, Self)> {
        if self.name() != "gpu-remap" || self.words.get(1)? != "exec" {
            return None;
        }
        let (mut words, mut value) = (self.words[2..].iter().peekable(), None);
        while let Some(flag) = words.next_if(|word| word.starts_with('-')) {
            match flag.as_str() {
                "--" => break,
                "--remap" => value = words.next().cloned(),
                _ => value = flag.strip_prefix("--remap=").map(str::to_owned).or(value),
            }
        }
        Some((
            value,
            Self {
                words: words.cloned().collect(),
                ..self.clone()
            }
            .without_prefixes(),
        ))
    }

    /// The commands that this one stands for: itself, or those of the shell code that it runs.
    /// `file` gives the text of a file.
    pub fn programs(self, file: &dyn Fn(&str) -> Option<String>) -> Vec<Self> {
        self.programs_within(file, MAX_WRAPPERS)
    }

    fn programs_within(self, file: &dyn Fn(&str) -> Option<String>, wrappers: usize) -> Vec<Self> {
        let command = self.without_prefixes();
        let Some((code, arguments)) = command.shell_code(file).filter(|_| wrappers > 0) else {
            return vec![command];
        };
        let mut variables = (*command.variables).clone();
        variables.retain(|_, value| value.is_exported);
        let numbered = (1..)
            .zip(arguments)
            .map(|(number, text)| (format!("{number}"), text.clone()));
        for (name, text) in
            numbered.chain(["@", "*"].map(|name| (name.to_owned(), arguments.join(" "))))
        {
            variables.insert(
                name,
                Value {
                    text,
                    ..Value::default()
                },
            );
        }
        match shell::read(&code, variables) {
            Ok(listing)
                if listing.syntax_error.is_none() && listing.commands.len() <= MAX_IN_WRAPPER =>
            {
                listing
                    .commands
                    .into_iter()
                    .flat_map(|inner| inner.programs_within(file, wrappers - 1))
                    .collect()
            }
            _ => vec![command],
        }
    }

    /// The shell code that the command runs, with its arguments.
    fn shell_code(&self, file: &dyn Fn(&str) -> Option<String>) -> Option<(String, &[String])> {
        if !SHELLS.contains(&self.name()) {
            let text = file(self.words.first().filter(|path| path.contains('/'))?)?;
            return is_shell_script(&text).then_some((text, &self.words[1..]));
        }
        let at = 1 + self.words[1..]
            .iter()
            .position(|word| !word.starts_with('-'))?;
        let has_code = self.words[1..at]
            .iter()
            .any(|flag| !flag.starts_with("--") && flag.contains('c'));
        if has_code {
            Some((
                self.words[at].clone(),
                self.words.get(at + 2..).unwrap_or(&[]),
            ))
        } else {
            Some((file(&self.words[at])?, &self.words[at + 1..]))
        }
    }

    /// Whether the command may run code that was not read, and so may set any variable or start any program.
    pub fn is_opaque(&self) -> bool {
        let name = self.name();
        name.contains(UNKNOWN)
            || SHELLS.contains(&name)
            || name.ends_with(".sh")
            || ["source", ".", "eval"].contains(&name)
    }
}

pub(super) fn is_shell_script(text: &str) -> bool {
    let first_line = text.lines().next().and_then(|line| line.strip_prefix("#!"));
    first_line.is_some_and(|line| {
        line.split([' ', '\t', '/'])
            .any(|word| SHELLS.contains(&word))
    })
}
