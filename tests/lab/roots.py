"""What the lab keeps in a cache from its first use: a Debian root for each Slurm release, and its own libraries."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from filesystem import sh, sh_quietly, write

CACHE = Path(os.environ.get("SLURM_LAB_CACHE", "/var/cache/slurm-lab"))
SUITES = {"22.05": "bookworm", "24.11": "trixie", "26.05": "forky"}
PACKAGES = "slurmd,slurmctld,slurm-client,libslurm-dev,munge,procps"
PROGRAMS = {
    "programs": ["mpich", "openmpi-bin", "parallel", "python3-mpi4py", "strace"],
    "runtimes": ["libamdhip64-5", "libze1", "rpm"],
}
KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"


def prepare(release: str) -> Path:
    """Return the root that holds this Slurm release."""
    root = CACHE / release
    if not (root / ".ready").exists():
        suite = SUITES[release]
        script = f"/usr/share/debootstrap/scripts/{suite}"
        script = script if os.path.exists(script) else "/usr/share/debootstrap/scripts/sid"
        # An older host lacks the key that signs the newest suite.
        keyring = [f"--keyring={prepare('24.11') / KEYRING}"] if suite == "forky" else []
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir(parents=True)
        print(f"Unpacking Slurm {release} into {root}. This takes a minute, once.", file=sys.stderr)
        sh_quietly("debootstrap", "--variant=minbase", f"--include={PACKAGES}", *keyring, suite, root, "", script)
        (root / ".ready").touch()
    check_release(root, release)
    return root


def check_release(root: Path, release: str) -> None:
    """A Debian suite that is still in testing moves on to newer releases of Slurm."""
    text = (root / "usr/include/slurm/slurm_version.h").read_text()
    (number,) = (int(digits, 16) for digits in re.findall(r"define SLURM_VERSION_NUMBER (\w+)", text))
    found = f"{number >> 16}.{number >> 8 & 0xFF:02}"
    if found != release:
        sys.exit(
            f"slurm-lab: {root} has Slurm {found}, not {release}; "
            f"name a Debian suite that has {release} in SUITES of {__file__}, and remove that directory"
        )


def prepare_with_programs(release: str, kind: str = "programs") -> Path:
    """Return a root that also holds the launchers that jobs use, or the vendors' runtimes."""
    root = CACHE / f"{release}-{kind}"
    if not (root / ".programs").exists():
        shutil.rmtree(root, ignore_errors=True)
        sh("cp", "--archive", prepare(release), root)
        write(root / "usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n")
        (root / "usr/sbin/policy-rc.d").chmod(0o755)
        for name in ("etc/hosts", "etc/resolv.conf"):
            shutil.copy(f"/{name}", root / name)
        apt = ["chroot", str(root), "env", "DEBIAN_FRONTEND=noninteractive", "LC_ALL=C", "apt-get", "-qq"]
        sh_quietly(*apt, "update")
        sh_quietly(*apt, "install", "--no-install-recommends", *PROGRAMS[kind])
        (root / ".programs").touch()
    check_release(root, release)
    return root


def headers(release: str) -> Path:
    """Return a directory holding only slurm/*.h of this release, for the compiler's -I."""
    root = prepare(release)
    directory = root / "slurm-headers"
    if not directory.exists():
        shutil.copytree(root / "usr/include/slurm", directory / "slurm")
    return directory


def library(name: str) -> Path:
    """Return the shared library of this C file of the lab, compiled once for each text of it."""
    file = Path(__file__).parent / name
    built = CACHE / f"{file.stem}-{hashlib.sha256(file.read_bytes()).hexdigest()[:12]}.so"
    if not built.exists():
        sh("cc", "-shared", "-fPIC", file, "-o", built.with_suffix(".new"))
        built.with_suffix(".new").rename(built)
    return built


def source(release: str) -> Path:
    """Return Debian's source package of this release, unpacked and configured."""
    directory = CACHE / f"{release}-source"
    if not (directory / ".ready").exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            root = prepare(release)
            line = (root / "etc/apt/sources.list").read_text()
            write(Path(scratch, "sources.list"), line.replace("deb ", f"deb-src [signed-by={root / KEYRING}] "))
            Path(scratch, "own").mkdir()
            places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "own", "State::Lists": "own", "Cache": ""}
            apt = ["env", "-C", scratch, "apt-get", *(f"-oDir::{key}={scratch}/{to}" for key, to in places.items())]
            sh_quietly(*apt, "update")
            sh_quietly(*apt, "source", "--download-only", "slurm-wlm")
            sh("tar", "--strip-components=1", "-C", directory, "-xf", *Path(scratch).glob("*.orig.tar.*z*"))
        sh_quietly("env", "-C", directory, "./configure", "--disable-dependency-tracking", "--without-munge")
        (directory / ".ready").touch()
    return directory
