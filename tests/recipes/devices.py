"""Fakes the one thing that a CPU build lacks, the number of devices, and reports what a rank would have used."""

import os
import subprocess


def count():
    return len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))


def report(rank, size, devices, total=""):
    assert all(0 <= device < count() for device in devices), "invalid device ordinal"
    facts = {"rank": rank, "size": size, "devices": ",".join(map(str, devices)), "total": total}
    subprocess.run(
        ["task-report", *facts], env=os.environ | {name: str(one) for name, one in facts.items()}, check=True
    )
