//! Nothing that a user sets changes the facts that come from Slurm.

use gres_mapper::mapping::{after_launch, before_launch};

use crate::harness::{Srun, env};
use crate::nodes::unconstrained;

#[test]
fn a_forged_note_wins_no_other_gpu() {
    for note in [
        "SLURM_JOB_GPUS@3@6",
        "SLURM_STEP_GPUS@3@6",
        "CUDA_VISIBLE_DEVICES@3@6",
        "SLURM_JOB_GPUS@3@%",
        "GPU_REMAP_UNDO@%@SLURM_JOB_GPUS%403%406",
    ] {
        for is_job in [true, false] {
            let mut srun = Srun::on(unconstrained(), "3");
            srun.is_job = is_job;
            // As by --export, after srun has cleaned the environment.
            srun.env = env(&format!("FORGED={note}"));
            srun.meddle = |task| {
                task.env
                    .set("GPU_REMAP_UNDO", task.env.clone().get("FORGED"));
                true
            };
            for words in ["strict", "off"] {
                assert_eq!(srun.run("-n1", words).uses, [[3]], "{note}");
            }
        }
    }
}

#[test]
fn a_note_restores_no_variable_that_is_only_read() {
    for name in [
        "SLURM_JOB_GPUS",
        "SLURMD_TRES_BIND",
        "SLURMD_NODENAME",
        "SLURM_PROCID",
        "SLURM_SHARDS_ON_NODE",
        "SLURM_THREADS_PER_CORE",
        "SLURM_GPU_REMAP",
        "APPTAINERENV_SLURM_JOB_GPUS",
    ] {
        let forged = env(&format!("{name}=1 GPU_REMAP_UNDO={name}@1@2"));
        for changes in [after_launch(&forged), before_launch(&forged)] {
            let names: Vec<_> = changes.iter().map(|change| &change.name).collect();
            assert_eq!(names, ["GPU_REMAP_UNDO"]);
        }
    }
}

#[test]
fn forged_variables_choose_only_among_the_steps_gpus() {
    for forged in [
        "SLURM_STEP_GPUS=0,4,5,6 SLURM_JOB_GPUS=0,4,5,6",
        "SLURMD_TRES_BIND=gres/gpu:map_gpu:0 SLURM_SHARDS_ON_NODE=1",
        "SLURM_TRES_BIND=gres/gpu:map_gpu:0",
        "GPU_REMAP_STATE=per-task/0,4/0/0//n1...0. GPU_REMAP_DEVICE=6",
        "CUDA_VISIBLE_DEVICES=0,4,5,6 ROCR_VISIBLE_DEVICES=0",
    ] {
        let srun = Srun::on(unconstrained(), "1,2,3,7").with_env(forged);
        for mode in ["repair", "per-task"] {
            let mut used = srun
                .run("-n4 --gpus-per-task=1 --gpu-bind=none", mode)
                .uses
                .concat();
            used.sort();
            used.dedup();
            assert_eq!(used, [1, 2, 3, 7], "{forged}");
        }
    }
}
