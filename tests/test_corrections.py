"""`check` is judged by `slurmd`: its lines are installed, and the nodes must come up with the right GPUs."""

import pytest
from cluster import slow
from judge import load_node
from test_check import check, names

CONF = "/etc/slurm/gres.conf"
IN_PCI_ORDER = [3, 2, 1, 0, 7, 6, 5, 4]


def reconfigure(cluster):
    """Returns once every slurmd has started anew, and the controller has heard from it."""
    cluster.run(
        """starts() { cat /var/log/slurmd-n*.log | grep -c 'slurmd started on'; }
        expected=$(($(starts) + $(sinfo -hN | wc -l))); scontrol reconfigure
        for _ in {1..200}; do (($(starts) >= expected)) && break; sleep 0.05; done; sleep 1""",
        root=True,
    )


def install(cluster, report):
    lines = cluster.run(f"cat {CONF}").out.splitlines()
    replaced = [int(place.removeprefix(f"{CONF}:")) for place in report["replaces"]]
    kept = [line for number, line in enumerate(lines, 1) if number not in replaced]
    cluster.write(CONF, "\n".join(kept + report["gres_conf"]))
    reconfigure(cluster)


def minors(cluster, node):
    """The minor behind each GRES index, from the cgroups that Slurm makes."""
    count = len(cluster.node["slurm_minors"])
    binding = ",".join(map(str, range(count)))
    result = cluster.srun(f"--immediate=10 -w {node} -n{count} --gpus={count} --gpu-bind=map_gpu:{binding}")
    return [int(report.get("render") or report["open"]) for report in result.reports]


@pytest.mark.parametrize(
    "lines",
    [
        ["Name=gpu File=/dev/nvidia[0-7]"],
        slow(["NodeName=n[1-2] Name=gpu File=/dev/nvidia[0-3]", "NodeName=n[1-2] Name=gpu File=/dev/nvidia[4-7]"]),
        slow(["AutoDetect=nvidia", *(f"NodeName=n{n} AutoDetect=off Name=gpu File=/dev/nvidia[0-7]" for n in (1, 2))]),
        slow(["AutoDetect=nvidia"]),
        slow(["NodeName=n[1-2] AutoDetect=nvidia"]),
    ],
    ids=["no names", "shared lines", "own lines", "detected", "detected by name"],
)
def test_the_node_is_reordered_and_its_neighbour_is_not(lab, lines):
    cluster = lab("misordered8", nodes=2, changes={"gres_conf": lines})
    report = check(cluster, flags="--node-name n1")
    assert (report["node"], names(report)) == ("n1", ["gres-order"])
    install(cluster, report)
    assert minors(cluster, "n1") == IN_PCI_ORDER and minors(cluster, "n2") == list(range(8))
    assert names(check(cluster, flags="--node-name n1")) == []


@pytest.mark.any_release
def test_no_lines_where_a_neighbour_shares_some_and_has_others(lab):
    own = [f"NodeName=n{n} Name=gpu File=/dev/nvidia[4-7]" for n in (1, 2)]
    cluster = lab("misordered8", nodes=2, changes={"gres_conf": [*own, "Name=gpu File=/dev/nvidia[0-3]"]})
    report = check(cluster, flags="--node-name n1")
    assert report["gres_conf"] == [] and "lines of its own" in report["findings"][0]["remedy"]


@pytest.mark.slow
def test_cores_that_are_part_of_a_socket(lab):
    cluster = lab()
    right = cluster.run(f"cat {CONF}").out
    cluster.write(CONF, right.replace("0-23", "0-11"))
    report = check(cluster)
    assert names(report) == ["gres-cores"] and "only part of the socket 0-23" in report["findings"][0]["evidence"]
    reconfigure(cluster)
    assert cluster.run("sinfo -hN -o %t").out.startswith("inval")
    install(cluster, report)
    cluster.run("scontrol update nodename=n1 state=resume", root=True)
    assert minors(cluster, "n1") == IN_PCI_ORDER


