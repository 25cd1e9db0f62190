//! Whatever a task's variables say, it gets no GPU outside its step.

#![no_main]

use gres_mapper::mapping::Record;
use gres_mapper::slurm::{Forwarded, gpus_per_task};
use gres_mapper::{Environment, GresIndex, Port, SlurmVersion, Step, Task};

const NAMES: [&str; 10] = [
    "SLURMD_TRES_BIND",
    "SLURM_STEP_GPUS",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SLURM_SHARDS_ON_NODE",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "GPU_REMAP_STATE",
    "GPU_REMAP_NIC",
    "UCX_NET_DEVICES",
];

libfuzzer_sys::fuzz_target!(|input: ([u8; 4], &str)| {
    let ([held, open, shape, rank], text) = input;
    let env: Environment = NAMES
        .into_iter()
        .zip(text.split('\n'))
        .filter(|(_, value)| !value.is_empty())
        .collect();
    let of = |mask: u8| {
        (0..8)
            .filter(move |bit| (mask >> bit) & 1 == 1)
            .map(GresIndex)
    };
    let mut node = gres_mapper::examples::node("reversed8").unwrap();
    (node.constrained, node.ports) = (shape & 1 == 0, vec![Port::new("mlx5_0", 1, 200)]);
    let mut step = Step::new(of(held).collect(), usize::from(shape >> 4) + 1);
    (step.options.sharing, step.host.slurm) =
        (Some(shape & 2 == 0), Some(SlurmVersion::new(24, 11, 5)));
    (step.options.gpus_per_task, step.env) = (gpus_per_task(&env), env.clone());
    let words = [
        "repair,nic",
        "by-rank,nic,verbose",
        "per-task,nic,local-rank",
        "per-task,uuid",
    ];
    let request = words[usize::from(shape >> 2) % 4].parse().unwrap();
    let task = Task::new(
        usize::from(rank % 16),
        node.open_with(&of(open).collect::<Vec<_>>()),
        env,
    );
    let mapped = gres_mapper::plan(&node, &step, request).and_then(|plan| plan.map(&task));
    assert!(mapped.iter().all(|mapping| {
        mapping
            .indices()
            .iter()
            .all(|index| step.gpus.contains(index))
    }));
    let _ = (Record::read(&task.env), Forwarded::parse(text));
});
