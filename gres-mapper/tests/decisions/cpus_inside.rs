//! Which CPUs `exec` takes to be its step's, or its launcher's.

use gres_mapper::inference::{CpuView, NodeView, Process};
use gres_mapper::mapping::Outcome;

use crate::fixtures::{env, request};
use crate::inference::{here, process};

/// A node of 64 CPUs, on which the process can open GPU 0, near CPUs 48-63, and GPU 3, near 0-15.
fn view(cpuset: &str, launchers: &str) -> NodeView {
    let node = crate::cpus::node("perlmutter", 1);
    let cpus = CpuView {
        own: "0".parse().unwrap(),
        cpuset: cpuset.parse().unwrap(),
        launchers: launchers.parse().unwrap(),
    };
    let open = node.open_with(&"0,3".parse::<gres_mapper::GresSet>().unwrap());
    NodeView {
        node,
        open,
        cpus,
        online: (0..64).collect(),
        ..here("")
    }
}

/// Its new CPUs, or else the warning.
fn moved(process: &Process, here: &NodeView) -> String {
    let Outcome::Start(start) =
        process.outcome(Ok(here), request("per-task,cpus"), Default::default())
    else {
        panic!("it does not start")
    };
    start
        .affinity
        .map_or(start.warnings.join("\n"), |affinity| {
            affinity.cpus.to_string()
        })
}

#[test]
fn a_task_shares_out_only_cpus_that_are_sure_to_be_its_steps() {
    let cores = "mask_cpu: SLURM_CPU_BIND_LIST=0x0000000000000001,0x0001000000000000";
    for (counted, cpuset, binding, expected) in [
        // Unbound tasks have the step's mask; bound ones may have only a part.
        (
            4,
            "0-63",
            "mask_cpu: SLURM_CPU_BIND_LIST=0x0003000000000003",
            "48-49",
        ),
        (4, "0-63", cores, "48"),
        (4, "0-1,48-49", cores, "48-49"),
        (64, "0-63", cores, "16-31,48-63"),
        (64, "0-63", "none SLURM_CPU_BIND_LIST=", "16-31,48-63"),
        (4, "0-63", "", "cannot tell which CPUs"),
        // Lists that Slurm would not have written.
        (
            64,
            "0-63",
            "map_cpu: SLURM_CPU_BIND_LIST=0,48",
            "--cpu-bind=map_cpu",
        ),
        (
            64,
            "0-63",
            "mask_cpu: SLURM_CPU_BIND_LIST=0x1,0x2",
            "--cpu-bind=mask_cpu",
        ),
        (
            64,
            "0-63",
            "mask_cpu: SLURM_CPU_BIND_LIST=0x00000000000000fe,0x000000000000fe00",
            "--cpu-bind=mask_cpu",
        ),
    ] {
        let variables = format!(
            "SLURM_GPUS_ON_NODE=2 SLURM_CPUS_ON_NODE={counted} SLURM_CPU_BIND_TYPE={binding}"
        );
        let answer = moved(&process(0, false, &variables), &view(cpuset, ""));
        assert!(
            answer == expected || (answer.starts_with("cpus") && answer.contains(expected)),
            "{binding}: {answer}"
        );
    }
}

#[test]
fn a_worker_stays_within_its_launchers_cpus_and_its_jobs() {
    let second = "PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2";
    let outside = Process::of(env(second), None);
    assert_eq!(moved(&outside, &view("0-3,48-51", "2-49")), "2-3");
    let inside = process(
        0,
        true,
        &format!("{second} SLURM_GTIDS=0 SLURM_GPUS_ON_NODE=2 SLURM_CPUS_ON_NODE=4"),
    );
    assert_eq!(moved(&inside, &view("0-63", "4-5,50-51")), "4-5");
    assert!(moved(&inside, &view("0-63", "0-63")).contains("cannot tell which CPUs"));
}
