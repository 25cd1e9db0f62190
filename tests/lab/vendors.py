"""The vendors' real programs, from Debian: AMD's HIP, and NVIDIA's libcuda, NVML, nvidia-smi and MPS.

They are unpacked into the cache. Each runs with no GPU, over a stand-in for its kernel driver.
"""

from __future__ import annotations

import hashlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from filesystem import mount, sh, sh_quietly, write
from hardware import gpus_of, preload
from judge import Node
from roots import CACHE, KEYRING, prepare

HERE = Path(__file__).resolve().parent
AMD = "/opt/amd"
AMD_LIBRARIES = f"{AMD}/usr/lib/x86_64-linux-gnu"
# For a program of the 26.05 root that is to load the real HIP itself.
WITH_HIP = f"LD_LIBRARY_PATH={AMD_LIBRARIES} LD_PRELOAD={AMD}/kfd.so HSA_DISABLE_IMAGE=1"

NVIDIA = "/opt/nvidia"
NVIDIA_LIBRARIES = f"{NVIDIA}/usr/lib/x86_64-linux-gnu/nvidia/current"
NVIDIA_PROGRAMS = (
    "cuda-devices",
    "usr/bin/nvidia-cuda-mps-control",
    "usr/sbin/nvidia-cuda-mps-server",
    "usr/lib/nvidia/current/nvidia-smi",
)
# In the source of NVIDIA's open kernel modules.
NVIDIA_HEADERS = (
    "src/common/sdk/nvidia/inc",
    "src/nvidia/arch/nvalloc/unix/include",
    "kernel-open/common/inc",
    "kernel-open/nvidia-uvm",
)


def apt_get(scratch: Path, release: str) -> list[str]:
    """A command that downloads into `scratch`, from the Debian suite that has this release of Slurm."""
    root = prepare(release)
    line = (root / "etc/apt/sources.list").read_text().strip().replace("deb ", f"[signed-by={root / KEYRING}] ")
    write(scratch / "list", f"deb {line} non-free\ndeb-src {line} contrib\n")
    write(scratch / "status", "")
    (scratch / "own").mkdir()
    places = {"Etc::SourceList": "list", "Etc::SourceParts": "own", "State::Lists": "own", "State::status": "status"}
    apt = ["env", "-C", str(scratch), "apt-get", "-oAPT::Sandbox::User=root", f"-oDir::Cache={scratch}"]
    apt += [f"-oDir::{key}={scratch}/{to}" for key, to in places.items()]
    sh_quietly(*apt, "update")
    return apt


def download_amd(scratch: Path, _: Path) -> None:
    """HIP comes with all that it needs, the C library too, so that it runs in the root of any release."""
    apt = apt_get(scratch, "26.05")
    plan = subprocess.check_output([*apt, "install", "--no-install-recommends", "-s", "libamdhip64-6"], text=True)
    sh_quietly(*apt, "download", *(line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")))


def build_amd(directory: Path) -> None:
    # The kernel's header asks for one of libdrm's, and needs only the kernel's types from it.
    write(directory / "include/drm/drm.h", "#include <linux/types.h>\n")
    (directory / "links/0").mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", f"-I{directory}/include", f'-DONE_LINK="{AMD}/links"']
    sh("cc", *flags, HERE / "amd/kfd-driver.c", "-o", directory / "kfd.so")
    loader = f"-Wl,--dynamic-linker={AMD_LIBRARIES}/ld-linux-x86-64.so.2"
    sh("cc", HERE / "amd/hip-devices.c", loader, "-o", directory / "ask-hip")
    write(directory / "hip-devices", f"#!/bin/sh\n{WITH_HIP} exec {AMD}/ask-hip\n")
    (directory / "hip-devices").chmod(0o755)


def download_nvidia(scratch: Path, directory: Path) -> None:
    """The driver's structures change between versions, so the programs and the headers come from one suite."""
    apt = apt_get(scratch, "24.11")
    sh_quietly(*apt, "download", "libcuda1", "libnvidia-ml1", "nvidia-smi", "nvidia-cuda-mps")
    sh_quietly(*apt, "source", "--download-only", "nvidia-open-gpu-kernel-modules")
    (directory / "source").mkdir()
    wanted = ["--wildcards", *(f"*/{directory}" for directory in NVIDIA_HEADERS)]
    sh("tar", "--strip-components=1", "-C", directory / "source", "-xf", *scratch.glob("*.orig.tar.*z"), *wanted)


def build_nvidia(directory: Path) -> None:
    (library,) = directory.rglob("libcuda.so.*.*")
    flags = ["-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Werror"]
    flags += [f'-DDRIVER_VERSION="{library.name.removeprefix("libcuda.so.")}"']
    flags += [f"-isystem{directory}/source/{headers}" for headers in NVIDIA_HEADERS]
    sh("cc", *flags, *sorted(HERE.glob("nvidia/driver/*.c")), "-o", directory / "driver.so")
    # It loads the stand-in itself, so that it also works in a container.
    linking = [f"-L{directory}", "-Wl,--no-as-needed", "-l:driver.so", f"-Wl,-rpath={NVIDIA}:{NVIDIA_LIBRARIES}"]
    sh("cc", HERE / "nvidia/cuda-devices.c", *linking, "-o", directory / "cuda-devices")


def cached(vendor: str, download: Callable[[Path, Path], None], build: Callable[[Path], None]) -> Path:
    """The vendor's directory in the cache. It is downloaded once, and built again whenever our sources change."""
    directory = CACHE / vendor
    if not (directory / ".ready").exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            download(Path(scratch), directory)
            for package in Path(scratch).glob("*.deb"):
                sh("dpkg", "-x", package, directory)
        (directory / ".ready").touch()
    sources = b"".join(file.read_bytes() for file in [Path(__file__), *sorted(HERE.glob(f"{vendor}/**/*.[ch]"))])
    stamp = directory / f".built-{hashlib.sha256(sources).hexdigest()[:12]}"
    if not stamp.exists():
        for older in directory.glob(".built-*"):
            older.unlink()
        build(directory)
        stamp.touch()
    return directory


def prepare_vendors(node: Node) -> dict[str, Path]:
    """The directories that the node's GPUs need, by their path inside the lab."""
    directories = {}
    if gpus_of(node, "amd"):
        directories[AMD] = cached("amd", download_amd, build_amd)
    if gpus_of(node, "nvidia"):
        directories[NVIDIA] = cached("nvidia", download_nvidia, build_nvidia)
    return directories


def add_vendors(root: Path, node: Node) -> None:
    directories = prepare_vendors(node)
    for inside, directory in directories.items():
        mount(root / inside.lstrip("/"), "--bind", "--read-only", directory)
    if AMD in directories:
        (root / "usr/bin/hip-devices").symlink_to(f"{AMD}/hip-devices")
    if NVIDIA in directories:
        preload(root, f"{NVIDIA}/driver.so")
        for program in NVIDIA_PROGRAMS:
            (root / "usr/bin" / Path(program).name).symlink_to(f"{NVIDIA}/{program}")
        for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
            (root / "usr/lib/x86_64-linux-gnu" / library).symlink_to(f"{NVIDIA_LIBRARIES}/{library}")
