"""The roll-out of docs/site.md as it is printed, after each way of installing, up to the removal."""

import re

import pytest
from cluster import PLUGIN, REPORTED, slow
from daemons import CONTROLLER_DIRECTORY
from products import PROJECT
from test_install import HELD, make_for
from test_packages import PACKAGES, built

pytestmark = pytest.mark.any_release
INSTALLED = "/usr/local/lib/slurm/gpu_remap.so"
STEP = "srun --gpu-bind=none task-report"
BROKEN = [[2, 3, 7]] * 4


def section(page, title):
    return (PROJECT / page).read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


def blocks(page, title):
    return re.findall(r"```sh\n(.*?)```", section(page, title), re.DOTALL)


def install(lab, build, way):
    """A cluster with gpu-remap installed in this way, and the command that removes it."""
    by_deb, by_rpm, add_line, _in_opt = blocks("docs/site.md", "Install")
    without_deb, without_rpm = re.findall(r"`(\w+ \S+ gpu-remap)`", section("docs/site.md", "Removal"))
    if way in ("make", "configless"):
        cluster = lab(plugin=None, vendors=True, **{"configless": True} if way == "configless" else {})
        cluster.run(f"install -D {PLUGIN} {INSTALLED}", root=True)
        _, line = blocks("README.md", "Install")[0].splitlines()[:2]
        if way == "make":
            cluster.run(line.replace("sudo ", ""), root=True)
        else:
            set_line(cluster, way, line.split("'")[1])
        return cluster, f"rm {INSTALLED}"

    built(build.release)
    cluster = lab(plugin=None, vendors=True, runtimes=True, bind=PACKAGES)
    commands = {"deb": by_deb, "rpm": by_rpm}[way].split("\n", 1)[1]
    # This root has Slurm from Debian's packages, of which rpm knows nothing. Slurm's own have no plugstack.conf.
    commands = commands.replace("rpm -U", "rm /etc/slurm/plugstack.conf; rpm --nodeps -U")
    cluster.run(f"rm /usr/local/bin/gpu-remap; ln -s {PACKAGES.parent} target; set -e; {commands}{add_line}", root=True)
    return cluster, {"deb": without_deb, "rpm": without_rpm}[way]


def set_line(cluster, way, line):
    """Replaces plugstack.conf, as Ansible would."""
    line = line.replace("/usr/local/lib", {"deb": "/usr/lib", "rpm": "/usr/lib64"}.get(way, "/usr/local/lib"))
    if way != "configless":
        cluster.write("/etc/slurm/plugstack.conf", line, mode="644")
        return
    cluster.write(f"{CONTROLLER_DIRECTORY}/plugstack.conf", line, mode="644")
    has_arrived = f"cmp -s {CONTROLLER_DIRECTORY}/plugstack.conf /run/slurm/conf/plugstack.conf"
    cluster.run(f"scontrol reconfigure; until {has_arrived}; do sleep 0.1; done; sleep 2", root=True)


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["make", "configless", slow("deb"), slow("rpm")])
def test_from_installing_to_removing(lab, build, way):
    cluster, remove = install(lab, build, way)
    check, prove, count, confirm = blocks("docs/site.md", "Rolling out")
    audit, repair = re.findall(r"```text\n(.*)\n```", section("docs/site.md", "Rolling out"))
    cluster.run("mkdir -p /var/log/slurm; ln -s ../slurmd-n1.log /var/log/slurm/slurmd.log", root=True)
    assert cluster.run(check).out.splitlines()[-1].startswith("ok: ")

    set_line(cluster, way, audit)
    cluster.leave_free(HELD)
    proof = cluster.run(prove, root=True)
    assert "gpu-remap: hint job=" in proof.out and proof.err == ""
    for script in (f"srun -Q {REPORTED} task-report", f"salloc -Q -n4 --gpus-per-task=1 sh -c '{STEP}; {STEP}'"):
        result = cluster.run(script)
        assert cluster.uses(result)[:4] == BROKEN and result.err == ""
    cluster.srun("-n4 --gpus=4")
    cluster.run("srun --gpus=1 --export='ALL,SLURM_GPU_REMAP=gpu-remap: audit job=1 step=0 uid=7' true")
    cluster.run("gzip </var/log/slurm/slurmd.log >/var/log/slurm/slurmd.log.1.gz", root=True)
    cluster.write("/usr/local/bin/sacct", '#!/bin/sh\necho sacct "$@"')
    *counts, asked = (line.split() for line in cluster.run(count, root=True).out.splitlines())
    assert [line for line in counts if line[1] == "audit"] == [["2", "audit", "user"]] and [
        "1",
        "hint",
        "root",
    ] in counts
    assert re.fullmatch(r"\d+,\d+", asked[asked.index("-j") + 1])
    assert "tasks 0,1:\nconfirmed: CUDA" in cluster.run(confirm).out

    set_line(cluster, way, repair)
    result = cluster.srun(REPORTED)
    assert cluster.uses(result) == [HELD] * 4 and result.err == ""
    assert cluster.run(check).out.splitlines()[-1].startswith("ok: ")

    set_line(cluster, way, "")
    cluster.run(remove, root=True)
    result = cluster.srun(REPORTED)
    assert cluster.uses(result) == BROKEN and result.err == ""


@pytest.mark.slow
def test_beside_a_slurm_in_opt(lab, build, tmp_path):
    make, add_line = blocks("docs/site.md", "Install")[-1].splitlines()
    words = make.replace("SLURM_INCLUDE=/opt/slurm/include", f"DESTDIR={tmp_path}").split()
    make_for(build.release, *words[1:])
    cluster = lab(plugin=None, bind=tmp_path)
    cluster.run(f"cp -r {tmp_path}/opt/slurm /opt; ln -s /etc/slurm /opt/slurm/etc; {add_line}", root=True)
    cluster.leave_free(HELD)
    assert cluster.uses(cluster.srun(f"{REPORTED} --gpu-remap")) == [HELD] * 4
    assert cluster.run("/opt/slurm/bin/gpu-remap check").out.splitlines()[-1].startswith("ok: ")
