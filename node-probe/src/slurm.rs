//! Slurm's configuration files on a node.

use std::fs;
use std::path::Path;

use gres_mapper::text::printable;
use gres_mapper::{DeviceFile, Error, ErrorKind, Gpu, Gres, Node, Selector, Vendor};
use slurm_conf::{
    AutoDetect, Detected, GresConf, Load, MAX_CONF_BYTES, Managed, SlurmConf, constrains_devices,
    managed_gpus,
};

use crate::{Probe, read_text};

/// Where `slurm.conf` lies when `SLURM_CONF` is not set; the last two are a configless node's.
const USUAL_PLACES: [&str; 5] = [
    "/etc/slurm/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/run/slurm/conf/slurm.conf",
    "/var/spool/slurmd/conf-cache/slurm.conf",
];

/// What Slurm's files say of one node.
#[derive(Debug, Clone)]
pub struct SlurmFiles {
    /// The node's name in them.
    pub node: String,
    /// The directory that they lie in.
    pub directory: String,
    /// `slurm.conf`
    pub slurm: SlurmConf,
    /// `gres.conf`
    pub gres: GresConf,
    /// Whether `cgroup.conf` has `ConstrainDevices` on.
    pub constrain_devices: bool,
    /// The GPUs, by GRES index.
    pub managed: Vec<Managed>,
}

/// The node that is called `host` or runs on it, and what `slurm.conf` says of it.
fn find_node(slurm_conf: &str, host: &str, load: Load<'_>) -> Result<(String, SlurmConf), Error> {
    let slurm = SlurmConf::read(slurm_conf, host, load)?;
    match (&slurm.alias, &slurm.gpus) {
        (Some(alias), None) => Ok((alias.clone(), SlurmConf::read(slurm_conf, alias, load)?)),
        _ => Ok((host.to_owned(), slurm)),
    }
}

fn directory_of(slurm_conf: &str) -> &str {
    slurm_conf
        .rsplit_once('/')
        .map_or(".", |(directory, _)| directory)
}

fn beside(slurm_conf: &str, file: &str) -> String {
    if file.starts_with('/') {
        file.to_owned()
    } else {
        format!("{}/{file}", directory_of(slurm_conf))
    }
}

impl Probe {
    /// Reads a file as `slurm_conf` would name it.
    pub fn loader(&self, slurm_conf: &str) -> impl FnMut(&str) -> Result<String, Error> {
        move |file| {
            let path = beside(slurm_conf, file);
            read_text(&self.path(&path), MAX_CONF_BYTES).map_err(|error| {
                let message = format!("cannot read {}: {error}", printable(&path));
                Error::new(ErrorKind::Configuration, message)
                    .with_remedy("ask an administrator to fix that")
            })
        }
    }

    /// The path of `slurm.conf`, given the value of `SLURM_CONF`.
    pub fn slurm_conf(&self, named: Option<&str>) -> Result<String, Error> {
        let found = named.or_else(|| USUAL_PLACES.into_iter().find(|path| self.exists(path)));
        found.map(str::to_owned).ok_or_else(|| {
            Error::new(ErrorKind::Configuration, "slurm.conf is not in /etc/slurm")
                .with_remedy("set SLURM_CONF to its path")
        })
    }

    /// Reads the files beside `slurm_conf` for the node called `name`, which has these GPUs.
    pub fn slurm_files(
        &self,
        slurm_conf: &str,
        gres_conf: Option<&str>,
        name: &str,
        gpus: &[Gpu],
    ) -> Result<SlurmFiles, Error> {
        let directory = directory_of(slurm_conf).to_owned();
        let beside = |file: &str| beside(slurm_conf, file);
        let present = |file: &str| {
            Some(beside(file)).filter(|path| self.path(path).symlink_metadata().is_ok())
        };
        let load = &mut self.loader(slurm_conf);

        let main = beside(slurm_conf.rsplit('/').next().unwrap_or(slurm_conf));
        // Like slurmd, it takes the host's name, and failing that `localhost`.
        let (name, slurm) = match find_node(&main, name, load)? {
            (name, slurm) if slurm.gpus.is_some() => (name, slurm),
            unlisted => Some(find_node(&main, "localhost", load)?)
                .filter(|(_, slurm)| slurm.gpus.is_some())
                .unwrap_or(unlisted),
        };
        let gres_conf = gres_conf
            .map(str::to_owned)
            .or_else(|| present("gres.conf"));
        let gres = gres_conf
            .map(|file| GresConf::read(&file, &name, load))
            .transpose()?
            .unwrap_or_default();
        let constrain_devices =
            present("cgroup.conf").map_or(Ok(false), |file| constrains_devices(&file, load))?;
        let detected = match present("fake_gpus.conf") {
            Some(file) => Some(Detected::from_fake_gpus(&load(&file)?)?),
            None if gres.auto_detect == AutoDetect::Off => None,
            None => Some(Detected::among(gpus, gres.auto_detect)?),
        };
        let managed = managed_gpus(&gres, slurm.gpus.as_deref(), detected)?;
        Ok(SlurmFiles {
            node: name,
            directory,
            slurm,
            gres,
            constrain_devices,
            managed,
        })
    }

    /// The node that has these GPUs and is set up by these files.
    pub fn configured(&self, gpus: Vec<Gpu>, files: &SlurmFiles) -> Node {
        let mut node = Node::with_gpus(gpus);
        let by_uuid = files
            .gres
            .flags()
            .is_some_and(|flags| flags.to_ascii_lowercase().contains("env_uuid"));
        let gres = |managed: &Managed| {
            let mut gres = Gres::new(
                managed
                    .files
                    .iter()
                    .filter_map(|path| self.device_file(path))
                    .collect(),
            );
            // Slurm learns UUIDs only by detecting NVIDIA's GPUs, and before 26.05 uses whichever it has.
            let own = node
                .gpu_of(&gres)
                .filter(|gpu| gpu.vendor == Vendor::Nvidia && !gres.is_instance());
            let detects = by_uuid && files.gres.auto_detect != AutoDetect::Off;
            gres.uuid = match (&managed.uuid, own) {
                (None, Some(gpu)) if detects => gpu.uuid.clone(),
                (uuid, _) => uuid.clone(),
            };
            gres
        };
        node.gres = files.managed.iter().map(gres).collect();
        node.constrained = files.constrain_devices && files.slurm.task_cgroup;
        node.selectors = Selector::ALL.to_vec();
        node.selectors.retain(|selector| {
            files
                .managed
                .iter()
                .any(|managed| managed.selectors.contains(selector))
        });
        node
    }

    /// The device that a path in `gres.conf` names, through links such as `/dev/dri/by-path/*`.
    pub fn device_file(&self, path: &str) -> Option<DeviceFile> {
        path.parse().ok().or_else(|| {
            let target = fs::canonicalize(self.path(path)).ok()?;
            let root = fs::canonicalize(self.path("/")).ok()?;
            Path::new("/")
                .join(target.strip_prefix(root).ok()?)
                .to_str()?
                .parse()
                .ok()
        })
    }
}
