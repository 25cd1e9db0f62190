"""The command from `pip`, in a fresh virtual environment outside the checkout."""

import platform
import re
import shutil
import subprocess
import sys

import pytest
from cluster import REPORTED
from products import PROJECT, TARGET
from test_install import HELD, run

pytestmark = [pytest.mark.any_release, pytest.mark.slow]


def installed(directory, source, **options):
    subprocess.run([sys.executable, "-m", "venv", directory / "venv"], check=True)
    subprocess.run([directory / "venv/bin/pip", "install", "--quiet", *source], cwd=directory, check=True, **options)
    return directory / "venv/bin/gpu-remap"


def assert_it_works(lab, command):
    cluster = lab(plugin=None, vendors=True, bind=command.parent)
    cluster.leave_free(HELD)
    step = f"srun {REPORTED} {command} exec --"
    assert cluster.uses(cluster.run(f"{step} task-report")) == [HELD] * 4
    assert "tasks 0-3:\nconfirmed: CUDA" in cluster.run(f"{step} {command} show --runtime").out


def test_the_wheel_needs_no_rust_and_no_more_than_glibc_2_28(lab, tmp_path):
    run("make", "wheel", CARGO_TARGET_DIR=str(TARGET / "make"))
    (wheel,) = (TARGET / "make/packages").glob(f"gpu_remap-*-py3-none-manylinux_2_28_{platform.machine()}.whl")
    command = installed(tmp_path, ["--no-index", wheel], env={"PATH": str(tmp_path)})
    versions = re.findall(r"GLIBC_2\.(\d+)", run("objdump", "-T", command).stdout)
    assert 2 <= max(map(int, versions)) <= 28
    assert_it_works(lab, command)


def test_the_wheel_for_arm_holds_a_command_that_runs_there(tmp_path):
    run("tools/deps", "libc6-dev-arm64-cross", "qemu-user")
    run("make", "wheel", "ARCH=aarch64", CARGO_TARGET_DIR=str(TARGET / "make"))
    (wheel,) = (TARGET / "make/packages").glob("gpu_remap-*-py3-none-manylinux_2_28_aarch64.whl")
    shutil.unpack_archive(wheel, tmp_path, "zip")
    (command,) = tmp_path.glob("*/scripts/gpu-remap")
    command.chmod(0o755)
    assert "Stock Slurm loses GPU 1" in run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", command, "explain").stdout


def test_pip_builds_it_from_a_git_url(lab, tmp_path):
    assert_it_works(lab, installed(tmp_path, [f"git+{PROJECT.as_uri()}"]))
