"""`make recipes`: runs docs/recipes.md as it is printed, with the frameworks' real CPU builds."""

import re
import subprocess
from pathlib import Path

import pytest
import runtimes
from cluster import Cluster, listed
from judge import parse_reports
from products import PROJECT, Build
from roots import CACHE

HERE = Path(__file__).parent
# On each node, half of these are beside each CPU.
HELD = {"n1": [1, 2, 5, 7], "n2": [0, 3, 4, 6]}
# Other jobs hold some of the lab's cores, and it has little memory.
SITE = "--gres-flags=disable-binding"
USUAL_HEADERS = ["--ntasks-per-node=1 --cpus-per-task=16", "--ntasks-per-node=4 --cpus-per-task=4"]
# Stands in for a program, and reports how it was called.
STAND_IN = '#!/bin/bash\ncalled="${0##*/} $*"; called=${called// /_} task-report called RANK CUDA_MPS_PIPE_DIRECTORY'


@pytest.fixture(scope="session")
def frameworks(as_root):
    """PyPI's PyTorch for Linux is the CUDA build, so that one comes from conda-forge."""
    prefix = CACHE / "frameworks"
    if not (prefix / ".ready").exists():
        create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "python=3.12", "pip", "pytorch-cpu"]
        subprocess.run(create, check=True)
        subprocess.run([prefix / "bin/pip", "install", "-q", "lightning", "accelerate", "jax", "submitit"], check=True)
        (prefix / ".ready").touch()
    return prefix


def scatter(cluster):
    for node, held in HELD.items():
        cluster.run(f"leave-free {listed(held)} {node}")


def printed(title):
    page = (PROJECT / "docs/recipes.md").read_text()
    return re.search(rf"^## {title}\n\n```\w+\n(.*?)```", page, re.MULTILINE | re.DOTALL)[1]


def submit(cluster, script, before="", flags=""):
    """Runs a script of the page as it stands. The flags of `sbatch` beat its header."""
    first, rest = script.split("\n", 1)
    assert first == "#!/bin/bash" and rest.startswith("#SBATCH ")
    return cluster.sbatch(f"{SITE} {flags}", rest, before=before, check=False)


def with_stand_ins(lab, **options):
    cluster = lab("crossed8", nodes=2, vendors=True, programs=True, changes={"memory": 16384}, **options)
    scatter(cluster)
    for name in ("python", "torchrun", "ray", "vllm", "docker"):
        cluster.write(f"/usr/local/bin/{name}", STAND_IN)
    cluster.write("/tmp/solver", STAND_IN)
    return cluster


