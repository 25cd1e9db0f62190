"""The word `torch` tells every task where rank 0 is. PyTorch itself runs in `make recipes`."""

from collections import Counter

import pytest
from cluster import after_plugin

NAMES = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT SLURM_GPU_REMAP_FIRST_NODE"


def assert_they_can_meet(result, tasks):
    reports = sorted(result.reports, key=lambda report: int(report["task"]))
    assert [report["RANK"] for report in reports] == [str(rank) for rank in range(tasks)]
    assert not result.messages and "FIRST_NODE" not in result.out
    on_node = Counter(report["node"] for report in reports)
    for report in reports:
        assert (report["WORLD_SIZE"], report["LOCAL_RANK"]) == (str(tasks), report["local"])
        assert report["LOCAL_WORLD_SIZE"] == str(on_node[report["node"]])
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


@pytest.mark.thorough
def test_ranks_go_by_switch_from_26_05(lab, build):
    cluster = lab(nodes=4, topology=True)
    first = "n2" if build.release == "26.05" else "n1"
    cases = {
        "-N4 --ntasks-per-node=1 -m block": (4, first),
        "-N4 --ntasks-per-node=1": (4, "n1"),
        "-N4 -n8 --export=NONE": (8, first),
        "-N2 -n4 -w n1,n2 --export=PATH": (4, first),
        "-N4 -n5 -m cyclic": (5, "n1"),
        "-n3 -m arbitrary -w n3,n1,n4": (3, "n3"),
    }
    steps = [f"--gpus-per-node=2 {flags} --gpu-remap=by-rank,torch /usr/bin/task-report {NAMES}" for flags in cases]
    results = cluster.steps("-N4 --ntasks-per-node=2 --gpus-per-node=2", steps)
    for result, (tasks, node) in zip(results, cases.values(), strict=True):
        assert assert_they_can_meet(result, tasks)["node"] == node

    parts = "-N1 -w n1 : -N2 -w n3,n4 : -N1 -w n2"
    for step, tasks in {"--het-group=2,1": 3, "--het-group=0-2": 4, "--het-group=1": 2}.items():
        assert_they_can_meet(cluster.run(f"salloc -Q {parts} srun {step} --gpu-remap=torch task-report {NAMES}"), tasks)

    by_exec = f"gpu-remap exec --remap torch -- task-report {NAMES}"
    for flags, (tasks, node) in {
        "-N4": (4, first),
        "-N2 -n4 -w n1,n2": (4, first),
        "-N4 -n5 -m cyclic": (5, "n1"),
    }.items():
        assert assert_they_can_meet(cluster.run(f"srun -Q {flags} {by_exec}"), tasks)["node"] == node


def test_the_variables_of_a_pytorch_image_give_way(lab, build):
    cluster = lab(nodes=2, topology=True, **after_plugin(build, "lab/spy.c"))
    image = "SLURM_LAB_IMAGE=1 srun -Q --ntasks-per-node=2 --gpus-per-task=1"
    for nodes, tasks in (("-N2", 4), ("-w n2", 2)):
        result = cluster.run(f"{image} {nodes} --gpu-remap=by-rank,torch task-report {NAMES}")
        assert assert_they_can_meet(result, tasks)["MASTER_PORT"] != "61000"
    result = cluster.run(f"{image} -N1 --gpu-remap=per-task task-report LOCAL_RANK")
    assert [report["LOCAL_RANK"] for report in result.reports] == ["0", "0"]


@pytest.mark.parametrize("way", ["--gpu-remap=torch", "gpu-remap exec --remap torch --"])
def test_where_slurms_names_do_not_resolve_it_gives_the_address(lab, way):
    cluster = lab(nodes=2)
    cluster.run("echo '127.0.0.1 localhost lab' >/etc/hosts; echo 'hosts: files' >/etc/nsswitch.conf", root=True)
    for nodes in ("-N2", "-w n2"):
        result = cluster.srun(f"{nodes} --gpus-per-node=1 {way}", "MASTER_ADDR")
        (address,) = {report["MASTER_ADDR"] for report in result.reports}
        cluster.run(f"getent ahosts {address}")


def test_a_stepmgrs_job_needs_no_controller(lab):
    cluster = lab(nodes=2, topology=True, slurm_conf=["SlurmctldParameters=enable_stepmgr", "PrologFlags=Contain"])
    step = f"timeout 8 srun --gpu-remap=by-rank,torch task-report {NAMES}"
    script = f"srun true; controller=$(cat /run/slurm/ctld.pid); kill -STOP $controller; {step}; kill -CONT $controller; touch done"
    job = f"sbatch -Q -o out -N2 --ntasks-per-node=2 --gpus-per-task=1 --wrap '{script}'"
    assert_they_can_meet(cluster.run(f"{job}; until [[ -e done ]]; do sleep 0.05; done; cat out", root=True), 4)


