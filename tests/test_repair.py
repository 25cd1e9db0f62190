"""`repair` gives each task the GPUs that its Slurm flags asked for."""

import subprocess

import pytest
from cluster import LAB, PLUGIN, REPORTED, listed, slow

HELD = [1, 2, 3, 7]


@pytest.mark.parametrize("cgroup", ["v1", "v2"])
def test_the_reported_job_loses_a_gpu_without_the_flag_and_none_with_it(lab, cgroup):
    cluster = lab(cgroup=cgroup)
    cluster.leave_free(HELD)
    names = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "SLURM_STEP_GPUS")
    stock, repaired = cluster.srun(REPORTED), cluster.srun(f"{REPORTED} --gpu-remap")
    assert [[report[name] for name in names] for report in stock.reports] == [["1,2,3", "1,2,3", "2,3,7"]] * 4
    assert [[report[name] for name in names] for report in repaired.reports] == [["0,1,2,3", "0,1,2,3", "1,2,3,7"]] * 4
    assert cluster.uses(stock) == [[2, 3, 7]] * 4
    assert cluster.uses(repaired) == [HELD] * 4
    assert repaired.err == ""


@pytest.mark.parametrize(
    ("node", "setting"),
    [
        slow("reversed8", "--cgroup=v1"),
        ("reversed8", "--cgroup=v2"),
        slow("misordered8", "--nodes=1"),
        slow("display5", "--nodes=1"),
        ("crossed8", "--constrain=no"),
    ],
)
@pytest.mark.thorough
def test_the_sweep_is_all_right(as_root, build, request, node, setting):
    every = request.config.getoption("--every") if node != "display5" else 1
    words = [f"--node={node}", setting, f"--slurm={build.release}", f"--every={every}", "--srun=--gpu-remap"]
    words += [f"--copy={build.plugin}:{PLUGIN}", f"--plugstack=required {PLUGIN}"]
    if setting == "--constrain=no":
        # There map_gpu counts the node's GPUs, and the sweep's map the step's.
        words.append("--only=plain,bind-none,per-task,sharing,single")
    assert subprocess.run([LAB / "sweep", *words], check=False).returncode == 0


def test_every_way_of_asking(scattered):
    each, pairs = [[1], [2], [3], [7]], [[1, 2], [3, 7]]
    for flags, expected in {
        "-n2 --gpus=4": [HELD] * 2,
        "-n2 --gres=gpu:4": [HELD] * 2,
        "-n2 --gpus-per-node=4 --gpu-bind=none": [HELD] * 2,
        "-n2 --gpus=4 --gpu-bind=verbose,none": [HELD] * 2,
        "-n1 --gpus-per-task=4": [HELD],
        "-n4 --gpus-per-task=1": each,
        "-n4 --tres-per-task=gres/gpu:1": each,
        "-n2 --gpus-per-task=2": pairs,
        "-n8 --ntasks-per-gpu=2": sorted(each * 2),
        "-n2 --gpus=4 --gpu-bind=per_task:2": pairs,
        "-n4 --gpus=4 --gpu-bind=single:1": each,
        "-n2 --gpus=4 --gpu-bind=closest": [HELD] * 2,
        "-n2 --gpus=4 --gpu-bind=map_gpu:3,0": [[1], [7]],
        "-n2 --gpus=4 --gpu-bind=mask_gpu:0x9,0x6": [[1, 7], [2, 3]],
        "-n2 --gpus=4 --tres-bind=gres/shard:per_task:1": [HELD] * 2,
        "-n4 --gpus-per-task=1 --gres-flags=allow-task-sharing": each,
        "-n2 --gpus-per-task=2 --gres-flags=allow-task-sharing": pairs,
    }.items():
        result = scattered.srun(f"{flags} --gpu-remap=strict")
        assert sorted(scattered.uses(result)) == expected, flags
        assert [report["SLURM_STEP_GPUS"] for report in result.reports] == list(map(listed, scattered.uses(result)))


def test_slurms_choice_stays_where_it_is_right(scattered):
    for flags in (
        "-n4 --gpus-per-task=1",
        "-n4 --gpus=4 --gpu-bind=map_gpu:2,0,3,1",
        "-n6 --gpus=3 --gpu-bind=single:2",
    ):
        assert scattered.uses(scattered.srun(f"{flags} --gpu-remap")) == scattered.uses(scattered.srun(flags))


