"""NVIDIA's real CUDA and NVML judge what tasks get, and our reading of CUDA's variables."""

import json
import shlex
from pathlib import Path
from random import Random

import pytest
import runtimes
from cluster import REPORTED, slow

HELD = [1, 2, 3, 7]


def listed_by_cuda(cluster, result):
    assert result.reports and all(runtimes.real_runtime_agrees(cluster.node, report) for report in result.reports)
    indices = {cluster.gpu(index)["pci"]: index for index in range(len(cluster.node["slurm_minors"]))}
    return [[indices[address] for address in report["cuda"].split(",") if address] for report in result.reports]


@pytest.mark.parametrize(("node", "constrain"), [("reversed8", "yes"), ("misordered8", "yes"), slow("crossed8", "no")])
def test_each_mode(lab, node, constrain):
    cluster = lab(node, "default=repair", vendors=True, constrain=constrain)
    cluster.leave_free(HELD)
    on_stock = listed_by_cuda(cluster, cluster.srun(f"{REPORTED} --gpu-remap=off"))
    assert list(map(len, on_stock)) == [3 if constrain == "yes" else 4] * 4
    for flags in ("--gpu-bind=none", "--gpu-bind=none --gpu-remap", "--gpu-remap=by-rank"):
        lists = listed_by_cuda(cluster, cluster.srun(f"-n4 --gpus-per-task=1 {flags}"))
        assert lists == lists[:1] * 4 and sorted(lists[0]) == HELD
    for value in ("repair", "per-task", "auto", "per-task,uuid"):
        lists = listed_by_cuda(cluster, cluster.srun(f"-n4 --gpus-per-task=1 --gpu-remap={value}"))
        assert sorted(lists) == [[gpu] for gpu in HELD]
    by_exec = cluster.run("srun -n4 --gpus=4 gpu-remap exec --remap per-task -- task-report")
    assert sorted(listed_by_cuda(cluster, by_exec)) == [[gpu] for gpu in HELD]


def random_list(chance, uuids):
    def number():
        at = chance.randrange(5)
        odd = [
            f" {at}",
            f"\t{at}",
            f"{at} ",
            f"0x{at}",
            f"0{at}",
            f"+{at}",
            f"-{at}",
            f"{at}gpu2",
            f"{at} 1",
            f"{at}.5",
        ]
        odd += ["", "all", f"+ {at}", str(at + 2**32), str(at + 2**64), f"{at};1"]
        return chance.choice(odd) if chance.random() < 0.4 else str(at % 4)

    def uuid():
        whole = chance.choice(uuids)
        digits = whole.removeprefix("GPU-")
        odd = [whole[:12], whole[:5], whole[:13], whole.upper(), whole.lower(), f"GPU-{digits.replace('-', '')}"]
        odd += [f" {whole}", f"{whole} ", f"{whole}0", f"{whole[:9]} ", f"{whole[:9]}x", "GPU-", f"GPU{digits}"]
        odd += [f"{whole[:10]}x", f"{whole[:9]}-{whole[9:]}", f"{whole[:-1]}x"]
        return chance.choice([*odd, f"GPU--{digits}"]) if chance.random() < 0.5 else whole

    usual, other = chance.sample([number, uuid], 2)
    return ",".join((other if chance.random() < 0.15 else usual)() for _ in range(chance.randrange(5)))


@pytest.mark.any_release
@pytest.mark.parametrize(("node", "count"), [("misordered8", 80), slow("misordered8", 1500), slow("typed4", 500)])
def test_show_lists_what_cuda_does(lab, node, count):
    cluster = lab(node, vendors=True)
    cluster.leave_free(HELD if node == "misordered8" else range(4))
    chance, uuids = Random(count), [gpu["uuid"] for gpu in cluster.node["gpus"]]
    lists = ["0 1", "1gpu2,2", "0x2", f"0,{uuids[1]}", *(random_list(chance, uuids) for _ in range(count))]
    both = "sh -c 'echo $(cuda-devices) $(gpu-remap show --json)'"
    lines = [f"CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={shlex.quote(text)} {both}" for text in lists]
    cluster.write("/tmp/all", "\n".join(["#!/bin/bash", *lines]))
    answers = cluster.run("srun --gpus=4 all").out.splitlines()
    differing = {}
    for text, answer in zip(lists, answers, strict=True):
        real, brace, shown = answer.partition("{")
        ours = ",".join(gpu["pci"] for gpu in json.loads(brace + shown)["gpus"] if gpu["ordinal"] is not None)
        if ours != real.strip():
            differing[text] = real
            print(f"{text!r}: CUDA lists {real}, and show {ours}")
    assert not differing and answers[0].startswith("0000:")


