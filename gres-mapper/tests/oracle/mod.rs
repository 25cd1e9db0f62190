//! Slurm, the kernel and CUDA in plain numbers. It uses nothing of the crate under test.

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

/// A task as Slurm 26.05 starts it.
pub struct Started {
    /// `CUDA_VISIBLE_DEVICES`
    pub list: Option<String>,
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
    /// The flags of `srun` for a step that takes all of `held`. Tasks take turns on CPUs 0 and 1 under `Closest`, where
    /// a GPU is near the CPU with its index's parity. `None` if Slurm would refuse the step.
    pub fn flags(&self, held: &[u32], binding: Binding, tasks: usize) -> Option<String> {
        let n = held.len();
        let number = |at: usize| {
            if self.constrained {
                at as u32
            } else {
                held[at]
            }
        };
        let list =
            |entry: &dyn Fn(usize) -> String| (0..n).map(entry).collect::<Vec<_>>().join(",");
        let form = match binding {
            Binding::NotGiven => return Some(format!("-n{tasks} --cpu-bind=none")),
            Binding::Closest => {
                return Some(format!(
                    "-n{tasks} --gpu-bind=closest --cpu-bind=map_cpu:0,1"
                ));
            }
            Binding::PerTask if tasks > n => return None,
            Binding::None => "none".into(),
            Binding::Single => "single:1".into(),
            Binding::Sharing => "single:1 --gres-flags=allow-task-sharing".into(),
            Binding::PerTask => format!("per_task:{}", n / tasks),
            Binding::MapBackwards => {
                format!("map_gpu:{}", list(&|at| number(n - 1 - at).to_string()))
            }
            Binding::MaskOfTwo => {
                let mask =
                    |at: usize| format!("{:#x}", (1 << number(at)) | (1 << number((at + 1) % n)));
                format!("mask_gpu:{}", list(&mask))
            }
        };
        Some(format!("-n{tasks} --cpu-bind=none --gpu-bind={form}"))
    }

    pub fn start(&self, held: &[u32], binding: Binding, tasks: usize, rank: usize) -> Started {
        let n = held.len();
        let mut positions: Vec<usize> = match binding {
            Binding::NotGiven | Binding::None => (0..n).collect(),
            Binding::Single | Binding::Sharing => vec![rank % n],
            Binding::PerTask => (rank * (n / tasks)..).take(n / tasks).collect(),
            Binding::MapBackwards => vec![n - 1 - rank % n],
            Binding::MaskOfTwo => vec![rank % n, (rank + 1) % n],
            Binding::Closest => (0..n)
                .filter(|at| held[*at] as usize % 2 == rank % 2)
                .collect(),
        };
        if positions.is_empty() {
            positions.push(0);
        }
        positions.sort_unstable();
        positions.dedup();
        let meant: Vec<u32> = positions.iter().map(|at| held[*at]).collect();
        let counted = |count: usize| (0..count as u32).collect::<Vec<_>>();
        let told: Vec<u32> = match binding {
            Binding::Sharing => positions.iter().map(|at| *at as u32).collect(),
            _ if !self.constrained => meant.clone(),
            Binding::None => counted(n)
                .into_iter()
                .filter(|at| held.contains(at))
                .collect(),
            _ => counted(meant.len()),
        };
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
            list: (!told.is_empty()).then(|| commas(&told)),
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
    pub fn cuda(&self, open: &[u32], list: Option<&str>) -> Vec<u32> {
        let minors = match list {
            None => open.to_vec(),
            Some(list) => list
                .split(',')
                .map_while(|entry| open.get(entry.parse::<usize>().ok()?).copied())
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
