"""The word `torch` tells every task where rank 0 is. PyTorch itself runs in `make recipes`."""

import pytest

NAMES = "RANK WORLD_SIZE LOCAL_RANK MASTER_ADDR MASTER_PORT SLURM_GPU_REMAP_FIRST_NODE"


def assert_they_can_meet(result, tasks):
    reports = sorted(result.reports, key=lambda report: int(report["task"]))
    assert [report["RANK"] for report in reports] == [str(rank) for rank in range(tasks)]
    assert not result.messages and "FIRST_NODE" not in result.out
    for report in reports:
        assert (report["WORLD_SIZE"], report["LOCAL_RANK"]) == (str(tasks), report["local"])
        assert (report["MASTER_ADDR"], report["MASTER_PORT"]) == (reports[0]["node"], reports[0]["MASTER_PORT"])
    return reports[0]


@pytest.mark.parametrize("way", ["--gpu-remap=by-rank,torch", "gpu-remap exec --remap by-rank,torch --"])
def test_concurrent_steps_under_any_distribution(lab, way):
    cluster = lab(nodes=2)
    cases = {"-N2 -n4": 4, "-N2 -n3 -m cyclic": 3, "-N2 -n4 -m plane=1 --export=NONE": 4, "-N1 -n1 -w n2": 1}
    if way.startswith("--"):
        cases["-n3 -m arbitrary -w n2,n1,n2"] = 3
    way = way.replace("gpu-remap exec", "/usr/local/bin/gpu-remap exec")
    steps = [f"--gpus-per-node=2 {flags} {way} /usr/bin/task-report {NAMES}" for flags in cases]
    results = cluster.steps("-N2 -n8 --ntasks-per-node=4 --gpus-per-node=2", steps)
    firsts = [assert_they_can_meet(result, tasks) for result, tasks in zip(results, cases.values(), strict=True)]
    assert len({first["MASTER_PORT"] for first in firsts}) == len(cases)
    assert all(first["node"] == "n2" for first in firsts[3:])

    mine = cluster.run(f"MASTER_ADDR=mine MASTER_PORT=1 srun -Q --gpus=1 {way} task-report {NAMES}").reports[0]
    assert (mine["MASTER_ADDR"], mine["MASTER_PORT"]) == ("mine", "1")


def test_a_host_file_and_a_heterogeneous_job_that_begin_on_the_second_node(lab):
    cluster = lab(nodes=2)
    cluster.write("/tmp/hosts", "n2\nn1\nn1")
    flags = "-Q --gpus-per-node=2 --gpu-remap=by-rank,torch"
    listed = cluster.run(f"SLURM_HOSTFILE=/tmp/hosts srun {flags} -m arbitrary task-report {NAMES}")
    mixed = cluster.run(f"srun {flags} -n1 -w n2 : -n2 --gpus=2 -w n1 task-report {NAMES}")
    in_one_job = cluster.run(
        f"salloc -Q -N2 --ntasks-per-node=2 srun --gpu-remap=torch -n1 -w n2 : -n2 task-report {NAMES}"
    )
    for result in (listed, mixed, in_one_job):
        assert assert_they_can_meet(result, 3)["node"] == "n2"
