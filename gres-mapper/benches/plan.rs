//! How long planning takes. Run with `cargo bench -p gres-mapper`.

#[path = "../tests/fixtures/mod.rs"]
mod fixtures;

use divan::{Bencher, black_box};
use fixtures::uniform;
use gres_mapper::{CpuSet, Domain, Node, Request, Step};

/// Bound tasks on a whole node of 8 NUMA domains, whose GPUs run against its CPUs.
fn facts(tasks: u32, gpus: u8) -> (Node, Step) {
    const CPUS: u32 = 512;
    let part =
        |at: u32, of: u32| (at * CPUS / of..((at + 1) * CPUS).div_ceil(of)).collect::<CpuSet>();
    let far = |from: u32, to: u32| {
        [32, 12, 10][usize::from(from / 4 == to / 4) + usize::from(from == to)]
    };
    let mut node = uniform(gpus);
    node.domains = (0..8)
        .map(|id| Domain::new(id, part(id, 8), (0..8).map(|to| far(id, to)).collect()))
        .collect();
    for (at, gpu) in (0..).zip(&mut node.gpus) {
        let numa = [3, 3, 1, 1, 7, 7, 5, 5][at * 8 / usize::from(gpus)];
        (gpu.locality.numa, gpu.locality.cpus) = (Some(numa), part(numa, 8));
    }
    let mut step = Step::new(
        node.indexed().map(|(index, _)| index).collect(),
        tasks as usize,
    );
    step.set_task_cpus((0..tasks).map(|task| part(task, tasks)).collect());
    step.cpus.allocated = Some((0..CPUS).collect());
    node.cores = (0..CPUS / 2).map(|core| part(core, CPUS / 2)).collect();
    (node, step)
}

const SIZES: [(u32, u8); 5] = [(2, 8), (8, 8), (48, 8), (480, 8), (512, 64)];

fn plan(bencher: Bencher, (tasks, gpus): (u32, u8), words: &str) {
    let ((node, step), request) = (facts(tasks, gpus), words.parse::<Request>().unwrap());
    bencher.bench(|| gres_mapper::plan(black_box(&node), black_box(&step), request).unwrap());
}

/// The arguments are tasks and GPUs.
#[divan::bench(args = SIZES)]
fn plan_by_rank(bencher: Bencher, size: (u32, u8)) {
    plan(bencher, size, "by-rank");
}

#[divan::bench(args = SIZES)]
fn plan_per_task(bencher: Bencher, size: (u32, u8)) {
    plan(bencher, size, "per-task");
}

#[divan::bench(args = SIZES)]
fn plan_per_task_with_cpus(bencher: Bencher, size: (u32, u8)) {
    plan(bencher, size, "per-task,cpus");
}

fn main() {
    divan::main();
}
