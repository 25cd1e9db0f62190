//! Slurm's interfaces that are not part of SPANK.
//!
//! Slurm loads a plugin only into the release that it was built for. `private.c` states these in C, and
//! they are used only if it is known to fit that release, or the build has checked that it does.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::transmute_copy;
use std::ptr::NonNull;

use gres_mapper::CpuSet;

use super::entry::text;
use super::headers::IS_CHECKED;

/// # Safety
/// `T` must be the pointer type that matches the symbol.
pub(super) unsafe fn symbol<T>(library: *mut c_void, name: &CStr) -> Option<T> {
    const { assert!(size_of::<T>() == size_of::<*mut c_void>()) };
    // SAFETY: `name` is a C string, and `library` a handle from dlopen or RTLD_DEFAULT.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    // SAFETY: the caller vouches for `T`.
    (IS_CHECKED && !address.is_null()).then(|| unsafe { transmute_copy(&address) })
}

/// The items of one of Slurm's lists.
///
/// # Safety
/// `list` must be a live `list_t` of `T`.
pub(super) unsafe fn items<T>(list: NonNull<c_void>) -> Option<Vec<NonNull<T>>> {
    type Visit<T> = unsafe extern "C" fn(NonNull<T>, *mut Vec<NonNull<T>>) -> c_int;
    type ForEach<T> =
        unsafe extern "C" fn(NonNull<c_void>, Visit<T>, *mut Vec<NonNull<T>>) -> c_int;
    unsafe extern "C" fn add<T>(item: NonNull<T>, items: *mut Vec<NonNull<T>>) -> c_int {
        // SAFETY: `items` is the vector below.
        unsafe { (*items).push(item) };
        0
    }

    let mut items = Vec::new();
    // SAFETY: the type is that of slurm/slurm.h, and the caller vouches for the list.
    unsafe {
        symbol::<ForEach<T>>(libc::RTLD_DEFAULT, c"slurm_list_for_each")?(list, add, &mut items)
    };
    Some(items)
}

/// The options that `srun` has parsed, through the calls that Slurm's own `cli_filter` plugins use.
#[derive(Clone, Copy)]
pub(crate) struct ParsedOptions {
    options: NonNull<c_void>,
    get: unsafe extern "C" fn(NonNull<c_void>, *const c_char) -> *mut c_char,
    is_set: unsafe extern "C" fn(NonNull<c_void>, *const c_char) -> bool,
    set: unsafe extern "C" fn(NonNull<c_void>, *const c_char, *const c_char, bool) -> c_int,
    free: unsafe extern "C" fn(*mut *mut c_char),
}

impl ParsedOptions {
    /// The options of the step, or of the component that `srun` is parsing.
    pub fn current() -> Option<Self> {
        let process = libc::RTLD_DEFAULT;
        // SAFETY: the types are those of src/common/slurm_opt.h and xmalloc.h. Only srun has
        // `sropt`, so this `opt` is srun's.
        unsafe {
            symbol::<NonNull<c_void>>(process, c"sropt")?;
            symbol::<NonNull<c_void>>(process, c"opt_list")?;
            Some(Self {
                options: symbol(process, c"opt")?,
                get: symbol(process, c"slurm_option_get")?,
                is_set: symbol(process, c"slurm_option_isset")?,
                set: symbol(process, c"slurm_option_set")?,
                free: symbol(process, c"slurm_xfree")?,
            })
        }
    }

    /// The options that `srun` launches with: one set, or one for each component of a heterogeneous step.
    pub fn of_all_components() -> Vec<Self> {
        let Some(current) = Self::current() else {
            return Vec::new();
        };
        // SAFETY: src/srun/opt.h declares `opt_list`, which is null or a list of slurm_opt_t. While
        // local_user_init runs, the threads that launch other components wait.
        let components = unsafe {
            let list = symbol::<*const Option<NonNull<c_void>>>(libc::RTLD_DEFAULT, c"opt_list")
                .and_then(|list| *list);
            list.and_then(|list| items(list))
        };
        components.map_or(vec![current], |all| {
            all.into_iter()
                .map(|options| Self { options, ..current })
                .collect()
        })
    }

    pub fn get(&self, name: &CStr) -> Option<String> {
        // SAFETY: the result is null or a new C string that is ours to free.
        unsafe {
            let mut value = (self.get)(self.options, name.as_ptr());
            let copy = (!value.is_null()).then(|| text(value));
            (self.free)(&mut value);
            copy
        }
    }

    /// Whether the command line or the environment gave the option.
    pub fn is_set(&self, name: &CStr) -> bool {
        // SAFETY: the name is a C string.
        unsafe { (self.is_set)(self.options, name.as_ptr()) }
    }

    pub fn set(&self, name: &CStr, value: &str) {
        if let Ok(value) = CString::new(value) {
            // SAFETY: both are C strings, and Slurm copies the value.
            unsafe { (self.set)(self.options, name.as_ptr(), value.as_ptr(), false) };
        }
    }
}

/// The kernel's CPUs behind a list of cores in Slurm's own numbering, as `task/cgroup` works them out.
pub(crate) fn cpus_of_cores(cores: &str) -> Option<CpuSet> {
    let cores = CString::new(cores).ok()?;
    let mut cpus: *mut c_char = std::ptr::null_mut();
    // SAFETY: the types are those of src/slurmd/common/xcpuinfo.h and xmalloc.h. The first only reads
    // its list, and on success gives a new C string that is ours to free.
    unsafe {
        let convert: unsafe extern "C" fn(*const c_char, *mut *mut c_char) -> c_int =
            symbol(libc::RTLD_DEFAULT, c"xcpuinfo_abs_to_mac")?;
        let free: unsafe extern "C" fn(*mut *mut c_char) =
            symbol(libc::RTLD_DEFAULT, c"slurm_xfree")?;
        if convert(cores.as_ptr(), &mut cpus) != 0 {
            return None;
        }
        let list = text(cpus);
        free(&mut cpus);
        list.parse().ok()
    }
}
