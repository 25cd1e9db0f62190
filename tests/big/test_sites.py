"""The same under other settings of Slurm, and with threads and cores that are set aside."""

import pytest
from big_node import WAYS, Launch
from machines import MACHINES
from test_job_scripts import FILLING, assert_remedies_work, assert_sound, remarks, remedies, sized

MOVED = [way.format("per-task,cpus,verbose") for way in WAYS.values()]
WHOLE = "--exclusive --gpus=8"


def shape(node, more):
    return {"shape": f"{node.node['shape']} {more}"}


def compared(node, launch, set_aside=0):
    """The tasks on stock Slurm, with the plugin and with `exec`, and what the plugin said."""
    results = node.launch(launch, "", *MOVED)
    stock, moved, by_exec = map(node.tasks, results)
    for tasks in (moved, by_exec):
        assert_sound(node, stock, tasks, set_aside)
    return stock, moved, by_exec, results[1]


def union(tasks):
    return set().union(*(task.cpus for task in tasks))


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("site", ["CR_CPU", "no ConstrainCores"])
def test_whole_and_shared_nodes(node, site):
    node.configure(
        **{"slurm_conf": ["SelectTypeParameters=CR_CPU"]} if site == "CR_CPU" else {"constrain_cores": False}
    )
    _, moved, by_exec, _ = compared(node, sized(FILLING["no CPU flags"], node.machine))
    assert all(task.is_near for task in moved + by_exec)
    # With one thread of each core, a job may use as many CPUs as another job has.
    half = len(node.machine.cpus) // node.machine.threads // 4
    stock, moved, by_exec, _ = compared(node, Launch(None, f"-n2 -c{half} --threads-per-core=1 --gpus=2"))
    assert union(moved) == union(by_exec) == union(stock)


@pytest.mark.parametrize("machine", [pytest.param("dgx", marks=pytest.mark.sample), "cloud"])
def test_a_site_that_counts_cores_as_cpus(node):
    node.configure(node=shape(node, "CPUs=16"))
    _, moved, by_exec, _ = compared(node, Launch(None, "-n4 -c2 --gpus-per-task=1"))
    assert [len(task.cpus) for task in moved + by_exec] == [4] * 8
    launch = sized(Launch("--exclusive --gpus={g}", "-n{g} -c1 --gpus-per-task=1"), node.machine)
    (result,) = node.launch(launch, MOVED[0])
    # Slurm takes each socket's lowest cores, which are near where a socket is one NUMA domain.
    expected = ["add --overcommit" in remark for remark in remarks(result)]
    assert expected == [True] * (node.machine.domains_in_socket > 1)
    assert_remedies_work(node, launch, result)


@pytest.mark.parametrize("machine", ["dgx"])
def test_a_site_that_tells_slurm_of_one_thread_in_each_core(node):
    node.configure(node={"shape": "Sockets=2 CoresPerSocket=8 ThreadsPerCore=1"})
    stock, moved, by_exec, _ = compared(node, Launch(WHOLE, "-n8 --gpus-per-task=1"))
    assert union(moved) == union(by_exec) == union(stock) == set(range(16))


@pytest.mark.parametrize("machine", ["dgx", "cloud"])
def test_flags_that_limit_or_widen_a_tasks_threads(node):
    node.configure()
    whole = f"--exclusive --gpus={len(node.machine.gpus)}"
    for flags, ways in {"--hint=nomultithread": MOVED, "--threads-per-core=1": MOVED[:1]}.items():
        for result in node.launch(Launch(whole, f"-n4 --preserve-env {flags}"), *ways):
            assert [(len(task.cpus), len(node.cores(task.cpus))) for task in node.tasks(result)] == [(4, 4)] * 4
    _, moved, by_exec, _ = compared(node, Launch(None, "-n4 -c1 --ntasks-per-core=1 --gpus-per-task=1"))
    assert [len(task.cpus) for task in moved + by_exec] == [2] * 8


@pytest.mark.parametrize("machine", ["dgx", "lumi"])
def test_specialised_cores_and_threads(node):
    node.configure(slurm_conf=["AllowSpecResourcesUsage=yes"], constrain_cores=False)
    for flag, set_aside in {"--core-spec=2": 0, "--thread-spec=3": 0, "--thread-spec=4": 2}.items():
        stock, moved, by_exec, result = compared(node, Launch(f"{WHOLE} {flag}", "-n8 --gpus-per-task=1"), set_aside)
        assert union(moved) == union(by_exec) == union(stock), flag
        assert len(remarks(result)) == (not all(task.is_near for task in moved))
    node.configure(node=shape(node, "CoreSpecCount=4"))
    stock, moved, by_exec, result = compared(node, Launch(WHOLE, "-n8 --gpus-per-task=1"))
    assert union(moved) == union(by_exec) == union(stock) and len(node.cores(union(stock))) % 4 == 0
    assert ["cores are set aside" in remark for remark in remarks(result)] == [True] * (
        not all(t.is_near for t in moved)
    )


@pytest.mark.parametrize("machine", ["cloud"])
def test_enforce_binding_makes_a_job_on_a_shared_node_wait_for_near_cores(node):
    node.configure()
    node.leave_free([0, 1])
    # Another job has one of those GPUs, and all the cores beside both.
    node.run("salloc -Q --no-shell -J beside --gpus=1 -n1 -c16 --gres-flags=enforce-binding")
    launch = Launch(None, "-n2 -c2 --gpus=1")
    (result,) = node.launch(launch, MOVED[0])
    assert not any(task.is_near for task in node.tasks(result))
    (remedy,) = remedies(result)
    (followed,) = launch.following(remedy)
    node.run("(until squeue -ht PD | grep -q .; do sleep 1; done; scancel -n beside) &>/dev/null &")
    assert all(task.is_near for task in node.tasks(*node.launch(followed, MOVED[0])))
    node.run("scancel --me")


@pytest.mark.parametrize("machine", ["dell"])
def test_numa_node_as_socket_brings_a_job_on_a_shared_node_near(node):
    node.configure()
    launch = Launch(None, "-n2 -c2 --gpus=1")
    (result,) = node.launch(launch, MOVED[0])
    (remedy,) = remedies(result)
    assert "SlurmdParameters=numa_node_as_socket" in remedy
    lines = [f"Name=gpu File=/dev/nvidia{at} Cores={4 * own}-{4 * own + 3}" for at, own in enumerate(node.machine.gpus)]
    node.configure(
        slurm_conf=["SlurmdParameters=numa_node_as_socket"],
        node={"shape": "Sockets=4 CoresPerSocket=4 ThreadsPerCore=2", "gres_conf": lines},
    )
    (followed,) = launch.following(remedy)
    assert all(task.is_near for task in node.tasks(*node.launch(followed, MOVED[0])))
