//! The lines of `plugstack.conf`, which has a syntax of its own.

/// One line that says something.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PlugstackLine {
    /// `include PATTERN`
    Include(String),
    /// `required` or `optional`, then a plugin.
    Plugin {
        /// The line's number, from 1.
        number: usize,
        /// The plugin's file.
        path: String,
        /// Its arguments.
        arguments: Vec<String>,
    },
}

/// Parses the text of one file.
pub fn plugstack_lines(text: &str) -> Vec<PlugstackLine> {
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let uncommented = line.split('#').next().unwrap_or("");
        let mut words = uncommented.split_whitespace().map(str::to_owned);
        match (words.next().as_deref(), words.next()) {
            (Some("include"), Some(pattern)) => lines.push(PlugstackLine::Include(pattern)),
            (_, Some(path)) => lines.push(PlugstackLine::Plugin {
                number,
                path,
                arguments: words.collect(),
            }),
            _ => {}
        }
    }
    lines
}
