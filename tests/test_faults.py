"""Whatever breaks, tasks get what needs no facts about the node, the user is told once, and the node takes jobs afterwards."""

import pytest
from cluster import PLUGIN, REPORTED, slow

HELD = [1, 2, 3, 7]
JOB = "-n4 --gpus-per-task=1 --gpu-bind=none"
INFORMATION = "/proc/driver/nvidia/gpus/0000:47:00.0/information"
GRES_CONF = "/srv/gres.conf"


def assert_has_the_steps_list(cluster, cause):
    asked = cluster.srun(f"{REPORTED} --gpu-remap=by-rank,torch,nic", "RANK")
    assert [(one["CUDA_VISIBLE_DEVICES"], one["RANK"]) for one in asked.reports] == [
        ("0,1,2,3", rank) for rank in "0123"
    ]
    assert len(asked.messages) == 1 and cause in asked.messages[0]
    # The plugin is `optional` here, so an error from a hook would be ignored.
    strict = cluster.srun(f"{JOB} --gpu-remap=strict", check=False)
    assert strict.code != 0 and strict.out == "" and cause in strict.err


@pytest.mark.thorough
def test_a_bad_gres_conf(lab):
    cluster = lab(plugin=f"private=off gres_conf={GRES_CONF}")
    cluster.leave_free(HELD)
    for damage, cause in {
        "true": "No such file",
        f"install -m600 /etc/slurm/gres.conf {GRES_CONF}": "Permission denied",
        f"truncate -s 50G {GRES_CONF}": "over 16384 KiB",
        f"mkfifo {GRES_CONF}": "not a regular file",
        f"head -c 9999 /bin/bash >{GRES_CONF}": f"{GRES_CONF}:1",
        f"printf '# one\\nName=gpu Fiel=/dev/nvidia0' >{GRES_CONF}": f"{GRES_CONF}:2: unknown key 'Fiel'",
        f"echo 'Include {GRES_CONF}' >{GRES_CONF}": "loops",
        f"echo 'NodeName=n[0-99999999999] Name=gpu File=/dev/nvidia[0-99999999999]' >{GRES_CONF}": "over 1024 files",
    }.items():
        cluster.run(f"rm -f {GRES_CONF}; {damage}", root=True)
        assert_has_the_steps_list(cluster, cause)
    cluster.run(f"cp /etc/slurm/gres.conf {GRES_CONF}", root=True)
    assert cluster.uses(cluster.srun(f"{REPORTED} --gpu-remap=strict")) == [HELD] * 4


def test_slurmsteps_own_list_needs_no_gres_conf(scattered):
    scattered.run("echo garbage >/etc/slurm/gres.conf", root=True)
    assert scattered.uses(scattered.srun(f"{REPORTED} --gpu-remap=strict")) == [HELD] * 4


def test_a_gres_conf_edited_since_slurmd_read_it_is_caught_by_the_cgroup(lab):
    cluster = lab(plugin="private=off")
    cluster.leave_free(HELD)
    cluster.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia[0-7]")
    assert_has_the_steps_list(cluster, "gpu-remap check")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("rm -r /proc/driver/nvidia", "no GPU driver reports"),
        slow(f"rm {INFORMATION}", INFORMATION),
        slow(f"head -c 999 /bin/bash >{INFORMATION}", "no valid Device Minor"),
        slow(f"sed -i 's/Minor:.*/Minor: 3/' {INFORMATION}", "same Device Minor"),
        slow(f"yes | head -c 1M >{INFORMATION}", "over 64 KiB"),
        ("rm /dev/nvidia4", "/dev/nvidia4"),
    ],
)
def test_a_bad_driver_file_or_a_device_gone(lab, damage, cause):
    cluster = lab()
    cluster.leave_free(HELD)
    cluster.run(damage, root=True)
    assert_has_the_steps_list(cluster, cause)
    assert len(cluster.sbatch(f"{JOB} --gpu-remap=strict", "task-report").reports) == 0
    assert len(cluster.sbatch(f"{JOB} --gpu-remap", "task-report").reports) == 1


def test_a_lifted_binding_is_made_good_when_the_node_cannot_map(scattered):
    scattered.run(f"rm {INFORMATION}", root=True)
    result = scattered.srun("-n4 --gpus-per-task=1 --gpu-remap=per-task")
    assert scattered.uses(result) == [[1], [2], [3], [7]] and len(result.messages) == 1


