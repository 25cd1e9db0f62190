//! What `cpus` does with a node's threads, and what it tells the tasks that it must leave far.

use crate::harness::Srun;
use crate::nodes::with_threads;

/// The lowest 8 cores of each socket, as Slurm gives them to `-n8 -c4` on a DGX A100.
const LOWEST: &str = "0-7,64-71,128-135,192-199";

fn dgx(held: &'static str, job: Option<&'static str>, step: Option<&'static str>) -> Srun {
    let mut srun = Srun::on(with_threads("dgx-a100"), held);
    srun.job_cpus = job;
    srun.step_cpus = step;
    srun
}

#[test]
fn a_job_whose_nearer_cores_idle_gets_one_note_that_keeps_its_c_if_that_will_do() {
    let srun = dgx("0-7", None, Some(LOWEST));
    let ended = srun.run("-n8 -c4", "per-task,cpus,strict");
    ended.assert_warns_once("8 of a node's 8 tasks are far");
    ended.assert_warns_once("add --overcommit to srun, which keeps its -c");
    assert!(srun.run("-n8 -c4", "per-task").warnings.is_empty());
    dgx("0,1", None, Some("0-47,128-175"))
        .run("-n2 -c48", "per-task,cpus")
        .assert_warns_once("cores: use no -c, and --exclusive only on sbatch or salloc");
    assert!(
        dgx("0-7", None, None)
            .run("-n8", "per-task,cpus")
            .warnings
            .is_empty()
    );
}

#[test]
fn on_a_shared_node_there_is_a_remark_only_if_the_job_can_help_itself() {
    let srun = dgx(
        "0,1",
        Some("0-1,48-49,128-129,176-177"),
        Some("0-1,128-129"),
    );
    srun.run("-n2 -c2", "per-task,cpus")
        .assert_warns_once("add --overcommit");
    srun.run("-n2", "per-task,cpus")
        .assert_warns_once("no -c or --exact on srun");
    let with_other_steps = srun.with_env("SLURM_JOB_GPUS=0,1,2");
    with_other_steps
        .run("-n2 -c2", "per-task,cpus,verbose")
        .assert_warns_once("if no other step needs them");
    assert!(
        with_other_steps
            .run("-n2 -c2", "per-task,cpus")
            .warnings
            .is_empty()
    );
    assert!(
        dgx("0-7", Some(LOWEST), None)
            .run("-n8 -c4", "per-task,cpus")
            .warnings
            .is_empty()
    );
}

#[test]
fn a_far_task_has_a_remedy_or_is_told_that_there_is_none() {
    let perlmutter = |held, job| {
        let mut srun = Srun::on(with_threads("perlmutter"), held);
        srun.job_cpus = Some(job);
        srun
    };
    let mut h100 = Srun::on(with_threads("dgx-h100"), "4,5");
    h100.job_cpus = Some("0-1,112-113");
    for (srun, flags, words, ending) in [
        (
            dgx("0-7", None, None),
            "-n8",
            "repair",
            "use --gpu-remap=per-task,cpus",
        ),
        (
            dgx("0-7", None, None),
            "-n8 --cpu-bind=map_cpu:0",
            "by-rank,cpus",
            "use --gpu-remap=by-rank,cpus and no --cpu-bind",
        ),
        (
            dgx("0-7", None, Some(LOWEST)),
            "-n8 -c4",
            "per-task",
            "keeps its -c, with --gpu-remap=per-task,cpus",
        ),
        (
            dgx("0-7", Some(LOWEST), None),
            "-n8 -c4",
            "per-task,cpus",
            "take the whole node: use no -c, and --exclusive only on sbatch or salloc",
        ),
        (
            dgx("0-7", Some(LOWEST), None),
            "-n8",
            "per-task,cpus",
            "unless the job has that, and the other cores are set aside",
        ),
        (
            dgx("0,1", None, None),
            "-n64",
            "per-task,cpus",
            "too few cores near the GPU for so many tasks",
        ),
        (
            dgx("0,1", Some("0-1,128-129"), None),
            "-n2",
            "per-task,cpus",
            "no core near the GPU, so take the whole node: use no -c, and --exclusive only on sbatch or salloc",
        ),
        (
            dgx("0,1", None, None),
            "-n1",
            "per-task,cpus",
            "start a task for each GPU",
        ),
        (
            h100,
            "-n2",
            "per-task,cpus",
            "so add --gres-flags=enforce-binding to the job, which then waits for such cores",
        ),
        (
            perlmutter("0", "0-1,64-65"),
            "-n2",
            "per-task,cpus",
            "numa_node_as_socket, and add --gres-flags=enforce-binding to the job",
        ),
        (
            perlmutter("0,1", "0-1,64-65"),
            "-n2",
            "per-task,cpus",
            "use no -c, and --exclusive only on sbatch or salloc",
        ),
    ] {
        let warnings = srun.run(flags, &format!("{words},verbose")).warnings;
        let is_it = |said: &String| said.starts_with("for far tasks: ") && said.ends_with(ending);
        assert!(warnings.iter().any(is_it), "{flags} {words}: {warnings:?}");
    }
    dgx("0,1", None, None)
        .run("-n64", "per-task,cpus")
        .assert_warns_once("even the whole node");
    dgx("0,1", None, None)
        .run("-n1", "per-task,cpus")
        .assert_warns_once("one task runs on CPUs 0-255, far");
}

#[test]
fn a_task_with_cpus_on_another_socket_is_not_near() {
    let srun = Srun::on(with_threads("dgx-h100"), "0-7");
    assert!(srun.run("-n8", "per-task,verbose").reports[0].ends_with("CPUs 0-223, far"));
    assert!(srun.run("-n1", "per-task,verbose").reports[0].ends_with("CPUs 0-223, near"));
}

#[test]
fn tasks_get_all_the_threads_that_slurm_would_give_them_and_no_others() {
    let four_cores = dgx("0,1", Some("48-51,176-179"), None);
    let cpus = |srun: &Srun, flags: &str| {
        let ended = srun.run(flags, "per-task,cpus,strict");
        let cpus = ended.tasks.iter().map(|task| task.cpus.to_string());
        cpus.collect::<Vec<_>>().join(" ")
    };
    // Slurm counts cores, or gives each task whole ones.
    let counting_cores = Srun {
        counted: Some(4),
        ..four_cores.clone()
    };
    assert_eq!(
        cpus(&counting_cores, "-n2 -c2"),
        "48-49,176-177 50-51,178-179"
    );
    // As under --overcommit, which gives the step more cores than its -c needs.
    assert_eq!(cpus(&four_cores, "-n2 -c2"), "48,176 49,177");
    assert_eq!(cpus(&four_cores, "-n2 -c1"), "48,176 49,177");
    assert_eq!(cpus(&four_cores, "-n8 -c1"), "48 176 49 177 50 178 51 179");
    assert_eq!(
        cpus(&four_cores.with_env("SLURM_THREADS_PER_CORE=1"), "-n2"),
        "48-49 50-51"
    );
    // Slurm's own masks lack the last thread, as under --thread-spec.
    let mask = format!("bound=mask_cpu:0x7{}f{}", "0".repeat(31), "0".repeat(12));
    assert_eq!(
        cpus(&four_cores, &format!("-n2 {mask}")),
        "48,50,176,178 49,51,177"
    );
    assert_eq!(
        cpus(&four_cores, "-n2 bound=map_cpu:48,49"),
        "48-49,176-177 50-51,178-179"
    );
}
