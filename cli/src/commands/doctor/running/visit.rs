//! Finds a running job, and starts this command on each of its nodes.

use std::io::{BufRead, BufReader, Read};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use gres_mapper::text::printable;
use nix::unistd::getuid;

use super::NodeReport;
use crate::subprocess::output_of;
use crate::verdict::Failure;

/// A healthy node answers in about 100 ms.
const TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_THREADS: usize = 64;
const MAX_OUTPUT_FOR_NODE: u64 = 4 << 20;
/// The only variables that the visit gets. Slurm's own would change the step, and root's must not reach a user's process.
const KEPT_VARIABLES: [&str; 4] = ["PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER"];
/// Runs this very file, or else the command on `PATH`. It always exits 0, because Slurm keeps a job's highest step exit code.
const ON_NODE: &str = r#"command=$0; [ -x "$command" ] || command=gpu-remap; "$command" doctor --on-node "$1"; exit 0"#;

/// An ordinary job, one element of an array, or one component of a heterogeneous job.
struct Part {
    /// The number that Slurm uses on the nodes.
    id: String,
    /// As users see it: `5`, `5_1` or `5+1`.
    name: String,
    state: String,
    uid: u32,
    gid: u32,
    nodes: Vec<String>,
}

/// The name of a node that gave no report, and the cause.
pub type SilentNode = (String, String);

/// The reports of the job's nodes, and the nodes that gave none.
pub fn all_nodes(job: &str) -> Result<(Vec<NodeReport>, Vec<SilentNode>), Failure> {
    let parts = running_parts(job)?;
    let mut expected: Vec<String> = parts.iter().flat_map(|part| part.nodes.clone()).collect();
    let down = not_responding(&expected);
    let (sender, receiver) = mpsc::channel();
    for part in &parts {
        start(part, &down, &sender)?;
    }
    drop(sender);

    let (mut reports, mut error) = (Vec::new(), None);
    let deadline = Instant::now() + TIMEOUT;
    // This ends when each srun has ended. One that is late is left alone, since killing its step would set an exit code.
    while let Ok(line) = receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
        match serde_json::from_str::<NodeReport>(&line) {
            Ok(report) => {
                if let Some(at) = expected.iter().position(|node| *node == report.node) {
                    expected.remove(at);
                    reports.push(report);
                }
            }
            Err(_) => error = error.or(Some(printable(&line))),
        }
    }
    reports.sort_by(|a, b| (a.node.len(), &a.node).cmp(&(b.node.len(), &b.node)));
    let cause = |node: &String| match &error {
        _ if down.contains(node) => "its slurmd is down".to_owned(),
        Some(error) => error.clone(),
        None => format!("no answer in {} s", TIMEOUT.as_secs()),
    };
    Ok((
        reports,
        expected
            .iter()
            .map(|node| (node.clone(), cause(node)))
            .collect(),
    ))
}

fn slurm_command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear();
    for name in KEPT_VARIABLES {
        command.envs(std::env::var_os(name).map(|value| (name, value)));
    }
    command
}

fn running_parts(job: &str) -> Result<Vec<Part>, Failure> {
    let is_number = |text: &str| text.parse::<u32>().is_ok() && !text.starts_with('+');
    if !job.splitn(2, ['_', '+']).all(is_number) {
        return Err(Failure::usage(
            format!("'{}' is not a job ID", printable(job)),
            "give a number such as 4711, 4711_3 or 4711+1",
        ));
    }
    // None of these fields can hold a user's text.
    let mut squeue = slurm_command("squeue");
    squeue.args([
        "--noheader",
        "--states=all",
        "--format=%A %i %T %U %G %N",
        "--jobs",
        job,
    ]);
    let answer = output_of(&mut squeue).ok_or_else(|| {
        Failure::found(
            "squeue cannot be run, or does not answer",
            "run this on a login node, while slurmctld is up",
        )
    })?;
    let (running, others): (Vec<Part>, Vec<Part>) = answer
        .out
        .lines()
        .filter_map(part_in)
        .partition(|part| part.state == "RUNNING");
    let Some(first) = running.first().or(others.first()) else {
        let cause = format!(
            "Slurm lists no job {job}, so it has ended, is hidden from you, or never existed"
        );
        return Err(Failure::usage(
            cause,
            "for a job that has ended, use --script FILE or --log FILE",
        ));
    };
    if !getuid().is_root() && getuid().as_raw() != first.uid {
        return Err(Failure::usage(
            format!("job {job} belongs to another user"),
            "ask its owner or an administrator to run this",
        ));
    }
    if running.is_empty() {
        let remedy = if first.nodes.is_empty() {
            "wait until it runs, or check its script with --script FILE"
        } else {
            "use --script FILE or --log FILE"
        };
        return Err(Failure::usage(
            format!("job {job} is not running: its state is {}", first.state),
            remedy,
        ));
    }
    if running.len() > 1 && first.name.contains('_') {
        return Err(Failure::usage(
            format!(
                "job {job} is an array with {} running elements",
                running.len()
            ),
            format!("name one, such as {}", first.name),
        ));
    }
    Ok(running)
}

