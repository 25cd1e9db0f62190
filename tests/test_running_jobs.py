"""`doctor --job`, on jobs whose processes hold contexts of the real CUDA. Each remedy is followed in a second job."""

import json
import re
from contextlib import contextmanager

import pytest
from products import PROJECT

any_release, thorough = pytest.mark.any_release, pytest.mark.thorough
# Holds a context on device 0, or on the device that a further argument names.
HOLD = "cuda-devices 600"
BY_RANK = "sh -c 'exec cuda-devices 600 ${LOCAL_RANK:-$SLURM_LOCALID}'"


@pytest.fixture
def cluster(lab):
    return start(lab)


def start(lab, free=(1, 2, 3, 7), **options):
    cluster = lab(vendors=True, **options)
    cluster.write("/usr/bin/torchrun", (PROJECT / "tests/stand-ins/torchrun").read_text())
    if free:
        cluster.leave_free(free)
    return cluster


@contextmanager
def running(cluster, flags, script, contexts, can_end=True):
    """A job, once so many of its processes have a context or have failed to get one."""
    cluster.write("/tmp/job", f"#!/bin/bash\n{script}")
    job = cluster.run(f"rm -f job.out; sbatch --parsable --open-mode=append -o job.out {flags} job").out.strip()
    cluster.run(
        f"for i in $(seq 400); do [[ $(grep -sc 'mps=\\|error=\\|ready' job.out) -ge {contexts} ]] && exit; sleep 0.05; done; cat job.out >&2; exit 1"
    )
    yield job
    if can_end:
        cluster.run(
            f"scancel -s KILL -f {job}; scancel {job}; while [[ -n $(squeue -h -j {job}) ]]; do sleep 0.05; done"
        )


def doctor(cluster, job, **how):
    result = cluster.run(f"gpu-remap doctor --json --job {job}", check=False, **how)
    answer = json.loads(result.out)
    assert result.code == bool(answer["findings"])
    return answer


def gpus(answer):
    return sorted(gpu for node in answer["nodes"] for process in node["processes"] for gpu in process["gpus"])


def fault(cluster, flags, script, contexts, evidence):
    """The remedy for the job's only finding."""
    with running(cluster, flags, script, contexts) as job:
        (finding,) = doctor(cluster, job)["findings"]
    assert evidence in finding["evidence"]
    return finding["remedy"]


def assert_cured(cluster, flags, script, expected=(1, 2, 3, 7)):
    with running(cluster, flags, script, len(expected)) as job:
        answer = doctor(cluster, job)
    assert answer["findings"] == [] and gpus(answer) == list(expected)


def line(remedy, program):
    return remedy.split("  #")[0].replace("...", program)


@pytest.mark.rule(10)
def test_every_rank_on_device_0(cluster):
    with running(cluster, "-n4 --gpus=4", f"SECRET=hidden srun {HOLD}", 4) as job:
        answer = doctor(cluster, job)
        assert doctor(cluster, job, root=True) == answer
        (node,) = answer["nodes"]
        pids = cluster.run("pgrep -x cuda-devices").out.split()
        assert sorted(str(one["pid"]) for one in node["processes"]) == sorted(pids)
        assert [(one["step"], one["rank"], one["gpus"]) for one in node["processes"]] == [
            ("0", rank, [1]) for rank in range(4)
        ]
        assert [(gpu["gres_index"], gpu["utilization"]) for gpu in node["gpus"]] == [(1, 90), (2, 0), (3, 0), (7, 0)]
        text = cluster.run(f"gpu-remap doctor --job {job}", check=False).out
        assert "1 of 4 GPUs in use" in text and len(re.findall(r"idle$", text, re.MULTILINE)) == 3
        assert "hidden" not in text + json.dumps(answer)
        assert "DerivedExitCode=0:0" in cluster.run(f"scontrol -d show job {job}").out
        assert cluster.run("pgrep -x cuda-devices").out.split() == pids
    (finding,) = answer["findings"]
    assert "4 processes use GPU 1" in finding["evidence"]
    assert_cured(cluster, "-n4 --gpus=4", line(finding["remedy"], HOLD))


