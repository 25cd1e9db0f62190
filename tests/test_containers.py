"""A container gets what the plain variables say when it starts. Apptainer is real; pyxis is played by a stand-in."""

import pytest
from cluster import ENV_FILE, REPORTED, after_plugin
from products import PROJECT

HELD = [1, 2, 3, 7]
WAYS = ["--gpu-remap={}", "/usr/local/bin/gpu-remap exec --remap {} --"]
INSTALLED = "/usr/local/share/gpu-remap/apptainer.env"


@pytest.fixture
def contained(lab, apptainer):
    """A cluster with `inside OPTION NAME...`, which prints those variables in a container."""
    cluster = lab(programs=True, bind=apptainer, constrain="no")
    cluster.leave_free(HELD)
    run = f'{apptainer}/bin/apptainer -s exec "$1" /srv/image printenv "${{@:2}}"'
    cluster.write("/usr/bin/inside", f"#!/bin/bash\necho $({run})")
    return cluster


def lines(cluster, script):
    return sorted(cluster.run(script).out.splitlines())


@pytest.mark.any_release
@pytest.mark.thorough
def test_it_has_the_mapping_and_whatever_a_script_or_a_launcher_has_set_since(contained):
    narrow = "IFS=, read -a all <<<$CUDA_VISIBLE_DEVICES; CUDA_VISIBLE_DEVICES=${all[SLURM_LOCALID]}"
    for way in WAYS:
        for option in ("--cleanenv", "--no-home"):
            show = f"inside {option} CUDA_VISIBLE_DEVICES"
            placed = f"srun -n2 --gpus-per-task=2 --cpu-bind=none {way.format('per-task,torch')} {show} RANK"
            assert lines(contained, placed) == ["2,3 1", "7,1 0"]
            wrapper = f"srun -n4 --gpus=4 {way.format('repair')} bash -c '{narrow} {show}'"
            assert lines(contained, wrapper) == ["1", "2", "3", "7"]
            workers = f"for i in 0 1; do RANK=$i WORLD_SIZE=2 inside {option} RANK WORLD_SIZE; done"
            assert lines(contained, f"srun -n1 --gpus=2 {way.format('torch')} sh -c '{workers}'") == ["0 2", "1 2"]
    own_copy = "APPTAINERENV_CUDA_VISIBLE_DEVICES=7 srun --gpus=4 --gpu-remap inside --cleanenv CUDA_VISIBLE_DEVICES"
    assert lines(contained, own_copy) == ["7"]


@pytest.mark.any_release
def test_a_typed_file_can_be_named_beside_ours(contained):
    contained.write("/tmp/own.env", "OWN=1\n", mode="644")
    option = '"--env-file=$SINGULARITY_ENV_FILE,/tmp/own.env"'
    show = f"APPTAINER_CLEANENV=1 inside {option} CUDA_VISIBLE_DEVICES OWN"
    assert lines(contained, f"srun -n2 --gpus-per-task=1 --gpu-remap sh -c '{show}'") == ["1 1", "2 1"]


@pytest.mark.any_release
def test_a_scripts_own_file_is_never_dropped(contained):
    contained.write("/tmp/own.env", "OWN=mine\n", mode="644")
    for way in WAYS:
        for name in ("APPTAINER_ENV_FILE", "SINGULARITY_ENV_FILE"):
            step, own = f"srun --gpus=1 {way.format('repair')}", f"env {name}=/tmp/own.env"
            for command in (f"{step} {own}", f"{own} {step}"):
                assert lines(contained, f"{command} inside --cleanenv OWN") == ["mine"]


# The image has no driver, and the lab's /dev has the files that --nv would add.
WITH_CUDA = "-B /opt/nvidia,/proc/driver,/dev/nvidiactl,/dev/nvidia-uvm,/dev/nvidia3 /srv/image"


@pytest.mark.any_release
def test_a_lifted_task_keeps_its_gpu_beside_a_typed_file_and_a_script_can_still_choose_another(lab, apptainer):
    cluster = lab(programs=True, bind=apptainer, vendors=True)
    cluster.write("/tmp/own.env", "OWN=1\n", mode="644")
    step, run = "srun -n2 --gpus-per-task=1 --gpu-remap=per-task", f"{apptainer}/bin/apptainer -s exec --cleanenv"
    ask = "-B /opt/nvidia /srv/image /opt/nvidia/cuda-devices"
    addresses = [cluster.gpu(index)["pci"] for index in (0, 1)]
    assert lines(cluster, f"{step} {run} --env-file own.env {ask}") == addresses
    assert lines(cluster, f"{step} env CUDA_VISIBLE_DEVICES=1 {run} {ask}") == addresses[1:] * 2


