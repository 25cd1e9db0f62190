"""`default=repair` corrects Slurm's wrong numbers, and changes nothing else."""

import json
import re
from contextlib import closing

import pytest
from cluster import PLUGIN, REPORTED, Cluster, listed
from products import Build
from test_audit import logged
from test_lift import with_own_login

HELD = [1, 2, 3, 7]
EACH = [[gpu] for gpu in HELD]
FIVE = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL", "SLURM_STEP_GPUS")
SHARING = "--gres-flags=allow-task-sharing"
VARYING = re.compile(r"^(\d+: )?(SLURM\w*(?:PORT|PID|_TIME|SLUID|PRIO_PROCESS)\w*)=.*")


def five(report):
    return {name: report[name] for name in FIVE if name in report}


def repaired_lines(cluster):
    return [re.sub(r" job=.* uid=2000", "", line) for line in logged(cluster)]


@pytest.mark.rule(4)
def test_a_step_that_slurm_gets_right_has_the_environment_of_a_cluster_without_the_plugin(lab):
    def environments(plugin, flag=""):
        cluster = lab(plugin=plugin)
        cluster.leave_free([4, 5, 6, 7])
        steps = [
            "",
            "-n1 --gpus=1",
            "--gpu-bind=none",
            "-n2 --gpus-per-task=2",
            SHARING,
            "--export=NONE",
            "--gres=none",
        ]
        script = "env\n" + "".join(f"srun -Q -l {flag} {step} /usr/bin/env | sort\n" for step in steps)
        result = cluster.sbatch("-n4 --gpus-per-task=1", script)
        assert logged(cluster) == []
        return [VARYING.sub(r"\1\2", line) for line in result.out.splitlines()], result.err

    stock = environments(None)
    assert len(stock[0]) > 1000
    assert environments("default=repair") == stock
    assert environments("") == stock
    assert environments("default=repair", "--gpu-remap=off") == stock


def test_every_subset_has_the_same_variables_with_none_as_without_a_binding(lab, subsets):
    cluster = lab(plugin="default=repair")
    for held in subsets(8):
        cluster.run("scancel -u user; while [[ $(squeue -h) ]]; do sleep 0.02; done")
        cluster.leave_free(held)
        plain, unbound = cluster.steps(
            f"-n2 --gpus={len(held)}", ["-n2 task-report", "-n2 --gpu-bind=none task-report"]
        )
        assert five(plain.reports[0]) == dict.fromkeys(FIVE[:4], listed(range(len(held)))) | {FIVE[4]: listed(held)}
        is_unset_by_slurm = min(held) >= len(held)
        assert list(map(five, unbound.reports)) == [{} if is_unset_by_slurm else five(plain.reports[0])] * 2, held
        assert unbound.err == ""


@pytest.mark.parametrize("arguments", ["default=repair", "default=repair private=off"])
def test_every_spelling_of_none_with_one_line_in_the_log(lab, arguments):
    cluster = lab(plugin=arguments)
    cluster.leave_free(HELD)
    cluster.srun("-n4 --gpus=4")
    assert logged(cluster) == []
    for before, flags in [
        ("", "--gpu-bind=none"),
        ("", "--gpu-bind=verbose,none"),
        ("", "--tres-bind=gres/gpu:none --export=NONE"),
        ("SLURM_GPU_BIND=none", ""),
        ("salloc -Q -n4 --gpus=4 --gpu-bind=none", ""),
    ]:
        result = cluster.run(f"{before} srun -Q -n4 --gpus=4 {flags} /usr/bin/task-report")
        assert cluster.uses(result) == [HELD] * 4 and result.messages == [], flags
        assert repaired_lines(cluster) == ["gpu-remap: repaired gpus=1,2,3,7 lost=1"]


@pytest.mark.parametrize("constrain", ["yes", "no"])
def test_shards_without_a_binding(lab, constrain):
    cluster = lab(
        "shards8",
        "default=repair",
        slurm_conf=["SelectTypeParameters=CR_Core,MULTIPLE_SHARING_GRES_PJ"],
        constrain=constrain,
    )
    cluster.leave_free([1, 2])
    for binding in ("--tres-bind=gres/shard:none", "--gpu-bind=none"):
        assert cluster.uses(cluster.srun(f"-n2 --gres=shard:4 {binding}")) == [[1, 2]] * 2, binding


@pytest.mark.rule(2)
def test_sharing_without_constrain_devices_and_the_commands_in_a_repaired_task(lab):
    cluster = lab(plugin="default=repair", constrain="no")
    cluster.leave_free(HELD)
    for flags, expected in [
        ("-n4 --gpus-per-task=1", EACH),
        ("-n2 --gpus=4 --gpu-bind=map_gpu:1,0", [[2], [1]]),
        ("-n2 --gpus=4 --gpu-bind=mask_gpu:9,6", [[1, 7], [2, 3]]),
        ("-n2 --gpus=4 --gpu-bind=none", [HELD] * 2),
    ]:
        assert_right_inside(cluster, f"{flags} {SHARING}", expected)

    logged(cluster)
    cluster.run("cp -r /etc/slurm bare; : >bare/plugstack.conf")
    unsure = cluster.run(f"SLURM_CONF=/tmp/bare/slurm.conf srun -Q -n4 --gpus-per-task=1 {SHARING} task-report")
    assert cluster.uses(unsure) == [[0], [1], [2], [3]] and unsure.err == ""
    (line,) = logged(cluster)
    assert line.startswith("gpu-remap: unmapped") and "not known how Slurm counted" in line


