//! Rules that keep the source readable: the direction of imports, the table of variables, and the stable API.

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
fn directories_depend_in_one_direction() {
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
fn only_the_stable_modules_are_public_without_the_feature_internals() {
    let lines: Vec<&str> = LIB.lines().collect();
    let public = lines
        .windows(2)
        .filter(|pair| !pair[0].contains(r#"feature = "internals""#))
        .filter_map(|pair| pair[1].strip_prefix("pub mod "));
    assert_eq!(public.collect::<Vec<_>>(), ["examples;", "snapshot;"]);
    assert!(!code("src").contains("doc(hidden)"));
}

/// The names that a module's code reaches through `prefix`, such as `step` for `crate::mapping::step::...`.
fn used_below(code: &str, prefix: &str) -> Vec<String> {
    let paths = code.split(prefix).skip(1);
    let first_names = paths.map(|path| match path.strip_prefix('{') {
        Some(_) => path.split(';').next().unwrap(),
        None => words(path).next().unwrap(),
    });
    first_names.flat_map(words).map(str::to_owned).collect()
}

#[test]
fn the_stages_of_the_mapping_depend_in_one_direction() {
    const STAGES: [&str; 5] = ["restore", "plan", "task", "options", "step"];
    for (height, stage) in STAGES.iter().enumerate() {
        let code = code(format!("src/mapping/{stage}"));
        assert!(!code.contains("super::super"), "{stage}");
        // What `mapping` exports again could come from any stage.
        for used in used_below(&code, "crate::mapping::") {
            assert!(
                !STAGES[height..].contains(&used.as_str()),
                "{stage} uses {used}"
            );
        }
        for path in code.split("crate::mapping::").skip(1) {
            let first = words(path).next().unwrap();
            assert!(
                STAGES.contains(&first),
                "{stage} must name the stage of {first}"
            );
        }
    }
}

#[test]
fn the_modules_of_the_command_depend_in_one_direction() {
    const MODULES: [&str; 14] = [
        "verdict.rs",
        "claims.rs",
        "subprocess.rs",
        "sigpipe.rs",
        "rendezvous.rs",
        "machine.rs",
        "nvml.rs",
        "elf",
        "script",
        "process",
        "output",
        "inventory.rs",
        "runtimes",
        "commands",
    ];
    let name = |path: &str| path.trim_end_matches(".rs").to_owned();
    for (height, module) in MODULES.iter().enumerate() {
        let later: Vec<_> = MODULES[height + 1..].iter().copied().map(name).collect();
        for used in used_below(&code(format!("../cli/src/{module}")), "crate::") {
            assert!(!later.contains(&used), "{module} uses {used}");
        }
    }
}
