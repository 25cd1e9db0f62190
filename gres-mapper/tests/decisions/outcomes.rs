//! Whether a task starts, what it is told, and which steps cannot be mapped.

use crate::fixtures::{unbound_task, uniform};
use gres_mapper::mapping::Outcome;
use gres_mapper::stock::Simulation;
use gres_mapper::text::printable;
use gres_mapper::{DeviceFile, DeviceMinor, ErrorKind, Gres, Node, StepKind, Vendor, examples};

use crate::fixtures::{assert_has, launched, mapped, node_of, request, step, task};

/// What the first task of two on `held` is told, after "fails: " if it does not start.
fn said(node: &Node, held: &str, words: &str) -> String {
    match launched(node, step(held, 2), words).remove(0).1 {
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
        ("9", "repair", "GPUs were not remapped: the step has GPU 9"),
        ("9", "strict", "fails: the step has GPU 9"),
    ] {
        let said = said(&uniform(4), held, words);
        assert!(
            said.starts_with(expected) && said.is_empty() == expected.is_empty(),
            "{words}: {said}"
        );
    }
}

#[test]
fn verbose_names_the_tasks_gpu() {
    let node = examples::node("dgx-h100").unwrap();
    assert_eq!(
        said(&node, "5,6", "per-task,verbose"),
        "per-task: GPU 5 (0000:90:00.0); sees 5"
    );
    assert!(said(&node, "", "verbose").starts_with("repair: no GPU"));
    assert_eq!(
        [9, 8, 4].map(|most| gres_mapper::text::shortened("0-3,10,12", most)),
        ["0-3,10,12", "0-3,...", "0..."]
    );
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
    let mut node = uniform(200);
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
fn a_rank_beyond_the_step_is_refused() {
    let (node, step) = (uniform(2), step("0,1", 2));
    let plan = gres_mapper::plan(&node, &step, request("per-task")).unwrap();
    assert_eq!(
        plan.map(&unbound_task(&node, &step, 1)).unwrap().own(),
        Some(0)
    );
    assert!(plan.map(&unbound_task(&node, &step, 2)).is_err());
}

#[test]
fn on_an_amd_node_that_cannot_be_read_only_rocms_variable_selects() {
    let mut node = node_of(Vendor::Amd, 8);
    node.constrained = false;
    let mut simulation = Simulation::new(
        &node,
        step("1,2,5,7", 2),
        Some(Default::default()),
        Default::default(),
    );
    simulation.is_readable = false;
    let tasks = simulation
        .launch(gres_mapper::Action::Map(request("per-task")))
        .unwrap()
        .tasks;
    assert_has(
        &tasks[1].0.env,
        "ROCR_VISIBLE_DEVICES=5,7 CUDA_VISIBLE_DEVICES SLURM_STEP_GPUS=5,7",
    );
}

#[test]
fn a_step_without_gpus_loses_those_that_it_could_open_only_if_the_user_asked() {
    for (vendor, constrained, kind, words, expected) in [
        (
            Vendor::Nvidia,
            false,
            StepKind::Tasks,
            "repair",
            "CUDA_VISIBLE_DEVICES= ROCR_VISIBLE_DEVICES",
        ),
        (
            Vendor::Nvidia,
            false,
            StepKind::Launcher,
            "repair",
            "CUDA_VISIBLE_DEVICES=",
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
            "ZE_AFFINITY_MASK",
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
