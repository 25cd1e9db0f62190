//! The word `torch`: how a process finds the others.

use crate::fixtures::uniform;
use std::collections::BTreeSet;

use gres_mapper::inference::Process;
use gres_mapper::mapping::{Outcome, before_launch};
use gres_mapper::slurm::StepPart;
use gres_mapper::{Environment, FirstNode, StepKind};

use crate::fixtures::{assert_has, env, mapped, request, step, task, warnings};
use crate::inference::here;

const FIFTH: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=0 SLURM_STEP_ID=2";

/// Local task 1 of 2, in a step whose rank 0 is on n7.
fn exported(gpus: &str, words: &str, variables: &str) -> Environment {
    let (node, mut step) = (uniform(4), step(gpus, 2));
    step.options.first_node = Some(FirstNode::named("n7"));
    step.env = env(variables);
    mapped(&node, &step, words, &task(&node, &step, 1, variables))
}

#[test]
fn a_task_gets_its_place_and_keeps_the_users_address_and_port() {
    let usual = "RANK=5 WORLD_SIZE=8 MASTER_ADDR=n7 MASTER_PORT=10003";
    for (gpus, words, more, expected) in [
        (
            "1,3",
            "by-rank,torch",
            "RANK=0",
            format!("{usual} LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"),
        ),
        (
            "1,3",
            "per-task,torch",
            "MASTER_ADDR= MASTER_PORT=",
            format!("{usual} LOCAL_RANK=0"),
        ),
        ("", "torch", "", format!("{usual} LOCAL_RANK=1")),
        (
            "1,3",
            "torch",
            "MASTER_ADDR=mine",
            "MASTER_ADDR=mine MASTER_PORT=10003".into(),
        ),
        (
            "1,3",
            "torch",
            "MASTER_PORT=1234",
            "MASTER_ADDR=n7 MASTER_PORT=1234".into(),
        ),
        (
            "1,3",
            "torch",
            "LOCAL_WORLD_SIZE=7",
            "LOCAL_WORLD_SIZE=7".into(),
        ),
        (
            "1,3",
            "torch",
            "SLURM_STEP_TASKS_PER_NODE=2(x5),1,3(x2)",
            "RANK=5 WORLD_SIZE=17".into(),
        ),
        (
            "1,3",
            "local-rank",
            "",
            "LOCAL_RANK=1 RANK WORLD_SIZE MASTER_ADDR MASTER_PORT".into(),
        ),
    ] {
        assert_has(
            &exported(gpus, words, &format!("{FIFTH} {more}")),
            &expected,
        );
    }
}

#[test]
fn neither_a_batch_script_nor_a_later_step_gets_them() {
    let mut later = exported("1,3", "torch", &format!("{FIFTH} MASTER_PORT=1234"));
    later.set("LOCAL_WORLD_SIZE", Some("4"));
    later.apply(&before_launch(&later.clone()));
    assert_has(
        &later,
        "RANK WORLD_SIZE MASTER_ADDR MASTER_PORT=1234 LOCAL_WORLD_SIZE=4",
    );
    let (node, mut step) = (uniform(4), step("1,3", 1));
    step.kind = StepKind::Launcher;
    assert_has(
        &mapped(&node, &step, "torch", &task(&node, &step, 0, FIFTH)),
        "RANK LOCAL_RANK MASTER_PORT",
    );
}

#[test]
fn the_steps_of_neighbouring_jobs_all_have_their_own_port() {
    let mut ports = BTreeSet::new();
    for job in 67_108_800..67_108_850 {
        for step in 0..100 {
            let variables = format!("SLURM_JOB_ID={job} SLURM_STEP_ID={step} {FIFTH}");
            let port: u16 = exported("1,3", "torch", &variables)
                .get("MASTER_PORT")
                .unwrap()
                .parse()
                .unwrap();
            assert!(
                (10000..29500).contains(&port) && ports.insert(port),
                "{port}"
            );
        }
    }
}

#[test]
fn rank_0_warns_if_it_is_not_where_the_others_look_for_it() {
    let (node, mut step) = (uniform(4), step("1,3", 2));
    let first = task(
        &node,
        &step,
        0,
        &format!("SLURM_PROCID=0 SLURMD_NODENAME=n1 {FIFTH}"),
    );
    for (first_node, said) in [
        (Some("n1"), ""),
        (Some("n2"), "but it is n1"),
        (None, "export MASTER_ADDR"),
    ] {
        step.options.first_node = first_node.map(FirstNode::named);
        let warned = warnings(&node, &step, "torch", &first);
        assert!(
            warned.contains(said) && warned.is_empty() == said.is_empty(),
            "{warned}"
        );
    }
}

#[test]
fn a_worker_takes_its_place_from_its_launcher() {
    let open_mpi =
        "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_RANK=1";
    let torchrun =
        "LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 RANK=3 WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=1";
    for (variables, expected, said) in [
        (
            "".into(),
            "RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500",
            "found no rank",
        ),
        (
            format!("{open_mpi} OMPI_COMM_WORLD_SIZE=2"),
            "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1",
            "",
        ),
        (
            format!("{open_mpi} OMPI_COMM_WORLD_SIZE=4"),
            "RANK=1 WORLD_SIZE=4 MASTER_ADDR",
            "export MASTER_ADDR",
        ),
        (open_mpi.into(), "RANK", "export RANK"),
        (
            torchrun.into(),
            "LOCAL_RANK=0 RANK=3 WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=1",
            "",
        ),
    ] {
        let mut process = Process::of(env(&variables), None);
        let Outcome::Start(start) = process.outcome(
            Ok(&here("0,1")),
            request("per-task,torch"),
            Default::default(),
        ) else {
            panic!("it does not start")
        };
        process.env.apply(&start.changes);
        assert_has(&process.env, expected);
        let warned = start.warnings.join("\n");
        assert!(
            warned.contains(said) && warned.is_empty() == said.is_empty(),
            "{warned}"
        );
    }
}

#[test]
fn task_0_is_in_the_lowest_component() {
    let part = |job, groups: &str, variables| {
        let groups: Vec<String> = groups.split(' ').map(str::to_owned).collect();
        let part = StepPart::with_task_0(job, &groups, &env(variables));
        (part.job, part.component)
    };
    let jobs = "SLURM_JOB_ID_HET_GROUP_0=7 SLURM_JOB_ID_HET_GROUP_1=8 SLURM_JOB_ID_PACK_GROUP_2=9";
    assert_eq!(part(7, "0", ""), (7, None));
    assert_eq!(part(7, "0 1", ""), (7, Some(0)));
    assert_eq!(part(8, "0 1", jobs), (7, None));
    assert_eq!(part(9, "2,1 2,1", jobs), (8, None));
    assert_eq!(part(9, "2", jobs), (9, None));
    assert_eq!(
        part(30, "0 1", jobs),
        (30, Some(0)),
        "those are an outer job's"
    );
}

#[test]
fn a_component_without_gpus_gets_its_ranks() {
    let (node, mut step) = (uniform(4), step("", 2));
    step.env = env("SLURM_GPU_REMAP_HET=1");
    let task = task(&node, &step, 1, FIFTH);
    assert_has(
        &mapped(&node, &step, "torch", &task),
        "RANK=5 WORLD_SIZE=8 CUDA_VISIBLE_DEVICES",
    );
}
