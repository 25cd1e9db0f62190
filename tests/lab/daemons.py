"""Configures and starts Slurm and munge."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NoReturn

from filesystem import copy, mount, sh, write
from judge import Node
from roots import library

V2_SHIM = "/usr/lib/v2-only.so"
USER_ID = 2000
CONTROLLER_PORT = 6817
# On a configless cluster only the controller has the files, here.
CONTROLLER_DIRECTORY = "/etc/slurmctld"


def v1_controllers(options: argparse.Namespace) -> list[str]:
    return ["devices", "freezer", *["cpuset"] * options.constrain_cores]


def make_cgroups(root: Path, options: argparse.Namespace) -> None:
    top = root / "sys/fs/cgroup"
    if options.cgroup == "v2":
        mount(top, "-t", "cgroup2", "cgroup2")
        (top / "system.slice").mkdir()
        (top / "init.scope").mkdir()
        (top / "init.scope/cgroup.procs").write_text("0")
        copy(library("v2-only.c"), root / V2_SHIM.lstrip("/"))
        return
    mount(top, "-t", "tmpfs", "cgroup")
    for controller in v1_controllers(options):
        mount(top / controller, "-t", "cgroup", "-o", controller, "cgroup")


@dataclass
class Site:
    """The options of `slurm-lab run` that end up in Slurm's files."""

    nodes: int = 1
    cgroup: str = "v2"
    constrain: str = "yes"
    constrain_cores: bool = False
    configless: bool = False
    topology: bool = False
    plugstack: list[str] = field(default_factory=list)
    slurm_conf: list[str] = field(default_factory=list)


def make_slurm_conf(root: Path, node: Node, options: argparse.Namespace) -> None:
    conf = root / (CONTROLLER_DIRECTORY.lstrip("/") if options.configless else "etc/slurm")
    site = Site(**{option.name: getattr(options, option.name) for option in fields(Site)})
    for name, text in slurm_files(node, site).items():
        write(conf / name, text)


def slurm_files(node: Node, options: Site) -> dict[str, str]:
    """A node with a "shape" really has those CPUs. Any other pretends to, on the lab's two."""
    memory = node.get("memory", 1000)
    shape = node.get("shape", f"Sockets=2 CoresPerSocket={node.get('cores_per_socket', 24)} ThreadsPerCore=1")
    gres = node.get("gres", f"gpu:{len(node['slurm_minors'])}") + node.get("more_gres", "")
    settings = [
        "ClusterName=lab",
        "SlurmctldHost=lab(127.0.0.1)",
        "SlurmUser=root",
        "StateSaveLocation=/run/slurm/state",
        "SlurmdSpoolDir=/run/slurm/%n",
        "SlurmdPidFile=/run/slurm/%n.pid",
        "SlurmctldPidFile=/run/slurm/ctld.pid",
        "SlurmdLogFile=/var/log/slurmd-%n.log",
        "SlurmctldLogFile=/var/log/slurmctld.log",
        "MessageTimeout=100" if "shape" in node else "SlurmdParameters=config_overrides",
        "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
        "SelectType=select/cons_tres",
        "SelectTypeParameters=CR_Core",
        "ProctrackType=proctrack/cgroup",
        "TaskPlugin=task/cgroup,task/affinity",
        "MpiDefault=none",
        "ReturnToService=2",
        "GresTypes=gpu,shard",
        *["SlurmctldParameters=enable_configless"] * options.configless,
        *["TopologyPlugin=topology/tree"] * options.topology,
    ]
    replaced = {line.split("=")[0] for line in options.slurm_conf}
    settings = [line for line in settings if line.split("=")[0] not in replaced] + options.slurm_conf
    settings += (
        f"NodeName=n{i} NodeHostname=lab NodeAddr=127.0.0.1 Port={17000 + i} {shape} RealMemory={memory} Gres={gres}"
        for i in range(1, options.nodes + 1)
    )
    cgroup = [f"CgroupPlugin=cgroup/{options.cgroup}", f"ConstrainDevices={options.constrain}"]
    cgroup += ["ConstrainCores=yes"] * options.constrain_cores
    files = {
        "slurm.conf": [*settings, "PartitionName=gpu Nodes=ALL Default=YES State=UP"],
        "gres.conf": node["gres_conf"],
        "topology.conf": switches(options.nodes) if options.topology else None,
        "fake_gpus.conf": node.get("fake_gpus"),
        "cgroup.conf": cgroup + ["IgnoreSystemd=yes"] * (options.cgroup == "v2"),
        # Without a line, Debian's own file stays, which includes plugstack.conf.d.
        "plugstack.conf": options.plugstack or None,
    }
    return {name: "".join(f"{line}\n" for line in lines) for name, lines in files.items() if lines is not None}


