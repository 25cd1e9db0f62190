//! The public API: lines as people paste them, and what each task tells.

use crate::fixtures::uniform;
use gres_mapper::{DeviceFile, DeviceMinor, Launch, LaunchedTask, Srun, examples};

use crate::harness::gres;
use crate::nodes::{crossed, unconstrained, with_threads};

fn srun(line: &str) -> Srun {
    line.parse().unwrap()
}

fn on(name: &str, allocation: &str, srun: &Srun) -> Launch {
    srun.run(&examples::node(name).unwrap(), gres(allocation))
        .unwrap()
}

fn each<T: ToString>(tasks: &[LaunchedTask], fact: impl Fn(&LaunchedTask) -> T) -> String {
    let facts: Vec<_> = tasks.iter().map(|task| fact(task).to_string()).collect();
    facts.join(" ")
}

#[test]
fn the_first_node_gets_its_share_of_tasks_and_gpus() {
    for (line, tasks, gpus) in [
        ("", 1, "1,2,3,7"),
        ("-N2 -n7 --gpus-per-task=1", 4, "1,2,3,7"),
        ("-N 2-4 --ntasks-per-node 2 --gpus=4", 2, "1,2"),
        ("-n8 --ntasks-per-node=4 --gpus=6", 4, "1,2,3"),
        ("-N2 -n5 --ntasks-per-node=4", 4, "1,2,3,7"),
        ("-N2 -n4 --ntasks-per-node=4", 3, "1,2,3,7"),
        ("-N2 -n5 --ntasks-per-node=4 -m cyclic", 3, "1,2,3,7"),
        ("-N3 --gpus-per-node=a100:2 --ntasks-per-gpu=3", 6, "1,2"),
        ("-n3 --ntasks-per-gpu=2", 3, "1,2"),
        ("--gres=gpu", 1, "1"),
        ("--gres=gpu:a100", 1, "1"),
        ("--gres=nvme:1,gpu:a100:2,gpu:t4:1", 1, "1,2,3"),
        ("--tres-per-task=cpu=2,gres/gpu=2", 2, "1,2,3,7"),
        (
            "/usr/bin/srun -K1 -I60 --gpus-per-t=3 python train.py -n 5",
            1,
            "1,2,3",
        ),
    ] {
        let launch = on("reversed8", "1-3,7", &srun(line));
        assert_eq!(
            (launch.stock.len(), &launch.gpus),
            (tasks, &gres(gpus)),
            "{line}"
        );
    }
}

#[test]
fn ranks_follow_the_distribution() {
    for (form, ranks) in [
        ("block", "0 1 2 3"),
        ("cyclic", "0 3 6 9"),
        ("plane=2", "0 1 6 7"),
        ("*:block", "0 1 2 3"),
    ] {
        let line = format!("-N3 -n12 -m {form} --gpu-remap=torch,strict");
        let tasks = on("reversed8", "0-3", &srun(&line)).remapped;
        assert_eq!(
            each(&tasks, |task| task.env("RANK").unwrap().to_owned()),
            ranks
        );
        assert_eq!(tasks[0].env("WORLD_SIZE"), Some("12"));
    }
}

/// `tests/big` holds these forms to real Slurm.
#[test]
fn cpus_follow_the_distribution() {
    for (form, cpus) in [
        ("block:cyclic", "0-1 24-25 2-3 26-27"),
        ("block:block", "0-1 2-3 4-5 6-7"),
        ("block:fcyclic", "0,24 1,25 2,26 3,27"),
        ("plane=2", "0-1 2-3 24-25 26-27"),
    ] {
        let launch = on(
            "reversed8",
            "0-7",
            &srun(&format!("-n4 -c2 --cpu-bind=verbose,cores -m {form}")),
        );
        assert_eq!(
            each(&launch.stock, |task| task.cpus().clone()),
            cpus,
            "{form}"
        );
    }
}

#[test]
fn threads_and_exact_steps() {
    let mut node = with_threads("reversed8");
    for gres in &mut node.gres {
        gres.cpus = Default::default();
    }
    let cpus = |flags: &str| {
        let launch = srun(flags).run(&node, gres("0-7")).unwrap();
        each(&launch.stock, |task| task.cpus().clone())
    };
    assert_eq!(cpus("-n2 --hint=nomultithread"), "0 24");
    assert_eq!(cpus("-n2 --hint=multithread"), "0-23,48-71 24-47,72-95");
    assert_eq!(cpus("-n2 --exclusive"), "0 48");
    assert_eq!(cpus("-n2 --exact"), "0 48");
}

