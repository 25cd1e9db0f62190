"""`gpu-remap check` holds Slurm's files against the node."""

import json
import re

import pytest
from cluster import PLUGIN, slow
from products import PROJECT, compile_c


def check(cluster, before="", flags=""):
    result = cluster.run(f"{before} gpu-remap check --json {flags}", check=False)
    report = json.loads(result.out)
    assert result.code == (1 if report["findings"] else 0)
    return report


def names(report):
    return sorted({finding["check"] for finding in report["findings"]})


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("reversed8", []),
        slow("crossed8", []),
        slow("shards8", []),
        slow("mig6", []),
        ("misordered8", ["gres-order"]),
        slow("amd8", ["gres-order"]),
        slow("intel6", ["gres-order"]),
        slow("typed4", ["gres-order"]),
        ("display5", ["unmanaged-device"]),
    ],
)
def test_the_labs_nodes(lab, node, expected):
    cluster = lab(node)
    report = check(cluster)
    assert names(report) == expected
    if report["gres_conf"] and node != "typed4":
        cluster.write("/tmp/corrected", "\n".join(report["gres_conf"]))
        assert names(check(cluster, flags="--gres-conf corrected")) == []
    if node == "misordered8":
        assert "Name=gpu File=/dev/nvidia3 Cores=0-23\n" in cluster.run("gpu-remap check", check=False).out


def test_wrong_cores_a_missing_device_and_an_unconstrained_node(lab):
    cluster = lab("crossed8", constrain="no")
    cluster.write(
        "/tmp/wrong", "Name=gpu File=/dev/nvidia[0-3] Cores=0-23\nName=gpu File=/dev/nvidia[4-6,9] Cores=0-11"
    )
    report = check(cluster, flags="--gres-conf wrong")
    assert names(report) == ["gres-cores", "missing-device", "unconstrained", "unmanaged-device"]
    cores = [finding["evidence"] for finding in report["findings"] if finding["check"] == "gres-cores"]
    assert ["only part of the socket" in evidence for evidence in cores] == [False] * 4 + [True] * 3
    assert cores[0] == "/tmp/wrong:1: /dev/nvidia0 has Cores=0-23, but is attached to cores 24-47"
    assert report["gres_conf"][0] == "Name=gpu File=/dev/nvidia0 Cores=24-47"


def test_plugstack_conf(lab, tmp_path):
    other = compile_c("const unsigned plugin_version = 23 << 16 | 11 << 8;", tmp_path / "other.so", "-shared")
    cluster = lab(copy=[f"{other}:/opt/old/gpu_remap.so"])
    cluster.run("mkdir /etc/slurm/more", root=True)
    cluster.write("/etc/slurm/more/pyxis.conf", "optional /opt/spank_pyxis.so")
    for lines, expected in {
        f"include more/*.conf\noptional {PLUGIN} default=repair": [],
        f"optional {PLUGIN}\ninclude /etc/slurm/more/*.conf": ["plugin-order"],
        f"optional {PLUGIN} default=reapir": ["plugstack"],
        "optional /opt/old/gpu_remap.so": ["plugin-version"],
        "optional /opt/absent/gpu_remap.so": ["plugin-version"],
        "# nothing": [],
    }.items():
        cluster.write("/etc/slurm/plugstack.conf", lines)
        assert names(check(cluster)) == expected, lines


@pytest.mark.any_release
def test_a_line_of_plugstack_conf_that_slurm_rejects(lab):
    cluster = lab()
    for text, fault in {
        f"\ufeffoptional {PLUGIN}": "byte-order mark",
        f"\ufeff# ours\noptional {PLUGIN}": "byte-order mark",
        f"optional\u00a0{PLUGIN}": "non-breaking",
        f"optional {PLUGIN}\u00a0default=repair": "non-breaking",
        f"optional {PLUGIN}\r": "Windows",
        f"Optional {PLUGIN}": "something other than",
        f"optional {PLUGIN} default=repair\r\n# caf\u00e9\u00a0": None,
    }.items():
        cluster.write("/etc/slurm/plugstack.conf", text)
        result = cluster.run("srun --gpu-remap true", check=False)
        assert bool(result.err) == bool(fault)
        assert [fault in finding["evidence"] for finding in check(cluster)["findings"]] == [True] * bool(fault)


@pytest.mark.any_release
def test_on_a_login_node_it_checks_the_plugin(lab):
    cluster = lab()
    cluster.run("rm -r /proc/driver/nvidia/gpus/* /dev/nvidia*", root=True)
    assert names(check(cluster, flags="--node-name n1")) == ["missing-device"]
    assert "login, which has no GPU" in cluster.run("gpu-remap check --node-name login").out
    cluster.run(f"sed -i s/optional/required/ /etc/slurm/plugstack.conf; rm {PLUGIN}", root=True)
    assert names(check(cluster, flags="--node-name login")) == ["plugin-version"]


