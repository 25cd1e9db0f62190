//! What was asked: the site's arguments in `plugstack.conf`, and the user's `--gpu-remap` or `SLURM_GPU_REMAP`.

use std::ffi::OsString;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use gres_mapper::{Action, Error, Request, SiteSettings};

use crate::ffi::headers::IS_CHECKED;

/// Every use of the flag. The last one counts.
static USES: Mutex<Vec<Result<Request, Error>>> = Mutex::new(Vec::new());

fn uses() -> MutexGuard<'static, Vec<Result<Request, Error>>> {
    USES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Records one use of the flag, inherited or typed. Returns false if the command must stop.
pub(crate) fn accept_flag(value: &str, on_node: bool) -> bool {
    let request = value.parse::<Request>();
    if let (Err(error), false) = (&request, on_node) {
        log::error!("{error}");
        return false;
    }
    uses().push(request);
    true
}

/// Uses the value of `SLURM_GPU_REMAP` if the flag was not given. Returns false if the command must stop.
pub(crate) fn accept_variable(value: Option<OsString>, on_node: bool) -> bool {
    let value = value.unwrap_or_default();
    if !uses().is_empty() || value.is_empty() {
        return true;
    }
    let request = value.to_string_lossy().parse::<Request>();
    if let (Err(error), false) = (&request, on_node) {
        log::error!("{}: {error}", Request::VARIABLE);
        return false;
    }
    uses().push(request);
    true
}

/// After each component of a heterogeneous job. Says whether Slurm may go on.
///
/// `sbatch` hands the script only the first component's flag, and would drop another in silence.
pub(crate) fn accept_component() -> bool {
    static USES_IN_FIRST: OnceLock<usize> = OnceLock::new();
    let uses = uses();
    let (first, later) = uses.split_at(*USES_IN_FIRST.get_or_init(|| uses.len()));
    let is_sbatch = || std::env::current_exe().is_ok_and(|path| path.ends_with("sbatch"));
    if later.iter().all(|value| first.contains(value)) || !is_sbatch() {
        return true;
    }
    log::error!(
        "sbatch keeps only the first component's --gpu-remap, for the whole job; move the flag there, or to the srun line"
    );
    false
}

/// The settings in force.
pub(crate) struct Config {
    pub site: SiteSettings,
    /// Stay away from Slurm's private interfaces, as on a release newer than we know.
    pub public_only: bool,
    #[cfg(feature = "fault-injection")]
    faults: Vec<String>,
}

impl Config {
    #[cfg(not(feature = "fault-injection"))]
    pub fn new(arguments: &[String]) -> Self {
        Self {
            site: SiteSettings::parse(arguments),
            public_only: !IS_CHECKED,
        }
    }

    /// The tests' build also takes `panic=HOOK`, `panic=HOOKEnd`, `lift=all` and `private=off`.
    #[cfg(feature = "fault-injection")]
    pub fn new(arguments: &[String]) -> Self {
        let is_fault = |argument: &String| {
            ["panic=", "lift=", "private="]
                .iter()
                .any(|name| argument.starts_with(name))
        };
        let (faults, others): (Vec<_>, Vec<_>) = arguments.iter().cloned().partition(is_fault);
        Self {
            site: SiteSettings::parse(&others),
            public_only: !IS_CHECKED || faults.iter().any(|fault| fault == "private=off"),
            faults,
        }
    }

    pub fn action(&self) -> Action {
        // A value that does not parse takes the flag's path, which reports it.
        let flag = uses().last().cloned().map(Result::unwrap_or_default);
        Action::choose(flag, self.site.default)
    }

    /// What the user asked for, if the step takes the flag's path.
    pub fn request(&self) -> Option<Request> {
        match self.action() {
            Action::Map(request) => Some(request),
            _ => None,
        }
    }

    /// Fails if a value reached the node that `srun` would have refused.
    pub fn check_flag(&self) -> Result<(), Error> {
        uses().last().cloned().transpose().map(drop)
    }

    #[cfg(feature = "fault-injection")]
    pub fn panic_if_told(&self, name: &str) {
        assert!(
            !self.has_fault(&format!("panic={name}")),
            "forced in {name}"
        );
    }

    #[cfg(feature = "fault-injection")]
    pub fn has_fault(&self, argument: &str) -> bool {
        self.faults.iter().any(|fault| fault == argument)
    }
}