@pytest.mark.slow
def test_a_lone_task_keeps_all_its_gpus(scattered):
    for mode in ("repair", "by-rank", "per-task"):
        assert scattered.uses(scattered.srun(f"-n1 --gpus=4 --gpu-bind=none --gpu-remap={mode}")) == [HELD]


def test_steps_that_take_part_of_a_job_and_run_at_once(scattered):
    step = "srun -Q --exact -n2 --gpus=2 --gpu-bind=none --mem=10 bash -c"
    wait = "'touch on.$SLURM_STEP_ID; until [[ -e on.0 && -e on.1 ]]; do sleep 0.02; done; task-report'"
    result = scattered.sbatch("-n4 --gpus=4 --gpu-remap", f"{step} {wait} & {step} {wait}; wait")
    assert sorted(scattered.uses(result)) == [[1, 2], [1, 2], [3, 7], [3, 7]]


def test_two_unequal_nodes(lab):
    cluster = lab(nodes=2)
    cluster.leave_free([3, 7])
    cluster.run("salloc -Q --no-shell -w n2 --gpus=3")
    result = cluster.srun("-N2 -n7 --gpus-per-task=1 --gpu-bind=none --gpu-remap")
    assert [report["node"] for report in result.reports] == ["n1"] * 2 + ["n2"] * 5
    assert cluster.uses(result) == cluster.can_open(result)
    assert cluster.uses(result)[0] == [3, 7] and len(cluster.uses(result)[6]) == 5


def test_a_step_without_gpus_gets_none(lab):
    for options in ({"node": "display5"}, {"constrain": "no"}):
        cluster = lab(**options)
        assert cluster.uses(cluster.srun("-n1")) != [[]]
        assert cluster.uses(cluster.srun("-n2 --gpu-remap=by-rank,strict")) == [[], []]
        assert cluster.uses(cluster.sbatch("--gpus=2 --gpu-remap", "srun --gres=none task-report")) == [[]]


def test_sharing_on_an_unconstrained_node_stays_off_other_jobs_gpus(lab):
    cluster = lab("crossed8", constrain="no")
    cluster.leave_free([4, 5, 6, 7])
    flags = "-n4 --gpus-per-task=1 --gres-flags=allow-task-sharing"
    assert sorted(cluster.uses(cluster.srun(flags))) == [[0], [1], [2], [3]]
    assert sorted(cluster.uses(cluster.srun(f"{flags} --gpu-remap"))) == [[4], [5], [6], [7]]


def test_an_unconstrained_node_keeps_slurms_numbers_even_where_they_mislead(lab):
    cluster = lab("misordered8", constrain="no")
    cluster.leave_free([0, 5])
    result = cluster.srun("-n2 --gpus=2 --gpu-remap=uuid")
    assert [report["CUDA_VISIBLE_DEVICES"] for report in result.reports] == ["0,5"] * 2
    assert "CUDA_DEVICE_ORDER" not in result.out
    assert len(result.messages) == 1 and "drop the option uuid" in result.err


@pytest.mark.slow
def test_uuid_and_the_identity_variables(scattered):
    result = scattered.srun(f"{REPORTED} --gpu-remap=UUID", "GPU_REMAP_PCI_IDS GPU_REMAP_UUIDS GPU_REMAP_DEVICE")
    report, gpus = result.reports[0], [scattered.gpu(index) for index in HELD]
    assert report["CUDA_VISIBLE_DEVICES"] == report["GPU_REMAP_UUIDS"] == listed(gpu["uuid"] for gpu in gpus)
    assert report["GPU_REMAP_PCI_IDS"] == listed(gpu["pci"] for gpu in gpus)
    assert not {"GPU_REMAP_DEVICE", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"} & report.keys()


@pytest.mark.slow
def test_the_users_device_order_stays(scattered):
    result = scattered.run(f"CUDA_DEVICE_ORDER=FASTEST_FIRST srun {REPORTED} --gpu-remap task-report")
    assert result.reports[0]["CUDA_DEVICE_ORDER"] == "FASTEST_FIRST"
    assert scattered.uses(result) == [HELD] * 4


@pytest.mark.slow
def test_verbose_gives_one_line_for_each_task(scattered):
    lines = sorted(line for line in scattered.srun(f"{REPORTED} --gpu-remap=verbose").messages if ": task " in line)
    assert [line.split(": ")[1] for line in lines] == [f"task {rank}" for rank in range(4)]
    assert "GPU 7 (0000:bd:00.0); sees 1,2,3,7" in lines[3] and max(map(len, lines)) <= 80
