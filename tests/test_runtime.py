"""`show --runtime` compares our prediction with a runtime's own answer."""

import json
from pathlib import Path

import pytest
from cluster import REPORTED, slow
from products import TARGET, compile_c

pytestmark = pytest.mark.any_release
HERE = Path(__file__).parent
LIBRARIES = ("libcuda.so.1", "libamdhip64.so.6", "libze_loader.so.1")


def with_stand_ins(lab, node, **options):
    """A lab, and the line that makes the stand-in runtimes know its GPUs."""
    built = compile_c((HERE / "stand-ins/runtimes.c").read_text(), TARGET / "runtimes.so", "-shared", "-fPIC")
    copies = [f"{built}:/opt/lib/{name}" for name in LIBRARIES] + [f"{HERE}/gpu/check.py:/opt/check.py"]
    cluster = lab(node, copy=copies, **options)
    vendor = cluster.node.get("vendor", "nvidia")
    gpus = cluster.node["gpus"] if vendor == "amd" else sorted(cluster.node["gpus"], key=lambda gpu: gpu["pci"])
    file = "/dev/nvidia" if vendor == "nvidia" else "/dev/dri/renderD"
    items = [
        f"{file}{gpu['minor']},{gpu['pci']},{gpu.get('uuid', '-')}" for gpu in gpus for _ in range(gpu.get("tiles", 1))
    ]
    return cluster, f"export LD_LIBRARY_PATH=/opt/lib GPUS='{';'.join(items)}'\n"


@pytest.mark.long
@pytest.mark.parametrize("node", ["misordered8", "amd8", "intel6", slow("mi300")])
def test_it_confirms_a_mapping_and_says_when_it_cannot(lab, node):
    cluster, setup = with_stand_ins(lab, node)
    cluster.leave_free([1, 4])
    step = "srun -Q -n2 --gpus=2 --gpu-remap=per-task gpu-remap show --runtime"
    shown = [json.loads(line) for line in cluster.run(f"{setup}{step} --json").out.splitlines()]
    assert sorted(set(task["runtime"]["devices"]).pop() for task in shown) == sorted(
        cluster.gpu(at)["pci"] for at in (1, 4)
    )

    whole = "srun -Q --gpus=2 --gpu-remap gpu-remap show --runtime"
    assert "confirmed: " in cluster.run(setup + whole).out
    cluster.run("rm -f /usr/lib/*/libze_loader*", root=True)
    for before, said in {
        f"{setup}REVERSED=1": "does not list what was predicted",
        f"{setup}STATUS=803": "loads, but does not start",
        "": "library can be loaded",
    }.items():
        result = cluster.run(f"{before} {whole}", check=False)
        assert result.code == 1 and said in result.out, before


def test_it_shows_the_defect_as_the_runtime_has_it(lab):
    cluster, setup = with_stand_ins(lab, "reversed8")
    cluster.leave_free([1, 2, 3, 7])
    result = cluster.run(f"{setup}srun {REPORTED.removeprefix('-K')} gpu-remap show --runtime", check=False)
    assert (
        result.code == 1 and "allocated but hidden" in result.out and "CUDA lists 3 devices, as predicted" in result.out
    )
    cluster.run("rm -r /proc/driver/nvidia", root=True)
    unseen = cluster.run(f"{setup}gpu-remap show --runtime", check=False)
    assert unseen.code == 1 and "CUDA does not list what was predicted" in unseen.out


@pytest.mark.parametrize("node", ["reversed8", slow("amd8")])
def test_the_check_for_real_gpus_passes_and_fails_with_the_runtime(lab, node):
    cluster, setup = with_stand_ins(lab, node, programs=True)
    check = "python3 /opt/check.py gpu-remap"
    out = cluster.run(setup + check).out
    assert "first read" in out and "=0,0: " in out
    if node == "reversed8":
        lines = [f"0000{gpu['pci'].upper()}, {gpu['uuid']}" for gpu in cluster.node["gpus"]]
        for listing, verdict in {"\n".join(lines): "ok  ", "\n".join(lines[1:]): "FAIL"}.items():
            cluster.write("/usr/bin/nvidia-smi", f"#!/bin/sh\necho '{listing}'")
            assert f"{verdict} the driver's files" in cluster.run(setup + check, check=False).out
    wrong = cluster.run(f"{setup}REVERSED=1 {check}", check=False)
    assert wrong.code == 1 and "FAIL no variable" in wrong.out


@pytest.mark.slow
@pytest.mark.parametrize(("node", "name"), [("amd8", "HIP"), ("intel6", "Level Zero")])
def test_debians_real_libraries_load_and_find_no_device_behind_the_simulated_files(lab, node, name):
    result = lab(node, runtimes=True).run("srun --gpus=1 --gpu-remap gpu-remap show --runtime --json", check=False)
    runtime = json.loads(result.out)["runtime"]
    assert result.code == 1 and runtime["name"] == name and runtime["predicted"]
    assert runtime["devices"] == [] or "gives error" in runtime["error"]
