"""`show` and `doctor` find no fault in a healthy job, and their remedies for GPUs cure the others."""

import json
import re

import pytest
from cluster import REPORTED, slow
from test_doctor import findings

HELD = [1, 2, 3, 7]
NARROW = "bash -c 'CUDA_VISIBLE_DEVICES=$(({})) exec gpu-remap {}'"


def follow(cluster, job, remedy):
    """The GPU that each task's program takes, for each srun in the remedy. It takes device 0, or LOCAL_RANK."""
    taken = []
    for flags in re.findall(r"srun (--.*?) \.\.\.", remedy):
        result = cluster.srun(f"{job} {flags}", "LOCAL_RANK")
        assert not result.messages and findings(cluster, "", f"{job} {flags}") == []
        taken += [
            sorted(gpus[int(one.get("LOCAL_RANK", 0))] for gpus, one in zip(cluster.uses(result), result.reports))
        ]
    return taken


@pytest.mark.rule(10)
def test_both_remedies_give_every_task_its_share(scattered):
    logs = ["Duplicate GPU detected", "invalid device ordinal"]
    from_logs = [scattered.run(f"echo {text} | gpu-remap doctor --json --log -", check=False).out for text in logs]
    for job, remedy, expected in [
        ("-n4 --gpus-per-task=1", None, HELD),
        ("-N1 --ntasks-per-node=8 --gpus-per-node=4", None, sorted(HELD * 2)),
        ("-n8 --ntasks-per-gpu=2", None, sorted(HELD * 2)),
        *(("-n4 --gpus=4 --gpu-bind=single:1", json.loads(out)["findings"][0]["remedy"], HELD) for out in from_logs),
    ]:
        remedy = remedy or findings(scattered, "", job)[0]["remedy"]
        assert "device 0" in remedy and follow(scattered, job, remedy) == [expected] * 2, job

    job = REPORTED.removeprefix("-K")
    (flags,) = re.findall(r"srun (--\S+) \.\.\.", findings(scattered, "", job)[0]["remedy"])
    assert scattered.uses(scattered.srun(f"{job} {flags}")) == [HELD] * 4
    none = scattered.run("echo No CUDA GPUs are available | gpu-remap doctor --log -", check=False).out
    assert follow(scattered, "-n1", none) == [[1]]


@pytest.mark.any_release
def test_a_job_whose_tasks_each_have_a_gpu_is_healthy_whoever_arranged_it(scattered):
    scattered.write("/tmp/script", "#!/bin/bash\nexec ./solver")
    for verb in ("show", "doctor -- /tmp/script"):
        scattered.run(f"srun -n2 --gpus=2 {NARROW.format('1 - SLURM_LOCALID', verb)}")
        scattered.run(f"srun -n4 --gpus=2 {NARROW.format('SLURM_LOCALID % 2', verb)}")
        scattered.run(f"srun -n4 --gpus=2 --gpu-remap=by-rank,local-rank gpu-remap {verb}")
        crowded = scattered.run(f"srun -n2 --gpus=2 {NARROW.format('0', verb)}", check=False)
        assert crowded.code == 1 and "do not set CUDA_VISIBLE_DEVICES" in crowded.out


@pytest.mark.any_release
def test_without_constrain_devices_they_judge_by_the_device_that_slurm_allocated(lab):
    cluster = lab("display5", constrain="no")
    shown = cluster.run("srun -Q --gpus=1 gpu-remap show --json", check=False)
    rows = json.loads(shown.out)["gpus"]
    assert shown.code == 1 and [(row["state"], row["minor"]) for row in rows] == [("unallocated", 0), ("hidden", 1)]
    assert all("'gpu-remap check'" in finding["remedy"] for finding in findings(cluster, "", "--gpus=1", "true"))
    assert "This needs ConstrainDevices=yes" in cluster.run("gpu-remap check", check=False).out
    assert findings(lab("display5"), "", "--gpus=1 --gpu-remap", "true") == []


