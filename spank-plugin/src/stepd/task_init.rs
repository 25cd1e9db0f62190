//! In each task, as the user, after Slurm has written its GPU variables and before `TaskProlog`.

use std::io::Write;

use gres_mapper::mapping::{
    Outcome, Start, audit, is_news, plan_with_placement, reaches_all, stand_in_for_binding,
};
use gres_mapper::slurm::{Binding, Launch, step_files, verify_others_are_closed};
use gres_mapper::{
    Change, CpuSet, Environment, Error, ErrorKind, Mapping, Mode, Request, Step, Task,
};
use node_probe::{Probe, affinity};
use slurm_spank::SpankHandle;

use super::{Gathered, gathered, job_env, log};
use crate::config::Config;
use crate::ffi;

/// One task, in this hook.
pub(crate) struct TaskInit<'a> {
    spank: &'a SpankHandle<'a>,
    config: &'a Config<'a>,
    request: Request,
    /// Its local rank, unless Slurm does not say.
    rank: Option<usize>,
    /// As Slurm left it.
    env: Environment,
}

impl<'a> TaskInit<'a> {
    pub fn new(spank: &'a SpankHandle<'a>, config: &'a Config<'a>, request: Request) -> Self {
        let rank = spank.task_id().ok().map(|rank| rank as usize);
        Self {
            spank,
            config,
            request,
            rank,
            env: job_env::read(spank),
        }
    }

    /// Maps the task, or leaves it whole with a warning, or ends it.
    pub fn run(&self) {
        let mut guard = gathered();
        let (Some(gathered), Some(rank)) = (guard.as_mut(), self.rank) else {
            return self.finish(None, Err(internal_error()));
        };
        if Binding::of_task(&self.env) == Binding::Closest && rank < gathered.step.tasks {
            gathered
                .step
                .cpus
                .resize(gathered.step.tasks, CpuSet::default());
            gathered.step.cpus[rank] = affinity::of(0).unwrap_or_default();
        }
        if self.request.mode == Mode::Audit {
            return self.finish(Some(gathered), self.audit(gathered, rank));
        }
        let mapped = self.map(gathered, rank, self.request);
        self.finish(Some(gathered), mapped.map(|(_, mapping)| Some(mapping)));
    }

    /// Logs what `repair` would change, and gives no mapping.
    fn audit<'b>(&self, gathered: &Gathered, rank: usize) -> Result<Option<Mapping<'b>>, Error> {
        let Gathered {
            step, node, shared, ..
        } = gathered;
        let tried = self.map(gathered, rank, audit::request());
        let lost = match (node, &tried) {
            (Ok(node), Ok((task, mapping))) => audit::lost(node, task, mapping),
            _ => None,
        };
        if let Some(lost) = shared.add_to_audit(lost, step.tasks) {
            log::audit(self.spank, &step.gpus, &lost);
        }
        tried.map(|_| None)
    }

    /// Ends the hook after a panic.
    pub fn give_up(&self) {
        self.finish(gathered().as_ref(), Err(internal_error()));
    }

