"""Judges a step under `default=repair`: it is stock Slurm's, byte for byte, unless stock Slurm is wrong."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator

from judge import Report
from runtimes import can_open, numbers
from trials import Run, Step

SELECTORS = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"}
SLURMS_OWN = SELECTORS | {"SLURM_STEP_GPUS"}
# Their values differ between any two runs of a job. Only their presence is compared.
VARYING = re.compile(r"SLURMD?_.*(JOB_?ID|STEP_?ID|PORT|PID|_TIME|SLUID|PRIO_PROCESS).*|SRUN_DEBUG")
# srun's threads for the components of a heterogeneous step share one environment. Whether one component gets these
# variables of another is a race, also with no plugin (13 of 150 launches on 24.11, and 1 of 120 on 26.05).
RACING = re.compile(r"SLURM_(.*_(HET|PACK)_GROUP_\d+|DISTRIBUTION|DIST_PLANESIZE|CPUS_PER_TASK|NTASKS_PER_NODE)")
# The stock run opts out with this, and only there is a late task marked.
OF_THE_LAB = {"SLURM_GPU_REMAP", "WAS_AWAITED", "TRUE_CPUS"}


def environment(report: Report) -> dict[str, str]:
    entries = base64.b64decode(report["environment"]).decode().rstrip("\0").split("\0")
    pairs = (entry.split("=", 1) for entry in entries)
    return {name: "" if VARYING.fullmatch(name) else value for name, value in pairs if name not in OF_THE_LAB}


def by_default(step: Step, run: Run, opts_out: bool) -> Iterator[str]:
    """A step that opts out with `--gpu-remap=off` must keep stock Slurm's environment, even where that is wrong."""
    # Slurm does not write this variable in a batch script. It has the value of the task that submitted the job.
    inherited = {"SLURM_STEP_GPUS"} if opts_out and step.trial.job.shape == "submit" else set()
    if run.said(""):
        yield "A DEFAULT PRINTED SOMETHING"
    for stock, ours in zip(step.stock, step.reports, strict=False):
        if can_open(step.trial.node, stock) != can_open(step.trial.node, ours):
            yield "A DEFAULT CHANGED A BINDING"
        before, after = environment(stock), environment(ours)
        changed = {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)} - inherited
        if step.trial.job.shape.startswith("het"):
            changed = {name for name in changed if not RACING.fullmatch(name)}
        if changed - SLURMS_OWN:
            yield f"A DEFAULT CHANGED {' '.join(sorted(changed - SLURMS_OWN))}"
        elif opts_out:
            yield from ["AN UNMAPPED STEP DIFFERS"] * bool(changed)
        elif changed:
            yield from corrected(step, stock, after, changed)
        elif is_wrong(step, stock) and (step.trial.srun_has_plugin or not step.binding):
            yield "A DEFAULT LEFT WRONG NUMBERS"


def slurms_selectors(step: Step) -> set[str]:
    settings = str(step.trial.node["gres_conf"]) + str(step.trial.node.get("fake_gpus"))
    if "no_gpu_env" in settings:
        return set()
    if "amd_gpu_env" in settings:
        return {"ROCR_VISIBLE_DEVICES"}
    return {"CUDA_VISIBLE_DEVICES"} if re.search("nvidia_gpu_env|AutoDetect", settings) else SELECTORS


def may_be_positions(step: Step, named: list[int]) -> bool:
    """Under allow-task-sharing, Slurm gives a bound task positions in its step."""
    shares = "allow-task-sharing" in step.trial.job.command
    return shares and not step.trial.is_constrained and max(named) < len(step.held)


def is_wrong(step: Step, stock: Report) -> bool:
    """Whether the numbers that Slurm wrote certainly select other GPUs than the task should have."""
    lists = [stock.get(name) for name in slurms_selectors(step)]
    if not step.held or any(text and not text[0].isdigit() for text in lists):
        return False
    if step.trial.is_constrained:
        return not step.binding and any(text and numbers(text) != list(range(len(step.held))) for text in lists)
    if None in lists:
        return len(step.held) < len(step.trial.node["slurm_minors"])
    return any(not set(numbers(text or "")) <= step.held for text in lists)


def corrected(step: Step, stock: Report, after: dict[str, str], changed: set[str]) -> Iterator[str]:
    """A change is allowed only where stock Slurm is wrong, and must give what Slurm meant."""
    held, named = sorted(step.held), numbers(stock.get("SLURM_STEP_GPUS", ""))
    if step.binding and named and may_be_positions(step, named):
        meant = [held[position] for position in named]
    elif not step.binding and (is_wrong(step, stock) or not (named or step.trial.is_constrained)):
        meant = held
    else:
        yield "A DEFAULT CHANGED A TASK THAT WAS RIGHT"
        return
    right = list(range(len(held))) if step.trial.is_constrained else meant
    expected = dict.fromkeys(slurms_selectors(step), right) | {"SLURM_STEP_GPUS": meant}
    if changed - expected.keys() or any(numbers(after.get(name, "")) != gpus for name, gpus in expected.items()):
        yield "A DEFAULT WROTE WRONG NUMBERS"
    else:
        yield "note: the default corrected a task"
