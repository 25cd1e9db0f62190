//! What was asked: the site's arguments in `plugstack.conf`, and the user's `--gpu-remap` or `SLURM_GPU_REMAP`.

use std::ffi::OsStr;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use gres_mapper::slurm::SiteArgument;
use gres_mapper::text::printable;
use gres_mapper::{Error, Mode, Request};

use crate::ffi::headers::IS_CHECKED;

/// Every use of the flag. The last one counts.
static USES: Mutex<Vec<Result<Request, Error>>> = Mutex::new(Vec::new());

fn uses() -> MutexGuard<'static, Vec<Result<Request, Error>>> {
    USES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes one use of the flag, inherited or typed, and says whether Slurm may go on.
pub(crate) fn accept_flag(words: &str, on_node: bool) -> bool {
    let request = words.parse::<Request>();
    if let (Err(error), false) = (&request, on_node) {
        log::error!("{error}");
        return false;
    }
    uses().push(request);
    true
}

/// Takes the value of `SLURM_GPU_REMAP` for the flag, unless that was given. Says whether Slurm may go on.
pub(crate) fn accept_variable(words: &OsStr, on_node: bool) -> bool {
    if !uses().is_empty() || words.is_empty() {
        return true;
    }
    let request = words.to_string_lossy().parse::<Request>();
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
    if later.iter().all(|words| first.contains(words)) || !is_sbatch() {
        return true;
    }
    log::error!(
        "sbatch keeps only the first component's --gpu-remap, for the whole job; move the flag there, or to the srun line"
    );
    false
}

#[derive(Default)]
pub(crate) struct Config<'a> {
    default: Option<Request>,
    flag: Option<Result<Request, Error>>,
    pub gres_conf: Option<&'a str>,
    /// Arguments that were passed over.
    pub complaints: Vec<String>,
    /// Stay away from Slurm's private interfaces, as on a release newer than we know.
    pub public_only: bool,
    #[cfg(feature = "fault-injection")]
    panic: Option<&'a str>,
}

impl<'a> Config<'a> {
    pub fn new(arguments: &'a [String]) -> Self {
        let mut config = Self {
            flag: uses().last().cloned(),
            public_only: !IS_CHECKED,
            ..Self::default()
        };
        for argument in arguments {
            match SiteArgument::parse(argument) {
                Ok(SiteArgument::Default(request)) => config.default = Some(request),
                Ok(SiteArgument::GresConf(path)) => config.gres_conf = Some(path),
                #[cfg(feature = "fault-injection")]
                Err(_) if argument.starts_with("panic=") => {
                    config.panic = argument.strip_prefix("panic=")
                }
                #[cfg(feature = "fault-injection")]
                Err(_) if argument == "private=off" => config.public_only = true,
                Err(error) => config.complaints.push(format!(
                    "plugstack.conf: ignoring '{}': {error}",
                    printable(argument)
                )),
            }
        }
        config
    }

    /// The words in force, or `None` if the step is to be left alone.
    pub fn words(&self) -> Option<Request> {
        let flag = self.flag.clone().map(Result::unwrap_or_default);
        flag.or(self.default)
            .filter(|words| words.mode != Mode::Off)
    }

    /// Fails if words reached the node that `srun` would have refused.
    pub fn check_flag(&self) -> Result<(), Error> {
        self.flag.clone().transpose().map(drop)
    }

    #[cfg(feature = "fault-injection")]
    pub fn panic_if_told(&self, hook: crate::Hook, context: slurm_spank::Context) {
        let name = format!("{context:?}{hook:?}");
        assert!(self.panic != Some(&name), "forced in {name}");
    }
}
