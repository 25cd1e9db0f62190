//! The flag `--claim`.

use gres_mapper::inference::{Claim, NodeView, Process};
use gres_mapper::{Error, ErrorKind, Request};

use crate::claims;

/// `--claim` implies `per-task`, and has no ranks.
pub fn request(typed: Option<&str>) -> Result<Request, Error> {
    let words = ["per-task"]
        .into_iter()
        .chain(typed.filter(|typed| !typed.is_empty()));
    let refusal = |cause: String| {
        Error::new(ErrorKind::InvalidInput, cause)
            .with_remedy("with --claim, give --remap only options such as cpus, nic and mps")
    };
    match Vec::from_iter(words).join(",").parse::<Request>() {
        Ok(request) if request.torch || request.spare_first() || request.spare_last() => {
            Err(refusal(
                "torch, spare-first and spare-last need a rank, and --claim uses none".to_owned(),
            ))
        }
        Ok(request) => Ok(request),
        Err(error) => Err(refusal(format!(
            "--claim implies per-task: {}",
            error.cause()
        ))),
    }
}

/// Gives the process its claim, for which it may have to wait.
pub fn take(
    process: &mut Process,
    mut here: NodeView,
    limit: Option<usize>,
) -> Result<NodeView, Error> {
    if process.worker.is_none() {
        here.cpus.launchers = process.cpus_for_runs(&here);
    }
    let mut gpus = process.claimable_gpus(&here)?;
    // Among equal GPUs, each rank prefers another one. So ranks also spread if some end before others start.
    let preferred = process.local_rank() % gpus.len();
    gpus.rotate_left(preferred);
    let identities: Vec<_> = gpus.iter().map(|gpu| &gpu.identity).collect();
    // The runs that a run starts count only among themselves, or they would wait for their parent.
    let scope =
        ["SLURM_JOB_ID", "SLURMD_NODENAME", Claim::VARIABLE].map(|name| process.env.get(name));
    let has_claimed = process.env.number(Claim::VARIABLE) == Some(std::process::id() as usize);
    let (chosen, slot) = if has_claimed {
        (0, 0)
    } else {
        claims::claim(scope, &identities, limit).map_err(|error| {
            Error::new(
                ErrorKind::Configuration,
                format!("cannot record the claim in /tmp: {error}"),
            )
            .with_remedy("make /tmp writable, and check the limits that 'ulimit -n -u' shows")
        })?
    };
    process.claim = Some(Claim {
        gpus,
        chosen,
        slot,
        limit,
    });
    Ok(here)
}
