//! Everything that is printed passes through here, so that no outside text can steer a terminal.

pub mod finding;
pub mod remedy;

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::process::ExitCode;

use gres_mapper::text::escaped;
pub use gres_mapper::text::listed;
use serde::{Deserialize, Serialize};

use crate::verdict::{Failure, Verdict};

const WIDTH: usize = 120;

#[derive(Clone, Copy)]
pub enum Tone {
    Plain,
    Heading,
    Good,
    Bad,
}

/// Text for standard output. It is written in one piece, so that tasks do not mix their lines.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Page {
    text: String,
    colour: bool,
}

impl Page {
    pub fn new() -> Self {
        let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|terminal| terminal == "dumb");
        Self {
            text: String::new(),
            colour: io::stdout().is_terminal() && !refused,
        }
    }

    pub fn line(&mut self, tone: Tone, text: &str) {
        let text = escaped(text.trim_end());
        let code = ["", "1", "32", "31"][tone as usize];
        self.text += &if self.colour && !code.is_empty() {
            format!("\x1b[{code}m{text}\x1b[0m")
        } else {
            text
        };
        self.text.push('\n');
    }

    /// Adds a line, broken between words where it would be wider than a terminal.
    pub fn paragraph(&mut self, tone: Tone, text: &str) {
        let mut line = String::new();
        for word in text.split(' ') {
            if line.len() + word.len() > WIDTH && !line.trim().is_empty() {
                self.line(tone, &line);
                line = "  ".to_owned();
            }
            line = line + word + " ";
        }
        self.line(tone, &line);
    }

    pub fn append(&mut self, other: &Self) {
        self.text += &other.text;
    }

    /// Adds rows with their columns aligned.
    pub fn table(&mut self, rows: &[(Tone, Vec<String>)]) {
        let columns = rows.iter().map(|(_, cells)| cells.len()).max().unwrap_or(0);
        let length = |cell: &str| escaped(cell).chars().count();
        let width = |at: usize| {
            rows.iter()
                .filter_map(|(_, cells)| Some(length(cells.get(at)?)))
                .max()
                .unwrap_or(0)
        };
        let widths: Vec<usize> = (0..columns).map(width).collect();
        for (tone, cells) in rows {
            let padded = cells
                .iter()
                .zip(&widths)
                .map(|(cell, width)| cell.clone() + &" ".repeat(width - length(cell)));
            self.line(*tone, &padded.collect::<Vec<_>>().join("  "));
        }
    }

    pub fn print(&self) -> Result<(), Failure> {
        print(&self.text)
    }
}

pub fn print(text: &str) -> Result<(), Failure> {
    match io::stdout()
        .write_all(text.as_bytes())
        .and_then(|()| io::stdout().flush())
    {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Failure::found(
            format!("cannot write the output: {error}"),
            "check the file or pipe that it goes to",
        )),
        _ => Ok(()),
    }
}

/// On one line, which `srun` keeps whole, unless it is for a terminal or `indented`.
pub fn print_json(value: &impl Serialize, indented: bool) -> Result<(), Failure> {
    let indented = indented || io::stdout().is_terminal();
    let json = if indented {
        serde_json::to_string_pretty(value)
    } else {
        serde_json::to_string(value)
    };
    let mut ascii = String::new();
    for unit in json
        .map_err(|error| Failure::found(error.to_string(), "please report this"))?
        .encode_utf16()
    {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => ascii.push(byte.into()),
            _ => ascii += &format!("\\u{unit:04x}"),
        }
    }
    print(&(ascii + "\n"))
}

pub fn warn(message: &str) {
    let _ = io::stderr().write_all(format!("gpu-remap: {}\n", escaped(message)).as_bytes());
}

/// Prints the failure, if there is one.
pub fn exit_code(verdict: Verdict) -> ExitCode {
    let (code, error) = match verdict {
        Ok(is_fine) => return ExitCode::from(u8::from(!is_fine)),
        Err(Failure::Found(error)) => (1, error),
        Err(Failure::Usage(error)) => (2, error),
    };
    warn(&error.to_string());
    ExitCode::from(code)
}

/// A table cell for something that may be unknown.
pub fn cell(value: Option<impl Display>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

/// "1 GPU", "2 GPUs"
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// "task 1", "tasks 0-3,7"
pub fn tasks(ranks: &[u32]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => listed(run),
    });
    format!(
        "task{} {}",
        if ranks.len() == 1 { "" } else { "s" },
        listed(runs)
    )
}

/// Each distinct item once, with the ranks that have it, in the order of the first.
pub fn folded<T: PartialEq>(items: impl IntoIterator<Item = (u32, T)>) -> Vec<(T, Vec<u32>)> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort_by_key(|(rank, _)| *rank);
    let mut folded: Vec<(T, Vec<u32>)> = Vec::new();
    for (rank, item) in items {
        match folded.iter_mut().find(|(known, _)| *known == item) {
            Some((_, ranks)) => ranks.push(rank),
            None => folded.push((item, vec![rank])),
        }
    }
    folded
}

/// A word as a shell must be given it.
pub fn quoted(word: impl Display) -> String {
    let word = word.to_string();
    let is_plain = !word.is_empty()
        && word
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "/._-+:,=@".contains(c));
    if is_plain {
        word
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
