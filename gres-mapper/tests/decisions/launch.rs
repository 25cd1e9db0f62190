//! What `srun` does about a binding, and what a node does when only some of its tasks could be placed.

use gres_mapper::mapping::{Outcome, Start};
use gres_mapper::slurm::{
    Launch, SrunOptions, adopt_slurm_names, gpus_per_task, lifted_binding,
    verify_others_are_closed, verify_own_are_open,
};
use gres_mapper::{DeviceFile, DeviceMinor, Error, Node, Peers, Selector, Vendor};

use crate::scene::{assert_has, env, mapped, node_of, request, step, task, warnings};

const FROM_JOB: &str = "SLURM_TRES_BIND=gres/gpu:per_task:1 SLURM_TRES_PER_TASK=gres/gpu=1";
const WITH_A_CARD: &str = "gres/gpu:per_task:1+gres/nic:per_task:1";

/// `given` is the option that was typed or inherited, if any.
fn options(given: &str, tres_bind: &str, tres_per_task: &str) -> SrunOptions {
    SrunOptions {
        tres_bind: tres_bind.to_owned(),
        tres_bind_given: given == "--tres-bind",
        gpu_bind_given: given == "--gpu-bind",
        tres_per_task: tres_per_task.to_owned(),
        tasks_per_gpu: given == "--ntasks-per-gpu",
        sharing: given == "sharing",
        external_launcher: false,
    }
}

#[test]
fn only_an_implied_binding_is_lifted_and_the_count_is_the_steps_own() {
    let of_component = "SLURM_TRES_BIND_HET_GROUP_1=gres/gpu:per_task:1 SLURM_TRES_PER_TASK_HET_GROUP_1=gres/gpu=1";
    let one = "gres/gpu:per_task:1";
    for (words, options, variables, lifted, count) in [
        (
            "per-task",
            options("", "gres/gpu:per_task:2", "cpu=4,gres/gpu:a100=2"),
            "",
            true,
            Some(2),
        ),
        ("repair", options("", one, "gres/gpu=1"), "", false, Some(1)),
        (
            "by-rank",
            options("--ntasks-per-gpu", "", ""),
            "",
            true,
            Some(1),
        ),
        ("by-rank", options("", "", ""), "", false, None),
        (
            "per-task",
            options("sharing", one, "gres/gpu=1"),
            "",
            false,
            Some(1),
        ),
        (
            "per-task",
            options("--gpu-bind", one, "gres/gpu=2"),
            "",
            false,
            Some(1),
        ),
        (
            "per-task",
            options("--gpu-bind", "gres/gpu:none", "gres/gpu=2"),
            FROM_JOB,
            false,
            Some(2),
        ),
        (
            "per-task",
            options("--tres-bind", one, "gres/gpu=1"),
            "",
            false,
            Some(1),
        ),
        (
            "per-task",
            options("--tres-bind", one, "gres/gpu=2"),
            FROM_JOB,
            true,
            Some(2),
        ),
        (
            "per-task",
            options("--tres-bind", one, "gres/gpu=1"),
            of_component,
            true,
            Some(1),
        ),
        (
            "per-task",
            options("--tres-bind", one, ""),
            "SLURM_TRES_BIND=gres/gpu:per_task:1",
            false,
            Some(1),
        ),
        (
            "per-task",
            options("", WITH_A_CARD, "gres/gpu=1,gres/nic=1"),
            "",
            true,
            Some(1),
        ),
        (
            "default=per-task",
            options("", WITH_A_CARD, "gres/gpu=1,gres/nic=1"),
            "",
            false,
            Some(1),
        ),
    ] {
        let launch = Launch::new(request(words), &options, &env(variables));
        assert_eq!(
            (launch.lifted, launch.gpus_per_task),
            (lifted, count),
            "{words} {options:?} {variables}"
        );
        assert_eq!(
            Launch::read(&env(&format!("{}={launch}", Launch::VARIABLE))),
            Some(launch)
        );
    }
}

#[test]
fn a_lifted_binding_is_cleared_since_none_would_bring_the_defect_to_a_node_without_the_plugin() {
    assert_eq!(lifted_binding("gres/gpu:per_task:1"), None);
    assert_eq!(
        lifted_binding(WITH_A_CARD).unwrap(),
        "gres/nic:per_task:1+gres/gpu:none"
    );
}

#[test]
fn a_typed_flag_corrects_a_jobs_binding_for_a_step_that_asks_for_another_count() {
    let corrected = |words, given, asked| {
        options(given, "gres/gpu:per_task:1", asked)
            .corrected_binding(request(words), &env(FROM_JOB))
    };
    assert_eq!(
        corrected("repair", "--tres-bind", "gres/gpu=2").unwrap(),
        "gres/gpu:per_task:2"
    );
    assert_eq!(corrected("repair", "--tres-bind", "gres/gpu=1"), None);
    assert_eq!(corrected("repair", "--gpu-bind", "gres/gpu=2"), None);
    assert_eq!(
        corrected("default=repair", "--tres-bind", "gres/gpu=2"),
        None
    );
}

#[test]
fn one_components_count_is_never_taken_for_anothers() {
    let launch = |each: &str| Launch::new(request("per-task"), &options("", "", each), &env(""));
    assert_eq!(
        launch("gres/gpu=1")
            .merge(launch("gres/gpu=2"))
            .gpus_per_task,
        None
    );
    assert_eq!(
        launch("gres/gpu=2")
            .merge(launch("gres/gpu=2"))
            .gpus_per_task,
        Some(2)
    );
    assert_eq!(gpus_per_task(&env(FROM_JOB)), Some(1));
    assert_eq!(
        gpus_per_task(&env(&format!(
            "{FROM_JOB} SLURM_TRES_PER_TASK_HET_GROUP_1=gres/gpu=2"
        ))),
        None
    );
}

