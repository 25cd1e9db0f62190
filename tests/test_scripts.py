"""`explain SCRIPT` and `doctor --script`, compared with what real Slurm does with the same script."""

import json
import re

import pytest
from cluster import listed
from judge import parse_reports
from products import PROJECT
from runtimes import uses

# The #SBATCH lines, with the GPUs that the job gets on each node.
JOBS = [
    ("-n4 --gres=gpu:4", [1, 2, 3, 7]),
    ("-n4 --gpus-per-task=1", [1, 2, 3, 7]),
    ("-n4 --gpus-per-task=1 --gpu-bind=none", [1, 2, 3, 7]),
    ("--ntasks=2 --gpus-per-task=2 --gpu-remap=per-task", [1, 2, 3, 7]),
    ("--gpus=4 -c2", [1, 2, 3, 7]),
    ("-N1 --gpus=4 --ntasks-per-gpu=2", [1, 2, 3, 7]),
    ("-N2 --ntasks-per-node=2 --gpus-per-node=4", [1, 2, 3, 7]),
    ("-N2 --ntasks-per-node=3 --gpus-per-task=1", [1, 2, 7]),
    ("-N2 --tasks-per-node=2 --gres=gpu:2 --gpu-bind=map_gpu:1,0", [1, 7]),
    ("-N2 --gpus-per-node=2", [1, 7]),
    ("-N2 -n4 --gpus=4", [1, 7]),
    ("-N1 --exclusive --gres=gpu:8 --ntasks-per-node=4", list(range(8))),
    ("-N1 --exclusive --gres=gpu:4 --ntasks-per-node=4", list(range(8))),
    ("-N1 --exclusive --gpus=4 --ntasks-per-node=4", list(range(8))),
    ("-N1 --exclusive --gpus-per-task=1 --ntasks-per-node=4", list(range(8))),
]
STEPS = [
    "srun",
    "time srun -n ${SLURM_NTASKS:-1}",
    "srun -n1",
    "srun -N1 -n2 --gpu-bind=none",
    "srun -N1 -n1 --gpus=1",
    "srun -N1 -n2 --gpus-per-task=1 --gpu-remap=by-rank",
    "srun --ntasks-per-node=2",
    "srun -N1 --ntasks-per-node=2",
    "srun -N1",
    "srun $FLAGS",
    "SLURM_GPU_REMAP=auto srun",
    "srun --gpu-bind=none gpu-remap exec --remap per-task --",
    "srun gpu-remap exec --remap by-rank --",
]


def write_script(cluster, header, body):
    cluster.write("/tmp/job.sh", f"#!/bin/bash\n#SBATCH {header}\n{body}")


def run_script(cluster):
    wait = 'while [[ -n $(squeue -h -j "$id") ]]; do sleep 0.05; done'
    return cluster.run(
        f"id=$(sbatch --parsable -o job.out -e job.err job.sh) || exit; {wait}; cat job.out; cat job.err >&2"
    )


def shape(tasks, with_numbers):
    used = sorted(gpu for task in tasks for gpu in task)
    return list(map(len, tasks)), used if with_numbers else len(set(used))


def findings(cluster):
    result = cluster.run("gpu-remap doctor --json --script job.sh", check=False)
    found = json.loads(result.out)["findings"]
    assert result.code == bool(found)
    return found


@pytest.mark.parametrize(
    ("header", "gpus"), [JOBS[2], *(pytest.param(*job, marks=pytest.mark.thorough) for job in JOBS if job != JOBS[2])]
)
def test_explain_predicts_each_srun_of_a_script(lab, header, gpus):
    cluster = lab(nodes=2)
    for node in ("n1", "n2") if "-N2" in header else ("n1",):
        cluster.run(f"leave-free {listed(gpus)} {node}")
    lines = [f"{step} task-report SLURMD_NODENAME; echo ===" for step in STEPS]
    write_script(
        cluster,
        header + " -w n1" * ("-N2" not in header),
        "\n".join(['FLAGS="--gpu-remap=per-task --mpi=none"', *lines]),
    )
    cluster.run("srun -N1 -w n1 gpu-remap snapshot >node.json")
    answer = cluster.run(f"gpu-remap explain --json --snapshot node.json --allocation {listed(gpus)} job.sh").out
    wrong, predicted = [], 0
    for text, step, out in zip(STEPS, json.loads(answer)["steps"], run_script(cluster).out.split("===\n")):
        reports = parse_reports(out)
        if "unknown" in step or not reports:
            continue
        first = [report for report in reports if report["SLURMD_NODENAME"] == reports[0]["SLURMD_NODENAME"]]
        real = [uses(cluster.node, report) for report in first]
        side = "remapped" if "remap" in header + text.lower() or "FLAGS" in text else "slurm"
        tasks = [task[side]["gpus"] for task in step["tasks"]]
        # Which GPU is nearest depends on the CPUs that Slurm picks, and a step with part of the job's GPUs may get any.
        is_whole = len(step["step_gpus"]) == len(gpus)
        predicted += 1
        if shape(tasks, is_whole) != shape(real, is_whole):
            wrong.append(f"{text}: predicted {tasks}, but {real}")
    assert not wrong and predicted >= 7, "\n".join(wrong)


