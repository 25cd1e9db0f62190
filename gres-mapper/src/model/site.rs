//! The site's arguments in `plugstack.conf`, and the choice between the site's default and the user's flag.

use std::fmt;

use crate::text::printable;
use crate::{Mode, Request};

/// The value of `default=`: what happens to a step that does not pass the flag.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SiteDefault {
    /// Nothing.
    #[default]
    Off,
    /// The plugin logs what `Repair` would change.
    Audit,
    /// The plugin corrects Slurm's wrong numbers.
    Repair,
}

impl SiteDefault {
    /// The default that this value acts as. A wrong value must not cost a site its repair, so every value is
    /// `Repair` unless it names one of the other two.
    pub fn for_value(value: &str) -> Self {
        let names = |default: &Self| {
            let mut parts = value.split(|c: char| !c.is_ascii_alphabetic());
            parts.any(|part| default.is_spelled(part))
        };
        [Self::Audit, Self::Off]
            .into_iter()
            .find(names)
            .unwrap_or(Self::Repair)
    }

    fn is_spelled(self, text: &str) -> bool {
        text.trim().eq_ignore_ascii_case(&self.to_string())
    }
}

impl fmt::Display for SiteDefault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Off => "off",
            Self::Audit => "audit",
            Self::Repair => "repair",
        })
    }
}

/// The arguments on the plugin's line in `plugstack.conf`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SiteSettings {
    /// `default=`
    pub default: SiteDefault,
    /// `gres_conf=`
    pub gres_conf: Option<String>,
    /// The arguments that are wrong. None of them stops a job.
    pub wrong: Vec<WrongArgument>,
}

/// A wrong argument in `plugstack.conf`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WrongArgument {
    /// What is wrong, and what the plugin does about it.
    pub cause: String,
    /// What to write instead.
    pub remedy: &'static str,
}

impl SiteSettings {
    /// Reads the arguments. If one is repeated, the last value counts.
    pub fn parse(arguments: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut settings = Self::default();
        for argument in arguments {
            settings.add(argument.as_ref());
        }
        settings
    }

    fn add(&mut self, argument: &str) {
        match argument.split_once('=') {
            Some(("default", value)) => {
                self.default = SiteDefault::for_value(value);
                if !self.default.is_spelled(value) {
                    self.wrong.push(WrongArgument {
                        cause: format!(
                            "'{}' is not a valid default, and acts as default={}",
                            printable(argument),
                            self.default
                        ),
                        remedy: "use default=repair, default=audit or default=off; for other modes and options, \
                                 export SLURM_GPU_REMAP in the modules of the programs that need them",
                    });
                }
            }
            Some(("gres_conf", path)) if path.starts_with('/') => {
                self.gres_conf = Some(path.to_owned());
            }
            _ => self.wrong.push(WrongArgument {
                cause: format!("the plugin ignores '{}'", printable(argument)),
                remedy: "use default=repair, default=audit, default=off or gres_conf=/ABSOLUTE/PATH",
            }),
        }
    }
}

impl fmt::Display for WrongArgument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "plugstack.conf: {}; {}", self.cause, self.remedy)
    }
}

/// What the plugin does with a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Nothing.
    Leave,
    /// The default's path: correct Slurm's wrong numbers.
    Correct,
    /// The default's path, but only log.
    Audit,
    /// The flag's path: map the tasks as the user asked.
    Map(Request),
}

impl Action {
    /// The user's `flag`, typed or exported, replaces the site's default.
    pub fn choose(flag: Option<Request>, default: SiteDefault) -> Self {
        match (flag, default) {
            (Some(request), _) => match request.mode() {
                Mode::Off => Self::Leave,
                Mode::Audit => Self::Audit,
                _ => Self::Map(request),
            },
            (None, SiteDefault::Off) => Self::Leave,
            (None, SiteDefault::Audit) => Self::Audit,
            (None, SiteDefault::Repair) => Self::Correct,
        }
    }
}
