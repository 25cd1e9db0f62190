"""`show --runtime` and `selftest` over stand-ins for HIP and Level Zero, which can be made to disagree or fail."""

import json
from pathlib import Path

import pytest
from cluster import slow
from products import TARGET, compile_c

pytestmark = pytest.mark.any_release
HERE = Path(__file__).parent
LIBRARIES = ("libamdhip64.so.6", "libze_loader.so.1")


def with_stand_ins(lab, node, **options):
    """A lab, and the line that makes the stand-in runtimes know its GPUs."""
    built = compile_c((HERE / "stand-ins/runtimes.c").read_text(), TARGET / "runtimes.so", "-shared", "-fPIC")
    copies = [f"{built}:/opt/lib/{name}" for name in LIBRARIES] + [f"{HERE}/gpu/check.py:/opt/check.py"]
    cluster = lab(node, copy=copies, **options)
    gpus = cluster.node["gpus"]
    gpus = gpus if cluster.node["vendor"] == "amd" else sorted(gpus, key=lambda gpu: gpu["pci"])
    items = [
        f"/dev/dri/renderD{gpu['minor']},{gpu['pci']},{gpu.get('uuid', '-')}"
        for gpu in gpus
        for _ in range(gpu.get("tiles", 1))
    ]
    return cluster, f"export LD_LIBRARY_PATH=/opt/lib GPUS='{';'.join(items)}'\n"


@pytest.mark.thorough
@pytest.mark.parametrize("node", ["amd8", "intel6", slow("mi300")])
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


def test_selftest_tries_no_mask_that_selects_nothing(lab):
    """Intel's runtime crashes on such a mask, and so does the stand-in."""
    cluster, setup = with_stand_ins(lab, "intel6")
    out = cluster.run(f"{setup}ZE_FLAT_DEVICE_HIERARCHY=FLAT gpu-remap selftest", check=False).out
    assert "ZE_AFFINITY_MASK=0,12: " in out and "SIGSEGV" not in out and "predicted []" not in out
    shown = cluster.run(f"{setup}ZE_AFFINITY_MASK=99 gpu-remap show --runtime", check=False)
    assert shown.code == 1 and "ZE_AFFINITY_MASK selects no device" in shown.out


@pytest.mark.slow
@pytest.mark.parametrize(("node", "name"), [("amd8", "HIP"), ("intel6", "Level Zero")])
def test_debians_real_libraries_load_and_find_no_device_behind_the_simulated_files(lab, node, name):
    result = lab(node, runtimes=True).run("srun --gpus=1 --gpu-remap gpu-remap show --runtime --json", check=False)
    runtime = json.loads(result.out)["runtime"]
    assert result.code == 1 and runtime["name"] == name and runtime["predicted"]
    assert runtime["devices"] == [] or "gives error" in runtime["error"]
