"""A job's run, and one of its steps on one node beside the same step on stock Slurm."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from jobs import Job
from judge import Node, Report, parse_reports
from runtimes import can_open, numbers, sharing_tiles, uses


@dataclass
class Run:
    status: int
    output: str

    def said(self, text: str) -> bool:
        return any("gpu-remap:" in line and text in line for line in self.output.splitlines())

    def steps(self) -> dict[tuple[str, str], list[Report]]:
        """The reports by node and role."""
        found = defaultdict(list)
        for report in parse_reports(self.output):
            found[report["node"], report["role"]].append(report)
        return found

    def deaths(self) -> Counter[str]:
        """By node, the tasks that spy.c ended."""
        return Counter(re.findall(r"^died on (\S+)$", self.output, re.MULTILINE))


@dataclass
class Trial:
    """One way of running a job."""

    node: Node
    free: dict[str, list[int]]
    job: Job
    words: list[str]
    # "flag", "default", "exec", or "nobody" where the nodes lack the plugin
    by: str
    is_constrained: bool
    srun_has_plugin: bool = True

    @property
    def mode(self) -> str:
        return self.words[0]

    @property
    def is_turned_off(self) -> bool:
        return "no_gpu_env" in str(self.node["gres_conf"])

    @property
    def users_variables(self) -> dict[str, str]:
        """Those that the user exported and Slurm leaves alone."""
        leaves_cuda = re.search("no_gpu|amd_gpu", str(self.node["gres_conf"]))
        exported = self.job.variables.items()
        return {name: value for name, value in exported if name == "HIP_VISIBLE_DEVICES" or leaves_cuda}


class Step:
    """`stock` is empty if the step got other GPUs there. `died` counts its tasks that have no report."""

    def __init__(self, trial: Trial, reports: list[Report], stock: list[Report], died: int) -> None:
        self.trial, self.stock, self.died = trial, stock, died
        self.held = set(numbers(reports[0]["TRUE_GPUS"]))
        self.tasks = len(reports) + died
        shares_cards = trial.mode == "per-task" and self.tasks > len(self.held)
        self.reports = sharing_tiles(trial.node, reports, died) if shares_cards else reports
        self.got = [uses(trial.node, report) for report in self.reports]
        self.was = [uses(trial.node, report) for report in stock]
        self.binding = binding_of(trial, reports[0])

    def is_own(self, gpus: list[int]) -> bool:
        return bool(gpus) and set(gpus) <= self.held

    def reach(self, report: Report) -> list[int]:
        """Those of the step's GPUs that the task can open; a MIG instance needs its capability files too."""
        node = self.trial.node
        if "instances" in node["gpus"][0]:
            return [gpu for gpu in uses(node, without(report, "CUDA_VISIBLE_DEVICES")) if gpu in self.held]
        return [gpu for gpu in can_open(node, report) if gpu in self.held]

    def without_users_variables(self) -> Step:
        names = self.trial.users_variables
        reports, stock = ([without(report, *names) for report in side] for side in (self.reports, self.stock))
        return Step(self.trial, reports, stock, self.died)

    @property
    def has_users_choice(self) -> bool:
        """Whether a variable of the user's narrows its GPUs now, or did so with success on stock Slurm."""
        names = self.trial.users_variables
        if not names.keys() & self.reports[0].keys():
            return False
        bare = self.without_users_variables()
        is_kept = all(report[name] == value for report in self.reports for name, value in names.items())
        worked = self.was != bare.was and all(map(self.is_own, self.was))
        return (is_kept and self.got != bare.got) or (worked and not self.trial.is_turned_off)

    @property
    def has_own_count(self) -> bool:
        """Whether it asks for another number of GPUs for each task than the binding that it inherited gives."""
        # Before 25.11 Slurm drops a lone task's binding, and leaves it the variable of an outer step.
        is_stale = self.tasks == 1 and not self.binding
        return bool(self.stock) and self.binding != binding_of(self.trial, self.stock[0]) and not is_stale

    def own_count(self) -> Iterator[str]:
        asked = re.findall(r"gres/gpu[^=,]*=(\d+)", self.reports[0].get("SLURM_TRES_PER_TASK", ""))
        if [self.binding] != [f"per_task:{count}" for count in asked]:
            yield "THE BINDING CHANGED"


def binding_of(trial: Trial, report: Report) -> str:
    """Empty if the task's GPUs are not bound. A binding of GPUs does not apply to shards."""
    found = re.search(r"gres/(gpu|shard):(verbose,)?([^+]*)", report.get("SLURMD_TRES_BIND", ""))
    if not found or found[3] == "none" or (found[1] == "gpu" and re.search("shard[:=][0-9]", trial.job.command)):
        return ""
    return found[3] if found[1] == "gpu" else "shards"


def without(report: Report, *names: str) -> Report:
    return {name: value for name, value in report.items() if name not in names}
