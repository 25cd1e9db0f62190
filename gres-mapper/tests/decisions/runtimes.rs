//! How each runtime counts devices: what it makes of a variable, and what we therefore write.

use crate::fixtures::{unbound_task, uniform};
use gres_mapper::runtime::View;
use gres_mapper::{Node, StepKind, Vendor, examples};

use crate::fixtures::{assert_has, env, mapped, node_of, step, task, two_models, warnings};

fn with_uuids(mut node: Node) -> Node {
    for (at, gpu) in node.gpus.iter_mut().enumerate() {
        gpu.uuid = Some(format!("GPU-{at}f"));
    }
    node
}

#[test]
fn what_each_runtime_lists() {
    // The GRES index of each device, then the entries that select none.
    for (vendor, variables, expected) in [
        (Vendor::Nvidia, "", "1 2 3 |"),
        (Vendor::Nvidia, "CUDA_VISIBLE_DEVICES=2,0", "3 1 |"),
        (Vendor::Nvidia, "CUDA_VISIBLE_DEVICES=0,7,1", "1 | 7 1"),
        (Vendor::Nvidia, "CUDA_VISIBLE_DEVICES=0,0", "| 0"),
        (Vendor::Nvidia, "CUDA_VISIBLE_DEVICES=-1", "|"),
        (
            Vendor::Nvidia,
            "CUDA_VISIBLE_DEVICES=GPU-2,GPU-",
            "2 | GPU-",
        ),
        (Vendor::Nvidia, "CUDA_VISIBLE_DEVICES=GPU-0f", "| GPU-0f"),
        (Vendor::Nvidia, "CUDA_VISIBLE_DEVICES=MIG-e5", "? |"),
        (
            Vendor::Nvidia,
            "CUDA_VISIBLE_DEVICES=1gpu2,0x2,+2",
            "2 1 3 |",
        ),
        (Vendor::Nvidia, "CUDA_VISIBLE_DEVICES=0,GPU-2", "1 | GPU-2"),
        (Vendor::Nvidia, "CUDA_VISIBLE_DEVICES=GPU-2,0", "2 | 0"),
        (
            Vendor::Amd,
            "ROCR_VISIBLE_DEVICES=2,1 CUDA_VISIBLE_DEVICES=1",
            "2 |",
        ),
        (Vendor::Amd, "ROCR_VISIBLE_DEVICES=2,2", "3 | 2"),
        (
            Vendor::Amd,
            "HIP_VISIBLE_DEVICES=0 CUDA_VISIBLE_DEVICES=1",
            "1 |",
        ),
        (
            Vendor::Amd,
            "HIP_VISIBLE_DEVICES= CUDA_VISIBLE_DEVICES=1",
            "|",
        ),
        (Vendor::Intel, "ZE_AFFINITY_MASK=2,0.1,3", "3 | 0.1 3"),
        (Vendor::Intel, "ZE_AFFINITY_MASK=", "1 2 3 |"),
    ] {
        let node = with_uuids(node_of(vendor, 4));
        let env = env(variables);
        let view = View::new(&node, vendor, &node.files()[1..], &env);
        let index = |device: &gres_mapper::runtime::Device| {
            device
                .index(&node)
                .map_or("?".into(), |index| index.to_string())
        };
        let mut words: Vec<String> = view.devices.iter().map(index).collect();
        words.push("|".into());
        words.extend(view.missing.iter().map(|(_, entry)| entry.to_string()));
        assert_eq!(words.join(" "), expected, "{variables}");
    }
    let node = two_models();
    let in_order =
        |variables| View::new(&node, Vendor::Nvidia, &node.files(), &env(variables)).in_order;
    assert_eq!(
        ["", "CUDA_DEVICE_ORDER=PCI_BUS_ID"].map(in_order),
        [false, true]
    );
}

#[test]
fn level_zero_counts_tiles_and_cannot_reorder() {
    let node = examples::node("aurora").unwrap();
    let cards = "ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE";
    for (cpus, variables, words, expected, warning) in [
        (
            ["0", "99"],
            "",
            "per-task",
            "ZE_AFFINITY_MASK=2,3 CUDA_VISIBLE_DEVICES",
            "",
        ),
        (
            ["0", "99"],
            "",
            "by-rank",
            "ZE_AFFINITY_MASK=0,1,2,3 GPU_REMAP_DEVICE=2",
            "counts tiles",
        ),
        (
            ["0", "99"],
            cards,
            "by-rank",
            "ZE_AFFINITY_MASK=0,1 GPU_REMAP_DEVICE=1",
            "",
        ),
        (
            ["99", "0"],
            cards,
            "by-rank",
            "ZE_AFFINITY_MASK=0,1 GPU_REMAP_DEVICE=0",
            "cannot reorder",
        ),
        (
            ["0", "99"],
            cards,
            "uuid",
            "ZE_AFFINITY_MASK=0,1",
            "by number alone",
        ),
    ] {
        let mut step = step("0,4", 2);
        step.set_task_cpus(cpus.map(|cpus| cpus.parse().unwrap()).to_vec());
        let task = task(
            &node,
            &step,
            1,
            &format!("{variables} CUDA_VISIBLE_DEVICES=0"),
        );
        assert_has(&mapped(&node, &step, words, &task), expected);
        let said = warnings(&node, &step, words, &task);
        assert!(
            said.contains(warning) && said.is_empty() == warning.is_empty(),
            "{said}"
        );
    }
}

