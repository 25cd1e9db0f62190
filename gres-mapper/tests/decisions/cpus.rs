//! The word `cpus`: which CPUs each task gets, and what it is told of them.

use crate::fixtures::unbound_task;
use gres_mapper::mapping::{Affinity, MemoryBinding, Outcome, Start};
use gres_mapper::slurm::CpuFacts;
use gres_mapper::slurm::cpu_bind::typed_form;
use gres_mapper::stock::Simulation;
use gres_mapper::{CpuSet, Node, Request, Step, StepKind, Task, examples};

use crate::fixtures::{assert_has, env, mapped, request, step, task, warnings};

/// An example node, with a second thread in each core if `threads` is 2.
pub fn node(name: &str, threads: u32) -> Node {
    let mut node = examples::node(name).unwrap();
    let cores: u32 = node.domains.iter().map(|domain| domain.cpus.len()).sum();
    let of_core = |core: u32| (0..threads).map(move |thread| core + thread * cores);
    node.cores = (0..cores).map(|core| of_core(core).collect()).collect();
    for domain in &mut node.domains {
        domain.cpus = domain.cpus.iter().flat_map(of_core).collect();
    }
    node
}

fn step_on(gpus: &str, tasks: usize, cpus: &str) -> Step {
    let mut step = step(gpus, tasks);
    step.cpus.allocated = Some(cpus)
        .filter(|list| !list.is_empty())
        .map(|list| list.parse().unwrap());
    step
}

/// `GPUS@CPUS` for each task.
fn shares(node: &Node, step: &Step, words: &str) -> String {
    let plan = gres_mapper::plan(node, step, request(words)).unwrap();
    let share = |rank| {
        let mapping = plan.map(&unbound_task(node, step, rank)).unwrap();
        format!(
            "{}@{}",
            mapping.indices(),
            mapping.cpus().map_or("-".into(), CpuSet::to_string)
        )
    };
    (0..step.tasks).map(share).collect::<Vec<_>>().join(" ")
}

fn affinity(node: &Node, step: &Step, words: &str, task: &Task) -> Option<Affinity> {
    let plan = gres_mapper::plan(node, step, request(words)).unwrap();
    plan.map(task).unwrap().affinity
}

#[test]
fn each_task_gets_its_share_of_the_nearest_cpus() {
    // The node and its threads per core, the step's GPUs, tasks, CPUs and -c, and what each task gets.
    for (name, threads, gpus, tasks, cpus, each, expected) in [
        (
            "perlmutter",
            1,
            "0-3",
            4,
            "0-63",
            None,
            "0@48-63 1@32-47 2@16-31 3@0-15",
        ),
        (
            "perlmutter",
            2,
            "0,3",
            2,
            "0-15,48-79,112-127",
            None,
            "0@48-63,112-127 3@0-15,64-79",
        ),
        // Rivals halve their domain, and fill up from the domains that have no GPU.
        (
            "dgx-a100",
            1,
            "0-3",
            4,
            "0-63",
            None,
            "0@0-7,48-55 1@32-39,56-63 2@8-23 3@24-31,40-47",
        ),
        (
            "dgx-a100",
            1,
            "0,1",
            2,
            "0-127",
            Some(12),
            "0@0-3,48-55 1@16-19,56-63",
        ),
        (
            "dgx-a100",
            1,
            "0-7",
            2,
            "0-127",
            None,
            "0,1,2,3@0-63 4,5,6,7@64-127",
        ),
        // The task that is left over goes where the CPUs are.
        (
            "perlmutter",
            1,
            "0,3",
            3,
            "0-7,48-51",
            None,
            "0@48-51 3@0-3 3@4-7",
        ),
        ("perlmutter", 1, "3", 3, "0-7", None, "3@0-2 3@3-5 3@6-7"),
        // An odd -c leaves a thread idle, unless cores are short.
        (
            "perlmutter",
            2,
            "3",
            2,
            "0-3,64-67",
            Some(3),
            "3@0-1,64 3@2-3,66",
        ),
        (
            "perlmutter",
            2,
            "3",
            2,
            "0-2,64-66",
            Some(3),
            "3@0-1,64 3@2,65-66",
        ),
        (
            "perlmutter",
            2,
            "3",
            3,
            "0-1,64-65",
            None,
            "3@0,64 3@1 3@65",
        ),
        // More tasks than CPUs, with or without a -c that cannot be met.
        (
            "perlmutter",
            1,
            "0,3",
            5,
            "0,48",
            None,
            "0@48 0@48 0@48 3@0 3@0",
        ),
        (
            "perlmutter",
            1,
            "3",
            4,
            "0,48",
            Some(4),
            "3@0 3@0 3@48 3@48",
        ),
        // A lone task may be a launcher.
        ("perlmutter", 1, "0,3", 1, "0-63", Some(2), "0,3@-"),
    ] {
        let mut step = step_on(gpus, tasks, cpus);
        step.cpus.per_task = each;
        assert_eq!(
            shares(&node(name, threads), &step, "per-task,cpus"),
            expected,
            "{name}: {gpus} on {cpus}"
        );
    }
}

