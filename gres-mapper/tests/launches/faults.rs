//! What goes wrong in one task, or on the node, costs the others nothing, and each thing is said once.

use gres_mapper::slurm::log::Entry;
use gres_mapper::{DeviceFile, DeviceMinor, Selector, Task, examples};

use crate::harness::{Srun, gres};
use crate::nodes::{crossed, intel, mig, unconstrained};

const SHARING: &str = "-n4 --gpus-per-task=1 --gres-flags=allow-task-sharing";
const EACH: [[u32; 1]; 4] = [[1], [2], [5], [7]];

fn where_task_2(meddle: fn(&mut Task) -> bool) -> Srun {
    let mut srun = Srun::on(crossed(), "1,2,5,7");
    srun.node.ports.clear();
    srun.meddle = meddle;
    srun
}

fn is_told_nonsense(task: &mut Task) -> bool {
    if task.rank == 2 {
        task.env.set("SLURM_STEP_GPUS", Some("9"));
    }
    true
}

fn is_in_a_bare_container(task: &mut Task) -> bool {
    if task.rank == 2 {
        task.absent = [1, 2, 5, 7]
            .map(|minor| DeviceFile::Nvidia(DeviceMinor(minor)))
            .to_vec();
    }
    true
}

fn can_open_another_jobs_gpu(task: &mut Task) -> bool {
    if task.rank == 2 {
        task.open.push(DeviceFile::Nvidia(DeviceMinor(0)));
    }
    true
}

fn dies(task: &mut Task) -> bool {
    task.rank != 2
}

fn unreadable(mut srun: Srun) -> Srun {
    srun.is_readable = false;
    srun
}

#[test]
fn a_task_that_cannot_be_mapped_says_why_and_still_has_its_rank() {
    for (srun, flags, mode, cause) in [
        (
            where_task_2(is_told_nonsense),
            SHARING,
            "repair",
            "Slurm names 9",
        ),
        (
            where_task_2(is_in_a_bare_container),
            "-n4 --gpu-bind=none",
            "repair",
            "NVIDIA_VISIBLE_DEVICES",
        ),
        (
            where_task_2(is_in_a_bare_container),
            SHARING,
            "by-rank",
            "container",
        ),
        (
            where_task_2(can_open_another_jobs_gpu),
            "-n4",
            "repair",
            "also open GPU 0",
        ),
    ] {
        let words = format!("{mode},torch");
        let ended = srun.run(flags, &words);
        let healthy = where_task_2(|_| true).run(flags, &words);
        for rank in [0, 1, 3] {
            assert_eq!(ended.tasks[rank], healthy.tasks[rank]);
        }
        assert_eq!(ended.values("GPU_REMAP_STATE")[2], "unset");
        assert_eq!(ended.values("RANK"), ["0", "1", "2", "3"]);
        ended.assert_warns_once(cause);
        assert!(matches!(ended.log[..], [Entry::Unmapped(_)]));

        let strict = srun.run(flags, &format!("{mode},strict"));
        assert!(strict.tasks.len() == 3 && strict.failures[0].contains(cause));
    }
}

#[test]
fn a_lifted_task_that_can_open_another_jobs_gpu_does_not_start() {
    let in_a_container =
        where_task_2(|task| is_in_a_bare_container(task) && can_open_another_jobs_gpu(task));
    let plain = where_task_2(can_open_another_jobs_gpu);
    for srun in [plain.clone(), unreadable(plain), in_a_container] {
        let ended = srun.run("-n4 --gpus-per-task=1", "per-task");
        assert_eq!(ended.uses, [[1], [2], [7]]);
        assert!(ended.failures[0].contains("can open /dev/nvidia0"));
    }
    let mut srun = Srun::on(mig(), "1,2");
    srun.meddle = |task| {
        task.open.push(DeviceFile::Capability(DeviceMinor(0)));
        true
    };
    assert_eq!(
        srun.run("-n2 --gpus-per-task=1", "per-task").failures.len(),
        2
    );
}

#[test]
fn a_container_with_one_tasks_gpu_is_told_to_lift_the_binding() {
    let srun = where_task_2(|task| {
        task.absent = vec![DeviceFile::Nvidia(DeviceMinor(2))];
        true
    });
    srun.run("-n4 --gpus-per-task=1", "repair")
        .assert_warns_once("use --gpu-remap=per-task");
}

#[test]
fn an_audit_logs_a_task_that_repair_would_not_map_and_says_nothing() {
    let mut srun = where_task_2(is_told_nonsense);
    srun.node.constrained = false;
    let ended = srun.run(SHARING, "audit");
    assert!(ended.warnings.is_empty() && matches!(ended.log[0], Entry::Unmapped(_)));
}

#[test]
fn a_default_keeps_quiet_about_a_container_without_gpus() {
    let srun = where_task_2(is_in_a_bare_container);
    let ended = srun.run("-n4", "default=repair");
    assert!(ended.warnings.is_empty() && ended.log.is_empty() && ended.tasks.len() == 4);
    assert_eq!(srun.run("-n4", "strict").log.len(), 1);
}

