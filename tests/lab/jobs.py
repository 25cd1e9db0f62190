"""Random jobs, as shell commands with @JOB@, @STEP@ and @MAP@ where the flag or `gpu-remap exec` may go.

Each step reports under a role: "first", "second" and "outer" are mapped, and "unmapped" is a later step or job that
opts out.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from random import Random

from judge import Node

SHAPES = ["srun", "srun", "job", "job", "job", "nested", "pair", "opt-out", "nested-opt-out", "submit"]


@dataclass
class Job:
    shape: str
    command: str
    # Variables that the user exports for the step.
    variables: dict[str, str]


def report(role: str) -> str:
    return f"{'@MAP@ ' * (role != 'unmapped')}/opt/job-report {role}"


def binding(chance: Random, gpus: int) -> str:
    def items(choices: list[str]) -> str:
        return ",".join(chance.choice(choices) + chance.choice(["", "", "", "*2"]) for _ in range(chance.randint(1, 4)))

    forms = ["none", "none", "none", "closest", f"single:{chance.randint(1, 3)}", f"per_task:{chance.randint(1, 2)}"]
    forms.append("map_gpu:" + items([str(index) for index in range(gpus)]))
    forms.append("mask_gpu:" + items([hex(mask) for mask in range(1, 1 << gpus)]))
    flag = chance.choice(["--gpu-bind=", "--gpu-bind=", "--tres-bind=gres/gpu:"])
    return shlex.quote(flag + chance.choice(["", "", "verbose,"]) + chance.choice(forms))


def shard_request(chance: Random, free: list[int]) -> str:
    nodes, least = len(free), min(free)
    asked = [f"--gres=shard:{chance.randint(1, 2 * least)}", f"--tres-per-task=gres/shard={chance.randint(1, 2)}"]
    bound = chance.choice(["", "", "", "--tres-bind=gres/shard:per_task:1", "--tres-bind=gres/shard:none"])
    return f"-N{nodes} -n{chance.randint(nodes, least * nodes)} {chance.choice(asked)} {bound}"


def request(chance: Random, free: list[int], kind: str) -> str:
    """Flags that ask for at most free[i] GPUs on node i. `kind` is a type with its colon, or empty."""
    nodes, least, total = len(free), min(free), sum(free)
    here, each = chance.choice([least, chance.randint(1, least)]), chance.randint(1, min(2, least))
    many = chance.choice([total, chance.randint(nodes, total)])
    loose = f"-n{chance.randint(nodes, total + 2)}"
    fitting = f"-n{chance.randint(nodes, sum(gpus // each for gpus in free))}"
    spare = f"-n{chance.randint(nodes, max(1, here // each) * nodes)}"
    ways = [
        f"{loose} --gpus={kind}{many}",
        f"{loose} --gres=gpu:{kind}{here}",
        f"{loose} --gpus-per-node={kind}{here}",
        f"{fitting} --gpus-per-task={kind}{each}",
        f"{fitting} --gpus-per-task={kind}{each}",
        f"{fitting} --tres-per-task={chance.choice(['', 'cpu=2,'])}gres/gpu{(':' + kind).rstrip(':')}={each}",
        f"{spare} --gres=gpu:{kind}{here} --gpus-per-task={kind}{each}",
        f"--gpus={kind}{many} --ntasks-per-gpu={chance.randint(1, 2)}",
        f"--gres=gpu:{kind}{here} --ntasks-per-gpu={chance.randint(1, 2)}",
        f"{loose} --sockets-per-node=1 --gpus-per-socket={kind}{each}",
    ]
    return f"-N{nodes} {chance.choice(ways)}"


def extras(chance: Random, gpus: int, for_step: bool) -> str:
    exports = ["NONE", "ALL", "PATH", "ALL,CUDA_DEVICE_ORDER=PCI_BUS_ID"]
    choices = [
        (0.45 if for_step else 0.25, binding(chance, gpus)),
        (0.15, "-m " + chance.choice(["cyclic", "block:cyclic", "block:block", "plane=2"])),
        (0.1, "--export=" + chance.choice(exports)),
    ]
    if for_step:
        cpus = chance.choice(["none", "cores", "cores", "map_cpu:0,1", "map_cpu:1,1,0", "mask_cpu:2,1,3"])
        choices += [(0.2, "--gres-flags=allow-task-sharing"), (0.15, "--exact"), (0.3, f"--cpu-bind={cpus}")]
    return " ".join(flag for odds, flag in choices if chance.random() < odds)


def users_variables(chance: Random, node: Node) -> dict[str, str]:
    names = ["CUDA_VISIBLE_DEVICES"] + ["HIP_VISIBLE_DEVICES"] * 2 * (node.get("vendor") == "amd")
    return {chance.choice(names): chance.choice(["0", "0", "1", "1,0", "7,6", ""])} if chance.random() < 0.25 else {}


def make_job(chance: Random, node: Node, free: dict[str, list[int]]) -> Job:
    """A job for the nodes of `free`, which has the free GPUs of each."""
    sizes = [len(gpus) for gpus in free.values()]
    by_shards = "shard" in node.get("more_gres", "") and chance.random() < 0.7
    kind = chance.choice(["a100:", "t4:"]) if "t4" in node.get("gres", "") and chance.random() < 0.3 else ""

    def flags(sizes: list[int], for_step: bool) -> str:
        asked = shard_request(chance, sizes) if by_shards else request(chance, sizes, kind)
        return f"{asked} {extras(chance, min(sizes), for_step)}"

    variables = users_variables(chance, node)
    assignments = "".join(f"{name}={value} " for name, value in variables.items())
    shape = chance.choice(SHAPES + ["het", "het-job"] * (len(free) > 1))
    # spy.c makes task 1 late, or ends it before it starts.
    mishap = chance.choice(["", "", "", "LATE", "DIES"]) if shape in ("srun", "job", "het", "het-job") else ""
    srun = f"{assignments}{f'SLURM_LAB_{mishap}=1 ' * bool(mishap)}timeout 20 srun -I3 @STEP@"
    if shape == "srun":
        return Job(shape, f"{srun} {flags(sizes, True)} {report('first')}", variables)
    if shape == "het":
        parts = [f"-w {name} {flags([len(gpus)], True)} {report('first')}" for name, gpus in free.items()]
        return Job(shape, f"{srun} {' : '.join(parts)}", variables)
    if shape == "het-job":
        job = " : ".join(
            f"-p $SLURM_PARTITION -w {name} {request(chance, [len(gpus)], kind)}" for name, gpus in free.items()
        )
        script = f"{srun} --het-group={chance.choice(['0', '1', '0,1'])} {report('first')}"
        return Job(shape, f"timeout 30 salloc -Q -I3 @JOB@ {job} bash -c {shlex.quote(script)}", variables)

    if chance.random() < 0.25:
        step = flags(sizes, True)
    else:
        step = f"-O -n{chance.randint(len(sizes), sum(sizes))} " * (chance.random() < 0.3)
        step += extras(chance, min(sizes), True)
    script = f"{srun} {step} {report('first')}"
    opting_out = f"SLURM_GPU_REMAP=off timeout 20 srun -I3 --overlap --gpu-remap=off {step} {report('unmapped')}"
    from_task = {
        "nested": script.replace("srun ", "srun --overlap "),
        "nested-opt-out": opting_out,
        "submit": f"SLURM_GPU_REMAP=off submit --gpu-remap=off --gpus=1 --wrap '{report('unmapped')}'",
    }
    if shape in from_task:
        in_task = shlex.quote(f"/opt/job-report outer; [ $SLURM_PROCID != 0 ] || {from_task[shape]}")
        script = f"{srun} @MAP@ bash -c {in_task}"
    elif shape == "pair":
        script = f"{script} & {srun} --overlap {flags(sizes, True)} {report('second')} && wait $!"
    elif shape == "opt-out":
        script = f"{assignments}{opting_out}"

    job = flags(sizes, False)
    if shape in from_task:
        job = re.sub("--export=[^ ]*", "", job)
    if chance.random() < 0.5:
        return Job(shape, f"batch @JOB@ {job} {shlex.quote(script)}", variables)
    job = re.sub("--export=[^ ]*", "", job)
    return Job(shape, f"timeout 30 salloc -Q -I3 @JOB@ {job} bash -c {shlex.quote(script)}", variables)
