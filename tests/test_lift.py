"""The node lifts a step's binding: to the step's GPUs and no others, and only where it maps the step itself."""

import pytest
from cluster import PLUGIN, slow
from judge import load_node
from products import PROJECT

HELD = [1, 2, 3, 7]
EACH = [[1], [2], [3], [7]]


@pytest.mark.parametrize("cgroup", ["v1", "v2"])
def test_every_binding_is_lifted_and_a_map_or_mask_still_names_the_gpus(lab, cgroup):
    cluster = lab(cgroup=cgroup)
    cluster.leave_free(HELD)
    cases = {
        "-n4 --gpu-bind=single:1 --gpu-remap=by-rank": [HELD] * 4,
        "-n4 --gpu-bind=closest --gpu-remap=per-task": EACH,
        "-n2 --gpu-bind=per_task:2 --gpu-remap=per-task": [[1, 7], [2, 3]],
        "-n4 --gpu-bind=map_gpu:3,2,1,0 --gpu-remap=per-task": EACH[::-1],
        "-n4 --gpu-bind=map_gpu:3,2,1,0 --gpu-remap=by-rank": [HELD[::-1]] * 4,
        "-n2 --gpu-bind=mask_gpu:9,6 --gpu-remap=auto": [[1, 7], [2, 3]],
        "-n4 --gpu-bind=mask_gpu:8,4,2,1 --gres-flags=allow-task-sharing --gpu-remap=per-task": EACH[::-1],
    }
    results = cluster.steps("-n4 --gpus=4", [f"--gpus=4 --cpu-bind=none {flags},strict task-report" for flags in cases])
    for result, (flags, expected) in zip(results, cases.items(), strict=True):
        assert cluster.uses(result) == expected and cluster.can_open(result) == [HELD] * len(expected), flags
    assert sorted(cluster.can_open(cluster.srun("-n4 --gpus-per-task=1 --gpu-remap=repair"))) == EACH


@pytest.mark.parametrize("cgroup", ["v1", "v2"])
def test_no_variable_makes_it_open_a_gpu_outside_the_step(lab, cgroup):
    """The step has two of its job's GPUs, so even the job's own filter would not stop a wrong lift."""
    cluster = lab(cgroup=cgroup)
    cluster.leave_free(HELD)
    step = "-n2 --gpus=2 --gpu-bind=single:1 --gpu-remap={} task-report"
    forgeries = [
        f"--export=ALL,{name}={value}"
        for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE")
        for value in ("0-7", "4")
    ]
    forgeries += [
        "--export=ALL,GPU_REMAP_UNDO=SLURM_STEP_GPUS@1@4/SLURM_STEP_GPUS@2@5",
        "--export=ALL,SLURMD_TRES_BIND=gres/gpu:mask_gpu:0xff",
    ]
    honest, *forged = cluster.steps(
        "-n4 --gpus=4",
        [step.format("off").replace("single:1", "none")] + [f"{one} {step.format('by-rank')}" for one in forgeries],
    )
    steps_gpus = cluster.can_open(honest)[0]
    assert len(steps_gpus) == 2
    for result, forgery in zip(forged, forgeries, strict=True):
        assert cluster.can_open(result) == [steps_gpus] * 2, forgery
    without_gpus = "salloc -Q --gpus=4 env SLURM_STEP_GPUS=1,2 SLURM_GPUS_ON_NODE=2 srun -n2 -O --gres=none"
    assert cluster.can_open(cluster.run(f"{without_gpus} --gpu-remap=by-rank task-report")) == [[], []]


@pytest.mark.rule(8)
@pytest.mark.parametrize("cgroup", ["v2", slow("v1")])
def test_a_forged_launch_variable_that_is_well_formed_wins_no_other_gpu(lab, cgroup):
    """The plugin in srun would replace the variable, so this srun has none."""
    cluster = lab(cgroup=cgroup)
    cluster.leave_free(HELD)
    cluster.run("cp -r /etc/slurm login; : >login/plugstack.conf")
    step = "SLURM_CONF=/tmp/login/slurm.conf SLURM_GPU_REMAP=per-task srun -n2 --gpus=2 --gpu-bind=single:1 task-report"
    for forged, is_lifted in {
        "false/false/1/0/gres/gpu:single:1": True,
        "true/false/8/0/gres/gpu:mask_gpu:0xff": True,
        "true/false/1/0/gres/gpu:map_gpu:7;4": True,
        "false/true/1/0/gres/gpu:single:1": False,
        "false/false/0/0/gres/gpu:none": False,
    }.items():
        result = cluster.run(f"salloc -Q -n4 --gpus=4 env '_SLURM_SPANK_OPTION_gpu_remap_launch={forged}' {step}")
        assert cluster.can_open(result) == ([[1, 2]] * 2 if is_lifted else [[1], [2]]), forged
        assert all(gpus and set(gpus) <= {1, 2} for gpus in cluster.uses(result)), forged


