"""The word `mps`, with NVIDIA's real daemon, server and libcuda."""

import json
import re
from collections import Counter

import pytest
from cluster import slow

HELD = [1, 2, 3, 7]
WAYS = {"plugin": "--gpu-remap=per-task,mps", "exec": "gpu-remap exec --remap per-task,mps --"}
# The daemon's log names it on each line, and has a line for each client.
CLIENT = r"""#!/bin/bash
read -r context status < <(cuda-devices 0)
log=$CUDA_MPS_PIPE_DIRECTORY/control.log
daemon=$(sed -n '1s/.* Control *\([0-9]*\)\].*/\1/p' "$log")
serves=$(tr '\0' '\n' </proc/$daemon/environ | sed -n 's/^CUDA_VISIBLE_DEVICES=//p')
daemons_cpus=$(awk '/^Cpus_allowed_list/ { print $2 }' /proc/$daemon/status)
clients=$(grep -c 'NEW CLIENT' "$log") owner=$(stat -c %u /proc/$daemon) step=$(grep -o 'step_[^/]*' /proc/$daemon/cgroup | head -n1)
export context status daemon serves daemons_cpus clients owner step SLURM_PROCID=${SLURM_PROCID:-0}
task-report context status CUDA_DEVICE_MAX_CONNECTIONS daemon serves daemons_cpus clients owner step SLURM_STEP_ID CUDA_MPS_PIPE_DIRECTORY
"""
PROCESSES = "pgrep -fa '^[^ ]*nvidia-cuda-mps|gpu-remap-mps /tmp'"
DIRECTORIES = "/tmp/gpu-remap-mps.2000"


@pytest.fixture
def with_mps(lab):
    def start(*arguments, **options):
        cluster = lab(*arguments, vendors=True, **options)
        cluster.leave_free(HELD)
        cluster.write("/tmp/client", CLIENT)
        return cluster

    return start


def assert_served(cluster, result, gpus):
    """So many tasks are on each of `gpus`, and each GPU has one daemon, which has only that GPU."""
    uses = cluster.uses(result)
    assert Counter(gpu for (gpu,) in uses) == gpus and not result.messages
    for (gpu,), report in zip(uses, result.reports):
        assert (report["status"], report["owner"]) == ("mps=1", "2000") and int(report["clients"]) > 0
        assert report["context"] == cluster.gpu(gpu)["pci"] and report["CUDA_DEVICE_MAX_CONNECTIONS"] == "8"
        assert report["serves"] == report["CUDA_VISIBLE_DEVICES"] == cluster.gpu(gpu)["uuid"]
    assert len({report["daemon"] for report in result.reports}) == len(gpus)


def assert_nothing_runs(cluster):
    script = f"for _ in {{1..100}}; do {PROCESSES} >/dev/null || exit 0; sleep 0.05; done; {PROCESSES}"
    assert cluster.run(script).out == ""


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("constrain", ["yes", slow("no")])
@pytest.mark.thorough
def test_each_gpu_has_a_daemon_of_the_users_that_ends_with_the_step(with_mps, way, constrain):
    cluster = with_mps(constrain=constrain)
    for flags in ("--gpus=4", "--ntasks-per-gpu=2 --gpus=4 --gpu-bind=none"):
        result = cluster.run(f"srun -Q -I5 -n8 --cpu-bind=map_cpu:0,1 {flags} {way} sh -c './client; sleep 0.5'")
        assert_served(cluster, result, dict.fromkeys(HELD, 2))
        assert {(report["daemons_cpus"], report["step"]) for report in result.reports} == {("0-1", "step_0")}
        assert_nothing_runs(cluster)
    assert len(cluster.run(f"ls {DIRECTORIES}").out.split()) <= 4, "the first step's directories are gone"
    other_user = cluster.run(
        f"setpriv --reuid=2001 --regid=2001 --clear-groups ls {DIRECTORIES}", root=True, check=False
    )
    assert "Permission denied" in other_user.err


@pytest.mark.thorough
def test_a_daemon_outlives_its_starter_a_signal_and_another_step_but_not_a_kill(with_mps):
    cluster = with_mps()
    step = f"srun -Q --overlap -n2 --gpus=1 {WAYS['plugin']}"
    stays = "trap : USR1; ./client >before$SLURM_PROCID; ((SLURM_PROCID == $0)) || exit 0; until [[ -e go ]]; do sleep 0.05; done; ./client"
    for last in (0, 1):
        script = f"""rm -f go before?
            {step} bash -c '{stays}' {last} &
            until [[ -s before{last} ]]; do sleep 0.05; done
            {step} ./client >other; sleep 0.6; touch go; wait; cat before{last}; head -n1 other"""
        after, before, other = (
            dict(word.split("=", 1) for word in line.split())
            for line in cluster.sbatch("-n2 --gpus=1", script).out.splitlines()
        )
        assert after["status"] == "mps=1" and after["daemon"] == before["daemon"] != other["daemon"]

    waits = "trap : USR1; touch up$SLURM_PROCID; while ! [[ -e go ]]; do read -t 0.05 <> <(:); done; ./client; exec sleep 60"
    script = f"""rm -f go; {step} bash -c '{waits}' >out &
        until [[ -e up0 && -e up1 ]]; do sleep 0.05; done
        scancel -s USR1 $SLURM_JOB_ID.0; sleep 0.3; touch go
        until (($(wc -l <out) == 2)); do sleep 0.05; done; scancel -s KILL $SLURM_JOB_ID.0; wait; cat out"""
    assert [report["status"] for report in cluster.sbatch("-n2 --gpus=1", script).reports] == ["mps=1"] * 2
    assert_nothing_runs(cluster)


