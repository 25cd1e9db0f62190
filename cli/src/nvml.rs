//! Loads NVIDIA's management library. It opens no context on a GPU.

use std::ffi::OsStr;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

pub fn load() -> Result<Nvml, NvmlError> {
    // The name without a number belongs to the development package.
    Nvml::builder()
        .lib_path(OsStr::new("libnvidia-ml.so.1"))
        .init()
}