def test_garbled_topology_files_cost_only_nearness(scattered):
    scattered.run("for file in /sys/bus/pci/devices/*/{numa_node,local_cpulist}; do echo 9-1x >$file; done", root=True)
    assert scattered.uses(scattered.srun(f"{JOB} --gpu-remap=per-task")) == [[1], [2], [3], [7]]


@pytest.mark.rule(7)
def test_an_enormous_or_non_utf8_environment(scattered):
    for setting in (
        "for i in {1..12}; do export BIG$i=$(head -c 100000 /dev/zero | tr '\\0' x); done",
        "for i in {1..5000}; do export MANY$i=$i; done",
        "export ODD=$'\\xff\\xfe' UCX_NET_DEVICES=$'\\xc3\\x28' CUDA_DEVICE_ORDER=$'\\xff'",
        "export GPU_REMAP_NIC=$(head -c 100000 /dev/zero | tr '\\0' ,) CUDA_VISIBLE_DEVICES=$'\\xff'",
    ):
        result = scattered.run(f"{setting}; srun {JOB} --gpu-remap=by-rank,nic,verbose,strict task-report")
        assert scattered.uses(result) == [HELD] * 4
    kept = scattered.run(
        "CUDA_DEVICE_ORDER=$'\\xff' srun --gpus=1 --gpu-remap printenv CUDA_DEVICE_ORDER | od -An -tx1"
    )
    assert kept.out.split() == ["ff", "0a"]


FORGERIES = [
    "SLURM_STEP_GPUS=0,4,5,6",
    "SLURM_JOB_GPUS=0,4,5,6",
    "SLURM_STEP_GPUS=0-99999999999 SLURM_JOB_GPUS=x",
    "SLURMD_TRES_BIND=gres/gpu:map_gpu:0 SLURM_GPUS_ON_NODE=8 SLURM_SHARDS_ON_NODE=1",
    "SLURM_LOCALID=7 SLURM_PROCID=9 SLURMD_NODENAME=../../etc",
    "SLURM_GPU_REMAP_LAUNCH=sharing,launcher _SLURM_SPANK_OPTION_gpu_remap_launch=sharing,launcher",
    "GPU_REMAP_STATE=per-task/0,4/0/0//n1.1.0.0 GPU_REMAP_DEVICE=6 GPU_REMAP_UUIDS=GPU-0 GPU_REMAP_PCI_IDS=x",
    "CUDA_VISIBLE_DEVICES=0,4,5,6 ROCR_VISIBLE_DEVICES=0",
    "_SLURM_SPANK_OPTION_gpu_remap_gpu_remap=uuid SLURM_SPANK__SLURM_SPANK_OPTION_gpu_remap_gpu_remap=by-rank",
]


@pytest.mark.rule(1)
@pytest.mark.parametrize("constrain", ["yes", "no"])
def test_forged_variables_win_no_other_gpu(lab, constrain):
    cluster = lab("crossed8", constrain=constrain)
    cluster.leave_free(HELD)
    for forged in FORGERIES:
        for mode in ("repair", "per-task"):
            uses = cluster.uses(cluster.run(f"{forged} srun -Q {JOB} --gpu-remap={mode} task-report"))
            assert len(uses) == 4 and {gpu for gpus in uses for gpu in gpus} == set(HELD), forged
        exported = f"--export=ALL,{forged.split()[0].replace(',', '')}"
        assert cluster.uses(cluster.sbatch(f"{JOB} {exported} --gpu-remap", "task-report")) == [HELD]


def test_a_forged_note_wins_no_other_gpu(lab):
    cluster = lab("crossed8", constrain="no")
    cluster.leave_free([3])
    for flag in ("--gpu-remap=strict", "--gpu-remap=off"):
        forged = "--export=ALL,GPU_REMAP_UNDO=SLURM_JOB_GPUS@3@6/SLURM_STEP_GPUS@3@6"
        batch = cluster.sbatch(f"--gpus=1 {flag} {forged}", "task-report SLURM_JOB_GPUS")
        assert cluster.uses(batch) == [[3]] and batch.reports[0]["SLURM_JOB_GPUS"] == "3"
        assert cluster.uses(cluster.srun(f"--gpus=1 {flag} {forged}")) == [[3]]


