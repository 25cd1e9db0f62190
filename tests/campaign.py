"""`make differential`: random jobs on every lab node, judged against stock Slurm.

usage: campaign.py [JOBS [SEED [DIRECTORY]]]. JOBS are tried in each setting, and DIRECTORY keeps the lab's output.
"""

import itertools
import json
import subprocess
import sys
from collections import Counter, defaultdict

from cluster import LAB
from products import Build

# The last is a wrong value, which must act as repair.
WAYS = ["", "--default=repair", "--exec", "--default=auto,cpus"]
# Where srun has another plugstack.conf than the nodes.
UNEQUAL = [
    "--default=repair --login=",
    "--default=repair --login=default=audit",
    "--default=repair --login=none",
    "--bare-nodes",
]
# Release, cgroup version, ConstrainDevices and nodes for each job. Their number shares no factor with that of the ways.
SITES = [
    ("24.11", "v2", "yes", 1),
    ("26.05", "v2", "yes", 2),
    ("24.11", "v2", "no", 2),
    ("26.05", "v2", "yes", 1),
    ("24.11", "v1", "yes", 2),
    ("26.05", "v2", "no", 1),
    ("26.05", "v1", "yes", 1),
]
# Without ConstrainDevices, Slurm's numbers name other GPUs than it means on the other nodes, with or without us.
NUMBERED_RIGHT = {"crossed8", "mi300", "render4", "reversed8", "shards8", "silent4", "virtual8"}


def settings():
    nodes = sorted(path.stem for path in (LAB / "nodes").glob("*.json"))
    for (node, way), site in zip(itertools.product(nodes, WAYS), itertools.cycle(SITES)):
        release, cgroup, constrain, count = site
        # NVML makes Slurm name MIG instances by their indices. Only from 26.05 can fake_gpus.conf do the same.
        release = "26.05" if node == "mig6" else release
        topology = " --topology" * (release == "26.05" and count > 1)
        constrain = constrain if node in NUMBERED_RIGHT else "yes"
        yield release, f"--node={node} --cgroup={cgroup} --constrain={constrain} --nodes={count} {way}{topology}"
    for release, way in itertools.product(("24.11", "26.05"), WAYS):
        yield release, f"--node=crossed8 --constrain=no --nodes={1 + (release == '26.05')} {way}"
    for release, constrain in (("24.11", "yes"), ("26.05", "no")):
        for unequal in UNEQUAL:
            yield release, f"--node=reversed8 --nodes=2 --constrain={constrain} {unequal}"
    yield "24.11", "--node=crossed8 --cgroup=v1 --constrain=no"


def main(jobs="56", seed="1", directory=None):
    builds, totals = {release: Build(release) for release in ("24.11", "26.05")}, defaultdict(Counter)
    for number, (release, words) in enumerate(settings(), start=1000 * int(seed)):
        build = builds[release]
        words = f"{number} --jobs={jobs} --slurm={release} {words}"
        more = [f"--plugin={build.plugin}", f"--command={build.command}"] + [f"--log={directory}/{number}"] * bool(
            directory
        )
        run = subprocess.run(
            [LAB / "differential", *words.split(), *more], stdout=subprocess.PIPE, text=True, check=False
        )
        print(f"differential {words}\n{run.stdout}", flush=True)
        way = next((word for word in words.split() if word.startswith(("--default", "--exec", "--bare"))), "the flag")
        totals[way].update(json.loads(run.stdout.splitlines()[-1]))
    for way, total in totals.items():
        print(way, *(f"{count:6}  {name}" for name, count in total.most_common()), sep="\n")
    return any(name.isupper() for total in totals.values() for name in total)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
