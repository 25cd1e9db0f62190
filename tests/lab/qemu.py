"""Makes QEMU emulate a machine's CPUs, so that Linux, hwloc and slurmd find them for themselves."""

from __future__ import annotations

import itertools
import struct
import subprocess
import tempfile
from pathlib import Path

from filesystem import sh_quietly
from machines import Cpu, Machine
from roots import CACHE

MEMORY_MIB = 3072
# In the order of their dependencies.
MODULES = [
    *("virtio_ring", "virtio", "virtio_pci_modern_dev", "virtio_pci_legacy_dev", "virtio_pci"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p", "overlay"),
]
KERNEL_OPTIONS = (
    "console=ttyS0 quiet panic=-1 mitigations=off nokaslr norandmaps tsc=reliable no_timer_check nowatchdog "
    "cryptomgr.notests numa_balancing=disable cgroup_no_v1=all init_on_alloc=0"
)


def kernel() -> Path:
    """Return the directory with Debian's kernel and a static busybox, unpacked on first use and not installed."""
    directory = CACHE / "kernel"
    if not (directory / ".ready").exists():
        depends = subprocess.check_output(["apt-cache", "depends", "linux-image-amd64"], text=True).split()
        with tempfile.TemporaryDirectory() as downloads:
            download = ["apt-get", "download", "busybox-static", depends[depends.index("Depends:") + 1]]
            sh_quietly("env", "-C", downloads, *download)
            for package in Path(downloads).iterdir():
                sh_quietly("dpkg-deb", "-x", package, directory)
        (directory / ".ready").touch()
    return directory


def apic_id(machine: Machine, cpu: Cpu) -> int:
    number = 0
    for value, size in zip(cpu, machine.sizes, strict=True):
        number = number << (size - 1).bit_length() | value
    return number


def table_of_cpus(machine: Machine) -> bytes:
    """Linux numbers CPUs in the order of ACPI's MADT, and QEMU's own always has siblings adjacent."""
    body = struct.pack("<II", 0xFEE00000, 1)
    for cpu in machine.cpus:
        body += struct.pack("<BBBBI", 0, 8, sorted(machine.cpus).index(cpu), apic_id(machine, cpu), 1)
    # As in QEMU's: the I/O APIC, the timer's and PCI's interrupts, and NMI.
    body += struct.pack("<BBBBII", 1, 12, 0, 0, 0xFEC00000, 0) + struct.pack("<BBBBIH", 2, 10, 0, 0, 2, 0)
    body += b"".join(struct.pack("<BBBBIH", 2, 10, 0, irq, irq, 0xD) for irq in (5, 9, 10, 11))
    body += struct.pack("<BBBHB", 4, 6, 0xFF, 0, 1)
    # It replaces the table that has the same names and a lower revision.
    header = struct.pack("<4sIBB6s8sI4sI", b"APIC", 36 + len(body), 1, 0, b"BOCHS ", b"BXPC    ", 2, b"BXPC", 1)
    table = bytearray(header + body)
    table[9] = -sum(table) & 0xFF
    return bytes(table)


def topology(machine: Machine) -> list[str]:
    # QEMU gives each die an L3 cache.
    dies = machine.sizes.cache
    words = ["-smp", f"sockets={machine.sockets},dies={dies},cores={machine.cores_in_cache},threads={machine.threads}"]
    with_cpus = machine.sockets * machine.domains_in_socket
    count = with_cpus + machine.domains_without_cpus
    words += ["-m", str(MEMORY_MIB // count * count)]
    for domain in range(count):
        words += ["-object", f"memory-backend-ram,id=m{domain},size={MEMORY_MIB // count}M"]
        words += ["-numa", f"node,nodeid={domain},memdev=m{domain}"]
    for cpu in sorted({cpu._replace(core=0, thread=0) for cpu in machine.cpus}):
        die = f",die-id={cpu.cache}" if dies > 1 else ""
        words += ["-numa", f"cpu,node-id={machine.domain_of(cpu)},socket-id={cpu.socket}{die}"]
    for one, other in itertools.combinations(range(count), 2):
        on_one_socket = one // machine.domains_in_socket == other // machine.domains_in_socket
        distance = 80 if other >= with_cpus else 12 if on_one_socket else 32
        words += ["-numa", f"dist,src={one},dst={other},val={distance}"]
    return words


def command(machine: Machine, root: Path, scratch: Path) -> list[str]:
    """Boots `scratch`/initrd over `root`, with software emulation and no network device."""
    return [
        *("qemu-system-x86_64", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
        # Intel's, since QEMU cannot emulate the threads of AMD's.
        *("-accel", "tcg,thread=single", "-cpu", "Nehalem", *topology(machine)),
        *("-kernel", str(next(kernel().glob("boot/vmlinuz-*"))), "-initrd", f"{scratch}/initrd"),
        *("-append", KERNEL_OPTIONS),
        *("-virtfs", f"local,mount_tag=root,security_model=none,readonly=on,multidevs=remap,path={root}"),
        # The kernel's log, the command's input and output, and its exit status.
        *("-serial", f"file:{scratch}/console", "-serial", "stdio", "-serial", f"file:{scratch}/status"),
    ]
