"""Work out which GRES indices a program would use, for every kind of device in the lab.

Like judge.py it shares no code with the product, and follows the vendors' documented rules alone.
"""

from __future__ import annotations

from judge import Node, Report, cuda_minors

# Slower models, which CUDA lists last unless CUDA_DEVICE_ORDER=PCI_BUS_ID.
SLOW_MODELS = ("Tesla T4",)


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]


def cuda(node: Node, report: Report) -> list[int]:
    if report.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        # The judge sorts by this key.
        gpus = [gpu | {"pci": (gpu.get("model") in SLOW_MODELS, gpu["pci"])} for gpu in node["gpus"]]
        node = node | {"gpus": gpus}
    return cuda_minors(node, report)


def pick(devices: list[Node], selection: str | None, skips_repeats: bool = False) -> list[Node]:
    """ROCm takes entries in order, and stops at the first that is invalid or, but for HIP, repeated."""
    if selection is None:
        return devices
    chosen: list[Node] = []
    for entry in selection.split(","):
        found = [gpu for at, gpu in enumerate(devices) if entry in (str(at), gpu["uuid"])]
        if not found or (found[0] in chosen and not skips_repeats):
            break
        if found[0] not in chosen:
            chosen.append(found[0])
    return chosen


def rocr(node: Node, report: Report) -> list[Node]:
    """ROCr filters the KFD nodes that it can open; HIP and OpenCL each index what is left."""
    present = [gpu for gpu in node["gpus"] if gpu["minor"] in numbers(report["render"])]
    return pick(present, report.get("ROCR_VISIBLE_DEVICES"))


def hip(node: Node, report: Report) -> list[int]:
    """HIP reads CUDA's variable only if its own is not set at all: an empty one hides every GPU."""
    selection = report.get("HIP_VISIBLE_DEVICES", report.get("CUDA_VISIBLE_DEVICES"))
    return [gpu["minor"] for gpu in pick(rocr(node, report), selection, skips_repeats=True)]


def real_runtime_agrees(node: Node, report: Report) -> bool:
    """For a report as its task wrote it, in a lab with the real HIP or the real CUDA."""
    if "hip" in report:
        return report["hip"] == ",".join(map(str, hip(node, report)))
    addresses = {gpu["minor"]: gpu["pci"] for gpu in node["gpus"]}
    return report["cuda"] == ",".join(addresses[minor] for minor in cuda(node, report))


def rocm(node: Node, report: Report) -> list[int]:
    opencl = [gpu["minor"] for gpu in pick(rocr(node, report), report.get("GPU_DEVICE_ORDINAL"))]
    return [minor for minor in hip(node, report) if minor in opencl]


def tiles(node: Node, report: Report) -> list[tuple[int, int]]:
    """Return the minor and the number of each tile that Level Zero uses. The mask filters and never reorders."""
    cards = sorted(
        (gpu for gpu in node["gpus"] if gpu["minor"] in numbers(report["render"])), key=lambda gpu: gpu["pci"]
    )
    present = [(at, card["minor"], tile) for at, card in enumerate(cards) for tile in range(card["tiles"])]
    mask = report.get("ZE_AFFINITY_MASK", "").split(",")
    if mask == [""]:
        return [(minor, tile) for _, minor, tile in present]
    if report.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE":
        return [(minor, tile) for at, minor, tile in present if f"{at}" in mask or f"{at}.{tile}" in mask]
    return [(minor, tile) for at, (_, minor, tile) in enumerate(present) if f"{at}" in mask]


def level_zero(node: Node, report: Report) -> list[int]:
    """A card counts only if the task has all its tiles, with those that `tiles_of_peers` gives to others."""
    own = tiles(node, report)
    peers = report.get("tiles_of_peers", "").split()
    count = {gpu["minor"]: gpu["tiles"] for gpu in node["gpus"]}
    return [
        minor
        for minor in dict.fromkeys(minor for minor, _ in own)
        if all((minor, tile) in own or f"{minor}.{tile}" in peers for tile in range(count[minor]))
    ]


def sharing_tiles(node: Node, reports: list[Report], died: int = 0) -> list[Report]:
    """For the tasks of one step on one node under `per-task`, which may share out a card if no tile is left idle."""
    if node.get("vendor") != "intel":
        return reports
    used = " ".join(f"{minor}.{tile}" for report in reports for minor, tile in tiles(node, report))
    if died:
        used = " ".join(f"{gpu['minor']}.{tile}" for gpu in node["gpus"] for tile in range(gpu["tiles"]))
    return [report | {"tiles_of_peers": used} for report in reports]


def mig(node: Node, report: Report) -> list[int]:
    """An instance is named by its UUID, and needs its GPU and both its capability files."""
    instances = [(gpu, instance) for gpu in node["gpus"] for instance in gpu["instances"]]
    usable = {
        instance["uuid"]: index
        for index, (gpu, instance) in enumerate(instances)
        if gpu["minor"] in numbers(report["open"]) and set(instance["caps"]) <= set(numbers(report["caps"]))
    }
    if "CUDA_VISIBLE_DEVICES" not in report:
        return list(usable.values())
    chosen = []
    for entry in report["CUDA_VISIBLE_DEVICES"].split(","):
        if entry not in usable:
            break
        chosen.append(usable[entry])
    return chosen


def uses(node: Node, report: Report) -> list[int]:
    """Return the GRES index behind each device of the task; -1 for one that Slurm does not manage."""
    if "instances" in node["gpus"][0]:
        return mig(node, report)
    minors = {"nvidia": cuda, "amd": rocm, "intel": level_zero}[node.get("vendor", "nvidia")](node, report)
    return [node["slurm_minors"].index(minor) if minor in node["slurm_minors"] else -1 for minor in minors]


def in_container(report: Report, cleanenv: bool) -> Report:
    """What Apptainer makes of a task's variables.

    Under --cleanenv it keeps those that its file has passed on. A prefixed copy beats the plain one either way,
    but the file beats the copies that are marked as gpu-remap's.
    """
    passed = report.get("passed", "").split(",")
    # The report's other facts have names in lower case.
    inside = {name: value for name, value in report.items() if name.islower() or name in passed or not cleanenv}
    marked = report.get("GPU_REMAP_COPIES", "").split(",")
    for prefix in ("SINGULARITYENV_", "APPTAINERENV_"):
        copies = {name.removeprefix(prefix): value for name, value in report.items() if name.startswith(prefix)}
        inside |= {name: value for name, value in copies.items() if name not in passed or value not in marked}
    return inside


def pytorch_refuses(report: Report) -> bool:
    """On ROCm it raises an error if HIP's list is longer than the one that it indexes."""
    hip, rocr = report.get("HIP_VISIBLE_DEVICES"), report.get("ROCR_VISIBLE_DEVICES")
    return hip is not None and rocr is not None and hip.count(",") > rocr.count(",")


def can_open(node: Node, report: Report) -> list[int]:
    """Return the GRES indices whose device file the kernel lets the task open."""
    minors = numbers(report["open" if node.get("vendor", "nvidia") == "nvidia" else "render"])
    return [index for index, minor in enumerate(node["slurm_minors"]) if minor in minors]
