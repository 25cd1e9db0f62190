//! Which GPUs `show` and `doctor` expect a task to have.

use gres_mapper::inference::{NodeView, Process, are_distributed};
use gres_mapper::text::listed;

use crate::inference::{here, process};

/// The minors, with `!` after one that Slurm's number does not select.
fn expected_list(process: &Process, here: &NodeView) -> Option<String> {
    let expected = process.expected(here).unwrap()?;
    Some(listed(expected.iter().map(|one| {
        format!(
            "{}{}",
            one.device.gpu.unwrap().minor,
            if one.is_misnumbered { "!" } else { "" }
        )
    })))
}

#[test]
fn without_constrain_devices_it_is_still_the_device_that_slurm_allocated() {
    let task = process(
        0,
        false,
        "SLURM_GPUS_ON_NODE=1 SLURM_STEP_GPUS=0 CUDA_VISIBLE_DEVICES=0",
    );
    let mut here = here("");
    assert_eq!(expected_list(&task, &here).unwrap(), "0");
    here.node.gres.remove(0);
    assert_eq!(expected_list(&task, &here).unwrap(), "1!");
}

#[test]
fn without_slurms_files_it_is_what_the_cgroup_or_a_mapping_proves() {
    let mapped = "GPU_REMAP_STATE=per-task/2,5/2,5/5//n1.1.0..50";
    for (open, variables, expected) in [
        ("1,6", "SLURM_GPUS_ON_NODE=2".to_owned(), Some("1,6")),
        (
            "6",
            "SLURM_GPUS_ON_NODE=2 SLURMD_TRES_BIND=gres/gpu:per_task:1".into(),
            Some("6"),
        ),
        (
            "1,6",
            "SLURM_GPUS_ON_NODE=2 SLURMD_TRES_BIND=gres/gpu:per_task:1".into(),
            None,
        ),
        ("", "SLURM_GPUS_ON_NODE=2".into(), None),
        (
            "",
            format!("SLURM_GPUS_ON_NODE=2 {mapped} GPU_REMAP_PCI_IDS=0000:07:00.0"),
            Some("6"),
        ),
        ("1,6", format!("SLURM_GPUS_ON_NODE=2 {mapped}"), None),
    ] {
        let here = NodeView {
            has_slurm_files: false,
            ..here(open)
        };
        assert_eq!(
            expected_list(&process(0, false, &variables), &here).as_deref(),
            expected,
            "{variables}"
        );
    }
}

#[test]
fn a_list_that_slurm_would_not_write_is_the_scripts() {
    for (list, told, is_changed) in [
        ("1,2,3", "2,3,7", false),
        ("2,3,7", "2,3,7", true),
        ("0", "2,3,7", true),
        ("0,1,4", "2,3,7", true),
        ("", "2", true),
    ] {
        let task = process(
            0,
            false,
            &format!("SLURM_GPUS_ON_NODE=4 SLURM_STEP_GPUS={told} CUDA_VISIBLE_DEVICES={list}"),
        );
        assert_eq!(
            task.changed_selectors(&here("1-3,7")).len(),
            usize::from(is_changed),
            "{list}"
        );
    }
}

#[test]
fn tasks_have_shared_out_their_gpus_if_they_double_up_no_more_than_they_must() {
    for (seen, count, expected) in [
        ("1 0", 2, true),
        ("0 2", 4, true),
        ("01 23", 4, true),
        ("0 1 0", 2, true),
        ("0 0", 2, false),
        ("123 123 123 123", 4, false),
        ("0 0 0 1", 2, false),
        ("0 0 1 1", 3, false),
        ("0 ", 2, false),
    ] {
        let lists: Vec<Vec<char>> = seen.split(' ').map(|gpus| gpus.chars().collect()).collect();
        assert_eq!(
            are_distributed(&lists, lists.len(), count),
            expected,
            "{seen}"
        );
    }
    // Of four tasks, two are late.
    assert!(
        are_distributed(&[vec![0], vec![1]], 4, 4) && are_distributed(&[vec![0], vec![0]], 4, 2)
    );
    assert!(!are_distributed(&[vec![0], vec![0]], 4, 4));
}

#[test]
fn a_task_is_told_how_near_it_is_to_the_gpu_at_its_rank() {
    let mut here = here("0,4");
    here.node = gres_mapper::examples::node("dgx-h100").unwrap();
    here.cpus.own = "0-3".parse().unwrap();
    let nearness = |rank| {
        let variables = "SLURM_GPUS_ON_NODE=2 SLURM_STEP_GPUS=0,4 CUDA_VISIBLE_DEVICES=0,1";
        process(rank, false, variables).own_gpus(&here).1.unwrap()
    };
    assert!(nearness(0).is_near() && nearness(0).remedy().is_none());
    assert_eq!(nearness(1).remedy(), Some("use --gpu-remap=per-task,cpus"));
}
