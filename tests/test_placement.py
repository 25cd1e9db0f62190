"""`by-rank` and `per-task` give each task the GPU and the card nearest its CPUs. In the lab, CPU N is NUMA domain N."""

import pytest
import runtimes
from cluster import slow
from judge import load_node

HELD = [1, 2, 5, 7]
CROSSED = "-n4 --gpus-per-task=1 --cpu-bind=map_cpu:0,1,1,0"
OURS = "GPU_REMAP_DEVICE LOCAL_RANK UCX_NET_DEVICES MV2_IBA_HCA NCCL_IB_HCA"


@pytest.fixture
def crossed(lab):
    cluster = lab("crossed8")
    cluster.leave_free(HELD)
    return cluster


def own_gpus(cluster, result):
    return [gpus[int(report["GPU_REMAP_DEVICE"])] for gpus, report in zip(cluster.uses(result), result.reports)]


@pytest.mark.parametrize("nodes", [slow(1), 2])
@pytest.mark.parametrize("mode", ["by-rank", "per-task"])
def test_tasks_get_gpus_and_cards_in_their_own_domain_and_peers_stay_openable(lab, nodes, mode):
    cluster = lab("crossed8", nodes=nodes)
    cluster.leave_free(HELD)
    flags = f"-N{nodes} -n{4 + 8 * (nodes - 1)} --gpus-per-task=1 --cpu-bind=map_cpu:0,1,1,0"
    result = cluster.srun(f"{flags} --gpu-remap={mode},nic,local-rank,strict", OURS)
    own, cards = own_gpus(cluster, result), {nic["name"]: nic for nic in cluster.node["nics"]}
    assert own[:4] == [5, 1, 2, 7]
    assert sorted(own[4:]) == list(range(8 * (nodes - 1)))
    assert cluster.can_open(result) == [HELD] * 4 + [list(range(8))] * 8 * (nodes - 1)
    for report, gpu, sees in zip(result.reports, own, cluster.uses(result)):
        card = cards[report["MV2_IBA_HCA"]]
        assert cluster.gpu(gpu)["numa"] == card["numa"] == int(report["cpus"])
        assert card["upstream"][0] == cluster.gpu(gpu)["upstream"][0]
        assert report["UCX_NET_DEVICES"] == f"{card['name']}:1" and "NCCL_IB_HCA" not in report
        assert report["LOCAL_RANK"] == report["GPU_REMAP_DEVICE"] == (report["local"] if mode == "by-rank" else "0")
        assert sees == ([gpu] if mode == "per-task" else own[:4] if report["node"] == "n1" else own[4:])


@pytest.mark.slow
def test_more_tasks_than_gpus_fewer_and_unbound_ones(crossed):
    for flags, expected in {
        "-n6 --gpus=4 --cpu-bind=map_cpu:0,0,0,1,1,1 --gpu-remap=per-task": [[5], [5], [7], [1], [1], [2]],
        "-n8 --ntasks-per-gpu=2 --cpu-bind=map_cpu:1,0 --gpu-remap=per-task": [[1], [5], [1], [5], [2], [7], [2], [7]],
        "-n6 --gpus=4 --cpu-bind=map_cpu:0,1 --gpu-remap=by-rank": [[5, 1, 7, 2]] * 6,
        "-n2 --gpus-per-task=2 --cpu-bind=map_cpu:0,1 --gpu-remap=per-task": [[5, 7], [1, 2]],
        "-n2 --gpus-per-task=2 --cpu-bind=map_cpu:0,1 --gpu-remap=by-rank": [[5, 7, 1, 2]] * 2,
        "-n3 --gpus=4 --cpu-bind=map_cpu:0,1,1 --gpu-remap=per-task": [[5, 7], [1], [2]],
        "-n4 --gpus=4 --cpu-bind=none --gpu-remap=per-task": [[1], [2], [5], [7]],
    }.items():
        assert crossed.uses(crossed.srun(f"{flags},strict")) == expected, flags


