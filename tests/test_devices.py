"""Other vendors, MIG, shards, MPS, and the ways of telling Slurm about GPUs."""

import pytest
from cluster import REPORTED, listed, slow
from judge import load_node

HELD = [1, 2, 3, 7]
MODES = ("repair", "by-rank", "per-task")
SELECTORS = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"}
# The plugin takes the devices from slurmstepd's own list, or else from Slurm's files.
BOTH_SOURCES = pytest.mark.parametrize("plugin", ["", "private=off"])


def assert_right(cluster, held, mode, result):
    """One task for each GPU, none of them bound by Slurm."""
    uses = cluster.uses(result)
    assert len(uses) == len(held), (held, mode)
    if mode == "per-task":
        assert sorted(uses) == [[index] for index in held], (held, mode)
    else:
        assert sorted(uses[0]) == held and uses == [uses[0]] * len(held), (held, mode)
    for report, gpus in zip(result.reports, uses):
        assert report["SLURM_STEP_GPUS"] == listed(sorted(gpus))
    if mode == "by-rank" and not result.messages:
        assert [report["GPU_REMAP_DEVICE"] for report in result.reports] == [str(rank) for rank in range(len(held))]


@pytest.mark.parametrize("node", ["amd8", slow("mi300"), slow("intel6"), slow("mig6"), slow("typed4")])
@pytest.mark.thorough
def test_every_subset_in_every_mode(lab, subsets, node):
    cluster = lab(node)
    for held in subsets(len(cluster.node["slurm_minors"])):
        cluster.leave_free(held)
        flags = f"-n{len(held)} --gpus-per-task=1"
        for mode in MODES:
            result = cluster.srun(f"{flags} --gpu-bind=none --gpu-remap={mode}", "GPU_REMAP_DEVICE")
            assert_right(cluster, held, mode, result)
            # Neither of these two runtimes can promise device N to rank N.
            assert len(result.messages) == (mode == "by-rank" and node in ("intel6", "mig6") and len(held) > 1)
        assert sorted(cluster.uses(cluster.srun(f"{flags} --gpu-remap=strict"))) == [[index] for index in held]


def test_amds_variables_stack(lab):
    cluster = lab("amd8")
    cluster.leave_free(HELD)
    flags = "-n4 --gpus-per-task=1 --gres-flags=allow-task-sharing"
    assert [] in cluster.uses(cluster.srun(flags))
    result = cluster.srun(f"{flags} --gpu-remap")
    assert sorted(cluster.uses(result)) == [[1], [2], [3], [7]]
    assert {report["CUDA_VISIBLE_DEVICES"] for report in result.reports} == {"0"}
    assert "HIP_VISIBLE_DEVICES" not in result.out
    result = cluster.srun("-n2 --gpus=4 --cpu-bind=map_cpu:1,0 --gpu-remap=per-task,uuid,strict")
    assert sorted(cluster.uses(result)[0]) == [2, 3]
    assert result.reports[0]["ROCR_VISIBLE_DEVICES"].startswith("GPU-")


def test_level_zero_keeps_by_rank_only_where_the_order_fits(lab):
    cluster = lab("intel6")
    cluster.leave_free([0, 4])
    run = "ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE srun -n2 -c2 --gpus=2 --gpu-remap=by-rank{} task-report GPU_REMAP_DEVICE"
    fitting = cluster.run(run.format(",strict --cpu-bind=map_cpu:0,1"))
    assert cluster.uses(fitting) == [[0, 4]] * 2 and fitting.reports[0]["ZE_AFFINITY_MASK"] == "0,1"
    crossed = cluster.run(run.format(" --cpu-bind=map_cpu:1,0"))
    assert [report["GPU_REMAP_DEVICE"] for report in crossed.reports] == ["1", "0"]
    assert len(crossed.messages) == 1 and "cannot reorder" in crossed.err


