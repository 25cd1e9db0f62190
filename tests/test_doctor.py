"""Each reported failure gets its finding, and is clean once the printed remedy is applied.

MPICH, Open MPI, mpi4py, UCX and Intel MPI are real. MVAPICH, Slurm's PMI library and SHARP are stand-ins made here.
"""

import json
import subprocess
import sys

import pytest
from cluster import REPORTED
from judge import load_node
from products import compile_c
from roots import CACHE, prepare_with_programs

pytestmark = pytest.mark.any_release
HELD = [1, 2, 3, 7]
LIBRARIES = "usr/lib/x86_64-linux-gnu"
MAIN = "int MPI_Init(int *, char ***), MPI_Finalize(void); int main(void) { return MPI_Init(0, 0) || MPI_Finalize(); }"
MPI = "int MPI_Init() { return 0; } int MPI_Finalize() { return 0; }"


def findings(cluster, setup, flags, program=""):
    result = cluster.run(f"{setup}\nsrun -Q {flags} gpu-remap doctor --json -- {program}", check=False)
    found = [finding for line in result.out.splitlines() for finding in json.loads(line)["findings"]]
    assert result.out and result.code == (1 if found else 0)
    return found


def assert_cured(cluster, setup, flags, program, check, evidence):
    found = findings(cluster, setup, flags, program)
    assert {finding["check"] for finding in found} == {check}
    assert evidence in found[0]["evidence"] and found[0]["certain"]
    assert findings(cluster, f"{setup}\n{found[0]['remedy']}", flags, program) == []
    return found


def library(directory, name, source, *flags):
    return compile_c(
        source, directory / name, "-w", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-Wl,--no-as-needed", *flags
    )


@pytest.fixture
def directory(as_root, tmp_path_factory):
    """A directory that the lab can show under its own name, and its user can read."""
    path = CACHE / "scratch" / tmp_path_factory.mktemp("files").name
    subprocess.run(["rm", "-rf", path.parent], check=True)
    path.mkdir(parents=True)
    return path


def test_a_healthy_job_prints_one_line(lab):
    cluster = lab(nodes=2)
    out = cluster.run("srun -N2 --ntasks-per-node=4 --gpus-per-node=4 gpu-remap doctor -- true").out
    (line,) = (line for line in out.splitlines() if not line.startswith("note ("))
    assert line.startswith("no finding in the GPUs, processes") and "only the step that doctor ran in" in line


def test_gpu_visibility(scattered):
    hidden = scattered.run(f"srun {REPORTED.removeprefix('-K')} gpu-remap doctor", check=False)
    assert hidden.out.count("allocated but hidden") == 1 and "(n1, tasks 0-3)" in hidden.out
    assert findings(scattered, "", f"{REPORTED} --gpu-remap") == []
    for flags, program, evidence in [
        ("-n4 --gpus-per-task=1", "", "breaks NCCL"),
        ("-n4 --gpus=2", "", "4 local ranks see 2 GPUs"),
        ("--gpus=1", "env CUDA_VISIBLE_DEVICES=0,4 true", "named but missing"),
        ("--gpus=2", "env ROCR_VISIBLE_DEVICES=1 true", "CUDA_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES"),
    ]:
        assert evidence in findings(scattered, "", flags, program)[0]["evidence"]
    assert findings(scattered, "", "-n4 --gpus-per-task=1 --gpu-bind=none --gpu-remap=per-task") == []
    assert findings(scattered, "", "-n4 --gpus=2 --gpu-remap=per-task") == []


def test_the_report_of_a_card_without_an_address_on_ten_nodes(lab):
    cards = load_node("reversed8")["nics"]
    cards[0] |= {"address": "10.1.0.1/24"}
    cards[3] |= {"up": False}
    cluster = lab(nodes=10, changes={"nics": cards})
    named, step = "export MV2_IBA_HCA=mlx5_2", "--ntasks-per-node=2 --gpus-per-node=2"
    found = assert_cured(cluster, named, f"-N10 {step}", "", "network-card", "mlx5_2, which has no IPv4 address")
    assert len(found) == 10 and "MV2_IBA_HCA=mlx5_0" in found[0]["remedy"]
    assert findings(cluster, named, f"-N1 {step}") == []
    assert (
        findings(cluster, "export MV2_IBA_HCA=mlx5_0 NCCL_IB_HCA=mlx5 UCX_NET_DEVICES=mlx5_1:1,lo", f"-N10 {step}")
        == []
    )
    assert_cured(cluster, "export UCX_NET_DEVICES=mlx5_3:1", step, "", "network-card", "is down")
    assert_cured(cluster, "export NCCL_IB_HCA==mlx5_0,mlx5_9", step, "", "network-card", "does not have")


def test_the_report_of_mpi4py_on_mvapich(lab, directory):
    pmi = library(directory, "libpmi2.so.0", "int PMI2_Init() { return 0; }")
    malloc = "void *__libc_malloc(unsigned long); void *malloc(unsigned long size) { return __libc_malloc(size); }"
    mpi = library(directory, "libmpi.so.12", MPI + malloc, pmi, "-Wl,-rpath,$ORIGIN")
    library(directory / "mpi4py", "MPI.cpython-313-x86_64-linux-gnu.so", "", mpi, "-Wl,-rpath,$ORIGIN/..")
    compile_c(MAIN, directory / "solver", mpi, f"-Wl,-rpath,{directory}")
    (directory / "solver.py").write_text("from mpi4py import MPI\n")
    cluster = lab(programs=True, bind=directory)
    python = f"python3 {directory}/solver.py"
    found = assert_cured(cluster, "", "-n2 --mpi=pmi2", python, "mpi-malloc", "loaded after libc.so.6")
    assert found[0]["remedy"] == f"export LD_PRELOAD={mpi}"
    assert_cured(
        cluster, "", "-n2", f"{directory}/solver", "mpi-launch", "links libpmi2, but the step runs with --mpi=none"
    )
    assert [finding["check"] for finding in findings(cluster, "", "-n2 --mpi=pmix", f"{directory}/solver")] == [
        "mpi-launch"
    ]


