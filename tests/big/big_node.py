"""A running big node that tests can talk to, and the launches that they try on it."""

import re
import shlex
import subprocess
from dataclasses import dataclass, replace

from cluster import AGENT, LAB, PLUGIN, Cluster, Result, installed
from daemons import Site, slurm_files
from machines import MACHINES

WAYS = {"plugin": "--gpu-remap={}", "exec": "--gpu-bind=none gpu-remap exec --remap {} --"}
REPORT = """#!/bin/bash
read -r _ POLICY _ </proc/self/numa_maps
POLICY=$POLICY exec task-report POLICY GPU_REMAP_DEVICE UCX_NET_DEVICES"""


def expand(text):
    ranges = ([int(end) for end in part.split("-")] for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(ends[0], ends[-1] + 1)}


@dataclass(frozen=True)
class Launch:
    """The flags of `salloc`, or None if `srun` makes its own job, and those of `srun`."""

    job: str | None
    step: str

    def without_c(self):
        def drop(flags):
            return re.sub(r"-c\d+|--exclusive|--exact", "", flags)

        return Launch(f"--exclusive {drop(self.job or self.step)}", drop(self.step))

    def following(self, remedy):
        """Each launch that the remedy names."""
        if "add --overcommit to srun" in remedy:
            yield replace(self, step=f"{self.step} --overcommit")
        if "no -c, and --exclusive only on sbatch or salloc" in remedy:
            yield self.without_c()
        if "no -c or --exact on srun" in remedy:
            yield replace(self, step=self.without_c().step)
        if found := re.search(r"add (--\S+) to the job", remedy):
            yield Launch(self.job and f"{self.job} {found[1]}", f"{self.step} {found[1] * (not self.job)}")


@dataclass
class Task:
    cpus: set[int]
    gpus: list[int]
    is_near: bool
    report: dict[str, str]


class BigNode(Cluster):
    def __init__(self, build, name):
        self.name, self.machine = name, MACHINES[name]
        self.node = self.machine.description()
        self.settings = {}
        words = [f"--machine={name}", f"--slurm={build.release}", f"--plugstack=required {PLUGIN}", "--root"]
        words += [f"--copy={one}" for one in installed(build, build.plugin)]
        agent = ["bash", "-c", rf"printf 'up\0'; {AGENT}"]
        self.lab = subprocess.Popen([LAB / "big-node", *words, "--", *agent], stdin=-1, stdout=-1)
        assert self.field() == "up"
        self.write("/usr/bin/report", REPORT)

    def close(self):
        self.lab.terminate()
        self.lab.communicate()

    def configure(self, **settings):
        """Restarts Slurm if the settings differ: `node` changes its description, and the rest are those of Site."""
        if settings == self.settings:
            return
        self.settings = dict(settings)
        node = self.node | settings.pop("node", {})
        site = Site(**{"constrain_cores": True, "plugstack": [f"required {PLUGIN}"]} | settings)
        for name, text in slurm_files(node, site).items():
            self.write(f"/etc/slurm/{name}", text, mode="644")
        self.run("restart-slurm", root=True)

    def launch(self, launch, *ways):
        """Runs the step once in each way, all in one job if it has one."""
        script = "".join(f"srun -Q -I60 {launch.step} {way} report 2>&1 || exit; echo ===\n" for way in ways)
        if launch.job is not None:
            script = f"salloc -Q -I60 {launch.job} bash -c {shlex.quote(script)}"
        return [Result(0, out, out) for out in self.run(script).out.split("===\n")[:-1]]

    def tasks(self, result):
        tasks = []
        for report, gpus in zip(result.reports, self.uses(result), strict=True):
            cpus = expand(report["cpus"])
            tasks.append(Task(cpus, gpus, self.machine.is_near(cpus, gpus), report))
        return tasks

    def cores(self, cpus):
        return {self.machine.cpus[cpu]._replace(thread=0) for cpu in cpus}
