//! `spare-first` and `spare-last`: the tasks that an even division leaves over need no GPU.

use gres_mapper::{Request, examples};

use crate::harness::{Ended, Srun};
use crate::nodes::{crossed, intel, with_threads};

fn cpus(ended: &Ended) -> Vec<String> {
    ended
        .tasks
        .iter()
        .map(|task| task.cpus.to_string())
        .collect()
}

#[test]
fn the_others_are_placed_as_if_alone_and_a_spare_task_sees_all() {
    let srun = Srun::on(crossed(), "1,2,5,7");
    for (working, spares) in [(4, 1), (4, 3), (8, 2), (8, 0), (3, 0)] {
        let alone = srun.run(
            &format!("-n{working} --cpu-bind=map_cpu:0,1,1"),
            "per-task,nic",
        );
        let list = |lead: usize| {
            [vec!["1"; lead], ["0", "1", "1"].repeat(4)]
                .concat()
                .join(",")
        };
        for (word, first) in [("spare-last", 0), ("spare-first", spares)] {
            let flags = format!("-n{} --cpu-bind=map_cpu:{}", working + spares, list(first));
            let ended = srun.run(&flags, &format!("per-task,nic,local-rank,strict,{word}"));
            let others = first..first + working;
            assert_eq!(ended.uses[others.clone()], alone.uses);
            assert_eq!(
                ended.values("UCX_NET_DEVICES")[others.clone()],
                alone.values("UCX_NET_DEVICES")
            );
            for rank in (0..working + spares).filter(|rank| !others.contains(rank)) {
                assert_eq!(ended.uses[rank], [1, 2, 5, 7]);
                assert_eq!(
                    [
                        ended.values("GPU_REMAP_DEVICE")[rank],
                        ended.values("LOCAL_RANK")[rank]
                    ],
                    ["unset"; 2]
                );
                let near = if cpus(&ended)[rank] == "0" {
                    "mlx5_2:1"
                } else {
                    "mlx5_0:1"
                };
                assert_eq!(ended.values("UCX_NET_DEVICES")[rank], near);
            }
        }
    }
    assert_eq!(
        srun.run("-n5", "per-task,spare-last,torch")
            .values("LOCAL_RANK"),
        ["0"; 5]
    );
    assert_eq!(
        Srun::on(intel(), "0,4")
            .run("-n3", "per-task,spare-last")
            .values("ZE_AFFINITY_MASK"),
        ["0,1", "2,3", "0,1,2,3"]
    );
}

#[test]
fn under_cpus_it_gets_its_c_or_one_core_of_those_that_the_others_need_least() {
    let dgx = Srun::on(with_threads("dgx-a100"), "0,2");
    let mut socket = dgx.clone();
    socket.step_cpus = Some("16-19,32,48-51,144-147,160,176-179");
    assert_eq!(
        cpus(&socket.run("-n3", "per-task,cpus,spare-first")),
        ["32,160", "48-51,176-179", "16-19,144-147"]
    );
    assert_eq!(
        cpus(&socket.run("-n3 -c6", "per-task,cpus,spare-last")),
        ["48-50,176-178", "16-18,144-146", "19,32,51,147,160,179"]
    );

    let mut crowded = Srun::on(examples::node("gh200").unwrap(), "0-3");
    crowded.step_cpus = Some("0-5,72-77,144-149,216-221");
    let ended = crowded.run("-n7", "per-task,cpus,spare-last");
    assert_eq!(
        cpus(&ended),
        ["0-4", "72-76", "144-148", "216-221", "5", "77", "149"]
    );
    crowded.step_cpus = Some("0,72,144,216");
    assert_eq!(
        cpus(&crowded.run("-n5", "per-task,cpus,spare-first"))[1..],
        ["0", "72", "144", "216"]
    );
}

#[test]
fn a_lifted_binding_is_made_good_with_the_same_spare_tasks() {
    let mut srun = Srun::on(crossed(), "1,5");
    srun.is_readable = false;
    let ended = srun.run("-n3 --ntasks-per-gpu=2", "per-task,spare-first");
    assert_eq!(ended.uses, [vec![1, 5], vec![1], vec![5]]);
}

#[test]
fn on_one_gpu_one_task_is_spare() {
    let srun = Srun::on(crossed(), "5");
    for (flags, word, devices) in [
        ("-n2", "spare-first", "unset 0"),
        ("-n2", "spare-last", "0 unset"),
        ("-n3", "spare-last", "0 0 unset"),
        ("-n1", "spare-last", "0"),
    ] {
        let ended = srun.run(flags, &format!("per-task,cpus,strict,{word}"));
        assert_eq!(ended.values("GPU_REMAP_DEVICE").join(" "), devices);
    }
}

#[test]
fn with_another_mode_the_word_is_refused() {
    for (words, remedy) in [
        ("spare-last", "use per-task,spare-last"),
        ("by-rank,spare-first", "use per-task,spare-first"),
        ("per-task,spare-first,spare-last", "use one of"),
    ] {
        assert!(
            words
                .parse::<Request>()
                .unwrap_err()
                .to_string()
                .contains(remedy)
        );
    }
}
