//! `by-rank` and `per-task` give each task the GPU and the card nearest its CPUs.

use crate::harness::Srun;
use crate::nodes::{crossed, unconstrained};

const CROSSED: &str = "-n4 --gpus-per-task=1 --cpu-bind=map_cpu:0,1,1,0";

fn srun() -> Srun {
    Srun::on(crossed(), "1,2,5,7")
}

#[test]
fn more_tasks_than_gpus_fewer_and_unbound_ones() {
    for (flags, mode, expected) in [
        (CROSSED, "per-task", "[[5], [1], [2], [7]]"),
        (
            "-n6 --cpu-bind=map_cpu:0,0,0,1,1,1",
            "per-task",
            "[[5], [5], [7], [1], [1], [2]]",
        ),
        (
            "-n8 --ntasks-per-gpu=2 --cpu-bind=map_cpu:1,0",
            "per-task",
            "[[1], [5], [1], [5], [2], [7], [2], [7]]",
        ),
        (
            "-n2 --gpus-per-task=2 --cpu-bind=map_cpu:0,1",
            "per-task",
            "[[5, 7], [1, 2]]",
        ),
        (
            "-n2 --gpus-per-task=2 --cpu-bind=map_cpu:0,1",
            "by-rank",
            "[[5, 7, 1, 2], [5, 7, 1, 2]]",
        ),
        (
            "-n3 --cpu-bind=map_cpu:0,1,1",
            "per-task",
            "[[5, 7], [1], [2]]",
        ),
        ("-n4 --cpu-bind=none", "per-task", "[[1], [2], [5], [7]]"),
        ("-n4 --gpu-bind=closest", "per-task", "[[1], [2], [5], [7]]"),
    ] {
        let ended = srun().run(flags, &format!("{mode},strict"));
        assert_eq!(format!("{:?}", ended.uses), expected, "{flags}");
        assert!(ended.tasks.iter().all(|task| task.open.len() == 4));
    }
    assert_eq!(
        srun().run("-n6 --cpu-bind=map_cpu:0,1", "by-rank").uses,
        [[5, 1, 7, 2]; 6]
    );
}

#[test]
fn a_typed_binding_is_lifted_and_only_a_list_names_gpus() {
    let all = "[[5, 1, 2, 7], [5, 1, 2, 7], [5, 1, 2, 7], [5, 1, 2, 7]]";
    let sharing = "--gres-flags=allow-task-sharing";
    for (flags, mode, expected) in [
        ("-n4 --gpu-bind=single:1", "by-rank", all),
        (
            "-n4 --gpu-bind=per_task:1",
            "per-task",
            "[[5], [1], [2], [7]]",
        ),
        (
            "-n4 --gpu-bind=map_gpu:3,2,1,0",
            "per-task",
            "[[7], [5], [2], [1]]",
        ),
        (
            "-n2 --gpu-bind=map_gpu:3,0",
            "by-rank",
            "[[7, 1, 2, 5], [7, 1, 2, 5]]",
        ),
        (
            "-n2 --gpu-bind=mask_gpu:0xf,0x1",
            "per-task",
            "[[1, 2, 5, 7], [1]]",
        ),
        (
            "-n2 --gpu-bind=mask_gpu:0xc,0x3",
            "by-rank",
            "[[5, 7, 1, 2], [5, 7, 1, 2]]",
        ),
    ] {
        for more in ["", sharing] {
            let ended = srun().run(
                &format!("{flags} {more} --cpu-bind=map_cpu:0,1,1,0"),
                &format!("{mode},strict"),
            );
            assert_eq!(format!("{:?}", ended.uses), expected, "{flags} {more}");
            assert!(ended.tasks.iter().all(|task| task.open.len() == 4));
        }
    }
    let named = srun().run("-n2 --gpu-bind=map_gpu:3,0", "per-task,cpus,strict");
    assert_eq!(
        [0, 1].map(|rank| named.tasks[rank].cpus.to_string()),
        ["0", "1"]
    );
    let by_index =
        Srun::on(unconstrained(), "1,2,5,7").run("-n2 --gpu-bind=map_gpu:7,2", "per-task,strict");
    assert_eq!(by_index.uses, [[7], [2]]);
}

#[test]
fn where_by_rank_cannot_hold_each_task_keeps_its_own_gpus_and_gets_its_rank() {
    let mut unchecked = srun();
    unchecked.slurm = "99.05";
    for (srun, flags, said) in [
        (srun(), "-n4 --gpu-bind=map_gpu:0,0,1,1", "the same GPU"),
        (
            unchecked.clone(),
            "-n4 --gpus-per-task=1",
            "not checked against Slurm 99.05",
        ),
        (unchecked, "-n4 --gpu-bind=mask_gpu:0xf,0x1", "confined"),
    ] {
        let ended = srun.run(flags, "by-rank,torch");
        assert_eq!(ended.uses, srun.run(flags, "repair").uses);
        assert_eq!(ended.values("RANK"), ["0", "1", "2", "3"]);
        ended.assert_warns_once(said);
        assert!(srun.run(flags, "by-rank,strict").tasks.is_empty());
    }
}

#[test]
fn a_lone_task_keeps_all_its_gpus_unless_a_list_names_its_own() {
    let mut srun = srun();
    srun.slurm = "26.05";
    assert_eq!(
        srun.run("-n1 --gpus-per-task=1", "per-task").uses,
        [[1, 2, 5, 7]]
    );
    assert_eq!(srun.run("-n1 --gpu-bind=map_gpu:2", "per-task").uses, [[5]]);
    assert_eq!(srun.run("-n1 --gpus-per-task=1", "auto").uses, [[1]]);
}

#[test]
fn nic_keeps_the_users_value_and_passes_over_cards_that_are_down() {
    let mut srun = srun().with_env("UCX_NET_DEVICES=mine");
    srun.node.ports[2].active = false;
    let ended = srun.run(CROSSED, "per-task,nic");
    assert_eq!(ended.values("UCX_NET_DEVICES"), ["mine"; 4]);
    assert_eq!(
        ended.values("MV2_IBA_HCA"),
        ["mlx5_3", "mlx5_0", "mlx5_1", "mlx5_3"]
    );
}

#[test]
fn a_task_gets_the_cards_of_all_its_gpus_and_without_a_card_nothing() {
    let ended = srun().run("-n2 --cpu-bind=map_cpu:0,1", "per-task,nic");
    assert_eq!(
        ended.values("UCX_NET_DEVICES"),
        ["mlx5_2:1,mlx5_3:1", "mlx5_0:1,mlx5_1:1"]
    );
    let mut bare = srun();
    bare.node.ports.clear();
    let ended = bare.run("-n2", "per-task,nic,strict");
    assert_eq!(ended.values("UCX_NET_DEVICES"), ["unset"; 2]);
    ended.assert_warns_once("no active port");
}

#[test]
fn cpus_moves_tasks_unless_the_user_listed_theirs() {
    let cpus = |flags: &str, words: &str| {
        let ended = srun().run(flags, words);
        let cpus = ended.tasks.iter().map(|task| task.cpus.to_string());
        cpus.collect::<Vec<_>>().join(" ")
    };
    assert_eq!(cpus("-n2", "per-task,cpus,strict"), "1 0");
    assert_eq!(cpus("-n2 --cpu-bind=none", "per-task,cpus,strict"), "1 0");
    assert_eq!(cpus("-n2 --cpu-bind=map_cpu:0,1", "per-task,cpus"), "0 1");
    assert_eq!(cpus("-n1", "per-task,cpus,strict"), "0-1");
}