#[test]
fn memory_follows_the_cpus_only_if_it_is_local() {
    for (form, stock, remapped) in [
        ("local", "[0, 1, 2, 3]", "[3]"),
        ("verbose,prefer,local", "[0]", "[3]"),
        ("map_mem:2,1", "[2]", "[2]"),
        ("mask_mem:0x6,1", "[1, 2]", "[1, 2]"),
    ] {
        let launch = on(
            "perlmutter",
            "0-3",
            &srun(&format!("-n4 --mem-bind={form} --gpu-remap=per-task,cpus")),
        );
        let memory = |task: &LaunchedTask| format!("{:?}", task.memory().unwrap());
        assert_eq!(
            [memory(&launch.stock[0]), memory(&launch.remapped[0])],
            [stock, remapped],
            "{form}"
        );
    }
    assert_eq!(
        on("perlmutter", "0", &srun("--mem-bind=none")).stock[0].memory(),
        None
    );
}

#[test]
fn the_flag_beats_the_variable_and_that_the_sites_default() {
    let gpus = |srun: &Srun| {
        on("reversed8", "1-3,7", srun).remapped[0]
            .gpus()
            .to_string()
    };
    let asked = |flag: &str| {
        srun(&format!(
            "-n4 --tres-bind=gres/gpu:none --cpu-bind=none {flag}"
        ))
    };
    let by_default = |flag: &str| asked(flag).site_default("repair".parse().unwrap());
    assert_eq!(gpus(&asked("")), "2,3,7");
    assert_eq!(gpus(&by_default("")), "1,2,3,7");
    assert_eq!(
        gpus(&by_default("").env("SLURM_GPU_REMAP", "per-task")),
        "1"
    );
    assert_eq!(
        gpus(&by_default("--gpu-remap=off").env("SLURM_GPU_REMAP", "per-task")),
        "2,3,7"
    );
}

#[test]
fn a_task_tells_its_warnings_and_whether_it_starts() {
    let newer = |words: &str| {
        srun(&format!("-n2 --gpus-per-task=1 --gpu-remap={words}")).slurm("99.05".parse().unwrap())
    };
    let warned = on("dgx-h100", "0,1", &newer("by-rank")).remapped;
    assert_eq!(each(&warned, |task| task.warnings().len()), "1 0");
    assert_eq!(each(&warned, |task| task.reachable().clone()), "0 1");
    assert!(warned[0].starts() && warned[0].warnings()[0].contains("SLURM_SOURCE"));

    let stopped = on("dgx-h100", "0,1", &newer("by-rank,strict"));
    assert!(stopped.stock[0].starts() && !stopped.remapped[0].starts());
    assert!(
        stopped.remapped[1]
            .failure()
            .unwrap()
            .starts_with("strict: ")
    );

    let checked = on(
        "dgx-h100",
        "0,1",
        &newer("by-rank,strict").with_slurm_source(),
    )
    .remapped;
    assert_eq!(each(&checked, |task| task.reachable().clone()), "0,1 0,1");
    assert_eq!(each(&checked, |task| task.is_near().unwrap()), "true false");
    assert!(checked[0].nearer().is_none() && checked[1].nearer().is_some());
}

#[test]
fn a_shared_nodes_cpus_and_a_gpu_that_slurm_does_not_manage() {
    let shared = srun("-n2 --gpu-remap=per-task,cpus").step_cpus("0-1,60-61".parse().unwrap());
    assert_eq!(
        each(&on("dgx-h100", "0,7", &shared).remapped, |task| task
            .cpus()
            .clone()),
        "0-1 60-61"
    );

    let mut node = uniform(3);
    node.gres.remove(0);
    let launch = srun("--gpu-remap").run(&node, gres("1")).unwrap();
    assert_eq!(launch.stock[0].devices(), [None]);
    assert_eq!(launch.remapped[0].gpus().to_string(), "1");
}

#[test]
fn flags_that_the_model_does_not_follow_are_named() {
    let line = "srun -p gpu -lu --time=1:00 --export ALL --overlap --hint=memory_bound --gres=nvme:1 -n2 ./a --mem=1";
    assert_eq!(
        srun(line).passed_over().join(" "),
        "--label --unbuffered --overlap --export --partition --time --hint --gres"
    );
    assert!(
        srun("-n2 --gres=gpu:1 --hint=nomultithread")
            .passed_over()
            .is_empty()
    );
}

