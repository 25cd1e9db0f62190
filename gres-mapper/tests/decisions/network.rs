//! Which card the option `nic` names.

use crate::fixtures::uniform;
use gres_mapper::placement::nearest_ports;
use gres_mapper::{Locality, Node, PciAddress, Port};

use crate::fixtures::{assert_has, mapped, step, task, warnings};

fn node(gpus: u8, cards: usize) -> Node {
    let mut node = uniform(gpus);
    node.ports = (0..cards)
        .map(|at| Port::new(&format!("mlx5_{at}"), 1, 200))
        .collect();
    node
}

#[test]
fn equally_near_cards_go_by_the_gpus_place_on_the_node() {
    for (gpus, cards, held, tasks, words, expected) in [
        (4, 4, "2,3", 2, "per-task,nic", "mlx5_2 mlx5_3"),
        (4, 4, "1,3", 2, "repair,nic", "mlx5_1 mlx5_3"),
        (4, 4, "3", 1, "repair,nic", "mlx5_3"),
        (4, 4, "0,2", 1, "repair,nic", "mlx5_0:mlx5_2"),
        (4, 2, "1,2", 2, "by-rank,nic", "mlx5_1 mlx5_0"),
        // A task gets the cards of all its GPUs.
        (
            4,
            4,
            "0-3",
            2,
            "per-task,nic",
            "mlx5_0:mlx5_1 mlx5_2:mlx5_3",
        ),
        (4, 4, "0-3", 2, "by-rank,nic", "mlx5_0:mlx5_1 mlx5_2:mlx5_3"),
        // Tasks that share a GPU take turns among its cards, and leave those of other GPUs.
        (2, 4, "1", 3, "per-task,nic", "mlx5_1 mlx5_3 mlx5_1"),
        (2, 4, "1", 3, "repair,nic", "mlx5_1 mlx5_3 mlx5_1"),
    ] {
        let (node, step) = (node(gpus, cards), step(held, tasks));
        let card = |rank| {
            mapped(&node, &step, words, &task(&node, &step, rank, ""))
                .get("MV2_IBA_HCA")
                .unwrap()
                .to_owned()
        };
        assert_eq!(
            (0..tasks).map(card).collect::<Vec<_>>().join(" "),
            expected,
            "{words} on {held}"
        );
    }
}

#[test]
fn both_of_mvapichs_variables_are_set_unless_the_user_set_either() {
    let (node, step) = (node(2, 2), step("1", 1));
    for (variables, expected) in [
        (
            "",
            "UCX_NET_DEVICES=mlx5_1:1 MV2_IBA_HCA=mlx5_1 MVP_IBA_HCA=mlx5_1",
        ),
        (
            "MV2_IBA_HCA=mine",
            "UCX_NET_DEVICES=mlx5_1:1 MV2_IBA_HCA=mine MVP_IBA_HCA",
        ),
        ("MVP_IBA_HCA=mine", "MV2_IBA_HCA MVP_IBA_HCA=mine"),
        (
            "UCX_NET_DEVICES=mine",
            "UCX_NET_DEVICES=mine MVP_IBA_HCA=mlx5_1",
        ),
    ] {
        assert_has(
            &mapped(&node, &step, "nic", &task(&node, &step, 0, variables)),
            expected,
        );
    }
}

#[test]
fn a_port_that_ucx_cannot_drive_is_never_named() {
    let (mut node, step) = (node(2, 2), step("0", 1));
    let task = task(&node, &step, 0, "");
    (
        node.ports[0].foreign_transport,
        node.ports[0].infiniband,
        node.ports[0].rate,
    ) = (true, false, 400);
    assert_has(
        &mapped(&node, &step, "nic", &task),
        "UCX_NET_DEVICES=mlx5_1:1",
    );
    node.ports.truncate(1);
    assert_has(
        &mapped(&node, &step, "nic", &task),
        "UCX_NET_DEVICES MV2_IBA_HCA MVP_IBA_HCA",
    );
    assert!(warnings(&node, &step, "nic", &task).contains("no active port"));
}

#[test]
fn ethernet_beats_infiniband_only_if_it_is_faster_and_no_management_port() {
    for (infiniband, ethernet, expected) in [
        (200, 400, "mlx5_1"),
        (200, 200, "mlx5_0"),
        (200, 100, "mlx5_0"),
        (40, 50, "mlx5_0"),
    ] {
        let mut node = node(1, 2);
        node.ports[0].rate = infiniband;
        node.ports[1].rate = ethernet;
        node.ports[1].infiniband = false;
        assert_eq!(
            nearest_ports(&node, &Locality::default())[0].card,
            expected,
            "{infiniband} and {ethernet}"
        );
    }
}

