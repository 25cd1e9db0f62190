"""A healthy node is mapped as it really is: its cgroups, its file modes, its partitions and its sick neighbours."""

import pytest
from cluster import slow
from judge import load_node

HELD = [1, 2, 3, 7]
BY_PLUGIN_AND_EXEC = ("--gpu-remap={},strict", "gpu-remap exec --remap {},strict --")


@pytest.mark.parametrize("cgroup", [slow("v1"), "v2"])
@pytest.mark.parametrize("plugin", ["", "private=off"])
def test_a_step_that_takes_part_of_its_jobs_gpus(lab, cgroup, plugin):
    cluster = lab(plugin=plugin, cgroup=cgroup)
    cluster.leave_free(HELD)
    step = "salloc -Q -n4 --gpus=4 srun -n2 {} --gpu-remap=strict task-report"
    result = cluster.run(step.format("--gpus=2 --gpu-bind=none"))
    assert cluster.uses(result) == cluster.can_open(result) and len(cluster.uses(result)[0]) == 2
    assert cluster.uses(cluster.run(step.format("--gres=none"))) == [[], []]


@pytest.mark.parametrize(
    ("node", "file", "mode"), [("mig6", "nvidia-caps/nvidia-cap12", "444"), ("render4", "dri/renderD128", "660")]
)
def test_files_that_the_user_cannot_write(lab, node, file, mode):
    cluster = lab(node)
    assert cluster.run(f"stat -c %a /dev/{file}").out.strip() == mode
    cluster.leave_free([0, 3])
    for way in BY_PLUGIN_AND_EXEC:
        assert sorted(cluster.uses(cluster.srun(f"-n2 --gpus=2 {way.format('per-task')}"))) == [[0], [3]]


def test_partitions_keep_their_cards_domain_though_the_kernel_hides_the_others(lab):
    cluster = lab("mi300")
    cluster.leave_free([2, 7])
    hidden = cluster.run("srun --gpus=2 sh -c 'cat /sys/class/kfd/kfd/topology/nodes/*/properties'", check=False)
    assert hidden.err.count("Operation not permitted") == 6
    for way in BY_PLUGIN_AND_EXEC:
        flags = f"-n2 -c8 --gres-flags=disable-binding --gpus=2 --cpu-bind=map_cpu:0,1 {way.format('per-task')}"
        result = cluster.srun(flags, "GPU_REMAP_PCI_IDS")
        assert cluster.uses(result) == [[7], [2]]
        assert [report["GPU_REMAP_PCI_IDS"] for report in result.reports] == ["0000:85:00.0", "0000:05:00.0"]
    rsmi = "echo AutoDetect=rsmi >rsmi.conf; srun --gpus=2 gpu-remap snapshot --gres-conf rsmi.conf | grep -c renderD"
    assert cluster.run(rsmi).out.strip() == "8"


@pytest.mark.parametrize(("node", "held", "sick"), [("reversed8", HELD, "90"), ("detected4", [1, 2], "4b")])
def test_a_sick_gpu_that_the_step_cannot_open(lab, node, held, sick):
    cluster = lab(node)
    cluster.leave_free(held)
    cluster.run(f": >/proc/driver/nvidia/gpus/0000:{sick}:00.0/information", root=True)
    for way in BY_PLUGIN_AND_EXEC:
        result = cluster.srun(f"-n{len(held)} --gpus-per-task=1 --gpu-bind=none {way.format('repair')}")
        assert [sorted(gpus) for gpus in cluster.uses(result)] == [held] * len(held)
    cluster.run(f"srun --gpus={len(held)} --gpu-remap gpu-remap show")


@pytest.mark.any_release
def test_the_driver_is_asked_only_about_the_steps_gpus(lab):
    cluster = lab("crossed8", programs=True)
    script = """strace -f -o trace -e trace=%file -p "$(cat /run/slurm/n1.pid)" 2>attached & tracer=$!
        until grep -q attached attached; do sleep 0.02; done
        salloc -Q -n4 --gpus=4 srun -n2 --gpus=1 {}; kill $tracer; wait; rm attached; grep -c information trace"""
    assert cluster.run(script.format("--gpu-remap=per-task,nic true"), root=True).out.strip() == "1"
    assert cluster.run(script.format("gpu-remap exec true"), root=True).out.strip() == "2"


