//! What `exec` makes of a task, from facts alone.

use crate::fixtures::uniform;
use gres_mapper::inference::{
    CpuView, HostFacts, NodeView, PeerSummary, Process, SlurmTask, adopt_names,
};
use gres_mapper::mapping::{Outcome, Record};
use gres_mapper::{Environment, GresSet, Request, stock};

use crate::fixtures::step;

const PID: u32 = 50;

/// Task `rank` of a step with two tasks on this node, or a child of that task.
pub fn process(rank: usize, is_child: bool, variables: &str) -> Process {
    let pid = PID + u32::from(is_child);
    let usual = format!(
        "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURMD_NODENAME=n1 SLURM_GTIDS=0,1 SLURM_TASK_PID={PID}"
    );
    let words = format!("{variables} {usual} SLURM_LOCALID={rank}");
    let env: Environment = words
        .split_whitespace()
        .map(|word| word.split_once('=').unwrap())
        .collect();
    let slurm = SlurmTask::of(&env, "", pid);
    Process::of(env, slurm)
}

/// A node of eight GPUs, on which the process can open `held`; all of them if that is empty.
pub fn here(held: &str) -> NodeView {
    let mut node = uniform(8);
    node.constrained = !held.is_empty();
    let open = node.open_with(&held.parse::<GresSet>().unwrap());
    NodeView {
        node,
        open,
        absent: None,
        has_slurm_files: true,
        peers: PeerSummary::default(),
        online: (0..2).collect(),
        cpus: CpuView::default(),
    }
}

/// `CUDA_VISIBLE_DEVICES` after `exec`, and what it said.
pub fn exec(words: &str, process: &Process, here: &NodeView) -> (String, String) {
    let request: Request = words.parse().unwrap();
    let outcome = process.outcome(Ok(here), request, HostFacts::default());
    let mut env = process.env.clone();
    let said = match outcome {
        Outcome::Fail(reason) => reason,
        Outcome::Start(start) => {
            env.apply(&start.changes);
            start.warnings.join("\n")
        }
    };
    (env.get("CUDA_VISIBLE_DEVICES").unwrap().to_owned(), said)
}

/// A node's tasks that each run `exec`, as the model of Slurm starts them.
struct Execs {
    constrained: bool,
    /// What `scontrol` says.
    job: Option<&'static str>,
    step: &'static str,
    sharing: bool,
    slurm: &'static str,
    is_jobs_filter: bool,
}

const UNCONSTRAINED: Execs = Execs {
    constrained: false,
    job: None,
    step: "1-3,7",
    sharing: false,
    slurm: "24.11.5",
    is_jobs_filter: false,
};

impl Execs {
    /// Each task's list, all that they said, and whether Slurm was asked.
    fn run(&self, tasks: usize, binding: &str, words: &str) -> (String, String, bool) {
        let mut node = uniform(8);
        node.constrained = self.constrained;
        let mut step = step(self.step, tasks);
        (step.options.sharing, step.host.slurm) = (Some(self.sharing), self.slurm.parse().ok());
        let mut all = Vec::new();
        for task in stock::tasks(&node, &step, Some(binding)).unwrap() {
            let names = [
                "CUDA_VISIBLE_DEVICES",
                "SLURM_STEP_GPUS",
                "SLURMD_TRES_BIND",
            ];
            let told = names.map(|name| {
                task.env
                    .get(name)
                    .map_or(String::new(), |value| format!("{name}={value}"))
            });
            let ranks = gres_mapper::text::listed(0..tasks);
            let variables = format!(
                "{} SLURM_GTIDS={ranks} SLURM_GPUS_ON_NODE={} SLURM_JOB_GPUS=0",
                told.join(" "),
                step.gpus.len()
            );
            let open = if self.is_jobs_filter {
                node.open_with(&step.gpus)
            } else {
                task.open
            };
            all.push((
                process(task.rank, false, &variables),
                NodeView {
                    node: node.clone(),
                    open,
                    ..here("")
                },
            ));
        }

        let reports: Vec<_> = all
            .iter()
            .filter_map(|(process, here)| process.report_for_peers(here))
            .collect();
        assert!(
            [0, tasks].contains(&reports.len()),
            "some tasks would wait in vain"
        );
        let mut was_asked = false;
        let mut peers = PeerSummary::default();
        if !reports.is_empty() {
            peers = all[0]
                .0
                .conclude(&all[0].1, &reports, !words.starts_with("repair"), || {
                    was_asked = true;
                    self.job.map(|list| list.parse().unwrap())
                });
        }
        let answers = all.into_iter().map(|(process, here)| {
            exec(
                words,
                &process,
                &NodeView {
                    peers: peers.clone(),
                    ..here
                },
            )
        });
        let (lists, said): (Vec<_>, Vec<_>) = answers.unzip();
        (lists.join(" "), said.concat(), was_asked)
    }
}

fn quietly(lists: &str, was_asked: bool) -> (String, String, bool) {
    (lists.to_owned(), String::new(), was_asked)
}

