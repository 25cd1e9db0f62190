//! Bounded reading: no file can make the probe wait or fill memory.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use gres_mapper::text::printable;
use gres_mapper::{Error, ErrorKind, PciAddress};

use crate::Probe;

/// The kernel fills one page for each of its small files, and the largest page has 64 KiB.
const MAX_FACT_BYTES: usize = 64 << 10;
const MAX_ENTRIES: usize = 16384;

fn open(path: &Path) -> io::Result<File> {
    // Without O_NONBLOCK, a FIFO in a file's place would hang the step.
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
}

fn too_large(limit: usize) -> io::Error {
    io::Error::other(format!("it has over {} KiB", limit >> 10))
}

/// Reads a regular file of at most `limit` bytes. Bytes that are not UTF-8 are replaced.
pub fn read_text(path: &Path, limit: usize) -> io::Result<String> {
    let about = fs::metadata(path)?;
    if !about.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if about.len() > limit as u64 {
        return Err(too_large(limit));
    }
    let mut bytes = Vec::with_capacity(about.len() as usize + 1);
    if open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(too_large(limit));
    }
    Ok(String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
}

/// The error for a driver's file that is there but makes no sense.
pub(crate) fn driver_fault(path: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Driver, format!("{}: {cause}", printable(path)))
        .with_remedy("ask an administrator to check the GPU driver")
}

impl Probe {
    pub(crate) fn path(&self, path: &str) -> PathBuf {
        if self.root.as_os_str().is_empty() {
            path.into()
        } else {
            self.root.join(path.trim_start_matches('/'))
        }
    }

    /// Reads one of the kernel's small files, nearly always in three system calls.
    pub(crate) fn fact(&self, path: &str) -> io::Result<String> {
        let path = self.path(path);
        let mut page = [0; 2048];
        match open(&path)?.read(&mut page)? {
            length if length < page.len() => {
                Ok(String::from_utf8_lossy(page[..length].trim_ascii()).into_owned())
            }
            _ => Ok(read_text(&path, MAX_FACT_BYTES)?.trim().to_owned()),
        }
    }

    /// The names in a directory, sorted. A directory that is absent is empty.
    pub(crate) fn names(&self, directory: &str) -> io::Result<Vec<String>> {
        let entries = match fs::read_dir(self.path(directory)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let names = entries
            .take(MAX_ENTRIES)
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort_unstable_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        Ok(names)
    }

    /// The numbers N of a directory's entries called `prefix`N, ascending.
    pub(crate) fn numbered(&self, directory: &str, prefix: &str) -> io::Result<Vec<u32>> {
        Ok(self
            .names(directory)?
            .iter()
            .filter_map(|name| name.strip_prefix(prefix)?.parse().ok())
            .collect())
    }

    /// The PCI device that a `device` link in sysfs points at.
    pub(crate) fn linked_pci(&self, link: &str) -> Option<PciAddress> {
        let path = self.path(link);
        let address = |target: PathBuf| target.file_name()?.to_str()?.parse().ok();
        address(fs::read_link(&path).ok()?).or_else(|| address(fs::canonicalize(&path).ok()?))
    }
}
