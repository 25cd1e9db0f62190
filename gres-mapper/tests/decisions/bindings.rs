//! How a binding is read, and which GPUs it means.

use crate::fixtures::uniform;
use gres_mapper::slurm::{Binding, cpu_bind, gpus_per_task, listed_gpus, release};
use gres_mapper::variables::is_relevant;
use gres_mapper::{ErrorKind, examples};

use crate::fixtures::{env, request, step, task, warnings};

#[test]
fn every_form_of_tres_bind() {
    for (text, shards, expected) in [
        ("", false, Binding::None),
        ("gres/gpu:NONE", false, Binding::None),
        ("gres/gpu:verbose,none", false, Binding::None),
        ("gres/nic:closest", false, Binding::None),
        (
            "gres/nic:closest+gres/gpu:verbose,closest",
            false,
            Binding::Closest,
        ),
        ("gres/gpu:single:3", false, Binding::Single(3)),
        ("gres/gpu:per_task:2", false, Binding::PerTask(2)),
        ("gres/gpu:per_task:0", false, Binding::Other),
        ("gres/gpu:map:1,0", false, Binding::Map),
        ("gres/gpu:mask_gpu:0x3", false, Binding::Mask),
        ("gres/gpu:per_task:2", true, Binding::None),
        ("gres/shard:per_task:1", false, Binding::None),
        ("gres/shard:per_task:1", true, Binding::Shared),
        ("gres/mps:per_task:1", false, Binding::Shared),
    ] {
        assert_eq!(Binding::parse(text, shards), expected, "{text}");
    }
    assert_eq!(
        listed_gpus("gres/gpu:map_gpu:2*2,0x1", 4).unwrap(),
        [[2], [2], [1], [2]]
    );
    assert_eq!(
        listed_gpus("gres/gpu:mask_gpu:0x5,6", 2).unwrap(),
        [[0, 2], [1, 2]]
    );
}

#[test]
fn the_count_for_each_task_from_sruns_variables() {
    for (variables, expected) in [
        ("SLURM_TRES_PER_TASK=cpu=4", None),
        ("SLURM_TRES_PER_TASK=gres/gpumem=4,gres/gpu:2", Some(2)),
        ("SLURM_TRES_PER_TASK=gres/gpu:a100=2,gres/gpu:t4=1", Some(3)),
        ("SLURM_TRES_BIND=gres/gpu:per_task:2", Some(2)),
        (
            "SLURM_TRES_BIND=gres/gpu:per_task:1 SLURM_TRES_PER_TASK=gres/gpu=2",
            Some(2),
        ),
        ("SLURM_TRES_BIND=gres/gpu:single:2", Some(1)),
        ("SLURM_NTASKS_PER_GPU=2", Some(1)),
        ("SLURM_NTASKS_PER_GPU=2 SLURM_HET_SIZE=2", None),
        ("SLURM_NTASKS_PER_GPU=2 SLURM_TRES_BIND_HET_GROUP_0=x", None),
    ] {
        assert_eq!(gpus_per_task(&env(variables)), expected, "{variables}");
    }
}

#[test]
fn every_form_of_cpu_bind() {
    let domains = examples::node("perlmutter").unwrap().domains;
    for (binding, expected) in [
        ("quiet,none", Some("")),
        ("no", Some("")),
        ("", Some("")),
        ("cores", None),
        ("map_cpu:4*2,0x10", Some("4 4 16")),
        ("verbose,mask_cpu:0x3,10000000000000000", Some("0-1 64 0-1")),
        ("mask_cpu:0", None),
        ("map_ldom:1,0", Some("16-31 0-15 16-31")),
        ("mask_ldom:0x6", Some("16-47 16-47 16-47")),
    ] {
        let cpus = cpu_bind::task_cpus(binding, 3, &domains);
        let listed = cpus.map(|cpus| {
            cpus.iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(" ")
        });
        assert_eq!(listed.as_deref(), expected, "{binding}");
    }
}

