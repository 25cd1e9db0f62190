"""`show`, `snapshot` and `explain` tell the truth about real steps."""

import json

import pytest
from cluster import REPORTED, listed, slow

HELD = [1, 2, 3, 7]


def test_show_marks_the_gpu_that_slurm_hid(scattered):
    broken = scattered.run(f"srun {REPORTED.removeprefix('-K')} gpu-remap show --json", check=False)
    rows = json.loads(broken.out.splitlines()[0])["gpus"]
    assert broken.code == 1
    assert [(row["state"], row["ordinal"], row["gres_index"]) for row in rows] == [
        ("visible", 0, 2),
        ("visible", 1, 3),
        ("visible", 2, 7),
        ("hidden", None, 1),
    ]
    gpu = scattered.gpu(7)
    assert [rows[2][key] for key in ("minor", "pci", "uuid", "numa", "nic")] == [
        4,
        gpu["pci"],
        gpu["uuid"],
        1,
        "mlx5_3:1",
    ]
    for mode in ("repair", "by-rank", "per-task"):
        scattered.run(f"srun {REPORTED} --gpu-remap={mode} gpu-remap show")


def test_show_marks_a_gpu_that_is_named_but_missing(scattered):
    result = scattered.run("srun --gpus=2 env CUDA_VISIBLE_DEVICES=0,1,5 gpu-remap show", check=False)
    assert result.code == 1 and "named but missing: '5' in CUDA_VISIBLE_DEVICES" in result.out


def test_show_draws_the_node_and_colours_only_a_terminal(scattered):
    tree = scattered.run("srun --gpus=4 gpu-remap show --topology").out
    assert "NUMA 1 (CPUs 1)" in tree and "/dev/nvidia4 NVIDIA RTX A6000 <- ordinal 3" in tree and "NIC mlx5_3:1" in tree
    assert "\x1b" not in tree
    assert "\x1b[1m" in scattered.run("script -qec 'gpu-remap show' /dev/null").out


@pytest.mark.parametrize("node", ["amd8", slow("intel6"), slow("mig6")])
def test_show_and_doctor_know_every_vendor(lab, node):
    cluster = lab(node)
    cluster.leave_free([1, 4])
    shown = cluster.run("srun --gpus=2 --gpu-remap gpu-remap show --json").out
    assert sorted({row["gres_index"] for row in json.loads(shown)["gpus"]}) == [1, 4]
    assert "no finding" in cluster.run("srun -n2 --gpus=2 --gpu-remap=per-task gpu-remap doctor").out


def test_without_a_driver_every_verb_says_so(lab):
    cluster = lab()
    cluster.run("rm -r /proc/driver/nvidia", root=True)
    for verb, code in {"show": 0, "check": 1, "snapshot": 1, "exec true": 0, "exec --remap strict true": 1}.items():
        result = cluster.run(f"gpu-remap {verb}", check=False)
        assert result.code == code and "no GPU found" in result.out + result.err, verb


def test_a_snapshot_names_no_host_or_user_and_is_the_same_inside_a_job(scattered):
    snapshot = scattered.run("gpu-remap snapshot").out
    assert json.loads(snapshot)["format_version"] == 1
    assert not [name for name in ("lab", "n1", "user") if f'"{name}' in snapshot]
    assert scattered.run("srun --gpus=1 gpu-remap snapshot").out == snapshot


def flag_sets(count, constrained):
    last = count - 1
    yield f"-n2 --gpus={count}"
    yield f"-n{count} --gpus-per-task=1 --gpu-bind=none"
    yield f"-n{count} --gpus-per-task=1"
    yield f"-n{count} --gpus-per-task=1 --gres-flags=allow-task-sharing"
    yield f"-n{2 * count} --ntasks-per-gpu=2"
    yield f"-n3 --gpus={count} --gpu-bind=single:2"
    yield f"-n2 --gpus={count} --gpu-bind=closest"
    if constrained:
        yield f"-n2 --gpus={count} --gpu-bind=map_gpu:{last},0"
        yield f"-n2 --gpus={count} --gpu-bind=mask_gpu:{1 | 1 << last:#x},0x1"
        yield f"-n2 --gpus={count} --gpu-bind=mask_gpu:0x81,0x103"


@pytest.mark.parametrize(
    ("node", "constrain"), [("reversed8", "yes"), slow("crossed8", "no"), slow("display5", "yes"), slow("amd8", "yes")]
)
@pytest.mark.thorough
def test_explain_predicts_stock_slurm_and_the_plugin(lab, subsets, node, constrain):
    cluster = lab(node, constrain=constrain)
    cluster.run("gpu-remap snapshot >node.json")
    for held in subsets(len(cluster.node["slurm_minors"]))[::2]:
        cluster.leave_free(held)
        for at, flags in enumerate(flag_sets(len(held), constrain == "yes")):
            mode = ("repair", "per-task")[at % 2]
            # With so many cores, unbound tasks have both of the lab's CPUs, as explain takes them to.
            unbound = f"{flags} --cpu-bind=none -c{16 // int(flags.split()[0].removeprefix('-n'))}"
            real = {"slurm": cluster.srun(unbound), "remapped": cluster.srun(f"{unbound} --gpu-remap={mode}")}
            explain = f"gpu-remap explain --json --snapshot node.json --allocation {listed(held)} {flags} --cpu-bind=none --remap {mode}"
            tasks = json.loads(cluster.run(explain).out)["tasks"]
            for side, result in real.items():
                for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "SLURM_STEP_GPUS"):
                    predicted = [task[side]["environment"].get(name) for task in tasks]
                    assert predicted == [report.get(name) for report in result.reports], (held, flags, side, name)
                gpus = [[-1 if gpu is None else gpu for gpu in task[side]["gpus"]] for task in tasks]
                assert gpus == cluster.uses(result), (held, flags, side)


@pytest.mark.any_release
def test_a_late_task_changes_no_finding_of_show(lab):
    cluster = lab()
    step = "srun -n4 --gpus=4 bash -c '[ $SLURM_PROCID = 2 ] && sleep 2; CUDA_VISIBLE_DEVICES={} gpu-remap show'"
    right = cluster.run(step.format("$SLURM_LOCALID"))
    assert "hidden" not in right.out and "did not report in time" in right.out
    wrong = cluster.run(step.format("0"), check=False)
    assert wrong.code == 1 and "hidden" in wrong.out
