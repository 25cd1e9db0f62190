"""The deb and the rpm, built from the tarball with no network and an empty cargo home."""

import re
import shutil
import subprocess
from functools import cache

import pytest
from cluster import REPORTED
from products import TARGET
from roots import headers, prepare
from test_docs import dead_links
from test_install import HELD, run

pytestmark = [pytest.mark.slow, pytest.mark.any_release]
PACKAGES = TARGET / "offline/target/packages"


@cache
def built(release):
    """The deb, the rpm and the source rpm."""
    tree = PACKAGES.parent.parent
    shutil.rmtree(tree, ignore_errors=True)
    tree.mkdir(parents=True)
    run("tar", "-xf", run("make", "--silent", "dist").stdout.strip(), "--strip-components=1", "-C", tree)
    offline = ["unshare", "--net", "make", "-C", tree, f"SLURM_INCLUDE={headers(release)}"]
    run(*offline, "deb", "rpm", CARGO_HOME=str(tree / "target/empty-home"))
    source = next(PACKAGES.glob("*.src.rpm"))
    return next(PACKAGES.glob("*.deb")), next(rpm for rpm in PACKAGES.glob("*.rpm") if rpm != source), source


def test_the_deb_repairs_the_reported_job_can_be_removed_and_fits_no_other_slurm(lab, build):
    copy = [f"{built(build.release)[0]}:/srv/package.deb"]
    cluster = lab(plugin=None, copy=copy)
    cluster.leave_free(HELD)
    drop_in = "/etc/slurm/plugstack.conf.d/zz-gpu-remap.conf"
    cluster.run(
        f"rm /usr/local/bin/gpu-remap; dpkg -i /srv/package.deb; sed -i s/^optional/required/ {drop_in}", root=True
    )
    for _ in range(2):
        assert cluster.uses(cluster.srun(f"{REPORTED} --gpu-remap")) == [HELD] * 4
        assert "does not load" not in cluster.run("gpu-remap check").out
        cluster.run("dpkg -r gpu-remap", root=True)
        stock = cluster.srun(REPORTED)
        assert cluster.uses(stock) == [[2, 3, 7]] * 4 and stock.err == ""
        cluster.run(f"dpkg -i /srv/package.deb && grep ^required {drop_in}", root=True)
    version = cluster.run("gpu-remap --version").out.split()[1]
    assert re.fullmatch(r"0\.2\.0\+\d+\.g\w+", version) and version in built(build.release)[0].name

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
    assert all(word in page for word in ("spare", "mps", "default=WORD", "gres_conf=PATH"))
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
        "/etc/slurm/plugstack.conf.d/zz-gpu-remap.conf",
        "/usr/bin/gpu-remap",
        "/usr/lib64/slurm/gpu_remap.so",
        "/usr/share/doc/gpu-remap/THIRD-PARTY.yaml",
        "/usr/share/gpu-remap/apptainer.env",
        "/usr/share/man/man1/gpu-remap.1.gz",
    } <= set(run("rpm", "-qpl", rpm).stdout.split())
    assert set(run("rpm", "-qpl", source).stdout.split()) == {"gpu-remap-0.2.0.tar.gz", "gpu-remap.spec"}


@pytest.mark.parametrize("release", ["24.11", "26.05"])
def test_the_number_of_slurms_library_follows_from_its_release(as_root, release):
    own, _, number = run("packaging/slurm-release", BINDGEN_EXTRA_CLANG_ARGS=f"-I{headers(release)}").stdout.split()
    assert own == release and (prepare(release) / f"usr/lib/x86_64-linux-gnu/libslurm.so.{number}").exists()
