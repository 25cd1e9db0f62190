//! Whether a task starts, what it is told, and what it gets when its step cannot be mapped.

use gres_mapper::mapping::{
    Outcome, placement_of, plan_with_placement, reaches_all, stand_in_for_binding,
};
use gres_mapper::text::printable;
use gres_mapper::{
    DeviceFile, DeviceMinor, ErrorKind, Gres, Mode, Node, StepKind, Vendor, examples,
};

use crate::scene::{assert_has, env, mapped, node_of, request, step, task};

/// What task 1 of two on `held` is told, after "fails: " if it does not start.
fn said(node: &Node, held: &str, words: &str) -> String {
    let step = step(held, 2);
    let task = task(node, &step, 1, "CUDA_VISIBLE_DEVICES=7 GPU_REMAP_DEVICE=9");
    let mapping = gres_mapper::plan(node, &step, request(words)).and_then(|plan| plan.map(&task));
    match Outcome::new(request(words), &task.env, mapping) {
        Outcome::Fail(reason) => format!("fails: {reason}"),
        Outcome::Start(start) => start.warnings.join("\n") + &start.report.unwrap_or_default(),
    }
}

#[test]
fn strict_fails_a_task_for_any_warning_but_a_missing_card() {
    for (held, words, expected) in [
        ("1,3", "strict", ""),
        ("1,3", "off,strict,uuid", ""),
        (
            "1,3",
            "uuid",
            "GPUs are named by number, since the driver does not give",
        ),
        (
            "1,3",
            "uuid,strict",
            "fails: strict: GPUs are named by number",
        ),
        ("1,3", "nic,strict", "nic found no active port"),
        (
            "9",
            "repair",
            "GPUs were not remapped: the step holds GPU 9",
        ),
        ("9", "default=repair", "GPUs were not remapped"),
        ("9", "default=strict", "fails: the step holds GPU 9"),
    ] {
        let said = said(&Node::uniform(4), held, words);
        assert!(
            said.starts_with(expected) && said.is_empty() == expected.is_empty(),
            "{words}: {said}"
        );
    }
}

#[test]
fn verbose_names_each_gpu_and_each_change_once() {
    let node = examples::node("dgx-h100").unwrap();
    assert_eq!(
        said(&node, "1,5", "default=per-task,verbose"),
        "per-task: GPU 5 (minor 5, 0000:90:00.0, NUMA 1); CUDA_VISIBLE_DEVICES 7 -> 1; \
         GPU_DEVICE_ORDINAL unset -> 1; SLURM_STEP_GPUS unset -> 5; GPU_REMAP_DEVICE 9 -> 0"
    );
    assert!(said(&node, "", "verbose").starts_with("repair: no GPU"));
    assert_eq!(printable("a\u{1b}\u{202e}"), "a\\u{1b}\\u{202e}");
    assert_eq!(printable(&"x".repeat(500)).len(), 403);
}

#[test]
fn a_step_that_cannot_be_mapped_has_an_error_of_its_kind() {
    let kind = |node: &Node, held: &str, tasks: usize, words: &str| {
        gres_mapper::plan(node, &step(held, tasks), request(words))
            .err()
            .map(|error| error.kind())
    };
    let mut node = Node::uniform(200);
    assert_eq!(
        kind(&node, "0-127", 2, "per-task"),
        Some(ErrorKind::Unsupported)
    );
    assert_eq!(kind(&node, "0-126", 127, "by-rank"), None);
    assert_eq!(kind(&node, "0-127", 1, "per-task"), None);
    assert_eq!(kind(&node, "0", 0, "repair"), Some(ErrorKind::InvalidInput));
    node.gres[0] = Gres::new(Vec::new());
    node.gres[1].files = vec![DeviceFile::Nvidia(DeviceMinor(250))];
    node.gres[1].uuid = Some("GPU-1".to_owned());
    node.gres[2]
        .files
        .push(DeviceFile::Capability(DeviceMinor(1)));
    assert_eq!(kind(&node, "0", 1, "repair"), Some(ErrorKind::NodeMismatch));
    assert_eq!(kind(&node, "1", 1, "repair"), Some(ErrorKind::NodeMismatch));
    assert_eq!(
        kind(&node, "2", 1, "repair"),
        Some(ErrorKind::Configuration)
    );
    assert_eq!(kind(&node, "2", 1, "off"), None);

    node.gpus[199].vendor = Vendor::Amd;
    node.gres[199].files = vec![node.gpus[199].file()];
    assert_eq!(kind(&node, "5", 1, "repair"), None);
    node.constrained = false;
    assert_eq!(kind(&node, "5", 1, "repair"), Some(ErrorKind::Unsupported));
}

