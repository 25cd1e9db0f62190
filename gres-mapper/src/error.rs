//! The one error type: a sentence with the cause and the remedy.

use std::fmt;

/// Why input was refused or a mapping cannot be established. The text names cause and remedy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    message: String,
    pub(crate) severity: Severity,
}

/// What an error means for the task, unless `strict` fails it anyway.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Severity {
    /// There is nothing to map. That is worth a warning only if the user passed the flag.
    NothingToMap,
    /// It starts with Slurm's variables, and a warning.
    Unmapped,
    /// It must not start.
    Fatal,
}

impl Error {
    #[doc(hidden)]
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), severity: Severity::Unmapped }
    }

    pub(crate) fn fatal(message: String) -> Self {
        Self { message, severity: Severity::Fatal }
    }

    /// For a task that needs to know all its step's GPUs, and was told only its own.
    #[doc(hidden)]
    pub fn step_unseen() -> Self {
        Self::new(
            "without ConstrainDevices, a task that Slurm bound cannot see which GPUs its step holds; \
             add --gpu-bind=none, or use the plugin",
        )
    }

    /// For a task whose container lacks the device file of one of the step's GPUs.
    #[doc(hidden)]
    pub fn not_in_container(file: crate::DeviceFile) -> Self {
        let message = format!(
            "the task's container has no {file}; give it the step's GPUs, \
             with pyxis by NVIDIA_VISIBLE_DEVICES=all, or use --gpu-remap=off"
        );
        Self { message, severity: Severity::NothingToMap }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Makes outside text fit for a message: short, and with nothing that a terminal would act on.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 400;
    text.char_indices().nth(LONGEST).map_or_else(|| escaped(text), |(end, _)| escaped(&text[..end]) + "...")
}

/// Spells out every character that a terminal would act on.
pub fn escaped(text: &str) -> String {
    let mut safe = String::new();
    for c in text.chars() {
        // The two ranges reverse the direction of the text that follows.
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}
