"""`make test-gpu`: checks our model against this machine's GPU driver and runtime. It needs no Slurm."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

SELECTORS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
FILES = {
    "nvidia": ("/proc/driver/nvidia/gpus", "*/information"),
    "amd": ("/sys/class/kfd/kfd/topology/nodes", "*/properties"),
    "intel": ("/sys/class/drm", "renderD*/device/vendor"),
}
COMMAND = sys.argv[1]


def ask(verb: str, variables: dict[str, str]) -> Any:
    """Runs the command as on a workstation, with none of the caller's selection."""
    kept = {name: value for name, value in os.environ.items() if name not in SELECTORS and "SLURM" not in name}
    run = subprocess.run([COMMAND, *verb.split()], env=kept | variables, capture_output=True, text=True, check=False)
    if not run.stdout:
        sys.exit(run.stderr.strip())
    return json.loads(run.stdout)


def forms(vendor: str, count: int, uuid: str | None) -> list[dict[str, str]]:
    """Each way in which people and programs write the vendor's variables."""
    backwards = ",".join(str(at) for at in reversed(range(count)))
    lists = ["", "0", f"{count - 1}", backwards, f"{count}", f"0,{count}", f"{count},0"]
    if vendor == "intel":
        return [
            {"ZE_FLAT_DEVICE_HIERARCHY": hierarchy, "ZE_AFFINITY_MASK": mask}
            for hierarchy in ("FLAT", "COMPOSITE")
            for mask in lists + ["0.0"] * (hierarchy == "COMPOSITE")
        ]
    lists += ["-1", "NoDevFiles", "0,0", "0,", " 0", f"0,-1,{count - 1}", *([uuid, uuid[:12]] if uuid else [])]
    if vendor == "nvidia":
        return [{"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": one} for one in lists]
    stacked = [
        {"ROCR_VISIBLE_DEVICES": backwards, name: one}
        for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
        for one in ("", "0", f"{count}")
    ]
    both = {"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": f"{count}"}
    return [{"ROCR_VISIBLE_DEVICES": one} for one in lists] + stacked + [both]


def report(fine: bool, text: str) -> bool:
    print(f"{'ok  ' if fine else 'FAIL'} {text}")
    return fine


def time_files(vendor: str) -> None:
    folder, pattern = FILES[vendor]
    for path in sorted(Path(folder).glob(pattern)):
        times = []
        for _ in range(20):
            start = time.perf_counter()
            path.read_bytes()
            times.append((time.perf_counter() - start) * 1e6)
        print(f"     {path}: first read {times[0]:.0f} us, then {statistics.median(times[1:]):.0f} us")


def agrees_with_nvidia_smi(rows: list[Any]) -> bool:
    query = ["nvidia-smi", "--query-gpu=pci.bus_id,uuid", "--format=csv,noheader"]
    lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout.lower().splitlines()
    uuids = {line.split(", ")[0][-12:]: line.split(", ")[1] for line in lines}
    fits = all(row["pci"][-12:] in uuids and (row["uuid"] or "").lower() in uuids[row["pci"][-12:]] for row in rows)
    return report(fits and len(rows) == len(uuids), "the driver's files name the same GPUs as nvidia-smi")


def runtime_agrees(variables: dict[str, str]) -> bool:
    runtime = ask("show --runtime --json", variables)["runtime"]
    setting = " ".join(f"{name}='{value}'" for name, value in variables.items()) or "no variable"
    # Level Zero does not start where its mask leaves no device.
    is_empty = runtime["name"] == "Level Zero" and runtime["error"] and variables and not runtime["predicted"]
    seen = runtime["error"] or f"{runtime['name']} lists {runtime['devices']}"
    fine = bool(runtime["agrees"] or is_empty)
    return report(fine, f"{setting}: {seen}" + ("" if fine else f"; predicted {runtime['predicted']}"))


def main() -> int:
    # The runtime would wake the GPUs, so their files are timed first.
    for vendor in FILES:
        time_files(vendor)
    rows = ask("show --json", {})["gpus"]
    if not rows:
        sys.exit("this needs a machine with an NVIDIA, AMD or Intel GPU that it may open")
    runtime = ask("show --runtime --json", {})["runtime"]
    vendor = {"CUDA": "nvidia", "HIP": "amd", "Level Zero": "intel"}[runtime["name"]]
    results = [runtime_agrees({})]
    if runtime["error"]:
        return 1
    if vendor == "nvidia" and shutil.which("nvidia-smi"):
        results.append(agrees_with_nvidia_smi(rows))
    results += [runtime_agrees(variables) for variables in forms(vendor, len(rows), rows[-1]["uuid"])]
    print(f"{sum(results)} of {len(results)} checks agree")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