fn part_in(line: &str) -> Option<Part> {
    let mut fields = line.split(' ');
    Some(Part {
        id: fields.next()?.to_owned(),
        name: fields.next()?.to_owned(),
        state: fields.next()?.to_owned(),
        uid: fields.next()?.parse().ok()?,
        gid: fields.next()?.parse().ok()?,
        nodes: slurm_conf::names(fields.next()?),
    })
}

/// The nodes whose `slurmd` is down. A step that cannot start on one of its nodes fails, and that would set the job's
/// `DerivedExitCode`. Slurm needs minutes to notice a dead node, so this also tries to connect to each.
fn not_responding(nodes: &[String]) -> Vec<String> {
    let mut sinfo = slurm_command("sinfo");
    sinfo.args([
        "--noheader",
        "--all",
        "--Node",
        "--Format=NodeList: ,NodeAddr: ,Port: ,StateCompact:",
    ]);
    let answer = output_of(&mut sinfo)
        .map(|answer| answer.out)
        .unwrap_or_default();
    let mut rows: Vec<Vec<&str>> = answer
        .lines()
        .map(|line| line.split_whitespace().collect())
        .collect();
    rows.retain(|row| row.len() == 4 && nodes.iter().any(|node| node == row[0]));
    rows.dedup_by_key(|row| row[0]);
    let is_down = |row: &[&str]| {
        let address = row[2]
            .parse()
            .ok()
            .and_then(|port: u16| (row[1], port).to_socket_addrs().ok()?.next());
        row[3].contains('*')
            || address.is_some_and(|address| {
                TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).is_err()
            })
    };
    let names_of_down = |rows: &[Vec<&str>]| {
        Vec::from_iter(
            rows.iter()
                .filter(|row| is_down(row))
                .map(|row| row[0].to_owned()),
        )
    };
    thread::scope(|scope| {
        let groups = rows.chunks(rows.len().div_ceil(MAX_THREADS).max(1));
        let threads: Vec<_> = groups
            .map(|group| scope.spawn(|| names_of_down(group)))
            .collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap_or_default())
            .collect()
    })
}

/// Starts one step with a task on each node, and sends each line that it prints. Slurm gives the step of an external
/// launcher all the job's GPUs, and starts it even while other steps hold all the CPUs and memory.
fn start(part: &Part, down: &[String], sender: &Sender<String>) -> Result<(), Failure> {
    let nodes: Vec<&str> = part
        .nodes
        .iter()
        .filter(|node| !down.contains(node))
        .map(String::as_str)
        .collect();
    if nodes.is_empty() {
        return Ok(());
    }
    let mut srun = slurm_command("srun");
    match part.name.split_once('+') {
        Some((leader, component)) => srun.args([
            format!("--jobid={leader}"),
            format!("--het-group={component}"),
        ]),
        None => srun.arg(format!("--jobid={}", part.id)),
    };
    srun.args([
        "--external-launcher",
        "--mpi=none",
        "--immediate=2",
        "--input=none",
        "--quiet",
        "--chdir=/",
        "--job-name=gpu-remap-doctor",
    ]);
    srun.args([
        format!("--nodes={}", nodes.len()),
        format!("--ntasks={}", nodes.len()),
    ]);
    if nodes.len() < part.nodes.len() {
        srun.arg(format!("--nodelist={}", nodes.join(",")));
    }
    srun.args(["/bin/sh", "-c", ON_NODE])
        .arg(std::env::current_exe().unwrap_or_default())
        .arg(&part.id);
    if getuid().is_root() {
        srun.uid(part.uid).gid(part.gid);
    }
    // In its own process group, srun does not get the user's Ctrl-C.
    srun.current_dir("/")
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = srun.spawn().map_err(|error| {
        Failure::found(
            format!("cannot run srun: {error}"),
            "put Slurm's commands on PATH",
        )
    })?;
    let limit = MAX_OUTPUT_FOR_NODE * nodes.len() as u64;
    if let (Some(out), Some(errors)) = (child.stdout.take(), child.stderr.take()) {
        send_lines(out.take(limit), sender.clone());
        send_lines(errors.take(limit), sender.clone());
    }
    Ok(())
}

fn send_lines(pipe: impl Read + Send + 'static, sender: Sender<String>) {
    let lines = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
    thread::spawn(move || {
        lines
            .map(|line| String::from_utf8_lossy(&line).into_owned())
            .try_for_each(|line| sender.send(line))
    });
}
