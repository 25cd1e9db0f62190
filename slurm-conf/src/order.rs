//! From `gres.conf` to GRES indices, the way `slurmd` orders them.

use gres_mapper::slurm::MAX_GRES;
use gres_mapper::{Error, ErrorKind, Gpu, Selector, Vendor};

use super::gres::{AutoDetect, GresConf, GresLine, link_position, selectors};
use super::hostlist;

/// A GPU that `AutoDetect` finds.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Detected {
    model: String,
    files: Vec<String>,
    uuid: Option<String>,
    /// Its place in the vendor library's order.
    position: Option<usize>,
    selectors: Vec<Selector>,
}

impl Detected {
    /// What this method finds among the node's GPUs.
    pub fn among(gpus: &[Gpu], method: AutoDetect) -> Result<Vec<Self>, Error> {
        let vendor = match method {
            AutoDetect::Off => None,
            AutoDetect::Library(vendor) => Some(vendor),
            AutoDetect::Proc => Some(Vendor::Nvidia),
            AutoDetect::Any => gpus.iter().map(|gpu| gpu.vendor).min(),
            AutoDetect::Unknown => {
                return Err(Error::new(
                    ErrorKind::Configuration,
                    "gres.conf has an unknown AutoDetect= method",
                )
                .with_remedy("use nvml, nvidia, rsmi, oneapi, full or off"));
            }
        };
        let mut found: Vec<&Gpu> = gpus
            .iter()
            .filter(|gpu| Some(gpu.vendor) == vendor)
            .collect();
        found.sort_by_key(|gpu| gpu.pci);
        let detected = |(position, gpu): (usize, &Gpu)| Self {
            model: gpu.model.clone(),
            files: vec![gpu.file().to_string()],
            uuid: None,
            position: (method != AutoDetect::Proc).then_some(position),
            selectors: vec![gpu.vendor.selector()],
        };
        Ok(found.into_iter().enumerate().map(detected).collect())
    }

    /// Parses `fake_gpus.conf`, which replaces detection: `type|CPUs|cores|links|files[|UUID[|flags]]`.
    pub fn from_fake_gpus(text: &str) -> Result<Vec<Self>, Error> {
        let lines = (1..)
            .zip(text.lines())
            .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let detected = |(number, line): (usize, &str)| {
            let field = |at: usize| {
                line.split('|')
                    .filter(|field| !field.is_empty())
                    .nth(at)
                    .filter(|field| *field != "(null)")
            };
            let files = field(4)
                .and_then(|files| hostlist::expand(files).ok())
                .filter(|files| (1..=4).contains(&files.len()));
            Ok(Self {
                model: field(0).unwrap_or("").to_owned(),
                files: files.ok_or_else(|| {
                    Error::new(
                        ErrorKind::Configuration,
                        format!("fake_gpus.conf:{number}: the fifth field must name the device"),
                    )
                })?,
                uuid: field(5).map(str::to_owned),
                position: field(3).and_then(link_position),
                selectors: selectors(field(6).unwrap_or("")),
            })
        };
        lines.take(MAX_GRES as usize).map(detected).collect()
    }
}

/// The GPU that has one GRES index.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Managed {
    /// Its device files, as Slurm spells them.
    pub files: Vec<String>,
    /// Its type.
    pub kind: Option<String>,
    /// The UUID that detection gave it.
    pub uuid: Option<String>,
    /// Its place in [`GresConf::lines`], if it has one.
    pub line: Option<usize>,
    /// The variables that Slurm sets for it.
    pub selectors: Vec<Selector>,
    position: Option<usize>,
}

