//! Which process `exec` takes itself to be, and what it remembers of an earlier mapping.

use crate::fixtures::uniform;
use gres_mapper::inference::{NodeView, Process, SlurmTask, Worker, adopt_names};
use gres_mapper::mapping::Outcome;
use gres_mapper::{Environment, Node, Vendor};

use crate::fixtures::{assert_has, env, node_of, request};
use crate::inference::{exec, here, process};

/// The process after `exec` has replaced itself with it.
fn after(words: &str, process: Process, here: &NodeView) -> Process {
    let Outcome::Start(start) = process.outcome(Ok(here), request(words), Default::default())
    else {
        panic!("it does not start")
    };
    let mut env = process.env;
    env.apply(&start.changes);
    Process::of(env, process.slurm)
}

#[test]
fn the_launcher_that_knows_its_size_counts() {
    let ours = "GPU_REMAP_STATE=local-rank/0/0/0//x";
    for (variables, expected) in [
        ("", None),
        (
            "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4",
            Some("open-mpi:1:4"),
        ),
        (
            "MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4 LOCAL_RANK=2 LOCAL_WORLD_SIZE=3",
            Some("torchrun:2:3"),
        ),
        (
            "MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4 LOCAL_RANK=2",
            Some("hydra:1:4"),
        ),
        ("LOCAL_RANK=2", Some("local-rank:2:0")),
        (
            &format!("LOCAL_RANK=2 {ours} GPU_REMAP_UNDO=LOCAL_RANK@2@%"),
            None,
        ),
        (
            &format!("LOCAL_RANK=2 {ours} GPU_REMAP_UNDO=LOCAL_RANK@0@%"),
            Some("local-rank:2:0"),
        ),
        (
            &format!("LOCAL_RANK=2 LOCAL_WORLD_SIZE=1 {ours} GPU_REMAP_UNDO=LOCAL_WORLD_SIZE@1@%"),
            Some("local-rank:2:0"),
        ),
        (
            &format!("LOCAL_RANK=2 LOCAL_WORLD_SIZE=3 {ours}"),
            Some("torchrun:2:3"),
        ),
        (&format!("PALS_LOCAL_RANKID=2 {ours}"), Some("pals:2:0")),
    ] {
        assert_eq!(
            Worker::of(&env(variables))
                .map(|worker| worker.to_string())
                .as_deref(),
            expected,
            "{variables}"
        );
    }
}

#[test]
fn the_cgroup_tells_a_batch_script_from_the_step_that_submitted_it() {
    let env = env("SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_LOCALID=2 SLURM_GTIDS=4,5,6");
    let place =
        |cgroups| SlurmTask::of(&env, cgroups, 1).map(|task| (task.is_job, task.rank, task.tasks));
    assert_eq!(place("0::/job_1/step_0/user"), Some((false, 2, 3)));
    assert_eq!(place("0::/job_1/step_batch/user"), Some((true, 0, 1)));
    assert_eq!(place("0::/job_1/step_4294967290/user"), Some((true, 0, 1)));
    assert!(SlurmTask::of(&Environment::default(), "", 1).is_none());
}

#[test]
fn a_second_exec_starts_from_what_slurm_gave_and_not_from_the_first() {
    let here = here("1-3,7");
    let first = after(
        "per-task",
        process(1, false, "SLURM_GPUS_ON_NODE=4 SLURM_STEP_GPUS=1,2,3,7"),
        &here,
    );
    assert_eq!(
        (first.local_rank(), first.local_size(), first.lacks_plugin()),
        (1, 2, false)
    );
    assert_eq!(first.own_record().unwrap().seen.to_string(), "3,7");
    assert_eq!(exec("repair", &first, &here).0, "0,1,2,3");
    assert!(process(0, false, "SLURM_GPU_REMAP_LAUNCH=lifted").lacks_plugin());
}