@pytest.mark.parametrize(("held", "shards"), [slow([5], 1), slow([5], 2), slow([2, 3], 4), slow(HELD, 8), ([0, 7], 3)])
def test_a_shard_job_neither_gains_nor_loses_a_gpu(lab, held, shards):
    cluster = lab("shards8", slurm_conf=["SelectTypeParameters=CR_Core,MULTIPLE_SHARING_GRES_PJ"])
    cluster.leave_free(held)
    for binding in ("", "--tres-bind=gres/shard:none"):
        for mode in MODES:
            result = cluster.srun(
                f"-n2 --gres=shard:{shards} {binding} --gpu-remap={mode},strict", "SLURM_SHARDS_ON_NODE"
            )
            uses = cluster.uses(result)
            assert sorted({gpu for gpus in uses for gpu in gpus}) == held
            assert mode == "per-task" or [sorted(gpus) for gpus in uses] == [held] * 2
            assert result.reports[0]["SLURM_SHARDS_ON_NODE"] == str(shards)
    bound = f"-n{shards} --tres-per-task=gres/shard:1"
    for mode in ("repair", "per-task"):
        assert cluster.uses(cluster.srun(f"{bound} --gpu-remap={mode}")) == cluster.can_open(cluster.srun(bound))


@pytest.mark.parametrize("constrain", [slow("yes"), "no"])
def test_mps_keeps_its_gpu_and_its_share(lab, constrain):
    changes = {"more_gres": ",mps:800", "gres_conf": ["Name=gpu File=/dev/nvidia[0-7]", "Name=mps Count=800"]}
    cluster = lab("shards8", changes=changes, slurm_conf=["GresTypes=gpu,mps"], constrain=constrain)
    cluster.leave_free([5])
    share = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
    results = [cluster.srun(f"-n2 --gres=mps:25 --gpu-remap={mode}", share) for mode in ("off", *MODES)]
    results += [cluster.run(f"srun -n2 --gres=mps:25 gpu-remap exec -- task-report {share}")]
    for result in results:
        assert cluster.uses(result) == cluster.uses(results[0]) and len(cluster.uses(result)[0]) == 1
        assert [report[share] for report in result.reports] == ["25"] * 2
    assert cluster.uses(cluster.sbatch("--gres=mps:25 --gpu-remap", "task-report")) == cluster.uses(results[0])[:1]


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("no_gpu_env", set()),
        slow("nvidia_gpu_env", {"CUDA_VISIBLE_DEVICES"}),
        ("nvidia_gpu_env,opencl_env", {"CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"}),
        slow("amd_gpu_env,intel_gpu_env", set()),
    ],
)
def test_flags_in_gres_conf_decide_which_variables_are_set(lab, flags, variables):
    cluster = lab("crossed8", changes={"gres_conf": [f"Name=gpu File=/dev/nvidia[0-7] Flags={flags}"]})
    cluster.leave_free(HELD)
    result = cluster.srun(f"{REPORTED} --gpu-remap=strict")
    assert cluster.uses(result) == [HELD] * 4
    assert result.reports[0].keys() & SELECTORS == variables
    assert_right(cluster, HELD, "per-task", cluster.srun(f"{REPORTED} --gpu-remap=per-task,strict"))


def detected(node, uuids=False):
    """Lines of fake_gpus.conf for the node, as its vendor's library would report it."""
    gpus, vendor = sorted(node["gpus"], key=lambda gpu: gpu["pci"]), node.get("vendor", "nvidia")
    path = "/dev/nvidia" if vendor == "nvidia" else "/dev/dri/renderD"
    for at, gpu in enumerate(gpus):
        links = listed(-(other == at) for other in range(len(gpus)))
        yield f"model|48|(null)|{links}|{path}{gpu['minor']}|{gpu['uuid'] if uuids else '(null)'}|{vendor}_gpu_env"


@pytest.mark.thorough
@BOTH_SOURCES
@pytest.mark.parametrize(
    ("name", "method"),
    [("misordered8", "nvml"), ("misordered8", "nvidia"), slow("amd8", "rsmi"), slow("intel6", "oneapi")],
)
def test_autodetect(lab, plugin, name, method):
    node = load_node(name)
    order = sorted(node["gpus"], key=lambda gpu: gpu["minor" if method == "nvidia" else "pci"])
    changes = {"gres_conf": [f"AutoDetect={method}"], "slurm_minors": [gpu["minor"] for gpu in order]}
    # Only this method runs without its vendor's library.
    cluster = lab(name, plugin, changes | ({} if method == "nvidia" else {"fake_gpus": list(detected(node))}))
    cluster.leave_free([1, 2, 5])
    for mode in ("repair", "per-task"):
        flags = "-n3 --gpus-per-task=1 --gpu-bind=none"
        assert_right(cluster, [1, 2, 5], mode, cluster.srun(f"{flags} --gpu-remap={mode},strict"))
        assert_right(
            cluster, [1, 2, 5], mode, cluster.run(f"srun {flags} gpu-remap exec --remap {mode},strict task-report")
        )


