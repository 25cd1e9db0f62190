//! The processes of a job on this node.

use std::collections::BTreeMap;

use gres_mapper::inference::Worker;
use gres_mapper::{CpuSet, Environment};
use node_probe::affinity;

use crate::process::origin::{environment_of, parent};
use crate::subprocess::answer_of;

pub struct JobProcess {
    pub pid: u32,
    pub parent: u32,
    /// The step's number, or `batch`, `interactive` or `extern`.
    pub step: String,
    /// The rank of the Slurm task that it is or descends from.
    pub rank: Option<usize>,
    pub worker: Option<Worker>,
    pub arguments: Vec<String>,
    /// The environment that it started with. Later changes inside the process cannot be seen.
    pub env: Environment,
    pub cpus: CpuSet,
}

impl JobProcess {
    pub fn name(&self) -> &str {
        self.arguments
            .first()
            .and_then(|path| path.rsplit('/').next())
            .unwrap_or("")
    }
}

/// By PID, without those of doctor's `own_step`. `None` if `scontrol` does not answer.
pub fn list(job: &str, node: &str, own_step: &str) -> Option<BTreeMap<u32, JobProcess>> {
    // The columns are PID, JOBID, STEPID, LOCALID and GLOBALID. Only a task's first process has the last two.
    let answer = answer_of("scontrol", &["listpids", job, node])?;
    let mut processes = BTreeMap::new();
    let mut task_ranks = BTreeMap::new();
    for line in answer.lines() {
        let &[pid, _, step, _, rank] = line.split_whitespace().collect::<Vec<_>>().as_slice()
        else {
            continue;
        };
        let Some(process) = pid
            .parse()
            .ok()
            .filter(|_| step != own_step)
            .and_then(|pid| read(pid, step))
        else {
            continue;
        };
        task_ranks.extend(rank.parse::<usize>().ok().map(|rank| (process.pid, rank)));
        processes.insert(process.pid, process);
    }
    let pids: Vec<u32> = processes.keys().copied().collect();
    for pid in pids {
        let task = lineage(&processes, pid).find(|process| task_ranks.contains_key(&process.pid));
        let process = &processes[&pid];
        // An orphan has lost its task, but still has the task's variables.
        let rank = task
            .map(|task| task_ranks[&task.pid])
            .or(process.env.number("SLURM_PROCID"));
        let worker = Worker::in_task(
            &process.env,
            task.map_or(&Environment::default(), |task| &task.env),
        )
        .filter(|worker| worker.size > 0);
        processes
            .entry(pid)
            .and_modify(|process| (process.rank, process.worker) = (rank, worker));
    }
    Some(processes)
}

/// The process, followed by its ancestors in the job.
pub fn lineage(
    processes: &BTreeMap<u32, JobProcess>,
    pid: u32,
) -> impl Iterator<Item = &JobProcess> {
    std::iter::successors(processes.get(&pid), |process| {
        processes.get(&process.parent)
    })
    .take(64)
}

/// `None` for a process that has ended, or that is Slurm's own or an MPS daemon.
fn read(pid: u32, step: &str) -> Option<JobProcess> {
    let name = std::fs::read(format!("/proc/{pid}/comm")).ok()?;
    let line = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    if line.is_empty() || [&b"slurmstepd\n"[..], b"nvidia-cuda-mps\n"].contains(&&name[..]) {
        return None;
    }
    Some(JobProcess {
        pid,
        parent: parent(pid)?,
        step: step.to_owned(),
        rank: None,
        worker: None,
        arguments: String::from_utf8_lossy(&line)
            .split_terminator('\0')
            .map(str::to_owned)
            .collect(),
        env: environment_of(pid).unwrap_or_default(),
        cpus: affinity::of(pid as libc::pid_t).unwrap_or_default(),
    })
}