@pytest.mark.rule(1)
@pytest.mark.parametrize(
    ("node", "fault", "damage"),
    [
        ("reversed8", "", ""),
        ("mig6", "", ""),
        ("reversed8", "", "rm -r /proc/driver/nvidia"),
        ("reversed8", "panic=RemoteTaskInit", ""),
        slow("reversed8", "panic=RemoteUserInitEnd", ""),
        slow("reversed8", "panic=RemoteTaskPostFork", ""),
    ],
)
def test_no_task_starts_after_a_lift_that_opened_another_jobs_gpu(lab, node, fault, damage):
    """`lift=all` makes the tests' build renumber every device."""
    cluster = lab(node, f"lift=all {fault}")
    cluster.leave_free([1, 2])
    cluster.run(damage, root=True)
    result = cluster.srun("-n2 --gpus-per-task=1 --gpu-remap=per-task", check=False)
    assert result.code == 1 and not result.reports and "which is not its step's" in result.err
    # These steps need no lift.
    for flags in ("--gpus=2 --gpu-remap=per-task", "--gpus=2 --gpu-bind=none --gpu-remap=by-rank"):
        assert len(cluster.srun(f"-n2 {flags}").reports) == 2


@pytest.mark.parametrize("hook", ["RemoteUserInitEnd", slow("RemoteTaskPostForkEnd"), "RemoteTaskInitEnd"])
def test_a_panic_after_a_hook_has_done_its_work_changes_no_tasks_gpu(lab, hook):
    cluster = lab("crossed8", f"panic={hook}")
    cluster.leave_free(HELD)
    result = cluster.srun("-n4 --gpus-per-task=1 --cpu-bind=map_cpu:0,1,1,1 --gpu-remap=per-task")
    assert cluster.uses(result) == [[7], [1], [2], [3]] and cluster.can_open(result) == [HELD] * 4
    assert f"forced in {hook}" in cluster.run("cat /var/log/slurmd-n1.log", root=True).out


def test_below_an_allow_list_of_cgroup_v1_a_step_runs_confined(lab):
    cluster = lab(cgroup="v1")
    devices = "/sys/fs/cgroup/devices"
    # The kernel changes the kind of list only in a cgroup without children.
    script = f"""find {devices} -mindepth 1 -depth -type d -exec rmdir {{}} +; sleep 0.5; echo a >{devices}/devices.deny
        for device in '1:*' '5:*' '136:*' 195:{{0..7}}; do echo "c $device rwm" >{devices}/devices.allow; done; cat {devices}/devices.list"""
    assert "c 195:7 rwm" in cluster.run(script, root=True).out
    result = cluster.srun("-n2 --gpus-per-task=1 --gpu-remap=per-task")
    assert cluster.uses(result) == cluster.can_open(result) == [[0], [1]] and "add --gpu-bind=none" in result.err
    followed = cluster.srun("-n2 --gpus-per-task=1 --gpu-bind=none --gpu-remap=per-task,strict")
    assert cluster.uses(followed) == [[0], [1]] and cluster.can_open(followed) == [[0, 1]] * 2


def test_mig_instances_without_uuids_stay_confined(lab):
    files = [line.split("|")[4] for line in load_node("mig6")["fake_gpus"]]
    cluster = lab(
        "mig6", changes={"fake_gpus": [], "gres_conf": [f"Name=gpu Type=2g.20gb MultipleFiles={one}" for one in files]}
    )
    flags = "-n2 --gpus-per-task=1"
    for mode in ("per-task", "by-rank"):
        result = cluster.srun(f"{flags} --gpu-remap={mode}")
        assert result.reports == cluster.srun(flags).reports and "use AutoDetect=nvml" in result.err


def test_shards_keep_their_gpus_where_all_gpus_share_a_file(lab):
    lines = [f"Name=gpu MultipleFiles=/dev/nvidia{minor},/dev/nvidiactl" for minor in range(8)]
    settings = ["SelectTypeParameters=CR_Core,MULTIPLE_SHARING_GRES_PJ"]
    cluster = lab("shards8", changes={"gres_conf": [*lines, "Name=shard Count=16"]}, slurm_conf=settings)
    cluster.run("salloc -Q --no-shell --gres=gpu:1; salloc -Q --no-shell --gres=shard:1")
    flags = "-n3 --tres-per-task=gres/shard:1"
    result = cluster.srun(f"{flags} --gpu-remap=per-task,strict")
    assert cluster.uses(result) == cluster.uses(cluster.srun(flags)) == [[1], [2], [2]]
    assert cluster.can_open(result) == [[1, 2]] * 3


