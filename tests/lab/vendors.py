"""AMD's real HIP and NVIDIA's real MPS daemon, from Debian. They are unpacked into the cache, and run with no GPU."""

from __future__ import annotations

import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from filesystem import mount, sh, sh_quietly, write
from roots import CACHE, KEYRING, prepare

HERE = Path(__file__).resolve().parent
INSIDE = "/opt/vendors"
LIBRARIES = f"{INSIDE}/usr/lib/x86_64-linux-gnu"
# For a program of the 26.05 root that is to load the real HIP itself.
WITH_HIP = f"LD_LIBRARY_PATH={LIBRARIES} LD_PRELOAD={INSIDE}/kfd.so HSA_DISABLE_IMAGE=1"
PROGRAMS = ("hip-devices", "cuda-status", "usr/bin/nvidia-cuda-mps-control", "usr/sbin/nvidia-cuda-mps-server")


def unpack(folder: Path) -> None:
    """HIP comes with all that it needs, the C library too, so that it runs in the root of any release."""
    root = prepare("26.05")
    with tempfile.TemporaryDirectory() as scratch:
        line = (root / "etc/apt/sources.list").read_text().strip()
        write(Path(scratch, "list"), line.replace("deb ", f"deb [signed-by={root / KEYRING}] ") + " non-free\n")
        write(Path(scratch, "status"), "")
        Path(scratch, "own").mkdir()
        places = {
            "Etc::SourceList": "list",
            "Etc::SourceParts": "own",
            "State::Lists": "own",
            "State::status": "status",
        }
        apt = ["env", "-C", scratch, "apt-get", "-oAPT::Sandbox::User=root", f"-oDir::Cache={scratch}"]
        apt += [f"-oDir::{key}={scratch}/{to}" for key, to in places.items()]
        sh_quietly(*apt, "update")
        plan = subprocess.check_output([*apt, "install", "--no-install-recommends", "-s", "libamdhip64-6"], text=True)
        needed = [line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")]
        sh_quietly(*apt, "download", *needed, "nvidia-cuda-mps", "libcuda1")
        for package in Path(scratch).glob("*.deb"):
            sh("dpkg", "-x", package, folder)


def build(folder: Path) -> None:
    # The kernel's header asks for one of libdrm's, and needs only the kernel's types from it.
    write(folder / "include/drm/drm.h", "#include <linux/types.h>\n")
    (folder / "links/0").mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", f"-I{folder}/include", f'-DONE_LINK="{INSIDE}/links"']
    sh("cc", *flags, HERE / "kfd-driver.c", "-o", folder / "kfd.so")
    loader = f"-Wl,--dynamic-linker={LIBRARIES}/ld-linux-x86-64.so.2"
    sh("cc", HERE / "hip-devices.c", loader, "-o", folder / "ask-hip")
    write(folder / "hip-devices", f"#!/bin/sh\n{WITH_HIP} exec {INSIDE}/ask-hip\n")
    (folder / "hip-devices").chmod(0o755)
    sh("cc", HERE / "cuda-status.c", f"-Wl,-rpath={LIBRARIES}/nvidia/current", "-o", folder / "cuda-status")


def prepare_vendors() -> Path:
    folder = CACHE / "vendors"
    if not (folder / ".ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        unpack(folder)
        (folder / ".ready").touch()
    sources = b"".join((HERE / name).read_bytes() for name in ("kfd-driver.c", "hip-devices.c", "cuda-status.c"))
    stamp = folder / f".built-{hashlib.sha256(sources).hexdigest()[:12]}"
    if not stamp.exists():
        for older in folder.glob(".built-*"):
            older.unlink()
        build(folder)
        stamp.touch()
    return folder


def add_vendors(root: Path) -> None:
    mount(root / INSIDE.lstrip("/"), "--bind", "--read-only", prepare_vendors())
    for program in PROGRAMS:
        (root / "usr/bin" / Path(program).name).symlink_to(f"{INSIDE}/{program}")
