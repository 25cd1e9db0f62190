//! Whether the step offers the process manager interface (PMI) that the MPI library speaks.

use super::{Check, Finding, OwnStep, Symptom};

const NAME: &str = "mpi-launch";
const ASK: &str = "srun gpu-remap doctor -- PROGRAM  # names the right --mpi=";

pub const CHECK: Check = Check {
    name: NAME,
    run: |step| {
        examine(step)
            .unwrap_or_else(|cause| {
                Some(Finding::cannot_tell(
                    NAME,
                    cause,
                    "srun --mpi=list  # and try each",
                ))
            })
            .into_iter()
            .collect()
    },
    symptoms: &[
        Symptom {
            text: "PMI2_Init failed",
            cause: "the library speaks PMI-2, which the step did not offer",
            remedy: |_| "srun --mpi=pmi2 ...".into(),
        },
        Symptom {
            text: "appears to have been direct launched using \"srun\"",
            cause: "Open MPI found no PMI that it speaks",
            remedy: |_| ASK.into(),
        },
    ],
};

fn examine(step: &OwnStep) -> Result<Option<Finding>, String> {
    // Under mpirun, the launcher brings its own.
    let Some(task) = step
        .process
        .slurm
        .as_ref()
        .filter(|task| !task.is_job && step.process.worker.is_none())
    else {
        return Ok(None);
    };
    let Some(mpi) = step.mpi() else {
        return Ok(None);
    };
    let is_alone = step.number("SLURM_STEP_NUM_TASKS").unwrap_or(task.tasks) == 1;
    let offered = match step.variable("SLURM_MPI_TYPE") {
        _ if step.variable("PMIX_RANK").is_some() => "pmix",
        Some(named) if named.starts_with("cray") => return Ok(None),
        _ if step.variable("PMI_FD").is_some() => "pmi2",
        _ => "none",
    };
    let libraries = step.libraries();
    let has = |name: &str| libraries.find(name).is_some();
    let named = match step.variable("I_MPI_PMI_LIBRARY") {
        Some(path)
            if mpi
                .words("I_MPI_PMI_LIBRARY")
                .is_ok_and(|words| !words.is_empty()) =>
        {
            Some(path)
        }
        _ => None,
    };
    let links = |name: &str| {
        has(name)
            || named.is_some_and(|path| path.rsplit('/').next().unwrap_or("").starts_with(name))
    };
    let mut spoken: Vec<(&str, &str)> = Vec::new();
    spoken.extend(links("libpmi2.so").then_some(("pmi2", "links libpmi2")));
    spoken.extend(links("libpmix.so").then_some(("pmix", "links libpmix")));
    spoken.extend(has("libopen-pal").then_some(("pmix", "is Open MPI, which speaks PMIx")));
    // Slurm's PMI-1 library talks to srun directly, whatever --mpi= says.
    if links("libpmi.so") || (is_alone && !links("libpmi2.so")) {
        return Ok(None);
    }
    if spoken.is_empty() && !mpi.words("PMI_FD")?.is_empty() {
        spoken.push(("pmi2", "has MPICH's own PMI built in"));
    }
    let (wanted, why) = spoken.first().ok_or(format!(
        "{} links no PMI library that is known here",
        mpi.path.display()
    ))?;
    let evidence = format!(
        "{} {why}, but the step runs with --mpi={offered}",
        mpi.path.display()
    );
    let finding = Finding::new(
        NAME,
        evidence,
        format!("export SLURM_MPI_TYPE={wanted}  # or: srun --mpi={wanted} ..."),
    );
    Ok(spoken
        .iter()
        .all(|(kind, _)| *kind != offered)
        .then_some(finding))
}