@pytest.mark.any_release
def test_an_invalid_device_order_leaves_no_gpu_and_is_a_finding(lab):
    cluster = lab(vendors=True)
    for order in ("pci_bus_id", "''", "'PCI_BUS_ID '"):
        step = f"CUDA_DEVICE_ORDER={order} srun -Q --gpus=2"
        assert cluster.run(f"{step} cuda-devices").out == "\n"
        for command in ("doctor -- true", "show --runtime"):
            result = cluster.run(f"{step} gpu-remap {command}", check=False)
            assert result.code == 1 and "export CUDA_DEVICE_ORDER=PCI_BUS_ID" in result.out
        assert "CUDA lists 0 devices, as predicted" in result.out
    assert "no finding" in cluster.run("CUDA_DEVICE_ORDER=FASTEST_FIRST srun --gpus=2 gpu-remap doctor -- true").out


@pytest.mark.any_release
def test_show_has_the_defect_as_cuda_has_it(lab):
    cluster = lab(vendors=True)
    cluster.leave_free(HELD)
    result = cluster.run(f"srun {REPORTED.removeprefix('-K')} gpu-remap show --runtime", check=False)
    assert result.code == 1 and "allocated but hidden" in result.out
    assert "CUDA lists 3 devices, as predicted" in result.out


@pytest.mark.any_release
def test_selftest_and_check_agree_with_cuda_nvml_and_nvidia_smi_and_can_fail(lab):
    script = Path(__file__).parent / "gpu/check.py"
    cluster = lab(vendors=True, programs=True, copy=[f"{script}:/opt/check.py"])
    cluster.leave_free(HELD)
    for step in ("", "srun --gpus=4"):
        out = cluster.run(f"{step} python3 /opt/check.py gpu-remap").out
        assert "first read" in out and "ok   the driver's files name the same GPUs as nvidia-smi" in out
    assert "NVML confirms 8 of 8 NVIDIA GPUs" in cluster.run("gpu-remap check").out

    # The stand-in driver now has another UUID and another address for one GPU than its file in /proc.
    other = "NVIDIA_LAB_GPUS=/tmp/gpus"
    edit = "sed -i 's/GPU-......../GPU-00000000/; s/0000:47/0000:01/' gpus/0000:47:00.0/information"
    cluster.run(f"cp -r /proc/driver/nvidia/gpus .; {edit}")
    wrong = cluster.run(f"{other} python3 /opt/check.py gpu-remap", check=False)
    assert wrong.code == 1 and "FAIL no variable" in wrong.out and "FAIL the driver's files" in wrong.out
    assert "NVML has GPU-00000000" in cluster.run(f"{other} gpu-remap check", check=False).out

    cluster.run("rm -r /proc/driver/nvidia", root=True)
    unseen = cluster.run(f"{other} gpu-remap show --runtime", check=False)
    assert unseen.code == 1 and "CUDA does not list what was predicted" in unseen.out


@pytest.mark.any_release
def test_libraries_that_load_and_cannot_reach_the_driver(lab):
    cluster = lab(vendors=True)
    cluster.run(": >/etc/ld.so.preload", root=True)
    (finding,) = json.loads(cluster.run("gpu-remap check --json", check=False).out)["findings"]
    assert (finding["check"], finding["certain"]) == ("nvml", False)
    assert cluster.run("gpu-remap show --runtime", check=False).code == 1


def test_uuid_keeps_the_fastest_gpu_first_unless_the_user_has_fixed_the_order(lab):
    cluster = lab("typed4", vendors=True)
    on_stock = listed_by_cuda(cluster, cluster.srun("--gpus=4"))
    for way in ("--gpu-remap=uuid", "gpu-remap exec --remap uuid --"):
        result = cluster.srun(f"--gpus=4 {way}")
        assert listed_by_cuda(cluster, result) == on_stock and "export CUDA_DEVICE_ORDER=PCI_BUS_ID" in result.err
        followed = cluster.run(f"CUDA_DEVICE_ORDER=PCI_BUS_ID srun -Q --gpus=4 {way} task-report")
        assert followed.reports[0]["CUDA_VISIBLE_DEVICES"].count("GPU-") == 4 and followed.err == ""


@pytest.mark.parametrize(("held", "typed"), [([0], "0"), ([1, 3], "1,3")])
def test_a_list_that_a_job_script_exports_reaches_its_step_even_if_the_mapping_gave_the_same_gpus(lab, held, typed):
    cluster = lab("silent4", vendors=True, constrain="no")
    cluster.leave_free(held)
    step = "srun --gpu-remap=off task-report"
    script = f"task-report; {step}; export CUDA_VISIBLE_DEVICES={typed}; {step}"
    result = cluster.sbatch(f"--gpus={len(held)} --gpu-remap", script)
    assert listed_by_cuda(cluster, result) == [held, [0, 1, 2, 3], held]