#[test]
fn one_process_can_place_the_tasks_for_the_others() {
    let node = examples::node("perlmutter").unwrap();
    let mut step = step("0,3", 2);
    step.cpus = vec!["0".parse().unwrap(), "63".parse().unwrap()];
    let placement =
        placement_of(&gres_mapper::plan(&node, &step, request("per-task")).unwrap()).cloned();
    step.cpus.clear();
    let plan = plan_with_placement(&node, &step, request("per-task"), placement).unwrap();
    assert_eq!(plan.task(0).unwrap().indices().to_string(), "3");
    assert_eq!(plan.task(1).unwrap().own(), Some(0));
    assert!(
        plan.task(2).is_err()
            && plan_with_placement(&node, &step, request("per-task"), None).is_err()
    );
    assert!(reaches_all(&plan, &node.files()) && !reaches_all(&plan, &node.files()[..1]));
}

#[test]
fn a_lifted_binding_is_made_up_for_from_the_steps_own_list() {
    let lists = "CUDA_VISIBLE_DEVICES=1,2,5,7 ROCR_VISIBLE_DEVICES=1,2,5,7 SLURM_STEP_GPUS=1,2,5,7 ZE_AFFINITY_MASK=0,1,2";
    for (mode, tasks, each, rank, has_rocm, expected) in [
        (
            Mode::ByRank,
            4,
            None,
            1,
            false,
            "CUDA_VISIBLE_DEVICES=1,2,5,7 APPTAINERENV_CUDA_VISIBLE_DEVICES",
        ),
        (
            Mode::PerTask,
            1,
            Some(1),
            0,
            false,
            "CUDA_VISIBLE_DEVICES=1,2,5,7",
        ),
        (
            Mode::PerTask,
            2,
            None,
            1,
            false,
            "SLURM_STEP_GPUS=5,7 APPTAINERENV_CUDA_VISIBLE_DEVICES=5,7",
        ),
        (
            Mode::PerTask,
            2,
            Some(1),
            1,
            false,
            "CUDA_VISIBLE_DEVICES=2 ZE_AFFINITY_MASK=0,1,2",
        ),
        (
            Mode::PerTask,
            2,
            Some(2),
            1,
            false,
            "CUDA_VISIBLE_DEVICES=5,7",
        ),
        (
            Mode::PerTask,
            2,
            Some(3),
            1,
            false,
            "CUDA_VISIBLE_DEVICES=5,7",
        ),
        (
            Mode::PerTask,
            8,
            Some(1),
            5,
            false,
            "CUDA_VISIBLE_DEVICES=5",
        ),
        (
            Mode::PerTask,
            2,
            None,
            1,
            true,
            "CUDA_VISIBLE_DEVICES=0,1 APPTAINERENV_ROCR_VISIBLE_DEVICES=5,7",
        ),
    ] {
        let mut step = step("1,2,5,7", tasks);
        step.gpus_per_task = each;
        step.env = env(lists);
        let mut env = env(lists);
        env.apply(&stand_in_for_binding(&step, mode, rank, &env, has_rocm));
        assert_has(&env, expected);
    }
}

#[test]
fn a_step_without_gpus_loses_those_that_it_could_open_only_if_the_user_asked() {
    for (vendor, constrained, kind, words, expected) in [
        (
            Vendor::Nvidia,
            false,
            StepKind::Tasks,
            "repair",
            "CUDA_VISIBLE_DEVICES= APPTAINERENV_CUDA_VISIBLE_DEVICES= ROCR_VISIBLE_DEVICES",
        ),
        (
            Vendor::Nvidia,
            false,
            StepKind::Launcher,
            "repair",
            "CUDA_VISIBLE_DEVICES= APPTAINERENV_CUDA_VISIBLE_DEVICES",
        ),
        (
            Vendor::Nvidia,
            false,
            StepKind::Tasks,
            "default=repair",
            "CUDA_VISIBLE_DEVICES",
        ),
        (
            Vendor::Nvidia,
            true,
            StepKind::Tasks,
            "repair",
            "CUDA_VISIBLE_DEVICES",
        ),
        (
            Vendor::Intel,
            false,
            StepKind::Tasks,
            "by-rank",
            "ZE_AFFINITY_MASK=4",
        ),
    ] {
        let mut node = node_of(vendor, 4);
        node.constrained = constrained;
        let mut step = step("", 2);
        step.kind = kind;
        assert_has(
            &mapped(&node, &step, words, &task(&node, &step, 0, "")),
            expected,
        );
    }
}
