//! The system calls that Rust's library lacks.

use std::ffi::{CStr, CString, c_int, c_void};
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;

/// Zeroed words that stay shared across `fork`, for as long as the process lives.
pub(crate) fn shared_words(count: usize) -> Option<&'static [AtomicU32]> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let kind = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
    // SAFETY: a new anonymous mapping is aligned, zeroed, as long as asked, and never unmapped.
    unsafe {
        let words = libc::mmap(
            std::ptr::null_mut(),
            count * size_of::<AtomicU32>(),
            access,
            kind,
            -1,
            0,
        );
        (words != libc::MAP_FAILED).then(|| std::slice::from_raw_parts(words.cast(), count))
    }
}

/// The file that this plugin was loaded from.
pub(crate) fn own_path() -> Option<PathBuf> {
    // SAFETY: `dladdr` fills in the record unless it returns 0, and the name is then a C string.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(own_path as *const libc::c_void, &mut found) != 0;
        is_found.then(|| super::entry::text(found.dli_fname).into())
    }
}

/// Where `getopt` has stopped. In `srun`, once it has parsed its options, this is the index of the program's name.
pub(crate) fn first_operand() -> usize {
    unsafe extern "C" {
        static mut optind: c_int;
    }
    // SAFETY: only the thread that parses the options, and calls our hook, changes it.
    unsafe { optind as usize }
}

/// The paths of the libraries in this process, in the order in which they were loaded.
pub(super) fn library_names() -> Vec<CString> {
    unsafe extern "C" fn add(
        library: *mut libc::dl_phdr_info,
        _: usize,
        names: *mut c_void,
    ) -> c_int {
        // SAFETY: libc passes a library with a C string for a name, and `names` is the vector below.
        unsafe {
            let name = CStr::from_ptr((*library).dlpi_name);
            (*names.cast::<Vec<CString>>()).push(name.to_owned());
        }
        0
    }

    let mut names: Vec<CString> = Vec::new();
    // SAFETY: `add` fits the callback.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut names).cast()) };
    names
}

/// The address of a symbol in a library that Slurm has already loaded. This never loads a library.
pub(super) fn symbol_in_library(library: &CStr, name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: both are C strings. Slurm's own handle keeps the library loaded after ours is closed.
    unsafe {
        let handle = NonNull::new(libc::dlopen(
            library.as_ptr(),
            libc::RTLD_LAZY | libc::RTLD_NOLOAD,
        ))?;
        let address = libc::dlsym(handle.as_ptr(), name.as_ptr());
        libc::dlclose(handle.as_ptr());
        NonNull::new(address)
    }
}

/// The own environment of `srun`, `sbatch` or `salloc`, at a time when it may be changed.
pub(crate) struct CommandEnvironment(());

impl CommandEnvironment {
    /// # Safety
    /// No other thread may use the environment while the value lives.
    pub(super) unsafe fn new() -> Self {
        Self(())
    }

    /// Sets a variable or, given `None`, removes it.
    pub fn set(&self, name: &str, value: Option<&str>) {
        // SAFETY: the caller of `new` vouches that no other thread uses the environment.
        unsafe {
            match value {
                Some(value) => std::env::set_var(name, value),
                None => std::env::remove_var(name),
            }
        }
    }
}

/// Ends a task before it starts, or a command before it allocates. Returning an error would do nothing under `optional`.
pub(crate) fn exit() -> ! {
    // SAFETY: `_exit` has no conditions, and runs none of slurmstepd's exit handlers.
    unsafe { libc::_exit(1) }
}