def test_gpus_that_slurm_names_by_uuid_stay_so(lab, build):
    node = load_node("reversed8")
    changes = {"gres_conf": ["AutoDetect=nvml"], "fake_gpus": list(detected(node, uuids=True))}
    if build.release >= "26.05":
        changes["gres_conf"].append("Name=gpu File=/dev/nvidia[0-7] Flags=env_uuid,nvidia_gpu_env")
    cluster = lab(changes=changes)
    cluster.leave_free(HELD)
    assert cluster.srun("--gpus=1").reports[0]["CUDA_VISIBLE_DEVICES"].startswith("GPU-")
    for mode in MODES:
        result = cluster.srun(f"{REPORTED} --gpu-remap={mode},strict", "GPU_REMAP_DEVICE")
        assert_right(cluster, HELD, mode, result)
        assert result.reports[0]["CUDA_VISIBLE_DEVICES"].startswith("GPU-")


@pytest.mark.thorough
@BOTH_SOURCES
@pytest.mark.parametrize(
    ("gres", "minors"), [("gpu:a100:2,gpu:t4:2", [1, 3, 0, 2]), slow("gpu:t4:2,gpu:a100:2", [0, 2, 1, 3])]
)
def test_two_models_in_either_type_order(lab, plugin, gres, minors):
    cluster = lab("typed4", plugin, {"gres": gres, "slurm_minors": minors})
    for asked, expected in {"t4:2": {0, 2}, "a100:2": {1, 3}, "t4:2,a100:2": {0, 1, 2, 3}}.items():
        for mode in MODES:
            result = cluster.srun(
                f"-n{len(expected)} --gpus={asked} --gpu-bind=none --gpu-remap={mode},strict", "GPU_REMAP_DEVICE"
            )
            assert_right(cluster, sorted(map(minors.index, expected)), mode, result)


@BOTH_SOURCES
def test_a_configless_node(lab, plugin):
    cluster = lab(plugin=plugin, configless=True)
    cluster.leave_free(HELD)
    assert cluster.run("test -e /etc/slurm/gres.conf", check=False).code == 1
    assert cluster.uses(cluster.srun(f"{REPORTED} --gpu-remap=strict")) == [HELD] * 4
    assert cluster.uses(cluster.run(f"srun {REPORTED} gpu-remap exec --remap strict task-report")) == [HELD] * 4


def test_an_unknown_kind_of_device_is_left_alone_with_a_warning(lab):
    cluster = lab(changes={"gres_conf": ["Name=gpu File=/dev/zero"], "gres": "gpu:1"})
    stock, asked = cluster.srun("-n2 --gpus=1"), cluster.srun("-n2 --gpus=1 --gpu-remap=per-task")
    assert asked.reports == stock.reports
    assert len(asked.messages) == 1 and "not remapped" in asked.err


@pytest.mark.parametrize("way", ["--gpu-remap", slow("gpu-remap exec --")])
def test_whole_gpus_beside_mig_instances_that_slurm_did_not_detect(lab, way):
    """Slurm then tells sharing tasks positions, of which 2 and 3 are also indices in this step."""
    gpus = load_node("reversed8")["gpus"][:5]
    gpus[4]["instances"] = load_node("mig6")["gpus"][0]["instances"][:2]
    caps = "/dev/nvidia7,/dev/nvidia-caps/nvidia-cap{},/dev/nvidia-caps/nvidia-cap{}"
    lines = [f"Name=gpu MultipleFiles={caps.format(*instance['caps'])}" for instance in gpus[4]["instances"]]
    lines += [f"Name=gpu File=/dev/nvidia{gpu['minor']}" for gpu in gpus[:4]]
    cluster = lab(changes={"gpus": gpus, "gres_conf": lines, "slurm_minors": [7, 7, 3, 2, 1, 0]})
    cluster.leave_free([2, 3, 4, 5])
    for flags in ("-n2 --gpus-per-task=2", "-n4 --gpus=4 --gpu-bind=map_gpu:3,2,1,0"):
        sharing = f"{flags} --gres-flags=allow-task-sharing"
        result = cluster.srun(f"{sharing} {way}")
        assert sorted(gpu for own in cluster.uses(result) for gpu in own) == [2, 3, 4, 5]
        assert cluster.uses(result) == cluster.uses(cluster.srun(sharing)) and result.err == ""
