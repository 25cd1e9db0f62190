//! The stored facts of a node, as `gpu-remap snapshot` writes them. It needs the `serde` feature.
//!
//! Every later release must go on reading every format that one wrote.

use serde::{Deserialize, Serialize};

use crate::model::cpus::MAX_CPUS;
use crate::text::printable;
use crate::{Error, ErrorKind, Node, SlurmVersion};

const FORMAT: u64 = 1;
/// No snapshot is longer.
pub const MAX_BYTES: usize = 4 << 20;
const MAX_DEVICES: usize = 1024;
/// No UUID, model or NIC has a longer name.
const LONGEST_NAME: usize = 256;

/// A node, and the Slurm that it ran.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    format_version: u64,
    /// The release of Slurm, if one was installed.
    pub slurm: Option<SlurmVersion>,
    /// The node.
    pub node: Node,
}

/// What every format has.
#[derive(Deserialize)]
struct Envelope {
    format_version: u64,
}

impl Snapshot {
    /// In the newest format.
    pub fn new(node: Node, slurm: Option<SlurmVersion>) -> Self {
        Self {
            format_version: FORMAT,
            slurm,
            node,
        }
    }

    /// Reads the JSON of this or any earlier release.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() > MAX_BYTES {
            return Err(damaged(format!("over {} MiB", MAX_BYTES >> 20)));
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        if bytes.contains(&0) {
            return Err(damaged("NUL bytes, as in UTF-16; it must be UTF-8"));
        }
        let format = serde_json::from_slice::<Envelope>(bytes)
            .map_err(damaged)?
            .format_version;
        if format == 0 {
            return Err(damaged("there is no format 0"));
        }
        if format > FORMAT {
            let message =
                format!("format {format} is newer than {FORMAT}, which this gpu-remap reads");
            return Err(Error::new(ErrorKind::Unsupported, message).with_remedy("upgrade it"));
        }
        let snapshot: Self = serde_json::from_slice(bytes).map_err(damaged)?;
        match contradiction(&snapshot.node) {
            Some(cause) => Err(damaged(cause)),
            None => Ok(snapshot),
        }
    }
}

fn damaged(cause: impl ToString) -> Error {
    let cause = printable(&cause.to_string());
    Error::invalid(
        format!("not a valid snapshot ({cause})"),
        "make a new one with 'gpu-remap snapshot'",
    )
}

fn contradiction(node: &Node) -> Option<String> {
    let files = node.gres.iter().map(|gres| gres.files.len()).sum::<usize>() / 4;
    if [
        node.gpus.len(),
        node.gres.len(),
        node.domains.len(),
        node.ports.len(),
        files,
    ]
    .iter()
    .any(|count| *count > MAX_DEVICES)
    {
        return Some(format!("over {MAX_DEVICES} devices of one kind"));
    }
    if node
        .cores
        .iter()
        .map(|core| u64::from(core.len()))
        .sum::<u64>()
        > MAX_CPUS.into()
    {
        return Some(format!("cores with over {MAX_CPUS} threads"));
    }
    if node
        .gpus
        .iter()
        .any(|gpu| gpu.tiles > 16 || gpu.locality.bridges.len() > 64)
    {
        return Some("a GPU with over 16 tiles or 64 bridges".to_owned());
    }
    let of_gpus = node.gpus.iter().flat_map(|gpu| {
        gpu.uuid
            .iter()
            .chain([&gpu.model])
            .chain(&gpu.locality.bridges)
    });
    let of_gres = node.gres.iter().flat_map(|gres| &gres.uuid);
    let of_ports = node.ports.iter().flat_map(|port| {
        port.subnet
            .iter()
            .chain([&port.card])
            .chain(&port.locality.bridges)
    });
    if of_gpus
        .chain(of_gres)
        .chain(of_ports)
        .any(|name| name.len() > LONGEST_NAME)
    {
        return Some(format!("a name or UUID of over {LONGEST_NAME} bytes"));
    }
    let twice = (0..node.gpus.len()).find(|&at| {
        node.gpus[..at]
            .iter()
            .any(|gpu| gpu.file() == node.gpus[at].file())
    });
    twice.map(|at| format!("two GPUs are {}", node.gpus[at].file()))
}
