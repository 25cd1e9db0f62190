"""The word `cpus` really moves tasks. In the lab CPU N is NUMA domain N, and `crossed8` has GPUs 0-3 beside CPU 1."""

import json

import pytest

WAYS = {"plugin": "--gpu-remap={}", "exec": "gpu-remap exec --remap {} --"}
BINDING = "SLURM_CPU_BIND SLURM_CPU_BIND_TYPE SLURM_CPU_BIND_LIST"
# Slurm then counts the machine's real CPUs, so that two jobs have different ones.
TRUE_TO_SIZE = {"cores_per_socket": 1}


def placed(cluster, result):
    return [(gpus, report["cpus"]) for gpus, report in zip(cluster.uses(result), result.reports)]


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_tasks_move_to_their_gpus_unless_the_user_listed_their_cpus(lab, way):
    cluster = lab("crossed8", changes=TRUE_TO_SIZE)
    near, far = [([0, 1, 2, 3], "1"), ([4, 5, 6, 7], "0")], [([4, 5, 6, 7], "0"), ([0, 1, 2, 3], "1")]
    cases = [
        ("-n2", "per-task", near, ""),
        ("-n2 --cpu-bind=none", "per-task", near, ""),
        ("-n2 -c1 --cpu-bind=cores", "per-task", near, ""),
        ("-n8 -O", "per-task", [([gpu], "1" if gpu < 4 else "0") for gpu in range(8)], ""),
        ("-n2", "by-rank", [(list(range(8)), cpu) for cpu in "10"], ""),
        ("-n1 -c2", "per-task", [(list(range(8)), "0-1")], ""),
        ("-n2 --cpu-bind=map_cpu:0,1", "per-task", far, "does not override --cpu-bind=map_cpu"),
        ("-n2 --cpu-bind=mask_cpu:1,2", "per-task", far, "does not override --cpu-bind=mask_cpu"),
    ]
    steps = [f"--gpus=8 {flags} {way.format(f'{mode},cpus')} task-report {BINDING}" for flags, mode, _, _ in cases]
    results = cluster.steps("-n2 --exclusive --gpus=8", steps)
    for (flags, _, expected, said), result in zip(cases, results, strict=True):
        assert placed(cluster, result) == expected, flags
        assert said in result.err and len(result.messages) == bool(said), flags
    for report in results[0].reports:
        assert [report[name] for name in BINDING.split()] == ["quiet,mask_cpu:0x2,0x1", "mask_cpu:", "0x2,0x1"]


@pytest.mark.thorough
def test_never_a_cpu_of_another_job_or_step(lab):
    """The lab has no ConstrainCores, so nothing else would stop it. Slurm's cores 0 and 2 are CPU 0."""
    cluster = lab("crossed8", changes={"cores_per_socket": 2})
    hold = "-n2 -m block:cyclic sh -c 'task-report >held; exec sleep 60' &\nuntil [[ -s held ]]; do sleep 0.05; done"
    steps = "".join(
        f"srun -Q -n2 --exact --gpus=8 --cpu-bind=none {way.format('per-task,cpus,verbose')} task-report\n"
        for way in WAYS.values()
    )
    beside_a_step = cluster.sbatch("-n4 --gpus=8", f"srun --exact --gpus=0 {hold}\n{steps}scancel $SLURM_JOB_ID.0")
    beside_a_job = cluster.run(f"rm held; srun -Q {hold}\n{steps}scancel --me")
    assert cluster.run("cat held").reports[0]["cpus"] == "0"
    for result in (beside_a_step, beside_a_job):
        assert [report["cpus"] for report in result.reports] == ["1"] * 4
        assert result.err.count("for far tasks: Slurm gave the step no core near the GPU") == 2


@pytest.mark.thorough
@pytest.mark.any_release
def test_where_the_steps_cpus_are_unknown_they_stay(lab):
    cluster = lab("crossed8", plugin="private=off", changes=TRUE_TO_SIZE, slurm_conf=["TaskPlugin=task/cgroup"])
    for way in WAYS.values():
        result = cluster.run(f"srun -Q -n2 -O --gpus=2 {way.format('per-task,cpus')} task-report")
        assert placed(cluster, result) == [([0], "0-1"), ([1], "0-1")]
        assert len(result.messages) == 1 and "cannot tell which CPUs" in result.err