@pytest.mark.parametrize(
    ("title", "program", "tasks", "each"),
    [
        ("PyTorch", "on_torch", 8, 1),
        ("Lightning", "on_lightning", 8, 1),
        ("accelerate", "on_accelerate", 8, 1),
        ("torchrun", "on_torch", 8, 1),
        ("torchrun with exec", "on_torch", 8, 1),
        ("submitit", "on_submitit", 8, 1),
        ("JAX", "on_jax", 8, 1),
        ("JAX with shared GPUs", "on_jax", 16, 1),
        ("Several GPUs for each task", "on_jax", 4, 2),
    ],
)
def test_the_ranks_meet_and_each_has_its_own_gpus(lab, frameworks, title, program, tasks, each):
    copies = [f"{HERE / name}:/tmp/{name}" for name in ("devices.py", "on_torch.py")]
    cluster = lab("crossed8", nodes=2, bind=frameworks, copy=[*copies, f"{HERE / program}.py:/tmp/train.py"])
    scatter(cluster)
    setup = f"export PATH={frameworks}/bin:$PATH PYTHONPATH=/tmp OMP_NUM_THREADS=1\n"
    if title == "submitit":
        cluster.write("/tmp/recipe.py", printed(title))
        result = cluster.run(f"{setup} python train.py")
    elif title == "torchrun with exec":
        worker = re.search("write `(--no-python .*?)`", (PROJECT / "docs/recipes.md").read_text())[1]
        result = submit(cluster, printed("torchrun").replace("train.py", worker), setup)
    else:
        result = submit(cluster, printed(title), setup)
    reports = parse_reports("\n".join(line for line in result.out.splitlines() if line.startswith("task=")))
    assert sorted(int(report["rank"]) for report in reports) == list(range(tasks)) and not result.messages
    assert {report["size"] for report in reports} == {str(tasks)}
    assert "jax" in program or {report["total"] for report in reports} == {str(sum(range(tasks)))}

    for node, held in HELD.items():
        used = []
        for report in (report for report in reports if report["node"] == node):
            sees = runtimes.uses(cluster.node, report)
            used += [sees[int(device)] for device in report["devices"].split(",")]
            if title != "torchrun":
                assert len(report["cpus"]) == 1, "it has one of the lab's two CPUs"
                assert report["cpus"] == str(cluster.gpu(used[-1])["numa"])
        assert set(used) <= set(held) and len(set(used)) == 4
        assert {used.count(gpu) for gpu in used} == {tasks * each // 8}


def test_the_pytorch_line_works_for_a_single_task(lab, frameworks):
    cluster = lab(bind=frameworks, copy=[f"{HERE}/devices.py:/tmp/devices.py", f"{HERE}/on_torch.py:/tmp/train.py"])
    line = printed("PyTorch").splitlines()[-1].replace("--ntasks-per-node=4", "-n1 --gpus=1")
    (report,) = cluster.run(f"export PATH={frameworks}/bin:$PATH\n{line}").reports
    assert (report["rank"], report["size"], report["total"]) == ("0", "1", "0")


def test_the_users_own_flags_for_torchrun_win(lab, frameworks):
    cluster = lab(nodes=2, bind=frameworks)
    cluster.write(
        "/tmp/size.py",
        "import torch.distributed as d; d.init_process_group('gloo'); print(f'{d.get_world_size()} {d.get_rank()};')",
    )
    cluster.write("/tmp/alone", "#!/bin/bash\ntorchrun --standalone --nproc-per-node=2 size.py")
    # Both of the lab's nodes are on one host, so each needs a port of its own.
    own_port = "--master-port=$((29500 + RANK))"
    joined, apart = ["4 0", "4 1", "4 2", "4 3"], ["2 0", "2 0", "2 1", "2 1"]
    for flags, expected in [
        ("", joined),
        ("--standalone", apart),
        (f"--nnodes=1 {own_port}", apart),
        ("--rdzv-backend=c10d --rdzv-endpoint=localhost:0", apart),
        (
            "--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=n1:29400 --rdzv-id=1 --rdzv-conf=is_host=$((1 - RANK)) --local-addr=n1",
            joined,
        ),
        ("--nnodes=2 --node-rank=$((1 - RANK)) --master-addr=n2 --master-port=29411", joined),
        (None, apart),
    ]:
        program = "./alone" if flags is None else f"sh -c 'torchrun {flags} --nproc-per-node=2 size.py'"
        out = cluster.run(
            f"export PATH={frameworks}/bin:$PATH OMP_NUM_THREADS=1; timeout 100 srun -N2 --gpus-per-node=2 --gpu-remap=torch {program}"
        ).out
        assert sorted(re.findall(r"(\d \d);", out)) == expected, flags


def test_pytorch_finds_rank_0_where_switches_are_out_of_the_order_of_names(as_root, frameworks):
    copies = [f"{HERE}/devices.py:/tmp/devices.py", f"{HERE}/on_torch.py:/tmp/train.py"]
    cluster = Cluster(Build("26.05"), "crossed8", nodes=2, topology=True, bind=frameworks, copy=copies)
    try:
        scatter(cluster)
        result = submit(cluster, printed("PyTorch"), f"export PATH={frameworks}/bin:$PATH OMP_NUM_THREADS=1")
    finally:
        cluster.close()
    assert [report["node"] for report in result.reports] == ["n2"] * 4 + ["n1"] * 4 and not result.messages
    assert {(report["size"], report["total"]) for report in result.reports} == {("8", "28")}


@pytest.mark.parametrize("constrain", ["yes", "no"])
@pytest.mark.parametrize("title", ["A sweep with steps", "A sweep"])
def test_each_run_of_a_sweep_has_a_gpu_of_the_job_to_itself(lab, title, constrain):
    cluster = lab("crossed8", constrain=constrain, programs=True, changes={"memory": 16384})
    cluster.leave_free(HELD["n1"])
    # It fails if another run has its GPU at the same time.
    cluster.write(
        "/tmp/run",
        '#!/bin/bash\nlock=lock$SLURM_STEP_GPUS\nmkdir "$lock" && sleep 1 && rmdir "$lock" &&\n'
        "seed=$2 task-report seed LOCAL_RANK >report$2",
    )
    result = submit(cluster, f"{printed(title)}\ncat report*")
    assert sorted(int(report["seed"]) for report in result.reports) == list(range(1, 21))
    assert not result.messages and "LOCAL_RANK" not in result.out
    assert {tuple(gpus) for gpus in cluster.uses(result)} == {(gpu,) for gpu in HELD["n1"]}
    if "steps" not in title:
        for report, (gpu,) in zip(result.reports, cluster.uses(result)):
            assert report["cpus"] == str(cluster.gpu(gpu)["numa"])


def test_several_runs_or_ranks_on_each_gpu_have_its_daemon(lab):
    cluster = with_stand_ins(lab)
    cluster.write(
        "/tmp/run",
        "#!/bin/bash\nread -r _ status < <(cuda-devices 0)\nstatus=$status task-report status >report$$; sleep 1",
    )
    cluster.run("cp run solver", root=True)
    for script, runs, most in [
        (printed("A sweep").replace("--claim=1 --remap cpus", "--claim=2 --remap cpus,mps"), 20, 6),
        (printed("MPI with several ranks on each GPU"), 16, 2),
    ]:
        result = submit(cluster, f"{script}\ncat report*; rm report*")
        assert [report["status"] for report in result.reports] == ["mps=1"] * runs and not result.messages
        for node in {report["node"] for report in result.reports}:
            used = [gpu for (gpu,), one in zip(cluster.uses(result), result.reports) if one["node"] == node]
            assert set(used) == set(HELD[node]) and max(map(used.count, used)) <= most


def test_serving_a_trainer_beside_a_server_and_docker(lab):
    cluster = with_stand_ins(lab)
    served = submit(cluster, printed("Serving on several nodes"))
    assert sorted((one["node"], one["called"][:30]) for one in served.reports) == [
        ("n1", "ray_start_--head_--port=6379"),
        ("n1", "vllm_serve_MODEL_--distributed"),
        ("n2", "ray_start_--address=n1:6379_--"),
    ]
    assert cluster.uses(served) == [HELD[one["node"]] for one in served.reports] and "RANK" not in served.out

    docked = submit(cluster, printed("Docker"))
    uuids = ",".join(cluster.gpu(gpu)["uuid"] for gpu in cluster.uses(docked)[0])
    assert uuids.count(",") == 1 and docked.reports[0]["called"] == f'docker_run_--rm_--gpus_"device={uuids}"_IMAGE'

    cluster.write("/usr/local/bin/vllm", f"{STAND_IN}; touch up; exec sleep 60")
    cluster.write("/usr/local/bin/python", f"{STAND_IN}; until [[ -e up ]]; do sleep 0.1; done")
    both = submit(cluster, printed("A trainer and a server"))
    own = [gpus[int(one.get("RANK", 0))] for gpus, one in zip(cluster.uses(both), both.reports)]
    assert sorted(own) == HELD[both.reports[0]["node"]] and not both.messages


def test_under_either_usual_header_a_recipe_is_right_or_told_and_doctor_is_quiet_on_its_own(lab):
    cluster = with_stand_ins(lab)
    page = (PROJECT / "docs/recipes.md").read_text().split("## Not run")[0]
    titles = re.findall(r"^## (.*)\n\n```sh\n", page, re.MULTILINE)
    for title in (title for title in titles if "sweep" not in title and "trainer" not in title):
        right = submit(cluster, printed(title))
        assert right.reports and not right.messages, title
        for header in USUAL_HEADERS:
            other = submit(cluster, printed(title), flags=header)
            # Fewer tasks on each GPU are right too, as long as none idles.
            is_lighter = "=8 " in printed(title) and sorted(cluster.uses(other) * 2) == sorted(cluster.uses(right))
            is_right = is_lighter or sorted(cluster.uses(other)) == sorted(cluster.uses(right))
            assert is_right or "the #SBATCH lines override" in other.err, (title, header)
        doctored = re.sub(r"(--gpu-remap\S*) ", r"\1 gpu-remap doctor -- ", printed(title))
        said = submit(cluster, doctored).out
        assert "no finding" in said and "remedy" not in said, title


@pytest.mark.parametrize("header", USUAL_HEADERS)
def test_the_sweep_is_right_under_either_usual_header(lab, header):
    cluster = with_stand_ins(lab)
    cluster.write("/tmp/run", "#!/bin/bash\ntask-report >report$$; sleep 0.3")
    result = submit(cluster, f"{printed('A sweep')}\ncat report*; rm report*", flags=header)
    assert {gpu for (gpu,) in cluster.uses(result)} == set(HELD[result.reports[0]["node"]])
