//! Advice that names a mode. It is spelled differently on a cluster without the plugin.

/// How a user asks for a mapping.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interface {
    /// `srun --gpu-remap`
    Plugin,
    /// `gpu-remap exec`
    Exec,
}

impl Interface {
    /// A launch line with this `value` of the flag, which may be empty.
    pub fn srun(self, value: &str) -> String {
        match (self, value) {
            (Self::Plugin, "") => "srun --gpu-remap ...".to_owned(),
            (Self::Plugin, _) => format!("srun --gpu-remap={value} ..."),
            (Self::Exec, "") => "srun ... gpu-remap exec -- PROGRAM".to_owned(),
            // `exec` cannot lift a binding, and all modes but `repair` may need that.
            (Self::Exec, _) => self.srun_with("--gpu-bind=none", value),
        }
    }

    /// A launch line that also has these `flags` of Slurm.
    pub fn srun_with(self, flags: &str, value: &str) -> String {
        match self {
            Self::Plugin => format!("srun {flags} --gpu-remap={value} ..."),
            Self::Exec => format!("srun {flags} ... gpu-remap exec --remap {value} -- PROGRAM"),
        }
    }
}

/// A text with one version for each [`Interface`]. A plain string converts to advice that is the same for both.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Advice {
    /// For a cluster with the plugin.
    pub with_plugin: String,
    /// For a cluster without it.
    pub with_exec: String,
}

impl Advice {
    /// Calls `write` for each interface.
    pub fn new(write: impl Fn(Interface) -> String) -> Self {
        Self {
            with_plugin: write(Interface::Plugin),
            with_exec: write(Interface::Exec),
        }
    }

    /// Puts a text in front of the advice.
    pub fn after(&self, text: &str) -> Self {
        Self {
            with_plugin: format!("{text}{}", self.with_plugin),
            with_exec: format!("{text}{}", self.with_exec),
        }
    }
}

impl<T: Into<String>> From<T> for Advice {
    fn from(text: T) -> Self {
        let text = text.into();
        Self::new(|_| text.clone())
    }
}
