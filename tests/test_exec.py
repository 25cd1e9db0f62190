"""`gpu-remap exec` gives the plugin's GPUs without the plugin."""

import pytest
from cluster import REPORTED, slow

HELD = [1, 2, 3, 7]
EACH = [[1], [2], [3], [7]]
OURS = "GPU_REMAP_DEVICE GPU_REMAP_PCI_IDS GPU_REMAP_UUIDS LOCAL_RANK UCX_NET_DEVICES MV2_IBA_HCA"


@pytest.mark.parametrize(
    ("node", "constrain"),
    [slow("misordered8", "yes"), slow("mig6", "yes"), ("crossed8", "no")]
    + [slow(node, "yes") for node in ("reversed8", "display5", "crossed8", "shards8", "amd8", "intel6", "typed4")],
)
@pytest.mark.thorough
def test_it_matches_the_plugin_in_every_mode(lab, subsets, node, constrain):
    cluster = lab(node, constrain=constrain)
    for held in subsets(len(cluster.node["slurm_minors"])):
        cluster.leave_free(held)
        count = len(held)
        # With so many cores, the job is sure to have both of the lab's CPUs.
        job = f"-n{count} -c{16 // count} --gpus={count} --gres-flags=disable-binding"
        unbound, bound = f"{job} --cpu-bind=map_cpu:1,0,0", f"-n{count} --gpus-per-task=1"
        cases = [(unbound, "by-rank,nic,local-rank"), (unbound, "per-task")]
        if constrain == "yes" and node != "mig6":
            cases += [(f"{unbound} --gpu-bind=none", "repair"), (bound, "repair,uuid")]
            cases += [(f"{bound} --gres-flags=allow-task-sharing", "repair")]
        else:
            cases += [(unbound, "repair")]
        ways = ["{} --gpu-remap={} task-report {}", "{} gpu-remap exec --remap {} -- task-report {}"]
        results = cluster.steps(job, [way.format(flags, words, OURS) for flags, words in cases for way in ways])
        for (flags, words), plugin, command in zip(cases, results[::2], results[1::2], strict=True):
            assert {gpu for gpus in cluster.uses(plugin) for gpu in gpus} == set(held), (held, flags, words)
            assert "sharing" not in flags or cluster.can_open(plugin) == [held] * count
            assert cluster.uses(command) == cluster.uses(plugin) and len(plugin.reports) == count, (held, flags, words)
            if node != "mig6":
                assert command.reports == plugin.reports, (held, flags, words)


def test_it_repairs_the_reported_job_with_no_plugin_and_replaces_itself(lab):
    cluster = lab(plugin=None)
    cluster.leave_free(HELD)
    assert cluster.uses(cluster.run(f"srun {REPORTED} gpu-remap exec -- task-report")) == [HELD] * 4
    cluster.run("srun --gpus=1 gpu-remap exec -- sh -c 'test $$ = $SLURM_TASK_PID'")


@pytest.mark.parametrize("words", [slow("repair"), slow("by-rank,uuid"), "per-task,nic,local-rank"])
def test_twice_or_under_the_plugin_changes_nothing_more(scattered, words):
    again = f"gpu-remap exec --remap {words} --"
    compare = f"bash -c 'diff <(env -u _ | sort) <({again} env -u _ | sort)'"
    scattered.run(f"srun {REPORTED} {again} {compare}")
    scattered.run(f"srun {REPORTED} --gpu-remap={words} {compare}")


def test_other_words_and_a_nested_step_are_mapped_afresh(scattered):
    outer = f"srun {REPORTED} gpu-remap exec --remap per-task --"
    assert scattered.uses(scattered.run(f"{outer} gpu-remap exec -- task-report")) == [HELD] * 4
    nested = "[[ $SLURM_PROCID != 2 ]] || srun --overlap -n4 gpu-remap exec --remap per-task -- task-report"
    assert scattered.uses(scattered.run(f"{outer} bash -c '{nested}'")) == EACH