def test_it_does_not_keep_a_step_that_waits_for_children(with_mps, build):
    cluster = with_mps()
    flag = "--wait-for-children" * (build.release >= "26.05")
    late = "(sleep 1; ./client) &" if flag else "./client"
    for way in WAYS.values():
        result = cluster.run(f"timeout 30 srun -Q -n2 --gpus=1 {flag} {way} sh -c '{late}'")
        assert [report["status"] for report in result.reports] == ["mps=1"] * 2
    assert_nothing_runs(cluster)


@pytest.mark.any_release
@pytest.mark.thorough
def test_workers_of_mpirun_and_the_slots_of_a_sweep(with_mps):
    cluster = with_mps(programs=True)
    client = f"{WAYS['exec']} sh -c './client >report$$; sleep 1'"
    for launcher in (
        "mpirun.openmpi -np 8 --bind-to none",
        "mpirun.mpich -np 8",
        "seq 8 | xargs -P8 -I{} --process-slot-var=LOCAL_RANK",
        "seq 8 | LOCAL_WORLD_SIZE=8 xargs -P8 -I{} --process-slot-var=LOCAL_RANK",
    ):
        result = cluster.sbatch("-n8 --gpus=4", f"rm -f report*; {launcher} {client}; cat report*")
        assert_served(cluster, result, dict.fromkeys(HELD, 2))
    assert_nothing_runs(cluster)


@pytest.mark.any_release
def test_a_daemon_that_is_missing_or_does_not_start_stops_the_task(with_mps):
    cluster = with_mps()
    cluster.run("mkdir broken")
    cluster.write("/tmp/broken/nvidia-cuda-mps-control", "#!/bin/sh\necho out of order >&2; exit 1")
    for damage, before, cause in [
        ("", "PATH=/tmp/broken:$PATH", "out of order; correct that"),
        ("rm /usr/bin/nvidia-cuda-mps-server", "", "nvidia-cuda-mps-server is not on PATH; load or install NVIDIA"),
        ("rm /usr/bin/flock", "", "flock is not on PATH; install util-linux"),
        ("rm /usr/bin/nvidia-cuda-mps-control", "", "nvidia-cuda-mps-control is not on PATH; load or install NVIDIA"),
        (f"rm -r {DIRECTORIES}; chmod 755 /tmp", "", "Permission denied (os error 13); make /tmp writable"),
    ]:
        cluster.run(damage, root=True)
        for way in WAYS.values():
            result = cluster.run(f"{before} srun -Q -n2 --gpus=1 {way} echo ran", check=False)
            assert result.code == 1 and result.out == "" and cause in result.err and "drop the option mps" in result.err


@pytest.mark.any_release
def test_a_directory_that_is_not_the_users_alone_stops_no_step(with_mps):
    cluster = with_mps()
    cluster.run(
        f"mkdir {DIRECTORIES}; ln -s /home/user {DIRECTORIES}.1; install -do 2000 -m 755 {DIRECTORIES}.2", root=True
    )
    for way in WAYS.values():
        result = cluster.run(f"srun -Q -n2 --gpus=1 {way} ./client")
        assert_served(cluster, result, {1: 2})
        assert result.reports[0]["CUDA_MPS_PIPE_DIRECTORY"].startswith(f"{DIRECTORIES}.3/")


@pytest.mark.any_release
def test_the_daemon_has_none_of_the_tasks_descriptors_and_the_users_number_of_queues(with_mps):
    cluster = with_mps()
    look = f"echo $CUDA_DEVICE_MAX_CONNECTIONS; for pid in $({PROCESSES} | cut -d' ' -f1); do ls -l /proc/$pid/fd; done"
    cluster.write("/tmp/look", f"#!/bin/bash\n{look}")
    opened = f"bash -c 'exec 7>seven 33>many; exec {WAYS['exec']} ./look'"
    out = cluster.run(f"CUDA_DEVICE_MAX_CONNECTIONS=2 srun -Q -n2 --gpus=1 {opened}").out
    assert out.startswith("2\n") and "control_lock" in out and "/tmp/seven" not in out and "/tmp/many" not in out
    # Under --mpi=pmi2 each task has a socket to slurmstepd.
    socket = "echo task $(readlink /proc/self/fd/$PMI_FD); exec ./look"
    out = cluster.run(f"srun -Q -n2 --gpus=1 --mpi=pmi2 {WAYS['plugin']} bash -c '{socket}'").out
    sockets = re.findall(r"^task (socket:.*)", out, re.MULTILINE)
    assert [out.count(one) for one in sockets] == [1, 1]


