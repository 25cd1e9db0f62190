//! In `srun`: which node has a step's task 0, and how Slurm reaches it.

use std::ffi::{CString, c_char, c_int, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::slice;

use gres_mapper::slurm::StepPart;

use super::entry::text;
use super::headers::{IS_CHECKED, NO_VAL, slurm_step_id_t, slurm_step_layout_t};
use super::private::symbol;

unsafe extern "C" {
    fn slurm_job_step_layout_get(step: *mut slurm_step_id_t) -> *mut slurm_step_layout_t;
    fn slurm_job_step_layout_free(layout: *mut slurm_step_layout_t);
}

/// How `struct spank_handle` begins.
#[repr(C)]
struct Handle {
    _magic: c_int,
    _plugin: *const c_void,
    _phase: c_int,
    job: *const LauncherJob,
}

/// How `struct spank_launcher_job_info` begins.
#[repr(C)]
struct LauncherJob {
    _ids: [u32; 4],
    layout: *const slurm_step_layout_t,
}

/// What we take from a step's layout.
pub(crate) struct Layout {
    /// The name of the node that runs task 0.
    pub first_node: String,
    /// Its address, if it is one of those that `slurm.conf` does not know, as in a cloud.
    alias: Option<IpAddr>,
}

impl Layout {
    /// The layout that `srun` passes to `local_user_init`. In a heterogeneous step it can be any component's.
    ///
    /// # Safety
    /// `spank` must be the handle for that hook.
    pub(super) unsafe fn behind(spank: *const c_void) -> Option<Self> {
        if !IS_CHECKED {
            return None;
        }
        // SAFETY: the types are those of src/common/spank.c and spank.h.
        unsafe { Self::read(spank.cast::<Handle>().as_ref()?.job.as_ref()?.layout) }
    }

    /// Asks the controller for the layout of one part of step number `step`, through Slurm's public interface.
    pub fn of_part(part: StepPart, step: u32) -> Option<Self> {
        // SAFETY: the types are those of slurm/slurm.h, and an ID holds only numbers. A layout is null or ours to free.
        unsafe {
            let mut id: slurm_step_id_t = std::mem::zeroed();
            id.job_id = part.job;
            id.step_id = step;
            id.step_het_comp = part.component.unwrap_or(NO_VAL);
            let answer = slurm_job_step_layout_get(&mut id);
            let layout = Self::read(answer);
            slurm_job_step_layout_free(answer);
            layout
        }
    }

    /// # Safety
    /// `layout` must be null, or one of Slurm's.
    unsafe fn read(layout: *const slurm_step_layout_t) -> Option<Self> {
        // SAFETY: a layout has a count and a list of tasks for each node, and its aliases an address for each of theirs.
        unsafe {
            let layout = layout.as_ref()?;
            let position = (0..layout.node_cnt as usize).position(|node| {
                let count = usize::from(*layout.tasks.add(node));
                count > 0 && slice::from_raw_parts(*layout.tids.add(node), count).contains(&0)
            })?;
            let first_node = slurm_conf::nth(&text(layout.node_list), position)?;
            let alias = layout.alias_addrs.as_ref().and_then(|aliases| {
                let names = text(aliases.node_list);
                let is_it = |at: &usize| slurm_conf::nth(&names, *at).as_ref() == Some(&first_node);
                let at = (0..aliases.node_cnt as usize).find(is_it)?;
                ip_address(aliases.node_addrs.add(at).cast())
            });
            Some(Self { first_node, alias })
        }
    }

    /// The address at which `srun` reaches that node, as by its `NodeAddr=`.
    pub fn address(&self) -> Option<IpAddr> {
        type GetAddress =
            unsafe extern "C" fn(*const c_char, *mut libc::sockaddr_storage, u16) -> c_int;
        let name = CString::new(self.first_node.as_str()).ok()?;
        // SAFETY: the type is that of src/common/read_config.h, and it fills in the address if it returns 0.
        self.alias.or_else(|| unsafe {
            let get: GetAddress = symbol(libc::RTLD_DEFAULT, c"slurm_conf_get_addr")?;
            let mut address = std::mem::zeroed();
            (get(name.as_ptr(), &mut address, 0) == 0).then(|| ip_address(&address))?
        })
    }
}

/// # Safety
/// `address` must point at a socket's address.
unsafe fn ip_address(address: *const libc::sockaddr_storage) -> Option<IpAddr> {
    // SAFETY: its family says which kind it is.
    unsafe {
        match (*address).ss_family.into() {
            libc::AF_INET => Some(
                Ipv4Addr::from(
                    (*address.cast::<libc::sockaddr_in>())
                        .sin_addr
                        .s_addr
                        .to_ne_bytes(),
                )
                .into(),
            ),
            libc::AF_INET6 => Some(
                Ipv6Addr::from((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr).into(),
            ),
            _ => None,
        }
    }
}