#[test]
fn slurm_is_not_asked_what_the_tasks_numbers_tell() {
    assert_eq!(
        UNCONSTRAINED.run(4, "per_task:1", "repair"),
        quietly("1 2 3 7", false)
    );
    assert_eq!(
        UNCONSTRAINED.run(2, "per_task:2", "by-rank"),
        quietly("1,2,3,7 1,2,3,7", false)
    );
    assert_eq!(
        UNCONSTRAINED.run(2, "none", "per-task"),
        quietly("1,2 3,7", false)
    );
    assert_eq!(
        UNCONSTRAINED.run(2, "map_gpu:7,1", "repair"),
        quietly("7 1", false)
    );
    let whole_node = Execs {
        step: "0-7",
        sharing: true,
        ..UNCONSTRAINED
    };
    assert_eq!(
        whole_node.run(2, "per_task:4", "per-task"),
        quietly("0,1,2,3 4,5,6,7", false)
    );
}

#[test]
fn under_sharing_the_jobs_gpus_put_every_task_right() {
    for (step, each, all) in [
        ("4-7", "4 5 6 7", "4,5,6,7"),
        ("1-3,7", "1 2 3 7", "1,2,3,7"),
        ("0-3", "0 1 2 3", "0,1,2,3"),
    ] {
        let execs = Execs {
            job: Some(step),
            step,
            sharing: true,
            ..UNCONSTRAINED
        };
        assert_eq!(execs.run(4, "per_task:1", "repair"), quietly(each, true));
        assert_eq!(execs.run(4, "none", "per-task"), quietly(each, true));
        assert_eq!(
            execs.run(2, "none", "repair"),
            quietly(&[all; 2].join(" "), true)
        );
    }
}

#[test]
fn what_slurm_cannot_tell_either_is_not_guessed() {
    let part = Execs {
        job: Some("1-7"),
        step: "4,5",
        sharing: true,
        ..UNCONSTRAINED
    };
    assert!(
        part.run(2, "none", "per-task")
            .1
            .starts_with("Slurm gave the task GPUs 0,1, but the job has 1,2,3")
    );
    let (lists, said, _) = Execs { job: None, ..part }.run(2, "per_task:1", "repair");
    assert!(lists == "0 1" && said.contains("scontrol does not answer"));

    let part = Execs {
        sharing: false,
        step: "4-7",
        ..part
    };
    assert_eq!(
        part.run(2, "per_task:1", "per-task,strict"),
        quietly("4 5", true)
    );
    for (binding, words, lists) in [
        ("per_task:1", "by-rank", "4 5"),
        ("single:2", "per-task", "4 4"),
    ] {
        let ended = part.run(2, binding, words);
        assert!(
            ended.0 == lists && ended.1.contains("add --gpu-bind=none"),
            "{ended:?}"
        );
    }
}

#[test]
fn bound_tasks_are_placed_only_if_none_is_confined() {
    let execs = Execs {
        constrained: true,
        step: "4,5",
        ..UNCONSTRAINED
    };
    assert_eq!(
        execs.run(2, "closest", "per-task,strict"),
        quietly("0 1", false)
    );
    for (binding, lists) in [
        ("mask_gpu:3,1", "0,1 0"),
        ("mask_gpu:1,2", "0 0"),
        ("per_task:1", "0 0"),
    ] {
        for words in ["per-task", "by-rank"] {
            let ended = execs.run(2, binding, words);
            assert_eq!(
                (
                    ended.0.as_str(),
                    ended.1.matches("Slurm's choice of GPUs stays").count()
                ),
                (lists, 2)
            );
        }
        assert_eq!(execs.run(2, binding, "auto"), quietly(lists, false));
    }
}

#[test]
fn a_bound_task_that_can_open_its_step_is_sharing_or_in_a_job_that_alone_is_constrained() {
    for step in ["1-3,7", "0-3", "0,1,5,6"] {
        for (sharing, slurm) in [(true, "24.11.5"), (true, "24.05.1"), (false, "26.05")] {
            let execs = Execs {
                constrained: true,
                step,
                sharing,
                slurm,
                is_jobs_filter: true,
                job: None,
            };
            assert_eq!(
                execs.run(4, "per_task:1", "repair"),
                quietly("0 1 2 3", false),
                "{step} {slurm}"
            );
            assert_eq!(
                execs.run(2, "per_task:2", "by-rank"),
                quietly("0,1,2,3 0,1,2,3", false)
            );
        }
    }
}

#[test]
fn a_scripts_list_stays_if_it_is_among_the_tasks_gpus_and_is_an_error_if_not() {
    for (held, list, is_own) in [
        ("1-3,7", "2", true),
        ("1-3,7", "3,2,1,0", true),
        ("1-3,7", "", true),
        ("1-3,7", "4,5", false),
        ("1-3,7", "1,2,3,7", false),
        ("1-3,7", "0,1,2,3,4", false),
        ("", "7,1", true),
        ("", "0,1,2,3", false),
        ("", "1,4", false),
    ] {
        let variables =
            format!("CUDA_VISIBLE_DEVICES={list} SLURM_GPUS_ON_NODE=4 SLURM_STEP_GPUS=1,2,3,7");
        let (after, said) = exec("per-task", &process(0, true, &variables), &here(held));
        assert_eq!(after, list);
        let names_both = said.starts_with(&format!("CUDA_VISIBLE_DEVICES={list} "))
            && said.contains("'1,2,3,7'");
        assert!(
            if is_own { said.is_empty() } else { names_both },
            "{list}: {said}"
        );
    }
}

