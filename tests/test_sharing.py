"""Under `allow-task-sharing`, which only `srun` knows of, tasks get what Slurm meant by their binding."""

import pytest
from cluster import after_plugin

SHARING = "--gres-flags=allow-task-sharing"
pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("held", [[4, 5, 6, 7], [1, 2, 3, 7]])
def test_exec_reads_a_list_as_the_plugin_does_without_constrain_devices(lab, held):
    cluster = lab(constrain="no")
    cluster.leave_free(held)
    a, b, c, d = held
    for flags, words, expected in [
        (f"-n4 --gpu-bind=map_gpu:3,2,1,0 {SHARING}", "per-task", [[d], [c], [b], [a]]),
        (f"-n4 --gpu-bind=map_gpu:3,2,1,0 {SHARING}", "by-rank", [[d, c, b, a]] * 4),
        (f"-n2 --gpu-bind=mask_gpu:9,6 {SHARING}", "auto", [[a, d], [b, c]]),
        (f"-n4 --gpu-bind=map_gpu:{d},{c},{b},{a}", "by-rank", [[d, c, b, a]] * 4),
    ]:
        for way in (f"--gpu-remap={words},strict", f"gpu-remap exec --remap {words},strict --"):
            assert cluster.uses(cluster.srun(f"--gpus=4 {flags} {way}")) == expected, (flags, way)


def test_so_does_a_node_whose_srun_lacks_the_plugin(lab):
    cluster = lab(constrain="no")
    cluster.leave_free([4, 5, 6, 7])
    cluster.run("cp -r /etc/slurm bare; : >bare/plugstack.conf")
    step = "SLURM_CONF=/tmp/bare/slurm.conf srun -Q --gpus=4 {} task-report"
    for flags, expected in [
        (f"-n4 --gpu-bind=map_gpu:3,2,1,0 {SHARING}", [[7], [6], [5], [4]]),
        (f"-n2 --gpu-bind=mask_gpu:9,6 {SHARING}", [[4, 7], [5, 6]]),
        ("-n4 --gpu-bind=map_gpu:7,6,5,4", [[7], [6], [5], [4]]),
    ]:
        result = cluster.run("SLURM_GPU_REMAP=auto " + step.format(flags))
        assert cluster.uses(result) == expected and result.messages == [], flags
    asked = cluster.run("SLURM_GPU_REMAP=by-rank " + step.format(f"-n2 --gpu-bind=map_gpu:3,1 {SHARING}"))
    assert cluster.uses(asked) == [[7], [5]]
    assert len(asked.messages) == 1 and "drop allow-task-sharing" in asked.messages[0]


@pytest.mark.parametrize("each", [2, 3])
def test_tasks_that_ask_for_too_many_keep_slurms_share_when_a_peer_dies(lab, build, each):
    cluster = lab(**after_plugin(build, "lab/spy.c", ""))
    cluster.leave_free([0, 1])
    step = f"SLURM_LAB_DIES=1 srun -Q -n4 --gpus=2 --gpu-bind=per_task:{each} {SHARING} {{}} task-report"
    for way in ("", "--gpu-remap", "gpu-remap exec --"):
        assert cluster.uses(cluster.run(step.format(way), check=False)) == [[0, 1], [0], [0]], way
