"""2,000 mixed steps of several jobs at once."""

import random

import pytest
import runtimes
from judge import parse_reports

JOBS = [1, 2, 2, 3]
STEPS_EACH = 500
FLAGS = [
    "",
    "--gpu-remap",
    "--gpu-remap=by-rank,nic",
    "--gpu-remap=per-task",
    "--gpu-remap=per-task,uuid",
    "--gpu-remap=off",
]
# Every cgroup counts, since 26.05 names a job's by an opaque id.
LEFT_OVER = (
    "pgrep -c slurmstepd; find /sys/fs/cgroup -type d | sort; ls -A /dev/shm /run/slurm/n1; ipcs | grep -c ^0x; true"
)


@pytest.mark.slow
def test_no_two_jobs_share_a_gpu_and_nothing_leaks(lab):
    """The node is unconstrained, so that only the variables keep the jobs apart."""
    cluster, chance = lab("crossed8", constrain="no"), random.Random(7)
    cluster.run("srun --gpus=1 true; while pgrep slurmstepd; do sleep 0.05; done")
    before = cluster.run(LEFT_OVER, root=True).out
    for job in range(len(JOBS)):
        steps = []
        for _ in range(STEPS_EACH):
            flag = chance.choice(FLAGS)
            bindings = ["", "--gpu-bind=none", "--gpu-bind=single:1"]
            # Without the plugin this one does put tasks on other jobs' GPUs.
            bindings += ["--gpu-bind=single:1 --gres-flags=allow-task-sharing"] * (flag not in ("", "--gpu-remap=off"))
            steps.append(f"srun -Q --overlap -n{chance.randint(1, 3)} {chance.choice(bindings)} {flag} /tmp/report")
        cluster.write(f"/tmp/steps{job}", "\n".join(steps))
    cluster.write(
        "/tmp/report",
        '#!/bin/sh\necho "task=$SLURM_PROCID step=$SLURM_STEP_ID open=0,1,2,3,4,5,6,7 CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"',
    )
    for job, gpus in enumerate(JOBS):
        script = f"echo \\$SLURM_JOB_GPUS >held{job}; until [ -e go ]; do sleep 0.1; done; xargs -P2 -d'\\n' -n1 sh -c <steps{job}"
        cluster.run(f'sbatch -n3 --gpus={gpus} --mem=100 --open-mode=append -o out{job} --wrap "{script}"')
    cluster.run("until [[ $(cat held? 2>/dev/null | wc -l) == 4 ]]; do sleep 0.1; done; touch go")
    assert cluster.run(LEFT_OVER, root=True).out.count("step_batch\n") == len(JOBS), "it would miss a job's cgroups"
    cluster.run("while [[ -n $(squeue -h) ]] || pgrep slurmstepd >/dev/null; do sleep 0.5; done")

    held = [set(runtimes.numbers(cluster.run(f"cat held{job}").out.strip())) for job in range(len(JOBS))]
    assert sorted(gpu for gpus in held for gpu in gpus) == list(range(8))
    for job, gpus in enumerate(held):
        reports = parse_reports(cluster.run(f"cat out{job}").out)
        assert len({report["step"] for report in reports}) == STEPS_EACH
        for report in reports:
            assert set() < set(runtimes.uses(cluster.node, report)) <= gpus, report
    assert cluster.run(LEFT_OVER, root=True).out == before