@pytest.mark.any_release
@pytest.mark.parametrize("constrain", [slow("yes"), "no"])
def test_they_work_in_a_container_without_slurm_conf(lab, constrain):
    cluster = lab(constrain=constrain)
    cluster.leave_free(HELD)
    inside = "unshare -rm sh -c 'mount -t tmpfs none /etc/slurm && exec gpu-remap {}'"
    for verb in ("show", "doctor -- true"):
        for flags in ("", "--gpu-bind=none --gpu-remap=per-task"):
            cluster.run(f"srun -n4 --gpus=4 {flags} {inside.format(verb)}")
        broken = cluster.run(f"srun -n4 --gpus=4 --gpu-bind=none {inside.format(verb)}", check=False)
        assert ("allocated but hidden" in broken.out) == (constrain == "yes") == (broken.code == 1)


@pytest.mark.any_release
def test_an_empty_hip_list_hides_all_and_the_remedies_for_amd_work(lab):
    cluster = lab("amd8")
    cluster.leave_free([1, 4])
    (finding,) = findings(cluster, "export HIP_VISIBLE_DEVICES=", "--gpus=2")
    assert finding["evidence"].count("GPU ") == 2 and "do not set HIP_VISIBLE_DEVICES" in finding["remedy"]
    for text in ("Please use HIP_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES contains more devices"):
        said = cluster.run(f"echo {text} | gpu-remap doctor --json --log -", check=False).out
        cluster.write("/tmp/step", f"#!/bin/bash\n{json.loads(said)['findings'][0]['remedy']}\ntask-report")
        result = cluster.run("HIP_VISIBLE_DEVICES=2,1,0 srun --gpus=2 /tmp/step")
        assert sorted(cluster.uses(result)[0]) == [1, 4]
        assert result.reports[0].get("HIP_VISIBLE_DEVICES") == ("0,1" if "Please" in text else None)


@pytest.mark.any_release
def test_a_copy_of_slurms_indices_is_named(scattered):
    for flags in ("--gpus=4", "-n4 --gpus=4 --gpu-bind=none --gpu-remap", "-n4 --gpus-per-task=1"):
        copying = "sh -c 'CUDA_VISIBLE_DEVICES=$SLURM_STEP_GPUS gpu-remap doctor true'"
        result = scattered.run(f"srun {flags} {copying}", check=False)
        assert result.code == 1 and "remedy: do not copy SLURM_STEP_GPUS" in result.out, flags
    in_job = scattered.sbatch("--gpus=4", "CUDA_VISIBLE_DEVICES=$SLURM_JOB_GPUS gpu-remap show")
    assert "do not copy SLURM_STEP_GPUS or SLURM_JOB_GPUS" in in_job.out


@pytest.mark.any_release
@pytest.mark.parametrize("mode", ["per-task", slow("by-rank")])
def test_a_copy_of_rocrs_list_is_named_and_the_remedy_cures_it(lab, mode):
    cluster = lab("amd8")
    cluster.leave_free([1, 4])
    job = f"srun -Q -n2 -c20 --gpus-per-task=1 --gres-flags=disable-binding --gpu-remap={mode}"
    copy = "export HIP_VISIBLE_DEVICES=${HIP_VISIBLE_DEVICES:-$ROCR_VISIBLE_DEVICES}"
    cluster.write("/tmp/step", f'#!/bin/bash\n{copy}\n"$@"')
    named = []
    for step in (f"{job} --cpu-bind=map_cpu:0,1", f"{job} --cpu-bind=map_cpu:1,0"):
        said = cluster.run(f"{step} ./step gpu-remap doctor --json true", check=False).out
        for finding in json.loads(said)["findings"]:
            named.append("a copy of ROCR_VISIBLE_DEVICES" in finding["evidence"])
            cluster.write("/tmp/cured", f'#!/bin/bash\n{finding["remedy"]}\n{copy}\n"$@"')
            cluster.run(f"{step} ./cured gpu-remap doctor true")
            assert cluster.uses(cluster.run(f"{step} ./cured task-report")) == cluster.uses(
                cluster.run(f"{step} task-report")
            )
    assert named and all(named)


@pytest.mark.any_release
def test_0_names_a_jobs_one_mig_instance(lab):
    cluster = lab("mig6")
    for free in (0, 4):
        cluster.leave_free([free])
        for way in ("", "--gpu-remap"):
            cluster.run(f"srun --gpus=1 {way} env CUDA_VISIBLE_DEVICES=0 gpu-remap doctor true")
    assert cluster.run("srun --gpus=1 env CUDA_VISIBLE_DEVICES=1 gpu-remap doctor true", check=False).code == 1