@thorough
def test_the_other_causes_in_a_step_of_srun(cluster):
    for flags, script, evidence in [
        ("-n4 --gpus=4", f"srun sh -c 'CUDA_VISIBLE_DEVICES=0 {HOLD}'", "a script sets CUDA_VISIBLE_DEVICES"),
        ("-n4 --gpus-per-task=1", f"srun --gpu-remap=per-task env CUDA_VISIBLE_DEVICES=0 {HOLD}", "a script sets"),
        ("-n4 --gpus=4 --gpu-bind=map_gpu:0", f"srun {HOLD}", "--gpu-bind gives them the same GPU"),
        ("-n4 --gpus=4", f"srun --gpu-remap=by-rank {HOLD}", "uses the same device number"),
    ]:
        assert_cured(cluster, flags, line(fault(cluster, flags, script, 4, evidence), HOLD))
    flags = "-n4 --gpus-per-task=1 --gpu-bind=none"
    remedy = fault(cluster, flags, f"srun {BY_RANK}", 4, "hides 1 of the step's 4 GPUs")
    assert_cured(cluster, flags, line(remedy, BY_RANK))
    remedy = fault(cluster, "-n4 --gpus=4", HOLD, 1, "starts the program only once")
    assert_cured(cluster, "-n4 --gpus=4", line(remedy, HOLD))
    slow = "export CUDA_LAUNCH_BLOCKING=1"
    remedy = fault(cluster, "-n4 --gpus-per-task=1", f"{slow}; srun {HOLD}", 4, "CUDA_LAUNCH_BLOCKING=1")
    assert_cured(cluster, "-n4 --gpus-per-task=1", f"{slow}; {remedy}; srun {HOLD}")


@thorough
@any_release
def test_the_workers_of_torchrun_and_of_a_loop(cluster):
    launch = "torchrun --standalone --nproc-per-node=4"
    remedy = fault(
        cluster,
        "--ntasks-per-node=2 -c4 --gpus=4",
        f"srun --cpu-bind=none {launch} {BY_RANK}",
        8,
        "8 workers on 4 GPUs",
    )
    assert_cured(
        cluster, re.search("give the job (.*?),", remedy)[1] + " -c4", f"srun --cpu-bind=none {launch} {BY_RANK}"
    )
    remedy = fault(cluster, "--gpus=4 -c4", f"torchrun --standalone {BY_RANK}", 1, "1 worker on 4 GPUs")
    assert_cured(cluster, "--gpus=4 -c4", f"torchrun --standalone {remedy.split()[-1]} {BY_RANK}")
    remedy = fault(cluster, "--gpus=4 -c4", f"{launch} {HOLD}", 4, "4 processes use GPU 1")
    assert_cured(cluster, "--gpus=4 -c4", remedy.replace("torchrun ...", launch).replace("python PROGRAM", BY_RANK))
    loop = "for run in 1 2 3 4; do {}\ndone; wait"
    remedy = fault(cluster, "-n4 --gpus=4 --mem-per-cpu=10", loop.format(f"{HOLD} &"), 4, "4 processes use GPU 1")
    assert_cured(cluster, "-n4 --gpus=4 --mem-per-cpu=10", loop.format(remedy.replace("PROGRAM", HOLD)))


@thorough
@any_release
def test_workers_on_one_cpu_and_a_gpu_outside_the_job(lab):
    cluster = start(lab, free=(), node="crossed8", changes={"cores_per_socket": 1}, constrain="no")
    launch = f"srun torchrun --standalone --nproc-per-node=2 {BY_RANK}"
    remedy = fault(cluster, "--gpus=2 -c1 --gres-flags=disable-binding", launch, 2, "2 workers share 1 CPU")
    with running(cluster, f"--gpus=2 --gres-flags=disable-binding {remedy.split()[5]}", launch, 2) as job:
        assert doctor(cluster, job)["findings"] == []
    cluster = start(lab, constrain="no")
    remedy = fault(
        cluster,
        "-n4 --gpus=4",
        "srun sh -c 'CUDA_VISIBLE_DEVICES=$SLURM_LOCALID cuda-devices 600'",
        4,
        "GPU 0, which is not",
    )
    assert_cured(cluster, "-n4 --gpus=4", line(remedy, HOLD))


