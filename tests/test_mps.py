"""The word `mps`, with NVIDIA's real daemon and libcuda. Only the daemon's server needs a GPU, so cuInit gives 805."""

import json
import re
from collections import Counter

import pytest
from cluster import slow

HELD = [1, 2, 3, 7]
WAYS = {"plugin": "--gpu-remap=per-task,mps", "exec": "gpu-remap exec --remap per-task,mps --"}
# The daemon's log names it on each line, and has a line for each client.
CLIENT = r"""#!/bin/bash
status=$(cuda-status) log=$CUDA_MPS_PIPE_DIRECTORY/control.log
daemon=$(sed -n '1s/.* Control *\([0-9]*\)\].*/\1/p' "$log")
serves=$(tr '\0' '\n' </proc/$daemon/environ | sed -n 's/^CUDA_VISIBLE_DEVICES=//p')
daemons_cpus=$(awk '/^Cpus_allowed_list/ { print $2 }' /proc/$daemon/status)
clients=$(grep -c 'NEW CLIENT' "$log") owner=$(stat -c %u /proc/$daemon) step=$(grep -o 'step_[^/]*' /proc/$daemon/cgroup | head -n1)
export status daemon serves daemons_cpus clients owner step SLURM_PROCID=${SLURM_PROCID:-0}
task-report status daemon serves daemons_cpus clients owner step SLURM_STEP_ID CUDA_MPS_PIPE_DIRECTORY
"""
PROCESSES = "pgrep -fa '^[^ ]*nvidia-cuda-mps|gpu-remap-mps /tmp'"
FOLDERS = "/tmp/gpu-remap-mps.2000"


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
        assert (report["status"], report["owner"]) == ("805", "2000") and int(report["clients"]) > 0
        assert report["serves"] == report["CUDA_VISIBLE_DEVICES"] == cluster.gpu(gpu)["uuid"]
    assert len({report["daemon"] for report in result.reports}) == len(gpus)


def assert_nothing_runs(cluster):
    script = f"for _ in {{1..100}}; do {PROCESSES} >/dev/null || exit 0; sleep 0.05; done; {PROCESSES}"
    assert cluster.run(script).out == ""


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("constrain", ["yes", slow("no")])
@pytest.mark.long
def test_each_gpu_has_a_daemon_of_the_users_that_ends_with_the_step(with_mps, way, constrain):
    cluster = with_mps(constrain=constrain)
    for flags in ("--gpus=4", "--ntasks-per-gpu=2 --gpus=4 --gpu-bind=none"):
        result = cluster.run(f"srun -Q -I5 -n8 --cpu-bind=map_cpu:0,1 {flags} {way} sh -c './client; sleep 0.5'")
        assert_served(cluster, result, dict.fromkeys(HELD, 2))
        assert {(report["daemons_cpus"], report["step"]) for report in result.reports} == {("0-1", "step_0")}
        assert_nothing_runs(cluster)
    assert len(cluster.run(f"ls {FOLDERS}").out.split()) <= 4, "the first step's folders are gone"
    other_user = cluster.run(f"setpriv --reuid=2001 --regid=2001 --clear-groups ls {FOLDERS}", root=True, check=False)
    assert "Permission denied" in other_user.err


@pytest.mark.long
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
            dict(word.split("=") for word in line.split())
            for line in cluster.sbatch("-n2 --gpus=1", script).out.splitlines()
        )
        assert after["status"] == "805" and after["daemon"] == before["daemon"] != other["daemon"]

    waits = "trap : USR1; touch up$SLURM_PROCID; while ! [[ -e go ]]; do read -t 0.05 <> <(:); done; ./client; exec sleep 60"
    script = f"""rm -f go; {step} bash -c '{waits}' >out &
        until [[ -e up0 && -e up1 ]]; do sleep 0.05; done
        scancel -s USR1 $SLURM_JOB_ID.0; sleep 0.3; touch go
        until (($(wc -l <out) == 2)); do sleep 0.05; done; scancel -s KILL $SLURM_JOB_ID.0; wait; cat out"""
    assert [report["status"] for report in cluster.sbatch("-n2 --gpus=1", script).reports] == ["805"] * 2
    assert_nothing_runs(cluster)


