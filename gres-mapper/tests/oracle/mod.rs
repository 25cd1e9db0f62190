//! Slurm, the kernel and CUDA in plain numbers. It uses nothing of the crate under test.

use std::collections::BTreeMap;

pub type Variables = BTreeMap<String, String>;

pub struct Machine {
    /// The minor of each GPU, in PCI order.
    pub by_pci: Vec<u32>,
    /// The minor of each GRES index.
    pub by_index: Vec<u32>,
    pub constrained: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Binding {
    NotGiven,
    None,
    Single,
    PerTask,
    MapBackwards,
    MaskOfTwo,
    Closest,
    Sharing,
}

impl Binding {
    pub const ALL: [Self; 8] = [
        Self::NotGiven,
        Self::None,
        Self::Single,
        Self::PerTask,
        Self::MapBackwards,
        Self::MaskOfTwo,
        Self::Closest,
        Self::Sharing,
    ];
}

/// A task as Slurm 24.11 starts it.
pub struct Started {
    pub variables: Variables,
    pub open: Vec<u32>,
    /// The GRES indices that its flags asked for.
    pub meant: Vec<u32>,
}

pub fn commas(numbers: &[u32]) -> String {
    numbers
        .iter()
        .map(u32::to_string)
        .collect::<Vec<_>>()
        .join(",")
}

impl Machine {
    pub fn start(&self, held: &[u32], binding: Binding, tasks: usize, rank: usize) -> Started {
        let (n, each) = (held.len(), (held.len() / tasks).max(1));
        let all: Vec<usize> = (0..n).collect();
        let (form, mut positions) = match binding {
            Binding::NotGiven => (String::new(), all),
            Binding::None => ("none".into(), all),
            Binding::Single | Binding::Sharing => ("single:1".into(), vec![rank % n]),
            Binding::PerTask => (
                format!("per_task:{each}"),
                (0..each).map(|k| (rank * each + k) % n).collect(),
            ),
            Binding::MapBackwards => ("map_gpu:1,0".into(), vec![n - 1 - rank % n]),
            Binding::MaskOfTwo => ("mask_gpu:0x3,0x6".into(), vec![rank % n, (rank + 1) % n]),
            Binding::Closest => ("closest".into(), (rank % 2 % n..n).step_by(2).collect()),
        };
        positions.sort_unstable();
        positions.dedup();
        let meant: Vec<u32> = positions.iter().map(|at| held[*at]).collect();
        let counted = |count: usize| (0..count as u32).collect::<Vec<_>>();
        let (told, named): (Vec<u32>, Vec<u32>) = match binding {
            Binding::Sharing => positions.iter().map(|at| (*at as u32, *at as u32)).unzip(),
            _ if !self.constrained => (meant.clone(), meant.clone()),
            Binding::None => counted(n)
                .into_iter()
                .filter(|at| held.contains(at))
                .map(|at| (at, held[at as usize]))
                .unzip(),
            _ => (counted(meant.len()), held[..meant.len()].to_vec()),
        };
        let mut variables = Variables::new();
        if !told.is_empty() {
            for name in [
                "CUDA_VISIBLE_DEVICES",
                "GPU_DEVICE_ORDINAL",
                "ROCR_VISIBLE_DEVICES",
            ] {
                variables.insert(name.into(), commas(&told));
            }
            variables.insert("SLURM_STEP_GPUS".into(), commas(&named));
        }
        if !form.is_empty() {
            variables.insert("SLURMD_TRES_BIND".into(), format!("gres/gpu:{form}"));
        }
        let allowed = if binding == Binding::Sharing {
            held
        } else {
            &meant
        };
        let may_open = |minor: &u32| {
            self.index_of(*minor)
                .is_none_or(|index| !self.constrained || allowed.contains(&index))
        };
        Started {
            variables,
            open: self.by_pci.iter().copied().filter(may_open).collect(),
            meant,
        }
    }

    fn index_of(&self, minor: u32) -> Option<u32> {
        self.by_index
            .iter()
            .position(|own| *own == minor)
            .map(|index| index as u32)
    }

    /// The GRES indices behind cuda:0, cuda:1, ... Panics if one is no GPU of Slurm's.
    pub fn cuda(&self, task: &Started) -> Vec<u32> {
        let minors = match task.variables.get("CUDA_VISIBLE_DEVICES") {
            None => task.open.clone(),
            Some(list) => list
                .split(',')
                .map_while(|entry| task.open.get(entry.parse::<usize>().ok()?).copied())
                .collect(),
        };
        minors
            .into_iter()
            .map(|minor| {
                self.index_of(minor)
                    .expect("a GPU that Slurm does not manage")
            })
            .collect()
    }
}