#[test]
fn uuids_select_only_where_the_cgroup_keeps_jobs_apart() {
    for (constrained, kind, words, expected) in [
        (
            true,
            StepKind::Tasks,
            "uuid",
            "CUDA_VISIBLE_DEVICES=GPU-1f,GPU-3f GPU_DEVICE_ORDINAL=0,1",
        ),
        (
            true,
            StepKind::Launcher,
            "uuid,local-rank",
            "CUDA_VISIBLE_DEVICES=GPU-1f,GPU-3f LOCAL_RANK",
        ),
        (
            false,
            StepKind::Tasks,
            "uuid",
            "CUDA_VISIBLE_DEVICES=1,3 CUDA_DEVICE_ORDER GPU_REMAP_UUIDS=GPU-1f,GPU-3f",
        ),
        (
            true,
            StepKind::Standalone,
            "local-rank",
            "SLURM_STEP_GPUS LOCAL_RANK=1 GPU_REMAP_PCI_IDS=0000:02:00.0,0000:04:00.0",
        ),
    ] {
        let mut node = with_uuids(uniform(4));
        node.constrained = constrained;
        let mut step = step("1,3", 4);
        step.kind = kind;
        assert_has(
            &mapped(&node, &step, words, &task(&node, &step, 3, "")),
            expected,
        );
    }
}

#[test]
fn without_constraindevices_a_number_of_two_models_stays_but_names_no_known_gpu() {
    let mut node = two_models();
    node.constrained = false;
    let step = step("1,2", 2);
    let env = mapped(&node, &step, "per-task", &task(&node, &step, 1, ""));
    assert_has(
        &env,
        "CUDA_VISIBLE_DEVICES=2 GPU_REMAP_PCI_IDS CUDA_DEVICE_ORDER",
    );
}

#[test]
fn mig_instances_cannot_keep_by_ranks_promise() {
    let mut node = uniform(2);
    for (at, gres) in node.gres.iter_mut().enumerate() {
        gres.uuid = Some(format!("MIG-{at}"));
    }
    for (held, warning) in [("0,1", "first MIG instance"), ("1", "")] {
        let step = step(held, 2);
        let said = warnings(&node, &step, "by-rank", &task(&node, &step, 0, ""));
        assert!(
            said.contains(warning) && said.is_empty() == warning.is_empty(),
            "{said}"
        );
    }
    node.gres[0].uuid = None;
    let step = step("0,1", 2);
    assert!(
        gres_mapper::plan(&node, &step, Default::default())
            .unwrap()
            .map(&unbound_task(&node, &step, 0))
            .is_err()
    );
    node.constrained = false;
    assert_has(
        &mapped(&node, &step, "repair", &task(&node, &step, 0, "")),
        "CUDA_VISIBLE_DEVICES=0,MIG-1",
    );
}

#[test]
fn the_gpus_that_the_second_of_two_tasks_is_expected_to_use() {
    let node = uniform(4);
    for (variables, expected) in [
        ("", "1"),
        ("CUDA_VISIBLE_DEVICES=3,2,1,0 GPU_REMAP_DEVICE=2", "1,0"),
        ("CUDA_VISIBLE_DEVICES=2,3 GPU_REMAP_DEVICE=0", "2,3"),
        ("CUDA_VISIBLE_DEVICES=2,3", "2,3"),
        ("CUDA_VISIBLE_DEVICES=1,2,3", "2"),
        (
            "CUDA_VISIBLE_DEVICES=1,2,3 SLURMD_TRES_BIND=gres/gpu:closest",
            "1,2,3",
        ),
        ("CUDA_VISIBLE_DEVICES=", ""),
    ] {
        let env = env(variables);
        let own = View::new(&node, Vendor::Nvidia, &node.files(), &env).own_gpus(&env, 1, 2, 4);
        assert_eq!(
            gres_mapper::text::listed(own.iter().map(|gpu| gpu.minor)),
            expected,
            "{variables}"
        );
    }
}

#[test]
fn hip_skips_a_repeated_index_and_level_zero_takes_a_tile_only_among_cards() {
    let listed = |vendor, variables: &str| {
        let mut node = node_of(vendor, 3);
        if vendor == Vendor::Intel {
            node.gpus.iter_mut().for_each(|gpu| gpu.tiles = 2);
        }
        let (open, env) = (node.open_with(&step("0-2", 1).gpus), env(variables));
        let devices = gres_mapper::runtime::View::new(&node, vendor, &open, &env).devices;
        let minors = devices
            .iter()
            .map(|device| device.gpu.unwrap().minor.0 - 128);
        minors.collect::<Vec<_>>()
    };
    assert_eq!(listed(Vendor::Amd, "HIP_VISIBLE_DEVICES=1,1,0"), [1, 0]);
    assert_eq!(listed(Vendor::Amd, "CUDA_VISIBLE_DEVICES=1,1,0"), [1, 0]);
    assert_eq!(listed(Vendor::Amd, "ROCR_VISIBLE_DEVICES=1,1,0"), [1]);
    assert_eq!(listed(Vendor::Nvidia, "CUDA_VISIBLE_DEVICES=1,1,0"), [0; 0]);
    let mask = "ZE_AFFINITY_MASK=0.1,1.2,2 ZE_FLAT_DEVICE_HIERARCHY";
    assert_eq!(listed(Vendor::Intel, &format!("{mask}=COMPOSITE")), [0, 2]);
    assert_eq!(listed(Vendor::Intel, &format!("{mask}=FLAT")), [1]);
    assert_eq!(listed(Vendor::Intel, &format!("{mask}=COMBINED")), [1]);
}