#[test]
fn a_warning_that_only_one_task_has_is_said_beside_the_others_and_stops_that_one_under_strict() {
    let srun = where_task_2(|task| {
        task.env.set("SLURMD_NODENAME", Some("n2"));
        true
    });
    let mut warnings = srun.run("-n4", "torch,nic").warnings;
    warnings.sort();
    assert!(
        matches!(&warnings[..], [nic, torch] if nic.starts_with("nic") && torch.starts_with("torch"))
    );
    let strict = srun.run("-n4", "torch,strict");
    assert!(strict.tasks.len() == 3 && strict.failures[0].contains("MASTER_ADDR"));
}

#[test]
fn a_task_that_dies_changes_nothing_for_the_others_or_for_the_audit() {
    let srun = where_task_2(dies);
    for words in [
        "repair",
        "by-rank,torch",
        "per-task,cpus",
        "auto",
        "default=repair",
    ] {
        for flags in [
            "-n4 --gpu-bind=closest",
            "-n4 --gpus-per-task=1",
            "-n4 --gpu-bind=none",
        ] {
            let mut all = where_task_2(|_| true).run(flags, words).tasks;
            all.remove(2);
            assert_eq!(srun.run(flags, words).tasks, all);
        }
    }
    let log = srun.run("-n4 --gpu-bind=none", "default=audit").log;
    assert_eq!(log[0], Entry::Audit(gres("1,7")));
}

#[test]
fn where_the_node_cannot_be_read_tasks_get_the_steps_list_and_their_ranks() {
    for node in [crossed(), unconstrained()] {
        let srun = unreadable(Srun::on(node, "1,2,5,7"));
        for flags in [
            "-n4 --gpus-per-task=1",
            "-n4",
            "-n4 --gpu-bind=none",
            "-n4 --gpu-bind=single:1",
        ] {
            let ended = srun.run(flags, "per-task,torch");
            assert_eq!(ended.uses, EACH);
            assert_eq!(ended.values("LOCAL_RANK"), ["0"; 4]);
            assert_eq!(ended.values("RANK"), ["0", "1", "2", "3"]);
            ended.assert_warns_once("the driver is sick");

            let ended = srun.run(flags, "by-rank,torch");
            assert_eq!(ended.uses, [[1, 2, 5, 7]; 4]);
            assert_eq!(ended.values("LOCAL_RANK"), ["0", "1", "2", "3"]);
        }
        assert_eq!(
            srun.run("-n2 --gpu-bind=none", "default=repair").uses,
            [[1, 2, 5, 7]; 2]
        );
        assert_eq!(
            srun.run("-n2 --gpus-per-task=2", "per-task").uses,
            [[1, 2], [5, 7]]
        );
        assert_eq!(srun.run("-n3", "per-task").uses, [[1], [2], [5]]);
        assert_eq!(srun.run("-n1", "per-task").uses, [[1, 2, 5, 7]]);
        for words in ["repair,torch", "auto,torch"] {
            let ended = srun.run("-n4 --gpus-per-task=1", words);
            assert_eq!(
                (ended.values("LOCAL_RANK"), &ended.uses),
                (vec!["0"; 4], &EACH.map(Vec::from).to_vec())
            );
        }
    }
    let named =
        unreadable(Srun::on(crossed(), "1,2,5,7")).run("-n2 --gpu-bind=map_gpu:3,0", "per-task");
    assert_eq!(named.uses, [[7], [1]]);
}

#[test]
fn no_binding_is_lifted_where_the_steps_list_could_not_make_up_for_it() {
    let mut silent = crossed();
    silent.selectors.clear();
    let mut nameless = mig();
    nameless.gres.iter_mut().for_each(|gres| gres.uuid = None);
    for (node, files) in [(silent, 1), (intel(), 1), (nameless, 2)] {
        let ended = unreadable(Srun::on(node, "1,2")).run("-n2 --gpus-per-task=1", "per-task");
        assert!(ended.tasks.iter().all(|task| task.open.len() == files));
    }
    let ended = unreadable(Srun::on(mig(), "1,3")).run("-n2 --gpus-per-task=1", "by-rank");
    assert_eq!(ended.uses, [[1], [3]]);
}

#[test]
fn on_an_unreadable_amd_node_cudas_variable_never_names_another_jobs_gpu() {
    let mut node = examples::node("lumi-g").unwrap();
    node.constrained = false;
    node.selectors = Selector::SLURM_DEFAULT.to_vec();
    for (held, expected) in [("0,1", "0"), ("2,3", "unset")] {
        let ended = unreadable(Srun::on(node.clone(), held)).run("-n2", "per-task");
        assert_eq!(ended.values("CUDA_VISIBLE_DEVICES"), [expected; 2]);
    }
}
