//! Which variables a mapping writes, and which it must leave to Slurm, the user and the task's script.

use crate::fixtures::uniform;
use gres_mapper::{DeviceFile, DeviceMinor, Gres, Node, Selector, StepKind, Vendor};

use crate::fixtures::{assert_has, env, mapped, node_of, step, task, two_models, warnings};

const AMD_PAIR: &str = "ROCR_VISIBLE_DEVICES=0,1 CUDA_VISIBLE_DEVICES=0,1 SLURM_STEP_GPUS=1,3";
const PAIR: &str = "CUDA_VISIBLE_DEVICES=0,1 SLURM_STEP_GPUS=1,3";

/// Maps the second of two tasks on GPUs 1 and 3, for each row of words, variables and what it then has.
#[track_caller]
fn check(node: &Node, from_slurm: &str, rows: &[(&str, &str, &str)]) {
    let mut step = step("1,3", 2);
    for (words, variables, expected) in rows {
        step.env = env(&format!("{variables} {from_slurm}"));
        println!("{words} with {variables}");
        assert_has(
            &mapped(
                node,
                &step,
                words,
                &task(node, &step, 1, &format!("{variables} {from_slurm}")),
            ),
            expected,
        );
    }
}

#[test]
fn hips_variable_is_never_added_and_a_choice_in_it_stays() {
    let users = "HIP_VISIBLE_DEVICES=1";
    let rows = [
        ("repair", "", "HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES=0,1"),
        (
            "per-task",
            "",
            "HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES=1 CUDA_VISIBLE_DEVICES=0",
        ),
        ("repair", users, "HIP_VISIBLE_DEVICES=1"),
        (
            "per-task",
            users,
            "HIP_VISIBLE_DEVICES=1 ROCR_VISIBLE_DEVICES=0,1",
        ),
        (
            "per-task",
            "HIP_VISIBLE_DEVICES=0,1",
            "HIP_VISIBLE_DEVICES=0 ROCR_VISIBLE_DEVICES=1",
        ),
        (
            "repair",
            users,
            "HIP_VISIBLE_DEVICES=1 ROCR_VISIBLE_DEVICES=0,1 GPU_REMAP_PCI_IDS",
        ),
        (
            "auto",
            users,
            "HIP_VISIBLE_DEVICES=1 ROCR_VISIBLE_DEVICES=0,1",
        ),
    ];
    check(&node_of(Vendor::Amd, 4), AMD_PAIR, &rows);
}

#[test]
fn where_slurm_selects_amd_gpus_by_cudas_variable_no_other_is_put_above_it() {
    let mut node = node_of(Vendor::Amd, 4);
    node.selectors = vec![Selector::Cuda];
    check(
        &node,
        PAIR,
        &[(
            "per-task",
            "",
            "CUDA_VISIBLE_DEVICES=1 ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES",
        )],
    );
}

#[test]
fn a_container_gets_the_file_and_the_names_of_what_the_mapping_added() {
    let (node, mut step) = (uniform(4), step("1,3", 2));
    let file = "APPTAINER_ENV_FILE SINGULARITY_ENV_FILE=/file APPTAINERENV_CUDA_VISIBLE_DEVICES";
    let none = "SINGULARITY_ENV_FILE GPU_REMAP_CONTAINER APPTAINERENV_CUDA_VISIBLE_DEVICES";
    for (kind, words, variables, expected) in [
        (
            StepKind::Tasks,
            "repair",
            "RANK=3",
            &*format!("{file} GPU_REMAP_CONTAINER"),
        ),
        (
            StepKind::Tasks,
            "per-task",
            "SLURM_JOB_NUM_NODES=2",
            &format!("{file} GPU_REMAP_CONTAINER=GPU_REMAP_DEVICE"),
        ),
        (
            StepKind::Tasks,
            "local-rank",
            "",
            "GPU_REMAP_CONTAINER=LOCAL_RANK",
        ),
        (
            StepKind::Tasks,
            "per-task",
            "APPTAINER_ENV_FILE=/mine",
            none,
        ),
        (StepKind::Launcher, "repair", "SLURM_JOB_NUM_NODES=1", file),
        (StepKind::Launcher, "repair", "SLURM_JOB_NUM_NODES=2", none),
    ] {
        step.kind = kind;
        let mut task = task(&node, &step, 1, variables);
        task.env_file = Some("/file".to_owned());
        assert_has(&mapped(&node, &step, words, &task), expected);
    }
}

#[test]
fn repair_keeps_the_order_of_two_models() {
    let (node, step) = (two_models(), step("0-3", 2));
    let task = task(
        &node,
        &step,
        1,
        "CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_STEP_GPUS=0,1,2,3",
    );
    for (words, expected) in [
        (
            "repair",
            "CUDA_DEVICE_ORDER GPU_REMAP_PCI_IDS CUDA_VISIBLE_DEVICES=0,1,2,3",
        ),
        ("repair", "CUDA_DEVICE_ORDER"),
        ("repair,nic", "CUDA_DEVICE_ORDER"),
        ("by-rank", "CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        (
            "per-task",
            "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=2,3",
        ),
    ] {
        assert_has(&mapped(&node, &step, words, &task), expected);
    }
}