#[test]
fn workers_share_out_their_own_launchers_gpus() {
    for (held, launchers_list, expected) in [
        ("1-3,7", "0,1", ["0", "1"]),
        ("1-3,7", "2,3", ["2", "3"]),
        // Slurm's own list, which has lost a GPU.
        ("1-3,7", "1,2,3", ["0,1", "2,3"]),
        // Slurm's too, but just one launcher's share.
        ("2-5", "2,3", ["2", "3"]),
    ] {
        let step = "SLURM_GPUS_ON_NODE=4 SLURMD_TRES_BIND=gres/gpu:none LOCAL_WORLD_SIZE=2";
        let worker = |rank: usize| {
            let worker = process(
                1,
                true,
                &format!("{step} LOCAL_RANK={rank} CUDA_VISIBLE_DEVICES={launchers_list}"),
            );
            exec("per-task", &worker, &here(held)).0
        };
        assert_eq!([0, 1].map(worker), expected);
    }
}

#[test]
fn a_task_that_inherited_a_launchers_variables_is_no_worker() {
    let lone = "SLURM_GTIDS=0 SLURM_GPUS_ON_NODE=2 CUDA_VISIBLE_DEVICES=0,1 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2";
    assert_eq!(
        exec("per-task", &process(0, false, lone), &here("4,5")).0,
        "0,1"
    );
    assert_eq!(
        exec("per-task", &process(0, true, lone), &here("4,5")).0,
        "1"
    );
}

#[test]
fn slurms_uuid_stays_whatever_the_files_say() {
    let bound = "SLURM_GPUS_ON_NODE=4 SLURM_STEP_GPUS=2 CUDA_VISIBLE_DEVICES=GPU-2 SLURMD_TRES_BIND=gres/gpu:per_task:1";
    let (task, mut here) = (process(1, false, bound), here("1-3,7"));
    here.node
        .gpus
        .iter_mut()
        .for_each(|gpu| gpu.uuid = Some(format!("GPU-{}", gpu.minor)));
    adopt_names(&mut here.node, &task);
    assert_eq!(
        exec("strict", &task, &here),
        ("GPU-2".into(), String::new())
    );
}

#[test]
fn a_container_without_device_files_is_named_as_the_cause() {
    let here = NodeView {
        open: Vec::new(),
        absent: "/dev/nvidia0".parse().ok(),
        ..here("0")
    };
    let said = exec(
        "repair",
        &process(0, false, "SLURM_GPUS_ON_NODE=1 CUDA_VISIBLE_DEVICES=0"),
        &here,
    )
    .1;
    assert!(
        said.contains("container") && !said.contains("administrator"),
        "{said}"
    );
}

#[test]
fn the_batch_scripts_record_is_not_that_of_a_step_whose_number_it_inherited() {
    let in_script = process(
        0,
        false,
        "SLURM_TASK_PID=7 SLURM_GPUS_ON_NODE=2 SLURM_STEP_GPUS=4,5",
    );
    let (mut env, here) = (in_script.env.clone(), here(""));
    let inferred = in_script.as_task(&here).unwrap();
    env.apply(
        inferred
            .map(&here.node, Request::default())
            .unwrap()
            .changes(),
    );
    let record = format!(
        "{}={}",
        Record::VARIABLE,
        env.get(Record::VARIABLE).unwrap()
    );
    let in_step = process(
        0,
        false,
        &format!("{record} SLURM_GPUS_ON_NODE=1 SLURM_STEP_GPUS=5 CUDA_VISIBLE_DEVICES=5"),
    );
    assert_eq!(exec("per-task", &in_step, &here).0, "5");
}

#[test]
fn without_constraindevices_a_list_that_may_be_positions_or_is_too_short_is_not_the_step() {
    for variables in [
        "SLURM_STEP_GPUS=0,1 SLURMD_TRES_BIND=gres/gpu:closest",
        "SLURM_STEP_GPUS=5",
    ] {
        let task = process(0, false, &format!("SLURM_GPUS_ON_NODE=2 {variables}"));
        assert!(task.as_task(&here("")).is_err(), "{variables}");
    }
}

#[test]
fn a_lone_launcher_gets_back_the_gpus_that_slurm_lost_and_a_gpu_without_a_file_is_no_instance() {
    let lone = "SLURM_GTIDS=0 SLURM_GPUS_ON_NODE=4 SLURMD_TRES_BIND=gres/gpu:none CUDA_VISIBLE_DEVICES=2,3";
    let worker = process(0, true, &format!("{lone} LOCAL_RANK=0 LOCAL_WORLD_SIZE=2"));
    let mut here = here("2-5");
    here.node.gres[0].files.clear();
    assert_eq!(exec("per-task", &worker, &here).0, "0,1");
}
