"""`exec --claim`, and the other launches that have no rank of Slurm's."""

import pytest

any_release, thorough = pytest.mark.any_release, pytest.mark.thorough
HELD = [1, 2, 3, 7]
CLAIM = "gpu-remap exec --claim"
# Reports itself, and ends only when as many runs as its argument says have started.
TOGETHER = """#!/bin/bash
task-report "${@:2}" >report$$
for _ in $(seq 200); do (($(cat report* | wc -l) >= $1)) && exit; sleep 0.05; done; echo timeout >&2
"""
# Logs its start and its end, and lasts as long as its argument says.
LOGGED = """#!/bin/bash
echo "$EPOCHREALTIME 1 $GPU_REMAP_PCI_IDS" >>log; sleep "$1"; echo "$EPOCHREALTIME -1 $GPU_REMAP_PCI_IDS" >>log
"""


def start(lab, *node, free=HELD, **options):
    cluster = lab(*node, **options)
    cluster.leave_free(free)
    cluster.write("/usr/bin/together", TOGETHER)
    cluster.write("/usr/bin/logged", LOGGED)
    return cluster


@pytest.fixture
def cluster(lab):
    return start(lab)


def job(cluster, script, flags="--gpus=4"):
    result = cluster.sbatch(flags, f"rm -f report* log; {script}\nwait; cat report* 2>/dev/null; true")
    assert "timeout" not in result.err
    return result


def loop(count, command):
    return f"for _ in $(seq {count}); do {command} & done"


def used(cluster, result):
    return sorted(gpu for (gpu,) in cluster.uses(result))


def most_at_once(log):
    """For each GPU in the log of `logged`."""
    now, most = {}, {}
    for _, change, gpu in sorted(map(str.split, log.splitlines())):
        now[gpu] = now.get(gpu, 0) + int(change)
        most[gpu] = max(most.get(gpu, 0), now[gpu])
    return sorted(most.values())


@any_release
@pytest.mark.parametrize(("node", "constrain"), [("crossed8", "yes"), ("crossed8", "no"), ("amd8", "no")])
def test_runs_spread_over_the_gpus_that_they_may_use(lab, node, constrain):
    cluster = start(lab, node, constrain=constrain)
    whole = cluster.uses(job(cluster, "gpu-remap exec task-report"))[0]
    result = job(cluster, loop(8, f"{CLAIM} together 8"))
    assert len(whole) == 4 and used(cluster, result) == sorted(whole * 2) and not result.messages
    name = "ROCR" if node == "amd8" else "CUDA"
    narrow = f"IFS=, read -a all <<<${name}_VISIBLE_DEVICES; {name}_VISIBLE_DEVICES=${{all[1]}},${{all[3]}}"
    if name == "ROCR":
        # HIP would apply these on top of that list.
        narrow += "; unset CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL"
    assert used(cluster, job(cluster, f"{narrow}; {loop(4, f'{CLAIM} together 4')}")) == sorted(whole[1::2] * 2)


@any_release
def test_200_runs_never_exceed_the_limit_and_leave_only_two_empty_files(cluster):
    script = f"{loop(200, f'{CLAIM}=2 logged 0.1')}; wait; cat log"
    result = job(cluster, script)
    assert len(result.out.splitlines()) == 400 and most_at_once(result.out) == [2] * 4 and not result.messages
    assert cluster.run("find /tmp/gpu-remap-claims.* -type f -printf '%s '").out == "0 0 "


@any_release
@thorough
def test_the_least_used_gpu_is_found_by_the_number_of_runs(cluster):
    script = f"""for run in 0 1 2 3 4 5; do {CLAIM} sh -c 'echo >started; exec sleep 60' & pid[run]=$!; until rm started 2>/dev/null; do sleep 0.02; done; done
        kill ${{pid[0]}} ${{pid[3]}} ${{pid[4]}}; wait ${{pid[0]}} ${{pid[3]}} ${{pid[4]}}
        {loop(2, f"{CLAIM} together 2 SLURM_STEP_GPUS")}; until [[ $(cat report* | wc -l) = 2 ]]; do sleep 0.05; done; kill ${{pid[@]}}"""
    first = cluster.uses(job(cluster, "task-report"))[0]
    assert used(cluster, job(cluster, script)) == sorted([first[0], first[3]])


