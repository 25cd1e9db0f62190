//! What one mapping exported reaches no later step or job.

use crate::fixtures::uniform;
use gres_mapper::mapping::{after_launch, before_launch, leftovers};
use gres_mapper::{Environment, Node, Port, Task, Vendor};

use crate::fixtures::{assert_has, env, mapped, node_of, step, task, two_models};

const FROM_SLURM: &str =
    "CUDA_VISIBLE_DEVICES=1 ROCR_VISIBLE_DEVICES=1 ZE_AFFINITY_MASK=1 SLURM_STEP_GPUS=3";
const VALUE_HELP: [&str; 4] = [
    "repair",
    "by-rank,local-rank",
    "per-task,nic,local-rank",
    "auto",
];

fn nodes() -> [Node; 3] {
    let mut nodes = [
        uniform(4),
        node_of(Vendor::Amd, 4),
        node_of(Vendor::Intel, 4),
    ];
    nodes
        .iter_mut()
        .for_each(|node| node.ports = vec![Port::new("mlx5_0", 1, 200)]);
    nodes
}

fn map(node: &Node, words: &str, env: &Environment) -> Environment {
    let step = step("1,3", 2);
    let mut task = Task::new(1, task(node, &step, 1, "").open, env.clone());
    task.env_file = Some("/apptainer.env".to_owned());
    mapped(node, &step, words, &task)
}

fn launched(mut env: Environment) -> Environment {
    env.apply(&before_launch(&env));
    env
}

#[test]
fn srun_and_sbatch_hand_on_the_environment_that_there_was_before_any_mapping() {
    for users in [
        "",
        "HIP_VISIBLE_DEVICES= LOCAL_RANK=a@b/c%40% APPTAINERENV_CUDA_VISIBLE_DEVICES=% SINGULARITY_ENV_FILE=/mine",
    ] {
        let before = env(&format!("{FROM_SLURM} {users}"));
        // The step has GPUs 1 and 3.
        let mut unlike = two_models();
        unlike.gpus[3].model = "T4".to_owned();
        for node in nodes().into_iter().chain([unlike]) {
            // On like GPUs this one stays, since a script may have exported the same.
            let mut before = before.clone();
            if node == nodes()[0] {
                before.set("CUDA_DEVICE_ORDER", Some("PCI_BUS_ID"));
            }
            for first in VALUE_HELP {
                let once = map(&node, first, &before);
                assert_eq!(launched(once.clone()), before, "{first}");
                for second in VALUE_HELP {
                    assert_eq!(
                        launched(map(&node, second, &once)),
                        before,
                        "{first}, then {second}"
                    );
                }
            }
        }
    }
}

#[test]
fn what_the_script_set_since_is_kept() {
    let mut env = map(&nodes()[0], "per-task,nic,local-rank", &env(FROM_SLURM));
    env.set("UCX_NET_DEVICES", Some("mine"));
    env.set("CUDA_VISIBLE_DEVICES", Some("5"));
    env.set("LOCAL_WORLD_SIZE", Some("2"));
    assert_has(
        &launched(env),
        "UCX_NET_DEVICES=mine CUDA_VISIBLE_DEVICES=5 LOCAL_WORLD_SIZE=2 LOCAL_RANK MV2_IBA_HCA GPU_REMAP_DEVICE",
    );
}

#[test]
fn on_the_node_slurms_new_values_stay_even_if_they_equal_ours() {
    let mut env = map(&nodes()[0], "by-rank,nic", &env(FROM_SLURM));
    env.apply(&after_launch(&env));
    assert_has(
        &env,
        "CUDA_VISIBLE_DEVICES=0,1 SLURM_STEP_GPUS=1,3 UCX_NET_DEVICES GPU_REMAP_STATE",
    );
}

#[test]
fn a_second_mapping_has_nothing_of_the_first() {
    let node = &nodes()[0];
    let again = map(
        node,
        "repair",
        &map(node, "per-task,nic,local-rank", &env(FROM_SLURM)),
    );
    assert_has(
        &again,
        "LOCAL_RANK UCX_NET_DEVICES GPU_REMAP_DEVICE GPU_REMAP_CONTAINER",
    );
}

#[test]
fn forged_notes_touch_no_other_variable_and_a_huge_value_is_not_kept() {
    assert_has(
        &launched(env("GPU_REMAP_UNDO=PATH@%@x/LD_PRELOAD@%@x/@@/@")),
        "PATH LD_PRELOAD GPU_REMAP_UNDO",
    );
    let huge = map(
        &nodes()[0],
        "repair",
        &env(&format!("CUDA_VISIBLE_DEVICES={}", "/".repeat(100_000))),
    );
    assert!(huge.get("GPU_REMAP_UNDO").unwrap().len() < 1000);
}

#[test]
fn a_task_that_is_not_mapped_loses_an_outer_mapping_but_not_its_own() {
    let mut env = map(&nodes()[0], "per-task,nic", &env(FROM_SLURM));
    assert_eq!(leftovers(&env), []);
    env.set("SLURM_STEP_ID", Some("1"));
    env.apply(&leftovers(&env));
    assert_has(&env, "UCX_NET_DEVICES SINGULARITY_ENV_FILE GPU_REMAP_STATE");
}
