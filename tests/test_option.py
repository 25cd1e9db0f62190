"""How `--gpu-remap` and the site's arguments reach a step, and what happens when nobody asks."""

import re

import pytest
from cluster import PLUGIN, REPORTED, slow

HELD = [1, 2, 3, 7]
BROKEN = [2, 3, 7]
JOB = "-n4 --gpus-per-task=1 --gpu-bind=none"


def test_help_shows_the_flag(lab):
    cluster = lab()
    for command in ("srun", "sbatch", "salloc"):
        assert "--gpu-remap" in cluster.run(f"{command} --help").out


def test_a_wrong_value_is_refused_before_anything_is_allocated(lab):
    cluster = lab()
    for command in (
        "srun --gpu-remap=by-rnak true",
        "sbatch --gpu-remap=repair,off --wrap true",
        "salloc --gpu-remap=, true",
    ):
        result = cluster.run(command, check=False)
        assert result.code != 0
        assert (
            "repair, by-rank, per-task, auto, off" in result.err
            and "uuid, nic, local-rank, verbose, strict" in result.err
        )
    assert cluster.run("scontrol show job").out.strip() == "No jobs in the system"


@pytest.mark.thorough
def test_steps_inherit_a_bare_flag_and_may_override_it(scattered):
    assert scattered.uses(scattered.sbatch(f"{JOB} --gpu-remap", "srun task-report")) == [HELD] * 4
    assert scattered.uses(scattered.run(f"salloc -Q {JOB} --gpu-remap srun task-report")) == [HELD] * 4
    assert scattered.uses(scattered.sbatch(f"{JOB} --gpu-remap", "srun --gpu-remap=off task-report")) == [BROKEN] * 4
    assert scattered.uses(scattered.sbatch(JOB, "#SBATCH --gpu-remap\nsrun task-report")) == [HELD] * 4


def test_the_last_flag_replaces_earlier_ones(scattered):
    result = scattered.sbatch(
        f"{JOB} --gpu-remap=per-task,uuid", "srun --gpu-remap=local-rank --gpu-remap task-report LOCAL_RANK"
    )
    assert [report["CUDA_VISIBLE_DEVICES"] for report in result.reports] == ["0,1,2,3"] * 4
    assert "LOCAL_RANK" not in result.out


def test_srun_inside_a_remapped_step_is_mapped_afresh(scattered):
    outer = "srun -Q -n4 --gpus-per-task=1 --gpu-remap=per-task,uuid,nic bash -c"
    inner = "[[ $SLURM_PROCID != 3 ]] || srun --overlap -n4 --gpu-bind=none --gpu-remap task-report GPU_REMAP_DEVICE UCX_NET_DEVICES"
    result = scattered.run(f"{outer} '{inner}'")
    assert scattered.uses(result) == [HELD] * 4
    assert "GPU_REMAP_DEVICE" not in result.out and "UCX_NET_DEVICES" not in result.out
    result = scattered.run(f"{outer} '{inner.replace('--gpu-bind=none', '')}'")
    assert sorted(scattered.uses(result)) == [[1], [2], [3], [7]]


def test_a_sites_default_applies_until_the_user_says_otherwise(lab):
    cluster = lab(plugin="default=repair")
    cluster.leave_free(HELD)
    assert cluster.uses(cluster.srun(REPORTED)) == [HELD] * 4
    assert cluster.uses(cluster.srun(f"{REPORTED} --gpu-remap=off")) == [BROKEN] * 4


@pytest.mark.rule(5)
@pytest.mark.any_release
def test_a_step_that_did_not_ask_reads_no_file_and_one_that_did_opens_no_gpu(lab):
    cluster = lab(programs=True)
    cluster.leave_free(HELD)

    def opened(flag):
        script = f"""strace -f -o trace -e trace=%file -p "$(cat /run/slurm/n1.pid)" 2>attached & tracer=$!
            until grep -q attached attached; do sleep 0.02; done
            srun -n2 --gpus=2 {flag} true; kill $tracer; wait; cat trace; rm attached"""
        return cluster.run(script, root=True).out.splitlines()

    def paths(flag):
        return {
            path
            for line in opened(flag)
            for path in re.findall(r'"(/(?:proc/driver|sys|dev/nvidia|dev/dri)[^"]*)', line)
        }

    cluster.write("/etc/slurm/plugstack.conf", "")
    by_slurm = paths("--gpu-bind=none")
    for argument in ("", "default=repair"):
        cluster.write("/etc/slurm/plugstack.conf", f"optional {PLUGIN} {argument}")
        assert not [path for path in paths("--gpu-bind=none") - by_slurm if not path.startswith("/sys/fs/cgroup")]
    assert "gpu-remap: repaired" in cluster.run("cat /var/log/slurmd-n1.log", root=True).out
    asked = opened("--gpu-remap=by-rank,nic")
    assert [line for line in asked if "/proc/driver/nvidia" in line]
    assert not [line for line in asked if "open" in line and '"/dev/nvidia' in line]


