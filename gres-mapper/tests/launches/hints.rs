//! The hint that an audit logs.

use gres_mapper::slurm::log::Entry;

use crate::harness::Srun;

/// The tasks, and those that are confined and far, on GPUs that lie beside CPUs 0 and 60.
fn hint(flags: &str) -> Option<[usize; 3]> {
    let srun = Srun::on(gres_mapper::examples::node("dgx-h100").unwrap(), "0,4");
    let ended = srun.run(flags, "default=audit");
    assert_eq!(ended.uses, srun.run(flags, "default=off").uses);
    let mut hints = ended.log.iter().filter_map(|entry| match entry {
        Entry::Hint(hint) => Some([hint.tasks, hint.confined, hint.far]),
        _ => None,
    });
    let first = hints.next();
    assert_eq!(hints.next(), None);
    first
}

#[test]
fn a_hint_counts_the_tasks_that_other_words_would_help() {
    assert_eq!(hint("-n2 --cpu-bind=map_cpu:0,60"), None);
    assert_eq!(hint("-n3 --cpu-bind=map_cpu:0,0,0"), Some([3, 0, 1]));
    assert_eq!(hint("-n2"), Some([2, 0, 2]));
    assert_eq!(
        hint("-n2 --gpu-bind=map_gpu:0,1 --cpu-bind=map_cpu:0,60"),
        Some([2, 2, 0])
    );
    assert_eq!(
        hint("-n2 --gpu-bind=mask_gpu:3,1 --cpu-bind=map_cpu:0,60"),
        Some([2, 1, 1])
    );
    assert_eq!(hint("-n1 --cpu-bind=map_cpu:0"), None);
    assert_eq!(hint("-n2 --external-launcher"), None);
}
