"""The judge of the random jobs can fail: each fault here is planted in the reports of a real job that it passes."""

import re
from base64 import b64decode, b64encode

import pytest
from cluster import LAB, after_plugin
from jobs import Job
from trials import Run, Trial
from verdicts import judge

pytestmark = pytest.mark.any_release
HELD = [1, 2, 3, 7]


class Judged:
    """A job that has run on stock Slurm and with gpu-remap."""

    def __init__(self, cluster, flags, words, by="flag", variables=None, constrained=True, free=None):
        job = Job("srun", flags, variables or {})
        self.trial = Trial(cluster.node, free or {"n1": HELD}, job, words.split(","), by, constrained)
        assignments = " ".join(f"{name}={value}" for name, value in job.variables.items())
        script = (
            f"rm -f report.*; {assignments} SLURM_GPU_REMAP={{}} srun -Q {flags} /opt/job-report first; cat report.*"
        )
        self.stock = cluster.run(script.format("off")).out
        self.ours = cluster.run(script.format(words * (by == "flag"))).out
        assert self.faults(self.ours) == set()

    def faults(self, output):
        verdicts = judge(self.trial, Run(0, self.stock), Run(0, output))
        return {verdict for verdict in verdicts if not verdict.startswith("note:")}

    def with_values(self, name, values):
        """The faults once the first tasks have these values."""
        output = self.ours
        for task, value in enumerate(values):
            output, count = re.subn(rf"^(task={task} .* {name}=)\S*", rf"\g<1>{value}", output, flags=re.MULTILINE)
            assert count == 1
        return self.faults(output)


@pytest.fixture
def spied(lab, build):
    def start(node, site="", **options):
        options |= after_plugin(build, "lab/spy.c", site)
        options["copy"].append(f"{LAB}/job-report:/opt/job-report")
        cluster = lab(node, **options)
        cluster.leave_free(HELD if node != "intel6" else [1, 2])
        return cluster

    return start


def test_another_jobs_gpu_behind_the_users_hip_list(spied):
    cluster = spied("mi300", constrain="no", vendors=True)
    job = Judged(cluster, "-n2 --gpus=4", "repair", variables={"HIP_VISIBLE_DEVICES": "0"}, constrained=False)
    assert "FOREIGN GPU" in job.with_values("ROCR_VISIBLE_DEVICES", ["0,2,3,7"])
    assert job.with_values("hip", ["128"]) == {"THE REAL RUNTIME DISAGREES"}


def with_environment(job, **variables):
    """The faults once task 0 has these variables."""
    (encoded,) = re.findall(r"^task=0 .* environment=(\S+)", job.ours, re.MULTILINE)
    added = "".join(f"{name}={value}\0" for name, value in variables.items())
    return job.with_values("environment", [b64encode(b64decode(encoded) + added.encode()).decode()])


def test_a_default_that_changes_a_right_task_or_leaves_a_wrong_one(spied):
    cluster = spied("crossed8", "default=repair", constrain="no")
    job = Judged(cluster, "-n2 --gpus=4 --gpu-bind=map_gpu:1,2", "repair", "default", constrained=False)
    assert with_environment(job, CUDA_VISIBLE_DEVICES=2) == {"A DEFAULT CHANGED A TASK THAT WAS RIGHT"}
    assert with_environment(job, CUDA_DEVICE_ORDER="PCI_BUS_ID") == {"A DEFAULT CHANGED CUDA_DEVICE_ORDER"}
    assert job.faults(f"gpu-remap: hello\n{job.ours}") == {"A DEFAULT PRINTED SOMETHING"}
    flags = "-n2 --gpus=4 --gpu-bind=none --gres-flags=allow-task-sharing"
    job = Judged(cluster, flags, "repair", "default", constrained=False)
    assert with_environment(job, ROCR_VISIBLE_DEVICES="1,2,3") == {"A DEFAULT WROTE WRONG NUMBERS"}
    assert job.faults(job.stock) == {"A DEFAULT LEFT WRONG NUMBERS"}


def test_a_map_that_is_not_followed_and_a_step_that_starts_on_one_node_of_two(spied):
    cluster = spied("crossed8", nodes=2)
    job = Judged(cluster, "-w n1 -n2 --gpus=4 --gpu-bind=map_gpu:0,1", "per-task")
    assert "NOT THE GPUS THAT THE BINDING NAMES" in job.with_values("CUDA_VISIBLE_DEVICES", "22")
    job = Judged(cluster, "-N2 -n4 --gpus-per-node=2", "by-rank,torch", free={"n1": HELD, "n2": list(range(8))})
    assert job.faults(re.sub(r"^task=. node=n2 .*\n", "", job.ours, flags=re.MULTILINE)) == {"OTHER TASKS STARTED"}
    assert "WRONG ADDRESS" in job.with_values("MASTER_ADDR", ["n2"] * 4)


def test_containers_that_lose_the_mapping_or_share_a_tile(spied):
    cluster = spied("crossed8")
    for mode in ("by-rank", "per-task"):
        job = Judged(cluster, "-n4 --gpus=4 --cpu-bind=map_cpu:0,1,1,0", mode)
        assert "A CONTAINER GETS OTHER GPUS" in job.with_values("passed", [""] * 4)
    job = Judged(spied("intel6"), "-n4 --gpus=2", "per-task", free={"n1": [1, 2]})
    copied = job.ours.replace(" role=", " APPTAINERENV_ZE_AFFINITY_MASK=0 role=")
    assert "A CONTAINER GETS OTHER GPUS" in job.faults(copied)


def test_faults_beside_the_list_of_gpus(spied):
    cluster = spied("crossed8", vendors=True)
    flags = "-n4 --gpus-per-task=1 --cpu-bind=map_cpu:0,1,1,1"
    job = Judged(cluster, flags, "by-rank,torch,nic")
    foreign = cluster.gpu(4)
    for name, values, fault in [
        ("open", ["0,1,2,3,4,5,6,7"], "A TASK CAN OPEN A FOREIGN GPU"),
        ("LOCAL_RANK", "0000", "WRONG LOCAL_RANK"),
        ("GPU_REMAP_UUIDS", [foreign["uuid"]], "WRONG GPU_REMAP_UUIDS"),
        ("SLURM_STEP_GPUS", ["1,2,3,4"], "WRONG SLURM_STEP_GPUS"),
        ("UCX_NET_DEVICES", ["mlx5_9:1"], "NO SUCH NIC"),
        ("cpus", "10", "NOT THE NEAREST"),
        ("cuda", [foreign["pci"]], "THE REAL RUNTIME DISAGREES"),
    ]:
        assert fault in job.with_values(name, values), name
    job = Judged(cluster, flags, "per-task")
    assert job.with_values("cpus", "10") >= {"NOT THE NEAREST"}
    assert job.with_values("APPTAINERENV_CUDA_VISIBLE_DEVICES", "0") >= {"A TYPED ENV FILE LOSES THE GPU"}
    job.ours = job.ours.replace("TRUE_CPUS=0-1", "TRUE_CPUS=0")
    assert job.with_values("cpus", "1") >= {"A CPU OUTSIDE THE STEP"}


def test_a_variable_that_is_right_only_beside_another(spied):
    job = Judged(spied("mi300", constrain="no"), "-n1 --gpus=4", "repair", constrained=False)
    stacked = job.ours.replace(" role=", " CUDA_VISIBLE_DEVICES=0,1,2,3 role=")
    assert "A VARIABLE ON ITS OWN NAMES A FOREIGN GPU" in job.faults(stacked)
