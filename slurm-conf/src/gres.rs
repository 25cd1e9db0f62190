//! The GPU lines of `gres.conf` that apply to one node.

use std::fmt;

use gres_mapper::slurm::MAX_GRES;
use gres_mapper::text::{digits_in, printable};
use gres_mapper::{CpuSet, Error, ErrorKind, Selector, Vendor};

use super::hostlist;
use super::syntax::{self, Line, Load};

const KEYS: [&str; 13] = [
    "NodeName",
    "Name",
    "AutoDetect",
    "Type",
    "File",
    "Files",
    "MultipleFiles",
    "Count",
    "Cores",
    "CPUs",
    "Flags",
    "Links",
    "Link",
];

/// How `slurmd` finds GPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum AutoDetect {
    /// From `gres.conf` alone.
    #[default]
    Off,
    /// `nvml`, `rsmi` or `oneapi`: in PCI order, by the vendor's library.
    Library(Vendor),
    /// `nvidia`: in the order of minors, from `/proc`.
    Proc,
    /// `full`: by whichever library finds some.
    Any,
    /// `nrt`, or one newer than we are.
    Unknown,
}

/// A line's keys and values, so that `check` can print a corrected line.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Source {
    /// `NodeName=`
    pub nodes: Option<String>,
    /// `AutoDetect=`, where Slurm reads it.
    pub auto_detect: Option<String>,
    /// The other keys, with their values.
    pub settings: Vec<(&'static str, String)>,
}

/// One `Name=gpu` line.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GresLine {
    /// Its file and line number.
    pub place: String,
    /// As it is written.
    pub source: Source,
    /// `Type=`
    pub kind: Option<String>,
    /// The files of each GPU on the line; none for one that is only counted.
    pub gpus: Vec<Vec<String>>,
    /// `Cores=`, in Slurm's numbering of cores.
    pub cores: Option<CpuSet>,
    /// `Flags=`
    pub flags: Option<String>,
    /// Where `Links=` has the -1 that marks the GPU itself.
    pub link_position: Option<usize>,
}

/// What `gres.conf` says of one node's GPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GresConf {
    /// The node's own setting, or else the file's.
    pub auto_detect: AutoDetect,
    /// Lines without `NodeName=` first, as Slurm takes them.
    pub lines: Vec<GresLine>,
    /// The place and the text of the other lines that set `AutoDetect=` for this node by name.
    pub detection_lines: Vec<(String, Source)>,
    /// The `NodeName=` of each `Name=gpu` line that is not for this node.
    pub other_nodes: Vec<String>,
    /// The node's lines for resources other than GPUs.
    pub other_resources: Vec<OtherResource>,
}

/// A line for a resource that is not `gpu`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OtherResource {
    /// Its file and line number.
    pub place: String,
    /// `Name=`
    pub name: String,
    /// `File=`
    pub files: Vec<String>,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = [("NodeName", &self.nodes), ("AutoDetect", &self.auto_detect)];
        let first = first
            .into_iter()
            .filter_map(|(key, value)| Some((key, value.as_ref()?)));
        let pairs = first.chain(self.settings.iter().map(|(key, value)| (*key, value)));
        let pairs: Vec<String> = pairs
            .map(|(key, value)| {
                if value.contains([' ', '\t']) {
                    format!("{key}=\"{value}\"")
                } else {
                    format!("{key}={value}")
                }
            })
            .collect();
        f.write_str(&pairs.join(" "))
    }
}

impl GresConf {
    /// Reads `file` for the node called `node`.
    pub fn read(file: &str, node: &str, load: Load<'_>) -> Result<Self, Error> {
        let mut lines = [Vec::new(), Vec::new()];
        let mut detect = [None, None];
        let mut count = 0;
        let mut detection_lines = Vec::new();
        let mut other_nodes = Vec::new();
        let mut other_resources = Vec::new();
        syntax::read(file, load, &mut |line| {
            let fields = Fields::of(line)?;
            let nodes = fields.get("NodeName");
            if !nodes
                .map_or(Ok(true), |nodes| hostlist::matches(nodes, node))
                .map_err(|error| error.at(line.place()))?
            {
                if fields
                    .get("Name")
                    .is_some_and(|name| name.eq_ignore_ascii_case("gpu"))
                {
                    other_nodes.extend(nodes.map(str::to_owned));
                }
                return Ok(());
            }
            let scope = usize::from(nodes.is_some());
            // After Name= and without NodeName=, Slurm ignores it.
            if fields.first != "Name" {
                detect[scope] = fields.get("AutoDetect").map(auto_detect).or(detect[scope]);
            }
            match fields.get("Name") {
                Some(name) if name.eq_ignore_ascii_case("gpu") => {
                    let parsed = fields
                        .gpu_line(line.place())
                        .map_err(|error| error.at(line.place()))?;
                    count += parsed
                        .gpus
                        .iter()
                        .map(|files| files.len().div_ceil(4).max(1))
                        .sum::<usize>();
                    lines[scope].push(parsed);
                }
                None if fields.get("AutoDetect").is_none() => {
                    return Err(line.error("no Name=").with_remedy("add Name=gpu"));
                }
                _ if nodes.is_some() && fields.get("AutoDetect").is_some() => {
                    detection_lines.push((line.place(), fields.source()))
                }
                Some(name) if other_resources.len() < MAX_GRES as usize => {
                    let files = fields
                        .get("File")
                        .and_then(|files| hostlist::expand(files).ok());
                    other_resources.push(OtherResource {
                        place: line.place(),
                        name: name.to_owned(),
                        files: files.unwrap_or_default(),
                    });
                }
                _ => {}
            }
            if count > MAX_GRES as usize {
                return Err(line
                    .error(format!("over {MAX_GRES} GPUs for one node"))
                    .with_remedy("add NodeName= to other nodes' lines"));
            }
            Ok(())
        })?;
        Ok(Self {
            auto_detect: detect[1].or(detect[0]).unwrap_or_default(),
            lines: lines.concat(),
            detection_lines,
            other_nodes,
            other_resources,
        })
    }

