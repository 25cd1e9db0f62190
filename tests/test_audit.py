"""What a site sees before it turns the plugin on, and after: the audit and the log."""

import re

import pytest
from cluster import slow
from test_check import check

HELD = [1, 2, 3, 7]
BROKEN = [2, 3, 7]
VARYING = ("PORT", "PID", "_TIME", "SLUID", "PRIO")


def logged(cluster, node="n1", hints=False):
    """Our hints, or our other lines, in the node's log since the last call."""
    log = f"/var/log/slurmd-{node}.log"
    lines = cluster.run(f"grep -ao 'gpu-remap.*' {log}; : >{log}", root=True).out.splitlines()
    return [line for line in lines if line.startswith("gpu-remap: hint ") == hints]


def test_an_audit_logs_each_step_that_repair_would_change_once_for_each_node(lab):
    cluster = lab(plugin="default=audit", nodes=2)
    cluster.leave_free(HELD)
    result = cluster.srun("-N2 -n12 --gpus-per-task=1 --gpu-bind=none", "SLURM_JOB_ID")
    job = result.reports[0]["SLURM_JOB_ID"]
    assert cluster.uses(result)[:4] == [BROKEN] * 4 and cluster.uses(result)[4:] == [list(range(8))] * 8
    assert result.err == ""
    assert logged(cluster) == [f"gpu-remap: audit job={job} step=0 uid=2000 gpus=1,2,3,7 lost=1"]
    assert logged(cluster, "n2") == []
    cluster.sbatch(
        "-w n1 -n4 --gpus-per-task=1", "srun true; srun --gpu-bind=none --gpu-remap true; srun --gpus=0 true"
    )
    assert logged(cluster) == []


@pytest.mark.slow
def test_without_constrain_devices_it_finds_tasks_on_another_jobs_gpus(lab):
    cluster = lab("crossed8", plugin="default=audit", constrain="no")
    cluster.leave_free([4, 5])
    cluster.srun("-n2 --gpus-per-task=1")
    assert logged(cluster) == []
    assert cluster.uses(cluster.srun("-n2 --gpus-per-task=1 --gres-flags=allow-task-sharing")) == [[0], [1]]
    assert [line.split(" uid=2000 ")[1] for line in logged(cluster)] == ["gpus=4,5 lost=4,5"]


@pytest.mark.thorough
def test_an_audited_step_has_the_environment_of_stock_slurm(lab):
    def environments(cluster):
        cluster.leave_free(HELD)
        nested = "srun -Q -l --overlap -n1 --gpus=1 env -u SLURM_TRES_BIND srun -Q --overlap -n1 env"
        script = f"env; srun -Q -l env; srun -Q -l --gpu-bind=none env; srun -Q -l -n2 --gpus-per-task=2 env; {nested}"
        lines = cluster.sbatch("-n4 --gpus-per-task=1", script).out.splitlines()
        return sorted(line for line in lines if not any(word in line.split("=")[0] for word in VARYING))

    stock = environments(lab(plugin=None))
    assert len(stock) > 700
    assert environments(lab(plugin="default=audit")) == stock


def test_a_step_that_was_not_mapped_is_logged_once_with_the_users_text_on_one_line(lab):
    cluster = lab(plugin="default=repair")
    forged = "SLURM_GPU_REMAP=$'%s%n\\ngpu-remap: audit job=1'"
    cluster.run(f"srun -Q -n2 --gpus=2 --export=ALL,{forged} true")
    (line,) = logged(cluster)
    assert line.startswith(
        "gpu-remap: unmapped job=1 step=0 uid=2000 gpus=0,1: unknown mode or option '%s%n\\ngpu-remap: audit"
    )

    cluster.run("for file in /proc/driver/nvidia/gpus/*/information; do : >$file; done", root=True)
    for flag, code, warnings in [
        ("--gpu-remap", 0, 1),
        ("--gpu-remap=strict", 1, 4),
        ("--gpu-remap=audit,strict", 0, 0),
    ]:
        result = cluster.srun(f"-n4 --gpus=4 {flag}", check=False)
        (line,) = logged(cluster)
        assert (result.code, len(result.messages)) == (code, warnings)
        assert line.startswith("gpu-remap: unmapped job=") and "no valid Device Minor" in line


