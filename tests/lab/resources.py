"""Whether all else that a mapped task has is right: its cgroup, its GPUs' names, its local rank, its CPUs and its NICs."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from judge import Node, Report
from runtimes import can_open, numbers, uses
from trials import Step, without


def gpu_behind(node: Node, index: int) -> Node:
    """The description of the GPU or MIG instance with this GRES index."""
    if "instances" in node["gpus"][0]:
        found: list[Node] = [gpu | instance for gpu in node["gpus"] for instance in gpu["instances"]]
        return found[index]
    return next(gpu for gpu in list[Node](node["gpus"]) if gpu["minor"] == node["slurm_minors"][index])


def cpu_set(text: str) -> set[int]:
    ranges = [[int(end) for end in part.split("-")] for part in text.split(",") if part]
    return {cpu for ends in ranges for cpu in range(ends[0], ends[-1] + 1)}


def confinement(step: Step) -> Iterator[str]:
    node = step.trial.node
    for report in step.reports:
        is_mig = "instances" in node["gpus"][0]
        accessible = uses(node, without(report, "CUDA_VISIBLE_DEVICES")) if is_mig else can_open(node, report)
        if step.trial.is_constrained and not set(accessible) <= step.held:
            yield "A TASK CAN OPEN A FOREIGN GPU"


def names(step: Step) -> Iterator[str]:
    """The variables that describe a task's GPUs name those that it sees."""
    for report, got in zip(step.reports, step.got, strict=True):
        gpus = [gpu_behind(step.trial.node, index) for index in got]
        for name, fact in {"GPU_REMAP_UUIDS": "uuid", "GPU_REMAP_PCI_IDS": "pci"}.items():
            if name in report and report[name] != ",".join(gpu[fact] for gpu in gpus):
                yield f"WRONG {name}"
        if numbers(report.get("SLURM_STEP_GPUS", "")) != sorted(got):
            yield "WRONG SLURM_STEP_GPUS"


def local_ranks(step: Step) -> Iterator[str]:
    if not {"torch", "local-rank"} & set(step.trial.words):
        return
    node = step.trial.node
    for report, got in zip(step.reports, step.got, strict=True):
        # Where tasks are not placed and see the whole step, each picks by its local rank.
        by_rank = int(report["local"]) % len(got) if set(got) == step.held else 0
        own = report.get("GPU_REMAP_DEVICE", str(by_rank * node["gpus"][0].get("tiles", 1)))
        if report.get("LOCAL_RANK") != own:
            yield "WRONG LOCAL_RANK"


def cpus(step: Step) -> Iterator[str]:
    """Without a cpuset, Slurm itself may leave a task CPUs outside its step."""
    for at, report in enumerate(step.reports):
        allowed = cpu_set(report["TRUE_CPUS"]) | cpu_set(step.stock[at]["cpus"] if step.stock else "0-1")
        if not cpu_set(report["cpus"]) <= allowed:
            yield "A CPU OUTSIDE THE STEP"


def nics(step: Step) -> Iterator[str]:
    present = {nic["name"] for nic in step.trial.node.get("nics", []) if nic.get("up", True)}
    for report in step.reports:
        lists = [report.get(name, "") for name in ("UCX_NET_DEVICES", "MV2_IBA_HCA", "MVP_IBA_HCA")]
        named = {part for text in lists for part in text.replace(":", ",").split(",") if part and not part.isdigit()}
        if not named <= present:
            yield "NO SUCH NIC"


def distance(node: Node, report: Report, index: int) -> float:
    """The mean NUMA distance from a task's CPUs to a GPU. In the lab, CPU N is NUMA domain N."""
    table, own = node.get("distances", [[10, 20], [20, 10]]), cpu_set(report["cpus"])
    return float(sum(table[cpu][gpu_behind(node, index)["numa"]] for cpu in own) / len(own))


def nearness(step: Step, shares: list[list[int]]) -> Iterator[str]:
    """No two tasks would be nearer in sum if they exchanged a GPU. `shares` are the tasks' own GPUs."""
    node = step.trial.node
    held = [(report, gpu) for report, share in zip(step.reports, shares, strict=True) for gpu in share]
    for (one, its), (other, others) in combinations(held, 2):
        now = distance(node, one, its) + distance(node, other, others)
        if distance(node, one, others) + distance(node, other, its) < now:
            yield "NOT THE NEAREST"
