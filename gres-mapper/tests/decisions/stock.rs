//! The model of stock Slurm, against what the real one writes. The lab compares them too.

use gres_mapper::slurm::CpuFacts;
use gres_mapper::{Task, examples, stock};

use crate::fixtures::step;

/// Each task's `CUDA_VISIBLE_DEVICES`, `SLURM_STEP_GPUS` and number of openable GPUs, on GPUs 1, 2, 3 and 7.
/// The first task is on the socket of GPU 7, and the others on that of the rest.
fn started(setting: &str, tasks: usize, binding: Option<&str>) -> String {
    let mut node = examples::node("reversed8").unwrap();
    node.constrained = !setting.contains("unconstrained");
    if setting.contains("uuid") {
        (0..8).for_each(|at| node.gres[at].uuid = Some(format!("U{at}")));
    }
    let mut step = step("1-3,7", tasks);
    step.options.sharing = Some(setting.contains("sharing"));
    step.host.slurm = setting.split(' ').find_map(|word| word.parse().ok());
    step.set_task_cpus(
        (0..tasks)
            .map(|rank| if rank == 0 { "24-30" } else { "0-5" }.parse().unwrap())
            .collect(),
    );
    let describe = |task: &Task| {
        let [list, indices] =
            ["CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS"].map(|name| task.env.get(name).unwrap());
        format!("{list}/{indices}/{}", task.open.len())
    };
    match stock::tasks(&node, &step, binding) {
        Ok(tasks) => tasks.iter().map(describe).collect::<Vec<_>>().join(" "),
        Err(error) => error.to_string(),
    }
}

#[test]
fn what_slurm_writes_for_each_binding() {
    for (setting, tasks, binding, expected) in [
        ("", 2, None, "0,1,2,3/1,2,3,7/4 0,1,2,3/1,2,3,7/4"),
        ("sharing", 1, None, "0,1,2,3/1,2,3,7/4"),
        ("", 2, Some("NONE"), "1,2,3/2,3,7/4 1,2,3/2,3,7/4"),
        ("", 1, Some("none"), "0,1,2,3/1,2,3,7/4"),
        ("25.11", 1, Some("none"), "1,2,3/2,3,7/4"),
        (
            "uuid",
            2,
            Some("none"),
            "U1,U2,U3,U7/1,2,3,7/4 U1,U2,U3,U7/1,2,3,7/4",
        ),
        ("", 2, Some("closest"), "0/1/1 0,1,2/1,2,3/3"),
        ("", 2, Some("mask_gpu:0x9,0x2"), "0,1/1,2/2 0/1/1"),
        (
            "24.11.4",
            2,
            Some("mask_gpu:0x9,0xe"),
            "0/1/2 0,1,2/1,2,3/3",
        ),
        ("24.11.4", 2, Some("mask_gpu:0x1,0x82"), "0/1/1 0,1/1,2/1"),
        ("", 2, Some("mask_gpu:0x11,0x103"), "0,1/1,2/1 0/1/1"),
        ("unconstrained", 2, Some("closest"), "7/7/8 1,2,3/1,2,3/8"),
        (
            "unconstrained",
            4,
            Some("single:2"),
            "7/7/8 1/1/8 1/1/8 2/2/8",
        ),
        (
            "unconstrained",
            6,
            Some("single:1"),
            "7/7/8 1/1/8 2/2/8 3/3/8 1/1/8 2/2/8",
        ),
        (
            "unconstrained",
            2,
            Some("per_task:2"),
            "1,7/1,7/8 2,3/2,3/8",
        ),
        ("unconstrained", 2, Some("map_gpu:3,0"), "3/3/8 1/1/8"),
        ("sharing", 2, Some("map_gpu:3,0"), "3/3/4 0/0/4"),
        ("sharing 24.05.1", 2, Some("per_task:1"), "7/7/4 1/1/4"),
        ("sharing uuid", 2, Some("per_task:1"), "U7/7/4 U1/1/4"),
        (
            "",
            3,
            Some("per_task:2"),
            "3 tasks cannot have 2 of 4 GPUs each; ask for fewer",
        ),
    ] {
        assert_eq!(
            started(setting, tasks, binding),
            expected,
            "{setting} {binding:?}"
        );
    }
    assert!(
        ["nearest", "map_gpu:x"]
            .iter()
            .all(|form| started("", 2, Some(form)).contains("is not none, closest"))
    );
}