@pytest.mark.any_release
@pytest.mark.thorough
def test_mps_in_a_container_works_or_names_the_binds_that_make_it_work(lab, apptainer):
    cluster = lab(programs=True, bind=apptainer, vendors=True)
    cluster.run("cp /usr/local/bin/gpu-remap /opt/lib", root=True)
    step, run = "srun -Q -n2 --gpus=1 --gpu-remap=per-task,mps", f"{apptainer}/bin/apptainer -s exec"
    served = [f"{cluster.gpu(0)['pci']} mps=1"] * 2
    ask, doctor = "/opt/nvidia/cuda-devices 0", "/opt/lib/gpu-remap doctor"
    assert lines(cluster, f"{step},strict {run} -B /opt/nvidia /srv/image {ask}") == served
    for options in ("--contain", "--compat -B /tmp"):
        refused = cluster.run(f"{step},strict {run} {options} {WITH_CUDA} {ask}", check=False)
        assert refused.code == 1 and refused.out == ""
        binds = refused.messages[0].split("give it ")[1]
        assert lines(cluster, f"{step},strict {run} {options} {binds} {WITH_CUDA} {ask}") == served
        for command in (
            f"gpu-remap doctor -- {run} {options} {{}} /srv/image true",
            f"env {run} {options} {{}} -B /opt/lib /srv/image {doctor}",
        ):
            assert f"remedy: apptainer exec {binds} ..." in cluster.run(f"{step} {command.format('')}", check=False).out
            assert "mps" not in cluster.run(f"{step} {command.format(binds)}", check=False).out


@pytest.mark.any_release
def test_the_installed_file_is_used_and_a_job_runs_without_any(contained):
    step = "srun -n4 --gpus-per-task=1 --export=PATH {} {}"
    assert set(lines(contained, step.format(WAYS[0].format("per-task"), "printenv SINGULARITY_ENV_FILE"))) == {ENV_FILE}
    contained.run(f"rm {ENV_FILE}", root=True)
    for way in WAYS:
        assert "ENV_FILE" not in contained.run(step.format(way.format("per-task"), "env")).out
        assert lines(contained, step.format(way.format("per-task"), "inside --no-home CUDA_VISIBLE_DEVICES")) == list(
            "1237"
        )
    assert contained.run("srun --gpus=1 --gpu-remap true; find ~ -name '*gpu-remap*'").out == "", "the plugin wrote"
    contained.run(f"mkdir -p $(dirname {INSTALLED})", root=True)
    contained.write(INSTALLED, (PROJECT / "gres-mapper/src/runtime/apptainer.env").read_text(), mode="644")
    by_exec = WAYS[1].format("per-task")
    assert set(lines(contained, step.format(by_exec, "printenv SINGULARITY_ENV_FILE"))) == {INSTALLED}
    assert lines(contained, step.format(by_exec, "inside --cleanenv CUDA_VISIBLE_DEVICES")) == list("1237")


@pytest.mark.any_release
@pytest.mark.parametrize(("constrain", "lists"), [("yes", "0123"), ("no", "1237")])
def test_exec_works_in_an_image_without_the_clusters_slurm_conf(lab, apptainer, constrain, lists):
    cluster = lab(programs=True, bind=apptainer, plugin=None, constrain=constrain)
    cluster.leave_free(HELD)
    inside = "./gpu-remap exec --remap per-task,torch,strict -- sh -c 'echo $RANK $CUDA_VISIBLE_DEVICES'"
    step = f"srun -n4 --gpus=4 --cpu-bind=none {apptainer}/bin/apptainer -s exec /srv/image {inside}"
    assert lines(cluster, f"cp /usr/local/bin/gpu-remap .; {step}") == [
        f"{rank} {one}" for rank, one in enumerate(lists)
    ]


def test_a_container_without_device_files_is_not_the_nodes_fault(lab, build):
    cluster = lab(**after_plugin(build, "stand-ins/container.c", "default=repair"))
    cluster.leave_free(HELD)
    by_default = cluster.srun(REPORTED)
    assert [report["open"] for report in by_default.reports] == [""] * 4 and by_default.err == ""
    for way in ("--gpu-remap", "--gpu-remap=off gpu-remap exec --"):
        (message,) = cluster.srun(f"{REPORTED} {way}").messages
        assert "container has no /dev/nvidia" in message and "administrator" not in message


def test_the_remedy_for_a_container_with_only_the_first_tasks_gpu_works(lab, build):
    cluster = lab(**after_plugin(build, "stand-ins/container.c"))
    cluster.leave_free(HELD)
    step = "rm -f first-task; CONTAINER_HAS_GPUS=1 srun -Q -n4 --gpus-per-task=1 {} task-report"
    broken = cluster.run(step.format("--gpu-remap"))
    assert sorted(map(len, cluster.uses(broken))) == [0, 0, 0, 1]
    remedy = broken.messages[0].split("so use ")[1].split(",")[0]
    followed = cluster.run(step.format(remedy))
    assert sorted(cluster.uses(followed)) == [[gpu] for gpu in HELD] and followed.err == ""
