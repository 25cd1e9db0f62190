"""Building, installing and packaging, as an administrator and as a user without root."""

import os
import re
import shutil
import subprocess

import pytest
from cluster import REPORTED
from products import PROJECT, TARGET
from roots import headers

HELD = [1, 2, 3, 7]


def run(*command, check=True, **environment):
    options = {"cwd": PROJECT, "env": os.environ | environment, "text": True, "capture_output": True}
    result = subprocess.run([str(word) for word in command], check=False, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


def make_for(release, *words):
    return run("make", f"SLURM_INCLUDE={headers(release)}", *words, CARGO_TARGET_DIR=str(TARGET / "make"))


@pytest.fixture
def make(as_root, build):
    return lambda *words: make_for(build.release, *words)


def test_the_plugin_links_only_the_c_runtime_and_exports_only_its_spank_symbols(as_root, build):
    exported = {line.split()[-1] for line in run("nm", "-D", "--defined-only", build.plugin).stdout.splitlines()}
    hooks = {
        f"slurm_spank_{hook}"
        for hook in ("init", "init_post_opt", "local_user_init", "user_init", "task_post_fork", "task_init", "exit")
    }
    assert exported == hooks | {"plugin_name", "plugin_type", "plugin_version", "gpu_remap_is_checked"}
    needed = [line.split()[-1] for line in run("objdump", "-p", build.plugin).stdout.splitlines() if "NEEDED" in line]
    assert "libc.so.6" in needed and all(
        name.startswith(("libc.", "ld-linux", "libdl.", "libpthread.")) for name in needed
    )
    assert b"panic=" not in build.plugin.read_bytes()


@pytest.mark.any_release
@pytest.mark.parametrize(
    ("version", "said"),
    [
        ("0x160508", "of Slurm 22.05. That release .* 'gpu-remap exec' works there"),
        (None, "23.11 or later and found none; install"),
    ],
)
@pytest.mark.slow
def test_old_or_missing_headers_fail_the_build_with_one_sentence(as_root, tmp_path, version, said):
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm/slurm.h").touch()
    (tmp_path / "slurm/spank.h").write_text(
        f"#define SLURM_VERSION_NUMBER {version}" if version else "#include <absent.h>"
    )
    build = ["cargo", "build", "--quiet", "--release", "--target-dir", TARGET, "-p", "spank-plugin"]
    result = run(*build, check=False, BINDGEN_EXTRA_CLANG_ARGS=f"-I{tmp_path}")
    assert result.returncode != 0 and len(result.stderr.splitlines()) <= 3
    assert re.search(said, result.stderr)


@pytest.mark.any_release
@pytest.mark.slow
def test_make_install_honours_prefix_and_destdir(make, tmp_path):
    make("build")
    make("install", "PREFIX=/opt/site", f"DESTDIR={tmp_path}")
    prefix = tmp_path / "opt/site"
    for name in (
        "lib/slurm/gpu_remap.so",
        "bin/gpu-remap",
        "share/man/man1/gpu-remap-exec.1",
        "share/bash-completion/completions/gpu-remap",
    ):
        assert (prefix / name).stat().st_size > 0
    assert (
        (prefix / "share/gpu-remap/gpu-remap.conf")
        .read_text()
        .endswith("\noptional /opt/site/lib/slurm/gpu_remap.so\n")
    )
    make("uninstall", "PREFIX=/opt/site", f"DESTDIR={tmp_path}")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.slow
@pytest.mark.any_release
def test_make_install_rebuilds_for_another_slurm(make, tmp_path):
    def installed(release):
        make("install", f"SLURM_INCLUDE={headers(release)}", f"DESTDIR={tmp_path}")
        return (tmp_path / "usr/local/lib/slurm/gpu_remap.so").read_bytes()

    assert installed("26.05") != installed("24.11")


@pytest.mark.slow
@pytest.mark.any_release
def test_after_slurm_is_upgraded_in_place_make_rebuilds_and_no_package_takes_the_old_plugin(as_root, tmp_path):
    include = tmp_path / "include"
    settings = {"CARGO_TARGET_DIR": str(TARGET / "make"), "BINDGEN_EXTRA_CLANG_ARGS": f"-I{include}"}

    def upgrade(release):
        """As a package does, this leaves the files with old times."""
        shutil.rmtree(include, ignore_errors=True)
        shutil.copytree(headers(release), include)
        for path in [include, *include.rglob("*")]:
            os.utime(path, (1e9, 1e9))

    def release_of(plugin):
        return run("packaging/plugin-release", plugin).stdout.strip()

    for release in ("24.11", "26.05"):
        upgrade(release)
        run("make", **settings)
        assert release_of(TARGET / "make/release/libgpu_remap.so") == release
    refused = run("packaging/stage", tmp_path / "root", "/usr/lib", "24.11", check=False, **settings)
    assert refused.returncode == 1 and "was built for 26.05" in refused.stderr
    upgrade("24.11")
    run("make", "install", f"DESTDIR={tmp_path}", **settings)
    assert release_of(tmp_path / "usr/local/lib/slurm/gpu_remap.so") == "24.11"


@pytest.mark.any_release
@pytest.mark.slow
def test_the_command_installs_from_git_without_slurms_headers_and_repairs_the_job(lab, tmp_path):
    install = [
        "cargo",
        "install",
        "--quiet",
        "--locked",
        "--debug",
        "--root",
        tmp_path,
        "--git",
        PROJECT.as_uri(),
        "gpu-remap",
    ]
    subprocess.run(install, cwd=tmp_path, env=os.environ | {"BINDGEN_EXTRA_CLANG_ARGS": ""}, check=True)
    cluster = lab(plugin=None, copy=[f"{tmp_path}/bin/gpu-remap:/opt/user/gpu-remap"])
    cluster.leave_free(HELD)
    assert cluster.uses(cluster.run(f"srun {REPORTED} /opt/user/gpu-remap exec -- task-report")) == [HELD] * 4