#[test]
fn the_example_nodes_are_laid_out_as_published() {
    assert_eq!(examples::names().filter_map(examples::node).count(), 7);
    let dgx = examples::node("dgx-a100").unwrap();
    assert_eq!(dgx.gpus[2].pci.to_string(), "0000:47:00.0");
    assert_eq!(
        [&dgx.gpus[4].locality.cpus, &dgx.gres[4].cpus].map(ToString::to_string),
        ["112-127", "64-127"]
    );
    assert_eq!(dgx.domains[5].distances, [32, 32, 32, 32, 12, 10, 12, 12]);
    assert_eq!(
        examples::node("gh200").unwrap().gres[1].cpus.to_string(),
        "72-143"
    );
    let files = ["reversed8", "gh200", "lumi-g"]
        .map(|name| examples::node(name).unwrap().gpus[1].file().to_string());
    assert_eq!(
        files,
        ["/dev/nvidia2", "/dev/nvidia1", "/dev/dri/renderD129"]
    );
    assert_eq!(
        (
            dgx.gpus[0].tiles,
            examples::node("aurora").unwrap().gpus[0].tiles
        ),
        (1, 2)
    );
}

#[test]
fn each_example_has_its_published_domains_and_cores() {
    // Each GPU's NUMA domain, then the CPUs of the first GPU's domain and of its socket.
    for (name, expected) in [
        ("reversed8", "00001111 0-23 0-23"),
        ("dgx-a100", "33117755 48-63 0-63"),
        ("dgx-h100", "00001111 0-55 0-55"),
        ("perlmutter", "3210 48-63 0-63"),
        ("lumi-g", "33110022 48-63 0-63"),
        ("aurora", "000111 0-51 0-51"),
        ("gh200", "0123 0-71 0-71"),
    ] {
        let node = examples::node(name).unwrap();
        let domains: String = node
            .gpus
            .iter()
            .map(|gpu| gpu.locality.numa.unwrap().to_string())
            .collect();
        assert_eq!(
            format!(
                "{domains} {} {}",
                node.gpus[0].locality.cpus, node.gres[0].cpus
            ),
            expected
        );
    }
    assert_eq!(examples::node("lumi-g").unwrap().gpus[0].pci.bus(), 0xc1);
}

#[test]
fn each_example_has_its_published_cards() {
    let cards = ["reversed8", "dgx-a100", "perlmutter", "lumi-g", "aurora"].map(|name| {
        let ports = examples::node(name).unwrap().ports;
        (ports.len(), ports[0].slingshot)
    });
    assert_eq!(cards.map(|(count, _)| count)[..4], [4, 8, 4, 4]);
    assert_eq!(cards.map(|(_, is)| is), [false, false, true, true, true]);
}

#[test]
fn before_25_05_a_whole_step_can_stop_short_of_its_jobs_cores() {
    let node = examples::node("reversed8").unwrap();
    let cpus = |release: &str, per_task| {
        let mut step = step("0,1", 2);
        step.host.slurm = release.parse().ok();
        let said = CpuFacts {
            of_job: "0-47".parse().unwrap(),
            ..CpuFacts::default()
        };
        let mut flags = stock::CpuFlags::default();
        flags.per_task = per_task;
        stock::give_cpus(&node, &mut step, &flags, said).unwrap();
        step.cpus.allocated.unwrap().to_string()
    };
    assert_eq!(cpus("25.05", None), "0-47");
    assert_eq!(cpus("24.11", None), "0-23");
    assert_eq!(cpus("24.11", Some(14)), "0-27");
}