    fn map<'b>(
        &self,
        gathered: &'b Gathered,
        rank: usize,
        request: Request,
    ) -> Result<(Task, Mapping<'b>), Error> {
        let Gathered {
            step,
            node,
            early_placement,
            shared,
        } = gathered;
        let node = node.as_ref().map_err(Clone::clone)?;
        let probe = Probe::default();
        let mut task = Task::new(rank, probe.open_files(node), self.env.clone());
        if request.verbose {
            task.cpus = affinity::of(0).unwrap_or_default();
        }
        // user_init saw these files, so one that is gone was left out of a container, as by pyxis.
        for (_, file) in step_files(step, node) {
            if node.constrained && !task.open.contains(&file) && !probe.exists(&file.to_string()) {
                return Err(Error::not_in_container(file));
            }
        }

        let placement = early_placement.clone().or_else(|| shared.read_placement());
        let plan = plan_with_placement(node, step, request, placement)?;
        let verified = verify_others_are_closed(step, node, &task.open);
        let may_be_confined = node.constrained && Binding::of_task(&task.env) != Binding::None;
        if request.mode.places() && may_be_confined {
            let is_free = verified.is_ok() && reaches_all(&plan, &task.open);
            task.peers = shared.agree_on_peers(is_free, step.tasks);
        }
        verified?;
        let mapping = plan.map(&task)?;
        Ok((task, mapping))
    }

    fn finish(&self, gathered: Option<&Gathered>, mapped: Result<Option<Mapping>, Error>) {
        let is_mapped = matches!(mapped, Ok(Some(_)));
        let mut start = self.start_or_exit(gathered, mapped);
        if let (Some(gathered), false) = (gathered, is_mapped) {
            self.make_up_for_no_mapping(&gathered.step, &mut start.changes);
        }
        for name in Launch::VARIABLES {
            if self.env.get(name).is_some() {
                start.changes.push(Change::new(name, None));
            }
        }
        if let Err(error) = job_env::apply(self.spank, &self.env, &start.changes) {
            start = self.start_or_exit(gathered, Err(error));
        }
        if let Some(Err(error)) = start.affinity.as_ref().map(affinity::bind) {
            // The other tasks have their GPUs by now, so this one keeps its own too.
            say(&error.to_string());
            if self.request.strict {
                ffi::exit();
            }
        }

        if !self.request.site_default {
            start.warnings.extend_from_slice(&self.config.complaints);
        }
        if !start.warnings.is_empty() && self.speaks_for_node(gathered) {
            start.warnings.iter().for_each(|warning| say(warning));
        }
        if let Some(report) = start.report {
            say(&format!(
                "task {}: {report}",
                self.spank.task_global_id().unwrap_or_default()
            ));
        }
    }

    fn start_or_exit(
        &self,
        gathered: Option<&Gathered>,
        mapped: Result<Option<Mapping>, Error>,
    ) -> Start {
        if let Err(error) = &mapped {
            self.log_once(gathered, error);
        }
        let (Some(mapped), true) = (mapped.transpose(), self.request.mode.maps()) else {
            return Start::unmapped(&self.env);
        };
        match Outcome::new(self.request, &self.env, mapped) {
            Outcome::Start(start) => start,
            Outcome::Fail(reason) => {
                say(&reason);
                ffi::exit()
            }
        }
    }

    fn log_once(&self, gathered: Option<&Gathered>, error: &Error) {
        if !is_news(self.request, error) {
            return;
        }
        match gathered {
            Some(gathered) if gathered.shared.claim_log() => {
                log::unmapped(self.spank, &gathered.step.gpus, error)
            }
            None if self.rank == Some(0) => log::unmapped(self.spank, &[], error),
            _ => {}
        }
    }

    /// Takes back what earlier hooks did for a mapping: `srun` lifted a binding, and `user_init` removed a variable.
    fn make_up_for_no_mapping(&self, step: &Step, changes: &mut Vec<Change>) {
        let is_unbound = Binding::of_task(&self.env) == Binding::None;
        if let (Some(rank), true) = (self.rank, step.lifted && is_unbound) {
            let has_rocm = Probe::default().exists("/dev/kfd");
            *changes = stand_in_for_binding(step, self.request.mode, rank, &self.env, has_rocm);
        }
        if let (Some(inherited), None) = (
            step.env.get("SLURMD_TRES_BIND"),
            self.env.get("SLURMD_TRES_BIND"),
        ) {
            changes.push(Change::new("SLURMD_TRES_BIND", Some(inherited.to_owned())));
        }
    }

    /// True for only one of the node's tasks that ask.
    fn speaks_for_node(&self, gathered: Option<&Gathered>) -> bool {
        match gathered {
            Some(gathered) => gathered.shared.claim_warning(),
            None => self.rank == Some(0),
        }
    }
}

fn internal_error() -> Error {
    Error::new(
        ErrorKind::Internal,
        "the plugin had an internal error; please report it, with this node's slurmd log",
    )
}

/// Writes to the task's stderr in one piece, so that the lines of different tasks do not mix.
fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("gpu-remap: {message}\n").as_bytes());
}