#[test]
fn by_rank_keeps_one_list_and_spare_gpus_are_the_far_ones() {
    let node = node("perlmutter", 1);
    let three = step_on("0,3", 3, "0-7,48-51");
    assert_eq!(
        shares(&node, &three, "by-rank,cpus"),
        "3,0@0-3 3,0@48-51 3,0@4-7"
    );
    let mut two = step_on("0-3", 2, "0-31");
    two.options.gpus_per_task = Some(1);
    assert_eq!(shares(&node, &two, "per-task,cpus"), "2@16-31 3@0-15");
}

#[test]
fn without_numa_domains_the_gpus_local_cpus_decide() {
    let mut node = node("perlmutter", 1);
    node.domains.clear();
    assert_eq!(
        shares(&node, &step_on("0,3", 2, "0-3,48-51"), "per-task,cpus"),
        "0@48-51 3@0-3"
    );
}

#[test]
fn the_word_is_refused_with_a_mode_that_does_not_place() {
    for words in ["cpus", "repair,cpus", "cpus,off"] {
        let refusal = words.parse::<Request>().unwrap_err().to_string();
        assert!(
            refusal.contains("keeps Slurm's choice") && refusal.contains("per-task,cpus"),
            "{refusal}"
        );
    }
}

#[test]
fn cpus_stay_where_they_were_listed_are_unknown_or_the_tasks_are_not_placed() {
    let node = node("perlmutter", 1);
    for (words, typed, cpus, expected, said) in [
        (
            "per-task,cpus",
            "quiet,map_cpu:0,48",
            "0-63",
            "3@- 0@-",
            "--cpu-bind=map_cpu",
        ),
        (
            "per-task,cpus",
            "mask_ldom:1,8",
            "0-63",
            "3@- 0@-",
            "--cpu-bind=mask_ldom",
        ),
        ("per-task,cpus", "", "", "3@- 0@-", "cannot tell which CPUs"),
        ("per-task,cpus", "quiet,none", "0,48", "0@48 3@0", ""),
        ("per-task,cpus", "verbose,cores", "0,48", "0@48 3@0", ""),
        ("per-task", "", "0,48", "3@- 0@-", ""),
    ] {
        let mut step = step_on("0,3", 2, cpus);
        step.set_task_cpus(vec!["0".parse().unwrap(), "48".parse().unwrap()]);
        step.options.typed_cpu_bind = typed_form(typed);
        assert_eq!(shares(&node, &step, words), expected, "{words} {typed}");
        let warned = warnings(&node, &step, words, &task(&node, &step, 0, ""));
        assert!(
            warned.contains(said) && warned.is_empty() == said.is_empty(),
            "{warned}"
        );
    }

    let mut step = step_on("0,3", 2, "0-63");
    let confined = task(
        &node,
        &step,
        0,
        "SLURMD_TRES_BIND=gres/gpu:closest SLURM_STEP_GPUS=0,3",
    );
    assert_eq!(affinity(&node, &step, "per-task,cpus", &confined), None);
    assert!(warnings(&node, &step, "per-task,cpus", &confined).contains("keep their CPUs"));
    step.kind = StepKind::Launcher;
    assert_eq!(shares(&node, &step, "per-task,cpus"), "0,3@- 0,3@-");
}

