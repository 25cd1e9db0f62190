//! NVIDIA's MPS daemons: finds one that runs, and lets a task join its GPU's. Only for the user's own process.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gres_mapper::mapping::MpsDaemon;
use gres_mapper::text::printable;
use gres_mapper::{DaemonOwner, Environment, MpsFacts, Request};

use crate::access::user_id;
use crate::affinity;

const SCRIPT: &str = include_str!("mps.sh");
/// A daemon starts in some 20 ms.
const PATIENCE: Duration = Duration::from_secs(15);
/// Enough for a daemon to answer all of its 48 clients in turn.
const BUSY: Duration = Duration::from_secs(3);
/// The daemon looks for its server on `PATH`, and Debian puts that in `sbin`.
const SYSTEM_PATH: &str = "/usr/bin:/bin:/usr/sbin:/sbin";

/// The folder in which CUDA looks for a daemon, in a process with this environment.
pub fn pipe_folder(env: &Environment) -> &str {
    env.get("CUDA_MPS_PIPE_DIRECTORY")
        .unwrap_or("/tmp/nvidia-mps")
}

/// For a task with the environment `env`, in the step that is named as `JOB.STEP`.
pub fn facts(words: Request, env: &Environment, step: impl FnOnce() -> String) -> MpsFacts {
    let mut facts = MpsFacts {
        reaches: owner_of_daemon(Path::new(pipe_folder(env))),
        folder_stem: None,
    };
    if words.mps && !is_root() {
        // Several of Slurm's nodes may be on one host. A socket's path leaves no room for a name.
        let node = BuildHasherDefault::<DefaultHasher>::default()
            .hash_one(env.get("SLURMD_NODENAME")) as u32;
        facts.folder_stem = Some(format!(
            "/tmp/gpu-remap-mps.{}/{}.{node:08x}",
            user_id(),
            step()
        ));
    }
    facts
}

/// A container may call its user root.
fn is_root() -> bool {
    user_id() == 0
        && fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.contains("4294967295"))
}

/// A daemon that has ended leaves its socket behind, so this looks in the kernel's list of those in use.
fn owner_of_daemon(folder: &Path) -> Option<DaemonOwner> {
    let socket = fs::metadata(folder.join("control")).ok()?;
    let in_use = fs::read("/proc/net/unix").ok()?;
    let is_that_socket = |line: &str| {
        let path = line
            .splitn(8, ' ')
            .last()
            .unwrap_or("")
            .trim_start_matches(|c: char| c.is_ascii_digit() || c == ' ');
        path.ends_with("/control")
            && fs::metadata(path)
                .is_ok_and(|other| (other.dev(), other.ino()) == (socket.dev(), socket.ino()))
    };
    let is_listening = String::from_utf8_lossy(&in_use).lines().any(is_that_socket);
    is_listening.then_some(if socket.uid() == user_id() {
        DaemonOwner::User
    } else {
        DaemonOwner::Site
    })
}

/// Makes this process a client of the daemon, which is started if need be. `variable` looks one of the job's up.
/// The error is a cause and its remedy.
pub fn join(daemon: &MpsDaemon, variable: impl Fn(&str) -> Option<OsString>) -> Result<(), String> {
    let mut script = Command::new("/bin/sh");
    script.args([
        "-c",
        SCRIPT,
        "gpu-remap-mps",
        &daemon.folder,
        &std::process::id().to_string(),
    ]);
    script.env_clear().env("CUDA_VISIBLE_DEVICES", &daemon.gpu);
    for name in ["LD_LIBRARY_PATH", "CUDA_MPS_LOG_DIRECTORY"] {
        script.envs(variable(name).map(|value| (name, value)));
    }
    let mut path = variable("PATH").unwrap_or(SYSTEM_PATH.into());
    path.push(format!(":{SYSTEM_PATH}"));
    // A launcher may end a worker's whole process group.
    script.env("PATH", path).current_dir("/").process_group(0);
    script
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());

    let started = make_private(Path::new(&daemon.folder).parent().unwrap_or(Path::new("/")))
        .and_then(|()| affinity::spawn_on(&daemon.cpus, &mut script))
        .and_then(finish);
    started.map_err(|cause| {
        format!(
            "the MPS daemon does not start: {}; load or install NVIDIA's MPS programs, or drop the word mps",
            printable(cause.to_string().trim())
        )
    })
}

/// A daemon opens its own folder to everyone, so that lies in one which only its user can enter.
fn make_private(folder: &Path) -> io::Result<()> {
    let made = DirBuilder::new().mode(0o700).create(folder);
    let about = fs::symlink_metadata(folder).or_else(|error| made.and(Err(error)))?;
    if about.is_dir() && about.uid() == user_id() && about.mode() & 0o077 == 0 {
        return Ok(());
    }
    let cause = format!(
        "{} is not a folder of this user's alone, and must be removed",
        folder.display()
    );
    Err(io::Error::other(cause))
}

/// Whether a daemon in that folder answers this process. It drops a question while it answers another task's.
pub fn ask(folder: &str) -> io::Result<()> {
    let start = Instant::now();
    loop {
        let answer = ask_once(folder);
        let may_be_busy = |error: &io::Error| {
            error.kind() == io::ErrorKind::Other && owner_of_daemon(Path::new(folder)).is_some()
        };
        if !answer.as_ref().is_err_and(may_be_busy) || start.elapsed() > BUSY {
            return answer;
        }
        // Tasks that start together must not keep in step.
        std::thread::sleep(Duration::from_millis(u64::from(std::process::id() % 50)));
    }
}

fn ask_once(folder: &str) -> io::Result<()> {
    let mut control = Command::new("nvidia-cuda-mps-control");
    control.env("CUDA_MPS_PIPE_DIRECTORY", folder);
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
        "it has not answered in {} s",
        PATIENCE.as_secs()
    )))
}
