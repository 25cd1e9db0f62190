//! Which tasks the option `mps` gives a daemon, and how the clients of a job's own name their GPUs.

use gres_mapper::mapping::hides_mps;
use gres_mapper::{DaemonOwner, Request, examples};

use crate::harness::{Srun, env};
use crate::nodes::{crossed, intel, mig, unconstrained};

const DIRECTORY: &str = "CUDA_MPS_PIPE_DIRECTORY";

#[test]
fn each_shared_gpu_has_one_daemon_and_its_tasks_name_it_by_uuid() {
    for node in [crossed(), unconstrained()] {
        for flags in ["-n8", "-n8 --ntasks-per-gpu=2"] {
            let ended = Srun::on(node.clone(), "1-3,7").run(flags, "per-task,mps,strict");
            assert_eq!(
                ended.sorted_uses(),
                [[1], [1], [2], [2], [3], [3], [7], [7]]
            );
            for ((uses, list), directory) in ended
                .uses
                .iter()
                .zip(ended.values("CUDA_VISIBLE_DEVICES"))
                .zip(ended.values(DIRECTORY))
            {
                assert_eq!(list, format!("GPU-{}", uses[0]));
                assert!(directory.ends_with(&node.gpus[uses[0] as usize].pci.to_string()));
            }
            assert!(ended.warnings.is_empty());
        }
    }
}

#[test]
fn a_task_with_a_gpu_to_itself_and_a_spare_one_get_none() {
    let srun = Srun::on(crossed(), "1,2");
    for (flags, words, expected) in [
        ("-n3", "per-task,mps", [true, true, false].as_slice()),
        (
            "-n3 --gpu-bind=map_gpu:1,0,1",
            "per-task,mps",
            &[true, false, true],
        ),
        (
            "-n5",
            "per-task,mps,spare-first",
            &[false, true, true, true, true],
        ),
    ] {
        let ended = srun.run(flags, words);
        let served: Vec<bool> = ended
            .values(DIRECTORY)
            .iter()
            .map(|directory| *directory != "unset")
            .collect();
        assert_eq!(
            (&served[..], ended.warnings.len()),
            (expected, 0),
            "{flags}"
        );
    }
    srun.run("-n97", "per-task,mps")
        .assert_warns_once("48 clients");
    assert!(srun.run("-n96", "per-task,mps").warnings.is_empty());
}

#[test]
fn where_it_does_not_apply_it_says_why_once() {
    let plain = Srun::on(crossed(), "1,2");
    let with = |meddle| Srun {
        meddle,
        ..plain.clone()
    };
    let mut nameless = plain.clone();
    nameless.node.gpus[1].uuid = None;
    nameless.node.gpus[2].uuid = None;
    for (srun, flags, cause) in [
        (plain.clone(), "-n2", "no two tasks share"),
        (plain.clone(), "-n1", "no two tasks share"),
        (plain.clone(), "-n3 --gpu-bind=mask_gpu:3", "just that one"),
        (
            Srun::on(examples::node("lumi-g").unwrap(), "1"),
            "-n2",
            "only NVIDIA",
        ),
        (Srun::on(intel(), "1"), "-n2", "only NVIDIA"),
        (Srun::on(mig(), "1"), "-n2", "MIG"),
        (plain.with_env("SLURM_SHARDS_ON_NODE=4"), "-n4", "shards"),
        (
            Srun::on(crossed(), "1").with_env("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25"),
            "-n2",
            "gres/mps",
        ),
        (nameless, "-n4", "UUID"),
        (
            with(|task| task.mps.directory_prefix.take().is_some()),
            "-n4",
            "root",
        ),
        (
            with(|task| task.mps.reaches.replace(DaemonOwner::Site).is_none()),
            "-n4",
            "runs already",
        ),
    ] {
        let ended = srun.run(flags, "per-task,mps,strict");
        ended.assert_warns_once(cause);
        assert!(
            ended.failures.is_empty()
                && ended
                    .values(DIRECTORY)
                    .iter()
                    .all(|directory| *directory == "unset")
        );
    }
    let script = Srun {
        is_job: true,
        ..plain
    };
    assert!(script.run("", "per-task,mps").warnings.is_empty());
    for words in ["mps", "by-rank,mps", "auto,mps"] {
        assert!(
            words
                .parse::<Request>()
                .unwrap_err()
                .to_string()
                .contains("use per-task,mps")
        );
    }
}

#[test]
fn a_step_that_reaches_its_jobs_daemon_has_uuids_only_where_numbers_would_be_wrong() {
    for (node, held, daemons_list, words, expected) in [
        (crossed(), "3,7", "0,1,2,3", "repair", "0,1"),
        (crossed(), "1-3,7", "1,2", "repair", "0,1,2,3"),
        (crossed(), "1-3,7", "1,2", "per-task", "GPU-1,GPU-7"),
        (unconstrained(), "0,1", "0,1,2", "repair", "0,1"),
        (unconstrained(), "3,7", "1,2,3,7", "repair", "GPU-3,GPU-7"),
        (unconstrained(), "1-3,7", "3,2", "repair", "GPU-2,GPU-3"),
    ] {
        let mut srun = Srun::on(node, held).with_env(&format!("OF_DAEMON={daemons_list}"));
        srun.meddle = |task| {
            let list = task.env.get("OF_DAEMON").map(str::to_owned);
            task.mps.reaches.replace(DaemonOwner::User(list)).is_none()
        };
        let ended = srun.run("-n2", words);
        assert_eq!(
            ended.values("CUDA_VISIBLE_DEVICES")[0],
            expected,
            "{held} {daemons_list}"
        );
    }
}

#[test]
fn a_container_hides_the_daemon_if_it_is_contained_and_lacks_a_bind() {
    for (command, variables, expected) in [
        ("apptainer exec --contain image", "", true),
        (
            "/usr/bin/singularity -s run -B /tmp --nv -C image",
            "",
            true,
        ),
        (
            "apptainer exec --compat --bind=/dev/,/tmp/gpu-remap-mps.7 image",
            "",
            false,
        ),
        (
            "apptainer exec -c -B /tmp image",
            "APPTAINER_BINDPATH=/data,/dev",
            false,
        ),
        ("apptainer exec --nv image sh -c true", "", false),
        ("sh -c true", "", false),
    ] {
        let words: Vec<&str> = command.split(' ').collect();
        assert_eq!(hides_mps(&words, &env(variables)), expected, "{command}");
    }
}