#[test]
fn a_worker_shares_out_what_its_mapped_launcher_sees_and_stays_itself_afterwards() {
    let here = here("1-3,7");
    let mut env = after(
        "per-task",
        process(1, true, "SLURM_GPUS_ON_NODE=4 SLURM_STEP_GPUS=1,2,3,7"),
        &here,
    )
    .env;
    env.set("LOCAL_RANK", Some("1"));
    env.set("LOCAL_WORLD_SIZE", Some("2"));
    let slurm = SlurmTask::of(&env, "", 1);
    let worker = Process::of(env, slurm);
    assert!(worker.own_record().is_none());
    let mapped = after("per-task,local-rank", worker, &here);
    assert_has(
        &mapped.env,
        "CUDA_VISIBLE_DEVICES=3 LOCAL_RANK=0 SLURM_STEP_GPUS=7",
    );
    assert_eq!(
        (
            mapped.local_rank(),
            exec("repair", &mapped, &here).0.as_str()
        ),
        (1, "2,3")
    );
}

#[test]
fn on_a_workstation_the_visible_gpus_are_shared_out() {
    let mut here = here("0-7");
    for (variables, words, expected) in [
        ("CUDA_VISIBLE_DEVICES=6,2", "repair", "6,2"),
        ("CUDA_VISIBLE_DEVICES=6,2,4 LOCAL_RANK=1", "per-task", "4"),
        ("CUDA_VISIBLE_DEVICES=6,2 LOCAL_RANK=2", "per-task", "2"),
        ("CUDA_VISIBLE_DEVICES=6,2 LOCAL_RANK=3", "per-task", "6"),
        ("CUDA_VISIBLE_DEVICES=6,2 LOCAL_RANK=4", "per-task", "2"),
        (
            "CUDA_VISIBLE_DEVICES=6,2 LOCAL_RANK=2",
            "per-task,spare-last",
            "2,6",
        ),
        ("LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", "per-task", "2,3"),
    ] {
        assert_eq!(
            exec(words, &Process::of(env(variables), None), &here).0,
            expected,
            "{variables}"
        );
    }
    here.node.gpus[0].model = "T4".to_owned();
    assert!(
        exec(
            "repair",
            &Process::of(env("CUDA_VISIBLE_DEVICES=0"), None),
            &here
        )
        .1
        .contains("CUDA_DEVICE_ORDER")
    );
}

#[test]
fn a_cgroup_that_does_not_fit_slurms_count_is_a_fault_of_the_node() {
    for (variables, open, is_fault) in [
        ("SLURM_GPUS_ON_NODE=2 SLURM_STEP_GPUS=1,2", "1,2", false),
        ("SLURM_GPUS_ON_NODE=2 SLURM_STEP_GPUS=1,2", "1,3", true),
        (
            "SLURM_GPUS_ON_NODE=2 SLURM_STEP_GPUS=1,2 SLURMD_TRES_BIND=gres/gpu:none",
            "1,3",
            false,
        ),
        ("SLURM_GPUS_ON_NODE=2", "1-3", true),
    ] {
        assert_eq!(
            process(0, false, variables).as_task(&here(open)).is_err(),
            is_fault,
            "{variables} on {open}"
        );
    }
}

#[test]
fn mig_instances_that_the_files_do_not_list_are_known_by_slurms_names() {
    let task = process(
        1,
        false,
        "SLURM_GPUS_ON_NODE=2 SLURM_STEP_GPUS=2,9 CUDA_VISIBLE_DEVICES=MIG-a,MIG-b",
    );
    let mut here = here("0");
    adopt_names(&mut here.node, &task);
    assert_eq!(
        exec("per-task,strict", &task, &here),
        ("MIG-b".into(), String::new())
    );
}

#[test]
fn the_runtime_is_that_of_the_gpus_that_can_be_opened() {
    let mut here = here("0");
    here.node = Node::with_gpus([uniform(1).gpus, node_of(Vendor::Amd, 1).gpus].concat());
    here.open = vec![here.node.gpus[1].file()];
    assert_eq!(here.vendor(), Some(Vendor::Amd));
}

