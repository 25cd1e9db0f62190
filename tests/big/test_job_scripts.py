"""Jobs as sites print them, on every machine: each task's real CPUs and GPU, what it is told, and what `explain` says."""

import json
import re

import pytest
from big_node import WAYS, Launch, expand
from machines import MACHINES

# With {g} GPUs on the node, and {fit} CPUs or {cores} cores for each.
WHOLE = "--exclusive --gpus={g}"
EACH = "-n{g} --gpus-per-task=1"
FILLING = {
    "no CPU flags": Launch(WHOLE, EACH),
    "--cpu-bind=cores": Launch(WHOLE, f"{EACH} --cpu-bind=cores"),
    "--hint=nomultithread": Launch(WHOLE, f"{EACH} --hint=nomultithread"),
    "a -c that fills the node": Launch(f"{WHOLE} -n{{g}} -c{{fit}}", "--gpus-per-task=1"),
    "--threads-per-core and -c": Launch(WHOLE, f"{EACH} --threads-per-core=1 -c{{cores}}"),
}
OWNING = {
    "a -c that does not": Launch(f"{WHOLE} -n{{g}} -c2", "--gpus-per-task=1"),
    "--exclusive on srun": Launch(None, f"--exclusive {EACH}"),
    "an odd -c": Launch(WHOLE, f"{EACH} -c3"),
    "--overcommit": Launch(f"{WHOLE} -n{{g}} -c2", "--gpus-per-task=1 --overcommit"),
}
SHARING = {
    "a shared node": Launch(None, "-n{half} -c2 --gpus-per-task=1"),
    "all GPUs and few CPUs": Launch(None, f"{EACH} -c2"),
}
LAUNCHES = FILLING | OWNING | SHARING
SAMPLE = {("dgx", name) for name in ("no CPU flags", "a -c that does not", "--exclusive on srun")}
CASES = [
    pytest.param(machine, name, marks=[pytest.mark.sample] * ((machine, name) in SAMPLE))
    for machine in MACHINES
    for name in LAUNCHES
]


