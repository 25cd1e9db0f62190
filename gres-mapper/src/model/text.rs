//! Numbers and messages as text.

use std::fmt::Display;

use crate::List;
pub use crate::model::numbers::{digits_in, ranges};

/// Makes untrusted text safe for a message: shortens it, and escapes control characters.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 400;
    text.char_indices()
        .nth(LONGEST)
        .map_or_else(|| escaped(text), |(end, _)| escaped(&text[..end]) + "...")
}

/// Escapes every character that a terminal would act on.
pub fn escaped(text: &str) -> String {
    let mut safe = String::new();
    for c in text.chars() {
        // The two ranges break the line, or reverse the direction of the text that follows.
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// The items separated by commas.
pub fn listed<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().collect::<List<_>>().to_string()
}

/// A list such as `0-3,8,9`, cut at a comma so that it has at most so many characters.
pub fn shortened(list: impl std::fmt::Display, most: usize) -> String {
    let list = list.to_string();
    if list.chars().count() <= most {
        return list;
    }
    let start: String = list.chars().take(most.saturating_sub(3)).collect();
    let whole_entries = start
        .rfind(',')
        .map_or(&start[..], |comma| &start[..=comma]);
    format!("{whole_entries}...")
}