def test_slurms_own_autodetect_with_env_uuid(lab, build):
    flags = ["Name=gpu File=/dev/nvidia[0-3] Flags=env_uuid,nvidia_gpu_env"] * (build.release >= "26.05")
    cluster = lab("detected4", "default=repair", {"gres_conf": load_node("detected4")["gres_conf"] + flags})
    cluster.leave_free([1, 2, 3])
    sharing = "-n3 --gpus-per-task=1 --gres-flags=allow-task-sharing"
    for way in ("", "--gpu-remap=off gpu-remap exec --remap strict --"):
        result = cluster.srun(f"{sharing} {way}")
        assert sorted(cluster.uses(result)) == [[1], [2], [3]] and result.err == ""
        assert [report["CUDA_VISIBLE_DEVICES"].startswith("GPU-") for report in result.reports] == [bool(flags)] * 3
    assert cluster.uses(cluster.srun("--gpus=3")) == cluster.uses(cluster.srun("--gpus=3 --gpu-remap=off"))


def test_cards_that_ucx_cannot_drive_are_not_named(lab):
    first, second = load_node("crossed8")["nics"][:2]
    iwarp = first | {"name": "irdma0", "link_layer": "Ethernet", "rate": "25 Gb/sec (1X EDR)"}
    efa = second | {"name": "rdmap76s0", "link_layer": "Unknown", "rate": "100 Gb/sec (4X EDR)"}
    cluster = lab("crossed8", changes={"nics": [iwarp, efa]})
    flags, names = "-n2 --gpus=2 --gpu-remap=per-task,nic", "UCX_NET_DEVICES MV2_IBA_HCA MVP_IBA_HCA"
    result = cluster.srun(flags, names)
    assert "UCX" not in result.out and "HCA" not in result.out and len(result.messages) == 1
    cluster.run("echo '1: CA' >/sys/class/infiniband/irdma0/node_type", root=True)
    assert cluster.srun(flags, names).reports[0]["UCX_NET_DEVICES"] == "irdma0:1"


def test_two_jobs_do_not_crowd_the_first_of_equally_near_cards(lab):
    cluster = lab("virtual8")
    cluster.leave_free([2, 3])
    result = cluster.srun("-n2 --gpus=2 --gpu-remap=per-task,nic", "UCX_NET_DEVICES MVP_IBA_HCA")
    cards = [(report["UCX_NET_DEVICES"], report["MVP_IBA_HCA"]) for report in result.reports]
    assert cards == [("mlx5_2:1", "mlx5_2"), ("mlx5_3:1", "mlx5_3")]


@pytest.mark.any_release
def test_the_ports_that_manage_nvswitches_are_not_named(lab):
    ports = [nic | {"rate": "100 Gb/sec (2X HDR)"} for nic in load_node("crossed8")["nics"][:2]]
    cluster = lab("crossed8", changes={"model": "NVIDIA B200", "nics": ports})
    for way in BY_PLUGIN_AND_EXEC:
        result = cluster.srun(f"-n2 --gpus=2 {way.format('per-task,nic')}", "UCX_NET_DEVICES")
        assert "UCX" not in result.out and len(result.messages) == 1 and "may not reach other nodes" in result.err


@pytest.mark.any_release
def test_two_gpus_get_two_cards_and_not_two_ports_or_virtual_functions_of_one(lab):
    first = load_node("reversed8")["nics"][0]
    functions = [{"pci": "0000:0c:00.0"}, {"pci": "0000:0c:00.1"}, {"pci": "0000:0c:01.2", "physfn": "0000:0c:00.0"}]
    functions += [{"pci": "0000:0d:00.0"}, {"pci": "0000:0d:00.1"}]
    cluster = lab(changes={"nics": [first | one | {"name": f"mlx5_{at}"} for at, one in enumerate(functions)]})
    cluster.leave_free([0, 1])
    result = cluster.srun("-n4 --gpus=2 --cpu-bind=none --gpu-remap=per-task,nic", "MV2_IBA_HCA")
    assert [report["MV2_IBA_HCA"] for report in result.reports] == ["mlx5_0", "mlx5_1", "mlx5_3", "mlx5_4"]
