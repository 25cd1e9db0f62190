//! Every allocation and binding, against the oracle. To add one, copy `the_reported_job`.

mod oracle;

mod fixtures;

use fixtures::{unbound_task, uniform};
use std::cell::RefCell;
use std::collections::HashMap;

use gres_mapper::slurm::verify_others_are_closed;
use gres_mapper::{
    DeviceFile, DeviceMinor, Domain, Gpu, Gres, GresIndex, Node, PciAddress, Srun, Step, Task,
    Vendor,
};
use oracle::{Binding, Machine, commas};

fn machine(by_pci: &[u32], by_index: &[u32]) -> Machine {
    Machine {
        by_pci: by_pci.to_vec(),
        by_index: by_index.to_vec(),
        constrained: true,
    }
}

fn file(minor: &u32) -> DeviceFile {
    DeviceFile::Nvidia(DeviceMinor(*minor))
}

fn node(machine: &Machine) -> Node {
    let gpu = |(bus, minor): (u16, &u32)| {
        Gpu::new(
            Vendor::Nvidia,
            DeviceMinor(*minor),
            PciAddress::new(0, bus << 8),
        )
    };
    let mut node = Node::with_gpus((1..).zip(&machine.by_pci).map(gpu).collect());
    node.gres = machine
        .by_index
        .iter()
        .map(|minor| Gres::new(vec![file(minor)]))
        .collect();
    node.constrained = machine.constrained;
    let cpu = |id: u32| [id].into_iter().collect();
    node.domains = (0..2)
        .map(|id| Domain::new(id, cpu(id), Vec::new()))
        .collect();
    for (index, gres) in (0..).zip(&mut node.gres) {
        gres.cpus = cpu(index % 2);
    }
    node
}

/// `words` are the flag's, or `default=` and the site's. A launch is quicker than parsing its line.
fn srun(flags: String, words: &str) -> Srun {
    thread_local!(static PARSED: RefCell<HashMap<String, Srun>> = RefCell::default());
    let parse = |line: String| {
        PARSED.with_borrow_mut(|parsed| {
            let srun = parsed
                .entry(line)
                .or_insert_with_key(|line| line.parse().unwrap());
            srun.clone().slurm("26.05".parse().unwrap())
        })
    };
    match words.strip_prefix("default=") {
        Some(words) => parse(flags).site_default(words.parse().unwrap()),
        None => parse(format!("{flags} --gpu-remap={words}")),
    }
}

/// For each task: the GRES indices that CUDA gives it after the mapping, and those that Slurm meant.
fn map(
    machine: &Machine,
    held: &[u32],
    binding: Binding,
    tasks: usize,
    words: &str,
) -> Vec<(Vec<u32>, Vec<u32>)> {
    let Some(flags) = machine.flags(held, binding, tasks) else {
        return Vec::new();
    };
    let allocation = held.iter().copied().map(GresIndex).collect();
    let launch = srun(flags, words).run(&node(machine), allocation).unwrap();
    let one = |rank: usize| {
        let started = machine.start(held, binding, tasks, rank);
        let stock = launch.stock[rank].env("CUDA_VISIBLE_DEVICES");
        assert_eq!(
            stock,
            started.list.as_deref(),
            "{held:?} {binding:?} {tasks}"
        );

        let task = &launch.remapped[rank];
        let list = task.env("CUDA_VISIBLE_DEVICES");
        let used = machine.cuda(&started.open, list);
        assert!(task.starts() && task.warnings().is_empty(), "{task:?}");
        assert_eq!(task.gpus().to_string(), commas(&used));
        if words.starts_with("default=") {
            let was_right = sorted(&machine.cuda(&started.open, stock)) == started.meant;
            assert_eq!(
                *task == launch.stock[rank],
                was_right,
                "{held:?} {binding:?} {tasks}"
            );
            return (used, started.meant);
        }
        assert_eq!(task.env("SLURM_STEP_GPUS").unwrap(), commas(&sorted(&used)));
        assert_eq!(task.env("GPU_DEVICE_ORDINAL"), list);
        assert_eq!(task.env("ROCR_VISIBLE_DEVICES"), None);
        // It is fixed wherever a number has to mean one GPU and not another.
        let is_placed = !words.ends_with("repair") && tasks > 1;
        assert_eq!(
            task.env("CUDA_DEVICE_ORDER").is_some(),
            machine.constrained && (is_placed || used.len() < started.open.len())
        );
        (used, started.meant)
    };
    (0..tasks).map(one).collect()
}