#[test]
fn a_wrong_line_is_an_error_that_names_the_cause() {
    for (line, cause) in [
        ("--gpus-per-tsak=1", "'--gpus-per-tsak'"),
        ("-n0", "--ntasks"),
        ("--gpu-remap=fastest", "unknown mode or option 'fastest'"),
        ("--gpu-remap by-rank ./a", "use --gpu-remap=by-rank"),
        ("-n1 ./a : -n2 ./b", "one at a time"),
        ("-J 'open", "quotes"),
        ("--help", "drop it"),
        ("-m arbitrary", "--distribution"),
        ("-m block:random", "fcyclic"),
        ("-N3 -n2", "-n2 does not fit -N3"),
        ("-N2 -n5 --ntasks-per-node=2", "does not fit"),
        ("--gres=none", "no GPU"),
        ("--gres=gpu:0", "no GPU"),
        ("--gpus=5", "ask for 5 GPUs, but there are 4"),
        (
            "-n3 --gpus=2 --gpus-per-task=1",
            "ask for 3 GPUs, but there are 2",
        ),
        ("-n4097", "at most 4096"),
        ("--mem-bind=near", "--mem-bind=near"),
        ("--cpu-bind=near", "--cpu-bind=near"),
        ("-n2 --gpu-bind=near", "--gpu-bind=near"),
    ] {
        let launch = line
            .parse()
            .and_then(|srun: Srun| srun.run(&uniform(8), gres("1-3,7")));
        let error = launch.unwrap_err().to_string();
        assert!(error.contains(cause), "{line}: {error}");
    }
    for (srun, allocation, cause) in [
        (srun(""), "8", "the node has 8"),
        (srun(""), "", "has no GPU"),
        (srun("").slurm("23.02".parse().unwrap()), "0", "older"),
        (
            srun("").step_cpus("47-48".parse().unwrap()),
            "0",
            "the node has '0-47'",
        ),
    ] {
        let error = srun
            .run(&examples::node("reversed8").unwrap(), gres(allocation))
            .unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_node_lists_every_allocation_once() {
    let listed = |count| {
        uniform(4)
            .allocations(count)
            .map(|set| set.to_string())
            .collect::<Vec<_>>()
    };
    assert_eq!(listed(2), ["0,1", "0,2", "0,3", "1,2", "1,3", "2,3"]);
    assert_eq!(
        [0, 1, 3, 4, 5].map(|count| listed(count).len()),
        [1, 4, 4, 1, 0]
    );
}

/// The lab has none of these releases. The expected GPUs were seen on builds of 23.11.4 and 25.05.8.
#[test]
fn under_sharing_slurm_counts_the_nodes_gpus_before_24_05_2_and_beside_a_mig_instance() {
    let mut beside_mig = unconstrained();
    beside_mig.gres[7]
        .files
        .push(DeviceFile::Capability(DeviceMinor(12)));
    beside_mig.gres[7].uuid = Some("MIG-7".to_owned());
    for (node, slurm, held, flags, expected) in [
        (crossed(), "23.11.4", "5,6", "--gpu-bind=map_gpu:6,5", "6 5"),
        (
            unconstrained(),
            "24.05.1",
            "5,6",
            "--gpu-bind=mask_gpu:0x40,0x20",
            "6 5",
        ),
        (crossed(), "24.05.2", "5,6", "--gpu-bind=map_gpu:1,0", "6 5"),
        (
            beside_mig.clone(),
            "25.05.8",
            "1,2",
            "--gpus-per-task=1",
            "1 2",
        ),
        (
            beside_mig,
            "25.05.8",
            "1,2",
            "--gpu-bind=map_gpu:2,1",
            "2 1",
        ),
    ] {
        for mode in ["repair", "per-task"] {
            let line =
                format!("-n2 {flags} --gres-flags=allow-task-sharing --gpu-remap={mode},strict");
            let launch = srun(&line)
                .slurm(slurm.parse().unwrap())
                .run(&node, gres(held))
                .unwrap();
            assert_eq!(
                each(&launch.remapped, |task| task.gpus().to_string()),
                expected,
                "{line} on {slurm}"
            );
        }
    }
}
