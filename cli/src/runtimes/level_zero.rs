//! Level Zero, through its loader.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use gres_mapper::PciAddress;
use libloading::Library;

use super::{MAX_DEVICES, function, succeeded};

const INIT_GPU_ONLY: u32 = 1;
const STRUCTURE_TYPE_PCI_EXT_PROPERTIES: u32 = 0x10008;

type Handle = *mut c_void;
type Init = unsafe extern "C" fn(u32) -> c_int;
type Drivers = unsafe extern "C" fn(*mut u32, *mut Handle) -> c_int;
type Devices = unsafe extern "C" fn(Handle, *mut u32, *mut Handle) -> c_int;
type Pci = unsafe extern "C" fn(Handle, *mut PciProperties) -> c_int;

/// `ze_pci_ext_properties_t`
#[repr(C)]
#[derive(Default)]
struct PciProperties {
    structure_type: u32,
    /// A null pointer.
    next: usize,
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
    speed: [u64; 2],
}

pub(super) fn devices(library: &Library) -> Result<Vec<PciAddress>, String> {
    let mut addresses = Vec::new();
    // SAFETY: the types are those of ze_api.h. Handles come from the library, and `handles` keeps to its counts.
    unsafe {
        succeeded(
            "zeInit",
            function::<Init>(library, "zeInit")?(INIT_GPU_ONLY),
        )?;
        let drivers = function::<Drivers>(library, "zeDriverGet")?;
        let devices = function::<Devices>(library, "zeDeviceGet")?;
        let pci = function::<Pci>(library, "zeDevicePciGetPropertiesExt")?;
        for driver in handles("zeDriverGet", |count, list| drivers(count, list))? {
            for device in handles("zeDeviceGet", |count, list| devices(driver, count, list))? {
                let mut found = PciProperties {
                    structure_type: STRUCTURE_TYPE_PCI_EXT_PROPERTIES,
                    ..PciProperties::default()
                };
                succeeded("zeDevicePciGetPropertiesExt", pci(device, &mut found))?;
                let location = (found.bus << 8) | (found.device << 3) | found.function;
                addresses.push(PciAddress::new(found.domain, location as u16));
            }
        }
    }
    Ok(addresses)
}

/// Such a call first gives the count, and then fills a list of that length.
fn handles(
    name: &str,
    call: impl Fn(&mut u32, *mut Handle) -> c_int,
) -> Result<Vec<Handle>, String> {
    let mut count = 0;
    succeeded(name, call(&mut count, null_mut()))?;
    count = count.min(MAX_DEVICES as u32);
    let mut list = vec![null_mut(); count as usize];
    if count > 0 {
        succeeded(name, call(&mut count, list.as_mut_ptr()))?;
    }
    list.truncate(count as usize);
    Ok(list)
}
