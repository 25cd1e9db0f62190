//! The word `cpus` on small random nodes, against a search through every way to give out the cores.

use crate::fixtures::{unbound_task, uniform};
use gres_mapper::{CpuSet, Domain, Node, Step};

const DOMAINS: usize = 4;

/// Two sockets of two domains.
fn distance(from: usize, to: usize) -> u32 {
    if from == to {
        10
    } else if from / 2 == to / 2 {
        12
    } else {
        32
    }
}

struct Case {
    /// The domain of each GPU, and of each core. Core i has CPUs i and i + 32.
    gpus: Vec<usize>,
    cores: Vec<usize>,
    tasks: usize,
    cores_per_task: Option<usize>,
}

/// What is judged: the total distance, and how many local cores the task with the fewest has.
/// A job runs at the pace of its slowest rank, so a core that only some tasks have counts for nothing.
#[derive(Debug, PartialEq)]
struct Score {
    distance: u32,
    fewest_local: usize,
}

impl Case {
    fn facts(&self) -> (Node, Step) {
        let threads = |core: usize| [core as u32, core as u32 + 32];
        let cores = 0..self.cores.len();
        let mut node = uniform(self.gpus.len() as u8);
        node.cores = cores
            .clone()
            .map(|core| CpuSet::from_iter(threads(core)))
            .collect();
        for id in 0..DOMAINS {
            // Each domain also has a CPU that is another job's.
            let own = cores
                .clone()
                .filter(|core| self.cores[*core] == id)
                .flat_map(threads);
            let row = (0..DOMAINS).map(|to| distance(id, to) as u8).collect();
            node.domains.push(Domain::new(
                id as u32,
                own.chain([16 + id as u32]).collect(),
                row,
            ));
        }
        for (gpu, domain) in node.gpus.iter_mut().zip(&self.gpus) {
            gpu.locality.numa = Some(*domain as u32);
        }
        let mut step = Step::new(node.indexed().map(|(index, _)| index).collect(), self.tasks);
        step.cpus.allocated = Some(cores.flat_map(threads).collect());
        step.cpus.per_task = self.cores_per_task.map(|cores| 2 * cores);
        (node, step)
    }

    /// `owners` has each core's task, or `tasks` for none. `None` if the shares are not of the right size.
    fn score(&self, gpus: &[usize], owners: &[usize]) -> Option<Score> {
        let even = self.cores.len() / self.tasks;
        let sizes = self
            .cores_per_task
            .map_or(even..=even + 1, |each| each..=each);
        if self.cores_per_task.is_none() && owners.contains(&self.tasks) {
            return None;
        }
        let mut score = Score {
            distance: 0,
            fewest_local: usize::MAX,
        };
        for (task, gpu) in gpus.iter().enumerate() {
            let own = || {
                owners
                    .iter()
                    .zip(&self.cores)
                    .filter(|(owner, _)| **owner == task)
            };
            let mut distances: Vec<u32> = own()
                .map(|(_, domain)| distance(*domain, self.gpus[*gpu]))
                .collect();
            if !sizes.contains(&distances.len()) {
                return None;
            }
            distances.sort();
            distances.truncate(*sizes.start());
            score.distance += distances.iter().sum::<u32>();
            score.fewest_local = score
                .fewest_local
                .min(distances.iter().filter(|far| **far == 10).count());
        }
        Some(score)
    }

    fn all_scores(&self, gpus: &[usize]) -> Vec<Score> {
        let ways = lists(self.cores.len(), self.tasks + 1);
        ways.filter_map(|owners| self.score(gpus, &owners))
            .collect()
    }
}

/// Every list of `length` numbers below `limit`.
fn lists(length: usize, limit: usize) -> impl Iterator<Item = Vec<usize>> {
    let digits = move |number: usize| {
        (0..length as u32)
            .map(|at| number / limit.pow(at) % limit)
            .collect()
    };
    (0..limit.pow(length as u32)).map(digits)
}

#[test]
fn no_way_to_give_out_the_cores_is_nearer_or_fairer() {
    let mut chance = fastrand::Rng::with_seed(7);
    for _ in 0..1000 {
        let tasks = chance.usize(2..=3);
        let case = Case {
            gpus: (0..chance.usize(1..=tasks))
                .map(|_| chance.usize(..DOMAINS))
                .collect(),
            cores: (0..chance.usize(tasks..=6))
                .map(|_| chance.usize(..DOMAINS))
                .collect(),
            tasks,
            cores_per_task: None,
        };
        let each = chance.usize(..=case.cores.len() / tasks);
        let case = Case {
            cores_per_task: (each > 0).then_some(each),
            ..case
        };
        let (node, step) = case.facts();
        let words = ["per-task,cpus", "by-rank,cpus"][chance.usize(..2)];
        let plan = gres_mapper::plan(&node, &step, words.parse().unwrap()).unwrap();
        let about = format!("{words} {:?} {:?} {tasks} {each}", case.gpus, case.cores);

        let mut gpus = Vec::new();
        let mut owners = vec![tasks; case.cores.len()];
        for task in 0..tasks {
            let mapping = plan.map(&unbound_task(&node, &step, task)).unwrap();
            gpus.push(mapping.indices()[mapping.own().unwrap()].0 as usize);
            let cpus = mapping.cpus().unwrap();
            for cpu in cpus.iter() {
                assert!(cpus.contains(cpu ^ 32), "a split core: {about}");
                let owner = std::mem::replace(&mut owners[cpu as usize % 32], task);
                assert!(owner == task || owner == tasks, "a shared core: {about}");
            }
        }
        let ours = case.score(&gpus, &owners).expect(&about);
        let nearest = case
            .all_scores(&gpus)
            .iter()
            .map(|score| score.distance)
            .min();
        assert_eq!(Some(ours.distance), nearest, "{about}");

        let is_balanced = |gpus: &Vec<usize>| {
            let users = |gpu| gpus.iter().filter(|own| **own == gpu).count();
            gpus.is_sorted()
                && (0..case.gpus.len()).all(|gpu| users(gpu) >= tasks / case.gpus.len())
        };
        let choices = lists(tasks, case.gpus.len()).filter(is_balanced);
        let fairest = choices
            .flat_map(|gpus| case.all_scores(&gpus))
            .map(|score| score.fewest_local)
            .max();
        assert_eq!(Some(ours.fewest_local), fairest, "{about}");
    }
}
