//! What a process gathers about its node, so that mapping it needs no more I/O.

use gres_mapper::internal::{AutoDetect, Binding};
use gres_mapper::{CpuSet, DeviceFile, Environment, Error, Gpu, GresSet, Node, SlurmVersion, Vendor};
use node_probe::Probe;

use super::{Process, batch, slurm};
use crate::args::Files;
use crate::machine;
use crate::runtime::View;

/// The node, and what of it this process can open.
pub struct Surroundings {
    pub node: Node,
    pub open: Vec<DeviceFile>,
    /// A device file of Slurm's that is not there, if none is: the process is in a container without GPUs.
    pub absent: Option<DeviceFile>,
    /// Whether Slurm knows which cores are near each GPU.
    pub has_cores: bool,
    /// The job's GPUs on this node, if a bound task needs them and its batch script is here to tell.
    pub job_gpus: Option<GresSet>,
    /// Slurm's version, if a bound task needs it.
    pub slurm: Option<SlurmVersion>,
    /// The CPUs that are online, if tasks are bound to some.
    pub online: CpuSet,
}

impl Surroundings {
    /// The vendor whose runtime a program here would use.
    pub fn vendor(&self) -> Option<Vendor> {
        let node = &self.node;
        let managed = node.gres.iter().filter_map(|gres| Some((!gres.is_among(&self.open), node.gpu_of(gres)?.vendor)));
        managed.min().map(|(_, vendor)| vendor).or(node.gpus.first().map(|gpu| gpu.vendor))
    }

    pub fn view<'a>(&'a self, env: &'a Environment) -> View<'a> {
        View::new(&self.node, self.vendor().unwrap_or(Vendor::Nvidia), &self.open, env)
    }
}

impl Process {
    /// With all that the drivers say of every GPU, unless one that this process cannot open is sick.
    pub fn surroundings(&self) -> Result<Surroundings, Error> {
        let probe = Probe::default();
        self.surroundings_with(probe.gpus().or_else(|_| probe.gpus_in_reach(|_| true))?)
    }

    /// With no more than a mapping needs.
    pub fn surroundings_in_reach(&self) -> Result<Surroundings, Error> {
        self.surroundings_with(Probe::default().gpus_in_reach(|_| true)?)
    }

    fn surroundings_with(&self, gpus: Vec<Gpu>) -> Result<Surroundings, Error> {
        let probe = Probe::default();
        let (mut node, has_cores) = match &self.slurm {
            Some(_) if !gpus.is_empty() => {
                let files = machine::slurm_files(&Files::default(), &gpus)?;
                let listed = files.gres.lines.iter().any(|line| line.cores.is_some());
                (probe.configured(gpus, &files), listed || files.gres.auto_detect != AutoDetect::Off)
            }
            _ => (machine::workstation(gpus), false),
        };
        slurm::adopt_names(&mut node, self);
        let open = probe.open_files(&node);
        let managed = || node.gres.iter().flat_map(|gres| gres.files.iter().copied());
        let absent = managed().next().filter(|_| managed().all(|file| !probe.exists(&file.to_string())));

        let is_bound = self.slurm.as_ref().is_some_and(|task| !task.is_job)
            && self.record.is_none()
            && self.env.get("SLURMD_TRES_BIND").is_some();
        let job_gpus = if is_bound && !node.constrained { batch::job_gpus(&self.env) } else { None };
        // Only a task that reaches more GPUs than it was told of may be sharing them.
        let reached = node.gres.iter().filter(|gres| gres.is_among(&open)).count();
        let told = self.env.get("SLURM_STEP_GPUS").map_or(0, |list| list.split(',').count());
        let may_share = is_bound && Binding::of_task(&self.env) != Binding::None && reached > told;
        let slurm = if may_share { machine::slurm_version() } else { None };
        let online = self.env.get("SLURM_CPU_BIND_LIST").map(|_| probe.online_cpus()).unwrap_or_default();
        Ok(Surroundings { node, open, absent, has_cores, job_gpus, slurm, online })
    }
}
