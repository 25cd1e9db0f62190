//! The node and the step's CPUs as this step's Slurm sees them.

use std::cell::OnceCell;

use gres_mapper::mapping::{FactsNeeded, NodeSource};
use gres_mapper::slurm::{CpuFacts, Slurmstepd};
use gres_mapper::{
    DeviceFile, Error, Gpu, Gres, GresIndex, GresSet, Node, SharedMemory, Step, Vendor,
};
use node_probe::{Probe, SlurmFiles};
use slurm_conf::AutoDetect;
use slurm_spank::SpankHandle;

use crate::config::Config;
use crate::ffi::{self, SlurmDevices};

pub(super) struct ThisStepd<'a> {
    spank: &'a SpankHandle<'a>,
    config: &'a Config,
    probe: Probe,
    devices: OnceCell<Option<SlurmDevices>>,
}

impl<'a> ThisStepd<'a> {
    pub fn new(spank: &'a SpankHandle, config: &'a Config) -> Self {
        Self {
            spank,
            config,
            probe: Probe::default(),
            devices: OnceCell::new(),
        }
    }

    fn devices(&self) -> Option<&SlurmDevices> {
        let find = || {
            if self.config.public_only {
                None
            } else {
                SlurmDevices::find()
            }
        };
        self.devices.get_or_init(find).as_ref()
    }

    fn with_gpus(&self, mut node: Node, step: &Step) -> Result<Node, Error> {
        // Under cgroup v2 this process can open all the job's GPUs. As a rule the tasks will not.
        let has_step_filter = self.last_allowed().is_some_and(|gpus| !gpus.is_empty());
        let for_tasks = node.open_with(&step.gpus);
        let is_managed = |file: DeviceFile| node.gres.iter().any(|gres| gres.files.contains(&file));
        let is_wanted = |file| !has_step_filter || for_tasks.contains(&file) || !is_managed(file);
        node.gpus = self.probe.gpus_in_reach(is_wanted)?;
        Ok(node)
    }

    fn node_from_files(&self) -> Result<Node, Error> {
        let gpus = self.probe.gpus_in_reach(|_| true)?;
        let files = self.slurm_files(&gpus)?;
        Ok(self.probe.configured(gpus, &files))
    }

    fn slurm_files(&self, gpus: &[Gpu]) -> Result<SlurmFiles, Error> {
        // This is slurmstepd's own environment, not the job's.
        let slurm_conf = self
            .probe
            .slurm_conf(std::env::var("SLURM_CONF").ok().as_deref())?;
        let name = std::env::var("SLURMD_NODENAME").unwrap_or_default();
        self.probe.slurm_files(
            &slurm_conf,
            self.config.site.gres_conf.as_deref(),
            &name,
            gpus,
        )
    }
}

impl Slurmstepd for ThisStepd<'_> {
    fn device_list(&self) -> Option<Node> {
        let devices = self.devices()?;
        let mut node = Node::default();
        node.constrained = devices.constrained;
        for device in devices.read() {
            let index = device.index as usize;
            node.gres
                .resize(node.gres.len().max(index + 1), Gres::new(Vec::new()));
            let file = self.probe.device_with_number(device.major, device.minor);
            node.gres[index].files.extend(file);
        }
        Some(node)
    }

    fn last_allowed(&self) -> Option<GresSet> {
        let devices: Vec<_> = self.devices()?.read().collect();
        // Where GPUs share a file, Slurm may mark only the first entry that has it.
        let marked = devices.iter().filter(|device| device.allowed != 0);
        let marked: Vec<_> = marked.map(|device| (device.major, device.minor)).collect();
        // MIG instances share their GPU's file, so an index counts only if all its files are allowed.
        let is_allowed = |index: &i32| {
            let mut files = devices.iter().filter(|device| device.index == *index);
            files.all(|device| marked.contains(&(device.major, device.minor)))
        };
        let indices = devices.iter().map(|device| device.index).filter(is_allowed);
        Some(indices.map(|index| GresIndex(index as u32)).collect())
    }

    fn open_files(&self, node: &Node) -> Vec<DeviceFile> {
        self.probe.open_files(node)
    }

    fn share(&self, count: usize) -> Option<SharedMemory> {
        Some(Box::new(ffi::shared_words(count)?))
    }
}

impl NodeSource for ThisStepd<'_> {
    fn read_node(&self, step: &Step, needed: FactsNeeded) -> Result<Node, Error> {
        self.config.check_flag()?;
        let mut node = match self.device_list() {
            Some(node) => self.with_gpus(node, step)?,
            None => self.node_from_files()?,
        };
        self.probe.add_needed(&mut node, needed);
        Ok(node)
    }

    fn read_cpus(&self, node: &mut Node, needed: FactsNeeded) -> CpuFacts {
        let spank = self.spank;
        let mut facts = CpuFacts {
            counted: spank.job_ncpus().ok().map(usize::from),
            // Slurm writes 32 bits of the 64.
            per_task: spank
                .step_cpus_per_task()
                .ok()
                .map(|cpus| cpus as u32 as usize),
            online: self.probe.online_cpus(),
            ..CpuFacts::default()
        };
        if !self.config.public_only {
            let cpus = |cores: Result<&str, _>| {
                cores.ok().and_then(ffi::cpus_of_cores).unwrap_or_default()
            };
            facts.allocated = cpus(spank.step_alloc_cores());
            facts.of_job = cpus(spank.job_alloc_cores());
        }
        node.cores = self.probe.threads_of(if needed.all_cores {
            &facts.online
        } else {
            &facts.of_job
        });
        facts
    }

    fn uses_nvml(&self, node: &Node) -> bool {
        // That is the usual way to list MIG instances, so it is assumed if the files cannot be read.
        let method = self
            .slurm_files(&node.gpus)
            .map(|files| files.gres.auto_detect);
        matches!(
            method,
            Ok(AutoDetect::Library(Vendor::Nvidia) | AutoDetect::Any) | Err(_)
        )
    }

    fn lift_binding(&self) -> bool {
        // The kernel would refuse Slurm's rule for a renumbered device, and the step would fail to launch.
        if self.probe.has_device_allow_list() {
            return false;
        }
        #[cfg(feature = "fault-injection")]
        if self.config.has_fault("lift=all") {
            self.devices().map(SlurmDevices::mark_all);
        }
        self.devices().map(SlurmDevices::lift).is_some()
    }
}