def test_under_torchrun_and_on_a_workstation(scattered):
    torchrun = "for rank in {}; do LOCAL_RANK=$rank LOCAL_WORLD_SIZE={} gpu-remap exec --remap per-task,strict task-report; done"
    in_job = scattered.run(f"srun -n1 --gpus=4 bash -c '{torchrun.format('0 1 2 3', 4)}'")
    assert scattered.uses(in_job) == EACH
    outside = scattered.run("export SLURM_PROCID=0 CUDA_VISIBLE_DEVICES=6,2,4,5; " + torchrun.format("0 1", 2))
    assert scattered.uses(outside) == [[2, 6], [4, 5]], "4 and 5 share a PCI switch"
    assert scattered.uses(scattered.run("SLURM_PROCID=0 CUDA_VISIBLE_DEVICES=6,2 gpu-remap exec task-report")) == [
        [6, 2]
    ]


def test_bound_tasks_are_placed_on_an_unconstrained_node_and_keep_their_gpu_on_a_constrained_one(lab):
    step = (
        "srun -Q -n2 --gpus-per-task=1 --cpu-bind=none gpu-remap exec --remap by-rank,torch task-report RANK LOCAL_RANK"
    )
    for constrain, gpus, local_ranks, warnings in [("no", [[1, 5]] * 2, "01", 0), ("yes", [[1], [5]], "00", 1)]:
        cluster = lab("crossed8", plugin=None, constrain=constrain)
        cluster.leave_free([1, 5])
        result = cluster.run(step)
        assert sorted(cluster.uses(result)) == gpus and len(result.messages) == warnings
        assert [(one["RANK"], one["LOCAL_RANK"]) for one in result.reports] == list(zip("01", local_ranks))


def test_it_does_not_take_another_components_gpus_for_the_steps(lab):
    cluster = lab("crossed8", plugin=None, constrain="no", nodes=2)
    cluster.run("leave-free 1,2; leave-free 5,6 n2")
    job = "-w n1 -n2 --gpus-per-task=1 : -w n2 -n2 --gpus-per-task=1"
    step = "srun --het-group=1 gpu-remap exec --remap per-task,strict -- task-report"
    assert sorted(cluster.uses(cluster.sbatch(job, step))) == [[5], [6]]


def spy_on_slurms_commands(cluster):
    for name in ("scontrol", "sattach"):
        cluster.write(f"/usr/local/bin/{name}", f'#!/bin/sh\necho {name} >>/tmp/asked; exec /usr/bin/{name} "$@"')
    return lambda: cluster.run("touch asked; cat asked; rm asked").out.split()


@pytest.mark.thorough
def test_one_task_asks_slurm_for_the_gpus_that_its_variables_do_not_tell(lab):
    cluster = lab("crossed8", plugin=None, constrain="no")
    asked = spy_on_slurms_commands(cluster)
    sharing = "-n4 --gpus-per-task=1 --gres-flags=allow-task-sharing"
    for held in ([4, 5, 6, 7], HELD):
        cluster.leave_free(held)
        asked()
        for result in (
            cluster.sbatch("-n4 --gpus=4", f"SLURM_JOB_GPUS=0,1,2,3 srun {sharing} gpu-remap exec task-report"),
            cluster.srun(f"{sharing} --gpu-bind=none gpu-remap exec --remap per-task --"),
        ):
            assert sorted(cluster.uses(result)) == [[gpu] for gpu in held] and result.err == ""
        assert asked() in (["scontrol"], ["scontrol"] * 2)
    cluster.srun("-n4 --gpus=4 gpu-remap exec --remap per-task,torch --")
    assert asked() == []

    cluster.write("/usr/local/bin/scontrol", "#!/bin/sh\nexit 1")
    blind = cluster.srun(f"{sharing} gpu-remap exec --remap per-task --")
    assert cluster.uses(blind) == cluster.uses(cluster.srun(sharing)) and "scontrol does not answer" in blind.err
    assert cluster.srun(f"{sharing} gpu-remap exec --remap strict --", check=False).reports == []


@pytest.mark.thorough
@pytest.mark.any_release
@pytest.mark.parametrize("constrain", ["yes", "no"])
def test_a_list_that_names_a_gpu_beyond_the_tasks_is_an_error(lab, constrain):
    cluster = lab("crossed8", plugin=None, constrain=constrain)
    cluster.leave_free(HELD)
    for typed in ("4,5", "1,6", "GPU-ffffffff"):
        line = f"CUDA_VISIBLE_DEVICES={typed} gpu-remap exec -- task-report"
        for result in (cluster.sbatch("--gpus=4", line), cluster.run(f"srun --gpus=4 env {line}", check=False)):
            assert result.reports == [] and f"CUDA_VISIBLE_DEVICES={typed}" in result.messages[0]