@pytest.mark.slow
def test_mig_instances_under_sharing_are_the_tasks_own_or_as_on_stock_slurm(lab, build):
    """Before 26.05 the lab's Slurm does not know these instances for MIG's, and tells the tasks positions."""
    cluster = lab("mig6")
    cluster.leave_free([2, 3, 4, 5])
    flags = "-n2 --gpus-per-task=2 --gres-flags=allow-task-sharing"
    is_mapped = build.release >= "26.05"
    expected = [[2, 3], [4, 5]] if is_mapped else cluster.uses(cluster.srun(flags))
    for way in ["--gpu-remap=torch", "gpu-remap exec --remap torch --"]:
        result = cluster.srun(f"{flags} {way}", "RANK")
        assert cluster.uses(result) == expected
        assert [report["RANK"] for report in result.reports] == ["0", "1"]
        assert ["not remapped" in message for message in result.messages] == [True] * (not is_mapped)


@pytest.mark.rule(1)
@pytest.mark.parametrize("forged", ["SLURM_STEP_GPUS=0,4", "SLURM_JOB_GPUS=0,4"])
def test_a_step_without_gpus_cannot_name_some(lab, forged):
    cluster = lab("crossed8", constrain="no")
    for result in (
        cluster.run(f"{forged} srun -Q --gpu-remap task-report"),
        cluster.run(f"{forged} sbatch -Q --wait -o out --gpu-remap --wrap task-report; cat out"),
    ):
        assert cluster.uses(result) == [[]]


def test_a_forged_option_is_refused(lab):
    cluster = lab(plugstack=f"required {PLUGIN}")
    forged = "SLURM_SPANK__SLURM_SPANK_OPTION_gpu_remap_gpu_remap=$'\\e[2J\\xff'"
    result = cluster.run(f"salloc -Q --gpus=1 env {forged} srun true", check=False)
    assert result.code != 0 and r"unknown mode or option '\u{1b}[2J" in result.messages[0]
    assert cluster.run(f"{forged} srun -Q --gpus=1 true").err == "", "a new job takes no flag from another"


@pytest.mark.rule(7)
@pytest.mark.parametrize(
    "hook",
    [
        slow("LocalInit"),
        "LocalInitPostOpt",
        "LocalLocalUserInit",
        slow("AllocatorInitPostOpt"),
        slow("RemoteInit"),
        slow("RemoteInitPostOpt"),
        "RemoteUserInit",
        "RemoteTaskPostFork",
        "RemoteTaskInit",
    ],
)
def test_a_panic_in_a_hook(lab, hook):
    cluster = lab(plugin=f"panic={hook}", plugstack=f"required {PLUGIN} panic={hook}")
    cluster.leave_free(HELD)
    stock = cluster.srun(JOB)
    assert cluster.uses(stock) == [[2, 3, 7]] * 4
    cluster.run(": >/var/log/slurmd-n1.log", root=True)
    result = cluster.sbatch(f"{JOB} --gpu-remap=per-task", "srun task-report")
    logged = cluster.run("cat /var/log/slurmd-n1.log", root=True).out
    assert f"forced in {hook}\n" in (logged if hook.startswith("Remote") else result.err)
    if hook in ("RemoteUserInit", "RemoteTaskPostFork", "RemoteTaskInit"):
        assert "not remapped" in result.err
        assert cluster.srun(f"{JOB} --gpu-remap=per-task,strict", check=False).out == ""
    assert cluster.uses(result) == [[1], [2], [3], [7]]


def test_the_plugin_file_is_replaced_while_jobs_run(scattered):
    waiting = "bash -c 'touch started; until [[ -e go ]]; do sleep 0.02; done; task-report'"
    scattered.run(
        f"srun -n2 --gpus=2 --gpu-bind=none --mem=10 --gpu-remap {waiting} >first 2>&1 & until [[ -e started ]]; do sleep 0.02; done"
    )
    second = "-n2 --gpus=2 --gpu-bind=none --mem=10"
    scattered.run(f"cp {PLUGIN} /opt/saved; echo garbage >/opt/new; mv /opt/new {PLUGIN}", root=True)
    assert len(scattered.srun(second).reports) == 2
    scattered.run(f"install /opt/saved {PLUGIN}", root=True)
    assert scattered.uses(scattered.srun(f"{second} --gpu-remap")) == [[3, 7]] * 2
    first = scattered.run("touch go; until [[ $(wc -l <first) == 2 ]]; do sleep 0.02; done; cat first")
    assert scattered.uses(first) == [[1, 2]] * 2
