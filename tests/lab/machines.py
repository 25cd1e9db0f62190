"""The big nodes: their sockets, NUMA domains, caches and threads, and where their GPUs hang."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from judge import Node


class Cpu(NamedTuple):
    socket: int
    cache: int
    core: int
    thread: int


# Which field changes slowest as Linux counts CPUs up, and which fastest.
SIBLINGS_ADJACENT = ("socket", "cache", "core", "thread")
SIBLINGS_APART = ("thread", "socket", "cache", "core")
SOCKETS_INTERLEAVED = ("thread", "core", "cache", "socket")


@dataclass(frozen=True)
class Machine:
    sockets: int
    domains_in_socket: int
    caches_in_domain: int
    cores_in_cache: int
    threads: int
    # The NUMA domain of each GPU, in PCI order.
    gpus: tuple[int, ...]
    numbering: tuple[str, ...] = SIBLINGS_APART
    domains_without_cpus: int = 0

    @property
    def sizes(self) -> Cpu:
        return Cpu(self.sockets, self.domains_in_socket * self.caches_in_domain, self.cores_in_cache, self.threads)

    @property
    def cpus(self) -> list[Cpu]:
        """In the order of Linux's numbers."""
        cpus = [Cpu(*fields) for fields in itertools.product(*map(range, self.sizes))]
        return sorted(cpus, key=lambda cpu: [getattr(cpu, field) for field in self.numbering])

    def domain_of(self, cpu: Cpu) -> int:
        return cpu.socket * self.domains_in_socket + cpu.cache // self.caches_in_domain

    def cpus_of(self, domain: int) -> set[int]:
        return {number for number, cpu in enumerate(self.cpus) if self.domain_of(cpu) == domain}

    def is_near(self, cpus: set[int], gpus: list[int]) -> bool:
        """At least half of `cpus` are in the domain of one of the GPUs, and none is on another socket."""
        domains = {self.gpus[gpu] for gpu in gpus}
        sockets = {domain // self.domains_in_socket for domain in domains}
        own = [self.cpus[number] for number in cpus]
        local = sum(self.domain_of(cpu) in domains for cpu in own)
        return 2 * local >= len(own) and all(cpu.socket in sockets for cpu in own)

    def description(self) -> Node:
        """In the form of the files in nodes/. Each GPU has a NIC beside it."""
        cores = self.sizes.cache * self.cores_in_cache
        gpus, nics, gres_conf = [], [], []
        for minor, domain in enumerate(self.gpus):
            bus = 16 * minor + 16
            place = {"numa": domain, "cpus": sorted(self.cpus_of(domain)), "upstream": [f"pci0000:{bus:02x}"]}
            uuid = f"GPU-{minor:08x}-0000-0000-0000-{minor:012x}"
            gpus.append(place | {"minor": minor, "pci": f"0000:{bus + 1:02x}:00.0", "uuid": uuid})
            nics.append(place | {"name": f"mlx5_{minor}", "pci": f"0000:{bus + 2:02x}:00.0"})
            first = domain // self.domains_in_socket * cores
            gres_conf.append(f"Name=gpu File=/dev/nvidia{minor} Cores={first}-{first + cores - 1}")
        return {
            "model": "NVIDIA A100-SXM4-80GB",
            "shape": f"Sockets={self.sockets} CoresPerSocket={cores} ThreadsPerCore={self.threads}",
            "gpus": gpus,
            "nics": nics,
            "gres_conf": gres_conf,
            "slurm_minors": list(range(len(gpus))),
        }


MACHINES = {
    "dgx": Machine(2, 4, 1, 2, 2, gpus=(3, 3, 1, 1, 7, 7, 5, 5)),
    "lumi": Machine(1, 4, 2, 3, 2, gpus=(3, 3, 1, 1, 0, 0, 2, 2)),
    "dell": Machine(2, 2, 1, 4, 2, gpus=(3, 2, 1, 0), numbering=SOCKETS_INTERLEAVED),
    "cloud": Machine(2, 1, 1, 8, 2, gpus=(1, 1, 0, 0), numbering=SIBLINGS_ADJACENT),
    "gh200": Machine(4, 1, 1, 6, 1, gpus=(0, 1, 2, 3), domains_without_cpus=4),
}
