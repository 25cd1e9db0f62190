//! The CPUs and the memory that a process runs on.

use std::io;
use std::process::{Child, Command};

use gres_mapper::mapping::{Affinity, MemoryBinding};
use gres_mapper::{CpuSet, Error, ErrorKind};

/// The CPUs that a process may run on; 0 is this one.
pub fn of(pid: libc::pid_t) -> Option<CpuSet> {
    let mut mask = [0u64; 128];
    // SAFETY: the kernel writes at most the size that it is told.
    let result =
        unsafe { libc::sched_getaffinity(pid, size_of_val(&mask), mask.as_mut_ptr().cast()) };
    (result == 0).then(|| CpuSet::from_mask(&mask))
}

/// Moves this thread, and so the program that replaces it. On an error it stays where it was.
pub fn bind(affinity: &Affinity) -> Result<(), Error> {
    if let Err(cause) = set_cpus(&affinity.cpus) {
        let message = format!("cannot bind the task to CPUs {}: {cause}", affinity.cpus);
        return Err(Error::new(ErrorKind::NodeMismatch, message)
            .with_remedy("drop the option cpus, and tell an administrator"));
    }
    if let Some(memory) = &affinity.memory {
        bind_memory(memory);
    }
    Ok(())
}

/// Starts a program on these CPUs, if the kernel allows them. This thread stays where it was.
pub(crate) fn spawn_on(cpus: &CpuSet, program: &mut Command) -> io::Result<Child> {
    let own = of(0).ok_or_else(io::Error::last_os_error)?;
    let _ = set_cpus(cpus);
    let child = program.spawn();
    set_cpus(&own).and(child)
}

fn set_cpus(cpus: &CpuSet) -> io::Result<()> {
    let mask = cpus.mask();
    // SAFETY: the kernel reads at most the size that it is told.
    match unsafe { libc::sched_setaffinity(0, size_of_val(mask), mask.as_ptr().cast()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn bind_memory(memory: &MemoryBinding) {
    let mode = if memory.prefer {
        libc::MPOL_PREFERRED
    } else {
        libc::MPOL_BIND
    };
    // A mask of domains has the form of a mask of CPUs.
    let domains: CpuSet = memory.domains.iter().copied().collect();
    if !set_memory_policy(mode, domains.mask()) {
        // These domains have no memory that the task may use. By default the kernel takes the nearest that has.
        set_memory_policy(libc::MPOL_DEFAULT, &[]);
    }
}

fn set_memory_policy(mode: libc::c_int, domains: &[u64]) -> bool {
    // SAFETY: the kernel reads one bit fewer than it is told, and none if that leaves none.
    unsafe {
        libc::syscall(
            libc::SYS_set_mempolicy,
            mode,
            domains.as_ptr(),
            domains.len() * 64 + 1,
        ) == 0
    }
}
