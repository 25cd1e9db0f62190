"""The plugin together with Slurm's other features, and with launchers."""

import pytest
from cluster import REPORTED

HELD = [1, 2, 3, 7]
EACH = [[1], [2], [3], [7]]
JOB = "-n4 --gpus-per-task=1 --gpu-bind=none"


def test_a_heterogeneous_job(lab):
    cluster = lab("crossed8", nodes=2)
    cluster.leave_free(HELD)
    parts = "-w n1 -n4 --gpus-per-task=1 {} task-report : -w n2 -n2 --gpus-per-task=2 task-report"
    repaired = cluster.run("srun -Q --gpu-remap " + parts.format("--gpu-bind=none"))
    assert cluster.uses(repaired) == [HELD] * 4 + [[0, 1], [2, 3]]
    placed = cluster.run("srun -Q --gpu-remap=per-task,strict " + parts.format(""))
    assert cluster.uses(placed) == [*EACH, [0, 1], [2, 3]]
    assert cluster.can_open(placed) == [HELD] * 4 + [[0, 1, 2, 3]] * 2


def test_a_job_array(scattered):
    result = scattered.sbatch(f"--array=0-1 {JOB} --gpu-remap", "srun task-report")
    assert scattered.uses(result) == [HELD] * 8


def test_overlapping_steps(scattered):
    step = "srun --overlap --gpu-remap={} task-report"
    result = scattered.sbatch(JOB, f"{step.format('repair')} & {step.format('per-task')}; wait")
    assert sorted(scattered.uses(result)) == sorted([HELD] * 4 + EACH)


def test_multi_prog(scattered):
    scattered.write("/tmp/programs", "0-1 task-report\n* task-report HOME", mode="644")
    assert (
        scattered.uses(scattered.run("srun -n4 --gpus-per-task=1 --gpu-remap=per-task --multi-prog programs")) == EACH
    )


def test_export_none(scattered):
    script = "srun --export=NONE -n4 --gpus-per-task=1 {} /usr/bin/task-report"
    assert scattered.uses(scattered.run(script.format("--gpu-remap=per-task,strict"))) == EACH
    assert (
        sorted(scattered.uses(scattered.run(script.format("--gpu-remap=strict --gres-flags=allow-task-sharing"))))
        == EACH
    )
    assert (
        scattered.uses(scattered.sbatch(f"--export=NONE {JOB} --gpu-remap", "srun /usr/bin/task-report")) == [HELD] * 4
    )


def test_task_prolog_sees_the_mapping_and_has_the_last_word(lab):
    cluster = lab(slurm_conf=["TaskProlog=/etc/prolog"])
    cluster.write(
        "/etc/prolog", '#!/bin/sh\necho "export SAW=$CUDA_VISIBLE_DEVICES"\necho export GPU_DEVICE_ORDINAL=site'
    )
    cluster.leave_free(HELD)
    report = cluster.srun(f"{REPORTED} --gpu-remap", "SAW").reports[0]
    assert (report["SAW"], report["GPU_DEVICE_ORDINAL"]) == ("0,1,2,3", "site")


def test_contain_spank(lab):
    cluster = lab("crossed8", slurm_conf=["SlurmdParameters=config_overrides,contain_spank"])
    cluster.leave_free([1, 2, 5, 7])
    assert cluster.uses(cluster.srun(f"{JOB} --gpu-remap=strict")) == [[1, 2, 5, 7]] * 4
    assert cluster.uses(cluster.srun(f"{JOB} --cpu-bind=map_cpu:0,1 --gpu-remap=by-rank,strict")) == [[5, 1, 7, 2]] * 4


def test_the_extern_step_is_no_obstacle(lab):
    cluster = lab(plugin="default=repair", slurm_conf=["PrologFlags=Contain"])
    cluster.leave_free(HELD)
    for flag in ("", "--gpu-remap=auto,strict"):
        assert cluster.uses(cluster.srun(f"{REPORTED} --cpu-bind=none {flag}")) == [HELD] * 4


# Debian's Open MPI 5.0.7 crashes on two nodes of the lab, with or without the plugin.
@pytest.mark.thorough
@pytest.mark.any_release
@pytest.mark.parametrize(
    ("mpirun", "nodes"), [("mpirun.mpich", 2), ("mpirun.openmpi --oversubscribe --bind-to none", 1)]
)
def test_mpiruns_daemons_keep_all_gpus_and_exec_shares_them_out(lab, mpirun, nodes):
    cluster = lab(nodes=nodes, programs=True)
    cluster.leave_free(HELD)
    job = f"-N{nodes} --ntasks-per-node=4 --gpus-per-node=4"
    whole = cluster.sbatch(f"{job} --gpu-remap=per-task,local-rank", f"{mpirun} -np {4 * nodes} task-report LOCAL_RANK")
    assert len(whole.reports) == 4 * nodes and "LOCAL_RANK" not in whole.out
    assert cluster.uses(whole) == cluster.can_open(whole)
    for flag in ("", "--gpu-remap=per-task"):
        script = f"{mpirun} -np {4 * nodes} gpu-remap exec --remap per-task,strict -- task-report"
        shared = cluster.sbatch(f"{job} {flag}", script)
        placed = sorted((report["node"], gpus) for report, gpus in zip(shared.reports, cluster.uses(shared)))
        assert placed == [("n1", gpus) for gpus in EACH] + [("n2", [gpu]) for gpu in range(4 * (nodes - 1))]


def test_uuid_stays_out_of_the_batch_script_since_mpirun_may_copy_it_to_other_nodes(lab):
    result = lab().sbatch("--gpus=1 --gpu-remap=uuid", "task-report; srun task-report")
    assert [report["CUDA_VISIBLE_DEVICES"][:4] for report in result.reports] == ["0", "GPU-"]
