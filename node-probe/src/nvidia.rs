//! NVIDIA's GPUs, which `/proc` lists whatever the cgroup.

use gres_mapper::{DeviceFile, DeviceMinor, Error, Gpu, PciAddress, Vendor};

use crate::Probe;
use crate::files::driver_fault;

const DIRECTORY: &str = "/proc/driver/nvidia/gpus";

impl Probe {
    /// In PCI order. One bad file fails all, since every later ordinal depends on it.
    pub(crate) fn nvidia_gpus(&self) -> Result<Vec<Gpu>, Error> {
        let mut gpus = Vec::new();
        for name in self
            .names(DIRECTORY)
            .map_err(|error| driver_fault(DIRECTORY, error))?
        {
            self.add_nvidia_gpu(&name, &mut gpus)?;
        }
        gpus.sort_by_key(|gpu| gpu.pci);
        Ok(gpus)
    }

    /// Reads until it has the GPUs that are `wanted` and can be opened. Up to driver 580 each read
    /// wakes its GPU and takes a lock for the whole node, and a sick GPU's file is empty.
    pub(crate) fn nvidia_gpus_in_reach(
        &self,
        wanted: impl Fn(DeviceFile) -> bool,
    ) -> Result<Vec<Gpu>, Error> {
        let names = self
            .names(DIRECTORY)
            .map_err(|error| driver_fault(DIRECTORY, error))?;
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let minors = self
            .numbered("/dev", "nvidia")
            .unwrap_or_default()
            .into_iter()
            .map(DeviceMinor);
        let (needed, mut others): (Vec<_>, Vec<_>) = minors.partition(|minor| {
            wanted(DeviceFile::Nvidia(*minor)) && self.may_open(DeviceFile::Nvidia(*minor))
        });

        // Minors mostly follow the PCI order, which is that of the names.
        let mut likeliest_first: Vec<(u32, &String)> = (0..).zip(&names).collect();
        likeliest_first.sort_by_key(|(place, _)| !needed.contains(&DeviceMinor(*place)));
        let mut gpus = Vec::new();
        let mut unread = Vec::new();
        let has_all = |gpus: &[Gpu]| {
            needed
                .iter()
                .all(|minor| gpus.iter().any(|gpu| gpu.minor == *minor))
        };
        for (_, name) in likeliest_first {
            if has_all(&gpus) || self.add_nvidia_gpu(name, &mut gpus).is_err() {
                unread.push(name);
            }
        }

        others.retain(|minor| gpus.iter().all(|gpu| gpu.minor != *minor));
        let addresses: Option<Vec<PciAddress>> =
            unread.iter().map(|name| name.parse().ok()).collect();
        match addresses {
            Some(addresses) if has_all(&gpus) && addresses.len() == others.len() => {
                gpus.extend(
                    others
                        .into_iter()
                        .zip(addresses)
                        .map(|(minor, pci)| Gpu::new(Vendor::Nvidia, minor, pci)),
                );
            }
            // The device files do not match the driver's list, so read the remaining GPUs too.
            _ => unread
                .into_iter()
                .try_for_each(|name| self.add_nvidia_gpu(name, &mut gpus))?,
        }
        gpus.sort_by_key(|gpu| gpu.pci);
        Ok(gpus)
    }

    fn add_nvidia_gpu(&self, name: &str, gpus: &mut Vec<Gpu>) -> Result<(), Error> {
        let path = format!("{DIRECTORY}/{name}/information");
        let text = self
            .fact(&path)
            .map_err(|error| driver_fault(&path, error))?;
        let Some(gpu) = parse(&text).map_err(|cause| driver_fault(&path, cause))? else {
            return Ok(());
        };
        if gpus
            .iter()
            .any(|other| other.minor == gpu.minor || other.pci == gpu.pci)
        {
            return Err(driver_fault(
                &path,
                "another GPU has the same Device Minor or Bus Location",
            ));
        }
        gpus.push(gpu);
        Ok(())
    }
}

/// `None` for a GPU that the driver was told to leave alone.
fn parse(information: &str) -> Result<Option<Gpu>, &'static str> {
    let mut minor = None;
    let mut pci = None;
    let mut uuid = None;
    let mut model = "";
    for (key, value) in information.lines().filter_map(|line| line.split_once(':')) {
        match (key, value.trim_ascii()) {
            ("GPU Excluded" | "Blacklisted", "Yes") => return Ok(None),
            ("Device Minor", value) => minor = value.parse().ok().map(DeviceMinor),
            ("Bus Location", value) => pci = value.parse().ok(),
            ("GPU UUID", value) => uuid = is_uuid(value).then(|| value.to_owned()),
            ("Model", value) => model = value,
            _ => {}
        }
    }
    let mut gpu = Gpu::new(
        Vendor::Nvidia,
        minor.ok_or("no valid Device Minor")?,
        pci.ok_or("no valid Bus Location")?,
    );
    gpu.uuid = uuid;
    gpu.model = model.to_owned();
    Ok(Some(gpu))
}

/// Before a GPU is first used, its UUID reads as question marks.
fn is_uuid(text: &str) -> bool {
    text.strip_prefix("GPU-")
        .is_some_and(|id| id.len() == 36 && id.bytes().all(|c| c.is_ascii_hexdigit() || c == b'-'))
}