def assert_right_inside(cluster, flags, expected):
    """The default gives these GPUs, and `exec`, `show` and `doctor` agree."""
    for program in ("", "gpu-remap exec --remap repair,strict --"):
        result = cluster.srun(f"{flags} {program}")
        assert cluster.uses(result) == expected and result.err == "", (flags, program)
    shown = map(json.loads, cluster.run(f"srun -Q {flags} gpu-remap show --json").out.splitlines())
    rows = [task["gpus"] for task in sorted(shown, key=lambda task: task["task"])]
    assert [[row["gres_index"] for row in task] for task in rows] == expected, flags
    assert "gpu-visibility" not in cluster.run(f"srun -Q {flags} gpu-remap doctor -- true", check=False).out


def test_the_commands_in_the_reported_job(lab):
    cluster = lab(plugin="default=repair")
    cluster.leave_free(HELD)
    assert_right_inside(cluster, REPORTED, [HELD] * 4)
    assert sorted(cluster.uses(cluster.srun(f"{REPORTED} gpu-remap exec --remap per-task,strict --"))) == EACH


@pytest.mark.any_release
@pytest.mark.thorough
def test_where_slurm_confines_only_the_job(as_root, build, tmp_path):
    settings = "auto_base_path: true, base_path: /var/jobs, dirs: /dev/shm, clone_ns_flags: [CLONE_NEWUSER], disable_bpf_token: true"
    (tmp_path / "yaml").write_text(f"defaults: {{{settings}}}")
    options = {
        "slurm_conf": ["NamespaceType=namespace/linux", "PrologFlags=Contain"],
        "copy": [f"{tmp_path}/yaml:/etc/slurm/namespace.yaml"],
    }
    with closing(Cluster(Build("26.05", build.profile), plugin="default=repair", **options)) as cluster:
        cluster.leave_free(HELD)
        assert cluster.uses(cluster.srun("-n4 --gpus-per-task=1 --gpu-remap=off")) == [[1]] * 4
        for mode in ("repair", "per-task"):
            assert sorted(cluster.uses(cluster.srun(f"-n4 --gpus-per-task=1 --gpu-remap={mode},strict"))) == EACH
        for flags, expected in [
            ("-n4 --gpus-per-task=1", EACH),
            ("-n2 --gpus=4 --gpu-bind=per_task:1", [[1], [2]]),
            ("-n2 --gpus=4 --gpu-bind=map_gpu:3,1", [[7], [2]]),
            ("-n2 --gpus=4 --gpu-bind=none", [HELD] * 2),
        ]:
            assert_right_inside(cluster, flags, expected)

        logged(cluster)
        part = "salloc -Q -n4 --gpus=4 srun -n2 --gpus=2 --gpu-bind=single:1 {} task-report"
        assert cluster.run(part.format("")).reports == cluster.run(part.format("--gpu-remap=off")).reports
        (line,) = logged(cluster)
        assert "Slurm confines only the job" in line


def test_scripts_that_depend_on_slurms_values(lab):
    cluster = lab(plugin="default=repair")
    copied = cluster.run("srun -n4 --gpus-per-task=1 bash -c 'CUDA_VISIBLE_DEVICES=$SLURM_STEP_GPUS task-report'")
    assert sorted(cluster.uses(copied)) == [[0], [1], [2], [3]]

    cluster = lab("amd8", "default=repair", constrain="no")
    cluster.leave_free([4, 5])
    for name in ("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        assert cluster.uses(cluster.srun(f"--gpus=2 env -u {name} -u GPU_DEVICE_ORDINAL")) == [[4, 5]]

    cluster = lab("silent4", "default=repair", constrain="no")
    cluster.leave_free([1, 2])
    assert cluster.uses(cluster.srun("-n1 --gpus=2 gpu-remap exec --")) == [[1, 2]]


@pytest.mark.rule(9)
@pytest.mark.parametrize(("login", "node", "sees"), [("off", "auto,cpus", HELD), ("repair", "audit,strict", [2, 3, 7])])
def test_a_nodes_own_line_decides_and_a_wrong_value_is_logged(lab, login, node, sees):
    cluster = lab(plugin=f"default={login}")
    setting = with_own_login(cluster, f"optional {PLUGIN} default={node}")
    cluster.leave_free(HELD)
    result = cluster.run(f"{setting} srun -Q {REPORTED} task-report")
    assert cluster.uses(result) == [sees] * 4 and result.err == ""
    assert f"'default={node}' is not a valid default" in logged(cluster)[0]
    assert sorted(cluster.can_open(cluster.srun("-n4 --gpus-per-task=1"))) == EACH


@pytest.mark.parametrize("second", [PLUGIN, "/opt/copy.so"])
def test_a_plugin_that_is_listed_twice_acts_once(lab, build, second):
    more = [f"--plugstack=optional {second}", f"--plugstack=optional {PLUGIN} default=audit"]
    cluster = lab(plugin="default=repair", more=more, copy=[f"{build.plugin}:/opt/copy.so"], nodes=2)
    cluster.leave_free(HELD)
    assert cluster.uses(cluster.srun(f"-w n1 {REPORTED}")) == [HELD] * 4
    lines = repaired_lines(cluster)
    assert lines[-1] == "gpu-remap: repaired gpus=1,2,3,7 lost=1" and all("twice" in line for line in lines[:-1])
    for way in ("srun --gpu-remap=auto,strict", "SLURM_GPU_REMAP=per-task,strict srun"):
        result = cluster.run(f"{way} -Q -w n1 -n4 --gpus-per-task=1 task-report")
        assert sorted(cluster.uses(result)) == EACH and result.err == ""
    parts = cluster.run(
        "srun -Q --gpu-remap=torch -w n1 -n2 --gpus=2 task-report RANK : -w n2 -n1 --gpus=1 task-report RANK"
    )
    assert [report["RANK"] for report in parts.reports] == ["0", "1", "2"]