#[test]
fn what_slurm_meant_for_a_bound_task_that_can_open_the_whole_step() {
    for (constrained, sharing, slurm, held, told, expected) in [
        (true, Some(true), Some("24.11"), "1,3,5", "1", Ok("3")),
        (true, Some(true), Some("24.05.2"), "1,3,5", "1", Ok("3")),
        (true, Some(true), Some("24.05.1"), "1,3,5", "1", Ok("1")),
        // Of an unknown release: what the runtime takes the number for, unless it cannot be that.
        (true, Some(true), None, "1,3,5", "1", Ok("3")),
        (true, Some(true), None, "1,3,5", "3", Ok("3")),
        (true, Some(true), None, "0-2", "1", Ok("1")),
        // Without sharing, the number only counts, and the binding gives task 0 the first.
        (true, Some(false), None, "1,3,5", "3", Ok("1")),
        (true, None, None, "1,3,5", "0,1,2", Ok("1,3,5")),
        (true, None, None, "5", "x", Ok("5")),
        (true, None, None, "1,3", "x", Err("does not list")),
        (false, Some(false), None, "1,3,5", "1", Ok("1")),
        (false, Some(true), Some("24.11"), "1,3,5", "1", Ok("3")),
        (false, None, Some("24.11"), "1,3,5", "1", Ok("1")),
        (false, None, Some("24.11"), "1,3,5", "2", Ok("5")),
        (false, Some(false), None, "1,3,5", "2", Err("Slurm names 2")),
    ] {
        let mut node = uniform(8);
        node.constrained = constrained;
        let mut step = step(held, 2);
        step.options.sharing = sharing;
        step.host.slurm = slurm.map(|version| version.parse().unwrap());
        let task = task(
            &node,
            &step,
            0,
            &format!("SLURMD_TRES_BIND=gres/gpu:single:1 SLURM_STEP_GPUS={told}"),
        );
        match (
            gres_mapper::plan(&node, &step, request("repair"))
                .unwrap()
                .map(&task),
            expected,
        ) {
            (Ok(mapping), Ok(indices)) => {
                assert_eq!(mapping.indices().to_string(), indices, "{told} of {held}")
            }
            (Err(error), Err(cause)) => {
                assert!(error.kind() == ErrorKind::Ambiguous && error.to_string().contains(cause))
            }
            (found, _) => panic!("{told} of {held}: {found:?}"),
        }
    }
}

#[test]
fn under_sharing_closest_goes_by_the_gpus_real_cpus() {
    let node = examples::node("dgx-h100").unwrap();
    let mut step = step("1,5", 2);
    step.options.sharing = Some(true);
    step.set_task_cpus(vec!["60".parse().unwrap(), "200".parse().unwrap()]);
    let plan = gres_mapper::plan(&node, &step, request("repair")).unwrap();
    for (rank, binding, expected) in [
        (0, "closest", "5"),
        (1, "closest", "1"),
        (0, "single:1", "1"),
    ] {
        let task = task(
            &node,
            &step,
            rank,
            &format!("SLURMD_TRES_BIND=gres/gpu:{binding} SLURM_STEP_GPUS=0"),
        );
        assert_eq!(plan.map(&task).unwrap().indices().to_string(), expected);
    }
}

#[test]
fn placement_leaves_alone_a_binding_that_only_the_task_knows_of() {
    let mut node = uniform(4);
    node.constrained = false;
    for (held, binding, expected) in [
        (
            "0,1",
            "gres/gpu:map_gpu:1,0",
            "did not forward the step's binding, so Slurm's choice of GPUs stays; add --gpu-bind=none",
        ),
        (
            "0,1",
            "gres/mps:per_task:1",
            "shards on each GPU is unknown, so Slurm's choice of GPUs stays; add --tres-bind=gres/shard:none",
        ),
        ("1", "gres/mps:per_task:1", ""),
    ] {
        let step = step(held, 2);
        let said = warnings(
            &node,
            &step,
            "per-task",
            &task(
                &node,
                &step,
                0,
                &format!("SLURMD_TRES_BIND={binding} SLURM_STEP_GPUS=1"),
            ),
        );
        assert!(
            said.ends_with(expected) && said.is_empty() == expected.is_empty(),
            "{said}"
        );
    }
}

#[test]
fn the_plugin_reads_only_what_it_needs_and_trusts_only_checked_releases() {
    let names = [
        "LOCAL_RANK",
        "APPTAINER_ENV_FILE",
        "GPU_REMAP_UNDO",
        "SLURM_TRES_BIND_HET_GROUP_3",
        "PATH",
    ];
    assert_eq!(names.map(is_relevant), [true, true, true, true, false]);
    assert_eq!(
        ["26.05.9", "26.11"].map(|slurm| release::is_checked(slurm.parse().unwrap())),
        [true, false]
    );
}

#[test]
fn only_some_requests_need_the_topology() {
    let words = ["repair,uuid", "by-rank", "per-task", "nic", "verbose"];
    assert_eq!(
        words.map(|words| request(words).needs_topology()),
        [false, true, true, true, true]
    );
}
