"""The few operations that the lab builds its machine with."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path


def sh(*command: str | Path) -> None:
    """Run a command that must succeed. Standard output belongs to the command under test."""
    subprocess.run([str(word) for word in command], check=True, stdin=subprocess.DEVNULL, stdout=sys.stderr)


def sh_quietly(*command: str | Path) -> None:
    """The same for a command that says much. Its last lines are shown only if it fails."""
    words = [str(word) for word in command]
    run = subprocess.run(words, check=False, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if run.returncode != 0:
        sys.exit(f"{run.stdout[-2000:].decode(errors='replace')}\nslurm-lab: {' '.join(words)} failed")


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def copy(source: Path | str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # As in sysfs, a link ends in its target's name, even if that is a directory above it.
    path.symlink_to(Path(os.path.relpath(target.parent, path.parent)) / target.name)


def mount(target: Path, *arguments: str | Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    sh("mount", *arguments, target)
