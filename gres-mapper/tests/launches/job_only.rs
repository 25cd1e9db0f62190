//! Where Slurm constrains only the job, every bound task can open all the job's GPUs, and is told `0`.

use gres_mapper::slurm::log::Entry;

use crate::harness::Srun;
use crate::nodes::crossed;

#[test]
fn each_task_gets_the_gpus_of_its_binding() {
    let mut srun = Srun::on(crossed(), "1,2,5,7");
    for job in ["1,2,5,7", "0-7"] {
        srun.jobs_filter = Some(job);
        assert!(
            srun.run("-n4 --gpus-per-task=1", "off")
                .uses
                .windows(2)
                .all(|two| two[0] == two[1])
        );
        for (flags, expected) in [
            ("-n4 --gpus-per-task=1", "[[1], [2], [5], [7]]"),
            ("-n2 --gpus-per-task=2", "[[1, 2], [5, 7]]"),
            ("-n4 --gpu-bind=single:1", "[[1], [2], [5], [7]]"),
            ("-n2 --gpu-bind=map_gpu:3,1", "[[7], [2]]"),
            ("-n2 --gpu-bind=mask_gpu:0x9,0x2", "[[1, 7], [2]]"),
            ("-n1", "[[1, 2, 5, 7]]"),
        ] {
            let has_whole_job = job == srun.held;
            if !has_whole_job {
                let by_default = srun.run(flags, "default=repair");
                assert_eq!(by_default.tasks, srun.run(flags, "off").tasks);
                assert!(matches!(by_default.log[..], [Entry::Unmapped(_)]));
            }
            let default = has_whole_job.then_some("default=repair");
            for words in ["repair,strict", "per-task,strict", "auto,strict"]
                .into_iter()
                .chain(default)
            {
                assert_eq!(
                    format!("{:?}", srun.run(flags, words).uses),
                    expected,
                    "{flags} {words}"
                );
            }
        }
    }
}