@any_release
def test_a_claim_ends_with_its_process_and_a_waiting_run_is_an_ordinary_process(cluster):
    script = f"""{CLAIM}=1 bash -c 'exec 3>/dev/null 4>&3 5>&3; sleep 60 & echo $! >child; exec sleep 60' & holder=$!
        until [[ -s child ]]; do sleep 0.02; done
        {CLAIM}=1 echo wrong & stopped=$!; sleep 0.3; kill -STOP $stopped
        {CLAIM}=1 echo wrong & ended=$!; sleep 0.3; kill $ended; wait $ended; echo $?
        {CLAIM}=1 echo next & next=$!; sleep 0.3; echo first
        kill -KILL $holder; wait $next; kill -KILL $stopped $(cat child)"""
    assert job(cluster, script, "--gpus=1").out.split() == ["143", "first", "next"]


@any_release
@thorough
def test_a_run_can_start_runs_and_stays_on_its_gpu(cluster):
    for inner in (
        f"{CLAIM}=1",
        f"timeout 20 {CLAIM}=1 timeout 20 {CLAIM}=1",
        "gpu-remap exec --remap nic",
        "timeout 20 gpu-remap exec",
    ):
        assert used(cluster, job(cluster, loop(4, f"{CLAIM}=1 {inner} together 4"))) == HELD, inner


@any_release
@thorough
def test_it_works_under_each_launcher(lab):
    cluster = start(lab, programs=True)
    run = f"{CLAIM} -- together 4"
    cluster.write("/tmp/coupled", f"0-3 true\n4-7 {run}\n")
    for script in [
        f"mpirun.mpich -np 4 {run} : -np 4 true",
        f"mpirun.mpich -np 3 true : -np 4 {run}",
        "srun --multi-prog coupled",
        "srun --gpu-bind=none --multi-prog coupled",
        f"seq 4 | xargs -P4 -I{{}} {run}",
        f"seq 4 | parallel -j4 -N0 {run}",
        f"srun -n1 --gpu-remap=by-rank,torch bash -c '{loop(4, run)}; wait'",
        f"srun -n2 --gpus-per-task=2 bash -c '{loop(2, run)}; wait'",
        f"for _ in 1 2; do srun -n1 --overlap bash -c '{loop(2, run)}; wait' & done",
    ]:
        result = job(cluster, script, "-n8 --gpus=4")
        assert used(cluster, result) == HELD and not result.messages, script
    brief = f"mpirun.mpich -np 4 {CLAIM} -- printenv SLURM_STEP_GPUS : -np 4 true"
    assert sorted(map(int, job(cluster, brief, "-n8 --gpus=4").out.split())) == HELD
    outside = cluster.run(f"export SLURM_PROCID=0; rm report*; {loop(16, f'{CLAIM}=2 together 16')}; wait; cat report*")
    assert used(cluster, outside) == sorted([*range(8)] * 2)


@any_release
@thorough
def test_it_takes_cpus_nic_and_mps(lab):
    free = [1, 2, 5, 7]
    cluster = start(lab, "crossed8", free=free, vendors=True)
    cluster.write(
        "/usr/bin/client",
        "#!/bin/bash\nread -r _ status < <(cuda-devices 0)\nstatus=$status exec together 8 status UCX_NET_DEVICES",
    )
    for limit in ("", "=2"):
        result = job(
            cluster,
            loop(8, f"{CLAIM}{limit} --remap cpus,nic,mps,strict client"),
            "--gpus=4 -c16 --gres-flags=disable-binding",
        )
        assert used(cluster, result) == sorted(free * 2) and not result.messages
        for report, (gpu,) in zip(result.reports, cluster.uses(result)):
            assert (report["status"], report["cpus"]) == ("mps=1", str(cluster.gpu(gpu)["numa"]))
            assert report["UCX_NET_DEVICES"]


