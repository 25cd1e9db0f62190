"""The deb and the rpm, built from the tarball with no network and an empty cargo home."""

import os
import re
import shutil
import subprocess
from functools import cache

import pytest
from cluster import REPORTED
from filesystem import write
from products import TARGET
from roots import CACHE, headers, prepare
from test_docs import dead_links
from test_install import HELD, run

pytestmark = [pytest.mark.slow, pytest.mark.any_release]
PACKAGES = TARGET / "offline/target/packages"


DROP_IN = "/etc/slurm/plugstack.conf.d/zz-gpu-remap.conf"
# What the packages of version 0.2 did with that file.
OLD_POSTRM = f'#!/bin/sh\nif [ "$1" = remove ]; then mv {DROP_IN} {DROP_IN}.removed; fi\n'
OLD_SPEC = f"""Name: gpu-remap
Version: 0.2.0
Release: 1
Summary: old
License: MIT
%description
%install
cp -r ROOT/etc %{{buildroot}}
%files
%config(noreplace) {DROP_IN}
"""


def rhel_8_toolchain():
    """The settings for a build with RHEL 8's glibc and compiler, and the oldest Rust that we support."""
    prefix = CACHE / "rhel-8"
    if not (prefix / "bin/cargo").exists():
        packages = ["sysroot_linux-64=2.28", "gcc_impl_linux-64=8.5.0", "rust=1.85"]
        run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages)
    compiler = str(prefix / "bin/x86_64-conda-linux-gnu-gcc")
    return {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER": compiler}


@cache
def built(release):
    """The deb, the rpm and the source rpm."""
    tree = PACKAGES.parent.parent
    shutil.rmtree(tree, ignore_errors=True)
    tree.mkdir(parents=True)
    run("tar", "-xf", run("make", "--silent", "dist").stdout.strip(), "--strip-components=1", "-C", tree)
    offline = ["unshare", "--net", "make", "-C", tree, f"SLURM_INCLUDE={headers(release)}"]
    run(*offline, "deb", CARGO_HOME=str(tree / "target/empty-home"))
    run(*offline, "rpm", CARGO_HOME=str(tree / "target/empty-home"), **rhel_8_toolchain())
    source = next(PACKAGES.glob("*.src.rpm"))
    return next(PACKAGES.glob("*.deb")), next(rpm for rpm in PACKAGES.glob("*.rpm") if rpm != source), source


def old_package(kind, libdir, directory):
    root = directory / "root"
    write(root / DROP_IN.lstrip("/"), f"optional {libdir}/slurm/gpu_remap.so\n")
    if kind == "rpm":
        write(directory / "spec", OLD_SPEC.replace("ROOT", str(root)))
        run("rpmbuild", "-bb", "--define", f"_topdir {directory}", directory / "spec")
        return next(directory.glob("RPMS/*/*.rpm"))
    write(
        root / "DEBIAN/control",
        "Package: gpu-remap\nVersion: 0.2.0\nArchitecture: all\nMaintainer: none\nDescription: old\n",
    )
    write(root / "DEBIAN/conffiles", f"{DROP_IN}\n")
    write(root / "DEBIAN/postrm", OLD_POSTRM)
    (root / "DEBIAN/postrm").chmod(0o755)
    run("dpkg-deb", "--build", root, directory / "old.deb")
    return directory / "old.deb"


@pytest.mark.parametrize(
    ("kind", "libdir", "install", "remove"),
    [("deb", "/usr/lib", "dpkg -i", "dpkg -r"), ("rpm", "/usr/lib64", "rpm --nodeps -U", "rpm -e")],
)
def test_a_package_leaves_slurms_files_alone_and_an_upgrade_keeps_the_sites_line(
    lab, build, tmp_path, kind, libdir, install, remove
):
    new = built(build.release)[kind == "rpm"]
    copy = [f"{new}:/srv/new.{kind}", f"{old_package(kind, libdir, tmp_path)}:/srv/old.{kind}"]
    cluster = lab(plugstack="include /etc/slurm/plugstack.conf.d/*", runtimes=True, copy=copy)
    cluster.leave_free(HELD)
    slurms_files = "find /etc/slurm -type f | sort | xargs md5sum"
    before = cluster.run(f"rm /usr/local/bin/gpu-remap; {slurms_files}", root=True).out
    for command in (f"{install} /srv/new.{kind}", f"{remove} gpu-remap"):
        assert cluster.run(f"{command} >&2 && {slurms_files}", root=True).out == before
        assert cluster.srun(REPORTED).err == ""

    edit = f"sed -i 's/^optional.*/& default=repair/' {DROP_IN}"
    for change in ["true", edit, *[f"{edit}; {remove} gpu-remap"] * (kind == "deb")]:
        cluster.run(f"dpkg --purge gpu-remap; rpm -e gpu-remap; rm -f {DROP_IN}*; {install} /srv/old.{kind}", root=True)
        line = cluster.run(f"{change} >&2; cat {DROP_IN}*", root=True).out
        assert (
            cluster.run(f"{install} /srv/new.{kind} >&2 && ls {DROP_IN}* && cat {DROP_IN}", root=True).out
            == f"{DROP_IN}\n{line}"
        )
        result = cluster.srun(f"{REPORTED} {'--gpu-remap' * (change == 'true')}")
        assert cluster.uses(result) == [HELD] * 4 and result.err == ""
    version = cluster.run("gpu-remap --version").out.split()[1]
    assert re.fullmatch(r"0\.\d\.0\+\d+\.g\w+", version) and version.split("+")[1] in new.name


def test_the_deb_fits_no_other_slurm(lab, build):
    copy = [f"{built(build.release)[0]}:/srv/package.deb"]
    other = lab(plugin=None, copy=copy, slurm="26.05" if build.release == "24.11" else "24.11")
    assert "depends on slurm-wlm-basic-plugins" in other.run("dpkg -i /srv/package.deb", root=True, check=False).err


def test_the_deb_has_licences_whole_docs_and_no_error_for_lintian(as_root, build, tmp_path):
    deb = built(build.release)[0]
    run("dpkg", "-x", deb, tmp_path)
    docs = tmp_path / "usr/share/doc/gpu-remap"
    notices = (docs / "THIRD-PARTY.yaml").read_text()
    tree = run("cargo", "tree", "--workspace", "--edges=normal", "--prefix=none", "--format={p}").stdout
    crates = {line.split()[0] for line in tree.splitlines() if line and "(/" not in line}
    assert len(crates) > 40 and not {name for name in crates if f"package_name: {name}\n" not in notices}
    assert notices.count("Permission is hereby granted") > 40 and dead_links(docs) == []
    page = subprocess.check_output(["zcat", tmp_path / "usr/share/man/man1/gpu-remap.1.gz"], text=True)
    assert all(word in page for word in ("spare", "mps", "default=MODE", "gres_conf=PATH"))
    said = run("lintian", "--allow-root", deb, check=False)
    assert said.returncode == 0 and "E: " not in said.stdout, said.stdout


def test_the_rpm_has_every_part_and_needs_slurms_library(as_root, build):
    _, rpm, source = built(build.release)
    (library,) = (prepare(build.release) / "usr/lib/x86_64-linux-gnu").glob("libslurm.so.[0-9][0-9]")
    needs = [
        line for line in run("rpm", "-qp", "--requires", rpm).stdout.split() if "slurm" in line and "config" not in line
    ]
    assert [need for need in needs if need.startswith(("libslurm", "slurm"))] == [f"{library.name}()(64bit)"]
    assert {
        "/usr/bin/gpu-remap",
        "/usr/lib64/slurm/gpu_remap.so",
        "/usr/share/gpu-remap/apptainer.env",
        "/usr/share/man/man1/gpu-remap.1.gz",
    } <= set(run("rpm", "-qpl", rpm).stdout.split())
    assert "/THIRD-PARTY.yaml" in run("rpm", "-qp", "--licensefiles", rpm).stdout
    glibc = re.findall(r"GLIBC_2\.(\d+)", run("rpm", "-qp", "--requires", rpm).stdout)
    assert max(map(int, glibc)) <= 28
    assert set(run("rpm", "-qpl", source).stdout.split()) == {"gpu-remap-0.3.0.tar.gz", "gpu-remap.spec"}


@pytest.mark.parametrize("release", ["24.11", "26.05"])
def test_the_number_of_slurms_library_follows_from_its_release(as_root, release):
    own, _, number = run("packaging/slurm-release", BINDGEN_EXTRA_CLANG_ARGS=f"-I{headers(release)}").stdout.split()
    assert own == release and (prepare(release) / f"usr/lib/x86_64-linux-gnu/libslurm.so.{number}").exists()
