//! Known messages in a failed job's output, at any size and in any encoding.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use gres_mapper::{Advice, Error, ErrorKind};
use memchr::memmem;

use super::checks::{self, Check, Symptom};
use crate::output::counted;
use crate::output::finding::Finding;
use crate::verdict::Failure;

const CHUNK: usize = 1 << 20;
/// More than any message has, with the rest of its line.
const OVERLAP: usize = 1024;
const LONGEST_QUOTE: usize = 200;

struct Tally {
    check: &'static Check,
    symptom: &'static Symptom,
    count: usize,
    /// The first line that has it, from the message on.
    quote: String,
}

/// One finding for each check that has a symptom in the log; `-` is standard input.
pub fn read(path: &Path) -> Result<Vec<Finding>, Failure> {
    let symptoms = checks::ALL
        .iter()
        .flat_map(|check| check.symptoms.iter().map(move |symptom| (check, symptom)));
    let mut tallies: Vec<Tally> = symptoms
        .map(|(check, symptom)| Tally {
            check,
            symptom,
            count: 0,
            quote: String::new(),
        })
        .collect();
    let scanned = if path == Path::new("-") {
        unpack_and_scan(io::stdin(), &mut tallies)
    } else {
        File::open(path).and_then(|file| unpack_and_scan(file, &mut tallies))
    };
    scanned.map_err(|error| {
        let cause = format!(
            "cannot read the job's output in {}: {error}",
            path.display()
        );
        Failure::Usage(Error::new(ErrorKind::InvalidInput, cause))
    })?;

    tallies.retain(|tally| tally.count > 0);
    tallies.dedup_by_key(|tally| tally.check.name);
    let finding = |Tally {
                       check,
                       symptom,
                       count,
                       quote,
                   }| {
        Finding::new(
            check.name,
            format!(
                "{}: \"{quote}\" ({})",
                symptom.cause,
                counted(count, "time")
            ),
            Advice::new(symptom.remedy),
        )
    };
    Ok(tallies.into_iter().map(finding).collect())
}

fn unpack_and_scan(source: impl Read, tallies: &mut [Tally]) -> io::Result<()> {
    let mut source = BufReader::new(source);
    let program = match source.fill_buf()? {
        [0x1f, 0x8b, ..] => return scan(&mut MultiGzDecoder::new(source), tallies),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => "xzcat",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "zstdcat",
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => "bzcat",
        [b'P', b'K', 3, 4, ..] => "funzip",
        _ => return scan(&mut source, tallies),
    };
    Err(io::Error::other(format!(
        "it is compressed, and not by gzip, so use: {program} FILE | gpu-remap doctor --log -"
    )))
}

fn scan(source: &mut dyn Read, tallies: &mut [Tally]) -> io::Result<()> {
    let mut chunk = Vec::with_capacity(CHUNK);
    let mut text = Vec::new();
    loop {
        chunk.clear();
        let is_last = source.take(CHUNK as u64).read_to_end(&mut chunk)? == 0;
        // The messages are ASCII, which UTF-16 and UTF-32 only pad with NULs.
        text.extend(chunk.iter().filter(|byte| **byte != 0));
        let settled = if is_last {
            text.len()
        } else {
            text.len().saturating_sub(OVERLAP)
        };
        for tally in tallies.iter_mut() {
            for at in memmem::find_iter(&text, tally.symptom.text).take_while(|at| *at < settled) {
                if tally.count == 0 {
                    let line = text[at..]
                        .iter()
                        .take(LONGEST_QUOTE)
                        .take_while(|byte| !b"\r\n".contains(byte));
                    tally.quote = String::from_utf8_lossy(&line.copied().collect::<Vec<_>>())
                        .trim_end()
                        .to_owned();
                }
                tally.count += 1;
            }
        }
        if is_last {
            return Ok(());
        }
        text.drain(..settled);
    }
}
