//! What `srun` tells the nodes, and how a node checks a step against its devices.

use crate::fixtures::uniform;
use gres_mapper::Selector;
use gres_mapper::slurm::{Forwarded, SrunOptions, adopt_slurm_names, gpus_per_task};

use crate::fixtures::{env, step, task, warnings};

const FROM_JOB: &str = "SLURM_TRES_BIND=gres/gpu:per_task:1 SLURM_TRES_PER_TASK=gres/gpu=1";
const WITH_A_CARD: &str = "gres/gpu:per_task:1+gres/nic:per_task:1";

/// `given` is the option that was typed or inherited, if any.
fn options(given: &str, tres_bind: &str, tres_per_task: &str) -> SrunOptions {
    SrunOptions {
        tres_bind: tres_bind.to_owned(),
        tres_bind_given: given == "--tres-bind",
        gpu_bind_given: given == "--gpu-bind",
        tres_per_task: tres_per_task.to_owned(),
        tasks_per_gpu: (given == "--ntasks-per-gpu").then_some(2),
        threads_per_core: (given == "sharing").then_some(1),
        sharing: given == "sharing",
        external_launcher: given == "launcher",
    }
}

#[test]
fn the_count_is_the_steps_own_and_all_of_it_reaches_the_node() {
    let of_component = "SLURM_TRES_BIND_HET_GROUP_1=gres/gpu:per_task:1 SLURM_TRES_PER_TASK_HET_GROUP_1=gres/gpu=1";
    let one = "gres/gpu:per_task:1";
    for (options, variables, count) in [
        (
            options("", "gres/gpu:per_task:2", "cpu=4,gres/gpu:a100=2"),
            "",
            Some(2),
        ),
        (options("--ntasks-per-gpu", "", ""), "", Some(1)),
        (options("launcher", "", ""), "", None),
        (options("sharing", one, "gres/gpu=1"), "", Some(1)),
        (options("--gpu-bind", one, "gres/gpu=2"), "", Some(1)),
        (
            options("--gpu-bind", "gres/gpu:none", "gres/gpu=2"),
            FROM_JOB,
            Some(2),
        ),
        (
            options("--gpu-bind", "gres/gpu:verbose,map_gpu:0*2,1", ""),
            "",
            None,
        ),
        (options("--tres-bind", one, "gres/gpu=2"), "", Some(1)),
        (options("--tres-bind", one, "gres/gpu=2"), FROM_JOB, Some(2)),
        (
            options("--tres-bind", one, "gres/gpu=2"),
            of_component,
            Some(2),
        ),
        (
            options("--tres-bind", one, ""),
            "SLURM_TRES_BIND=gres/gpu:per_task:1",
            Some(1),
        ),
        (
            options("", WITH_A_CARD, "gres/gpu=1,gres/nic=1"),
            "",
            Some(1),
        ),
    ] {
        let launch = Forwarded::new(&options, &env(variables));
        assert_eq!(launch.gpus_per_task, count, "{options:?} {variables}");
        assert!(!launch.to_string().contains(','));
        assert_eq!(Forwarded::parse(&launch.to_string()), Some(launch));
    }
    let implied = Forwarded::new(&options("--ntasks-per-gpu", "", ""), &env(""));
    assert_eq!(implied.tres_bind, "gres/gpu:single:2");
    assert_eq!(Forwarded::parse("sharing,launcher"), None);
}

#[test]
fn a_jobs_binding_is_corrected_for_a_step_that_asks_for_another_count() {
    let corrected =
        |given, asked| options(given, "gres/gpu:per_task:1", asked).own_binding(&env(FROM_JOB));
    assert_eq!(
        corrected("--tres-bind", "gres/gpu=2").unwrap(),
        "gres/gpu:per_task:2"
    );
    assert_eq!(corrected("--tres-bind", "gres/gpu=1"), None);
    assert_eq!(corrected("--gpu-bind", "gres/gpu=2"), None);
}

#[test]
fn one_components_count_is_never_taken_for_anothers() {
    assert_eq!(gpus_per_task(&env(FROM_JOB)), Some(1));
    let of_component = format!("{FROM_JOB} SLURM_TRES_PER_TASK_HET_GROUP_1=gres/gpu=2");
    assert_eq!(gpus_per_task(&env(&of_component)), None);
}

#[test]
fn a_variable_is_slurms_only_if_it_lists_the_steps_gpus() {
    for (constrained, variables, expected) in [
        (
            true,
            "CUDA_VISIBLE_DEVICES=0,1 ROCR_VISIBLE_DEVICES=1",
            &[Selector::Cuda][..],
        ),
        (true, "CUDA_VISIBLE_DEVICES=1,3", &[]),
        (
            false,
            "CUDA_VISIBLE_DEVICES=0,1 ROCR_VISIBLE_DEVICES=1,3",
            &[Selector::Rocr],
        ),
        (true, "CUDA_VISIBLE_DEVICES=GPU-1,GPU-3", &[Selector::Cuda]),
        (true, "CUDA_VISIBLE_DEVICES=GPU-3,GPU-1", &[]),
    ] {
        let (mut node, mut step) = (uniform(4), step("1,3", 2));
        node.gpus
            .iter_mut()
            .for_each(|gpu| gpu.uuid = Some(format!("GPU-{}", gpu.minor)));
        (node.constrained, step.env) = (constrained, env(variables));
        adopt_slurm_names(&mut node, &step);
        assert_eq!(node.selectors, expected, "{variables}");
        assert_eq!(node.gres[3].uuid.is_some(), variables.ends_with("GPU-3"));
    }
}

#[test]
fn a_gpu_of_the_step_that_cannot_be_opened_is_a_fault_of_the_node() {
    let node = uniform(4);
    let error =
        gres_mapper::slurm::verify_own_are_open(&step("1,2", 1), &node, &node.files()[1..2])
            .unwrap_err();
    assert_eq!(error.kind(), gres_mapper::ErrorKind::NodeMismatch);
    assert!(
        error
            .to_string()
            .starts_with("GPU 2 of this step is /dev/nvidia2")
    );
}

#[test]
fn a_binding_that_gives_the_count_that_was_asked_for_is_no_cause_for_a_warning() {
    let node = uniform(4);
    let mut step = step("0-3", 2);
    step.options.gpus_per_task = Some(2);
    for (words, binding) in [("repair", "per_task:2"), ("per-task", "per_task:1")] {
        let bound = format!("SLURMD_TRES_BIND=gres/gpu:{binding} SLURM_STEP_GPUS=0,1");
        assert_eq!(
            warnings(&node, &step, words, &task(&node, &step, 0, &bound)),
            ""
        );
    }
}