@pytest.mark.any_release
def test_it_says_one_cause_once_and_vouches_only_for_what_it_read(lab):
    cluster = lab("crossed8", nodes=2)
    assert cluster.run("gpu-remap check").out.endswith("Slurm's other settings were not checked.\n")

    cluster.run("cp /etc/slurm/slurm.conf whole; sed -i 's/ Gres=gpu:8//' /etc/slurm/slurm.conf", root=True)
    (finding,) = check(cluster)["findings"]
    assert "has no Gres=" in finding["evidence"] and finding["remedy"].startswith("add Gres=gpu:8 ")
    cluster.write("/tmp/typed", "Name=gpu Type=a File=/dev/nvidia[0-5]\nName=gpu Type=b File=/dev/nvidia[6-7]")
    assert "add Gres=gpu:a:6,gpu:b:2 " in check(cluster, flags="--gres-conf typed")["findings"][0]["remedy"]

    cluster.run("sed s/Gres=gpu:8/Gres=gpu:4/ whole >/etc/slurm/slurm.conf", root=True)
    halves = "NodeName=n1 Name=gpu File=/dev/nvidia[0-3]\nNodeName=n2 Name=gpu File=/dev/nvidia[4-{}]"
    cluster.write("/etc/slurm/gres.conf", halves.format(7))
    assert [check(cluster, flags=f"--node-name {name}")["findings"] for name in ("n1", "n2")] == [[], []]
    cluster.write("/etc/slurm/gres.conf", halves.format(6))
    (finding,) = check(cluster, flags="--node-name n1")["findings"]
    assert "nvidia7" in finding["evidence"] and "nvidia6" not in finding["evidence"]

    cluster.run("cp whole /etc/slurm/slurm.conf", root=True)
    cluster.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia[0-7] Cores=0-11")
    assert cluster.run("gpu-remap check", check=False).out.count("remedy:") == 1


@pytest.mark.any_release
def test_it_names_the_cause_in_a_file_that_slurm_refuses_and_json_stays_json(lab):
    cluster = lab()
    cluster.run("cp -r /etc/slurm whole", root=True)
    for change, cause in {
        r"sed -i '1s/^/\xef\xbb\xbf/' gres.conf": "gres.conf:1: Slurm cannot use this line, which has a byte-order",
        r"sed -i '2s/^/\xc2\xa0/' cgroup.conf": "cgroup.conf:2: Slurm cannot use this line, which has a non-breaking",
        r"printf '\xef\xbb\xbf# ours\n' >more; echo Include /etc/slurm/more >>slurm.conf": "more:1: Slurm cannot",
        "echo AutoDetect=nvml >gres.conf": "has no gpu_nvml.so",
        "sed -i 's/Name=gpu/& Type=a6000/' gres.conf; sed -i s/gpu:8/gpu:rtx6000:8/ slurm.conf": "of type rtx6000",
        "echo Nmae=gpu >gres.conf": "unknown key 'Nmae'",
    }.items():
        cluster.run(f"cd /etc/slurm; {change}", root=True)
        report = check(cluster, flags="--node-name n1")
        cluster.run("cp whole/* /etc/slurm 2>/dev/null; true", root=True)
        assert any(cause in finding["evidence"] for finding in report["findings"]), change
        assert set(names(report)) <= {"file-refused", "gres-refused", "unreadable", "plugin-version"}


@pytest.mark.any_release
def test_a_finding_whose_remedy_was_followed_is_gone(lab):
    cluster = lab()
    cluster.run("mkdir -p /etc/slurm/plugstack.conf.d; rm /etc/slurm/plugstack.conf", root=True)
    cluster.write("/etc/slurm/plugstack.conf.d/zz-gpu-remap.conf", f"optional {PLUGIN} default=repair", mode="644")
    (inert,) = (finding for finding in check(cluster)["findings"] if finding["check"] == "plugstack")
    cluster.run(inert["remedy"], root=True)
    assert check(cluster)["findings"] == [] and cluster.uses(cluster.srun("--gpus=1 --gpu-remap")) == [[0]]


@pytest.mark.any_release
def test_huge_inputs_are_matched_or_refused_in_little_memory(lab):
    cluster = lab()
    lines = "for i in {1..10000}; do echo NodeName=a$i-[1-1000] NodeHostname=b$i-[1-1000]; done >>big/slurm.conf"
    cluster.run(f"cp -r /etc/slurm big; {lines}")
    report = check(cluster, "ulimit -v 300000; SLURM_CONF=big/slurm.conf")
    assert set(names(report)) <= {"plugin-version"}
    long_uuid = "(printf 's/GPU-/GPU-'; head -c 3000000 /dev/zero | tr '\\0' a; echo /) >edit; gpu-remap snapshot | sed '0,/GPU-/!s/GPU-/gpu-/' | sed -f edit"
    refused = cluster.run(f"{long_uuid} | (ulimit -v 300000; gpu-remap explain --snapshot - -n4096)", check=False)
    assert refused.code == 2 and "UUID of over 256 bytes" in refused.err