def test_the_report_of_two_sharps(lab, directory):
    for home, name in {"hpcx": "sharpd_hpcx_2.5.0", "system": "sharpd_2.4.5", "new": "sharpd_open"}.items():
        library(directory / home / "lib", "libsharp.so", f'const char *name = "{name}";')
    daemon = """#include <sys/socket.h>\n#include <sys/un.h>\n#include <unistd.h>
        int main(void) { struct sockaddr_un at = {AF_UNIX, "\\0sharpd_2.4.5"}; int s = socket(AF_UNIX, SOCK_STREAM, 0);
            return bind(s, (void *)&at, sizeof at) || listen(s, 1) || daemon(0, 0) || pause(); }"""
    compile_c(daemon, directory / "system/bin/sharpd")
    cluster = lab(bind=directory)
    asked = f"export HCOLL_ENABLE_SHARP=3 HPCX_SHARP_DIR={directory}"
    assert_cured(cluster, f"{asked}/hpcx", "-n2", "true", "sharp-daemon", "none listens")
    cluster.run(f"{directory}/system/bin/sharpd", root=True)
    found = assert_cured(
        cluster,
        f"{asked}/hpcx",
        "-n2",
        "true",
        "sharp-daemon",
        "sharpd_hpcx_2.5.0, but the one that listens is sharpd_2.4.5",
    )
    assert found[0]["remedy"] == f"export HPCX_SHARP_DIR={directory}/system"
    assert findings(cluster, f"{asked}/new", "-n2", "true") == []
    assert not findings(cluster, f"{asked}/absent", "-n2", "true")[0]["certain"]


@pytest.fixture
def intel_mpi(as_root):
    prefix = CACHE / "impi"
    if not (prefix / "bin/libfabric/fi_info").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--ignore-installed"]
        subprocess.run([*pip, "--prefix", prefix, "impi-rt==2021.6.0"], check=True)
    return prefix


@pytest.mark.slow
def test_the_report_of_intel_mpi_without_ucx(lab, build, intel_mpi):
    real = prepare_with_programs(build.release) / LIBRARIES
    ucx = [
        f"{real}/lib{name}:/srv/ucx/lib/lib{name}"
        for name in ("ucp.so.0", "ucs.so.0", "uct.so.0", "ucm.so.0", "numa.so.1")
    ]
    cluster = lab(bind=intel_mpi, copy=ucx)
    setup = (
        f"export I_MPI_ROOT={intel_mpi} LD_LIBRARY_PATH={intel_mpi}/lib/libfabric UCX_HOME=/srv/ucx FI_PROVIDER=mlx\n"
    )
    setup += f"export FI_PROVIDER_PATH={intel_mpi}/lib/libfabric/prov"
    found = assert_cured(cluster, setup, "-n2", "true", "fabric-provider", "libmlx-fi.so needs libucp.so.0")
    listing = f"{intel_mpi}/bin/libfabric/fi_info -l"
    assert "mlx:" not in cluster.run(f"{setup}\n{listing}", check=False).out
    assert "mlx:" in cluster.run(f"{setup}\n{found[0]['remedy']}\n{listing}").out

    assert findings(cluster, f"{setup} FI_PROVIDER='tcp;ofi_rxm'", "-n2") == []
    assert_cured(cluster, f"{setup} FI_PROVIDER=cxi", "-n2", "", "fabric-provider", "neither in")
    cluster.run(f"mkdir -p old/prov; cp {intel_mpi}/lib/libfabric/prov/libtcp-fi.so old/prov")
    mixed = f"{setup} FI_PROVIDER=tcp FI_PROVIDER_PATH=/tmp/old/prov"
    assert_cured(cluster, mixed, "-n2", "", "fabric-provider", "not part of I_MPI_ROOT")


@pytest.mark.slow
def test_no_false_alarm_on_debians_mpich_open_mpi_and_mpi4py(lab, build, directory):
    real = prepare_with_programs(build.release) / LIBRARIES
    for name, soname in {"mpich": "libmpich.so.12", "openmpi": "libmpi.so.40"}.items():
        compile_c(MAIN, directory / name, library(directory / "link", soname, MPI))
        assert (real / soname).exists()
    cluster = lab(programs=True, bind=directory)
    python = "python3 -c 'from mpi4py import MPI'"
    for kind, program in [("pmi2", f"{directory}/mpich"), ("pmix", f"{directory}/openmpi"), ("pmix", python)]:
        assert findings(cluster, "", f"-n2 --mpi={kind}", program) == []
        assert findings(cluster, "", "-n1", program) == []
        cluster.run(f"timeout 60 srun -n2 --mpi={kind} {program}")
        assert_cured(cluster, "", "-n2", program, "mpi-launch", "--mpi=none")
    for provider in ("tcp", "verbs", "sockets", "udp", "shm", "'tcp;ofi_rxm'"):
        assert findings(cluster, f"export FI_PROVIDER={provider}", "-n2 --mpi=pmix", python) == []
    assert findings(cluster, "", "-n2", "python3 -c 'print(1)'") == []