#[test]
fn a_worker_of_a_second_launcher_is_not_the_one_that_was_mapped() {
    let variables = "MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2";
    let mut inner = after("per-task", Process::of(env(variables), None), &here("0-7")).env;
    inner.set("LOCAL_RANK", Some("3"));
    inner.set("LOCAL_WORLD_SIZE", Some("4"));
    let inner = Process::of(inner, None);
    assert_eq!(exec("per-task", &inner, &here("0-7")).0, "3");
}

/// A child of task 1 of 2, which began with the variables `at_start` and now has `now` too.
fn child(at_start: &str, now: &str) -> Process {
    let at_start = process(1, false, at_start).env;
    let mut env = at_start.clone();
    for word in now.split_whitespace() {
        let (name, value) = word.split_once('=').unwrap();
        env.set(name, Some(value));
    }
    let slurm = SlurmTask::of(&env, "", 1);
    Process::in_task(env, slurm, &at_start)
}

#[test]
fn what_a_task_began_with_comes_from_no_launcher_in_it() {
    let pair = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=2";
    let mpi = "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=2";
    let worker = |at_start, now| child(at_start, now).worker.map(|worker| worker.to_string());
    assert_eq!(worker(pair, ""), None);
    assert_eq!(worker(pair, "LOCAL_RANK=1"), None, "that is its own rank");
    assert_eq!(worker(mpi, ""), None);
    assert_eq!(worker("", pair).unwrap(), "torchrun:0:2");
    assert_eq!(worker(pair, "LOCAL_WORLD_SIZE=4").unwrap(), "torchrun:0:4");
    assert_eq!(
        worker(pair, "TORCHELASTIC_RUN_ID=a").unwrap(),
        "torchrun:0:2"
    );
    assert_eq!(worker(pair, mpi).unwrap(), "open-mpi:0:2");
    assert_eq!(
        worker("LOCAL_RANK=0 LOCAL_WORLD_SIZE=4", "LOCAL_RANK=1").unwrap(),
        "torchrun:1:4"
    );
}

#[test]
fn our_own_variables_make_no_worker_and_a_real_one_keeps_those_that_equal_ours() {
    let here = here("0-7");
    let mut task = after(
        "by-rank,torch",
        Process::of(Environment::default(), None),
        &here,
    );
    assert_has(&task.env, "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1");
    assert_eq!(task.worker, None);
    task.env.set("TORCHELASTIC_RUN_ID", Some("a"));
    let worker = after("by-rank", Process::of(task.env, None), &here);
    assert!(worker.worker.is_some());
    assert_has(
        &worker.env,
        "LOCAL_RANK=0 RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1",
    );
}

#[test]
fn a_script_that_has_narrowed_its_gpus_keeps_them() {
    let step = "SLURM_GPUS_ON_NODE=4 SLURM_STEP_GPUS=1,2,3,7";
    for (open, list, expected) in [
        ("1-3,7", "2", "2"),
        ("1-3,7", "3,0", "3,0"),
        ("1-3,7", "", ""),
        ("", "7", "7"),
    ] {
        let task = process(1, true, &format!("{step} CUDA_VISIBLE_DEVICES={list}"));
        let once = after("per-task,strict", task, &here(open));
        assert_eq!(
            once.env.get("CUDA_VISIBLE_DEVICES"),
            Some(expected),
            "{list}"
        );
        if list == expected {
            assert_eq!(
                exec("by-rank,strict", &once, &here(open)),
                (list.into(), String::new())
            );
        }
    }

    let here = here("1-3,7");
    let mut mapped = after("by-rank", process(1, true, step), &here);
    mapped.env.set("CUDA_VISIBLE_DEVICES", Some("3"));
    assert_has(
        &after("per-task", mapped, &here).env,
        "CUDA_VISIBLE_DEVICES=3 SLURM_STEP_GPUS=7 GPU_REMAP_DEVICE=0",
    );
}
