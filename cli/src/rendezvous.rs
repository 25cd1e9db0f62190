//! Lets the tasks of a step on one node find each other, over an abstract socket, which leaves no file behind.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gres_mapper::Environment;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::getuid;

const PATIENCE: Duration = Duration::from_millis(1500);
const PAUSE: Duration = Duration::from_millis(2);

/// Where the tasks with this environment meet about `topic`.
pub fn address(env: &Environment, topic: impl Hash) -> io::Result<SocketAddr> {
    let step = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURMD_NODENAME"].map(|name| env.get(name));
    let mut hasher = DefaultHasher::new();
    (step, topic).hash(&mut hasher);
    SocketAddr::from_abstract_name(format!("gpu-remap.{:x}", hasher.finish()))
}

/// Tries until it works, or patience ends.
pub fn patiently(mut attempt: impl FnMut() -> io::Result<UnixStream>) -> io::Result<UnixStream> {
    let start = Instant::now();
    loop {
        let ours = attempt().and_then(of_this_user);
        if ours.is_ok() || start.elapsed() > PATIENCE {
            return ours;
        }
        sleep(PAUSE);
    }
}

/// Anyone on the node can reach an abstract socket.
fn of_this_user(stream: UnixStream) -> io::Result<UnixStream> {
    if getsockopt(&stream, PeerCredentials)?.uid() != getuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

/// Has the first of `tasks` tasks with this `message` say it, whichever that is. It then waits for
/// the others, to tell them so. One that comes too late says it again, so it is never lost.
pub fn say_once(env: &Environment, tasks: usize, message: &[String], say: impl FnOnce()) {
    let Ok(address) = address(env, message) else {
        return say();
    };
    let Ok(listener) = UnixListener::bind_addr(&address) else {
        let answer = patiently(|| UnixStream::connect_addr(&address))
            .and_then(|mut first| first.read_exact(&mut [0]));
        return answer.unwrap_or_else(|_| say());
    };
    say();
    let _ = listener.set_nonblocking(true).and_then(|()| {
        (1..tasks).try_for_each(|_| {
            patiently(|| listener.accept().map(|(stream, _)| stream))?.write_all(b"!")
        })
    });
}
