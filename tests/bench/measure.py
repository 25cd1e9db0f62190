"""Runs inside the lab. Every comparison takes its variants in turn, in a new random order each round."""

import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

PLUGSTACK, HOOKS = Path("/etc/slurm/plugstack.conf"), Path("/tmp/hooks")
LOADED, TIMED = "optional /opt/lib/gpu_remap.so", "optional /opt/stopwatch.so"
WRAPPER = '#!/bin/bash\nexport CUDA_VISIBLE_DEVICES=$((SLURM_LOCALID % 8))\nexec "$@"\n'
WORDS = ("repair", "by-rank", "per-task", "per-task,cpus,nic")
MODES = {"not asked": "", **{mode: f"--gpu-remap={mode}" for mode in WORDS}}
chance = random.Random(1)
# The flags that put a step into the running job.
job = []


def allocate(gpus):
    granted = subprocess.check_output(
        ["salloc", "--no-shell", f"--gpus={gpus}", *["--exclusive"] * (gpus == 8)],
        stderr=subprocess.STDOUT,
        text=True,
        user=2000,
    )
    job[:] = [f"--jobid={re.search(r'allocation ([0-9]+)', granted)[1]}", f"--gpus={gpus}"]


def srun(plugstack, tasks, words):
    PLUGSTACK.write_text(plugstack)
    command = ["srun", *job, "--overcommit", f"-n{tasks}", "--gpu-bind=none", *words.split()]
    start = time.perf_counter()
    output = subprocess.run(
        command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, user=2000
    ).stdout
    taken = time.perf_counter() - start
    # A step's slurmstepd outlives its srun.
    while subprocess.run(["pgrep", "slurmstepd"], check=False, stdout=subprocess.DEVNULL).returncode == 0:
        time.sleep(0.002)
    return taken, output


def interleaved(rounds, variants, measure):
    samples = {name: [] for name in variants}
    for _ in range(rounds):
        for name in chance.sample(list(variants), len(variants)):
            samples[name].append(measure(variants[name]))
    return samples


def spread(values, digits=0):
    low, median, high = statistics.quantiles(values, n=4)
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def ratio(values, base):
    """The median of the rounds' ratios, and half its 95% interval by the bootstrap."""
    ratios = [value / stock for value, stock in zip(values, base, strict=True)]
    draws = sorted(statistics.median(chance.choices(ratios, k=len(ratios))) for _ in range(1000))
    return f"{statistics.median(ratios):.3f} ± {(draws[975] - draws[25]) / 2:.3f}"


