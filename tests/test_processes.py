"""`show`'s table, and what `doctor` and the flag say of a wrong number of processes. Each remedy is followed."""

import json
import re

import pytest
from cluster import REPORTED
from products import TARGET, compile_c
from test_doctor import findings

any_release = pytest.mark.any_release


def flags_in(remedy):
    return re.search(r"srun (--.*?) \.\.\.", remedy)[1]


@any_release
def test_show_prints_one_table_for_each_node_in_order(lab):
    cluster = lab("crossed8", nodes=2)
    step = "srun -Q -N2 --ntasks-per-node=4 --gpus-per-task=1 --gpu-remap=by-rank,nic"
    real = cluster.run(f"{step} task-report UCX_NET_DEVICES")
    lines = cluster.run(f"{step} gpu-remap show").out.splitlines()
    assert max(map(len, lines)) <= 120 and len(lines) <= 16
    for node, first in {"n1": 0, "n2": 4}.items():
        start = lines.index(f"4 tasks on {node}") + 2
        for rank, row in enumerate(lines[start : start + 4], first):
            report, sees = real.reports[rank], cluster.uses(real)[rank]
            own = sees.pop(rank - first)
            expected = [rank, own, cluster.gpu(own)["pci"], ",".join(map(str, sees)), report["cpus"]]
            assert row.split()[:5] == list(map(str, expected)) and row.split()[6] == report["UCX_NET_DEVICES"]
    assert {json.loads(line)["node"] for line in cluster.run(f"{step} gpu-remap show --json").out.splitlines()} == {
        "n1",
        "n2",
    }
    tree = cluster.run("srun -n4 --gpus=2 --gpu-remap=per-task gpu-remap show --topology").out
    assert tree.count("NUMA 1") == 1 and "<- tasks 0,1" in tree and "<- tasks 2,3" in tree


@any_release
def test_each_problem_stands_once_and_without_the_plugin_its_remedy_uses_exec(lab):
    cluster = lab(plugin=None)
    cluster.leave_free([1, 2, 3, 7])
    job = REPORTED.removeprefix("-K")
    out = cluster.run(f"srun {job} gpu-remap show", check=False).out
    assert out.count("allocated but hidden") == 1 and "tasks 0-3: remedy: srun ... gpu-remap exec -- PROGRAM" in out
    (finding,) = findings(cluster, "", "-n4 --gpus-per-task=1")
    lines = re.findall(r"srun (--\S+) \.\.\. (gpu-remap exec .*? --) PROGRAM", finding["remedy"])
    assert len(lines) == 2 and "--gpu-remap" not in finding["remedy"]
    for flags, wrapper in lines:
        cluster.run(f"srun -n4 --gpus-per-task=1 {flags} {wrapper} gpu-remap doctor")


@any_release
def test_notes_on_no_gpu_and_far_tasks_leave_the_exit_status(lab):
    cluster = lab("crossed8", changes={"cores_per_socket": 1})
    for verb in ("doctor -- true", "show"):
        flag = re.search(
            r"asked for no GPU, though this node has 8; ask with (\S+)=N", cluster.run(f"srun gpu-remap {verb}").out
        )[1]
        assert "no GPU" not in cluster.run(f"srun {flag}=1 gpu-remap {verb}").out
        step = "srun -n2 --exclusive --gpus=8"
        out = cluster.run(f"{step} --cpu-bind=map_cpu:0 --gpu-remap=per-task gpu-remap {verb}").out
        (flag,) = re.findall(r"far from the GPU: use (\S+) and no --cpu-bind", out)
        assert "far" not in cluster.run(f"{step} {flag} gpu-remap {verb}").out