def test_two_launchers_each_share_out_their_own_gpus(scattered):
    launcher = """export CUDA_VISIBLE_DEVICES=$((2 * SLURM_LOCALID)),$((2 * SLURM_LOCALID + 1))
        for rank in 0 1; do LOCAL_RANK=$rank LOCAL_WORLD_SIZE=2 gpu-remap exec --remap per-task -- task-report; done"""
    assert scattered.uses(scattered.run(f"srun -n2 --gpus-per-task=2 --gpu-bind=none bash -c '{launcher}'")) == EACH


def test_a_warning_appears_once_even_if_rank_0_has_none(scattered):
    scattered.run("cp -r /etc/slurm broken; echo Fiel=1 >broken/gres.conf")
    doubt = "((SLURM_LOCALID == 0)) || export SLURM_CONF=/tmp/broken/slurm.conf; gpu-remap exec -- true"
    (message,) = scattered.run(f"srun -n3 --gpus=2 bash -c '{doubt}'").messages
    assert "/tmp/broken/gres.conf" in message


@pytest.mark.any_release
def test_without_its_own_words_it_takes_those_of_the_variable(lab):
    cluster = lab(plugin=None)
    cluster.leave_free(HELD)
    step = "srun -n4 --gpus=4 --cpu-bind=none gpu-remap exec"
    assert cluster.uses(cluster.run(f"SLURM_GPU_REMAP=per-task {step} task-report")) == EACH
    assert cluster.uses(cluster.run(f"SLURM_GPU_REMAP=per-task {step} --remap repair task-report")) == [HELD] * 4
    assert cluster.uses(cluster.run(f"SLURM_GPU_REMAP= {step} task-report")) == [HELD] * 4
    wrong = cluster.run("SLURM_GPU_REMAP=pre-task gpu-remap exec true", check=False)
    assert wrong.code == 2 and "SLURM_GPU_REMAP: unknown mode or option" in wrong.err


@pytest.mark.any_release
@pytest.mark.parametrize(
    ("node", "constrain", "choice"),
    [
        slow("crossed8", "yes", "CUDA_VISIBLE_DEVICES=2"),
        ("crossed8", "no", "CUDA_VISIBLE_DEVICES=4,2"),
        slow("amd8", "yes", "HIP_VISIBLE_DEVICES=1"),
        slow("intel6", "yes", "ZE_AFFINITY_MASK=2,3"),
    ],
)
def test_a_script_that_chose_among_its_gpus_keeps_its_choice_and_is_healthy(lab, node, constrain, choice):
    cluster = lab(node, constrain=constrain)
    cluster.leave_free([1, 2, 4])
    script = f"export {choice}; task-report; gpu-remap exec --remap per-task,strict task-report; gpu-remap doctor true"
    results = [cluster.sbatch(f"--gpus=3 {flag}", script) for flag in ("", "--gpu-remap")]
    for result in [*results, cluster.run(f"srun --gpus=3 bash -c '{script}'")]:
        before, after = cluster.uses(result)
        assert before == after and 0 < len(after) < 3 and not result.messages and "no finding" in result.out


def test_a_late_task_under_sharing_does_not_guess(lab):
    cluster = lab(constrain="no")
    cluster.leave_free(HELD)
    late = "[ $SLURM_PROCID = 2 ] && sleep 2; exec gpu-remap exec --remap strict -- task-report"
    result = cluster.run(f"srun -n4 --gpus-per-task=1 --gres-flags=allow-task-sharing sh -c '{late}'", check=False)
    assert (
        cluster.uses(result) == [[1], [2], [7]] and "task 2 does not start" in result.err and "late peer" in result.err
    )


def test_tasks_that_ask_for_more_gpus_than_the_step_has_all_keep_slurms_choice(lab):
    cluster = lab("crossed8", constrain="no")
    flags = "-n2 --gpus-per-task=1 --tres-bind=gres/gpu:per_task:2 --gres-flags=allow-task-sharing"
    step = f"salloc -Q -n4 --gpus-per-task=1 srun {flags} gpu-remap exec --remap {{}} -- task-report"
    result = cluster.run(step.format("per-task"))
    assert cluster.uses(result) == cluster.uses(cluster.run(step.format("off"))) == [[0, 1], [0]]
    assert "Slurm's choice of GPUs stays" in result.err
