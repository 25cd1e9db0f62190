//! Finds a program's libraries by the rules of glibc's dynamic loader, as in ld.so(8).
//!
//! The `lddtree` crate searches for one finished program. `doctor` also needs the order of loading,
//! `LD_PRELOAD`, and libraries that are opened later on top of those.

use std::path::{Path, PathBuf};

use gres_mapper::Environment;

use super::{Elf, beginning};

const DEFAULT_FOLDERS: [&str; 6] = [
    "/lib/x86_64-linux-gnu",
    "/lib/aarch64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
];
const MAX_OBJECTS: usize = 2048;

pub struct Loader {
    library_path: String,
    preload: Vec<String>,
    /// The names and paths in `/etc/ld.so.cache`.
    cache: Vec<(String, PathBuf)>,
}

/// All that is in a process once something has been loaded.
#[derive(Clone, Default)]
pub struct Closure {
    /// In the order that symbols are looked up in.
    pub objects: Vec<Elf>,
    /// The object that asked for each; the first has none.
    parents: Vec<Option<usize>>,
    /// Libraries that are nowhere, each with the file that needs it.
    pub missing: Vec<(String, PathBuf)>,
    /// Why some files could not be read.
    pub faults: Vec<String>,
}

impl Closure {
    /// The first object whose name begins so.
    pub fn find(&self, prefix: &str) -> Option<&Elf> {
        self.objects
            .iter()
            .find(|object| object.name().starts_with(prefix))
    }
}

impl Loader {
    pub fn new(env: &Environment) -> Self {
        let preloaded = String::from_utf8_lossy(
            &beginning(Path::new("/etc/ld.so.preload"), 65536).unwrap_or_default(),
        )
        .into_owned();
        let lists = [env.get("LD_PRELOAD").unwrap_or(""), &preloaded];
        let preload = lists
            .iter()
            .flat_map(|list| list.split([':', ' ', '\n']))
            .filter(|name| !name.is_empty());
        Self {
            library_path: env.get("LD_LIBRARY_PATH").unwrap_or("").replace(';', ":"),
            preload: preload.map(str::to_owned).collect(),
            cache: cache(&beginning(Path::new("/etc/ld.so.cache"), 64 << 20).unwrap_or_default())
                .unwrap_or_default(),
        }
    }

    /// What a program has when it starts.
    pub fn start(&self, program: Elf) -> Closure {
        let mut closure = Closure {
            objects: vec![program],
            parents: vec![None],
            ..Closure::default()
        };
        self.preload
            .iter()
            .for_each(|name| self.add(&mut closure, name, Some(0)));
        // The loader only warns of these.
        closure.missing.clear();
        self.complete(closure, 0)
    }

    /// What a process has after `dlopen(name)`. What it lacked before is not repeated.
    pub fn open(&self, before: &Closure, name: &str) -> Closure {
        let mut closure = Closure {
            missing: Vec::new(),
            faults: Vec::new(),
            ..before.clone()
        };
        self.add(
            &mut closure,
            name,
            (!before.objects.is_empty()).then_some(0),
        );
        self.complete(closure, before.objects.len())
    }

    /// Breadth first, from object `next` on.
    fn complete(&self, mut closure: Closure, mut next: usize) -> Closure {
        while next < closure.objects.len().min(MAX_OBJECTS) {
            closure.objects[next]
                .needed
                .clone()
                .iter()
                .for_each(|name| self.add(&mut closure, name, Some(next)));
            next += 1;
        }
        closure
    }

    fn add(&self, closure: &mut Closure, name: &str, parent: Option<usize>) {
        if closure.objects.iter().any(|object| object.name() == name)
            || closure.missing.iter().any(|(one, _)| one == name)
        {
            return;
        }
        for path in self
            .candidates(closure, name, parent)
            .into_iter()
            .filter(|path| path.exists())
        {
            match Elf::read(&path) {
                Err(fault) => closure.faults.push(fault),
                Ok(elf)
                    if closure
                        .objects
                        .first()
                        .is_some_and(|first| first.kind != elf.kind) =>
                {
                    continue;
                }
                Ok(elf)
                    if closure.objects.iter().any(|object| {
                        object.path == path || (elf.soname.is_some() && object.soname == elf.soname)
                    }) => {}
                Ok(elf) => {
                    closure.objects.push(elf);
                    closure.parents.push(parent);
                }
            }
            return;
        }
        closure.missing.push((
            name.to_owned(),
            parent
                .map(|at| closure.objects[at].path.clone())
                .unwrap_or_default(),
        ));
    }

    fn candidates(&self, closure: &Closure, name: &str, parent: Option<usize>) -> Vec<PathBuf> {
        if name.contains('/') {
            return vec![name.into()];
        }
        let object = |at: usize| &closure.objects[at];
        let own = |at: usize, list: &Option<String>| {
            // Only the program's own path has its links resolved.
            let mut path = object(at).path.clone();
            if at == 0 {
                path = path.canonicalize().unwrap_or(path);
            }
            folders(list.as_deref().unwrap_or(""), path.parent())
        };
        let lineage =
            std::iter::successors(parent.filter(|at| object(*at).runpath.is_none()), |at| {
                closure.parents[*at]
            });
        let rpaths = lineage
            .filter(|at| object(*at).runpath.is_none())
            .flat_map(|at| own(at, &object(at).rpath));
        let searched = rpaths
            .chain(folders(
                &self.library_path,
                closure
                    .objects
                    .first()
                    .and_then(|program| program.path.parent()),
            ))
            .chain(
                parent
                    .into_iter()
                    .flat_map(|at| own(at, &object(at).runpath)),
            );
        let cached = self
            .cache
            .iter()
            .filter(|(cached, _)| cached == name)
            .map(|(_, path)| path.clone());
        searched
            .map(|folder| folder.join(name))
            .chain(cached)
            .chain(DEFAULT_FOLDERS.map(|folder| Path::new(folder).join(name)))
            .collect()
    }
}

/// The folders of a search path. An empty entry is the current folder.
fn folders(list: &str, origin: Option<&Path>) -> Vec<PathBuf> {
    let origin = origin.map_or(".".into(), Path::to_string_lossy);
    let tokens = [
        ("ORIGIN", &*origin),
        ("LIB", "lib64"),
        ("PLATFORM", std::env::consts::ARCH),
    ];
    let expand = |entry: &str| {
        let entry = if entry.is_empty() { "." } else { entry }.to_owned();
        tokens.iter().fold(entry, |entry, (token, value)| {
            entry
                .replace(&format!("${{{token}}}"), value)
                .replace(&format!("${token}"), value)
        })
    };
    if list.is_empty() {
        return Vec::new();
    }
    list.split(':').map(|entry| expand(entry).into()).collect()
}

/// A header of 48 bytes, then entries of 24 that hold the offsets of a name and of a path.
fn cache(file: &[u8]) -> Option<Vec<(String, PathBuf)>> {
    let bytes = &file[memchr::memmem::find(file, b"glibc-ld.so.cache1.1")?..];
    let number =
        |at: usize| Some(u32::from_ne_bytes(bytes.get(at..at + 4)?.try_into().ok()?) as usize);
    let text = |at: usize| {
        Some(
            std::ffi::CStr::from_bytes_until_nul(bytes.get(number(at)?..)?)
                .ok()?
                .to_string_lossy()
                .into_owned(),
        )
    };
    (0..number(20)?)
        .map(|entry| Some((text(52 + entry * 24)?, text(56 + entry * 24)?.into())))
        .collect()
}
