"""Judges a whole job against the same job on stock Slurm: as its tasks start, and after what scripts do next.

A verdict in capitals breaks a promise. One that starts with "note:" does not, and is only counted.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from afterwards import containers, scripts, unsets_and_copies
from choices import is_as_in_mode, users_choice
from defaults import by_default
from judge import Report
from resources import confinement, cpus, local_ranks, names, nics
from runtimes import real_runtime_agrees
from trials import Run, Step, Trial

# What a mapping may export, or a container or runtime may read.
TELLING = re.compile("GPU_REMAP|ENV_|_VISIBLE_DEVICES|DEVICE_ORD|ZE_|RANK|WORLD_SIZE|MASTER_|UCX_|_IBA_HCA|open|render")


def judge(trial: Trial, stock: Run, run: Run) -> Iterator[str]:
    before, after = stock.steps(), run.steps()
    reports = [report for on_node in (*before.values(), *after.values()) for report in on_node]
    if not all(real_runtime_agrees(trial.node, report) for report in reports if report.keys() & {"hip", "cuda"}):
        yield "THE REAL RUNTIME DISAGREES"
    if trial.by == "exec" and run.said("does not start"):
        yield refusal(trial, stock, run)
        return
    if run.status:
        yield "FAILS"
        return
    if run.said("not remapped"):
        yield "NOT MAPPED"
    if tasks_by_role(before) != tasks_by_role(after):
        yield "OTHER TASKS STARTED"
        return
    if trial.by != "exec" and "WAS_AWAITED" in run.output and "WAS_AWAITED" not in stock.output:
        yield "A TASK WAITED FOR A LATE ONE"
    if "torch" in trial.words and trial.by != "nobody":
        for role in {role for _, role in after} - {"unmapped"}:
            yield from ranks([one for (_, own), on_node in after.items() if own == role for one in on_node], run)
    for (name, role), reports in after.items():
        twin = before.get((name, role), [])
        if len(twin) != len(reports) or twin[0]["TRUE_GPUS"] != reports[0]["TRUE_GPUS"]:
            twin = []
        step = Step(trial, reports, twin, run.deaths()[name])
        yield from confinement(step)
        if not step.held <= set(trial.free[name]):
            yield "THE LAB GAVE OTHER GPUS"
        elif trial.by == "default":
            yield from by_default(step, run, opts_out=role == "unmapped")
        elif role == "unmapped" or trial.by == "nobody":
            yield from unmapped(step)
        else:
            yield from mapped(step, run)


def tasks_by_role(steps: dict[tuple[str, str], list[Report]]) -> dict[str, list[int]]:
    """For each role, how many tasks started on each of its nodes."""
    counts = defaultdict(list)
    for (_, role), reports in steps.items():
        counts[role].append(len(reports))
    return {role: sorted(on_nodes) for role, on_nodes in counts.items()}


def refusal(trial: Trial, stock: Run, run: Run) -> str:
    """`exec` may stop a task only for a list that gave it no GPU on stock Slurm, or another job's."""
    steps = [Step(trial, reports, [], 0) for reports in stock.steps().values()]
    was_wrong = any(not step.is_own(gpus) for step in steps for gpus in step.got)
    names_a_list = run.said("names a GPU that is not the task's") or run.said("Slurm names GPUs")
    return "note: exec refuses a list that was wrong on stock Slurm" if was_wrong and names_a_list else "FAILS"


def ranks(reports: list[Report], run: Run) -> Iterator[str]:
    """Whether the tasks of one step, on all its nodes, would find each other."""
    on_node = Counter(report["node"] for report in reports) + run.deaths()
    if any(report.get("RANK") != report["task"] for report in reports):
        yield "WRONG RANKS"
        return
    for report in reports:
        if (report["WORLD_SIZE"], report["LOCAL_WORLD_SIZE"]) != (str(on_node.total()), str(on_node[report["node"]])):
            yield "WRONG SIZE"
    first = next(report for report in reports if report["RANK"] == "0")
    if {(one.get("MASTER_ADDR"), one["MASTER_PORT"]) for one in reports} != {(first["node"], first["MASTER_PORT"])}:
        yield "WRONG ADDRESS"


def unmapped(step: Step) -> Iterator[str]:
    """It has what it would have had, had nothing ever been mapped. PCI order may stay where it changes nothing."""

    def telling(report: Report) -> list[tuple[str, str]]:
        report = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} | report
        return sorted((name, value) for name, value in report.items() if TELLING.search(name))

    if any(name.startswith("GPU_REMAP") or "ENV_" in name for report in step.reports for name in report):
        yield "LEFTOVERS"
    if step.has_own_count:
        yield from step.own_count()
    elif step.stock and (list(map(telling, step.reports)), step.got) != (list(map(telling, step.stock)), step.was):
        yield "AN UNMAPPED STEP DIFFERS"


def mapped(step: Step, run: Run) -> Iterator[str]:
    trial = step.trial
    if any("HIP_VISIBLE_DEVICES" in report for report in step.reports) and not trial.job.variables:
        yield "HIP_VISIBLE_DEVICES ADDED"
    if set().union(*step.got) - step.held:
        yield "FOREIGN GPU"
        return
    for check in (cpus, nics, containers):
        yield from check(step)
    if not step.held:
        return
    if step.has_users_choice:
        yield from users_choice(step)
    elif not all(step.got):
        yield "NO GPU"
    else:
        yield from is_as_in_mode(step, run)
        for check in (names, local_ranks, scripts, unsets_and_copies):
            yield from check(step)
