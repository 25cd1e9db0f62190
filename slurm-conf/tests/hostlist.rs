//! Slurm's bracket lists.

use slurm_conf::{expand, matches};

#[test]
fn a_host_list_matches_exactly_the_names_that_it_expands_to() {
    let mut chance = fastrand::Rng::with_seed(6);
    assert_eq!(
        expand("r[1-2]n[09-10],x").unwrap(),
        ["r1n09", "r1n10", "r2n09", "r2n10", "x"]
    );
    for _ in 0..2000 {
        let (first, width) = (chance.u32(..20), chance.usize(1..4));
        let list = format!(
            "n[{first:0width$}-{}][0-1],n{}",
            first + chance.u32(..9),
            chance.u32(..99)
        );
        let name = format!("n{:0width$}", chance.u32(..300), width = chance.usize(1..5));
        assert_eq!(
            matches(&list, &name),
            Ok(expand(&list).unwrap().contains(&name)),
            "{name} in {list}"
        );
        let position = chance.usize(..22);
        assert_eq!(
            slurm_conf::nth(&list, position).as_ref(),
            expand(&list).unwrap().get(position)
        );
    }
}

#[test]
fn a_malformed_or_endless_name_is_refused() {
    for list in ["n1]", "n[1", "n[2-1]", "n[+1]", &"n[1]".repeat(17)] {
        assert!(matches(list, "n1").is_err(), "{list}");
    }
}

#[test]
fn the_node_of_task_0() {
    let groups = "SLURM_HET_SIZE=2";
    let switches = "SLURM_TOPOLOGY_ADDR_PATTERN=switch.node SLURM_JOB_SLUID=s1";
    for (nodes, more, expected) in [
        ("gpu[007-012,3],a", "", Some("gpu007")),
        ("r[1-2]n[03-04]", "", Some("r1n03")),
        ("n[1-99999]", "SLURM_DISTRIBUTION=block", Some("n1")),
        ("n[1-2]", "SLURM_DISTRIBUTION=arbitrary", None),
        ("a[1-2],z[8-9]", groups, None),
        ("a2", groups, Some("a2")),
        ("n[1-", "", None),
        ("n[1-4]", switches, None),
        ("a[1-2],z[8-9]", &format!("{groups} {switches}"), None),
        ("a2", &format!("{groups} {switches}"), Some("a2")),
        (
            "n[1-4]",
            &format!("{switches} SLURM_DISTRIBUTION=cyclic"),
            Some("n1"),
        ),
        (
            "n[1-4]",
            "SLURM_TOPOLOGY_ADDR_PATTERN=switch.node",
            Some("n1"),
        ),
        (
            "n[1-4]",
            "SLURM_TOPOLOGY_ADDR_PATTERN=node SLURM_JOB_SLUID=s1",
            Some("n1"),
        ),
    ] {
        let variables = format!("SLURM_STEP_NODELIST={nodes} {more}");
        let env = variables
            .split_whitespace()
            .map(|word| word.split_once('=').unwrap())
            .collect();
        assert_eq!(
            slurm_conf::first_by_name(&env).as_deref(),
            expected,
            "{variables}"
        );
    }
}

#[test]
fn a_list_without_one_name() {
    for (list, name, expected) in [
        ("gpu[001-900],a", "gpu010", "gpu[001-009,011-900],a"),
        ("n[1-2],n[7,9]", "n1", "n[2],n[7,9]"),
        ("n[8-12]", "n12", "n[8-11]"),
        ("n[01-03,3]", "n3", "n[01-03]"),
        ("n[1],b", "n1", "b"),
        ("r[1-2]n[1-2]", "r2n1", "r1n1,r1n2,r2n2"),
        ("n1", "n1", ""),
    ] {
        assert_eq!(slurm_conf::without(list, name).unwrap(), expected);
    }
}

#[test]
fn whether_two_lists_overlap() {
    let overlap = |a, b| slurm_conf::overlap(a, b).ok();
    assert_eq!(overlap("n[1-4]", "n[5-9],m4"), Some(false));
    assert_eq!(overlap("n[1-99999]", "m1,n77777"), Some(true));
    assert_eq!(overlap("n[1-99999]", "m[1-99999]"), None);
}