@pytest.mark.thorough
@pytest.mark.any_release
def test_where_it_does_not_apply_nothing_starts_and_one_line_says_why(with_mps):
    def assert_says(cluster, flags, cause, root=False):
        for way in WAYS.values():
            result = cluster.run(f"srun -Q -n2 {flags} {way} sh -c 'echo ${{CUDA_MPS_PIPE_DIRECTORY-none}}'", root=root)
            assert result.out == "none\nnone\n" and len(result.messages) == 1 and cause in result.err

    cluster = with_mps()
    assert_says(cluster, "--gpus=2", "no two tasks share")
    assert_says(cluster, "--gpus=1", "root's", root=True)
    changes = {"more_gres": ",mps:800", "gres_conf": ["Name=gpu File=/dev/nvidia[0-7]", "Name=mps Count=800"]}
    assert_says(with_mps("shards8", changes=changes, slurm_conf=["GresTypes=gpu,mps"]), "--gres=mps:25", "gres/mps")
    assert_says(with_mps("amd8"), "--gpus=1", "only NVIDIA")


@pytest.mark.parametrize(
    ("constrain", "daemons_list", "flags", "expected", "by_uuid"),
    [
        ("yes", "0,1,2,3", "-n1 --gpus=4 --gpu-remap", [HELD], False),
        ("yes", "1,2", "-n1 --gpus=4 --gpu-remap", [[2, 3]], False),
        slow("yes", "1,2", "-n4 --gpus-per-task=1 --gpu-remap=per-task", [[], [], [2], [3]], True),
        ("no", "1,2,3,7", "-n4 --gpus=4 --gpu-remap=per-task", [[1], [2], [3], [7]], True),
        slow("no", "3,2", "-n1 --gpus=4 --gpu-remap", [[2, 3]], True),
        slow("no", "0,1,2,3,4,5,6,7", "-n1 --gpus=4 --gpu-remap", [HELD], False),
        slow("no", "1,2,3,7", "-n1 --gpus=4 gpu-remap exec", [HELD], True),
    ],
)
def test_a_client_of_its_jobs_daemon_gets_its_own_gpus(with_mps, constrain, daemons_list, flags, expected, by_uuid):
    cluster = with_mps(constrain=constrain)
    script = f"""export CUDA_MPS_PIPE_DIRECTORY=/tmp/own CUDA_MPS_LOG_DIRECTORY=/tmp/own; mkdir /tmp/own
        CUDA_VISIBLE_DEVICES={daemons_list} nvidia-cuda-mps-control -d; cuda-devices
        srun -Q {flags} task-report; srun -Q -n1 --gpu-remap gpu-remap show
        srun -Q -n8 -O --gpu-remap=per-task,mps true; echo quit | nvidia-cuda-mps-control"""
    result = cluster.sbatch("-n4 --gpus=4", script)
    addresses = [",".join(cluster.gpu(gpu)["pci"] for gpu in gpus) for gpus in expected]
    assert sorted(report["cuda"] for report in result.reports) == addresses
    assert {"GPU-" in report["CUDA_VISIBLE_DEVICES"] for report in result.reports} == {by_uuid}
    assert "reaches the MPS daemon in" in result.out and len(result.messages) == 1 and "runs already" in result.err


@pytest.mark.any_release
@pytest.mark.thorough
def test_show_asks_the_daemon(with_mps):
    cluster = with_mps()
    step = f"srun -Q -n2 --gpus=1 {WAYS['plugin']}"
    # The daemon drops a question while it answers another, so many ask at once, while others still start.
    lines = [
        line
        for way in WAYS.values()
        for line in cluster.run(f"srun -Q -O -n24 --gpus=1 {way} gpu-remap show --json").out.splitlines()
    ]
    assert len(lines) == 48
    for line in lines:
        assert re.search(f"reaches the MPS daemon in {DIRECTORIES}", str(json.loads(line)["notes"]))
    assert "no MPS daemon answers" in cluster.run(f"{step} env CUDA_MPS_PIPE_DIRECTORY=/tmp gpu-remap show").out


@pytest.mark.slow
def test_2000_overlapping_steps_leave_nothing_behind(with_mps):
    cluster = with_mps()
    step = f"srun -Q --overlap -n2 --gpus=1 {WAYS['plugin']} sh -c 'test -S $CUDA_MPS_PIPE_DIRECTORY/control && echo served'"
    cluster.write("/tmp/step", f"#!/bin/sh\n{step}")
    result = cluster.sbatch("-n2 --gpus=4", f"seq 2000 | xargs -P8 -I{{}} ./step; {PROCESSES}")
    assert result.out == "served\n" * 4000 and not result.err
    assert len(cluster.run(f"ls {DIRECTORIES}").out.split()) <= 8