/// Lists a node's GPUs by GRES index. `declared` is the node's `Gres=` in `slurm.conf`, and
/// `detected` is `None` without `AutoDetect`.
pub fn managed_gpus(
    conf: &GresConf,
    declared: Option<&[(Option<String>, usize)]>,
    detected: Option<Vec<Detected>>,
) -> Result<Vec<Managed>, Error> {
    let flagged = conf.flags().map(selectors);
    let blank = Managed {
        selectors: flagged
            .clone()
            .unwrap_or_else(|| Selector::SLURM_DEFAULT.to_vec()),
        ..Managed::default()
    };
    let listed = |at: usize, line: &GresLine, files: &[String]| Managed {
        files: files.to_vec(),
        kind: line.kind.clone(),
        line: Some(at),
        position: line.link_position,
        ..blank.clone()
    };
    let lines = conf.lines.iter().enumerate();
    let mut gpus: Vec<Managed> = lines
        .flat_map(|(at, line)| line.gpus.iter().map(move |files| (at, line, files)))
        .map(|(at, line, files)| listed(at, line, files))
        .collect();
    match (declared, &detected) {
        (Some(declared), _) => gpus = regroup(gpus, declared, &blank),
        (None, Some(detected)) => gpus.resize(gpus.len().max(detected.len()), blank),
        (None, None) => {
            if let Some(GresLine { place, .. }) = conf
                .lines
                .iter()
                .find(|line| line.kind != conf.lines[0].kind)
            {
                return Err(Error::new(
                    ErrorKind::Configuration,
                    format!("{place}: a second type of GPU, whose place Gres= would tell"),
                )
                .with_remedy("give the node a line in slurm.conf"));
            }
        }
    }
    if let Some(detected) = detected {
        merge(&mut gpus, detected, flagged.is_some());
    }
    gpus.retain(|gpu| !gpu.files.is_empty());
    for (at, gpu) in gpus.iter().enumerate() {
        let Some(line) = gpu.line else { continue };
        if gpus[..at].iter().any(|earlier| earlier.files == gpu.files) {
            let place = &conf.lines[line].place;
            let file = gres_mapper::text::printable(&gpu.files.join(","));
            return Err(Error::new(
                ErrorKind::Configuration,
                format!("{place}: {file} is listed twice for this node"),
            )
            .with_remedy("remove one"));
        }
    }
    Ok(gpus)
}

/// Takes GPUs type by type, and only as many as `slurm.conf` counts. Any that it lacks are blank.
fn regroup(
    mut listed: Vec<Managed>,
    declared: &[(Option<String>, usize)],
    blank: &Managed,
) -> Vec<Managed> {
    let mut gpus = Vec::new();
    for (kind, count) in declared {
        let fits = |gpu: &Managed| {
            kind.as_ref().is_none_or(|kind| {
                gpu.kind
                    .as_ref()
                    .is_some_and(|own| own.eq_ignore_ascii_case(kind))
            })
        };
        for _ in 0..(*count).min(MAX_GRES as usize - gpus.len()) {
            let gpu = listed
                .iter()
                .position(fits)
                .map_or_else(|| blank.clone(), |at| listed.remove(at));
            gpus.push(Managed {
                kind: kind.clone(),
                ..gpu
            });
        }
    }
    gpus
}

/// Matches each configured GPU with a detected one, and sorts by the library's order, then by file.
fn merge(gpus: &mut [Managed], mut detected: Vec<Detected>, keep_flags: bool) {
    let by_file = |files: &[String]| {
        (
            files.is_empty(),
            files
                .iter()
                .map(|file| (file.len(), file.clone()))
                .collect::<Vec<_>>(),
        )
    };
    gpus.sort_by_key(|gpu| by_file(&gpu.files));
    detected.sort_by_key(|found| by_file(&found.files));
    let takes_all = gpus.len() >= detected.len();
    let spelled = |name: &str| name.to_ascii_lowercase().replace(' ', "_");
    for gpu in gpus.iter_mut() {
        let kind = spelled(gpu.kind.as_deref().unwrap_or(""));
        let at = if gpu.files.is_empty() {
            // Only NVIDIA's driver tells us the model, so a type that fits none takes what is left.
            let fitting = detected
                .iter()
                .position(|found| spelled(&found.model).contains(&kind));
            fitting.or(detected
                .iter()
                .position(|found| takes_all || found.model.is_empty()))
        } else {
            detected.iter().position(|found| found.files == gpu.files)
        };
        if let Some(found) = at.map(|at| detected.remove(at)) {
            gpu.files = found.files;
            gpu.uuid = found.uuid;
            gpu.position = found.position;
            if !keep_flags {
                gpu.selectors = found.selectors;
            }
        }
    }
    gpus.sort_by_key(|gpu| (gpu.position.is_none(), gpu.position, by_file(&gpu.files)));
}
