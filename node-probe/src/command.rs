//! A task's command, as shell code. Only for the user's own process.

use std::ffi::OsStr;
use std::path::Path;

use crate::read_text;

const MAX_SCRIPT_BYTES: usize = 64 << 10;
/// A script is the program, or follows a few words such as `apptainer exec IMAGE bash`.
const MAX_WORDS_BEFORE_SCRIPT: usize = 32;

/// The command's words, and the text of each shell script that it names.
pub fn with_scripts(words: &[impl AsRef<OsStr>]) -> String {
    let words: Vec<_> = words
        .iter()
        .map(|word| word.as_ref().to_string_lossy())
        .collect();
    let paths = words
        .iter()
        .flat_map(|word| word.split([' ', '\n', ';']))
        .take(MAX_WORDS_BEFORE_SCRIPT);
    let scripts = paths.filter_map(|path| {
        let text = read_text(Path::new(path), MAX_SCRIPT_BYTES).ok()?;
        let is_for_shell = |first: &str| {
            first.starts_with("#!") && first.split(' ').any(|word| word.ends_with("sh"))
        };
        (path.ends_with(".sh") || text.lines().next().is_some_and(is_for_shell)).then_some(text)
    });
    Vec::from_iter([words.join(" ")].into_iter().chain(scripts)).join("\n")
}
