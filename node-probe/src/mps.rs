//! NVIDIA's MPS daemons: finds one that runs, and lets a task join its GPU's. Only for the user's own process.

use std::ffi::OsString;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gres_mapper::mapping::{MpsDaemon, WORK_QUEUES};
use gres_mapper::text::printable;
use gres_mapper::{DaemonOwner, Environment};

use crate::access::user_id;
use crate::{affinity, private_directory};

const SCRIPT: &str = include_str!("mps.sh");
/// A daemon starts in some 20 ms.
const PATIENCE: Duration = Duration::from_secs(15);
/// Enough for a daemon to answer all of its 48 clients in turn.
const BUSY: Duration = Duration::from_secs(3);
/// The daemon looks for its server on `PATH`, and Debian puts that in `sbin`.
const SYSTEM_PATH: &str = "/usr/bin:/bin:/usr/sbin:/sbin";

/// The directory in which CUDA looks for a daemon, in a process with this environment.
pub fn pipe_directory(env: &Environment) -> &str {
    env.get("CUDA_MPS_PIPE_DIRECTORY")
        .unwrap_or("/tmp/nvidia-mps")
}

/// The daemon that a process with this environment would reach, if one runs.
pub fn running_daemon(env: &Environment) -> Option<DaemonOwner> {
    let directory = Path::new(pipe_directory(env));
    let socket = listening_socket(directory)?;
    Some(
        if fs::metadata(directory.join("control")).ok()?.uid() == user_id() {
            DaemonOwner::User(list_of_daemon(socket))
        } else {
            DaemonOwner::Site
        },
    )
}

/// How the directories of a step's daemons begin. `step` is `JOB.STEP`. Root gets no daemon.
pub fn directory_prefix(env: &Environment, step: &str) -> Option<String> {
    if is_root() {
        return None;
    }
    let parent = private_directory::find("mps");
    // Several of Slurm's nodes may be on one host. A socket's path leaves no room for a name.
    let node =
        BuildHasherDefault::<DefaultHasher>::default().hash_one(env.get("SLURMD_NODENAME")) as u32;
    Some(format!("{parent}/{step}.{node:08x}"))
}

/// A container may call its user root.
fn is_root() -> bool {
    user_id() == 0
        && fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.contains("4294967295"))
}

/// The kernel's number for the daemon's socket. A daemon that has ended leaves the file behind, but not this.
fn listening_socket(directory: &Path) -> Option<u64> {
    let identity = |path: &Path| {
        fs::metadata(path)
            .ok()
            .map(|about| (about.dev(), about.ino()))
    };
    let file = identity(&directory.join("control"))?;
    let in_use = fs::read("/proc/net/unix").ok()?;
    String::from_utf8_lossy(&in_use).lines().find_map(|line| {
        // The last two columns are the number, padded with spaces, and the path.
        let (number, path) = line.splitn(7, ' ').last()?.trim_start().split_once(' ')?;
        let is_that_file = path.ends_with("/control") && identity(Path::new(path)) == Some(file);
        is_that_file.then(|| number.parse().ok())?
    })
}

/// The `CUDA_VISIBLE_DEVICES` of the user's daemon that has this socket.
fn list_of_daemon(socket: u64) -> Option<String> {
    let link = PathBuf::from(format!("socket:[{socket}]"));
    let is_the_daemon = |process: &PathBuf| {
        let mut files = fs::read_dir(process.join("fd"))
            .into_iter()
            .flatten()
            .flatten();
        fs::read(process.join("comm")).is_ok_and(|name| name == b"nvidia-cuda-mps\n")
            && files.any(|file| fs::read_link(file.path()).is_ok_and(|target| target == link))
    };
    let daemon = fs::read_dir("/proc")
        .ok()?
        .flatten()
        .map(|entry| entry.path())
        .find(is_the_daemon)?;
    let variables = fs::read(daemon.join("environ")).ok()?;
    let variables = String::from_utf8_lossy(&variables);
    let list = variables
        .split('\0')
        .find_map(|entry| entry.strip_prefix("CUDA_VISIBLE_DEVICES="));
    list.map(str::to_owned)
}