def test_memory_show_and_later_steps_follow(lab):
    cluster = lab("crossed8", changes=TRUE_TO_SIZE | {"distances": [[10, 20], [20, 10]]})
    step = "srun -Q -n2 --exclusive --gpus=8"
    # The kernel may have only domain 0. Task 1 comes to it from CPU 1.
    policy = "sh -c 'test $SLURM_PROCID = 0 || head -n1 /proc/self/numa_maps'"
    for way in WAYS.values():
        moved = way.format("per-task,cpus")
        assert cluster.run(f"{step} --mem-bind=local {moved} {policy}").out.split()[1] == "bind:0"
        assert cluster.run(f"{step} {moved} {policy}").out.split()[1] == "default"

    for flag, near in {"--gpu-remap=by-rank,cpus": True, "--cpu-bind=map_cpu:0": False}.items():
        shown = [json.loads(line) for line in cluster.run(f"{step} {flag} gpu-remap show --json").out.splitlines()]
        assert [task["near"] for task in shown] == [near] * 2

    nested = "sh -c 'test $SLURM_PROCID = 1 || srun --overlap -n2 task-report'"
    stock, ours = (cluster.run(f"{step} {flag} {nested}") for flag in ("", "--gpu-remap=by-rank,cpus"))
    assert [report["cpus"] for report in ours.reports] == [report["cpus"] for report in stock.reports] == ["0", "1"]

    refused = cluster.run(f"{step} --gpu-remap=cpus true", check=False)
    assert refused.code != 0 and "use by-rank,cpus or per-task,cpus" in refused.err


@pytest.mark.thorough
@pytest.mark.any_release
def test_exec_moves_the_workers_of_mpirun_within_its_cpus(lab):
    cluster = lab("crossed8", changes=TRUE_TO_SIZE, programs=True)
    worker = "gpu-remap exec --remap per-task,cpus,strict -- task-report"
    for launcher, expected in {
        "mpirun.openmpi -np 2 --bind-to core": "10",
        "mpirun.mpich -np 2 -bind-to core": "10",
        "taskset -c 0 mpirun.mpich -launcher fork -np 2": "00",
    }.items():
        result = cluster.sbatch("-n2 --gpus=8", f"{launcher} {worker}")
        assert sorted(placed(cluster, result)) == [([0, 1, 2, 3], expected[0]), ([4, 5, 6, 7], expected[1])], launcher


@pytest.mark.slow
def test_with_constrain_cores_too(lab):
    """A job of two tasks has Slurm's cores 0 and 2, which are both CPU 0."""
    cluster = lab("crossed8", changes={"cores_per_socket": 2}, cgroup="v1", more=["--constrain-cores"])
    for way in WAYS.values():
        step = f"srun -Q -n2 --gpus=8 --cpu-bind=cores -m block:cyclic {way.format('per-task,cpus,strict')} task-report"
        assert placed(cluster, cluster.sbatch("-n4 --gpus=8", step)) == [([0, 1, 2, 3], "1"), ([4, 5, 6, 7], "0")]
        assert [cpus for _, cpus in placed(cluster, cluster.run(step.replace("=cores", "=none")))] == ["0", "0"]


@pytest.mark.any_release
def test_a_step_that_asked_for_one_thread_of_each_core_gets_no_second(lab):
    cluster = lab("crossed8", changes=TRUE_TO_SIZE)
    cluster.run(
        "for cpu in 0 1; do echo 0-1 >/sys/devices/system/cpu/cpu$cpu/topology/thread_siblings_list; done", root=True
    )
    for flag, expected in {"": {"0", "1"}, "--hint=nomultithread": {"0"}, "--threads-per-core=1": {"0"}}.items():
        result = cluster.srun(f"-n2 --gpus=8 {flag} --gpu-remap=per-task,cpus")
        assert {report["cpus"] for report in result.reports} == expected, flag


@pytest.mark.any_release
def test_launchers_on_different_gpus_get_different_cpus_and_a_lone_task_moves(lab):
    cluster = lab("crossed8", changes=TRUE_TO_SIZE | {"distances": [[10, 20], [20, 10]]})
    worker = "LOCAL_WORLD_SIZE=2 gpu-remap exec --remap per-task,cpus,strict -- task-report"
    script = f"for list in 0,1 6,7; do for i in 0 1; do CUDA_VISIBLE_DEVICES=$list LOCAL_RANK=$i {worker}; done; done"
    assert placed(cluster, cluster.sbatch("--exclusive --gpus=8", script)) == [
        ([0], "1"),
        ([1], "1"),
        ([6], "0"),
        ([7], "0"),
    ]
    for way in WAYS.values():
        step = f"srun -n1 --gpus=1 --gres-flags=disable-binding {way.format('per-task,cpus')} task-report MV2_ENABLE_AFFINITY"
        result = cluster.sbatch("--exclusive --gpus=8", step)
        assert placed(cluster, result) == [([0], "1")] and result.reports[0]["MV2_ENABLE_AFFINITY"] == "0"
