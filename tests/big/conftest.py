"""One big node at a time, and the figures of docs/support.md."""

from collections import Counter, defaultdict

import pytest
from big_node import BigNode

NEAR = defaultdict(Counter)


@pytest.fixture(scope="session")
def running(as_root):
    nodes = []
    yield nodes
    for node in nodes:
        node.close()


@pytest.fixture
def node(running, build, machine):
    if running and running[0].name != machine:
        running.pop().close()
    if not running:
        running.append(BigNode(build, machine))
    return running[0]


@pytest.fixture
def figures():
    return NEAR


def pytest_collection_modifyitems(items):
    """A machine takes a minute to start, so its tests run together."""
    items.sort(key=lambda item: getattr(item, "callspec", None) and item.callspec.params.get("machine") or "")


def pytest_terminal_summary(terminalreporter):
    for row, count in NEAR.items():
        shares = (f"{way} {100 * count[way] / count['tasks']:.0f}%" for way in count if way != "tasks")
        terminalreporter.write_line(f"near, of {count['tasks']} tasks in '{row}': {', '.join(shares)}")
