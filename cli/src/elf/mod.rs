//! Reads programs and libraries. Nothing here loads or runs one.

mod loader;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

pub use loader::{Closure, Loader};
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, ReadCache, ReadRef};

/// Only the first part of a larger file is searched for text.
const MAX_SEARCHED: u64 = 256 << 20;

/// What the dynamic loader reads of a file.
#[derive(Debug, Clone, Default)]
pub struct Elf {
    pub path: PathBuf,
    soname: Option<String>,
    needs_libraries: bool,
    /// Whether it names a library for the loader to run while it loads the others.
    has_auditor: bool,
}

/// Calls a function that is generic over the ELF header with the type that fits the file.
macro_rules! with_header {
    ($path:expr, $function:ident $(, $argument:expr)*) => {{
        let data = ReadCache::new(open($path)?);
        match (&data).read_bytes_at(0, 5) {
            Ok([0x7f, b'E', b'L', b'F', elf::ELFCLASS32]) => $function::<FileHeader32<Endianness>>(&data $(, $argument)*),
            Ok([0x7f, b'E', b'L', b'F', _]) => $function::<FileHeader64<Endianness>>(&data $(, $argument)*),
            _ => return Err(format!("{} is not an ELF file", $path.display())),
        }
        .map_err(|Damage(cause)| format!("{} is a damaged ELF file ({cause})", $path.display()))
    }};
}

type Data<'a> = &'a ReadCache<File>;

struct Damage(String);

impl From<object::Error> for Damage {
    fn from(error: object::Error) -> Self {
        Self(error.to_string())
    }
}

fn open(path: &Path) -> Result<File, String> {
    let refusal =
        |cause: &dyn std::fmt::Display| format!("cannot read {}: {cause}", path.display());
    // Opening a FIFO would wait.
    match path.metadata().map_err(|error| refusal(&error))?.is_file() {
        true => File::open(path).map_err(|error| refusal(&error)),
        false => Err(refusal(&"it is not a regular file")),
    }
}

/// The first bytes of a file, up to `limit`.
pub fn beginning(path: &Path, limit: u64) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    open(path)?
        .take(limit)
        .read_to_end(&mut bytes)
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(bytes)
}

impl Elf {
    pub fn read(path: &Path) -> Result<Self, String> {
        with_header!(path, dynamic).map(|elf| Self {
            path: path.to_owned(),
            ..elf
        })
    }

    /// The name that others link it by.
    pub fn name(&self) -> &str {
        self.soname
            .as_deref()
            .or(self.path.file_name().and_then(|name| name.to_str()))
            .unwrap_or("")
    }

    /// Whether it exports this symbol.
    pub fn defines(&self, name: &str) -> Result<bool, String> {
        with_header!(&self.path, symbol, name).map(|found| found.is_some())
    }

    /// The value of an exported 32-bit constant.
    pub fn number(&self, name: &str) -> Result<u32, String> {
        with_header!(&self.path, symbol, name)?
            .flatten()
            .ok_or(format!("{} has no {name}", self.path.display()))
    }

    /// The words in the file that begin with `prefix`.
    pub fn words(&self, prefix: &str) -> Result<Vec<String>, String> {
        let bytes = beginning(&self.path, MAX_SEARCHED)?;
        let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.-%".contains(byte);
        let starts = memchr::memmem::find_iter(&bytes, prefix)
            .filter(|at| *at == 0 || !is_part(&bytes[at - 1]));
        let word = |at: usize| {
            bytes[at..]
                .iter()
                .take(128)
                .take_while(|byte| is_part(byte))
                .map(|byte| *byte as char)
                .collect()
        };
        Ok(starts.take(4096).map(word).collect())
    }
}

/// Goes by segments, as the loader does.
fn dynamic<H: FileHeader<Endian = Endianness>>(data: Data) -> Result<Elf, Damage> {
    let header = H::parse(data)?;
    let endian = header.endian()?;
    let segments = header.program_headers(endian, data)?;
    let mut elf = Elf::default();
    let loaded = || {
        segments
            .iter()
            .filter(|segment| segment.p_type(endian) == elf::PT_LOAD)
    };
    let ends = loaded()
        .map(|segment| segment.file_range(endian))
        .map(|(start, size)| start.saturating_add(size));
    if ends
        .max()
        .is_none_or(|end| data.len().is_ok_and(|length| end > length))
    {
        return Err(Damage("it is cut short, or has nothing to load".into()));
    }
    let table = segments
        .iter()
        .find_map(|segment| segment.dynamic(endian, data).transpose())
        .transpose()?;
    let entries = table
        .unwrap_or_default()
        .iter()
        .map(|entry| (entry.tag32(endian), entry.d_val(endian).into()));
    let entries: Vec<(Option<u32>, u64)> = entries
        .take_while(|(tag, _)| *tag != Some(elf::DT_NULL))
        .take(4096)
        .collect();
    let strings = entries
        .iter()
        .find(|(tag, _)| *tag == Some(elf::DT_STRTAB))
        .and_then(|(_, address)| {
            loaded().find_map(|segment| {
                let ((start, size), inside) = (
                    segment.file_range(endian),
                    address.checked_sub(segment.p_vaddr(endian).into())?,
                );
                (inside < size).then_some(start + inside..start + size)
            })
        });
    for (tag, offset) in entries {
        match tag {
            Some(elf::DT_NEEDED) => elf.needs_libraries = true,
            Some(elf::DT_AUDIT | elf::DT_DEPAUDIT) => elf.has_auditor = true,
            Some(elf::DT_SONAME) => {
                let range = strings
                    .clone()
                    .and_then(|all| Some(all.start.checked_add(offset)?..all.end));
                let name = range.and_then(|range| data.read_bytes_at_until(range, 0).ok());
                let name = name.ok_or(Damage("its name lies outside it".into()))?;
                elf.soname = Some(String::from_utf8_lossy(name).into_owned());
            }
            _ => {}
        }
    }
    Ok(elf)
}

/// An exported symbol, with its first four bytes if the file holds them.
fn symbol<H: FileHeader<Endian = Endianness>>(
    data: Data,
    name: &str,
) -> Result<Option<Option<u32>>, Damage> {
    let header = H::parse(data)?;
    let endian = header.endian()?;
    let sections = header.sections(endian, data)?;
    if sections.is_empty() {
        return Err(Damage("it has no section table".into()));
    }
    let table = sections.symbols(endian, data, elf::SHT_DYNSYM)?;
    if table.is_empty() {
        return Ok(None);
    }
    let names = sections
        .section(table.string_section())?
        .data(endian, data)?;
    let is_it = |symbol: &&H::Sym| {
        let own = names
            .get(symbol.st_name(endian) as usize..)
            .and_then(|rest| rest.strip_prefix(name.as_bytes()));
        own.is_some_and(|rest| rest.first() == Some(&0))
            && !symbol.is_undefined(endian)
            && !symbol.is_local()
    };
    Ok(table.iter().find(is_it).map(|symbol| {
        let section = sections
            .section(object::SectionIndex(symbol.st_shndx(endian).into()))
            .ok()?;
        let inside = symbol
            .st_value(endian)
            .into()
            .checked_sub(section.sh_addr(endian).into())?;
        let bytes = data
            .read_bytes_at(section.file_range(endian)?.0.checked_add(inside)?, 4)
            .ok()?;
        Some(object::Endian::read_u32_bytes(
            endian,
            bytes.try_into().ok()?,
        ))
    }))
}
