"""No job is worse off than on stock Slurm, whatever its scripts do after their tasks start."""

import json
import subprocess

import pytest
import runtimes
from cluster import LAB, slow
from products import PROJECT

EXPORTED = "LOCAL_RANK UCX_NET_DEVICES MV2_IBA_HCA MVP_IBA_HCA ${!GPU_REMAP@} ${!APPTAINERENV@} ${!SINGULARITYENV@}"


@pytest.mark.parametrize(
    "words",
    [
        "1 --node=crossed8 --constrain=no --nodes=2 --topology",
        "2 --node=amd8 --default=repair",
        slow("3 --node=typed4 --default=repair --cgroup=v1"),
        slow("4 --node=misordered8 --exec"),
        "5 --node=reversed8 --default=repair --login= --constrain=no",
    ],
)
@pytest.mark.thorough
def test_random_jobs(as_root, build, words):
    more = [f"--slurm={build.release}", f"--plugin={build.plugin}", f"--command={build.command}", "--jobs=21"]
    run = subprocess.run([LAB / "differential", *words.split(), *more], stdout=subprocess.PIPE, text=True, check=False)
    assert run.returncode == 0, run.stdout
    counts = json.loads(run.stdout)
    assert counts["valid jobs"] >= 4 and (counts["tasks that asked the real HIP"] > 0) == ("amd8" in words)


@pytest.mark.rule(3)
def test_an_amd_script_that_narrows_a_variable_and_a_user_who_set_hips(lab):
    cluster = lab("amd8", "default=repair")
    cluster.leave_free([1, 4])
    for flag in ("", "--gpu-remap"):
        for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
            result = cluster.run(f"srun -n2 --gpus=2 {flag} bash -c '{name}=$SLURM_LOCALID task-report'")
            assert "HIP_VISIBLE_DEVICES" not in result.out
            assert cluster.uses(result) == [[1], [4]]
    for flag in ("", "--gpu-remap", "--gpu-remap=per-task"):
        assert cluster.uses(cluster.run(f"HIP_VISIBLE_DEVICES=1 srun -n2 --gpus=2 {flag} task-report")) == [[4]] * 2


def test_the_line_for_ray(lab):
    cluster = lab("amd8")
    cluster.leave_free([1, 4])
    (line,) = (line for line in (PROJECT / "docs/recipes.md").read_text().splitlines() if "export HIP_" in line)
    cluster.write("/tmp/start-ray", f"#!/bin/bash\n{line}\ntask-report")
    for flags, expected in {"-n1 --gpu-remap": [[1, 4]], "-n2 --gpu-remap=per-task": [[1], [4]]}.items():
        result = cluster.run(f"srun --gpus=2 {flags} start-ray")
        assert sorted(cluster.uses(result)) == expected and "HIP_VISIBLE_DEVICES" in result.out
        assert not any(map(runtimes.pytorch_refuses, result.reports))


def test_a_default_keeps_the_order_of_two_models(lab):
    cluster = lab("typed4", "default=repair")
    stock = cluster.uses(cluster.srun("--gpus=4 --gpu-remap=off"))
    assert cluster.uses(cluster.srun("--gpus=4")) == cluster.uses(cluster.srun("--gpus=4 --gpu-remap")) == stock


def test_a_default_keeps_the_users_list_where_slurm_does(lab):
    cluster = lab("silent4", "default=repair")
    steps = "for i in 0 1; do CUDA_VISIBLE_DEVICES=$i srun --overlap -n1 task-report; done"
    assert cluster.uses(cluster.run(f"salloc -Q -n2 --gpus=2 bash -c '{steps}'")) == [[0], [1]]


@pytest.mark.parametrize("submitter", ["has the plugin", "lacks it"])
def test_a_job_or_step_from_a_mapped_task_has_nothing_of_its_mapping(lab, submitter):
    cluster = lab("crossed8", constrain="no")
    cluster.leave_free([1, 2, 5, 6])
    cluster.write("/tmp/report", f"#!/bin/bash\ntask-report {EXPORTED}")
    cluster.run("cp -r /etc/slurm bare; : >bare/plugstack.conf")
    conf = "SLURM_CONF=/tmp/bare/slurm.conf" * (submitter == "lacks it")
    later = f"{conf} sbatch -Q -o out --gpus=2 report; srun --overlap -n1 --gpu-remap=off report"
    result = cluster.run(
        f"srun -n2 --gpus=2 --gpu-remap=per-task,nic,local-rank bash -c '((SLURM_PROCID)) || {{ {later}; }}'\n"
        "while [[ $(squeue -h -n report) ]]; do sleep 0.05; done; cat out"
    )
    assert len(result.reports) == 2
    assert not [word for word in ("REMAP", "ENV_", "LOCAL_RANK", "UCX", "HCA") if word in result.out]
    for report in result.reports:
        assert runtimes.uses(cluster.node, runtimes.in_container(report, cleanenv=False)) in ([1, 2], [5, 6])


@pytest.mark.slow
def test_a_scripts_own_export_reaches_a_later_step_though_it_equals_ours(scattered):
    script = "export CUDA_DEVICE_ORDER=PCI_BUS_ID; srun --overlap --gpu-remap=off printenv CUDA_DEVICE_ORDER"
    assert scattered.run(f"srun --gpus=2 --gpu-remap bash -c '{script}'").out == "PCI_BUS_ID\n"


def test_a_jobs_flag_reaches_its_steps_but_no_job_that_it_submits_and_a_steps_flag_is_its_own(scattered):
    step = "srun --cpu-bind=none -n2 --gpus-per-task=1 task-report RANK"
    scattered.write("/tmp/inner", f"#!/bin/bash\n{step}")
    job = "salloc -Q -n2 --gpus=2 --gpu-remap=by-rank,torch"
    assert [report["RANK"] for report in scattered.run(f"{job} {step}").reports] == ["0", "1"]
    submit = "sbatch -Q -o out -n2 --gpus=2 inner"
    for script in (
        f"{job} {submit}; while [[ $(squeue -h -n inner) ]]; do sleep 0.05; done; cat out",
        f"{job} srun -n1 {submit}; while [[ $(squeue -h -n inner) ]]; do sleep 0.05; done; cat out",
        f"{job} env -u SLURM_JOB_ID -u SLURM_JOBID salloc -Q -n2 --gpus=2 ./inner",
        "salloc -Q -n2 --gpus=2 srun -n1 --gpu-remap=by-rank,torch env SLURM_OVERLAP=1 ./inner",
    ):
        result = scattered.run(script)
        assert list(map(len, scattered.uses(result))) == [1, 1] and "RANK" not in result.out, script


def test_a_steps_own_count_beats_its_jobs_binding(lab):
    cluster = lab()
    step = "salloc -Q -n4 --gpus-per-task=1 srun -n2 --gpus-per-task=2 {} task-report"
    for flag in ("--gpu-remap=strict", "--gpu-remap=per-task,strict"):
        result = cluster.run(step.format(flag))
        assert sorted(cluster.uses(result)) in ([[0, 1], [2, 3]], [[4, 5], [6, 7]]) and result.err == ""