@any_release
@pytest.mark.thorough
def test_a_launcher_in_each_task_and_a_script_without_srun(lab):
    cluster = lab()
    for name in ("torchrun", "accelerate", "deepspeed", "mpirun"):
        cluster.write(f"/usr/bin/{name}", "#!/bin/sh")
    for program in ("torchrun --nproc-per-node=2 a.py", "accelerate launch a.py", "sh -c 'cd .; X=1 deepspeed a.py'"):
        (finding,) = findings(cluster, "", "-n2 --gpus=2", program)
        assert finding["check"] == "processes" and "4 workers on 2 GPUs" in finding["evidence"]
        header = re.search("give the job (.*?),", finding["remedy"])[1]
        assert "no finding" in cluster.sbatch(header, f"srun gpu-remap doctor -- {program}").out
        assert findings(cluster, "", f"-n2 --gpus=2 {flags_in(finding['remedy'])}", "true --launcher deepspeed") == []
    assert findings(cluster, "", "-n2 --gpus=4 --gpu-remap=per-task", "torchrun --nproc_per_node 2 a.py") == []
    assert "in the batch script" in findings(cluster, "", "-n2", "mpirun true")[0]["remedy"]

    job = "--ntasks-per-node=4 --gpus=4"
    out = cluster.sbatch(job, "WORLD_SIZE=4 RANK=0 gpu-remap doctor -- true").out
    assert "the job has 4 tasks, but its batch script starts the program only once" in out
    for script in (f"srun {flags_in(out)} gpu-remap doctor -- true", "gpu-remap doctor -- mpirun true"):
        assert "no finding" in cluster.sbatch(job, f"export WORLD_SIZE=4; {script}").out


@any_release
@pytest.mark.thorough
def test_ranks_the_address_and_a_pinned_device(lab):
    cluster = lab(nodes=2)
    step = "-N2 --ntasks-per-node=2 --gpus-per-node=2"
    right = "export RANK=$SLURM_PROCID WORLD_SIZE=4 MASTER_ADDR=n1 CUDA_VISIBLE_DEVICES=$SLURM_LOCALID"
    for outside, inside, evidence in [
        ("", right, None),
        ("export RANK=0 WORLD_SIZE=4", "", "several tasks have RANK=0"),
        ("", "export RANK=$SLURM_LOCALID WORLD_SIZE=4", "several tasks have RANK="),
        ("", "export RANK=$SLURM_NODEID", "several tasks have RANK="),
        ("export MASTER_ADDR=127.0.1.1", "", "loopback"),
        ("", "export MASTER_ADDR=localhost", "loopback"),
        ("", "export CUDA_VISIBLE_DEVICES=0", "the same for every task"),
    ]:
        cluster.write("/tmp/wrapper", f'#!/bin/sh\n{inside}\nexec "$@"')
        found = [
            one
            for one in findings(cluster, outside, f"{step} ./wrapper", "true")
            if one["check"] == "processes" or not evidence
        ]
        assert bool(found) == bool(evidence) and all(evidence in one["evidence"] for one in found), inside
        if found:
            assert findings(cluster, "", f"{step} {flags_in(found[0]['remedy'])}", "true") == []
    (finding,) = findings(cluster, "", "-n2 --gpus=2 --gpu-remap=per-task", "./wrapper")
    assert "the same for every task" in finding["evidence"]
    assert findings(cluster, "", "-n2 --gpus=1 --gpu-remap=per-task", "./wrapper") == []
    cluster.write("/tmp/wrapper", f"#!/bin/sh\n{right}")
    assert findings(cluster, "", step, "./wrapper") == []


@pytest.mark.thorough
def test_the_flag_warns_where_the_header_overrides_the_number_of_tasks(lab):
    cluster = lab(nodes=2)
    step = "srun --ntasks-per-node=4 --gpus-per-task=1 --gpu-remap=by-rank{} task-report"
    told = cluster.sbatch("-N2 --ntasks-per-node=1 --gres=gpu:4 -c2", step.format(""))
    (message,) = told.messages
    assert len(told.reports) == 2 and "runs 1 and not 4 tasks, which leaves GPUs idle" in message
    assert cluster.sbatch("-N2 --ntasks-per-node=1 --gres=gpu:4 -c2", step.format(",strict")).reports == []
    followed = re.search(r"give the job (\S+) too", message)[1]
    cured = cluster.sbatch(f"-N2 {followed} --gres=gpu:4 -c2", step.format(",strict"))
    assert len(cured.reports) == 8 and not cured.messages
    more = cluster.sbatch("-N2 --ntasks-per-node=4 --gres=gpu:4", "srun --ntasks-per-node 1 --gpu-remap task-report")
    assert len(more.messages) == (len(more.reports) != 2)


