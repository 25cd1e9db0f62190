"""Whether each task of a step has the GPUs that its mode promises."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from resources import nearness
from runtimes import numbers, tiles
from trials import Run, Step


def is_as_in_mode(step: Step, run: Run) -> Iterator[str]:
    trial = step.trial
    if step.has_own_count:
        yield from step.own_count()
    if trial.mode == "repair":
        yield from repaired(step)
        return
    faults = list(placed(step, run))
    # The tasks may be left as under `repair` only by `auto`, or with a word on why.
    # `exec` lifts no binding, and has nothing to say where a task loses nothing by that.
    loses_nothing = not trial.is_constrained or step.tasks == 1
    is_explained = run.said("chooses among") or (trial.by == "exec" and (run.said("stays") or loses_nothing))
    if faults and (trial.mode == "auto" or is_explained) and not list(repaired(step)):
        faults = []
        if trial.mode == "auto" and trial.by != "exec" and re.match("map|mask|single", step.binding):
            faults = ["AUTO DID NOT PLACE"] * (step.tasks > 1 and trial.node.get("vendor") != "intel")
    yield from faults
    if trial.mode == "auto" and step.stock and not step.has_own_count:
        counts = [{len(gpus) for gpus in meant(step, at)} for at in range(len(step.stock))]
        if any(count and len(got) not in count for got, count in zip(step.got, counts, strict=True)):
            yield "AUTO CHANGED A COUNT"


def users_choice(step: Step) -> Iterator[str]:
    """It stays, and chooses among what `repair` gives."""
    names = step.trial.users_variables
    if any(report[name] != value for report in step.reports for name, value in names.items()):
        yield "USER'S CHOICE REPLACED"
    elif step.trial.is_turned_off:
        yield from ["USER'S CHOICE BROKEN"] * bool(step.was and step.got != step.was and not step.has_own_count)
    elif not step.was or step.got != step.was:
        yield from repaired(step.without_users_variables())


def meant(step: Step, at: int) -> list[list[int]]:
    """What its flags ask for, judged by the task on stock Slurm. Empty if Slurm does not show that."""
    stock, held = step.stock[at], sorted(step.held)
    reach = step.reach(stock)
    if not step.binding or len(reach) < len(held):
        return [reach]
    told = numbers(stock.get("SLURM_STEP_GPUS", ""))
    if len(told) == len(held):
        return [held]
    if "allow-task-sharing" not in step.trial.job.command:
        return [told]
    if step.binding == "closest":
        return []
    # From 24.05.2 Slurm tells such a task positions in the step, unless it names GPUs by UUID.
    by_position = [[held[position] for position in told]] if max(told) < len(held) else []
    return by_position + [gpus for gpus in (told, sorted(step.was[at])) if step.is_own(gpus)]


def repaired(step: Step) -> Iterator[str]:
    for at, (report, got) in enumerate(zip(step.reports, step.got, strict=True)):
        reach = step.reach(report)
        if (not step.binding or len(reach) < len(step.held)) and sorted(got) != reach:
            yield "NOT ALL THAT IT WAS GIVEN"
        if not step.stock or step.has_own_count:
            continue
        if reach != step.reach(step.stock[at]):
            yield "REPAIR LIFTED A BINDING"
        elif meant(step, at) and sorted(got) not in meant(step, at):
            yield "NOT WHAT SLURM MEANT"
        elif step.was[at] != got and sorted(step.was[at]) == sorted(got):
            yield "ORDER CHANGED"
    yield from fewer_in_use(step)


def fewer_in_use(step: Step) -> Iterator[str]:
    if not step.was or step.has_own_count or step.died:
        return
    # Where Slurm sets no variable, every task has seen all that it could open.
    before = [meant(step, at)[0] if meant(step, at) else [] for at in range(len(step.was))]
    if len(set().union(*step.got)) < len(set().union(*before)):
        yield "FEWER GPUS IN USE"


def placed(step: Step, run: Run) -> Iterator[str]:
    trial = step.trial
    if any(set(step.reach(report)) != step.held for report in step.reports):
        yield "BINDING NOT LIFTED"
    is_named = re.match("map|mask|shards", step.binding)
    if step.tasks == 1 and not is_named:
        yield from ["A LONE TASK LACKS A GPU"] * (set(step.got[0]) != step.held)
        return
    sees_all = all(got == step.got[0] and set(got) == step.held for got in step.got)
    mode = trial.mode if trial.mode != "auto" else "per-task" if step.binding else "by-rank"
    if mode == "by-rank" and not sees_all and step.tasks > 1:
        if not (step.binding and run.said("each task sees only its own")):
            yield "BY-RANK LISTS DIFFER"
        mode = "per-task"

    counts_tiles = trial.node["gpus"][0].get("tiles", 1)
    positions = [int(report.get("GPU_REMAP_DEVICE", 0)) // counts_tiles for report in step.reports]
    own = [got[at % len(got)] for got, at in zip(step.got, positions, strict=True)]
    if is_named:
        yield from as_named(step, own, mode)
        return
    load = Counter(own)
    spread = max(load.values()) - min(load.values())
    if len(load) < min(len(step.held), step.tasks) - step.died or spread > 1 + step.died:
        yield "UNBALANCED"
    if mode == "per-task":
        yield from shares(step)
        yield from nearness(step, step.got)
    elif step.tasks <= len(step.held):
        # With more tasks, the list must repeat every so many ranks.
        yield from nearness(step, [[gpu] for gpu in own])


def as_named(step: Step, own: list[int], mode: str) -> Iterator[str]:
    for at in range(len(step.stock)):
        has = [own[at]] if mode == "by-rank" else sorted(step.got[at])
        if not any(has == gpus or (mode == "by-rank" and own[at] in gpus) for gpus in meant(step, at)):
            yield "NOT THE GPUS THAT THE BINDING NAMES"


def shares(step: Step) -> Iterator[str]:
    node = step.trial.node
    units = [tiles(node, report) for report in step.reports] if node.get("vendor") == "intel" else step.got
    everything = [unit for own in units for unit in own]
    if step.tasks <= len(step.held) * node["gpus"][0].get("tiles", 1) * (step.trial.mode == "per-task") or (
        step.tasks <= len(step.held)
    ):
        yield from ["SHARED GPU"] * (len(everything) != len(set(everything)))
    counted = re.match(r"per_task:(\d+)|single", step.binding)
    each = int(counted[1] or 1) if counted else None
    if each and each * step.tasks <= len(step.held) and any(len(got) != each for got in step.got):
        yield "COUNT CHANGED"
    if not each and not step.died and not re.search("per-task=|per-gpu=", step.trial.job.command):
        yield from ["A GPU IDLES"] * (set().union(*step.got) != step.held)