#[test]
fn without_a_table_of_distances_a_card_in_the_gpus_own_domain_is_nearest() {
    let mut node = node(1, 2);
    node.gpus[0].locality.numa = Some(1);
    node.ports[0].locality.numa = Some(0);
    node.ports[1].locality.numa = Some(1);
    assert_eq!(
        nearest_ports(&node, &node.gpus[0].locality),
        [&node.ports[1]]
    );
}

#[test]
fn unplaced_tasks_that_pick_one_gpu_by_rank_take_its_cards_in_turn() {
    let node = node(2, 4);
    let step = step("0,1", 4);
    for (rank, card) in ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"]
        .into_iter()
        .enumerate()
    {
        assert_has(
            &mapped(&node, &step, "nic", &task(&node, &step, rank, "")),
            &format!("MV2_IBA_HCA={card}"),
        );
    }
}

#[test]
fn slingshot_beats_other_cards_and_is_named_to_libfabric_alone() {
    let mut node = gres_mapper::examples::node("lumi-g").unwrap();
    node.ports.push(Port::new("mlx5_0", 1, 400));
    node.ports[1].active = false;
    for (held, variables, expected) in [
        (
            "5",
            "",
            "FI_CXI_DEVICE_NAME=cxi2 UCX_NET_DEVICES MV2_IBA_HCA",
        ),
        ("0,1,7", "", "FI_CXI_DEVICE_NAME=cxi0,cxi3"),
        ("2", "", "FI_CXI_DEVICE_NAME=cxi0"),
        ("5", "FI_CXI_DEVICE_NAME=mine", "FI_CXI_DEVICE_NAME=mine"),
    ] {
        let step = step(held, 1);
        assert_has(
            &mapped(&node, &step, "nic", &task(&node, &step, 0, variables)),
            expected,
        );
    }
}

#[test]
fn a_port_that_may_only_manage_nvswitches_is_never_named() {
    let other = |rate: u32, change: fn(&mut Port)| {
        let mut port = Port::new("other", 1, rate);
        change(&mut port);
        Some(port)
    };
    let efa: fn(&mut Port) = |port| (port.infiniband, port.foreign_transport) = (false, true);
    for (model, beside, expected) in [
        ("NVIDIA B200", None, None),
        (
            "NVIDIA B300 SXM6 AC",
            other(400, |port| port.active = false),
            None,
        ),
        (
            "NVIDIA B200",
            other(25, |port| port.infiniband = false),
            None,
        ),
        (
            "NVIDIA B200",
            other(100, |port| port.infiniband = false),
            Some("other"),
        ),
        ("NVIDIA B200", other(400, |_| {}), Some("other")),
        ("Unknown", other(400, efa), None),
        ("NVIDIA GB200", other(100, efa), Some("mlx5_0")),
        ("NVIDIA A100", None, Some("mlx5_0")),
    ] {
        let (mut node, step) = (node(1, 1), step("0", 1));
        node.gpus[0].model = model.to_owned();
        node.ports[0].rate = 100;
        node.ports.extend(beside);
        let task = task(&node, &step, 0, "");
        assert_eq!(
            mapped(&node, &step, "nic", &task).get("MV2_IBA_HCA"),
            expected,
            "{model}"
        );
        let is_told = warnings(&node, &step, "nic", &task).contains("may not reach other nodes");
        assert_eq!(is_told, expected.is_none());
    }
}

#[test]
fn cards_are_dealt_out_before_their_ports_and_virtual_functions_are_their_card() {
    // A letter for each port's card, in capitals for a virtual function.
    for (ports, gpus, tasks, expected) in [
        ("aabb", 2, 2, "0 2"),
        ("aabb", 4, 4, "0 2 1 3"),
        ("aabb", 1, 4, "0 2 1 3"),
        ("aabb", 2, 4, "0 1 2 3"),
        ("aAAAb", 4, 4, "0 4 0 4"),
        ("AAB", 4, 4, "0 2 1 2"),
    ] {
        let mut node = node(gpus, ports.len());
        for (port, card) in node.ports.iter_mut().zip(ports.bytes()) {
            port.adapter = Some(PciAddress::new(
                0,
                u16::from(card.to_ascii_lowercase()) << 8,
            ));
            port.virtual_function = card.is_ascii_uppercase();
        }
        let step = step(&format!("0-{}", gpus - 1), tasks);
        let card = |rank| {
            let env = mapped(&node, &step, "per-task,nic", &task(&node, &step, rank, ""));
            env.get("MV2_IBA_HCA").unwrap().replace("mlx5_", "")
        };
        assert_eq!(
            (0..tasks).map(card).collect::<Vec<_>>().join(" "),
            expected,
            "{ports}"
        );
    }
}
