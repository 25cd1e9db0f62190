//! Runs another program with a time limit.

use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

/// Slurm's commands would wait minutes for a controller that is down.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Output {
    pub out: String,
    pub errors: String,
}

/// `None` if the command cannot be run, or does not end in time.
pub fn output_of(command: &mut Command) -> Option<Output> {
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().ok()?;
    let (out, errors) = child.stdout.take().zip(child.stderr.take())?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        sender.send(Output {
            out: text_of(out),
            errors: text_of(errors),
        })
    });
    let printed = receiver.recv_timeout(TIMEOUT);
    let _ = child.kill();
    let _ = child.wait();
    printed.ok()
}

/// Like [`output_of`], for only the standard output.
pub fn answer_of(program: &str, arguments: &[&str]) -> Option<String> {
    Some(output_of(Command::new(program).args(arguments))?.out)
}

fn text_of(mut pipe: impl Read) -> String {
    let mut bytes = Vec::new();
    let _ = pipe.read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).into_owned()
}