def test_the_variable_stands_between_the_flag_and_the_default(lab):
    cluster = lab(plugin="default=repair")
    cluster.leave_free(HELD)
    job, each = "-n4 --gpus-per-task=1 --cpu-bind=none", [[gpu] for gpu in HELD]
    for words, flags, expected in [
        ("per-task", "", each),
        ("per-task", "--export=NONE", each),
        ("off", "--gpu-bind=none", [BROKEN] * 4),
        ("", "--gpu-bind=none", [HELD] * 4),
        ("by-rank", "", [HELD] * 4),
        ("wrong", "--gpu-remap=per-task", each),
    ]:
        result = cluster.run(f"SLURM_GPU_REMAP={words} srun -Q {job} {flags} /usr/bin/task-report")
        assert cluster.uses(result) == expected and cluster.can_open(result) == [HELD] * 4, (words, flags)
    inherited = cluster.sbatch("-n4 --gpus-per-task=1 --gpu-remap=by-rank", "SLURM_GPU_REMAP=off srun task-report")
    assert [sorted(gpus) for gpus in cluster.uses(inherited)] == [HELD] * 4

    jobs = cluster.run("scontrol show job | grep -c JobId").out
    for command in ("srun true", "sbatch --wrap true", "salloc true"):
        result = cluster.run(f"SLURM_GPU_REMAP=by-rnak {command}", check=False)
        assert result.code != 0 and "SLURM_GPU_REMAP: unknown mode or option 'by-rnak'" in result.err
    assert cluster.run("scontrol show job | grep -c JobId").out == jobs


@pytest.mark.slow
def test_a_hint_counts_the_tasks_that_are_confined_or_far(lab):
    cluster = lab("crossed8", plugin="default=audit")
    cluster.leave_free([0, 1])
    near = cluster.gpu(0)["numa"]
    job = "--gres-flags=disable-binding --exclusive=user -c12"
    for flags, expected in {
        f"-n2 --gpus-per-task=1 --cpu-bind=map_cpu:{near}": ["tasks=2 confined=2 far=0"],
        f"-n3 --gpus=2 --cpu-bind=map_cpu:{near},{1 - near},{near}": ["tasks=3 confined=0 far=1"],
        f"-n3 --gpus=2 --cpu-bind=map_cpu:{near}": [],
        "-n1 --gpus=2 --cpu-bind=none": [],
        "-n2 --gpus-per-task=1 --gpu-remap": [],
    }.items():
        assert cluster.srun(f"{job} {flags}").err == ""
        hints = [re.sub(r"job=\d+", "job=J", line) for line in logged(cluster, hints=True)]
        assert hints == [f"gpu-remap: hint job=J step=0 uid=2000 {counts}" for counts in expected], flags


JOURNAL = """import socket
journal = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
journal.bind("/dev/log")
while True:
    print(journal.recv(4096).decode(), flush=True)"""


@pytest.mark.any_release
@pytest.mark.parametrize(
    "settings",
    [
        ["SlurmdDebug=error"],
        slow(["SlurmdLogFile=/dev/null"]),
        slow([]),
        slow(["SlurmdDebug=2", "SlurmdSyslogDebug=error"]),
    ],
)
def test_check_finds_the_settings_that_silence_an_audit_and_its_remedy_ends_that(lab, settings):
    cluster = lab(plugin="default=audit", slurm_conf=settings, programs=True)
    cluster.write("/tmp/journal.py", JOURNAL)
    cluster.run("setsid python3 journal.py &>/var/log/journal.log &", root=True)

    def lines_after(change):
        restart = f"{change}; scontrol reconfigure; sleep 2" if change else "true"
        launch = "srun -n2 --gpus-per-task=1 true; cat /var/log/*.log | grep -c 'gpu-remap: hint'"
        return int(cluster.run(f"{restart}; {launch}", root=True, check=False).out)

    assert lines_after("" if settings else "sed -i /SlurmdLogFile/d /etc/slurm/slurm.conf") == 0
    (finding,) = check(cluster)["findings"]
    key, value = re.match(r"set (\w+)=(\w+) in slurm.conf", finding["remedy"]).groups()
    assert finding["check"] == "audit-log"
    assert lines_after(f"sed -i -e '1i {key}={value}' -e /^{key}=/d /etc/slurm/slurm.conf") == 1
    assert check(cluster)["findings"] == []