#[test]
fn slurms_variables_and_local_memory_follow_the_task() {
    let (node, step) = (node("perlmutter", 2), step_on("0,3", 2, "0,48,64,112"));
    let all = "0x00010000000000010001000000000001";
    let slurms = format!(
        "SLURM_CPU_BIND=verbose,mask_cpu:{all} SLURM_CPU_BIND_VERBOSE=verbose SLURM_CPU_BIND_LIST={all}"
    );
    let masks = "0x00010000000000000001000000000000,0x00000000000000010000000000000001";
    assert_has(
        &mapped(
            &node,
            &step,
            "per-task,cpus",
            &task(&node, &step, 0, &slurms),
        ),
        &format!(
            "SLURM_CPU_BIND=verbose,mask_cpu:{masks} SLURM_CPU_BIND_TYPE=mask_cpu: SLURM_CPU_BIND_LIST={masks}"
        ),
    );
    let crowded = step_on("0,3", 200, "0-127");
    assert_has(
        &mapped(
            &node,
            &crowded,
            "per-task,cpus",
            &task(&node, &crowded, 0, &slurms),
        ),
        "SLURM_CPU_BIND SLURM_CPU_BIND_TYPE SLURM_CPU_BIND_LIST",
    );
    for (variables, prefer) in [
        ("", None),
        ("SLURM_MEM_BIND_TYPE=map_mem:", None),
        ("SLURM_MEM_BIND_TYPE=local", Some(false)),
        (
            "SLURM_MEM_BIND_TYPE=local SLURM_MEM_BIND_PREFER=prefer",
            Some(true),
        ),
    ] {
        let affinity = affinity(
            &node,
            &step,
            "per-task,cpus",
            &task(&node, &step, 0, variables),
        );
        assert_eq!(
            affinity.unwrap().memory,
            prefer.map(|prefer| MemoryBinding {
                domains: vec![3],
                prefer
            })
        );
    }
}

#[test]
fn a_step_uses_only_the_threads_that_it_asked_for() {
    for (counted, variables, expected) in [
        (4, "", "0-1,64-65"),
        (4, "SLURM_THREADS_PER_CORE=1", "0-1"),
        (4, "SLURM_THREADS_PER_CORE=2", "0-1,64-65"),
        (2, "", "0-1,64-65"),
    ] {
        let said = CpuFacts {
            allocated: "0-1,64-65".parse().unwrap(),
            counted: Some(counted),
            ..CpuFacts::default()
        };
        let mut step = step("0", 1);
        step.env = env(variables);
        said.describe(&mut step, &node("perlmutter", 2));
        assert_eq!(step.cpus.allocated.unwrap().to_string(), expected);
    }
}

#[test]
fn a_preferred_domain_is_the_gpus_unless_the_task_is_all_on_another_socket() {
    let node = node("dgx-a100", 1);
    for (cpus, expected) in [("0-63", 3), ("0-15", 3), ("64-79", 4)] {
        let step = step_on("0,1", 2, cpus);
        let task = task(
            &node,
            &step,
            0,
            "SLURM_MEM_BIND_TYPE=local SLURM_MEM_BIND_PREFER=prefer",
        );
        let affinity = affinity(&node, &step, "per-task,cpus", &task);
        assert_eq!(affinity.unwrap().memory.unwrap().domains, [expected]);
    }
}

#[test]
fn verbose_says_how_near_the_task_is() {
    // Task 0 runs on `own`, and its GPU is GPU 0, in domain 3.
    for (words, cpus, own, expected) in [
        ("repair", "0-63", "47-48", "CPUs 47-48, near"),
        ("repair", "0-63", "0", "CPUs 0, far"),
        ("repair", "0-63", "50", "CPUs 50, near"),
        ("per-task,cpus", "32-63", "0", "CPUs 48-63, near"),
    ] {
        let (node, mut step) = (node("perlmutter", 1), step_on("0,1", 2, cpus));
        step.set_task_cpus(vec![own.parse().unwrap(); 2]);
        let said = CpuFacts {
            allocated: step.cpus.allocated.clone().unwrap(),
            ..CpuFacts::default()
        };
        let simulation = Simulation::new(&node, step, Some(Default::default()), said);
        let launched = simulation
            .launch(gres_mapper::Action::Map(request(&format!(
                "{words},verbose"
            ))))
            .unwrap();
        let Outcome::Start(Start {
            report: Some(report),
            ..
        }) = &launched.tasks[0].1
        else {
            panic!("there is no report");
        };
        assert!(report.contains(expected), "{report}");
    }
}

#[test]
fn cores_with_a_thread_set_aside_leave_the_tasks_equal_shares() {
    let node = gres_mapper::examples::node("lumi-g").unwrap();
    for (allocated, each) in [
        ("48-52,112-114", 4),
        ("48-52,114-116", 4),
        ("48-52,112,114,116", 4),
        ("48-51,112-113", 3),
    ] {
        let mut step = gres_mapper::Step::new("0,1".parse().unwrap(), 2);
        step.cpus.allocated = Some(allocated.parse().unwrap());
        let plan = gres_mapper::plan(&node, &step, "per-task,cpus".parse().unwrap()).unwrap();
        let threads = [0, 1].map(|rank| {
            plan.map(&unbound_task(&node, &step, rank))
                .unwrap()
                .cpus()
                .unwrap()
                .len()
        });
        assert_eq!(threads, [each; 2], "{allocated}");
    }
}