@thorough
def test_healthy_jobs_have_no_finding(cluster):
    for flags, script, expected in [
        ("-n4 --gpus-per-task=1", f"srun {HOLD}", [1, 2, 3, 7]),
        ("-n4 --gpus=4 --mem=0", f"srun {BY_RANK}", [1, 2, 3, 7]),
        ("-n8 --gpus=4", f"srun --gpu-remap=per-task,mps {HOLD}", [1, 1, 2, 2, 3, 3, 7, 7]),
        # The tasks of the other GPUs have not reached them yet.
        ("-n8 --gpus=4", f"srun --gpu-remap=per-task sh -c '[ $SLURM_PROCID -lt 2 ] || sleep 600; {HOLD}'", [1, 1]),
    ]:
        assert_cured(cluster, flags, script, expected)
    with running(cluster, "-n4 --gpus=4", "srun sh -c 'echo ready; sleep 600'", 4) as job:
        answer = doctor(cluster, job)
        assert answer["findings"] == [] and "no process uses a GPU yet" in answer["nodes"][0]["notes"][0]


@thorough
def test_many_nodes_arrays_and_heterogeneous_jobs(lab):
    cluster = start(lab, free=(), nodes=4)
    with running(cluster, "-N4 --ntasks-per-node=2 --gpus-per-node=2", f"srun {HOLD}", 8) as job:
        answer = doctor(cluster, job)
        assert [process["rank"] for node in answer["nodes"] for process in node["processes"]] == list(range(8))
        assert [finding["nodes"] for finding in answer["findings"]] == [["n1", "n2", "n3", "n4"]]
        text = cluster.run(f"gpu-remap doctor --job {job}", check=False).out
        assert text.count("UTILIZATION") == 1 and "3 more nodes" in text and text.count("remedy:") == 1
    with running(cluster, "--array=1,2 --gpus=1", HOLD, 2) as job:
        assert f"such as {job}_" in cluster.run(f"gpu-remap doctor --job {job}", check=False).err
        one, other = (doctor(cluster, f"{job}_{element}")["nodes"][0]["processes"] for element in (1, 2))
        assert len(one) == len(other) == 1 and one[0]["pid"] != other[0]["pid"]
    with running(cluster, "-w n1 -n1 --gpus=1 : -w n2 -n2 --gpus=2", f"srun --het-group=0,1 {HOLD}", 3) as job:
        answer = doctor(cluster, job)
        assert [len(node["processes"]) for node in answer["nodes"]] == [1, 2]
        assert [finding["nodes"] for finding in answer["findings"]] == [["n2"]]


@thorough
def test_a_job_that_cannot_be_inspected_and_a_node_that_does_not_answer(lab):
    cluster = start(lab, free=(), nodes=2)
    held = cluster.run("sbatch --parsable --hold --wrap true").out.strip()
    roots = cluster.run("sbatch --parsable -o /dev/null --wrap 'sleep 600'", root=True).out.strip()
    cluster.sbatch("", "true")
    for job, cause in [
        (held, "PENDING"),
        (roots, "another user"),
        (int(roots) + 1, "COMPLETED"),
        (9999, "no job 9999"),
        ("'1;x'", "not a job ID"),
    ]:
        result = cluster.run(f"gpu-remap doctor --job {job}", check=False)
        assert result.code == 2 and cause in result.err
    with running(cluster, "-N2 --gpus-per-node=1", f"srun {HOLD}", 2, can_end=False) as job:
        slurmd = cluster.run("cat /run/slurm/n2.pid").out.strip()
        cluster.run(f"kill -STOP {slurmd}", root=True)
        answer = doctor(cluster, job)
        cluster.run(f"sleep 12; kill -CONT {slurmd}; sleep 3", root=True)
        assert [node["node"] for node in answer["nodes"]] == ["n1"] and answer["findings"][0]["nodes"] == ["n2"]
        assert "DerivedExitCode=0:0" in cluster.run(f"scontrol -d show job {job}").out
        assert doctor(cluster, job)["findings"] == []
        cluster.run(f"kill -KILL {slurmd}; sleep 0.5", root=True)
        answer = doctor(cluster, job)
        assert [node["node"] for node in answer["nodes"]] == ["n1"] and "is down" in answer["findings"][0]["evidence"]
        assert "DerivedExitCode=0:0" in cluster.run(f"scontrol -d show job {job}").out