#[test]
fn a_task_that_reaches_all_gpus_is_not_placed_unless_its_peers_do_too() {
    let (node, step) = (Node::uniform(2), step("0,1", 2));
    let mut task = task(
        &node,
        &step,
        0,
        "SLURMD_TRES_BIND=gres/gpu:closest SLURM_STEP_GPUS=0,1",
    );
    for (peers, list, said) in [
        (Peers::Free, "0", ""),
        (Peers::Unknown, "0,1", "cannot tell"),
        (Peers::Confined, "0,1", "confined"),
    ] {
        task.peers = peers;
        assert_has(
            &mapped(&node, &step, "per-task", &task),
            &format!("CUDA_VISIBLE_DEVICES={list}"),
        );
        assert!(warnings(&node, &step, "per-task", &task).contains(said));
    }
    let plan = gres_mapper::plan(&node, &step, request("by-rank")).unwrap();
    assert!(matches!(
        Outcome::new(request("by-rank"), &task.env, plan.map(&task)),
        Outcome::Fail(_)
    ));
}

#[test]
fn after_a_default_lifted_the_binding_the_users_numbers_still_count_the_tasks_own_gpus() {
    let (node, mut step) = (node_of(Vendor::Amd, 2), step("0,1", 2));
    step.lifted = true;
    let task = task(
        &node,
        &step,
        1,
        "HIP_VISIBLE_DEVICES=0 ROCR_VISIBLE_DEVICES=0,1",
    );
    let expected =
        "ROCR_VISIBLE_DEVICES=1 HIP_VISIBLE_DEVICES=0 APPTAINERENV_ROCR_VISIBLE_DEVICES=1";
    assert_has(&mapped(&node, &step, "default=by-rank", &task), expected);
}

#[test]
fn a_variable_is_slurms_only_if_it_lists_the_steps_gpus() {
    for (constrained, variables, expected) in [
        (
            true,
            "CUDA_VISIBLE_DEVICES=0,1 ROCR_VISIBLE_DEVICES=1",
            &[Selector::Cuda][..],
        ),
        (true, "CUDA_VISIBLE_DEVICES=1,3", &[]),
        (
            false,
            "CUDA_VISIBLE_DEVICES=0,1 ROCR_VISIBLE_DEVICES=1,3",
            &[Selector::Rocr],
        ),
        (true, "CUDA_VISIBLE_DEVICES=GPU-1,GPU-3", &[Selector::Cuda]),
        (true, "CUDA_VISIBLE_DEVICES=GPU-3,GPU-1", &[]),
    ] {
        let (mut node, mut step) = (Node::uniform(4), step("1,3", 2));
        node.gpus
            .iter_mut()
            .for_each(|gpu| gpu.uuid = Some(format!("GPU-{}", gpu.minor)));
        (node.constrained, step.env) = (constrained, env(variables));
        adopt_slurm_names(&mut node, &step);
        assert_eq!(node.selectors, expected, "{variables}");
        assert_eq!(node.gres[3].uuid.is_some(), variables.ends_with("GPU-3"));
    }
}

#[test]
fn the_jobs_other_gpus_may_be_open_until_the_task_is_in_its_cgroup() {
    let (node, step) = (Node::uniform(4), step("1", 1));
    assert_eq!(verify_own_are_open(&step, &node, &node.files()), Ok(()));
    assert!(verify_others_are_closed(&step, &node, &node.files()).is_err());
}

#[test]
fn a_container_without_gpus_is_no_fault_of_the_node_and_a_default_passes_it_in_silence() {
    let outcome = |words| {
        Outcome::new(
            request(words),
            &env(""),
            Err(Error::not_in_container(DeviceFile::Nvidia(DeviceMinor(0)))),
        )
    };
    assert_eq!(outcome("default=repair"), Outcome::Start(Start::default()));
    assert!(
        matches!(outcome("repair"), Outcome::Start(start) if start.warnings[0].contains("container has no /dev/nvidia0"))
    );
    assert!(matches!(outcome("default=strict"), Outcome::Fail(_)));
}

#[test]
fn a_gpu_of_the_step_that_cannot_be_opened_is_a_fault_of_the_node() {
    let node = Node::uniform(4);
    let error = step("1,2", 1)
        .verify(&node, &node.files()[1..2])
        .unwrap_err();
    assert_eq!(error.kind(), gres_mapper::ErrorKind::NodeMismatch);
    assert!(
        error
            .to_string()
            .starts_with("GPU 2 of this step is /dev/nvidia2")
    );
}

#[test]
fn a_binding_that_gives_the_count_that_was_asked_for_is_no_cause_for_a_warning() {
    let node = Node::uniform(4);
    let mut step = step("0-3", 2);
    step.gpus_per_task = Some(2);
    for (words, binding) in [("repair", "per_task:2"), ("per-task", "per_task:1")] {
        let bound = format!("SLURMD_TRES_BIND=gres/gpu:{binding} SLURM_STEP_GPUS=0,1");
        assert_eq!(
            warnings(&node, &step, words, &task(&node, &step, 0, &bound)),
            ""
        );
    }
}

#[test]
fn a_heterogeneous_step_is_a_launchers_only_if_every_component_is() {
    let launch = |launcher| Launch {
        launcher,
        ..Launch::default()
    };
    for (first, second, expected) in [
        (true, true, true),
        (true, false, false),
        (false, true, false),
    ] {
        let merged = launch(first).merge(launch(second));
        let read = Launch::read(&env(&format!("{}={merged}", Launch::VARIABLE)));
        assert_eq!(read, Some(launch(expected)));
    }
}
