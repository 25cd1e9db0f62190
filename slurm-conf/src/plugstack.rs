//! The lines of `plugstack.conf`, which has a syntax of its own.

/// One line that is not blank or a comment.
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
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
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

/// The number of the first line that Slurm would reject or misread, and why. It splits only at spaces and tabs.
pub fn rejected_line(text: &str) -> Option<(usize, &'static str)> {
    let fault = |line: &str| {
        let uncommented = line.split('#').next().unwrap_or("");
        let mut words = uncommented
            .split([' ', '\t'])
            .filter(|word| !word.is_empty());
        let (keyword, path) = (words.next()?, words.next());
        if uncommented.contains('\u{feff}') {
            Some("a byte-order mark")
        } else if uncommented.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
            Some("a non-breaking or other special space")
        } else if uncommented.contains('\0') {
            Some("NUL bytes, as in UTF-16")
        } else if keyword.contains('\r') || path.is_some_and(|path| path.contains('\r')) {
            Some("a Windows line end")
        } else if !["required", "optional", "include"].contains(&keyword) || path.is_none() {
            Some("something other than required, optional or include, followed by a path")
        } else {
            None
        }
    };
    (1..)
        .zip(text.split('\n'))
        .find_map(|(number, line)| Some((number, fault(line)?)))
}