def without_assignments(body):
    return re.sub(r"(export )?(CUDA_VISIBLE_DEVICES|RANK)=\S+ ?", "", body)


def with_flags(body, remedy):
    """Puts the remedy's srun in place of the script's, or in front of the program."""
    flags = re.match(r"srun (.*?) \.\.\.", remedy)[1]
    body = without_assignments(body) if "do not set" in remedy else body
    return body.replace("srun", f"srun {flags}") if "srun" in body else f"srun {flags} {body}"


@pytest.mark.any_release
@pytest.mark.thorough
def test_each_remedy_for_a_script_gives_every_task_a_gpu_of_its_own(scattered):
    cluster = scattered
    cluster.write("/usr/bin/python", "#!/bin/bash\nexec task-report SLURM_LOCALID")
    for header, body, line in [
        ("-n4 --gres=gpu:4", "python train.py", 3),
        ("-n4 --gres=gpu:4", "export CUDA_VISIBLE_DEVICES=$SLURM_LOCALID\nsrun python train.py", 3),
        ("-n4 --gres=gpu:4", "export RANK=$SLURM_PROCID\nsrun python train.py", 3),
        ("-n4 --gpus-per-task=1", "srun bash -c 'CUDA_VISIBLE_DEVICES=$SLURM_LOCALID python train.py'", 3),
        ("-n4 --gres=gpu:4", "srun env CUDA_VISIBLE_DEVICES=0 python train.py", 3),
        ("-n4 --gres=gpu:4", "srun sh -c 'CUDA_VISIBLE_DEVICES=$SLURM_STEP_GPUS python train.py'", 3),
        ("-n4 --gpus-per-task=1 --gpu-bind=none", "date\ntime srun -n $SLURM_NTASKS python train.py", 4),
    ]:
        write_script(cluster, header, body)
        (finding,) = findings(cluster)
        assert finding["line"] == line
        write_script(cluster, header, with_flags(body, finding["remedy"]))
        assert findings(cluster) == []
        seen = cluster.uses(run_script(cluster))
        assert sorted(own[rank % len(own)] for rank, own in enumerate(seen)) == [1, 2, 3, 7], body


@pytest.mark.any_release
def test_sbatch_ignores_and_refuses_what_doctor_says(lab):
    cluster = lab()
    for directive in ("date\n#SBATCH -n2", " #SBATCH -n2", "#sbatch -n2"):
        write_script(cluster, "--gpus=1", f"{directive}\necho tasks=$SLURM_NTASKS")
        (finding,) = findings(cluster)
        assert "sbatch ignores" in finding["evidence"] and "tasks=2" not in run_script(cluster).out
    write_script(cluster, "--gpus=1", "#SBATCH -n2 -J 'a # b' --comment=c#d e\necho tasks=$SLURM_NTASKS")
    assert findings(cluster) == [] and "tasks=2" in run_script(cluster).out
    for text in (
        "#!/bin/sh\r\n#SBATCH -n1\r\n",
        "#!/bin/sh\n#SBATCH -n1 stray",
        "#!/bin/sh\n#SBATCH -J 'a",
        "\ufeff#!/bin/sh",
        "date",
    ):
        cluster.write("/tmp/job.sh", text)
        (finding,) = findings(cluster)
        assert "sbatch refuses" in finding["evidence"] and cluster.run("sbatch job.sh", check=False).code != 0


@pytest.mark.any_release
def test_doctor_is_quiet_on_every_recipe_and_follows_the_sites_settings(lab):
    cluster = lab(plugin="default=repair", constrain="no")
    recipes = re.findall(r"```sh\n(#!/bin/bash\n.*?)```", (PROJECT / "docs/recipes.md").read_text(), re.DOTALL)
    assert len(recipes) > 10
    for recipe in recipes:
        cluster.write("/tmp/job.sh", recipe)
        assert findings(cluster) == [], recipe
    write_script(cluster, "-n4 --gpus-per-task=1 --gpu-bind=none", "srun ./solver")
    cluster.run("sed -i 's/ConstrainDevices=no/ConstrainDevices=yes/' /etc/slurm/cgroup.conf", root=True)
    assert findings(cluster) == []
    cluster.run(": >/etc/slurm/plugstack.conf", root=True)
    assert "gpu-remap exec" in findings(cluster)[0]["remedy"]