def test_any_distribution_and_cpu_binding(lab):
    cluster = lab("crossed8", nodes=2)
    for flags in (
        "--ntasks-per-node=2 --exclusive -m block:block --cpu-bind=cores",
        "--ntasks-per-node=2 --exclusive -m cyclic:block --cpu-bind=threads",
        "--ntasks-per-node=8 -m cyclic --cpu-bind=mask_cpu:2,1",
        "--ntasks-per-node=8 -m plane=2 --cpu-bind=map_cpu:1*4,0*4",
    ):
        result = cluster.srun(f"-N2 --gpus-per-node=8 {flags} --gpu-remap=per-task,strict")
        for node in ("n1", "n2"):
            here = [
                (report["cpus"], gpus)
                for report, gpus in zip(result.reports, cluster.uses(result))
                if report["node"] == node
            ]
            assert sorted(gpu for _, gpus in here for gpu in gpus) == list(range(8))
            assert all(str(cluster.gpu(gpu)["numa"]) == cpus for cpus, gpus in here for gpu in gpus), flags


def test_a_numa_node_of_minus_one_falls_back_on_the_local_cpus(crossed):
    crossed.run("for file in /sys/bus/pci/devices/*/numa_node; do echo -1 >$file; done", root=True)
    assert crossed.uses(crossed.srun(f"{CROSSED} --gpu-remap=per-task,strict")) == [[5], [1], [2], [7]]


def test_a_binding_that_sbatch_implied_is_lifted_too(crossed):
    result = crossed.sbatch("-n4 --gpus-per-task=1 --gpu-remap=by-rank", "srun --cpu-bind=map_cpu:0,1,1,0 task-report")
    assert crossed.uses(result) == [[5, 1, 2, 7]] * 4


@pytest.mark.slow
def test_nic_keeps_the_users_value_and_passes_over_cards_that_are_down(crossed):
    crossed.run("echo '1: DOWN' >/sys/class/infiniband/mlx5_2/ports/1/state", root=True)
    result = crossed.run(f"UCX_NET_DEVICES=mine srun {CROSSED} --gpu-remap=per-task,nic task-report {OURS}")
    assert [report["UCX_NET_DEVICES"] for report in result.reports] == ["mine"] * 4
    assert [report["MV2_IBA_HCA"] for report in result.reports] == ["mlx5_3", "mlx5_0", "mlx5_1", "mlx5_3"]


@pytest.mark.slow
def test_nic_without_a_card_says_so_and_sets_nothing(lab):
    cluster = lab("misordered8")
    result = cluster.srun("-n2 --gpus=2 --gpu-remap=per-task,nic", OURS)
    assert "UCX" not in result.out and "MV2" not in result.out
    assert len(result.messages) == 1 and "no active port" in result.err


def test_the_batch_script_and_an_interactive_shell_keep_all_their_gpus(lab):
    cluster = lab("crossed8", slurm_conf=["LaunchParameters=use_interactive_step"])
    cluster.leave_free(HELD)
    flags = "-n4 --gpus-per-task=1 --gpu-remap=per-task,local-rank"
    cluster.write("/usr/bin/one-report", f"#!/bin/bash\ntask-report {OURS}")
    shell = cluster.run(
        f"script -qec 'SHELL=/usr/bin/one-report salloc -Q {flags}' /dev/null | grep -o 'task=[[:print:]]*'"
    )
    for result in (cluster.sbatch(flags, "one-report"), shell):
        assert cluster.uses(result) == [HELD]
        assert "LOCAL_RANK" not in result.out and "GPU_REMAP_DEVICE" not in result.out


@pytest.mark.slow
def test_a_task_gets_the_cards_of_all_its_gpus(crossed):
    result = crossed.srun("-n2 --gpus=4 --cpu-bind=map_cpu:0,1 --gpu-remap=per-task,nic", OURS)
    assert [report["UCX_NET_DEVICES"] for report in result.reports] == ["mlx5_2:1,mlx5_3:1", "mlx5_0:1,mlx5_1:1"]


