//! Tasks that share an Intel GPU.

use gres_mapper::examples;

use crate::fixtures::{mapped, step, task};

#[test]
fn under_per_task_they_share_out_its_tiles() {
    let composite = "ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE";
    for (tiles, tasks, words, variables, expected) in [
        (2, 4, "per-task", "", "0 1 2 3"),
        (2, 4, "per-task", composite, "0.0 0.1 1.0 1.1"),
        (2, 3, "per-task", "", "0 1 2,3"),
        (2, 3, "per-task", composite, "0.0 0.1 1"),
        (2, 8, "per-task", "", "0 0 1 1 2 2 3 3"),
        (4, 4, "per-task", "", "0,1 2,3 4,5 6,7"),
        (1, 4, "per-task", composite, "0 0 1 1"),
        (2, 2, "per-task", "", "0,1 2,3"),
        (2, 3, "repair", "", "0,1,2,3 0,1,2,3 0,1,2,3"),
    ] {
        let (mut node, step) = (examples::node("aurora").unwrap(), step("1,4", tasks));
        node.gpus.iter_mut().for_each(|gpu| gpu.tiles = tiles);
        let mask = |rank| {
            let env = mapped(&node, &step, words, &task(&node, &step, rank, variables));
            env.get("ZE_AFFINITY_MASK").unwrap().to_owned()
        };
        assert_eq!(
            (0..tasks).map(mask).collect::<Vec<_>>().join(" "),
            expected,
            "{words} {variables}"
        );
    }
}
