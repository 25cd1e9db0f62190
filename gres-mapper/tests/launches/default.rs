//! The site's default corrects Slurm's wrong numbers, and changes nothing else.

use gres_mapper::slurm::log::Entry;
use gres_mapper::{SiteDefault, SiteSettings, examples};

use crate::harness::{Ended, Srun, gres};
use crate::nodes::{crossed, intel, mig, unconstrained};

const SHARING: &str = "--gres-flags=allow-task-sharing";

/// The node cannot be read in any of these tests, since the default must not need that.
fn repaired(srun: &Srun, flags: &str) -> Ended {
    let mut srun = srun.clone();
    srun.is_readable = false;
    let ended = srun.run(flags, "default=repair");
    assert!(ended.warnings.is_empty() && ended.failures.is_empty());
    ended
}

#[track_caller]
fn assert_untouched(srun: &Srun, flags: &str) -> Vec<Entry> {
    let ended = repaired(srun, flags);
    assert_eq!(ended.tasks, srun.run(flags, "off").tasks, "{flags}");
    ended.log
}

#[test]
fn a_step_that_slurm_gets_right_is_not_touched_or_logged() {
    let amd = examples::node("lumi-g").unwrap();
    for node in [crossed(), unconstrained(), mig(), intel(), amd] {
        for variables in ["", "HIP_VISIBLE_DEVICES=1 CUDA_DEVICE_ORDER=FASTEST_FIRST"] {
            let srun = Srun::on(node.clone(), "1,2,3,5").with_env(variables);
            for flags in [
                "-n1",
                "-n4",
                "-n2 --gpus-per-task=2",
                "-n4 --ntasks-per-gpu=1",
                "-n2 --gpu-bind=map_gpu:1,2",
                "-n2 --gpu-bind=closest",
            ] {
                assert_eq!(assert_untouched(&srun, flags), []);
            }
        }
    }
    let shares = format!("-n4 --gpus-per-task=1 {SHARING}");
    assert_eq!(
        assert_untouched(&Srun::on(crossed(), "1,2,3,7"), &shares),
        []
    );
    assert_eq!(
        assert_untouched(&Srun::on(crossed(), "4-7"), "-n4 --gpu-bind=none"),
        []
    );
}

#[test]
fn an_unbound_step_gets_slurms_own_lists_on_any_release() {
    let amd = examples::node("lumi-g").unwrap();
    for node in [crossed(), intel(), amd] {
        for slurm in ["23.11.1", "24.11.5", "99.05"] {
            let mut srun = Srun::on(node.clone(), "1,2,3,5");
            srun.slurm = slurm;
            let without_binding = srun.run("-n2", "off");
            for form in ["none", "verbose,none", "NONE"] {
                let ended = repaired(&srun, &format!("-n2 --gpu-bind={form}"));
                for (mut task, right) in ended.tasks.into_iter().zip(&without_binding.tasks) {
                    task.env.set("SLURMD_TRES_BIND", None);
                    assert_eq!(task, *right);
                }
                assert_eq!(ended.log, [Entry::Repaired(gres("1"))]);
            }
        }
    }
}

#[test]
fn sharing_without_constrain_devices_is_corrected_only_where_slurm_gives_positions() {
    let flags = format!("-n3 --gpus-per-task=1 {SHARING}");
    let mut srun = Srun::on(unconstrained(), "1,2,6");
    let ended = repaired(&srun, &flags);
    assert_eq!(ended.uses, [[1], [2], [6]]);
    assert_eq!(ended.values("SLURM_STEP_GPUS"), ["1", "2", "6"]);
    assert_eq!(ended.log, [Entry::Repaired(gres("1,2,6"))]);

    srun.slurm = "24.05.1";
    assert_eq!(assert_untouched(&srun, &flags), []);
    srun.slurm = "99.05";
    assert!(matches!(
        assert_untouched(&srun, &flags)[..],
        [Entry::Unmapped(_)]
    ));

    // A MIG instance that is not the step's makes Slurm give indices.
    srun.slurm = "24.11.5";
    srun.node.gres[7] = mig().gres[0].clone();
    assert_eq!(assert_untouched(&srun, &flags), []);
}