def sized(launch, machine):
    gpus, cpus = len(machine.gpus), len(machine.cpus)
    sizes = {"g": gpus, "half": gpus // 2, "fit": cpus // gpus, "cores": cpus // gpus // machine.threads}
    return Launch(launch.job and launch.job.format(**sizes), launch.step.format(**sizes))


def verdicts(result):
    """By task, whether `verbose` calls it near."""
    found = re.findall(r"gpu-remap: task (\d+): .*, (near|far)", result.err)
    return [text == "near" for _, text in sorted(found, key=lambda pair: int(pair[0]))]


def remedies(result):
    return re.findall(r"gpu-remap: for far tasks: (.*)", result.err)


def remarks(result):
    return [line for line in result.messages if not line.startswith(("gpu-remap: task ", "gpu-remap: for far"))]


def assert_sound(node, stock, moved, set_aside=0):
    """Tasks have GPUs and CPUs of their own, and as many threads as Slurm would have given them.

    Where so many threads are `set_aside` one by one, they are missing from the cores of the tasks beside them.
    """
    assert len({task.gpus[0] for task in moved}) == len(moved) == len(stock)
    used = set().union(*(task.cpus for task in moved))
    assert sum(len(task.cpus) for task in moved) == len(used)
    share = (
        len(set().union(*(task.cpus for task in stock))) // len(stock) // node.machine.threads * node.machine.threads
    )
    lacking = [max(0, min(len(was.cpus), share) - len(task.cpus)) for task, was in zip(moved, stock)]
    assert sum(lacking) <= set_aside and max(lacking) <= 1, [task.cpus for task in moved]


def assert_explained(node, launch, stock, moved):
    flags = f"-n{len(stock)} {launch.job or ''} {launch.step}"
    if launch.job:
        flags = re.sub(r"--exclusive --gpus=\d+", "", flags)
    elif "--exclusive" not in flags:
        # Which CPUs a job gets on a shared node is up to the scheduler.
        cpus = set().union(*(task.cpus for task in stock))
        held = sorted(task.gpus[0] for task in stock)
        flags += f" --step-cpus={','.join(map(str, cpus))} --allocation={','.join(map(str, held))}"
    explain = f"gpu-remap snapshot | gpu-remap explain --snapshot - --json {flags} --remap per-task,cpus"
    answer = json.loads(node.run(explain).out)
    for side, real in {"slurm": stock, "remapped": moved}.items():
        predicted = [(expand(task[side]["cpus"]), task[side]["gpus"], task[side]["near"]) for task in answer["tasks"]]
        assert predicted == [(task.cpus, task.gpus, task.is_near) for task in real], side
    return answer["warnings"]


def assert_remedies_work(node, launch, result):
    tasks = node.tasks(result)
    assert verdicts(result) == [task.is_near for task in tasks] and bool(remedies(result)) != all(verdicts(result))
    for remedy in (remedy for remedy in remedies(result) if "numa_node_as_socket" not in remedy):
        launches = list(launch.following(remedy))
        assert launches, remedy
        for followed in launches:
            (after,) = node.launch(followed, "--gpu-remap=per-task,cpus")
            assert all(task.is_near for task in node.tasks(after)), (remedy, followed)


@pytest.mark.parametrize(("machine", "name"), CASES)
def test_a_job_script(node, figures, name):
    node.configure()
    launch = sized(LAUNCHES[name], node.machine)
    ways = ["", "--gpu-remap=per-task", *(way.format("per-task,cpus,verbose,strict") for way in WAYS.values())]
    results = node.launch(launch, *ways)
    stock, placed, moved, by_exec = map(node.tasks, results)
    if name != "--overcommit":
        assert_sound(node, stock, moved)
    assert [(task.cpus, task.gpus) for task in by_exec] == [(task.cpus, task.gpus) for task in moved]
    assert [task.cpus for task in placed] == [task.cpus for task in stock]
    assert sum(task.is_near for task in moved) >= sum(task.is_near for task in placed)
    if name == "--overcommit":
        assert all(len(task.cpus) == 2 and task.is_near for task in moved)
    if "thread" in name:
        assert all(len(node.cores(task.cpus)) == len(task.cpus) for task in moved)

    all_near = all(task.is_near for task in moved)
    assert all_near or name not in FILLING
    for result in results[2:]:
        assert len(remarks(result)) == (not all_near and name in OWNING)
    assert_remedies_work(node, launch, results[2])
    assert [f"gpu-remap: {text}" for text in assert_explained(node, launch, stock, moved)] == remarks(results[2])

    figures[name]["tasks"] += len(stock)
    for way, tasks in {"off": stock, "per-task": placed, "per-task,cpus": moved}.items():
        figures[name][way] += sum(task.is_near for task in tasks)


@pytest.mark.parametrize(
    "machine", [pytest.param(name, marks=[pytest.mark.sample] * (name == "dgx")) for name in MACHINES]
)
def test_on_a_whole_node_every_task_is_near_with_all_half_or_one_of_the_gpus(node, figures):
    node.configure()
    count = len(node.machine.gpus)
    for name, tasks in {"all the GPUs": count, "half the GPUs": count // 2, "one GPU": 1}.items():
        launch = Launch(f"--exclusive --gpus={count}", f"-n{tasks} --gpus-per-task=1")
        results = node.launch(launch, "", *(way.format("per-task,cpus,strict") for way in WAYS.values()))
        stock, moved, by_exec = map(node.tasks, results)
        assert all(task.is_near for task in moved + by_exec) and not any(result.messages for result in results)
        assert sum(len(task.cpus) for task in moved) == len(set().union(*(task.cpus for task in moved)))
        assert_explained(node, launch, stock, moved)
        figures[name].update({"tasks": tasks, "off": sum(task.is_near for task in stock), "per-task,cpus": tasks})


@pytest.mark.parametrize("machine", ["dgx", "dell"])
def test_explain_follows_each_distribution(node):
    node.configure()
    for form in ("block:block", "block:fcyclic", "cyclic:cyclic", "plane=2"):
        for flags in ("-c4", "--cpu-bind=cores"):
            launch = sized(Launch(WHOLE, f"{EACH} {flags} -m {form}"), node.machine)
            assert_explained(node, launch, *map(node.tasks, node.launch(launch, "", "--gpu-remap=per-task,cpus")))


@pytest.mark.parametrize("machine", MACHINES)
def test_memory_cards_and_a_rank_that_needs_no_gpu(node):
    node.configure()
    count = len(node.machine.gpus)
    launch = Launch(f"--exclusive --gpus={count}", f"-n{count + 1}")
    ways = [f"--mem-bind=prefer,local {WAYS['plugin'].format('per-task,cpus,nic,spare-last,strict')}"]
    ways += [f"--mem-bind=local {WAYS['exec'].format('per-task,cpus,nic,spare-first,strict')}"]
    results = node.launch(launch, *ways)
    (*preferring, last), (first, *bound) = map(node.tasks, results)
    for spare, others in ((last, preferring), (first, bound)):
        assert spare.gpus == list(range(count)) and len(node.cores(spare.cpus)) == 1
        assert [task.gpus for task in others] == [[gpu] for gpu in range(count)]
        assert all(task.is_near and not task.cpus & spare.cpus for task in others)
        assert [task.report["UCX_NET_DEVICES"] for task in others] == [f"mlx5_{gpu}:1" for gpu in range(count)]
    assert [task.report["POLICY"] for task in preferring] == [f"prefer:{domain}" for domain in node.machine.gpus]
    for task in bound:
        domains = {node.machine.domain_of(node.machine.cpus[cpu]) for cpu in task.cpus}
        assert expand(task.report["POLICY"].removeprefix("bind:")) == domains
    assert not results[0].messages and not results[1].messages


# With a socket for each task, as on gh200, Slurm binds tasks unasked.
@pytest.mark.parametrize("machine", [name for name, one in MACHINES.items() if one.sockets != len(one.gpus)])
def test_without_the_word_cpus_unbound_tasks_are_far_and_the_remedy_is_that_word(node):
    node.configure()
    launch = sized(FILLING["no CPU flags"], node.machine)
    (result,) = node.launch(launch, "--gpu-remap=per-task,verbose")
    assert not any(task.is_near for task in node.tasks(result)) and not remarks(result)
    (flag,) = (remedy.removeprefix("use ") for remedy in remedies(result))
    assert all(task.is_near for task in node.tasks(*node.launch(launch, flag)))
