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
    }
}

#[test]
fn a_malformed_or_endless_name_is_refused() {
    for list in ["n1]", "n[1", "n[2-1]", "n[+1]", &"n[1]".repeat(17)] {
        assert!(matches(list, "n1").is_err(), "{list}");
    }
}