@any_release
def test_doctor_finds_libraries_as_the_systems_loader_does_and_runs_none(lab):
    source = '#include <unistd.h>\n__attribute__((constructor)) void run(void) { symlink("x", "/tmp/ran"); } int f(void) { return 0; }'
    library = compile_c(source, TARGET / "elf/libf.so", "-shared", "-fPIC")
    main = "int f(void); int main(void) { return f(); }"
    link = [f"-L{library.parent}", "-lf", "-Wl,-rpath,/opt:/opt/$LIB"]
    program = compile_c(main, TARGET / "elf/program", *link)
    audited = compile_c(main, TARGET / "elf/audited", *link, "-Wl,--audit,/opt/libf.so")
    cluster = lab(copy=[f"{program}:/opt/program", f"{audited}:/opt/audited", f"{library}:/srv/libf.so"])
    assert "needs libf.so" in findings(cluster, "", "--gpus=1", "/opt/program")[0]["evidence"]
    for directory in ("glibc-hwcaps/x86-64-v2", "lib/x86_64-linux-gnu", "."):
        cluster.run(f"find /opt -name libf.so -delete; install -D /srv/libf.so /opt/{directory}/libf.so", root=True)
        assert findings(cluster, "", "--gpus=1", "/opt/program") == []
    assert not findings(cluster, "", "--gpus=1", "/opt/audited")[0]["certain"]
    cluster.run("! test -L ran && /opt/program && test -L ran")


@any_release
def test_doctor_counts_workers_and_ranks_against_the_gpus_and_the_nodes(lab):
    cluster = lab(nodes=2)
    cluster.write("/usr/bin/torchrun", "#!/bin/sh")
    for step, flags, evidence in [
        ("-N1 -n1 --gres=gpu:2", "--standalone --nproc_per_node=4", "4 workers on 2 GPUs"),
        ("-N1 -n1 --gres=gpu:4", "--standalone", "1 worker on 4 GPUs"),
    ]:
        (finding,) = findings(cluster, "", step, f"torchrun {flags} train.py")
        assert evidence in finding["evidence"]
        followed = re.search(r"--nproc-per-node=\d+", finding["remedy"])[0]
        assert findings(cluster, "", step, f"torchrun --standalone {followed} train.py") == []
    found = findings(cluster, "", "-N2 --gpus-per-node=2", "torchrun --nproc-per-node=2 train.py")
    assert found and all("separate model" in finding["evidence"] for finding in found)
    followed = re.search(r"--gpu-remap\S*", found[0]["remedy"])[0]
    assert findings(cluster, "", f"-N2 --gpus-per-node=2 {followed}", "torchrun --nproc-per-node=2 train.py") == []
    assert findings(cluster, "", "-N2 --gpus-per-node=2", "torchrun --nnodes=2 --nproc-per-node=2 train.py") == []

    (finding,) = findings(cluster, "", "-N1 -n4 --gres=gpu:2 --gpu-remap=by-rank,torch", "true")
    more_gpus, fewer_tasks = re.findall(r"--\S+=\d", finding["remedy"])
    for flags in (f"-n4 {more_gpus}", f"--gres=gpu:2 {fewer_tasks}"):
        seen = cluster.uses(cluster.srun(f"-N1 {flags} --gpu-remap=by-rank,torch"))
        assert len({own[rank] for rank, own in enumerate(seen)}) == len(seen)


@any_release
def test_show_names_its_assumption_and_no_advice_is_false(lab):
    cluster = lab(constrain="no")
    out = " ".join(cluster.run("srun -n4 --gpus=4 gpu-remap show").out.split())
    assert "nothing has placed these tasks" in out and "Device 0 is GPU 0 in every task" in out
    assert "assumes" not in cluster.run("srun -n4 --gpus=4 --gpu-remap=per-task gpu-remap show").out
    out = cluster.run("salloc -Q -n4 --gpus=4 gpu-remap show", check=False).out
    assert "asked for no GPU" not in out and "start it with srun" in out
    (finding,) = findings(cluster, "", "--gpus=2 --gpu-remap env -u CUDA_VISIBLE_DEVICES", "true")
    assert finding["remedy"] == "do not unset CUDA_VISIBLE_DEVICES in the job's scripts or modules"
