"""Options and fixtures for the tests that go through real Slurm."""

import os
import shutil
import subprocess
from collections import Counter

import pytest
from cluster import Cluster
from products import Build
from roots import CACHE


def pytest_addoption(parser):
    parser.addoption("--slurm", default="24.11", help="the Slurm release of the lab")
    parser.addoption("--profile", default="lab", help="cargo's profile for the plugin and the command")
    parser.addoption("--every", type=int, default=37, help="sweeps try every Nth subset of a node's GPUs")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    """In CI a skip is a failure."""
    report = (yield).get_result()
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[-1]}"


def pytest_terminal_summary(terminalreporter):
    """Says each reason for skipping once."""
    reasons = Counter(report.longrepr[-1] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")


@pytest.fixture(scope="session")
def build(request):
    return Build(request.config.getoption("--slurm"), request.config.getoption("--profile"))


@pytest.fixture(scope="session")
def as_root():
    if os.geteuid() != 0:
        pytest.skip("the Slurm lab needs root, to make namespaces, cgroups and device nodes")
    if not shutil.which("debootstrap"):
        pytest.skip("the Slurm lab needs debootstrap; 'make deps' installs it")


@pytest.fixture
def lab(as_root, build):
    """Starts a cluster, after ending the test's earlier one."""
    running = []

    def start(*arguments, **options):
        if running:
            running.pop().close()
        running.append(Cluster(build, *arguments, **options))
        return running[0]

    yield start
    if running:
        running.pop().close()


@pytest.fixture
def scattered(lab):
    """The reported node, with only the reported GPUs free."""
    cluster = lab()
    cluster.leave_free([1, 2, 3, 7])
    return cluster


@pytest.fixture
def subsets(request):
    """The non-empty subsets of so many GPUs, sampled by --every, the whole node first."""

    def of(count):
        every = max(1, request.config.getoption("--every") * (1 << count) // 256)
        return [[i for i in range(count) if mask >> i & 1] for mask in range((1 << count) - 1, 0, -every)]

    return of


@pytest.fixture
def apptainer(as_root):
    """Debian has no package, so it comes from conda-forge."""
    prefix = CACHE / "apptainer"
    if not (prefix / "bin/apptainer").exists():
        if not shutil.which("micromamba"):
            pytest.skip("Apptainer is installed with micromamba, which is not on PATH")
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "apptainer"], check=True)
    return prefix
