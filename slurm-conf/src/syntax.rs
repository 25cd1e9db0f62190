//! The syntax that Slurm's files share: comments, continuations, `Key=value` and `Include`.

use gres_mapper::text::printable;
use gres_mapper::{Error, ErrorKind};

/// The most text that one file and all that it includes may have.
pub const MAX_CONF_BYTES: usize = 16 << 20;
const MAX_FILES: usize = 1024;
const MAX_DEPTH: usize = 16;

/// Gives the text of a file, named as the caller or an `Include` line names it.
pub type Load<'a> = &'a mut dyn FnMut(&str) -> Result<String, Error>;

/// One logical line.
pub(super) struct Line<'a> {
    file: &'a str,
    number: usize,
    pub text: &'a str,
}

impl<'a> Line<'a> {
    /// Its file and line number.
    pub fn place(&self) -> String {
        format!("{}:{}", printable(self.file), self.number)
    }

    pub fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(
            ErrorKind::Configuration,
            format!("{}: {cause}", self.place()),
        )
    }

    /// The value of this key, in any letter case.
    pub fn get(&self, wanted: &str) -> Option<&'a str> {
        let mut pairs = self.pairs().map_while(Result::ok);
        let pair = pairs.find(|(key, _)| key.eq_ignore_ascii_case(wanted));
        pair.map(|(_, value)| value)
    }

    /// Its `Key=value` pairs, ending at the first thing that is none.
    pub fn pairs(&self) -> impl Iterator<Item = Result<(&'a str, &'a str), Error>> {
        let mut rest = self.text;
        std::iter::from_fn(move || {
            let text =
                Some(std::mem::take(&mut rest).trim_start()).filter(|text| !text.is_empty())?;
            let pair = split_pair(text).map(|(key, value, after)| {
                rest = after;
                (key, value)
            });
            Some(pair.ok_or_else(|| {
                self.error(format!("expected Key=value, found '{}'", printable(text)))
            }))
        })
    }
}

fn split_pair(text: &str) -> Option<(&str, &str, &str)> {
    let (key, rest) = text.split_once('=')?;
    let key = key.trim_end();
    let rest = rest.trim_start();
    let quoted = rest.strip_prefix('"').and_then(|rest| rest.split_once('"'));
    let (value, after) = quoted
        .or(rest.split_once(char::is_whitespace))
        .unwrap_or((rest, ""));
    let is_key = !key.is_empty()
        && key
            .bytes()
            .all(|c| c.is_ascii_alphanumeric() || c == b'_' || c == b'.');
    (is_key && !rest.is_empty()).then_some((key, value, after))
}

/// Calls `visit` for each logical line of a file, and of the files that it includes, in order.
pub(super) fn read(
    file: &str,
    load: Load<'_>,
    visit: &mut dyn FnMut(&Line) -> Result<(), Error>,
) -> Result<(), Error> {
    let text = load(file)?;
    Reader {
        load,
        visit,
        open: Vec::new(),
        files: 0,
        bytes: text.len(),
        cluster: String::new(),
    }
    .walk(file, &text)
}

struct Reader<'a> {
    load: Load<'a>,
    visit: &'a mut dyn FnMut(&Line) -> Result<(), Error>,
    open: Vec<String>,
    files: usize,
    bytes: usize,
    /// What `%c` stands for in an `Include` line.
    cluster: String,
}

impl Reader<'_> {
    fn walk(&mut self, file: &str, text: &str) -> Result<(), Error> {
        if !text.contains('\n') && text.trim_end().contains('\r') {
            return Err(Line {
                file,
                number: 1,
                text,
            }
            .error("lines end in CR alone")
            .with_remedy("save it with Unix line ends"));
        }
        self.open.push(file.to_owned());
        let mut lines = (1..).zip(text.trim_start_matches('\u{feff}').split('\n'));
        let mut joined = String::new();
        while let Some((number, mut physical)) = lines.next() {
            joined.clear();
            while append(&mut joined, physical) {
                physical = lines.next().map_or("", |(_, next)| next);
            }
            let line = Line {
                file,
                number,
                text: joined.trim(),
            };
            if line.text.contains('\0') {
                return Err(line
                    .error("NUL bytes, as in UTF-16 or a binary file")
                    .with_remedy("save it as plain UTF-8 text"));
            }
            match line.text.split_once(char::is_whitespace) {
                Some((word, name)) if word.eq_ignore_ascii_case("include") => {
                    self.include(&line, name.trim())?
                }
                _ if line.text.is_empty() => {}
                _ => {
                    if let Some((_, name, _)) = split_pair(line.text)
                        .filter(|(key, ..)| key.eq_ignore_ascii_case("ClusterName"))
                    {
                        self.cluster = name
                            .chars()
                            .take(64)
                            .collect::<String>()
                            .to_ascii_lowercase();
                    }
                    (self.visit)(&line)?;
                }
            }
        }
        self.open.pop();
        Ok(())
    }

    fn include(&mut self, line: &Line, name: &str) -> Result<(), Error> {
        let name = name.replacen("%c", &self.cluster, 8);
        if self.open.contains(&name) || self.open.len() == MAX_DEPTH {
            return Err(line
                .error(format!(
                    "Include {} loops, or nests over {MAX_DEPTH} deep",
                    printable(&name)
                ))
                .with_remedy("remove it"));
        }
        let text = (self.load)(&name).map_err(|error| error.at(line.place()))?;
        self.files += 1;
        self.bytes += text.len();
        if self.files > MAX_FILES || self.bytes > MAX_CONF_BYTES {
            let limit = MAX_CONF_BYTES >> 20;
            return Err(line
                .error(format!(
                    "the Include lines add up to over {MAX_FILES} files or {limit} MiB"
                ))
                .with_remedy("use fewer"));
        }
        self.walk(&name, &text)
    }
}

/// Appends a physical line without its comment and escapes, and says whether the next continues it.
fn append(joined: &mut String, physical: &str) -> bool {
    let mut rest = physical;
    while let Some(at) = rest.find(['#', '\\']) {
        joined.push_str(&rest[..at]);
        let mut after = rest[at + 1..].chars();
        if rest[at..].starts_with('#') {
            return false;
        }
        let blank = after.as_str().trim_start();
        if blank.is_empty() || (blank.starts_with('#') && blank.len() < after.as_str().len()) {
            return true;
        }
        joined.extend(after.next());
        rest = after.as_str();
    }
    joined.push_str(rest);
    false
}