@pytest.mark.any_release
def test_slingshot_cards_are_named_to_libfabric(lab):
    cards = load_node("crossed8")["nics"]
    cards[1] |= {"operstate": "unknown"}
    cards[3] |= {"operstate": "unknown", "carrier": 0}
    cluster = lab("crossed8", changes={"nics": [], "slingshot": cards})
    cluster.leave_free(HELD)
    result = cluster.srun(f"{CROSSED} --gpu-remap=per-task,nic,strict", f"FI_CXI_DEVICE_NAME {OURS}")
    assert cluster.uses(result) == [[5], [1], [2], [7]] and "UCX" not in result.out
    assert [report["FI_CXI_DEVICE_NAME"] for report in result.reports] == ["cxi2", "cxi0", "cxi1", "cxi2"]
    doctor = cluster.run("FI_CXI_DEVICE_NAME=cxi0,cxi3 srun --gpus=1 gpu-remap doctor", check=False)
    assert "names cxi3, which is down" in doctor.out and "names cxi0" not in doctor.out


@pytest.mark.any_release
def test_tasks_that_share_an_intel_card_share_out_its_tiles(lab):
    cluster = lab("intel6")
    for hierarchy in ("FLAT", "COMPOSITE"):
        result = cluster.run(
            f"ZE_FLAT_DEVICE_HIERARCHY={hierarchy} srun -n12 --gpus=6 --gpu-remap=per-task task-report"
        )
        used = sorted(runtimes.tiles(cluster.node, report) for report in result.reports)
        assert used == [[(minor, tile)] for minor in range(128, 134) for tile in (0, 1)]


@pytest.mark.parametrize("way", ["--gpu-remap={}", "gpu-remap exec --remap {} --"])
@pytest.mark.slow
def test_spare_tasks_on_unequal_nodes(lab, way):
    cluster = lab("crossed8", nodes=2)
    cluster.leave_free([1, 5])
    flags, each = "-N2 -n5 --ntasks-per-node=3 --gpus-per-node=2 --cpu-bind=none", [[1], [5]]
    first = cluster.srun(f"{flags} {way.format('per-task,spare-first,nic,strict')}", OURS)
    assert cluster.uses(first)[:3] == [[1, 5], *each] and [len(gpus) for gpus in cluster.uses(first)[3:]] == [1, 1]
    assert ["GPU_REMAP_DEVICE" in report for report in first.reports] == [False] + [True] * 4
    assert all("UCX_NET_DEVICES" in report for report in first.reports)
    last = way.format("per-task,spare-last,strict")
    programs = f"0-1 {'' if last[0] == '-' else last} task-report\n* {'' if last[0] == '-' else last} task-report HOME"
    cluster.write("/tmp/programs", programs, mode="644")
    result = cluster.run(f"srun {flags} {last if last[0] == '-' else ''} --multi-prog programs")
    assert cluster.uses(result)[:3] == [*each, [1, 5]]
    cluster.run(f"srun {flags} {last} gpu-remap doctor")
    shown = cluster.run(f"srun {flags} {last} gpu-remap show").out.split("3 tasks on n1\n")[1]
    assert [line.split()[1] for line in shown.splitlines()[1:4]] == [str(gpu) for (gpu,) in each] + ["-"]


@pytest.mark.any_release
def test_nic_names_no_card_where_they_lie_on_different_subnets(lab):
    cards = load_node("reversed8")["nics"]
    cards[2] |= {"subnet": "fe80:0000:0000:0001"}
    result = lab(changes={"nics": cards}).srun("-n2 --gpus=2 --gpu-remap=per-task,nic,strict", "UCX_NET_DEVICES")
    assert (
        "UCX_NET_DEVICES" not in result.out
        and len(result.messages) == 1
        and "different InfiniBand subnets" in result.err
    )
