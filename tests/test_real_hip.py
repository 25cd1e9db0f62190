"""AMD's real HIP judges what tasks get, and our reading of its variables."""

import json
import shlex
from random import Random

import pytest
import runtimes
from cluster import REPORTED, slow
from judge import load_node
from vendors import WITH_HIP

HELD = [1, 2, 3, 7]


def listed_by_hip(cluster, result):
    assert result.reports and all(runtimes.real_runtime_agrees(cluster.node, report) for report in result.reports)
    minors = cluster.node["slurm_minors"]
    return [[minors.index(minor) for minor in runtimes.numbers(report["hip"])] for report in result.reports]


@pytest.mark.parametrize(("node", "on_stock"), [("amd8", 2), slow("mi300", 3)])
def test_each_mode(lab, node, on_stock):
    cluster = lab(node, vendors=True)
    cluster.leave_free(HELD)
    assert [len(gpus) for gpus in listed_by_hip(cluster, cluster.srun(REPORTED))] == [on_stock] * 4
    for flags in ("--gpu-bind=none --gpu-remap", "--gpu-remap=by-rank"):
        lists = listed_by_hip(cluster, cluster.srun(f"-n4 --gpus-per-task=1 {flags}"))
        assert lists == lists[:1] * 4 and sorted(lists[0]) == HELD
    for words in ("repair", "per-task", "auto", "per-task,uuid"):
        lists = listed_by_hip(cluster, cluster.srun(f"-n4 --gpus-per-task=1 --gpu-remap={words}"))
        assert sorted(lists) == [[gpu] for gpu in HELD]
    by_exec = cluster.run("srun -n4 --gpus=4 gpu-remap exec --remap per-task -- task-report")
    assert sorted(listed_by_hip(cluster, by_exec)) == [[gpu] for gpu in HELD]


@pytest.mark.parametrize("node", ["amd8", "mi300"])
def test_without_constraint_each_variable_is_right_on_its_own(lab, node):
    # Without Flags=amd_gpu_env, Slurm sets CUDA's variable too.
    lines = [line.replace(" Flags=amd_gpu_env", "") for line in load_node(node)["gres_conf"]]
    cluster = lab(node, vendors=True, constrain="no", changes={"gres_conf": lines})
    for held in ([2, 3], [0, 1]):
        cluster.leave_free(held)
        for way in ("--gpu-remap", "gpu-remap exec --"):
            (report,) = cluster.srun(f"--gpus=2 {way}").reports
            # Partitions have no UUID of their own.
            lacks_uuids = node == "mi300" and held == [2, 3]
            assert ("CUDA_VISIBLE_DEVICES" in report) != lacks_uuids
            assert (report.get("CUDA_VISIBLE_DEVICES") == "0,1") == (held == [0, 1]) == ("GPU_DEVICE_ORDINAL" in report)
            for dropped in ["NONE", "CUDA_VISIBLE_DEVICES"] + ["ROCR_VISIBLE_DEVICES"] * (not lacks_uuids):
                (gpus,) = listed_by_hip(cluster, cluster.srun(f"--gpus=2 {way} env -u {dropped}"))
                assert [cluster.gpu(gpu)["minor"] for gpu in gpus] == [cluster.node["gpus"][at]["minor"] for at in held]


def random_variables(chance, uuids):
    def entry():
        number, uuid = chance.randrange(5), chance.choice(uuids)
        odd = [f" {number}", f"{number} ", f"0x{number}", f"0{number}", f"+{number}", f"-{number}", f"{number}x", ""]
        odd += [uuid, uuid[:9], uuid[:5], uuid.upper(), uuid.lower(), f" {uuid}", f"{uuid}0", "GPU-", "all"]
        return chance.choice(odd) if chance.random() < 0.35 else str(number % 4)

    names = chance.sample(["ROCR", "HIP", "CUDA"], chance.choice([1, 1, 2, 3]))
    return [f"{name}_VISIBLE_DEVICES={','.join(entry() for _ in range(chance.randrange(5)))}" for name in names]


@pytest.mark.any_release
@pytest.mark.parametrize("count", [40, slow(600)])
def test_show_lists_what_hip_does(lab, count):
    cluster = lab("amd8", vendors=True)
    cluster.leave_free(HELD)
    chance, uuids = Random(count), [gpu["uuid"] for gpu in cluster.node["gpus"]]
    settings = [["HIP_VISIBLE_DEVICES=1, 2"], ["ROCR_VISIBLE_DEVICES=1, 0x2"], ["ROCR_VISIBLE_DEVICES=0,,1"]]
    settings += [random_variables(chance, uuids) for _ in range(count)]
    both = "sh -c 'echo $(hip-devices 2>/dev/null) $(gpu-remap show --json)'"
    lines = [f"env {shlex.join(setting)} {both}" for setting in settings]
    cluster.write("/tmp/all", "\n".join(["#!/bin/bash", "unset {ROCR,CUDA}_VISIBLE_DEVICES", *lines]))
    answers = cluster.run("srun --gpus=4 all").out.splitlines()
    assert len(answers) == len(settings) and answers[0].startswith("131 {")
    for setting, answer in zip(settings, answers):
        real, brace, shown = answer.partition("{")
        ours = [gpu["minor"] for gpu in json.loads(brace + shown)["gpus"] if gpu["ordinal"] is not None]
        assert ours == runtimes.numbers(real.strip()), setting


@pytest.mark.any_release
@pytest.mark.parametrize("node", ["amd8", slow("mi300")])
def test_the_selftest_agrees_with_hip_in_a_step_with_part_of_the_node(lab, node):
    cluster = lab(node, None, vendors=True, slurm="26.05")
    cluster.leave_free(HELD)
    out = cluster.run(f"srun --gpus=4 env {WITH_HIP} gpu-remap selftest").out
    assert "not read: Operation not permitted" in out and out.endswith("23 of 23 checks agree\n")