@pytest.mark.any_release
def test_it_names_the_default_in_force_and_ignores_findings_on_request(lab):
    cluster = lab(plugin="default=auto", constrain="no")
    report = check(cluster)
    assert report["default"] == "repair" and names(report) == ["plugstack", "unconstrained"]
    assert cluster.run("gpu-remap check --ignore plugstack", check=False).code == 1
    page = cluster.run("gpu-remap check --ignore unconstrained,plugstack").out
    assert "default=repair is in force" in page and ", ignored): " in page
    assert json.loads(cluster.run("gpu-remap check --json --ignore unconstrained --ignore plugstack").out) == report

    refused = cluster.run("gpu-remap check --ignore unconstraned", check=False)
    table = (PROJECT / "docs/command.md").read_text().split("| Findings |")[1].split("\n\n")[0]
    documented = re.findall("`([a-z-]+)`", " ".join(line.split("|")[1] for line in table.splitlines()[2:]))
    assert refused.code == 2 and f"[possible values: {', '.join(sorted(documented))}]" in refused.err


@pytest.mark.any_release
def test_names_in_capitals_and_duplicate_lines(lab):
    cluster = lab("shards8")
    cluster.run("cp -r /etc/slurm whole")
    for change, cause in {
        "sed -i s/Name=gpu/Name=GPU/ gres.conf": "Name=GPU has capitals",
        "sed -i s/Name=shard/name=Shard/ gres.conf": "Name=Shard has capitals",
        "sed -i s/Gres=gpu/Gres=GPU/ slurm.conf": "Gres=GPU has capitals",
        "printf 'AutoDetect=nvidia\\nName=gpu\\nName=gpu\\n' >gres.conf": "gres.conf:3: this line duplicates",
        "printf 'Name=gpu Count=4\\nNodeName=n1 Name=gpu Count=4\\n' >gres.conf": "gres.conf:2: this line duplicates",
    }.items():
        report = check(cluster, f"rm -rf try; cp -r whole try; (cd try; {change}); SLURM_CONF=try/slurm.conf")
        assert any(one["check"] == "gres-refused" and cause in one["evidence"] for one in report["findings"]), change


def test_the_lines_for_a_display_gpu_make_stock_slurm_right(lab):
    cluster = lab("display5", plugin=None)
    assert cluster.uses(cluster.srun("--gpus=2")) == [[-1, 0]]
    (finding,) = check(cluster)["findings"]
    line, kind, count = re.search(
        r"'(.*)' to gres.conf.* add (\S+) to GresTypes= and (\S+) to", finding["remedy"]
    ).groups()
    changes = {"gres_conf": [*cluster.node["gres_conf"], line], "more_gres": f",{count}"}
    cluster = lab("display5", None, changes, [f"GresTypes=gpu,{kind}"])
    assert check(cluster)["findings"] == []
    assert cluster.uses(cluster.srun("--gpus=2")) == [[0, 1]]
    assert cluster.uses(cluster.srun("--exclusive --gpus=4")) == [[0, 1, 2, 3]]
    assert cluster.sbatch("--exclusive", "task-report").reports[0]["open"] == "1,2,3,4"


@pytest.mark.any_release
def test_the_flags_that_it_names_leave_only_the_vendors_variable(lab):
    def followed(cluster, node, advice, **options):
        (flags,) = re.findall(r"set (Flags=\w+) on", advice)
        cluster = lab(node, None, {"gres_conf": [f"{line} {flags}" for line in cluster.node["gres_conf"]]}, **options)
        assert "Flags=" not in cluster.run("gpu-remap check", check=False).out.split("# Corrected")[0]
        cluster.leave_free([2, 3])
        return cluster, cluster.srun("--gpus=2")

    cluster = lab("crossed8", plugin=None)
    _, result = followed(cluster, "crossed8", " ".join(check(cluster)["notes"]))
    assert "ROCR_VISIBLE_DEVICES" not in result.out and "CUDA_VISIBLE_DEVICES=0,1" in result.out

    cluster = lab("amd8", plugin=None, constrain="no")
    (finding,) = (one for one in check(cluster)["findings"] if one["check"] == "gres-flags")
    cluster, result = followed(cluster, "amd8", finding["remedy"], constrain="no")
    assert sorted(cluster.uses(result)[0]) == [2, 3]