#[test]
fn a_variable_that_is_not_slurms_stays() {
    let mut srun = Srun::on(crossed(), "1,2,3,7");
    srun.meddle = |task| {
        task.env.set("ZE_AFFINITY_MASK", Some("2"));
        true
    };
    let ended = repaired(&srun, "-n2 --gpu-bind=none");
    assert_eq!(ended.values("ZE_AFFINITY_MASK"), ["2"; 2]);
    assert_eq!(ended.values("CUDA_VISIBLE_DEVICES"), ["0,1,2,3"; 2]);
    assert!(matches!(
        ended.log[..],
        [Entry::Unmapped(_), Entry::Repaired(_)]
    ));

    let mut srun = Srun::on(crossed(), "1,2,3,7").with_env("CUDA_VISIBLE_DEVICES=1,2,3");
    srun.node.selectors.remove(0);
    let ended = repaired(&srun, "-n2 --gpu-bind=none");
    assert_eq!(ended.values("CUDA_VISIBLE_DEVICES"), ["1,2,3"; 2]);
    assert_eq!(ended.values("ROCR_VISIBLE_DEVICES"), ["0,1,2,3"; 2]);
}

#[test]
fn inherited_variables_do_not_make_a_bound_task_look_unbound() {
    let srun = Srun::on(crossed(), "0,5")
        .with_env("SLURM_SHARDS_ON_NODE=2 SLURMD_TRES_BIND=gres/gpu:none");
    assert_eq!(assert_untouched(&srun, "-n2 --gpus-per-task=1"), []);
}

#[test]
fn an_audit_logs_just_the_steps_that_the_default_changes() {
    for node in [crossed(), unconstrained()] {
        for held in ["0,1", "1,2,3,7", "2-5", "4-7"] {
            let srun = Srun::on(node.clone(), held);
            for binding in ["--gpu-bind=none", "--gpus-per-task=1"] {
                for sharing in ["", SHARING] {
                    let flags = format!("-n2 {binding} {sharing}");
                    let audited = srun.run(&flags, "default=audit");
                    assert_eq!(audited.tasks, srun.run(&flags, "off").tasks);
                    let as_repair = audited.log.into_iter().filter_map(|entry| match entry {
                        Entry::Audit(lost) => Some(Entry::Repaired(lost)),
                        _ => None,
                    });
                    let ended = repaired(&srun, &flags);
                    assert_eq!(ended.log, Vec::from_iter(as_repair));
                    assert_eq!(ended.log.is_empty(), ended.tasks == audited.tasks);
                }
            }
        }
    }
}

#[test]
fn a_wrong_default_is_named_and_acts_as_repair_unless_it_names_audit_or_off() {
    use SiteDefault::{Audit, Off, Repair};
    for (value, acts_as, is_wrong) in [
        ("repair", Repair, false),
        ("Audit", Audit, false),
        ("off\r", Off, false),
        ("auto", Repair, true),
        ("reapir", Repair, true),
        ("", Repair, true),
        ("repair,uuid", Repair, true),
        ("offload", Repair, true),
        ("verbose,audit", Audit, true),
        ("\"off\"", Off, true),
    ] {
        let settings = SiteSettings::parse([format!("default={value}")]);
        assert_eq!(
            (settings.default, settings.wrong.len()),
            (acts_as, is_wrong.into()),
            "{value}"
        );
    }
    let settings = SiteSettings::parse(["gres_conf=/a", "gres_conf=b", "colour"]);
    assert_eq!(
        (
            settings.default,
            settings.gres_conf.as_deref(),
            settings.wrong.len()
        ),
        (Off, Some("/a"), 2)
    );
}
