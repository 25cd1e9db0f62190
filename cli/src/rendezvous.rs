//! Lets a step's processes on one node exchange one message each. It uses an abstract socket, which leaves no file
//! behind.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gres_mapper::inference::Process;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::getuid;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// How long the first process waits for each further one. A script may run the command late, or not at all.
const PATIENCE: Duration = Duration::from_millis(1500);
/// How long the other processes wait for the answer. The first process may have to ask Slurm.
const ANSWER_PATIENCE: Duration = Duration::from_secs(20);
const MAX_MESSAGE: u64 = 1 << 20;
const PAUSE: Duration = Duration::from_millis(1);

/// The first process collects every process's `own` message, calls `conclude`, and sends the result to all. A process
/// that gets no answer calls `conclude` with only its own message.
pub fn meet<T, R>(
    process: &Process,
    topic: impl Hash,
    own: T,
    conclude: impl FnOnce(Vec<T>) -> R,
) -> R
where
    T: Serialize + DeserializeOwned,
    R: Serialize + DeserializeOwned,
{
    let count = process.local_size();
    let mut others = Vec::new();
    let mut reports = Vec::new();
    if let (2.., Ok(address)) = (count, address(process, topic)) {
        match UnixListener::bind_addr(&address) {
            Ok(listener) => {
                while let Some((other, message)) = (others.len() + 1 < count)
                    .then(|| hear(&listener).ok())
                    .flatten()
                {
                    others.push(other);
                    reports.push(message);
                }
            }
            Err(_) => {
                if let Ok(answer) = join(&address, &own) {
                    return answer;
                }
            }
        }
    }
    reports.insert(0, own);
    let answer = conclude(reports);
    for other in others {
        let _ = send(&other, &answer);
    }
    answer
}

fn address(process: &Process, topic: impl Hash) -> io::Result<SocketAddr> {
    let env = &process.env;
    let step = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURMD_NODENAME"].map(|name| env.get(name));
    // Workers meet only those of their own launcher.
    let launcher = process.worker.map(|_| env.get("SLURM_PROCID"));
    let mut hasher = DefaultHasher::new();
    (getuid().as_raw(), step, launcher, topic).hash(&mut hasher);
    SocketAddr::from_abstract_name(format!("gpu-remap.{:x}", hasher.finish()))
}

fn hear<T: DeserializeOwned>(listener: &UnixListener) -> io::Result<(UnixStream, T)> {
    listener.set_nonblocking(true)?;
    let other = patiently(|| listener.accept().map(|(stream, _)| stream))?;
    let message = receive(&other, PATIENCE)?;
    Ok((other, message))
}

fn join<R: DeserializeOwned>(address: &SocketAddr, own: &impl Serialize) -> io::Result<R> {
    let first = patiently(|| UnixStream::connect_addr(address))?;
    send(&first, own)?;
    receive(&first, ANSWER_PATIENCE)
}

/// Retries until the attempt works or the time is over.
fn patiently(mut attempt: impl FnMut() -> io::Result<UnixStream>) -> io::Result<UnixStream> {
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
    Ok(stream)
}

/// Sends the only message in this direction.
fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&serde_json::to_vec(message)?)?;
    stream.shutdown(Shutdown::Write)
}

fn receive<T: DeserializeOwned>(stream: &UnixStream, patience: Duration) -> io::Result<T> {
    stream.set_read_timeout(Some(patience))?;
    let mut message = Vec::new();
    stream.take(MAX_MESSAGE).read_to_end(&mut message)?;
    Ok(serde_json::from_slice(&message)?)
}