@pytest.mark.parametrize("argument", ["colour", slow("gres_conf=relative")])
def test_a_typo_in_plugstack_conf_stops_no_job(lab, argument):
    cluster = lab(plugstack=f"required {PLUGIN} {argument}")
    cluster.leave_free(HELD)
    assert cluster.uses(cluster.sbatch(JOB, "srun task-report")) == [BROKEN] * 4
    result = cluster.srun(f"{REPORTED} --gpu-remap")
    assert cluster.uses(result) == [HELD] * 4
    assert f"ignores '{argument}'" in result.err


def test_gres_conf_names_the_file_to_read(lab):
    cluster = lab(plugin="private=off gres_conf=/srv/gres.conf")
    cluster.leave_free(HELD)
    cluster.run("mv /etc/slurm/gres.conf /srv", root=True)
    assert cluster.uses(cluster.srun(f"{REPORTED} --gpu-remap=strict")) == [HELD] * 4


@pytest.mark.thorough
def test_sbatch_refuses_a_flag_that_it_would_drop_from_a_later_component(lab):
    cluster = lab(nodes=2)

    def submit(first, second, line=""):
        parts = f"#SBATCH -w n2 -n1 {first}\n#SBATCH hetjob\n#SBATCH -w n1 -n2 --gpus=2 {second}"
        return cluster.sbatch(line, f"{parts}\nsrun --het-group=1 task-report", check=False)

    flag = "--gpu-remap=per-task"
    for refused in (submit("", flag), submit("--gpu-remap", flag), submit("", "", f"-n1 : {flag}")):
        assert refused.code == 1 and "move the flag there" in refused.err
    assert cluster.run("scontrol show job").out.strip() == "No jobs in the system"
    for applied in (submit(flag, ""), submit(flag, flag), submit("--gpu-remap", "--gpu-remap", flag)):
        assert sorted(cluster.uses(applied)) == [[0], [1]]


def test_an_asynchronous_step_has_its_binding_lifted(lab, build):
    if build.release != "26.05":
        assert "--async" not in lab().run("srun --help").out
        return
    cluster = lab(slurm_conf=["SlurmctldParameters=enable_stepmgr", "PrologFlags=Contain"], nodes=2)
    cluster.leave_free(HELD)
    for flags in ("-n4 --gpus-per-task=1", "-n4 --gpus=4 --ntasks-per-gpu=1"):
        script = f"srun -Q --async -o step.out {flags} --gpu-remap=by-rank,strict task-report; swait; cat step.out; rm step.out"
        result = cluster.sbatch("-w n1 -n4 --gpus=4", script)
        assert [sorted(gpus) for gpus in cluster.uses(result)] == [HELD] * 4 == cluster.can_open(result)
    for way in ("--async", ""):
        script = (
            f"srun -Q {way} -o step.out --gpu-remap=torch,strict printenv MASTER_ADDR; swait; cat step.out; rm step.out"
        )
        assert cluster.sbatch("-N2 --gpus-per-node=1", script).out == "n1\nn1\n"


def test_an_argument_of_the_program_is_not_taken_for_a_flag_of_srun(lab):
    cluster, job = lab(), "salloc -Q -n4 --gpus=4 -O srun -O --gpu-remap=strict"
    for arguments in ("--ntasks-per-node=2", "-n --tasks-per-node 1"):
        assert cluster.run(f"{job} echo {arguments}").err == ""
    assert "override --ntasks-per-node=8" in cluster.run(f"{job} --ntasks-per-node=8 echo", check=False).err
