//! Counts the runs of `exec --claim` on each GPU, without a daemon.
//!
//! Each run locks one byte of an empty file that is private to its user. The kernel keeps such a lock through `exec`,
//! gives it to no child, and frees it when the process ends. A hash of the job and the GPU says where that GPU's bytes
//! start. Runs that choose the same GPU try the same byte, so only one succeeds and the others count again.

use std::collections::BTreeSet;
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, IntoRawFd, OwnedFd};
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use node_probe::private_directory;

/// The bytes for each GPU. Linux has no more processes than this.
const SLOTS: i64 = 1 << 22;
/// How often the first waiting run looks for a free GPU.
const PAUSE: Duration = Duration::from_millis(20);
/// How often the other waiting runs look, in case the first one has been stopped.
const LONG_PAUSE: Duration = Duration::from_secs(2);
/// Above the numbers that shell scripts redirect. Closing the file would end the claim.
const FIRST_DESCRIPTOR: i32 = 100;

/// Claims the least-used of `gpus` until this process ends, and waits until that GPU has fewer runs than `limit`.
/// Only runs with the same `scope` count. Of equal GPUs, it takes the first. Returns the GPU's position, and the run's number on that GPU.
pub fn claim(
    scope: impl Hash,
    gpus: &[impl Hash],
    limit: Option<usize>,
) -> io::Result<(usize, usize)> {
    let directory = private_directory::find("claims");
    let directory = Path::new(&directory);
    private_directory::make(directory)?;
    // `create` also renews the file's time, so that a cleaner of /tmp leaves it.
    let file = inheritable(File::create(directory.join("runs"))?)?;
    let starts: Vec<i64> = gpus.iter().map(|gpu| offset((&scope, gpu))).collect();

    let (mut queue, mut turn) = (None, None);
    loop {
        if let Some(claimed) = try_claim(&file, &starts, limit.unwrap_or(usize::MAX))? {
            // The file stays open for the program.
            let _ = file.into_raw_fd();
            return Ok(claimed);
        }
        let queue = match &queue {
            Some(queue) => queue,
            None => queue.insert(join_queue(
                &directory.join("queue"),
                offset((BTreeSet::from_iter(&starts), limit)),
            )?),
        };
        match turn {
            Some(_) => thread::sleep(PAUSE),
            None => turn = queue.recv_timeout(LONG_PAUSE).ok(),
        }
    }
}

/// `None` if every GPU has `limit` runs.
fn try_claim(file: &OwnedFd, starts: &[i64], limit: usize) -> io::Result<Option<(usize, usize)>> {
    loop {
        let used: io::Result<Vec<_>> = starts
            .iter()
            .map(|start| used_slots(file, *start))
            .collect();
        let least = used?
            .into_iter()
            .enumerate()
            .min_by_key(|(_, used)| used.len());
        let Some((gpu, used)) = least.filter(|(_, used)| used.len() < limit) else {
            return Ok(None);
        };
        let slot = (0..).find(|slot| !used.contains(slot)).unwrap_or(0);
        let byte = starts[gpu] + slot;
        match fcntl(file, FcntlArg::F_SETLK(&lock_on(byte..byte + 1))) {
            Ok(_) => return Ok(Some((gpu, slot as usize))),
            Err(Errno::EAGAIN | Errno::EACCES) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

fn used_slots(file: &OwnedFd, start: i64) -> io::Result<Vec<i64>> {
    let is_locked = |slots: Range<i64>| -> io::Result<bool> {
        let mut lock = lock_on(start + slots.start..start + slots.end);
        fcntl(file, FcntlArg::F_GETLK(&mut lock))?;
        Ok(lock.l_type != libc::F_UNLCK as libc::c_short)
    };
    let mut used = Vec::new();
    for slot in 0..SLOTS {
        if is_locked(slot..slot + 1)? {
            used.push(slot);
        } else if !is_locked(slot..SLOTS)? {
            break;
        }
    }
    Ok(used)
}

/// The runs that wait for the same GPUs sleep on one lock, so that only its holder uses CPU time. The receiver gets the
/// file when this run has that lock. Dropping the file lets the next run have it.
fn join_queue(path: &Path, byte: i64) -> io::Result<Receiver<File>> {
    let file = File::create(path)?;
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let _ = fcntl(&file, FcntlArg::F_SETLKW(&lock_on(byte..byte + 1)));
        sender.send(file)
    })?;
    Ok(receiver)
}

fn inheritable(file: File) -> io::Result<OwnedFd> {
    let moved = rustix::io::fcntl_dupfd_cloexec(file.as_fd(), FIRST_DESCRIPTOR)?;
    rustix::io::fcntl_setfd(&moved, rustix::io::FdFlags::empty())?;
    Ok(moved)
}

/// A multiple of `SLOTS`, below 2^62.
fn offset(key: impl Hash) -> i64 {
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(key);
    (hash >> 2) as i64 / SLOTS * SLOTS
}

fn lock_on(bytes: Range<i64>) -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
        l_pid: 0,
    }
}
