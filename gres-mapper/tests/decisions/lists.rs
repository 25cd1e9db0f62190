//! Words, and lists of indices and CPUs.

use std::collections::BTreeSet;

use gres_mapper::{CpuSet, GresSet, Mode, Request};

#[test]
fn words_parse_in_any_order_and_case() {
    let mut chance = fastrand::Rng::with_seed(4);
    for _ in 0..2000 {
        let mode = chance
            .choice(["repair", "by-rank", "per-task", "off"])
            .unwrap();
        let options = ["uuid", "nic", "local-rank", "verbose", "strict"]
            .into_iter()
            .filter(|_| chance.bool());
        let mut words: Vec<&str> = [mode].into_iter().chain(options).collect();
        let plain = words.join(",");
        chance.shuffle(&mut words);
        let typed: String = words
            .join(",")
            .chars()
            .map(|c| {
                if chance.bool() {
                    c.to_ascii_uppercase()
                } else {
                    c
                }
            })
            .collect();
        assert_eq!(typed.parse::<Request>().unwrap().to_string(), plain);
    }
}

#[test]
fn the_bare_flag_is_repair_however_it_arrives() {
    assert!(
        ["", "(null)", "uuid"]
            .iter()
            .all(|words| words.parse::<Request>().unwrap().mode() == Mode::Repair)
    );
}

#[test]
fn wrong_words_are_refused_with_the_valid_ones() {
    for words in ["byrank", "repair,off", "uuid,", "uuid nic"] {
        assert!(
            words
                .parse::<Request>()
                .unwrap_err()
                .to_string()
                .contains("repair, by-rank, per-task, auto, off")
        );
    }
}

#[test]
fn allocations_parse_as_scontrol_prints_them() {
    for (text, expected) in [
        ("gpu(IDX:0,2-3,5)", "0,2,3,5"),
        ("gpu:4(IDX:3,5-7)", "3,5,6,7"),
        ("gpu:p100:0(IDX:N/A)", ""),
    ] {
        assert_eq!(text.parse::<GresSet>().unwrap().to_string(), expected);
    }
    assert!(
        ["3-1", "1,,2", "+1", "-1", "0-99999999999", "1024", "x"]
            .iter()
            .all(|text| text.parse::<GresSet>().is_err())
    );
}

#[test]
fn any_list_of_ranges_holds_exactly_its_numbers() {
    let mut chance = fastrand::Rng::with_seed(5);
    for _ in 0..2000 {
        let ranges: Vec<_> = (0..chance.usize(1..6))
            .map(|_| (chance.u32(..800), chance.u32(..140)))
            .collect();
        let items: Vec<_> = ranges
            .iter()
            .map(|(first, more)| format!("{first}-{}", first + more))
            .collect();
        let numbers: BTreeSet<u32> = ranges
            .iter()
            .flat_map(|(first, more)| *first..=first + more)
            .collect();
        let (text, cpus) = (items.join(","), items.join(",").parse::<CpuSet>().unwrap());
        assert!(cpus.iter().eq(numbers.iter().copied()), "{text}");
        assert_eq!(cpus.to_string().parse(), Ok(cpus));
        assert!(
            text.parse::<GresSet>()
                .unwrap()
                .iter()
                .map(|index| index.0)
                .eq(numbers),
            "{text}"
        );
    }
}

#[test]
fn a_list_has_no_more_items_than_there_are_numbers() {
    let zeros = |count: usize| vec!["0"; count].join(",").parse::<GresSet>();
    assert!(zeros(1024).is_ok() && zeros(1025).is_err());
}

#[test]
fn a_version_belongs_to_the_release_of_its_first_two_numbers() {
    assert_eq!(
        "24.05.8"
            .parse::<gres_mapper::SlurmVersion>()
            .unwrap()
            .release(),
        (24, 5)
    );
}

#[test]
fn a_pci_address_keeps_all_its_parts() {
    let address: gres_mapper::PciAddress = "0001:4e:1b.5".parse().unwrap();
    assert_eq!(address.to_string(), "0001:4e:1b.5");
    assert_eq!(address.first_function().to_string(), "0001:4e:1b.0");
}
