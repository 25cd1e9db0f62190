//! `repair` gives each task the GPUs that its Slurm flags asked for.

use gres_mapper::slurm::log::Entry;

use crate::harness::{Srun, gres};
use crate::nodes::{crossed, unconstrained};

const REPORTED: &str = "-n4 --gpus-per-task=1 --gpu-bind=none";

fn scattered() -> Srun {
    Srun::on(crossed(), "1,2,3,7")
}

#[test]
fn every_way_of_asking() {
    let all = "[[1, 2, 3, 7], [1, 2, 3, 7]]";
    let each = "[[1], [2], [3], [7]]";
    let pairs = "[[1, 2], [3, 7]]";
    for (flags, expected) in [
        ("-n2", all),
        ("-n2 --gpu-bind=none", all),
        ("-n2 --gpu-bind=verbose,none", all),
        ("-n1 --gpus-per-task=4", "[[1, 2, 3, 7]]"),
        ("-n4 --gpus-per-task=1", each),
        ("-n2 --gpus-per-task=2", pairs),
        (
            "-n8 --ntasks-per-gpu=2",
            "[[1], [1], [2], [2], [3], [3], [7], [7]]",
        ),
        ("-n2 --gpu-bind=per_task:2", pairs),
        ("-n4 --gpu-bind=single:1", each),
        ("-n2 --gpu-bind=closest", all),
        ("-n2 --gpu-bind=map_gpu:3,0", "[[1], [7]]"),
        ("-n2 --gpu-bind=mask_gpu:0x9,0x6", "[[1, 7], [2, 3]]"),
        (
            "-n4 --gpus-per-task=1 --gres-flags=allow-task-sharing",
            each,
        ),
        (
            "-n2 --gpus-per-task=2 --gres-flags=allow-task-sharing",
            pairs,
        ),
    ] {
        let ended = scattered().run(flags, "strict");
        assert_eq!(format!("{:?}", ended.sorted_uses()), expected, "{flags}");
        for (uses, listed) in ended.uses.iter().zip(ended.values("SLURM_STEP_GPUS")) {
            assert_eq!(format!("{uses:?}").replace(' ', ""), format!("[{listed}]"));
        }
    }
}

#[test]
fn slurms_choice_stays_where_it_is_right() {
    for flags in [
        "-n4 --gpus-per-task=1",
        "-n4 --gpu-bind=map_gpu:2,0,3,1",
        "-n6 --gpu-bind=single:2",
    ] {
        assert_eq!(
            scattered().run(flags, "repair").uses,
            scattered().run(flags, "off").uses
        );
    }
}

#[test]
fn a_lone_task_a_batch_script_and_a_launchers_daemon_keep_all_their_gpus() {
    let mut batch = scattered();
    batch.is_job = true;
    for mode in ["repair", "by-rank", "per-task"] {
        assert_eq!(
            scattered().run("-n1 --gpu-bind=none", mode).uses,
            [[1, 2, 3, 7]]
        );
        let words = format!("{mode},local-rank,uuid");
        for ended in [
            batch.run("-n1 --gpus-per-task=1", &words),
            scattered().run("-n1 --external-launcher", &words),
        ] {
            assert_eq!(ended.values("CUDA_VISIBLE_DEVICES"), ["0,1,2,3"]);
            assert_eq!(
                [ended.values("LOCAL_RANK"), ended.values("GPU_REMAP_DEVICE")],
                [["unset"]; 2]
            );
        }
    }
}

#[test]
fn sharing_on_an_unconstrained_node_stays_off_other_jobs_gpus() {
    let srun = Srun::on(unconstrained(), "4-7");
    let flags = "-n4 --gpus-per-task=1 --gres-flags=allow-task-sharing";
    assert_eq!(srun.run(flags, "off").sorted_uses(), [[0], [1], [2], [3]]);
    assert_eq!(
        srun.run(flags, "repair").sorted_uses(),
        [[4], [5], [6], [7]]
    );
}

