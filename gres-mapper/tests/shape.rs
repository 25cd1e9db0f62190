//! What keeps the source readable: the order of its folders, the table of variables, and the hidden modules.

use std::fs;
use std::path::Path;

use gres_mapper::variables::is_relevant;

/// Each uses only those of a lower layer.
const LAYERS: [&[&str]; 5] = [
    &["model"],
    &["slurm", "placement", "runtime"],
    &["default", "mapping"],
    &["inference", "stock"],
    &["srun"],
];
const LIB: &str = include_str!("../src/lib.rs");

/// The code of every file at or below `path`, without comments and re-exports.
fn code(path: impl AsRef<Path>) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries.map(|entry| code(entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let is_code = |line: &&str| !line.trim().starts_with("//") && !line.starts_with("pub use ");
    text.split_inclusive('\n').filter(is_code).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
}

#[test]
fn folders_depend_in_one_direction() {
    for (height, layer) in LAYERS.iter().enumerate() {
        for directory in *layer {
            let code = code(format!("src/{directory}"));
            let others = LAYERS[height..].concat();
            for other in others.iter().filter(|other| *other != directory) {
                assert!(
                    !code.contains(&format!("crate::{other}")),
                    "{directory} uses {other}"
                );
            }
            // The crate's top has these from `mapping`.
            let uses_mapping = words(&code).any(|word| ["Plan", "Mapping"].contains(&word));
            assert!(height >= 2 || !uses_mapping, "{directory} uses mapping");
        }
    }
}

/// `exec` sees the whole environment, but the plugin only what is in the table.
#[test]
fn every_variable_that_the_plugin_could_meet_is_in_the_table() {
    // Other words in capitals, and a variable of slurmstepd's own.
    let others = [
        "PCI_BUS_ID",
        "FASTEST_FIRST",
        "COMPOSITE",
        "NVIDIA",
        "WORDS",
        "PACK",
        "OUT_DIR",
        "SLURM_CONF",
        "SLURM_VERSION_NUMBER",
    ];
    let directories = LAYERS[..3]
        .concat()
        .into_iter()
        .map(|directory| format!("src/{directory}"));
    let elsewhere = ["../spank-plugin/src", "../slurm-conf/src/first_node.rs"].map(String::from);
    let mut found = 0;
    for path in directories.chain(elsewhere) {
        for literal in code(&path).split('"').skip(1) {
            // A name may end in a part that is filled in.
            let name = literal.split('{').next().unwrap();
            let is_name = name.len() > 3
                && name
                    .bytes()
                    .all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
            if is_name && !others.contains(&name) && !name.ends_with("ENV_") {
                assert!(is_relevant(name), "{path} has {name}");
                found += 1;
            }
        }
    }
    assert!(found > 100, "{found}");
}

#[test]
fn the_documentation_shows_only_the_stable_modules() {
    let lines: Vec<&str> = LIB.lines().collect();
    let shown = lines
        .windows(2)
        .filter(|pair| pair[0] != "#[doc(hidden)]")
        .filter_map(|pair| pair[1].strip_prefix("pub mod "));
    assert_eq!(shown.collect::<Vec<_>>(), ["examples;", "snapshot;"]);
}
