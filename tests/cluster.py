"""A running lab that tests can talk to."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import runtimes
from judge import load_node, parse_reports
from products import PROJECT, TARGET, compile_c
from roots import headers

LAB = Path(__file__).with_name("lab")
PLUGIN = "/opt/lib/gpu_remap.so"
ENV_FILE = "/opt/share/gpu-remap/apptainer.env"
REPORTED = "-K --nodes=1 --ntasks=4 --gpus-per-task=1 --gpu-bind=none --cpus-per-task=8"
# Reads a user and a script, and answers with status, output and errors, each ended by a NUL.
AGENT = r"""
while IFS= read -r -d '' user && IFS= read -r -d '' script; do
  printf %s "$script" >/run/script
  timeout -k 2 900 setpriv --reuid="$user" --regid="$user" --clear-groups bash /run/script </dev/null >/run/out 2>/run/err
  printf '%d\0' $?
  for file in /run/out /run/err; do tr -d '\0' <$file; rm $file; printf '\0'; done
done
"""


def slow(*values):
    """A case of a test that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def listed(numbers):
    return ",".join(map(str, numbers))


def installed(build, library):
    env_file = PROJECT / "gres-mapper/src/runtime/apptainer.env"
    return f"{library}:{PLUGIN}", f"{env_file}:{ENV_FILE}", f"{build.command}:/usr/local/bin/gpu-remap"


def after_plugin(build, source, arguments=""):
    """The options of a Cluster in which the plugin with this C `source`, below tests/, runs before ours."""
    text = (LAB.parent / source).read_text()
    other = compile_c(text, TARGET / "other.so", "-shared", "-fPIC", f"-I{headers(build.release)}")
    ours = f"--plugstack=optional {PLUGIN} {arguments}"
    return {"plugstack": "required /opt/other.so", "more": [ours], "copy": [f"{other}:/opt/other.so"]}


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def reports(self):
        return parse_reports(self.out)

    @property
    def messages(self):
        """What gpu-remap said on the tasks' stderr."""
        return [line for line in self.err.splitlines() if "gpu-remap:" in line]


class Cluster:
    def __init__(self, build, node="reversed8", plugin="", changes=None, slurm_conf=(), copy=(), more=(), **options):
        """`plugin` is the plugin's arguments, or None for stock Slurm; `changes` alters the node's description."""
        self.node = load_node(node) | (changes or {})
        self.description = tempfile.NamedTemporaryFile("w", suffix=".json")  # noqa: SIM115
        json.dump(self.node, self.description)
        self.description.flush()
        library = build.faulty if plugin and re.search("panic=|private=|lift=", plugin) else build.plugin
        options = {"slurm": build.release, "node": self.description.name} | options
        if plugin is not None:
            options.setdefault("plugstack", f"optional {PLUGIN} {plugin}")
        words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
        words += [f"--copy={one}" for one in (*installed(build, library), *copy)]
        words += [f"--slurm-conf={line}" for line in slurm_conf]
        command = [sys.executable, LAB / "slurm-lab", "run", "--root", *words, *more, "--", "bash", "-c", AGENT]
        self.lab = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self):
        """Ends the lab. No test may leave a node unable to take jobs."""
        try:
            states = self.run("sinfo -hN -o '%T %E'").out.splitlines()
            assert states and all(
                state.startswith(("idle", "mixed", "allocated", "completing", "planned")) for state in states
            ), states
        finally:
            self.lab.communicate()
            self.description.close()

    def field(self):
        data = bytearray()
        while (byte := self.lab.stdout.read(1)) != b"\0":
            assert byte, "the lab ended"
            data += byte
        return data.decode(errors="replace")

    def run(self, script, root=False, check=True):
        self.lab.stdin.write(f"{0 if root else 2000}\0{script}\0".encode())
        self.lab.stdin.flush()
        result = Result(int(self.field()), self.field(), self.field())
        print(f"$ {script[:2000]}\n{result.out[:4000]}{result.err[:4000]}")
        assert not check or result.code == 0, result.err
        return result

    def write(self, path, text, mode="755"):
        self.run(
            f"mkdir -p $(dirname {path}); cat >{path} <<'END_OF_FILE'\n{text}\nEND_OF_FILE\nchmod {mode} {path}",
            root=True,
        )

    def leave_free(self, indices):
        self.run(f"leave-free {listed(indices)}")

    def srun(self, flags, variables="", check=True):
        return self.run(f"srun -Q {flags} task-report {variables}", check=check)

    def steps(self, job, steps):
        """Runs each of `steps`, which is flags and a program, at once in one job. A launch mostly waits."""
        lines = [f"id=$(salloc --no-shell --immediate=20 {job} 2>&1 | sed -n 's/.*Granted job allocation //p')"]
        for at, step in enumerate(steps):
            lines += [f"(srun -Q --jobid=$id --overlap {step} 2>err{at} || echo failed >>err{at}) >out{at} &"]
        lines += ["wait; scancel $id", *(f"cat out{at}; echo ===; cat err{at}; echo ===" for at in range(len(steps)))]
        parts = self.run("\n".join(lines)).out.split("===\n")
        assert not any(errors.endswith("failed\n") for errors in parts[1::2]), parts[1::2]
        return [Result(0, out, err) for out, err in zip(parts[::2], parts[1::2])]

    def sbatch(self, flags, script, check=True, before=""):
        """Runs a batch job to its end. `sbatch --wait` would poll only every few seconds."""
        self.write("/tmp/job", f"#!/bin/bash\n{script}")
        return self.run(
            f"{before}\nrm -f job.out job.err; id=$(sbatch --parsable --open-mode=append -o job.out -e job.err {flags} job) || exit\n"
            'while [[ -n $(squeue -h -j "$id") ]]; do sleep 0.05; done; cat job.out; cat job.err >&2',
            check=check,
        )

    def uses(self, result):
        """The GRES indices behind each task's devices, by the judge."""
        return [runtimes.uses(self.node, report) for report in result.reports]

    def can_open(self, result):
        return [runtimes.can_open(self.node, report) for report in result.reports]

    def gpu(self, index):
        return next(gpu for gpu in self.node["gpus"] if gpu["minor"] == self.node["slurm_minors"][index])