    /// The `Flags=` in force; Slurm demands the same on all lines that have any.
    pub fn flags(&self) -> Option<&str> {
        self.lines.iter().find_map(|line| line.flags.as_deref())
    }
}

/// The variables that a `Flags=` value makes Slurm set.
pub(super) fn selectors(flags: &str) -> Vec<Selector> {
    let flags = flags.to_ascii_lowercase();
    let words = [
        "nvidia_gpu_env",
        "amd_gpu_env",
        "intel_gpu_env",
        "opencl_env",
    ];
    words
        .iter()
        .zip(Selector::SLURM_DEFAULT)
        .filter(|(word, _)| flags.contains(*word))
        .map(|(_, one)| *one)
        .collect()
}

pub(super) fn link_position(links: &str) -> Option<usize> {
    links
        .split(',')
        .filter(|link| !link.is_empty())
        .position(|link| link == "-1")
}

fn auto_detect(method: &str) -> AutoDetect {
    match method.to_ascii_lowercase().as_str() {
        "off" => AutoDetect::Off,
        "nvml" => AutoDetect::Library(Vendor::Nvidia),
        "rsmi" => AutoDetect::Library(Vendor::Amd),
        "oneapi" => AutoDetect::Library(Vendor::Intel),
        "nvidia" => AutoDetect::Proc,
        "full" => AutoDetect::Any,
        _ => AutoDetect::Unknown,
    }
}

/// A line's values, in the order of [`KEYS`].
struct Fields<'a> {
    first: &'static str,
    values: [Option<&'a str>; KEYS.len()],
}

impl<'a> Fields<'a> {
    fn of(line: &Line<'a>) -> Result<Self, Error> {
        let mut fields = Self {
            first: "",
            values: [None; KEYS.len()],
        };
        for pair in line.pairs() {
            let (key, value) = pair?;
            let Some(at) = KEYS
                .iter()
                .position(|known| known.eq_ignore_ascii_case(key))
            else {
                return Err(line
                    .error(format!("unknown key '{}'", printable(key)))
                    .with_remedy(format!("use {}", KEYS.join(", "))));
            };
            if value.contains('=') && value.contains(char::is_whitespace) {
                return Err(line
                    .error(format!("the quotes after {}= enclose other keys", KEYS[at]))
                    .with_remedy("remove them"));
            }
            if fields.values[at].replace(value).is_some() {
                return Err(line
                    .error(format!("{}= is given twice", KEYS[at]))
                    .with_remedy("give each resource a line"));
            }
            match (fields.first, at) {
                ("", 0..=2) => fields.first = KEYS[at],
                ("", _) | (_, 0) => {
                    return Err(line
                        .error("a line must begin with NodeName= if it has one, else with Name="));
                }
                _ => {}
            }
        }
        Ok(fields)
    }

    fn get(&self, key: &str) -> Option<&'a str> {
        self.values[KEYS.iter().position(|known| *known == key)?]
    }

    fn source(&self) -> Source {
        let nodes = self.get("NodeName");
        let others = KEYS
            .into_iter()
            .filter(|key| !["NodeName", "AutoDetect"].contains(key));
        Source {
            nodes: nodes.map(str::to_owned),
            auto_detect: nodes.and(self.get("AutoDetect")).map(str::to_owned),
            settings: others
                .filter_map(|key| Some((key, self.get(key)?.to_owned())))
                .collect(),
        }
    }

    fn gpu_line(&self, place: String) -> Result<GresLine, Error> {
        let count = self.get("Count").map(|text| {
            let count = digits_in(text, 10)
                .filter(|count| *count <= MAX_GRES)
                .map(|count| count as usize);
            count.ok_or_else(|| {
                Error::new(
                    ErrorKind::Configuration,
                    format!("Count={} is not a number up to {MAX_GRES}", printable(text)),
                )
            })
        });
        let count = count.transpose()?.filter(|count| *count > 0);
        let gpus = match (
            self.get("File").or(self.get("Files")),
            self.get("MultipleFiles"),
        ) {
            (Some(_), Some(_)) => {
                return Err(Error::new(
                    ErrorKind::Configuration,
                    "File= and MultipleFiles= exclude each other",
                )
                .with_remedy("keep one"));
            }
            (Some(files), None) => hostlist::expand(files)?
                .into_iter()
                .map(|file| vec![file])
                .collect(),
            (None, Some(files)) => vec![hostlist::expand(files)?],
            (None, None) => vec![Vec::new(); count.unwrap_or(1)],
        };
        if gpus.is_empty() || count.is_some_and(|count| count != gpus.len()) {
            let count = count.unwrap_or(1);
            return Err(Error::new(
                ErrorKind::Configuration,
                format!("the line counts {count} GPUs but names {}", gpus.len()),
            )
            .with_remedy("correct File= or Count="));
        }
        Ok(GresLine {
            place,
            source: self.source(),
            kind: self.get("Type").map(str::to_owned),
            gpus,
            cores: self
                .get("Cores")
                .or(self.get("CPUs"))
                .map(|cores| cores.trim_matches(['[', ']']).parse())
                .transpose()?,
            flags: self.get("Flags").map(str::to_owned),
            link_position: self
                .get("Links")
                .or(self.get("Link"))
                .and_then(link_position),
        })
    }
}
