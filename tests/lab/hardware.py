"""Makes /dev, /proc and /sys show the GPUs and NICs of a node description."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from filesystem import copy, link, mount, sh, write
from judge import Node
from roots import library

NVIDIA_MAJOR = 195
DRM_MAJOR = 226
# The drivers are given these when they load.
UVM_MAJOR = 507
CAPABILITY_MAJOR = 508
KFD_MAJOR = 509
KFD_SHIM = "/usr/lib/kfd-denial.so"
# By the start of a card's name. All others are "1: CA", as irdma is in RoCE mode.
NODE_TYPES = {"irdma": "4: RNIC", "rdmap": "7: unspecified"}
PCI_VENDORS = {"nvidia": "0x10de", "amd": "0x1002", "intel": "0x8086"}


def gpus_of(node: Node, *vendors: str) -> list[Node]:
    return [gpu for gpu in node["gpus"] if gpu.get("vendor", node.get("vendor", "nvidia")) in vendors]


def render_minors(node: Node, gpu: Node) -> list[int]:
    """The render nodes that come with a GPU. A card that can be partitioned has eight, used or not."""
    if gpu in gpus_of(node, "nvidia"):
        return [gpu["render"]] if "render" in gpu else []
    return list(range(gpu["minor"], gpu["minor"] + {None: 1, 0: 8}.get(gpu.get("partition"), 0)))


def make_dev(root: Path, node: Node) -> None:
    dev = root / "dev"
    mount(dev, "-t", "tmpfs", "-o", "mode=755", "dev")
    nodes = {"null": (1, 3), "zero": (1, 5), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
    for gpu in gpus_of(node, "nvidia"):
        nodes |= {"nvidiactl": (NVIDIA_MAJOR, 255), f"nvidia{gpu['minor']}": (NVIDIA_MAJOR, gpu["minor"])}
        nodes |= {"nvidia-uvm": (UVM_MAJOR, 0), "nvidia-uvm-tools": (UVM_MAJOR, 1)}
        for instance in gpu.get("instances", []):
            nodes |= {f"nvidia-caps/nvidia-cap{minor}": (CAPABILITY_MAJOR, minor) for minor in instance["caps"]}
    nodes |= {f"dri/renderD{minor}": (DRM_MAJOR, minor) for gpu in node["gpus"] for minor in render_minors(node, gpu)}
    if gpus_of(node, "amd"):
        nodes["kfd"] = (KFD_MAJOR, 0)
    # CUDA does not need an NVIDIA GPU's render node, so sites leave it to the group "render".
    for_a_group = [f"dri/renderD{gpu['render']}" for gpu in node["gpus"] if "render" in gpu]
    for name, number in nodes.items():
        (dev / name).parent.mkdir(exist_ok=True)
        os.mknod(dev / name, stat.S_IFCHR, os.makedev(*number))
        (dev / name).chmod(0o444 if name.startswith("nvidia-caps/") else 0o660 if name in for_a_group else 0o666)
    mount(dev / "pts", "-t", "devpts", "-o", "newinstance,ptmxmode=666", "devpts")
    mount(dev / "shm", "-t", "tmpfs", "shm")
    (dev / "ptmx").symlink_to("pts/ptmx")
    (dev / "fd").symlink_to("/proc/self/fd")
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        (dev / name).symlink_to(f"/proc/self/fd/{descriptor}")


def make_proc(root: Path, node: Node) -> None:
    mount(root / "proc", "-t", "proc", "proc")
    mount(root / "proc/driver", "-t", "tmpfs", "-o", "mode=755", "driver")
    make_driver_files(root / "proc/driver", node)


def make_driver_files(directory: Path, node: Node) -> None:
    for gpu in gpus_of(node, "nvidia"):
        fields = [
            f"Model: \t\t {gpu.get('model', node['model'])}",
            "IRQ:   \t\t 100",
            f"GPU UUID: \t {gpu['uuid']}",
            "Video BIOS: \t 94.02.5c.00.02",
            "Bus Type: \t PCIe",
            "DMA Size: \t 47 bits",
            "DMA Mask: \t 0x7fffffffffff",
            f"Bus Location: \t {gpu['pci']}",
            f"Device Minor: \t {gpu['minor']}",
            "GPU Excluded:\t No",
        ]
        write(directory / "nvidia/gpus" / gpu["pci"] / "information", "\n".join(fields) + "\n")


def cpus_of(domain: int) -> list[int]:
    """The machine may have only two CPUs, so NUMA domain N is CPU N, and the later domains have none."""
    return [domain] if domain < 2 else []


def make_pci_device(sysfs: Path, device: Node, vendor: str, pci_class: str) -> Path:
    directory = sysfs.joinpath("devices", *device["upstream"], device["pci"])
    cpus = device.get("cpus", cpus_of(device["numa"]))
    mask = sum(1 << cpu for cpu in cpus)
    facts = {"vendor": vendor, "class": pci_class, "numa_node": device["numa"]}
    facts["local_cpulist"] = ",".join(map(str, cpus))
    words = reversed(range(0, max(cpus, default=0) + 1, 32))
    facts["local_cpus"] = ",".join(f"{mask >> at & 0xFFFFFFFF:08x}" for at in words)
    for name, value in facts.items():
        write(directory / name, f"{value}\n")
    # NVIDIA's libraries look for their GPUs here. The header has the vendor at byte 0, and the class at byte 9.
    header = int(vendor, 16).to_bytes(2, "little") + bytes(7) + int(pci_class, 16).to_bytes(3, "little")
    (directory / "config").write_bytes(header.ljust(256, b"\0"))
    link(sysfs / "bus/pci/devices" / device["pci"], directory)
    return directory


def make_gpus(sysfs: Path, node: Node) -> None:
    for vendor, number in PCI_VENDORS.items():
        for gpu in gpus_of(node, vendor):
            if gpu.get("partition", 0) > 0:
                continue
            pci = make_pci_device(sysfs, gpu, number, "0x030200" if vendor == "nvidia" else "0x038000")
            if vendor == "nvidia":
                # Only AutoDetect=nvidia reads this. It would spread one CPU over both of Slurm's sockets, and refuse that.
                write(sysfs / "bus/pci/drivers/nvidia" / gpu["pci"] / "local_cpulist", "0-1\n")
            for at, minor in enumerate(render_minors(node, gpu)):
                device = sysfs / f"devices/platform/amdgpu_xcp_{minor - 129}" if at else pci
                render = device / "drm" / f"renderD{minor}"
                link(render / "device", device)
                link(sysfs / "class/drm" / render.name, render)
            for tile in range(gpu.get("tiles", 0)):
                (pci / f"tile{tile}").mkdir()


def make_kfd(sysfs: Path, node: Node) -> None:
    """The CPUs' nodes come first, then the GPUs' in the order of the description."""
    if not gpus_of(node, "amd"):
        return
    entries = [{"cpu_cores_count": 16, "simd_count": 0, "location_id": 0, "drm_render_minor": 0} for _ in range(2)]
    for gpu in gpus_of(node, "amd"):
        domain, bus, device, function = (int(part, 16) for part in gpu["pci"].replace(".", ":").split(":"))
        # A partition's number stands where the function belongs.
        place = {"location_id": bus << 8 | device << 3 | function | gpu.get("partition", 0), "domain": domain}
        identity = {"drm_render_minor": gpu["minor"], "unique_id": int(gpu["uuid"].removeprefix("GPU-"), 16)}
        entries.append({"cpu_cores_count": 0, "simd_count": 440, "vendor_id": 0x1002} | place | identity)
    for number, entry in enumerate(entries):
        text = "".join(f"{key} {value}\n" for key, value in entry.items())
        write(sysfs / f"class/kfd/kfd/topology/nodes/{number}/properties", text)


def hide_denied_kfd_nodes(root: Path, node: Node) -> None:
    for number, gpu in enumerate(gpus_of(node, "amd"), start=2):
        link(root / f"run/kfd/{number}/properties", root / f"dev/dri/renderD{gpu['minor']}")
    if gpus_of(node, "amd"):
        copy(library("amd/kfd-denial.c"), root / KFD_SHIM.lstrip("/"))
        preload(root, KFD_SHIM)


def preload(root: Path, library: str) -> None:
    with (root / "etc/ld.so.preload").open("a") as file:
        print(library, file=file)


def make_network_cards(sysfs: Path, node: Node) -> None:
    for number, nic in enumerate(node.get("nics", [])):
        pci = make_pci_device(sysfs, nic, "0x15b3", "0x020700")
        card = pci / "infiniband" / nic["name"]
        up = nic.get("up", True)
        write(card / "ports/1/state", "4: ACTIVE\n" if up else "1: DOWN\n")
        write(card / "ports/1/phys_state", "5: LinkUp\n" if up else "3: Disabled\n")
        write(card / "ports/1/link_layer", nic.get("link_layer", "InfiniBand") + "\n")
        write(card / "ports/1/rate", nic.get("rate", "200 Gb/sec (4X HDR)") + "\n")
        write(card / "ports/1/gids/0", f"{nic.get('subnet', 'fe80:0000:0000:0000')}:0c42:a103:0000:{number:04x}\n")
        write(card / "node_type", nic.get("node_type", NODE_TYPES.get(nic["name"][:5], "1: CA")) + "\n")
        link(card / "device", pci)
        if "physfn" in nic:
            link(pci / "physfn", pci.with_name(nic["physfn"]))
        link(sysfs / "class/infiniband" / nic["name"], card)
        (pci / f"net/ib{number}").mkdir(parents=True)
        if "address" in nic:
            sh("ip", "link", "add", f"ib{number}", "type", "veth", "peer", "name", f"switch{number}")
            sh("ip", "address", "add", nic["address"], "dev", f"ib{number}")


def make_slingshot_cards(sysfs: Path, node: Node) -> None:
    for number, nic in enumerate(node.get("slingshot", [])):
        pci = make_pci_device(sysfs, nic, "0x17db", "0x020000")
        card = pci / f"cxi/cxi{number}"
        link(card / "device", pci)
        link(sysfs / "class/cxi" / card.name, card)
        state = {"operstate": nic.get("operstate", "up"), "carrier": nic.get("carrier", 1), "speed": 200000}
        for name, value in state.items():
            write(pci / f"net/hsn{number}/{name}", f"{value}\n")


def make_cpus(directory: Path) -> None:
    """Two sockets of one core, whatever the machine has, so that tests bind alike everywhere."""
    os.sched_setaffinity(0, {0, 1})
    for name in ("online", "possible", "present"):
        write(directory / name, "0-1\n")
    for cpu in (0, 1):
        facts = {"physical_package_id": cpu, "core_id": 0}
        for group in ("thread_siblings", "core_siblings", "core_cpus", "package_cpus"):
            facts |= {group: 1 << cpu, f"{group}_list": cpu}
        for name, value in facts.items():
            write(directory / f"cpu{cpu}/topology/{name}", f"{value}\n")


def make_sys(root: Path, node: Node) -> None:
    sysfs = root / "sys"
    mount(sysfs, "-t", "tmpfs", "-o", "mode=755", "sys")
    make_cpus(sysfs / "devices/system/cpu")
    for domain, row in enumerate(node.get("distances", [])):
        write(sysfs / f"devices/system/node/node{domain}/cpulist", ",".join(map(str, cpus_of(domain))) + "\n")
        write(sysfs / f"devices/system/node/node{domain}/distance", " ".join(map(str, row)) + "\n")
    make_gpus(sysfs, node)
    make_kfd(sysfs, node)
    make_network_cards(sysfs, node)
    make_slingshot_cards(sysfs, node)
