//! A word means one thing, whoever asked. A site's default differs only in what it leaves alone.

use gres_mapper::slurm::SiteArgument;
use gres_mapper::{Vendor, examples};

use crate::harness::Srun;
use crate::nodes::{crossed, intel, mig, unconstrained};

#[test]
fn the_flag_and_a_default_give_the_same_tasks() {
    let amd = examples::node("lumi-g").unwrap();
    for node in [crossed(), unconstrained(), mig(), intel(), amd] {
        for variables in [
            "",
            "HIP_VISIBLE_DEVICES=1",
            "HIP_VISIBLE_DEVICES=0,1,2,3 RANK=9",
        ] {
            let srun = Srun::on(node.clone(), "1,2,3,5").with_env(variables);
            for flags in [
                "-n1",
                "-n4",
                "-n3 --gpu-bind=none",
                "-n2 --gpus-per-task=2",
                "-n4 --ntasks-per-gpu=1",
            ] {
                for words in ["repair", "auto", "auto,cpus,nic", "uuid"] {
                    let by_default = srun.run(flags, &format!("default={words}"));
                    assert_eq!(
                        by_default.tasks,
                        srun.run(flags, words).tasks,
                        "{flags} {words} {variables}"
                    );
                }
            }
        }
    }
}

#[test]
fn words_that_would_break_working_jobs_are_no_default() {
    for words in ["by-rank", "per-task,cpus", "torch", "auto,local-rank"] {
        let error = SiteArgument::parse(&format!("default={words}"))
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("use default=repair or default=auto")
                && error.contains("SLURM_GPU_REMAP=")
        );
    }
    for words in ["repair", "auto,cpus,nic", "audit", "off", "strict"] {
        assert!(SiteArgument::parse(&format!("default={words}")).is_ok());
    }
}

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
        for words in ["default=repair", "default=auto"] {
            let flags = "-n2 --gpus-per-task=1";
            assert_eq!(srun.run(flags, words).uses, srun.run(flags, "off").uses);
        }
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
    ended.assert_warns_once("each sees only its own");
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
    let ended = srun.run("-n2", "default=auto,strict");
    assert_eq!(ended.tasks, srun.run("-n2", "default=off").tasks);
    assert_eq!(ended.uses[0].len(), 8);
}