def test_a_wrong_file_is_replaced_but_a_lost_gpu_gets_no_lines(lab):
    cluster = lab("amd8")
    in_kfd_order = [gpu["minor"] for gpu in cluster.node["gpus"]]
    cluster.write(CONF, "Name=gpu File=/dev/kfd\nName=gpu File=/dev/dri/renderD[128-135]")
    report = check(cluster)
    assert "missing-device" in names(report) and len(report["gres_conf"]) == 8
    install(cluster, report)
    assert minors(cluster, "n1") == in_kfd_order

    inside = check(cluster, "srun -Q --gpus=1")
    assert inside["gres_conf"] == [] and [finding["certain"] for finding in inside["findings"]] == [False]
    cluster.write("/tmp/wrong", "Name=gpu File=/dev/dri/renderD[128-135]")
    cluster.run("rm -r /sys/class/kfd/kfd/topology/nodes/9", root=True)
    lost = check(cluster, flags="--gres-conf wrong")
    assert "missing-device" in names(lost) and lost["gres_conf"] == []


def test_it_flags_what_slurmd_refuses(lab):
    cluster = lab("crossed8")
    first, second = "Name=gpu File=/dev/nvidia[0-3]", "Name=gpu File=/dev/nvidia[4-7]"
    for lines, is_refused in {
        f"{first}\nName=gpu Count=4": True,
        f"{first} Type=a\n{second}": True,
        "Name=gpu File=/dev/nvidia[0-6]\nName=gpu MultipleFiles=/dev/nvidia7": True,
        f"{first} Flags=no_gpu_env,nvidia_gpu_env\n{second}": True,
        f"{first} Flags=nvidia_gpu_env\n{second} Flags=amd_gpu_env": True,
        f"{first} Flags=nvidia_gpu_env\n{second}": False,
        f"{first}\n{second}": False,
    }.items():
        cluster.write(CONF, lines)
        slurmd = cluster.run("LD_PRELOAD=/usr/lib/v2-only.so slurmd -G -N n1", root=True, check=False)
        assert ("fatal:" in slurmd.err) == is_refused == ("gres-refused" in names(check(cluster))), lines


@pytest.mark.any_release
def test_it_flags_a_node_on_which_nothing_can_be_mapped(lab):
    def said(cluster):
        return check(cluster)["findings"], cluster.run("srun --gpus=1 --gpu-remap true").err

    cluster = lab(plugin="gres_conf=/tmp/other.conf")
    cluster.write("/tmp/other.conf", "Name=gpu File=/dev/nvidia[0-7]")
    assert said(cluster) == ([], ""), "slurmd's own list is at hand"

    caps = [(gpu["minor"], one["caps"]) for gpu in load_node("mig6")["gpus"] for one in gpu["instances"]]
    lines = [f"Name=gpu MultipleFiles=/dev/nvidia{gpu},/dev/nvidia-caps/nvidia-cap[{a},{b}]" for gpu, (a, b) in caps]
    (finding,), warning = said(lab("mig6", changes={"gres_conf": lines, "fake_gpus": None, "gres": "gpu:6"}))
    assert finding["evidence"].startswith("no step on this node can be mapped") and "not remapped" in warning


@pytest.mark.any_release
def test_the_name_localhost_and_when_numa_node_as_socket_helps(lab):
    cluster = lab("crossed8", changes={"distances": [[10, 12], [12, 10]]})
    cluster.run("cp -r /etc/slurm conf; echo 'NodeName=localhost Name=gpu File=/dev/nvidia[0-7]' >conf/gres.conf")

    def report(node_line):
        cluster.run(f"sed -i 's/^NodeName=.*/NodeName=localhost Gres=gpu:8 {node_line}/' conf/slurm.conf")
        return check(cluster, "SLURM_CONF=/tmp/conf/slurm.conf")

    def suggests(node_line):
        return any("numa_node_as_socket" in note for note in report(node_line)["notes"])

    assert (report("")["node"], report("")["findings"]) == ("localhost", [])
    assert suggests("Sockets=1 CoresPerSocket=2") and not suggests("Sockets=2 CoresPerSocket=1")
    cluster.run("for file in /sys/bus/pci/devices/*/numa_node; do echo 0 >$file; done", root=True)
    assert not suggests("Sockets=1 CoresPerSocket=2")
