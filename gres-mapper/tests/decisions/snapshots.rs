//! A snapshot from a bug report becomes a test.

use crate::fixtures::uniform;
use gres_mapper::snapshot::{MAX_BYTES, Snapshot};
use gres_mapper::{ErrorKind, Node};

/// Written by the first release. It must never be edited.
const FORMAT_1: &str = include_str!("../data/format-1.json");

#[test]
fn format_1_opens_whole_and_is_written_back_the_same() {
    let snapshot = Snapshot::parse(format!("\u{feff}{FORMAT_1}").as_bytes()).unwrap();
    let stored: serde_json::Value = serde_json::from_str(FORMAT_1).unwrap();
    assert_eq!(
        serde_json::to_value(Snapshot::new(snapshot.node, snapshot.slurm)).unwrap(),
        stored
    );
}

#[test]
fn a_damaged_or_newer_one_is_refused() {
    let kind = |text: &str| {
        Snapshot::parse(text.as_bytes())
            .err()
            .map(|error| error.kind())
    };
    let with_format = |format: u32| {
        FORMAT_1.replace(
            "\"format_version\": 1",
            &format!("\"format_version\": {format}"),
        )
    };
    assert_eq!(kind(&with_format(2)), Some(ErrorKind::Unsupported));
    assert_eq!(kind(&with_format(0)), Some(ErrorKind::InvalidInput));
    assert_eq!(
        kind(&(FORMAT_1.to_owned() + &" ".repeat(MAX_BYTES))),
        Some(ErrorKind::InvalidInput)
    );
    assert_eq!(MAX_BYTES, 4 * 1024 * 1024);

    let is_refused = |change: fn(&mut Node)| {
        let mut node = uniform(2);
        change(&mut node);
        kind(&serde_json::to_string(&Snapshot::new(node, None)).unwrap()).is_some()
    };
    assert!(
        !is_refused(|node| node.gpus[0].tiles = 16) && is_refused(|node| node.gpus[0].tiles = 17)
    );
    assert!(is_refused(
        |node| node.gpus[0].locality.bridges = vec![String::new(); 65]
    ));
    assert!(!is_refused(
        |node| node.gpus[0].locality.bridges = vec![String::new(); 64]
    ));
    assert!(is_refused(|node| node.gpus[1].minor = node.gpus[0].minor));
    assert!(!is_refused(
        |node| node.gres = vec![node.gres[0].clone(); 1024]
    ));
    assert!(is_refused(
        |node| node.gres = vec![node.gres[0].clone(); 1025]
    ));
}

#[test]
fn cores_and_slingshot_cards_are_stored() {
    let mut node = crate::cpus::node("lumi-g", 2);
    let stored = |node: &Node| {
        Snapshot::parse(&serde_json::to_vec(&Snapshot::new(node.clone(), None)).unwrap())
    };
    assert_eq!(stored(&node).unwrap().node, node);
    node.cores = vec!["0-4096".parse().unwrap(); 2];
    assert!(
        stored(&node)
            .unwrap_err()
            .to_string()
            .contains("8192 threads")
    );
}