#[test]
fn beside_a_display_gpu_of_another_model_repair_acts_only_if_slurm_lost_a_gpu() {
    let mut node = uniform(5);
    node.gpus[0].model = "T400".to_owned();
    node.gres.remove(0);
    let lost_one = "SLURMD_TRES_BIND=gres/gpu:none CUDA_VISIBLE_DEVICES=1 SLURM_STEP_GPUS=3";
    let rows = [
        ("repair", PAIR, "CUDA_VISIBLE_DEVICES=0,1 CUDA_DEVICE_ORDER"),
        (
            "repair",
            lost_one,
            "CUDA_VISIBLE_DEVICES=1,2 CUDA_DEVICE_ORDER=PCI_BUS_ID",
        ),
        ("repair", PAIR, "CUDA_VISIBLE_DEVICES=0,1 CUDA_DEVICE_ORDER"),
    ];
    check(&node, "", &rows);
    let step = step("1,3", 2);
    let said = |words| warnings(&node, &step, words, &task(&node, &step, 0, PAIR));
    assert!(said("repair").ends_with("add the option uuid"));
}

#[test]
fn a_variable_that_slurm_does_not_set_is_added_only_where_the_task_needs_it() {
    let mut node = uniform(4);
    node.selectors.clear();
    let users = "CUDA_VISIBLE_DEVICES=1";
    let rows = [
        ("per-task", "", "CUDA_VISIBLE_DEVICES=1"),
        ("repair", users, "CUDA_VISIBLE_DEVICES=1"),
        (
            "repair",
            "CUDA_VISIBLE_DEVICES=1,3",
            "CUDA_VISIBLE_DEVICES=0,1",
        ),
    ];
    check(&node, "SLURM_STEP_GPUS=1,3", &rows);
    node.constrained = false;
    check(&node, "", &[("repair", "", "CUDA_VISIBLE_DEVICES=1,3")]);
}

#[test]
fn uuids_stay_in_slurms_order() {
    let mut node = uniform(4);
    node.gres.reverse();
    for (at, gpu) in node.gpus.iter_mut().enumerate() {
        gpu.uuid = Some(format!("GPU-{at}"));
        node.gres[3 - at].uuid = gpu.uuid.clone();
    }
    check(
        &node,
        "CUDA_VISIBLE_DEVICES=GPU-2,GPU-0",
        &[("repair", "", "CUDA_VISIBLE_DEVICES=GPU-2,GPU-0")],
    );
}

#[test]
fn two_mig_instances_of_one_gpu_are_told_apart() {
    let mut node = uniform(1);
    let instance = |number: u32| {
        let mut gres = Gres::new(vec![
            DeviceFile::Nvidia(DeviceMinor(0)),
            DeviceFile::Capability(DeviceMinor(number)),
        ]);
        gres.uuid = Some(format!("MIG-{number}"));
        gres
    };
    node.gres = (0..4).map(instance).collect();
    let rows = [
        ("per-task", "", "CUDA_VISIBLE_DEVICES=MIG-3"),
        ("repair", "", "CUDA_VISIBLE_DEVICES=MIG-1,MIG-3"),
    ];
    check(&node, "", &rows);
}

#[test]
fn a_render_node_that_the_user_cannot_open_does_not_cost_the_nvidia_gpu_beside_it() {
    let (mut node, step) = (uniform(2), step("0,1", 2));
    let task = task(&node, &step, 0, "");
    for (minor, gres) in (128..).zip(&mut node.gres) {
        gres.files.push(DeviceFile::Render(DeviceMinor(minor)));
    }
    assert_eq!(
        gres_mapper::slurm::verify_own_are_open(&step, &node, &task.open),
        Ok(())
    );
    assert_eq!(
        gres_mapper::slurm::verify_others_are_closed(&step, &node, &task.open),
        Ok(())
    );
    assert_has(
        &mapped(&node, &step, "repair", &task),
        "CUDA_VISIBLE_DEVICES=0,1",
    );
}

#[test]
fn tasks_that_get_fewer_gpus_than_they_asked_for_are_told() {
    let (node, mut step) = (uniform(4), step("0,1", 2));
    step.options.gpus_per_task = Some(2);
    assert!(
        warnings(&node, &step, "per-task", &task(&node, &step, 0, ""))
            .contains("some tasks get fewer")
    );
    assert_eq!(
        warnings(&node, &step, "repair", &task(&node, &step, 0, "")),
        ""
    );

    step.gpus = "0-3".parse().unwrap();
    let mut confined = task(&node, &step, 0, "SLURMD_TRES_BIND=gres/gpu:per_task:1");
    confined.open.truncate(1);
    assert!(
        warnings(&node, &step, "repair", &confined).ends_with("gives 1; add --gpu-bind=per_task:2")
    );
    step.kind = StepKind::Launcher;
    assert_eq!(warnings(&node, &step, "repair", &confined), "");
}
