"""What a task's script gets that goes on to narrow, unset or copy a variable, or to start a container."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import permutations

from judge import Report
from runtimes import in_container, pytorch_refuses, tiles, uses
from trials import Step, without

SELECTORS = {"amd": ["ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"], "intel": ["ZE_AFFINITY_MASK"]}
RANKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
# Both are the limit that comes with open peers: the task's own GPU is no longer number 0.
LIMIT = "note: with its peers openable, a script that sets device 0 itself gets the step's first GPU"
COPY_LIMIT = "note: with its peers openable, a script that copies ROCR_VISIBLE_DEVICES applies the list twice"


def selectors(step: Step) -> list[str]:
    return SELECTORS.get(step.trial.node.get("vendor", "nvidia"), ["CUDA_VISIBLE_DEVICES"])


def containers(step: Step) -> Iterator[str]:
    """A container has what the plain variables say when it starts, whatever a script or launcher has set."""
    node = step.trial.node

    def devices(report: Report) -> Sequence[object]:
        return tiles(node, report) if node.get("vendor") == "intel" else uses(node, report)

    for at, report in enumerate(step.reports):
        is_lifted = step.stock and len(step.reach(step.stock[at])) < len(step.reach(report))
        if report["passed"] == "FATAL":
            yield "NO CONTAINER STARTS"
        with_typed_file = in_container(report | {"passed": ""}, cleanenv=True)
        if (
            is_lifted
            and len(step.held) > 1 == len(set(devices(report)))
            and devices(with_typed_file) != devices(report)
        ):
            yield "A TYPED ENV FILE LOSES THE GPU"
        renumbered = {name: "7" for name in RANKS if name in report and "torch" in step.trial.words}
        narrowed = [{name: report[name].split(",")[-1]} for name in selectors(step) if name in report]
        for later in (report, *(report | change for change in [renumbered, *narrowed])):
            for cleanenv in (False, True):
                inside = in_container(later, cleanenv)
                if devices(inside) != devices(later):
                    yield "A CONTAINER GETS OTHER GPUS"
                if any(inside.get(name) != later[name] for name in renumbered):
                    yield "A CONTAINER GETS OTHER RANKS"


def scripts(step: Step) -> Iterator[str]:
    """Where tasks see as many GPUs as on stock Slurm, a script that picks one by local rank is no worse off."""
    if not step.was or list(map(len, step.got)) != list(map(len, step.was)) or not all(map(step.is_own, step.was)):
        return
    picks = [int(report["local"]) % len(gpus) for report, gpus in zip(step.reports, step.got, strict=True)]
    for name in selectors(step):

        def by_number(reports: list[Report], name: str = name) -> list[Report]:
            return [report | {name: str(pick)} for report, pick in zip(reports, picks, strict=True)]

        def from_list(reports: list[Report], name: str = name) -> list[Report]:
            lists = [report[name].split(",") for report in reports]
            return [one | {name: own[at % len(own)]} for one, own, at in zip(reports, lists, picks, strict=True)]

        is_lifted = step.binding and step.trial.mode != "repair"
        for fault in narrowed(step, by_number(step.stock), by_number(step.reports)):
            yield LIMIT if is_lifted and step.trial.is_constrained else fault
        if all(name in report for report in step.stock + step.reports):
            yield from narrowed(step, from_list(step.stock), from_list(step.reports))


def narrowed(step: Step, stock: list[Report], ours: list[Report]) -> Iterator[str]:
    was, got = ([uses(step.trial.node, report) for report in side] for side in (stock, ours))
    if not all(map(step.is_own, was)):
        return
    if any(map(pytorch_refuses, ours)) and not any(map(pytorch_refuses, stock)):
        yield "PYTORCH REFUSES A NARROWED LIST"
    if step.trial.mode == "repair" and step.got == step.was and got != was:
        yield "A NARROWED LIST GIVES OTHER GPUS"
    elif not all(map(step.is_own, got)) or len(set().union(*got)) < len(set().union(*was)) - step.died:
        yield "A NARROWED LIST GIVES FEWER GPUS"


def unsets_and_copies(step: Step) -> Iterator[str]:
    """A script unsets one of the GPU variables, or copies one into another."""
    node, names = step.trial.node, selectors(step)
    for report in step.reports:
        for name in names:
            later = without(report, name)
            # With no variable left, only the cgroup decides.
            if later.keys() & set(names) and not set(uses(node, later)) <= step.held:
                yield "A VARIABLE ON ITS OWN NAMES A FOREIGN GPU"

    copied = {"amd": [*names, "HIP_VISIBLE_DEVICES"]}.get(node.get("vendor", ""), [*names, "GPU_DEVICE_ORDINAL"])
    for stock, ours in zip(step.stock, step.reports, strict=False):
        changes = [(without(stock, name), without(ours, name)) for name in names]
        for source, target in permutations(copied, 2):
            if source in stock and source in ours:
                changes.append((stock | {target: stock[source]}, ours | {target: ours[source]}))
        for before, after in changes:
            was, got = uses(node, before), uses(node, after)
            if not step.is_own(was) or not after.keys() & set(names):
                continue
            if not set(got) <= step.held:
                yield "A SCRIPT GETS A FOREIGN GPU"
            elif step.trial.mode == "repair" and len(got) < len(was):
                yield "A SCRIPT LOSES A GPU"
            elif not got:
                is_copied = after.get("ROCR_VISIBLE_DEVICES", "none") in (
                    after.get(f"{name}_VISIBLE_DEVICES") for name in ("HIP", "CUDA")
                )
                yield COPY_LIMIT if is_copied else "A SCRIPT LOSES A GPU"