def test_the_size_is_that_of_the_tasks_that_start_with_or_without_gpus(lab):
    cluster, flag = lab(nodes=3), "--gpu-remap=by-rank,torch,strict"
    counted, plain = "--gpus=2 --ntasks-per-gpu=1", "-n2"
    for parts in ([counted, counted], [plain, counted, plain]):
        steps = " : ".join(f"-w n{3 - at} {part} task-report {NAMES}" for at, part in enumerate(parts))
        assert assert_they_can_meet(cluster.run(f"srun -Q {flag} {steps}"), 2 * len(parts))["node"] == "n3"
    steps = f"srun {flag} -w n2 -n2 --gres=none task-report {NAMES} : -w n1 -n2 --gpus=2 task-report {NAMES}"
    assert_they_can_meet(cluster.run(f"salloc -Q -w n1,n2 --ntasks-per-node=2 --gpus-per-node=2 {steps}"), 4)


@pytest.mark.any_release
def test_a_job_from_a_task_has_its_own_address_whatever_that_task_exported(lab):
    cluster = lab(nodes=2)
    for exported in ("LOCAL_WORLD_SIZE=1", "LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=a"):
        inner = "env -u SLURM_JOB_ID -u SLURM_JOBID salloc -Q -w n2 --gpus=1 srun --gpu-remap=torch,strict printenv MASTER_ADDR"
        assert cluster.run(f"srun -w n1 --gpus=1 --gpu-remap=torch env {exported} {inner}").out == "n2\n"


@pytest.mark.any_release
def test_tasks_in_a_script_are_no_workers_for_what_their_batch_script_exported(scattered):
    scattered.write("/tmp/task", "#!/bin/bash\neval $1\ngpu-remap exec --remap per-task,strict -- task-report\ntrue")
    for in_task in ("", "'export LOCAL_RANK=$SLURM_LOCALID'"):
        result = scattered.sbatch("-n4 --gpus=4", f"export LOCAL_RANK=0 LOCAL_WORLD_SIZE=4; srun ./task {in_task}")
        assert sorted(scattered.uses(result)) == [[1], [2], [3], [7]]
    result = scattered.run("srun -n4 --gpus=4 --gpu-remap=by-rank,torch ./task")
    assert sorted(scattered.uses(result)) == [[1], [2], [3], [7]]


@pytest.mark.any_release
@pytest.mark.parametrize("way", ["--gpu-remap=torch", "gpu-remap exec --remap torch --"])
def test_a_nodes_only_task_gets_the_defaults_of_torchrun_unless_they_would_make_it_wait(lab, way):
    cluster = lab(nodes=2)
    names = ["PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"]
    show = f"task-report {' '.join(names)} MASTER_PORT"

    def defaults(before="", flags="-N2", program=show):
        reports = cluster.run(f"{before} srun {flags} --gpus-per-node=2 {way} {program}").reports
        assert reports
        return [[one[name].replace(one["MASTER_PORT"], "PORT") for name in names if name in one] for one in reports]

    joined = [["2", "0", "n1", "PORT"], ["2", "1", "n1", "PORT"]]
    assert defaults() == joined
    assert defaults("PET_MASTER_PORT=7 MASTER_ADDR=n2") == [["2", "0", "n2", "7"], ["2", "1", "n2", "7"]]
    assert defaults("PET_NNODES=1") == [["1"]] * 2
    assert defaults("MASTER_ADDR=localhost") == defaults("PET_STANDALONE=1") == [[]] * 2
    assert defaults(flags="-N2 -n3") == [[]] * 3
    assert defaults(program=f"sh -c '[ $RANK = 1 ] || srun --overlap --gpu-remap=off {show}; {show}'").count([]) == 2
    for flag in ("--standalone", "--nnodes 1", "--rdzv_endpoint=localhost:0"):
        assert defaults(program=f"sh -c ': torchrun {flag}; {show}'") == [[]] * 2
    cluster.write("/tmp/alone", f"#!/usr/bin/env bash\n: torchrun \\\n  --standalone\n{show}")
    cluster.write("/tmp/joined.sh", f"# torchrun --standalone\n: torchrun --nnodes=12 --master-port=1\n{show}")
    assert defaults(program="./alone") == [[]] * 2 and defaults(program="bash joined.sh") == joined
