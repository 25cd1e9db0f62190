"""A task that is late, dies or is cancelled affects its peers as on stock Slurm."""

import pytest
from cluster import after_plugin

HELD = [1, 2, 3, 7]
EACH = [[1], [2], [3], [7]]
# spy.c holds the late task back until a peer has made this file, and marks it if none does.
BEGIN = "bash -c 'touch report.begun.$SLURMD_NODENAME.$SLURM_STEP_ID; task-report WAS_AWAITED RANK WORLD_SIZE'"


@pytest.mark.rule(6)
@pytest.mark.parametrize("default", ["repair", "audit"])
def test_no_task_waits_for_a_late_one_and_all_get_the_same_as_without_it(lab, build, default):
    cluster = lab(nodes=2, **after_plugin(build, "lab/spy.c", f"default={default}"))
    cluster.leave_free(HELD)
    for late, flags in enumerate(
        [
            "-w n1 -n4 --gpu-bind=none",
            "-w n1 -n4 --gpu-remap=per-task,cpus,nic,verbose",
            "-w n1 -n4 --gpu-remap=auto --gres-flags=allow-task-sharing",
            "-N2 --ntasks-per-node=2 --gpu-remap=by-rank,torch",
        ]
    ):
        step = f"rm -f report.*; {{}} srun -Q --gpus-per-task=1 {flags} {BEGIN}"
        punctual, result = cluster.run(step.format("")), cluster.run(step.format(f"SLURM_LAB_LATE={late}"))
        assert len(result.reports) == 4 and result.reports == punctual.reports, flags
        assert "not remapped" not in result.err


def test_the_peers_of_a_task_that_dies_are_mapped_and_the_audit_still_logs(lab, build):
    cluster = lab(**after_plugin(build, "lab/spy.c", "default=audit"))
    cluster.leave_free(HELD)
    step = "SLURM_LAB_DIES=1 srun -Q -n4 --gpus-per-task=1 --cpu-bind=none {} task-report"
    assert cluster.uses(cluster.run(step.format("--gpu-remap=per-task"), check=False)) == [[1], [3], [7]]
    assert cluster.uses(cluster.run(step.format("--gpu-bind=none"), check=False)) == [[2, 3, 7]] * 3
    log = "timeout 5 sh -c \"until grep 'gpu-remap: audit' /var/log/slurmd-n1.log; do sleep 0.05; done\""
    assert cluster.run(log, root=True).out.endswith("gpus=1,2,3,7 lost=1\n")


@pytest.mark.thorough
@pytest.mark.parametrize("flag", ["", "--gpu-remap=per-task,cpus,nic"])
def test_a_step_that_is_cancelled_as_it_starts_runs_no_program_on(lab, flag):
    """Every other task fails to bind its memory, before any hook of ours, and `-K` then cancels the step."""
    cluster = lab(plugin="default=audit")
    step = f"srun -Q -n4 --gpus=4 -K --mem-bind=map_mem:0,9 {flag} sh -c 'sleep 20; touch survived'"
    assert cluster.run(f"timeout 15 {step}", check=False).code not in (0, 124)
    cluster.run("! pgrep -x sleep")


def test_a_sick_gpu_of_another_job_costs_no_task_its_gpu_or_rank(lab):
    cluster = lab(constrain="no")
    cluster.leave_free(HELD)
    cluster.run(": >/proc/driver/nvidia/gpus/0000:07:00.0/information", root=True)
    for asked in ("--gpus=4", "--gpus-per-task=1"):
        result = cluster.srun(f"-n4 {asked} --gpu-remap=per-task,torch", "RANK")
        assert cluster.uses(result) == EACH and [report["RANK"] for report in result.reports] == list("0123")