@any_release
@thorough
def test_a_run_in_a_container_keeps_its_claim(lab, apptainer):
    cluster = start(lab, programs=True, bind=apptainer)
    inside = f"{apptainer}/bin/apptainer -s exec /srv/image"
    script = f"{CLAIM}=1 {inside} sh -c 'echo >/tmp/up; sleep 1; echo first' & until [[ -e /tmp/up ]]; do sleep 0.02; done; {CLAIM}=1 echo next"
    assert job(cluster, script, "--gpus=1").out.split() == ["first", "next"]


@any_release
@thorough
def test_no_other_user_or_job_can_block_a_claim(lab):
    cluster = start(lab, constrain="no")
    cluster.run("mkdir -m777 /tmp/gpu-remap-claims.2000; touch /tmp/gpu-remap-claims.2000/runs", root=True)
    # Outside a job, this user has a run on every GPU.
    cluster.run(
        f"{loop(8, f'setsid {CLAIM}=1 logged 60 &>/dev/null')}; until [[ $(wc -l <log) = 8 ]]; do sleep 0.05; done"
    )
    cluster.run("rm -r /tmp/gpu-remap-claims.2000", root=True)
    assert cluster.run(f"timeout 0.5 {CLAIM}=1 true", check=False).code == 124
    assert used(cluster, job(cluster, loop(4, f"{CLAIM}=1 together 4"))) == HELD


@any_release
def test_what_cannot_be_claimed_is_refused(cluster):
    for command, code, cause in [
        (f"srun {CLAIM}", 1, "no GPU to claim"),
        (f"srun --gpus=2 env CUDA_VISIBLE_DEVICES= {CLAIM}", 1, "no GPU to claim"),
        (f"srun --gpus=2 env CUDA_VISIBLE_DEVICES=5 {CLAIM}", 1, "not the task's"),
        (f"{CLAIM}=0", 2, "1..=1000"),
        (f"{CLAIM} --remap by-rank", 2, "implies per-task"),
        (f"{CLAIM} --remap torch", 2, "need a rank"),
    ]:
        result = cluster.run(f"{command} echo started", check=False)
        assert (result.code, result.out) == (code, "") and cause in result.err, command


@any_release
def test_exec_says_when_it_has_no_rank(cluster):
    place = "gpu-remap exec --remap per-task,mps,strict task-report"
    for script in (
        place,
        f"srun -n1 sh -c '{place}; true'",
        f"srun -n1 --gpu-remap=per-task,mps,strict sh -c '{place}; true'",
    ):
        result = job(cluster, script)
        notes = [line for line in result.messages if "no rank" in line]
        assert len(notes) == 1 and "keeps all 4 GPUs" in notes[0] and "--claim" in notes[0], script
        assert [sorted(gpus) for gpus in cluster.uses(result)] == [HELD]
    place = place.replace(",mps", "")
    for script in (f"srun -n1 {place}", f"CUDA_VISIBLE_DEVICES=1 {place}", "gpu-remap exec --remap auto true"):
        assert not job(cluster, script).messages, script


@any_release
def test_a_scripts_local_rank_counts_in_a_shell_that_has_ours(cluster):
    slots = "seq 4 | xargs -P4 -I{} --process-slot-var=LOCAL_RANK gpu-remap exec --remap per-task together 4 LOCAL_RANK RANK"
    for shell in ("by-rank,torch", "local-rank"):
        for size in ("", "export LOCAL_WORLD_SIZE=4;"):
            result = job(cluster, f"srun -n1 --gpu-remap={shell} sh -c '{size} {slots}'")
            assert used(cluster, result) == HELD and not result.messages, (shell, size)
            assert sorted(report["LOCAL_RANK"] for report in result.reports) == list("0123")
            assert size or not any("RANK" in report for report in result.reports)
