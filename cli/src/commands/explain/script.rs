//! `gpu-remap explain SCRIPT`: one prediction for each `srun`.

use serde_json::json;

use super::prediction::Prediction;
use super::table;
use crate::output::{Page, Tone, counted, print_json};
use crate::script::{Cluster, Script, for_display};
use crate::verdict::{Failure, Verdict};

/// Exits 2 if no step can be predicted.
pub fn explain(script: &Script, cluster: &Cluster, as_json: bool) -> Verdict {
    let job = script.predict(cluster).map_err(Failure::Usage)?;
    let mut notes = Vec::new();
    if cluster.allocation.is_none() && job.allocation.len() < cluster.node.gres.len() {
        notes.push(format!("This assumes that the job gets GPUs {} of a shared node. --allocation names other GPUs.", job.allocation));
    }
    if job.may_be_uneven {
        let nodes = counted(job.size.nodes, "node");
        notes.push(format!("This assumes that the job is spread evenly over {nodes}. Slurm promises that only with -N, --ntasks-per-node and --gpus-per-node."));
    }
    notes.extend(job.syntax_error().map(|line| {
        format!("Line {line} is not valid shell syntax, so the script was read only up to there.")
    }));
    let ignored = script.ignored_directives().map_err(Failure::Usage)?;
    notes.extend(
        ignored
            .iter()
            .map(|directive| format!("Line {}: {}.", directive.line, directive.cause)),
    );

    let mut page = Page::new();
    let mut steps = Vec::new();
    let mut starts = true;
    for (srun, step) in &job.steps {
        let command = for_display(&srun.words.join(" "));
        page.line(Tone::Heading, &format!("line {}: {command}", srun.line));
        let mut entry = match step {
            Ok(step) => {
                let prediction = Prediction::new(step);
                table::write(&mut page, cluster, step, &prediction);
                starts &= prediction.failure.is_none();
                json!(prediction)
            }
            Err(error) => {
                page.line(Tone::Bad, &format!("not predicted: {error}"));
                json!({"unknown": error.to_string()})
            }
        };
        page.line(Tone::Plain, "");
        (entry["line"], entry["command"]) = (json!(srun.line), json!(command));
        steps.push(entry);
    }
    notes.iter().for_each(|note| page.line(Tone::Plain, note));
    if as_json {
        print_json(
            &json!({"allocation": job.allocation[..], "steps": steps, "notes": notes}),
            false,
        )?;
    } else {
        page.print()?;
    }
    if job.steps.iter().all(|(_, step)| step.is_err()) {
        let cause = format!(
            "the script has {}, and no step can be predicted",
            counted(job.steps.len(), "srun line")
        );
        return Err(Failure::usage(
            cause,
            "check it with 'gpu-remap doctor --script'",
        ));
    }
    Ok(starts)
}
