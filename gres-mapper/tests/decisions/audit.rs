//! What an audit finds, and how the log puts it.

use gres_mapper::mapping::audit::{self, Entry, Subject};
use gres_mapper::stock;
use gres_mapper::text::listed;
use gres_mapper::{Error, ErrorKind, Node, Vendor};

use crate::scene::{mapped, node_of, request, step, task};

#[test]
fn it_finds_the_gpus_that_each_task_lacks() {
    // `-` is a task that repair would leave as it is.
    for (vendor, constrained, gpus, binding, sharing, expected) in [
        (Vendor::Nvidia, true, "1-3,7", Some("none"), false, "1 1"),
        (Vendor::Nvidia, true, "2-5", Some("none"), false, "2,3 2,3"),
        (Vendor::Nvidia, true, "4-7", Some("none"), false, "- -"),
        (
            Vendor::Nvidia,
            true,
            "1,7",
            Some("per_task:1"),
            false,
            "- -",
        ),
        (Vendor::Nvidia, true, "1,7", None, false, "- -"),
        (
            Vendor::Nvidia,
            false,
            "4,5",
            Some("per_task:1"),
            true,
            "4 5",
        ),
        (Vendor::Amd, false, "2,3", None, false, "2,3 2,3"),
    ] {
        let mut node = if vendor == Vendor::Amd {
            node_of(vendor, 8)
        } else {
            Node::uniform(8)
        };
        node.constrained = constrained;
        let mut step = step(gpus, 2);
        step.sharing = Some(sharing);
        step.cpus = vec!["0".parse().unwrap(); 2];
        let plan = gres_mapper::plan(&node, &step, request("default=repair")).unwrap();
        let lost = stock::tasks(&node, &step, binding)
            .unwrap()
            .into_iter()
            .map(|task| {
                audit::lost(&node, &task, &plan.map(&task).unwrap()).map_or("-".to_owned(), listed)
            });
        assert_eq!(
            lost.collect::<Vec<_>>().join(" "),
            expected,
            "{gpus} {binding:?}"
        );
    }
}

#[test]
fn the_mode_itself_changes_nothing() {
    let (node, step) = (Node::uniform(8), step("1-3,7", 4));
    let task = task(&node, &step, 0, "CUDA_VISIBLE_DEVICES=1,2,3");
    assert_eq!(mapped(&node, &step, "audit,torch,uuid", &task), task.env);
}

#[test]
fn each_line_is_one_line() {
    let gpus = step("1-3,7", 1).gpus;
    let subject = Subject {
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