fn sorted(indices: &[u32]) -> Vec<u32> {
    let mut indices = indices.to_vec();
    indices.sort_unstable();
    indices
}

fn subsets(count: usize) -> impl Iterator<Item = Vec<u32>> {
    (1u32..1 << count).map(move |mask| {
        (0..count as u32)
            .filter(|index| (mask >> index) & 1 == 1)
            .collect()
    })
}

fn assert_repaired(machine: &Machine, held: &[u32], tasks: usize) {
    // The default keeps Slurm's numbers, which are right only if gres.conf lists all GPUs in PCI order.
    let default = (machine.by_index == machine.by_pci).then_some("default=repair");
    for binding in Binding::ALL {
        for words in ["repair"].into_iter().chain(default) {
            for (used, meant) in map(machine, held, binding, tasks, words) {
                let order = &machine.by_index;
                assert_eq!(
                    sorted(&used),
                    meant,
                    "{words}: {tasks} tasks on {held:?} of {order:?} with {binding:?}"
                );
            }
        }
    }
}

fn assert_placed(machine: &Machine, held: &[u32], tasks: usize) {
    let lists = map(machine, held, Binding::None, tasks, "by-rank");
    assert!(
        lists
            .iter()
            .all(|(used, _)| *used == lists[0].0 && sorted(used) == held),
        "{held:?}"
    );
    let shares: Vec<_> = map(machine, held, Binding::None, tasks, "per-task")
        .into_iter()
        .map(|(used, _)| used)
        .collect();
    let users = held
        .iter()
        .map(|index| shares.iter().filter(|share| share.contains(index)).count());
    assert_eq!(shares.concat().len(), tasks.max(held.len()));
    for counts in [
        users.collect::<Vec<_>>(),
        shares.iter().map(Vec::len).collect(),
    ] {
        let (least, most) = (counts.iter().min().unwrap(), counts.iter().max().unwrap());
        assert!(*least >= 1 && most - least <= 1, "{shares:?} of {held:?}");
    }
}

fn assert_all_right(machine: &Machine) {
    for held in subsets(machine.by_index.len()) {
        for tasks in 1..=2 * held.len() {
            assert_repaired(machine, &held, tasks);
            assert_placed(machine, &held, tasks);
        }
    }
}

const REVERSED: [u32; 8] = [3, 2, 1, 0, 7, 6, 5, 4];

#[test]
fn the_reported_job() {
    let machine = machine(&REVERSED, &REVERSED);
    let stock = machine.start(&[1, 2, 3, 7], Binding::None, 4, 0);
    assert_eq!(machine.cuda(&stock.open, stock.list.as_deref()), [2, 3, 7]);
    assert_eq!(
        map(&machine, &[1, 2, 3, 7], Binding::None, 4, "repair")[0].0,
        [1, 2, 3, 7]
    );
}

#[test]
fn every_subset_of_eight() {
    assert_all_right(&machine(&REVERSED, &REVERSED));
}

#[test]
fn every_subset_of_eight_listed_by_minor() {
    assert_all_right(&machine(&REVERSED, &[0, 1, 2, 3, 4, 5, 6, 7]));
}

#[test]
#[ignore = "takes half a minute; `make test-all` runs it"]
fn every_subset_of_eight_without_constraint() {
    assert_all_right(&Machine {
        constrained: false,
        ..machine(&REVERSED, &REVERSED)
    });
}

#[test]
fn every_subset_beside_gpus_that_slurm_does_not_manage() {
    assert_all_right(&machine(&[0, 1, 2, 3, 4, 5, 6], &[1, 2, 3, 5, 6]));
}

/// Four minors in every order on the bus, with every order in `gres.conf`.
fn orders_of_four() -> Vec<Machine> {
    let orders = (0..256u32).map(|code| [0, 2, 4, 6].map(|shift| (code >> shift) & 3));
    let orders: Vec<_> = orders
        .filter(|order| sorted(order) == [0, 1, 2, 3])
        .collect();
    assert_eq!(orders.len(), 24);
    orders
        .iter()
        .flat_map(|by_pci| orders.iter().map(|by_index| machine(by_pci, by_index)))
        .collect()
}

