"""`make SLURM_SOURCE=DIR` checks the private interfaces against Debian's source package of Slurm."""

import re
import shutil
import subprocess

import pytest
from products import TARGET
from roots import source
from test_check import check, names
from test_install import HELD, run

pytestmark = [pytest.mark.any_release, pytest.mark.slow]
BUILT = TARGET / "make/release/libgpu_remap.so"
LIFTED = "-n4 --gpus-per-task=1 --gpu-remap=by-rank"


def make(*settings, check=True):
    return run("make", *settings, check=check, CARGO_TARGET_DIR=str(TARGET / "make")).stderr


def edited(tree, path, old, new):
    """The tree is made of hard links, so the file is replaced."""
    text, count = re.subn(old, new, (tree / path).read_text())
    assert count
    (tree / path).unlink()
    (tree / path).write_text(text)


@pytest.fixture
def tree(as_root):
    copy = source("24.11").with_name("edited-source")
    shutil.rmtree(copy, ignore_errors=True)
    subprocess.run(["cp", "--archive", "--link", source("24.11"), copy], check=True)
    yield copy
    shutil.rmtree(copy)


def with_plugin(lab, plugin=BUILT):
    cluster = lab(slurm="24.11", copy=[f"{plugin}:/opt/lib/gpu_remap.so"])
    cluster.leave_free(HELD)
    return cluster


def test_a_newer_release_gets_all_features_only_from_its_source(lab, tree, tmp_path):
    for header in ("slurm/slurm_version.h", "config.h"):
        edited(tree, header, r"(define SLURM_VERSION_NUMBER) \w+", r"\1 0x630500")

    def as_if_for_24_11():
        """Slurm loads a plugin only if it has Slurm's own version."""
        plugin = bytearray(BUILT.read_bytes())
        (line,) = (line for line in run("nm", "-D", BUILT).stdout.splitlines() if line.endswith(" plugin_version"))
        at = int(line.split()[0], 16)
        assert plugin[at : at + 4] == b"\0\5\x63\0"
        plugin[at : at + 4] = b"\5\x0b\x18\0"
        (tmp_path / "plugin").write_bytes(plugin)
        return with_plugin(lab, tmp_path / "plugin")

    said = make(f"SLURM_INCLUDE={tree}")
    assert "Slurm 99.05 is newer" in said and "cpus moves no task" in said and "SLURM_SOURCE=DIR" in said
    cluster = as_if_for_24_11()
    assert names(check(cluster)) == ["plugin-unchecked"]
    assert sorted(cluster.uses(cluster.srun(LIFTED))) == [[gpu] for gpu in HELD]
    for flags in (LIFTED, "-n4 --gpus-per-task=1 --gpu-remap=per-task", "-n4 --gpus=4 --gpu-remap=per-task,cpus"):
        assert "not checked against Slurm 24.11.5" in cluster.srun(flags, check=False).messages[0]
    assert cluster.uses(cluster.srun("-n4 --gpus=4 --gpu-bind=none --gpu-remap=strict")) == [HELD] * 4

    explain = [BUILT.with_name("gpu-remap"), "explain", "--slurm=99.05", *LIFTED.split()]
    assert "rebuild it with SLURM_SOURCE" in run(*explain).stdout

    assert "warning" not in make(f"SLURM_SOURCE={tree}")
    assert "SLURM_SOURCE" not in run(*explain).stdout
    cluster = as_if_for_24_11()
    assert names(check(cluster)) == []
    assert cluster.can_open(cluster.srun(f"{LIFTED},cpus,strict")) == [HELD] * 4


def test_a_declaration_that_differs_is_named_and_the_plugin_does_without(lab, tree):
    edited(tree, "src/interfaces/gres.h", r"\tint index; /\* GRES", r"\tlong added;\n\g<0>")
    assert '"gres_device_t.index"' in make(f"SLURM_SOURCE={tree}")
    cluster = with_plugin(lab)
    assert names(check(cluster)) == ["plugin-unchecked"]
    assert "not checked against" in cluster.srun(LIFTED, check=False).err

    edited(tree, "src/common/slurm_opt.h", r"bool (slurm_option_isset)", r"int \1")
    assert '"slurm_option_isset"' in make(f"SLURM_SOURCE={tree}")
    (tree / "config.h").unlink()
    assert "run ./configure in it first" in make(f"SLURM_SOURCE={tree}", check=False)