def switches(nodes: int) -> list[str]:
    """The first switch has the even nodes, so the order of switches is not that of names."""
    even, odd = (",".join(f"n{i}" for i in range(first, nodes + 1, 2)) for first in (2, 1))
    return [f"SwitchName=a Nodes={even}", f"SwitchName=b Nodes={odd}", "SwitchName=top Switches=a,b"]


def start_slurmd(name: str, options: argparse.Namespace) -> None:
    command = ["slurmd", "-D", "-N", name, *["--conf-server=127.0.0.1"] * options.configless]
    setup = f"hostname {name}"
    if options.cgroup == "v2":
        # slurmd moves every process out of its cgroup, and fails if one of them ends meanwhile.
        group = f"/sys/fs/cgroup/system.slice/slurmd-{name}.service"
        os.mkdir(group)
        setup += f"; echo 0 >{group}/cgroup.procs; export LD_PRELOAD={V2_SHIM}"
    command = ["unshare", "--uts", "sh", "-c", f'{setup}; exec "$@"', "sh", *command]
    null = subprocess.DEVNULL
    subprocess.Popen(command, stdin=null, stdout=null, stderr=null, start_new_session=True)


def give_up(cause: str) -> NoReturn:
    subprocess.run("tail -n 15 /var/log/slurmctld.* /var/log/slurmd-n1.log >&2", shell=True, check=False)
    sys.exit(f"slurm-lab: {cause}")


def start_controller(options: argparse.Namespace) -> subprocess.Popen[bytes]:
    """Return once it listens: a client that comes too early sleeps for a second."""
    command = ["slurmctld", "-D", "-c", *["-f", f"{CONTROLLER_DIRECTORY}/slurm.conf"] * options.configless]
    with open("/var/log/slurmctld.err", "w") as errors:
        controller = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=errors, stderr=errors, start_new_session=True
        )
    while f":{CONTROLLER_PORT:04X} " not in Path("/proc/net/tcp").read_text():
        if controller.poll() is not None:
            give_up("slurmctld died")
        time.sleep(0.005)
    return controller


def start_daemons(options: argparse.Namespace) -> subprocess.Popen[bytes]:
    """Return the controller, once the nodes are up."""
    sh("useradd", "--create-home", "--uid", str(USER_ID), "user")
    for directory in ("/run/munge", "/run/slurm/state", *(f"/run/slurm/n{i + 1}" for i in range(options.nodes))):
        os.makedirs(directory, 0o755, exist_ok=True)
    write(Path("/run/munge/key"), os.urandom(64).hex())
    os.chmod("/run/munge/key", 0o600)
    sh("munged", "--force", "--key-file=/run/munge/key", "--log-file=/run/munge/log", "--seed-file=/run/munge/seed")
    controller = start_controller(options)
    for i in range(1, options.nodes + 1):
        start_slurmd(f"n{i}", options)
    for _ in range(1000):
        if controller.poll() is not None:
            give_up("slurmctld died")
        idle = subprocess.run(["sinfo", "-hN", "-pgpu", "-o%t"], capture_output=True, text=True, check=False)
        if idle.stdout.split() == ["idle"] * options.nodes:
            return controller
        time.sleep(0.02)
    give_up("the nodes did not come up")