/// Whether this process has the daemon's socket and its `/dev/shm`. A contained Apptainer has neither.
pub fn has_daemons_files(directory: &str) -> bool {
    // mps.sh has noted the device of the daemon's /dev/shm. A daemon that the job started has no such note.
    let noted = fs::read_to_string(Path::new(directory).join("shm")).ok();
    let own = fs::metadata("/dev/shm").map(|about| about.dev()).ok();
    Path::new(directory).join("control").exists()
        && noted.is_none_or(|noted| noted.trim().parse().ok() == own)
}

/// Makes this process a client of the daemon, and starts the daemon if necessary. `variable` reads the job's
/// environment. The error has a cause and a remedy.
pub fn join(daemon: &MpsDaemon, variable: impl Fn(&str) -> Option<OsString>) -> Result<(), String> {
    let mut script = Command::new("/bin/sh");
    script.args([
        "-c",
        SCRIPT,
        "gpu-remap-mps",
        &daemon.directory,
        &std::process::id().to_string(),
    ]);
    script.env_clear().env("CUDA_VISIBLE_DEVICES", &daemon.gpu);
    for name in ["LD_LIBRARY_PATH", "CUDA_MPS_LOG_DIRECTORY"] {
        script.envs(variable(name).map(|value| (name, value)));
    }
    let (name, queues) = WORK_QUEUES;
    script.env(name, variable(name).unwrap_or(queues.into()));
    let mut path = variable("PATH").unwrap_or(SYSTEM_PATH.into());
    path.push(format!(":{SYSTEM_PATH}"));
    // A launcher may end a worker's whole process group.
    script.env("PATH", path).current_dir("/").process_group(0);
    script
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    close_inherited_files(&mut script);

    let failed = |cause: String| {
        format!(
            "the MPS daemon does not start: {}, or drop the option mps",
            printable(cause.trim())
        )
    };
    let parent = Path::new(&daemon.directory)
        .parent()
        .unwrap_or(Path::new("/"));
    // A daemon makes its directory accessible to everyone, so the parent directory must be private.
    private_directory::make(parent).map_err(|error| {
        failed(format!(
            "cannot make {}: {error}; make /tmp writable",
            parent.display()
        ))
    })?;
    let child = affinity::spawn_on(&daemon.cpus, &mut script)
        .map_err(|error| failed(format!("cannot run /bin/sh: {error}; install it")))?;
    finish(child).map_err(|error| failed(error.to_string()))
}

/// The daemon outlives the task, and must not hold the task's pipes or its connection to MPI's launcher.
#[allow(unsafe_code)]
fn close_inherited_files(command: &mut Command) {
    let entries = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let inherited: Vec<libc::c_int> = numbers.filter(|number| *number > 2).collect();
    // SAFETY: the child only calls `fcntl`, which is safe between `fork` and `exec`.
    unsafe {
        command.pre_exec(move || {
            for number in &inherited {
                libc::fcntl(*number, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(())
        });
    }
}

/// Whether a daemon in that directory answers this process. It drops a question while it answers another task's.
pub fn ask(directory: &str) -> io::Result<()> {
    let start = Instant::now();
    loop {
        let answer = ask_once(directory);
        let may_be_busy = |error: &io::Error| {
            error.kind() == io::ErrorKind::Other && listening_socket(Path::new(directory)).is_some()
        };
        if !answer.as_ref().is_err_and(may_be_busy) || start.elapsed() > BUSY {
            return answer;
        }
        // Tasks that start together must retry at different times.
        std::thread::sleep(Duration::from_millis(u64::from(std::process::id() % 50)));
    }
}

fn ask_once(directory: &str) -> io::Result<()> {
    let mut control = Command::new("nvidia-cuda-mps-control");
    control.env("CUDA_MPS_PIPE_DIRECTORY", directory);
    let mut child = control
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    if let Some(mut questions) = child.stdin.take() {
        // Without a daemon, it has ended by now.
        let _ = questions.write_all(b"get_server_list\n");
    }
    finish(child)
}

/// Waits for the child. If it fails, the error is what it printed.
fn finish(mut child: Child) -> io::Result<()> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        match (child.try_wait()?, &mut child.stdout) {
            (Some(status), _) if status.success() => return Ok(()),
            (Some(_), Some(said)) => return Err(io::Error::other(io::read_to_string(said)?)),
            _ => std::thread::sleep(Duration::from_millis(2)),
        }
    }
    child.kill()?;
    child.wait()?;
    Err(io::Error::other(format!(
        "it has not answered in {} s; check the GPU with nvidia-smi",
        PATIENCE.as_secs()
    )))
}
