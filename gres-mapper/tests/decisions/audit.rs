//! The mode `audit`, and the lines of the log.

use crate::fixtures::uniform;
use gres_mapper::slurm::log::{Entry, LogSubject};
use gres_mapper::{Error, ErrorKind};

use crate::fixtures::{mapped, step, task};

#[test]
fn the_mode_itself_changes_nothing() {
    let (node, step) = (uniform(8), step("1-3,7", 4));
    let task = task(&node, &step, 0, "CUDA_VISIBLE_DEVICES=1,2,3");
    assert_eq!(mapped(&node, &step, "audit,torch,uuid", &task), task.env);
}

#[test]
fn each_line_is_one_line() {
    let gpus = step("1-3,7", 1).gpus;
    let subject = LogSubject {
        job: 12,
        step: "batch".into(),
        uid: 2000,
        gpus: &gpus,
    };
    let about = "job=12 step=batch uid=2000 gpus=1,2,3,7";
    assert_eq!(
        subject.line(&Entry::Audit("2,1".parse().unwrap())),
        format!("gpu-remap: audit {about} lost=1,2")
    );
    assert_eq!(
        subject.line(&Entry::Audit("".parse().unwrap())),
        format!("gpu-remap: audit {about} lost=none")
    );
    let error = Error::new(ErrorKind::InvalidInput, "a\nb\u{2028}%s");
    assert_eq!(
        subject.line(&Entry::Unmapped(error)),
        format!(r"gpu-remap: unmapped {about}: a\nb\u{{2028}}%s")
    );
}