#[test]
fn closest_is_worked_out_anew_under_sharing() {
    let mut node = crossed();
    for (gres, gpu) in node.gres.iter_mut().zip(&node.gpus) {
        gres.cpus = gpu.locality.cpus.clone();
    }
    let flags = "-n2 --gpu-bind=closest --gres-flags=allow-task-sharing --cpu-bind=map_cpu:0,1";
    assert_eq!(
        Srun::on(node, "1,2,3,5,6").run(flags, "strict").uses,
        [vec![5, 6], vec![1, 2, 3]]
    );
}

#[test]
fn uuid_and_the_identity_variables() {
    let ended = scattered().run(REPORTED, "uuid");
    assert_eq!(
        ended.values("CUDA_VISIBLE_DEVICES"),
        ["GPU-1,GPU-2,GPU-3,GPU-7"; 4]
    );
    assert_eq!(
        ended.values("GPU_REMAP_UUIDS"),
        ended.values("CUDA_VISIBLE_DEVICES")
    );
    assert_eq!(
        ended.values("GPU_REMAP_PCI_IDS")[0],
        "0000:02:00.0,0000:03:00.0,0000:04:00.0,0000:08:00.0"
    );
    for name in [
        "GPU_REMAP_DEVICE",
        "ROCR_VISIBLE_DEVICES",
        "ZE_AFFINITY_MASK",
        "SLURM_GPU_REMAP_LAUNCH",
    ] {
        assert_eq!(ended.values(name), ["unset"; 4]);
    }
    let by_number = Srun::on(unconstrained(), "0,5").run("-n2", "uuid");
    assert_eq!(by_number.values("CUDA_VISIBLE_DEVICES"), ["0,5"; 2]);
    assert_eq!(by_number.values("CUDA_DEVICE_ORDER"), ["unset"; 2]);
    by_number.assert_warns_once("drop the option uuid");
}

#[test]
fn the_users_device_order_stays_and_a_scripts_own_export_reaches_a_later_step() {
    let ended = scattered()
        .with_env("CUDA_DEVICE_ORDER=FASTEST_FIRST")
        .run(REPORTED, "repair");
    assert_eq!(ended.values("CUDA_DEVICE_ORDER"), ["FASTEST_FIRST"; 4]);
    assert_eq!(ended.uses, [[1, 2, 3, 7]; 4]);
    for words in ["repair", "per-task,nic"] {
        let mut nested = scattered();
        nested.env = scattered().run("-n2", words).tasks.remove(0).env;
        nested.env.set("CUDA_DEVICE_ORDER", Some("PCI_BUS_ID"));
        let ended = nested.run("-n1", "off");
        assert_eq!(ended.values("CUDA_DEVICE_ORDER"), ["PCI_BUS_ID"]);
        assert_eq!(ended.values("UCX_NET_DEVICES"), ["unset"]);
    }
}

#[test]
fn verbose_gives_one_line_for_each_task() {
    let reports = scattered().run(REPORTED, "verbose").reports;
    assert_eq!(reports.len(), 4);
    assert_eq!(
        reports[3],
        "repair: GPU 7 (0000:08:00.0); sees 1,2,3,7; CPUs 0-1, far"
    );
}

#[test]
fn an_audit_logs_once_what_all_tasks_lack_and_changes_nothing() {
    let sharing = "-n2 --gpus-per-task=1 --gres-flags=allow-task-sharing";
    for (srun, flags, lost) in [
        (scattered(), REPORTED, Some("1")),
        (scattered(), "-n4 --gpus-per-task=1", None),
        (Srun::on(unconstrained(), "4,5"), sharing, Some("4,5")),
    ] {
        let audited = srun.run(flags, "default=audit,strict,torch,verbose");
        assert_eq!(audited.tasks, srun.run(flags, "off").tasks);
        assert!(audited.warnings.is_empty() && audited.reports.is_empty());
        let audits: Vec<_> = audited
            .log
            .into_iter()
            .filter(|entry| matches!(entry, Entry::Audit(_)))
            .collect();
        assert_eq!(
            audits,
            Vec::from_iter(lost.map(gres).map(Entry::Audit)),
            "{flags}"
        );
    }
}
