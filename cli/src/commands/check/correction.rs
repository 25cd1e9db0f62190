//! Writes lines for `gres.conf` that correct this node and change no other node.

use gres_mapper::{Error, ErrorKind};
use node_probe::SlurmFiles;
use slurm_conf::{Source, overlap, without};

use super::gres::Entry;
use super::variables::flag_for;

pub(super) struct Correction {
    /// The file and number of each line to remove.
    pub replaces: Vec<String>,
    pub lines: Vec<String>,
}

/// `entries` are in the right order.
pub(super) fn lines(
    files: &SlurmFiles,
    entries: &[Entry],
    stops_detection: bool,
) -> Result<Correction, Error> {
    let gres = &files.gres;
    let mut old: Vec<(&String, &Source)> = gres
        .lines
        .iter()
        .map(|line| (&line.place, &line.source))
        .collect();
    let mut lines = Vec::new();
    if stops_detection {
        // slurmd refuses two settings for one node.
        for (place, source) in &gres.detection_lines {
            old.push((place, source));
            if !source.settings.is_empty() {
                lines.push(Source {
                    nodes: Some(files.node.clone()),
                    auto_detect: None,
                    ..source.clone()
                });
            }
        }
    }

    let all_nodes = files.slurm.gpu_nodes.join(",");
    let mut for_others = Vec::new();
    for (place, source) in &old {
        let others = without(source.nodes.as_ref().unwrap_or(&all_nodes), &files.node)?;
        if !others.is_empty() {
            // A copy of this line would come after that node's other lines, and so reorder its GPUs.
            if gres
                .other_nodes
                .iter()
                .any(|nodes| overlap(nodes, &others) != Ok(false))
            {
                let cause = format!("{place} also serves nodes that may have further lines");
                return Err(Error::new(ErrorKind::Ambiguous, cause));
            }
            for_others.push(Source {
                nodes: Some(others),
                ..(*source).clone()
            });
        }
    }

    let auto_detect = if stops_detection {
        Some("off".to_owned())
    } else {
        old.iter()
            .find_map(|(_, source)| source.auto_detect.clone())
    };
    let needs_name = auto_detect.is_some()
        || !for_others.is_empty()
        || old.iter().any(|(_, source)| source.nodes.is_some());
    for entry in entries {
        lines.push(Source {
            nodes: needs_name.then(|| files.node.clone()),
            auto_detect: auto_detect.clone(),
            settings: settings(files, entry, stops_detection),
        });
    }
    Ok(Correction {
        replaces: old.iter().map(|(place, _)| (*place).clone()).collect(),
        lines: for_others
            .iter()
            .chain(&lines)
            .map(Source::to_string)
            .collect(),
    })
}

/// `Links=` is left out, since it counts GPUs in the old order.
fn settings(
    files: &SlurmFiles,
    entry: &Entry,
    stops_detection: bool,
) -> Vec<(&'static str, String)> {
    // Detection sets only the vendor's own variable, and without it Slurm sets all.
    let detected_flags = stops_detection.then(|| flag_for(entry.gpu.vendor));
    let file_key = if entry.files.len() > 1 {
        "MultipleFiles"
    } else {
        "File"
    };
    let settings = [
        ("Name", Some("gpu".to_owned())),
        ("Type", entry.kind.map(str::to_owned)),
        (file_key, Some(entry.files.join(","))),
        ("Cores", entry.cores.as_ref().map(ToString::to_string)),
        (
            "Flags",
            files.gres.flags().or(detected_flags).map(str::to_owned),
        ),
    ];
    settings
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)))
        .collect()
}