#[test]
fn some_orders_of_four() {
    orders_of_four()
        .iter()
        .step_by(13)
        .for_each(assert_all_right);
}

#[test]
#[ignore = "takes a minute; `make test-all` runs it"]
fn every_order_of_four() {
    orders_of_four().iter().for_each(assert_all_right);
}

fn sixteen() -> Machine {
    machine(
        &(0..16).map(|at| at ^ 3).collect::<Vec<_>>(),
        &(0..16).map(|at| at * 5 % 16).collect::<Vec<_>>(),
    )
}

/// The number of tasks goes round from subset to subset.
#[test]
fn some_subsets_of_sixteen() {
    let machine = sixteen();
    subsets(16)
        .enumerate()
        .step_by(101)
        .for_each(|(at, held)| assert_repaired(&machine, &held, 1 + at % 31 % (2 * held.len())));
}

#[test]
#[ignore = "takes two minutes; `make test-all` runs it"]
fn every_subset_of_sixteen() {
    let machine = sixteen();
    subsets(16)
        .enumerate()
        .for_each(|(at, held)| assert_repaired(&machine, &held, 1 + at % 31 % (2 * held.len())));
}

#[test]
#[ignore = "takes many minutes"]
fn every_subset_of_sixteen_with_every_number_of_tasks() {
    assert_all_right(&sixteen());
}

#[test]
fn facts_that_do_not_fit_are_an_error_and_never_a_guess() {
    let (node, step) = (uniform(4), Step::new("1,3".parse().unwrap(), 2));
    let refusal = |step: &Step, open: &[u32]| {
        let task = Task::new(0, open.iter().map(file).collect(), step.env.clone());
        gres_mapper::plan(&node, step, Default::default())
            .and_then(|plan| plan.map(&task))
            .unwrap_err()
            .to_string()
    };
    assert!(refusal(&step, &[1]).contains("can open 1"));
    assert!(refusal(&Step::new("4".parse().unwrap(), 1), &[]).contains("Slurm lists 4 GPUs"));
    assert!(refusal(&Step::new("0".parse().unwrap(), 0), &[0]).contains("not 0"));
    assert!(
        verify_others_are_closed(&step, &node, &[1, 2, 3].map(|minor| file(&minor)))
            .unwrap_err()
            .to_string()
            .contains("also open GPU 2")
    );
}

#[test]
fn a_step_with_two_vendors_is_refused() {
    let gpu = |vendor, minor, bus: u16| {
        Gpu::new(vendor, DeviceMinor(minor), PciAddress::new(0, bus << 8))
    };
    let node = Node::with_gpus(vec![gpu(Vendor::Nvidia, 0, 1), gpu(Vendor::Amd, 128, 2)]);
    let error = gres_mapper::plan(
        &node,
        &Step::new("0-1".parse().unwrap(), 2),
        Default::default(),
    )
    .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("NVIDIA and AMD GPUs in one list"),
        "{error}"
    );
}

#[test]
fn fastest_first_hides_the_ordinals_of_two_models() {
    let (mut node, mut step) = (uniform(2), Step::new("0-1".parse().unwrap(), 2));
    for (gpu, name) in node.gpus.iter_mut().zip(["slow", "fast"]) {
        (gpu.model, gpu.uuid) = (name.to_owned(), Some(format!("GPU-{name}")));
    }
    step.env.set("CUDA_DEVICE_ORDER", Some("FASTEST_FIRST"));
    let selected = |words: &str| {
        let mut env = step.env.clone();
        env.apply(
            gres_mapper::plan(&node, &step, words.parse()?)?
                .map(&unbound_task(&node, &step, 1))?
                .changes(),
        );
        Ok::<_, gres_mapper::Error>(env.get("CUDA_VISIBLE_DEVICES").map(str::to_owned))
    };
    assert!(
        selected("per-task")
            .unwrap_err()
            .to_string()
            .contains("add the option uuid")
    );
    assert_eq!(selected("per-task,uuid").unwrap().unwrap(), "GPU-fast");
}
