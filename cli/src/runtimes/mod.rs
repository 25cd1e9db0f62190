//! Asks the installed CUDA, HIP or Level Zero library which devices it gives this process.
//! Each is loaded at run time, so the command builds and runs without any.

mod cuda_and_hip;
mod level_zero;

use std::ffi::c_int;

use gres_mapper::{PciAddress, Vendor};
use libloading::{Library, Symbol};

/// More devices than any node has.
const MAX_DEVICES: usize = 16384;

pub struct Runtime {
    pub name: &'static str,
    /// The names of its library. A name without a number belongs to the development package.
    files: &'static [&'static str],
    devices: fn(&Library) -> Result<Vec<PciAddress>, String>,
}

impl Runtime {
    pub fn of(vendor: Vendor) -> Self {
        match vendor {
            Vendor::Amd => Self {
                name: "HIP",
                files: &[
                    "libamdhip64.so",
                    "libamdhip64.so.7",
                    "libamdhip64.so.6",
                    "libamdhip64.so.5",
                    "/opt/rocm/lib/libamdhip64.so",
                ],
                devices: cuda_and_hip::hip_devices,
            },
            Vendor::Intel => Self {
                name: "Level Zero",
                files: &["libze_loader.so.1"],
                devices: level_zero::devices,
            },
            _ => Self {
                name: "CUDA",
                files: &["libcuda.so.1"],
                devices: cuda_and_hip::cuda_devices,
            },
        }
    }

    /// The address of each device, from device 0 on, or a sentence that says why there is no answer.
    pub fn devices(&self) -> Result<Vec<PciAddress>, String> {
        // A runtime starts threads of its own, so it is never unloaded.
        let library = Box::leak(Box::new(self.load()?));
        (self.devices)(library).map_err(|cause| {
            format!("{} loads, but does not start: {cause}; check that the GPU driver is loaded, and of the library's version", self.name)
        })
    }

    fn load(&self) -> Result<Library, String> {
        let mut causes = Vec::new();
        for file in self.files {
            // SAFETY: this runs the library's initialisers, as any GPU program would.
            match unsafe { Library::new(file) } {
                Ok(library) => return Ok(library),
                Err(error) => causes.push((file, error.to_string())),
            }
        }
        // Where the loader names another file, the library is there but lacks that one.
        let telling = causes
            .iter()
            .find(|(file, cause)| !cause.starts_with(**file));
        let (_, cause) = telling.unwrap_or(&causes[0]);
        Err(format!(
            "no {} library can be loaded ({cause}); load its module, or add its directory to LD_LIBRARY_PATH",
            self.name
        ))
    }
}

/// # Safety
/// `T` must be the type that the vendor's header gives the function.
unsafe fn function<'a, T>(library: &'a Library, name: &str) -> Result<Symbol<'a, T>, String> {
    // SAFETY: the caller vouches for `T`.
    unsafe { library.get(name.as_bytes()) }.map_err(|_| format!("it has no {name}"))
}

/// All three runtimes return 0 for success.
fn succeeded(call: &str, status: c_int) -> Result<(), String> {
    match status {
        0 => Ok(()),
        1..1000 => Err(format!("{call} gives error {status}")),
        _ => Err(format!("{call} gives error {status:#x}")),
    }
}
