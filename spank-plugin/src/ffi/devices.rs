//! `slurmstepd`'s own list of GPU devices, from which it builds the cgroups. It is private to Slurm: see `private.rs`.
//!
//! [`SlurmDevices::lift`] is the plugin's only write into Slurm's memory on a node.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use gres_mapper::slurm::MAX_GRES;

use super::headers::IS_CHECKED;
use super::private::{items, symbol};
use super::system::{library_names, symbol_in_library};

/// Linux gives character devices majors below 512, so no device has this bit in its major.
const LIFTED: u32 = 0x800;

/// How `gres_device_t` begins: one device file of the GPU with this GRES index. We follow none of its pointers.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct GresDevice {
    pub index: c_int,
    /// Not 0 if the last device filter that Slurm made allows it.
    pub allowed: c_int,
    pub major: u32,
    pub minor: u32,
}

/// The list is fixed once `slurmstepd` has started, and only the thread that calls our hooks makes filters from it.
pub(crate) struct SlurmDevices {
    devices: Vec<NonNull<GresDevice>>,
    /// Whether Slurm constrains devices.
    pub constrained: bool,
}

impl SlurmDevices {
    pub fn find() -> Option<Self> {
        if !IS_CHECKED {
            return None;
        }
        let names = library_names();
        let plugin = names
            .iter()
            .find(|name| name.to_bytes().ends_with(b"/gres_gpu.so"))?;
        let list = symbol_in_library(plugin, c"gres_p_get_devices")?;
        // SAFETY: the types are those of src/plugins/gres/gpu/gres_gpu.c and src/interfaces/gres.h.
        unsafe {
            let list: unsafe extern "C" fn() -> *mut c_void = std::mem::transmute(list);
            let constrains: unsafe extern "C" fn() -> bool =
                symbol(libc::RTLD_DEFAULT, c"gres_use_local_device_index")?;
            let devices = match NonNull::new(list()) {
                Some(list) => items(list)?,
                None => Vec::new(),
            };
            Some(Self {
                devices,
                constrained: constrains(),
            })
        }
    }

    /// Copies of them, with their true majors.
    pub fn read(&self) -> impl Iterator<Item = GresDevice> {
        // SAFETY: each is a live gres_device_t.
        let devices = self.devices.iter().map(|device| unsafe { device.read() });
        let valid = devices.filter(|device| (0..MAX_GRES as c_int).contains(&device.index));
        valid.map(|device| GresDevice {
            major: device.major & !LIFTED,
            ..device
        })
    }

    /// Gives the step's own devices a number that no device has, so that Slurm's rules for each task miss them.
    ///
    /// Only for `user_init`, when the last filter was the step's. It must go by Slurm's marks and never by a variable:
    /// under cgroup v2 a task's filter replaces the step's, so renumbering another job's GPU would open it.
    pub fn lift(&self) {
        for device in &self.devices {
            // SAFETY: it is a live gres_device_t, and nothing else uses it while a hook runs.
            let device = unsafe { &mut *device.as_ptr() };
            if device.allowed != 0 {
                device.major |= LIFTED;
            }
        }
    }

    /// For the tests of the check that follows a lift: makes the next lift take every device.
    #[cfg(feature = "fault-injection")]
    pub fn mark_all(&self) {
        for device in &self.devices {
            // SAFETY: as in `lift`.
            unsafe { (*device.as_ptr()).allowed = 1 };
        }
    }
}