def table(title, columns):
    print(f"{title}\n\n| | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name in next(iter(columns.values())):
        print(f"| {name} | {' | '.join(column[name] for column in columns.values())} |")
    print()


def compare_launches(variants, rounds_by_tasks):
    variants = {"stock Slurm": ("", "true")} | variants
    columns = {}
    for tasks, rounds in rounds_by_tasks.items():
        samples = interleaved(
            rounds, variants, lambda variant, tasks=tasks: 1000 * srun(variant[0], tasks, variant[1])[0]
        )
        stock = samples.pop("stock Slurm")
        columns[f"-n{tasks}"] = {"stock Slurm, ms": spread(stock, 1)} | {
            name: ratio(values, stock) for name, values in samples.items()
        }
    table("Launch time, as a multiple of stock Slurm's", columns)


def launch():
    variants = {name: (LOADED, f"{flag} true") for name, flag in MODES.items() if name != WORDS[-1]}
    variants |= {"`gpu-remap exec`": ("", "gpu-remap exec -- true"), "bash wrapper": ("", "/tmp/wrapper true")}
    compare_launches(variants, {1: 250, 8: 70, 48: 90})


def default():
    """Slurm is right on the whole node. On GPUs 1, 2, 3 and 7, the default has to change every task."""
    setting, rounds = (f"{LOADED} default=repair", "true"), {8: 500, 480: 100}
    compare_launches({"`default=repair`, where Slurm is right": setting}, rounds)
    subprocess.run("scancel -u user; sleep 1; leave-free 1,2,3,7", shell=True, check=True, user=2000)
    allocate(4)
    compare_launches({"`default=repair`, every task corrected": setting}, rounds)


def costliest():
    """The words that do most, alone and so over more rounds."""
    compare_launches({WORDS[-1]: (LOADED, f"{MODES[WORDS[-1]]} true")}, {1: 800, 8: 350, 48: 200})


def crowded():
    variants = {
        WORDS[-1]: (LOADED, f"{MODES[WORDS[-1]]} true"),
        "`gpu-remap exec`, per-task": ("", "gpu-remap exec --remap per-task -- true"),
        "bash wrapper": ("", "/tmp/wrapper true"),
    }
    compare_launches(variants, {480: 40})


def hook_costs(tasks, plugstack, flag):
    """Each hook's µs and page faults, for each task."""
    HOOKS.write_text("")
    srun(plugstack, tasks, f"{flag} true")
    times, faults = defaultdict(float), defaultdict(float)
    for hook, nanoseconds, count in map(str.split, HOOKS.read_text().splitlines()):
        times[hook.removeprefix("slurm_spank_")] += int(nanoseconds) / 1000 / tasks
        faults[hook.removeprefix("slurm_spank_")] += int(count) / tasks
    return times, faults


def hooks():
    variants = {name: (TIMED, flag) for name, flag in MODES.items()} | {
        "`default=repair`": (f"{TIMED} default=repair", ""),
        "ten `spank_setenv` in C": (f"{TIMED} floor", ""),
    }
    totals, faults, profile = {}, {}, {}
    for tasks, rounds in {1: 40, 8: 30, 48: 15, 480: 3}.items():
        samples = interleaved(rounds, variants, lambda variant, tasks=tasks: hook_costs(tasks, *variant))
        for part, result in enumerate((totals, faults)):
            result[f"-n{tasks}"] = {
                name: spread([sum(run[part].values()) for run in runs]) for name, runs in samples.items()
            }
        runs = [times for times, _ in samples["by-rank"]]
        profile[f"-n{tasks}"] = {hook: spread([times[hook] for times in runs]) for hook in runs[0]}
    table("CPU time in all hooks on the node, in µs for each task", totals)
    table("The same for by-rank, hook by hook", profile)
    table("Page faults in all hooks, for each task", faults)


def calls():
    def count(tasks, flag):
        trace = ["strace", "-f", "-o", "/tmp/trace", "-p", Path("/run/slurm/n1.pid").read_text().strip()]
        with subprocess.Popen(trace, stderr=subprocess.PIPE) as tracer:
            tracer.stderr.readline()
            srun(TIMED, tasks, f"{flag} true")
            tracer.terminate()
        inside, total = set(), 0
        for line in Path("/tmp/trace").read_text().splitlines():
            process = line.split()[0]
            if "/hook-" in line:
                (inside.add if "/hook-begins" in line else inside.discard)(process)
            elif process in inside and "resumed>" not in line and "CLOCK_THREAD_CPUTIME_ID" not in line:
                total += 1
        return str(total)

    table(
        "System calls in all hooks of a step",
        {f"-n{tasks}": {name: count(tasks, flag) for name, flag in MODES.items()} for tasks in (1, 8, 48)},
    )


def memory():
    Path("/tmp/resident").write_text("grep VmRSS /proc/$PPID/status\n")
    variants = {"stock Slurm": ("", "")} | {name: (LOADED, flag) for name, flag in MODES.items()}
    samples = interleaved(
        30, variants, lambda variant: int(srun(variant[0], 8, f"{variant[1]} sh /tmp/resident")[1].split()[1])
    )
    stock = statistics.median(samples.pop("stock Slurm"))
    table(
        "Memory that slurmstepd gains",
        {"KiB resident": {name: spread([value - stock for value in values]) for name, values in samples.items()}},
    )


def wrappers():
    print(srun("", 8, f"python3 {__file__} in_task")[1], end="")


def claims():
    print(srun("", 1, f"python3 {__file__} in_sweep")[1], end="")


def in_sweep():
    """200 runs wait while each GPU has one. Then one run after the other is ended."""

    def cpu_seconds():
        files = (file for run in runs for file in Path(f"/proc/{run.pid}/task").glob("*/schedstat"))
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9

    reading, writing = os.pipe()
    command = ["gpu-remap", "exec", "--claim=1", "--", "sh", "-c", "echo $$; exec sleep 600"]
    runs = [subprocess.Popen(command, stdout=writing) for _ in range(208)]
    with open(reading) as started:
        holders = [int(started.readline()) for _ in range(8)]
        time.sleep(3)
        before = cpu_seconds()
        time.sleep(10)
        share = (cpu_seconds() - before) / 10
        delays = []
        for _ in range(200):
            time.sleep(chance.uniform(0, 0.05))
            begin = time.perf_counter()
            os.kill(holders.pop(0), 9)
            holders.append(int(started.readline()))
            delays.append(1000 * (time.perf_counter() - begin))
    for run in runs:
        run.kill()
    figures = {
        "CPU time of all 200 waiting runs, in % of one CPU": f"{100 * share:.1f}",
        "ms from the end of a run to the start of the next": f"{spread(delays)}, at most {max(delays):.0f}",
    }
    table("A sweep with --claim=1", {"": figures})


def in_task():
    def start(words):
        begin = time.perf_counter()
        os.waitpid(os.posix_spawn(words[0], words, os.environ), 0)
        return (time.perf_counter() - begin) * 1e6

    if os.environ["SLURM_LOCALID"] == "0":
        time.sleep(1)
        variants = {"none": "", "`env`": "/usr/bin/env", "bash wrapper": "/tmp/wrapper"}
        variants |= {
            f"`gpu-remap exec`, {words}": f"/usr/bin/gpu-remap exec --remap {words} --"
            for words in ("off", "repair", "by-rank", "per-task", "per-task,nic")
        } | {"`gpu-remap exec --claim`": "/usr/bin/gpu-remap exec --claim --"}
        samples = interleaved(500, variants, lambda prefix: start([*prefix.split(), "/usr/bin/true"]))
        bare = statistics.median(samples.pop("none"))
        table(
            "Time added to the start of one task of 8",
            {"µs": {name: spread([value - bare for value in values]) for name, values in samples.items()}},
        )


if sys.argv[1:] not in (["in_task"], ["in_sweep"]):
    for path, text in {Path("/tmp/wrapper"): WRAPPER, HOOKS: ""}.items():
        path.write_text(text)
        path.chmod(0o777)
    allocate(8)
for part in sys.argv[1:] or [
    "launch",
    "costliest",
    "crowded",
    "hooks",
    "calls",
    "memory",
    "wrappers",
    "claims",
    "default",
]:
    globals()[part]()
