//! CUDA's driver API, and HIP's, which mirrors it.

use std::ffi::{c_char, c_int, c_uint};

use gres_mapper::PciAddress;
use libloading::Library;

use super::{MAX_DEVICES, function, succeeded};

/// `CUDA_ERROR_NO_DEVICE` and `hipErrorNoDevice`
const NO_DEVICE: c_int = 100;
/// `CUDA_ERROR_INVALID_DEVICE`, which `cuInit` may give for a list that names a device twice.
const INVALID_DEVICE: c_int = 101;

type Init = unsafe extern "C" fn(c_uint) -> c_int;
type Count = unsafe extern "C" fn(*mut c_int) -> c_int;
type Get = unsafe extern "C" fn(*mut c_int, c_int) -> c_int;
type BusId = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int;

pub(super) fn cuda_devices(library: &Library) -> Result<Vec<PciAddress>, String> {
    // SAFETY: the type is that of cuda.h.
    let status = unsafe { function::<Init>(library, "cuInit")?(0) };
    if status == NO_DEVICE || status == INVALID_DEVICE {
        return Ok(Vec::new());
    }
    succeeded("cuInit", status)?;
    list(
        library,
        ["cuDeviceGetCount", "cuDeviceGet", "cuDeviceGetPCIBusId"],
    )
}

/// HIP starts itself. Without a device, some versions of `hipInit` give another error than the count does.
pub(super) fn hip_devices(library: &Library) -> Result<Vec<PciAddress>, String> {
    list(
        library,
        ["hipGetDeviceCount", "hipDeviceGet", "hipDeviceGetPCIBusId"],
    )
}

fn list(
    library: &Library,
    [count_name, get_name, bus_id_name]: [&str; 3],
) -> Result<Vec<PciAddress>, String> {
    let mut count = 0;
    // SAFETY: the type is that of cuda.h and hip_runtime_api.h, and it writes one int.
    let status = unsafe { function::<Count>(library, count_name)?(&mut count) };
    if status == NO_DEVICE {
        return Ok(Vec::new());
    }
    succeeded(count_name, status)?;
    let address = |ordinal: c_int| {
        let mut device = 0;
        let mut text = [0u8; 32];
        // SAFETY: the types are those of both headers. One writes an int, the other at most the size that it is told.
        unsafe {
            succeeded(
                get_name,
                function::<Get>(library, get_name)?(&mut device, ordinal),
            )?;
            let bus_id = function::<BusId>(library, bus_id_name)?;
            succeeded(
                bus_id_name,
                bus_id(text.as_mut_ptr().cast(), text.len() as c_int, device),
            )?;
        }
        let text = String::from_utf8_lossy(&text);
        let address = text.split('\0').next().unwrap_or("");
        address
            .parse()
            .map_err(|error| format!("{bus_id_name}: {error}"))
    };
    (0..count).take(MAX_DEVICES).map(address).collect()
}
