//! Variables that the user or another plugin has set, and devices that limit what a mode can do.

use gres_mapper::{Vendor, examples};

use crate::harness::Srun;
use crate::nodes::{crossed, intel, mig, unconstrained};

#[test]
fn a_users_choice_of_some_gpus_stays_and_the_tasks_are_not_placed() {
    let node = examples::node("lumi-g").unwrap();
    assert_eq!(node.gpus[0].vendor, Vendor::Amd);
    let srun = Srun::on(node, "1,2,3,7");
    for list in ["1", "1,0", "", "9"] {
        let srun = srun.with_env(&format!("HIP_VISIBLE_DEVICES={list}"));
        let ended = srun.run("-n2 --gpu-bind=none", "by-rank,torch,strict");
        assert_eq!(ended.values("HIP_VISIBLE_DEVICES"), [list; 2]);
        assert_eq!(ended.values("ROCR_VISIBLE_DEVICES"), ["0,1,2,3"; 2]);
        assert_eq!(
            ended.values("LOCAL_RANK")[1],
            if list == "1,0" { "1" } else { "0" }
        );
        ended.assert_warns_once("HIP_VISIBLE_DEVICES chooses");
        let bound = srun.run("-n2 --gpus-per-task=2", "per-task");
        assert_eq!(bound.tasks[0].open.len(), 2);
    }
    // A list of all its GPUs is no choice, and PyTorch refuses one that is longer than ROCm's.
    let all = srun.with_env("HIP_VISIBLE_DEVICES=0,1,2,3");
    assert_eq!(
        all.run("-n2", "per-task,strict")
            .values("HIP_VISIBLE_DEVICES"),
        ["0,1"; 2]
    );
    let one = srun.with_env("HIP_VISIBLE_DEVICES=0");
    assert_eq!(
        one.run("-n4 --gpus-per-task=1", "by-rank")
            .values("HIP_VISIBLE_DEVICES"),
        ["0,1,2,3"; 4]
    );
}

#[test]
fn only_the_flag_writes_a_variable_that_gres_conf_turns_off() {
    let mut srun = Srun::on(unconstrained(), "4,5");
    srun.node.selectors.clear();
    for (variables, by_flag) in [
        ("", "4,5"),
        ("CUDA_VISIBLE_DEVICES=0", "4,5"),
        ("CUDA_VISIBLE_DEVICES=5,9", "4,5"),
        ("CUDA_VISIBLE_DEVICES=5", "5"),
    ] {
        let srun = srun.with_env(variables);
        assert_eq!(
            srun.run("-n1", "repair").values("CUDA_VISIBLE_DEVICES"),
            [by_flag]
        );
        let flags = "-n2 --gpus-per-task=1";
        assert_eq!(
            srun.run(flags, "default=repair").uses,
            srun.run(flags, "off").uses
        );
    }
}

#[test]
fn by_rank_leaves_each_bound_task_its_own_mig_instance() {
    let srun = Srun::on(mig(), "1,3");
    let ended = srun.run("-n2 --gpus-per-task=1", "by-rank,torch");
    assert_eq!(ended.uses, [[1], [3]]);
    assert_eq!(
        [ended.values("RANK"), ended.values("LOCAL_RANK")],
        [["0", "1"], ["0", "0"]]
    );
    ended.assert_warns_once("each task sees only its own");
    assert_eq!(srun.run("-n2", "by-rank").uses, [[1, 3]; 2]);
}

#[test]
fn by_rank_does_not_put_two_tasks_on_the_tiles_of_one_card() {
    let masks = |env: &str, flags: &str| {
        let ended = Srun::on(intel(), "0,4").with_env(env).run(flags, "by-rank");
        ended.values("ZE_AFFINITY_MASK").join(" ")
    };
    let crossed = "-n2 --gpus-per-task=1 --cpu-bind=map_cpu:100,0";
    assert_eq!(masks("", "-n2 --gpus-per-task=1"), "0,1 2,3");
    assert_eq!(masks("", crossed), "2,3 0,1");
    assert_eq!(
        masks("ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE", crossed),
        "0,1 0,1"
    );
}

#[test]
fn what_another_plugin_gave_the_task_is_not_the_users() {
    let mut srun = Srun::on(crossed(), "1,2");
    srun.meddle = |task| {
        task.env.set("LOCAL_RANK", Some(&task.rank.to_string()));
        task.env.set(
            "MASTER_ADDR",
            task.env.clone().get("MASTER_ADDR").or(Some("image")),
        );
        true
    };
    assert_eq!(srun.run("-n2", "per-task").values("LOCAL_RANK"), ["0"; 2]);
    assert_eq!(
        srun.run("-n2", "default=repair").values("LOCAL_RANK"),
        ["0", "1"]
    );
    assert_eq!(srun.run("-n2", "torch").values("MASTER_ADDR"), ["n1"; 2]);
    assert_eq!(
        srun.with_env("MASTER_ADDR=mine")
            .run("-n2", "torch")
            .values("MASTER_ADDR"),
        ["mine"; 2]
    );
}

#[test]
fn a_step_without_gpus_is_left_alone_and_no_file_is_read_for_it() {
    let mut srun = Srun::on(unconstrained(), "");
    assert_eq!(srun.run("-n2", "by-rank,strict").uses, [[0; 0]; 2]);
    srun.is_readable = false;
    let ended = srun.run("-n2", "default=repair");
    assert_eq!(ended.tasks, srun.run("-n2", "default=off").tasks);
    assert_eq!(ended.uses[0].len(), 8);
}