def test_all_ranks_start_on_nodes_that_differ(lab):
    cluster = lab(nodes=2)
    result = cluster.srun("-N2 -n3 --gpus-per-node=2 --gpu-bind=per_task:1 --gpu-remap=by-rank,torch", "RANK")
    assert [report["RANK"] for report in result.reports] == ["0", "1", "2"]
    assert list(map(len, cluster.can_open(result))) == [2] * 3


def test_each_component_is_lifted(lab):
    cluster = lab("crossed8", nodes=2)
    typed, implied = "-w n1 -n2 --gpus=2 --gpu-bind=map_gpu:1,0", "-w n2 -n2 --gpus-per-task=1"
    for first, second in ((typed, implied), (implied, typed)):
        result = cluster.run(f"srun --gpu-remap=per-task {first} task-report : {second} task-report")
        assert list(map(len, cluster.can_open(result))) == [2] * 4
        assert list(map(len, cluster.uses(result))) == [1] * 4
        mapped = [gpus for report, gpus in zip(result.reports, cluster.uses(result)) if report["node"] == "n1"]
        assert mapped == sorted(mapped, reverse=True)


@pytest.mark.parametrize(("node", "site"), [("mig6", ""), ("reversed8", "private=off")])
def test_where_by_rank_cannot_hold_each_task_keeps_its_own_gpu_and_gets_its_rank(lab, node, site):
    cluster = lab(node, site)
    result = cluster.srun("-n2 --gpus-per-task=1 --gpu-remap=by-rank,torch", "RANK LOCAL_RANK")
    (first,), (second,) = cluster.uses(result)
    assert first != second and len(result.messages) == 1
    assert [(report["RANK"], report["LOCAL_RANK"]) for report in result.reports] == [("0", "0"), ("1", "0")]


def test_exec_places_no_task_unless_it_can_place_all(lab):
    cluster = lab("crossed8")
    flags = "-n2 --gpus=2 --gpu-bind=mask_gpu:3,1"
    result = cluster.srun(f"{flags} gpu-remap exec --remap per-task --")
    assert cluster.uses(result) == cluster.uses(cluster.srun(flags)) == [[0, 1], [0]]
    assert "Slurm's choice of GPUs stays" in result.err
    assert cluster.srun(f"{flags} gpu-remap exec --remap per-task,strict --", check=False).reports == []


def with_own_login(cluster, on_nodes):
    """From here on srun keeps the cluster's plugstack.conf, if it is run with the returned setting."""
    cluster.leave_free(HELD)
    cluster.run(f"cp -r /etc/slurm login; echo '{on_nodes}' >/etc/slurm/plugstack.conf", root=True)
    return "SLURM_CONF=/tmp/login/slurm.conf"


@pytest.mark.thorough
@pytest.mark.parametrize("constrain", ["yes", "no"])
def test_a_node_without_the_plugin_runs_the_step_as_stock_slurm(lab, constrain):
    cluster = lab("crossed8", constrain=constrain, nodes=2)
    login = with_own_login(cluster, "optional /opt/stale.so")
    for command in (
        "srun -w n1 -n4 --gpus-per-task=1 {}",
        "srun -w n1 -n4 --ntasks-per-gpu=1 {}",
        "salloc -Q -w n1 -n4 --gpus-per-task=1 srun {}",
        "srun -w n1 -n4 --ntasks-per-gpu=1 {} : -w n2 -n2 --gpus-per-task=1 true",
    ):
        result = cluster.run(f"{login} {command.format('--gpu-remap=per-task,strict task-report')}")
        assert sorted(cluster.uses(result)) == EACH, command
        assert result.reports == cluster.run(command.format("task-report")).reports


def test_a_node_without_the_plugin_is_named_by_doctor_and_by_the_sites_task_prolog(lab):
    cluster = lab("crossed8", slurm_conf=["TaskProlog=/etc/prolog"])
    login = with_own_login(cluster, "optional /opt/stale.so")
    step = "srun -n2 --gpus-per-task=1 --gpu-remap=per-task"
    cluster.write("/etc/prolog", "#!/bin/sh")
    assert "has not loaded the plugin" in cluster.run(f"{login} {step} gpu-remap doctor", check=False).out
    manual = (PROJECT / "docs/site.md").read_text()
    cluster.write("/etc/prolog", "#!/bin/sh" + manual.split("```sh\n#!/bin/sh")[1].split("```")[0])
    stopped = cluster.run(f"{login} {step} task-report", check=False)
    assert stopped.code != 0 and not stopped.reports and "gpu-remap" in stopped.out
    cluster.write("/etc/slurm/plugstack.conf", f"optional {PLUGIN}")
    assert len(cluster.run(f"{step} task-report").reports) == 2
