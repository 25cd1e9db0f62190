//! Which device files this process may open.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;

use gres_mapper::{DeviceFile, DeviceMinor, Node};

use crate::Probe;

const NVIDIA_MAJOR: u32 = 195;
/// `nvidia-modeset` and `nvidiactl` follow the GPUs.
const FIRST_NVIDIA_CONTROL_MINOR: u32 = 254;
const DRM_MAJOR: u32 = 226;
const FIRST_RENDER_MINOR: u32 = 128;

impl Probe {
    /// Those of the node's device files that this process may use.
    pub fn open_files(&self, node: &Node) -> Vec<DeviceFile> {
        let mut files = node.files();
        files.retain(|file| self.may_open(*file));
        files
    }

    /// Whether a file is there at all.
    pub fn exists(&self, path: &str) -> bool {
        self.path(path).exists()
    }

    /// `access(2)` answers for the device cgroup, v1 and v2, without waking the GPU.
    #[allow(unsafe_code)]
    pub fn may_open(&self, file: DeviceFile) -> bool {
        // MIG's capability files have mode 0444, and reading is all that they are for.
        let mode = if matches!(file, DeviceFile::Capability(_)) {
            libc::R_OK
        } else {
            libc::R_OK | libc::W_OK
        };
        let Ok(path) = CString::new(self.path(&file.to_string()).into_os_string().into_vec())
        else {
            return false;
        };
        // SAFETY: `path` is a C string that outlives the call.
        unsafe { libc::access(path.as_ptr(), mode) == 0 }
    }

    /// Whether this process is in a cgroup v1 that allows only listed devices, as in LXC or Docker.
    pub fn has_device_allow_list(&self) -> bool {
        let cgroups = self.fact("/proc/self/cgroup").unwrap_or_default();
        let Some((_, own)) = cgroups
            .lines()
            .find_map(|line| line.split_once(":devices:"))
        else {
            return false;
        };
        // A container may mount its own cgroup as the top.
        [own, ""].iter().any(|cgroup| {
            let list = self.fact(&format!("/sys/fs/cgroup/devices{cgroup}/devices.list"));
            list.is_ok_and(|list| list != "a *:* rwm")
        })
    }

    /// The file with this device number, if it is a GPU or the key to a MIG instance.
    pub fn device_with_number(&self, major: u32, minor: u32) -> Option<DeviceFile> {
        let capability = DeviceFile::Capability(DeviceMinor(minor));
        match major {
            NVIDIA_MAJOR => (minor < FIRST_NVIDIA_CONTROL_MINOR)
                .then_some(DeviceFile::Nvidia(DeviceMinor(minor))),
            DRM_MAJOR => {
                (minor >= FIRST_RENDER_MINOR).then_some(DeviceFile::Render(DeviceMinor(minor)))
            }
            // The driver is given the capabilities' major when it loads.
            _ => {
                let about = self.path(&capability.to_string()).metadata().ok()?;
                (about.rdev() == libc::makedev(major, minor)).then_some(capability)
            }
        }
    }
}

#[allow(unsafe_code)]
pub(crate) fn user_id() -> u32 {
    // SAFETY: `getuid` has no conditions.
    unsafe { libc::getuid() }
}