def test_it_does_not_keep_a_step_that_waits_for_children(with_mps, build):
    cluster = with_mps()
    flag = "--wait-for-children" * (build.release >= "26.05")
    late = "(sleep 1; ./client) &" if flag else "./client"
    for way in WAYS.values():
        result = cluster.run(f"timeout 30 srun -Q -n2 --gpus=1 {flag} {way} sh -c '{late}'")
        assert [report["status"] for report in result.reports] == ["805"] * 2
    assert_nothing_runs(cluster)


@pytest.mark.any_release
@pytest.mark.long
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
    for before, cause in {
        "PATH=/tmp/broken:$PATH": "out of order",
        f"chmod 755 {FOLDERS};": "is not a folder of this user's alone",
        f"chmod 700 {FOLDERS};": "nvidia-cuda-mps-control is not on PATH",
    }.items():
        if "not on PATH" in cause:
            cluster.run("rm /usr/bin/nvidia-cuda-mps-control", root=True)
        for way in WAYS.values():
            result = cluster.run(f"{before} srun -Q -n2 --gpus=1 {way} echo ran", check=False)
            assert result.code == 1 and result.out == "" and cause in result.err and "drop the word mps" in result.err


@pytest.mark.long
@pytest.mark.any_release
def test_where_it_does_not_apply_nothing_starts_and_one_line_says_why(with_mps):
    def assert_says(cluster, flags, cause, root=False):
        for way in WAYS.values():
            result = cluster.run(f"srun -Q -n2 {flags} {way} cuda-status", root=root)
            assert result.out == "100\n100\n" and len(result.messages) == 1 and cause in result.err

    cluster = with_mps()
    assert_says(cluster, "--gpus=2", "no two tasks share")
    assert_says(cluster, "--gpus=1", "root's", root=True)
    changes = {"more_gres": ",mps:800", "gres_conf": ["Name=gpu File=/dev/nvidia[0-7]", "Name=mps Count=800"]}
    assert_says(with_mps("shards8", changes=changes, slurm_conf=["GresTypes=gpu,mps"]), "--gres=mps:25", "gres/mps")
    assert_says(with_mps("amd8"), "--gpus=1", "only NVIDIA")


@pytest.mark.parametrize("folder", ["export CUDA_MPS_PIPE_DIRECTORY=/tmp/own; mkdir /tmp/own", slow("")])
def test_a_step_that_reaches_its_jobs_daemon_gets_uuids_and_show_says_so(with_mps, folder):
    cluster = with_mps()
    step = "srun -Q -n1 --gpus=2 --exact"
    script = f"""{folder}
        export CUDA_MPS_LOG_DIRECTORY=/tmp; nvidia-cuda-mps-control -d
        {step} sh -c 'touch up; until test -e go; do sleep 0.05; done' & until [[ -e up ]]; do sleep 0.05; done
        {step} --gpu-remap task-report; {step} gpu-remap exec task-report; {step} --gpu-remap gpu-remap show
        {step} -n4 -O --gpu-remap=per-task,mps true
        echo quit | nvidia-cuda-mps-control; sleep 0.2
        {step} --gpu-remap task-report; touch go; wait"""
    result = cluster.sbatch("-n8 --gpus=4", script)
    lists = [report["CUDA_VISIBLE_DEVICES"] for report in result.reports]
    assert [list_.count("GPU-") for list_ in lists] == [2, 2, 0] and len(set(map(str, cluster.uses(result)))) == 1
    assert "reaches the MPS daemon in" in result.out and len(result.messages) == 1 and "runs already" in result.err


@pytest.mark.any_release
@pytest.mark.long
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
        assert re.search(f"reaches the MPS daemon in {FOLDERS}", str(json.loads(line)["notes"]))
    assert "no MPS daemon answers" in cluster.run(f"{step} env CUDA_MPS_PIPE_DIRECTORY=/tmp gpu-remap show").out


@pytest.mark.slow
def test_2000_overlapping_steps_leave_nothing_behind(with_mps):
    cluster = with_mps()
    step = f"srun -Q --overlap -n2 --gpus=1 {WAYS['plugin']} sh -c 'test -S $CUDA_MPS_PIPE_DIRECTORY/control && echo served'"
    cluster.write("/tmp/step", f"#!/bin/sh\n{step}")
    result = cluster.sbatch("-n2 --gpus=4", f"seq 2000 | xargs -P8 -I{{}} ./step; {PROCESSES}")
    assert result.out == "served\n" * 4000 and not result.err
    assert len(cluster.run(f"ls {FOLDERS}").out.split()) <= 8
