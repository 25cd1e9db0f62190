//! `auto` places tasks only where each then sees as many GPUs as under `repair`.

use crate::harness::Srun;
use crate::nodes::{crossed, intel, mig, unconstrained};

const CPUS: &str = "--cpu-bind=map_cpu:0,1,1,0";

#[test]
fn it_is_per_task_with_a_binding_and_by_rank_without() {
    let srun = Srun::on(crossed(), "1,2,5,7");
    for (flags, mode) in [
        ("-n4 --gpus-per-task=1", "per-task"),
        ("-n2 --gpus-per-task=2", "per-task"),
        ("-n8 --ntasks-per-gpu=2", "per-task"),
        ("-n2 --gpu-bind=mask_gpu:0xb,0x4", "per-task"),
        ("-n4", "by-rank"),
        ("-n4 --gpus-per-task=1 --gpu-bind=none", "by-rank"),
        ("-n4 --gpu-bind=closest", "repair"),
    ] {
        let flags = format!("{flags} {CPUS}");
        let [ended, meant] = ["auto,strict", mode].map(|words| srun.run(&flags, words));
        assert_eq!(ended.uses, meant.uses, "{flags}");
        assert_eq!(ended.tasks[0].open, meant.tasks[0].open, "{flags}");
    }
}

#[test]
fn no_task_sees_another_number_of_gpus_and_nothing_is_said() {
    let mut closest = crossed();
    for (gres, gpu) in closest.gres.iter_mut().zip(&closest.gpus) {
        gres.cpus = gpu.locality.cpus.clone();
    }
    let bindings = [
        "none",
        "closest",
        "single:1",
        "single:3",
        "per_task:1",
        "map_gpu:1,1,0",
        "mask_gpu:3,1,6",
    ];
    for node in [closest, unconstrained(), mig(), intel()] {
        for slurm in ["24.11.5", "26.05", "99.05"] {
            let mut srun = Srun::on(node.clone(), "1,2,3,5");
            srun.slurm = slurm;
            for (tasks, binding) in
                (1..=4).flat_map(|tasks| bindings.map(|binding| (tasks, binding)))
            {
                let flags = format!("-n{tasks} --gpu-bind={binding} {CPUS}");
                let counts = |words: &str| {
                    let ended = srun.run(&flags, words);
                    assert_eq!(ended.warnings, [""; 0], "{flags} {words} {slurm}");
                    let lists = ended.values("SLURM_STEP_GPUS").into_iter();
                    lists
                        .map(|list| list.split(',').count())
                        .collect::<Vec<_>>()
                };
                assert_eq!(counts("auto"), counts("repair"), "{flags} {slurm}");
            }
        }
    }
}

#[test]
fn it_takes_cpus_and_nic() {
    let srun = Srun::on(crossed(), "1,5");
    for flags in ["-n2", "-n2 --gpus-per-task=1"] {
        let ended = srun.run(flags, "auto,cpus,nic");
        assert_eq!(ended.values("UCX_NET_DEVICES"), ["mlx5_0:1", "mlx5_2:1"]);
        assert_eq!(ended.tasks[0].cpus.to_string(), "1");
    }
    assert!(
        srun.run("-n2 --gpu-bind=closest", "auto,cpus")
            .warnings
            .is_empty()
    );
}