@any_release
def test_without_nvml_it_goes_by_the_variables_and_prints_no_control_character(lab):
    cluster = lab(plugin=None)
    cluster.leave_free([1, 2, 3, 7])
    script = """srun bash -c 'echo ready; CUDA_VISIBLE_DEVICES=2 exec -a "$(printf "a\\033[2Jb")" sleep 600'"""
    with running(cluster, "-n4 --gpus=4", script, 4) as job:
        answer = doctor(cluster, job)
        text = cluster.run(f"gpu-remap doctor --job {job}", check=False).out
    assert gpus(answer) == [3] * 4 and not answer["nodes"][0]["asked_driver"] and "NVML is not installed" in text
    assert "gpu-remap exec" in answer["findings"][0]["remedy"] and "\033" not in text and "[2Jb" in text


@any_release
@thorough
def test_on_amd_it_reads_the_queues_of_each_process(lab):
    cluster = lab("amd8")
    cluster.leave_free([1, 2])
    with running(cluster, "-n2 --gpus=2", "srun sh -c 'echo ready; exec sleep 601'", 2) as job:
        kfd, gpu = "/sys/class/kfd/kfd", cluster.gpu(2)
        cluster.run(
            f"""node=$(dirname $(grep -lx 'drm_render_minor {gpu["minor"]}' {kfd}/topology/nodes/*/properties)); echo 4242 >$node/gpu_id
            echo 77 >/sys/bus/pci/devices/{gpu["pci"]}/gpu_busy_percent
            for pid in $(pgrep -xf 'sleep 601'); do mkdir -p {kfd}/proc/$pid/queues/0; printf 4242 >{kfd}/proc/$pid/queues/0/gpuid; done""",
            root=True,
        )
        answer = doctor(cluster, job)
    assert gpus(answer) == [2, 2] and [gpu["utilization"] for gpu in answer["nodes"][0]["gpus"]] == [None, 77]
    assert "2 processes use GPU 2" in answer["findings"][0]["evidence"]


@any_release
@thorough
def test_the_workers_of_mpirun(lab):
    cluster = start(lab, programs=True)
    launch = "mpirun.mpich -np 4"
    remedy = fault(cluster, "-n4 --gpus=4", f"{launch} {HOLD}", 4, "4 processes use GPU 1")
    assert_cured(cluster, "-n4 --gpus=4", remedy.replace("mpirun ...", launch).replace("PROGRAM", HOLD))


@any_release
@thorough
def test_a_container_with_its_own_pids(lab, apptainer):
    cluster = start(lab, programs=True, bind=apptainer)
    program = f"{apptainer}/bin/apptainer -s exec --pid -B /opt/nvidia,/proc/driver /srv/image /opt/nvidia/{HOLD}"
    remedy = fault(cluster, "-n4 --gpus=4", f"srun {program}", 4, "4 processes use GPU 1")
    assert_cured(cluster, "-n4 --gpus=4", line(remedy, program))


@any_release
@thorough
def test_it_asks_nvidia_smi_where_only_that_finds_nvml(cluster):
    cluster.run(
        """library=$(ldconfig -p | awk '/libnvidia-ml.so.1/ {print $NF; exit}'); mkdir /opt/hidden; cp -L $library /opt/hidden
        printf '#!/bin/sh\\nLD_LIBRARY_PATH=/opt/hidden exec %s "$@"' $(command -v nvidia-smi) >/opt/hidden/nvidia-smi; chmod 755 /opt/hidden/*
        mkdir /opt/broken; echo >/opt/broken/libnvidia-ml.so.1""",
        root=True,
    )
    with running(cluster, "-n4 --gpus=4", f"srun {HOLD}", 4) as job:
        command = f"LD_LIBRARY_PATH=/opt/broken PATH=/opt/hidden:$PATH gpu-remap doctor --json --job {job}"
        answer = json.loads(cluster.run(command, check=False).out)
    assert gpus(answer) == [1] * 4 and [gpu["utilization"] for gpu in answer["nodes"][0]["gpus"]] == [90, 0, 0, 0]
